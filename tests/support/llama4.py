"""A tiny Llama 4 with every kind of layer, whose chunks and temperature a short sequence crosses."""

from support import save_tiny

CHUNK = 10
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "intermediate_size_mlp": 64,
    "num_attention_heads": 4,
    "num_local_experts": 4,
    "moe_layers": [0],
    "no_rope_layers": [1, 0],
    "attention_chunk_size": CHUNK,
    "floor_scale": 7,
    "attn_scale": 0.5,
}


def save_llama4(folder, **changes):
    """Its first layer has chunked attention and experts, and its second full attention without RoPE and a dense MLP."""
    return save_tiny(folder, "Llama4", **SIZES | changes)
