"""Runs the reference's sequences through the real engine, across every boundary that it has."""

import gc
import tempfile
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tritium.batch.media import span_table
from tritium.batch.request import Plan, Readout, Request
from tritium.engine.core.job import Job
from tritium.engine.core.stages.encoders import EncoderStage
from tritium.engine.worker.runner import Runner
from tritium.errors import InputError
from tritium.models.choice import ModelChoice
from tritium.models.loading.loader import Misfit
from tritium.models.pooling import pool
from tritium.perf.driver import Driver, fixed_length
from tritium.perf.verify.media import example
from tritium.perf.verify.probe import Finding, Probe
from tritium.perf.verify.reference import Reference

# Of logprobs, and of other results' largest value. Real models are deep, and have outliers.
TINY_TOLERANCE, REAL_TOLERANCE = 1e-4, 1e-3
_FIXED = (
    "dtype", "load_format", "page_size", "chunked_prefill_size", "max_total_tokens", "max_running_requests",
    "context_length", "disable_radix_cache", "enable_torch_compile",
)  # fmt: skip


@dataclass
class Verdict:
    architecture: str
    origin: str
    reference: str
    tiny: bool
    scenarios: list[str] = field(default_factory=list)  # those that ran
    modules: dict[str, float] = field(default_factory=dict)  # each one's largest error
    result_error: float | None = None
    differences: list[Finding] = field(default_factory=list)  # the first comes first
    not_compared: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not self.differences and not self.not_compared


def check_options(options: dict[str, Any]) -> None:
    if fixed := next((name for name in _FIXED if options.get(name) not in (None, "float32", "auto")), None):
        raise InputError(f"verify runs in float32, with small steps and pages of its own; it takes no {fixed}")
    if sized := next((name for name in ("tp_size", "pp_size", "dp_size") if options.get(name, 1) != 1), None):
        raise InputError(f"verify watches the modules of one process; it takes no {sized}")
    if options.get("quantization") or options.get("kv_cache_dtype", "auto") != "auto":
        raise InputError("verify compares exact values; it takes no quantization or kv_cache_dtype")
    if options.get("enable_pdmux"):
        raise InputError("verify follows whole steps; it takes no enable_pdmux")


def verify(choice: ModelChoice, reference: Reference, options: dict[str, Any]) -> Verdict:
    checkpoint = choice.checkpoint
    with tempfile.TemporaryDirectory() as folder:
        changed = checkpoint.with_settings(
            reference.settings, reference.write_weights(Path(folder)) if reference.tiny else None
        )
        if choice.task != reference.task:
            raise InputError(f"the reference was made to {reference.task}, and this model is loaded to {choice.task}")
        if any(key.endswith("/media") for key in reference.tensors) and not choice.family.towers:
            raise InputError("the reference was made with media, which only a native file can take")
        config, pooling = (
            changed.config(like=choice.family.model_type),
            choice.pooling._replace(stages=(), max_tokens=None),
        )
        choice = replace(choice, checkpoint=changed, config=config, pooling=pooling)
        verdict = Verdict(checkpoint.architecture, choice.origin, reference.source, reference.tiny)
        try:
            trial = _Trial(choice, reference, options)
        except Misfit as misfit:
            missing, unused, misshapen = misfit.fit
            problems = dict.fromkeys(unused, "is in the checkpoint, and has no place in the model") | misshapen
            problems |= dict.fromkeys(missing, "is in the model, and not in the checkpoint")
            verdict.differences = [
                Finding(name.rpartition(".")[0], f"{name} {what}") for name, what in problems.items()
            ]
            return verdict
        _compare_modules(trial, verdict)
        own = trial.options | {"disable_cuda_graph": False}
        has_graphs = trial.probe.model.capturable and not options.get("disable_cuda_graph")
        if verdict.passed and has_graphs and trial.task == "generate" and "short/media" not in trial.tensors:
            ids = trial.ids["short"]
            del trial  # so that the weights need not fit twice
            gc.collect()
            verdict.scenarios.append("decode under graphs")
            verdict.differences += _replay_faults(Driver(own, choice=choice), ids)
    return verdict


