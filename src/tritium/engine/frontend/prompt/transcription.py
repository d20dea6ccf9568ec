"""Whisper's way of decoding, as one job made of several requests that follow each other.

Each window of the audio gets two requests: one for its first token, for which more tokens are banned, and one for the
rest. Before them, one request may detect the language. The caches make each of them a single step of prefill.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from hashlib import sha256
from typing import Any

import numpy as np

from tritium import values
from tritium.batch.media import Media
from tritium.batch.params import SamplingParams
from tritium.batch.request import Readout, Request
from tritium.engine.core.job import Job
from tritium.engine.frontend.prompt.media import MediaLoader, MediaSources
from tritium.errors import InputError, located, unknown_name
from tritium.media.audio import split_at_pauses
from tritium.models.lora.encoder import with_adapter

UNKNOWN_LANGUAGE = -1  # stands in a prompt until the language has been detected
_ENGLISH_ONLY_VOCAB_SIZE = 51864
_LANGUAGE_BIAS = 1000.0  # enough that only a language's token can be sampled
_FAINT_AMPLITUDE = 10 ** (-50 / 20)  # as a share of the loudest sample's
_INAUDIBLE_AMPLITUDE = 10 ** (-80 / 20)  # likewise
_MAX_NOISE_RISE = 10 ** (10 / 20)  # the most that the level of mere noise rises above its lowest tenth


class Transcriber:
    """Makes Whisper's prompts and audio windows, by a checkpoint's generation config.

    Older generation configs lack the ids of the control tokens, which then come from the tokenizer.
    """

    def __init__(self, media_loader: MediaLoader, settings: Mapping[str, Any]) -> None:
        self.media_loader = media_loader
        self.tokenizer = media_loader.tokenizer
        vocabulary = self.tokenizer.tokenizer.get_vocab()
        self.start_id = settings["decoder_start_token_id"]
        self.previous_text_id = settings.get("prev_sot_token_id") or vocabulary.get("<|startofprev|>")
        self.no_timestamps_id = settings.get("no_timestamps_token_id") or vocabulary.get("<|notimestamps|>")
        self.task_ids = settings.get("task_to_id") or _task_ids(vocabulary)
        self.language_ids = settings.get("lang_to_id") or _language_ids(vocabulary)
        forced_ids = _forced_ids(settings)
        if self._is_english_only(settings, forced_ids):
            self.language_ids = {}

        self.default_language = settings.get("language")
        self.default_task = settings.get("task")
        self.forced_language_id: int | None = None
        if not self.default_language and not self.default_task:  # as in transformers, these overrule the older field
            self.default_task = next((task for task, token in self.task_ids.items() if token in forced_ids), None)
            if forced_ids and forced_ids[0] not in (self.no_timestamps_id, *self.task_ids.values()):
                self.forced_language_id = forced_ids[0]

        # Logit biases that ban tokens: everywhere, and as a window's first token.
        self.bans = dict.fromkeys(settings.get("suppress_tokens") or (), -math.inf)
        self.first_token_bans = dict.fromkeys(settings.get("begin_suppress_tokens") or (), -math.inf)

    def windows(self, sources: MediaSources) -> list[Media]:
        """Load a request's audio, and return the windows of it that are not silent."""
        if sources.keys() != {"audio"} or len(sources["audio"]) != 1:
            raise InputError(
                "this model transcribes: give each prompt one audio clip, in audio_data, and no other media"
            )
        processor = self.media_loader.processor
        with located("the audio"):
            samples = self.media_loader.load_audio(sources["audio"][0])
            segments = split_at_pauses(samples, processor.max_samples, processor.sampling_rate)
        # In silence, Whisper hallucinates words of any language.
        loudest = max(np.abs(segment).max() for segment in segments)
        audible = [segment for segment in segments if not _is_silent(segment, loudest, processor.sampling_rate)]
        return [self._window(segment) for segment in audible or segments[:1]]

    def prompt(self, text: Any, ids: Any, language: Any, task: Any) -> list[int]:
        """Return the decoder's prompt. A user's prompt counts as earlier speech, unless it has the start token."""
        if ids is None:
            text = values.text("prompt", "" if text is None else text).strip()
            if text and not text.startswith("<|"):
                text = f" {text}"
            ids = self.tokenizer.tokenize(text, adds_special=False)
        ids = values.token_ids("input_ids", ids, self.tokenizer.vocab_size)
        if self.start_id in ids:
            if language is not None or task is not None:
                raise InputError("a prompt with Whisper's start token sets the language and task itself")
            return ids

        prompt = []
        if ids:
            if self.previous_text_id is None:
                raise InputError(
                    "this model has no <|startofprev|> token, so it takes no text that came before the audio"
                )
            max_previous_len = self.tokenizer.max_len // 2 - 1
            prompt += [self.previous_text_id, *ids[-max_previous_len:]]
        prompt += [self.start_id, *self._language_and_task_ids(language, task)]
        if self.no_timestamps_id is not None:
            prompt.append(self.no_timestamps_id)
        return prompt

    def _window(self, samples: np.ndarray) -> Media:
        processor = self.media_loader.processor
        digest = sha256(samples.data).digest()
        return Media("audio", digest, processor.config.max_source_positions, lambda: processor.audio(samples).parts)

    def _language_and_task_ids(self, language: Any, task: Any) -> list[int]:
        """Return the control tokens for a language and a task. An English-only model takes none."""
        if not self.language_ids:
            if language not in (None, "en", "english") or task not in (None, "transcribe"):
                raise InputError("this model only transcribes English")
            return []
        task = values.text("task", task or self.default_task or "transcribe")
        if task not in self.task_ids:
            raise unknown_name("task", task, self.task_ids)
        return [self._language_id(language or self.default_language), self.task_ids[task]]

    def _language_id(self, language: Any) -> int:
        """Return the token of a language that is given by its name, its code or its token."""
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        if language is None:
            return UNKNOWN_LANGUAGE if self.forced_language_id is None else self.forced_language_id
        name = values.text("language", language).lower().strip("<|>")
        token = f"<|{TO_LANGUAGE_CODE.get(name, name)}|>"
        if token not in self.language_ids:
            codes = [known.strip("<|>") for known in self.language_ids]
            raise unknown_name("language", name, [*TO_LANGUAGE_CODE, *codes])
        return self.language_ids[token]

    def _is_english_only(self, settings: Mapping[str, Any], forced_ids: list[int | None]) -> bool:
        """Return whether the model knows only English. Its tokenizer does not tell: it has all languages' tokens."""
        if settings.get("is_multilingual") is not None:
            return not settings["is_multilingual"]
        if settings.get("lang_to_id"):
            return False
        return settings.get("vocab_size") == _ENGLISH_ONLY_VOCAB_SIZE or forced_ids == [self.no_timestamps_id]


