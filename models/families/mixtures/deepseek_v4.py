"""DeepSeek V4: several residual streams, compressed attention, and experts that may be chosen by token id."""

from typing import Any

from torch import Tensor, nn

from tritium import InputError, register_model
from tritium.layers import CompressedAttention, Decoder, Experts, HyperHead, HyperLayer, Kernels, MoE, Rotary, Step


@register_model("DeepseekV4ForCausalLM")
class DeepseekV4(Decoder):
    """DeepSeek V4, whose layers are joined by hyper-connections in place of one residual stream."""

    model_type = "deepseek_v4"
    # Checkpoints have DeepSeek's own names, even when transformers saved them.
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
        r"\.wq_a\.": ".q_a_proj.",
        r"\.wq_b\.": ".q_b_proj.",
        r"\.wkv\.": ".kv_proj.",
        r"\.wgate\.": ".gate_proj.",
        r"\.wo_a\.": ".o_a_proj.",
        r"\.wo_b\.": ".o_b_proj.",
        r"\.w1\.": ".gate_proj.",
        r"\.w2\.": ".down_proj.",
        r"\.w3\.": ".up_proj.",
    }

    def build(self, config: Any, kernels: Kernels) -> None:
        """Build the embeddings, the final norm, and the head that merges the residual streams."""
        if config.mlp_bias:
            raise InputError("mlp_bias is not supported in deepseek_v4")
        if "hash_moe" in config.mlp_layer_types:
            # Such a model takes no `input_embeds`: a supplied embedding has no token id to choose experts by.
            self.inputs.clear()
        super().build(config, kernels)
        self.hc_head = HyperHead(config, kernels)
        self.num_streams = config.hc_mult

    def make_layer(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        """Build layer `index` from compressed attention and a mixture of experts."""
        attention = self.make_attention(config, kernels, index)
        moe = self.make_moe(config, kernels, index)
        return HyperLayer(config, kernels, attention, moe)

    def make_attention(self, config: Any, kernels: Kernels, index: int) -> CompressedAttention:
        """Build attention over a sliding window, and over compressed entries unless the layer has the window alone."""
        layer_type = config.layer_types[index]
        ratio = None if layer_type == "sliding_attention" else config.compress_rates.get(layer_type, 0)
        rotary = Rotary(interleaved=True, partial=True, layer_type="main" if ratio is None else "compress")
        has_indexer = layer_type.startswith("compressed_sparse")
        return CompressedAttention(config, kernels, rotary, ratio=ratio, selects=has_indexer)

    def make_moe(self, config: Any, kernels: Kernels, index: int) -> MoE:
        """Build a mixture with one shared expert. In a `hash_moe` layer, a table gives each token id its experts."""
        routes_by_token_id = config.mlp_layer_types[index] == "hash_moe"
        experts = Experts(
            kernels,
            config.n_routed_experts,
            config.hidden_size,
            config.moe_intermediate_size,
            config.hidden_act,
            limit=config.swiglu_limit,
            shared=config.moe_intermediate_size,
        )
        return MoE(
            kernels,
            experts,
            config.num_experts_per_tok,
            score=config.scoring_func,
            scale=config.routed_scaling_factor,
            corrected=not routes_by_token_id,
            table=config.vocab_size if routes_by_token_id else 0,
        )

    def embed(self, step: Step) -> tuple[Tensor, ...]:
        """Return the first layer's inputs, in which every residual stream starts as the token's embedding."""
        hidden = self.embed_tokens(step.input_ids, step.inputs.get("input_embeds"))
        streams = hidden[:, None].expand(-1, self.num_streams, -1)
        return HyperLayer.carry_of(streams)

    def finish(self, carry: tuple[Tensor, ...]) -> Tensor:
        """Merge the residual streams, and return the normalised result [tokens, hidden]."""
        return self.norm(self.hc_head(carry))
