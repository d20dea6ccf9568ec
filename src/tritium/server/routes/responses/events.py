"""Builds a response item by item, and gives the events of the Responses stream that tell of each step."""

import json
from contextlib import suppress
from itertools import count
from typing import Any

from tritium.engine.frontend.output_processor import MetaInfo
from tritium.server.routes.responses.tools import CustomInputReader, Toolset
from tritium.server.wire import BLANK, Event, Refusal, error_body, json_string, split_event

_ITEM_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "custom_tool_call": "ctc",
    "tool_search_call": "tsc",
}


def response_id_of(item_id: str) -> str:
    """Return the id of the response that an output item belongs to. An item's id holds it, between kind and index."""
    return "resp_" + item_id.partition("_")[2].rpartition("_")[0]


class ResponseBuilder:
    """Fills a response in. Each method returns the events for its step."""

    def __init__(self, response: dict[str, Any], toolset: Toolset) -> None:
        self.response = response
        self._toolset = toolset
        self._output: list[dict[str, Any]] = response["output"]
        self._sequence_numbers = count()
        self._input_reader = CustomInputReader()
        self._delta_parts: list[str] = []  # the open item's delta event, around its number and its text

    def begin(self) -> list[Event]:
        """Announce the response."""
        return [self._response_event("created"), self._response_event("in_progress")]

    # Text and reasoning

    def open_text(self, is_reasoning: bool) -> list[Event]:
        """Begin a message, or reasoning."""
        if is_reasoning:
            added = self._add_item("reasoning", summary=[], content=[])
        else:
            added = self._add_item("message", role="assistant", content=[])
        self._prepare_delta(f"{self._part_type}.delta", content_index=0, delta=BLANK, logprobs=[])
        return [added, self._item_event("content_part.added", content_index=0, part=self._part(""))]

    def more_text(self, text: str) -> bytes:
        """Go on with the open text, or a function's arguments. This returns only one event, which is encoded."""
        start, middle, end = self._delta_parts
        return f"{start}{next(self._sequence_numbers)}{middle}{json_string(text)}{end}".encode()

    @property
    def takes_more_text(self) -> bool:
        """Whether `more_text` can go on with the open item."""
        return self._output[-1]["type"] in ("message", "reasoning", "function_call")

    def close_text(self, text: str) -> list[Event]:
        """End the open text, given all of it."""
        return [
            self._item_event(f"{self._part_type}.done", content_index=0, text=text, logprobs=[]),
            self._item_event("content_part.done", content_index=0, part=self._part(text)),
            self._complete_item(content=[self._part(text)]),
        ]

    @property
    def reasoning_text(self) -> str:
        """All the reasoning of the items that are complete."""
        return "".join(part["text"] for item in self._output if item["type"] == "reasoning" for part in item["content"])

    @property
    def _part_type(self) -> str:
        return "output_text" if self._output[-1]["type"] == "message" else "reasoning_text"

    def _part(self, text: str) -> dict[str, Any]:
        part: dict[str, Any] = {"type": self._part_type, "text": text}
        if self._part_type == "output_text":
            part["annotations"] = []
        return part

    # Tool calls

    def open_call(self, call_id: str, function_name: str) -> list[Event]:
        """Begin a call of the tool that a function stands for."""
        target = self._toolset.target(function_name)
        if target.type == "tool_search":
            return [self._add_item("tool_search_call", call_id=call_id, execution="client", arguments={})]
        fields = {"call_id": call_id, "name": target.name}
        if target.namespace:
            fields["namespace"] = target.namespace
        if target.type == "custom":
            self._input_reader = CustomInputReader()
            return [self._add_item("custom_tool_call", **fields, input="")]
        added = self._add_item("function_call", **fields, arguments="")
        self._prepare_delta("function_call_arguments.delta", delta=BLANK)
        return [added]

    def more_arguments(self, text: str) -> list[Event]:
        """Go on with the open call's JSON arguments."""
        item_type = self._output[-1]["type"]
        if item_type == "function_call":
            return [self.more_text(text)]
        if item_type == "custom_tool_call" and (new_input := self._input_reader.feed(text)):
            return [self._item_event("custom_tool_call_input.delta", delta=new_input)]
        return []

    def close_call(self, arguments: str) -> list[Event]:
        """End the open call, given all of its arguments. If they were cut short, its status is `incomplete`."""
        item = self._output[-1]
        parsed = None
        with suppress(ValueError, RecursionError):
            parsed = json.loads(arguments)
        status = "incomplete" if parsed is None else "completed"
        if item["type"] == "tool_search_call":
            return [self._complete_item(arguments=parsed or {}, status=status)]
        if item["type"] == "function_call":
            done = self._item_event("function_call_arguments.done", name=item["name"], arguments=arguments)
            return [done, self._complete_item(arguments=arguments, status=status)]

        whole_input = self._input_reader.whole_input(arguments)
        events = []
        if not self._input_reader.has_streamed:
            events.append(self._item_event("custom_tool_call_input.delta", delta=whole_input))
        events.append(self._item_event("custom_tool_call_input.done", input=whole_input))
        return [*events, self._complete_item(input=whole_input, status=status)]

    # The end

    def finish(self, meta_info: MetaInfo, reasoning_tokens: int, was_cut: bool) -> None:
        """Fill in the usage and the status."""
        self.response["usage"] = {
            "input_tokens": meta_info["prompt_tokens"],
            "input_tokens_details": {"cached_tokens": meta_info["cached_tokens"], "cache_write_tokens": 0},
            "output_tokens": meta_info["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": min(reasoning_tokens, meta_info["completion_tokens"])},
            "total_tokens": meta_info["prompt_tokens"] + meta_info["completion_tokens"],
        }
        self.response["status"] = "incomplete" if was_cut else "completed"
        self.response["incomplete_details"] = {"reason": "max_output_tokens"} if was_cut else None

    def last_event(self) -> Event:
        """Return the event that holds the finished response."""
        return self._response_event(self.response["status"])

    def fail(self, refusal: Refusal) -> list[Event]:
        """End with an error, as an event at which OpenAI's SDK raises and then as a failed response."""
        code = refusal.code or ("invalid_prompt" if refusal.status < 500 else "server_error")
        error = {"code": code, "message": refusal.message}
        event = {"type": "error", "sequence_number": next(self._sequence_numbers), **error, "param": refusal.param}
        self.response |= {"status": "failed", "error": error, "store": False}
        return [event | error_body("/v1/responses", refusal), self.last_event()]

    def _add_item(self, item_type: str, **fields: Any) -> Event:
        item_id = f"{_ITEM_PREFIXES[item_type]}_{self.response['id'].removeprefix('resp_')}_{len(self._output)}"
        self._output.append({"id": item_id, "type": item_type, "status": "in_progress", **fields})
        return self._item_event("output_item.added", item=self._output[-1])

    def _complete_item(self, **fields: Any) -> Event:
        # The item is replaced and not changed, since the event that added it may not have been sent yet.
        self._output[-1] = {**self._output[-1], "status": "completed", **fields}
        return self._item_event("output_item.done", item=self._output[-1])

    def _item_event(self, kind: str, **fields: Any) -> Event:
        """Return the next event, about the latest item."""
        return self._event(kind, output_index=len(self._output) - 1, item_id=self._output[-1]["id"], **fields)

    def _prepare_delta(self, kind: str, **fields: Any) -> None:
        """Encode the event that goes on with the latest item, but for its number and the field that is `BLANK`."""
        place = {"output_index": len(self._output) - 1, "item_id": self._output[-1]["id"]}
        event = {"type": f"response.{kind}", "sequence_number": BLANK, **place, **fields}
        self._delta_parts = split_event(event, named=True)

    def _response_event(self, kind: str) -> Event:
        """Return the next event, about the whole response."""
        return self._event(kind, response=self.response | {"output": list(self._output)})

    def _event(self, kind: str, **fields: Any) -> Event:
        return {"type": f"response.{kind}", "sequence_number": next(self._sequence_numbers), **fields}
