"""Mamba-2 and the gated delta rule, as one recurrence whose state is a matrix [value_dim, key_dim] for each head.

For one head and one token:

    dt = softplus(steps + step_bias).clamp(least_step, most_step)
    state = state * exp(-dt * exp(log_rates))
    update = dt * v                              # Mamba-2
    update = sigmoid(betas) * (v - state @ k)    # the gated delta rule
    state = state + torch.outer(update, k)
    out = state @ q

In Kimi Delta Attention, `steps` and `step_bias` have a value for each channel of a key, so each column of the state
has a decay of its own.

In Mamba's own names, q, k and v are C, B and x; `log_rates` is A_log, `step_bias` is dt_bias and `skip` is D. The
reference, `recurrence`, computes the same a chunk of tokens at a time, with matrix products.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tritium.kernels.recurrent.states import SampleBatch, StateLayout, sample_batches
from tritium.kernels.runtime.registry import Cost, Inputs, Key, Sample, dtype_name, op

L2_NORM_EPS = 1e-6  # of the delta rule's normalised queries and keys
_CHUNK = 64
_CHANNEL_CHUNK = 16  # with a decay for each channel, every pair of a chunk's tokens takes key_dim exponentials


class Heads(NamedTuple):
    """The sizes of a recurrence."""

    count: int  # type: ignore[assignment]
    key_heads: int  # each serves an equal number of neighbouring heads
    key_dim: int
    value_dim: int
    delta: bool  # the gated delta rule, not Mamba-2
    channel_decay: bool = False  # the delta rule with a decay for each channel of a key, not one for the head

    @property
    def widths(self) -> list[int]:
        """The widths of a token's queries, keys and values."""
        key_width = self.key_heads * self.key_dim
        return [key_width, key_width, self.count * self.value_dim]

    @property
    def flops(self) -> int:
        """The operations that one token takes."""
        return (7 if self.delta else 5) * self.count * self.key_dim * self.value_dim

    def __str__(self) -> str:
        sizes = f"{self.count}/{self.key_heads}x{self.key_dim}x{self.value_dim}"
        if self.channel_decay:
            return f"{sizes} channel delta"
        return f"{sizes} delta" if self.delta else sizes


