"""Facts about the model and the server: OpenAI's `/v1/models`, and SGLang's `/model_info` and `/server_info`."""

from dataclasses import asdict
from typing import Any

from fastapi import APIRouter, HTTPException, Response

import tritium
from tritium.engine.config.options import redacted
from tritium.server.options import SECRET_OPTIONS
from tritium.server.service import Service, ServiceDep
from tritium.server.wire import StrictJsonRoute, json_response

router = APIRouter(route_class=StrictJsonRoute)


@router.get("/v1/models")
async def models(service: ServiceDep) -> Response:
    """List the model and its adapters."""
    return json_response({"object": "list", "data": _model_cards(service)})


@router.get("/v1/models/{name:path}")
async def model(name: str, service: ServiceDep) -> Response:
    """Describe the model, or one of its adapters."""
    for card in _model_cards(service):
        if card["id"] == name:
            return json_response(card)
    message = f"this server has only the model {service.name!r}"
    if service.input_processor.adapters.is_enabled:
        message += " and its adapters"
    raise HTTPException(404, message)


def _model_cards(service: Service) -> list[dict[str, Any]]:
    """Return OpenAI's description of the model, and then that of each adapter."""
    base_card = {
        "id": service.name,
        "object": "model",
        "created": service.created,
        "owned_by": "tritium",
        "root": service.engine.weights_path,
        "max_model_len": service.model_info.max_len,
    }
    cards = [base_card]
    for name, path in service.engine.lora_adapters.items():
        cards.append(base_card | {"id": f"{service.name}:{name}", "root": path, "parent": service.name})
    return cards


@router.get("/model_info")
@router.get("/get_model_info")
async def model_info(service: ServiceDep) -> Response:
    """Say where the model came from and what it can do."""
    info = service.model_info
    body = {
        "model_path": service.engine.weights_path,
        "tokenizer_path": service.engine.options.tokenizer_path or service.engine.options.model_path,
        "served_model_name": service.name,
        "has_image_understanding": "image" in info.modalities,
        "has_audio_understanding": "audio" in info.modalities,
        "is_generation": info.task == "generate",
    }
    return json_response(body)


@router.get("/server_info")
@router.get("/get_server_info")
async def server_info(service: ServiceDep) -> Response:
    """Return every option but the secret ones, and the engine's statistics."""
    body = redacted(asdict(service.engine.options)) | asdict(service.options)
    for name in SECRET_OPTIONS:
        del body[name]
    body["served_model_name"] = service.name
    body["version"] = tritium.__version__
    body["max_req_input_len"] = service.model_info.max_len - 1
    body["internal_states"] = [await service.engine.async_stats()]
    return json_response(body)
