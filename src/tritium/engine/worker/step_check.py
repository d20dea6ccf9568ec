"""At start, compares one compiled and captured step with an eager one, on a short made-up prompt.

The comparison has two halves, since rounding differences grow from layer to layer. Each compiled layer must give what
the eager layer gives for the same inputs. A graph of the compiled step, captured on padding, must then give what that
step gives without a graph.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from tritium.compiler.fused_layers import first_line
from tritium.compiler.graphs import capturer
from tritium.compiler.native_graphs import native_capturer
from tritium.engine.worker.runner import Runner
from tritium.engine.worker.warm_up import WarmUp
from tritium.kernels.runtime.language import cdiv
from tritium.models.layers.caches import Context
from tritium.models.model import Carry, RunLayer, run_layer

_log = logging.getLogger("tritium")
_PROMPT_LEN = 8
# How far a typical token's values may be from the eager ones, relative to their length.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}


def check_step(runner: Runner, records_lazily: bool) -> str | None:
    """Return what is wrong with the runner's compiled layers or its graphs, on any rank, or None if nothing is.

    With `records_lazily`, the graphs are a CPU's native ones.
    """
    step = _TrialStep(runner)
    try:
        with runner.compilations.counting():
            fault = step.compare(records_lazily)
    except Exception as error:
        _log.debug("the trial step failed", exc_info=True)
        fault = f"a trial step failed ({first_line(error)})"
    step.clear()
    return on_any_rank(runner, fault)


def on_any_rank(runner: Runner, fault: str | None) -> str | None:
    """Return this rank's fault, or a note that another has one, so that all ranks go on in the same way."""
    [all_are_sound] = runner.kernels.ranks.least([int(fault is None)])
    return None if all_are_sound else fault or "another rank found a fault"


