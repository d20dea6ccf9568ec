"""The counters, section by section."""

import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Any

from tritium.errors import InputError
from tritium.kernels.runtime.target import find_target
from tritium.perf.bench.workloads import describe, load_workloads, with_model
from tritium.perf.counters.device import CountingDevice
from tritium.perf.counters.ranks import rank_counters
from tritium.perf.counters.steps import CountedEngine
from tritium.perf.model_spec import ModelSpec
from tritium.perf.results import Metric, Results, library_versions

DEFAULT_MODEL = "llama-3.1-8b"
_REFUSED = ("device", "kernel_backend", "attention_backend", "tuning_dir", "max_total_tokens", "mem_fraction_static")


def bench_counters(
    options: dict[str, Any], workloads: Sequence[str], pattern: str, log: Callable[[str], None]
) -> Results:
    """`pattern` is a glob over the metrics' names. Sections that it cannot match do not run."""
    if refused := next((name for name in _REFUSED if name in options), None):
        raise InputError(f"the counters are of the default Triton path on sm_90 with a pool of their own: no {refused}")
    if options.get("pp_size", 1) != 1:
        raise InputError("the counters follow one rank through whole steps: no pp_size; `ranks.*` has a pipeline's")
    target = find_target("sm_90")
    from tritium.perf.counters.kernels import build_counters, byte_counters  # these import Triton
    from tritium.perf.counters.latent import latent_counters
    from tritium.perf.counters.recurrent import recurrent_counters
    from tritium.perf.counters.sparse import sparse_counters

    def wanted(section: str) -> bool:
        start = re.split(r"[*?\[]", pattern)[0]
        may_match = start.startswith(f"{section}.") or f"{section}.".startswith(start)
        if matches := may_match and fnmatchcase(section[0], re.match(r"\[.+?\]|", pattern)[0] or "*"):  # type: ignore[index]
            log(f"counting {section}")
        return matches

    model_spec = ModelSpec(with_model(options, DEFAULT_MODEL), target)
    if not model_spec.model.capturable:
        raise InputError(f"the counters need a native model file, and {model_spec.checkpoint.architecture} has none")
    named = {each.name: model_spec.requests(each) for each in load_workloads(workloads, model_spec.limits.vocab_size)}
    metrics: list[Metric] = []
    with (device := CountingDevice()).installed():
        engine = CountedEngine(model_spec, device)
        metrics += engine.step_counters() if wanted("step") else ()
        metrics += engine.host_counters() if engine.runner.model.generates and wanted("host") else ()
        for name, requests in named.items() if wanted("work") else ():
            metrics += engine.work_counters(name, requests)
        metrics += engine.compile_counters() if wanted("compile") else ()
        steps = list(engine.launches())
    metrics += rank_counters(target) if "model_path" not in options and wanted("ranks") else ()
    metrics += sparse_counters() if "model_path" not in options and wanted("sparse") else ()
    metrics += byte_counters() if wanted("bytes") else ()
    metrics += latent_counters(target) if "model_path" not in options and wanted("latent") else ()
    metrics += recurrent_counters() if "model_path" not in options and wanted("recurrent") else ()
    metrics += build_counters(steps, target) if wanted(target.name) else ()
    if not (metrics := [metric for metric in metrics if fnmatchcase(metric.name, pattern)]):
        raise InputError(f"--filter {pattern!r} matches no counter; try 'step.*' or 'bytes.attention*'")
    described = {name: describe(model_spec.description, requests) for name, requests in named.items()}
    recorded = {"model_path": DEFAULT_MODEL} | options | {"filter": pattern}
    return Results(
        "counters", library_versions(), recorded, described, metrics, {"kernels": model_spec.kernels.chosen()}
    )
