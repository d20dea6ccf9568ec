"""Loads a prompt's media: decodes and preprocesses each item on the caller's thread, and places it among the tokens."""

import re
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np

from tritium.batch.media import Media
from tritium.engine.frontend.prompt.tokenizer import PromptTokenizer
from tritium.errors import InputError, located
from tritium.media.audio import decode_audio
from tritium.media.images import decode_image
from tritium.media.sources import is_file, read_file
from tritium.media.video import Video
from tritium.models.multimodal.processors import Processed

MAX_ITEMS = 512
# Preprocessed inputs are cached until their encoder runs, and for the next question. Beyond this they are made anew.
_CACHE_BYTES = 512 << 20

MediaSources = Mapping[str, Sequence[Any]]  # what a user gave for each item, by modality


class LoadedItem(NamedTuple):
    """A media item, and the text that replaces its placeholder."""

    media: Media
    text: str


class ProcessedCache:
    """The encoder inputs of the latest media items, by digest, up to a total size. Any thread may use it."""

    def __init__(self) -> None:
        self.entries: OrderedDict[bytes, Processed] = OrderedDict()
        self.num_bytes = 0
        self.lock = threading.Lock()

    def clear(self) -> None:
        """Drop every entry."""
        with self.lock:
            self.entries.clear()
            self.num_bytes = 0

    def get(self, digest: bytes, process: Callable[[], Processed]) -> Processed:
        """Return the cached inputs of an item, or make them with `process` and cache them."""
        with self.lock:
            if digest in self.entries:
                self.entries.move_to_end(digest)
                return self.entries[digest]
        processed = process()  # this is slow, so it holds no lock
        with self.lock:
            if digest not in self.entries:
                self.entries[digest] = processed
                self.num_bytes += _count_bytes(processed)
            while self.num_bytes > _CACHE_BYTES and len(self.entries) > 1:
                _, oldest = self.entries.popitem(last=False)
                self.num_bytes -= _count_bytes(oldest)
        return processed


