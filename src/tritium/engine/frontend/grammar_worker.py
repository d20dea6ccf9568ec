"""The processes in which llguidance runs, one for each grammar.

A grammar is a program that a user wrote. It can overflow llguidance's stack or take gigabytes, while it compiles or at
any later mask, and a thread cannot be stopped. So each grammar gets a process with limits on time and memory, which the
operating system ends if it passes them.

This module runs as a process of its own, and must import neither torch nor numpy. It loads the tokenizer once, and then
forks for each socket that the engine sends it, so that a new grammar costs milliseconds. Every process ends when its
socket closes.
"""

import json
import mmap
import os
import re
import resource
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tritium.messaging import Channel, Codec, parent_channel

# Times are CPU time, so that a busy machine does not fail a valid grammar.
COMPILE_SECONDS = 5
MASK_SECONDS = 1
DRAFT_SECONDS = 0.1  # after this, the rest of a request's draft tokens get no masks
GRAMMAR_BYTES = 512 << 20
MATCHER_BYTES = 32 << 20  # more, for each request that follows the grammar

_VIOLATION = (
    "the answer violates a part of the schema that is checked only at the end: "
    "oneOf, uniqueItems, propertyNames or format"
)

# A Lark comment that goes on with the name of a captured rule, and the schema that its text must match.
CHECK_COMMENT = "// check against schema:"

# Left to tokenise fixed text itself, llguidance picks an added token where the text spells one, and then rejects it.
_UNFORCED = '\n%llguidance {"no_forcing": true}'


class LoadTokenizer(NamedTuple):
    """The fork server's first message. Its reply is `Done` or `Failed`."""

    tokenizer_json: str
    num_tokens: int
    eos_ids: list[int]


class Compile(NamedTuple):
    """The first message of a grammar's process. Its reply is `Done` or `Failed`."""

    syntax: str  # see `compile_grammar`
    text: str


class Advance(NamedTuple):
    """Advances one request's matcher, and asks for its masks. Its reply is `Masks` or `Failed`."""

    matcher_id: int
    token_ids: list[int]  # those that the request has generated since its last mask
    draft_ids: Sequence[int]
    draft_parents: Sequence[int]  # see `draft_masks`


class Release(NamedTuple):
    """Frees the matcher of a request that has ended. It has no reply."""

    matcher_id: int


class Done(NamedTuple):
    """The reply that a tokenizer has loaded, or that a grammar has compiled."""


class Masks(NamedTuple):
    """The masks of a draft's nodes. Node 0 is the matcher's own place, and the only one without draft tokens."""

    has_mask: list[bool]  # for each node
    bits: bytes  # the masks of the nodes that have one, end to end


class Failed(NamedTuple):
    """The reply that a tokenizer, a grammar or a mask has failed, with the reason."""

    error: str


