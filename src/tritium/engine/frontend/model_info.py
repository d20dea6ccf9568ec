"""The facts about a loaded model that its callers need, as plain values."""

from typing import NamedTuple


class ModelInfo(NamedTuple):
    """A loaded model's task, its modalities and its limits on a request's size."""

    task: str  # generate, embed or classify
    max_len: int  # tokens in a prompt and its output together
    vocab_size: int
    modalities: tuple[str, ...]  # which of image, video and audio it takes
    transcribes: bool
    has_chat_template: bool
