"""DeepSeek V3.2 and GLM-5: DeepSeek V3 with sparse attention, in which an indexer selects each query's keys."""

from typing import Any

from torch import Tensor, nn

from tritium import InputError, register_model
from tritium.layers import Kernels, SparseAttention
from tritium.models.families.dense.llama import PreNormLayer
from tritium.models.families.mixtures.deepseek import DeepseekV3


class SparseLayer(PreNormLayer):
    """A pre-norm layer that may take a selection of keys from the layer before it, and pass one to the next.

    Between two layers that share a selection [tokens, top_k], it is passed after `hidden` and `residual`.
    """

    hands_mlp_to_norm = True

    def forward(self, hidden: Tensor, residual: Tensor, *rest: Any) -> Any:
        """Return the MLP's output, the residual stream, and the selection if the next layer needs it."""
        *selection, context, cache = rest
        hidden, residual = self.input_layernorm(hidden, residual)
        hidden, *selection = self.self_attn(hidden, context, cache, *selection)
        hidden, residual = self.post_attention_layernorm(hidden, residual)
        return self.mlp(hidden, context), residual, *selection


@register_model("DeepseekV32ForCausalLM")
class DeepseekV32(DeepseekV3):
    """DeepSeek V3.2, in which every layer has its own indexer."""

    model_type = "deepseek_v32"

    def make_layer(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        """Build layer `index` from two norms, sparse attention and an MLP."""
        norms = [self.make_norm(config, kernels, config.hidden_size) for _ in range(2)]
        attention = self.make_attention(config, kernels, index)
        mlp = self.make_mlp(config, kernels, index)
        return SparseLayer(norms, attention, mlp)

    def make_attention(self, config: Any, kernels: Kernels, index: int) -> Any:
        """Build sparse attention with an indexer."""
        return SparseAttention(config, kernels, indexes=True, hands_on=False, interleaved=False)

    def has_experts(self, config: Any, index: int) -> bool:
        """Return whether `mlp_layer_types` gives layer `index` experts."""
        return self.layer_type(config, "mlp_layer_types", index, ("sparse", "dense")) == "sparse"

    def layer_type(self, config: Any, field: str, index: int, allowed: tuple[str, ...]) -> str:
        """Return the entry for layer `index` in the config's list `field`, or `allowed[0]` past the last layer."""
        num_layers = config.num_hidden_layers
        if index >= num_layers:
            return allowed[0]
        layer_types = getattr(config, field)
        if len(layer_types) < num_layers or layer_types[index] not in allowed:
            raise InputError(f"{field} must give each of {num_layers} layers one of {', '.join(allowed)}")
        return layer_types[index]


@register_model("GlmMoeDsaForCausalLM")
class GlmMoeDsa(DeepseekV32):
    """GLM-5, in which a layer may reuse the selection of the layer before it instead of having an indexer."""

    model_type = "glm_moe_dsa"

    def make_attention(self, config: Any, kernels: Kernels, index: int) -> Any:
        """Build sparse attention, with an indexer if `indexer_types` calls this layer full."""
        indexer_type = self.layer_type(config, "indexer_types", index, ("full", "shared"))
        next_indexer_type = self.layer_type(config, "indexer_types", index + 1, ("full", "shared"))
        if index == 0 and indexer_type == "shared":
            raise InputError("indexer_types must begin with full: the first layer has no selection to share")
        return SparseAttention(
            config,
            kernels,
            indexes=indexer_type == "full",
            hands_on=next_indexer_type == "shared",
            interleaved=True,
            # SGLang and vLLM give the latents' norms the config's epsilon. transformers leaves them at DeepSeek's.
            eps=config.rms_norm_eps,
        )
