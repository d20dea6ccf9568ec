"""The routes that give numbers, not text: embeddings, classes, reranking and scores."""

import base64
import uuid
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from fastapi import APIRouter, Response
from pydantic import Field

from tritium.engine.frontend import scoring
from tritium.engine.frontend.arguments import EncodeArguments, split_call
from tritium.errors import EngineError, InputError
from tritium.server.bodies import Ids, Prompts, as_list
from tritium.server.service import Served, Service
from tritium.server.wire import Body, Route, reply

router = APIRouter(route_class=Route)


class _PoolingRequest(Body):
    unsupported = dict.fromkeys(("image_data", "video_data", "audio_data", "input_embeds", "extra_key", "lora_id"))
    unsupported |= dict.fromkeys(("instruct", "instruction", "prompt_name", "chat_template", "chat_template_kwargs"))
    unsupported |= dict.fromkeys(("dimensions", "max_tokens_per_doc", "normalize"))
    unsupported |= {"embed_dtype": "float32", "truncation_side": "right", "truncate_prompt_tokens": -1}

    add_special_tokens: Literal[True] = True
    cache_salt: str | None = None


class _ModelRequest(_PoolingRequest):
    model: str = ""
    lora_path: str | None = None


class EmbeddingRequest(_ModelRequest):
    input: Prompts
    normalize: Literal[True] | None = None
    rid: str | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    truncate_prompt_tokens: int | None = Field(None, ge=-1)


@router.post("/v1/embeddings")
async def embeddings(request: EmbeddingRequest, service: Served) -> Response:
    prompts, input_processor = as_list(request.input), service.input_processor
    if input_processor.task == "classify":
        raise InputError(f"{service.name} is a classifier, and gives no embeddings; use /v1/rerank or /classify")
    if input_processor.task != "embed":
        raise InputError(f"{service.name} is not an embedding model; to use it as one, serve it with --is-embedding")
    service.reserve(len(prompts))
    if kept := request.truncate_prompt_tokens:
        reader = replace(
            input_processor.prompt_tokenizer,
            truncates=True,
            max_len=input_processor.max_len if kept < 0 else min(kept, input_processor.max_len),
        )

        def cut(prompt: Any) -> list[int]:
            is_text = isinstance(prompt, str)
            return (
                reader.encode_texts(prompt, None, input_processor.pooling)[0] if is_text else prompt[: reader.max_len]
            )

        prompts = await service.off_loop(lambda: list(map(cut, prompts)))
    adapter = service.adapter_for(request.model, request.lora_path)
    shares = [
        EncodeArguments(
            prompt=prompt if isinstance(prompt, str) else None,
            input_ids=None if isinstance(prompt, str) else prompt,
            cache_salt=request.cache_salt,
            lora_path=adapter,
            _call_rid=request.rid,
        )
        for prompt in prompts
    ]
    outputs = await service.complete(shares)
    data = []
    for output in outputs:
        service.check_whole(output)
        vector = np.array(output["embedding"], "<f4")
        if request.dimensions and request.dimensions != len(vector):
            if request.dimensions > len(vector):
                raise InputError(f"dimensions={request.dimensions}, and the model's embeddings have {len(vector)}")
            vector = _unit_length(vector[: request.dimensions])
        if request.normalize:
            vector = _unit_length(vector)
        own = base64.b64encode(vector.tobytes()).decode() if request.encoding_format == "base64" else vector.tolist()
        data.append({"object": "embedding", "index": output["index"], "embedding": own})
    tokens = sum(each["meta_info"]["prompt_tokens"] for each in outputs)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return reply({"object": "list", "data": data, "model": service.name, "usage": usage})


def _unit_length(vector: np.ndarray) -> np.ndarray:
    return vector / np.maximum(np.linalg.norm(vector), np.float32(1e-12))


class EncodeRequest(_PoolingRequest):
    text: str | list[str] | None = None
    input_ids: Ids | list[Ids] | None = None
    rid: str | list[str] | None = None
    lora_path: str | list[str | None] | None = None
    return_pooled_hidden_states: bool = False


@router.post("/encode")
@router.post("/classify")
async def encode(request: EncodeRequest, service: Served) -> Response:
    service.reserve(len(as_list(request.text or request.input_ids or [])))
    given = {name: getattr(request, name) for name in ("input_ids", "rid", "lora_path", "cache_salt")}
    shares, batched = split_call(given | {"prompt": request.text}, EncodeArguments)
    found = [scoring.encoded(each, request.return_pooled_hidden_states) for each in await service.complete(shares)]
    return reply(found if batched else found[0])


class _Tracked:
    """Stands in for the engine in `rerank` and `score`, so that their requests are counted and can be aborted."""

    def __init__(self, service: Service, request: _ModelRequest, count: int) -> None:
        self.engine = service.engine
        self.input_processor = service.input_processor
        self.rid = uuid.uuid4().hex
        self.metas: list[Any] = []
        adapter = service.adapter_for(request.model, request.lora_path)
        self.shared: dict[str, Any] = {"rid": self.rid, "lora_path": adapter, "cache_salt": request.cache_salt}
        service.reserve(count)
        service.on_exit(self._abort)

    def encode(self, *args: Any, **arguments: Any) -> Any:
        return self._noted(self.engine.encode(*args, **arguments | self.shared))

    def generate(self, **arguments: Any) -> Any:
        return self._noted(self.engine.generate(**arguments | self.shared))

    def _noted(self, outputs: list[Any]) -> list[Any]:
        self.metas = [each["meta_info"] for each in outputs]
        return outputs

    def _abort(self) -> None:
        with suppress(EngineError):
            self.engine._loop.call(lambda core: core.abort_named(self.rid))


class RerankRequest(_ModelRequest):
    query: str
    documents: list[str] = Field(fail_fast=True)
    top_n: int | None = Field(None, ge=1)
    return_documents: bool = True


@router.post("/v1/rerank")
async def rerank(request: RerankRequest, service: Served) -> Response:
    engine: Any = _Tracked(service, request, len(request.documents))
    scores = await service.off_loop(lambda: scoring.rerank(engine, request.query, request.documents), "scoring")
    service.finished(engine.metas)
    ranked: list[dict[str, Any]] = [
        {"score": score, "index": i, "meta_info": meta} | ({"document": text} if request.return_documents else {})
        for i, (score, meta, text) in enumerate(zip(scores, engine.metas, request.documents, strict=True))
    ]
    return reply(sorted(ranked, key=lambda each: -each["score"])[: request.top_n])


class ScoreRequest(_ModelRequest):
    query: str | Ids
    items: str | list[str] | list[Ids]
    label_token_ids: Ids | None = None
    apply_softmax: bool = False
    item_first: bool = False


@router.post("/v1/score")
async def score(request: ScoreRequest, service: Served) -> Response:
    engine: Any = _Tracked(service, request, len(as_list(request.items)))
    given = request.query, request.items, request.label_token_ids, request.apply_softmax, request.item_first
    scores = await service.off_loop(lambda: scoring.score(engine, *given), "scoring")
    service.finished(engine.metas)
    tokens = sum(meta["prompt_tokens"] for meta in engine.metas)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return reply({"object": "scoring", "scores": scores, "model": service.name, "usage": usage})
