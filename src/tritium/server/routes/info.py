"""Facts about the model and the server: OpenAI's `/v1/models`, and SGLang's `/model_info` and `/server_info`."""

from dataclasses import asdict
from datetime import UTC, datetime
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
        "weight_version": (await service.engine.async_stats())["weight_version"],
    }
    return json_response(body)


@router.get("/weight_version")
@router.get("/get_weight_version")
async def weight_version(service: ServiceDep) -> Response:
    """Return the label of the running weights."""
    stats = await service.engine.async_stats()
    return json_response({"weight_version": stats["weight_version"]})


@router.get("/v1/loads")
async def loads(service: ServiceDep) -> Response:
    """Say how busy the engine is. A trainer polls this until its aborted requests have gone."""
    body = {"timestamp": datetime.now(UTC).isoformat(), "version": tritium.__version__, "loads": [await _load(service)]}
    return json_response(body)


@router.get("/get_load")
async def get_load(service: ServiceDep) -> Response:
    """Say the same as `/v1/loads`, in SGLang's older format."""
    load = await _load(service)
    num_requests = load["num_running_reqs"] + load["num_waiting_reqs"]
    return json_response([load | {"num_reqs": num_requests, "num_tokens": load["num_used_tokens"]}])


async def _load(service: Service) -> dict[str, Any]:
    """Return SGLang's description of one replica's load, for all replicas together."""
    stats = await service.engine.async_stats()
    options = service.engine.options
    return {
        "dp_rank": 0,
        "num_running_reqs": stats["running_requests"],
        "num_waiting_reqs": stats["waiting_requests"],
        "num_used_tokens": stats["pages_held"] * options.page_size,
        "max_total_num_tokens": stats["pages_total"] * options.page_size,
        "token_usage": stats["pages_held"] / stats["pages_total"],
        "max_running_requests": options.max_running_requests * options.dp_size,
    }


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
    stats = await service.engine.async_stats()
    body["weight_version"] = stats["weight_version"]
    body["internal_states"] = [stats]
    return json_response(body)
