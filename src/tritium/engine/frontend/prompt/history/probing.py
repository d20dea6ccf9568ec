"""Finds a chat template's traits by rendering a fixed set of small conversations.

Templates raise on what they dislike, and silently skip what they do not know. So each text of a probe is a marker, and
the template takes the probe only if every marker is in the prompt. A probe is first adapted to the traits that are
known by then, so that it fails for one reason only.
"""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from itertools import count, product
from typing import Any, get_args

from tritium.engine.frontend.prompt.history.adapting import EFFORTS, Variables, adapt
from tritium.engine.frontend.prompt.history.calls import (
    DEEPSEEK_CALLS_START,
    EXAMPLE_FUNCTION,
    REASONING_FIELDS,
    parse_arguments,
)
from tritium.engine.frontend.prompt.history.contents import Content, Message, text_part
from tritium.engine.frontend.prompt.history.traits import CallPlace, IdStyle, Kind, Traits

Renderer = Callable[[list[Message], Variables], str]

_MARKER = re.compile(r"marker\d+x")
_PRINTED_PART = re.compile(r"""type['"]: ?['"](text|image)""")  # a list of parts that was printed as data
_FUNCTION_NAME = "probed_function"
_PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "A key."}},
    "required": ["key"],
}
_TOOL = {"type": "function", "function": {"name": _FUNCTION_NAME, "description": "A tool.", "parameters": _PARAMETERS}}

_TURN_KINDS: tuple[Kind, ...] = ("user", "answer", "call", "result")
# The turns that lead up to one of each kind in an ordinary conversation, and those that follow it.
_BEFORE = {"user": "user", "answer": "user answer", "call": "user call", "result": "user call result"}
_AFTER = {"user": "answer user", "answer": "user", "call": "result answer user", "result": "answer user"}
# For each role, a conversation and the index of that role's message in it.
_ROLE_PROBES = {
    "user": ("user", 0),
    "assistant": ("user answer user", 1),
    "system": ("system user", 0),
    "developer": ("developer user", 0),
    "tool": ("user call result", 2),
}


def probe(render: Renderer, source: str, with_tools: bool) -> Traits:
    """Return the traits of the template that `render` applies, for requests with tools or for those without."""
    return _Prober(render, source, with_tools).run()


def spells_role(source: str, role: str) -> bool:
    """Return whether a template's source has a role's name as a string."""
    return f"'{role}'" in source or f'"{role}"' in source


