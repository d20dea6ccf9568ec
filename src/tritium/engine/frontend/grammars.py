"""Structured output by llguidance, which runs in a process for each grammar (see `grammar_worker`).

A grammar compiles while the caller's thread waits; the core only asks for masks.
"""

import itertools
import json
import socket
import subprocess
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tritium.engine.frontend import grammar_worker
from tritium.engine.frontend.grammar_worker import (
    COMPILE,
    COMPILE_SECONDS,
    GRAMMAR_BYTES,
    LOAD_TOKENIZER,
    MASK_SECONDS,
    MATCHER_COMMANDS,
    REPLIES,
    Advance,
    Compile,
    Done,
    Failed,
    LoadTokenizer,
    Masks,
    Release,
)
from tritium.engine.frontend.json_schemas import json_rule
from tritium.errors import EngineError, InputError
from tritium.messaging import Channel, Codec, Message, start_child

_KEPT_GRAMMARS = 64  # the most recently used grammars, which keep their processes
_PINNED_GRAMMARS = 16  # further grammars that keep theirs, since they are slow to compile
_QUICK_COMPILE_SECONDS = 0.1
_OTHER_LIMITS_TEXT = f"{GRAMMAR_BYTES >> 20} MiB of memory, or a chain of rules or references that overflows the stack"


def _send(connection: Channel, codec: Codec[Message], message: Message) -> None:
    """Send a message. If the process has ended, the next `_receive` says so."""
    with suppress(OSError):
        connection.send(codec, message)


def _receive(connection: Channel) -> Done | Masks | Failed | None:
    """Return the next reply, or None if the process has ended."""
    try:
        return connection.receive(REPLIES)
    except OSError:
        return None


class ForkServer:
    """The process that holds the tokenizer and forks a process for each grammar."""

    def __init__(self, tokenizer: Any, num_tokens: int, eos_ids: list[int]) -> None:
        backend = copy(tokenizer.backend_tokenizer)
        backend.no_padding()
        backend.no_truncation()
        # The tokenizer's threads would not survive a fork.
        self.process, self.control = start_child(grammar_worker.__name__, {"TOKENIZERS_PARALLELISM": "false"})
        self.close = weakref.finalize(self, self._end, self.control, self.process)
        _send(self.control, LOAD_TOKENIZER, LoadTokenizer(backend.to_str(), num_tokens, eos_ids))
        answer = _receive(self.control)
        if answer is None:
            raise EngineError("the process for structured output did not start")
        if isinstance(answer, Failed):
            raise InputError(f"structured output cannot use this model's tokenizer: {answer.error}")

    def fork(self) -> Channel:
        """Return a connection to a new process, which ends when the connection is dropped."""
        engine_end, grammar_end = socket.socketpair()
        connection = Channel(engine_end)
        with grammar_end:
            socket.send_fds(self.control.socket, [b"."], [grammar_end.fileno()])
        return connection

    @staticmethod
    def _end(control: Channel, process: subprocess.Popen[bytes]) -> None:
        control.close()
        process.kill()
        process.wait()


@dataclass(eq=False)
class Grammar:
    """A grammar that has compiled. The requests that have its text share it.

    Its process lives while it is among the latest used, or a running request follows it. So a long queue of different
    grammars does not need a process for each: one that has lost its process compiles again when its turn comes.
    """

    kind: str
    text: str
    connection: weakref.ref[Channel] | None = None
    pinned: Channel | None = None  # a few that are slow to compile again between two steps keep their processes
    has_crashed: bool = False


class GrammarMatcher:
    """One request's place in its grammar. It follows the request's output, so a retraction changes nothing."""

    def __init__(self, grammars: "Grammars", grammar: Grammar, matcher_id: int) -> None:
        self.grammars = grammars
        self.grammar = grammar
        self.matcher_id = matcher_id
        self.connection: Channel | None = None  # from its first mask on
        self.num_consumed = 0

    def connect(self) -> Channel:
        """Return the connection to the grammar's process, and keep that process alive until `release`."""
        if self.connection is None:
            self.connection = self.grammars.connect(self.grammar)
        return self.connection

    def release(self) -> None:
        """Free its matcher, once the request has ended."""
        if self.connection is not None:
            _send(self.connection, MATCHER_COMMANDS, [Release(self.matcher_id)])
            self.connection = None
            self.num_consumed = 0


