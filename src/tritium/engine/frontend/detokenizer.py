"""Turns tokens into text as they arrive, and finds stop strings in that text."""

import inspect
import json
import re
from collections.abc import Sequence
from itertools import dropwhile
from typing import Any

import numpy as np

_PARTIAL = "\ufffd"  # what the bytes of an unfinished character decode to
_CONTEXT_TOKENS = 8  # enough for a whole character and an unfinished one, at a byte for each token
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_CONTINUATION_BYTE_TOKEN = re.compile(r"<0x[89AB][0-9A-F]>")  # in UTF-8, these never begin a character
_NO_TEXTS: dict[int, str] = {}  # nothing is ever added to it


class TokenTexts:
    """Gives the text of single tokens as they read after other text. Alone, a word would lose its leading space."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.anchor = np.array(tokenizer.encode("a", add_special_tokens=False) if tokenizer else [], np.int32)
        self.texts: dict[int, str] = {}
        # The `known_texts` that an engine's detokenizers share, by whether they skip special tokens.
        self.known_texts: dict[bool, dict[int, str]] = {}
        if _decodes_token_by_token(tokenizer):
            self.known_texts = {True: {}, False: {}}

    def __call__(self, token: int) -> str | None:
        if self.tokenizer is None or token < 0:
            return None
        if token not in self.texts:
            self.texts[token] = Detokenizer(self.tokenizer, self.anchor, skip_special_tokens=False).finish([token])
        return self.texts[token]


class Detokenizer:
    """Decodes the text that continues a prompt, as its tokens arrive.

    A token's text may depend on its neighbours, so the tokenizer decodes a short window of tokens again each time. A
    character that the prompt leaves unfinished belongs to the output that finishes it.

    The text is *settled* while no later token can change its end. With the usual decoders, a token of whole characters
    reads the same after any settled text. `known_texts` then remembers what the tokenizer gave for each such token.
    """

    def __init__(
        self,
        tokenizer: Any,
        prompt: np.ndarray,
        skip_special_tokens: bool,
        spaces_between_special_tokens: bool = True,
        known_texts: dict[int, str] | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.skip_special_tokens = skip_special_tokens
        self.known_texts = known_texts
        self.is_plain = _is_plain(tokenizer)
        self.decode_options = {"skip_special_tokens": skip_special_tokens, "clean_up_tokenization_spaces": False}
        if not self.is_plain and _reads_spacing_option(tokenizer):
            self.decode_options["spaces_between_special_tokens"] = spaces_between_special_tokens
        self.ids = self._prompt_context(prompt) if tokenizer is not None else []
        self.context_len = len(self.ids)
        self.window_start = 0
        self.num_final_ids = len(self.ids)
        self.num_released = 0  # of the characters of the tokens from `num_final_ids` on
        self.in_byte_run = False
        self.is_settled = False
        self.usable_texts = _NO_TEXTS  # `known_texts`, while the text is settled
        self.unstable = ""  # the whole characters after the released text, which a later token may yet spoil
        self.stable = ""  # all the text that `extend` has released

    def add_token(self, token: int) -> str:
        """Take a token, and return the new text that no later token can change."""
        text = self.usable_texts.get(token)
        if text is not None:
            self.ids.append(token)
            return text

        was_settled = self.is_settled
        text = self._decode_window([token])
        if was_settled and self.is_settled and self.known_texts is not None and _PARTIAL not in text:
            self.known_texts[token] = text
        return text

    def add(self, ids: Sequence[int]) -> str:
        """Take tokens, and return the new text that no later token can change."""
        if self.known_texts is None:
            return self._decode_window(ids)
        return "".join(map(self.add_token, ids))

    def extend(self, ids: Sequence[int]) -> str:
        """Take tokens, and return all the text so far, short of a character that is still unfinished.

        This is for a caller who uses neither `add` nor `add_token`.
        """
        self.stable += self.add(ids)
        return self.stable + self.unstable

    def _decode_window(self, ids: Sequence[int]) -> str:
        """Do what `add` does, by decoding the new tokens together with those before them."""
        if self.is_settled and len(self.ids) > self.num_final_ids:  # known tokens have come since the last decoding
            self.num_final_ids = len(self.ids)
            self.window_start = len(self.ids) - 1
        self.is_settled = False
        self.usable_texts = _NO_TEXTS
        self.ids += ids
        for token in ids:
            if _BYTE_TOKEN.fullmatch(self._token_name(token)):
                self.in_byte_run = True
            elif self.in_byte_run and self._decode([token]):  # a token that is skipped does not end a run
                self.in_byte_run = False

        window_text = self._text_after(self.window_start, self.num_final_ids)
        new_text = window_text.rstrip(_PARTIAL)[self.num_released :]
        if self.in_byte_run:  # with byte fallback, one invalid byte turns its whole run into U+FFFD
            self.unstable = new_text
            return ""
        self.unstable = ""
        self.num_released += len(new_text)
        if window_text and not window_text.endswith(_PARTIAL):
            self._settle()
        return new_text

    def _settle(self) -> None:
        """Move the window on, since all its text has been released."""
        self.window_start = self.num_final_ids
        self.num_final_ids = len(self.ids)
        self.num_released = 0
        self.is_settled = True
        if self.known_texts is not None:
            self.usable_texts = self.known_texts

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


def _is_plain(tokenizer: Any) -> bool:
    """Return whether transformers' costly wrapper adds nothing to the decoding of the `tokenizers` library."""
    methods = (getattr(type(tokenizer), name, None) for name in ("decode", "_decode"))
    owners = [getattr(method, "__qualname__", "") for method in methods]
    return owners == ["PreTrainedTokenizerBase.decode", "TokenizersBackend._decode"]


def _decodes_token_by_token(tokenizer: Any) -> bool:
    """Return whether a token of whole characters reads the same after any settled text, by the decoder's steps."""
    if not _is_plain(tokenizer) or tokenizer.backend_tokenizer.decoder is None:
        return False
    try:
        decoder = json.loads(tokenizer.backend_tokenizer.decoder.__getstate__())
    except Exception:  # tokenizers raises no narrower class for a decoder that is written in Python
        return False
    are_joined = False  # whether the tokens have become one text, in which a replacement could span two of them
    for step in decoder.get("decoders", [decoder]):
        if step["type"] == "Fuse" or (step["type"] == "Strip" and not step["stop"] and step["start"] <= 1):
            are_joined |= step["type"] == "Fuse"
        elif are_joined or step["type"] not in ("ByteLevel", "ByteFallback", "Metaspace", "Replace"):
            return False
        else:
            are_joined = step["type"] == "ByteLevel"
    return True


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
