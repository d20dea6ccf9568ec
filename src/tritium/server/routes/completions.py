"""OpenAI's `/v1/completions`."""

from collections import Counter
from collections.abc import AsyncIterator
from functools import partial

import numpy as np
from fastapi import APIRouter, Response
from pydantic import Field

from tritium.engine.frontend.arguments import Arguments
from tritium.engine.frontend.detokenizer import Detokenizer
from tritium.engine.frontend.output_processor import Output
from tritium.server.protocol import GenerationRequest, Prompts, as_list, prompt_arguments
from tritium.server.routes.choices import Choice, finish_fields, respond_with_choices
from tritium.server.routes.logprobs import CompletionLogprobs
from tritium.server.service import Service, ServiceDep
from tritium.server.wire import StrictJsonRoute

router = APIRouter(route_class=StrictJsonRoute)
_DEFAULT_MAX_TOKENS = 16


class CompletionRequest(GenerationRequest):
    """The body of `/v1/completions`."""

    prompt: Prompts
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=128)
    truncate_prompt_tokens: int | None = Field(None, ge=-1)


@router.post("/v1/completions")
async def completions(request: CompletionRequest, service: ServiceDep) -> Response:
    """Continue a prompt, or each prompt of a batch."""
    prompts = as_list(request.prompt)
    params = request.sampling_params(_DEFAULT_MAX_TOKENS)
    service.reserve(len(prompts) * max(request.n, 1))
    if request.truncate_prompt_tokens or not request.add_special_tokens:
        pool = service.pool_for([Arguments(prompt) for prompt in prompts])
        prompts = await service.run_in_pool(lambda: _prompt_ids(service, request, params["max_new_tokens"]), pool)

    rid = request.ensure_rid("cmpl-")
    is_batch = len(prompts) > 1
    adapter = service.adapter_for(request.model, request.lora_path)
    arguments = [
        Arguments(
            **prompt_arguments(prompt),
            sampling_params=params,
            return_logprob=request.logprobs is not None,
            logprob_start_len=0 if request.echo else -1,
            top_logprobs_num=request.logprobs or 0,
            raw_logprobs=True,
            cache_salt=request.cache_salt,
            lora_path=adapter,
            priority=request.priority,
            rid=f"{rid}_{index}" if is_batch else rid,
            batch_rid=rid if is_batch else None,
            **request.bootstrap_arguments(index),
        )
        for index, prompt in enumerate(prompts)
    ]
    call = await service.prepare(arguments, request.stream)
    echoed_prompts = prompts if request.truncate_prompt_tokens else as_list(request.prompt)
    prompt_ids = [prepared.prompt_ids for prepared in call.requests]
    choices = _choices(service, request, echoed_prompts, prompt_ids, await service.submit(call))
    return await respond_with_choices(service, request, choices, "text_completion", "text_completion")


def _prompt_ids(service: Service, request: CompletionRequest, max_new_tokens: int) -> list[list[int]]:
    """Return each prompt's ids, as `add_special_tokens` and `truncate_prompt_tokens` ask. Truncation keeps the end."""
    tokenizer = service.input_processor.prompt_tokenizer
    num_kept = request.truncate_prompt_tokens
    if num_kept == -1:
        num_kept = max(tokenizer.max_len - max_new_tokens, tokenizer.max_len // 2)

    id_lists = []
    for prompt in as_list(request.prompt):
        if isinstance(prompt, str):
            text = prompt if request.truncate_prompt_tokens else tokenizer.fitting(prompt)
            prompt = tokenizer.tokenize(text, request.add_special_tokens)
        id_lists.append(prompt[-num_kept:] if num_kept else prompt)
    return id_lists


async def _choices(
    service: Service,
    request: CompletionRequest,
    prompts: list[str | list[int]],
    prompt_ids: list[np.ndarray],
    outputs: AsyncIterator[Output],
) -> AsyncIterator[Choice]:
    """Yield what is new in each choice. `prompts` has an entry for each prompt, and `prompt_ids` for each choice."""
    tokenizer = service.engine.tokenizer
    hides_special = request.skip_special_tokens is not False
    num_sent_characters = Counter[int]()
    formatters: dict[int, CompletionLogprobs] = {}
    async for output in outputs:
        index = output["index"]
        meta_info = output["meta_info"]
        text = output["text"][num_sent_characters[index] :]
        logprobs = None
        if index not in num_sent_characters:
            echo = prompts[index // request.n] if request.echo else ""
            if not isinstance(echo, str):
                echo = Detokenizer(tokenizer, np.zeros(0), hides_special).finish(echo)
            text = echo + text
            if request.logprobs is not None:
                formatters[index] = CompletionLogprobs(tokenizer, prompt_ids[index], echo, hides_special)
                logprobs = await service.run_in_pool(partial(formatters[index].take, meta_info))  # it may be long
        elif request.logprobs is not None:
            logprobs = formatters[index].take(meta_info)
        num_sent_characters[index] = len(output["text"])
        finish_reason = (meta_info["finish_reason"] or {}).get("type")
        body = {"index": index, "text": text, "logprobs": logprobs, **finish_fields(finish_reason, meta_info)}
        yield Choice(body, output)
