"""The routes of the Responses API: making a response, and reading or deleting a stored one."""

import time
from collections.abc import AsyncIterator
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response
from pydantic import BaseModel

from tritium.errors import EngineError, InputError
from tritium.server.chat.deltas import Delta, MoreText, blocks
from tritium.server.chat.handler import ChatDep
from tritium.server.routes.responses.events import ResponseBuilder, response_id_of
from tritium.server.routes.responses.request import InputItem, ResponsesRequest
from tritium.server.service import Service, ServiceDep, check_not_aborted
from tritium.server.wire import CodedError, Event, Shortcut, StrictJsonRoute, event_stream, json_response, refusal_for

_PATH = "/v1/responses"
router = APIRouter(prefix=_PATH, route_class=StrictJsonRoute)
# The fields of a request that its response repeats as they were sent, and their values if they were not.
_ECHOED_FIELDS: dict[str, Any] = {
    "instructions": None,
    "max_output_tokens": None,
    "temperature": None,
    "top_p": None,
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "metadata": {},
}


class StoredResponse(BaseModel):
    """A response with all the items before it, so that it outlives the responses that it followed."""

    history: list[InputItem]
    response: dict[str, Any]

    def output_items(self) -> list[InputItem]:
        """Return the response's output, as the input of a later request."""
        return [InputItem.model_validate(item) for item in self.response["output"]]


@router.post("")
async def create_response(request: ResponsesRequest, http: Request, service: ServiceDep, chat: ChatDep) -> Response:
    """Answer a text or a conversation."""
    service.reserve(1)
    history = await _whole_history(service, request)
    toolset = await service.run_in_pool(lambda: request.toolset(history))
    chat_request = await service.run_in_pool(lambda: request.as_chat(history, toolset))
    sent = await http.json()
    response = {
        "id": chat_request.ensure_rid("resp_"),
        "object": "response",
        "created_at": int(time.time()),
        "model": service.name,
        "status": "in_progress",
        "output": [],
        "error": None,
        "incomplete_details": None,
        "store": request.is_stored,
        **{name: default if sent.get(name) is None else sent[name] for name, default in _ECHOED_FIELDS.items()},
    }
    builder = ResponseBuilder(response, toolset)
    reply = await chat.start(chat_request)
    events = _events(service, builder, reply.deltas, history)
    if request.stream:
        return event_stream(_PATH, _streamed(builder, events), named=True)
    async for _ in events:
        pass  # making the events fills the response in
    return json_response(response)


@router.get("/{response_id}")
async def get_response(response_id: str, service: ServiceDep, stream: bool = False) -> Response:
    """Return a stored response."""
    if stream:
        raise InputError("a stored response cannot be streamed")
    stored = await _load(service, response_id)
    if stored is None:
        raise _not_found(response_id)
    return json_response(stored.response)


@router.delete("/{response_id}")
async def delete_response(response_id: str, service: ServiceDep) -> Response:
    """Forget a stored response."""
    if not await service.shared.responses.delete(response_id):
        raise _not_found(response_id)
    return json_response({"id": response_id, "object": "response.deleted", "deleted": True})


def _not_found(response_id: str) -> HTTPException:
    return HTTPException(404, f"Response with id {response_id[:80]!r} not found.")


async def _load(service: Service, response_id: str) -> StoredResponse | None:
    """Return a stored response, or None if it was never stored or is gone."""
    record = await service.shared.responses.get(response_id)
    if record is None:
        return None
    return await service.run_in_pool(lambda: StoredResponse.model_validate_json(record))


async def _whole_history(service: Service, request: ResponsesRequest) -> list[InputItem]:
    """Return the conversation that `previous_response_id` ended, and then the input with its references looked up."""
    history: list[InputItem] = []
    if previous_id := request.previous_response_id:
        previous = await _load(service, previous_id)
        if previous is None:
            message = f"Previous response with id {previous_id[:80]!r} not found."
            raise CodedError(message, "previous_response_not_found", "previous_response_id")
        history = previous.history + previous.output_items()

    unused: dict[str | None, InputItem] = {}  # the outputs of the responses that references have led to
    loaded_ids = set()
    for item in request.items:
        if item.type != "item_reference":
            history.append(item)
            continue
        response_id = response_id_of(item.id or "")
        if response_id not in loaded_ids and (stored := await _load(service, response_id)):
            unused |= {output.id: output for output in stored.output_items()}
        loaded_ids.add(response_id)
        if item.id not in unused:  # repeated references would let a small body stand for a huge prompt
            raise InputError(f"Item with id {str(item.id)[:80]!r} not found: it is not stored, or is referred to twice")
        history.append(unused.pop(item.id))
    return history


async def _events(
    service: Service, builder: ResponseBuilder, deltas: AsyncIterator[Delta | MoreText], history: list[InputItem]
) -> AsyncIterator[Event]:
    """Yield the events of a reply. It is stored before the last one, at which a client may go on from it."""
    async for block_event, value in blocks(deltas):
        for event in _block_events(builder, block_event, value):
            yield event
    check_not_aborted(value.output)

    reasoning_tokens = 0
    if reasoning := builder.reasoning_text:
        tokenizer = service.input_processor.prompt_tokenizer
        reasoning_tokens = len(await service.run_in_pool(lambda: tokenizer.tokenize(reasoning, adds_special=False)))
    builder.finish(value.output["meta_info"], reasoning_tokens, was_cut=value.finish_reason == "length")

    response = builder.response
    if response["store"]:
        stored = StoredResponse(history=history, response=response)
        record = await service.run_in_pool(lambda: stored.model_dump_json(exclude_defaults=True).encode())
        response["store"] = await service.shared.responses.put(response["id"], record)
    yield builder.last_event()


def _block_events(builder: ResponseBuilder, block_event: str, value: Any) -> list[Event]:
    """Return the events for one step of `blocks`."""
    if block_event == "open":
        return builder.open_text(is_reasoning=value == "reasoning")
    if block_event == "more":
        return [builder.more_text(value)]
    if block_event == "may_go_on" and builder.takes_more_text:
        return [Shortcut(value.progress, builder.more_text, value.read)]
    if block_event == "close":
        return builder.close_text(value)
    if block_event == "call_open":
        return builder.open_call(value["id"], value["function"]["name"])
    if block_event == "call_more":
        return builder.more_arguments(value)
    if block_event == "call":
        return builder.close_call(value["function"]["arguments"])
    return []


async def _streamed(builder: ResponseBuilder, events: AsyncIterator[Event]) -> AsyncIterator[Event]:
    """Yield a whole stream: its first events, those of the reply, and those of an error that ends it."""
    for event in builder.begin():
        yield event
    try:
        async for event in events:
            yield event
    except (InputError, EngineError) as error:
        for event in builder.fail(refusal_for(_PATH, error)):
            yield event
