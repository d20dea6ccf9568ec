"""A prompt's media: decoded and processed on the caller's thread, then placed among its tokens."""

import re
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from hashlib import sha256
from typing import Any

import numpy as np

from tritium.batch.media import Media
from tritium.engine.frontend.prompts import PromptTokenizer
from tritium.errors import InputError, located
from tritium.media.audio import decode_audio
from tritium.media.images import decode_image
from tritium.media.sources import is_file, read_file
from tritium.media.video import Video
from tritium.models.multimodal.processors import Processed

MAX_ITEMS = 512
# Processed inputs are kept until their encoder runs, and for the next question; beyond this they are made anew.
_KEPT_BYTES = 512 << 20

Sources = Mapping[str, Sequence[Any]]  # by modality


class Attachments:
    def __init__(self, processor: Any, encoder: PromptTokenizer) -> None:
        self.processor, self.encoder = processor, encoder
        self.kept: OrderedDict[bytes, tuple[Processed, int]] = OrderedDict()
        self.kept_bytes, self.lock = 0, threading.Lock()

    def forget(self) -> None:
        with self.lock:
            self.kept, self.kept_bytes = OrderedDict(), 0

    def attach(self, prompt: str | list[int], sources: Sources, adds_special: bool) -> tuple[list[int], list[Media]]:
        """The prompt's ids with each placeholder expanded, unless they all are already, and the items in its order."""
        processor, tokenizer = self.processor, self.encoder.tokenizer_for("media")
        if (count := sum(map(len, sources.values()))) > MAX_ITEMS:
            raise InputError(f"the prompt has {count} media items; the limit is {MAX_ITEMS}")
        is_text = isinstance(prompt, str)
        text = prompt if isinstance(prompt, str) else tokenizer.decode(prompt, clean_up_tokenization_spaces=False)
        counts = {each: text.count(tokenizer.decode([processor.token_id(each)])) for each in processor.modalities}
        made: dict[str, list[tuple[Media, str]]] = {each: [] for each in processor.modalities}
        for modality, items in made.items():
            given, found = sources.get(modality, ()), text.count(processor.placeholder(modality))
            if found != len(given) and not 0 < len(given) < counts[modality]:
                raise self._mismatch(modality, found, len(given))
            for i, source in enumerate(given):
                with located(f"{modality} {i}" if len(given) > 1 else f"the {modality}"):
                    items.append(self._item(modality, source))
                if sum(item.tokens for item, _ in items) > self.encoder.max_len:
                    raise InputError(f"{i + 1} of the {modality} items fill the {self.encoder.max_len} tokens that fit")
        totals = {modality: sum(item.tokens for item, _ in items) for modality, items in made.items()}
        if counts != totals:
            prompt = self._expanded(text, made)
        if isinstance(prompt, str):
            prompt = self.encoder.tokenize(prompt, adds_special and is_text)
        for modality, items in made.items():
            places = np.flatnonzero(np.equal(prompt, processor.token_id(modality)))
            if len(places) != totals[modality]:
                raise InputError(f"the prompt has {len(places)} {modality} tokens, and its items {totals[modality]}")
            for (item, _), stop in zip(items, np.cumsum([item.tokens for item, _ in items]), strict=True):
                item.places = places[stop - item.tokens : stop]
        return prompt, sorted((item for items in made.values() for item, _ in items), key=lambda item: item.places[0])

    def sound(self, source: Any) -> np.ndarray:
        return decode_audio(read_file(source, "audio") if is_file(source) else source, self.processor.rate)

    def _mismatch(self, modality: str, found: int, given: int) -> InputError:
        return InputError(
            f"the prompt has {found} {self.processor.placeholder(modality)} placeholder{'s' * (found != 1)} "
            f"for {given} {modality} item{'s' * (given != 1)}; write one for each, or let chat place them"
        )

    def _expanded(self, text: str, made: dict[str, list[tuple[Media, str]]]) -> str:
        for modality, items in made.items():
            if (found := text.count(self.processor.placeholder(modality))) != len(items):
                raise self._mismatch(modality, found, len(items))
        marks = {mark: modality for modality in made for mark in self.processor.replaced(modality)}
        texts = {modality: (text for _, text in items) for modality, items in made.items()}
        return re.sub("|".join(map(re.escape, marks)), lambda found: next(texts[marks[found[0]]]), text)

    def _item(self, modality: str, source: Any) -> tuple[Media, str]:
        content: Any
        if modality == "video":
            digest = (content := Video(source)).digest
        elif modality == "audio":
            digest = sha256(content := self.sound(source)).digest()  # type: ignore[arg-type]
        else:
            content = decode_image(data := read_file(source, modality) if is_file(source) else source)
            digest = sha256(repr(content.size).encode() + content.tobytes()).digest()
        digest, process = sha256(modality.encode() + digest).digest(), getattr(self.processor, modality)
        processed = self._processed(digest, again := partial(process, content))
        if modality == "image" and is_file(source):  # a long queue holds files, which are smaller than their pixels
            again = partial(lambda: process(decode_image(data)))
        tokens = sum(part.tokens for part in processed.parts)
        item = Media(modality, digest, tokens, lambda: self._processed(digest, again).parts)
        item.grid, item.time_step = processed.grid, processed.time_step
        return item, processed.text

    def _processed(self, digest: bytes, process: Callable[[], Processed]) -> Processed:
        with self.lock:
            if digest in self.kept:
                self.kept.move_to_end(digest)
                return self.kept[digest][0]
        processed = process()
        size = sum(each.nbytes for part in processed.parts for each in part.inputs.values())
        with self.lock:
            if digest not in self.kept:
                self.kept[digest], self.kept_bytes = (processed, size), self.kept_bytes + size
            while self.kept_bytes > _KEPT_BYTES and len(self.kept) > 1:
                self.kept_bytes -= self.kept.popitem(last=False)[1][1]
        return processed
