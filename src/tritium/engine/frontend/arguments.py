"""The arguments of one prompt, and how a call with a list of prompts is split into them.

Nothing here checks a value. The fields hold whatever a user passed, and `InputProcessor` checks them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Number
from typing import Any, Generic, NamedTuple, TypeVar

from tritium import values
from tritium.engine.frontend.prompt.conversation import MODALITIES
from tritium.errors import InputError, unknown_name

_PROMPT_SOURCES = ("prompt", "input_ids", "input_embeds", "messages")
_MEDIA_ARGUMENTS = {f"{modality}_data": modality for modality in MODALITIES}
# How many axes one prompt's value has. A value with more is a list with an entry for each prompt.
_AXES = {"input_ids": 1, "token_ids_logprob": 1, "token_type_ids": 1, "messages": 1, "input_embeds": 2}


@dataclass(frozen=True)
class Arguments:
    """The arguments of `generate` or `chat` for one prompt. docs/python-api.md describes them."""

    prompt: Any = None
    sampling_params: Any = None
    input_ids: Any = None
    input_embeds: Any = None
    messages: Any = None
    chat_template_kwargs: Any = None
    image_data: Any = None
    video_data: Any = None
    audio_data: Any = None
    return_logprob: Any = False
    logprob_start_len: Any = -1
    top_logprobs_num: Any = 0
    token_ids_logprob: Any = ()
    raw_logprobs: Any = False  # under logprobs_mode=auto: before bias, penalties, a grammar's mask and temperature
    return_hidden_states: Any = False
    return_routed_experts: Any = False
    return_indexer_topk: Any = False
    cache_salt: Any = None
    rid: Any = None
    priority: Any = None
    bootstrap_host: Any = None
    bootstrap_port: Any = None
    bootstrap_room: Any = None
    lora_path: Any = None
    batch_rid: str | None = None  # the one id that a list of prompts was given, which aborts all of them

    @property
    def media(self) -> dict[str, list[Any]]:
        """The media items, for each modality that has any."""
        by_modality = {}
        for name, modality in _MEDIA_ARGUMENTS.items():
            data = getattr(self, name)
            if data is None:
                continue
            items = list(data) if _is_list_of_items(modality, data) else [data]
            if items:
                by_modality[modality] = items
        return by_modality


@dataclass(frozen=True)
class EncodeArguments:
    """The arguments of `encode` for one prompt. docs/embeddings.md describes them."""

    prompt: Any = None
    text_pair: Any = None
    input_ids: Any = None
    token_type_ids: Any = None
    truncation: Any = False  # cut a text that is too long, as `allow_auto_truncate` does for all
    return_hidden_states: Any = False
    cache_salt: Any = None
    rid: Any = None
    priority: Any = None
    lora_path: Any = None
    batch_rid: str | None = None


AnyArguments = Arguments | EncodeArguments
Kind = TypeVar("Kind", Arguments, EncodeArguments)


class SplitCall(NamedTuple, Generic[Kind]):
    """A call's arguments, split by prompt."""

    prompts: list[Kind]
    is_batch: bool  # whether the call had a list of prompts, even a list of one


def split_call(keywords: Mapping[str, Any], kind: type[Kind]) -> SplitCall[Kind]:
    """Split a call's keywords by prompt. A list has an entry for each prompt, and any other value goes to all."""
    known_names: list[str] = [field.name for field in fields(kind) if field.name != "batch_rid"]
    for name in keywords.keys() - known_names:
        raise unknown_name("argument", name, [*known_names, "stream"])
    arguments = {name: value for name, value in keywords.items() if value is not None}
    media = {name: arguments.pop(name) for name in _MEDIA_ARGUMENTS if name in arguments}

    if "audio_data" in media and arguments.keys().isdisjoint(_PROMPT_SOURCES):  # a transcription needs no prompt
        audio = media["audio_data"]
        arguments["prompt"] = [""] * len(audio) if _is_list_of_items("audio", audio) else ""
    source = _prompt_source(arguments, kind)

    per_prompt = {name for name, value in arguments.items() if _count_axes(value) > _AXES.get(name, 0)}
    is_batch = source in per_prompt
    num_prompts = len(arguments[source]) if is_batch else 1
    arguments |= media
    if is_batch:
        per_prompt |= {name for name, data in media.items() if _is_list_of_items(_MEDIA_ARGUMENTS[name], data)}
    for name in per_prompt:
        if len(arguments[name]) != num_prompts:
            noun = "prompt" if num_prompts == 1 else "prompts"
            raise InputError(f"{name} has {len(arguments[name])} entries for {num_prompts} {noun}")

    if is_batch and "rid" in arguments and "rid" not in per_prompt:
        batch_rid = values.text("rid", arguments["rid"])
        arguments["batch_rid"] = batch_rid
        arguments["rid"] = [f"{batch_rid}_{index}" for index in range(num_prompts)]
        per_prompt.add("rid")

    prompts = []
    for index in range(num_prompts):
        selected = {name: value[index] if name in per_prompt else value for name, value in arguments.items()}
        prompts.append(kind(**{name: value for name, value in selected.items() if value is not None}))
    return SplitCall(prompts, is_batch)


def _prompt_source(arguments: Mapping[str, Any], kind: type) -> str:
    """Return the name of the one argument that holds the prompt."""
    sources = [name for name in _PROMPT_SOURCES if name in arguments]
    if len(sources) != 1:
        choices = "prompt, input_ids and input_embeds" if kind is Arguments else "prompt and input_ids"
        raise InputError(f"give exactly one of {choices}; got {' and '.join(sources) or 'none'}")
    return sources[0]


def _is_list_of_items(modality: str, data: Any) -> bool:
    """Return whether `data` lists several items. A list of frames, of samples, or of samples and a rate is one item."""
    if not isinstance(data, list | tuple):
        return False
    if not data:
        return True
    if modality == "video":
        starts_with_frame = hasattr(data[0], "getbands") or getattr(data[0], "ndim", 4) < 4
        return not starts_with_frame
    if modality == "audio":
        return not isinstance(data[-1], Number)
    return True


def _count_axes(value: Any, max_depth: int = 4) -> int:
    """Count the axes of an array or of nested lists, going by the first entry that is not None."""
    if not isinstance(value, list | tuple):
        return getattr(value, "ndim", 0)
    first_entry = next((entry for entry in value if entry is not None), None)
    if value and first_entry is None:
        return max_depth  # "not given", once for each prompt
    if not max_depth:
        return 1
    return 1 + _count_axes(first_entry, max_depth - 1)
