"""Whisper's way of decoding, as one job made of several requests that follow each other.

Each window of the sound gets two: its first token, for which more is banned, and the rest. Before them, one request
may find the language. The caches make each of them a single step of prefill.
"""

import math
from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from hashlib import sha256
from typing import Any

import numpy as np

from tritium import values
from tritium.batch.media import Media
from tritium.batch.params import SamplingParams
from tritium.batch.request import Request
from tritium.engine.core.job import Job
from tritium.engine.frontend.media import Attachments
from tritium.errors import InputError, located, unknown_name
from tritium.media.audio import split_at_pauses

UNKNOWN_LANGUAGE = -1
_ENGLISH_ONLY_VOCAB_SIZE = 51864
_FAINT = 10 ** (-50 / 20)  # of the loudest sample
_INAUDIBLE = 10 ** (-80 / 20)  # likewise
_STEADY = 10 ** (10 / 20)  # the most that the level of mere noise rises above its lowest tenth


def _is_silent(samples: np.ndarray, loudest: float, rate: int) -> bool:
    """Return whether a window is faint and steady. Speech is not steady, however loud the rest of the sound is."""
    peak = np.abs(samples).max()
    if peak > _FAINT * loudest:
        return False
    if peak <= _INAUDIBLE * loudest:
        return True
    frames = np.array_split(samples, max(len(samples) * 20 // rate, 1))  # of 50 ms
    levels = [frame.std() for frame in frames]
    return bool(max(levels) <= _STEADY * np.percentile(levels, 10))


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


class Transcriber:
    """What a checkpoint's generation config says of prompts and banned tokens.

    Older generation configs lack the ids of the control tokens, which then come from the tokenizer.
    """

    def __init__(self, attachments: Attachments, settings: Mapping[str, Any]) -> None:
        self.attachments = attachments
        self.encoder = attachments.encoder
        vocabulary = self.encoder.tokenizer.get_vocab()
        self.start = settings["decoder_start_token_id"]
        self.previous_text = settings.get("prev_sot_token_id") or vocabulary.get("<|startofprev|>")
        self.no_timestamps = settings.get("no_timestamps_token_id") or vocabulary.get("<|notimestamps|>")
        self.tasks = settings.get("task_to_id") or _task_ids(vocabulary)
        self.languages = settings.get("lang_to_id") or _language_ids(vocabulary)
        forced = _forced_ids(settings)
        if self._is_english_only(settings, forced):
            self.languages = {}

        self.default_language = settings.get("language")
        self.default_task = settings.get("task")
        self.forced_language: int | None = None
        if not self.default_language and not self.default_task:  # as in transformers, these overrule the older field
            self.default_task = next((task for task, token in self.tasks.items() if token in forced), None)
            if forced and forced[0] not in (self.no_timestamps, *self.tasks.values()):
                self.forced_language = forced[0]
        self.banned, self.banned_first = (
            dict.fromkeys(settings.get(name) or (), -math.inf) for name in ("suppress_tokens", "begin_suppress_tokens")
        )

    def _is_english_only(self, settings: Mapping[str, Any], forced: Sequence[int | None]) -> bool:
        """The tokenizers of English-only models have the languages' tokens too, so they do not tell."""
        if settings.get("is_multilingual") is not None:
            return not settings["is_multilingual"]
        if settings.get("lang_to_id"):
            return False
        return settings.get("vocab_size") == _ENGLISH_ONLY_VOCAB_SIZE or list(forced) == [self.no_timestamps]

    def windows(self, sources: Mapping[str, Any]) -> list[Media]:
        if {modality: len(items) for modality, items in sources.items()} != {"audio": 1}:
            raise InputError("this model transcribes: give each prompt one sound, in audio_data, and no other media")
        processor = self.attachments.processor
        with located("the audio"):
            pieces = split_at_pauses(
                self.attachments.sound(sources["audio"][0]), processor.most_samples, processor.rate
            )
        # Whisper hears words in silence, and any language.
        loudest = max(np.abs(piece).max() for piece in pieces)
        pieces = [piece for piece in pieces if not _is_silent(piece, loudest, processor.rate)] or pieces[:1]

        def item(samples: Any) -> Media:
            tokens = processor.config.max_source_positions
            return Media("audio", sha256(samples).digest(), tokens, lambda: processor.audio(samples).parts)

        return list(map(item, pieces))

    def prompt(self, text: Any, ids: Any, language: Any, task: Any) -> list[int]:
        """A prompt with the start token is used as it is. Any other is what was said before the sound."""
        if ids is None:
            text = values.text("prompt", "" if text is None else text).strip()
            ids = self.encoder.tokenize(text if not text or text.startswith("<|") else f" {text}", False)
        ids = values.token_ids("input_ids", ids, self.encoder.vocab_size)
        if self.start in ids:
            if language is not None or task is not None:
                raise InputError("a prompt with Whisper's start token sets the language and task itself")
            return ids
        if ids and self.previous_text is None:
            raise InputError("this model has no <|startofprev|> token, so it takes no text that came before the sound")
        before = [self.previous_text, *ids[1 - self.encoder.max_len // 2 :]] if ids else []
        plain = [] if self.no_timestamps is None else [self.no_timestamps]
        if not self.languages:
            if language not in (None, "en", "english") or task not in (None, "transcribe"):
                raise InputError("this model only transcribes English")
            return [*before, self.start, *plain]
        task = values.text("task", task or self.default_task or "transcribe")
        if task not in self.tasks:
            raise unknown_name("task", task, self.tasks)
        return [*before, self.start, self._language(language or self.default_language), self.tasks[task], *plain]

    def _language(self, name: Any) -> int:
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        if name is None:
            return UNKNOWN_LANGUAGE if self.forced_language is None else self.forced_language
        name = values.text("language", name).lower().strip("<|>")
        if (token := f"<|{TO_LANGUAGE_CODE.get(name, name)}|>") not in self.languages:
            raise unknown_name("language", name, [*TO_LANGUAGE_CODE, *(each.strip("<|>") for each in self.languages)])
        return self.languages[token]


class Transcription(Job):
    def __init__(self, transcriber: Transcriber, windows: Sequence[Media], whole: Request, *args: Any) -> None:
        super().__init__(whole, *args)
        self.transcriber, self.windows = transcriber, windows
        self.earlier: list[int] = []  # the output of the requests that have ended
        self.is_heard = self.was_cut = False
        self.rounds = self._rounds(whole)
        self.request = next(self.rounds)

    def output(self, start: int) -> list[int]:
        own = super().output(max(start - len(self.earlier), 0)) if self.is_heard else []
        return self.earlier[start:] + own

    @property
    def cached_tokens(self) -> int:
        return 0

    def go_on(self) -> bool:
        reason = self.request.finish_reason or {}
        if reason["type"] == "abort" or self.cut_text is not None:
            return False
        if (request := next(self.rounds, None)) is None:
            if self.was_cut:
                self.request.finish_reason = {"type": "length", "length": self.params.max_new_tokens}
            return False
        self.request, self.kept_pieces = request, len(self.pieces)
        return True

    def _rounds(self, whole: Request) -> Generator[Request, None, None]:
        transcriber, params, prompt = self.transcriber, whole.params, whole.tokens.copy()

        def request(window: Media, tokens: np.ndarray, own: SamplingParams, readout: Any) -> Request:
            seed, source = (whole.seed + len(self.earlier)) % 2**64, replace(window)
            lengths = {"encoder_lens": window.tokens}
            return Request(tokens, own, seed, {}, whole.salt, readout, whole.watched, source=source, values=lengths)

        for (place,) in np.argwhere(prompt == UNKNOWN_LANGUAGE):
            only = SamplingParams(max_new_tokens=1, logit_bias=dict.fromkeys(transcriber.languages.values(), 1000.0))
            yield request(self.windows[0], prompt[place - 1 : place], only, None)
            prompt[place] = self.request.tokens[-1]
        self.is_heard, readout, bias = True, whole.readout, transcriber.banned | dict(params.logit_bias)
        for i, window in enumerate(self.windows):
            most, least = params.max_new_tokens, params.min_new_tokens
            first = replace(params, max_new_tokens=min(most, 1), logit_bias=bias | transcriber.banned_first)
            yield request(window, prompt, first, readout)
            readout = readout and replace(readout, prompt_start=None)
            if most > 1 and not self._has_stopped():
                self.earlier += super().output(0)
                rest = replace(params, max_new_tokens=most - 1, min_new_tokens=max(least - 1, 0), logit_bias=bias)
                yield request(window, self.request.tokens, rest, readout)
            self.was_cut |= not self._has_stopped()
            if i + 1 < len(self.windows):  # the end of a window is not the end of the text
                own = super().output(0)
                self.earlier += own[:-1] if self._has_stopped() else own
                if self._has_stopped() and readout:
                    self.pieces.pop()

    def _has_stopped(self) -> bool:
        return (self.request.finish_reason or {})["type"] == "stop"
