"""SGLang's own routes: `/generate`, tokens, health, information and control."""

import asyncio
from dataclasses import asdict, fields
from typing import Any

import numpy as np
from fastapi import APIRouter, HTTPException, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

import tritium
from tritium import values
from tritium.batch.params import SamplingParams
from tritium.engine.config.options import shown
from tritium.engine.frontend.arguments import Arguments, EncodeArguments, split_call
from tritium.engine.frontend.detokenizer import Detokenizer
from tritium.errors import EngineError, InputError
from tritium.server.access import check_admin
from tritium.server.bodies import Ids, as_list
from tritium.server.service import Served, Service, in_order
from tritium.server.wire import Body, Route, event_stream, reply

router = APIRouter(route_class=Route)
_PROBE_SECONDS = 20
_NEUTRAL = {"no_stop_trim": False, "spaces_between_special_tokens": True}  # SGLang's defaults, which clients repeat


class GenerateRequest(Body):
    """The engine's arguments, which it checks."""

    unsupported = dict.fromkeys(("custom_logit_processor", "session_params", "lora_id", "extra_key", "return_entropy"))

    text: str | list[str] | None = None
    input_ids: Ids | list[Ids] | None = None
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
    bootstrap_host: str | list[str] | None = None
    bootstrap_port: int | list[int | None] | None = None
    bootstrap_room: int | list[int] | None = None
    stream: bool = False


@router.post("/generate")
async def generate(request: GenerateRequest, service: Served) -> Response:
    for name in (request.model_extra or {}).keys() & {each.name for each in fields(SamplingParams)}:
        raise InputError(f"{name} belongs in sampling_params")
    for params in request.sampling_params if isinstance(request.sampling_params, list) else [request.sampling_params]:
        for name, neutral in _NEUTRAL.items():
            if params and params.get(name, not neutral) is neutral:
                del params[name]
    service.reserve(len(as_list(request.text or request.input_ids or [])))
    given = {name: getattr(request, name) for name in GenerateRequest.model_fields.keys() - {"text", "stream"}}
    shares, batched = await service.off_loop(lambda: split_call(given | {"prompt": request.text}, Arguments))
    outputs: Any = await service.start(shares, request.stream)
    if request.stream:
        return event_stream("/generate", outputs)
    outputs = await in_order(outputs)
    return reply(outputs if batched or len(outputs) > 1 else outputs[0])


class TokenizeRequest(Body):
    prompt: str | list[str]
    add_special_tokens: bool = True


@router.post("/tokenize")
@router.post("/v1/tokenize")
async def tokenize(request: TokenizeRequest, service: Served) -> Response:
    encoder, texts = service.input_processor.prompt_tokenizer, as_list(request.prompt)
    service.reserve(len(texts))
    pool = service.pool_for([EncodeArguments(prompt=text) for text in texts])
    adds_special = request.add_special_tokens
    tokens = await service.off_loop(lambda: [encoder.tokenize(text, adds_special) for text in texts], pool)
    found: dict[str, Any] = {"tokens": tokens, "count": list(map(len, tokens))}
    found = {name: each[0] for name, each in found.items()} if isinstance(request.prompt, str) else found
    return reply(found | {"max_model_len": encoder.max_len})


class DetokenizeRequest(Body):
    tokens: Ids | list[Ids]
    skip_special_tokens: bool = True


@router.post("/detokenize")
@router.post("/v1/detokenize")
async def detokenize(request: DetokenizeRequest, service: Served) -> Response:
    tokenizer, lists = (
        service.input_processor.prompt_tokenizer.tokenizer_for("detokenize"),
        as_list(request.tokens) or [[]],
    )
    service.reserve(len(lists))

    def decoded(ids: Any) -> str:
        checked = values.token_ids("tokens", ids, service.input_processor.vocab_size)
        return Detokenizer(tokenizer, np.zeros(0), request.skip_special_tokens).finish(checked)

    pool = service.pool_for([EncodeArguments(input_ids=ids) for ids in lists])
    texts = await service.off_loop(lambda: list(map(decoded, lists)), pool)
    return reply({"text": texts if lists is request.tokens else texts[0]})


@router.get("/health")
async def health(service: Served) -> Response:
    if reason := service.engine._loop.stopped:
        raise EngineError(reason)
    return Response()


@router.get("/health_generate")
async def health_generate(service: Served) -> Response:
    """Runs a token, past the queue's limit and the metrics. Behind a long queue, finished steps are proof enough."""
    service.probe = (
        service.probe if service.probe and not service.probe.done() else asyncio.create_task(_probe(service))
    )
    await asyncio.shield(service.probe)  # it needs no key, so callers share one
    return Response()


async def _probe(service: Service) -> None:
    share: Any = EncodeArguments(input_ids=[0])
    if service.input_processor.task == "generate":
        silence = np.zeros(160, np.float32) if service.input_processor.reader.transcribes else None
        share = Arguments(None, {"max_new_tokens": 1, "min_new_tokens": 0}, [0], audio_data=silence)
    call, steps = service.engine._call([(None, share)], stream=False), None
    try:
        async with asyncio.timeout(_PROBE_SECONDS):
            steps = await service.ask(lambda core: core.steps)
            service.check_whole((await in_order(await call.async_outputs()))[0])
    except TimeoutError:
        if steps is None or await asyncio.wait_for(service.ask(lambda core: core.steps), _PROBE_SECONDS) == steps:
            raise
    finally:
        call.abandon()


@router.get("/metrics")
async def metrics(service: Served) -> Response:
    if not service.options.enable_metrics:
        raise HTTPException(404, "start the server with --enable-metrics")
    return Response(service.metrics.text(await service.ask(lambda core: core.stats())), media_type=CONTENT_TYPE_LATEST)


@router.get("/model_info")
@router.get("/get_model_info")
async def model_info(service: Served) -> Response:
    path, processor = service.engine_options.model_path, service.input_processor.reader.processor
    takes = processor.modalities if processor else ()
    facts = {"model_path": service.weights_path, "tokenizer_path": path, "served_model_name": service.name}
    senses = {f"has_{modality}_understanding": modality in takes for modality in ("image", "audio")}
    return reply(facts | senses | {"is_generation": service.input_processor.task == "generate"})


@router.get("/server_info")
@router.get("/get_server_info")
async def server_info(service: Served) -> Response:
    options = shown(asdict(service.engine_options)) | asdict(service.options) | {"served_model_name": service.name}
    del options["api_key"], options["admin_api_key"]
    facts = {"version": tritium.__version__, "max_req_input_len": service.input_processor.max_len - 1}
    return reply(options | facts | {"internal_states": [await service.ask(lambda core: core.stats())]})


@router.get("/flush_cache")
@router.post("/flush_cache")
async def flush_cache(service: Served, http: Request) -> Response:
    check_admin(service, http)
    return reply({"success": await service.off_loop(service.engine.flush_cache)})


class AbortRequest(Body):
    rid: str = ""
    abort_all: bool = False


@router.post("/abort_request")
async def abort_request(request: AbortRequest, service: Served, http: Request) -> Response:
    check_admin(service, http)
    if request.abort_all:
        await service.ask(lambda core: core.abort(core.jobs.values(), "aborted by abort_request"))
    elif request.rid:
        await service.ask(lambda core: core.abort_named(request.rid))
    else:
        raise InputError("give rid, or abort_all")
    return Response()
