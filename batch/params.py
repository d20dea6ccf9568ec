"""A request's sampling parameters, and the checks of what a user gives for them.

To add a parameter, declare it in `SamplingParams` and check it in `parse_params`. The top of kernels/sampling/op.py
lists every further step, from the sampler's kernels to the server's request.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from reprlib import repr as brief
from typing import Any

from tritium import values
from tritium.errors import InputError, unknown_name

MAX_SAMPLES = 1024
MAX_STOP_STRINGS = 256
MAX_STOP_CHARACTERS = 4096
MAX_GRAMMAR_CHARACTERS = 1 << 19
GRAMMARS = ("json_schema", "regex", "ebnf")
_GREEDY_BELOW = 1e-5  # a lower temperature counts as 0
_MIN_TOP_P = 1e-30  # it stays above 0 in float32


@dataclass(frozen=True)
class SamplingParams:
    """The checked parameters of one request, under SGLang's names."""

    max_new_tokens: int = 128
    min_new_tokens: int = 0
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()  # once parsed, the end-of-sequence ids are among them unless ignored
    ignore_eos: bool = False
    no_stop_trim: bool = False  # the text keeps the stop string or stop token that ended it
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # only a tokenizer with decoding code of its own reads it
    n: int = 1
    sampling_seed: int | None = None
    json_schema: str | None = None
    regex: str | None = None
    ebnf: str | None = None

    @property
    def grammar(self) -> tuple[str, str] | None:
        """The kind and the text of its grammar, if it has one."""
        for kind in GRAMMARS:
            text = getattr(self, kind)
            if text is not None:
                return kind, text
        return None

    @property
    def adjusts_logits(self) -> bool:
        """Whether the sampler needs a row of bias and a history of tokens for this request."""
        has_penalty = self.frequency_penalty or self.presence_penalty or self.repetition_penalty != 1
        return bool(has_penalty or self.logit_bias or self.min_new_tokens)


def parse_params(
    sampling_params: Any, defaults: Mapping[str, Any], eos_ids: tuple[int, ...], vocab_size: int
) -> SamplingParams:
    """Check a user's parameters, and fill in the rest from the checkpoint's `defaults`. None means "not given"."""
    explicit = _explicit_params(sampling_params)
    grammar = _parse_grammar(explicit)
    if grammar:  # a grammar decides when the output ends
        explicit |= {"min_new_tokens": 0, "ignore_eos": False}
    if "seed" in explicit:
        seed = explicit.pop("seed")
        if explicit.setdefault("sampling_seed", seed) != seed:
            raise InputError("seed and sampling_seed are two names of one parameter, and were given different values")

    default_temperature = 1.0 if _asks_to_sample(explicit, vocab_size) else 0.0
    merged = vars(SamplingParams(temperature=default_temperature)) | dict(defaults) | explicit
    min_new_tokens, max_new_tokens = _parse_output_bounds(merged, explicit)
    temperature = values.number("temperature", merged["temperature"], 0, 1000)
    top_k = values.integer("top_k", merged["top_k"], -1)
    ignore_eos = values.flag("ignore_eos", merged["ignore_eos"])
    stop_token_ids = values.token_ids("stop_token_ids", merged["stop_token_ids"], vocab_size)
    if not ignore_eos:
        stop_token_ids = [*stop_token_ids, *eos_ids]
    is_greedy = temperature < _GREEDY_BELOW or top_k == 1

    return SamplingParams(
        max_new_tokens=max_new_tokens,
        min_new_tokens=min_new_tokens,
        temperature=0.0 if is_greedy else temperature,
        top_k=top_k if 0 < top_k < vocab_size else 0,
        top_p=max(values.number("top_p", merged["top_p"], 0, 1, above=True), _MIN_TOP_P),
        min_p=values.number("min_p", merged["min_p"], 0, 1),
        frequency_penalty=values.number("frequency_penalty", merged["frequency_penalty"], -2, 2),
        presence_penalty=values.number("presence_penalty", merged["presence_penalty"], -2, 2),
        repetition_penalty=values.number("repetition_penalty", merged["repetition_penalty"], 0.001, 1000),
        logit_bias=_parse_logit_bias(merged["logit_bias"], vocab_size),
        stop=_parse_stop_strings(merged["stop"]),
        stop_token_ids=tuple(stop_token_ids),
        ignore_eos=ignore_eos,
        no_stop_trim=values.flag("no_stop_trim", merged["no_stop_trim"]),
        skip_special_tokens=values.flag("skip_special_tokens", merged["skip_special_tokens"]),
        spaces_between_special_tokens=values.flag(
            "spaces_between_special_tokens", merged["spaces_between_special_tokens"]
        ),
        n=values.integer("n", merged["n"], 1, MAX_SAMPLES),
        sampling_seed=_parse_seed(merged["sampling_seed"]),
        json_schema=grammar.get("json_schema"),
        regex=grammar.get("regex"),
        ebnf=grammar.get("ebnf"),
    )


