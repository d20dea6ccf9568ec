"""Imports every built-in op and implementation, which registers them in `ops`. Add a new op file to this list.

This folder is not a regular package, so nothing can discover the files by itself.
"""

import tritium.kernels.attention.flashinfer_backend
import tritium.kernels.attention.merge_states
import tritium.kernels.attention.shared_prefix
import tritium.kernels.attention.torch_sdpa
import tritium.kernels.attention.triton_kernels
import tritium.kernels.distributed.context_parallel
import tritium.kernels.distributed.shards
import tritium.kernels.fp8.experts
import tritium.kernels.fp8.fused
import tritium.kernels.fp8.gemv
import tritium.kernels.fp8.linear
import tritium.kernels.layers.activation
import tritium.kernels.layers.gated_activation
import tritium.kernels.layers.gated_norm
import tritium.kernels.layers.gated_streams
import tritium.kernels.layers.hyper_connections
import tritium.kernels.layers.ngram_embedding
import tritium.kernels.layers.ngram_heads
import tritium.kernels.layers.norm
import tritium.kernels.layers.qk_norm
import tritium.kernels.layers.query_temperature
import tritium.kernels.layers.rotary
import tritium.kernels.linear.gemv
import tritium.kernels.linear.normed
import tritium.kernels.linear.op
import tritium.kernels.linear.quantised.dense
import tritium.kernels.linear.quantised.experts
import tritium.kernels.linear.triton_kernels
import tritium.kernels.mla.cache_write
import tritium.kernels.mla.flashinfer_backend
import tritium.kernels.mla.head_linear
import tritium.kernels.mla.prefill
import tritium.kernels.mla.triton_kernels
import tritium.kernels.moe.combine
import tritium.kernels.moe.combined_linear
import tritium.kernels.moe.expert_linear
import tritium.kernels.moe.grouping
import tritium.kernels.moe.router_logits
import tritium.kernels.moe.router_triton
import tritium.kernels.native.families.latent
import tritium.kernels.native.families.recurrent
import tritium.kernels.native.families.routing
import tritium.kernels.native.ops
import tritium.kernels.native.products.amx
import tritium.kernels.native.products.integer
import tritium.kernels.native.products.linear
import tritium.kernels.native.products.lora
import tritium.kernels.native.products.quantised
import tritium.kernels.native.step
import tritium.kernels.recurrent.convolution
import tritium.kernels.recurrent.triton_kernels
import tritium.kernels.sampling.grammar_mask
import tritium.kernels.sampling.torch_sampler
import tritium.kernels.sampling.triton_kernels
import tritium.kernels.sparse.block_attention
import tritium.kernels.sparse.block_keys
import tritium.kernels.sparse.compression
import tritium.kernels.sparse.index_keys
import tritium.kernels.sparse.indexer_triton
import tritium.kernels.sparse.shared_kv
import tritium.kernels.speculative.accept
import tritium.kernels.speculative.lowering
import tritium.kernels.speculative.ngram_lookup
import tritium.kernels.speculative.perturb
import tritium.kernels.speculative.tree
import tritium.kernels.step.gather
import tritium.kernels.step.lowering
import tritium.kernels.step.mrope
import tritium.kernels.step.page_copy
import tritium.kernels.step.scatter
from tritium.kernels.runtime.language import HAS_TRITON
from tritium.kernels.runtime.registry import Cost, Key, Sample, Space, op, ops

if HAS_TRITON:
    import tritium.kernels.attention.hopper
    import tritium.kernels.mla.hopper  # noqa: F401

__all__ = ["Cost", "Key", "Sample", "Space", "op", "ops"]
