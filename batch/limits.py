"""The sizes that an engine fixes at start, and from which every table and buffer follows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tritium.kernels.runtime.language import cdiv

# The most tokens in a step with drafts. Beyond that, arithmetic bounds even a GPU, and a guess is no longer cheap.
DRAFTED_TOKENS = 256


class Draft(NamedTuple):
    """The guesses that each request of a step has."""

    depth: int  # the most that can be accepted
    nodes: int  # the tokens that the target verifies: the guesses and their root
    branches: int  # the nodes that the drafter expands at each level; 1 makes a chain

    @property
    def reach(self) -> int:
        """The slots that the target or the drafter writes, from the root's on."""
        return max(self.nodes, 1 + (self.depth - 1) * self.branches)

    @property
    def width(self) -> int:
        """The most tokens in one pass of either."""
        return max(self.nodes, self.branches)


@dataclass(frozen=True)
class Limits:
    rows: int  # requests that run at once
    max_len: int  # tokens of one request, prompt and output together
    chunk: int  # prompt tokens in one step
    page_size: int
    vocab_size: int
    windows: tuple[int, ...] = (0,)  # for each cache group, the keys that a query sees; 0 is all
    recurrent: tuple[int, ...] = ()  # the groups whose pages hold states
    whole_prompts: bool = False  # a prompt runs in one step, and nothing of it is reused
    switch_len: int = 0  # a longer sequence has other keys and values from its first token on
    spans: int = 0  # runs of media tokens that a row's table holds, if positions or the mask depend on them
    two_way_span: int = 0  # the longest such run whose tokens see each other, and which no chunk may cut
    source_len: int = 0  # an encoder's most tokens. If it has any, the last group keeps their keys and values
    draft: Draft | None = None  # the largest
    lookahead: int = 0  # the later tokens on which a slot's contents depend, in some group

    @property
    def groups(self) -> int:
        return len(self.windows)

    @property
    def own_groups(self) -> int:
        """Those that grow with a request's own tokens."""
        return len(self.windows) - bool(self.source_len)

    @property
    def row_pages(self) -> int:
        return cdiv(max(self.max_len, self.source_len), self.page_size)

    @property
    def step_tokens(self) -> int:
        return max(self.chunk + self.rows, self.drafted_tokens)

    @property
    def drafted_tokens(self) -> int:
        return min(self.rows * self.draft.width, DRAFTED_TOKENS) if self.draft else 0

    @property
    def admitted_tokens(self) -> int:
        """Tokens that the requests admitted in one step may bring, cached ones included. It bounds the packet."""
        return min(max(self.max_len, 1 << 18), self.rows * self.max_len)

    def within(self, num_pages: Sequence[int]) -> "Limits":
        """With no more context than these pools can serve. A pool that holds one window serves any."""
        beyond = 1 + cdiv(self.two_way_span, self.page_size)
        holds = (
            pages * self.page_size
            for pages, window in zip(num_pages, self.windows[: self.own_groups], strict=False)
            if not window or self.whole_prompts or (pages - beyond) * self.page_size < window - 1
        )
        max_len = min([self.max_len, *holds])
        return replace(self, max_len=max_len, chunk=min(self.chunk, self.rows * max_len))
