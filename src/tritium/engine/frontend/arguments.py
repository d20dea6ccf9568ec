"""A call's arguments, split into a share for each prompt."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Number
from typing import Any, TypeVar

from tritium import values
from tritium.engine.frontend.conversation import MODALITIES
from tritium.errors import InputError, unknown_name

_SOURCES = ("prompt", "input_ids", "input_embeds", "messages")
# How many axes one request's value has; a value with more is a list with one for each request.
_AXES = {"input_ids": 1, "token_ids_logprob": 1, "token_type_ids": 1, "messages": 1, "input_embeds": 2}


@dataclass(frozen=True)
class Arguments:
    """One prompt's share of a call."""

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
    bootstrap_host: Any = None
    bootstrap_port: Any = None
    bootstrap_room: Any = None
    lora_path: Any = None
    _call_rid: str | None = None  # the one id that a list of prompts was given

    @property
    def media(self) -> dict[str, list[Any]]:
        """The items of each modality that has any."""
        given = {each: getattr(self, f"{each}_data") for each in MODALITIES}
        listed = {
            each: list(data) if _is_list(each, data) else [data] for each, data in given.items() if data is not None
        }
        return {each: items for each, items in listed.items() if items}


@dataclass(frozen=True)
class EncodeArguments:
    """One prompt's share of a call to `encode`."""

    prompt: Any = None
    text_pair: Any = None
    input_ids: Any = None
    token_type_ids: Any = None
    return_hidden_states: Any = False
    cache_salt: Any = None
    rid: Any = None
    lora_path: Any = None
    _call_rid: str | None = None


Share = TypeVar("Share", Arguments, EncodeArguments)


def split_call(given: Mapping[str, Any], kind: type[Share]) -> tuple[list[Share], bool]:
    """Each prompt's arguments, and whether the call was for a list of prompts."""
    known: list[str] = [each.name for each in fields(kind) if not each.name.startswith("_")]
    for name in given.keys() - known:
        raise unknown_name("argument", name, [*known, "stream"])
    given = {name: value for name, value in given.items() if value is not None and name in known}
    media = {name: given.pop(name) for name in list(given) if name.removesuffix("_data") in MODALITIES}
    if "audio_data" in media and not given.keys() & {*_SOURCES}:  # a transcription needs no prompt
        given["prompt"] = [""] * len(media["audio_data"]) if _is_list("audio", media["audio_data"]) else ""
    if len(sources := [name for name in _SOURCES if name in given]) != 1:
        choices = "prompt, input_ids and input_embeds" if kind is Arguments else "prompt and input_ids"
        raise InputError(f"give exactly one of {choices}; got {' and '.join(sources) or 'none'}")
    listed = {name for name, value in given.items() if _axes(value) > _AXES.get(name, 0)}
    batched = sources[0] in listed
    count = len(given[sources[0]]) if batched else 1
    given |= media
    listed |= {name for name, data in media.items() if batched and _is_list(name.removesuffix("_data"), data)}
    for name in listed:
        if len(given[name]) != count:
            raise InputError(f"{name} has {len(given[name])} entries for {count} prompt{'s' * (count != 1)}")
    if batched and "rid" in given.keys() - listed:
        given["_call_rid"] = values.text("rid", given["rid"])
        given["rid"] = [f"{given['rid']}_{i}" for i in range(count)]
        listed.add("rid")
    shares = [{name: value[i] if name in listed else value for name, value in given.items()} for i in range(count)]
    return [kind(**{name: value for name, value in each.items() if value is not None}) for each in shares], batched


def _is_list(modality: str, data: Any) -> bool:
    """Of items; as opposed to one that is made of frames, of samples, or of samples and their rate."""
    if not isinstance(data, list | tuple) or not data:
        return isinstance(data, list | tuple)
    if modality == "video":
        return not (hasattr(data[0], "getbands") or getattr(data[0], "ndim", 4) < 4)
    return not (modality == "audio" and isinstance(data[-1], Number))


def _axes(value: Any, most: int = 4) -> int:
    if isinstance(value, list | tuple):
        if value and all(each is None for each in value):
            return most  # "not given", once for each prompt
        return 1 + (_axes(next((each for each in value if each is not None), None), most - 1) if most else 0)
    return getattr(value, "ndim", 0)
