"""The front's links to all ranks. If one rank fails, ends or falls silent, all are ended and every answer fails."""

import hmac
import socket
import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from itertools import count
from typing import Any

from torch.distributed import TCPStore

from tritium.engine.config.layout import Layout
from tritium.engine.distributed.node import Node
from tritium.engine.distributed.wire import Link, Message, encode
from tritium.errors import EngineError, InputError

SILENT_SECONDS = 8  # a rank sends a heartbeat each second
_TICK_SECONDS = 0.25
_HELLO_SECONDS, _HELLO_BYTES = 5, 1 << 20


class _Peer:
    def __init__(self, link: Link) -> None:
        self.link, self.ready = link, Future[Any]()
        self.pending: dict[int, tuple[Future[Any], bool]] = {}  # and whether the watchdog times it
        # Counted in ticks of the watchdog, so that a pause of this process is not blamed on the ranks.
        self.silent = self.waited = 0.0


class WorkerPool:
    def __init__(self, layout: Layout, step_seconds: float, join_seconds: float) -> None:
        self.layout, self.step_seconds, self.join_seconds = layout, step_seconds, join_seconds
        self.peers: dict[int, _Peer] = {}
        self.nodes: dict[int, Link] = {}
        self.node: Node | None = None
        self.store: TCPStore | None = None  # where groups find each other; NCCL goes on using it
        self.ids, self.lock, self.news = count(), threading.RLock(), threading.Event()
        self.lost, self.is_closing, self.ended = Future[None](), False, threading.Event()

    def assemble(self, listener: socket.socket, node: Node, secret: str, facts: Message) -> list[Any]:
        """Wait until every rank has joined and loaded. Give what each says of itself."""
        host = listener.getsockname()[0]
        # Left to itself, the store would listen on every interface.
        own = socket.create_server((host, 0), family=listener.family)
        port = own.getsockname()[1]
        self.store = TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=own.detach())
        threading.Thread(target=self._watch, name="tritium-watchdog", daemon=True).start()
        listener.settimeout(_TICK_SECONDS)
        deadline = time.monotonic() + self.join_seconds
        while len(self.peers) < self.layout.size:
            self.check()
            if node.process.poll() is not None:
                raise EngineError(node.verdict().get("error", "this machine's ranks have ended"))
            if time.monotonic() > deadline:
                absent = [rank for rank in range(self.layout.size) if rank not in self.peers]
                raise EngineError(f"ranks {absent} did not join within dist_timeout={self.join_seconds:g} seconds")
            with suppress(TimeoutError):
                self._greet(Link(listener.accept()[0]), secret, facts, port)
        listener.close()
        return [self.peers[rank].ready.result() for rank in range(self.layout.size)]

    def check(self) -> None:
        if self.lost.done():
            self.lost.result()

    def ask(
        self, ranks: Iterable[int], message: Message, answering: Iterable[int] | None = None, is_timed: bool = True
    ) -> list[Future[Any]]:
        """Each rank takes its messages in the order that they were sent. All answer, unless only some are named."""
        ranks, number = list(ranks), next(self.ids)
        futures = {rank: Future[Any]() for rank in (ranks if answering is None else answering)}
        with self.lock:
            self.check()
            for rank, future in futures.items():
                self.peers[rank].pending[number] = future, is_timed
        data = encode(message | {"id": number})
        for rank in ranks:
            with suppress(OSError):  # its reader says why
                self.peers[rank].link.send(data)
        return list(futures.values())

    def close(self, error: BaseException | None = None) -> None:
        """End all ranks, on every machine, and wait for this one's."""
        with self.lock:
            is_first, self.is_closing = not self.is_closing, True
            error = self.lost.exception() if self.lost.done() else error
            failure = error or EngineError("the engine has been shut down")
            with suppress(InvalidStateError):
                self.lost.set_exception(failure)
        if not is_first:
            self.ended.wait()
            return
        for link in list(self.nodes.values()):
            with suppress(OSError):
                link.send({"error": str(error), "is_input": isinstance(error, InputError)} if error else {})
            link.close()
        for peer in list(self.peers.values()):
            peer.link.close()
            for future in peer.ready, *(future for future, _ in list(peer.pending.values())):
                if not future.done():
                    future.set_exception(failure)
        self.news.set()
        if self.node:
            self.node.end()
        self.store = None
        self.ended.set()

    def _greet(self, link: Link, secret: str, facts: Message, store_port: int) -> None:
        """Whoever else connects is dropped, and harms nothing."""
        try:
            link.socket.settimeout(_HELLO_SECONDS)
            hello = link.receive(_HELLO_BYTES)
            link.socket.settimeout(None)
            kind = "node" if "node" in hello else "rank"
            number, most = hello[kind], self.layout.site.total if kind == "node" else self.layout.size
            theirs = dict(hello.get("facts", {}))
            if not hmac.compare_digest(hello["secret"], secret) or type(number) is not int:
                return link.close()
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RuntimeError):
            return link.close()
        if kind == "rank":
            if number in self.peers or not 0 <= number < most:
                return link.close()
            self.peers[number] = _Peer(link)
            return threading.Thread(target=self._read, args=(number,), name="tritium-rank", daemon=True).start()
        is_taken, self.nodes[number if number not in self.nodes else -1] = number in self.nodes, link
        if name := next((name for name in facts if theirs.get(name) != facts[name]), None):
            raise InputError(f"machine {number} has {name}={theirs.get(name)!r}, and machine 0 has {facts[name]!r}")
        if is_taken:
            raise InputError(f"two machines have node_rank={number}")
        with suppress(OSError):
            link.send({"store_port": store_port})

    def _read(self, rank: int) -> None:
        peer = self.peers[rank]
        try:
            while "error" not in (message := peer.link.receive()):
                peer.silent = 0
                with self.lock:
                    if self.lost.done():
                        return
                    if "ready" in message:
                        peer.ready.set_result(message["ready"])
                    elif "id" in message:
                        future, is_timed = peer.pending.pop(message["id"])
                        peer.waited *= not is_timed
                        future.set_result(message["answer"])
                        self.news.set()
            is_input = message["is_input"] and not peer.ready.done()
            error = InputError(message["error"]) if is_input else EngineError(f"rank {rank} failed: {message['error']}")
        except Exception as cause:
            error = EngineError(f"rank {rank} has ended, or its machine is out of reach ({cause})")
        self.close(error)

    def _watch(self) -> None:
        while not self.ended.wait(_TICK_SECONDS):
            for rank, peer in list(self.peers.items()):
                is_waiting = any(is_timed for _, is_timed in list(peer.pending.values()))
                peer.silent, peer.waited = peer.silent + _TICK_SECONDS, (peer.waited + _TICK_SECONDS) * is_waiting
                if peer.silent > (limit := SILENT_SECONDS if peer.ready.done() else self.join_seconds):
                    return self.close(EngineError(f"rank {rank} is stuck: it has been silent for {limit:g} seconds"))
                if peer.waited > self.step_seconds:
                    cause = f"a step took more than watchdog_timeout={self.step_seconds:g} seconds"
                    return self.close(EngineError(f"rank {rank} or one that it waits for is stuck: {cause}"))
