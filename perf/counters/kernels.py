"""Counters of single Triton kernels: the bytes that they move, and what their machine code uses."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator

import torch

from tritium.compiler.ahead_of_time import Build, build
from tritium.kernels.attention.op import attention
from tritium.kernels.catalog import ops
from tritium.kernels.runtime.binding import Binding
from tritium.kernels.runtime.interpreter import interpret
from tritium.kernels.runtime.launch import Launch, divert
from tritium.kernels.runtime.registry import Implementation, Inputs, Op
from tritium.kernels.runtime.target import INTERPRETER, Target
from tritium.perf.check.ops import bound_call, launches, takes
from tritium.perf.counters.steps import counter
from tritium.perf.results import Metric

_CPU = torch.device("cpu")


def _triton_implementations() -> Iterator[tuple[Op, Implementation]]:
    every = ((op, each) for op in ops.values() for each in op.implementations.values())
    return ((op, each) for op, each in every if each.name == "triton" or each.source.kernels)


def byte_counters() -> Iterator[Metric]:
    """Each implementation in the interpreter, on its op's small samples."""
    for op, implementation in _triton_implementations():
        moved: defaultdict[str, Counter[str]] = defaultdict(Counter)
        decode_loads, needed = Counter[str](), 0
        for sample in op.samples(Inputs(_CPU, torch.float32, full_size=False)):
            if not takes(binding := Binding(op, implementation, INTERPRETER), sample):
                continue
            if op.used(sample.args).get("fp8"):  # tests/kernels/test_fp8_ops.py counts an 8-bit cache's bytes
                continue
            loaded = Counter[str]()

            def run(launch: Launch, loaded: Counter[str] = loaded, moved: dict[str, Counter[str]] = moved) -> None:
                traffic = interpret(launch)
                loaded.update(traffic.loaded)
                moved[launch.name].update({f"loads of {name}": size for name, size in traffic.loaded.items()})
                moved[launch.name].update({f"stores to {name}": size for name, size in traffic.stored.items()})

            with divert(run):
                bound_call(binding, sample)()
            if op is attention and sample.kind == "uniform":
                decode_loads.update({f"loads of {name}": loaded[name] for name in ("k_cache", "v_cache")})
                needed += op.cost(*sample.args).bytes - 2 * sample.args[0].nbytes
        prefix = f"bytes.{op.name}/{implementation.name}"
        yield from (counter(f"{prefix}/{kernel}", "bytes", parts) for kernel, parts in moved.items())
        if decode_loads.total():
            yield counter(f"{prefix}.decode_kv_loaded", "of those needed", decode_loads, needed)


def build_counters(steps: Iterable[tuple[str, list[Launch]]], target: Target) -> Iterator[Metric]:
    """The kernels of the model's steps; and those that it does not use, on the first full-size sample they take."""
    named = dict(steps)
    used = {launch.kernel for each in named.values() for launch in each}
    for op, implementation in _triton_implementations():
        if used.isdisjoint(implementation.source.kernels):
            samples = op.samples(Inputs(_CPU, torch.bfloat16, full_size=True, hollow=True))
            started = (launches(Binding(op, implementation, target), sample) for sample in samples)
            named[f"{op.name}/{implementation.name}"] = next(filter(None, started), [])
    builds: dict[Hashable, Build] = {}
    for place, found in named.items():
        variants = {launch.variant(): launch for launch in found}
        builds |= {variant: build(launch, target) for variant, launch in variants.items() if variant not in builds}
        for kernel in dict.fromkeys(launch.name for launch in found):
            own = [builds[variant] for variant in variants if builds[variant].kernel == kernel]
            for name, unit in (("registers", "registers"), ("spilled_bytes", "bytes"), ("shared_bytes", "bytes")):
                most = max(getattr(each, name) for each in own)
                yield Metric(f"{target.name}.{place}/{kernel}.{name}", unit, "lower", [most], True)
