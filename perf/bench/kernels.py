"""`bench kernels` times every implementation of every op on the same tensors, and attention's peers too."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import lru_cache, partial
from statistics import geometric_mean, median
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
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
from tritium.kernels.runtime.registry import Cost, Inputs, Op, Sample
from tritium.kernels.runtime.tuning import device_name, tables_for
from tritium.perf import filters
from tritium.perf.bench.fresh_process import run_fresh
from tritium.perf.check.ops import bound_call
from tritium.perf.results import Metric, Results, hardware, library_versions, merged
from tritium.perf.roofline import Ceilings, measure_ceilings
from tritium.perf.timing import Rotation, Timer, interleaved
from tritium.plugins import load_plugins

_ROUNDS = 11
_WHAT_A_GLOB_MATCHES = "op or op/implementation that can be timed here"
# Query heads, KV heads and head size of Llama 3 8B, and the page size.
_ATTENTION_DIMS = (32, 8, 128, 16)
_MAX_CACHED_TOKENS = 1 << 21  # 8 GiB of keys and values


class _AttentionShape(NamedTuple):
    """A batch of equal requests."""

    batch_size: int
    query_len: int
    seq_len: int


class AttentionTimes(NamedTuple):
    """The median seconds on one attention shape, by the name of the implementation or the peer."""

    is_decode: bool
    seconds: dict[str, float]


def bench_kernels(
    options: dict[str, Any],
    globs: filters.Globs,
    repeats: int,
    log: Callable[[str], None],
    save: Callable[[Results], None],
) -> Results:
    """Time what matches any of the globs, which are over "op" or "op/implementation".

    Rounds in one process share its luck, so each repeat is a process and gives one sample. `save` gets the first
    repeat's results so far, after each op.
    """
    results = time_once(options, globs, log, save)
    torch.cuda.empty_cache()
    runs = [results.metrics]
    for _ in range(repeats - 1):
        report = run_fresh("kernels", {"options": options, "globs": globs})
        runs.append([Metric(*fields) for fields in report["metrics"]])
    results.metrics = merged(runs)
    return results


def time_once(
    options: dict[str, Any],
    globs: filters.Globs,
    log: Callable[[str], None],
    save: Callable[[Results], None] = lambda results: None,
) -> Results:
    """Run one repeat in this process. Each metric has a sample for each round."""
    options = check_options(options, Options)
    if unused := options.keys() - {"device", "dtype", "tuning_dir", "plugins"}:
        raise InputError(
            f"the kernels suite has its own shapes and runs every implementation; it takes no {min(unused)}"
        )
    load_plugins(options.get("plugins", ()))
    device = choose_device(options.get("device", "auto"))
    stream_for(device)
    dtype = options.get("dtype", "auto")
    if dtype == "auto":
        dtype = "bfloat16" if device.type == "cuda" else "float32"
    kernels = Kernels(device, getattr(torch, dtype), tuning_dir=options.get("tuning_dir"))
    environment = hardware(device_name(device)) | library_versions()
    workload = {"filter": filters.recorded(globs), "dtype": dtype}
    results = Results("kernels", environment, options | {"dtype": dtype}, workload, [])
    timeable = [f"{op.name}/{name}" for op in ops.values() for name in _timeable_names(op, kernels)]
    filters.check_each_matches(globs, [*ops, *timeable], _WHAT_A_GLOB_MATCHES)

    ceilings = measure_ceilings(device, kernels.dtype)
    for op in ops.values():
        if metrics := _time_op(op, kernels, ceilings, globs, log):
            results.metrics += metrics
            save(results)
    if not results.metrics:
        raise InputError(f"--filter {filters.recorded(globs)!r} matches no {_WHAT_A_GLOB_MATCHES}")
    return results


def _timeable_names(op: Op, kernels: Kernels) -> list[str]:
    """Return the names of the op's implementations that can be timed here, and of its peers."""
    names = [name for name, implementation in op.implementations.items() if kernels.can_time(implementation)]
    return [*names, *PEERS] if op is attention else names


