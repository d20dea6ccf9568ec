"""What lives on the device between steps: a permanent row for each running request, and the argument buffers."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritium.batch.limits import Draft, Limits
from tritium.errors import InputError
from tritium.kernels.runtime.language import cdiv
from tritium.kernels.sampling.op import SETTINGS_WIDTH
from tritium.kernels.step.mrope import SPAN_WORDS

# Kernels are specialised on whether pointers and strides are multiples of 16.
_ALIGNMENT = 16


def aligned(count: int) -> int:
    return cdiv(count, _ALIGNMENT) * _ALIGNMENT


class Tables:
    """The small tables are views of one arena of 32-bit words, so one list of (address, value) patches any of them."""

    def __init__(self, limits: Limits, device: torch.device, values: Sequence[str] = ()) -> None:
        rows = limits.rows
        shapes = [
            (rows, aligned(limits.max_len + 1)),
            (limits.groups, rows, aligned(limits.row_pages)),
            (rows,),
            (rows,),
            (rows, SETTINGS_WIDTH),
            (rows, SETTINGS_WIDTH),
            (rows, limits.spans, SPAN_WORDS),
            (rows,),
            *[(rows,)] * len(values),
        ]
        sizes = [aligned(prod(shape)) for shape in shapes]
        if sum(sizes) >= 2**31:
            raise InputError(
                f"max_running_requests={rows} times a context of {limits.max_len} tokens is past the limit of 2**31; "
                "lower it or context_length"
            )
        # Nothing is read before it is written, and on a CPU what is never written takes no memory.
        self.arena = torch.empty(sum(sizes), dtype=torch.int32, device=device)
        views = (part[: prod(shape)].view(shape) for part, shape in zip(self.arena.split(sizes), shapes, strict=True))
        self.tokens, self.page_ids, self.lengths, self.mrope_deltas, self.ints, floats, *others = views
        for group in limits.recurrent:  # its columns without a page must not look like padding
            self.page_ids[group].zero_()
        self.spans, self.span_counts = others[:2]
        self.values = dict(zip(values, others[2:], strict=True))
        self.floats = floats.view(torch.float32)
        self.history = torch.empty(rows, limits.vocab_size, dtype=torch.int32, device=device)
        self.bias = torch.empty(rows, limits.vocab_size, dtype=torch.float32, device=device)


class TokenInput(NamedTuple):
    """A declared buffer: a value for each token that some requests supply with their prompt."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    pad: float = 0
    below: int | None = None  # the bound of an integer


class Shape(NamedTuple):
    """A step's padded size, which is also its graph's key."""

    tokens: int
    requests: int
    uniform: bool  # one token a request
    draft: Draft | None = None  # the drafts that each request verifies
    in_phases: bool = False  # they are proposed and accepted outside its graph, so that grammar masks fit in between


class Step(NamedTuple):
    """Views of the static buffers that kernels read. The first eight are what `lower` fills, in its order."""

    input_ids: Tensor  # [tokens]
    positions: Tensor  # [3, tokens]
    slots: Tensor  # [groups, tokens]
    query_starts: Tensor  # [requests + 1]
    seq_lens: Tensor  # [requests]
    rows: Tensor
    logit_tokens: Tensor
    logit_rows: Tensor
    page_ids: Tensor  # [groups, table rows, pages]
    inputs: dict[str, Tensor]  # [tokens, ...] or [requests] for each declared buffer
    uniform: bool
    ahead: Tensor | None = None  # [tokens]: the later tokens of the same media span
    tree: Tensor | None = None  # [tokens, nodes]: the mask of a tree of drafts
    offset: int = 0  # where its tokens begin, if it is a part of a step
    tokens: Tensor | None = None  # [table rows, context]: the table, which has every token but drafts
    nodes: Tensor | None = None  # [requests, nodes]: the ids of a step's drafts and of those before them, but the root
    hints: tuple[Any, ...] = ()  # for each cache group, what it made of the lengths on the host, if any group did
    # The tokens of each attention group. None means that all have as many, the only form that graphs hold.
    group_tokens: tuple[int, ...] | None = None
    num_micro_batches: int = 1  # that its layers run as
    micro_batch: int = 0  # which of them it is, once it has been cut


class Buffers:
    def __init__(self, limits: Limits, tables: Tables, declared: Sequence[TokenInput]) -> None:
        tokens, device = aligned(limits.step_tokens), tables.arena.device

        def ints(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=device)

        self.per_token = ints(tokens), ints(3, tokens), ints(limits.groups, tokens)
        self.query_starts, self.per_request = ints(limits.rows + 1), [ints(limits.rows) for _ in range(4)]
        self.tokens, self.page_ids, self.ahead = tables.tokens, tables.page_ids, ints(tokens) if limits.spans else None
        self.inputs = {
            each.name: torch.full((tokens, *each.shape), each.pad, dtype=each.dtype, device=device) for each in declared
        }

    def step(self, shape: Shape) -> Step:
        input_ids, positions, slots = (buffer[..., : shape.tokens] for buffer in self.per_token)
        seq_lens, rows, logit_tokens, logit_rows = (buffer[: shape.requests] for buffer in self.per_request)
        return Step(
            input_ids, positions, slots, self.query_starts[: shape.requests + 1], seq_lens, rows, logit_tokens,
            logit_rows, self.page_ids, {name: buffer[: shape.tokens] for name, buffer in self.inputs.items()},
            shape.uniform, None if self.ahead is None else self.ahead[: shape.tokens], tokens=self.tokens,
        )  # fmt: skip
