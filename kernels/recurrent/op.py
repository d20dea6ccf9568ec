"""Mamba-2 and the gated delta rule: one recurrence, whose state is a matrix for each head."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tritium.kernels.recurrent.states import Places, Scene, scenes
from tritium.kernels.runtime.registry import Cost, Inputs, Key, Sample, dtype_name, op

UNIT_EPS = 1e-6  # of the delta rule's unit queries and keys
_CHUNK = 64


class Heads(NamedTuple):
    """The sizes of a recurrence."""

    count: int  # type: ignore[assignment]
    key_heads: int  # each serves as many neighbouring heads
    key_dim: int
    value_dim: int
    delta: bool

    @staticmethod
    def of(q: Tensor, k: Tensor, v: Tensor, steps: Tensor, betas: Tensor | None, *args: Any) -> "Heads":
        count, value_dim, key_dim = args[5].shape[1:]
        return Heads(count, k.shape[1] // key_dim, key_dim, value_dim, betas is not None)

    @property
    def widths(self) -> list[int]:
        """Of a token's queries, keys and values."""
        return [self.key_heads * self.key_dim] * 2 + [self.count * self.value_dim]

    @property
    def flops(self) -> int:
        """For a token."""
        return (7 if self.delta else 5) * self.count * self.key_dim * self.value_dim

    def __str__(self) -> str:
        return f"{self.count}/{self.key_heads}x{self.key_dim}x{self.value_dim}" + " delta" * self.delta


def recurrence_sample(make: Inputs, scene: Scene, heads: Heads) -> Sample:
    """Some heads forget within a few tokens, and some remember past a chunk."""
    states, places = scene.build(make, (heads.count, heads.value_dim, heads.key_dim), torch.float32)
    mixed = make.normal(scene.tokens, sum(heads.widths))
    mixed[:, : 2 * heads.widths[0]] *= 1 if heads.delta else 0.5 * heads.key_dim**-0.5
    steps, betas = make.normal(scene.tokens, 2 * heads.count).chunk(2, 1)
    log_rates, step_bias, skip = (make.normal(heads.count, dtype=torch.float32) for _ in range(3))
    gates = steps, betas if heads.delta else None, log_rates - 2, step_bias - 1, None if heads.delta else skip
    limits = (0.0, torch.inf) if heads.delta else (0.05, 1.5)
    return Sample(
        f"{scene.kind} {scene.tokens}x{heads}", (*mixed.split(heads.widths, 1), *gates, *limits, states, *places)
    )


def _samples(make: Inputs) -> Iterator[Sample]:
    if make.full_size:  # Qwen3-Next, Bamba and Falcon-H1
        sizes = [Heads(32, 16, 128, 128, True), Heads(128, 1, 128, 64, False), Heads(32, 2, 256, 128, False)]
    elif make.long:
        sizes = [Heads(1, 1, 16, 8, True)]
        # More requests than are scanned at a time, and padding that is wider than a block.
        yield recurrence_sample(make, Scene("ragged", [2] * 10, [5] * 10, 4), Heads(1, 1, 16, 72, False))
        # More heads to a key head than are prepared at a time.
        yield recurrence_sample(make, Scene("ragged", [5], [9], 4), Heads(18, 1, 16, 8, True))
    else:
        sizes = [Heads(2, 1, 16, 8, True), Heads(2, 2, 12, 16, False)]
    for i, heads in enumerate(sizes):
        for scene in scenes(make)[: 2 if i else None]:
            yield recurrence_sample(make, scene, heads)


def _cost(q: Tensor, k: Tensor, v: Tensor, *args: Any) -> Cost:
    states, (tokens, moved), heads = args[7], Places(*args[8:]).traffic(), Heads.of(q, k, v, *args)
    return Cost(2 * tokens * (k[0].nbytes + v[0].nbytes) + moved * states[0].nbytes, tokens * heads.flops)


def _output(q: Tensor, k: Tensor, v: Tensor, *args: Any) -> Tensor:
    return v.new_empty(v.shape[0] if args[-1] is None else 0, v.shape[1])