class MaskRequest(NamedTuple):
    """The masks that one request needs in a step: one after its output, and one after each of its draft tokens."""

    matcher: GrammarMatcher
    output: np.ndarray  # the tokens that the request has generated
    # [1 + draft tokens, words]: gets a bit for each token that may follow. A draft token that must not be accepted
    # gets only zeros.
    masks: np.ndarray
    draft_ids: Sequence[int] = ()
    draft_parents: Sequence[int] = ()  # for each draft token, the row of `masks` that precedes it


def fill_masks(requests: Sequence[MaskRequest]) -> dict[GrammarMatcher, str]:
    """Write each request's masks, and return an error for each matcher that failed. Grammars work in parallel."""
    failures: dict[GrammarMatcher, str] = {}
    batches: dict[Channel, list[MaskRequest]] = {}
    for request in requests:
        try:
            batches.setdefault(request.matcher.connect(), []).append(request)
        except (InputError, EngineError) as error:
            failures[request.matcher] = f"its grammar failed: {error}"

    for connection, batch in batches.items():
        commands = []
        for request in batch:
            new_tokens = request.output[request.matcher.num_consumed :].tolist()
            commands.append(Advance(request.matcher.matcher_id, new_tokens, request.draft_ids, request.draft_parents))
        _send(connection, MATCHER_COMMANDS, commands)

    for connection, batch in batches.items():
        for request in batch:
            matcher = request.matcher
            matcher.num_consumed = len(request.output)
            answer = _receive(connection)
            if isinstance(answer, Masks):
                _read_masks(answer, request.masks)
            elif isinstance(answer, Failed):
                failures[matcher] = f"its grammar failed: {answer.error[:200]}"
            else:
                matcher.grammar.has_crashed = True
                failures[matcher] = (
                    f"its grammar failed: a mask needs more than {MASK_SECONDS} s of CPU time, {_OTHER_LIMITS_TEXT}"
                )
    return failures


def _read_masks(answer: Masks, masks: np.ndarray) -> None:
    """Fill `masks` [nodes, words] from an answer of `grammar_worker.serve_masks`."""
    num_words = masks.shape[1]
    has_mask = np.array(answer.has_mask)
    received = np.frombuffer(answer.bits, masks.dtype).reshape(has_mask.sum(), -1)
    # A tokenizer may have more tokens than the model has rows. Those can never be sampled.
    masks[has_mask] = received[:, :num_words]
    masks[~has_mask] = 0