class _Prober:
    """Learns the traits one after another, each with the help of those before it."""

    def __init__(self, render: Renderer, source: str, with_tools: bool) -> None:
        self.render = render
        self.source = source
        self.with_tools = with_tools
        self.traits = Traits()
        self.variables: Variables = {"tools": [_TOOL]} if with_tools else {}
        self.numbers = count()

    def run(self) -> Traits:
        """Return the traits. A template that is not for plain conversations, such as a reranker's, gets no help."""
        self._learn_content_shape("user")
        self._learn_content_shape("assistant")
        if not self._takes("user answer user"):
            return Traits()
        self._learn_roles()
        self._learn_calls()
        if self.traits.writes_calls:
            self._learn_call_details()
        if self.with_tools:
            self._learn_tools()
        self._learn_order()
        self._learn_content_limits()
        self._learn_reasoning()
        return self.traits

    # Probes

    def _marker(self) -> str:
        return f"marker{next(self.numbers)}x"

    def _conversation(self, kinds: str) -> list[Message]:
        """Return messages of these kinds or roles. `calls` has two calls, and each result answers the next call."""
        messages: list[Message] = []
        open_ids: list[str] = []
        for kind in kinds.split():
            if kind in ("call", "calls"):
                calls = [self._call() for _ in range(2 if kind == "calls" else 1)]
                open_ids = [call["id"] for call in calls]
                messages.append({"role": "assistant", "content": "", "tool_calls": calls})
            elif kind == "result":
                identity = {"tool_call_id": open_ids.pop(0), "name": _FUNCTION_NAME} if open_ids else {}
                messages.append({"role": "tool", "content": self._marker()} | identity)
            else:
                messages.append({"role": "assistant" if kind == "answer" else kind, "content": self._marker()})
        return messages

    def _call(self) -> dict[str, Any]:
        function = {"name": _FUNCTION_NAME, "arguments": {"key": self._marker()}}
        return {"id": f"call_number_{next(self.numbers)}", "type": "function", "function": function}

    def _prompt(self, messages: list[Message], variables: Variables | None = None, **traits: Any) -> str:
        """Return the prompt of an adapted conversation, or nothing if it is refused. `traits` are tried out."""
        tried = replace(self.traits, **traits)
        messages = [parse_arguments(message, tried) for message in messages]
        try:
            return self.render(*adapt(messages, self.variables | (variables or {}), tried))
        except Exception:  # a template may raise anything
            return ""

    def _takes(self, conversation: str | list[Message], in_order: bool = True, **traits: Any) -> bool:
        """Return whether the prompt has every marker of a conversation, which may be given by its kinds."""
        messages = self._conversation(conversation) if isinstance(conversation, str) else conversation
        prompt = self._prompt(messages, **traits)
        positions = [prompt.find(marker) for marker in _MARKER.findall(json.dumps(messages))]
        if -1 in positions or _PRINTED_PART.search(prompt):
            return False
        return not in_order or positions == sorted(positions)

    def _with_content(self, role: str, content: Content) -> list[Message]:
        kinds, index = _ROLE_PROBES[role]
        messages = self._conversation(kinds)
        messages[index]["content"] = content
        return messages

    def _learn(self, **traits: Any) -> None:
        self.traits = replace(self.traits, **traits)

    def _add(self, trait: str, member: Any) -> None:
        """Add a member to a trait that is a set."""
        self._learn(**{trait: getattr(self.traits, trait) | {member}})

    # Contents and roles

    def _learn_content_shape(self, role: str) -> None:
        """Learn whether a role's content may be a string, a list of parts, or either."""
        two_parts = [text_part(self._marker()), text_part(self._marker())]
        takes_parts = self._takes(self._with_content(role, two_parts))
        if self._takes(self._with_content(role, self._marker())):
            if not takes_parts:
                self._add("needs_string", role)
        elif takes_parts:
            self._add("needs_parts", role)
        elif self._takes(self._with_content(role, two_parts[:1])):
            self._add("needs_parts", role)
            self._add("needs_one_part", role)

    def _learn_content_limits(self) -> None:
        """Learn which roles must not be empty, and which cannot show the media that a user's message can."""
        roles_with_media = set()
        for role in _ROLE_PROBES:
            if not self._prompt(self._with_content(role, "")):
                self._add("needs_text", role)
            messages = self._with_content(role, [text_part(self._marker())])
            index = _ROLE_PROBES[role][1]
            without_image = self._prompt(messages)
            messages[index]["content"].append({"image": "", "type": "image"})
            if self._takes(messages) and self._prompt(messages) != without_image:
                roles_with_media.add(role)
        if "user" in roles_with_media:
            self._learn(drops_media=frozenset(_ROLE_PROBES.keys() - roles_with_media))

    def _learn_roles(self) -> None:
        self._learn_content_shape("system")
        self._learn_content_shape("developer")
        # A template that prints any role would show the model one that it has never seen.
        self._learn(takes_developer=spells_role(self.source, "developer") and self._takes("developer user"))
        self._learn(takes_any_role=self._takes("user answer other user"))
        self._learn(takes_system=self._takes("system user answer user", in_order=False))
        tops = ("system system user", "system developer user", "developer system user", "developer developer user")
        self._learn(takes_several_systems=all(map(self._takes, tops)))

    # Tools

    def _learn_calls(self) -> None:
        """Learn whether the template writes calls and results, and in which form it takes arguments and ids."""
        for id_style, takes_objects in product(get_args(IdStyle), (True, False)):
            if self._writes_call(id_style=id_style, takes_object_arguments=takes_objects):
                self._learn(id_style=id_style, takes_object_arguments=takes_objects)
                break
        else:
            self._learn(writes_calls=False, call_text="deepseek" if DEEPSEEK_CALLS_START in self.source else "hermes")
        self._learn_content_shape("tool")
        knows_tools = bool(re.search(r"\btools\b", self.source)) and spells_role(self.source, "tool")
        knows_results = self.traits.has_call_format or knows_tools
        self._learn(takes_results=knows_results and self._takes("user call result answer user"))

    def _writes_call(self, **traits: Any) -> bool:
        """Return whether the template writes a call's name and arguments, and not as Python would print them."""
        messages = self._conversation("user call result")
        function = messages[1]["tool_calls"][0]["function"]
        function["name"] = "called_function"  # unlike the name of the tool and of the result
        prompt = self._prompt(messages, **traits)
        arguments = function["arguments"]
        return function["name"] in prompt and arguments["key"] in prompt and str(arguments) not in prompt

    def _learn_call_details(self) -> None:
        messages = self._conversation("user call result")
        from_object = self._prompt(messages)
        function = messages[1]["tool_calls"][0]["function"]
        function["arguments"] = json.dumps(function["arguments"])
        self._learn(takes_string_arguments=self._prompt(messages) == from_object)

        del messages[2]["name"]
        self._learn(needs_result_names=not self._takes(messages))
        del messages[2]["tool_call_id"]
        takes_result_without_id = self._takes(messages)
        del messages[1]["tool_calls"][0]["id"]
        self._learn(needs_ids=not (takes_result_without_id and self._takes(messages)))
        self._learn(parallel_calls=self._takes("user calls result result", in_order=False))

        places: dict[CallPlace, tuple[str, int]] = {
            "first": ("user call result", 1),
            "later": ("user call result call result", 3),
            "finished": ("user call result answer user", 1),
        }
        for place, (kinds, index) in places.items():
            messages = self._conversation(kinds)
            messages[index]["content"] = self._marker()
            if not self._takes(messages, in_order=False):
                self._add("drops_text_beside_calls", place)

    def _learn_tools(self) -> None:
        """Learn whether the template lists tools, and if it does not, how to show the model a call."""
        prompts = [self._prompt(self._conversation(kinds)) for kinds in ("user", "system user")]
        if all(_FUNCTION_NAME in prompt for prompt in prompts):
            bare_tools = [{"type": "function", "function": {"name": _FUNCTION_NAME}}]
            self._learn(takes_bare_tools=bool(self._prompt(self._conversation("user"), {"tools": bare_tools})))
        else:
            self._learn(lists_tools=False, call_example=self._call_example() if self.traits.writes_calls else "")
            self.variables = {}  # the description that adapting writes would only obscure the probes
        if not self._takes("system user call result", in_order=False):
            self._learn(takes_system=False)

    def _call_example(self) -> str:
        """Return what the template writes for a call in place of an answer's text, or nothing if that is unclear."""
        question, answer = self._conversation("user answer")
        call = {"role": "assistant", "content": "", "tool_calls": [self._call() | {"function": EXAMPLE_FUNCTION}]}
        variables = {"add_generation_prompt": False}
        before, _, after = self._prompt([question, answer], variables).partition(answer["content"])
        with_call = self._prompt([question, call], variables)
        if not (before and with_call.startswith(before)):
            return ""
        return with_call.removeprefix(before).removesuffix(after).strip()

    # The order of turns

    def _learn_order(self) -> None:
        """Learn which kind of turn may follow which."""
        refused: set[tuple[Kind, Kind]] = set()
        previous_kinds: tuple[Kind, ...] = ("start", *_TURN_KINDS)
        for previous, kind in product(previous_kinds, _TURN_KINDS):
            if not all(map(self._takes, self._pair_probes(previous, kind))):
                refused.add((previous, kind))
        refused.discard(("start", "user"))
        refused.discard(("call", "result"))
        self._learn(refused_pairs=frozenset(refused | self._refused_around_system()))
        takes_no_user = all(map(self._takes, ("system", "answer", "system call result")))
        if self.variables:  # some templates list the tools with a user's message
            takes_no_user &= _FUNCTION_NAME in self._prompt(self._conversation("system"))
        self._learn(needs_user=not takes_no_user)

    def _pair_probes(self, previous: Kind, kind: Kind) -> list[str]:
        """Return conversations in which a turn of one kind follows a turn of another."""
        ending = f"{kind} {_AFTER[kind]}"
        if previous == "start":
            return [ending, f"system {ending}"]
        if previous == kind == "result" and self.traits.parallel_calls:
            return [f"user calls result {ending}"]
        return [f"{_BEFORE[previous]} {ending}"]

    def _refused_around_system(self) -> set[tuple[Kind, Kind]]:
        """Return the refused pairs of which one is a system message in mid-conversation."""
        roles = ("system", "developer")

        def takes(kinds: str) -> bool:
            return all(self._takes(kinds.replace("system", role)) for role in roles)

        # A template that only counts turns takes any role in the assistant's place, so these two come first.
        leads: list[Kind] = []
        if takes("user system answer user") or takes("user answer system user"):
            leads = [kind for kind in _TURN_KINDS if takes(f"{_BEFORE[kind]} system")]
        refused: set[tuple[Kind, Kind]] = {(kind, "system") for kind in _TURN_KINDS if kind not in leads}
        for kind in _TURN_KINDS:
            if not all(takes(f"{_BEFORE[lead]} system {kind} {_AFTER[kind]}") for lead in leads):
                refused.add(("system", kind))
        if not all(takes(f"{_BEFORE[lead]} system system") for lead in leads):
            refused.add(("system", "system"))
        return refused

    # Reasoning

    def _learn_reasoning(self) -> None:
        """Learn where earlier reasoning goes, and which efforts the template refuses."""
        for field in REASONING_FIELDS:
            messages = self._conversation("user call result")
            messages[1]["reasoning_content"] = self._marker()
            if self._takes(messages, in_order=False, reasoning_field=field):
                self._learn(reasoning_field=field)
                messages[1]["content"] = self._marker()
                self._learn(takes_reasoning_with_text=self._takes(messages, in_order=False))
                break
        if "reasoning_effort" in self.source:
            question = self._conversation("user")
            refused = [effort for effort in EFFORTS if not self._prompt(question, {"reasoning_effort": effort})]
            self._learn(refused_efforts=frozenset(refused))
