"""A prompt's token ids, from text, a conversation or the ids themselves."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from reprlib import repr as brief
from typing import Any

from tritium import values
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
        # A chat template writes the special tokens itself.
        is_chat = messages is not None
        text = self._render(messages, chat_template_kwargs) if is_chat else values.text("prompt", prompt)
        tokenizer = self.tokenizer_for("a text prompt")
        with self.lock:
            ids = tokenizer.encode(self._bounded(text), add_special_tokens=not is_chat, verbose=False) if text else []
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

    def _render(self, messages: Any, template_kwargs: Any) -> str:
        tokenizer = self.tokenizer_for("chat")
        if not tokenizer.chat_template:
            raise InputError("this model has no chat template; give it a plain prompt")
        if not isinstance(messages, list | tuple) or not messages:
            raise InputError(f"messages must be a list with at least one message, got {brief(messages)}")
        messages = [_message(f"messages[{i}]", message) for i, message in enumerate(messages)]
        with reading("the messages with the model's chat template"):
            settings = {"add_generation_prompt": True, **(template_kwargs or {}), "tokenize": False}
            return tokenizer.apply_chat_template(messages, **settings)


def _message(place: str, message: Any) -> dict[str, Any]:
    """The message with its content as one string, whether it came as one or as OpenAI's text parts."""
    if not isinstance(message, Mapping):
        raise InputError(f"{place} must be a dict with `role` and `content`, got {brief(message)}")
    values.text(f"{place}.role", message.get("role"))
    content = message.get("content")
    if isinstance(content, list):
        if not all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
            raise InputError(f"{place}.content may only have parts of type 'text', got {brief(content)}")
        content = "".join(values.text(f"{place}.content's text", part.get("text")) for part in content)
    elif content is None and "tool_calls" in message:
        content = ""
    return {**message, "content": values.text(f"{place}.content", content)}
