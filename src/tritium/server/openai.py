"""OpenAI's routes for generated text: models, chat, completions and transcriptions."""

import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import APIRouter, Form, HTTPException, Request, Response, UploadFile
from fastapi.responses import PlainTextResponse
from pydantic import Field

from tritium.engine.frontend.arguments import Arguments
from tritium.engine.frontend.detokenizer import Detokenizer
from tritium.engine.frontend.output_processor import Output
from tritium.errors import InputError
from tritium.server.bodies import Generation, Prompts, as_list, usage
from tritium.server.chat import ChatRequest, Chatting, Delta
from tritium.server.logprobs import LEAST_LOGPROB, CompletionLogprobs
from tritium.server.service import Served, Service
from tritium.server.wire import Route, event_stream, reply

router = APIRouter(prefix="/v1", route_class=Route)
# Form fields that would change a transcription, with the value at which they do not.
_UNSUPPORTED_IN_TRANSCRIPTIONS = {
    "timestamp_granularities[]": "segment",
    "include[]": "",
    "known_speaker_names[]": "",
    "to_language": "",
    "lora_path": "",
}
Choices = AsyncIterator[tuple[dict[str, Any], Any]]  # each with the engine's output


@router.get("/models")
async def models(service: Served) -> Response:
    return reply({"object": "list", "data": _cards(service)})


@router.get("/models/{name:path}")
async def model(name: str, service: Served) -> Response:
    if not (card := next((each for each in _cards(service) if each["id"] == name), None)):
        adapters = " and its adapters" * service.input_processor.adapters.is_enabled
        raise HTTPException(404, f"this server has only the model {service.name!r}{adapters}")
    return reply(card)


def _cards(service: Service) -> list[dict[str, Any]]:
    """The model's, then each adapter's."""
    facts = {"root": service.weights_path, "max_model_len": service.input_processor.max_len}
    base = {"id": service.name, "object": "model", "created": service.created, "owned_by": "tritium", **facts}
    paths = service.input_processor.adapters.paths.items()
    return [base, *(base | {"id": f"{service.name}:{k}", "root": path, "parent": service.name} for k, path in paths)]


async def _answer(service: Service, request: Generation, kind: str, choices: Choices) -> Response:
    """Without a stream, each choice comes once, whole."""
    name = request.model if request.model.startswith(f"{service.name}:") else service.name
    head = {"id": request.rid, "created": int(time.time()), "model": name}
    if not request.stream:
        whole, outputs = zip(*sorted([each async for each in choices], key=lambda pair: pair[0]["index"]), strict=True)
        return reply({**head, "object": kind, "choices": whole, "usage": usage(outputs, request.n)})

    async def chunks() -> AsyncIterator[dict[str, Any]]:
        head["object"], ended = "chat.completion.chunk" if kind == "chat.completion" else kind, []
        async for choice, output in choices:
            ended += [output] * bool(choice["finish_reason"])
            yield {**head, "choices": [choice]}
        if request.stream_options.include_usage:
            yield {**head, "choices": [], "usage": usage(ended, request.n)}

    return event_stream("/v1", chunks())


@router.post("/chat/completions")
async def chat_completions(request: ChatRequest, service: Served, chat: Chatting) -> Response:
    request.ensure_rid("chatcmpl-")
    choices = _chat_choices(service, request, await chat.start(request))
    return await _answer(service, request, "chat.completion", choices)


async def _chat_choices(service: Service, request: ChatRequest, deltas: AsyncIterator[Delta]) -> Choices:
    def entry(logprob: float, token: int, text: str | None) -> dict[str, Any]:
        spelt = (text or "").encode()
        if "\ufffd" in (text or ""):  # a part of a character
            with suppress(InputError):
                spelt = service.input_processor.grammars.tokenizer.decode_bytes([token])
        return {"token": text or "", "logprob": max(logprob, LEAST_LOGPROB), "bytes": list(spelt)}

    scored: dict[int, int] = {}
    async for reasoning, content, calls, output, finish_reason in deltas:
        index, meta = output["index"], output["meta_info"]
        message: dict[str, Any] = {"content": content, "reasoning_content": reasoning, "tool_calls": calls}
        message = {name: value for name, value in message.items() if value}
        if index not in scored:
            message = {"role": "assistant", "content": None if calls and not request.stream else "", **message}
        elif not (message or finish_reason or request.logprobs):
            continue
        start, scored[index], logprobs = scored.get(index, 0), meta["completion_tokens"], None
        if request.logprobs:
            own = meta["output_token_logprobs"][start:]
            tops = meta["output_top_logprobs"][start:] if request.top_logprobs else [()] * len(own)
            pairs = zip(own, tops, strict=True)
            logprobs = {"content": [entry(*each) | {"top_logprobs": [entry(*e) for e in top]} for each, top in pairs]}
        choice = {"index": index, "delta" if request.stream else "message": message, "logprobs": logprobs}
        yield choice | _ending(finish_reason, meta), output


def _ending(finish_reason: str | None, meta: Any) -> dict[str, Any]:
    return {"finish_reason": finish_reason, "matched_stop": (meta["finish_reason"] or {}).get("matched")}


class CompletionRequest(Generation):
    prompt: Prompts
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=128)
    truncate_prompt_tokens: int | None = Field(None, ge=-1)