LOAD_TOKENIZER: Codec[LoadTokenizer] = Codec(LoadTokenizer)
COMPILE: Codec[Compile] = Codec(Compile)
MATCHER_COMMANDS: Codec[Sequence[Advance | Release]] = Codec(Sequence[Advance | Release])
REPLIES: Codec[Done | Masks | Failed] = Codec(Done | Masks | Failed)


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """End the process if the block uses more CPU time than this."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


class MemoryLimit:
    """A bound on how far the process may grow from its present size. Only Linux enforces one."""

    def __init__(self) -> None:
        sizes = Path("/proc/self/statm")
        self.start_bytes = int(sizes.read_text().split()[0]) * mmap.PAGESIZE if sizes.exists() else None
        self.inherited = resource.getrlimit(resource.RLIMIT_AS)

    def allow(self, num_bytes: int) -> None:
        """Let the process grow by this much since the start, unless an inherited limit is lower."""
        if self.start_bytes is None:
            return
        soft, hard = self.inherited
        limit = self.start_bytes + num_bytes
        if soft != resource.RLIM_INFINITY:
            limit = min(limit, soft)
        resource.setrlimit(resource.RLIMIT_AS, (limit, hard))


class SchemaChecks:
    """The schemas that a grammar follows only loosely. An answer may not end unless it matches them."""

    def __init__(self, syntax: str, text: str, eos_ids: list[int]) -> None:
        self.eos_ids = eos_ids
        comments = [] if syntax == "regex" else re.findall(rf"^{CHECK_COMMENT} (\w+) (.*)$", text, re.MULTILINE)
        self.validators = {name: _validator(json.loads(schema)) for name, schema in comments}

    def restrict(self, matcher: Any, mask: bytes) -> bytes | None:
        """Return the mask without tokens that would end an invalid answer, or None if it cannot become valid."""
        if not self.validators or not matcher.is_accepting():
            return mask
        ended = matcher.deep_copy()
        ended.consume_token(self.eos_ids[0])  # a number is captured only once it has ended
        for name, captured in ended.get_captures():
            if name not in self.validators:
                continue
            value = json.loads(captured)
            if self.validators[name].is_valid(value):
                continue
            if not isinstance(value, int | float):
                return None
            # More digits may yet make a number match.
            rest = bytearray(mask)
            for token in self.eos_ids:
                rest[token // 8] &= ~(1 << token % 8)
            return bytes(rest) if any(rest) else None
        return mask


def _validator(schema: dict[str, Any]) -> Any:
    """Return a JSON schema validator that never fetches another document."""
    import jsonschema_rs

    def refuse(uri: str) -> Any:
        raise ValueError(f"a schema cannot refer to another document: {uri}")

    return jsonschema_rs.validator_for(schema, validate_formats=True, retriever=refuse)


def compile_grammar(tokenizer: Any, syntax: str, text: str) -> Any:
    """Return a matcher at the start of a grammar, whose `syntax` is `regex`, or else GBNF or Lark."""
    from llguidance import LLMatcher, LLParserLimits
    from llguidance.gbnf_to_lark import any_to_lark

    if syntax == "regex":
        lark = json.loads(LLMatcher.grammar_from_regex(text))["grammars"][0]["lark_grammar"]
    else:
        lark = any_to_lark(text)
    matcher = LLMatcher(tokenizer, lark + _UNFORCED, log_level=0, limits=LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()  # the first mask builds most of the lexer
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    return matcher


def serve_grammar(connection: Channel, tokenizer: Any) -> None:
    """Compile the grammar that the first message holds, then answer requests for its masks."""
    memory = MemoryLimit()
    memory.allow(GRAMMAR_BYTES)
    syntax, text = connection.receive(COMPILE)
    try:
        with time_limit(COMPILE_SECONDS):
            compiled = compile_grammar(tokenizer, syntax, text)
            checks = SchemaChecks(syntax, text, tokenizer.eos_tokens)
    except Exception as error:  # GBNF's parser raises many kinds
        connection.send(REPLIES, Failed((str(error) or repr(error)).encode(errors="replace").decode()))
        return
    connection.send(REPLIES, Done())
    serve_masks(connection, compiled, partial(compile_grammar, tokenizer, syntax, text), checks, memory)


def serve_masks(
    connection: Channel, compiled: Any, compile_again: Callable[[], Any], checks: SchemaChecks, memory: MemoryLimit
) -> None:
    """Answer requests for masks until the connection closes. Each message has a step's commands for many matchers."""
    matchers: dict[int, Any] = {}
    outputs: dict[int, list[int]] = {}  # the tokens that each matcher has consumed
    wasted_seconds = 0.0
    while True:
        for command in connection.receive(MATCHER_COMMANDS):
            matcher_id = command.matcher_id
            if isinstance(command, Release):
                matchers.pop(matcher_id, None)
                outputs.pop(matcher_id, None)
                continue
            started = time.process_time()
            with time_limit(MASK_SECONDS):
                if matcher_id not in matchers:
                    memory.allow(GRAMMAR_BYTES + MATCHER_BYTES * (len(matchers) + 1))
                    matchers[matcher_id] = compiled.deep_copy()
                    matchers[matcher_id].consume_tokens(outputs.setdefault(matcher_id, []))
                matcher = matchers[matcher_id]
                matcher.consume_tokens(command.token_ids)
                outputs[matcher_id] += command.token_ids
                mask = checks.restrict(matcher, matcher.compute_bitmask())

            has_failed = matcher.is_error()
            if has_failed:
                connection.send(REPLIES, Failed(matcher.get_error()))
            elif mask is None:
                connection.send(REPLIES, Failed(_VIOLATION))
            else:
                masks, has_failed = draft_masks(matcher, mask, command.draft_ids, command.draft_parents, checks)
                has_mask = [node_mask is not None for node_mask in masks]
                connection.send(REPLIES, Masks(has_mask, b"".join(filter(None, masks))))
            if not has_failed:
                continue

            # Copies of a matcher share its lexer, and with it the failure. The others go on from a fresh one.
            matchers.clear()
            with time_limit(MASK_SECONDS):
                compiled = compile_again()
            # Failures share one budget, or else each of a prompt's `n` samples could use up a limit of its own.
            wasted_seconds += time.process_time() - started
            if wasted_seconds > MASK_SECONDS:
                return