class Grammars:
    """Compiles the grammars of one engine, and keeps the latest.

    A frontend in another process than the core gives `compile_remotely`, since the core needs the grammars' processes.
    """

    def __init__(
        self,
        tokenizer: Any,
        vocab_size: int,
        eos_ids: Sequence[int],
        compile_remotely: Callable[[str, str], Grammar] | None = None,
    ) -> None:
        self.compile_remotely = compile_remotely
        self.hf_tokenizer = tokenizer
        self.vocab_size = vocab_size
        self.eos_ids = list(eos_ids)
        self.matcher_ids = itertools.count()
        self.known: weakref.WeakValueDictionary[tuple[str, str], Grammar] = weakref.WeakValueDictionary()
        self.latest: OrderedDict[Grammar, Channel] = OrderedDict()
        self.pinned: weakref.WeakSet[Channel] = weakref.WeakSet()
        self.lock = threading.Lock()  # for `known`, `latest` and `pinned`
        self.fork_server: ForkServer | None = None
        self.fork_lock = threading.Lock()

    @cached_property
    def tokenizer(self) -> Any:
        """llguidance's view of the tokenizer, which knows each token's bytes."""
        from llguidance.hf import from_tokenizer

        self._check_tokenizer()
        try:
            return from_tokenizer(self.hf_tokenizer, max(self.vocab_size, len(self.hf_tokenizer)), self.eos_ids)
        except ValueError as error:
            raise InputError(f"structured output cannot use this model's tokenizer: {error}") from None

    def new_matcher(self, kind: str, text: str) -> GrammarMatcher:
        """Return a new request's matcher at the start of a grammar, which is compiled if need be."""
        return self.matcher_for(self.compiled(kind, text))

    def matcher_for(self, grammar: Grammar) -> GrammarMatcher:
        """Return a new request's matcher at the start of a grammar that has compiled."""
        return GrammarMatcher(self, grammar, next(self.matcher_ids))

    def compiled(self, kind: str, text: str) -> Grammar:
        """Return the grammar with this text, or raise `InputError` if it is not valid or passes a limit."""
        if self.compile_remotely:
            return self.compile_remotely(kind, text)
        with self.lock:
            grammar = self.known.get((kind, text))
            if grammar is None or grammar.has_crashed:
                grammar = self.known[kind, text] = Grammar(kind, text)
        self.connect(grammar)
        return grammar

    def connect(self, grammar: Grammar) -> Channel:
        """Return the connection to a grammar's process, which is started if there is none."""
        if grammar.has_crashed:
            raise InputError(f"an earlier mask needed more than {MASK_SECONDS} s of CPU time, {_OTHER_LIMITS_TEXT}")
        connection = grammar.connection() if grammar.connection else None
        if connection is None:
            connection = self._compile(grammar)
        with self.lock:
            self.latest[grammar] = connection
            self.latest.move_to_end(grammar)
            if len(self.latest) > _KEPT_GRAMMARS:
                self.latest.popitem(last=False)
        return connection

    def close(self) -> None:
        """End the processes that no request needs."""
        with self.lock:
            self.latest.clear()
        if self.fork_server:
            self.fork_server.close()

    def _compile(self, grammar: Grammar) -> Channel:
        """Compile a grammar in a new process, and return the connection to it."""
        kind = grammar.kind
        text = grammar.text
        if kind == "json_schema":
            try:
                text = "start: answer\n" + json_rule("answer", json.loads(text))
            except (ValueError, RecursionError) as error:
                raise InputError(f"{kind} is not valid: {str(error)[:300]}") from None
        connection = self._fork()
        started = time.monotonic()
        _send(connection, COMPILE, Compile(kind, text))
        answer = _receive(connection)
        if answer is None:
            raise InputError(
                f"{kind} is too complex: it needs more than {COMPILE_SECONDS} s of CPU time, {_OTHER_LIMITS_TEXT}"
            )
        if isinstance(answer, Failed):
            raise InputError(f"{kind} is not valid: {answer.error[:300]}")
        grammar.connection = weakref.ref(connection)
        is_slow = time.monotonic() - started > _QUICK_COMPILE_SECONDS
        with self.lock:
            if is_slow and len(self.pinned) < _PINNED_GRAMMARS:
                self.pinned.add(connection)
                grammar.pinned = connection
        return connection

    def _fork(self) -> Channel:
        """Return a connection to a new process. The fork server is started first if it does not run."""
        self._check_tokenizer()
        with self.fork_lock:
            try:
                if self.fork_server is None or self.fork_server.process.poll() is not None:
                    self.fork_server = ForkServer(
                        self.hf_tokenizer, max(self.vocab_size, len(self.hf_tokenizer)), self.eos_ids
                    )
                return self.fork_server.fork()
            except OSError as error:
                raise EngineError(f"cannot start a process for structured output: {error}") from None

    def _check_tokenizer(self) -> None:
        if self.hf_tokenizer is None or not self.eos_ids:
            raise InputError("structured output needs a tokenizer and an end-of-sequence token")
        if not hasattr(self.hf_tokenizer, "backend_tokenizer"):
            raise InputError("structured output cannot use this model's tokenizer: it needs a tokenizer.json")
