"""Turns a call's arguments into jobs. Whatever passes here can run to its end without harming another request."""

import random
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tritium import values
from tritium.batch.params import SamplingParams, parse_params
from tritium.batch.request import SUPPLIED, Readout, Request
from tritium.engine.core import Core
from tritium.engine.job import Job
from tritium.engine.options import Options
from tritium.engine.prompts import Encoder
from tritium.errors import InputError, located, unknown_name
from tritium.models.checkpoint import Checkpoint

# Positions times (top_logprobs_num + token_ids_logprob) in one result.
MAX_LOGPROBS = 1 << 23

# SGLang's arguments for features that are not here. Scripts often pass them switched off.
_UNSUPPORTED = {"image_data", "video_data", "audio_data", "lora_path", "return_routed_experts", "return_indexer_topk"}
_SOURCES = ("prompt", "input_ids", "input_embeds", "messages")
# How many axes one request's value has; a value with more is a list with one for each request.
_AXES = {"input_ids": 1, "token_ids_logprob": 1, "messages": 1, "input_embeds": 2}


@dataclass(frozen=True)
class Arguments:
    """One prompt's share of a call."""

    prompt: Any = None
    sampling_params: Any = None
    input_ids: Any = None
    input_embeds: Any = None
    messages: Any = None
    chat_template_kwargs: Any = None
    return_logprob: Any = False
    logprob_start_len: Any = -1
    top_logprobs_num: Any = 0
    token_ids_logprob: Any = ()
    return_hidden_states: Any = False
    cache_salt: Any = None
    rid: Any = None
    _call_rid: str | None = None  # the one id that a list of prompts was given


def split_call(given: Mapping[str, Any]) -> tuple[list[Arguments], bool]:
    """Each prompt's arguments, and whether the call was for a list of prompts."""
    known = [each.name for each in fields(Arguments) if not each.name.startswith("_")]
    for name in given.keys() & _UNSUPPORTED:
        if given[name] is not None and given[name] is not False:
            raise InputError(f"{name} is not supported by this version")
    for name in given.keys() - known - _UNSUPPORTED:
        raise unknown_name("argument", name, [*known, "stream"])
    given = {name: value for name, value in given.items() if value is not None and name in known}
    if len(sources := [name for name in _SOURCES if name in given]) != 1:
        raise InputError(
            f"give exactly one of prompt, input_ids and input_embeds; got {' and '.join(sources) or 'none'}"
        )
    listed = {name for name, value in given.items() if _axes(value) > _AXES.get(name, 0)}
    batched = sources[0] in listed
    count = len(given[sources[0]]) if batched else 1
    for name in listed:
        if len(given[name]) != count:
            raise InputError(f"{name} has {len(given[name])} entries for {count} prompt{'s' * (count != 1)}")
    if batched and "rid" in given.keys() - listed:
        given["_call_rid"] = values.text("rid", given["rid"])
        given["rid"] = [f"{given['rid']}_{i}" for i in range(count)]
        listed.add("rid")
    shares = [{name: value[i] if name in listed else value for name, value in given.items()} for i in range(count)]
    return [Arguments(**{name: value for name, value in each.items() if value is not None}) for each in shares], batched


def _axes(value: Any, most: int = 4) -> int:
    if isinstance(value, list | tuple):
        if value and all(each is None for each in value):
            return most  # "not given", once for each prompt
        return 1 + (_axes(next((each for each in value if each is not None), None), most - 1) if most else 0)
    return getattr(value, "ndim", 0)


