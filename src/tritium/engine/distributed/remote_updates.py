"""Sends the actions of a weight update to every rank."""

from typing import Any

from tritium.engine.distributed.commands import UpdateWeights
from tritium.engine.distributed.worker_pool import WorkerPool
from tritium.engine.weight_update.worker import BETWEEN_STEPS
from tritium.errors import InputError


def on_every_rank(workers: WorkerPool, action: str, **arguments: Any) -> list[Any]:
    """Have every rank do an action, and return their answers. It waits for all of them, even if one fails."""
    command = UpdateWeights(action, arguments, between_steps=action in BETWEEN_STEPS)
    # Disks and trainers may be slow, so the watchdog does not time these calls.
    futures = workers.ask(range(workers.layout.size), command, is_timed=False)
    outcomes = [future.result() for future in futures]
    for outcome in outcomes:
        if outcome.failure is not None:
            raise InputError(outcome.failure)
    return [outcome.value for outcome in outcomes]
