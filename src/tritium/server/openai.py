"""OpenAI's routes for generated text: models, chat, completions and transcriptions."""

import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import APIRouter, Form, HTTPException, Response, UploadFile
from fastapi.responses import PlainTextResponse
from pydantic import Field

from tritium.engine.arguments import Arguments
from tritium.engine.results import Output
from tritium.engine.text import Detokenizer
from tritium.errors import InputError
from tritium.server.bodies import Generation, Prompts, as_list, usage
from tritium.server.chat import ChatRequest, Chatting, Delta
from tritium.server.service import Served, Service
from tritium.server.wire import Route, event_stream, reply

router = APIRouter(prefix="/v1", route_class=Route)
_LEAST_LOGPROB = -9999.0  # JSON has no infinity
Choices = AsyncIterator[tuple[dict[str, Any], Any]]  # each with the engine's output


@router.get("/models")
async def models(service: Served) -> Response:
    return reply({"object": "list", "data": _cards(service)})


@router.get("/models/{name:path}")
async def model(name: str, service: Served) -> Response:
    if not (card := next((each for each in _cards(service) if each["id"] == name), None)):
        adapters = " and its adapters" * service.intake.adapters.is_enabled
        raise HTTPException(404, f"this server has only the model {service.name!r}{adapters}")
    return reply(card)


def _cards(service: Service) -> list[dict[str, Any]]:
    """The model's, then each adapter's."""
    facts = {"root": service.weights_path, "max_model_len": service.intake.max_len}
    base = {"id": service.name, "object": "model", "created": service.created, "owned_by": "tritium", **facts}
    paths = service.intake.adapters.paths.items()
    return [base, *(base | {"id": f"{service.name}:{k}", "root": path, "parent": service.name} for k, path in paths)]


async def _answer(service: Service, request: Generation, kind: str, choices: Choices) -> Response:
    """Without a stream, each choice comes once, whole."""
    prefix = "chatcmpl" if kind == "chat.completion" else "cmpl"
    name = request.model if request.model.startswith(f"{service.name}:") else service.name
    head = {"id": request.rid or f"{prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": name}
    if not request.stream:
        whole, outputs = zip(*sorted([each async for each in choices], key=lambda pair: pair[0]["index"]), strict=True)
        return reply({**head, "object": kind, "choices": whole, "usage": usage(outputs, request.n)})

    async def chunks() -> AsyncIterator[dict[str, Any]]:
        head["object"], ended = "chat.completion.chunk" if prefix == "chatcmpl" else kind, []
        async for choice, output in choices:
            ended += [output] * bool(choice["finish_reason"])
            yield {**head, "choices": [choice]}
        if request.stream_options.include_usage:
            yield {**head, "choices": [], "usage": usage(ended, request.n)}

    return event_stream("/v1", chunks())


@router.post("/chat/completions")
async def chat_completions(request: ChatRequest, service: Served, chat: Chatting) -> Response:
    choices = _chat_choices(service, request, await chat.start(request))
    return await _answer(service, request, "chat.completion", choices)


async def _chat_choices(service: Service, request: ChatRequest, deltas: AsyncIterator[Delta]) -> Choices:
    def entry(logprob: float, token: int, text: str | None) -> dict[str, Any]:
        spelt = (text or "").encode()
        if "\ufffd" in (text or ""):  # a part of a character
            with suppress(InputError):
                spelt = service.intake.grammars.tokenizer.decode_bytes([token])
        return {"token": text or "", "logprob": max(logprob, _LEAST_LOGPROB), "bytes": list(spelt)}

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
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=128)
    truncate_prompt_tokens: int | None = Field(None, ge=-1)


