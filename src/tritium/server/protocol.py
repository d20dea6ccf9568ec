"""The parts of request and response bodies that several routes share."""

import uuid
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt, model_validator

from tritium.batch.params import GRAMMARS
from tritium.engine.frontend.output_processor import Output
from tritium.errors import InputError

# With `fail_fast`, a long list of bad entries gives one error and not one for each entry.
TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]
Texts = Annotated[list[str], Field(fail_fast=True)]
Prompts = Annotated[
    str | TokenIds | Texts | Annotated[list[TokenIds], Field(fail_fast=True)],
    Field(union_mode="left_to_right"),
]

_MAX_UNKNOWN_FIELDS = 64
_MISSPELLING_SIMILARITY = 0.88
_BOOTSTRAP_FIELDS = ("bootstrap_host", "bootstrap_port", "bootstrap_room")
# The fields that are sampling parameters of the same name.
_SAMPLING_FIELDS = (
    "temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty",
    "logit_bias", "seed", "sampling_seed", "stop", "stop_token_ids", "ignore_eos", "skip_special_tokens", "n",
    "no_stop_trim", "spaces_between_special_tokens", *GRAMMARS,
)  # fmt: skip
# Fields of OpenAI's, SGLang's, vLLM's and llama.cpp's servers that would change the answer or who may see it.
_UNSUPPORTED_FIELDS = (
    # what the model reads
    "suffix", "functions", "function_call", "web_search_options", "session_params", "lora_id", "extra_key",
    "input_ids", "input_embeds", "prompt_embeds", "image_data", "video_data", "audio_data", "mm_processor_kwargs",
    # how it samples
    "use_beam_search", "custom_logit_processor", "custom_params", "logits_processors", "bad_words",
    "allowed_token_ids", "mirostat", "top_a", "thinking_token_budget", "sampling_params",
    "no_repeat_ngram_size", "dry_multiplier", "xtc_probability", "dynatemp_range", "min_length",
    # grammars and stops
    "structured_outputs", "structural_tag", "grammar", "guided_json", "guided_regex", "guided_choice",
    "guided_grammar", "guided_whitespace_pattern", "stop_regex", "include_stop_str_in_output",
    # what comes back
    "audio", "prompt_logprobs", "return_token_ids", "return_prompt_token_ids", "return_tokens_as_token_ids",
    "return_hidden_states", "return_routed_experts", "return_indexer_topk", "logprob_token_ids",
)  # fmt: skip
# Fields that are unsupported too, except at the value given here, which changes nothing.
_NEUTRAL_VALUES = {
    "best_of": 1,
    "length_penalty": 1,
    "typical_p": 1,
    "repeat_penalty": 1,
    "modalities": ["text"],
    "truncation_side": "left",
}


class RequestBody(BaseModel):
    """The base of every route's body. A field that is null counts as absent.

    Clients send many fields that mean nothing here. Those are ignored, unless they are `unsupported` or look like a
    misspelling.
    """

    model_config = ConfigDict(extra="allow", protected_namespaces=())
    # Fields that would change the answer, with the value at which they do not. An empty value always passes.
    unsupported: ClassVar[dict[str, Any]] = {}

    @model_validator(mode="before")
    @classmethod
    def _check_names(cls, body: Any) -> Any:
        """Drop null fields, and refuse the unknown ones that cannot be ignored."""
        if not isinstance(body, dict):
            return body
        body = {name: value for name, value in body.items() if value is not None}
        unknown = body.keys() - cls.model_fields.keys()
        if len(unknown) > _MAX_UNKNOWN_FIELDS:
            raise ValueError(f"it has {len(unknown)} unknown fields")
        for name in unknown:
            if name in cls.unsupported:
                if body[name] and body[name] != cls.unsupported[name]:
                    raise ValueError(f"{name} is not supported")
            elif nearest := get_close_matches(name[:64], cls.model_fields, 1, _MISSPELLING_SIMILARITY):
                raise ValueError(f"unknown field {name!r}; did you mean {nearest[0]!r}?")
        return body


class JsonSchema(BaseModel):
    """An object that holds a JSON schema under `schema`, a name that pydantic keeps for itself."""

    schema_: dict[str, Any] = Field(alias="schema")


class ResponseFormat(BaseModel):
    """OpenAI's `response_format`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StreamOptions(BaseModel):
    """OpenAI's `stream_options`."""

    include_usage: bool | None = False


