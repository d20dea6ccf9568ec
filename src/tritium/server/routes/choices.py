"""The response that OpenAI's chat and completions routes share: a list of choices, whole or streamed."""

import time
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

from fastapi import Response

from tritium.engine.frontend.output_processor import MetaInfo, Output
from tritium.server.protocol import GenerationRequest, generation_usage
from tritium.server.service import Service
from tritium.server.wire import event_stream, json_response


class Choice(NamedTuple):
    """An entry of `choices`, and the engine's output that it was made from."""

    body: dict[str, Any]
    output: Output


async def respond_with_choices(
    service: Service, request: GenerationRequest, choices: AsyncIterator[Choice], object_type: str, chunk_type: str
) -> Response:
    """Return one JSON object, or a stream with a chunk for each choice. Without a stream each choice comes once."""
    names_adapter = request.model.startswith(f"{service.name}:")
    header = {
        "id": request.rid,
        "created": int(time.time()),
        "model": request.model if names_adapter else service.name,
        "object": chunk_type if request.stream else object_type,
    }
    if request.stream:
        return event_stream("/v1", _chunks(request, header, choices))
    finished = sorted([choice async for choice in choices], key=lambda choice: choice.body["index"])
    usage = generation_usage([choice.output for choice in finished], request.n)
    metadata = {"weight_version": finished[0].output["meta_info"]["weight_version"]}  # where SGLang puts it
    bodies = [choice.body for choice in finished]
    return json_response({**header, "choices": bodies, "usage": usage, "metadata": metadata})


def finish_fields(finish_reason: str | None, meta_info: MetaInfo) -> dict[str, Any]:
    """Return the fields that say why a choice ended. `matched_stop` is SGLang's."""
    return {"finish_reason": finish_reason, "matched_stop": (meta_info["finish_reason"] or {}).get("matched")}


async def _chunks(
    request: GenerationRequest, header: dict[str, Any], choices: AsyncIterator[Choice]
) -> AsyncIterator[dict[str, Any]]:
    """Yield a stream's chunk for each choice, and then one with the usage if the request asks for it."""
    finished = []
    async for choice in choices:
        if choice.body["finish_reason"]:
            finished.append(choice.output)
        yield {**header, "choices": [choice.body]}
    if request.stream_options.include_usage:
        yield {**header, "choices": [], "usage": generation_usage(finished, request.n)}
