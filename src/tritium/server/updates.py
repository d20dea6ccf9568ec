"""SGLang's routes that replace the weights or lend the memory. Whoever may call them decides every answer."""

import asyncio
import base64
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import safetensors.torch
from fastapi import APIRouter, Depends, HTTPException, Request, Response
from pydantic import StrictInt
from torch import Tensor

from tritium.engine.weight_update.api import in_thread
from tritium.errors import InputError
from tritium.server.access import check_admin
from tritium.server.service import Served
from tritium.server.wire import Body, Route, error_body, reply


async def _check_caller(service: Served, http: Request) -> None:
    """A key is shared with every client that generates, so it is not enough."""
    if not service.options.enable_weight_updates:
        raise HTTPException(403, "start the server with --enable-weight-updates")
    check_admin(service, http)


router = APIRouter(route_class=Route, dependencies=[Depends(_check_caller)])


class UpdateRequest(Body):
    unsupported = dict.fromkeys(("keep_pause", "is_async"))

    load_format: str | None = None
    abort_all_requests: bool = False


class DiskRequest(UpdateRequest):
    model_path: str


class TensorRequest(UpdateRequest):
    serialized_named_tensors: list[str]


class DistributedRequest(UpdateRequest):
    names: list[str]
    dtypes: list[str]
    shapes: list[list[StrictInt]]
    group_name: str = "weight_update_group"


class GroupRequest(Body):
    master_address: str
    master_port: StrictInt
    rank_offset: StrictInt
    world_size: StrictInt
    group_name: str = "weight_update_group"
    backend: str | None = None


class ResumeRequest(Body):
    tags: list[str] | None = None


class ReleaseRequest(ResumeRequest):
    abort_all_requests: bool = False


@router.post("/update_weights_from_disk")
async def update_weights_from_disk(request: DiskRequest, service: Served) -> Response:
    def update(model_path: str, **more: Any) -> Any:
        outcome = service.engine.update_weights_from_disk(model_path, **more)
        service.weights_path = model_path
        return outcome

    return await _answer(update, request)


@router.post("/update_weights_from_tensor")
async def update_weights_from_tensor(request: TensorRequest, service: Served) -> Response:
    def update(serialized_named_tensors: list[str], **more: Any) -> Any:
        return service.engine.update_weights_from_tensor(_decoded(serialized_named_tensors), **more)

    return await _answer(update, request)


@router.post("/init_weights_update_group")
async def init_weights_update_group(request: GroupRequest, service: Served) -> Response:
    return await _answer(service.engine.init_weights_update_group, request)


@router.post("/update_weights_from_distributed")
async def update_weights_from_distributed(request: DistributedRequest, service: Served) -> Response:
    return await _answer(service.engine.update_weights_from_distributed, request)


@router.post("/release_memory_occupation")
async def release_memory_occupation(service: Served, request: ReleaseRequest | None = None) -> Response:
    return await _answer(service.engine.release_memory_occupation, request or ReleaseRequest())


@router.post("/resume_memory_occupation")
async def resume_memory_occupation(service: Served, request: ResumeRequest | None = None) -> Response:
    return await _answer(service.engine.resume_memory_occupation, request or ResumeRequest())


async def _answer(method: Callable[..., Any], request: Body) -> Response:
    """It may wait for minutes, so it takes no thread of the pools. It goes on if its client hangs up."""
    arguments = {name: getattr(request, name) for name in type(request).model_fields}
    try:
        outcome = await asyncio.wrap_future(in_thread(partial(method, **arguments)))
    except InputError as error:
        response = reply({"success": False, "message": str(error)} | error_body("", 400, str(error)))
        response.status_code = 400
        return response
    return reply({"success": True, "message": outcome[1] if outcome else ""})


def _decoded(files: list[str]) -> Iterator[tuple[str, Tensor]]:
    """SGLang's clients repeat theirs for each rank."""
    for text in dict.fromkeys(files):
        try:
            tensors = safetensors.torch.load(base64.b64decode(text, validate=True))
        except Exception:
            raise InputError(
                "serialized_named_tensors must be safetensors files in base64; a pickle can run code, and is never read"
            ) from None
        yield from tensors.items()