def describe_call(
    q: Tensor, k: Tensor, v: Tensor, steps: Tensor, betas: Tensor | None, log_rates: Tensor, step_bias: Tensor,
    skip: Tensor | None, least_step: float, most_step: float, states: Tensor, *layout: Any,
) -> tuple[Heads, StateLayout]:  # fmt: skip
    """Read the sizes and the step's layout from the op's arguments."""
    num_heads, value_dim, key_dim = states.shape[1:]
    channel_decay = steps.shape[1] != num_heads
    heads = Heads(num_heads, k.shape[1] // key_dim, key_dim, value_dim, betas is not None, channel_decay)
    return heads, StateLayout(*layout)


def recurrence_sample(make: Inputs, batch: SampleBatch, heads: Heads) -> Sample:
    """Make inputs in which some heads forget within a few tokens, and some remember past a chunk."""
    states, layout = batch.build(make, (heads.count, heads.value_dim, heads.key_dim), torch.float32)
    q, k, v = make.normal(batch.tokens, sum(heads.widths)).split(heads.widths, 1)
    steps, betas = make.normal(batch.tokens, 2 * heads.count).chunk(2, 1)
    log_rates = make.normal(heads.count, dtype=torch.float32) - 2
    step_bias = make.normal(heads.count, dtype=torch.float32) - 1
    skip = make.normal(heads.count, dtype=torch.float32)
    if heads.channel_decay:
        steps = make.normal(batch.tokens, heads.count * heads.key_dim)
        step_bias = 3 * make.normal(heads.count * heads.key_dim, dtype=torch.float32) - 2
    gates: tuple[Any, ...]
    if heads.delta:
        gates = (steps, betas, log_rates, step_bias, None, 0.0, torch.inf)
    else:
        gates = (steps, None, log_rates, step_bias, skip, 0.05, 1.5)
        q *= 0.5 * heads.key_dim**-0.5
        k *= 0.5 * heads.key_dim**-0.5
    return Sample(f"{batch.kind} {batch.tokens}x{heads}", (q, k, v, *gates, states, *layout))


def _samples(make: Inputs) -> Iterator[Sample]:
    """Yield every kind of step for the first sizes, and decode and ragged steps for the others."""
    if make.full_size:  # Qwen3-Next, Bamba and Falcon-H1
        sizes = [Heads(32, 16, 128, 128, True), Heads(128, 1, 128, 64, False), Heads(32, 2, 256, 128, False)]
    elif make.long:
        sizes = [Heads(1, 1, 16, 8, True)]
        # More requests than are scanned at a time, and padding that is wider than a block.
        yield recurrence_sample(make, SampleBatch("ragged", [2] * 10, [5] * 10, 4), Heads(1, 1, 16, 72, False))
        # More heads to a key head than are prepared at a time.
        yield recurrence_sample(make, SampleBatch("ragged", [5], [9], 4), Heads(18, 1, 16, 8, True))
    else:
        sizes = [Heads(2, 1, 16, 8, True), Heads(2, 2, 12, 16, False)]
    for batch in sample_batches(make):
        yield recurrence_sample(make, batch, sizes[0])
    for heads in sizes[1:]:
        for batch in sample_batches(make)[:2]:
            yield recurrence_sample(make, batch, heads)
    if make.long:  # more channels than are prepared at a time
        yield recurrence_sample(make, SampleBatch("ragged", [5], [9], 4), Heads(1, 1, 72, 72, True, True))
        return
    kimi_linear = Heads(32, 32, 128, 128, True, True) if make.full_size else Heads(2, 2, 12, 8, True, True)
    for batch in sample_batches(make):
        yield recurrence_sample(make, batch, kimi_linear)


def _key(q: Tensor, *args: Any) -> Key:
    heads, layout = describe_call(q, *args)
    return Key.of(f"{dtype_name(q.dtype)} {heads} {layout.kind}", len(q))


def _cost(q: Tensor, k: Tensor, v: Tensor, *args: Any) -> Cost:
    heads, layout = describe_call(q, k, v, *args)
    num_tokens, num_states = layout.traffic()
    state_bytes = 4 * heads.count * heads.value_dim * heads.key_dim
    token_bytes = 2 * (k[0].nbytes + v[0].nbytes)
    if heads.channel_decay:
        token_bytes += heads.count * heads.key_dim * k.element_size()
    return Cost(num_tokens * token_bytes + num_states * state_bytes, num_tokens * heads.flops)


def _realize(make: Inputs, q: Tensor, *args: Any) -> Sample:
    heads, layout = describe_call(q, *args)
    return recurrence_sample(make, SampleBatch.like(make, len(q), layout), heads)


def _fake(q: Tensor, k: Tensor, v: Tensor, *args: Any) -> Tensor:
    path = args[-1]
    return v.new_empty(v.shape[0] if path is None else 0, v.shape[1])


@op(samples=_samples, cost=_cost, mutates=("states",), fake=_fake, key=_key, realize=_realize)
def recurrence(
    q: Tensor, k: Tensor, v: Tensor, steps: Tensor, betas: Tensor | None, log_rates: Tensor, step_bias: Tensor,
    skip: Tensor | None, least_step: float, most_step: float, states: Tensor,
    page_ids: Tensor, rows: Tensor, query_starts: Tensor, seq_lens: Tensor, uniform: bool, page_size: int,
    writes: bool, tree: Tensor | None, path: Tensor | None,
) -> Tensor:  # fmt: skip
    """Run the recurrence at the top of this file over each request's tokens. Padding comes out as zero.

    With `betas` it is the delta rule, in which k is first scaled to length 1, and q to length key_dim ** -0.5. Without
    them it is Mamba-2, in which skip * v is added to the output.

    q and k [tokens, key_heads * key_dim]; v and the output [tokens, heads * value_dim]; steps and betas
    [tokens, heads]. The inputs' rows may be strided. log_rates, step_bias and skip [heads], and states
    [pages, heads, value_dim, key_dim], are float32. kernels/recurrent/states.py explains the other arguments.

    For the delta rule with a decay for each channel, steps is [tokens, heads * key_dim] and step_bias as wide.
    """
    num_heads, value_dim, key_dim = states.shape[1:]
    key_heads = k.shape[1] // key_dim
    head_axes = (key_heads, num_heads // key_heads)
    is_delta = betas is not None

    # From here on the axes are [key head, head within it, token, column].
    queries = _heads_first(q.float(), key_heads, 1)
    keys = _heads_first(k.float(), key_heads, 1)
    values = _heads_first(v.float(), *head_axes)
    dt = F.softplus(steps.float() + step_bias).clamp_(least_step, most_step)
    log_decays = _heads_first(dt, *head_axes) * -log_rates.exp().view(*head_axes, 1, 1)
    has_channel_decay = log_decays.shape[3] > 1
    chunk_len = _CHANNEL_CHUNK if has_channel_decay and tree is None else _CHUNK  # a tree is one chunk
    gains = _heads_first(dt if betas is None else betas.float().sigmoid(), *head_axes)
    if is_delta:
        queries = _l2_normalised(queries).mul_(key_dim**-0.5)
        keys = _l2_normalised(keys)
    out = v.new_zeros(v.shape, dtype=torch.float32)
    outputs = _heads_first(out, *head_axes)
    pool = states.unflatten(1, head_axes)

    for run in StateLayout(page_ids, rows, query_starts, seq_lens, uniform, page_size, writes, tree, path).runs():
        # Each segment of tokens ends in a state that is written. It is computed in place, in the page that it goes to.
        segments: list[tuple[int, int | None]] = [*run.writes] or [(len(run.tokens), None)]
        state = None if run.source is None else pool[run.source]
        segment_start = 0
        for segment_end, page in segments:
            target = torch.empty_like(pool[0]) if page is None else pool[page]
            if state is None:
                target.zero_()
            elif segment_start > 0 or page != run.source:
                target.copy_(state)
            state = target
            for start in range(segment_start, segment_end, chunk_len):
                tokens = run.tokens[start : min(start + chunk_len, segment_end)]
                index = slice(tokens.start, tokens.stop) if isinstance(tokens, range) else tokens
                chunk = [tensor[:, :, index] for tensor in (queries, keys, values, log_decays, gains)]
                chunk_tree = None if tree is None else tree[index]
                if has_channel_decay:
                    outputs[:, :, index] = _advance_with_channel_decay(state, chunk_tree, *chunk)
                else:
                    outputs[:, :, index] = _advance(state, is_delta, chunk_tree, *chunk)
            segment_start = segment_end

    if path is not None:
        return v.new_empty(0, v.shape[1])
    if skip is not None:
        num_real = int(query_starts[-1])
        out[:num_real].addcmul_(v[:num_real], skip.repeat_interleave(value_dim))
    return out.to(v.dtype)


def _heads_first(x: Tensor, key_heads: int, group_size: int) -> Tensor:
    """View x [tokens, key_heads * group_size * columns] as [key_heads, group_size, tokens, columns]."""
    return x.unflatten(1, (key_heads, group_size, -1)).permute(1, 2, 0, 3)


def _l2_normalised(x: Tensor) -> Tensor:
    return x * x.square().sum(-1, keepdim=True).add_(L2_NORM_EPS).rsqrt_()


def _advance(
    state: Tensor, is_delta: bool, tree: Tensor | None, q: Tensor, k: Tensor, v: Tensor, log_decays: Tensor,
    gains: Tensor,
) -> Tensor:  # fmt: skip
    """Advance the state past a chunk of tokens, in place, and return the chunk's outputs.

    state [key_heads, group, value_dim, key_dim]; q and k [key_heads, 1, tokens, key_dim]; v and the outputs
    [key_heads, group, tokens, value_dim]; log_decays and gains [key_heads, group, tokens, 1].
    """
    num_tokens = q.shape[2]
    stacked = state.flatten(1, 2)  # the heads that share a key are one matrix

    def read_state(vectors: Tensor) -> Tensor:
        return (vectors[:, 0] @ stacked.mT).unflatten(2, state.shape[1:3]).transpose(1, 2)

    def add_to_state(updates: Tensor) -> None:
        stacked.baddbmm_(updates.mT.flatten(1, 2), k[:, 0])

    if num_tokens == 1:
        state.mul_(log_decays.exp())
        add_to_state(gains * (v - read_state(k) if is_delta else v))
        return read_state(q)

    is_visible = q.new_ones(num_tokens, num_tokens, dtype=torch.bool).tril() if tree is None else tree >= 0
    # The decay from one token to another is a difference of long sums, which float32 would round too much.
    log_decay_sums = is_visible.double() @ log_decays.double()
    decay_between = (log_decay_sums - log_decay_sums.mT).float().masked_fill_(~is_visible, -torch.inf).exp_()
    decay_since_start = log_decay_sums.float().exp_()
    if is_delta:  # each update depends on those before it, which makes a triangular system
        system = gains * decay_between * (k @ k.mT)
        errors = gains * (v - decay_since_start * read_state(k))
        updates = torch.linalg.solve_triangular(system, errors, upper=False, unitriangular=True)
    else:
        updates = gains * v
    out = decay_since_start * read_state(q) + (decay_between * (q @ k.mT)) @ updates
    state.mul_(decay_since_start[:, :, -1:])
    add_to_state(updates * decay_between[:, :, -1, :, None])
    return out


def _advance_with_channel_decay(
    state: Tensor, tree: Tensor | None, q: Tensor, k: Tensor, v: Tensor, log_decays: Tensor, gains: Tensor
) -> Tensor:
    """As `_advance` for the delta rule, with log_decays [key_heads, group, tokens, key_dim]."""
    num_tokens = q.shape[2]
    if num_tokens == 1:
        state.mul_(log_decays.exp())
        state.addcmul_((gains * (v - k @ state.mT)).mT, k)
        return q @ state.mT

    is_visible = q.new_ones(num_tokens, num_tokens, dtype=torch.bool).tril() if tree is None else tree >= 0
    log_decay_sums = is_visible.double() @ log_decays.double()
    # [key head, head, token, earlier token, channel]: the earlier token's key, as it has decayed by the later one.
    log_decay_between = (log_decay_sums[:, :, :, None] - log_decay_sums[:, :, None]).float()
    decayed_keys = log_decay_between.clamp_(max=0).exp_().mul_(k[:, :, None])
    qk, kk = (decayed_keys @ torch.stack([q, k], -1)).where(is_visible[..., None], 0).unbind(-1)
    decay_since_start = log_decay_sums.float().exp_()

    errors = gains * (v - (k * decay_since_start) @ state.mT)
    updates = torch.linalg.solve_triangular(gains * kk, errors, upper=False, unitriangular=True)
    out = (q * decay_since_start) @ state.mT + qk @ updates
    state.mul_(decay_since_start[:, :, -1:])
    state.add_(updates.mT @ decayed_keys[:, :, -1])
    return out