@op(
    samples=_samples,
    cost=_cost,
    mutates=("states",),
    fake=_output,
    key=lambda *args: Key.of(f"{dtype_name(args[0].dtype)} {Heads.of(*args)} {Places(*args[11:]).kind}", len(args[0])),
    realize=lambda make, *args: recurrence_sample(
        make, Scene.like(make, len(args[0]), Places(*args[11:])), Heads.of(*args)
    ),
)
def recurrence(
    q: Tensor, k: Tensor, v: Tensor, steps: Tensor, betas: Tensor | None, log_rates: Tensor, step_bias: Tensor,
    skip: Tensor | None, least_step: float, most_step: float, states: Tensor,
    page_ids: Tensor, rows: Tensor, query_starts: Tensor, seq_lens: Tensor, uniform: bool, page_size: int,
    writes: bool, tree: Tensor | None, path: Tensor | None,
) -> Tensor:  # fmt: skip
    """For each head and token: the state S decays, gains the outer product of an update u and k, and gives S q.

    The step is softplus(steps + step_bias), within its limits, and the decay is exp(-step * exp(log_rates)).
    In Mamba-2, u is step * v, and skip * v joins the output. With `betas` it is the delta rule: k has length 1, q has
    length key_dim ** -0.5, and u is sigmoid(betas) * (v - S k), with the decayed state.

    q and k [tokens, key_heads * key_dim]; v and the output [tokens, heads * value_dim]; steps and betas
    [tokens, heads]. Their rows may lie apart. log_rates, step_bias and skip [heads], and states
    [pages, heads, value_dim, key_dim], are float32. Padding comes out as zero. kernels/recurrent/states.py explains the
    rest.
    """
    heads, value_dim, key_dim = states.shape[1:]
    # From here on the axes are [key head, head within it, token, ...].
    queries, keys = (each.float().unflatten(1, (-1, 1, key_dim)).permute(1, 2, 0, 3) for each in (q, k))
    grouped = len(keys), heads // len(keys)
    values = v.float().unflatten(1, (*grouped, value_dim)).permute(1, 2, 0, 3)
    step = F.softplus(steps.float() + step_bias).clamp_(least_step, most_step)
    gates = step * -log_rates.exp(), step if betas is None else betas.float().sigmoid()
    decays, gains = (each.T.unflatten(0, grouped)[..., None] for each in gates)
    if betas is not None:
        queries, keys = (each * each.square().sum(3, keepdim=True).add_(UNIT_EPS).rsqrt_() for each in (queries, keys))
        queries *= key_dim**-0.5
    out, pool = v.new_zeros(v.shape, dtype=torch.float32), states.unflatten(1, grouped)
    outputs = out.unflatten(1, (*grouped, value_dim)).permute(1, 2, 0, 3)
    for run in Places(page_ids, rows, query_starts, seq_lens, uniform, page_size, writes, tree, path).runs():
        state, done = None if run.source is None else pool[run.source], 0
        stops: Any = run.targets or [(len(run.tokens), None)]
        for stop, page in stops:
            target = torch.empty_like(pool[0]) if page is None else pool[page]
            state = (
                target.zero_() if state is None else target if done == 0 and page == run.source else target.copy_(state)
            )
            for start in range(done, stop, _CHUNK):
                own = run.tokens[start : min(start + _CHUNK, stop)]
                index = slice(own.start, own.stop) if isinstance(own, range) else own
                chunk = (each[:, :, index] for each in (queries, keys, values, decays, gains))
                outputs[:, :, index] = _advance(state, betas is not None, None if tree is None else tree[index], *chunk)
            done = stop
    real = int(query_starts[-1])
    if skip is not None:
        out[:real].addcmul_(v[:real], skip.repeat_interleave(value_dim))
    return out.to(v.dtype) if path is None else v.new_empty(0, v.shape[1])


def _advance(state: Tensor, delta: bool, tree: Tensor | None, *chunk: Tensor) -> Tensor:
    """Take the state past a chunk, in place, and return the chunk's outputs. `decays` are logarithms."""
    q, k, v, decays, gains = chunk
    count, stacked = q.shape[2], state.flatten(1, 2)  # the heads that share a key are one matrix

    def read(by: Tensor) -> Tensor:
        return (by[:, 0] @ stacked.mT).unflatten(2, state.shape[1:3]).transpose(1, 2)

    def write(updates: Tensor) -> None:
        stacked.baddbmm_(updates.mT.flatten(1, 2), k[:, 0])

    if count == 1:
        state.mul_(decays.exp())
        write(gains * (v - read(k) if delta else v))
        return read(q)
    sees = q.new_ones(count, count, dtype=torch.bool).tril() if tree is None else tree >= 0
    # The decay from one token to another is a difference of long sums, which float32 would round too much.
    sums = sees.double() @ decays.double()
    between = (sums - sums.mT).float().masked_fill_(~sees, -torch.inf).exp_()
    since_start = sums.float().exp_()
    if delta:  # each update depends on those before it
        system = gains * between * (k @ k.mT)
        updates = torch.linalg.solve_triangular(
            system, gains * (v - since_start * read(k)), upper=False, unitriangular=True
        )
    else:
        updates = gains * v
    out = since_start * read(q) + (between * (q @ k.mT)) @ updates
    state.mul_(since_start[:, :, -1:])
    write(updates * between[:, :, -1, :, None])
    return out
