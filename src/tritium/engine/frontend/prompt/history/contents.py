"""Reads, joins and reshapes the contents of messages, each of which is a string or a list of parts."""

from typing import Any

from tritium.engine.frontend.prompt.history.traits import Kind, Traits

Message = dict[str, Any]
Part = dict[str, str]
Content = str | list[Part]

SYSTEM_ROLES = ("system", "developer")
_EMPTY_TEXT = "(empty)"


def kind_of(message: Message) -> Kind:
    """Return what a message is to the order of turns. A role of the template's own counts as a user's."""
    role = message["role"]
    if role in SYSTEM_ROLES:
        return "system"
    if role == "assistant":
        return "call" if message.get("tool_calls") else "answer"
    return "result" if role == "tool" else "user"


def text_part(text: str) -> Part:
    """Return a content part that holds a text."""
    return {"text": text, "type": "text"}


def parts_of(content: Content) -> list[Part]:
    """Return a content as a list of parts."""
    return [text_part(content)] if isinstance(content, str) else content


def media_of(content: Content) -> list[Part]:
    """Return the parts of a content that stand for media."""
    return [part for part in parts_of(content) if part["type"] != "text"]


def text_of(content: Content) -> str:
    """Return the texts of a content, joined by spaces."""
    return " ".join(part["text"] for part in parts_of(content) if part["type"] == "text")


def is_empty(content: Content) -> bool:
    """Return whether a content has neither text nor media."""
    return not any(part["type"] != "text" or part["text"] for part in parts_of(content))


def join(contents: list[Content], separator: str = "\n\n") -> Content:
    """Return the contents one after another, with a separator between those that are not empty."""
    contents = [content for content in contents if not is_empty(content)]
    if all(isinstance(content, str) for content in contents):
        return separator.join(map(text_of, contents))
    joined: list[list[Part]] = []  # the parts that become one
    for content in contents:
        first, *others = parts_of(content)
        # Templates may trim each part, which would lose a separator at a part's edge.
        if joined and joined[-1][0]["type"] == first["type"] == "text":
            joined[-1].append(first)
        else:
            joined.append([first])
        joined += [[part] for part in others]
    return [text_part(separator.join(part["text"] for part in run)) if len(run) > 1 else run[0] for run in joined]


def tagged(tag: str, content: Content) -> Content:
    """Return a content between an opening and a closing tag, each on a line of its own."""
    return join([f"<{tag}>", content, f"</{tag}>"], "\n")


def move_media(messages: list[Message], traits: Traits) -> list[Message]:
    """Move the media of messages whose role cannot show any into a user's message, before the next turn.

    The items keep their order, which is all that ties them to their sources.
    """
    moved: list[Message] = []
    waiting: list[Part] = []
    for message in messages:
        if waiting and kind_of(message) not in ("system", "result"):
            moved.append({"role": "user", "content": waiting})
            waiting = []
        media = media_of(message["content"])
        if media and (waiting or message["role"] in traits.drops_media):
            if message["role"] == "assistant":  # nothing may come between its calls and their results
                moved.append({"role": "user", "content": media})
            else:
                waiting += media
            message = message | {"content": text_of(message["content"])}
        moved.append(message)
    if waiting:
        moved.append({"role": "user", "content": waiting})
    return moved


def reshape(message: Message, traits: Traits) -> Message:
    """Return a message with its content in the shape that the template takes from its role."""
    role = message["role"]
    content = message["content"]
    if role in traits.needs_text and is_empty(content) and not message.get("tool_calls"):
        content = _EMPTY_TEXT
    if not media_of(content):
        if role in traits.needs_string:
            content = text_of(content)
        elif role in traits.needs_one_part:
            content = [text_part(text_of(content))]
    if role in traits.needs_parts:
        content = parts_of(content)
    return message | {"content": content}
