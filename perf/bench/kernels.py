"""`bench kernels`: every implementation of every op, and for attention its peers, on the same tensors."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from fnmatch import fnmatch
from functools import lru_cache, partial
from statistics import geometric_mean, median
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tritium.compiler.streams import stream_for
from tritium.engine.config.option_fields import check_options
from tritium.engine.config.options import Options
from tritium.engine.config.resolve import choose_device
from tritium.errors import InputError
from tritium.kernels.attention.flashinfer_backend import FlashInferAttention
from tritium.kernels.attention.op import attention, attention_sample
from tritium.kernels.catalog import ops
from tritium.kernels.runtime.binding import Binding
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.runtime.registry import Inputs, Op, Sample
from tritium.kernels.runtime.tuning import device_name, tables_for
from tritium.perf.bench.contenders import run_fresh
from tritium.perf.check.ops import bound_call
from tritium.perf.results import Metric, Results, hardware, library_versions, merged
from tritium.perf.roofline import measure_ceilings
from tritium.perf.timing import Rotation, Timer, interleaved
from tritium.plugins import load_plugins

_ROUNDS = 11
_HEADS = 32, 8, 128, 16  # Llama 3 8B's, on pages of 16
_MAX_CACHED_TOKENS = 1 << 21  # 8 GiB of keys and values


def _attention_shapes(device: torch.device) -> list[tuple[int, int, int]]:
    """(requests, query length, sequence length)"""
    if device.type != "cuda":
        return [(8, 1, 1024), (1, 1024, 1024)]
    decodes = [(batch, 1, length) for batch in (1, 8, 64, 256) for length in (1024, 8192, 32768)]
    prefills = [(1, length, length) for length in (1024, 4096, 16384)]
    return [shape for shape in decodes if shape[0] * shape[2] <= _MAX_CACHED_TOKENS] + prefills


def _samples(op: Op, make: Inputs) -> Iterator[Sample]:
    if op is not attention:
        return op.samples(make)
    shapes = _attention_shapes(make.device)
    return (attention_sample(make, [queries] * batch, [length] * batch, _HEADS) for batch, queries, length in shapes)


def _dense(sample: Sample) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values [requests, heads, tokens, dim], as peers that know no pages want them."""
    q, k_cache, v_cache, page_ids, rows = sample.args[:5]
    k, v = (cache[page_ids[rows]].flatten(1, 2).transpose(1, 2).contiguous() for cache in (k_cache, v_cache))
    return q.unflatten(0, (len(rows), -1)).transpose(1, 2).contiguous(), k, v


def sdpa(sample: Sample) -> Callable[[], Tensor]:
    """torch's attention; on a GPU, cuDNN's kernel."""
    from torch.nn.attention import SDPBackend, sdpa_kernel

    q, k, v = _dense(sample)

    def call() -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION) if q.is_cuda else nullcontext():
            return F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True)

    return call


def flex(sample: Sample) -> Callable[[], Tensor]:
    from torch.nn.attention.flex_attention import create_block_mask

    (q, k, v), mask = _dense(sample), None
    if q.shape[2] > 1:
        mask = create_block_mask(
            lambda b, h, query, key: query >= key, None, None, q.shape[2], k.shape[2], str(q.device)
        )
    compiled = _compiled_for(q.shape, k.shape)
    return partial(compiled, q, k, v, block_mask=mask, enable_gqa=True)


@lru_cache(1)
def _compiled_for(*shapes: torch.Size) -> Any:
    """Compiled anew for each shape, past dynamo's limit on recompiling."""
    from torch.nn.attention.flex_attention import flex_attention

    torch._dynamo.reset()
    return torch.compile(flex_attention, dynamic=False)


def bare_flashinfer(planner: FlashInferAttention, sample: Sample) -> Callable[[], Tensor]:
    """FlashInfer's kernels alone, without the zeroing of padding that an engine adds, and captured in prefill too."""
    planner.prepare(sample.layout)
    return partial(planner.wrapper.run, sample.args[0], tuple(sample.args[1:3]))


PEERS = {"sdpa": sdpa, "flex": flex}


def bench_kernels(
    options: dict[str, Any], pattern: str, repeats: int, log: Callable[[str], None], save: Callable[[Results], None]
) -> Results:
    """`pattern` is a glob over "op" or "op/implementation". Rounds in one process share its luck, so each repeat is a
    process, and gives one sample. `save` gets the first repeat's results so far, after each op."""
    results = time_once(options, pattern, log, save)
    torch.cuda.empty_cache()
    later = (run_fresh("kernels", {"options": options, "pattern": pattern})["metrics"] for _ in range(repeats - 1))
    results.metrics = merged([results.metrics, *([Metric(*each) for each in run] for run in later)])
    return results