@torch.no_grad()
def _time_op(
    op: Op, kernels: Kernels, ceilings: Ceilings, globs: filters.Globs, log: Callable[[str], None]
) -> list[Metric]:
    """Return the metrics of the op's implementations that match a glob, on each of its samples."""
    tables = tables_for(op.name, kernels.device_name or "", kernels.tuning_dir)
    names = _timeable_names(op, kernels)
    if not filters.is_selected(op.name, globs):
        names = [name for name in names if filters.is_selected(f"{op.name}/{name}", globs)]
    if not names:
        return []

    def make_timer(name: str, rotation: Rotation) -> Timer:
        if name == "flashinfer":
            return Timer(rotation, partial(bare_flashinfer, FlashInferAttention()), capture=True)
        if name not in op.implementations:
            return Timer(rotation, PEERS[name], capture=True)
        implementation = op.implementations[name]
        binding = Binding(op, implementation, kernels.target, (), tables)
        return Timer(rotation, partial(bound_call, binding), capture=rotation.sample.kind in implementation.captures)

    metrics = []
    attention_times = []
    for sample in _samples(op, Inputs(kernels.device, kernels.dtype, full_size=True)):
        key = op.key(*sample.args)
        rotation = Rotation(op, sample, kernels.device)
        timers = {}
        for name in names:
            if name in op.implementations and not op.implementations[name].serves(kernels.target, key):
                continue
            try:
                timers[name] = make_timer(name, rotation)
            except Exception as error:
                one_line_error = " ".join(str(error).split())
                log(f"{op.name}/{name} does not run {sample.name}: {one_line_error[:200]}")

        cost = op.cost(*sample.args)
        seconds_by_name = dict(zip(timers, interleaved(list(timers.values()), _ROUNDS), strict=True))
        for name, seconds in seconds_by_name.items():
            metrics += _speed_metrics(f"{op.name}/{name}/{sample.name}", seconds, cost, ceilings, name in PEERS)
        if op is attention:
            medians = {name: median(seconds) for name, seconds in seconds_by_name.items()}
            engine_choice = kernels.bind(op).choose(key).implementation.name
            if engine_choice in medians:
                medians["ours"] = medians[engine_choice]
            medians["roofline"] = ceilings.seconds(cost)
            attention_times.append(AttentionTimes(sample.kind == "uniform", medians))
    return metrics + attention_ratios(attention_times, "ours")


def _speed_metrics(prefix: str, seconds: list[float], cost: Cost, ceilings: Ceilings, is_peer: bool) -> list[Metric]:
    """Express one implementation's times in four ways. A peer's are control metrics: they are not tritium's code."""
    metrics = [
        Metric(f"{prefix}.time", "us", "lower", [time * 1e6 for time in seconds]),
        Metric(f"{prefix}.bandwidth", "GB/s", "higher", [cost.bytes / time / 1e9 for time in seconds]),
        Metric(f"{prefix}.compute", "TFLOP/s", "higher", [cost.flops / time / 1e12 for time in seconds]),
        Metric(f"{prefix}.roofline_share", "ratio", "higher", [ceilings.seconds(cost) / time for time in seconds]),
    ]
    return [metric._replace(control=is_peer) for metric in metrics]


def attention_ratios(times: list[AttentionTimes], ours: str) -> list[Metric]:
    """Return the speedups of `ours` over the best of some peers, as geometric means over decode or prefill shapes."""
    metrics = []
    for name, on_decode, peers in (
        ("decode_vs_flashinfer", True, ["flashinfer"]),
        ("decode_vs_roofline", True, ["roofline"]),
        ("prefill_vs_best_peer", False, ["sdpa", "flashinfer"]),
    ):
        speedups = []
        for is_decode, seconds in times:
            peer_seconds = [seconds[peer] for peer in peers if peer in seconds]
            if is_decode == on_decode and ours in seconds and peer_seconds:
                speedups.append(min(peer_seconds) / seconds[ours])
        if speedups:
            metrics.append(Metric(f"attention.{name}", "x", "higher", [geometric_mean(speedups)]))
    return metrics


