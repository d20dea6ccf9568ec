"""The routes for operators: health checks, metrics, flushing the cache and aborting requests."""

import asyncio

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
    """Raise unless the engine finishes a tiny request. Behind a long queue, finished steps are proof enough."""
    call = engine.prepare([_smallest_request(engine.model_info)])
    steps_before = None
    try:
        async with asyncio.timeout(_PROBE_SECONDS):
            steps_before = (await engine.async_stats())["steps"]
            (output,) = await in_order(await call.async_outputs())
            check_not_aborted(output)
    except TimeoutError:
        if steps_before is None:
            raise
        stats = await asyncio.wait_for(engine.async_stats(), _PROBE_SECONDS)
        if stats["steps"] == steps_before:
            raise
    finally:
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
    return Response(counted + service.metrics.render(stats), media_type=CONTENT_TYPE_LATEST)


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