class GenerationRequest(RequestBody):
    """The fields that chat and completions share: OpenAI's, and those that SGLang adds. The engine checks ranges."""

    unsupported = dict.fromkeys(_UNSUPPORTED_FIELDS) | _NEUTRAL_VALUES

    model: str = ""
    max_completion_tokens: int | None = None
    max_tokens: int | None = None
    max_new_tokens: int | None = None
    min_tokens: int | None = None
    min_new_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    seed: int | None = None
    sampling_seed: int | None = None
    stop: str | Texts | None = None
    stop_token_ids: TokenIds | None = None
    ignore_eos: bool | None = None
    no_stop_trim: bool | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    n: int = 1
    json_schema: str | dict[str, Any] | None = None
    regex: str | None = None
    ebnf: str | None = None
    response_format: ResponseFormat | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    lora_path: str | None = None
    cache_salt: str | None = None
    rid: str | None = None
    priority: int | None = None
    bootstrap_host: str | list[str] | None = None
    bootstrap_port: int | list[int | None] | None = None
    bootstrap_room: int | list[int] | None = None

    def ensure_rid(self, prefix: str) -> str:
        """Return the request's id, which is also its answer's. A request that came without one gets one here."""
        self.rid = self.rid or f"{prefix}{uuid.uuid4().hex}"
        return self.rid

    def bootstrap_arguments(self, prompt_index: int = 0) -> dict[str, Any]:
        """Return one prompt's bootstrap host, port and room. A disaggregation router may send a list of each."""
        arguments = {}
        for name in _BOOTSTRAP_FIELDS:
            value = getattr(self, name)
            if isinstance(value, list):
                if prompt_index >= len(value):
                    raise InputError(f"{name} has no entry for prompt {prompt_index}")
                value = value[prompt_index]
            arguments[name] = value
        return arguments

    @property
    def has_grammar(self) -> bool:
        """Whether `response_format` or a sampling parameter constrains the output."""
        if self.response_format and self.response_format.type != "text":
            return True
        return any(getattr(self, kind) is not None for kind in GRAMMARS)

    def sampling_params(self, default_max_tokens: int) -> dict[str, Any]:
        """Return the request's sampling parameters under the engine's names."""
        params = {name: getattr(self, name) for name in _SAMPLING_FIELDS if getattr(self, name) is not None}
        params["stop"] = self.stop or None

        min_new_tokens = self.min_new_tokens if self.min_tokens is None else self.min_tokens
        default_length = max(default_max_tokens, min_new_tokens or 0)
        lengths = (self.max_completion_tokens, self.max_tokens, self.max_new_tokens, default_length)
        params["min_new_tokens"] = min_new_tokens
        params["max_new_tokens"] = next(length for length in lengths if length is not None)

        if self.top_p == 0:  # OpenAI takes it as greedy
            params |= {"top_p": 1, "top_k": 1}

        response_format = self.response_format
        if response_format and response_format.type != "text":
            if response_format.json_schema:
                params["json_schema"] = response_format.json_schema.schema_
            elif response_format.type == "json_object":
                params["json_schema"] = {"type": "object"}
            else:
                raise InputError("response_format of type json_schema needs json_schema.schema")
        return params


def as_list(prompts: Any) -> list[Any]:
    """Return a field that holds one prompt or several as a list of prompts. A prompt is a text or a list of ids."""
    is_single = isinstance(prompts, str) or (prompts and isinstance(prompts[0], int))
    return [prompts] if is_single else prompts


def prompt_arguments(prompt: str | list[int]) -> dict[str, Any]:
    """Return the keyword under which the engine takes this prompt, with the prompt."""
    return {"prompt": prompt} if isinstance(prompt, str) else {"input_ids": prompt}


def generation_usage(outputs: Iterable[Output], samples_per_prompt: int) -> dict[str, Any]:
    """Return OpenAI's `usage` for finished results. A prompt counts once, however many samples it has."""
    prompt_tokens = 0
    cached_tokens = 0
    completion_tokens = 0
    for output in outputs:
        meta_info = output["meta_info"]
        completion_tokens += meta_info["completion_tokens"]
        if output["index"] % samples_per_prompt == 0:
            prompt_tokens += meta_info["prompt_tokens"]
            cached_tokens += meta_info["cached_tokens"]
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }


class PoolingRequest(RequestBody):
    """The base of the routes that give numbers and not text: embeddings, classes, reranking and scores."""

    unsupported = dict.fromkeys(("image_data", "video_data", "audio_data", "input_embeds", "extra_key", "lora_id"))
    unsupported |= dict.fromkeys(("instruct", "instruction", "prompt_name", "chat_template", "chat_template_kwargs"))
    unsupported |= dict.fromkeys(("dimensions", "max_tokens_per_doc", "normalize"))
    unsupported |= {"embed_dtype": "float32", "truncation_side": "right", "truncate_prompt_tokens": -1}

    add_special_tokens: Literal[True] = True
    cache_salt: str | None = None


class ModelPoolingRequest(PoolingRequest):
    """A pooling request whose `model` may name an adapter."""

    model: str = ""
    lora_path: str | None = None


def pooling_usage(outputs: Iterable[Output]) -> dict[str, int]:
    """Return OpenAI's `usage` for results that have no output tokens."""
    num_tokens = sum(output["meta_info"]["prompt_tokens"] for output in outputs)
    return {"prompt_tokens": num_tokens, "total_tokens": num_tokens}
