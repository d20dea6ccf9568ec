"""The building blocks of model files. docs/port-a-model.md describes them."""

from tritium.batch.tables import Step, TokenInput
from tritium.kernels.dispatch import Kernels
from tritium.models.attention import Attention, Cache, layer_window
from tritium.models.caches import Context
from tritium.models.compressed import CompressedAttention
from tritium.models.decoder import Decoder
from tritium.models.experts import Experts, MoE
from tritium.models.gated_attention import GatedAttention
from tritium.models.hyper_connections import HyperHead, HyperLayer
from tritium.models.latent import LatentAttention
from tritium.models.layers import MLP, Embedding, GatedMLP, LayerNorm, Linear, RMSNorm, parameter
from tritium.models.ngram import NgramEmbedding
from tritium.models.pooling import PoolingConfig
from tritium.models.recurrent import GatedDeltaNet, Mamba2
from tritium.models.rope import Rotary
from tritium.models.sparse import SparseAttention

__all__ = [
    "MLP",
    "Attention",
    "Cache",
    "CompressedAttention",
    "Context",
    "Decoder",
    "Embedding",
    "Experts",
    "GatedAttention",
    "GatedDeltaNet",
    "GatedMLP",
    "HyperHead",
    "HyperLayer",
    "Kernels",
    "LatentAttention",
    "LayerNorm",
    "Linear",
    "Mamba2",
    "MoE",
    "NgramEmbedding",
    "PoolingConfig",
    "RMSNorm",
    "Rotary",
    "SparseAttention", "Step",
    "TokenInput",
    "layer_window",
    "parameter",
]  # fmt: skip
