"""Random conversations as agents send them, in which every text is a marker that can be found in the prompt."""

import json
import random
from itertools import count, pairwise

PARAMETERS = {
    "type": "object",
    "properties": {
        "path": {"type": "string", "description": "A file."},
        "limit": {"anyOf": [{"type": "integer"}, {"type": "null"}], "default": None},
        "mode": {"type": ["string", "null"], "enum": ["a", "b", None]},
        "edits": {"type": "array", "items": {"$ref": "#/$defs/Edit"}},
        "tags": {"type": "array"},
        "anything": {},
    },
    "required": ["path"],
    "additionalProperties": False,
    "$defs": {"Edit": {"type": "object", "properties": {"old": {"type": "string"}}}},
}
TOOLS = [
    {"type": "function", "function": {"name": "read_file", "description": "Reads a file.", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "get_the_time"}},
]


class History:
    """A conversation. `groups` are the markers of each turn, which must appear turn after turn.

    A `tidy` one has what every API's guide shows: a system prompt, strict turns, and a result for each call.
    """

    def __init__(self, seed, tidy=False):
        self.random = random.Random(seed)
        self.tidy = tidy
        self.numbers = count()
        self.messages = []
        self.groups = []
        self.tools = TOOLS[: 1 if tidy else 2] if self.random.random() < 0.6 else None
        if tidy:
            self._add_tidy_turns()
        else:
            kinds = ["system", "developer", "user", "user", "user", "assistant", "calls", "calls", "calls", "tool"]
            for kind in self.random.choices(kinds, k=self.random.randint(1, 9)):
                self._add(kind)

    def _add_tidy_turns(self):
        kinds = ["system"] * self.random.randint(0, 1) + ["user"]
        for _ in range(self.random.randint(0, 2)):
            kinds += ["calls"] * self.random.randint(0, 2 if self.tools else 0) + ["assistant", "user"]
        for kind in kinds + ["calls"] * self.random.randint(0, 1 if self.tools else 0):
            self._add(kind)

    def _add(self, kind):
        follows_calls = self.messages and (self.messages[-1]["role"] == "tool" or "tool_calls" in self.messages[-1])
        if not (kind == "tool" and follows_calls):
            self.groups.append([])
        if kind == "calls":
            self._add_calls()
        else:
            self.messages.append({"role": kind, "content": self._content()})

    def _sometimes(self, chance):
        return not self.tidy and self.random.random() < chance

    def _marker(self):
        self.groups[-1].append(f"<{next(self.numbers)}:sent>")
        return self.groups[-1][-1]

    def _content(self):
        if self._sometimes(0.07):
            return self.random.choice(["", []])
        if self._sometimes(0.3):
            return [{"type": "text", "text": self._marker()} for _ in range(self.random.randint(1, 2))]
        return self._marker()

    def _add_calls(self):
        message = {"role": "assistant", "content": self._content() if self.random.random() < 0.5 else ""}
        if not message["content"] and self._sometimes(0.7):
            message["content"] = None
        if self._sometimes(0.5):  # a template may leave reasoning out, so it has no marker
            message[self.random.choice(["reasoning_content", "reasoning"])] = "I should look."
        has_ids = not self._sometimes(0.15)
        message["tool_calls"] = [self._call(has_ids) for _ in range(self.random.choice([1, 1, 2, 3]))]
        self.messages.append(message)

        answered = [call for call in message["tool_calls"] if not self._sometimes(0.1)]
        if self._sometimes(0.3):
            self.random.shuffle(answered)
        for call in answered:
            result = {"role": "tool", "content": self._content()}
            self.messages.append(result | ({"tool_call_id": call["id"]} if has_ids else {}))

    def _call(self, has_id):
        arguments = {"path": self._marker()}
        if self._sometimes(0.5):
            arguments = json.dumps(arguments)
            if self._sometimes(0.2):
                arguments = arguments[:-2]  # a reply that was cut off
        call = {"type": "function", "function": {"name": "read_file", "arguments": arguments}}
        return call | ({"id": f"call_{self.random.getrandbits(96):024x}"} if has_id else {})

    def faults(self, prompt):
        """Return what is wrong with a prompt: the markers that it lacks, or has out of turn."""
        markers = [marker for group in self.groups for marker in group]
        faults = [f"{marker} appears {prompt.count(marker)} times" for marker in markers if prompt.count(marker) != 1]
        positions = [[prompt.find(marker) for marker in group] for group in self.groups if group]
        if any(max(earlier) > min(later) for earlier, later in pairwise(positions)):
            faults.append("the turns are out of order")
        if self.tools and not all(tool["function"]["name"] in prompt for tool in self.tools):
            faults.append("a tool is not listed")
        return faults
