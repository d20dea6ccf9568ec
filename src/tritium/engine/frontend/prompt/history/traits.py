"""What a chat template takes. Probing finds it out, and adapting acts on it."""

from dataclasses import dataclass
from typing import Literal

# What a message is to the order of turns. An assistant's message is a `call` if it has tool calls, else an `answer`.
# `start` stands before the first turn, which follows any system messages at the top.
Kind = Literal["start", "system", "user", "answer", "call", "result"]
# A `call` message is the `first` of a conversation or a `later` one, and also `finished` once an answer follows it.
CallPlace = Literal["first", "later", "finished"]
# Mistral's templates want `short` ids of nine characters. Kimi's write a `named` id in place of the function's name.
IdStyle = Literal["given", "short", "named"]
# How calls are written into a message's text, where the template does not write them.
CallText = Literal["hermes", "deepseek"]


@dataclass(frozen=True)
class Traits:
    """The abilities and demands of one template. With the defaults, a conversation is left as it is."""

    # Contents, by role
    needs_parts: frozenset[str] = frozenset()  # these take no plain string
    needs_string: frozenset[str] = frozenset()  # these take no list of parts
    needs_one_part: frozenset[str] = frozenset()  # these show only one of several texts
    needs_text: frozenset[str] = frozenset()  # these must not be empty
    drops_media: frozenset[str] = frozenset()

    # Roles and their order
    takes_system: bool = True
    takes_developer: bool = True
    takes_any_role: bool = True
    takes_several_systems: bool = True  # at the top
    needs_user: bool = False  # whether a conversation must have a user's message
    refused_pairs: frozenset[tuple[Kind, Kind]] = frozenset()  # the second is refused or lost after the first

    # Tools
    lists_tools: bool = True
    takes_bare_tools: bool = True  # those with no description or parameters
    writes_calls: bool = True
    call_text: CallText = "hermes"
    takes_results: bool = True
    parallel_calls: bool = True
    takes_object_arguments: bool = True
    takes_string_arguments: bool = True
    id_style: IdStyle = "given"
    needs_ids: bool = False
    needs_result_names: bool = False
    drops_text_beside_calls: frozenset[CallPlace] = frozenset()
    call_example: str = ""  # a call as the template writes it, if it lists no tools

    # Reasoning
    reasoning_field: str = "reasoning_content"
    takes_reasoning_with_text: bool = True  # in a message that has calls too
    refused_efforts: frozenset[str] = frozenset()

    @property
    def has_call_format(self) -> bool:
        """Whether a prompt shows calls in a format of the model's own."""
        return self.writes_calls or self.call_text != "hermes"
