"""Sends the commands of a weight update to every rank."""

from typing import Any

from tritium.engine.distributed.commands import UpdateWeights
from tritium.engine.distributed.driver.worker_pool import WorkerPool
from tritium.engine.weight_update.commands import UpdateCommand
from tritium.errors import InputError


def on_every_rank(workers: WorkerPool, command: UpdateCommand) -> list[Any]:
    """Have every rank execute a command, and return their answers. It waits for all of them, even if one fails."""
    # Disks and trainers may be slow, so the watchdog does not time these calls.
    futures = workers.ask(range(workers.layout.size), UpdateWeights(command), is_timed=False)
    outcomes = [future.result() for future in futures]
    for outcome in outcomes:
        if outcome.failure is not None:
            raise InputError(outcome.failure)
    return [outcome.value for outcome in outcomes]
