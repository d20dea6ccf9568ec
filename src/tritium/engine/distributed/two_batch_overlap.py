"""`enable_two_batch_overlap`: a step runs as two halves, and each computes while the other's collective is under way.

A layer is plain Python, so each half has a thread. Only one runs at a time, and they change over at every collective,
so all ranks start their collectives in one order. The first half always leads, so a request that is cut in two finds
its earlier keys.
"""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial

import torch
from torch import Tensor

from tritium.batch.tables import Step
from tritium.engine.worker.runner import Runner
from tritium.kernels.distributed.collectives import meanwhile
from tritium.models.layers.caches import Pools
from tritium.models.layers.sharding import token_counts
from tritium.models.model import RunLayer

_ALIGNED = 16  # the second half's buffers begin as a step's do, so kernels need no other variant
LEAST_TOKENS = _ALIGNED + 1  # of a step that has two halves


def _first_half(tokens: int) -> int:
    return max(tokens // (2 * _ALIGNED), 1) * _ALIGNED


def part_of(step: Step, start: int, stop: int) -> Step:
    """These tokens alone. Requests that have none of them become padding."""
    starts = step.query_starts.clamp(start, stop) - start
    seq_lens = (step.seq_lens - (step.query_starts[1:] - stop).clamp(min=0)).where(starts.diff() > 0, 0)
    return step._replace(
        input_ids=step.input_ids[start:stop],
        positions=step.positions[:, start:stop],
        slots=step.slots[:, start:stop],
        query_starts=starts,
        seq_lens=seq_lens,
        inputs={name: each[start:stop] for name, each in step.inputs.items()},
        ahead=None if step.ahead is None else step.ahead[start:stop],
        offset=start,
    )


class TwoBatches:
    def __init__(self, runner: Runner) -> None:
        self.runner, self.whole, self.thread = runner, runner.run_model, ThreadPoolExecutor(1, "tritium-half")

    def choose(self, splits: bool) -> None:
        """For the next step."""
        runner = self.runner
        runner.run_model = self._run if splits else self.whole
        if splits and runner.arrivals:  # the halves would share the layers' gates
            runner.arrivals.events[-1].wait()
            runner.arrivals = None

    def _run(self, step: Step, caches: Sequence[Pools], run: RunLayer) -> Tensor:
        tokens, counts = len(step.input_ids), token_counts.get()
        halves = part_of(step, 0, _first_half(tokens)), part_of(step, _first_half(tokens), tokens)
        turns, has_ended = (threading.Semaphore(1), threading.Semaphore(0)), threading.Event()
        stream = torch.cuda.current_stream() if step.input_ids.is_cuda else None

        def change_over(half: int) -> None:
            if not has_ended.is_set():
                turns[1 - half].release()
                turns[half].acquire()

        def run_half(half: int) -> Tensor:
            meanwhile.set(partial(change_over, half))
            token_counts.set(counts and tuple(n - _first_half(n) if half else _first_half(n) for n in counts))
            if stream:
                torch.cuda.set_stream(stream)
            turns[half].acquire()
            try:
                with torch.inference_mode():
                    return self.whole(halves[half], caches, run)
            finally:
                has_ended.set()
                turns[1 - half].release()

        second = self.thread.submit(copy_context().run, run_half, 1)
        return torch.cat([copy_context().run(run_half, 0), second.result()])
