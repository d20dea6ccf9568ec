"""What a request to generate begins with: its tokens, and the embeddings, media or encoder input that go with them."""

from collections.abc import Sequence
from dataclasses import replace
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
from tritium.engine.frontend.conversation import count_media_parts, split_messages
from tritium.engine.frontend.media import Attachments
from tritium.engine.frontend.prompts import PromptTokenizer
from tritium.engine.frontend.transcription import Transcriber
from tritium.errors import InputError
from tritium.models.choice import Choice
from tritium.models.loading.checkpoint import reading
from tritium.models.model import Model


class Beginning(NamedTuple):
    tokens: np.ndarray
    inputs: dict[str, Tensor]
    media: Sequence[Media] = ()
    source: Media | None = None
    windows: Sequence[Media] = ()  # of a sound to transcribe


class InputReader:
    def __init__(self, choice: Choice, model: Model, encoder: PromptTokenizer, template_file: str | None) -> None:
        checkpoint, kind = choice.checkpoint, getattr(choice.family, "processor", None)
        self.encoder, self.embeds = encoder, next((each for each in model.inputs if each.name == "input_embeds"), None)
        self.attachments: Attachments | None = None
        self.no_media = f"{checkpoint.architecture} takes only text"
        self.no_media += " through transformers' code" * (choice.origin == "transformers")
        if kind and model.task == "generate":
            try:
                encoder.tokenizer_for("media")
                self.attachments = Attachments(kind(checkpoint, choice.config, encoder.max_len), encoder)
            except InputError as error:  # text can still run
                self.no_media = str(error)
        self.processor = self.attachments.processor if self.attachments else None
        self.template = self.processor.chat_template if self.processor else None
        self.takes_parts = bool(self.template)
        if template_file:
            with reading(f"the chat template {template_file}"):
                self.template = Path(template_file).expanduser().read_text("utf-8-sig")
        self.source_len = model.longest_source(choice.config)
        self.transcribes, self.transcriber = bool(self.source_len and kind), None
        if self.source_len:
            settings = checkpoint.generation_settings(choice.config)
            start = settings.get("decoder_start_token_id")
            self.start_id = settings["pad_token_id"] if start is None else start
            self.transcriber = Transcriber(self.attachments, settings) if self.attachments else None

    @property
    def has_chat_template(self) -> bool:
        return not self.transcribes and bool(self.template or getattr(self.encoder.tokenizer, "chat_template", None))

    def forget_media(self) -> None:
        if self.attachments:
            self.attachments.forget()

    def render_chat(self, messages: Any, variables: Any) -> str:
        return self.encoder.render(split_messages(messages, {}, {}, self.takes_parts)[0], variables, self.template)

    def read(self, arguments: Arguments, must_fit: bool = False) -> Beginning:
        """Read a request's prompt. With `must_fit`, a text that is far too long to run is not tokenized whole."""
        if self.source_len:
            return self._transcription(arguments) if self.transcribes else self._source_text(arguments)
        return self._prompt(arguments, must_fit) if arguments.input_embeds is None else self._embeddings(arguments)

    def _prompt(self, arguments: Arguments, must_fit: bool) -> Beginning:
        sources, processor, is_chat = arguments.media, self.processor, arguments.messages is not None
        marks = {each: processor.placeholder(each) for each in processor.modalities} if processor else {}
        if is_chat:
            messages, sources = split_messages(arguments.messages, sources, marks, self.takes_parts)
        for modality in sources.keys() - marks.keys():
            why = f"this model takes {' and '.join(marks)}" if marks else self.no_media
            raise InputError(f"got {modality}, but {why}")
        prompt: str | list[int]
        if is_chat:
            # Items that no content part stands for are placed by placeholders in the text.
            keeps_media = sum(map(len, sources.values())) > count_media_parts(messages)
            prompt = self.encoder.render(messages, arguments.chat_template_kwargs, self.template, keeps_media)
        elif arguments.input_ids is not None:
            prompt = values.token_ids("input_ids", arguments.input_ids, self.encoder.vocab_size)
        else:
            prompt = values.text("prompt", arguments.prompt)
        if must_fit and isinstance(prompt, str):
            prompt = self.encoder.fitting(prompt)
        media: list[Media] = []
        if self.attachments and (sources or (isinstance(prompt, str) and any(m in prompt for m in marks.values()))):
            prompt, media = self.attachments.attach(prompt, sources, adds_special=not is_chat)
        elif isinstance(prompt, str):
            prompt = self.encoder.tokenize(prompt, adds_special=not is_chat)
        return Beginning(np.array(prompt, np.int32), {}, media)

    def _embeddings(self, arguments: Arguments) -> Beginning:
        if self.embeds is None:
            raise InputError("input_embeds needs a native model file whose layers do not read token ids")
        if arguments.media:
            raise InputError("input_embeds has no placeholders, so it cannot go with media")
        given, (name, shape, dtype, *_) = arguments.input_embeds, self.embeds
        try:
            embeds = (given if isinstance(given, Tensor) else torch.from_numpy(np.array(given))).detach()
            embeds = embeds.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"input_embeds must be a matrix of numbers: {error}") from None
        if embeds.shape[1:] != shape:
            raise InputError(f"input_embeds must have shape [tokens, {shape[0]}], got {list(embeds.shape)}")
        if not embeds.isfinite().all():
            raise InputError(f"input_embeds must be finite in {dtype}")
        return Beginning(np.full(len(embeds), SUPPLIED, np.int32), {name: embeds})

    def _source_text(self, arguments: Arguments) -> Beginning:
        """An encoder-decoder's prompt is what its encoder reads."""
        if arguments.media or arguments.input_embeds is not None or arguments.logprob_start_len != -1:
            raise InputError("this model's encoder takes only text or input_ids, and gives no logprobs for them")
        reader = replace(self.encoder, max_len=self.source_len)
        ids = reader.encode(arguments.prompt, arguments.messages, arguments.input_ids, arguments.chat_template_kwargs)
        if len(ids) > self.source_len and reader.truncates:
            ids = ids[: self.source_len - 1] + ids[-1:]
        if not 0 < len(ids) <= self.source_len:
            raise InputError(f"the prompt has {len(ids)} tokens, and the encoder takes 1 to {self.source_len}")
        parts = [Part({"input_ids": torch.tensor([ids])}, len(ids), len(ids))]
        source = Media("text", sha256(repr(ids).encode()).digest(), len(ids), lambda: parts)
        return Beginning(np.array([self.start_id], np.int32), {}, source=source)

    def _transcription(self, arguments: Arguments) -> Beginning:
        if self.transcriber is None:
            raise InputError(self.no_media)
        if arguments.messages is not None or arguments.input_embeds is not None or arguments.return_hidden_states:
            raise InputError("a transcription takes no messages or input_embeds, and gives no hidden states")
        given: Any = arguments.sampling_params or {}
        ids = self.transcriber.prompt(arguments.prompt, arguments.input_ids, given.get("language"), given.get("task"))
        return Beginning(np.array(ids, np.int32), {}, windows=self.transcriber.windows(arguments.media))
