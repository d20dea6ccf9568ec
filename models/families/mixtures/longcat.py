"""LongCat-Flash, and Flash-Lite with its n-gram embeddings."""

from typing import Any

import torch
from torch import Tensor, nn

from tritium import InputError, register_model
from tritium.layers import Context, Decoder, Experts, GatedMLP, Kernels, LatentAttention, MoE, NgramEmbedding, Step

# transformers reads none of these config fields, and always computes as if they had these values.
_FIXED_FIELDS = {
    "mla_scale_q_lora": True,
    "mla_scale_kv_lora": True,
    "zero_expert_type": "identity",
    "norm_topk_prob": False,
    "router_bias": False,
}


class ShortcutLayer(nn.Module):
    """Two sublayers, each with attention and a dense MLP, and a mixture of experts on a shortcut around them.

    The mixture reads the first MLP's input, and its output joins the residual stream with the second MLP's.
    """

    def __init__(self, norms: list[nn.Module], attentions: list[nn.Module], mlps: list[nn.Module], moe: MoE) -> None:
        super().__init__()
        self.input_layernorm = nn.ModuleList(norms[:2])
        self.post_attention_layernorm = nn.ModuleList(norms[2:])
        self.self_attn = nn.ModuleList(attentions)
        self.mlps = nn.ModuleList(mlps)
        self.mlp = moe

    def forward(self, hidden: Tensor, residual: Tensor, context: Context, caches: Any) -> tuple[Tensor, Tensor]:
        """Return the layer's output and the residual stream. Each sublayer has its own KV cache and context."""
        hidden, residual = self.attend(0, hidden, residual, context, caches[0])
        shortcut = self.mlp(hidden, context)
        hidden = self.mlps[0](hidden, context)
        hidden, residual = self.attend(1, hidden, residual, context.others[0], caches[1])
        hidden = self.mlps[1](hidden, context)
        return hidden + shortcut, residual

    def attend(self, sublayer: int, hidden: Tensor, residual: Tensor, context: Context, cache: Any) -> Any:
        """Run a sublayer's attention between its two norms. Return its MLP's input and the residual stream."""
        hidden, residual = self.input_layernorm[sublayer](hidden, residual)
        hidden = self.self_attn[sublayer](hidden, context, cache)
        return self.post_attention_layernorm[sublayer](hidden, residual)


@register_model("LongcatFlashForCausalLM", "LongcatFlashNgramForCausalLM")
class LongcatFlash(Decoder):
    """LongCat-Flash: latent attention, and mixtures in which some experts are the identity and cost nothing."""

    model_type = "longcat_flash"
    renames = {r"\.router(\.classifier)?\b": ".gate"}
    ignores: tuple[str, ...] = (r"^mtp\.",)

    @classmethod
    def layer_count(cls, config: Any) -> int:
        """Return the number of shortcut layers, each of which has two sublayers."""
        return config.num_layers

    def build(self, config: Any, kernels: Kernels) -> None:
        """Check the config, and also build the n-gram embeddings if it has any."""
        super().build(config, kernels)
        for name, value in _FIXED_FIELDS.items():
            if getattr(config, name, value) != value:
                raise InputError(f"{name}={getattr(config, name)!r} is not supported in longcat_flash")
        self.ngram_embeddings = NgramEmbedding.of(config, kernels)

        # transformers 5.17 saves gate and up weights for the identity experts too, and never uses them.
        first_identity = config.n_routed_experts
        identity_ids = range(first_identity, first_identity + (config.zero_expert_num or 0))
        any_identity = "|".join(map(str, identity_ids))
        self.ignores += (rf"\.experts\.({any_identity})\.(gate|up)_proj\.",)

    def make_layer(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        """Build a shortcut layer."""
        hidden_size = config.hidden_size
        moe = self.make_moe(config, kernels)
        norms = [self.make_norm(config, kernels, hidden_size) for _ in range(4)]
        attentions = [self.make_attention(config, kernels) for _ in range(2)]
        mlps: list[nn.Module] = [
            GatedMLP(kernels, hidden_size, config.ffn_hidden_size, config.hidden_act) for _ in range(2)
        ]
        return ShortcutLayer(norms, attentions, mlps, moe)

    def make_attention(self, config: Any, kernels: Kernels) -> nn.Module:
        """Build latent attention, whose queries and latents are scaled up to make up for their low rank."""
        hidden_size = config.hidden_size
        query_rank = config.q_lora_rank or hidden_size
        latent_rank = config.kv_lora_rank or hidden_size
        query_scale = (hidden_size / query_rank) ** 0.5
        latent_scale = (hidden_size / latent_rank) ** 0.5
        return LatentAttention(config, kernels, query_scale=query_scale, latent_scale=latent_scale)

    def make_moe(self, config: Any, kernels: Kernels) -> MoE:
        """Build a mixture whose router also chooses among `zero_expert_num` identity experts."""
        width = config.expert_ffn_hidden_size
        experts = Experts(kernels, config.n_routed_experts, config.hidden_size, width, config.hidden_act)
        return MoE(
            kernels,
            experts,
            config.moe_topk,
            normalise=False,
            scale=config.routed_scaling_factor,
            float32=True,
            corrected=True,
            identities=config.zero_expert_num or 0,
        )

    def embed(self, step: Step) -> tuple[Tensor, ...]:
        """Return the token embeddings, mixed with the n-gram embeddings if any, and an empty residual stream."""
        hidden = self.embed_tokens(step.input_ids, step.inputs["input_embeds"])
        if self.ngram_embeddings:
            hidden = self.ngram_embeddings(step, hidden)
        return hidden, torch.zeros_like(hidden)