class Transcription(Job):
    """A job whose request is replaced each time it ends, until every window is transcribed.

    `template` is the request as the user made it. It never runs, and the requests that do are derived from it.
    """

    def __init__(
        self,
        transcriber: Transcriber,
        windows: Sequence[Media],
        template: Request,
        names: tuple[str, ...],
        tokenizer: Any,
        stream: bool,
    ) -> None:
        super().__init__(template, names, tokenizer, stream)
        self.transcriber = transcriber
        self.windows = windows
        self.template = template
        self.earlier_ids: list[int] = []  # the output of the requests that have ended
        self.knows_language = False  # until then, the running request's output is no part of the text
        self.was_cut = False  # whether any window has reached `max_new_tokens`
        self.requests = self._make_requests()
        self.request = next(self.requests)

    def output(self, start: int) -> list[int]:
        """Return the tokens of the whole transcription from `start` on."""
        if not self.knows_language:
            return []
        return self.earlier_ids[start:] + super().output(max(start - len(self.earlier_ids), 0))

    @property
    def cached_tokens(self) -> int:
        """Always 0, since the later requests' cache hits are not the user's."""
        return 0

    def advance_request(self) -> bool:
        """Replace the request that has ended by the next one. Return False if the transcription is over."""
        if self._finish_type() == "abort" or self.cut_text is not None:
            return False
        request = next(self.requests, None)
        if request is None:
            if self.was_cut:
                self.request.finish_reason = {"type": "length", "length": self.params.max_new_tokens}
            return False
        self.request = request
        self.kept_pieces = len(self.pieces)
        return True

    def _make_requests(self) -> Iterator[Request]:
        """Yield each request. When this generator resumes, that request has ended and is `self.request`."""
        params = self.template.params
        prompt = self.template.tokens.copy()
        for (position,) in np.argwhere(prompt == UNKNOWN_LANGUAGE):
            only_languages = dict.fromkeys(self.transcriber.language_ids.values(), _LANGUAGE_BIAS)
            detection = SamplingParams(max_new_tokens=1, logit_bias=only_languages)
            yield self._make_request(self.windows[0], prompt[position - 1 : position], detection, readout=None)
            prompt[position] = self.request.tokens[-1]
        self.knows_language = True

        bias = self.transcriber.bans | dict(params.logit_bias)
        first_token_params = replace(
            params, max_new_tokens=min(params.max_new_tokens, 1), logit_bias=bias | self.transcriber.first_token_bans
        )
        readout = self.template.readout
        for index, window in enumerate(self.windows):
            yield self._make_request(window, prompt, first_token_params, readout)
            if readout:
                readout = replace(readout, prompt_start=None)  # the prompt is scored once

            if params.max_new_tokens > 1 and self._finish_type() != "stop":
                self.earlier_ids += super().output(0)
                rest_params = replace(
                    params,
                    max_new_tokens=params.max_new_tokens - 1,
                    min_new_tokens=max(params.min_new_tokens - 1, 0),
                    logit_bias=bias,
                )
                yield self._make_request(window, self.request.tokens, rest_params, readout)

            has_stopped = self._finish_type() == "stop"
            if not has_stopped:
                self.was_cut = True
            if index + 1 < len(self.windows):
                self.earlier_ids += super().output(0)
                if has_stopped:  # the end of a window is not the end of the text, so its stop token is dropped
                    self.earlier_ids.pop()
                    if readout:
                        self.pieces.pop()  # the stop token's logprobs

    def _make_request(
        self, window: Media, tokens: np.ndarray, params: SamplingParams, readout: Readout | None
    ) -> Request:
        """Return the request that decodes one window of the audio from these prompt tokens."""
        return Request(
            tokens=tokens,
            params=params,
            seed=(self.template.seed + len(self.earlier_ids)) % 2**64,
            salt=self.template.salt,
            readout=readout,
            watched=self.template.watched,
            source=with_adapter(window, self.template.lora_weights),
            lora_weights=self.template.lora_weights,
            priority=self.template.priority,
            values={"encoder_lens": window.tokens},
        )

    def _finish_type(self) -> str:
        assert self.request.finish_reason
        return self.request.finish_reason["type"]


