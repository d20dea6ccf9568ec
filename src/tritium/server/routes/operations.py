"""The routes for operators: health checks, metrics, flushing the cache, aborting requests and pausing."""

import asyncio
from typing import Any

import numpy as np
from fastapi import APIRouter, HTTPException, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

from tritium.engine.api import Engine
from tritium.engine.frontend.arguments import AnyArguments, Arguments, EncodeArguments
from tritium.engine.frontend.model_info import ModelInfo
from tritium.errors import EngineError, InputError
from tritium.server.access import check_admin
from tritium.server.protocol import RequestBody
from tritium.server.service import ServiceDep, check_not_aborted, in_order
from tritium.server.wire import StrictJsonRoute, json_response

router = APIRouter(route_class=StrictJsonRoute)
_PROBE_SECONDS = 20
_PAUSE_POLL_SECONDS = 0.5


@router.get("/health")
async def health(service: ServiceDep) -> Response:
    """Answer 200 unless the engine has stopped."""
    if service.engine.stop_reason:
        raise EngineError(service.engine.stop_reason)
    return Response()


@router.get("/health_generate")
async def health_generate(service: ServiceDep) -> Response:
    """Run one token, past the queue's limit and outside the metrics."""
    # This route needs no key, so its callers share one probe.
    if service.health_probe is None or service.health_probe.done():
        service.health_probe = asyncio.create_task(_probe(service.engine))
    await asyncio.shield(service.health_probe)
    return Response()


async def _probe(engine: Engine) -> None:
    """Raise unless the engine finishes a tiny request, or is paused. Behind a long queue, steps are proof enough."""
    steps_before = None
    try:
        async with asyncio.timeout(_PROBE_SECONDS):
            steps_before = (await engine.async_stats())["steps"]
            output = await _run_unless_paused(engine)
            if output and output["meta_info"]["finish_reason"]["type"] == "abort":  # an `abort_all` may have hit it
                output = await _run_unless_paused(engine)
            if output:
                check_not_aborted(output)
    except TimeoutError:
        if steps_before is None:
            raise
        stats = await asyncio.wait_for(engine.async_stats(), _PROBE_SECONDS)
        if stats["steps"] == steps_before:
            raise


async def _run_unless_paused(engine: Engine) -> Any:
    """Return the result of a tiny request, or None if the engine has accepted it but is paused."""
    call = engine.prepare([_smallest_request(engine.model_info)])
    result = None
    try:
        result = asyncio.ensure_future(in_order(await call.async_progress()))
        while not result.done():
            if (await engine.async_stats())["paused"]:
                return None
            await asyncio.wait([result], timeout=_PAUSE_POLL_SECONDS)
        return result.result()[0]
    finally:
        if result:
            result.cancel()
        call.abandon()


def _smallest_request(model: ModelInfo) -> AnyArguments:
    """Return the cheapest request that the model accepts."""
    if model.task != "generate":
        return EncodeArguments(input_ids=[0])
    silence = np.zeros(160, np.float32) if model.transcribes else None
    return Arguments(input_ids=[0], sampling_params={"max_new_tokens": 1, "min_new_tokens": 0}, audio_data=silence)


@router.get("/metrics")
async def metrics(service: ServiceDep) -> Response:
    """Return the Prometheus metrics."""
    if not service.options.enable_metrics:
        raise HTTPException(404, "start the server with --enable-metrics")
    stats = await service.engine.async_stats()
    counted = await service.render_counted_metrics()
    from_stats = service.metrics.render(stats, service.engine.options.page_size)
    return Response(counted + from_stats, media_type=CONTENT_TYPE_LATEST)


@router.get("/flush_cache")
@router.post("/flush_cache")
async def flush_cache(service: ServiceDep, http_request: Request) -> Response:
    """Forget cached prefixes and media."""
    check_admin(service, http_request)
    return json_response({"success": await service.engine.async_flush_cache()})


class AbortRequest(RequestBody):
    """The body of `/abort_request`."""

    rid: str = ""
    abort_all: bool = False


@router.post("/abort_request")
async def abort_request(request: AbortRequest, service: ServiceDep, http_request: Request) -> Response:
    """Abort one request by its id, or all of them."""
    check_admin(service, http_request)
    if request.abort_all:
        await service.engine.async_abort_all()
    elif request.rid:
        await service.engine.async_abort_request(request.rid)
    else:
        raise InputError("give rid, or abort_all")
    return Response()


class PauseRequest(RequestBody):
    """The body of `/pause_generation`."""

    mode: str = "abort"


@router.post("/pause_generation")
async def pause_generation(service: ServiceDep, http_request: Request, request: PauseRequest | None = None) -> Response:
    """Run no step until `/continue_generation`."""
    check_admin(service, http_request)
    await asyncio.to_thread(service.engine.pause_generation, (request or PauseRequest()).mode)
    return json_response({"status": "ok", "message": "generation is paused"})


@router.post("/continue_generation")
async def continue_generation(service: ServiceDep, http_request: Request) -> Response:
    """End a pause."""
    check_admin(service, http_request)
    await asyncio.to_thread(service.engine.continue_generation)
    return json_response({"status": "ok", "message": "generation continues"})
