"""The device's state between steps: a permanent row for each running request, and the kernels' argument buffers.

Both are allocated once, so a CUDA graph can hold their addresses. A model may ask for further inputs by name, such as
`input_embeds`; these are its *declared buffers*.
"""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritium.batch.limits import DraftShape, Limits
from tritium.errors import InputError
from tritium.kernels.runtime.language import cdiv
from tritium.kernels.sampling.op import SETTINGS_WIDTH
from tritium.kernels.step.mrope import SPAN_WORDS

# Kernels are specialised on whether pointers and strides are multiples of 16.
_ALIGNMENT = 16


def aligned(count: int) -> int:
    """Round a number of elements up, so that what follows them is aligned."""
    return cdiv(count, _ALIGNMENT) * _ALIGNMENT


class Tables:
    """The state of every running request, with one row for each.

    All but `history` and `bias` are views of one `arena` of 32-bit words. So a single list of (address, value) pairs
    can change any of them.
    """

    def __init__(self, limits: Limits, device: torch.device, values: Sequence[str] = ()) -> None:
        """`values` names the model's declared buffers that hold one integer for each request."""
        num_rows = limits.rows
        shapes = {
            "tokens": (num_rows, aligned(limits.max_len + 1)),
            "page_ids": (limits.groups, num_rows, aligned(limits.row_pages)),
            "lengths": (num_rows,),
            "mrope_deltas": (num_rows,),
            "ints": (num_rows, SETTINGS_WIDTH),
            "floats": (num_rows, SETTINGS_WIDTH),
            "spans": (num_rows, limits.spans, SPAN_WORDS),
            "span_counts": (num_rows,),
            **{f"values.{name}": (num_rows,) for name in values},
        }
        sizes = [aligned(prod(shape)) for shape in shapes.values()]
        if sum(sizes) >= 2**31:
            raise InputError(
                f"max_running_requests={num_rows} times a context of {limits.max_len} tokens is past the limit of "
                "2**31; lower it or context_length"
            )

        # Nothing is read before it is written, and on a CPU what is never written takes no memory.
        self.arena = torch.empty(sum(sizes), dtype=torch.int32, device=device)
        views = {}
        for (name, shape), words in zip(shapes.items(), self.arena.split(sizes), strict=True):
            views[name] = words[: prod(shape)].view(shape)

        self.tokens = views["tokens"]  # the prompt and the output
        self.page_ids = views["page_ids"]  # the page table of each cache group
        self.lengths = views["lengths"]  # the tokens in the KV cache
        self.mrope_deltas = views["mrope_deltas"]  # a token's M-RoPE position minus its index
        self.ints = views["ints"]  # sampling parameters; kernels/sampling/op.py names the columns
        self.floats = views["floats"].view(torch.float32)
        self.spans = views["spans"]  # where each prompt's runs of media tokens lie; see `span_table`
        self.span_counts = views["span_counts"]
        self.values = {name: views[f"values.{name}"] for name in values}
        for group in limits.recurrent:  # its columns without a page must not look like padding
            self.page_ids[group].zero_()

        # Only the rows of requests with penalties, a logit bias or `min_new_tokens` are ever written.
        self.history = torch.empty(num_rows, limits.vocab_size, dtype=torch.int32, device=device)
        self.bias = torch.empty(num_rows, limits.vocab_size, dtype=torch.float32, device=device)


class TokenInput(NamedTuple):
    """A declared buffer: a model's input with a value for each token, which some requests supply with their prompt."""

    name: str
    shape: tuple[int, ...]  # of one token's value
    dtype: torch.dtype
    pad: float = 0  # the value of a token for which none is supplied
    below: int | None = None  # an integer value must be less than this


class Shape(NamedTuple):
    """A step's padded size, which is also the key of its graph."""

    tokens: int
    requests: int
    uniform: bool  # every request has one token, as in decode. Otherwise the step is *ragged*
    draft: DraftShape | None = None  # the drafts that each request verifies
    in_phases: bool = False  # they are proposed and accepted outside its graph, so that grammar masks fit in between


