"""DeepSeek V4: several residual streams, compressed attention, and experts chosen by token id."""

from typing import Any

from torch import Tensor, nn

from tritium import InputError, register_model
from tritium.layers import CompressedAttention, Decoder, Experts, HyperHead, HyperLayer, Kernels, MoE, Rotary, Step

_PROJECTIONS = {"wq_a": "q_a", "wq_b": "q_b", "wkv": "kv", "wgate": "gate", "wo_a": "o_a", "wo_b": "o_b"}
_PROJECTIONS |= {"w1": "gate", "w2": "down", "w3": "up"}


@register_model("DeepseekV4ForCausalLM")
class DeepseekV4(Decoder):
    model_type = "deepseek_v4"
    # From DeepSeek's own names, which transformers writes too.
    renames = {
        r"^embed\.": "embed_tokens.",
        r"^head\.": "lm_head.",
        r"^hc_head(_|\.hc_)": "hc_head.",
        r"\.hc_(attn|ffn)_": r".\1_hc.",
        r"\.attn\.": ".self_attn.",
        r"\.ffn\.": ".mlp.",
        r"\.attn_norm\.": ".input_layernorm.",
        r"\.ffn_norm\.": ".post_attention_layernorm.",
        r"attn\.indexer\.(compressor\.)?": "attn.compressor.indexer.",
        r"indexer\.weights_proj\.": "indexer.scorer.weights_proj.",
        r"\.norm\.": ".kv_norm.",
        r"\.q_norm\.": ".q_a_norm.",
        r"\.ape$": ".position_bias",
        r"\.attn_sink$": ".sinks",
        r"\.gate\.bias$": ".gate.e_score_correction_bias",
    } | {rf"\.{theirs}\.": f".{ours}_proj." for theirs, ours in _PROJECTIONS.items()}

    def build(self, config: Any, kernels: Kernels) -> None:
        if config.mlp_bias:
            raise InputError("mlp_bias is not supported in deepseek_v4")
        if "hash_moe" in config.mlp_layer_types:  # a supplied embedding has no id to choose experts by
            self.inputs.clear()
        super().build(config, kernels)
        self.hc_head, self.streams = HyperHead(config, kernels), config.hc_mult

    def make_layer(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        kind, by_id = config.layer_types[index], config.mlp_layer_types[index] == "hash_moe"
        ratio = None if kind == "sliding_attention" else config.compress_rates.get(kind, 0)
        rotary = Rotary(interleaved=True, partial=True, layer_type="main" if ratio is None else "compress")
        attention = CompressedAttention(
            config, kernels, rotary, ratio=ratio, selects=kind.startswith("compressed_sparse")
        )
        sizes = config.n_routed_experts, config.hidden_size, config.moe_intermediate_size
        experts = Experts(kernels, *sizes, config.hidden_act, limit=config.swiglu_limit, shared=sizes[2])
        mlp = MoE(
            kernels, experts, config.num_experts_per_tok, score=config.scoring_func, scale=config.routed_scaling_factor,
            corrected=not by_id, table=config.vocab_size * by_id,
        )  # fmt: skip
        return HyperLayer(config, kernels, attention, mlp)

    def embed(self, step: Step) -> tuple[Tensor, ...]:
        hidden = self.embed_tokens(step.input_ids, step.inputs.get("input_embeds"))
        return HyperLayer.carry_of(hidden[:, None].expand(-1, self.streams, -1))

    def finish(self, carry: tuple[Tensor, ...]) -> Tensor:
        return self.norm(self.hc_head(carry))