class _TrialStep:
    """A step that prefills one prompt in the first table row and the first pages, which no request has yet."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        limits = runner.limits
        self.pools = [pool for layer in runner.kv_cache.layers for pool in layer.pools]
        capacity = limits.page_size * min((len(pool) - 1 for pool in self.pools), default=1)  # one page is spare
        self.num_tokens = min(_PROMPT_LEN, limits.step_tokens, limits.max_len, capacity)
        self.num_pages = cdiv(self.num_tokens, limits.page_size)
        self.shape = runner.buckets.fit(self.num_tokens, 1, may_be_uniform=False)
        self.tolerance = _TOLERANCES[runner.kernels.dtype]
        self.incoming = self._made_up_carry()
        self.fault: str | None = None  # the first difference that was found

    def compare(self, records_lazily: bool) -> str | None:
        """Return the first difference. Every rank makes the same calls, whatever it has found so far."""
        runner = self.runner
        run = runner.layer_runner.compiled_layers or run_layer
        WarmUp(runner).dry_run(self.shape)
        if run is not run_layer:
            self._upload_prompt()
            self._compare_compiled_parts()

        can_capture = runner.kernels.device.type != "cuda" or runner.kernels.captures("ragged")
        if records_lazily or (self.shape in runner.buckets and can_capture):
            self._upload_prompt()
            expected = [tensor.clone() for tensor in self._forward(run)]
            replay = self._capture(lambda: self._forward(run), records_lazily)
            self._upload_prompt()
            self._note_difference("a captured step differs from the eager one", replay(), expected)
        return self.fault

    def clear(self) -> None:
        """Undo all that the prompt has left in the tables, the caches and the counters."""
        runner = self.runner
        tables = runner.lowering.tables
        runner.lowering.packet.zero_()
        for table in tables.lengths, tables.mrope_deltas, tables.span_counts, *tables.values.values():
            table[:1].zero_()
        tables.tokens[0, : self.num_tokens].zero_()
        tables.page_ids[:, 0, : self.num_pages].zero_()
        for pool in self.pools:
            pool[: self.num_pages].zero_()
        if runner.model.expert_load is not None:
            runner.model.expert_load.zero_()

    def _compare_compiled_parts(self) -> None:
        """Run each layer of the uploaded step both ways, and the model's ends too if they are compiled."""
        model = self.runner.model
        run_end = model.run_end
        if run_end is not run_layer:
            model.run_end = self._run_both_ways
        try:
            self._forward(self._run_both_ways)
        finally:
            model.run_end = run_end

    def _capture(self, function: Callable[[], Any], records_lazily: bool) -> Callable[[], Any]:
        """Capture a function on a step of padding, so that any value baked into the graph shows. Return its replay."""
        self.clear()
        if not records_lazily:
            return capturer(self.runner.kernels.device)(function).replay
        graph = native_capturer(self.runner.kernels.dtype)(function)
        graph.replay()  # the first call records it
        return lambda: graph.replay()

    def _upload_prompt(self) -> None:
        """Make the prompt the next step, with empty caches."""
        self.clear()
        runner = self.runner
        lowering = runner.lowering
        num_tokens = self.num_tokens
        page_ids = np.arange(self.num_pages, dtype=np.int32)
        token_ids = np.random.default_rng(0).integers(runner.limits.vocab_size, size=num_tokens, dtype=np.int32)
        lowering.tables.tokens[0, :num_tokens].copy_(torch.from_numpy(token_ids))
        lowering.tables.page_ids[:, 0, : self.num_pages].copy_(torch.from_numpy(page_ids))
        lowering.plan_first_row(num_tokens)

        lengths = np.array([num_tokens])
        layouts = runner.attention.layouts(self.shape, self.shape in runner.buckets)
        for group, layout in layouts.items():
            layouts[group] = layout._replace(query_lens=lengths, seq_lens=lengths, page_ids=page_ids[None])
        runner.attention.prepare(layouts)

    def _made_up_carry(self) -> Carry:
        """Return a random carry for a pipeline stage that is not the first, and otherwise an empty one."""
        link = self.runner.layer_runner.link
        if link is None or self.runner.model.own_layers.start == 0:
            return ()
        generator = torch.Generator().manual_seed(0)
        buffers = link.incoming(self.shape.tokens)
        return tuple(torch.rand(buffer.shape, generator=generator).to(buffer) for buffer in buffers)

    def _forward(self, run: RunLayer) -> Sequence[Tensor]:
        """Run this device's layers on the step that was uploaded. Return the logits, or what the stage has instead."""
        runner = self.runner
        model = runner.model
        step = runner.lowering.expand(self.shape)
        carry = model.run_layers(step, runner.kv_cache.caches[0], run, _copy(self.incoming) or None, model.own_layers)
        if not model.is_last:
            return carry
        hidden = model.finish(carry)[: self.num_tokens]
        return [model.head(hidden) if model.generates else hidden]

    def _run_both_ways(self, layer: nn.Module, carry: Carry, context: Context, cache: Any) -> Carry:
        """Run a layer compiled, and then eagerly over what that has cached. Return the eager result."""
        compiled_layers = self.runner.layer_runner.compiled_layers
        assert compiled_layers
        compiled = _copy(compiled_layers(layer, _copy(carry), context, cache))
        eager = run_layer(layer, carry, context, cache)
        self._note_difference(f"compiled {type(layer).__name__} differs from the eager one", compiled, eager)
        return eager

    def _note_difference(self, what: str, actual: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
        """Keep `what` as the fault if it is the first, and the tensors [tokens, ...] differ for a typical token.

        The median passes over the odd token whose router chooses another expert after a difference in rounding.
        """
        for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
            actual_rows = self._prompt_rows(actual_tensor)
            expected_rows = self._prompt_rows(expected_tensor)
            errors = (actual_rows - expected_rows).norm(dim=1) / expected_rows.norm(dim=1).clamp(min=1e-12)
            error = float(errors.median())
            if self.fault is None and not error <= self.tolerance:  # NaN is a fault too
                self.fault = f"{what} by {error:.2%}"

    def _prompt_rows(self, tensor: Tensor) -> Tensor:
        """Return the prompt's part of a tensor [tokens, ...] on the host, as float32 [prompt, values]."""
        return tensor[: self.num_tokens].cpu().float().reshape(self.num_tokens, -1)


def _copy(carry: Carry) -> Carry:
    return tree_map_only(Tensor, Tensor.clone, carry)  # an end may take None
