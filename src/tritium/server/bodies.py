"""The fields that several routes share."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, StrictInt

from tritium.batch.params import GRAMMARS
from tritium.errors import InputError
from tritium.server.wire import Body

Ids = Annotated[list[StrictInt], Field(fail_fast=True)]
Prompts = Annotated[
    str | Ids | Annotated[list[str], Field(fail_fast=True)] | Annotated[list[Ids], Field(fail_fast=True)],
    Field(union_mode="left_to_right"),
]
_SAME_NAMES = (
    "temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty",
    "logit_bias", "seed", "stop", "stop_token_ids", "ignore_eos", "skip_special_tokens", "n", *GRAMMARS,
)  # fmt: skip


def as_list(prompts: Any) -> list[Any]:
    """Of texts, or of lists of ids."""
    return [prompts] if isinstance(prompts, str) or (prompts and isinstance(prompts[0], int)) else prompts


class JsonSchema(BaseModel):
    schema_: dict[str, Any] = Field(alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StreamOptions(BaseModel):
    include_usage: bool | None = False


class Generation(Body):
    """OpenAI's fields, and those that SGLang adds. The engine checks their ranges."""

    unsupported = {"best_of": 1, "suffix": None, "lora_path": None, "use_beam_search": None, "functions": None}
    unsupported |= dict.fromkeys(("audio", "no_stop_trim", "structured_outputs", "guided_json", "guided_regex"))
    unsupported |= dict.fromkeys(("guided_choice", "guided_grammar", "custom_logit_processor", "stop_regex"))

    model: str = ""
    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    seed: int | None = None
    stop: str | Annotated[list[str], Field(fail_fast=True)] | None = None
    stop_token_ids: Ids | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    n: int = 1
    json_schema: str | dict[str, Any] | None = None
    regex: str | None = None
    ebnf: str | None = None
    response_format: ResponseFormat | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_salt: str | None = None
    rid: str | None = None

    def sampling_params(self, most: int) -> dict[str, Any]:
        """`most` is the number of new tokens if the request gives none."""
        params = {name: value for name in _SAME_NAMES if (value := getattr(self, name)) is not None}
        params["max_new_tokens"] = max(most, self.min_tokens or 0) if self.max_tokens is None else self.max_tokens
        if (form := self.response_format) and form.type != "text":
            if form.type == "json_schema" and form.json_schema is None:
                raise InputError("response_format of type json_schema needs json_schema.schema")
            params["json_schema"] = form.json_schema.schema_ if form.json_schema else {"type": "object"}
        return params | {"min_new_tokens": self.min_tokens, "stop": self.stop or None}


def usage(outputs: Any, samples: int = 1) -> dict[str, Any]:
    """A prompt counts once, however many samples it has."""
    firsts = [each["meta_info"] for each in outputs if each["index"] % samples == 0]
    prompt, cached = (sum(meta[name] for meta in firsts) for name in ("prompt_tokens", "cached_tokens"))
    made = sum(each["meta_info"]["completion_tokens"] for each in outputs)
    counts = {"prompt_tokens": prompt, "completion_tokens": made, "total_tokens": prompt + made}
    return counts | {"prompt_tokens_details": {"cached_tokens": cached}}
