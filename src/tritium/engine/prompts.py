"""A prompt's token ids, from text, a conversation or the ids themselves."""

import threading
from dataclasses import dataclass, field
from typing import Any

from tritium import values
from tritium.engine.messages import split_messages
from tritium.errors import InputError
from tritium.models.checkpoint import reading
from tritium.models.pooling import PoolingConfig

# Text with more characters than this for each token that a request may have is refused without being tokenized.
MAX_CHARACTERS_PER_TOKEN = 64


@dataclass(frozen=True)
class Encoder:
    tokenizer: Any
    vocab_size: int
    max_len: int
    truncates: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)

    def encode(
        self, prompt: Any = None, messages: Any = None, input_ids: Any = None, chat_template_kwargs: Any = None
    ) -> list[int]:
        if input_ids is not None:
            return values.token_ids("input_ids", input_ids, self.vocab_size)
        if messages is None:
            return self.tokenize(values.text("prompt", prompt), adds_special=True)
        messages, media = split_messages(messages, {}, {}, as_parts=False)
        if media:
            raise InputError(f"only text can go here, and the messages have {' and '.join(media)}")
        return self.tokenize(self.render(messages, chat_template_kwargs), adds_special=False)

    def tokenize(self, text: str, adds_special: bool) -> list[int]:
        """A chat template writes the special tokens itself."""
        tokenizer = self.tokenizer_for("a text prompt")
        with self.lock:
            ids = tokenizer.encode(self._bounded(text), add_special_tokens=adds_special, verbose=False) if text else []
        return values.token_ids("the prompt's token ids", ids, self.vocab_size)

    def encode_texts(self, prompt: Any, pair: Any, pooling: PoolingConfig) -> tuple[list[int], list[int]]:
        """The ids and token types of a text or a pair. If it is cut, its closing special token stays."""
        tokenizer = self.tokenizer_for("a text prompt")
        texts = [
            pooling.prompt + values.text("prompt", prompt),
            *([] if pair is None else [values.text("text_pair", pair)]),
        ]
        texts = [self._bounded(text.lower() if pooling.lower_case else text) for text in texts]
        cut = {"truncation": True, "max_length": self.max_len} if self.truncates else {}
        with self.lock:  # truncation is a setting of the tokenizer
            found = tokenizer(
                *([text] for text in texts),
                return_token_type_ids=True,
                return_attention_mask=False,
                verbose=False,
                **cut,
            )
        has_types = "token_type_ids" in tokenizer.model_input_names
        return found["input_ids"][0], found["token_type_ids"][0] if has_types else [0] * len(found["input_ids"][0])

    def _bounded(self, text: str) -> str:
        if len(text) > (most := MAX_CHARACTERS_PER_TOKEN * self.max_len) and not self.truncates:
            raise InputError(f"the prompt has {len(text)} characters, too many for the {self.max_len} tokens that fit")
        return text[:most]

    def tokenizer_for(self, feature: str) -> Any:
        if self.tokenizer is None:
            raise InputError(f"{feature} needs a tokenizer, and the model has none or skip_tokenizer_init is on")
        return self.tokenizer

    def render(self, messages: list[dict[str, Any]], template_kwargs: Any, template: Any = None) -> str:
        """`template` is a processor's, which wins over the tokenizer's."""
        tokenizer = self.tokenizer_for("chat")
        if not (template or tokenizer.chat_template):
            raise InputError("this model has no chat template; give it a plain prompt")
        with reading("the messages with the model's chat template"):
            template = template["default"] if isinstance(template, dict) else template
            settings = {"add_generation_prompt": True, "chat_template": template, **(template_kwargs or {})}
            return tokenizer.apply_chat_template(messages, **settings | {"tokenize": False})
