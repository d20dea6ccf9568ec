"""An update's actions on every rank."""

from typing import Any

from tritium.engine.distributed.worker_pool import WorkerPool
from tritium.engine.weight_update.worker import BETWEEN_STEPS
from tritium.errors import InputError


def on_every_rank(workers: WorkerPool, action: str, **arguments: Any) -> list[Any]:
    """It waits for all, even if one fails. Disks and trainers may be slow, so the watchdog does not time them."""
    message = {"do": "change" if action in BETWEEN_STEPS else "stage", "action": action, "arguments": arguments}
    answers = [each.result() for each in workers.ask(range(workers.layout.size), message, is_timed=False)]
    if failure := next((each["failure"] for each in answers if "failure" in each), None):
        raise InputError(failure)
    return [each["value"] for each in answers]
