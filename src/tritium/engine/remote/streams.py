"""Reads the new tokens of many streams from the scheduler's arrays at once, so that no Python runs for each.

A stream's first token comes as an ordinary update, after which its row is read here. The last token is an update again.
So is the first token after a retraction, since the scheduler stops a row's streaming when its request leaves.
"""

from typing import NamedTuple

import numpy as np

from tritium.batch.scheduler import Scheduler
from tritium.engine.core.job import Job


class StreamedTokens(NamedTuple):
    """New tokens, each with the frontend and the job that it belongs to. All are [tokens]."""

    frontend_numbers: np.ndarray
    job_numbers: np.ndarray
    token_ids: np.ndarray


def has_plain_stream(job: Job) -> bool:
    """Return whether a job's updates hold only its request's tokens, none of which a stop string can take back."""
    return job.stream and type(job) is Job and job.stop_search is None and job.request.readout is None


class RowStreams:
    """The rows of one scheduler whose tokens are streamed to frontends. It runs on the core's thread."""

    def __init__(self, num_rows: int) -> None:
        self.frontend_numbers = np.zeros(num_rows, np.int64)
        self.job_numbers = np.zeros(num_rows, np.int64)
        self.sent_lens = np.zeros(num_rows, np.int64)  # the prompt and the output that the frontend has

    def follow(self, scheduler: Scheduler, job: Job, frontend_number: int, job_number: int) -> None:
        """Take over the stream of a running job from its last update on."""
        row = job.request.row
        scheduler.watched[row] = False
        scheduler.streamed[row] = True
        self.frontend_numbers[row] = frontend_number
        self.job_numbers[row] = job_number
        self.sent_lens[row] = job.request.prompt_len + job.num_sent

    def read(self, scheduler: Scheduler) -> list[StreamedTokens]:
        """Return the next token of every row that has one, then the next after that, and so on."""
        batches: list[StreamedTokens] = []
        while True:
            (rows,) = (scheduler.streamed & (scheduler.known > self.sent_lens)).nonzero()
            if not len(rows):
                return batches
            positions = self.sent_lens[rows]
            self.sent_lens[rows] = positions + 1
            token_ids = scheduler.tokens[rows, positions]
            batches.append(StreamedTokens(self.frontend_numbers[rows], self.job_numbers[rows], token_ids))
