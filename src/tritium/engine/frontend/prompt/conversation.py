"""Checks a conversation, and separates the messages that a chat template takes from the media in their parts."""

from collections.abc import Mapping, Sequence
from reprlib import repr as brief
from typing import Any, NamedTuple

from tritium import values
from tritium.engine.frontend.prompt.history.calls import REASONING_FIELDS
from tritium.errors import InputError, unknown_name

MODALITIES = ("image", "video", "audio")
# The modality of each type of content part, in transformers' and OpenAI's spellings.
_PART_TYPES = {name: modality for modality in MODALITIES for name in (modality, f"{modality}_url", f"input_{modality}")}
# The key that holds the text, in each type of part that has one.
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_SOURCE_KEYS = ("url", "path", "base64", "data")
_VIDEO_SETTINGS = ("fps", "max_pixels")
_IGNORED_SETTINGS = ("detail",)


class Conversation(NamedTuple):
    """A conversation, with its media taken out."""

    messages: list[dict[str, Any]]  # a media part holds only its type
    media: dict[str, list[Any]]  # the source of each item in order, for each modality that has any


class _Part(NamedTuple):
    """A checked content part."""

    type: str  # text, or a modality
    text: str = ""
    source: Any = None
    video_settings: dict[str, Any] | None = None


def split_messages(
    messages: Any, loose_media: Mapping[str, Sequence[Any]], placeholders: Mapping[str, str], as_parts: bool
) -> Conversation:
    """Check messages and take their media out. With `as_parts`, each content is a list even if it is all text.

    `loose_media` are the items that came beside the messages, as in `image_data`. They fill the parts that name no
    source. If a modality has no parts, and the text has no placeholder for it, they go before the last user message.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(f"messages must be a list with at least one message, got {brief(messages)}")
    messages = [_parse_message(f"messages[{index}]", message) for index, message in enumerate(messages)]
    contents = [_parse_content(f"messages[{index}]", message) for index, message in enumerate(messages)]
    parts = [part for content in contents for part in content]
    user_indices = [index for index, message in enumerate(messages) if message["role"] == "user"]
    last_user_content = contents[user_indices[-1] if user_indices else -1]

    media = {}
    for modality in reversed(MODALITIES):  # each inserts its parts at the front
        media_parts = [part for part in parts if part.type == modality]
        sources = list(loose_media.get(modality, ()))
        if media_parts:
            sources = _fill_parts(modality, media_parts, sources)
        elif not any(placeholders.get(modality, "") in part.text for part in parts):
            last_user_content[:0] = [_Part(modality)] * len(sources)
        if sources:
            media[modality] = sources

    template_messages = [
        {**message, "content": _template_content(content, as_parts)}
        for message, content in zip(messages, contents, strict=True)
    ]
    return Conversation(template_messages, media)


def count_media_parts(messages: list[dict[str, Any]]) -> int:
    """Count the parts that stand for media in the messages that `split_messages` returned."""
    contents = [message["content"] for message in messages if isinstance(message["content"], list)]
    return sum(part["type"] != "text" for content in contents for part in content)


def has_media_parts(messages: Any) -> bool:
    """Return whether messages that have not been checked yet hold any part but text."""
    if not isinstance(messages, list | tuple):
        return False
    for message in messages:
        content = message.get("content") if isinstance(message, Mapping) else None
        if not isinstance(content, list):
            continue
        if any(isinstance(part, Mapping) and str(part.get("type")) not in _TEXT_KEYS for part in content):
            return True
    return False


def _fill_parts(modality: str, parts: list[_Part], loose_items: list[Any]) -> list[Any]:
    """Return each part's source, with its video settings. A part that names none takes the next loose item."""
    num_empty = sum(part.source is None for part in parts)
    if num_empty != len(loose_items):
        raise InputError(
            f"{num_empty} {modality} parts name no source, and {modality}_data has {len(loose_items)} items"
        )
    remaining = iter(loose_items)
    sources = []
    for part in parts:
        source = next(remaining) if part.source is None else part.source
        if part.video_settings:
            video = source if isinstance(source, Mapping) else {"video": source}
            source = {**video, **part.video_settings}
        sources.append(source)
    return sources


def _template_content(parts: list[_Part], as_parts: bool) -> str | list[dict[str, str]]:
    if not as_parts and all(part.type == "text" for part in parts):
        return " ".join(part.text for part in parts)  # as SGLang joins them
    # Templates know a part by its type, or by a key of that name.
    return [{part.type: part.text, "type": part.type} for part in parts]


