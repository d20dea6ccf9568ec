"""SGLang's `/v1/rerank` and `/v1/score`."""

import uuid
from collections.abc import Sequence
from functools import partial
from typing import Any

from fastapi import APIRouter, Response
from pydantic import Field

from tritium.engine.frontend.arguments import AnyArguments
from tritium.engine.frontend.output_processor import Output
from tritium.engine.frontend.scoring import Reranking, Scoring, encode_result
from tritium.server.protocol import ModelPoolingRequest, TokenIds, as_list, pooling_usage
from tritium.server.service import Service, ServiceDep
from tritium.server.wire import StrictJsonRoute, json_response

router = APIRouter(route_class=StrictJsonRoute)


class RerankRequest(ModelPoolingRequest):
    """The body of `/v1/rerank`."""

    query: str
    documents: list[str] = Field(fail_fast=True)
    top_n: int | None = Field(None, ge=1)
    return_documents: bool = True


@router.post("/v1/rerank")
async def rerank(request: RerankRequest, service: ServiceDep) -> Response:
    """Score documents for a query with a cross-encoder, and return the best first."""
    shared = _shared_arguments(service, request)
    service.reserve(len(request.documents))
    reranking = await service.run_in_pool(
        partial(Reranking, service.model_info, request.query, request.documents, **shared)
    )
    outputs = await _run(service, reranking.requests)

    results = []
    for output, score, document in zip(outputs, reranking.scores(outputs), request.documents, strict=True):
        meta_info = encode_result(output, with_pooled_state=False)["meta_info"]
        result = {"score": score, "index": output["index"], "meta_info": meta_info}
        if request.return_documents:
            result["document"] = document
        results.append(result)
    results.sort(key=lambda result: -result["score"])
    return json_response(results[: request.top_n])


class ScoreRequest(ModelPoolingRequest):
    """The body of `/v1/score`."""

    query: str | TokenIds
    items: str | list[str] | list[TokenIds]
    label_token_ids: TokenIds | None = None
    apply_softmax: bool = False
    item_first: bool = False


@router.post("/v1/score")
async def score(request: ScoreRequest, service: ServiceDep) -> Response:
    """Return for each item the probabilities of the label tokens, or a classifier's logits."""
    shared = _shared_arguments(service, request)
    service.reserve(len(as_list(request.items)))
    make_scoring = partial(
        Scoring,
        service.model_info,
        request.query,
        request.items,
        request.label_token_ids,
        request.apply_softmax,
        request.item_first,
        **shared,
    )
    scoring = await service.run_in_pool(make_scoring)
    outputs = await _run(service, scoring.requests)
    scores = await service.run_in_pool(partial(scoring.scores, outputs))
    usage = pooling_usage(outputs)
    return json_response({"object": "scoring", "scores": scores, "model": service.name, "usage": usage})


def _shared_arguments(service: Service, request: ModelPoolingRequest) -> dict[str, Any]:
    """Return the engine's arguments that all prompts of a request have in common."""
    return {
        "rid": uuid.uuid4().hex,
        "lora_path": service.adapter_for(request.model, request.lora_path),
        "cache_salt": request.cache_salt,
    }


async def _run(service: Service, prompts: Sequence[AnyArguments]) -> list[Output]:
    """Run the prompts. Unlike on other routes, a request without any is no error."""
    return await service.complete(prompts) if prompts else []
