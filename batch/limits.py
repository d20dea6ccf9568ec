"""The sizes that an engine fixes at start, and from which every table and buffer follows.

A *row* is a running request's line in the engine's tables. A *cache group* is a set of layers that share a page table.
A *KV slot* is one token's place in a page. A *span* is a run of consecutive media tokens in a prompt.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tritium.kernels.runtime.language import cdiv

# The most tokens in a pass that verifies drafts. Beyond that even a GPU is bound by arithmetic, and drafts cost as
# much as they save.
DRAFTED_TOKENS = 256
# The longest default context. Every row's tables and the rotary table are made for the context before the KV pool is
# measured, so a context of ten million tokens would take 15 GiB, for requests that hardly a pool could hold.
MAX_DEFAULT_CONTEXT = 2**20


class DraftShape(NamedTuple):
    """The shape of a request's draft: a chain or a tree of draft tokens that grows from its newest token, the root."""

    depth: int  # the most draft tokens that can be accepted
    nodes: int  # the tokens that the target verifies: the draft tokens and the root
    branches: int  # the nodes that the drafter expands at each level; 1 makes a chain

    @property
    def reach(self) -> int:
        """The number of KV slots that the target or the drafter writes, from the root's on."""
        expanded_nodes = 1 + (self.depth - 1) * self.branches
        return max(self.nodes, expanded_nodes)

    @property
    def width(self) -> int:
        """The most tokens of one request in a pass of the target or of the drafter."""
        return max(self.nodes, self.branches)


@dataclass(frozen=True)
class Limits:
    """The sizes of one engine. They come from its options and its model; see engine/worker/models.py."""

    rows: int  # requests that run at once: `max_running_requests`
    max_len: int  # tokens of one request, prompt and output together
    chunk_size: int  # prompt tokens in one step: `chunked_prefill_size`
    page_size: int
    vocab_size: int
    windows: tuple[int, ...] = (0,)  # for each cache group, its sliding window in tokens; 0 is full attention
    chunked: tuple[int, ...] = ()  # the cache groups whose window does not slide, but begins at multiples of its size
    recurrent: tuple[int, ...] = ()  # the cache groups whose pages hold recurrent states
    whole_prompts: bool = False  # a prompt runs in one step and is never cached, as for a model that attends both ways
    switch_len: int = 0  # LongRoPE's threshold: a longer sequence has other keys and values from its first token on
    spans: int = 0  # the runs of media tokens that a row's table holds, if positions or the mask depend on them
    two_way_span: int = 0  # the longest such run whose tokens attend to each other, and which no chunk may cut
    source_len: int = 0  # an encoder-decoder's most encoder tokens. The last cache group holds their keys and values
    draft: DraftShape | None = None  # the largest shape of draft, if the engine speculates
    lookahead: int = 0  # how many later tokens a slot's contents depend on: 1 with an EAGLE head, else 0

    @property
    def groups(self) -> int:
        """The number of cache groups, a draft model's included."""
        return len(self.windows)

    @property
    def growing_groups(self) -> int:
        """The number of cache groups that grow with a request's own tokens: all but that of an encoder's output."""
        return self.groups - 1 if self.source_len else self.groups

    @property
    def row_pages(self) -> int:
        """The most pages that one request has in one cache group."""
        return cdiv(max(self.max_len, self.source_len), self.page_size)

    @property
    def step_tokens(self) -> int:
        """The most tokens in one forward pass."""
        return max(self.chunk_size + self.rows, self.drafted_tokens)

    @property
    def drafted_tokens(self) -> int:
        """The most tokens in a pass that verifies drafts."""
        return min(self.rows * self.draft.width, DRAFTED_TOKENS) if self.draft else 0

    @property
    def admitted_tokens(self) -> int:
        """The most tokens that the requests admitted in one step bring, cached ones included.

        This bounds the size of a step's copy to the device; see batch/lowering.py.
        """
        return min(max(self.max_len, 1 << 18), self.rows * self.max_len)

    def within(self, num_pages: Sequence[int]) -> "Limits":
        """Return the limits with no more context than pools of so many pages, one for each cache group, can serve."""
        max_len = self.max_len
        pages_past_window = 1 + cdiv(self.two_way_span, self.page_size)
        for pool_pages, window in zip(num_pages, self.windows[: self.growing_groups], strict=False):
            # A pool that holds one sliding window serves a request of any length.
            holds_window = (pool_pages - pages_past_window) * self.page_size >= window - 1
            if not (window and holds_window) or self.whole_prompts:
                max_len = min(max_len, pool_pages * self.page_size)
        return replace(self, max_len=max_len, chunk_size=min(self.chunk_size, self.rows * max_len))
