"""The C++ kernels that come before and after a step's layers: lowering, row gather and sampling.

With them, a decode step's native graph runs from the packet to the tokens without Python. They serve every dtype, so
they run in whichever library is loaded.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tritium.kernels.native.arguments import optional_rows_of
from tritium.kernels.native.library import any_dtype, call, empty, recording
from tritium.kernels.native.ops import implements
from tritium.kernels.sampling.op import SETTINGS_WIDTH, sample
from tritium.kernels.step.gather import gather_rows
from tritium.kernels.step.lowering import lower, patch_tables

# By a 16-bit table's dtype, how it becomes float32, as step.h numbers the ways.
_UNCHANGED = 0
_WIDENINGS = {torch.bfloat16: 1, torch.float16: 2}
assert SETTINGS_WIDTH == 8, "sampling.h has a struct for each table of settings"


def zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return a tensor of zeros that a native graph fills again without a return to Python."""
    out = empty(*shape, dtype=dtype)
    call("fill_zeros", any_dtype(), 0, (out,), (out.nbytes,))
    return out


@implements(patch_tables)
def _patch_tables(arena: Tensor, patches: Tensor, counts: Tensor) -> None:
    call("patch_tables", any_dtype(), 0, (arena, patches, counts), ())


@implements(lower)
def _lower(
    counts: Tensor, entries: Tensor, tokens: Tensor, page_ids: Tensor, lengths: Tensor, mrope_deltas: Tensor,
    input_ids: Tensor, positions: Tensor, slots: Tensor,
    query_starts: Tensor, seq_lens: Tensor, rows: Tensor, logit_tokens: Tensor, logit_rows: Tensor, page_size: int,
) -> None:  # fmt: skip
    inputs = (counts, entries, tokens, page_ids, lengths, mrope_deltas)
    outputs = (input_ids, positions, slots, query_starts, seq_lens, rows, logit_tokens, logit_rows)
    sizes = (len(input_ids), len(rows), len(slots), page_size)
    strides = (tokens.stride(0), page_ids.stride(0), page_ids.stride(1), positions.stride(0), slots.stride(0))
    call("lower", any_dtype(), 0, (*inputs, *outputs), (*sizes, *strides))


@implements(gather_rows)
def _gather_rows(table: Tensor, index: Tensor, supplied: Tensor | None) -> Tensor:
    """Copy the rows, and widen those of a 16-bit table if the supplied ones are float32. Other cases go to torch."""
    dtype = table.dtype if supplied is None else supplied.dtype
    widens = dtype == torch.float32 and table.dtype in _WIDENINGS
    has_plain_rows = table.ndim == 2 and table.stride(1) == 1 and (widens or dtype == table.dtype)
    is_plain_index = index.ndim == 1 and index.dtype == torch.int32 and len(index) > 0
    if not has_plain_rows or not is_plain_index or (supplied is not None and supplied.shape[:-1] != index.shape):
        return gather_rows(table, index, supplied)

    num_rows, width = table.shape
    if not recording.get():  # a graph cannot raise, so there the kernel gives NaN
        lowest, highest = map(int, index.aminmax())
        if highest >= num_rows or (lowest < 0 and supplied is None):
            raise IndexError(f"indices from {lowest} to {highest} are out of range for a table of {num_rows} rows")
    out = empty(len(index), width, dtype=dtype)
    tensors = (table, index.contiguous(), optional_rows_of(supplied, width, dtype), out)
    sizes = (len(index), num_rows, table.stride(0) * table.itemsize, width * dtype.itemsize)
    widening = _WIDENINGS[table.dtype] if widens else _UNCHANGED
    call("gather_rows", any_dtype(), out.numel(), tensors, (*sizes, widening))
    return out


@implements(sample)
def _sample(
    logits: Tensor, rows: Tensor, lengths: Tensor, tokens: Tensor, ints: Tensor, floats: Tensor,
    history: Tensor, bias: Tensor,
) -> Tensor:  # fmt: skip
    """Sample from logits in bfloat16 or float32. Those of any other dtype are converted first."""
    requests, vocab = logits.shape
    if requests != len(rows) or vocab != history.shape[1]:  # a head of another width than its config says
        return sample.implementations["torch"].function(logits, rows, lengths, tokens, ints, floats, history, bias)
    is_bfloat16 = logits.dtype == torch.bfloat16
    logits = (logits if is_bfloat16 else logits.float()).contiguous()
    rows = rows.contiguous()
    sampled = empty(requests, dtype=torch.int32)
    tensors = (logits, rows, lengths, tokens, ints, floats, history, bias, sampled)
    call("sample", any_dtype(), 4 * logits.numel(), tensors, (requests, vocab, tokens.stride(0), is_bfloat16))
    return sampled
