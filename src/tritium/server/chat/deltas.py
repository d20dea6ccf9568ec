"""Turns a chat request's growing outputs into deltas, and those into the blocks of the Responses and Anthropic APIs."""

import secrets
import string
from collections.abc import AsyncIterator, Callable
from typing import Any, NamedTuple

from tritium.engine.frontend.output_processor import Output
from tritium.server.chat.replies import Reply

# Reads a choice's whole text so far, and is told whether that is final.
ReplyParser = Callable[[str, bool], Reply]
# Makes the parser for one choice, or gives None if the text is all content.
ParserFactory = Callable[[], ReplyParser | None]


class Delta(NamedTuple):
    """The reasoning, content and tool calls that one output of the engine adds to a choice."""

    reasoning: str
    content: str
    calls: list[dict[str, Any]]  # as OpenAI streams them
    output: Output
    finish_reason: str | None


async def to_deltas(
    outputs: AsyncIterator[Output], make_parser: ParserFactory, max_tool_calls: int | None
) -> AsyncIterator[Delta]:
    """Yield what each output adds to its choice."""
    choices: dict[int, tuple[ReplyParser | None, Reply]] = {}
    async for output in outputs:
        reason = output["meta_info"]["finish_reason"]
        parse, sent = choices.get(output["index"]) or (make_parser(), Reply())
        reply = parse(output["text"], bool(reason)) if parse else Reply(content=output["text"])
        choices[output["index"]] = parse, reply

        num_sent_calls = len(sent.calls)
        calls = [
            {"index": index, "id": _new_call_id(), "type": "function", "function": call._asdict()}
            for index, call in enumerate(reply.calls[num_sent_calls:max_tool_calls], num_sent_calls)
        ]
        finish_reason = reason["type"] if reason else None
        if finish_reason == "stop" and reply.calls:
            finish_reason = "tool_calls"
        reasoning = reply.reasoning[len(sent.reasoning) :]
        content = reply.content[len(sent.content) :]
        yield Delta(reasoning, content, calls, output, finish_reason)


def _new_call_id() -> str:
    """Return an id for a tool call. Mistral's templates accept only nine letters and digits."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


async def blocks(deltas: AsyncIterator[Delta]) -> AsyncIterator[tuple[str, Any]]:
    """Yield one choice as a series of (event, value) pairs.

    Each run of "reasoning" or "content" is a block, which gives ("open", its kind), ("more", new text) for each piece,
    and ("close", its whole text). Then comes ("call", tool call) for each call, and last ("end", the final delta).
    """
    kind = ""  # of the open block
    text = ""
    calls = []
    async for delta in deltas:
        for delta_kind, new_text in (("reasoning", delta.reasoning), ("content", delta.content)):
            if new_text and delta_kind != kind:
                if kind:
                    yield "close", text
                kind = delta_kind
                text = ""
                yield "open", kind
            if new_text:
                text += new_text
                yield "more", new_text
        calls += delta.calls
    if kind:
        yield "close", text
    for call in calls:
        yield "call", call
    yield "end", delta