def _samples(op: Op, inputs: Inputs) -> Iterator[Sample]:
    """Yield the op's own samples. Attention gets batches of equal requests instead, which its peers can run too."""
    if op is not attention:
        yield from op.samples(inputs)
        return
    for shape in _attention_shapes(inputs.device):
        query_lens = [shape.query_len] * shape.batch_size
        seq_lens = [shape.seq_len] * shape.batch_size
        yield attention_sample(inputs, query_lens, seq_lens, _ATTENTION_DIMS)


def _attention_shapes(device: torch.device) -> list[_AttentionShape]:
    if device.type != "cuda":
        return [_AttentionShape(8, 1, 1024), _AttentionShape(1, 1024, 1024)]
    decodes = []
    for batch_size in (1, 8, 64, 256):
        for seq_len in (1024, 8192, 32768):
            if batch_size * seq_len <= _MAX_CACHED_TOKENS:
                decodes.append(_AttentionShape(batch_size, 1, seq_len))
    prefills = [_AttentionShape(1, seq_len, seq_len) for seq_len in (1024, 4096, 16384)]
    return decodes + prefills


def sdpa(sample: Sample) -> Callable[[], Tensor]:
    """Return a call of torch's `scaled_dot_product_attention`. On a GPU it uses cuDNN's kernel."""
    from torch.nn.attention import SDPBackend, sdpa_kernel

    q, k, v = _dense_qkv(sample)

    def call() -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION) if q.is_cuda else nullcontext():
            return F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True)

    return call


def flex(sample: Sample) -> Callable[[], Tensor]:
    """Return a call of torch's compiled FlexAttention."""
    from torch.nn.attention.flex_attention import create_block_mask

    q, k, v = _dense_qkv(sample)
    query_len = q.shape[2]
    seq_len = k.shape[2]
    causal_mask = None
    if query_len > 1:
        causal_mask = create_block_mask(
            lambda batch, head, query, key: query >= key, None, None, query_len, seq_len, str(q.device)
        )
    return partial(_compile_flex(q.shape, k.shape), q, k, v, block_mask=causal_mask, enable_gqa=True)


def bare_flashinfer(backend: FlashInferAttention, sample: Sample) -> Callable[[], Tensor]:
    """Return a call of FlashInfer's kernels alone, without the zeroing of padding that an engine adds.

    It is planned beforehand, so unlike in an engine it can be captured in prefill too.
    """
    backend.prepare(sample.layout)
    q, k_cache, v_cache = sample.args[:3]
    return partial(backend.wrapper.run, q, (k_cache, v_cache))


PEERS = {"sdpa": sdpa, "flex": flex}


def _dense_qkv(sample: Sample) -> tuple[Tensor, Tensor, Tensor]:
    """Return queries, keys and values as [requests, heads, tokens, dim], for peers that have no paged cache."""
    q, k_cache, v_cache, page_ids, rows = sample.args[:5]
    from_pages = "requests pages slots heads dim -> requests heads (pages slots) dim"
    k = rearrange(k_cache[page_ids[rows]], from_pages)
    v = rearrange(v_cache[page_ids[rows]], from_pages)
    q = rearrange(q, "(requests tokens) heads dim -> requests heads tokens dim", requests=len(rows))
    return q.contiguous(), k.contiguous(), v.contiguous()


@lru_cache(1)
def _compile_flex(*shapes: torch.Size) -> Callable[..., Any]:
    """Compile FlexAttention anew for each shape. The reset gets past dynamo's limit on recompiling."""
    from torch.nn.attention.flex_attention import flex_attention

    torch._dynamo.reset()
    return torch.compile(flex_attention, dynamic=False)
