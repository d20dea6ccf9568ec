"""Turns a prompt's arguments into jobs. Whatever passes here can run to its end without harming another request.

A *job* is one sample of one prompt, from its submission to its last token. A *declared input* is a tensor that a model
takes besides token ids, such as `input_embeds`. A *declared output* is a per-token tensor that a model offers besides
its logits, such as `routed_experts`.
"""

import random
import re
import uuid
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from tritium import values
from tritium.batch.media import Media, span_table
from tritium.batch.params import GRAMMARS, SamplingParams, parse_params
from tritium.batch.request import Readout, Request
from tritium.engine.config.options import Options
from tritium.engine.core.engine_core import EngineCore
from tritium.engine.core.job import Job
from tritium.engine.frontend.arguments import AnyArguments, Arguments, EncodeArguments
from tritium.engine.frontend.detokenizer import TokenTexts
from tritium.engine.frontend.grammars import Grammar, Grammars
from tritium.engine.frontend.lora_registry import Adapters, LoRARegistry
from tritium.engine.frontend.model_facts import ModelFacts
from tritium.engine.frontend.model_info import ModelInfo
from tritium.engine.frontend.priority import parse_priority
from tritium.engine.frontend.prompt.conversation import has_media_parts
from tritium.engine.frontend.prompt.long_texts import LONG_TEXT
from tritium.engine.frontend.prompt.reader import InputReader
from tritium.engine.frontend.prompt.tokenizer import PromptTokenizer
from tritium.engine.frontend.prompt.transcription import Transcription
from tritium.engine.frontend.readout_arguments import parse_readout
from tritium.engine.frontend.result_sizes import check_result_sizes
from tritium.engine.kv_transfer.room import Room
from tritium.errors import EngineError, InputError, PromptTooLongError, located
from tritium.kernels.step.mrope import DELTA
from tritium.models.choice import ModelChoice
from tritium.models.lora.encoder import with_adapter
from tritium.models.model import Model

# The arguments whose size decides how long a prompt takes to read.
_PROMPT_FIELDS = ("prompt", "text_pair", "input_ids", "messages", "chat_template_kwargs")
# Between the seeds of a prompt's samples. A large odd stride keeps the samples of neighbouring seeds apart.
_SEED_STRIDE = 0x9E3779B97F4A7C15

PreparePrompt = Callable[[np.ndarray], tuple[np.ndarray, dict[str, torch.Tensor]]]  # as `Model.prepare`


class MediaSpans(NamedTuple):
    """The token ranges and grids of a prompt's media, for a model with M-RoPE."""

    table: np.ndarray | None  # the `span_table`, or None if the model or the prompt has no use for one
    extra_positions: int  # how far a video's positions run ahead of its tokens, which uses up context


def load_tokenizer(options: Options, choice: ModelChoice) -> Any:
    """Return the transformers tokenizer that the options ask for, or None."""
    return None if options.skip_tokenizer_init else choice.checkpoint.tokenizer()


