"""From options to a runner that is ready: device, model, pool, compilation and graphs."""

import logging
import re
from dataclasses import replace
from typing import Any

import torch

import tritium.kernels.catalog  # noqa: F401  (declares the implementations)
from tritium.batch.limits import Limits
from tritium.compiler.buckets import Buckets
from tritium.compiler.graphs import capturer
from tritium.compiler.regional import CompiledLayers
from tritium.compiler.streams import Stream, stream_for
from tritium.engine.options import Options
from tritium.engine.pool import pool_pages
from tritium.engine.runner import Runner
from tritium.errors import InputError
from tritium.kernels.dispatch import Kernels
from tritium.models.checkpoint import Checkpoint
from tritium.models.loader import load_model, pack_weights, randomise
from tritium.models.registry import find_family
from tritium.models.rope import longest_context
from tritium.plugins import load_plugins

_log = logging.getLogger("tritium")

# The largest (decode, ragged) steps with graphs. Past 2,048 tokens the GPU hides the launches; a recording on a CPU
# keeps every intermediate tensor, so its buckets are few.
_GPU_BUCKETS = 8192, 2048
_RECORDED_BUCKETS = 8, 64


def open_checkpoint(options: Options) -> Checkpoint:
    load_plugins(options.plugins)
    checkpoint = Checkpoint(options.model_path, options.revision, options.overrides(), options.trust_remote_code)
    find_family(checkpoint.architecture)
    return checkpoint


def choose_device(name: str) -> torch.device:
    gpus = torch.cuda.device_count() if name != "cpu" else 0
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not re.fullmatch(r"auto|cuda(:\d{1,3})?", name):
        raise InputError(f"device must be auto, cpu, cuda or cuda:N, got {name!r}")
    index = int(name.partition(":")[2] or 0)
    if index >= gpus:
        raise InputError(f"device={name!r}, but torch finds {gpus} CUDA devices")
    return torch.device("cuda", index)


def choose_dtype(options: Options, config: Any, device: torch.device) -> torch.dtype:
    if options.dtype != "auto":
        return getattr(torch, options.dtype)
    return stored_dtype(config) if device.type != "cpu" else torch.float32


def stored_dtype(config: Any) -> torch.dtype:
    return config.dtype or torch.bfloat16


def choose_limits(options: Options, config: Any, device: torch.device) -> Limits:
    longest = longest_context(config)
    if options.context_length and options.context_length > longest:
        raise InputError(f"context_length={options.context_length} is more than the model's {longest}")
    max_len = min(options.context_length or longest, options.max_total_tokens or longest)
    chunk, rows = options.chunked_prefill_size or (1024 if device.type == "cpu" else 8192), options.max_running_requests
    return Limits(
        rows, max_len, max_len if chunk < 0 else min(chunk, rows * max_len), options.page_size, config.vocab_size
    )


def start_runner(
    options: Options, checkpoint: Checkpoint, stream: Stream | None = None, record: bool = False
) -> tuple[Runner, int]:
    """The runner and its pool's pages. `stream` and `record` put the test twins in place on a CPU."""
    config, device = checkpoint.config(), choose_device(options.device)
    stream = stream or stream_for(device)
    kernels = Kernels(
        device,
        choose_dtype(options, config, device),
        options.kernel_backend,
        options.attention_backend,
        options.tuning_dir,
    )
    family, limits = find_family(checkpoint.architecture), choose_limits(options, config, device)
    if options.load_format == "dummy":
        model = randomise(family(config, kernels, limits.max_len), options.random_seed or 0, stored_dtype(config))
    else:
        model = load_model(family, checkpoint, config, kernels, limits.max_len)
    pack_weights(model, kernels)
    runner = Runner(model, kernels, replace(limits, groups=len(model.groups)), stream)

    buckets = choose_buckets(options, runner.limits, device, record)
    num_pages = pool_pages(options, runner, buckets)
    runner.allocate(num_pages)
    if options.enable_torch_compile:
        runner.rehearse(buckets.shape(1, uniform=True))  # eagerly, so that inlined ops count as having run
        runner.compiled = CompiledLayers()
    interprets = any(each.default.interpreted_on(device) for each in kernels.bound.values())
    if device.type == "cuda" or interprets or runner.compiled or buckets.shapes():
        runner.warm_up(buckets, capturer(device))
    if buckets.shapes() and not runner.graphs:
        _log.warning("CUDA graphs are off: the torch implementations read lengths on the host")
    return runner, num_pages


def choose_buckets(options: Options, limits: Limits, device: torch.device, record: bool = False) -> Buckets:
    on_gpu = device.type == "cuda"
    if options.disable_cuda_graph or not (on_gpu or record or options.kernel_backend == "triton"):
        return Buckets(limits, 0, 0)
    uniform, ragged = _GPU_BUCKETS if on_gpu else _RECORDED_BUCKETS
    return Buckets(limits, options.cuda_graph_max_bs or uniform, ragged)
