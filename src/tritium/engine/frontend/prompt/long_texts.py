"""Tokenizes long texts apart from short ones, and only as far as is needed to see that one cannot fit."""

import threading
from copy import deepcopy
from typing import Any

# A text with more characters than this is long. It is also the size of the pieces in which one is counted.
LONG_TEXT = 1 << 15


class LongTexts:
    """Holds a second tokenizer, whose settings never change, so that seconds of its work need no lock."""

    def __init__(self, tokenizer: Any, lock: threading.Lock) -> None:
        """`lock` guards `tokenizer`, which is copied when the first long text comes."""
        self.original = tokenizer
        self.lock = lock
        self.copy: Any = None

    def encode(self, text: str, adds_special: bool) -> list[int]:
        """Return the token ids of a text."""
        with self.lock:
            if self.copy is None:
                self.copy = deepcopy(self.original)
                self.copy.encode("a")  # this resets whatever the original's last call had set
        return self.copy.encode(text, add_special_tokens=adds_special, verbose=False)

    def beginning_with(self, text: str, num_tokens: int) -> str | None:
        """Return a beginning of the text that has about `num_tokens` tokens or more, or None if it has fewer.

        The text is counted in pieces, and each cut may add a few tokens to the count.
        """
        count = 0
        for start in range(0, len(text), LONG_TEXT):
            count += len(self.encode(text[start : start + LONG_TEXT], adds_special=False))
            if count >= num_tokens:
                return text[: start + LONG_TEXT]
        return None
