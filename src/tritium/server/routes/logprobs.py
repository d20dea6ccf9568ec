"""Logprobs in the formats of OpenAI's chat and completions routes."""

from contextlib import suppress
from typing import Any

import numpy as np

from tritium.engine.frontend.detokenizer import Detokenizer
from tritium.engine.frontend.input_processor import InputProcessor
from tritium.engine.frontend.output_processor import Logprob
from tritium.errors import InputError

MIN_LOGPROB = -9999.0  # JSON has no infinity
Columns = dict[str, list[Any]]


def chat_logprobs(input_processor: InputProcessor, meta_info: Any, start: int) -> dict[str, Any]:
    """Return the logprobs of a chat choice's output tokens from `start` on."""

    def describe(logprob: float, token: int, text: str | None) -> dict[str, Any]:
        """Return OpenAI's entry for one token."""
        text = text or ""
        token_bytes = text.encode()
        if "\ufffd" in text:  # a part of a character
            with suppress(InputError):
                token_bytes = input_processor.grammars.tokenizer.decode_bytes([token])
        return {"token": text, "logprob": max(logprob, MIN_LOGPROB), "bytes": list(token_bytes)}

    sampled = meta_info["output_token_logprobs"]
    tops = meta_info.get("output_top_logprobs")
    content = []
    for position in range(start, len(sampled)):
        alternatives = [describe(*entry) for entry in tops[position]] if tops else []
        content.append(describe(*sampled[position]) | {"top_logprobs": alternatives})
    return {"content": content}


class CompletionLogprobs:
    """The logprobs of one completion, with each token's text and its offset in the choice's text.

    That text begins with `echo`, which is the prompt or nothing.
    """

    def __init__(self, tokenizer: Any, prompt_ids: np.ndarray, echo: str, hides_special: bool) -> None:
        self.prompt = _TextCursor(Detokenizer(tokenizer, np.zeros(0), hides_special), offset=0, written=echo)
        self.output = _TextCursor(Detokenizer(tokenizer, prompt_ids, hides_special), offset=len(echo))

    def take(self, meta_info: Any) -> Columns:
        """Return the entries of the tokens that are new in a result's `meta_info`."""
        columns: Columns = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for side, cursor in ("input", self.prompt), ("output", self.output):
            scored = meta_info.get(f"{side}_token_logprobs", [])
            tops = meta_info.get(f"{side}_top_logprobs")
            for position in range(cursor.num_tokens, len(scored)):
                logprob, token, text_alone = scored[position]
                columns["text_offset"].append(cursor.offset)
                label = cursor.advance(token, text_alone or "")
                columns["tokens"].append(label)
                if logprob is None:  # nothing scores a prompt's first token
                    columns["token_logprobs"].append(None)
                    columns["top_logprobs"].append(None)
                else:
                    columns["token_logprobs"].append(max(logprob, MIN_LOGPROB))
                    columns["top_logprobs"].append(_by_text(tops[position] if tops else [], token, label))
        return columns


class _TextCursor:
    """Follows the tokens of a prompt or of an output through their text. `written` is that text, if it is known."""

    def __init__(self, detokenizer: Detokenizer, offset: int, written: str | None = None) -> None:
        self.detokenizer = detokenizer
        self.offset = offset
        self.written = written
        self.num_tokens = 0
        self.decoded_len = 0

    def advance(self, token: int, text_alone: str) -> str:
        """Move past a token. Return the text that it adds, or `text_alone` if it adds none."""
        added = self.detokenizer.extend([token])[self.decoded_len :]
        self.decoded_len += len(added)
        self.num_tokens += 1
        if self.written is None:
            self.offset += len(added)
            return added or text_alone

        # A prompt is echoed as it was written, with special tokens and spaces that decoding hides or adds.
        label = added or text_alone
        if not added and label == "\ufffd":  # a part of a character
            return label
        for spelling in label, f" {label}", label.lstrip(" "):
            if self.written.startswith(spelling, self.offset):
                self.offset += len(spelling)
                return spelling or label
        self.offset = min(self.offset + len(added), len(self.written))
        return label


def _by_text(top: list[Logprob], chosen: int, label: str) -> dict[str, float]:
    """Return the likeliest tokens' logprobs by their text. Where two tokens read alike, the likelier stays."""
    logprobs: dict[str, float] = {}
    for logprob, token, text in top:
        if logprob is not None:
            logprobs.setdefault(label if token == chosen else text or "", max(logprob, MIN_LOGPROB))
    return logprobs