def _replay_faults(driver: Driver, ids: list[int]) -> list[Finding]:
    """Graphs pass by the probe's hooks, so they are held to the eager engine, which the probe has passed."""
    logprobs = []
    for _ in "with graphs", "without":
        job = driver.submit(ids[: len(ids) // 2], fixed_length(len(ids) // 2), return_logprob=True)
        driver.finish()
        logprobs.append(torch.tensor([each[0] for each in driver.results[job]["meta_info"]["output_token_logprobs"]]))
        assert isinstance(driver.core.runner, Runner)
        driver.core.runner.graphs.clear()
        driver.core.flush()
    if (error := float((logprobs[0] - logprobs[1]).abs().max())) <= TINY_TOLERANCE:
        return []
    hint = "Python state that changes between steps: a graph replays the step without it"
    return [Finding("the model", "its logprobs differ under graphs", error, hint=hint)]


def _compare_modules(trial: "_Trial", verdict: Verdict) -> None:
    probe = trial.probe
    for probe.feeds in (True, False):
        for scenario in trial.scenarios():
            verdict.scenarios += [scenario] * probe.feeds
            for finding in probe.findings:
                finding.where = ", ".join(filter(None, [finding.where, f"with {scenario}"]))
                if all(finding.module != other.module for other in verdict.differences):
                    verdict.differences.append(finding)
            if verdict.differences:
                break
        if verdict.differences:
            break
    verdict.modules = {probe.label(name): error for name, error in probe.errors.items()}
    verdict.result_error, verdict.not_compared = trial.error, [] if verdict.differences else probe.unmatched()


class _Trial:
    def __init__(self, choice: ModelChoice, reference: Reference, options: dict[str, Any]) -> None:
        self.reference, self.tensors, self.task = reference, reference.tensors, reference.task
        self.ids = {key.partition("/")[0]: each.tolist() for key, each in self.tensors.items() if key.endswith("/ids")}
        self.max_len = min(choice.family.longest(choice.config), max(map(len, self.ids.values())) + 1)
        own = {"dtype": "float32", "page_size": 4, "max_total_tokens": 1024, "max_running_requests": 4}
        own |= {"context_length": self.max_len, "chunked_prefill_size": len(self.ids["chunked"]) // 2}
        own |= {"disable_cuda_graph": True, "skip_tokenizer_init": True, "model_impl": "native"}  # and no log line
        self.options = options | own
        self.driver = Driver(self.options, choice=choice)
        runner = self.driver.core.runner
        self.config = choice.config
        self.probe, self.launch = Probe(runner.model, reference), runner.launch
        runner.launch = self._launch  # type: ignore[method-assign]
        self.jobs: dict[Request, tuple[str, Job]] = {}
        self.plans: list[Plan] = []
        self.error: float | None = None

    def scenarios(self) -> Iterator[str]:
        """Each scenario's name once it has run. One that fails to cross its boundary is a finding too."""
        limits, generates = self.driver.scheduler.limits, self.task == "generate"
        window = min((each for i, each in enumerate(limits.windows) if each and i not in limits.recurrent), default=0)
        then = ", then decode" * generates
        self._run(["short"])
        yield f"a whole prompt{then}"
        self._run(["chunked"])
        if not limits.whole_prompts:
            self._expect(any(not plan.logit_lens.all() for plan in self.plans), "no prompt was cut into chunks")
            self._expect(window < len(self.ids["chunked"]), f"its window of {window} was not passed")
            what = " of a prompt with media" * ("chunked/media" in self.tensors) + ", past the window" * bool(window)
            yield f"chunks{what}{then}"
            self._run(["sibling"], hit=True)
            yield "a prefix hit"
        self._run(["short", "chunked", "sibling"] if generates else ["short", "sibling", "chunked", "short"])
        self._expect(any(len(set(plan.query_lens.tolist())) > 1 for plan in self.plans), "no step was mixed")
        yield "a mixed batch"
        if beyond := [name for name in ("long", "crossing") if 0 < len(self.ids.get(name, ())) < self.max_len]:
            for name in beyond if generates else beyond[:1]:
                self._run([name])
            yield "a long sequence, past any RoPE threshold"

    def _launch(self, plan: Plan, allocators: Any) -> Any:
        names = (self.jobs[self.driver.scheduler.requests[row]][0] for row in plan.rows.tolist())
        self.probe.places = list(
            zip(names, (plan.seq_lens - plan.query_lens).tolist(), plan.seq_lens.tolist(), strict=True)
        )
        self.plans.append(plan)
        return self.launch(plan, allocators)

    def _expect(self, happened: bool, otherwise: str) -> None:
        if not happened and not self.probe.findings:
            self.probe.findings.append(Finding("the model", f"it could not be verified: {otherwise}"))

    def _run(self, names: list[str], hit: bool = False) -> None:
        self.jobs, self.plans = {}, []
        replica = self.driver.replica
        encoders = replica.find_stage(EncoderStage)
        if not hit:
            replica.flush(except_stage=encoders)
        try:
            for name in names:
                job = self._submit(name, hit)
                self.jobs[job.request] = name, job
            with torch.inference_mode():
                while encoders and encoders.waiting:  # so that they all start together
                    replica.poll_stages()
                    time.sleep(0.001)
            self.driver.finish()
        except Exception as error:
            frame = next(
                each for each in traceback.extract_tb(error.__traceback__)[::-1] if "/torch/" not in each.filename
            )
            what = f"it raises {type(error).__name__}: {error} ({Path(frame.filename).name}, line {frame.lineno})"
            self.probe.findings.append(Finding(self.probe.label(self.probe.open[-1] if self.probe.open else ""), what))
            return
        for name, job in self.jobs.values():
            result = self.driver.results[job]
            self._expect(not hit or result["meta_info"]["cached_tokens"] > 0, "the prefix was not found in the cache")
            reason = result["meta_info"]["finish_reason"] or {}
            self._expect(reason["type"] != "abort", reason.get("message", ""))
            if not self.probe.findings:
                self._check_result(name, result)

    def _submit(self, name: str, hit: bool) -> Job:
        ids = self.ids[name]
        if self.task != "generate":
            wants_states = self.task == "embed" and not hit
            return self.driver.submit(
                ids, None, token_type_ids=self.tensors.get(f"{name}/types"), return_hidden_states=wants_states
            )
        decoded = min(len(ids) // 4, 6)  # the probe puts the reference's tokens in place of the sampled ones
        if f"{name}/media" in self.tensors:
            return self._submit_with_media(name, ids[:-decoded], decoded + 1, hit)
        scoring = {
            "return_logprob": True,
            "logprob_start_len": -1 if hit else 1,
            "token_ids_logprob": self.tensors["scored"],
        }
        return self.driver.submit(ids[:-decoded], fixed_length(decoded + 1), **scoring)

    def _submit_with_media(self, name: str, ids: list[int], count: int, hit: bool) -> Job:
        """Past the processor, which a config alone does not give."""
        media, params = (
            example(self.config, int(self.tensors[f"{name}/media"])),
            self.driver.input_processor.params(fixed_length(count)),
        )
        readout = Readout(True, None if hit else 1, token_ids=tuple(self.tensors["scored"].tolist()))
        request = Request(np.array(ids, np.int32), params, readout=readout)
        if media.ids:
            request.media = media.placed(self.config, ids)
            request.spans = span_table(request.media) if self.driver.scheduler.limits.spans else None
        else:
            request.source, request.values = media.items[0], {"encoder_lens": media.items[0].tokens}
        return self.driver.start(Job(request, (name,), None, stream=False))

    def _check_result(self, name: str, result: Any) -> None:
        meta, expected = result["meta_info"], self.tensors[f"{name}/result"]
        if self.task == "generate":
            scored = meta["input_token_ids_logprobs"] + meta["output_token_ids_logprobs"]
            got = torch.tensor([[logprob for logprob, _, _ in position] for position in scored])
            expected = expected[-len(got) :]
        elif self.task == "classify":
            got = torch.tensor(result["embedding"])
        elif "hidden_states" in meta:
            got = torch.tensor(meta["hidden_states"][0])
        else:
            got = torch.tensor([result["pooled_hidden_state"]])
            expected = pool(("lasttoken",), expected, torch.tensor([len(expected)]))
        scale = 1 if self.task == "generate" else max(float(expected.abs().max()), 1)
        error = float(torch.where(got == expected, 0, got - expected).abs().nan_to_num(1e30).max()) / scale
        self.error = max(self.error or 0, error)
        if error > (TINY_TOLERANCE if self.reference.tiny else REAL_TOLERANCE):
            kind = {"generate": "logprobs", "classify": "logits", "embed": "hidden states"}[self.task]
            if self.probe.feeds and self.task != "embed" and self.probe.layers:
                head = "lm_head" if self.task == "generate" else "score"
                finding = Finding(head, f"the {kind} differ", error, hint="the head's weight, bias, scale and cap")
            else:
                finding = Finding("the model", f"the {kind} differ, though no module does", error)
            self.probe.findings.append(finding)
