"""The sizes that an engine fixes at start, and from which every table and buffer follows."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    rows: int  # requests that run at once
    max_len: int  # tokens of one request, prompt and output together
    chunk: int  # prompt tokens in one step
    page_size: int
    vocab_size: int
    groups: int = 1

    @property
    def step_tokens(self) -> int:
        return self.chunk + self.rows

    @property
    def admitted_tokens(self) -> int:
        """Tokens that the requests admitted in one step may bring, cached ones included. It bounds the packet."""
        return min(max(self.max_len, 1 << 18), self.rows * self.max_len)
