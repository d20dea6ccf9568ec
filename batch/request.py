"""The two records that pass between the parts of an engine: a `Request` to generate, and the `Plan` of a step.

Both are sent to other processes. A field that is marked `Local` stays behind.

A *declared buffer* is an extra input or output that a model asks for by name, such as `input_embeds`. An *adapter slot*
is a place on the device for one LoRA adapter. A *KV slot* is one token's place in a page.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from tritium.batch.limits import DraftShape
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
    """The outputs that a request asks for besides its tokens: logprobs, hidden states, an embedding and the like."""

    logprobs: bool = False
    prompt_start: int | None = None  # the first prompt token whose logprob is wanted
    top_k: int = 0  # the logprobs of so many likeliest tokens, at each position
    token_ids: tuple[int, ...] = ()  # and those of these tokens
    hidden_states: bool = False
    outputs: tuple[str, ...] = ()  # the names of declared outputs, such as `routed_experts`, at every position
    pooled: bool = False  # the prompt's embedding or class scores
    processed: bool = False  # output logprobs come after bias, penalties, a grammar's mask and temperature

    @property
    def first_position(self) -> int | None:
        """The first prompt position that must be computed even if it is in the prefix cache, if there is one."""
        if self.hidden_states or self.outputs:
            return 0
        if self.prompt_start is None:
            return None
        return max(self.prompt_start - 1, 0)  # a token's logprob comes from the position before it


class LoRAWeights(NamedTuple):
    """The weights of a LoRA adapter, in host memory."""

    digest: bytes
    weights: dict[str, Any]


@dataclass(eq=False)
class Request:
    """One sequence to generate, as the scheduler sees it: token ids and parameters, with no text."""

    # What the frontend sets.
    tokens: np.ndarray  # the prompt, then the output as of the last update
    params: SamplingParams
    seed: int = 0
    inputs: dict[str, Tensor] = field(default_factory=dict)  # by declared buffer, a value for each prompt token
    salt: str | None = None  # requests share cached pages only if their salts are equal
    readout: Readout | None = None
    watched: Local[bool] = False  # it wants an update for every token, to stream or to look for stop strings
    media: Sequence[Media] = ()  # its images, videos and audio, in the prompt's order
    source: Media | None = None  # what an encoder-decoder's encoder reads
    spans: np.ndarray | None = None  # where its media tokens lie (`span_table`), if the model needs to know
    values: dict[str, int] = field(default_factory=dict)  # for the declared buffers with one value for each request
    lora_weights: Local[LoRAWeights | None] = None
    grammar_matcher: Local[Any] = None  # its `GrammarMatcher`, if it has a grammar
    switch_offset: int = 0  # where its angles begin in the rotary table: 0 until it passes LongRoPE's threshold
    priority: int = 0  # the higher goes first
    group: Local[object] = field(default_factory=object)  # the same for all requests of one call; see `WaitingQueue`
    arrived_at: float | None = None  # by `time.perf_counter`, if its waits are to be measured and have not been
    prompt_len: int = field(init=False)

    # What the scheduler keeps.
    cached_tokens: Local[int | None] = None  # the length of the prefix hit when it was first admitted
    cached_source: Local[int | None] = None  # the same for the encoder's tokens
    finish_reason: Local[dict[str, Any] | None] = None
    row: Local[int | None] = None  # its table row, while it runs
    shares_pages: Local[bool] = True  # false on a second try after an overflow, which bypasses the prefix cache
    takes_drafts: Local[bool] = True  # false on a second try after an overflow in a step with drafts
    tally: Local[np.ndarray | None] = None  # its counts of drafted and accepted tokens; see `draft_length.totals`
    page_keys: Local[list[bytes]] = field(default_factory=list)  # the prefix cache's keys, as far as computed
    page_scope: Local[bytes] = b""  # a prefix that makes its keys private; see batch/cache/tiers/private.py

    def __post_init__(self) -> None:
        self.prompt_len = len(self.tokens)
        self.start_reading()

    def start_reading(self) -> None:
        """Set `unread_from`, the first position that the readout wants and that no step has computed yet."""
        first_position = self.readout.first_position if self.readout else None
        self.unread_from = self.prompt_len if first_position is None else first_position

    @property
    def mrope_delta(self) -> int:
        """By how much its M-RoPE positions are ahead of its tokens' indices, after its last media item."""
        return 0 if self.spans is None else int(self.spans[-1, DELTA])

    @property
    def items(self) -> Sequence[Media]:
        """Everything in the request that needs an encoder."""
        return [self.source] if self.source else self.media

    @property
    def reusable_len(self) -> int:
        """How many leading tokens may come from the prefix cache. The last is always computed, for its logits."""
        max_len = len(self.tokens) - 1
        if self.unread_from < self.prompt_len:
            return min(max_len, self.unread_from)
        return max_len