def _is_silent(samples: np.ndarray, loudest: float, rate: int) -> bool:
    """Return whether a window is faint and steady. Speech is not steady, however loud the rest of the audio is."""
    peak = np.abs(samples).max()
    if peak > _FAINT_AMPLITUDE * loudest:
        return False
    if peak <= _INAUDIBLE_AMPLITUDE * loudest:
        return True
    frames = np.array_split(samples, max(len(samples) * 20 // rate, 1))  # of 50 ms
    levels = [frame.std() for frame in frames]
    return bool(max(levels) <= _MAX_NOISE_RISE * np.percentile(levels, 10))


def _language_ids(vocabulary: Mapping[str, int]) -> dict[str, int]:
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    tokens = [f"<|{code}|>" for code in LANGUAGES]
    return {token: vocabulary[token] for token in tokens if token in vocabulary}


def _task_ids(vocabulary: Mapping[str, int]) -> dict[str, int]:
    return {task: vocabulary[f"<|{task}|>"] for task in ("transcribe", "translate") if f"<|{task}|>" in vocabulary}


def _forced_ids(settings: Mapping[str, Any]) -> list[int | None]:
    """Return the tokens that `forced_decoder_ids` puts after the start token. None leaves a place to the model."""
    pairs = settings.get("forced_decoder_ids") or []
    try:
        return [token for _, token in sorted(pairs)]
    except (TypeError, ValueError):
        raise InputError(f"forced_decoder_ids must be pairs of a position and a token id, got {pairs!r}") from None
