"""Checkpoints that were trained further, and a trainer, which is this file run in a process of its own."""

import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file


def tensors_of(path):
    return {name: each.clone() for name, each in load_file(Path(path, "model.safetensors")).items()}


def save_changed(folder, path, tensors):
    shutil.copytree(path, folder)
    save_file(tensors_of(path) | tensors, Path(folder, "model.safetensors"), {"format": "pt"})
    return str(folder)


def trained(path, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return {
        name: each + 0.1 * torch.randn(each.shape, generator=generator) if each.is_floating_point() else each
        for name, each in tensors_of(path).items()
    }


def save_trained(folder, path, seed=1):
    return save_changed(folder, path, trained(path, seed))


def declared(tensors):
    dtypes, shapes = [str(each.dtype) for each in tensors.values()], [list(each.shape) for each in tensors.values()]
    return {"names": list(tensors), "dtypes": dtypes, "shapes": shapes}


class Trainer:
    def __init__(self, process):
        self.process = process

    def order(self, **order):
        print(json.dumps(order), file=self.process.stdin, flush=True)

    def open_group(self, world_size=2, backend="gloo"):
        """With NCCL, the trainer has the second GPU."""
        self.order(world_size=world_size, backend=backend)
        place = {"rank_offset": 1, "world_size": world_size, "backend": backend}
        return {"master_address": "127.0.0.1", "master_port": int(self.process.stdout.readline()), **place}

    def push(self, path, count=None):
        """Broadcast a checkpoint's tensors, or only so many."""
        self.order(path=path, names=list(tensors := tensors_of(path))[:count])
        return declared(tensors)

    def wait(self):
        assert self.process.stdout.readline() == "sent\n"


@contextmanager
def trainer():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-P", __file__], env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, **pipes
    ) as process:
        try:
            yield Trainer(process)
        finally:
            process.kill()


def _train():
    """Its group is made by torch's own helper, as in the trainers that were written for SGLang."""
    name, timeout, group = "weight_update_group", timedelta(seconds=60), None
    for order in map(json.loads, sys.stdin):
        if size := order.get("world_size"):
            if group:
                dist.distributed_c10d._world.pg_names.clear()
                dist.distributed_c10d._unregister_all_process_groups()
            listener = socket.create_server(("127.0.0.1", 0))
            print(port := listener.getsockname()[1], flush=True)
            store = dist.TCPStore("127.0.0.1", port, size, True, timeout, master_listen_fd=listener.detach())
            settings = {"store": dist.PrefixStore(name, store), "group_name": name, "timeout": timeout}
            group = dist.distributed_c10d._new_process_group_helper(size, 0, [], order["backend"], **settings)[0]
            device = "cuda:1" if order["backend"] == "nccl" else "cpu"
        else:
            tensors = tensors_of(order["path"])
            with suppress(RuntimeError):  # the engine has left
                for each in order["names"]:
                    group.broadcast(tensors[each].to(device), 0).wait()
            print("sent", flush=True)


if __name__ == "__main__":
    _train()
