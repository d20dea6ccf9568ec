"""Tiny recurrent hybrids, whose states remember for many tokens."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from support import save_tiny

_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 8}
_DELTA |= {"layer_types": ["linear_attention", "full_attention"]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 16, "mamba_chunk_size": 16}
_MULTIPLIERS = {"mlp_multipliers": [0.7, 0.6], "ssm_multipliers": [0.9, 0.8, 0.7, 0.6, 0.5], "key_multiplier": 0.5}
_MULTIPLIERS |= {"lm_head_multiplier": 0.8, "embedding_multiplier": 2.0, "ssm_in_multiplier": 1.2}
_MULTIPLIERS |= {"ssm_out_multiplier": 0.6, "attention_in_multiplier": 0.9, "attention_out_multiplier": 0.7}
# Mamba, experts, attention, an MLP and experts again. The shared expert is as wide as two routed ones.
NEMOTRON = {"hybrid_override_pattern": "ME*-E", "num_hidden_layers": 5, "ssm_state_size": 16, "chunk_size": 16}
NEMOTRON |= {"mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 2, "routed_scaling_factor": 2.5}
NEMOTRON |= {"n_routed_experts": 4, "moe_intermediate_size": 48, "moe_shared_expert_intermediate_size": 96}
NEMOTRON |= {"time_step_min": 1e-12}  # transformers 5.17 mistakes this setting of the initialisation for a limit
_LFM2 = {"layer_types": ["conv", "full_attention"]}
_GRANITE = {"layer_types": ["mamba", "attention"], "num_local_experts": 4, "shared_intermediate_size": 32}
_GRANITE |= {"embedding_multiplier": 3, "logits_scaling": 1.5, "residual_multiplier": 0.6, "attention_multiplier": 0.1}
HYBRIDS = {
    "NemotronH": NEMOTRON,
    "Mamba2": {"num_heads": 6, "state_size": 16, "n_groups": 1, "chunk_size": 16, "use_bias": True},
    "Lfm2": _LFM2 | {"conv_bias": True, "block_multiple_of": 16, "block_ffn_dim_multiplier": 1.3},
    "Lfm2Moe": _LFM2 | _EXPERTS | {"num_dense_layers": 1, "routed_scaling_factor": 1.5},
    "GraniteMoeHybrid": _MAMBA | _GRANITE,
    "Qwen3Next": _DELTA | _EXPERTS | {"shared_expert_intermediate_size": 16, "mlp_only_layers": [1]},
    "Qwen3_5": _DELTA | {"attention_bias": True},
    "Bamba": _MAMBA | {"attn_layer_indices": [1], "mamba_proj_bias": True, "time_step_limit": (0.05, 1.0)},
    "FalconH1": _MAMBA | _MULTIPLIERS | {"mamba_d_ssm": 32, "mamba_n_groups": 2, "mamba_rms_norm": True},
}


def save_hybrid(folder, family, **changes):
    path, file = save_tiny(folder, family, **HYBRIDS[family] | changes), Path(folder, "model.safetensors")
    tensors = {name: each - 1.5 * name.endswith(("A_log", "dt_bias")) for name, each in load_file(file).items()}
    for name in filter(lambda name: name.endswith(("correction_bias", "expert_bias")), tensors):
        tensors[name] = 0.2 * torch.arange(len(tensors[name])).cos()  # these are buffers, which start as zeros
    save_file(tensors, file, {"format": "pt"})
    return path
