"""Turns a text or a conversation into token ids, within the limits on a prompt's size."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import Any

from tritium import values
from tritium.engine.frontend.prompt.chat_template import ChatTemplate
from tritium.engine.frontend.prompt.control_tokens import ControlTokens, is_escaped, unescape
from tritium.engine.frontend.prompt.conversation import split_messages
from tritium.engine.frontend.prompt.long_texts import LONG_TEXT, LongTexts
from tritium.errors import InputError, PromptTooLongError
from tritium.models.loading.files import reading
from tritium.models.pooling import PoolingConfig

# Text with more characters than this for each token that a request may have is refused without being tokenized.
MAX_CHARACTERS_PER_TOKEN = 64
# Text with no more than this for each is likely to fit, so it is tokenized without being counted first.
_USUAL_CHARACTERS_PER_TOKEN = 6
# The variables of a chat template that hold data, as its messages do.
_DATA_VARIABLES = ("tools", "documents")
_MAX_TEMPLATES = 8  # a caller of `Engine` may give each request its own


@dataclass(frozen=True)
class PromptTokenizer:
    """Wraps a transformers tokenizer, so that any thread may use it and no prompt can make it work for long."""

    tokenizer: Any  # None if the engine has none
    vocab_size: int
    max_len: int  # the tokens that a request may have
    truncates: bool = False  # whether a longer text is cut, and not refused
    lock: threading.Lock = field(default_factory=threading.Lock)

    @cached_property
    def control_tokens(self) -> ControlTokens:
        """The tokens that only the chat template may write."""
        return ControlTokens(self.tokenizer)

    @cached_property
    def long_texts(self) -> LongTexts:
        """The tokenizer for long texts, which does not hold up short ones."""
        return LongTexts(self.tokenizer_for("a text prompt"), self.lock)

    def encode(
        self, prompt: Any = None, messages: Any = None, input_ids: Any = None, chat_template_kwargs: Any = None
    ) -> list[int]:
        """Return the token ids of a prompt without media, which is given in one of three forms."""
        if input_ids is not None:
            return values.token_ids("input_ids", input_ids, self.vocab_size)
        if messages is None:
            return self.tokenize(values.text("prompt", prompt), adds_special=True)
        messages, media = split_messages(messages, {}, {}, as_parts=False)
        if media:
            raise InputError(f"only text can go here, and the messages have {' and '.join(media)}")
        return self.tokenize(self.render(messages, chat_template_kwargs), adds_special=False)

    def tokenize(self, text: str, adds_special: bool) -> list[int]:
        """Return the token ids of a text. With `adds_special`, the tokenizer adds tokens such as BOS."""
        tokenizer = self.tokenizer_for("a text prompt")
        has_escapes = is_escaped(text)
        text = self._limit_characters(text)
        if has_escapes:
            ids = self.control_tokens.encode(text)
        elif len(text) > LONG_TEXT:
            ids = self.long_texts.encode(text, adds_special)
        elif text:
            with self.lock:
                ids = tokenizer.encode(text, add_special_tokens=adds_special, verbose=False)
        else:
            ids = []
        return values.token_ids("the prompt's token ids", ids, self.vocab_size)

    def fitting(self, text: str) -> str:
        """Return a text that may fit. One with far more tokens is refused or cut, without being tokenized whole."""
        text = self._limit_characters(text)
        if len(text) <= max(LONG_TEXT, _USUAL_CHARACTERS_PER_TOKEN * self.max_len):
            return text
        # Twice the limit is far more than counting in pieces can be off by.
        beginning = self.long_texts.beginning_with(unescape(text), 2 * self.max_len)
        if beginning is None:
            return text
        if not self.truncates:
            raise self._too_long(text)
        return text if is_escaped(text) else beginning

    def encode_texts(self, prompt: Any, pair: Any, pooling: PoolingConfig) -> tuple[list[int], list[int]]:
        """Return the ids and token types of a text or a pair to encode. If it is cut, its last special token stays."""
        tokenizer = self.tokenizer_for("a text prompt")
        texts = [pooling.prompt + values.text("prompt", prompt)]
        if pair is not None:
            texts.append(values.text("text_pair", pair))
        if pooling.lower_case:
            texts = [text.lower() for text in texts]
        texts = [self.fitting(text) for text in texts]

        settings: dict[str, Any] = {"return_token_type_ids": True, "return_attention_mask": False, "verbose": False}
        if self.truncates:
            settings |= {"truncation": True, "max_length": self.max_len}
        batches = [[text] for text in texts]
        with self.lock:  # truncation is a setting of the tokenizer
            spells_separator = pair is not None and self._spells_separator(texts)
            if spells_separator:
                settings |= {"return_special_tokens_mask": True, "split_special_tokens": True}
            encoded = tokenizer(*batches, **settings)

        ids = encoded["input_ids"][0]
        has_types = "token_type_ids" in tokenizer.model_input_names
        types = encoded["token_type_ids"][0] if has_types else [0] * len(ids)
        if spells_separator:
            return self._spell_out(ids, types, encoded["special_tokens_mask"][0])
        return ids, types

    @cached_property
    def _separators(self) -> list[str]:
        """The special tokens that the tokenizer puts around and between the texts of a pair."""
        return self.tokenizer.convert_ids_to_tokens(self.tokenizer([""], [""])["input_ids"][0])

    def _spells_separator(self, texts: list[str]) -> bool:
        return any(separator in text for separator in self._separators for text in texts)

    def _spell_out(self, ids: list[int], types: list[int], is_separator: list[int]) -> tuple[list[int], list[int]]:
        """Return a pair's ids and token types with no special tokens but those that the tokenizer put in."""
        new_ids: list[int] = []
        new_types: list[int] = []
        for token_id, token_type, stays in zip(ids, types, is_separator, strict=True):
            spelling = [token_id] if stays else self.control_tokens.as_text(token_id)
            new_ids += spelling
            new_types += [token_type] * len(spelling)
        return new_ids, new_types

    def _limit_characters(self, text: str) -> str:
        """Refuse or cut a text with more characters than any text that fits."""
        max_characters = MAX_CHARACTERS_PER_TOKEN * self.max_len
        if len(text) > max_characters and not self.truncates:
            raise self._too_long(text)
        return text[:max_characters]

    def _too_long(self, text: str) -> InputError:
        message = f"the prompt has {len(text)} characters, too many for the {self.max_len} tokens that fit"
        return PromptTooLongError(message, 2 * self.max_len, self.max_len)

    def tokenizer_for(self, feature: str) -> Any:
        """Return the transformers tokenizer, or refuse the feature that needs it if there is none."""
        if self.tokenizer is None:
            raise InputError(f"{feature} needs a tokenizer, and the model has none or skip_tokenizer_init is on")
        return self.tokenizer

    def render(
        self, messages: list[dict[str, Any]], template_kwargs: Any, template: Any = None, keeps_media: bool = False
    ) -> str:
        """Return a conversation's prompt for `tokenize`, with the control tokens that its messages spell escaped.

        `template` is a processor's, which wins over the tokenizer's. With `keeps_media`, the messages place their
        media by placeholders, which stay tokens.
        """
        with reading("the messages with the model's chat template"):
            variables = dict(template_kwargs or {})
            chat_template = self.chat_template(variables.pop("chat_template", None) or template)
            messages, variables = chat_template.parse(messages, variables)
            text = chat_template.render_parsed(messages, variables)
        self._limit_characters(text)  # a prompt that is far too long is refused before it is searched
        with reading("the messages with the model's chat template"):
            data = {name: variables[name] for name in _DATA_VARIABLES if name in variables}
            escaped_messages, escaped_data = self.control_tokens.escape(messages, data, chat_template.text, keeps_media)
            if escaped_messages == messages and escaped_data == data:
                return text
            escaped_text = chat_template.render_parsed(escaped_messages, variables | escaped_data)
        return text if self.control_tokens.changes_nothing(text, escaped_text) else escaped_text

    def chat_template(self, source: Any = None) -> ChatTemplate:
        """Return the chat template with this source, or the tokenizer's own."""
        tokenizer = self.tokenizer_for("chat")
        if not (source or tokenizer.chat_template):
            raise InputError("this model has no chat template; give it a plain prompt")
        return self._chat_templates(source["default"] if isinstance(source, dict) else source)

    @cached_property
    def _chat_templates(self) -> Callable[[str | None], ChatTemplate]:
        """The templates that were last used, by their source, so that each is probed once."""
        return lru_cache(_MAX_TEMPLATES)(partial(ChatTemplate, self.tokenizer))
