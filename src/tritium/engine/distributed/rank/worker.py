"""The process of one rank. It joins its process groups, loads its shard, and executes the driver's commands.

A *site* is one process that the user starts: a machine of `nnodes`, or a process of torchrun.
"""

import logging
import os
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from functools import partial
from queue import SimpleQueue
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from tritium.engine.config.layout import Layout
from tritium.engine.config.options import Options
from tritium.engine.config.resolve import open_model
from tritium.engine.distributed.commands import CALLS, REPORTS, AnyAnswer, Call, Failure, Heartbeat, Reply
from tritium.engine.distributed.handshake import HELLO, NodeConfig, RankHello
from tritium.engine.distributed.rank.executor import Executor
from tritium.engine.worker.dtypes import choose_dtype
from tritium.engine.worker.startup import start_runner
from tritium.errors import InputError
from tritium.kernels.distributed.collectives import Group, Ranks
from tritium.kernels.distributed.interleaver import Interleaver
from tritium.kernels.distributed.symmetric_memory import Unavailable, join_symmetric_memory
from tritium.kernels.runtime.registry import ops
from tritium.messaging import Channel
from tritium.models.choice import ModelChoice

_log = logging.getLogger("tritium")

_COLLECTIVE_TIMEOUT = timedelta(days=7)  # the driver's watchdog decides how long a rank may wait for another
_HEARTBEAT_SECONDS = 1
# A collective fails when a peer has ended. The report waits this long, so that the driver hears of the cause first.
_FAILURE_DELAY_SECONDS = 0.5


def device_of(options: Options, rank: int) -> str:
    """Return the GPU of one of this machine's ranks."""
    layout = Layout.of(options)
    first_device = int(options.device.partition(":")[2] or 0)
    local_rank = layout.site.local_number * len(layout.own_ranks) + rank - layout.own_ranks.start
    return f"cuda:{first_device + local_rank}"


def code_in_use(choice: ModelChoice) -> list[str]:
    """List the model class and the kernels from outside tritium. A script may have registered them in itself alone."""
    names = [f"the model class {choice.family.__qualname__} ({choice.origin})"]
    for op in ops.values():
        for implementation in op.implementations.values():
            if not implementation.function.__module__.startswith("tritium."):
                names.append(f"the implementation {implementation.name!r} of {op.name}")
    return names


class Worker:
    """The threads of a rank. An error on any of them is reported to the driver, which then ends all ranks."""

    def __init__(self, config: NodeConfig, rank: int, driver: Channel, store_port: int) -> None:
        self.config = config
        self.rank = rank
        self.driver = driver
        self.store_port = store_port
        self.ordered_calls = SimpleQueue[Call]()
        self.unordered_calls = SimpleQueue[Call]()

    def run(self) -> NoReturn:
        """Serve the driver until it hangs up."""
        self.driver.send(HELLO, RankHello(self.rank, self.config.secret))
        self._start_thread(self._receive_calls)
        self._start_thread(self._send_heartbeats)
        self._run_guarded(self._load_and_serve)

    def _load_and_serve(self) -> None:
        options = self.config.options
        options = replace(options, device=device_of(options, self.rank) if self.config.on_gpu else "cpu")
        driver_host = self.driver.socket.getpeername()[0]
        local_host = self.driver.socket.getsockname()[0]  # gloo listens on the interface that reaches the driver
        store = dist.TCPStore(driver_host, self.store_port, timeout=timedelta(seconds=options.dist_timeout))
        ranks = _join_groups(options, self.rank, store, local_host)
        choice = open_model(options)
        if options.enable_torch_symm_mem:
            _use_symmetric_memory(options, choice, ranks, store)
        runner, num_pages, identity = start_runner(options, choice, None, self.config.record, ranks)
        executor = Executor(options, choice, runner, num_pages, identity, self._start_thread)
        self.driver.send(REPORTS, executor.describe(code_in_use(choice)))
        self._start_thread(partial(self._execute_calls, executor, self.unordered_calls))
        self._execute_calls(executor, self.ordered_calls)

    def _receive_calls(self) -> None:
        while True:
            try:
                call = self.driver.receive(CALLS)
            except OSError:
                os._exit(0)
            queue = self.ordered_calls if call.command.is_ordered else self.unordered_calls
            queue.put(call)

    def _execute_calls(self, executor: Executor, queue: SimpleQueue[Call]) -> None:
        while True:
            call = queue.get()
            executor.execute(call.command, partial(self._reply, call.call_id))
            del call  # it may hold a large tensor, and the next call may be long in coming

    def _reply(self, call_id: int, answer: AnyAnswer) -> None:
        self.driver.send(REPORTS, Reply(call_id, answer))

    def _send_heartbeats(self) -> None:
        while True:
            self.driver.send(REPORTS, Heartbeat())
            time.sleep(_HEARTBEAT_SECONDS)

    def _start_thread(self, work: Callable[[], object]) -> None:
        threading.Thread(target=self._run_guarded, args=(work,), daemon=True).start()

    def _run_guarded(self, work: Callable[[], object]) -> NoReturn:
        """Run a loop that should never end, and report its error to the driver."""
        try:
            with torch.inference_mode():
                work()
        except Exception as error:
            if isinstance(error, InputError):
                failure = Failure(str(error), is_input_error=True)
            else:
                time.sleep(_FAILURE_DELAY_SECONDS)
                traceback.print_exc()
                failure = Failure(repr(error), is_input_error=False)
            self.driver.send(REPORTS, failure)
            threading.Event().wait()  # stay alive, so that no peer fails before the driver has read the report
        finally:
            os._exit(1)


