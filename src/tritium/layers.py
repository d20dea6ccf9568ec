"""The building blocks of model files. docs/port-a-model.md describes them."""

from tritium.batch.media import MAX_SPANS, Part
from tritium.batch.tables import Step, TokenInput
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.decoder import Decoder
from tritium.models.layers.attention.block_sparse import BlockSparseAttention
from tritium.models.layers.attention.compressed import CompressedAttention
from tritium.models.layers.attention.gated import GatedAttention
from tritium.models.layers.attention.mla import LatentAttention
from tritium.models.layers.attention.normed_values import NormedValueAttention
from tritium.models.layers.attention.rope import Rotary
from tritium.models.layers.attention.sparse import SparseAttention
from tritium.models.layers.attention.standard import Attention, Cache, Temperature, layer_window
from tritium.models.layers.caches import Context
from tritium.models.layers.embedding import Embedding
from tritium.models.layers.gated_residual import GatedResidual, GatedResidualLayer, streams_carry
from tritium.models.layers.hyper_connections import HyperHead, HyperLayer
from tritium.models.layers.linear import Linear
from tritium.models.layers.mlp import MLP, GatedMLP
from tritium.models.layers.moe.experts import Experts
from tritium.models.layers.moe.mixture import MoE
from tritium.models.layers.moe.stream_routed import StreamRoutedMoE
from tritium.models.layers.ngram_embedding import NgramEmbedding
from tritium.models.layers.norm import LayerNorm, RMSNorm
from tritium.models.layers.pre_norm import norm_then
from tritium.models.layers.recurrent.delta_net import GatedDeltaNet
from tritium.models.layers.recurrent.kimi_delta import KimiDeltaAttention
from tritium.models.layers.recurrent.mamba import Mamba2
from tritium.models.layers.recurrent.per_layer_ngrams import PerLayerNgrams
from tritium.models.layers.recurrent.short_convolution import ShortConvolution
from tritium.models.multimodal.model import Multimodal
from tritium.models.multimodal.processors import Processed, Processor
from tritium.models.pooling import PoolingConfig
from tritium.models.setup import ModelSetup
from tritium.models.weights.slots import parameter

__all__ = [
    "MAX_SPANS",
    "MLP",
    "Attention",
    "BlockSparseAttention",
    "Cache",
    "CompressedAttention",
    "Context",
    "Decoder",
    "Embedding",
    "Experts",
    "GatedAttention",
    "GatedDeltaNet",
    "GatedMLP",
    "GatedResidual",
    "GatedResidualLayer",
    "HyperHead",
    "HyperLayer",
    "Kernels",
    "KimiDeltaAttention",
    "LatentAttention",
    "LayerNorm",
    "Linear",
    "Mamba2",
    "MoE",
    "ModelSetup",
    "Multimodal",
    "NgramEmbedding",
    "NormedValueAttention",
    "Part",
    "PerLayerNgrams",
    "PoolingConfig",
    "Processed",
    "Processor",
    "RMSNorm",
    "Rotary",
    "ShortConvolution",
    "SparseAttention",
    "Step",
    "StreamRoutedMoE",
    "Temperature",
    "TokenInput",
    "layer_window",
    "norm_then",
    "parameter",
    "streams_carry",
]
