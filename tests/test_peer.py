"""Calls between two ends of a channel: each style of method, errors, and an end that does not read."""

import asyncio
import socket
import threading
from concurrent.futures import Future
from pathlib import Path

import pytest

from tritium.errors import EngineError, InputError
from tritium.messaging import Channel
from tritium.messaging.peer import Peer, not_forwarded, one_way, quick


class Notebook:
    def __init__(self):
        self.notes = []
        self.gate = threading.Event()
        self.later = Future()

    @one_way
    def note(self, text: bytes) -> None:
        self.notes.append(text)

    @quick
    def first_bytes(self, count: int = 1) -> list[bytes]:
        return [note[:count] for note in self.notes]

    def wait_for_gate(self) -> bool:
        return self.gate.wait(60)

    def promise(self) -> Future[int]:
        return self.later

    async def divide(self, dividend: int, *, divisor: int) -> float:
        if dividend < 0:
            raise InputError("negative")
        return dividend / divisor

    @not_forwarded
    def save(self, path: Path) -> None:
        pass


@pytest.fixture
def ends():
    peers = [Peer(Channel(end), "gone") for end in socket.socketpair()]
    yield peers
    peers[0].close()


def test_sending_to_an_end_that_does_not_read_never_blocks_and_keeps_the_order(ends):
    here, there = ends
    there.offer("notebook", Notebook())
    here.start()
    notebook = here.proxy("notebook", Notebook)
    for number in range(50):
        notebook.note(bytes([number]) * (1 << 18))  # far more than the socket holds
    there.start()
    assert notebook.first_bytes() == [bytes([number]) for number in range(50)]


def test_a_call_that_blocks_holds_up_no_other_and_errors_keep_their_kind(ends):
    here, there = ends
    target = Notebook()
    notebook = here.proxy("notebook", Notebook)

    async def converse():
        there.offer("notebook", target, event_loop=asyncio.get_running_loop())
        here.start()
        there.start()
        blocked = asyncio.create_task(asyncio.to_thread(notebook.wait_for_gate))
        promised = notebook.promise()
        assert await notebook.divide(3, divisor=2) == 1.5
        with pytest.raises(InputError, match="negative"):
            await notebook.divide(-1, divisor=2)
        with pytest.raises(EngineError, match="ZeroDivisionError"):
            await notebook.divide(1, divisor=0)
        assert not blocked.done() and not promised.done()
        target.gate.set()
        target.later.set_result(7)
        assert await blocked and promised.result(60) == 7

    asyncio.run(converse())


def test_waiting_and_later_calls_fail_once_the_other_end_has_closed(ends):
    here, there = ends
    here.start()
    notebook = here.proxy("notebook", Notebook)
    promised = notebook.promise()
    there.close()
    for call in (promised.result, notebook.first_bytes):
        with pytest.raises(EngineError, match="gone"):
            call()


def test_a_method_whose_types_cannot_be_sent_is_named(ends):
    class Files:
        def read(self, path: Path) -> bytes: ...

    with pytest.raises(TypeError, match=r"Files\.read.*Path"):
        ends[0].offer("files", Files())
