"""Every built-in op and implementation. This folder is not a regular package, so nothing can discover them."""

import tritium.kernels.accepting
import tritium.kernels.activation
import tritium.kernels.attention_flashinfer
import tritium.kernels.attention_shared
import tritium.kernels.attention_torch
import tritium.kernels.attention_triton
import tritium.kernels.compression
import tritium.kernels.convolution
import tritium.kernels.dealing
import tritium.kernels.expert_linear
import tritium.kernels.gated_activation
import tritium.kernels.gated_norm
import tritium.kernels.gather
import tritium.kernels.head_linear
import tritium.kernels.hyper_connections
import tritium.kernels.index_keys
import tritium.kernels.indexing_triton
import tritium.kernels.latent_cache
import tritium.kernels.latent_expanded
import tritium.kernels.latent_flashinfer
import tritium.kernels.latent_triton
import tritium.kernels.linear
import tritium.kernels.linear_rows
import tritium.kernels.linear_triton
import tritium.kernels.lookup
import tritium.kernels.lowering
import tritium.kernels.lowering_nodes
import tritium.kernels.masking
import tritium.kernels.merging
import tritium.kernels.mrope
import tritium.kernels.native.lora
import tritium.kernels.native.ops
import tritium.kernels.native.quantised
import tritium.kernels.ngram
import tritium.kernels.norm
import tritium.kernels.paging
import tritium.kernels.quantised_triton
import tritium.kernels.recurrence_triton
import tritium.kernels.rotary
import tritium.kernels.router
import tritium.kernels.routing
import tritium.kernels.sampling_torch
import tritium.kernels.sampling_triton
import tritium.kernels.scatter
import tritium.kernels.shards
import tritium.kernels.shared_rows
import tritium.kernels.tree
from tritium.kernels.language import HAS_TRITON
from tritium.kernels.registry import Cost, Key, Sample, Space, op, ops

if HAS_TRITON:
    import tritium.kernels.attention_hopper  # noqa: F401

__all__ = ["Cost", "Key", "Sample", "Space", "op", "ops"]