@router.post("/completions")
async def completions(request: CompletionRequest, service: Served) -> Response:
    prompts = as_list(request.prompt)
    params = request.sampling_params(16)
    service.reserve(len(prompts) * max(request.n, 1))
    if request.truncate_prompt_tokens or not request.add_special_tokens:
        pool = service.pool_for([Arguments(prompt) for prompt in prompts])
        prompts = await service.off_loop(lambda: _prompt_ids(service, request, params["max_new_tokens"]), pool)
    rid = request.ensure_rid("cmpl-")
    is_batch = len(prompts) > 1
    adapter = service.adapter_for(request.model, request.lora_path)
    shares = [
        Arguments(
            prompt=prompt if isinstance(prompt, str) else None,
            input_ids=None if isinstance(prompt, str) else prompt,
            sampling_params=params,
            return_logprob=request.logprobs is not None,
            logprob_start_len=0 if request.echo else -1,
            top_logprobs_num=request.logprobs or 0,
            raw_logprobs=True,
            cache_salt=request.cache_salt,
            lora_path=adapter,
            rid=f"{rid}_{i}" if is_batch else rid,
            _call_rid=rid if is_batch else None,
            **request.bootstrap(i),
        )
        for i, prompt in enumerate(prompts)
    ]
    call = await service.prepare(shares, request.stream)
    echoed = prompts if request.truncate_prompt_tokens else as_list(request.prompt)
    prompt_ids = [job.prompt for job in call.jobs]
    choices = _completion_choices(service, request, echoed, prompt_ids, await service.submit(call))
    return await _answer(service, request, "text_completion", choices)


def _prompt_ids(service: Service, request: CompletionRequest, max_new_tokens: int) -> list[list[int]]:
    """Return each prompt's ids, as `add_special_tokens` and `truncate_prompt_tokens` ask."""
    encoder = service.input_processor.prompt_tokenizer
    kept = request.truncate_prompt_tokens

    def tokenize(text: str) -> list[int]:
        return encoder.tokenize(text if kept else encoder.fitting(text), request.add_special_tokens)

    prompts = [tokenize(prompt) if isinstance(prompt, str) else prompt for prompt in as_list(request.prompt)]
    if kept == -1:
        kept = max(encoder.max_len - max_new_tokens, encoder.max_len // 2)
    return [ids[-kept:] for ids in prompts] if kept else prompts


async def _completion_choices(
    service: Service,
    request: CompletionRequest,
    prompts: list[Any],
    prompt_ids: list[np.ndarray],
    outputs: AsyncIterator[Output],
) -> Choices:
    """Yield what is new in each choice. `prompts` has an entry for each prompt, and `prompt_ids` for each choice."""
    tokenizer = service.input_processor.tokenizer
    hides_special = request.skip_special_tokens is not False
    sent = Counter[int]()
    scores: dict[int, CompletionLogprobs] = {}
    async for output in outputs:
        index = output["index"]
        meta = output["meta_info"]
        text = output["text"][sent[index] :]
        logprobs = None
        if index not in sent:
            echo = prompts[index // request.n] if request.echo else ""
            if not isinstance(echo, str):
                echo = Detokenizer(tokenizer, np.zeros(0), hides_special).finish(echo)
            text = echo + text
            if request.logprobs is not None:
                scores[index] = CompletionLogprobs(tokenizer, prompt_ids[index], echo, hides_special)
                logprobs = await service.off_loop(partial(scores[index].take, meta))  # a prompt may be long
        elif request.logprobs is not None:
            logprobs = scores[index].take(meta)
        sent[index] = len(output["text"])
        ending = _ending((meta["finish_reason"] or {}).get("type"), meta)
        yield {"index": index, "text": text, "logprobs": logprobs, **ending}, output


@router.post("/audio/transcriptions")
async def transcriptions(
    service: Served,
    http: Request,
    file: UploadFile,
    language: Annotated[str, Form()] = "",
    prompt: Annotated[str, Form()] = "",
    response_format: Annotated[Literal["json", "text"], Form()] = "json",
    temperature: Annotated[float, Form()] = 0,
    stream: Annotated[bool, Form()] = False,
    model: Annotated[str, Form()] = "",
    cache_salt: Annotated[str | None, Form()] = None,
    seed: Annotated[int | None, Form()] = None,
) -> Response:
    if not service.input_processor.reader.transcribes:
        raise InputError(f"{service.name} is not a transcription model")
    for name, value in (await http.form()).items():
        if name in _UNSUPPORTED_IN_TRANSCRIPTIONS and value != _UNSUPPORTED_IN_TRANSCRIPTIONS[name]:
            raise InputError(f"{name} is not supported")
    arguments = Arguments(
        prompt,
        {"language": language or None, "temperature": temperature, "seed": seed},
        audio_data=await file.read(),
        cache_salt=cache_salt,
        lora_path=service.adapter_for(model),
    )
    outputs = await service.start([arguments], stream)

    async def events() -> AsyncIterator[dict[str, Any]]:
        text = ""
        async for output in outputs:
            if more := output["text"].strip()[len(text) :]:
                text += more
                yield {"type": "transcript.text.delta", "delta": more}
        service.check_whole(output)
        yield {"type": "transcript.text.done", "text": text}

    if stream:
        return event_stream("/v1", events())
    text = [each async for each in events()][-1]["text"]
    return PlainTextResponse(text + "\n") if response_format == "text" else reply({"text": text})
