"""A place in the torch.distributed group whose rank 0, a trainer, broadcasts weights. It is not the default group."""

import socket
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tritium.errors import InputError

_FOR_EVER = timedelta(days=7)  # NCCL's own timeout would end the process
_POLL_SECONDS = 0.0002


class Member:
    def __init__(self, device: torch.device) -> None:
        """On a GPU the backend is NCCL, and else gloo."""
        self.device = device
        self.backend: Any = None

    def join(self, host: str, port: int, rank: int, size: int, name: str, seconds: float) -> None:
        self.seconds, device, timeout = seconds, self.device, timedelta(seconds=seconds)
        try:
            own_host = _facing(host, port)
            store = dist.TCPStore(host, port, size, timeout=timeout)
            # The keys that torch's `_new_process_group_helper` uses, under the prefix that trainers give it.
            self.store = dist.PrefixStore(
                f"{device.type}/", dist.PrefixStore(f"{name}/", dist.PrefixStore(name, store))
            )
            kind: Any = dist.ProcessGroupNCCL if device.type == "cuda" else dist.ProcessGroupGloo
            settings = kind.Options() if device.type == "cuda" else kind._Options()
            settings._timeout = _FOR_EVER if device.type == "cuda" else timeout
            if device.type != "cuda":
                settings._devices, settings._threads = [kind.create_device(own_host)], 1
            self.backend = kind(self.store, rank, size, settings)
        except (OSError, UnicodeError, RuntimeError) as error:
            raise InputError(f"cannot join group {name!r} at {host}, port {port}: {_brief(error)}") from None

    def receive(self, name: str, dtype: str, shape: Sequence[int]) -> Tensor:
        try:
            tensor = torch.empty(tuple(shape), dtype=getattr(torch, dtype), device=self.device)
            # A broadcast does not say how much came.
            last = tensor.view(-1)[-1:].fill_(torch.nan) if tensor.is_floating_point() else None
            self._finish(self.backend.broadcast([tensor]))
        except (RuntimeError, TimeoutError) as error:
            raise InputError(f"the trainer did not send {name}: {_brief(error)}") from None
        if last is not None and last.float().isnan().any():
            raise InputError(f"the trainer's {name} ends in NaN, or is smaller than its dtype and shape say")
        return tensor

    def leave(self) -> None:
        """Its sockets close, so a trainer that is still sending gets an error instead of waiting."""
        if self.backend:
            self.backend.abort()

    def _finish(self, work: Any) -> None:
        deadline = time.monotonic() + self.seconds
        while self.device.type == "cuda" and not work.is_completed():
            if time.monotonic() > deadline:
                raise TimeoutError(f"nothing came in dist_timeout={self.seconds:g} seconds")
            time.sleep(_POLL_SECONDS)
        work.wait()


def _facing(host: str, port: int) -> str:
    """The address of the interface that reaches a host: for one on loopback, loopback. Nothing is sent."""
    family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])


def _brief(error: Exception) -> str:
    return str(error).partition("\n")[0][:300] or type(error).__name__
