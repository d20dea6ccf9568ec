"""Counters of single Triton kernels: the bytes that they move, and the resources that their machine code uses."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping

import torch

from tritium.compiler.ahead_of_time import Build, build
from tritium.kernels.attention.op import attention
from tritium.kernels.catalog import ops
from tritium.kernels.runtime.binding import Binding
from tritium.kernels.runtime.interpreter import interpret
from tritium.kernels.runtime.launch import Launch, divert
from tritium.kernels.runtime.registry import Implementation, Inputs, Op, Sample
from tritium.kernels.runtime.target import INTERPRETER, Target
from tritium.perf.check.ops import bound_call, launches, takes
from tritium.perf.counters.metric import counter, plain_counter
from tritium.perf.results import Metric

_CPU = torch.device("cpu")
# The fields of a `Build` that are counted, with their units.
_RESOURCE_UNITS = {"registers": "registers", "spilled_bytes": "bytes", "shared_bytes": "bytes"}


def byte_counters() -> Iterator[Metric]:
    """Yield `bytes.*`: what each kernel loads and stores in the interpreter, on its op's small samples."""
    for op, implementation in _triton_implementations():
        yield from _byte_counters_of(op, implementation)


def build_counters(step_launches: Mapping[str, list[Launch]], target: Target) -> Iterator[Metric]:
    """Yield the registers, spills and shared memory of each kernel when it is built for `target`.

    `step_launches` has the launches of the model's steps, by the step's name. A kernel that the model does not use is
    built for the first full-size sample that it takes.
    """
    launches_by_label = dict(step_launches)
    used_kernels = {launch.kernel for step in step_launches.values() for launch in step}
    for op, implementation in _triton_implementations():
        if used_kernels.isdisjoint(implementation.source.kernels):
            launches_by_label[f"{op.name}/{implementation.name}"] = _first_launches(op, implementation, target)

    builds: dict[Hashable, Build] = {}
    for label, label_launches in launches_by_label.items():
        variants = {launch.variant(): launch for launch in label_launches}
        for variant, launch in variants.items():
            if variant not in builds:
                builds[variant] = build(launch, target)

        for kernel in dict.fromkeys(launch.name for launch in label_launches):
            kernel_builds = [builds[variant] for variant in variants if builds[variant].kernel == kernel]
            for resource, unit in _RESOURCE_UNITS.items():
                peak = max(getattr(built, resource) for built in kernel_builds)
                yield plain_counter(f"{target.name}.{label}/{kernel}.{resource}", unit, peak)


def _triton_implementations() -> Iterator[tuple[Op, Implementation]]:
    for op in ops.values():
        for implementation in op.implementations.values():
            if implementation.name == "triton" or implementation.source.kernels:
                yield op, implementation


def _byte_counters_of(op: Op, implementation: Implementation) -> Iterator[Metric]:
    """Yield the bytes of each kernel of an implementation. For attention, also K/V bytes loaded over those needed."""
    binding = Binding(op, implementation, INTERPRETER)
    bytes_by_kernel: defaultdict[str, Counter[str]] = defaultdict(Counter)
    decode_kv_loads = Counter[str]()
    decode_kv_needed = 0
    for sample in op.samples(Inputs(_CPU, torch.float32, full_size=False)):
        if not takes(binding, sample):
            continue
        if op.used(sample.args).get("fp8"):  # tests/kernels/test_fp8_ops.py counts an 8-bit cache's bytes
            continue
        loaded = _interpret_sample(binding, sample, bytes_by_kernel)
        if op is attention and sample.kind == "uniform":
            decode_kv_loads.update({f"loads of {name}": loaded[name] for name in ("k_cache", "v_cache")})
            query_and_output_bytes = 2 * sample.args[0].nbytes
            decode_kv_needed += op.cost(*sample.args).bytes - query_and_output_bytes

    prefix = f"bytes.{op.name}/{implementation.name}"
    for kernel, parts in bytes_by_kernel.items():
        yield counter(f"{prefix}/{kernel}", "bytes", parts)
    if decode_kv_loads.total():
        yield counter(f"{prefix}.decode_kv_loaded", "of those needed", decode_kv_loads, decode_kv_needed)


def _interpret_sample(
    binding: Binding, sample: Sample, bytes_by_kernel: defaultdict[str, Counter[str]]
) -> Counter[str]:
    """Run a sample, add its loads and stores to `bytes_by_kernel`, and return the bytes loaded from each argument."""
    loaded = Counter[str]()

    def run(launch: Launch) -> None:
        traffic = interpret(launch)
        loaded.update(traffic.loaded)
        moved = bytes_by_kernel[launch.name]
        moved.update({f"loads of {name}": num_bytes for name, num_bytes in traffic.loaded.items()})
        moved.update({f"stores to {name}": num_bytes for name, num_bytes in traffic.stored.items()})

    with divert(run):
        bound_call(binding, sample)()
    return loaded


def _first_launches(op: Op, implementation: Implementation, target: Target) -> list[Launch]:
    """Return the launches of the first full-size sample for which the implementation launches anything."""
    for sample in op.samples(Inputs(_CPU, torch.bfloat16, full_size=True, shapes_only=True)):
        if sample_launches := launches(Binding(op, implementation, target), sample):
            return sample_launches
    return []
