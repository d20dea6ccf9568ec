"""GPT-2."""

from typing import Any

from torch import Tensor, nn

from tritium import register_model
from tritium.layers import MLP, Attention, Embedding, Kernels, LayerNorm, Step
from tritium.models.families.dense.llama import PreNormDecoder


@register_model("GPT2LMHeadModel")
class GPT2(PreNormDecoder):
    """GPT-2: learned positions, LayerNorm, and weights that are stored as [inputs, outputs]."""

    model_type = "gpt2"
    renames = {
        r"^transformer\.": "",
        r"^wte": "embed_tokens",
        r"^ln_f": "norm",
        r"^h\.": "layers.",
        "ln_1": "input_layernorm",
        "ln_2": "post_attention_layernorm",
        r"\.attn\b": ".self_attn",
        "c_attn": "qkv_proj",
        "attn.c_proj": "attn.o_proj",
        "c_fc": "up_proj",
        "c_proj": "down_proj",
    }
    ignores = (r"self_attn\.(masked_)?bias$",)  # checkpoints store the causal mask under these names

    def build(self, config: Any, kernels: Kernels) -> None:
        """Also build the table of position embeddings, `wpe`."""
        super().build(config, kernels)
        self.wpe = Embedding(kernels, config.max_position_embeddings, config.hidden_size)

    def embed(self, step: Step) -> tuple[Tensor, ...]:
        """Return the token and position embeddings, which the first norm adds."""
        tokens = self.embed_tokens(step.input_ids, step.inputs["input_embeds"])
        positions = self.wpe(step.positions[0])
        return tokens, positions

    def make_norm(self, config: Any, kernels: Kernels, width: int) -> LayerNorm:
        """Build a LayerNorm."""
        return LayerNorm(kernels, width, config.layer_norm_epsilon)

    def make_attention(self, config: Any, kernels: Kernels, index: int) -> Attention:
        """Build attention with one stored QKV weight and no rotary embedding."""
        head_dim = config.hidden_size // config.num_attention_heads
        scale = head_dim**-0.5 if config.scale_attn_weights else 1.0
        if config.scale_attn_by_inverse_layer_idx:
            scale /= index + 1
        return Attention(
            config,
            kernels,
            rotary=None,
            qkv_bias=True,
            out_bias=True,
            scale=scale,
            fused=True,
            transposed=True,
        )

    def make_mlp(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        """Build an MLP without a gate."""
        width = config.n_inner or 4 * config.hidden_size
        return MLP(kernels, config.hidden_size, width, config.activation_function, bias=True, transposed=True)
