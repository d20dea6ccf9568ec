"""SGLang's routes that load and unload LoRA adapters."""

from functools import partial

from fastapi import APIRouter, Request, Response

from tritium.server.access import check_admin
from tritium.server.protocol import RequestBody
from tritium.server.service import ServiceDep
from tritium.server.wire import StrictJsonRoute, json_response

router = APIRouter(route_class=StrictJsonRoute)


class LoadRequest(RequestBody):
    """The body of `/load_lora_adapter`."""

    lora_name: str
    lora_path: str
    pinned: bool = False


class UnloadRequest(RequestBody):
    """The body of `/unload_lora_adapter`."""

    lora_name: str


@router.post("/load_lora_adapter")
async def load_lora_adapter(request: LoadRequest, service: ServiceDep, http_request: Request) -> Response:
    """Load an adapter from a folder on the server."""
    check_admin(service, http_request)
    load = partial(service.engine.load_lora_adapter, request.lora_name, request.lora_path, request.pinned)
    return json_response(await service.run_in_pool(load, "adapters"))


@router.post("/unload_lora_adapter")
async def unload_lora_adapter(request: UnloadRequest, service: ServiceDep, http_request: Request) -> Response:
    """Unload an adapter. Requests that use it finish first."""
    check_admin(service, http_request)
    unload = partial(service.engine.unload_lora_adapter, request.lora_name)
    return json_response(await service.run_in_pool(unload, "adapters"))
