"""Embeddings and classification: OpenAI's `/v1/embeddings`, and SGLang's `/encode` and `/classify`."""

import base64
from dataclasses import replace
from typing import Literal

import numpy as np
from fastapi import APIRouter, Response
from pydantic import Field

from tritium.engine.frontend.arguments import EncodeArguments, split_call
from tritium.engine.frontend.scoring import encode_result
from tritium.errors import InputError
from tritium.server.protocol import (
    ModelPoolingRequest,
    PoolingRequest,
    Prompts,
    TokenIds,
    as_list,
    pooling_usage,
    prompt_arguments,
)
from tritium.server.service import Service, ServiceDep, check_not_aborted
from tritium.server.wire import StrictJsonRoute, json_response

router = APIRouter(route_class=StrictJsonRoute)


class EmbeddingRequest(ModelPoolingRequest):
    """The body of `/v1/embeddings`."""

    input: Prompts
    normalize: Literal[True] | None = None
    rid: str | None = None
    priority: int | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    truncate_prompt_tokens: int | None = Field(None, ge=-1)


@router.post("/v1/embeddings")
async def embeddings(request: EmbeddingRequest, service: ServiceDep) -> Response:
    """Embed a prompt, or each prompt of a batch."""
    if service.model_info.task == "classify":
        raise InputError(f"{service.name} is a classifier, and gives no embeddings; use /v1/rerank or /classify")
    if service.model_info.task != "embed":
        raise InputError(f"{service.name} is not an embedding model; to use it as one, serve it with --is-embedding")
    prompts = as_list(request.input)
    service.reserve(len(prompts))
    if max_tokens := request.truncate_prompt_tokens:
        prompts = await service.run_in_pool(lambda: _truncate(service, as_list(request.input), max_tokens))

    adapter = service.adapter_for(request.model, request.lora_path)
    arguments = [
        EncodeArguments(
            **prompt_arguments(prompt),
            cache_salt=request.cache_salt,
            lora_path=adapter,
            batch_rid=request.rid,
            priority=request.priority,
        )
        for prompt in prompts
    ]
    outputs = await service.complete(arguments)
    data = []
    for output in outputs:
        check_not_aborted(output)
        embedding = _format_embedding(output["embedding"], request)
        data.append({"object": "embedding", "index": output["index"], "embedding": embedding})
    return json_response({"object": "list", "data": data, "model": service.name, "usage": pooling_usage(outputs)})


def _truncate(service: Service, prompts: list[str | list[int]], max_tokens: int) -> list[list[int]]:
    """Return the ids of each prompt's first `max_tokens` tokens, or with -1 of as many as fit."""
    input_processor = service.input_processor
    max_len = service.model_info.max_len
    if max_tokens > 0:
        max_len = min(max_tokens, max_len)
    tokenizer = replace(input_processor.prompt_tokenizer, truncates=True, max_len=max_len)

    id_lists = []
    for prompt in prompts:
        if isinstance(prompt, str):
            ids, _ = tokenizer.encode_texts(prompt, None, input_processor.pooling)
        else:
            ids = prompt[:max_len]
        id_lists.append(ids)
    return id_lists


def _format_embedding(embedding: list[float], request: EmbeddingRequest) -> list[float] | str:
    """Return an embedding as `dimensions`, `normalize` and `encoding_format` ask."""
    vector = np.array(embedding, "<f4")
    if request.dimensions and request.dimensions != len(vector):
        if request.dimensions > len(vector):
            raise InputError(f"dimensions={request.dimensions}, and the model's embeddings have {len(vector)}")
        vector = _normalize(vector[: request.dimensions])
    if request.normalize:
        vector = _normalize(vector)
    if request.encoding_format == "base64":
        return base64.b64encode(vector.tobytes()).decode()
    return vector.tolist()


def _normalize(vector: np.ndarray) -> np.ndarray:
    return vector / np.maximum(np.linalg.norm(vector), np.float32(1e-12))


class EncodeRequest(PoolingRequest):
    """The body of `/encode` and `/classify`."""

    text: str | list[str] | None = None
    input_ids: TokenIds | list[TokenIds] | None = None
    rid: str | list[str] | None = None
    priority: int | list[int | None] | None = None
    lora_path: str | list[str | None] | None = None
    return_pooled_hidden_states: bool = False


@router.post("/encode")
@router.post("/classify")
async def encode(request: EncodeRequest, service: ServiceDep) -> Response:
    """Return what `Engine.encode` does: an embedding, or a classifier's logits."""
    service.reserve(len(as_list(request.text or request.input_ids or [])))
    keywords = {
        "prompt": request.text,
        "input_ids": request.input_ids,
        "rid": request.rid,
        "priority": request.priority,
        "lora_path": request.lora_path,
        "cache_salt": request.cache_salt,
    }
    split = split_call(keywords, EncodeArguments)
    outputs = await service.complete(split.prompts)
    results = [encode_result(output, request.return_pooled_hidden_states) for output in outputs]
    return json_response(results if split.is_batch else results[0])