class Intake:
    def __init__(self, options: Options, checkpoint: Checkpoint, core: Core) -> None:
        self.tokenizer = tokenizer = None if options.skip_tokenizer_init else checkpoint.tokenizer()
        self.token_text = lru_cache(None)(lambda token: tokenizer.decode([token]) if tokenizer and token >= 0 else None)
        self.special_ids = {
            token.content: id
            for id, token in (tokenizer.added_tokens_decoder if tokenizer else {}).items()
            if token.special
        }
        self.truncates, self.random = options.allow_auto_truncate, random.Random(options.random_seed)
        limits, embedding = core.scheduler.limits, core.runner.model.embed_tokens.weight
        self.max_len, self.vocab_size = limits.max_len, limits.vocab_size
        self.encoder = Encoder(tokenizer, self.vocab_size, self.max_len, self.truncates)
        self.hidden_size, self.dtype = embedding.shape[1], embedding.dtype
        ledger = core.scheduler.ledgers[0]
        self.bound = "KV pool (max_total_tokens)" if ledger.num_pages * ledger.page_size == self.max_len else "context"

        self.defaults, eos = checkpoint.generation_defaults()
        with located(f"the generation config of {checkpoint.name}"):
            eos = getattr(tokenizer, "eos_token_id", None) if eos is None else eos
            eos = [] if eos is None else eos if isinstance(eos, list) else [eos]
            self.eos_ids = tuple(token for token in eos if 0 <= values.integer("eos_token_id", token) < self.vocab_size)
            parse_params(None, self.defaults, self.eos_ids, self.vocab_size)

    def jobs(self, arguments: Arguments, stream: bool) -> list[Job]:
        """One job for each of the prompt's `n` samples."""
        params = self.params(arguments.sampling_params)
        tokens, inputs = self._prompt(arguments)
        kept = self._kept_length(len(tokens), params.max_new_tokens)
        tokens, inputs = tokens[:kept], {name: given[:kept] for name, given in inputs.items()}
        if params.min_new_tokens > (room := self.max_len - kept):
            raise InputError(f"min_new_tokens={params.min_new_tokens}, but the {self.bound} has room for {room} more")
        params = replace(params, max_new_tokens=min(params.max_new_tokens, room))
        readout = self._readout(arguments, kept, params.max_new_tokens)
        salt = None if arguments.cache_salt is None else values.text("cache_salt", arguments.cache_salt)
        rid = uuid.uuid4().hex if arguments.rid is None else values.text("rid", arguments.rid)
        seed = self.random.getrandbits(64) if params.sampling_seed is None else params.sampling_seed
        jobs = []
        for i in range(params.n):
            # A large odd stride keeps the samples of neighbouring seeds apart.
            own_seed = (seed + i * 0x9E3779B97F4A7C15) % 2**64
            request = Request(tokens, params, own_seed, inputs, salt, readout, watched=stream or bool(params.stop))
            names = arguments._call_rid, rid, f"{rid}_{i}" if params.n > 1 else None
            jobs.append(Job(request, tuple(name for name in names if name is not None), self.tokenizer, stream))
        return jobs

    def params(self, given: Any) -> SamplingParams:
        params = parse_params(given, self.defaults, self.eos_ids, self.vocab_size)
        if params.stop:
            self.encoder.tokenizer_for("stop")
        if not params.skip_special_tokens:
            return params
        # A special token never shows in the text, so it is matched by its id.
        hidden = (self.special_ids[stop] for stop in params.stop if stop in self.special_ids)
        return replace(params, stop_token_ids=(*params.stop_token_ids, *(id for id in hidden if id < self.vocab_size)))

    def _prompt(self, arguments: Arguments) -> tuple[np.ndarray, dict[str, Tensor]]:
        if arguments.input_embeds is not None:
            embeds = self._embeds(arguments.input_embeds)
            return np.full(len(embeds), SUPPLIED, np.int32), {"input_embeds": embeds}
        ids = self.encoder.encode(
            arguments.prompt, arguments.messages, arguments.input_ids, arguments.chat_template_kwargs
        )
        return np.array(ids, np.int32), {}

    def _embeds(self, given: Any) -> Tensor:
        try:
            embeds = (given if isinstance(given, Tensor) else torch.from_numpy(np.array(given))).detach()
            embeds = embeds.to("cpu", self.dtype, copy=True, memory_format=torch.contiguous_format)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"input_embeds must be a matrix of numbers: {error}") from None
        if embeds.shape[1:] != (self.hidden_size,):
            raise InputError(f"input_embeds must have shape [tokens, {self.hidden_size}], got {list(embeds.shape)}")
        if not embeds.isfinite().all():
            raise InputError(f"input_embeds must be finite in {self.dtype}")
        return embeds

    def _kept_length(self, length: int, max_new_tokens: int) -> int:
        if not length:
            raise InputError("the prompt is empty")
        if self.truncates:
            return min(length, self.max_len - min(max_new_tokens, self.max_len // 2))
        if length + bool(max_new_tokens) > self.max_len:
            why = "which leaves no room for output" if length == self.max_len else "prompt and output together"
            raise InputError(f"the prompt has {length} tokens, but the {self.bound} holds {self.max_len}, {why}")
        return length

    def _readout(self, arguments: Arguments, prompt_len: int, max_new_tokens: int) -> Readout | None:
        start = values.integer("logprob_start_len", arguments.logprob_start_len, -1, prompt_len)
        top_k = values.integer("top_logprobs_num", arguments.top_logprobs_num, 0, self.vocab_size)
        token_ids = tuple(values.token_ids("token_ids_logprob", arguments.token_ids_logprob, self.vocab_size))
        hidden_states = values.flag("return_hidden_states", arguments.return_hidden_states)
        if not values.flag("return_logprob", arguments.return_logprob):
            return Readout(hidden_states=True) if hidden_states else None
        scored = prompt_len - start if start >= 0 else 0
        if scored and arguments.input_embeds is not None:
            raise InputError(f"logprob_start_len={start} needs the prompt's token ids, and input_embeds has none")
        if (count := (scored + max_new_tokens) * (top_k + len(token_ids))) > MAX_LOGPROBS:
            raise InputError(
                f"top_logprobs_num and token_ids_logprob ask for {count} values; the limit is {MAX_LOGPROBS}"
            )
        return Readout(True, start if scored else None, top_k, token_ids, hidden_states)
