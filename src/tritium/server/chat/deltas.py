"""Turns a chat request's growing outputs into deltas, and those into the blocks of the Responses and Anthropic APIs."""

import secrets
import string
from collections.abc import AsyncIterator, Callable
from typing import Any, NamedTuple

from tritium.engine.frontend.output_processor import Output
from tritium.server.chat.formats.parser import Parser, Piece

# Makes the parser for one choice, or gives None if the text is all content.
ParserFactory = Callable[[], Parser | None]


class Delta(NamedTuple):
    """The reasoning, content and tool calls that one output of the engine adds to a choice."""

    reasoning: str
    content: str
    calls: list[dict[str, Any]]  # as OpenAI streams them
    output: Output
    finish_reason: str | None
    pieces: list[Piece]  # the same parts, in the order in which they were written


class _Choice:
    """Reads the outputs of one choice."""

    def __init__(self, parser: Parser | None, max_tool_calls: int | None) -> None:
        self.parser = parser
        self.max_tool_calls = max_tool_calls
        self.num_characters = 0
        self.num_ids = 0
        self.num_calls = 0
        self.has_too_many_calls = False

    def delta(self, output: Output) -> Delta:
        """Return what an output adds to those before it."""
        reason = output["meta_info"]["finish_reason"]
        new_text = output["text"][self.num_characters :]
        new_ids = output["output_ids"][self.num_ids :]
        self.num_characters += len(new_text)
        self.num_ids += len(new_ids)
        if self.parser:
            parsed = self.parser.feed(new_text, new_ids, is_final=bool(reason))
        else:
            parsed = [Piece("content", new_text)] if new_text else []

        pieces = []
        texts = {"reasoning": "", "content": ""}
        calls: list[dict[str, Any]] = []
        for piece in parsed:
            if piece.kind in texts:
                texts[piece.kind] += piece.text
            elif not self._add_to_calls(piece, calls):
                continue
            pieces.append(piece)

        finish_reason = reason["type"] if reason else None
        if finish_reason == "stop" and self.num_calls:
            finish_reason = "tool_calls"
        return Delta(texts["reasoning"], texts["content"], calls, output, finish_reason, pieces)

    def _add_to_calls(self, piece: Piece, calls: list[dict[str, Any]]) -> bool:
        """Add a call's name or some of its arguments to a delta's calls, and return whether the call is wanted."""
        if piece.kind == "call" and self.num_calls == self.max_tool_calls:
            self.has_too_many_calls = True
        if self.has_too_many_calls:
            return False
        if piece.kind == "call":
            function = {"name": piece.text, "arguments": ""}
            calls.append({"index": self.num_calls, "id": _new_call_id(), "type": "function", "function": function})
            self.num_calls += 1
        elif calls:
            calls[-1]["function"]["arguments"] += piece.text
        else:
            calls.append({"index": self.num_calls - 1, "function": {"arguments": piece.text}})
        return True


async def to_deltas(
    outputs: AsyncIterator[Output], make_parser: ParserFactory, max_tool_calls: int | None, stream: bool
) -> AsyncIterator[Delta]:
    """Yield what each output adds to its choice. Without `stream`, each choice has one delta, whose calls are whole."""
    choices: dict[int, _Choice] = {}
    async for output in outputs:
        if not (stream or output["meta_info"]["finish_reason"]):
            continue
        if output["index"] not in choices:
            choices[output["index"]] = _Choice(make_parser(), max_tool_calls)
        yield choices[output["index"]].delta(output)


def _new_call_id() -> str:
    """Return an id for a tool call. Mistral's templates accept only nine letters and digits."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


async def blocks(deltas: AsyncIterator[Delta]) -> AsyncIterator[tuple[str, Any]]:
    """Yield one choice as a series of (event, value) pairs.

    Each run of "reasoning" or "content" is a block, which gives ("open", its kind), ("more", new text) for each piece,
    and ("close", its whole text). Each call is a block too, which gives ("call_open", the call without arguments),
    ("call_more", new JSON text) and ("call", the whole call). Last comes ("end", the final delta).

    The arguments of a streamed call are incomplete JSON if the reply was cut off in them, or broke its format.
    """
    kind = ""  # of the open block
    texts: list[str] = []
    call: dict[str, Any] = {}

    def closing_event() -> tuple[str, Any]:
        if kind != "call":
            return "close", "".join(texts)
        return "call", call | {"function": call["function"] | {"arguments": "".join(texts)}}

    async for delta in deltas:
        new_calls = (fragment for fragment in delta.calls if "id" in fragment)
        for piece in delta.pieces:
            if piece.kind == "call" or piece.kind not in (kind, "arguments"):
                if kind:
                    yield closing_event()
                kind = piece.kind
                texts = []
                if kind == "call":
                    call = next(new_calls) | {"function": {"name": piece.text, "arguments": ""}}
                    yield "call_open", call
                    continue
                yield "open", kind
            texts.append(piece.text)
            yield "call_more" if kind == "call" else "more", piece.text
    if kind:
        yield closing_event()
    yield "end", delta
