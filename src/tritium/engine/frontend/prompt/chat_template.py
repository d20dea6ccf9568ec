"""A chat template, together with what probing has found out about it."""

from functools import cache
from typing import Any

from transformers.utils.chat_template_utils import get_json_schema

from tritium.engine.frontend.prompt.history.adapting import Variables, adapt
from tritium.engine.frontend.prompt.history.calls import parse_arguments
from tritium.engine.frontend.prompt.history.contents import Message
from tritium.engine.frontend.prompt.history.probing import probe, spells_role
from tritium.engine.frontend.prompt.history.traits import Traits
from tritium.errors import unknown_name

_COMMON_ROLES = ("system", "developer", "user", "assistant", "tool")


class ChatTemplate:
    """Renders any conversation with one template, by adapting what the template would refuse or drop.

    `source` replaces the tokenizer's own template. The template is probed at first use.
    """

    def __init__(self, tokenizer: Any, source: str | None = None) -> None:
        self.tokenizer = tokenizer
        self.source = source
        self.text = str(source or tokenizer.chat_template)  # with all of a tokenizer's templates, if it has several
        self._traits = cache(self._probe)

    def traits(self, with_tools: bool) -> Traits:
        """Return what the template takes. Tools may change that, and may even select another template."""
        return self._traits(with_tools)

    def render(self, messages: list[Message], variables: Variables) -> str:
        """Return the prompt for messages that `split_messages` has checked."""
        return self.render_parsed(*self.parse(messages, variables))

    def parse(self, messages: list[Message], variables: Variables) -> tuple[list[Message], Variables]:
        """Check the roles, and decode all that will be decoded, so that each text is as the prompt will show it."""
        traits = self.traits(bool(variables.get("tools")))
        if not traits.takes_any_role:
            for index, message in enumerate(messages):
                if message["role"] not in _COMMON_ROLES and not spells_role(self.text, message["role"]):
                    raise unknown_name(f"role of messages[{index}]", message["role"], _COMMON_ROLES)
        if tools := variables.get("tools"):
            variables = variables | {"tools": [get_json_schema(tool) if callable(tool) else tool for tool in tools]}
        return [parse_arguments(message, traits) for message in messages], variables

    def render_parsed(self, messages: list[Message], variables: Variables) -> str:
        """Return the prompt for what `parse` has returned."""
        traits = self.traits(bool(variables.get("tools")))
        return self._apply(*adapt(messages, variables, traits))

    def _probe(self, with_tools: bool) -> Traits:
        return probe(self._apply, self.text, with_tools)

    def _apply(self, messages: list[Message], variables: Variables) -> str:
        settings = {"add_generation_prompt": True, **variables, "chat_template": self.source, "tokenize": False}
        return self.tokenizer.apply_chat_template(messages, **settings)
