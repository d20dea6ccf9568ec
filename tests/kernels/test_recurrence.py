"""The ops of recurrent layers, against a loop over the tokens of whole sequences."""

from itertools import pairwise, product

import pytest
import torch
import torch.nn.functional as F

from tritium.kernels.attention.op import tree_distances
from tritium.kernels.native import library
from tritium.kernels.recurrent.convolution import causal_convolution
from tritium.kernels.recurrent.op import Heads, recurrence
from tritium.kernels.recurrent.states import StateLayout
from tritium.kernels.runtime.binding import Binding
from tritium.kernels.runtime.target import INTERPRETER
from tritium.perf.counters.recurrent import CONTEXTS, LAYERS, TAPS, decode_work

PAGE, LIMITS = 4, (0.02, 1.0)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


class Layer:
    """One request. Every column has a page, so that a stray write shows."""

    def __init__(self, rule, implementation):
        torch.manual_seed(0)
        delta = rule != "mamba"
        self.heads = heads = Heads(2, 1, 16, 8, delta, channel_decay=rule == "channel delta")
        # A token has 48 channels to convolve, two betas, and a time step for each head or for each of its channels.
        self.width = 50 + (32 if heads.channel_decay else 2)
        # Kimi's steps have no limit, and some of these decay by more in one chunk than float32 can hold.
        self.limits = (0.0, torch.inf) if heads.channel_decay else LIMITS
        self.weight, self.bias = torch.randn(4, 48) / 2, torch.randn(48) / 2
        self.constants = torch.tensor([-4.0, 1.0]), torch.randn(self.width - 50), None if delta else torch.randn(2)
        self.tails, self.states = torch.full((30, 3, 48), torch.nan), torch.full((30, 2, 8, 16), torch.nan)
        self.convolve, self.recur = (
            Binding(op, op.implementations[implementation], INTERPRETER) for op in (causal_convolution, recurrence)
        )
        assert sum(heads.widths) == 48

    def step(self, x, start, **how):
        layout = ints([range(30)]), ints([0]), ints([0, len(x)]), ints([start + len(x)]), len(x) == 1
        places, path = StateLayout(*layout, PAGE, **how), how.get("path")
        tentative = places._replace(writes=False, path=None, tree=self.tree) if path is not None else places
        mixed = self.convolve(x[:, :48], self.weight, self.bias, self.tails, *tentative)
        if path is not None:
            self.convolve(x[:, :48], self.weight, self.bias, self.tails, *places)
        gates = x[:, 50:], x[:, 48:50] if self.heads.delta else None, *self.constants, *self.limits
        return self.recur(*mixed.split(self.heads.widths, 1), *gates, self.states, *places)

    def loop(self, x):
        """The outputs, and the state after each token."""
        x, (log_rates, step_bias, skip) = x.double(), self.constants
        padded, state, outputs, states = F.pad(x[:, :48], (0, 0, 3, 0)), torch.zeros(2, 8, 16), [], []
        for i, token in enumerate(x):
            q, k, v = F.silu((padded[i : i + 4] * self.weight).sum(0) + self.bias).split(16)
            v, step = v.view(2, 8), F.softplus(token[50:] + step_bias).clamp(*self.limits).view(2, -1)
            state = state * torch.exp(-step * log_rates.exp()[:, None])[:, None]
            if self.heads.delta:
                q, k = q / (q @ q + 1e-6).sqrt() / 4, k / (k @ k + 1e-6).sqrt()
                state = state + (token[48:50, None].sigmoid() * (v - state @ k))[..., None] * k
            else:
                state = state + (step * v)[..., None] * k
            outputs.append((state @ q + (0 if skip is None else skip[:, None] * v)).flatten())
            states.append(state)
        return torch.stack(outputs).float(), torch.stack(states).float()

    def written(self):
        found = [pool.flatten(1).isfinite().any(1).nonzero()[:, 0].tolist() for pool in (self.tails, self.states)]
        assert found[0] == found[1]
        return found[0]


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, atol=2e-5 * float(expected.abs().max()), rtol=0)


@pytest.fixture(params=list(product(("delta", "channel delta", "mamba"), ("torch", "triton", "native"))), ids=str)
def layer(request):
    if request.param[1] == "native" and (reason := library.unsupported(torch.device("cpu"), torch.float32)):
        pytest.skip(reason)
    return Layer(*request.param)


def test_steps_of_any_length_continue_one_another_and_leave_a_snapshot(layer):
    x = torch.randn(80, layer.width)
    x[10:70] = x[9]  # equal keys, on which a series for a chunk's inverse would blow up
    (outputs, states), cuts = layer.loop(x), [0, 2, 4, 5, 78, 80]
    assert_close(torch.cat([layer.step(x[a:b], a) for a, b in pairwise(cuts)]), outputs)
    assert layer.written() == [0, 1, 18, 19]
    for column, last in (0, 3), (1, 4), (18, 75), (19, 79):
        assert_close(layer.states[column], states[last])
        assert torch.equal(layer.tails[column], x[last - 2 : last + 1, :48])


def test_drafts_follow_their_parents_and_only_the_accepted_path_is_committed(layer):
    known, nodes = torch.randn(6, layer.width), torch.randn(7, layer.width)
    layer.tree = tree_distances([-1, 0, 0, 1, 2, 4, 4])
    layer.step(known, 0)
    before = layer.states.clone()
    outputs = layer.step(nodes, 6, writes=False, tree=layer.tree)
    ends = [layer.loop(torch.cat([known, nodes[row >= 0]])) for row in layer.tree]
    assert_close(outputs, torch.stack([each[0][-1] for each in ends]))
    torch.testing.assert_close(layer.states, before, atol=0, rtol=0, equal_nan=True)

    layer.step(nodes, 6, path=ints([[0, 2, 4, 6, 6]]))
    assert layer.written() == [0, 1, 2]
    assert_close(layer.states[1:3], ends[6][1][[7, 9]])
    assert torch.equal(layer.tails[2], nodes[[2, 4, 6], :48])
    assert torch.equal(layer.tails[1], torch.cat([known[-1:], nodes[[0, 2]]])[:, :48])


@pytest.mark.parametrize("heads", LAYERS.values(), ids=LAYERS)
def test_decode_costs_the_same_at_100_and_10000_tokens_and_moves_each_state_once(heads):
    short, long = (decode_work(heads, context) for context in CONTEXTS)
    cells = heads.count * heads.key_dim * heads.value_dim
    assert short == long and short["launches"].total() == 2 and short["flops"].total() > 4 * cells
    assert short["bytes"]["states"] == 2 * cells * 4
    assert short["bytes"]["tails"] == (3 * (TAPS - 1) - 1) * sum(heads.widths) * 4  # what stays in it is read twice