class Span(NamedTuple):
    """The range of token positions that one request runs in a step.

    Only a request with extra inputs, media or a readout has one. It is unrelated to `Request.spans`, the media runs.
    """

    request: Local[Request]  # a rank has it from the request's admission
    entry: int
    start: int
    stop: int
    unread_from: int  # the request's, as it stood before this step


class Admission(NamedTuple):
    """A request that takes over a table row in this step."""

    row: int
    request: Request
    tokens: np.ndarray  # the request's, at this moment
    length: int  # how many of them are in the prefix cache
    source_slots: np.ndarray | None = None  # the KV slots to fill for those encoder tokens that were not cached


class PageWrites(NamedTuple):
    """New entries of one cache group's page table. All three are [entries]."""

    rows: np.ndarray
    columns: np.ndarray
    page_ids: np.ndarray


@dataclass(frozen=True)
class Plan:
    """One step's batch. It has an *entry* for each row that runs: the decoding rows first, then prompt chunks.

    A plan is a snapshot: nothing in it changes while the step is in flight. If only some of its entries have draft
    tokens, it is split into two plans before it reaches the runner; see batch/speculative/passes.py.
    """

    # These five are [entries].
    rows: np.ndarray  # the table row
    query_lens: np.ndarray  # 1 for a decoding row, else the length of its chunk
    draft_lens: np.ndarray  # the most draft tokens that the entry can have accepted; 0 if it has none
    logit_lens: np.ndarray  # 1 if the entry samples, 0 for a chunk that leaves some of its prompt
    seq_lens: np.ndarray  # after this step, at most: draft tokens count until they are known to be rejected

    admissions: list[Admission]
    page_writes: list[list[PageWrites]]  # by cache group
    spans: list[Span]
    grammar_entries: np.ndarray  # the entries that sample under a grammar's mask
    draft: DraftShape | None = None  # the shape of the drafts, if any entry has some

    # What planners and stages add after the scheduler.
    token_writes: PageWrites | None = None  # (rows, positions, tokens) that were sampled on another device
    size: Shape | None = None  # what it is padded to before any bucket, so that it matches other ranks' steps
    is_eager: bool = False  # it runs at exactly that size, outside graphs and compiled layers
    part: tuple[int, int] = (1, 1)  # (i, n): it runs the i-th of n shares of the layers. Only the last part samples
    group_tokens: tuple[int, ...] | None = None  # see `Step.group_tokens`. It needs `is_eager`
    num_micro_batches: int = 1  # 2 for two-batch overlap, which needs `is_eager`
    loads: Sequence[tuple[int, LoRAWeights]] = ()  # (slot, adapter) to copy to the device before the step

    @property
    def tokens(self) -> int:
        """The number of tokens that the target model runs, before padding."""
        num_tokens = int(self.query_lens.sum())
        if self.draft:
            num_tokens += int(np.count_nonzero(self.draft_lens)) * (self.draft.nodes - 1)
        return num_tokens

    @property
    def query_starts(self) -> np.ndarray:
        """Where each entry's tokens begin in a step without drafts."""
        return self.query_lens.cumsum() - self.query_lens
