"""Turns a call's arguments into jobs. Whatever passes here can run to its end without harming another request."""

import random
import re
import uuid
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from tritium import values
from tritium.batch.media import Media, span_table
from tritium.batch.params import GRAMMARS, SamplingParams, parse_params
from tritium.batch.request import Readout, Request
from tritium.engine.config.options import Options
from tritium.engine.core.engine_core import EngineCore
from tritium.engine.core.job import Job, Room
from tritium.engine.frontend.arguments import Arguments, EncodeArguments
from tritium.engine.frontend.detokenizer import TokenTexts
from tritium.engine.frontend.grammars import Grammars
from tritium.engine.frontend.inputs import InputReader
from tritium.engine.frontend.long_texts import LONG_TEXT
from tritium.engine.frontend.lora_registry import Adapters
from tritium.engine.frontend.model_info import ModelInfo
from tritium.engine.frontend.prompts import PromptTokenizer
from tritium.engine.frontend.result_sizes import MAX_LOGPROBS, MAX_OUTPUTS, check_result_sizes
from tritium.engine.frontend.transcription import Transcription
from tritium.errors import EngineError, InputError, located
from tritium.kernels.step.mrope import DELTA
from tritium.models.choice import Choice

_PROMPT_FIELDS = ("prompt", "text_pair", "input_ids", "messages", "chat_template_kwargs")
# The declared outputs that a request may ask for, and what has them.
_OUTPUTS = {
    "routed_experts": "a native model with a mixture of experts",
    "indexer_topk": "a native model with an indexer, and if that is large, enable_return_indexer_topk at start",
}


