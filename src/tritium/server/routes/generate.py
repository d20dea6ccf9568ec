"""SGLang's `/generate`, which takes the arguments of `Engine.generate`."""

from dataclasses import fields
from typing import Any

from fastapi import APIRouter, Response

from tritium.batch.params import SamplingParams
from tritium.engine.frontend.arguments import Arguments, split_call
from tritium.errors import InputError
from tritium.server.protocol import RequestBody, TokenIds, as_list
from tritium.server.service import ServiceDep, in_order
from tritium.server.wire import StrictJsonRoute, event_stream, json_response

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
    outputs = await service.start(split.prompts, request.stream)
    if request.stream:
        return event_stream("/generate", outputs)
    results = await in_order(outputs)
    return json_response(results if split.is_batch or len(results) > 1 else results[0])
