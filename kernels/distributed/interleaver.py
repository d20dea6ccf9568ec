"""Runs two functions by turns, so that each computes while the other's collective is under way."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

import torch

T = TypeVar("T")


class Interleaver:
    """Each function has a thread, since a layer is plain Python that cannot be suspended otherwise.

    Only one runs at a time, and they switch at every collective, so all ranks start their collectives in one order.
    For that, a `Group` is given `switch` to call between starting a collective and waiting for it.
    """

    def __init__(self) -> None:
        self._second_thread = ThreadPoolExecutor(1, "tritium-micro-batch")  # it starts at its first use
        self._turns: dict[int, tuple[threading.Semaphore, threading.Semaphore]] = {}  # by thread: its own, the other's

    def run(self, first: Callable[[], T], second: Callable[[], T]) -> tuple[T, T]:
        """Run both functions, of which `first` leads, on the caller's stream. Return their results."""
        stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
        first_turn = threading.Semaphore(1)
        second_turn = threading.Semaphore(0)
        has_ended = threading.Event()

        def take_turns(function: Callable[[], T], turn: threading.Semaphore, other_turn: threading.Semaphore) -> T:
            """Wait for the first turn, then run a function with `switch` in effect."""
            turn.acquire()
            if not has_ended.is_set():
                self._turns[threading.get_ident()] = turn, other_turn
            try:
                if stream:
                    torch.cuda.set_stream(stream)
                with torch.inference_mode():
                    return function()
            finally:  # the other function goes on alone
                has_ended.set()
                self._turns.clear()
                other_turn.release()

        second_result = self._second_thread.submit(copy_context().run, take_turns, second, second_turn, first_turn)
        return take_turns(first, first_turn, second_turn), second_result.result()

    @property
    def is_taking_turns(self) -> bool:
        """Whether this thread runs one of two functions, neither of which has ended."""
        return threading.get_ident() in self._turns

    def switch(self) -> None:
        """Let the other function run until its next collective. Outside `run`, do nothing."""
        if turns := self._turns.get(threading.get_ident()):
            turn, other_turn = turns
            other_turn.release()
            turn.acquire()
