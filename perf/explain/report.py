"""Turns a call's prediction into text, into JSON, and into files with the code of its kernels."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tritium.compiler.prediction.accuracy import held_out_error
from tritium.compiler.prediction.analysis import disassemble
from tritium.compiler.prediction.facts import LaunchFacts
from tritium.files import write_whole
from tritium.perf.explain.calls import CallPrediction, Part
from tritium.perf.explain.subjects import Subject


def title(subject: Subject) -> str:
    """Return the name of a subject, such as "linear/tiled on 32x1024x4096"."""
    return f"{subject.op.name}/{subject.implementation.name} on {subject.sample.name}"


def as_json(subject: Subject, prediction: CallPrediction) -> dict[str, Any]:
    """Return the object that `--format json` prints for one call."""
    error = held_out_error(prediction.kind)
    return {
        "op": subject.op.name,
        "implementation": subject.implementation.name,
        "sample": subject.sample.name,
        "config": prediction.config,
        "predicted_us": round(prediction.us, 3),
        "roofline_us": round(prediction.roofline_us, 3),
        "bound": prediction.bound,
        "advice": prediction.advice,
        "kind": prediction.kind,
        "held_out_error": error._asdict() if error else "unvalidated",
        "registers": prediction.registers,
        "shared_bytes": prediction.shared_bytes,
        "spilled_bytes": prediction.spilled_bytes,
        "occupancy": prediction.occupancy,
        "kernels": [_kernel_as_json(part) for part in prediction.parts],
    }


def _kernel_as_json(part: Part) -> dict[str, Any]:
    facts, timing, _ = part
    fields = {
        "name": facts.name,
        "kind": facts.kind,
        "predicted_us": round(timing.us, 3),
        "bound": timing.bound,
        "limits_us": {resource: round(us, 3) for resource, us in timing.limits_us.items()},
        "dram_bytes": round(timing.dram_bytes),
        "flops": round(facts.flops),
    }
    if not isinstance(facts, LaunchFacts):
        return fields
    return fields | {
        "registers": facts.registers,
        "shared_bytes": facts.shared_bytes,
        "spilled_bytes": facts.spilled_bytes,
        "occupancy": timing.occupancy,
        "num_warps": facts.num_warps,
        "resident_programs": timing.resident,
        "grid": facts.grid,
        "waves": round(timing.waves, 3),
        "distinct_bytes": round(facts.distinct_bytes),
        "l2_bytes": round(facts.requested_bytes),
        "inner_loop": _inner_loop(facts),
        "assumptions": facts.assumptions,
    }


def _inner_loop(facts: LaunchFacts) -> dict[str, Any] | None:
    """Return the trips of the busiest loop in the programs that enter it, and a warp's instructions in one trip."""
    loop = facts.inner_loop
    if loop is None:
        return None
    trips = loop.passes[loop.passes > 0] * loop.unrolled
    by_count = sorted(loop.code.instructions.items(), key=lambda item: -item[1])
    return {
        "mean_trips": round(float(trips.mean()), 1),
        "max_trips": round(float(trips.max()), 1),
        "instructions": {kind: count / loop.unrolled for kind, count in by_count},
    }


def as_text(subject: Subject, prediction: CallPrediction) -> str:
    """Return the paragraph that is printed for one call."""
    settings = " ".join(f"{axis}={value}" for axis, value in prediction.config.items())
    lines = [
        f"{title(subject)}  {settings}".rstrip(),
        f"  predicted {prediction.us:,.1f} us, roofline {prediction.roofline_us:,.1f} us"
        f" ({prediction.kind}; {prediction.error})",
        f"  bound: {prediction.bound}. {prediction.advice}",
    ]
    for part in prediction.parts:
        lines += _kernel_lines(part)
    return "\n".join(lines)


def _kernel_lines(part: Part) -> Iterator[str]:
    facts, timing, _ = part
    if not isinstance(facts, LaunchFacts):
        yield f"  library call {facts.name}: {timing.us:,.1f} us for {_size(facts.bytes)}, bound: {timing.bound}"
        return

    yield f"  kernel {facts.name}: {timing.us:,.1f} us, bound: {timing.bound}"
    yield (
        f"    built       {facts.registers} registers, {facts.spilled_bytes} bytes spilled,"
        f" {_size(facts.shared_bytes)} of shared memory, {facts.num_warps} warps"
    )
    yield (
        f"    grid        {' x '.join(map(str, facts.grid))} programs, {timing.resident} on a multiprocessor"
        f" (occupancy {timing.occupancy:.0%}), {timing.waves:.2f} waves"
    )
    if loop := _inner_loop(facts):
        instructions: Mapping[str, float] = loop["instructions"]
        kinds = ", ".join(f"{count:g} {kind}" for kind, count in instructions.items())
        yield f"    inner loop  {loop['mean_trips']:g} trips on average, {loop['max_trips']:g} at most"
        yield f"    each trip   {sum(instructions.values()):g} instructions: {kinds}"
    yield (
        f"    bytes       {_size(facts.distinct_bytes)} distinct, {_size(timing.dram_bytes)} through DRAM,"
        f" {_size(facts.requested_bytes)} through L2"
    )
    yield "    limits, us  " + ", ".join(f"{resource} {us:,.1f}" for resource, us in timing.limits_us.items())
    for assumption in facts.assumptions:
        yield f"    assumed     {assumption}"


def _size(num_bytes: float) -> str:
    return f"{num_bytes / 1e6:,.1f} MB" if num_bytes >= 1e6 else f"{num_bytes / 1e3:.1f} kB"


def dump_code(subject: Subject, prediction: CallPrediction, folder: Path) -> None:
    """Write the TTGIR, PTX and SASS of each kernel, as OP.IMPLEMENTATION.SAMPLE.POSITION.KERNEL.ptx and so on."""
    for position, part in enumerate(prediction.parts):
        if part.build is None:
            continue
        names = (subject.op.name, subject.implementation.name, subject.sample.name, str(position), part.facts.name)
        stem = ".".join(re.sub(r"[^\w=+]+", "-", name).strip("-") for name in names)
        compiled = part.build.compiled
        without_encoding = re.sub(r"\s*/\* 0x[0-9a-f]{16} \*/", "", disassemble(compiled))
        for suffix, code in (
            ("ttgir", compiled.asm["ttgir"]),
            ("ptx", compiled.asm["ptx"]),
            ("sass", without_encoding),
        ):
            write_whole(folder / f"{stem}.{suffix}", code)
