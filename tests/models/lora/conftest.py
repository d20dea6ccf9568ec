import pytest

from support import save_tiny
from support.lora import EXPERTS_ONLY, save_adapter
from support.ranks import MOE


@pytest.fixture(scope="session")
def folders(tiny, tmp_path_factory):
    """Adapters of `tiny` that differ in their ranks, scales, modules and layers."""
    patterns = {"rank_pattern": {"v_proj": 18, r"layers\.1\..*up_proj": 1}, "alpha_pattern": {"1.self_attn.q_proj": 20}}
    kinds = {
        "all": {},
        "patterns": {"target_modules": ["q_proj", "v_proj", "up_proj"], "use_rslora": True, "r": 3, **patterns},
        "late": {"target_modules": ["k_proj", "o_proj", "down_proj"], "layers_to_transform": [1], "r": 8},
    }
    return {name: save_adapter(tmp_path_factory.mktemp(name), tiny, len(name), **own) for name, own in kinds.items()}


@pytest.fixture(scope="session")
def moe(tmp_path_factory):
    """A mixture of experts, then a layer with a dense MLP."""
    return save_tiny(tmp_path_factory.mktemp("moe"), "Qwen3Moe", num_attention_heads=4, **MOE)


@pytest.fixture(scope="session")
def moe_folders(moe, tmp_path_factory):
    """Adapters of `moe`: on its routed experts alone, and on all that PEFT's all-linear covers, the router included."""
    kinds = {"experts": EXPERTS_ONLY | {"r": 3}, "all": {}}
    return {name: save_adapter(tmp_path_factory.mktemp(name), moe, len(name), **own) for name, own in kinds.items()}