def _join_groups(options: Options, rank: int, store: dist.Store, local_host: str) -> Ranks:
    """Join the rank's process groups. None of them is torch's default group."""
    on_gpu = options.device != "cpu"
    if on_gpu:
        torch.cuda.set_device(options.device)

    interleaver = Interleaver()
    joined: dict[tuple[range, bool], Group] = {}  # roles with the same members share one group
    groups: dict[str, Any] = {}
    for role, members in Layout.of(options).groups(rank).items():
        uses_nccl = on_gpu and role != "world"
        if (members, uses_nccl) not in joined:
            joined[members, uses_nccl] = Group(
                members.index(rank),
                len(members),
                _open_backend(store, members, rank, uses_nccl, local_host) if len(members) > 1 else None,
                before_wait=interleaver.switch,
                deterministic=options.enable_deterministic_inference,
            )
        groups[role] = joined[members, uses_nccl]
    return Ranks(
        **groups,
        expert_blocks=options.ep_size,
        moves_experts=options.enable_eplb,
        splits_tokens=options.enable_prefill_cp,
        interleaver=interleaver,
    )


def _use_symmetric_memory(options: Options, choice: ModelChoice, ranks: Ranks, store: dist.Store) -> None:
    """Give symmetric memory to the groups that add the layers' outputs. Where that fails, log why and go on."""
    device = torch.device(options.device)
    dtype = choose_dtype(options, choice, device).dtype
    members = Layout.of(options).groups(ranks.world.rank)
    groups = {members["attention"]: ranks.attention, members["stage"]: ranks.stage}  # the two may be one
    for group_members, group in groups.items():
        if group.size == 1:
            continue
        name = f"tritium-{group_members.start}-to-{group_members[-1]}"
        try:
            if group.deterministic:
                raise Unavailable("enable_deterministic_inference adds the ranks' terms itself")
            group_store = dist.PrefixStore(name, store)
            group.symmetric = join_symmetric_memory(name, group.backend, group_store, device, dtype, ranks.interleaver)
        except Unavailable as reason:
            if group.rank == 0:
                message = "enable_torch_symm_mem has no effect on ranks %d to %d: %s"
                _log.warning(message, group_members.start, group_members[-1], reason)


def _open_backend(store: dist.Store, members: range, rank: int, uses_nccl: bool, local_host: str) -> Any:
    """Join one process group, on NCCL or on gloo."""
    backend_class: Any = dist.ProcessGroupNCCL if uses_nccl else dist.ProcessGroupGloo
    if uses_nccl:
        settings = backend_class.Options()
    else:
        settings = backend_class._Options()
        settings._devices = [backend_class.create_device(local_host)]
        settings._threads = 2
    settings._timeout = _COLLECTIVE_TIMEOUT
    group_store = dist.PrefixStore(f"{members} {uses_nccl}", store)
    return backend_class(group_store, members.index(rank), len(members), settings)
