"""Turns tokens into text as they arrive, and finds stop strings in that text."""

import inspect
import re
from collections.abc import Sequence
from itertools import dropwhile
from typing import Any

import numpy as np

_PARTIAL = "\ufffd"  # what the bytes of an unfinished character decode to
_CONTEXT_TOKENS = 8  # enough for a whole character and an unfinished one, at a byte for each token
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_CONTINUATION_BYTE_TOKEN = re.compile(r"<0x[89AB][0-9A-F]>")  # in UTF-8, these never begin a character


class TokenTexts:
    """Gives the text of single tokens as they read after other text. Alone, a word would lose its leading space."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.anchor = np.array(tokenizer.encode("a", add_special_tokens=False) if tokenizer else [], np.int32)
        self.texts: dict[int, str] = {}

    def __call__(self, token: int) -> str | None:
        if self.tokenizer is None or token < 0:
            return None
        if token not in self.texts:
            self.texts[token] = Detokenizer(self.tokenizer, self.anchor, skip_special_tokens=False).finish([token])
        return self.texts[token]


class Detokenizer:
    """Decodes the text that continues a prompt, as its tokens arrive.

    A token's text depends on its neighbours, so a short window of tokens is decoded again each time. A character that
    the prompt leaves unfinished belongs to the output that finishes it.
    """

    def __init__(
        self, tokenizer: Any, prompt: np.ndarray, skip_special_tokens: bool, spaces_between_special_tokens: bool = True
    ) -> None:
        self.tokenizer = tokenizer
        self.skip_special_tokens = skip_special_tokens
        # transformers' wrapper costs more than the decoding, and adds nothing unless a tokenizer overrides it.
        methods = (getattr(type(tokenizer), name, None) for name in ("decode", "_decode"))
        owners = [getattr(method, "__qualname__", "") for method in methods]
        self.is_plain = owners == ["PreTrainedTokenizerBase.decode", "TokenizersBackend._decode"]
        self.decode_options = {"skip_special_tokens": skip_special_tokens, "clean_up_tokenization_spaces": False}
        if not self.is_plain and _reads_spacing_option(tokenizer):
            self.decode_options["spaces_between_special_tokens"] = spaces_between_special_tokens
        self.ids = self._prompt_context(prompt) if tokenizer is not None else []
        self.context_len = len(self.ids)
        self.window_start = 0
        self.num_final_ids = len(self.ids)
        self.final_text = ""  # the text of the output's tokens before `num_final_ids`
        self.stable = ""  # the text that no later token can change, which a stream may send
        self.in_byte_run = False

    def extend(self, ids: Sequence[int]) -> str:
        """Return all the text so far, short of a character that is still unfinished."""
        self.ids += ids
        for token in ids:
            if _BYTE_TOKEN.fullmatch(self._token_name(token)):
                self.in_byte_run = True
            elif self.in_byte_run and self._decode([token]):  # a token that is skipped does not end a run
                self.in_byte_run = False

        new_text = self._text_after(self.window_start, self.num_final_ids)
        text = self.final_text + new_text.rstrip(_PARTIAL)
        if self.in_byte_run:  # with byte fallback, one invalid byte turns its whole run into U+FFFD
            return text
        self.stable = text
        if new_text and not new_text.endswith(_PARTIAL):
            self.final_text = text
            self.window_start = self.num_final_ids
            self.num_final_ids = len(self.ids)
        return text

    def finish(self, ids: Sequence[int]) -> str:
        """Return the whole text from one decoding, so that it does not depend on how the tokens arrived."""
        self.ids += ids
        return self._text_after(0, self.context_len)

    def _prompt_context(self, prompt: np.ndarray) -> list[int]:
        """Return an end of the prompt that begins with a whole character, and has some text if the prompt has."""
        length = _CONTEXT_TOKENS
        while True:
            context = [token for token in prompt[-length:].tolist() if token >= 0]
            if length >= len(prompt):
                return context
            context = list(dropwhile(self._is_continuation_byte, context))
            if self._decode(context):
                return context
            length *= 4

    def _text_after(self, start: int, first_new: int) -> str:
        """Return the text that the tokens from `first_new` on add to that of the tokens from `start` to there."""
        text = self._decode(self.ids[start:])
        before = self._decode(self.ids[start:first_new])
        if text.startswith(before):
            return text[len(before) :]
        shared_len = next((i for i, character in enumerate(before) if text[i : i + 1] != character))
        rest = text[shared_len:]
        if rest.startswith(_PARTIAL):  # an invalid byte has spoilt the prompt's last characters too
            return self._decode(self.ids[first_new:])
        last = first_new - 1
        if not _BYTE_TOKEN.fullmatch(self._token_name(self.ids[last])):
            return rest
        # The prompt ends within a character, which had spoilt the whole characters of its run of bytes.
        while last > start and self._is_continuation_byte(self.ids[last]):
            last -= 1
        return text[len(self._decode(self.ids[start:last])) :]

    def _is_continuation_byte(self, token: int) -> bool:
        return bool(_CONTINUATION_BYTE_TOKEN.fullmatch(self._token_name(token)))

    def _token_name(self, token: int) -> str:
        """Return a token's name in the vocabulary, if the tokenizer is of a kind that may have byte fallback."""
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        return "" if backend is None else backend.id_to_token(token) or ""

    def _decode(self, ids: list[int]) -> str:
        if self.tokenizer is None:
            return ""
        if self.is_plain:
            return self.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=self.skip_special_tokens)
        return self.tokenizer.decode(ids, **self.decode_options)


def _reads_spacing_option(tokenizer: Any) -> bool:
    """Return whether a tokenizer's decoding takes `spaces_between_special_tokens`. Some refuse unknown keywords."""
    methods = [getattr(tokenizer, name) for name in ("decode", "_decode") if hasattr(tokenizer, name)]
    return any("spaces_between_special_tokens" in inspect.signature(method).parameters for method in methods)


def find_stop(text: str, num_searched: int, stops: Sequence[str]) -> tuple[int, str] | None:
    """Return the start and the text of the first stop string that ends after the first `num_searched` characters."""
    matches = []
    for stop in stops:
        start = text.find(stop, max(num_searched - len(stop) + 1, 0))
        if start >= 0:
            matches.append((start, stop))
    return min(matches, default=None)


def before_partial_stop(text: str, stops: Sequence[str]) -> str:
    """Return the text without an ending that may yet grow into a stop string."""
    longest = max(map(len, stops), default=0)
    for start in range(max(len(text) - longest + 1, 0), len(text)):
        if any(stop.startswith(text[start:]) for stop in stops):
            return text[:start]
    return text
