"""The Gluon kernel of latent attention, with a thread for each warp group."""

import time

import pytest
import torch

from support.gluon import emulate
from tritium.kernels.mla import hopper, splits
from tritium.kernels.mla.op import CAUSAL, Mask, latent_attention, latent_sample
from tritium.kernels.runtime.launch import divert
from tritium.kernels.runtime.registry import Inputs
from tritium.kernels.runtime.target import TARGETS
from tritium.perf.check.ops import assert_matches, on_poisoned_memory


def sample_of(seq_lens, shape, padding=0, query_len=1, mask=CAUSAL, dtype=torch.float16):
    make = Inputs(torch.device("cpu"), dtype, full_size=False)
    return latent_sample(make, [query_len] * len(seq_lens), seq_lens, shape, padding, mask)


def run_launch(launch):
    """Emulate the Gluon kernel, and leave the merge to the interpreter."""
    if launch.kernel.is_gluon():
        emulate(hopper, launch, splits)
    else:
        launch.run()


def check(args, config):
    sample = sample_of(*args)
    with divert(run_launch):
        out = on_poisoned_memory(lambda: hopper.launch_warp_specialized(*sample.args, config))
    assert_matches(latent_attention, torch.float16, out, sample, sample_of(*args))


@pytest.mark.parametrize(
    ("args", "config"),
    [
        (([3, 700, 64], (64, 576, 512, 16), 1), {"programs": 3, "BLOCK_N": 64}),
        (([290, 330, 1], (128, 576, 512, 3), 1), {"programs": 4, "BLOCK_N": 32}),
    ],
    ids=["one request is split", "two groups of heads"],
)
def test_it_equals_the_reference_with_threads_for_warps(args, config):
    check(args, config)


def test_the_emulation_finds_probabilities_that_are_published_before_they_are_stored(monkeypatch):
    wait_until_empty = hopper._wait_until_empty.fn
    publish = hopper._publish.fn

    def publish_at_once(ring, step):
        stage = wait_until_empty(ring, step)
        is_prob_ring = ring.empty.shape[0] == 1
        if is_prob_ring:
            publish(ring, stage)
            time.sleep(0.1)
        return stage

    monkeypatch.setattr(hopper, "_wait_until_empty", publish_at_once)
    monkeypatch.setattr(hopper, "_publish", lambda ring, stage: None)
    with pytest.raises(AssertionError, match="not close"):
        check(([70], (64, 576, 512, 16)), {"programs": 2, "BLOCK_N": 64})


def test_it_serves_only_what_it_can_run():
    def serves(target="sm_90", shape=(128, 576, 512, 16), **changes):
        key = sample_of([20], shape, **changes).layout.key
        return latent_attention.implementations["hopper"].serves(TARGETS[target], key)

    assert serves()
    assert serves(shape=(64, 576, 512, 1), dtype=torch.bfloat16)
    others = [{"target": "sm_100"}, {"query_len": 2}, {"dtype": torch.float32}]
    others += [{"shape": shape} for shape in ((16, 576, 512, 16), (64, 512, 512, 16))]
    others += [{"mask": mask} for mask in (Mask(4), Mask(selected=8), Mask(fp8=True))]
    assert not any(serves(**changes) for changes in others)
