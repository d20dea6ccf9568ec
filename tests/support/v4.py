"""A tiny DeepSeek V4, with a layer of each kind."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from support import save_tiny

KINDS = ["sliding_attention", "heavily_compressed_attention", "compressed_sparse_attention"]
TOP_K = 3
SETTINGS = {
    "num_hidden_layers": 3, "layer_types": KINDS, "mlp_layer_types": ["hash_moe", "moe", "hash_moe"],
    "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 24, "partial_rotary_factor": 1 / 3,
    "q_lora_rank": 20, "o_groups": 2, "o_lora_rank": 12, "sliding_window": 7, "hc_sinkhorn_iters": 3,
    "compress_rates": {KINDS[1]: 10, KINDS[2]: 4}, "index_n_heads": 32, "index_head_dim": 8, "index_topk": TOP_K,
    "n_routed_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 16, "swiglu_limit": 1.5,
    "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 40},
}  # fmt: skip


def save_v4(folder, **changes):
    save_tiny(folder, "DeepseekV4", **SETTINGS | changes)
    tensors, generator = load_file(file := Path(folder, "model.safetensors")), torch.Generator().manual_seed(0)
    for name, each in tensors.items():
        if name.endswith("tid2eid"):
            tensors[name] = torch.rand(len(each), 4, generator=generator).argsort()[:, :2].contiguous()
        elif name.endswith("gate.bias"):
            tensors[name] = torch.randn(4, generator=generator) / 5
    save_file(tensors, file, {"format": "pt"})
    return str(folder)
