"""Tiny models with an indexer, and transformers' own selections."""

import torch

from support import assert_oracle, reference, save_tiny

TOP_K = 8
# A score is exactly 0 if no head's product is positive, and transformers breaks ties at random. With 32 heads there
# are none.
SIZES = {"index_topk": TOP_K, "index_n_heads": 32, "index_head_dim": 16, "q_lora_rank": 24, "kv_lora_rank": 16}
SIZES |= {"qk_rope_head_dim": 8, "head_dim": 8, "qk_nope_head_dim": 12, "v_head_dim": 10}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "first_k_dense_replace": 1, "moe_intermediate_size": 24}
SIZES |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
# Of two stages the second begins with a layer that reuses a selection.
SHARING = {"num_hidden_layers": 4, "indexer_types": ["full", "shared", "shared", "full"]}


def save_sparse(folder, family="GlmMoeDsa", **changes):
    return save_tiny(folder, family, **SIZES | (SHARING if family == "GlmMoeDsa" else {}) | changes)


def selections(path, ids):
    """[tokens, indexers, top k], ascending and then -1."""
    model, found = reference(path), []
    indexers = (each for name, each in model.named_modules() if name.endswith(".indexer"))
    hooks = [each.register_forward_hook(lambda _, args, out: found.append(out[0])) for each in indexers]
    model(torch.tensor([ids]))
    for hook in hooks:
        hook.remove()
    # transformers 5.17 pads with later positions.
    rows = enumerate(torch.stack(found, 1).tolist())
    kept = ([sorted(key for key in each if 0 <= key <= position) for each in row] for position, row in rows)
    return [[each + [-1] * (TOP_K - len(each)) for each in row] for row in kept]


def assert_selects(path, prompts, results):
    for prompt, result in zip(prompts, results, strict=True):
        assert_oracle(path, prompt, result)
        assert result["meta_info"]["indexer_topk"] == selections(path, prompt + result["output_ids"][:-1])
