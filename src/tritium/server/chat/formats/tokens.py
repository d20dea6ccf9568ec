"""Tells a control token that the model emitted from ordinary tokens that spell the same text.

Only the first is a marker: a model that quotes `<tool_call>` from a file calls nothing. In the text that the parser
reads, each control token stands between two lone surrogates, which no decoded text can contain.
"""

import re
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tritium.engine.frontend.detokenizer import before_partial_stop

OPEN = "\ud800"
CLOSE = "\ud801"
MARKED_TOKEN = re.compile(f"{OPEN}([^{CLOSE}]*){CLOSE}")


def unmarked(text: str) -> str:
    """Return a text as the model wrote it."""
    return text.replace(OPEN, "").replace(CLOSE, "")


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that captures the longest of these tokens."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(tokens, key=len, reverse=True))) or '(?!)'})")


class _Emitted(NamedTuple):
    """A control token whose place in the text has not been reached yet."""

    text: str
    num_spelled: int  # how often ordinary tokens spell it between the control token before it and itself


class TokenMarker:
    """Marks the control tokens in one reply. `tokens` has the text of each, by its id.

    A control token's text may come later than its id, but never earlier. Text that has none of `first_characters`
    needs no marking, and is only added to `run_texts`.
    """

    def __init__(self, tokenizer: Any, tokens: Mapping[int, str]) -> None:
        self.tokenizer = tokenizer
        self.tokens = tokens
        self.emitted: deque[_Emitted] = deque()
        self.run_ids: list[int] = []  # since the last control token that was emitted
        self.run_texts: list[str] = []  # returned since the last control token that was marked
        self.held = ""
        self.first_characters = "".join({token[0] for token in tokens.values()})

    def mark(self, new_text: str, new_ids: Sequence[int], is_final: bool) -> str:
        """Take more of the reply's text and ids, and return the text with its control tokens marked."""
        for token_id in new_ids:
            if token := self.tokens.get(token_id):
                num_spelled = self.tokenizer.decode(self.run_ids).count(token) if len(self.run_ids) > 1 else 0
                self.emitted.append(_Emitted(token, num_spelled))
                self.run_ids = []
            else:
                self.run_ids.append(token_id)

        text = self.held + new_text
        marked = []
        position = 0
        while self.emitted and (start := self._find(self.emitted[0], text, position)) is not None:
            token = self.emitted.popleft().text
            marked += [text[position:start], OPEN, token, CLOSE]
            position = start + len(token)
            self.run_texts.clear()

        rest = text[position:]
        if self.emitted and not is_final:  # the engine holds back what may become a stop string, even within a token
            rest = before_partial_stop(rest, [self.emitted[0].text])
        self.held = text[position + len(rest) :]
        self.run_texts.append(rest)
        return "".join(marked) + rest

    def _find(self, emitted: _Emitted, text: str, position: int) -> int | None:
        """Return where a token stands in `text`, from `position` on, or None if it has not come yet."""
        earlier = "".join(self.run_texts) if emitted.num_spelled else ""  # there is none unless `position` is 0
        whole = earlier + text
        start = position - 1
        for _ in range(emitted.num_spelled + 1):
            start = whole.find(emitted.text, start + 1)
            if start < 0:
                return None
        return start - len(earlier) if start >= len(earlier) else None