class InputProcessor:
    def __init__(self, options: Options, choice: Choice, core: EngineCore) -> None:
        checkpoint = choice.checkpoint
        self.tokenizer = tokenizer = None if options.skip_tokenizer_init else checkpoint.tokenizer()
        self.token_text = TokenTexts(tokenizer)
        self.special_ids = {
            token.content: id
            for id, token in (tokenizer.added_tokens_decoder if tokenizer else {}).items()
            if token.special
        }
        self.truncates, self.random = options.allow_auto_truncate, random.Random(options.random_seed)
        self.logprobs_mode = options.logprobs_mode
        self.side, self.bootstrap_port = options.disaggregation_mode, options.disaggregation_bootstrap_port
        limits, model = core.scheduler.limits, core.runner.model
        # Only facts about the model: a stream that outlives its engine must not keep the weights.
        self.task, self.pooling, self.prepare = model.task, model.pooling, weakref.WeakMethod(model.prepare)
        self.inputs = {each.name: each for each in model.inputs}
        self.outputs = {name: each.shape[1:].numel() for name, each in model.outputs.items()}  # values a token
        self.result_widths = self.outputs | {"hidden_states": model.hidden_size}
        self.max_len, self.vocab_size = limits.max_len, limits.vocab_size
        self.prompt_tokenizer = PromptTokenizer(tokenizer, self.vocab_size, self.max_len, self.truncates)
        is_pool = any(ledger.num_pages * ledger.page_size == self.max_len for ledger in core.scheduler.growing)
        self.bound = "KV pool (max_total_tokens)" if is_pool else "context"

        self.defaults, eos = checkpoint.generation_defaults()
        with located(f"the generation config of {checkpoint.name}"):
            eos = [] if eos is None else eos if isinstance(eos, list) else [eos]
            # A chat model's turn may end with the tokenizer's token, which its generation config does not list.
            tokenizer_eos = getattr(tokenizer, "eos_token_id", None)
            if tokenizer_eos is not None and tokenizer_eos not in eos:
                eos = [*eos, tokenizer_eos]
            self.eos_ids = tuple(token for token in eos if 0 <= values.integer("eos_token_id", token) < self.vocab_size)
            parse_params(None, self.defaults, self.eos_ids, self.vocab_size)
        self.reader, self.max_spans = (
            InputReader(choice, model, self.prompt_tokenizer, options.chat_template),
            limits.spans,
        )
        self.grammars = Grammars(tokenizer, self.vocab_size, self.eos_ids)
        self.adapters = Adapters(options, choice, model)
        if self.reader.transcribes:
            self.defaults.setdefault("max_new_tokens", self.max_len)
        modalities = tuple(self.reader.processor.modalities) if self.reader.processor else ()
        self.model_info = ModelInfo(
            self.task, self.max_len, self.vocab_size, modalities, self.reader.transcribes, self.reader.has_chat_template
        )

    def close(self) -> None:
        self.adapters.loaded.clear()
        self.grammars.close()

    def is_slow(self, arguments: Arguments | EncodeArguments) -> bool:
        """Whether making its jobs may fetch media, compile a grammar or read a long prompt."""
        return self.has_grammar(arguments) or self.has_media(arguments) or self.are_long([arguments])

    def has_grammar(self, arguments: Arguments | EncodeArguments) -> bool:
        params = getattr(arguments, "sampling_params", None)
        return isinstance(params, Mapping) and any(params.get(kind) is not None for kind in GRAMMARS)

    def are_long(self, prompts: Sequence[Arguments | EncodeArguments]) -> bool:
        """Whether the prompts together take long to read."""
        pending = [getattr(prompt, name, None) for prompt in prompts for name in _PROMPT_FIELDS]
        size = 0
        while pending:
            value = pending.pop()
            if isinstance(value, str | list | tuple | dict):
                size += len(value)
            if size > LONG_TEXT:
                return True
            if isinstance(value, dict):
                pending += value.values()
            elif isinstance(value, list | tuple) and value and not isinstance(value[0], int):
                pending += value
        return False

    def has_media(self, arguments: Arguments | EncodeArguments) -> bool:
        if isinstance(arguments, EncodeArguments) or not self.reader.attachments:
            return False
        return bool(arguments.media) or _has_media_parts(arguments.messages)

    def jobs(self, arguments: Arguments | EncodeArguments, stream: bool) -> list[Job]:
        """One job for each of the prompt's `n` samples."""
        if isinstance(arguments, EncodeArguments):
            return [self._encoding_job(arguments)]
        if self.task != "generate":
            raise InputError(f"this model is loaded to {self.task}, and generates nothing; call encode")
        params, lora_weights = self.params(arguments.sampling_params), self.adapters.find(arguments.lora_path)
        tokens, inputs, media, source, windows = self.reader.read(arguments, must_fit=True)
        kept = self._kept_length(len(tokens), params.max_new_tokens)
        tokens, inputs = tokens[:kept], {name: given[:kept] for name, given in inputs.items()}
        spans, ahead = self._spans(media, kept)
        if params.min_new_tokens > (room := self.max_len - kept - ahead):
            raise InputError(f"min_new_tokens={params.min_new_tokens}, but the {self.bound} has room for {room} more")
        params = replace(params, max_new_tokens=min(params.max_new_tokens, room))
        readout = self._readout(arguments, kept, params.max_new_tokens)
        salt, rid = _salt_and_rid(arguments)
        seed = self.random.getrandbits(64) if params.sampling_seed is None else params.sampling_seed
        jobs, transcriber, meeting = [], self.reader.transcriber, self._room(arguments)
        kind: Any = partial(Transcription, transcriber, windows) if transcriber else Job
        for i in range(params.n):
            # A large odd stride keeps the samples of neighbouring seeds apart.
            own_seed = (seed + i * 0x9E3779B97F4A7C15) % 2**64
            request = Request(tokens, params, own_seed, inputs, salt, readout, watched=stream or bool(params.stop))
            request.media, request.spans, request.lora_weights = [replace(item) for item in media], spans, lora_weights
            request.guide = self.grammars.guide(*params.grammar) if params.grammar else None
            if source:
                request.source, request.values = replace(source), {"encoder_lens": source.tokens}
            names = arguments.batch_rid, rid, f"{rid}_{i}" if params.n > 1 else None
            jobs.append(kind(request, tuple(name for name in names if name is not None), self.tokenizer, stream))
            jobs[-1].room = meeting
            if meeting and readout and self.side == "prefill":  # the decode side reports the prompt's logprobs
                jobs[-1].readout = replace(readout, prompt_start=None)
        check_result_sizes(jobs, self.result_widths)
        return jobs

    def _room(self, arguments: Arguments) -> Room | None:
        if arguments.bootstrap_room is None:
            return None
        if not self.side:
            raise InputError("bootstrap_room needs an engine with disaggregation_mode")
        number = values.integer("bootstrap_room", arguments.bootstrap_room, 0, 2**64 - 1)
        if self.side == "prefill":
            return Room(number, "", 0)
        host = values.text("bootstrap_host", arguments.bootstrap_host).strip("[]")
        if not re.fullmatch(r"[\w.:-]{1,253}", host):
            raise InputError(f"bootstrap_host must be a host's name or address, got {host[:80]!r}")
        port = self.bootstrap_port if arguments.bootstrap_port is None else arguments.bootstrap_port
        return Room(number, host, values.integer("bootstrap_port", port, 1, 65535))

    def _encoding_job(self, arguments: EncodeArguments) -> Job:
        if self.reader.source_len:
            raise InputError("an encoder-decoder gives no embeddings; it only generates")
        ids, types = arguments.input_ids, arguments.token_type_ids
        if ids is None:
            ids, own_types = self.prompt_tokenizer.encode_texts(arguments.prompt, arguments.text_pair, self.pooling)
            types = own_types if types is None and "token_type_ids" in self.inputs else types
        elif arguments.text_pair is not None:
            raise InputError("text_pair goes with a text prompt, not with input_ids")
        ids = values.token_ids("input_ids", ids, self.vocab_size)
        if (prepare := self.prepare()) is None:
            raise EngineError("the engine has been shut down")
        tokens, inputs = prepare(np.array(ids[: self._kept_length(len(ids), 0)], np.int32))
        if types is not None:
            declared = self.inputs.get("token_type_ids")
            if len(types := values.token_ids("token_type_ids", types, (declared and declared.below) or 1)) != len(ids):
                raise InputError(f"token_type_ids has {len(types)} entries for {len(ids)} tokens")
            inputs |= {"token_type_ids": torch.tensor(types[: len(tokens)], dtype=torch.int32)} if any(types) else {}
        readout = Readout(
            hidden_states=values.flag("return_hidden_states", arguments.return_hidden_states), pooled=True
        )
        salt, rid = _salt_and_rid(arguments)
        names = tuple(name for name in (arguments.batch_rid, rid) if name is not None)
        request = Request(tokens, SamplingParams(max_new_tokens=0), 0, inputs, salt, readout)
        request.lora_weights = self.adapters.find(arguments.lora_path)
        return Job(request, names, None, False)

    def params(self, given: Any) -> SamplingParams:
        if self.reader.transcribes and isinstance(given, Mapping):
            given = {name: value for name, value in given.items() if name not in ("language", "task")}
        params = parse_params(given, self.defaults, self.eos_ids, self.vocab_size)
        if params.grammar and self.reader.transcribes:
            raise InputError("a transcription cannot follow a grammar")
        if params.stop:
            self.prompt_tokenizer.tokenizer_for("stop")
        if not params.skip_special_tokens:
            return params
        # A special token never shows in the text, so it is matched by its id.
        hidden = (self.special_ids[stop] for stop in params.stop if stop in self.special_ids)
        return replace(params, stop_token_ids=(*params.stop_token_ids, *(id for id in hidden if id < self.vocab_size)))

    def _spans(self, media: Sequence[Media], kept: int) -> tuple[np.ndarray | None, int]:
        """The table of spans, and the context that it uses up: a video's positions may run ahead of its tokens."""
        if media and max(item.places[-1] for item in media) >= kept:
            raise InputError(f"the prompt would be cut to {kept} tokens, and lose part of its media")
        if not media or not self.max_spans:
            return None, 0
        if len(spans := span_table(media)) > self.max_spans:
            raise InputError(f"the prompt has {len(spans)} pictures and frames; the limit is {self.max_spans}")
        if kept + (ahead := max(int(spans[:, DELTA].max()), 0)) >= self.max_len + (not ahead):
            raise InputError(f"the video's positions reach {kept + ahead}, but the {self.bound} holds {self.max_len}")
        return spans, ahead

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
        outputs = self._outputs(arguments, prompt_len + max_new_tokens)
        if not values.flag("return_logprob", arguments.return_logprob):
            return Readout(hidden_states=hidden_states, outputs=outputs) if hidden_states or outputs else None
        scored = prompt_len - start if start >= 0 else 0
        if scored and arguments.input_embeds is not None:
            raise InputError(f"logprob_start_len={start} needs the prompt's token ids, and input_embeds has none")
        if (count := (scored + max_new_tokens) * (top_k + len(token_ids))) > MAX_LOGPROBS:
            raise InputError(
                f"top_logprobs_num and token_ids_logprob ask for {count} values; the limit is {MAX_LOGPROBS}"
            )
        prefers_raw = values.flag("raw_logprobs", arguments.raw_logprobs)
        processed = self.logprobs_mode == "processed" or (self.logprobs_mode == "auto" and not prefers_raw)
        return Readout(True, start if scored else None, top_k, token_ids, hidden_states, outputs, processed=processed)

    def _outputs(self, arguments: Arguments, tokens: int) -> tuple[str, ...]:
        asked = [name for name in _OUTPUTS if values.flag(f"return_{name}", getattr(arguments, f"return_{name}"))]
        for name in asked:
            if name not in self.outputs:
                raise InputError(f"return_{name} needs {_OUTPUTS[name]}")
            if (count := tokens * self.outputs[name]) > MAX_OUTPUTS:
                raise InputError(
                    f"return_{name} asks for {count} values of {tokens} tokens; the limit is {MAX_OUTPUTS}"
                )
        return tuple(asked)


def _has_media_parts(messages: Any) -> bool:
    listed = messages if isinstance(messages, list | tuple) else ()
    contents = (each.get("content") for each in listed if isinstance(each, Mapping))
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return any(isinstance(part, Mapping) and part.get("type") != "text" for part in parts)


def _salt_and_rid(arguments: Arguments | EncodeArguments) -> tuple[str | None, str]:
    salt = None if arguments.cache_salt is None else values.text("cache_salt", arguments.cache_salt)
    return salt, uuid.uuid4().hex if arguments.rid is None else values.text("rid", arguments.rid)
