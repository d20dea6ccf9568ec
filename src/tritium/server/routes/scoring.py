"""Reranking, in SGLang's, Cohere's and Jina's formats, and SGLang's `/v1/score`."""

import math
import uuid
from collections.abc import Sequence
from functools import partial
from reprlib import repr as brief
from typing import Any, NamedTuple

from fastapi import APIRouter, Request, Response
from pydantic import Field

from tritium import values
from tritium.engine.frontend.arguments import AnyArguments
from tritium.engine.frontend.output_processor import Output
from tritium.engine.frontend.scoring import Reranking, Scoring, encode_result
from tritium.errors import InputError, located
from tritium.server.protocol import ModelPoolingRequest, TokenIds, as_list, pooling_usage
from tritium.server.service import Service, ServiceDep
from tritium.server.wire import StrictJsonRoute, json_response

router = APIRouter(route_class=StrictJsonRoute)
# These clients always post to `/v1/rerank` for Cohere's first API or for Jina's, and cannot read SGLang's format.
_COHERE_FORMAT_CLIENTS = ("cohere", "litellm")


class RerankRequest(ModelPoolingRequest):
    """The body of the three routes that rerank: SGLang's fields, with those that Cohere and Jina add."""

    unsupported = ModelPoolingRequest.unsupported | {"return_embeddings": None}

    query: str
    documents: list[str | dict[str, Any]] = Field(fail_fast=True)
    top_n: int | None = Field(None, ge=1)
    return_documents: bool | None = None
    rank_fields: list[str] = Field(["text"], max_length=64, fail_fast=True)  # of a document that is an object
    max_tokens_per_doc: int | None = Field(None, ge=1)
    truncation: bool | None = None


class _Ranked(NamedTuple):
    """A document's result, with the cross-encoder's logit."""

    logit: float
    output: Output


@router.post("/v1/rerank")
async def rerank_v1(request: RerankRequest, service: ServiceDep, http_request: Request) -> Response:
    """Rerank in SGLang's format, unless the client is one that expects Cohere's on this path."""
    headers = http_request.headers
    client = headers.get("x-fern-sdk-name") or headers.get("user-agent", "")
    has_objects = any(isinstance(document, dict) for document in request.documents)  # SGLang's format has none
    if has_objects or client.lower().startswith(_COHERE_FORMAT_CLIENTS):
        return await rerank(request, service)

    results = []
    for logit, output in await _rank(service, request, truncates=request.truncation is True):
        meta_info = encode_result(output, with_pooled_state=False)["meta_info"]
        result = {"score": logit, "index": output["index"], "meta_info": meta_info}
        if request.return_documents is not False:
            result["document"] = request.documents[output["index"]]
        results.append(result)
    return json_response(results[: request.top_n])


@router.post("/v2/rerank")
async def rerank_v2(request: RerankRequest, service: ServiceDep) -> Response:
    """Rerank as `/rerank` does, but return the documents only on request."""
    request.return_documents = bool(request.return_documents)
    return await rerank(request, service)


@router.post("/rerank")
async def rerank(request: RerankRequest, service: ServiceDep) -> Response:
    """Rerank in a format that is both Cohere's and Jina's. As there, long documents are cut and scores are 0 to 1."""
    ranking = await _rank(service, request, truncates=request.truncation is not False)
    results = []
    for logit, output in ranking[: request.top_n]:
        result: dict[str, Any] = {"index": output["index"], "relevance_score": _sigmoid(logit)}
        if request.return_documents is not False:
            document = request.documents[output["index"]]
            fields = document if isinstance(document, dict) else {}
            result["document"] = {"text": _text_of(document, request.rank_fields)} | fields
        results.append(result)

    usage = pooling_usage(ranked.output for ranked in ranking)
    meta = {"tokens": {"input_tokens": usage["prompt_tokens"]}}  # Cohere's place for what Jina has in `usage`
    body = {"id": uuid.uuid4().hex, "model": service.name, "results": results, "usage": usage, "meta": meta}
    return json_response(body)


async def _rank(service: Service, request: RerankRequest, truncates: bool) -> list[_Ranked]:
    """Score every document for the query with a cross-encoder, and return the best first."""
    shared = _shared_arguments(service, request)
    service.reserve(len(request.documents))

    def make_reranking() -> Reranking:
        texts = []
        for index, document in enumerate(request.documents):
            with located(f"documents[{index}]"):
                text = _text_of(document, request.rank_fields)
                texts.append(_first_tokens(service, text, request.max_tokens_per_doc))
        return Reranking(service.model_info, request.query, texts, truncation=truncates, **shared)

    reranking = await service.run_in_pool(make_reranking, "long" if request.max_tokens_per_doc else "quick")
    outputs = await _run(service, reranking.requests)
    ranking = map(_Ranked, reranking.scores(outputs), outputs)
    return sorted(ranking, key=lambda ranked: -ranked.logit)


def _text_of(document: str | dict[str, Any], rank_fields: list[str]) -> str:
    """Return what the model reads of a document. Of an object that is one field, or a labelled line for each."""
    if isinstance(document, str):
        return document
    names = [name for name in dict.fromkeys(rank_fields) if name in document]
    if not names:
        raise InputError(f"it has none of the fields {brief(rank_fields)}; only text can be ranked")
    if len(rank_fields) == 1:
        return values.text(names[0], document[names[0]])
    return "\n".join(f"{name}: {document[name]}" for name in names)


def _first_tokens(service: Service, text: str, max_tokens: int | None) -> str:
    """Return the text of a document's first `max_tokens` tokens, or all of it if there is no such limit."""
    if max_tokens is None or max_tokens >= service.model_info.max_len:
        return text
    prompt_tokenizer = service.input_processor.truncating_tokenizer
    ids = prompt_tokenizer.tokenize(prompt_tokenizer.fitting(values.text("its text", text)), False)
    return text if len(ids) <= max_tokens else prompt_tokenizer.tokenizer.decode(ids[:max_tokens])


def _sigmoid(logit: float) -> float:
    return math.exp(min(logit, 0)) / (1 + math.exp(-abs(logit)))  # neither power can overflow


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
