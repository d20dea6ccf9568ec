"""The response that OpenAI's chat and completions routes share: a list of choices, whole or streamed."""

import time
from collections.abc import AsyncIterator
from typing import Any

from fastapi import Response

from tritium.engine.frontend.output_processor import Output, Progress
from tritium.server.protocol import GenerationRequest, generation_usage
from tritium.server.service import Service
from tritium.server.wire import TextEvent, event_stream, json_response


class Choices:
    """Makes the response to one request: a stream's chunks, or one JSON object.

    Without a stream, each choice is added once.
    """

    def __init__(self, service: Service, request: GenerationRequest, object_type: str) -> None:
        self.request = request
        names_adapter = request.model.startswith(f"{service.name}:")
        self.header = {
            "id": request.rid,
            "created": int(time.time()),
            "model": request.model if names_adapter else service.name,
            "object": object_type,
        }
        self.finished: list[Output] = []

    def chunk(self, body: dict[str, Any], progress: Progress, finish_reason: str | None) -> dict[str, Any]:
        """Return the chunk of a choice, whose `body` lacks only the fields that say why it has ended."""
        if progress.finish_reason:
            self.finished.append(progress.output())
        matched_stop = (progress.finish_reason or {}).get("matched")  # this field is SGLang's
        return self._chunk(progress.index, body, finish_reason, matched_stop)

    def text_event(self, index: int, body: dict[str, Any]) -> TextEvent:
        """Return the chunk of a choice that goes on and has no logprobs, with `BLANK` in `body` for its new text."""
        return TextEvent(self._chunk(index, body | {"logprobs": None}, None, None))

    def last_chunks(self) -> list[dict[str, Any]]:
        """Return the chunk with a stream's usage, if the request asks for it."""
        if not (self.request.stream and self.request.stream_options.include_usage):
            return []
        return [{**self.header, "choices": [], "usage": self._usage()}]

    async def response(self, chunks: AsyncIterator[Any]) -> Response:
        """Return a stream of the chunks, or one object with all their choices."""
        if self.request.stream:
            return event_stream("/v1", chunks)
        choices = sorted([chunk["choices"][0] async for chunk in chunks], key=lambda choice: choice["index"])
        first = min(self.finished, key=lambda output: output["index"])
        metadata = {"weight_version": first["meta_info"]["weight_version"]}  # where SGLang puts it
        return json_response({**self.header, "choices": choices, "usage": self._usage(), "metadata": metadata})

    def _chunk(self, index: int, body: dict[str, Any], finish_reason: str | None, matched_stop: Any) -> dict[str, Any]:
        choice = {"index": index, **body, "finish_reason": finish_reason, "matched_stop": matched_stop}
        return {**self.header, "choices": [choice]}

    def _usage(self) -> dict[str, Any]:
        return generation_usage(self.finished, self.request.n)
