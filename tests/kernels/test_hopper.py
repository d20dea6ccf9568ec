import threading
from functools import partial

import pytest
import torch

from support.gluon import emulate
from tritium.kernels.attention import hopper as attention_hopper
from tritium.kernels.attention.op import Variant, attention, attention_sample
from tritium.kernels.runtime.launch import divert
from tritium.kernels.runtime.registry import Inputs
from tritium.kernels.runtime.target import TARGETS
from tritium.perf.check.ops import assert_matches, on_poisoned_memory


def sample_of(*args, dtype=torch.float16):
    return attention_sample(Inputs(torch.device("cpu"), dtype, full_size=False), *args)


def check(args, config):
    sample = sample_of(*args)
    with divert(partial(emulate, attention_hopper)):
        out = on_poisoned_memory(lambda: attention_hopper.launch_warp_specialized(*sample.args, config))
    assert_matches(attention, torch.float16, out, sample, sample_of(*args))


@pytest.mark.sweep(sample=3)
@pytest.mark.parametrize("config", [*attention.implementations["hopper"].space], ids=str)
@pytest.mark.parametrize(
    "args",
    [
        ([1, 70, 40], [700, 70, 257], (8, 2, 128, 16), 47),
        ([300], [333], (1, 1, 64, 1), 130),  # a block's rows end in three tiles of keys
        ([1, 50], [128, 600], (7, 1, 64, 48), 0),  # neither rows nor tiles divide evenly
    ],
    ids=["mixed", "one head", "uneven"],
)
def test_it_equals_the_reference_with_threads_for_warps(args, config):
    check(args, config)


def test_the_emulation_finds_a_tile_that_is_given_back_too_early(monkeypatch):
    acquire, release = attention_hopper._acquire.fn, attention_hopper._release.fn
    monkeypatch.setattr(attention_hopper, "_release", lambda ring, step: None)
    monkeypatch.setattr(attention_hopper, "_acquire", partial(hasty, acquire, release, set()))
    with pytest.raises(AssertionError, match="not close"):
        check(([20], [900], (4, 1, 64, 16)), {"BLOCK_N": 64, "STAGES": 2})


def hasty(acquire, release, taken, ring, step):
    if (mark := (threading.get_ident(), id(ring), int(step))) in taken:
        return None
    taken.add(mark)
    tile = acquire(ring, step)
    release(ring, step)
    return tile


def test_it_serves_only_what_it_can_run():
    def serves(target="sm_90", queries=9, shape=(8, 2, 128, 16), variant=Variant(), dtype=torch.bfloat16):  # noqa: B008
        key = sample_of([queries], [20], shape, 0, variant, dtype=dtype).layout.key
        return attention.implementations["hopper"].serves(TARGETS[target], key)

    assert serves() and serves(shape=(7, 1, 64, 1), dtype=torch.float16)
    others = [{"target": "sm_100"}, {"queries": 1}, {"dtype": torch.float32}, {"shape": (8, 2, 96, 16)}]
    others += [{"variant": each} for each in (Variant(4), Variant(sinks=True), Variant(tree=True))]
    assert not any(serves(**each) for each in others)
