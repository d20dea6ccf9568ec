"""A tiny DeepSeek whose latent is wider than its heads, as in the real ones, so that prompts are worth expanding."""

from support import save_tiny

SIZES = {"kv_lora_rank": 32, "q_lora_rank": 24, "qk_rope_head_dim": 8, "qk_nope_head_dim": 6, "v_head_dim": 4}
SIZES |= {"head_dim": 8, "num_attention_heads": 4, "num_key_value_heads": 4, "first_k_dense_replace": 1}
SIZES |= {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1, "moe_intermediate_size": 16}
YARN = {"rope_type": "yarn", "rope_theta": 1000.0, "factor": 4.0, "original_max_position_embeddings": 40}
YARN |= {"mscale": 1.0, "mscale_all_dim": 0.7}


def save_deepseek(folder, version=3, **changes):
    return save_tiny(folder, f"DeepseekV{version}", **SIZES | {"rope_parameters": dict(YARN)} | changes)
