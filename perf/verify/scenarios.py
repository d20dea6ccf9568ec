"""Runs the reference's sequences through a real engine, in scenarios such as chunked prefill and a prefix hit."""

import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tritium.batch.media import span_table
from tritium.batch.request import Plan, Readout, Request
from tritium.engine.core.job import Job
from tritium.engine.core.stages.encoders import EncoderStage
from tritium.models.choice import ModelChoice
from tritium.models.pooling import pool
from tritium.perf.driver import Driver, fixed_length
from tritium.perf.verify.media import media_example
from tritium.perf.verify.probe import Chunk, Finding, Probe
from tritium.perf.verify.reference import Reference

# The error allowed in logprobs, and in other results as a share of their largest value.
TINY_TOLERANCE = 1e-4
REAL_TOLERANCE = 1e-3  # real models are deep, and have outliers

_RESULT_NAMES = {"generate": "logprobs", "classify": "logits", "embed": "hidden states"}


class _Submission(NamedTuple):
    """A job, and the name of the sequence that it runs."""

    sequence: str
    job: Job


class ProbedEngine:
    """An eager float32 engine with small steps and pages, whose model is hooked by a `Probe`."""

    def __init__(self, choice: ModelChoice, reference: Reference, options: dict[str, Any]) -> None:
        self.reference = reference
        self.tensors = reference.tensors
        self.task = reference.task
        self.config = choice.config
        self.sequences: dict[str, list[int]] = {
            key.partition("/")[0]: ids.tolist() for key, ids in self.tensors.items() if key.endswith("/ids")
        }
        max_sequence_len = max(len(ids) for ids in self.sequences.values())
        self.max_len = min(choice.family.longest(choice.config), max_sequence_len + 1)

        self.options = options | {
            "dtype": "float32",
            "page_size": 4,
            "max_total_tokens": 1024,
            "max_running_requests": 4,
            "context_length": self.max_len,
            "chunked_prefill_size": len(self.sequences["chunked"]) // 2,
            "disable_cuda_graph": True,
            "skip_tokenizer_init": True,
            "model_impl": "native",  # the model is chosen already; this spares the log line about a fallback
        }
        self.driver = Driver(self.options, choice=choice)
        runner = self.driver.core.runner
        self.probe = Probe(runner.model, reference)
        self._runner_launch = runner.launch
        runner.launch = self._launch  # type: ignore[method-assign]

        self.result_error: float | None = None  # the largest so far
        self._submissions: dict[Request, _Submission] = {}  # of the latest batch
        self._plans: list[Plan] = []  # the steps of the latest batch

    def run_scenarios(self) -> Iterator[str]:
        """Run each scenario, and then yield its name. A scenario that fails to use its feature is a finding too."""
        generates = self.task == "generate"
        then_decode = ", then decode" if generates else ""
        self._run_batch(["short"])
        yield f"a whole prompt{then_decode}"

        self._run_batch(["chunked"])
        if not self.driver.scheduler.limits.whole_prompts:
            window = self._shortest_window()
            self._expect(any(not plan.logit_lens.all() for plan in self._plans), "no prompt was cut into chunks")
            self._expect(window < len(self.sequences["chunked"]), f"its window of {window} was not passed")
            scenario = "chunks"
            if "chunked/media" in self.tensors:
                scenario += " of a prompt with media"
            if window:
                scenario += ", past the window"
            yield scenario + then_decode

            self._run_batch(["sibling"], prefix_hit=True)
            yield "a prefix hit"

        self._run_batch(["short", "chunked", "sibling"] if generates else ["short", "sibling", "chunked", "short"])
        self._expect(any(len(set(plan.query_lens.tolist())) > 1 for plan in self._plans), "no step was mixed")
        yield "a mixed batch"

        long_names = [name for name in ("long", "crossing") if 0 < len(self.sequences.get(name, ())) < self.max_len]
        if not generates:
            long_names = long_names[:1]
        for name in long_names:
            self._run_batch([name])
        if long_names:
            yield "a long sequence, past any RoPE threshold"

    def _shortest_window(self) -> int:
        """Return the shortest sliding window of the model's attention, or 0 if it has none."""
        limits = self.driver.scheduler.limits
        windows = [window for group, window in enumerate(limits.windows) if window and group not in limits.recurrent]
        return min(windows, default=0)

    def _launch(self, plan: Plan, allocators: Any) -> Any:
        """Tell the probe which tokens a step computes, and launch the step."""
        chunks = []
        for row, query_len, seq_len in zip(
            plan.rows.tolist(), plan.query_lens.tolist(), plan.seq_lens.tolist(), strict=True
        ):
            request = self.driver.scheduler.requests[row]
            chunks.append(Chunk(self._submissions[request].sequence, seq_len - query_len, seq_len))
        self.probe.chunks = chunks
        self._plans.append(plan)
        return self._runner_launch(plan, allocators)

    def _expect(self, happened: bool, failure_message: str) -> None:
        """Add a finding if something that a scenario relies on did not happen, unless a finding explains it."""
        if not happened and not self.probe.findings:
            self.probe.findings.append(Finding("the model", f"it could not be verified: {failure_message}"))

    def _run_batch(self, names: list[str], prefix_hit: bool = False) -> None:
        """Run these sequences together, and check their results. Only `prefix_hit` keeps the prefix cache."""
        self._submissions = {}
        self._plans = []
        replica = self.driver.replica
        encoders = replica.find_stage(EncoderStage)
        if not prefix_hit:
            replica.flush(except_stage=encoders)

        try:
            for name in names:
                job = self._submit(name, prefix_hit)
                self._submissions[job.request] = _Submission(name, job)
            with torch.inference_mode():
                while encoders and encoders.waiting:  # so that the requests all start together
                    replica.poll_stages()
                    time.sleep(0.001)
            self.driver.finish()
        except Exception as error:
            module = self.probe.label(self.probe.running_module)
            self.probe.findings.append(Finding(module, _describe_exception(error)))
            return

        for name, job in self._submissions.values():
            result = self.driver.results[job]
            meta_info = result["meta_info"]
            if prefix_hit:
                self._expect(meta_info["cached_tokens"] > 0, "the prefix was not found in the cache")
            finish_reason = meta_info["finish_reason"] or {}
            self._expect(finish_reason["type"] != "abort", finish_reason.get("message", ""))
            if not self.probe.findings:
                self._check_result(name, result)

    def _submit(self, name: str, prefix_hit: bool) -> Job:
        """Submit a sequence. With `prefix_hit`, ask for nothing that would have the prefix computed again."""
        ids = self.sequences[name]
        if self.task != "generate":
            token_types = self.tensors.get(f"{name}/types")
            wants_states = self.task == "embed" and not prefix_hit
            return self.driver.submit(ids, None, token_type_ids=token_types, return_hidden_states=wants_states)

        # The last tokens are decoded. The probe puts the reference's tokens in place of the sampled ones.
        num_decoded = min(len(ids) // 4, 6)
        prompt = ids[:-num_decoded]
        params = fixed_length(num_decoded + 1)
        if f"{name}/media" in self.tensors:
            return self._submit_with_media(name, prompt, params, prefix_hit)
        return self.driver.submit(
            prompt,
            params,
            return_logprob=True,
            logprob_start_len=-1 if prefix_hit else 1,
            token_ids_logprob=self.tensors["scored"],
        )

    def _submit_with_media(self, name: str, prompt: list[int], params: dict[str, Any], prefix_hit: bool) -> Job:
        """Build the request here, since a config alone gives no media processor."""
        media = media_example(self.config, int(self.tensors[f"{name}/media"]))
        logprob_start = None if prefix_hit else 1
        readout = Readout(True, logprob_start, token_ids=tuple(self.tensors["scored"].tolist()))
        request = Request(np.array(prompt, np.int32), self.driver.input_processor.params(params), readout=readout)
        if media.ids:
            request.media = media.placed(self.config, prompt)
            request.spans = span_table(request.media) if self.driver.scheduler.limits.spans else None
        else:  # the input of an encoder-decoder model's encoder
            request.source = media.items[0]
            request.values = {"encoder_lens": media.items[0].tokens}
        return self.driver.start(Job(request, (name,), None, stream=False))

    def _check_result(self, name: str, result: Any) -> None:
        """Compare a request's result with the reference's, and add a finding if they differ."""
        actual, expected = self._comparable(result, self.tensors[f"{name}/result"])
        differences = torch.where(actual == expected, 0, actual - expected)  # equal infinities are no error
        error = float(differences.abs().nan_to_num(1e30).max())
        if self.task != "generate":
            error /= max(float(expected.abs().max()), 1)
        self.result_error = max(self.result_error or 0, error)

        tolerance = TINY_TOLERANCE if self.reference.tiny else REAL_TOLERANCE
        if error > tolerance:
            self.probe.findings.append(self._blame_result(error))

    def _comparable(self, result: Any, expected: Tensor) -> tuple[Tensor, Tensor]:
        """Return a request's result as a tensor, and the part of the reference's result that it should equal."""
        meta_info = result["meta_info"]
        if self.task == "generate":
            positions = meta_info["input_token_ids_logprobs"] + meta_info["output_token_ids_logprobs"]
            logprobs = [[logprob for logprob, _, _ in position] for position in positions]
            return torch.tensor(logprobs), expected[-len(logprobs) :]
        if self.task == "classify":
            return torch.tensor(result["embedding"]), expected
        if "hidden_states" in meta_info:
            return torch.tensor(meta_info["hidden_states"][0]), expected
        last_state = pool(("lasttoken",), expected, torch.tensor([len(expected)]))
        return torch.tensor([result["pooled_hidden_state"]]), last_state

    def _blame_result(self, error: float) -> Finding:
        """Return the finding for a wrong result. If the head got the reference's input, the fault is the head's."""
        what = f"the {_RESULT_NAMES[self.task]} differ"
        if self.probe.substitutes and self.task != "embed" and self.probe.layers:
            head = "lm_head" if self.task == "generate" else "score"
            return Finding(head, what, error, hint="the head's weight, bias, scale and cap")
        return Finding("the model", f"{what}, though no module does", error)


def _describe_exception(error: Exception) -> str:
    """Describe an exception, with the innermost line outside torch that led to it."""
    frames = traceback.extract_tb(error.__traceback__)
    frame = next(frame for frame in reversed(frames) if "/torch/" not in frame.filename)
    return f"it raises {type(error).__name__}: {error} ({Path(frame.filename).name}, line {frame.lineno})"
