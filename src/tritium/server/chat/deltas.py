"""Turns a chat request's progress into deltas, and those into the blocks of the Responses and Anthropic APIs."""

import secrets
import string
from collections.abc import AsyncIterator, Callable
from typing import Any, NamedTuple

from tritium.engine.frontend.output_processor import Output, Progress
from tritium.server.chat.formats.parser import Kind, Parser, Piece

# Makes the parser for one choice, or gives None if the text is all content.
ParserFactory = Callable[[], Parser | None]


class Delta(NamedTuple):
    """The reasoning, content and tool calls that the engine's latest tokens add to a choice."""

    reasoning: str
    content: str
    calls: list[dict[str, Any]]  # as OpenAI streams them
    progress: Progress
    finish_reason: str | None
    pieces: list[Piece]  # the same parts, in the order in which they were written

    @property
    def output(self) -> Output:
        """The choice's whole result so far."""
        return self.progress.output()


class MoreText:
    """Stands for a delta that only goes on with a streamed choice's latest piece, as nearly all deltas do.

    It is one object for as long as that piece goes on.
    """

    def __init__(self, choice: "_Choice", kind: Kind) -> None:
        self.choice = choice
        self.progress = choice.progress
        self.parser = choice.parser
        self.kind = kind
        self.call_index = choice.num_calls - 1  # of the latest call
        self.text = ""  # what this delta adds
        self.block_texts: list[str] | None = None  # a list that gets every later text

    def read(self, new_text: str) -> str | None:
        """Take the choice's new text and return what it adds to the piece, or None if it needs a whole delta."""
        text = new_text if self.parser is None else self.parser.feed_plain(new_text)
        if text is None:
            pieces = self.choice.parse(new_text)
            if any(piece.kind != self.kind for piece in pieces):
                self.choice.unreported = pieces
                return None
            text = "".join(piece.text for piece in pieces)
        if self.block_texts is not None:
            self.block_texts.append(text)
        return text


class _Choice:
    """Reads the progress of one choice."""

    def __init__(self, progress: Progress, parser: Parser | None, max_tool_calls: int | None) -> None:
        self.progress = progress
        self.parser = parser
        self.max_tool_calls = max_tool_calls
        self.num_ids = 0
        self.num_calls = 0
        self.has_too_many_calls = False
        self.more_text: MoreText | None = None  # if the latest piece may go on
        self.unreported: list[Piece] | None = None  # those of the latest text, if `more_text` has had to leave them

    def parse(self, new_text: str) -> list[Piece]:
        """Return the pieces that some text, and the tokens since the last call, add to the choice."""
        if self.parser is None:
            return [Piece("content", new_text)] if new_text else []
        new_ids = self.progress.output_ids[self.num_ids :]
        self.num_ids += len(new_ids)
        return self.parser.feed(new_text, new_ids, is_final=bool(self.progress.finish_reason))

    def delta(self, new_text: str) -> Delta:
        """Return what the latest text adds to the choice."""
        progress = self.progress
        reason = progress.finish_reason
        parsed = self.unreported or self.parse(new_text)
        self.unreported = None

        pieces = []
        texts = {"reasoning": "", "content": ""}
        calls: list[dict[str, Any]] = []
        for piece in parsed:
            if piece.kind in texts:
                texts[piece.kind] += piece.text
            elif not self._add_to_calls(piece, calls):
                continue
            pieces.append(piece)
        if parsed and not progress.meta_lists:  # with logprobs, every token needs a whole delta
            self._follow(parsed[-1].kind)

        finish_reason = reason["type"] if reason else None
        if finish_reason == "stop" and self.num_calls:
            finish_reason = "tool_calls"
        return Delta(texts["reasoning"], texts["content"], calls, progress, finish_reason, pieces)

    def _follow(self, kind: Kind) -> None:
        """Keep `more_text` true to the latest piece, which is of this kind."""
        call_index = self.num_calls - 1
        more_text = self.more_text
        if kind == "call" or (kind == "arguments" and self.has_too_many_calls):
            self.more_text = None
        elif more_text is None or (more_text.kind, more_text.call_index) != (kind, call_index):
            self.more_text = MoreText(self, kind)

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
    news: AsyncIterator[Progress], make_parser: ParserFactory, max_tool_calls: int | None, stream: bool
) -> AsyncIterator[Delta | MoreText]:
    """Yield what each progress adds to its choice. Without `stream`, each choice has one delta, with whole calls."""
    choices: dict[int, _Choice] = {}
    async for progress in news:
        choice = choices.get(progress.index)
        if choice is None:
            choice = choices[progress.index] = _Choice(progress, make_parser(), max_tool_calls)
        more_text = choice.more_text
        if more_text is not None and not (progress.finish_reason or choice.unreported):
            text = more_text.read(progress.new_text)
            if text:
                more_text.text = text
                yield more_text
            if text is not None:
                continue
        if stream:
            yield choice.delta(progress.new_text)
        elif progress.finish_reason:
            yield choice.delta(progress.text)


def _new_call_id() -> str:
    """Return an id for a tool call. Mistral's templates accept only nine letters and digits."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


async def blocks(deltas: AsyncIterator[Delta | MoreText]) -> AsyncIterator[tuple[str, Any]]:
    """Yield one choice as a series of (event, value) pairs.

    Each run of "reasoning" or "content" is a block, which gives ("open", its kind), ("more", new text) for each piece,
    and ("close", its whole text). Each call is a block too, which gives ("call_open", the call without arguments),
    ("call_more", new JSON text) and ("call", the whole call). Last comes ("end", the final delta). After some new
    texts comes ("may_go_on", a `MoreText`), which can read the next ones by itself.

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
        if isinstance(delta, MoreText):
            if delta.block_texts is not texts:
                texts.append(delta.text)
                delta.block_texts = texts
            yield "call_more" if kind == "call" else "more", delta.text
            yield "may_go_on", delta
            continue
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
