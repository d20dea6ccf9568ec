"""What DeepSeek V3's latent cache takes, and how much of it a decode step reads."""

from collections.abc import Iterator

import torch

from tritium.kernels.mla.op import latent_attention, latent_sample
from tritium.kernels.runtime.binding import Binding
from tritium.kernels.runtime.interpreter import interpret
from tritium.kernels.runtime.registry import Inputs
from tritium.kernels.runtime.target import Target
from tritium.perf.bench.workloads import with_model
from tritium.perf.check.ops import launches
from tritium.perf.counters.steps import counter
from tritium.perf.model_spec import ModelSpec
from tritium.perf.results import Metric

_CONTEXT, _RANKS = 100, 8


def latent_counters(target: Target) -> Iterator[Metric]:
    model_spec = ModelSpec(with_model({"model_path": "deepseek-v3", "context_length": 128}), target)
    pools, page_size = (
        [pool for cache in model_spec.runner().kv_cache.caches[0] for pool in cache],
        model_spec.limits.page_size,
    )
    yield counter("latent.cache_bytes_a_token", "bytes", {"pools": sum(pool[0].nbytes for pool in pools)}, page_size)

    config = model_spec.config
    shape = config.num_attention_heads // _RANKS, pools[0].shape[2], config.kv_lora_rank, page_size
    # float16 is as wide as bfloat16, so the bytes are the same.
    sample = latent_sample(Inputs(torch.device("cpu"), torch.float16, False), [1], [_CONTEXT], shape)
    binding = Binding(latent_attention, latent_attention.implementations["triton"], target)
    loaded = {"cache": interpret(launches(binding, sample)[0]).loaded["cache"]}
    yield counter(f"latent.decode_loads_a_token_and_layer_at_tp{_RANKS}", "bytes", loaded, _CONTEXT)
