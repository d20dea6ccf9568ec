"""Turns a call's arguments into jobs. Whatever passes here can run to its end without harming another request."""

import random
import uuid
import weakref
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache, partial
from hashlib import sha256
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tritium import values
from tritium.batch.media import Media, Part, span_table
from tritium.batch.params import SamplingParams, parse_params
from tritium.batch.request import SUPPLIED, Readout, Request
from tritium.engine.arguments import Arguments, Encoding
from tritium.engine.attachments import Attachments
from tritium.engine.core import Core
from tritium.engine.job import Job
from tritium.engine.messages import split_messages
from tritium.engine.options import Options
from tritium.engine.prompts import Encoder
from tritium.engine.transcription import Transcriber
from tritium.errors import EngineError, InputError, located
from tritium.kernels.mrope import DELTA
from tritium.models.choice import Choice

# Positions times (top_logprobs_num + token_ids_logprob) in one result.
MAX_LOGPROBS = 1 << 23


class Intake:
    def __init__(self, options: Options, choice: Choice, core: Core) -> None:
        checkpoint = choice.checkpoint
        self.tokenizer = tokenizer = None if options.skip_tokenizer_init else checkpoint.tokenizer()
        self.token_text = lru_cache(None)(lambda token: tokenizer.decode([token]) if tokenizer and token >= 0 else None)
        self.special_ids = {
            token.content: id
            for id, token in (tokenizer.added_tokens_decoder if tokenizer else {}).items()
            if token.special
        }
        self.truncates, self.random = options.allow_auto_truncate, random.Random(options.random_seed)
        limits, model = core.scheduler.limits, core.runner.model
        # Only facts about the model: a stream that outlives its engine must not keep the weights.
        self.task, self.pooling, self.prepare = model.task, model.pooling, weakref.WeakMethod(model.prepare)
        self.inputs, self.outputs = {each.name: each for each in model.inputs}, set(model.outputs)
        self.max_len, self.vocab_size = limits.max_len, limits.vocab_size
        self.encoder = Encoder(tokenizer, self.vocab_size, self.max_len, self.truncates)
        self.hidden_size, self.dtype = model.hidden_size, model.dtype
        is_pool = any(ledger.num_pages * ledger.page_size == self.max_len for ledger in core.scheduler.growing)
        self.bound = "KV pool (max_total_tokens)" if is_pool else "context"

        self.defaults, eos = checkpoint.generation_defaults()
        with located(f"the generation config of {checkpoint.name}"):
            eos = getattr(tokenizer, "eos_token_id", None) if eos is None else eos
            eos = [] if eos is None else eos if isinstance(eos, list) else [eos]
            self.eos_ids = tuple(token for token in eos if 0 <= values.integer("eos_token_id", token) < self.vocab_size)
            parse_params(None, self.defaults, self.eos_ids, self.vocab_size)
        self.max_spans, self.source_len = limits.spans, limits.source_len
        self.attachments: Attachments | None = None
        self.no_media = f"{checkpoint.architecture} takes only text" + " through transformers' code" * (
            choice.origin == "transformers"
        )
        if (processor := getattr(choice.family, "processor", None)) and self.task == "generate":
            try:
                self.encoder.tokenizer_for("media")
                self.attachments = Attachments(processor(checkpoint, choice.config, self.max_len), self.encoder)
            except InputError as error:  # text can still run
                self.no_media = str(error)
        self.transcribes = bool(self.source_len and processor)
        if self.source_len:
            settings = choice.config.to_dict() | (checkpoint.optional("generation_config.json") or {})
            start = settings.get("decoder_start_token_id")
            self.start_id = settings["pad_token_id"] if start is None else start
            self.transcriber = Transcriber(self.attachments, settings) if self.attachments else None
            self.defaults = {"max_new_tokens": self.max_len} | self.defaults if self.transcribes else self.defaults

    @property
    def has_chat_template(self) -> bool:
        holders = self.tokenizer, self.attachments and self.attachments.processor
        return not self.transcribes and any(getattr(each, "chat_template", None) for each in holders)

    def jobs(self, arguments: Arguments | Encoding, stream: bool) -> list[Job]:
        """One job for each of the prompt's `n` samples."""
        if isinstance(arguments, Encoding):
            return [self._encoding_job(arguments)]
        if self.task != "generate":
            raise InputError(f"this model is loaded to {self.task}, and generates nothing; call encode")
        params, source, windows = self.params(arguments.sampling_params), None, None
        media: list[Media] = []
        inputs: dict[str, Tensor] = {}
        if self.transcribes:
            tokens, windows = self._transcription(arguments)
        elif self.source_len:
            tokens, source = np.array([self.start_id], np.int32), self._source_text(arguments)
        else:
            tokens, inputs, media = self._prompt(arguments)
        kept = self._kept_length(len(tokens), params.max_new_tokens)
        tokens, inputs = tokens[:kept], {name: given[:kept] for name, given in inputs.items()}
        spans, ahead = self._spans(media, kept)
        if params.min_new_tokens > (room := self.max_len - kept - ahead):
            raise InputError(f"min_new_tokens={params.min_new_tokens}, but the {self.bound} has room for {room} more")
        params = replace(params, max_new_tokens=min(params.max_new_tokens, room))
        readout = self._readout(arguments, kept, params.max_new_tokens)
        salt, rid = _salt_and_rid(arguments)
        seed = self.random.getrandbits(64) if params.sampling_seed is None else params.sampling_seed
        jobs = []
        for i in range(params.n):
            # A large odd stride keeps the samples of neighbouring seeds apart.
            own_seed = (seed + i * 0x9E3779B97F4A7C15) % 2**64
            request = Request(tokens, params, own_seed, inputs, salt, readout, watched=stream or bool(params.stop))
            request.media, request.spans = [replace(item) for item in media], spans
            if source:
                request.source, request.values = replace(source), {"encoder_lens": source.tokens}
            names = arguments._call_rid, rid, f"{rid}_{i}" if params.n > 1 else None
            kind: Any = partial(self.transcriber.job, windows) if windows and self.transcriber else Job
            jobs.append(kind(request, tuple(name for name in names if name is not None), self.tokenizer, stream))
        return jobs

    def _encoding_job(self, arguments: Encoding) -> Job:
        ids, types = arguments.input_ids, arguments.token_type_ids
        if ids is None:
            ids, own_types = self.encoder.encode_texts(arguments.prompt, arguments.text_pair, self.pooling)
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
        names = tuple(name for name in (arguments._call_rid, rid) if name is not None)
        return Job(Request(tokens, SamplingParams(max_new_tokens=0), 0, inputs, salt, readout), names, None, False)

    def params(self, given: Any) -> SamplingParams:
        if self.transcribes and isinstance(given, Mapping):
            given = {name: value for name, value in given.items() if name not in ("language", "task")}
        params = parse_params(given, self.defaults, self.eos_ids, self.vocab_size)
        if params.stop:
            self.encoder.tokenizer_for("stop")
        if not params.skip_special_tokens:
            return params
        # A special token never shows in the text, so it is matched by its id.
        hidden = (self.special_ids[stop] for stop in params.stop if stop in self.special_ids)
        return replace(params, stop_token_ids=(*params.stop_token_ids, *(id for id in hidden if id < self.vocab_size)))

    def _prompt(self, arguments: Arguments) -> tuple[np.ndarray, dict[str, Tensor], list[Media]]:
        sources, attachments = arguments.media, self.attachments
        if arguments.input_embeds is not None:
            if "input_embeds" not in self.inputs:
                raise InputError("input_embeds needs a native model file, and this model runs through transformers")
            if sources:
                raise InputError("input_embeds has no placeholders, so it cannot go with media")
            embeds = self._embeds(arguments.input_embeds)
            return np.full(len(embeds), SUPPLIED, np.int32), {"input_embeds": embeds}, []
        processor = attachments.processor if attachments else None
        marks = {each: processor.placeholder(each) for each in processor.modalities} if processor else {}
        prompt: str | list[int]
        if arguments.messages is not None:
            template = processor.chat_template if processor else None
            messages, sources = split_messages(arguments.messages, sources, marks, as_parts=bool(template))
        for modality in sources.keys() - marks.keys():
            raise InputError(
                f"got {modality}, but " + (f"this model takes {' and '.join(marks)}" if marks else self.no_media)
            )
        if arguments.messages is not None:
            prompt = self.encoder.render(messages, arguments.chat_template_kwargs, template)
        elif arguments.input_ids is not None:
            prompt = values.token_ids("input_ids", arguments.input_ids, self.vocab_size)
        else:
            prompt = values.text("prompt", arguments.prompt)
        media: list[Media] = []
        if attachments and (sources or (isinstance(prompt, str) and any(mark in prompt for mark in marks.values()))):
            prompt, media = attachments.attach(prompt, sources, adds_special=arguments.messages is None)
        elif isinstance(prompt, str):
            prompt = self.encoder.tokenize(prompt, adds_special=arguments.messages is None)
        return np.array(prompt, np.int32), {}, media

    def _spans(self, media: list[Media], kept: int) -> tuple[np.ndarray | None, int]:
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

    def _source_text(self, arguments: Arguments) -> Media:
        """An encoder-decoder's prompt is what its encoder reads."""
        if arguments.media or arguments.input_embeds is not None or arguments.logprob_start_len != -1:
            raise InputError("this model's encoder takes only text or input_ids, and gives no logprobs for them")
        reader = replace(self.encoder, max_len=self.source_len)
        ids = reader.encode(arguments.prompt, arguments.messages, arguments.input_ids, arguments.chat_template_kwargs)
        if len(ids) > self.source_len and self.truncates:
            ids = ids[: self.source_len - 1] + ids[-1:]
        if not 0 < len(ids) <= self.source_len:
            raise InputError(f"the prompt has {len(ids)} tokens, and the encoder takes 1 to {self.source_len}")
        parts = [Part({"input_ids": torch.tensor([ids])}, len(ids), len(ids))]
        return Media("text", sha256(repr(ids).encode()).digest(), len(ids), lambda: parts)

    def _transcription(self, arguments: Arguments) -> tuple[np.ndarray, list[Media]]:
        if self.transcriber is None:
            raise InputError(self.no_media)
        if arguments.messages is not None or arguments.input_embeds is not None or arguments.return_hidden_states:
            raise InputError("a transcription takes no messages or input_embeds, and gives no hidden states")
        given = arguments.sampling_params or {}
        ids = self.transcriber.prompt(arguments.prompt, arguments.input_ids, given.get("language"), given.get("task"))
        return np.array(ids, np.int32), self.transcriber.windows(arguments.media)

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
        outputs = ("routed_experts",) * values.flag("return_routed_experts", arguments.return_routed_experts)
        if not self.outputs.issuperset(outputs):
            raise InputError("return_routed_experts needs a native model with a mixture of experts")
        if not values.flag("return_logprob", arguments.return_logprob):
            return Readout(hidden_states=hidden_states, outputs=outputs) if hidden_states or outputs else None
        scored = prompt_len - start if start >= 0 else 0
        if scored and arguments.input_embeds is not None:
            raise InputError(f"logprob_start_len={start} needs the prompt's token ids, and input_embeds has none")
        if (count := (scored + max_new_tokens) * (top_k + len(token_ids))) > MAX_LOGPROBS:
            raise InputError(
                f"top_logprobs_num and token_ids_logprob ask for {count} values; the limit is {MAX_LOGPROBS}"
            )
        return Readout(True, start if scored else None, top_k, token_ids, hidden_states, outputs)


def _salt_and_rid(arguments: Arguments | Encoding) -> tuple[str | None, str]:
    salt = None if arguments.cache_salt is None else values.text("cache_salt", arguments.cache_salt)
    return salt, uuid.uuid4().hex if arguments.rid is None else values.text("rid", arguments.rid)
