"""Puts a conversation's turns in an order that a chat template takes.

Each change depends only on the messages before it. So a conversation that grows keeps its earlier text, and the prefix
cache keeps hitting.
"""

from dataclasses import dataclass

from tritium.engine.frontend.prompt.history.calls import result_as_text
from tritium.engine.frontend.prompt.history.contents import Content, Message, join, kind_of, tagged
from tritium.engine.frontend.prompt.history.traits import Kind, Traits

# The texts of the turns that are put in where a template demands one.
_FILLER_USER = "Continue."
_FILLER_ANSWER = "OK."
_FILLER_RESULT = "(no result)"


@dataclass
class _Turn:
    """The messages that become one. Their contents are joined once, at the end."""

    messages: list[Message]

    def merged(self) -> Message:
        """Return one message with all the contents and reasoning. Of any other field, the first counts."""
        if len(self.messages) == 1:
            return self.messages[0]
        merged = {name: value for message in reversed(self.messages) for name, value in message.items()}
        merged["content"] = join([message["content"] for message in self.messages])
        if "reasoning_content" in merged:
            merged["reasoning_content"] = join([message.get("reasoning_content", "") for message in self.messages])
        return merged


class _Turns:
    """The turns after the system prompt, to which messages are added in order."""

    def __init__(self, traits: Traits) -> None:
        self.traits = traits
        self.turns: list[_Turn] = []
        self.last_kind: Kind = "start"
        # Some templates sort results as their calls are, which moves an early call's result up with all that it holds.
        self.call_positions: dict[str, int] = {}  # by id, in the last message with calls
        self.latest_answered = 0
        self.last_result_is_early = False

    def add(self, message: Message) -> None:
        """Add a message: as it is, in another role, as more of the last turn, or after a turn that is made up."""
        previous = self.last_kind
        kind = kind_of(message)
        if (previous, kind) not in self.traits.refused_pairs:
            self._append(message)
        elif previous == kind and kind != "call":
            self._extend(message)
        elif previous == "call":
            for call in self.turns[-1].messages[-1]["tool_calls"]:
                identity = {"tool_call_id": call.get("id", ""), "name": call["function"]["name"]}
                self._append({"role": "tool", "content": _FILLER_RESULT} | identity)
            self.add(message)
        elif kind == "system":
            self._add_instruction(tagged("system", message["content"]))
        elif kind == "result":
            self.add(result_as_text(message))
        elif (previous, kind) == ("answer", "call") and not self.traits.drops_text_beside_calls:
            self._extend(message)
        elif kind == "user":
            self._append({"role": "assistant", "content": _FILLER_ANSWER})
            self._append(message)
        else:
            self._append({"role": "user", "content": _FILLER_USER})
            self._append(message)

    def _add_instruction(self, content: Content) -> None:
        """Add the text of a system message that cannot stand here."""
        if self.last_kind == "result" and not self.last_result_is_early:
            # A user's message would end the model's turn, and most templates would then drop that turn's reasoning.
            self._extend({"role": "tool", "content": content})
        else:
            self.add({"role": "user", "content": content})

    def _append(self, message: Message) -> None:
        self.turns.append(_Turn([message]))
        self._note(message)

    def _extend(self, message: Message) -> None:
        self.turns[-1].messages.append(message)
        self._note(message)

    def _note(self, message: Message) -> None:
        """Remember what the next message needs to know of this one."""
        self.last_kind = kind_of(message)
        if self.last_kind == "call":
            calls = enumerate(message["tool_calls"])
            self.call_positions = {call["id"]: position for position, call in calls if call.get("id")}
            self.latest_answered = 0
            self.last_result_is_early = False
        elif self.last_kind == "result" and message.get("tool_call_id") in self.call_positions:
            position = self.call_positions[message["tool_call_id"]]
            self.last_result_is_early = position < self.latest_answered
            self.latest_answered = max(self.latest_answered, position)


def order_turns(messages: list[Message], traits: Traits) -> list[Message]:
    """Return a conversation in which no message follows one that the template does not let it follow."""
    num_top = next((index for index, message in enumerate(messages) if kind_of(message) != "system"), len(messages))
    top = messages[:num_top]
    rest = messages[num_top:]
    if top and not (traits.takes_system and traits.takes_several_systems):
        top = [_Turn(top).merged()]
    if top and not traits.takes_system:
        rest = [{"role": "user", "content": top.pop()["content"]}, *rest]
        if len(rest) > 1 and rest[1]["role"] == "user":
            rest[:2] = [_Turn(rest[:2]).merged()]
    if traits.needs_user and not any(message["role"] == "user" for message in rest):
        rest = [{"role": "user", "content": _FILLER_USER}, *rest]

    turns = _Turns(traits)
    for message in rest:
        turns.add(message)
    return top + [turn.merged() for turn in turns.turns]
