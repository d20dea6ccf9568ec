"""OpenAI's `/v1/completions`."""

from collections.abc import AsyncIterator
from functools import partial

import numpy as np
from fastapi import APIRouter, Response
from pydantic import Field

from tritium.engine.frontend.arguments import Arguments
from tritium.engine.frontend.detokenizer import Detokenizer
from tritium.engine.frontend.output_processor import Progress
from tritium.server.protocol import GenerationRequest, Prompts, as_list, prompt_arguments
from tritium.server.routes.choices import Choices
from tritium.server.routes.logprobs import CompletionLogprobs
from tritium.server.service import Service, ServiceDep
from tritium.server.wire import BLANK, Event, Shortcut, StrictJsonRoute, TextEvent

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
    choices = Choices(service, request, "text_completion")
    news = await service.submit(call)
    return await choices.response(_chunks(service, request, choices, echoed_prompts, prompt_ids, news))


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


async def _chunks(
    service: Service,
    request: CompletionRequest,
    choices: Choices,
    prompts: list[str | list[int]],
    prompt_ids: list[np.ndarray],
    news: AsyncIterator[Progress],
) -> AsyncIterator[Event]:
    """Yield what is new in each choice. `prompts` has an entry for each prompt, and `prompt_ids` for each choice."""
    tokenizer = service.engine.tokenizer
    hides_special = request.skip_special_tokens is not False
    text_events: dict[int, TextEvent] = {}  # of the choices that have begun and have no logprobs
    formatters: dict[int, CompletionLogprobs] = {}  # of those that have
    async for progress in news:
        index = progress.index
        text_event = text_events.get(index)
        if text_event is not None and not progress.finish_reason:
            yield text_event.fill(progress.new_text)
            yield Shortcut(progress, text_event.fill)
            continue

        text = progress.new_text
        logprobs = None
        if index in formatters:
            logprobs = formatters[index].take(progress.meta_info())
        elif text_event is None:
            echo = prompts[index // request.n] if request.echo else ""
            if not isinstance(echo, str):
                echo = Detokenizer(tokenizer, np.zeros(0), hides_special).finish(echo)
            text = echo + text
            if request.logprobs is not None:
                formatters[index] = CompletionLogprobs(tokenizer, prompt_ids[index], echo, hides_special)
                take_logprobs = partial(formatters[index].take, progress.meta_info())
                logprobs = await service.run_in_pool(take_logprobs)  # an echoed prompt may be long
            elif not progress.finish_reason:
                text_events[index] = choices.text_event(index, {"text": BLANK})
        finish_reason = (progress.finish_reason or {}).get("type")
        yield choices.chunk({"text": text, "logprobs": logprobs}, progress, finish_reason)
    for chunk in choices.last_chunks():
        yield chunk
