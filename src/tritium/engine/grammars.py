"""Structured output by llguidance. A grammar compiles on the caller's thread; the loop only asks for masks."""

import json
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from tritium.errors import InputError

# Free whitespace lets a model pad for ever. A schema's own `x-guidance` may choose otherwise.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}
# Left to tokenise fixed text itself, llguidance picks an added token where the text spells one, and then rejects it.
_UNFORCED = '\n%llguidance {"no_forcing": true}'
_KEPT_GRAMMARS = 64


def json_rule(schema: dict[str, Any]) -> str:
    """A schema as the right side of a Lark rule."""
    own = schema.get("x-guidance")
    return "%json " + json.dumps(schema | {"x-guidance": _JSON_STYLE | (own if isinstance(own, dict) else {})})


class Guide:
    """One request's place in its grammar. It follows the request's output, so a retraction changes nothing."""

    def __init__(self, matcher: Any) -> None:
        self.matcher, self.consumed = matcher, 0

    def fill(self, mask: np.ndarray, output: np.ndarray) -> str | None:
        """Write the tokens that may follow `output`, or return why there is no telling."""
        self.matcher.consume_tokens(output[self.consumed :].tolist())
        self.consumed = len(output)
        self.matcher.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
        return f"its grammar failed: {self.matcher.get_error()[:200]}" if self.matcher.is_error() else None


class Grammars:
    def __init__(self, tokenizer: Any, vocab_size: int, eos_ids: Sequence[int]) -> None:
        self.source, self.vocab_size, self.eos_ids = tokenizer, vocab_size, list(eos_ids)
        self.compiled = lru_cache(_KEPT_GRAMMARS)(self._compile)

    @cached_property
    def tokenizer(self) -> Any:
        from llguidance.hf import from_tokenizer

        if self.source is None or not self.eos_ids:
            raise InputError("structured output needs a tokenizer and an end-of-sequence token")
        try:
            return from_tokenizer(self.source, max(self.vocab_size, len(self.source)), self.eos_ids)
        except ValueError as error:
            raise InputError(f"structured output cannot use this model's tokenizer: {error}") from None

    def guide(self, kind: str, text: str) -> Guide:
        return Guide(self.compiled(kind, text).deep_copy())

    def _compile(self, kind: str, text: str) -> Any:
        from llguidance import LLMatcher, LLParserLimits
        from llguidance.gbnf_to_lark import any_to_lark

        if (tokenizer := self.tokenizer).vocab_size > self.vocab_size + -self.vocab_size % 32:
            raise InputError("structured output cannot use a tokenizer with more tokens than the model has")
        try:
            if kind == "regex":
                lark = json.loads(LLMatcher.grammar_from_regex(text))["grammars"][0]["lark_grammar"]
            else:
                lark = f"start: {json_rule(json.loads(text))}" if kind == "json_schema" else any_to_lark(text)
        except Exception as error:  # GBNF's parser raises many kinds
            raise InputError(f"{kind} is not valid: {str(error)[:300]}") from None
        matcher = LLMatcher(tokenizer, lark + _UNFORCED, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()  # the first mask builds most of the lexer
        if matcher.is_error():
            raise InputError(f"{kind} is not valid: {matcher.get_error()[:300]}")
        return matcher