def _explicit_params(sampling_params: Any) -> dict[str, Any]:
    """Return the parameters that the user has set to something other than None. Raise if a name is unknown."""
    if sampling_params is None:
        return {}
    if not isinstance(sampling_params, Mapping):
        raise InputError(f"sampling_params must be a dict, got {brief(sampling_params)}")
    known_names = [*(param.name for param in fields(SamplingParams)), "seed"]
    for name in sampling_params:
        if name not in known_names:
            raise unknown_name("sampling parameter", name, known_names)
    return {name: value for name, value in sampling_params.items() if value is not None}


def _asks_to_sample(explicit: Mapping[str, Any], vocab_size: int) -> bool:
    """Return whether a parameter makes sense only with sampling. A neutral value, such as `top_p=1`, asks nothing."""
    top_k = values.integer("top_k", explicit.get("top_k", 0), -1)
    top_p = values.number("top_p", explicit.get("top_p", 1), 0, 1, above=True)
    min_p = values.number("min_p", explicit.get("min_p", 0), 0, 1)
    num_samples = values.integer("n", explicit.get("n", 1), 1, MAX_SAMPLES)
    return 0 < top_k < vocab_size or top_p < 1 or min_p > 0 or num_samples > 1 or "sampling_seed" in explicit


def _parse_output_bounds(merged: Mapping[str, Any], explicit: Mapping[str, Any]) -> tuple[int, int]:
    """Return `min_new_tokens` and `max_new_tokens`. Where they conflict, a default gives way to the user's value."""
    min_tokens = values.integer("min_new_tokens", merged["min_new_tokens"], 0)
    max_tokens = values.integer("max_new_tokens", merged["max_new_tokens"], 0)
    if min_tokens <= max_tokens:
        return min_tokens, max_tokens
    if "max_new_tokens" not in explicit:
        return min_tokens, min_tokens
    if "min_new_tokens" not in explicit:
        return max_tokens, max_tokens
    raise InputError(f"min_new_tokens must be at most max_new_tokens ({max_tokens}), got {min_tokens}")


def _parse_seed(seed: Any) -> int | None:
    return None if seed is None else values.integer("sampling_seed", seed, -(2**63), 2**64 - 1)


def _parse_grammar(explicit: Mapping[str, Any]) -> dict[str, str]:
    """Return the request's grammar as {kind: text}, or an empty dict if it has none."""
    grammars = {kind: _grammar_text(kind, explicit[kind]) for kind in GRAMMARS if kind in explicit}
    if len(grammars) > 1:
        raise InputError(f"give only one of {' and '.join(grammars)}")
    if grammars and explicit.get("min_new_tokens"):
        raise InputError(f"min_new_tokens cannot go with {next(iter(grammars))}")
    return grammars


def _grammar_text(kind: str, grammar: Any) -> str:
    """Return a grammar as text. A JSON schema may be given as an object or as text, and is written in one form."""
    if kind == "json_schema":
        try:
            schema = json.loads(grammar) if isinstance(grammar, str) else grammar
            if not isinstance(schema, dict):
                raise ValueError(f"got {brief(schema)}")
            grammar = json.dumps(schema)
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"json_schema must be a JSON object, or its text: {error}") from None
    text = values.text(kind, grammar)
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise InputError(f"{kind} has {len(text)} characters; the limit is {MAX_GRAMMAR_CHARACTERS}")
    return text


def _parse_logit_bias(logit_bias: Any, vocab_size: int) -> dict[int, float]:
    if not isinstance(logit_bias, Mapping):
        raise InputError(f"logit_bias must map token ids to numbers, got {brief(logit_bias)}")
    parsed = {}
    for key, value in logit_bias.items():
        is_number_as_text = isinstance(key, str) and key.isdecimal() and len(key) < 20  # JSON's keys are text
        token = values.integer("each key of logit_bias", int(key) if is_number_as_text else key, 0, vocab_size - 1)
        parsed[token] = values.number(f"logit_bias[{token}]", value, -math.inf, 1e20)
    return parsed


def _parse_stop_strings(stop: Any) -> tuple[str, ...]:
    strings = tuple(stop) if isinstance(stop, list | tuple) else (stop,)
    if len(strings) > MAX_STOP_STRINGS:
        raise InputError(f"stop has {len(strings)} strings; the limit is {MAX_STOP_STRINGS}")
    for string in strings:
        if not 0 < len(values.text("stop", string)) <= MAX_STOP_CHARACTERS:
            raise InputError(f"a stop string must have 1 to {MAX_STOP_CHARACTERS} characters, got {len(string)}")
    return strings
