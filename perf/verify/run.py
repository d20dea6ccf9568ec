"""Verifies a model against a reference, and gives the verdict.

There are four passes. The first compares each module alone, and the second lets errors add up through the whole model.
The third compares each layer's settings at the real size, and the fourth decode under graphs with eager decode.
"""

import gc
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tritium.engine.worker.runner import Runner
from tritium.errors import InputError
from tritium.models.choice import ModelChoice
from tritium.models.decoder import Decoder
from tritium.models.loading.loader import Misfit
from tritium.perf.driver import Driver, fixed_length
from tritium.perf.verify.layer_settings import compare_settings
from tritium.perf.verify.probe import Finding
from tritium.perf.verify.reference import Reference
from tritium.perf.verify.scenarios import TINY_TOLERANCE, ProbedEngine

# The engine options that `verify` decides for itself.
_FIXED_OPTIONS = (
    "dtype",
    "load_format",
    "page_size",
    "chunked_prefill_size",
    "max_total_tokens",
    "max_running_requests",
    "context_length",
    "disable_radix_cache",
    "enable_torch_compile",
)


@dataclass
class Verdict:
    """The report of one run of `verify`. The fields' names are those of the JSON report."""

    architecture: str
    origin: str
    reference: str
    tiny: bool
    scenarios: list[str] = field(default_factory=list)  # the names of the scenarios that ran
    modules: dict[str, float] = field(default_factory=dict)  # each module's largest error
    result_error: float | None = None
    differences: list[Finding] = field(default_factory=list)  # in the order in which they arose
    not_compared: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        """Whether every module was compared, and none differed."""
        return not self.differences and not self.not_compared


def check_options(options: dict[str, Any]) -> None:
    """Refuse the engine options that `verify` cannot honour."""
    for name in _FIXED_OPTIONS:
        if options.get(name) not in (None, "float32", "auto"):
            raise InputError(f"verify runs in float32, with small steps and pages of its own; it takes no {name}")
    for name in ("tp_size", "pp_size", "dp_size"):
        if options.get(name, 1) != 1:
            raise InputError(f"verify watches the modules of one process; it takes no {name}")
    if options.get("quantization") or options.get("kv_cache_dtype", "auto") != "auto":
        raise InputError("verify compares exact values; it takes no quantization or kv_cache_dtype")
    if options.get("enable_pdmux"):
        raise InputError("verify follows whole steps; it takes no enable_pdmux")


def verify(choice: ModelChoice, reference: Reference, options: dict[str, Any]) -> Verdict:
    """Run the chosen model on the reference's sequences, and return how it differs from the reference."""
    if choice.task != reference.task:
        raise InputError(f"the reference was made to {reference.task}, and this model is loaded to {choice.task}")
    has_media = any(key.endswith("/media") for key in reference.tensors)
    if has_media and not choice.family.towers:
        raise InputError("the reference was made with media, which only a native file can take")

    verdict = Verdict(choice.checkpoint.architecture, choice.origin, reference.source, reference.tiny)
    real_choice = choice
    with tempfile.TemporaryDirectory() as folder:
        choice = _as_the_reference_ran(choice, reference, Path(folder))
        try:
            engine = ProbedEngine(choice, reference, options)
        except Misfit as misfit:
            verdict.differences = _weight_findings(misfit)
            return verdict
        _compare_modules(engine, verdict)

        has_model_file = choice.origin != "transformers"
        if verdict.passed and has_model_file and reference.layer_settings and isinstance(engine.probe.model, Decoder):
            verdict.scenarios.append("each layer's settings, with the real config")
            verdict.differences += compare_settings(
                real_choice, engine.probe.model, choice.config, reference.layer_settings
            )

        has_graphs = engine.probe.model.capturable and not options.get("disable_cuda_graph")
        decodes_plain_text = reference.task == "generate" and "short/media" not in reference.tensors
        if verdict.passed and has_graphs and decodes_plain_text:
            graph_options = engine.options | {"disable_cuda_graph": False}
            ids = engine.sequences["short"]
            del engine  # so that the weights need not fit twice
            gc.collect()
            verdict.scenarios.append("decode under graphs")
            verdict.differences += _compare_graphs_with_eager(Driver(graph_options, choice=choice), ids)
    return verdict


def _as_the_reference_ran(choice: ModelChoice, reference: Reference, folder: Path) -> ModelChoice:
    """Return the choice with the reference's config and no pooling stages. Tiny weights are written to `folder`."""
    weights_folder = reference.write_weights(folder) if reference.tiny else None
    checkpoint = choice.checkpoint.with_settings(reference.settings, weights_folder)
    config = checkpoint.config(like=choice.family.model_type)
    pooling = choice.pooling._replace(stages=(), max_tokens=None)
    return replace(choice, checkpoint=checkpoint, config=config, pooling=pooling)


def _weight_findings(misfit: Misfit) -> list[Finding]:
    """Return a finding for each weight on which the checkpoint and the model disagree."""
    missing, unused, misshapen = misfit.fit
    problems = dict.fromkeys(unused, "is in the checkpoint, and has no place in the model")
    problems |= misshapen
    problems |= dict.fromkeys(missing, "is in the model, and not in the checkpoint")
    return [Finding(weight.rpartition(".")[0], f"{weight} {problem}") for weight, problem in problems.items()]


def _compare_modules(engine: ProbedEngine, verdict: Verdict) -> None:
    """Fill the verdict in from the scenarios, run first with the reference's tensors substituted and then without."""
    probe = engine.probe
    for substitutes in (True, False):
        probe.substitutes = substitutes
        for scenario in engine.run_scenarios():
            if substitutes:
                verdict.scenarios.append(scenario)
            verdict.differences = _first_of_each_module(probe.findings, scenario)
            if verdict.differences:
                break
        if verdict.differences:
            break

    verdict.modules = {probe.label(name): error for name, error in probe.errors.items()}
    verdict.result_error = engine.result_error
    if not verdict.differences:
        verdict.not_compared = probe.not_compared()


def _first_of_each_module(findings: list[Finding], scenario: str) -> list[Finding]:
    """Return each module's first finding, with the scenario added to where it arose."""
    by_module: dict[str, Finding] = {}
    for finding in findings:
        where = f"{finding.where}, with {scenario}" if finding.where else f"with {scenario}"
        by_module.setdefault(finding.module, replace(finding, where=where))
    return list(by_module.values())


def _compare_graphs_with_eager(driver: Driver, ids: list[int]) -> list[Finding]:
    """Compare decode under graphs with eager decode, which has passed. A graph's replay bypasses the probe's hooks."""
    with_graphs = _decode_logprobs(driver, ids)
    assert isinstance(driver.core.runner, Runner)
    driver.core.runner.graphs.clear()
    driver.core.flush()
    eager = _decode_logprobs(driver, ids)

    error = float((with_graphs - eager).abs().max())
    if error <= TINY_TOLERANCE:
        return []
    hint = "Python state that changes between steps: a graph replays the step without it"
    return [Finding("the model", "its logprobs differ under graphs", error, hint=hint)]


def _decode_logprobs(driver: Driver, ids: list[int]) -> Tensor:
    """Prompt with the first half of `ids`, decode as many tokens greedily, and return their logprobs."""
    half = len(ids) // 2
    job = driver.submit(ids[:half], fixed_length(half), return_logprob=True)
    driver.finish()
    entries = driver.results[job]["meta_info"]["output_token_logprobs"]
    return torch.tensor([logprob for logprob, _, _ in entries])
