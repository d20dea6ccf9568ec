import random
from dataclasses import replace

import pytest
import torch

from tritium.kernels.linear.lora import add_lora, lora_sample
from tritium.kernels.runtime.binding import Binding
from tritium.kernels.runtime.interpreter import interpret
from tritium.kernels.runtime.registry import Inputs
from tritium.kernels.runtime.target import INTERPRETER
from tritium.perf.check.ops import assert_matches, launches

TRITON = add_lora.implementations["triton"]


def small():
    return Inputs(torch.device("cpu"), torch.float32, full_size=False)


@pytest.mark.parametrize("seed", range(4))
def test_any_configuration_is_right(seed):
    config = random.Random(seed).choice(list(TRITON.space))
    binding = Binding(add_lora, replace(TRITON, default=lambda *_: config), INTERPRETER)
    sample, same = (lora_sample(small(), 40, 270, (130, 8), [[3, 0], [9, 2]]) for _ in range(2))
    assert_matches(add_lora, torch.float32, binding(*sample.args), sample, same)


def test_a_decode_step_loads_each_adapters_own_rows_once():
    sample = lora_sample(small(), 3, 40, (24, 8), [[16, 4], [2, 0], [8, 8], [16, 16]])  # the last slot has no token
    down, up = (interpret(each).loaded for each in launches(Binding(add_lora, TRITON, INTERPRETER), sample))
    assert (down["down"], up["up"]) == (4 * 38 * 40, 4 * (26 * 24 + 12 * 8))
