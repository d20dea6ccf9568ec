"""Runs checks in worker processes, so that a crash, a hang or a poisoned CUDA context costs one result."""

import gc
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import cache
from queue import SimpleQueue

import torch

from tritium.compiler.streams import stream_for
from tritium.perf.check.plan import Outcome, PlannedCheck
from tritium.perf.tune.trials import Rejected
from tritium.perf.tune.worker import Worker

_use_stream = cache(stream_for)


def run_in_workers(
    checks: Sequence[PlannedCheck], plugins: Sequence[str], num_workers: int, timeout: float
) -> Iterator[Outcome]:
    """Yield each check's outcome as soon as it is known. A check that takes over `timeout` seconds fails."""
    out_of_memory = []
    for check, outcome in _run_at_once(checks, plugins, num_workers, timeout):
        if num_workers > 1 and outcome.verdict == "FAIL" and "out of memory" in outcome.note:
            out_of_memory.append(check)  # the other workers may have held the memory, so it runs again alone
        else:
            yield outcome
    for _, outcome in _run_at_once(out_of_memory, plugins, 1, timeout):
        yield outcome


def _run_at_once(
    checks: Sequence[PlannedCheck], plugins: Sequence[str], num_workers: int, timeout: float
) -> Iterator[tuple[PlannedCheck, Outcome]]:
    """Run the checks on `num_workers` processes, and yield each with its outcome."""
    workers = [Worker(plugins, deadline=math.inf) for _ in range(num_workers)]
    idle: SimpleQueue[Worker] = SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def run_on_idle_worker(check: PlannedCheck) -> Outcome:
        worker = idle.get()
        try:
            return _run_on(worker, check, timeout)
        finally:
            idle.put(worker)

    threads = ThreadPoolExecutor(num_workers)
    try:
        futures = {threads.submit(run_on_idle_worker, check): check for check in checks}
        for future in as_completed(futures):
            yield futures[future], future.result()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            if process := worker.process:
                process.kill()  # after an interrupt, this frees the thread that waits for it
        threads.shutdown()
        for worker in workers:
            worker.close()


def _run_on(worker: Worker, check: PlannedCheck, timeout: float) -> Outcome:
    """Run a check on a worker. After a failure the worker's process is closed."""
    if check.why_skipped is not None:
        return Outcome("skip", check.name, check.why_skipped)
    try:
        outcome: Outcome = worker.call(timeout, _run_inside_worker, check)
    except Rejected as rejection:
        how, reason = rejection.args
        return Outcome("FAIL", check.name, f"{how}: {reason}")
    if outcome.verdict == "FAIL":
        worker.close()  # a wrong kernel may have written anywhere, and a CUDA error outlives its kernel
    return outcome


@torch.inference_mode(False)  # a check behaves as it does in the command's own process
def _run_inside_worker(check: PlannedCheck) -> Outcome:
    """Run a check in the worker's process, and leave its GPU ready for the next."""
    if not isinstance(check.place, torch.device) or check.place.type != "cuda":
        return check.run()
    _use_stream(check.place)
    outcome = check.run()
    if outcome.verdict == "ok":
        torch.cuda.synchronize(check.place)  # a late error belongs to this check, not to the next
        gc.collect()
        torch.cuda.empty_cache()  # the other workers need the memory
    return outcome
