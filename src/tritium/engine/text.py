"""Tokens to text as they arrive, and stop strings."""

from collections.abc import Sequence
from typing import Any

import numpy as np

_PARTIAL = "\ufffd"  # what the bytes of an unfinished character decode to
_CONTEXT_TOKENS = 4


class Detokenizer:
    """Text that continues a prompt. A token's text depends on its neighbours, so a short window is decoded again."""

    def __init__(self, tokenizer: Any, prompt: np.ndarray, skip_special_tokens: bool) -> None:
        self.tokenizer, self.skip_special_tokens = tokenizer, skip_special_tokens
        # transformers' wrapper costs more than the decoding, and adds nothing unless a tokenizer overrides it.
        methods = (getattr(type(tokenizer), name, None) for name in ("decode", "_decode"))
        owners = [getattr(each, "__qualname__", "") for each in methods]
        self.is_plain = owners == ["PreTrainedTokenizerBase.decode", "TokenizersBackend._decode"]
        context = [int(token) for token in prompt[-_CONTEXT_TOKENS:] if token >= 0]
        self.ids = [] if self._decode(context).endswith(_PARTIAL) else context
        self.context_len = self.settled_len = len(self.ids)
        self.window_start, self.settled = 0, ""

    def extend(self, ids: Sequence[int]) -> str:
        """All the text so far, short of a character that is still unfinished."""
        self.ids += ids
        fresh = self._after(self.window_start, self.settled_len)
        if not fresh or fresh.endswith(_PARTIAL):
            return self.settled + fresh.rstrip(_PARTIAL)
        self.settled += fresh
        self.window_start, self.settled_len = self.settled_len, len(self.ids)
        return self.settled

    def finish(self, ids: Sequence[int]) -> str:
        """The whole text in one decoding, so that it does not depend on how the tokens arrived."""
        self.ids += ids
        return self._after(0, self.context_len)

    def _after(self, start: int, known: int) -> str:
        return self._decode(self.ids[start:])[len(self._decode(self.ids[start:known])) :]

    def _decode(self, ids: list[int]) -> str:
        if self.tokenizer is None:
            return ""
        if self.is_plain:
            return self.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=self.skip_special_tokens)
        return self.tokenizer.decode(
            ids, skip_special_tokens=self.skip_special_tokens, clean_up_tokenization_spaces=False
        )


def find_stop(text: str, searched: int, stops: Sequence[str]) -> tuple[int, str] | None:
    """Where the first stop string begins that ends after the `searched` characters, and which it is."""
    places = ((text.find(stop, max(searched - len(stop) + 1, 0)), stop) for stop in stops)
    return min((place for place in places if place[0] >= 0), default=None)


def before_partial_stop(text: str, stops: Sequence[str]) -> str:
    """The text without an ending that may yet grow into a stop string."""
    for start in range(max(len(text) - max(map(len, stops), default=0) + 1, 0), len(text)):
        if any(stop.startswith(text[start:]) for stop in stops):
            return text[:start]
    return text
