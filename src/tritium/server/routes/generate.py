"""SGLang's `/generate`, which takes the arguments of `Engine.generate`."""

from collections.abc import AsyncIterator
from dataclasses import fields
from typing import Any

from fastapi import APIRouter, Response

from tritium.batch.params import SamplingParams
from tritium.engine.frontend.arguments import Arguments, split_call
from tritium.engine.frontend.output_processor import Progress
from tritium.errors import InputError
from tritium.server.protocol import RequestBody, TokenIds, as_list
from tritium.server.service import ServiceDep, in_order
from tritium.server.wire import (
    BLANK,
    Event,
    Shortcut,
    StrictJsonRoute,
    event_stream,
    json_response,
    json_string,
    split_event,
)

router = APIRouter(route_class=StrictJsonRoute)


class GenerateRequest(RequestBody):
    """The body of `/generate`. The engine checks its values."""

    unsupported = dict.fromkeys(("custom_logit_processor", "session_params", "lora_id", "extra_key", "return_entropy"))

    text: str | list[str] | None = None
    input_ids: TokenIds | list[TokenIds] | None = None
    input_embeds: list[Any] | None = None
    image_data: Any = None
    video_data: Any = None
    audio_data: Any = None
    sampling_params: dict[str, Any] | list[dict[str, Any]] | None = None
    lora_path: str | list[str | None] | None = None
    return_logprob: bool | list[bool] = False
    logprob_start_len: int | list[int] = -1
    top_logprobs_num: int | list[int] = 0
    token_ids_logprob: list[Any] | None = None
    return_hidden_states: bool | list[bool] = False
    return_routed_experts: bool | list[bool] = False
    return_indexer_topk: bool | list[bool] = False
    cache_salt: str | list[str] | None = None
    rid: str | list[str] | None = None
    priority: int | list[int | None] | None = None
    bootstrap_host: str | list[str] | None = None
    bootstrap_port: int | list[int | None] | None = None
    bootstrap_room: int | list[int] | None = None
    stream: bool = False


@router.post("/generate")
async def generate(request: GenerateRequest, service: ServiceDep) -> Response:
    """Continue a prompt, or each prompt of a batch. A streamed chunk holds all the output so far."""
    sampling_names = {field.name for field in fields(SamplingParams)}
    for name in sampling_names.intersection(request.model_extra or ()):
        raise InputError(f"{name} belongs in sampling_params")
    service.reserve(len(as_list(request.text or request.input_ids or [])))

    keywords = {name: getattr(request, name) for name in GenerateRequest.model_fields if name != "stream"}
    keywords["prompt"] = keywords.pop("text")
    split = await service.run_in_pool(lambda: split_call(keywords, Arguments))
    news = await service.start(split.prompts, request.stream)
    if request.stream:
        return event_stream("/generate", _chunks(news))
    results = await in_order(news)
    return json_response(results if split.is_batch or len(results) > 1 else results[0])


class _GrowingChunk:
    """The chunk of one result, which holds all its output so far. Only what is new in it is encoded each time."""

    def __init__(self, progress: Progress) -> None:
        """Encode the result as it is, but for its latest text."""
        self.state = progress.state  # the rest of `meta_info` changes only with this
        output: Any = progress.output()
        output |= {"text": BLANK, "output_ids": BLANK}
        output["meta_info"]["completion_tokens"] = BLANK
        self.fixed_parts = [part.encode() for part in split_event(output)]
        self.text = bytearray(json_string(progress.text.removesuffix(progress.new_text))[1:-1].encode())
        self.output_ids = progress.output_ids
        self.ids = bytearray(",".join(map(str, self.output_ids)).encode())
        self.num_ids = len(self.output_ids)

    def extend(self, new_text: str) -> bytes:
        """Add the latest tokens and their text, and return the chunk."""
        self.text += json_string(new_text)[1:-1].encode()
        for token_id in self.output_ids[self.num_ids :]:
            self.ids += b",%d" % token_id
        self.num_ids = len(self.output_ids)
        count = b"%d" % self.num_ids
        start, after_text, after_ids, end = self.fixed_parts
        return b"".join([start, b'"', self.text, b'"', after_text, b"[", self.ids, b"]", after_ids, count, end])


async def _chunks(news: AsyncIterator[Progress]) -> AsyncIterator[Event]:
    """Yield a result's chunk whenever it has grown."""
    chunks: dict[int, _GrowingChunk] = {}
    async for progress in news:
        if progress.finish_reason or progress.meta_lists:
            yield progress.output()
            continue
        chunk = chunks.get(progress.index)
        if chunk is None or chunk.state != progress.state:
            chunk = chunks[progress.index] = _GrowingChunk(progress)
        yield chunk.extend(progress.new_text)
        yield Shortcut(progress, chunk.extend)
