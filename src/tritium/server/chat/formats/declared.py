"""Reads a reply by the `response_template` that its tokenizer declares, with transformers' parser."""

from collections.abc import Sequence
from typing import Any

from tritium.server.chat.formats.description import Span
from tritium.server.chat.formats.parser import Piece, ReplySettings, joined, json_calls
from tritium.server.chat.formats.tokens import any_of

_REASONING_FIELDS = ("thinking", "reasoning_content", "reasoning")


def declared_reasoning(response_template: dict[str, Any]) -> Span | None:
    """Return the texts around reasoning, if a response template gives them as texts and not as patterns."""
    fields = response_template.get("fields", {})
    field: dict[str, Any] = next((fields[name] for name in _REASONING_FIELDS if name in fields), {})
    start, end = (field.get(side) or "" for side in ("open", "close"))
    start, end = (texts if isinstance(texts, str) else texts[0] for texts in (start, end))
    return Span(start, end) if start and end else None


class DeclaredParser:
    """Reads one reply to a prompt that ends with `opening`. A call comes only once it is whole."""

    def __init__(self, response_template: dict[str, Any], opening: str, settings: ReplySettings) -> None:
        from transformers.utils.chat_parsing.response_parser import ResponseParser

        tools: Any = [{"name": name, "parameters": schema} for name, schema in settings.tools.items()]
        self.parser: Any = ResponseParser(response_template, prefix=opening, tools=tools or None)
        self.hidden_tokens = any_of(settings.hidden_tokens)

    def feed(self, new_text: str, new_ids: Sequence[int], is_final: bool) -> list[Piece]:
        """Take more of the reply's text, and return the pieces that it adds."""
        try:
            events = self.parser.feed(new_text)
            events += self.parser.finalize()[1] if is_final else []
        except ValueError:  # the model broke its own format
            events = [{"type": "region_chunk", "field": "content", "text": new_text}]

        pieces = []
        for event in events:
            if event["type"] == "region_chunk" and event["field"] in (*_REASONING_FIELDS, "content"):
                visible = self.hidden_tokens.sub("", event["text"])
                pieces.append(Piece("content" if event["field"] == "content" else "reasoning", visible))
            elif event["type"] == "region_close" and event["field"] == "tool_calls":
                pieces += json_calls(event["value"])
        return joined(pieces)

    def feed_plain(self, new_text: str) -> None:
        """Take nothing, since only transformers' parser knows which text is plain."""
