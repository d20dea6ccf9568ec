"""The driver's connections to all ranks. If one rank fails, ends or falls silent, all end and every call fails."""

import hmac
import socket
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any, NamedTuple, cast

from torch.distributed import TCPStore

from tritium.engine.config.layout import Layout
from tritium.engine.distributed.commands import (
    CALLS,
    REPORTS,
    Answer,
    AnyCommand,
    Call,
    Command,
    Failure,
    Ready,
    Reply,
)
from tritium.engine.distributed.handshake import HELLO, NODE_STATUS, NodeConfig, NodeHello, RankHello, Shutdown, Welcome
from tritium.engine.distributed.rank.node import Node
from tritium.errors import EngineError, InputError
from tritium.messaging import Channel, MessageError

SILENT_SECONDS = 8  # a rank sends a heartbeat each second
_TICK_SECONDS = 0.25
_HELLO_SECONDS = 5


class _PendingCall(NamedTuple):
    """A call that a rank has not answered yet."""

    future: Future[Any]
    is_timed: bool  # by the watchdog


class _Rank:
    """The driver's view of one rank."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.ready = Future[Ready]()
        self.pending: dict[int, _PendingCall] = {}
        # Both are counted in ticks of the watchdog, so that a pause of this process is not blamed on the rank.
        self.silent_seconds = 0.0  # since its last message
        self.waited_seconds = 0.0  # since it last answered a timed call, while it has one


class WorkerPool:
    """Sends commands to ranks and collects their answers. It has a thread for each rank, and a watchdog."""

    def __init__(self, layout: Layout, step_seconds: float, join_seconds: float) -> None:
        self.layout = layout
        self.step_seconds = step_seconds
        self.join_seconds = join_seconds
        self.ranks: dict[int, _Rank] = {}
        self.node_channels: list[Channel] = []  # to the supervisor of each machine
        self.node_ranks: set[int] = set()
        self.node: Node | None = None  # this machine's supervisor
        self.store: TCPStore | None = None  # where process groups find each other; NCCL goes on using it
        self.call_ids = count()
        self.lock = threading.RLock()
        self.news = threading.Event()  # set whenever a rank answers
        self.lost = Future[None]()  # fails with the reason once the ranks are gone
        self.allows_silence = False
        self.is_closing = False
        self.closed = threading.Event()

    def assemble(self, listener: socket.socket, node: Node, config: NodeConfig) -> list[Ready]:
        """Wait until every rank has joined and loaded, and return each one's report."""
        store_port = self._open_store(listener)
        threading.Thread(target=self._watch, name="tritium-watchdog", daemon=True).start()
        listener.settimeout(_TICK_SECONDS)
        deadline = time.monotonic() + self.join_seconds
        while len(self.ranks) < self.layout.size:
            self.check()
            if node.process.poll() is not None:
                raise EngineError(node.wait().error or "this machine's ranks have ended")
            if time.monotonic() > deadline:
                absent = [rank for rank in range(self.layout.size) if rank not in self.ranks]
                raise EngineError(f"ranks {absent} did not join within dist_timeout={self.join_seconds:g} seconds")
            with suppress(TimeoutError):
                connected, _ = listener.accept()
                self._greet(Channel(connected), config, store_port)
        listener.close()
        return [self.ranks[rank].ready.result() for rank in range(self.layout.size)]

    def check(self) -> None:
        """Raise the reason why the ranks are gone, if they are."""
        if self.lost.done():
            self.lost.result()

    def ask(
        self,
        ranks: Iterable[int],
        command: Command[Answer],
        answering: Iterable[int] | None = None,
        is_timed: bool = True,
    ) -> list[Future[Answer]]:
        """Send a command to some ranks, and return a future for each answer.

        Each rank receives its commands in the order in which they were sent. All of `ranks` answer, unless `answering`
        names some. The watchdog ends the engine if a call that `is_timed` waits too long.
        """
        ranks = list(ranks)
        call_id = next(self.call_ids)
        frame = CALLS.encode(Call(call_id, cast(AnyCommand, command)))
        if answering is None:
            answering = ranks
        futures: dict[int, Future[Answer]] = {rank: Future() for rank in answering}
        with self.lock:
            self.check()
            for rank, future in futures.items():
                self.ranks[rank].pending[call_id] = _PendingCall(future, is_timed)
        for rank in ranks:
            with suppress(OSError):  # the thread that reads from this rank reports why
                self.ranks[rank].channel.send_frame(frame)
        return list(futures.values())

    @contextmanager
    def allowing_silence(self) -> Iterator[None]:
        """During the block, let ranks be silent for as long as they may be while they load."""
        self.allows_silence = True
        try:
            yield
        finally:
            self.allows_silence = False

    def close(self, error: BaseException | None = None) -> None:
        """End all ranks, on every machine, and wait for this machine's. Every open call fails."""
        with self.lock:
            is_first = not self.is_closing
            self.is_closing = True
            if self.lost.done():
                error = self.lost.exception()
            failure = error or EngineError("the engine has been shut down")
            with suppress(InvalidStateError):
                self.lost.set_exception(failure)
        if not is_first:
            self.closed.wait()
            return
        shutdown = Shutdown(str(error), isinstance(error, InputError)) if error else Shutdown()
        for channel in list(self.node_channels):
            with suppress(OSError):
                channel.send(NODE_STATUS, shutdown)
            channel.close()
        for rank in list(self.ranks.values()):
            rank.channel.close()
            futures = [rank.ready, *(call.future for call in list(rank.pending.values()))]
            for future in futures:
                if not future.done():
                    future.set_exception(failure)
        self.news.set()
        if self.node:
            self.node.end()
        self.store = None
        self.closed.set()

    def _open_store(self, listener: socket.socket) -> int:
        """Open the store on the listener's interface, and return its port. Left to itself, it would listen on all."""
        host = listener.getsockname()[0]
        server = socket.create_server((host, 0), family=listener.family)
        port: int = server.getsockname()[1]
        self.store = TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=server.detach())
        return port

    def _greet(self, channel: Channel, config: NodeConfig, store_port: int) -> None:
        """Admit a machine or a rank. Whoever else connects is dropped, and harms nothing."""
        hello = _receive_hello(channel, config.secret)
        if isinstance(hello, NodeHello):
            self._add_node(channel, hello, config.facts, store_port)
        elif hello and hello.rank in range(self.layout.size) and hello.rank not in self.ranks:
            self.ranks[hello.rank] = _Rank(channel)
            threading.Thread(target=self._read_reports, args=(hello.rank,), name="tritium-rank", daemon=True).start()
        else:
            channel.close()

    def _add_node(self, channel: Channel, hello: NodeHello, facts: dict[str, Any], store_port: int) -> None:
        """Let a machine start its ranks, or raise `InputError` if it does not agree with this one."""
        self.node_channels.append(channel)  # first, so that `close` tells it of an error below
        for name, value in facts.items():
            if hello.facts.get(name) != value:
                their_value = f"machine {hello.node_rank} has {name}={hello.facts.get(name)!r}"
                raise InputError(f"{their_value}, and machine 0 has {value!r}")
        if hello.node_rank in self.node_ranks:
            raise InputError(f"two machines have node_rank={hello.node_rank}")
        self.node_ranks.add(hello.node_rank)
        with suppress(OSError):
            channel.send(NODE_STATUS, Welcome(store_port))

    def _read_reports(self, number: int) -> None:
        """Take one rank's messages until it fails or ends, and then end the others."""
        rank = self.ranks[number]
        error: Exception
        try:
            while True:
                report = rank.channel.receive(REPORTS)
                if isinstance(report, Failure):
                    break
                rank.silent_seconds = 0
                with self.lock:
                    if self.lost.done():
                        return
                    if isinstance(report, Reply):
                        self._resolve(rank, report)
                    elif isinstance(report, Ready):
                        rank.ready.set_result(report)
            if report.is_input_error and not rank.ready.done():
                error = InputError(report.error)
            else:
                error = EngineError(f"rank {number} failed: {report.error}")
        except MessageError as cause:
            error = EngineError(f"rank {number} is not understood: {cause}")
        except Exception as cause:
            error = EngineError(f"rank {number} has ended, or its machine is out of reach ({cause})")
        self.close(error)

    def _resolve(self, rank: _Rank, reply: Reply) -> None:
        call = rank.pending.pop(reply.call_id)
        if call.is_timed:
            rank.waited_seconds = 0
        call.future.set_result(reply.answer)
        self.news.set()

    def _watch(self) -> None:
        """End all ranks as soon as one is stuck."""
        while not self.closed.wait(_TICK_SECONDS):
            for number, rank in list(self.ranks.items()):
                is_awaited = any(call.is_timed for call in list(rank.pending.values()))
                rank.silent_seconds += _TICK_SECONDS
                rank.waited_seconds = rank.waited_seconds + _TICK_SECONDS if is_awaited else 0
                limit = SILENT_SECONDS if rank.ready.done() and not self.allows_silence else self.join_seconds
                if rank.silent_seconds > limit:
                    self.close(EngineError(f"rank {number} is stuck: it has been silent for {limit:g} seconds"))
                    return
                if rank.waited_seconds > self.step_seconds:
                    cause = f"a step took more than watchdog_timeout={self.step_seconds:g} seconds"
                    self.close(EngineError(f"rank {number} or one that it waits for is stuck: {cause}"))
                    return


def _receive_hello(channel: Channel, secret: str) -> NodeHello | RankHello | None:
    """Return the first message on a connection, or None if it is late, is malformed or lacks the secret."""
    try:
        channel.socket.settimeout(_HELLO_SECONDS)
        hello = channel.receive(HELLO)
        channel.socket.settimeout(None)
    except (OSError, MessageError):
        return None
    knows_secret = hello.secret.isascii() and hmac.compare_digest(hello.secret, secret)
    return hello if knows_secret else None
