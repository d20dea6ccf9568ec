"""Reads the prompt of a request to generate: its tokens, and the embeddings, media or encoder input beside them.

A *declared input* is a tensor that a model takes besides token ids, such as `input_embeds`.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tritium import values
from tritium.batch.media import Media, Part
from tritium.batch.request import SUPPLIED
from tritium.engine.frontend.arguments import Arguments
from tritium.engine.frontend.model_facts import ModelFacts
from tritium.engine.frontend.prompt.conversation import count_media_parts, split_messages
from tritium.engine.frontend.prompt.media import MediaLoader, MediaSources
from tritium.engine.frontend.prompt.tokenizer import PromptTokenizer
from tritium.engine.frontend.prompt.transcription import Transcriber
from tritium.errors import InputError, PromptTooLongError
from tritium.models.choice import ModelChoice
from tritium.models.loading.files import reading


class PromptInputs(NamedTuple):
    """Everything that the model reads before it generates."""

    tokens: np.ndarray  # the decoder's prompt
    token_inputs: dict[str, Tensor]  # [tokens, ...] for each extra input of the model, such as `input_embeds`
    media: Sequence[Media] = ()
    encoder_input: Media | None = None  # the text that an encoder-decoder's encoder reads
    audio_windows: Sequence[Media] = ()  # the segments of the audio to transcribe


class InputReader:
    """Reads prompts in the way that one model needs: as a decoder, a text encoder-decoder, or Whisper."""

    def __init__(
        self, choice: ModelChoice, model: ModelFacts, tokenizer: PromptTokenizer, template_file: str | None
    ) -> None:
        self.tokenizer = tokenizer
        self._embeds_input = None if model.reads_token_ids else model.inputs.get("input_embeds")

        self.media_loader: MediaLoader | None = None
        self._why_no_media = f"{choice.checkpoint.architecture} takes only text"
        if choice.origin == "transformers":
            self._why_no_media += " through transformers' code"
        if choice.family.losses.images:
            self._why_no_media += f": {choice.family.losses.images}"
        processor_class = getattr(choice.family, "processor", None)
        if processor_class and model.task == "generate":
            try:
                tokenizer.tokenizer_for("media")
                processor = processor_class(choice.checkpoint, choice.config, tokenizer.max_len)
                self.media_loader = MediaLoader(processor, tokenizer)
            except InputError as error:  # text can still run
                self._why_no_media = str(error)

        self.modalities: tuple[str, ...] = ()
        self.template = None  # a chat template that replaces the tokenizer's
        if self.media_loader:
            self.modalities = self.media_loader.processor.modalities
            self.template = self.media_loader.processor.chat_template
        self._template_takes_parts = bool(self.template)  # a processor's template wants each content as a list
        if template_file:
            with reading(f"the chat template {template_file}"):
                self.template = Path(template_file).expanduser().read_text("utf-8-sig")

        self.max_encoder_len = choice.family.longest_source(choice.config)  # 0 unless the model is an encoder-decoder
        self.transcribes = bool(self.max_encoder_len and processor_class)
        self.transcriber: Transcriber | None = None
        if self.max_encoder_len:
            settings = choice.checkpoint.generation_settings(choice.config)
            start_id = settings.get("decoder_start_token_id")
            self._decoder_start_id = settings["pad_token_id"] if start_id is None else start_id
            if self.media_loader:
                self.transcriber = Transcriber(self.media_loader, settings)

    @property
    def has_chat_template(self) -> bool:
        """Whether the model can take a conversation."""
        if self.transcribes:
            return False
        return bool(self.template or getattr(self.tokenizer.tokenizer, "chat_template", None))

    @cached_property
    def placeholders(self) -> dict[str, str]:
        """The text that stands for a media item in a decoder's prompt, for each modality that the model takes."""
        if not self.media_loader:
            return {}
        return {modality: self.media_loader.processor.placeholder(modality) for modality in self.modalities}

    def forget_media(self) -> None:
        """Empty the cache of preprocessed media."""
        if self.media_loader:
            self.media_loader.forget()

    def render_chat(self, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
        """Return the prompt that the chat template makes of a conversation without media."""
        conversation = split_messages(messages, {}, {}, self._template_takes_parts)
        return self.tokenizer.render(conversation.messages, variables, self.template)

    def read(self, arguments: Arguments, must_fit: bool = False) -> PromptInputs:
        """Read a request's prompt. With `must_fit`, a text that is far too long to run is not tokenized whole."""
        if self.transcribes:
            return self._read_transcription(arguments)
        if self.max_encoder_len:
            return self._read_encoder_text(arguments)
        if arguments.input_embeds is not None:
            return self._read_embeddings(arguments)
        return self._read_tokens(arguments, must_fit)

    def _read_tokens(self, arguments: Arguments, must_fit: bool) -> PromptInputs:
        """Read a decoder's text, conversation or token ids, and its media."""
        prompt, sources = self._prompt_and_media(arguments)
        adds_special = arguments.messages is None  # a chat template writes the special tokens itself
        has_placeholder = False
        if isinstance(prompt, str):
            if must_fit:
                prompt = self.tokenizer.fitting(prompt)
            has_placeholder = any(placeholder in prompt for placeholder in self.placeholders.values())

        media: list[Media] = []
        if self.media_loader and (sources or has_placeholder):
            prompt, media = self.media_loader.attach(prompt, sources, adds_special)
        elif isinstance(prompt, str):
            prompt = self.tokenizer.tokenize(prompt, adds_special)
        return PromptInputs(np.array(prompt, np.int32), {}, media)

    def _prompt_and_media(self, arguments: Arguments) -> tuple[str | list[int], MediaSources]:
        """Return the prompt as text or token ids, and the media that have yet to be loaded."""
        if arguments.messages is not None:
            messages, sources = split_messages(
                arguments.messages, arguments.media, self.placeholders, self._template_takes_parts
            )
            self._check_modalities(sources)
            # Items that no content part stands for are placed by placeholders in the text.
            has_placeholders = sum(map(len, sources.values())) > count_media_parts(messages)
            text = self.tokenizer.render(messages, arguments.chat_template_kwargs, self.template, has_placeholders)
            return text, sources
        sources = arguments.media
        self._check_modalities(sources)
        if arguments.input_ids is not None:
            return values.token_ids("input_ids", arguments.input_ids, self.tokenizer.vocab_size), sources
        return values.text("prompt", arguments.prompt), sources

    def _check_modalities(self, sources: MediaSources) -> None:
        for modality in sources.keys() - self.placeholders.keys():
            why = f"this model takes {' and '.join(self.placeholders)}" if self.placeholders else self._why_no_media
            raise InputError(f"got {modality}, but {why}")

    def _read_embeddings(self, arguments: Arguments) -> PromptInputs:
        """Copy `input_embeds` [tokens, hidden] to the host, in the model's dtype."""
        declared = self._embeds_input
        if declared is None:
            raise InputError("input_embeds needs a native model file whose layers do not read token ids")
        if arguments.media:
            raise InputError("input_embeds has no placeholders, so it cannot go with media")
        embeds = arguments.input_embeds
        dtype = getattr(torch, declared.dtype)
        try:
            if not isinstance(embeds, Tensor):
                embeds = torch.from_numpy(np.array(embeds))
            embeds = embeds.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"input_embeds must be a matrix of numbers: {error}") from None
        if embeds.shape[1:] != declared.shape:
            raise InputError(f"input_embeds must have shape [tokens, {declared.shape[0]}], got {list(embeds.shape)}")
        if not embeds.isfinite().all():
            raise InputError(f"input_embeds must be finite in {dtype}")
        return PromptInputs(np.full(len(embeds), SUPPLIED, np.int32), {"input_embeds": embeds})

    def _read_encoder_text(self, arguments: Arguments) -> PromptInputs:
        """Read the prompt of a model such as T5. It goes to the encoder, and the decoder gets only its start token."""
        if arguments.media or arguments.input_embeds is not None or arguments.logprob_start_len != -1:
            raise InputError("this model's encoder takes only text or input_ids, and gives no logprobs for them")
        max_len = self.max_encoder_len
        tokenizer = replace(self.tokenizer, max_len=max_len)
        ids = tokenizer.encode(
            arguments.prompt, arguments.messages, arguments.input_ids, arguments.chat_template_kwargs
        )
        if len(ids) > max_len and tokenizer.truncates:
            ids = ids[: max_len - 1] + ids[-1:]  # the closing special token stays
        if not 0 < len(ids) <= max_len:
            message = f"the prompt has {len(ids)} tokens, and the encoder takes 1 to {max_len}"
            raise PromptTooLongError(message, len(ids), max_len) if ids else InputError(message)
        parts = [Part({"input_ids": torch.tensor([ids])}, len(ids), len(ids))]
        digest = sha256(repr(ids).encode()).digest()
        encoder_input = Media("text", digest, len(ids), lambda: parts)
        return PromptInputs(np.array([self._decoder_start_id], np.int32), {}, encoder_input=encoder_input)

    def _read_transcription(self, arguments: Arguments) -> PromptInputs:
        """Read Whisper's audio, and make its prompt of control tokens."""
        if self.transcriber is None:
            raise InputError(self._why_no_media)
        if arguments.messages is not None or arguments.input_embeds is not None or arguments.return_hidden_states:
            raise InputError("a transcription takes no messages or input_embeds, and gives no hidden states")
        params = arguments.sampling_params or {}
        ids = self.transcriber.prompt(arguments.prompt, arguments.input_ids, params.get("language"), params.get("task"))
        return PromptInputs(np.array(ids, np.int32), {}, audio_windows=self.transcriber.windows(arguments.media))
