"""A rank: it joins its groups, loads its share, and then does what the front says, in order."""

import os
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from queue import SimpleQueue
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from tritium.engine.config.layout import Layout
from tritium.engine.config.options import Options
from tritium.engine.config.resolve import open_model
from tritium.engine.distributed.executor import UNORDERED, Executor
from tritium.engine.distributed.wire import Link, Message
from tritium.engine.worker.startup import start_runner
from tritium.errors import InputError
from tritium.kernels.distributed.collectives import Group, Ranks
from tritium.kernels.runtime.registry import ops
from tritium.models.choice import Choice

_FOR_EVER = timedelta(days=7)  # the front's watchdog decides how long a rank may wait for another
_ECHO_SECONDS = 0.5  # a collective fails when a peer has ended, and that is what the front should hear of first


def device_of(options: Options, rank: int) -> str:
    layout, first = Layout.of(options), int(options.device.partition(":")[2] or 0)
    return f"cuda:{first + layout.site.place * len(layout.own_ranks) + rank - layout.own_ranks.start}"


def code_in_use(choice: Choice) -> list[str]:
    """What a script may have registered in its own process alone."""
    every = ((op.name, each) for op in ops.values() for each in op.implementations.values())
    added = (
        f"the implementation {each.name!r} of {op}"
        for op, each in every
        if not each.function.__module__.startswith("tritium.")
    )
    return [f"the model class {choice.family.__qualname__} ({choice.origin})", *added]


def serve(options: Options, rank: int, link: Link, orders: Message) -> NoReturn:
    def guarded(work: Callable[[], object]) -> NoReturn:
        try:
            with torch.inference_mode():
                work()
        except Exception as error:
            if not (is_input := isinstance(error, InputError)):
                time.sleep(_ECHO_SECONDS)
                traceback.print_exc()
            link.send({"error": str(error) if is_input else repr(error), "is_input": is_input})
            threading.Event().wait()  # its peers must not fail before the front has read that
        finally:
            os._exit(1)

    def spawn(work: Callable[[], object]) -> None:
        threading.Thread(target=guarded, args=(work,), daemon=True).start()

    def listen() -> None:
        while True:
            try:
                message = link.receive()
            except OSError:
                os._exit(0)
            (aside if message["do"] in UNORDERED else inbox).put(message)

    def obey(executor: Executor, queue: SimpleQueue[Message]) -> None:
        while True:
            executor.obey(queue.get())

    def beat() -> None:
        while True:
            link.send({})
            time.sleep(1)

    def run() -> None:
        own = replace(options, device=device_of(options, rank) if orders["on_gpu"] else "cpu")
        ranks = _join(own, rank, link, orders["store_port"])
        choice = open_model(own)
        executor = Executor(own, choice, *start_runner(own, choice, None, orders["record"], ranks), link, spawn)
        link.send({"ready": executor.describe() | {"code": code_in_use(choice)}})
        spawn(lambda: obey(executor, aside))
        obey(executor, inbox)

    inbox, aside = SimpleQueue[Message](), SimpleQueue[Message]()
    link.send({"rank": rank, "secret": orders["secret"]})
    spawn(listen)
    spawn(beat)
    guarded(run)


def _join(options: Options, rank: int, link: Link, store_port: int) -> Ranks:
    """Groups are made apart from torch's default one. gloo listens on the interface that reaches the front."""
    if on_gpu := options.device != "cpu":
        torch.cuda.set_device(options.device)
    store = dist.TCPStore(link.socket.getpeername()[0], store_port, timeout=timedelta(seconds=options.dist_timeout))
    made: dict[tuple[range, bool], Group] = {}

    def group(members: range, uses_nccl: bool) -> Group:
        if len(members) > 1 and (members, uses_nccl) not in made:
            kind: Any = dist.ProcessGroupNCCL if uses_nccl else dist.ProcessGroupGloo
            settings = kind.Options() if uses_nccl else kind._Options()
            settings._timeout = _FOR_EVER
            if not uses_nccl:
                settings._devices, settings._threads = [kind.create_device(link.socket.getsockname()[0])], 2
            place = members.index(rank), len(members)
            backend = kind(dist.PrefixStore(f"{members} {uses_nccl}", store), *place, settings)
            made[members, uses_nccl] = Group(*place, backend)
        return made.get((members, uses_nccl)) or Group()

    groups: dict[str, Any] = {
        name: group(each, on_gpu and name != "world") for name, each in Layout.of(options).groups(rank).items()
    }
    ways: dict[str, Any] = {"moves_experts": options.enable_eplb, "splits_tokens": options.enable_prefill_cp}
    return Ranks(**groups, expert_blocks=options.ep_size, **ways)
