"""A conversation as chat templates take it, and the media that its content parts carry."""

from collections.abc import Mapping, Sequence
from reprlib import repr as brief
from typing import Any

from tritium import values
from tritium.errors import InputError, unknown_name

MODALITIES = ("image", "video", "audio")
# transformers' and OpenAI's types of parts.
_TYPES = {name: modality for modality in MODALITIES for name in (modality, f"{modality}_url", f"input_{modality}")}
_SOURCE_KEYS = ("url", "path", "base64", "data")


def split_messages(
    messages: Any, given: Mapping[str, Sequence[Any]], placeholders: Mapping[str, str], as_parts: bool
) -> tuple[list[dict[str, Any]], dict[str, list[Any]]]:
    """The messages without their media, and that by modality. With `as_parts`, each content is a list.

    Items that were `given` beside the messages fill the parts that name no source. If there are none, and the text
    has no placeholder either, they go before the last user message.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(f"messages must be a list with at least one message, got {brief(messages)}")
    checked = [_message(f"messages[{i}]", message) for i, message in enumerate(messages)]
    parts = [part for message in checked for part in message["content"]]
    last = next((each for each in reversed(checked) if each["role"] == "user"), checked[-1])
    sources = {}
    for modality in reversed(MODALITIES):
        own, spare = [part[modality] for part in parts if part["type"] == modality], list(given.get(modality, ()))
        if own and (empty := sum(each is None for each in own)) != len(spare):
            raise InputError(f"{empty} {modality} parts name no source, and {modality}_data has {len(spare)} items")
        if not own and not any(placeholders.get(modality, "") in part.get("text", "") for part in parts):
            last["content"][:0] = [{"type": modality} for _ in spare]
        filled = [spare.pop(0) if each is None else each for each in own]
        settings = (part["settings"] for part in parts if part["type"] == modality)
        sources[modality] = [*map(_with_settings, filled, settings), *spare]
    for message in checked:
        if all(part["type"] == "text" for part in message["content"]) and not as_parts:
            message["content"] = " ".join(part["text"] for part in message["content"])  # as SGLang joins them
        else:  # templates know a part by its type, or by a key of that name
            message["content"] = [
                {part["type"]: part.get("text", ""), "type": part["type"]} for part in message["content"]
            ]
    return checked, {modality: items for modality, items in sources.items() if items}


def count_media_parts(messages: list[dict[str, Any]]) -> int:
    """Count the parts that stand for media in the messages that `split_messages` returned."""
    contents = [message["content"] for message in messages if isinstance(message["content"], list)]
    return sum(part["type"] != "text" for content in contents for part in content)


def _with_settings(source: Any, settings: dict[str, Any]) -> Any:
    if not settings:
        return source
    return {**source, **settings} if isinstance(source, Mapping) else {"video": source, **settings}


def _message(place: str, message: Any) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise InputError(f"{place} must be a dict with `role` and `content`, got {brief(message)}")
    values.text(f"{place}.role", message.get("role"))
    content = "" if message.get("content") is None and "tool_calls" in message else message.get("content")
    if not isinstance(content, list):
        content = [{"type": "text", "text": values.text(f"{place}.content", content)}]
    parts = [_part(f"{place}.content[{i}]", part) for i, part in enumerate(content)]
    return {**message, "content": parts or [{"type": "text", "text": ""}]}


def _part(place: str, part: Any) -> dict[str, Any]:
    if not isinstance(part, Mapping) or not isinstance(kind := part.get("type"), str):
        raise InputError(f"{place} must be a dict with a `type`, got {brief(part)}")
    if kind == "text":
        return {"type": kind, "text": values.text(f"{place}.text", part.get("text"))}
    if kind not in _TYPES:
        raise unknown_name(f"type of {place}", kind, ["text", *_TYPES])
    modality = _TYPES[kind]
    keys = (*(name for name, each in _TYPES.items() if each == modality), *_SOURCE_KEYS)
    settings = ("fps", "max_pixels") if modality == "video" else ("detail",)
    for name in part.keys() - {"type", *keys, *settings}:
        if part[name] is not None:  # a dataset gives each part the keys of all the others
            raise unknown_name(f"key of {place}", name, [*keys, *settings])
    source = next((part[key] for key in keys if part.get(key) is not None), None)
    places = [part]
    if isinstance(source, Mapping) and (named := [key for key in _SOURCE_KEYS if source.get(key) is not None]):
        places, source = [source, part], source[named[0]]
    chosen = {name: each[name] for each in places for name in settings if each.get(name) is not None}
    return {"type": modality, modality: source, "settings": chosen if modality == "video" else {}}