def time_once(
    options: dict[str, Any],
    pattern: str,
    log: Callable[[str], None],
    save: Callable[[Results], None] = lambda results: None,
) -> Results:
    options = check_options(options, Options)
    if unused := options.keys() - {"device", "dtype", "tuning_dir", "plugins"}:
        raise InputError(
            f"the kernels suite has its own shapes and runs every implementation; it takes no {min(unused)}"
        )
    load_plugins(options.get("plugins", ()))
    stream_for(device := choose_device(options.get("device", "auto")))
    if (dtype := options.get("dtype", "auto")) == "auto":
        dtype = "bfloat16" if device.type == "cuda" else "float32"
    kernels = Kernels(device, getattr(torch, dtype), tuning_dir=options.get("tuning_dir"))
    environment = hardware(device_name(device)) | library_versions()
    results = Results("kernels", environment, options | {"dtype": dtype}, {"filter": pattern, "dtype": dtype}, [])
    for metrics in _time_ops(kernels, pattern, log):
        results.metrics += metrics
        save(results)
    if not results.metrics:
        raise InputError(f"--filter {pattern!r} matches no op or op/implementation that can be timed here")
    return results


@torch.no_grad()
def _time_ops(kernels: Kernels, pattern: str, log: Callable[[str], None]) -> Iterator[list[Metric]]:
    """Yield the metrics of each op that has any."""
    device = kernels.device
    ceilings = measure_ceilings(device, kernels.dtype)
    attention_times: list[tuple[bool, dict[str, float]]] = []
    for op in ops.values():
        metrics: list[Metric] = []
        tables = tables_for(op.name, kernels.device_name or "", kernels.tuning_dir)
        own = {name: each for name, each in op.implementations.items() if kernels.can_time(each)}
        names = [name for name in (*own, *(PEERS if op is attention else ())) if _matches(op, name, pattern)]
        for sample in _samples(op, Inputs(device, kernels.dtype, full_size=True)) if names else ():
            rotation, timers = Rotation(op, sample, device), {}
            for name in names:
                if name in own and not own[name].serves(kernels.target, op.key(*sample.args)):
                    continue
                try:
                    captured = True
                    if name == "flashinfer":
                        bind: Callable[[Sample], Any] = partial(bare_flashinfer, FlashInferAttention())
                    elif name in own:
                        bind = partial(bound_call, Binding(op, own[name], kernels.target, (), tables))
                        captured = sample.kind in own[name].captures
                    else:
                        bind = PEERS[name]
                    timers[name] = Timer(rotation, bind, captured)
                except Exception as error:
                    log(f"{op.name}/{name} does not run {sample.name}: {' '.join(str(error).split())[:200]}")
            cost, times = (
                op.cost(*sample.args),
                dict(zip(timers, interleaved(list(timers.values()), _ROUNDS), strict=True)),
            )
            for name, seconds in times.items():
                prefix = f"{op.name}/{name}/{sample.name}"
                figures = [
                    Metric(f"{prefix}.time", "us", "lower", [each * 1e6 for each in seconds]),
                    Metric(f"{prefix}.bandwidth", "GB/s", "higher", [cost.bytes / each / 1e9 for each in seconds]),
                    Metric(f"{prefix}.compute", "TFLOP/s", "higher", [cost.flops / each / 1e12 for each in seconds]),
                    Metric(
                        f"{prefix}.roofline_share",
                        "ratio",
                        "higher",
                        [ceilings.seconds(cost) / each for each in seconds],
                    ),
                ]
                metrics += [each._replace(control=name in PEERS) for each in figures]
            if op is attention:
                medians = {name: median(seconds) for name, seconds in times.items()}
                if (bound := kernels.bind(op).choose(op.key(*sample.args)).implementation.name) in medians:
                    medians["ours"] = medians[bound]  # what an engine would run
                attention_times.append((sample.kind == "uniform", medians | {"roofline": ceilings.seconds(cost)}))
        if op is attention:
            metrics += attention_ratios(attention_times, "ours")
        if metrics:
            yield metrics


def _matches(op: Op, name: str, pattern: str) -> bool:
    return fnmatch(op.name, pattern) or fnmatch(f"{op.name}/{name}", pattern)


def attention_ratios(times: list[tuple[bool, dict[str, float]]], ours: str) -> list[Metric]:
    """Our speed over the best of some peers: the geometric mean over decode shapes, or over prefill shapes."""
    metrics = []
    for name, decode, peers in (
        ("decode_vs_flashinfer", True, ["flashinfer"]),
        ("decode_vs_roofline", True, ["roofline"]),
        ("prefill_vs_best_peer", False, ["sdpa", "flashinfer"]),
    ):
        shapes = [own for uniform, own in times if uniform == decode and ours in own and own.keys() & peers]
        if ratios := [min(own[peer] for peer in peers if peer in own) / own[ours] for own in shapes]:
            metrics.append(Metric(f"attention.{name}", "x", "higher", [geometric_mean(ratios)]))
    return metrics
