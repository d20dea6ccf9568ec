"""What a model is built for, besides its config."""

from typing import Literal, NamedTuple

from tritium.models.pooling import PoolingConfig

Task = Literal["generate", "embed", "classify"]


class Setup(NamedTuple):
    task: Task
    max_len: int  # tokens of one request
    step_tokens: int
    pooling: PoolingConfig = PoolingConfig()
    lends_embeddings: bool = False  # a draft head on the last pipeline stage reads the embedding table