class MediaLoader:
    """Loads media with one model's `Processor`."""

    def __init__(self, processor: Any, tokenizer: PromptTokenizer) -> None:
        self.processor = processor
        self.tokenizer = tokenizer
        self.cache = ProcessedCache()

    def forget(self) -> None:
        """Empty the cache of preprocessed inputs."""
        self.cache.clear()

    def attach(
        self, prompt: str | list[int], sources: MediaSources, adds_special: bool
    ) -> tuple[list[int], list[Media]]:
        """Load a prompt's media. Return its token ids with each placeholder expanded, and the items in its order.

        A prompt whose placeholders are all expanded already is left as it is.
        """
        tokenizer = self.tokenizer.tokenizer_for("media")
        num_items = sum(map(len, sources.values()))
        if num_items > MAX_ITEMS:
            raise InputError(f"the prompt has {num_items} media items; the limit is {MAX_ITEMS}")
        if isinstance(prompt, str):
            text = prompt
        else:
            text = tokenizer.decode(prompt, clean_up_tokenization_spaces=False)
            adds_special = False

        loaded: dict[str, list[LoadedItem]] = {}
        is_expanded = True
        for modality in self.processor.modalities:
            modality_sources = sources.get(modality, ())
            num_media_tokens = text.count(tokenizer.decode([self.processor.token_id(modality)]))
            may_be_expanded = 0 < len(modality_sources) < num_media_tokens
            if not may_be_expanded:  # a mismatch is then refused before anything is fetched
                self._check_placeholders(text, modality, len(modality_sources))
            loaded[modality] = self._load_items(modality, modality_sources)
            if num_media_tokens != _count_tokens(loaded[modality]):
                is_expanded = False
            # An item of one token has as many as its placeholder, and only the text around that token tells them apart.
            if num_media_tokens == len(modality_sources) and any(item.text not in text for item in loaded[modality]):
                is_expanded = False

        if not is_expanded:
            prompt = self._expand_placeholders(text, loaded)
        ids = self.tokenizer.tokenize(prompt, adds_special) if isinstance(prompt, str) else prompt
        for modality, items in loaded.items():
            self._assign_positions(ids, modality, items)
        media = [item.media for items in loaded.values() for item in items]
        return ids, sorted(media, key=lambda item: item.places[0])

    def load_audio(self, source: Any) -> np.ndarray:
        """Return the samples of an audio item, in one channel at the model's rate."""
        if is_file(source):
            source = read_file(source, "audio")
        return decode_audio(source, self.processor.sampling_rate)

    def _check_placeholders(self, text: str, modality: str, num_items: int) -> None:
        placeholder = self.processor.placeholder(modality)
        num_placeholders = text.count(placeholder)
        if num_placeholders != num_items:
            placeholders = "placeholder" if num_placeholders == 1 else "placeholders"
            items = "item" if num_items == 1 else "items"
            raise InputError(
                f"the prompt has {num_placeholders} {placeholder} {placeholders} for {num_items} {modality} {items}; "
                "write one for each, or let chat place them"
            )

    def _load_items(self, modality: str, sources: Sequence[Any]) -> list[LoadedItem]:
        """Load the items of one modality, and stop as soon as they cannot fit."""
        max_len = self.tokenizer.max_len
        items = []
        for index, source in enumerate(sources):
            with located(f"{modality} {index}" if len(sources) > 1 else f"the {modality}"):
                items.append(self._load_item(modality, source))
            if _count_tokens(items) > max_len:
                raise InputError(f"{index + 1} of the {modality} items fill the {max_len} tokens that fit")
        return items

    def _load_item(self, modality: str, source: Any) -> LoadedItem:
        """Fetch, decode and preprocess one item."""
        content: Any
        image_file = None
        if modality == "video":
            content = Video(source)
            content_digest = content.digest
        elif modality == "audio":
            content = self.load_audio(source)
            content_digest = sha256(content).digest()
        else:
            image_file = read_file(source, modality) if is_file(source) else None
            content = decode_image(source if image_file is None else image_file)
            content_digest = sha256(repr(content.size).encode() + content.tobytes()).digest()
        digest = sha256(modality.encode() + content_digest).digest()

        process = getattr(self.processor, modality)
        process_again = partial(process, content)  # in case the cache drops it before the encoder runs
        processed = self.cache.get(digest, process_again)
        if image_file is not None:  # a long queue holds files, which are smaller than their pixels
            process_again = partial(_process_image_file, process, image_file)

        num_tokens = sum(part.tokens for part in processed.parts)
        media = Media(modality, digest, num_tokens, lambda: self.cache.get(digest, process_again).parts)
        media.grid = processed.grid
        media.time_step = processed.time_step
        return LoadedItem(media, processed.text)

    def _expand_placeholders(self, text: str, loaded: dict[str, list[LoadedItem]]) -> str:
        """Return the text with each item's tokens in place of its placeholder."""
        modality_of: dict[str, str] = {}
        remaining = {}
        for modality, items in loaded.items():
            self._check_placeholders(text, modality, len(items))
            modality_of |= dict.fromkeys(self.processor.replaced(modality), modality)
            remaining[modality] = iter(items)

        def next_item_text(match: re.Match[str]) -> str:
            return next(remaining[modality_of[match[0]]]).text

        return re.sub("|".join(map(re.escape, modality_of)), next_item_text, text)

    def _assign_positions(self, ids: list[int], modality: str, items: list[LoadedItem]) -> None:
        """Give each item its share of the prompt's positions that hold this modality's token, in order."""
        positions = np.flatnonzero(np.equal(ids, self.processor.token_id(modality)))
        if len(positions) != _count_tokens(items):
            raise InputError(f"the prompt has {len(positions)} {modality} tokens, and its items {_count_tokens(items)}")
        start = 0
        for item in items:
            item.media.places = positions[start : start + item.media.tokens]
            start += item.media.tokens


def _process_image_file(process: Callable[[Any], Processed], image_file: bytes) -> Processed:
    return process(decode_image(image_file))


def _count_tokens(items: list[LoadedItem]) -> int:
    return sum(item.media.tokens for item in items)


def _count_bytes(processed: Processed) -> int:
    return sum(tensor.nbytes for part in processed.parts for tensor in part.inputs.values())