def draft_masks(
    root: Any, root_mask: bytes, draft_ids: Sequence[int], parents: Sequence[int], checks: SchemaChecks
) -> tuple[list[bytes | None], bool]:
    """Return the mask that follows each node of a draft, the root's first, and whether llguidance failed at one.

    `draft_ids` and `parents` describe the nodes after the root, and a parent comes before its children. A node has no
    mask, and so cannot be accepted, if the grammar forbids its token, ends with it or fails after it.

    The walk uses copies of the `root` matcher, since llguidance cannot roll every grammar back.
    """
    masks: list[bytes | None] = [root_mask]
    matchers = {0: root}
    last_children = {parent: node for node, parent in enumerate(parents, 1)}
    deadline = time.process_time() + DRAFT_SECONDS
    has_failed = False
    for node, (token, parent) in enumerate(zip(draft_ids, parents, strict=True), 1):
        masks.append(None)
        parent_mask = masks[parent]
        if parent_mask is None or not _allows(parent_mask, token) or token in checks.eos_ids:
            continue
        if has_failed or time.process_time() > deadline:
            continue
        with time_limit(MASK_SECONDS):
            takes_over = parent > 0 and last_children[parent] == node  # so a chain needs only one copy
            matcher = matchers[parent] if takes_over else matchers[parent].deep_copy()
            matcher.consume_token(token)
            mask = checks.restrict(matcher, matcher.compute_bitmask())
        has_failed = matcher.is_error()
        if not has_failed:
            masks[node] = mask
            matchers[node] = matcher
    return masks, has_failed


def _allows(mask: bytes, token: int) -> bool:
    return bool(mask[token // 8] >> (token % 8) & 1)


def fork_for_each_socket(control: socket.socket, tokenizer: Any) -> None:
    """Start a process for each socket that arrives, until the engine closes `control`."""
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connected:
            if os.fork() == 0:
                try:
                    control.close()
                    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # the request reports a crash
                    serve_grammar(Channel(connected), tokenizer)
                finally:
                    os._exit(0)


def main() -> None:
    """Read a tokenizer from the engine, and say whether llguidance can use it."""
    import llguidance.gbnf_to_lark  # before the forks, so that they share it

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the system reaps the forks
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a server that drains still needs its masks
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    engine = parent_channel()
    source = engine.receive(LOAD_TOKENIZER)
    try:
        tokenizer = llguidance.LLTokenizer(source.tokenizer_json, n_vocab=source.num_tokens, eos_token=source.eos_ids)
    except ValueError as error:
        engine.send(REPLIES, Failed(str(error)))
        return
    engine.send(REPLIES, Done())
    fork_for_each_socket(engine.socket, tokenizer)


if __name__ == "__main__":
    with suppress(ConnectionError):  # the engine has gone
        main()