@router.post("/completions")
async def completions(request: CompletionRequest, service: Served) -> Response:
    prompts, params, intake = as_list(request.prompt), request.sampling_params(16), service.intake
    service.reserve(len(prompts) * max(request.n, 1))
    if kept := request.truncate_prompt_tokens:
        kept = kept if kept > 0 else max(intake.max_len - params["max_new_tokens"], intake.max_len // 2)

        def cut(prompt: Any) -> list[int]:
            return (intake.encoder.tokenize(prompt, True) if isinstance(prompt, str) else prompt)[-kept:]

        prompts = await service.off_loop(lambda: list(map(cut, prompts)))
    scoring = request.logprobs is not None, 0 if request.echo else -1, request.logprobs or 0
    adapter = service.adapter_for(request.model, request.lora_path)
    shares = [
        Arguments(
            sampling_params=params, **{"prompt" if isinstance(prompt, str) else "input_ids": prompt},
            return_logprob=scoring[0], logprob_start_len=scoring[1], top_logprobs_num=scoring[2],
            cache_salt=request.cache_salt, rid=request.rid and request.rid + f"_{i}" * (len(prompts) > 1),
            _call_rid=request.rid if len(prompts) > 1 else None, lora_path=adapter, **request.bootstrap(i),
        )
        for i, prompt in enumerate(prompts)
    ]  # fmt: skip
    choices = _completion_choices(service, request, prompts, await service.start(shares, request.stream))
    return await _answer(service, request, "text_completion", choices)


async def _completion_choices(
    service: Service, request: CompletionRequest, prompts: list[Any], outputs: AsyncIterator[Output]
) -> Choices:
    tokenizer, hides = service.intake.tokenizer, request.skip_special_tokens is not False
    sent, scores = Counter[int](), dict[int, _Scores]()
    async for output in outputs:
        index, meta, logprobs = output["index"], output["meta_info"], None
        text, prompt = output["text"][sent[index] :], prompts[index // request.n]
        if request.echo and index not in sent:
            echoed = prompt if isinstance(prompt, str) else Detokenizer(tokenizer, np.zeros(0), hides).finish(prompt)
            text = echoed + text
        sent[index] = len(output["text"])
        if request.logprobs is not None:
            own = scores.get(index) or scores.setdefault(index, _Scores(tokenizer, hides))
            logprobs = own.more(meta) if own.count else await service.off_loop(lambda: own.more(meta))  # noqa: B023
        ending = _ending((meta["finish_reason"] or {}).get("type"), meta)
        yield {"index": index, "text": text, "logprobs": logprobs, **ending}, output


class _Scores:
    """One choice's logprobs in the completions format, with each token's offset in the choice's text."""

    def __init__(self, tokenizer: Any, hides_special: bool) -> None:
        self.text, self.count, self.offset = Detokenizer(tokenizer, np.zeros(0), hides_special), 0, 0

    def more(self, meta: Any) -> dict[str, list[Any]]:
        triples, tops = (
            (meta.get(f"input_{kind}_logprobs", []) + meta.get(f"output_{kind}_logprobs", []))[self.count :]
            for kind in ("token", "top")
        )
        found: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for (logprob, token, alone), top in zip(triples, tops or [[]] * len(triples), strict=True):
            so_far = self.text.extend([token])
            label, best = so_far[self.offset :] or alone or "", {}
            for value, other, text in reversed(top or ()):  # where two tokens read alike, the likelier stays
                best[label if other == token else text or ""] = max(value, _LEAST_LOGPROB)
            own = (None, None) if logprob is None else (max(logprob, _LEAST_LOGPROB), dict(reversed(best.items())))
            for column, value in zip(found.values(), (label, *own, self.offset), strict=True):
                column.append(value)
            self.count, self.offset = self.count + 1, len(so_far)
        return found


@router.post("/audio/transcriptions")
async def transcriptions(
    service: Served,
    file: UploadFile,
    language: Annotated[str, Form()] = "",
    prompt: Annotated[str, Form()] = "",
    response_format: Annotated[Literal["json", "text"], Form()] = "json",
    temperature: Annotated[float, Form()] = 0,
    stream: Annotated[bool, Form()] = False,
) -> Response:
    if not service.intake.reader.transcribes:
        raise InputError(f"{service.name} is not a transcription model")
    params = {"language": language or None, "temperature": temperature}
    outputs = await service.start([Arguments(prompt, params, audio_data=await file.read())], stream)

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
