"""One sequence to generate, and the plan that runs some of them for a step."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from tritium.batch.limits import Draft
from tritium.batch.media import Media
from tritium.batch.params import SamplingParams
from tritium.batch.tables import Shape
from tritium.kernels.step.mrope import DELTA
from tritium.messaging import Local

# The token id of a prompt position whose embedding the user or an encoder supplied.
SUPPLIED = -1
# The name of the declared buffer that holds the slot of each request's LoRA adapter, counted from 1.
ADAPTER = "adapter"


@dataclass(frozen=True)
class Readout:
    """What a request wants from the model besides its tokens."""

    logprobs: bool = False
    prompt_start: int | None = None  # the first prompt token whose logprob is wanted
    top_k: int = 0
    token_ids: tuple[int, ...] = ()
    hidden_states: bool = False
    outputs: tuple[str, ...] = ()  # the model's declared outputs, at every position
    pooled: bool = False
    processed: bool = False  # output logprobs come after bias, penalties, a grammar's mask and temperature

    @property
    def first_position(self) -> int | None:
        """The first prompt position that must be computed even if it is cached."""
        if self.hidden_states or self.outputs:
            return 0
        return None if self.prompt_start is None else max(self.prompt_start - 1, 0)


class LoRAWeights(NamedTuple):
    """Weights that some requests add to the model's, as an adapter does. They lie on the host."""

    digest: bytes
    weights: dict[str, Any]


@dataclass(eq=False)
class Request:
    tokens: np.ndarray  # the prompt, then the output as of the last update
    params: SamplingParams
    seed: int = 0
    inputs: dict[str, Tensor] = field(default_factory=dict)  # declared buffers' values, one for each prompt token
    salt: str | None = None
    readout: Readout | None = None
    watched: Local[bool] = False  # wants an update for every token, not only the last
    media: Sequence[Media] = ()  # in the prompt's order
    source: Media | None = None  # what an encoder-decoder's encoder reads
    spans: np.ndarray | None = None  # the media's `span_table`, if the model needs it
    values: dict[str, int] = field(default_factory=dict)  # of the declared buffers that have one for each request
    lora_weights: Local[LoRAWeights | None] = None
    guide: Local[Any] = None  # its place in its grammar
    switch_offset: int = 0  # where its angles begin in the rotary table
    group: Local[object] = field(default_factory=object)  # the same for all of one call, which waits for rows as one
    prompt_len: int = field(init=False)

    cached_tokens: Local[int | None] = None  # fixed when first admitted
    cached_source: Local[int | None] = None  # likewise, of its source's tokens
    finish_reason: Local[dict[str, Any] | None] = None
    row: Local[int | None] = None
    shares_pages: Local[bool] = True
    takes_drafts: Local[bool] = True
    tally: Local[np.ndarray | None] = None  # its row of `DraftLengthPolicy.tallies`, as of when it last left one
    page_keys: Local[list[bytes]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.prompt_len = len(self.tokens)
        self.start_reading()

    def start_reading(self) -> None:
        first = self.readout.first_position if self.readout else None
        # Prompt positions from here on are wanted and have not been in a step yet.
        self.unread_from = self.prompt_len if first is None else first

    @property
    def mrope_delta(self) -> int:
        """What its positions are ahead of its tokens' indices, after its last media item."""
        return 0 if self.spans is None else int(self.spans[-1, DELTA])

    @property
    def items(self) -> Sequence[Media]:
        """All that needs an encoder."""
        return [self.source] if self.source else self.media

    @property
    def reusable_len(self) -> int:
        """How many leading tokens may come from a cache. The last one is always computed, for its logits."""
        return min(len(self.tokens) - 1, self.unread_from if self.unread_from < self.prompt_len else len(self.tokens))


class Span(NamedTuple):
    """The positions that one entry of a plan covers, for a request with declared inputs, media or a readout."""

    request: Local[Request]  # a rank has it from the request's admission
    entry: int
    start: int
    stop: int
    unread_from: int  # as it stood before this step


class Admission(NamedTuple):
    """A request that takes over a table row."""

    row: int
    request: Request
    tokens: np.ndarray
    length: int  # tokens that it finds in the cache
    source_slots: np.ndarray | None = None  # for the last of its source's tokens, which the cache lacks


class PageWrites(NamedTuple):
    """New entries of one group's page table."""

    rows: np.ndarray
    columns: np.ndarray
    page_ids: np.ndarray


@dataclass(frozen=True)
class Plan:
    """One step. It is a snapshot: nothing in it changes while the step is in flight."""

    rows: np.ndarray  # [entries]
    query_lens: np.ndarray
    draft_lens: np.ndarray  # the most draft tokens that the entry can have accepted; 0 if it has none
    logit_lens: np.ndarray  # 1 where the entry samples, 0 for a chunk that leaves some of its prompt
    seq_lens: np.ndarray  # after this step
    admissions: list[Admission]
    page_writes: list[list[PageWrites]]  # by cache group
    spans: list[Span]
    guided: np.ndarray  # the entries that sample under a grammar's mask, after the step's other sampling
    draft: Draft | None = None  # the shape of the drafts, if any entry has some
    token_writes: PageWrites | None = None  # (rows, positions, tokens) that were sampled on another device
    size: Shape | None = None  # what it is padded to before any bucket, so that it matches other ranks' steps
    is_eager: bool = False  # it runs at exactly that size, outside graphs and compiled layers
    part: tuple[int, int] = (1, 1)  # it runs the first's share of the layers, of so many; the last part samples
    group_tokens: tuple[int, ...] | None = None  # see `Step.group_tokens`. It needs `is_eager`
    num_micro_batches: int = 1  # 2 for two-batch overlap, which needs `is_eager`
    loads: Sequence[tuple[int, LoRAWeights]] = ()  # lora_slots that take these slots on the device, before the step

    @property
    def tokens(self) -> int:
        num_tokens = int(self.query_lens.sum())
        if self.draft:
            num_tokens += int(np.count_nonzero(self.draft_lens)) * (self.draft.nodes - 1)
        return num_tokens

    @property
    def query_starts(self) -> np.ndarray:
        return self.query_lens.cumsum() - self.query_lens
