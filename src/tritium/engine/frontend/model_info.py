"""The facts about a loaded model that its callers need, as plain values."""

from typing import NamedTuple


class ModelInfo(NamedTuple):
    """What a loaded model can do, and how large a request may be."""

    task: str  # generate, embed or classify
    max_len: int  # tokens in a prompt and its output together
    vocab_size: int
    modalities: tuple[str, ...]  # those of image, video and audio that it takes
    transcribes: bool
    has_chat_template: bool
