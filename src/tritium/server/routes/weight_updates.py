"""SGLang's routes that replace the weights or release the memory. Whoever may call them decides every answer."""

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
from tritium.server.protocol import RequestBody
from tritium.server.service import ServiceDep
from tritium.server.wire import Refusal, StrictJsonRoute, error_body, json_response


async def _check_caller(service: ServiceDep, http_request: Request) -> None:
    """Refuse a caller unless these routes are on. An API key is not enough, since every client has it."""
    if not service.options.enable_weight_updates:
        raise HTTPException(403, "start the server with --enable-weight-updates")
    check_admin(service, http_request)


router = APIRouter(route_class=StrictJsonRoute, dependencies=[Depends(_check_caller)])


class UpdateRequest(RequestBody):
    """The fields that the three kinds of update share."""

    unsupported = dict.fromkeys(("keep_pause", "is_async"))

    load_format: str | None = None
    weight_version: str | None = None
    abort_all_requests: bool = False


class DiskRequest(UpdateRequest):
    """The body of `/update_weights_from_disk`."""

    model_path: str


class TensorRequest(UpdateRequest):
    """The body of `/update_weights_from_tensor`."""

    serialized_named_tensors: list[str]


class DistributedRequest(UpdateRequest):
    """The body of `/update_weights_from_distributed`."""

    names: list[str]
    dtypes: list[str]
    shapes: list[list[StrictInt]]
    group_name: str = "weight_update_group"


class GroupRequest(RequestBody):
    """The body of `/init_weights_update_group`."""

    master_address: str
    master_port: StrictInt
    rank_offset: StrictInt
    world_size: StrictInt
    group_name: str = "weight_update_group"
    backend: str | None = None


class LeaveGroupRequest(RequestBody):
    """The body of `/destroy_weights_update_group`."""

    group_name: str = "weight_update_group"


class VersionRequest(RequestBody):
    """The body of `/update_weight_version`."""

    new_version: str
    abort_all_requests: bool = True


class ReleaseRequest(RequestBody):
    """The body of `/release_memory_occupation`."""

    tags: list[str] | None = None
    abort_all_requests: bool = False


class ResumeRequest(RequestBody):
    """The body of `/resume_memory_occupation`."""

    tags: list[str] | None = None


@router.post("/update_weights_from_disk")
async def update_weights_from_disk(request: DiskRequest, service: ServiceDep) -> Response:
    """Take all weights from a folder on the server, or from the hub."""
    return await _call_engine(service.engine.update_weights_from_disk, request)


@router.post("/update_weights_from_tensor")
async def update_weights_from_tensor(request: TensorRequest, service: ServiceDep) -> Response:
    """Replace weights by the tensors in the body."""

    def update(serialized_named_tensors: list[str], **settings: Any) -> tuple[bool, str]:
        named_tensors = list(_decode_tensors(serialized_named_tensors))
        return service.engine.update_weights_from_tensor(named_tensors, **settings)

    return await _call_engine(update, request)


@router.post("/init_weights_update_group")
async def init_weights_update_group(request: GroupRequest, service: ServiceDep) -> Response:
    """Join a trainer's process group."""
    return await _call_engine(service.engine.init_weights_update_group, request)


@router.post("/update_weights_from_distributed")
async def update_weights_from_distributed(request: DistributedRequest, service: ServiceDep) -> Response:
    """Replace weights by the tensors that a trainer broadcasts."""
    return await _call_engine(service.engine.update_weights_from_distributed, request)


@router.post("/destroy_weights_update_group")
async def destroy_weights_update_group(service: ServiceDep, request: LeaveGroupRequest | None = None) -> Response:
    """Leave a trainer's process group."""
    return await _call_engine(service.engine.destroy_weights_update_group, request or LeaveGroupRequest())


@router.post("/update_weight_version")
async def update_weight_version(request: VersionRequest, service: ServiceDep) -> Response:
    """Change the label of the weights, and not the weights."""
    return await _call_engine(service.engine.update_weight_version, request, new_version=request.new_version)


@router.post("/release_memory_occupation")
async def release_memory_occupation(service: ServiceDep, request: ReleaseRequest | None = None) -> Response:
    """Free the device's memory for a trainer."""
    return await _call_engine(service.engine.release_memory_occupation, request or ReleaseRequest())


@router.post("/resume_memory_occupation")
async def resume_memory_occupation(service: ServiceDep, request: ResumeRequest | None = None) -> Response:
    """Take the released memory back."""
    return await _call_engine(service.engine.resume_memory_occupation, request or ResumeRequest())


async def _call_engine(method: Callable[..., tuple[bool, str] | None], request: RequestBody, **echoed: str) -> Response:
    """Call a method with the body's fields as its keywords, and answer in SGLang's format, with `echoed` on success.

    The call may wait for minutes, so it takes no thread of the pools. It goes on if its client disconnects.
    """
    keywords = {name: getattr(request, name) for name in type(request).model_fields}
    try:
        outcome = await asyncio.wrap_future(in_thread(partial(method, **keywords)))
    except InputError as error:
        response = json_response({"success": False, "message": str(error)} | error_body("", Refusal(400, str(error))))
        response.status_code = 400
        return response
    _, message = outcome or (True, "")
    return json_response({"success": True, "message": message, **echoed})


def _decode_tensors(files: list[str]) -> Iterator[tuple[str, Tensor]]:
    """Yield the named tensors of safetensors files in base64. SGLang's clients repeat a file for each rank."""
    for text in dict.fromkeys(files):
        try:
            tensors = safetensors.torch.load(base64.b64decode(text, validate=True))
        except Exception:
            raise InputError(
                "serialized_named_tensors must be safetensors files in base64; a pickle can run code, and is never read"
            ) from None
        yield from tensors.items()