def _parse_message(field: str, message: Any) -> dict[str, Any]:
    """Check a message's fields but its content, and return it with one spelling for each and without null fields."""
    if not isinstance(message, Mapping):
        raise InputError(f"{field} must be a dict with `role` and `content`, got {brief(message)}")
    message = {name: value for name, value in message.items() if value is not None}
    if values.text(f"{field}.role", message.get("role")) == "function":  # OpenAI's older name
        message["role"] = "tool"
    if message["role"] in ("assistant", "tool") or "tool_calls" in message:
        message.setdefault("content", message.get("refusal", ""))
    if "tool_call_id" in message:
        message["tool_call_id"] = str(message["tool_call_id"])

    reasonings = [message[name] for name in REASONING_FIELDS if isinstance(message.get(name), str)]
    if reasonings:
        message["reasoning_content"] = next(filter(None, reasonings), "")
    elif "reasoning_content" in message:
        values.text(f"{field}.reasoning_content", message["reasoning_content"])

    calls = message.pop("tool_calls", None)
    if not calls and "function_call" in message:
        calls = [message.pop("function_call")]
    if calls:
        if not isinstance(calls, list | tuple):
            raise InputError(f"{field}.tool_calls must be a list, got {brief(calls)}")
        message["tool_calls"] = [_parse_call(f"{field}.tool_calls[{index}]", call) for index, call in enumerate(calls)]
    return message


def _parse_call(field: str, call: Any) -> dict[str, Any]:
    """Check an earlier tool call, and return it in OpenAI's shape. It may also be just the function."""
    if hasattr(call, "model_dump"):  # an object of OpenAI's client
        call = call.model_dump()
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping):
        raise InputError(f"{field} must be a dict with a `function`, got {brief(call)}")
    name = values.text(f"{field}.function.name", function.get("name"))
    arguments = function.get("arguments") or {}
    if not isinstance(arguments, str | dict):
        raise InputError(f"{field}.function.arguments must be a dict or a string of JSON, got {brief(arguments)}")
    parsed = {**call, "function": {**function, "name": name, "arguments": arguments}}
    if "id" in call:
        parsed["id"] = str(call["id"] or "")
    parsed.setdefault("type", "function")
    return parsed


def _parse_content(field: str, message: dict[str, Any]) -> list[_Part]:
    """Check a message's content, and return it as at least one part."""
    content = message.get("content")
    if not isinstance(content, list):
        return [_Part("text", values.text(f"{field}.content", content))]
    parts = [_parse_part(f"{field}.content[{index}]", part) for index, part in enumerate(content)]
    return parts or [_Part("text")]


def _parse_part(field: str, part: Any) -> _Part:
    """Check a content part in any of its spellings."""
    if not isinstance(part, Mapping) or not isinstance(part.get("type"), str):
        raise InputError(f"{field} must be a dict with a `type`, got {brief(part)}")
    if key := _TEXT_KEYS.get(part["type"]):
        return _Part("text", values.text(f"{field}.{key}", part.get(key)))
    if part["type"] not in _PART_TYPES:
        raise unknown_name(f"type of {field}", part["type"], ["text", *_PART_TYPES])

    modality = _PART_TYPES[part["type"]]
    source_keys = [name for name in _PART_TYPES if _PART_TYPES[name] == modality] + list(_SOURCE_KEYS)
    known_keys = source_keys + list(_VIDEO_SETTINGS if modality == "video" else _IGNORED_SETTINGS)
    for name in part.keys() - {"type", *known_keys}:
        if part[name] is not None:  # a dataset gives each part the keys of all the others
            raise unknown_name(f"key of {field}", name, known_keys)

    source = _first_value(part, source_keys)
    settings = _video_settings(part)
    if isinstance(source, Mapping):  # OpenAI nests it, as in {"image_url": {"url": ...}}
        nested_source = _first_value(source, _SOURCE_KEYS)
        if nested_source is not None:
            settings = _video_settings(source) | settings
            source = nested_source
    return _Part(modality, source=source, video_settings=settings if modality == "video" else None)


def _first_value(mapping: Mapping[str, Any], keys: Sequence[str]) -> Any:
    return next((mapping[key] for key in keys if mapping.get(key) is not None), None)


def _video_settings(mapping: Mapping[str, Any]) -> dict[str, Any]:
    return {name: mapping[name] for name in _VIDEO_SETTINGS if mapping.get(name) is not None}
