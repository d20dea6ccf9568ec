"""Where `enable_torch_symm_mem` cannot apply, it says why and changes nothing. tests/cuda has the sums themselves."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from tritium.engine.config.validation import parse_options
from tritium.engine.distributed.rank.worker import _use_symmetric_memory
from tritium.kernels.distributed.collectives import Group, Ranks


@pytest.mark.parametrize(
    ("device", "dtype", "deterministic", "reason"),
    [
        ("cpu", torch.float32, False, "the ranks are not on GPUs"),
        ("cuda:0", torch.float16, False, "torch's kernels do not add torch.float16"),
        ("cuda:0", torch.bfloat16, True, "enable_deterministic_inference adds the ranks' terms itself"),
    ],
)
def test_each_group_logs_once_why_it_falls_back(caplog, device, dtype, deterministic, reason):
    layout = {"tp_size": 4, "dp_size": 2, "enable_dp_attention": True}
    options = parse_options({"model_path": "model", "device": device, "enable_torch_symm_mem": True, **layout})
    choice = SimpleNamespace(config=SimpleNamespace(dtype=dtype))
    for rank in range(4):
        attention = Group(rank % 2, 2, deterministic=deterministic)
        stage = Group(rank, 4, deterministic=deterministic)
        _use_symmetric_memory(options, choice, Ranks(attention, stage, world=Group(rank, 4)), dist.HashStore())
        assert attention.symmetric is None and stage.symmetric is None
    groups = "0 to 1", "0 to 3", "2 to 3"
    assert caplog.messages == [f"enable_torch_symm_mem has no effect on ranks {group}: {reason}" for group in groups]
