"""The kernels around the experts' products, at sizes that their ops' small samples do not reach."""

import pytest
import torch

from tritium.kernels.catalog import ops
from tritium.kernels.moe.grouping import random_routing
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.runtime.launch import observe
from tritium.kernels.runtime.registry import Inputs

CPU = torch.device("cpu")


def in_triton(name):
    return Kernels(CPU, torch.float32, "triton").bind(ops[name])


def grouped_by_hand(ids, num_experts):
    owners = [num_experts if expert < 0 else expert for expert in ids.flatten().tolist()]
    order = sorted(range(len(owners)), key=owners.__getitem__)
    starts = [sum(owner < expert for owner in owners) for expert in range(num_experts + 2)]
    return order, starts


def test_grouping_by_chunks_handles_several_blocks_of_experts():
    ids = random_routing(Inputs(CPU, torch.float32, full_size=False), 45, 130, 7)
    config = {"BLOCK": 64, "CHUNK": 64, "num_warps": 8}
    order, starts = ops["group_by_expert"].implementations["triton"].function(ids, 130, config)
    assert (order.tolist(), starts.tolist()) == grouped_by_hand(ids, 130)


@pytest.mark.parametrize(("num_tokens", "num_launches"), [(1, 1), (7, 1), (9, 2)])
def test_a_few_tokens_are_routed_and_grouped_in_one_launch(num_tokens, num_launches):
    logits = torch.randn(num_tokens, 24, generator=torch.Generator().manual_seed(0))
    slots = torch.arange(num_tokens, dtype=torch.int32)
    slots[2::3] = -1
    load = torch.zeros(24, dtype=torch.int64)
    log = torch.zeros(num_tokens, 3, dtype=torch.int32)
    launches = []
    with observe(lambda launch, _: launches.append(launch)):
        ids, _, order, starts = in_triton("route_and_group")(logits, slots, load, log, True)

    expected_ids = logits.topk(3).indices.where(slots[:, None] >= 0, -1)
    assert ids.tolist() == expected_ids.tolist()
    assert (order.tolist(), starts.tolist()) == grouped_by_hand(expected_ids, 24)
    assert len(launches) == num_launches


def test_with_few_pairs_an_expert_may_still_have_several_tiles():
    generator = torch.Generator().manual_seed(0)
    ids = torch.tensor([5] * 19 + [-1] * 3 + [0, 39], dtype=torch.int32)[:, None]
    x = torch.randn(24, 1, 32, generator=generator)
    weight = torch.randn(40, 16, 32, generator=generator)
    out = in_triton("expert_linear")(x, weight, None, *ops["group_by_expert"](ids, 40), "", 0.0, 0.0)
    expected = (weight[ids[:, 0]] @ x.mT).mT * (ids >= 0)[:, :, None]
    torch.testing.assert_close(out, expected, atol=2e-5, rtol=2e-5)
