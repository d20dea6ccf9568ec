"""The engine's settings that a model needs in order to be built, besides its config."""

from typing import Literal, NamedTuple

from tritium.models.pooling import PoolingConfig

Task = Literal["generate", "embed", "classify"]


class ModelSetup(NamedTuple):
    """The task and the sizes for which a model is built."""

    task: Task
    max_len: int  # the most tokens of one request
    step_tokens: int  # the most tokens of one forward pass
    pooling: PoolingConfig = PoolingConfig()
    drafter_reads_embeddings: bool = False  # a draft head on the last pipeline stage reads the embedding table