class InputProcessor:
    """Checks and tokenizes requests on their callers' threads.

    Only facts about the model are kept, since a stream that outlives its engine must not keep the weights alive.

    One of several frontends has a `frontend_number` of its own, and the core's process compiles its grammars.
    `ask_model` reaches the built model's `prepare`, and is called only if the model overrides that.
    """

    def __init__(
        self,
        options: Options,
        choice: ModelChoice,
        tokenizer: Any,
        model: ModelFacts,
        adapters: Adapters,
        compile_remotely: Callable[[str, str], Grammar] | None = None,
        frontend_number: int = 0,
        ask_model: PreparePrompt | None = None,
    ) -> None:
        checkpoint = choice.checkpoint
        self.options = options
        self.model_facts = model
        self._random = _seed_generator(options.random_seed, frontend_number)

        self.task = model.task
        self.pooling = choice.pooling
        self.vocab_size = model.vocab_size
        self.max_len = model.max_len
        self.prepare_prompt: PreparePrompt
        if ask_model and model.has_own_prepare:
            self.prepare_prompt = ask_model
        else:
            prepare_unbuilt = choice.family.prepare_unbuilt
            self.prepare_prompt = partial(prepare_unbuilt, task=model.task, pad_token_id=model.pad_token_id)
        self._max_spans = model.max_spans
        self._declared_inputs = model.inputs
        # The values that one token gives: in each declared output, and in each kind of result that has a limit.
        self._output_widths = dict(model.output_widths)
        self.result_widths = self._output_widths | {"hidden_states": model.hidden_size}
        self._limit_name = "KV pool (max_total_tokens)" if model.is_limited_by_pool else "context"

        self.tokenizer = tokenizer
        self.token_text = TokenTexts(self.tokenizer)
        self.stream_interval = options.stream_interval
        self.special_ids = _special_token_ids(self.tokenizer)
        self.prompt_tokenizer = PromptTokenizer(
            self.tokenizer, self.vocab_size, self.max_len, options.allow_auto_truncate
        )

        self.default_params, configured_eos = checkpoint.generation_defaults()
        with located(f"the generation config of {checkpoint.name}"):
            self.eos_ids = _eos_ids(configured_eos, self.tokenizer, self.vocab_size)
            parse_params(None, self.default_params, self.eos_ids, self.vocab_size)

        self.reader = InputReader(choice, model, self.prompt_tokenizer, options.chat_template)
        self.grammars = Grammars(self.tokenizer, self.vocab_size, self.eos_ids, compile_remotely)
        self.adapters = adapters
        if self.reader.transcribes:
            self.default_params.setdefault("max_new_tokens", self.max_len)
        self.model_info = ModelInfo(
            task=self.task,
            max_len=self.max_len,
            vocab_size=self.vocab_size,
            modalities=self.reader.modalities,
            transcribes=self.reader.transcribes,
            has_chat_template=self.reader.has_chat_template,
        )

    @staticmethod
    def for_core(options: Options, choice: ModelChoice, core: EngineCore) -> "InputProcessor":
        """Return the input processor for a core of this process. Call it on the core's thread."""
        adapters = LoRARegistry(options, choice, core.runner.model.lora_slots)
        tokenizer = load_tokenizer(options, choice)
        ask_model = partial(_prepare_by_model, weakref.ref(core.runner.model))
        return InputProcessor(options, choice, tokenizer, ModelFacts.of(core), adapters, ask_model=ask_model)

    @cached_property
    def truncating_tokenizer(self) -> PromptTokenizer:
        """The prompts' tokenizer, set to cut a text that is too long instead of refusing it."""
        return replace(self.prompt_tokenizer, truncates=True)

    def close(self) -> None:
        """Free the adapters' weights, and end the grammars' processes."""
        self.adapters.close()
        self.grammars.close()

    # Which prompts are slow to prepare. These read arguments that have not been checked yet.

    def is_slow(self, arguments: AnyArguments) -> bool:
        """Return whether making a prompt's jobs may fetch media, compile a grammar or read a long text."""
        return self.has_grammar(arguments) or self.has_media(arguments) or self.are_long([arguments])

    def has_grammar(self, arguments: AnyArguments) -> bool:
        """Return whether a prompt's sampling parameters have a grammar."""
        params = getattr(arguments, "sampling_params", None)
        return isinstance(params, Mapping) and any(params.get(kind) is not None for kind in GRAMMARS)

    def has_media(self, arguments: AnyArguments) -> bool:
        """Return whether a prompt comes with media that this model would load."""
        if isinstance(arguments, EncodeArguments) or not self.reader.media_loader:
            return False
        return bool(arguments.media) or has_media_parts(arguments.messages)

    def are_long(self, prompts: Sequence[AnyArguments]) -> bool:
        """Return whether the prompts together take long to read, by their characters, tokens and entries."""
        unvisited = [getattr(prompt, name, None) for prompt in prompts for name in _PROMPT_FIELDS]
        size = 0
        while unvisited:
            value = unvisited.pop()
            if isinstance(value, str | list | tuple | dict):
                size += len(value)
            if size > LONG_TEXT:
                return True
            if isinstance(value, dict):
                unvisited += value.values()
            elif isinstance(value, list | tuple) and value and not isinstance(value[0], int):
                unvisited += value
        return False

    # Making jobs

    def jobs(self, arguments: AnyArguments, stream: bool) -> list[Job]:
        """Check a prompt's arguments, and return a job for each of its `n` samples."""
        if isinstance(arguments, EncodeArguments):
            return [self._encoding_job(arguments)]
        if self.task != "generate":
            raise InputError(f"this model is loaded to {self.task}, and generates nothing; call encode")
        original, windows = self._generation_request(arguments, stream)
        params = original.params
        rid = _request_id(arguments)
        room = self._bootstrap_room(arguments)
        grammar = self.grammars.compiled(*params.grammar) if params.grammar else None

        jobs = []
        for sample in range(params.n):
            request = self._copy_for_sample(original, sample, grammar)
            sample_rid = f"{rid}_{sample}" if params.n > 1 else None
            names = tuple(name for name in (arguments.batch_rid, rid, sample_rid) if name is not None)
            job: Job
            if self.reader.transcriber:
                job = Transcription(self.reader.transcriber, windows, request, names, self.tokenizer, stream)
            else:
                job = Job(request, names, self.tokenizer, stream)
            if room:
                job.attachments[Room] = room
            if room and request.readout and self.options.disaggregation_mode == "prefill":
                job.readout = replace(request.readout, prompt_start=None)  # the decode side reports those logprobs
            jobs.append(job)
        check_result_sizes(jobs, self.result_widths)
        return jobs

    def params(self, sampling_params: Any) -> SamplingParams:
        """Check a request's sampling parameters, and fill in the checkpoint's defaults."""
        if self.reader.transcribes and isinstance(sampling_params, Mapping):
            # These two belong to Whisper's prompt.
            sampling_params = {
                name: value for name, value in sampling_params.items() if name not in ("language", "task")
            }
        params = parse_params(sampling_params, self.default_params, self.eos_ids, self.vocab_size)
        if params.grammar and self.reader.transcribes:
            raise InputError("a transcription cannot follow a grammar")
        if params.stop:
            self.prompt_tokenizer.tokenizer_for("stop")
        if not params.skip_special_tokens:
            return params
        # A special token never shows in the text, so a stop string that spells one is matched by its id.
        special_stops = [self.special_ids[stop] for stop in params.stop if stop in self.special_ids]
        special_stops = [token for token in special_stops if token < self.vocab_size]
        return replace(params, stop_token_ids=(*params.stop_token_ids, *special_stops))

    def _generation_request(self, arguments: Arguments, stream: bool) -> tuple[Request, Sequence[Media]]:
        """Return the request that a prompt's samples are copies of, and the audio windows of a transcription."""
        params = self.params(arguments.sampling_params)
        lora_weights = self.adapters.find(arguments.lora_path)
        prompt = self.reader.read(arguments, must_fit=True)

        prompt_len = self._kept_length(len(prompt.tokens), params.max_new_tokens)
        spans = self._media_spans(prompt.media, prompt_len)
        free_len = self.max_len - prompt_len - spans.extra_positions
        if params.min_new_tokens > free_len:
            raise InputError(
                f"min_new_tokens={params.min_new_tokens}, but the {self._limit_name} has room for {free_len} more"
            )
        params = replace(params, max_new_tokens=min(params.max_new_tokens, free_len))

        readout = parse_readout(
            arguments,
            prompt_len,
            params.max_new_tokens,
            self.vocab_size,
            self._output_widths,
            self.options.logprobs_mode,
        )
        request = Request(
            tokens=prompt.tokens[:prompt_len],
            params=params,
            salt=_cache_salt(arguments),
            seed=self._random.getrandbits(64) if params.sampling_seed is None else params.sampling_seed,
            inputs={name: tensor[:prompt_len] for name, tensor in prompt.token_inputs.items()},
            readout=readout,
            watched=stream or bool(params.stop),
            media=prompt.media,
            source=prompt.encoder_input,
            spans=spans.table,
            lora_weights=lora_weights,
            priority=parse_priority(arguments.priority, self.options),
        )
        return request, prompt.audio_windows

    def _copy_for_sample(self, original: Request, sample: int, grammar: Grammar | None) -> Request:
        """Return one sample's request: with its own seed, and its own copy of all that running changes."""
        source = original.source
        return Request(
            tokens=original.tokens,
            params=original.params,
            seed=(original.seed + sample * _SEED_STRIDE) % 2**64,
            inputs=original.inputs,
            salt=original.salt,
            readout=original.readout,
            watched=original.watched,
            media=[replace(item) for item in original.media],
            source=with_adapter(source, original.lora_weights) if source else None,
            spans=original.spans,
            values={"encoder_lens": source.tokens} if source else {},
            lora_weights=original.lora_weights,
            priority=original.priority,
            grammar_matcher=self.grammars.matcher_for(grammar) if grammar else None,
        )

    def _encoding_job(self, arguments: EncodeArguments) -> Job:
        """Return the job that pools a prompt and generates nothing."""
        if self.reader.max_encoder_len:
            raise InputError("an encoder-decoder gives no embeddings; it only generates")
        ids = arguments.input_ids
        type_ids = arguments.token_type_ids
        if ids is None:
            truncates = values.flag("truncation", arguments.truncation)
            tokenizer = self.truncating_tokenizer if truncates else self.prompt_tokenizer
            ids, text_type_ids = tokenizer.encode_texts(arguments.prompt, arguments.text_pair, self.pooling)
            if type_ids is None and "token_type_ids" in self._declared_inputs:
                type_ids = text_type_ids
        elif arguments.text_pair is not None:
            raise InputError("text_pair goes with a text prompt, not with input_ids")
        ids = values.token_ids("input_ids", ids, self.vocab_size)

        prompt_len = self._kept_length(len(ids), max_new_tokens=0)
        kept_ids = np.array(ids[:prompt_len], np.int32)
        tokens, inputs = self.prepare_prompt(kept_ids)
        if type_ids is not None:
            type_ids = self._check_type_ids(type_ids, len(ids))
            if any(type_ids):
                inputs["token_type_ids"] = torch.tensor(type_ids[: len(tokens)], dtype=torch.int32)

        hidden_states = values.flag("return_hidden_states", arguments.return_hidden_states)
        request = Request(
            tokens=tokens,
            params=SamplingParams(max_new_tokens=0),
            inputs=inputs,
            salt=_cache_salt(arguments),
            readout=Readout(hidden_states=hidden_states, pooled=True),
            lora_weights=self.adapters.find(arguments.lora_path),
            priority=parse_priority(arguments.priority, self.options),
        )
        names = tuple(name for name in (arguments.batch_rid, _request_id(arguments)) if name is not None)
        return Job(request, names, tokenizer=None, stream=False)

    def _check_type_ids(self, type_ids: Any, num_tokens: int) -> list[int]:
        declared = self._declared_inputs.get("token_type_ids")
        num_types = declared.below if declared and declared.below else 1
        checked = values.token_ids("token_type_ids", type_ids, num_types)
        if len(checked) != num_tokens:
            raise InputError(f"token_type_ids has {len(checked)} entries for {num_tokens} tokens")
        return checked

    def _kept_length(self, prompt_len: int, max_new_tokens: int) -> int:
        """Return how many of a prompt's tokens run. One that is too long is refused, unless prompts are truncated."""
        if not prompt_len:
            raise InputError("the prompt is empty")
        if self.options.allow_auto_truncate:
            output_len = min(max_new_tokens, self.max_len // 2)
            return min(prompt_len, self.max_len - output_len)
        if prompt_len + min(max_new_tokens, 1) > self.max_len:
            why = "which leaves no room for output" if prompt_len == self.max_len else "prompt and output together"
            message = f"the prompt has {prompt_len} tokens, but the {self._limit_name} holds {self.max_len}, {why}"
            raise PromptTooLongError(message, prompt_len, self.max_len)
        return prompt_len

    def _media_spans(self, media: Sequence[Media], prompt_len: int) -> MediaSpans:
        """Return the spans of a prompt's media, and refuse media that do not fit."""
        if media and max(item.places[-1] for item in media) >= prompt_len:
            raise InputError(f"the prompt would be cut to {prompt_len} tokens, and lose part of its media")
        if not media or not self._max_spans:
            return MediaSpans(None, 0)
        table = span_table(media)
        if len(table) > self._max_spans:
            raise InputError(f"the prompt has {len(table)} images and frames; the limit is {self._max_spans}")
        extra_positions = max(int(table[:, DELTA].max()), 0)
        num_positions = prompt_len + extra_positions
        if extra_positions and num_positions >= self.max_len:
            message = f"the video's positions reach {num_positions}, but the {self._limit_name} holds {self.max_len}"
            raise PromptTooLongError(message, num_positions, self.max_len)
        return MediaSpans(table, extra_positions)

    def _bootstrap_room(self, arguments: Arguments) -> Room | None:
        """Return where a disaggregated request's prefill and decode sides meet, or None for an ordinary request."""
        if arguments.bootstrap_room is None:
            return None
        if not self.options.disaggregation_mode:
            raise InputError("bootstrap_room needs an engine with disaggregation_mode")
        number = values.integer("bootstrap_room", arguments.bootstrap_room, 0, 2**64 - 1)
        if self.options.disaggregation_mode == "prefill":
            return Room(number, "", 0)
        host = values.text("bootstrap_host", arguments.bootstrap_host).strip("[]")
        if not re.fullmatch(r"[\w.:-]{1,253}", host):
            raise InputError(f"bootstrap_host must be a host's name or address, got {host[:80]!r}")
        port = arguments.bootstrap_port
        if port is None:
            port = self.options.disaggregation_bootstrap_port
        return Room(number, host, values.integer("bootstrap_port", port, 1, 65535))


def _prepare_by_model(reference: weakref.ref[Model], ids: np.ndarray) -> tuple[np.ndarray, dict[str, torch.Tensor]]:
    """Return what a model's `prepare` gives, unless its engine has freed it."""
    model = reference()
    if model is None:
        raise EngineError("the engine has been shut down")
    return model.prepare(ids)


def _seed_generator(random_seed: int | None, frontend_number: int) -> random.Random:
    """Return the source of seeds for requests that bring none. Frontends must not repeat each other's seeds."""
    if random_seed is None or frontend_number == 0:
        return random.Random(random_seed)
    return random.Random(f"{random_seed}/{frontend_number}")


def _special_token_ids(tokenizer: Any) -> dict[str, int]:
    """Return the id of each special token, by its text."""
    if not tokenizer:
        return {}
    return {token.content: token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special}


def _eos_ids(configured: Any, tokenizer: Any, vocab_size: int) -> tuple[int, ...]:
    """Return the end-of-sequence ids in the vocabulary. `configured` is the checkpoint's: None, an id or a list."""
    if configured is None:
        configured = []
    ids = list(configured) if isinstance(configured, list) else [configured]
    # A chat model's turn may end with the tokenizer's token, which its generation config does not list.
    tokenizer_eos = getattr(tokenizer, "eos_token_id", None)
    if tokenizer_eos is not None and tokenizer_eos not in ids:
        ids.append(tokenizer_eos)
    return tuple(token for token in ids if 0 <= values.integer("eos_token_id", token) < vocab_size)


def _cache_salt(arguments: AnyArguments) -> str | None:
    return None if arguments.cache_salt is None else values.text("cache_salt", arguments.cache_salt)


def _request_id(arguments: AnyArguments) -> str:
    return uuid.uuid4().hex if arguments.rid is None else values.text("rid", arguments.rid)
