"""Counters of multi-head latent attention: the size of DeepSeek V3's KV cache, and how much of it decode reads."""

from collections.abc import Iterator

import torch

from tritium.kernels.mla.op import latent_attention, latent_sample
from tritium.kernels.runtime.binding import Binding
from tritium.kernels.runtime.interpreter import interpret
from tritium.kernels.runtime.registry import Inputs
from tritium.kernels.runtime.target import Target
from tritium.perf.bench.workloads import with_model
from tritium.perf.check.ops import launches
from tritium.perf.counters.metric import counter
from tritium.perf.model_spec import ModelSpec
from tritium.perf.results import Metric

_CONTEXT_LEN = 100
_TP_SIZE = 8


def latent_counters(target: Target) -> Iterator[Metric]:
    """Yield `latent.*`: the cache's bytes for a token, and the bytes that one layer loads for it in decode."""
    model_spec = ModelSpec(with_model({"model_path": "deepseek-v3", "context_length": 128}), target)
    page_size = model_spec.limits.page_size
    layer_caches = model_spec.runner().kv_cache.caches[0]
    pools = [pool for cache in layer_caches for pool in cache]
    page_bytes = sum(pool[0].nbytes for pool in pools)
    yield counter("latent.cache_bytes_a_token", "bytes", {"pools": page_bytes}, page_size)

    num_heads = model_spec.config.num_attention_heads // _TP_SIZE
    entry_width = pools[0].shape[2]
    shape = (num_heads, entry_width, model_spec.config.kv_lora_rank, page_size)
    # float16 is as wide as bfloat16, so the bytes are the same.
    make = Inputs(torch.device("cpu"), torch.float16, full_size=False)
    sample = latent_sample(make, [1], [_CONTEXT_LEN], shape)
    binding = Binding(latent_attention, latent_attention.implementations["triton"], target)
    traffic = interpret(launches(binding, sample)[0])
    loaded = {"cache": traffic.loaded["cache"]}
    yield counter(f"latent.decode_loads_a_token_and_layer_at_tp{_TP_SIZE}", "bytes", loaded, _CONTEXT_LEN)