class Step(NamedTuple):
    """The description of one forward pass that a model gets, as views of static buffers.

    The op `lower` fills the first eight. Both tokens and requests include padding, which has slot -1 and length 0.

    This is SGLang's `ForwardBatch`. A *slot* is one token's place in the KV cache, as in vLLM's `slot_mapping`.
    """

    input_ids: Tensor  # [tokens]
    positions: Tensor  # [3, tokens]: M-RoPE's three axes, which are equal for text
    slots: Tensor  # [cache groups, tokens]: where each token's keys and values go
    query_starts: Tensor  # [requests + 1]: where each request's tokens begin
    seq_lens: Tensor  # [requests]: with this step's tokens
    rows: Tensor  # [requests]: the table rows
    logit_tokens: Tensor  # [requests]: the place of each request's last token
    logit_rows: Tensor  # [requests]: the table row if the request samples, else -1
    page_ids: Tensor  # [cache groups, table rows, pages]
    inputs: dict[str, Tensor]  # [tokens, ...] or [requests] for each declared buffer
    uniform: bool  # every request has one token
    ahead: Tensor | None = None  # [tokens]: how many later tokens belong to the same image or other media item
    tree: Tensor | None = None  # [tokens, nodes]: attention's mask for a tree of drafts
    offset: int = 0  # where its tokens begin, if it is a micro-batch of a larger step
    tokens: Tensor | None = None  # [table rows, context]: the table, which has every token but draft tokens
    nodes: Tensor | None = None  # [requests, nodes]: the tokens of a draft's nodes, up to this step's last
    hints: tuple[Any, ...] = ()  # a `CacheGroup.hint` for each cache group, if any has one
    # The tokens of each attention group. None means that all have as many, the only form that graphs hold.
    group_tokens: tuple[int, ...] | None = None
    num_micro_batches: int = 1  # how many micro-batches its layers run as
    micro_batch: int = 0  # which of them it is, once it has been cut


class Buffers:
    """The static buffers of which a `Step` is a view, at their largest size. `Step` explains each."""

    def __init__(self, limits: Limits, tables: Tables, declared: Sequence[TokenInput]) -> None:
        max_tokens = aligned(limits.step_tokens)
        device = tables.arena.device

        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=device)

        self.tables = tables
        self.input_ids = zeros(max_tokens)
        self.positions = zeros(3, max_tokens)
        self.slots = zeros(limits.groups, max_tokens)
        self.ahead = zeros(max_tokens) if limits.spans else None
        self.query_starts = zeros(limits.rows + 1)
        self.seq_lens = zeros(limits.rows)
        self.rows = zeros(limits.rows)
        self.logit_tokens = zeros(limits.rows)
        self.logit_rows = zeros(limits.rows)
        self.inputs = {
            spec.name: torch.full((max_tokens, *spec.shape), spec.pad, dtype=spec.dtype, device=device)
            for spec in declared
        }

    def step(self, shape: Shape) -> Step:
        """Return views of the buffers at this size."""
        num_tokens = shape.tokens
        num_requests = shape.requests
        return Step(
            input_ids=self.input_ids[:num_tokens],
            positions=self.positions[:, :num_tokens],
            slots=self.slots[:, :num_tokens],
            query_starts=self.query_starts[: num_requests + 1],
            seq_lens=self.seq_lens[:num_requests],
            rows=self.rows[:num_requests],
            logit_tokens=self.logit_tokens[:num_requests],
            logit_rows=self.logit_rows[:num_requests],
            page_ids=self.tables.page_ids,
            inputs={name: buffer[:num_tokens] for name, buffer in self.inputs.items()},
            uniform=shape.uniform,
            ahead=None if self.ahead is None else self.ahead[:num_tokens],
            tokens=self.tables.tokens,
        )
