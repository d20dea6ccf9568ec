"""With `enable_deterministic_inference`, sums over ranks have one order, so that no bit depends on the batch."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import reduce

import numpy as np
import pytest
import torch
import torch.distributed as dist

from support import assert_oracle, fixed, prompt_of
from support.ranks import loopback_group, ranked

# Each rank imports this. It fails any sum whose order is the backend's, and leaves a file when it adds in order.
WITNESS = """
import os
from pathlib import Path

from tritium.kernels.distributed import collectives

sum_in_order = collectives.sum_in_order


def witnessed(terms):
    if not terms.is_meta:
        Path(__file__).with_name(f"{os.getpid()}.summed").touch()
    return sum_in_order(terms)


class OpsWithoutSums:
    def __getattr__(self, name, ops=collectives._ops):
        assert name not in ("all_reduce", "reduce_scatter")
        return getattr(ops, name)


if os.getpid() != CALLER:
    collectives.sum_in_order = witnessed
    collectives._ops = OpsWithoutSums()
"""


@pytest.mark.parametrize(("size", "dtype"), [(3, torch.float32), (4, torch.float32), (4, torch.bfloat16)])
def test_a_deterministic_group_adds_in_the_order_of_its_ranks(size, dtype):
    terms = torch.randn(size, size * 50, 67, generator=torch.Generator().manual_seed(0)).to(dtype)
    in_order = torch.from_numpy(reduce(np.add, terms.float().numpy())).to(dtype)
    store = dist.HashStore()

    def run_rank(rank):
        group = loopback_group(store, size, rank, deterministic=True)
        for num_rows in 1, 7, len(in_order):
            x = terms[rank, :num_rows].clone()
            assert group.all_reduce(x) is x
            assert torch.equal(x, in_order[:num_rows])
        assert torch.equal(group.reduce_scatter(terms[rank]), in_order.chunk(size)[rank])
        group.deterministic = False
        return group.all_reduce(terms[rank].clone())

    with ThreadPoolExecutor(size) as threads:
        by_gloo = list(threads.map(run_rank, range(size)))
    assert not torch.equal(by_gloo[0], in_order)  # so the order does matter for these terms


GROUPS = {"tp_size": 4, "dp_size": 2, "enable_dp_attention": True}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("dense", {"tp_size": 2}),
        ("moe", GROUPS),
        ("moe", GROUPS | {"ep_size": 4, "enable_two_batch_overlap": True}),
    ],
    ids=["tp", "dp attention", "ep"],
)
def test_logprobs_equal_transformers_and_have_the_same_bits_in_any_batch(request, tmp_path, model, layout):
    path = request.getfixturevalue(model)
    plugin = tmp_path / f"{tmp_path.name}.py"
    plugin.write_text(WITNESS.replace("CALLER", str(os.getpid())))
    prompt = prompt_of(37)
    others = [prompt_of(length, length) for length in (45, 2, 9, 30)]
    options = {"max_total_tokens": 256, "disable_radix_cache": True, "plugins": [plugin], **layout}
    with ranked(path, enable_deterministic_inference=True, **options) as engine:
        results = []
        for num_before, num_after in (0, 0), (1, 0), (2, 2), (3, 1):
            prompts = [*others[:num_before], prompt, *others[num_before : num_before + num_after]]
            batch = engine.generate(None, fixed(6), input_ids=prompts, return_logprob=True, logprob_start_len=0)
            results.append(batch[num_before])
        stats = engine.stats()
    assert_oracle(path, prompt, results[0])
    for kind in "input_token_logprobs", "output_token_logprobs":
        assert [result["meta_info"][kind] for result in results] == [results[0]["meta_info"][kind]] * len(results)
    assert {int(file.stem) for file in tmp_path.glob("*.summed")} == {rank["pid"] for rank in stats["ranks"]}
    assert stats["graph_replays"]
    if "dp_size" in layout:
        assert all(stats["steps_by_group"]) and stats["step_forms"]["padded"] and stats["step_forms"]["packed"]
