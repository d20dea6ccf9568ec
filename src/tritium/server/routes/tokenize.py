"""SGLang's `/tokenize` and `/detokenize`."""

from typing import Any

import numpy as np
from fastapi import APIRouter, Response

from tritium import values
from tritium.engine.frontend.arguments import EncodeArguments
from tritium.engine.frontend.detokenizer import Detokenizer
from tritium.server.protocol import RequestBody, TokenIds, as_list
from tritium.server.service import ServiceDep
from tritium.server.wire import StrictJsonRoute, json_response

router = APIRouter(route_class=StrictJsonRoute)


class TokenizeRequest(RequestBody):
    """The body of `/tokenize`."""

    prompt: str | list[str]
    add_special_tokens: bool = True


@router.post("/tokenize")
@router.post("/v1/tokenize")
async def tokenize(request: TokenizeRequest, service: ServiceDep) -> Response:
    """Return the token ids of a text, or of each text of a list."""
    tokenizer = service.input_processor.prompt_tokenizer
    texts = as_list(request.prompt)
    service.reserve(len(texts))

    def tokenize_all() -> list[list[int]]:
        return [tokenizer.tokenize(text, request.add_special_tokens) for text in texts]

    pool = service.pool_for([EncodeArguments(prompt=text) for text in texts])
    id_lists = await service.run_in_pool(tokenize_all, pool)
    body: dict[str, Any]
    if isinstance(request.prompt, str):
        body = {"tokens": id_lists[0], "count": len(id_lists[0])}
    else:
        body = {"tokens": id_lists, "count": [len(ids) for ids in id_lists]}
    return json_response(body | {"max_model_len": service.model_info.max_len})


class DetokenizeRequest(RequestBody):
    """The body of `/detokenize`."""

    tokens: TokenIds | list[TokenIds]
    skip_special_tokens: bool = True


@router.post("/detokenize")
@router.post("/v1/detokenize")
async def detokenize(request: DetokenizeRequest, service: ServiceDep) -> Response:
    """Return the text of a list of token ids, or of each of several lists."""
    tokenizer = service.input_processor.prompt_tokenizer.tokenizer_for("detokenize")
    is_batch = bool(request.tokens) and isinstance(request.tokens[0], list)
    id_lists: list[Any] = request.tokens if is_batch else [request.tokens]
    service.reserve(len(id_lists))

    def decode(ids: list[int]) -> str:
        checked_ids = values.token_ids("tokens", ids, service.model_info.vocab_size)
        return Detokenizer(tokenizer, np.zeros(0), request.skip_special_tokens).finish(checked_ids)

    pool = service.pool_for([EncodeArguments(input_ids=ids) for ids in id_lists])
    texts = await service.run_in_pool(lambda: [decode(ids) for ids in id_lists], pool)
    return json_response({"text": texts if is_batch else texts[0]})
