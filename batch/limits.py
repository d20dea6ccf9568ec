"""The sizes that an engine fixes at start, and from which every table and buffer follows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Limits:
    rows: int  # requests that run at once
    max_len: int  # tokens of one request, prompt and output together
    chunk: int  # prompt tokens in one step
    page_size: int
    vocab_size: int
    windows: tuple[int, ...] = (0,)  # for each cache group, the keys that a query sees; 0 is all
    whole_prompts: bool = False  # a prompt runs in one step, and nothing of it is reused
    switch_len: int = 0  # a longer sequence has other keys and values from its first token on

    @property
    def groups(self) -> int:
        return len(self.windows)

    @property
    def step_tokens(self) -> int:
        return self.chunk + self.rows

    @property
    def admitted_tokens(self) -> int:
        """Tokens that the requests admitted in one step may bring, cached ones included. It bounds the packet."""
        return min(max(self.max_len, 1 << 18), self.rows * self.max_len)

    def within(self, num_pages: Sequence[int]) -> "Limits":
        """With no more context than these pools can serve. A pool that holds one window serves any."""
        holds = (
            pages * self.page_size
            for pages, window in zip(num_pages, self.windows, strict=True)
            if not window or self.whole_prompts or (pages - 1) * self.page_size < window - 1
        )
        max_len = min([self.max_len, *holds])
        return replace(self, max_len=max_len, chunk=min(self.chunk, self.rows * max_len))
