"""The admin routes that start and stop a profile."""

import asyncio
from pathlib import Path

from fastapi import APIRouter, Request, Response

from tritium.engine.profiling import default_profile_folder
from tritium.errors import InputError
from tritium.server.access import check_admin
from tritium.server.options import ServerOptions
from tritium.server.protocol import RequestBody, Texts
from tritium.server.service import ServiceDep
from tritium.server.wire import StrictJsonRoute, json_response

router = APIRouter(route_class=StrictJsonRoute)


class StartProfileRequest(RequestBody):
    """The body of `/start_profile`: the arguments of `Engine.start_profile`."""

    unsupported = {"profile_by_stage": False, "profile_stages": None, "merge_profiles": False}

    output_dir: str = ""
    start_step: int | None = None
    num_steps: int | None = None
    activities: Texts | None = None
    with_stack: bool = False
    record_shapes: bool = False
    profile_prefix: str | None = None


@router.get("/start_profile")
@router.post("/start_profile")
async def start_profile(
    service: ServiceDep, http_request: Request, request: StartProfileRequest | None = None
) -> Response:
    """Start recording the engine's steps with torch.profiler."""
    check_admin(service, http_request)
    request = request or StartProfileRequest()
    arguments = request.model_dump(include=set(StartProfileRequest.model_fields))
    arguments["output_dir"] = _confined_folder(service.options, request.output_dir)
    await asyncio.to_thread(service.engine.start_profile, **arguments)
    return json_response({"success": True})


@router.get("/stop_profile")
@router.post("/stop_profile")
async def stop_profile(service: ServiceDep, http_request: Request) -> Response:
    """Stop the profile, and list its files once they are written."""
    check_admin(service, http_request)
    files = await asyncio.to_thread(service.engine.stop_profile)
    return json_response({"success": True, "files": files})


def _confined_folder(options: ServerOptions, output_dir: str) -> Path:
    """Return the folder that a request names, which must lie in `profile_dir` after links have been followed."""
    root = Path(options.profile_dir or default_profile_folder()).expanduser().resolve()
    try:
        folder = (root / output_dir).resolve()
    except (OSError, RuntimeError, ValueError):  # a name that is too long, a loop of links, a null character
        raise InputError(f"output_dir {output_dir[:200]!r} cannot be a folder") from None
    if not folder.is_relative_to(root):
        raise InputError(f"output_dir {output_dir[:200]!r} is outside the server's --profile-dir, {root}")
    return folder
