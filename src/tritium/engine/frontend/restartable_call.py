"""A generation that its caller can cut short, and continue from tokens of its own choice."""

from dataclasses import replace
from typing import Any

import numpy as np

from tritium.batch.request import Request
from tritium.engine.core.job import Job
from tritium.engine.frontend.call import Call


class RestartableCall:
    """Wraps a call that has one request and has not been submitted yet. The call then reports every token.

    `grammar` constrains what is generated after a restart. It is compiled here, so that a restart never waits for it.
    """

    def __init__(self, call: Call, grammar: tuple[str, str] | None) -> None:
        self.call = call
        self._grammar_matcher = call.input_processor.grammars.new_matcher(*grammar) if grammar else None
        (self._first_job,) = call.jobs
        self._first_job.stream = True
        self._first_job.request.watched = True
        self._unstarted = _copy(self._first_job.request)

    def abandon(self) -> None:
        """Abort the generation that is running, if any."""
        self.call.abandon()

    def restart(self, output_ids: list[int]) -> Call:
        """Abort the running generation, and return an unsubmitted call that continues the prompt and `output_ids`.

        The new call has the same request id, and finds nearly all of its prompt in the prefix cache.
        """
        first_job = self._first_job
        params = replace(
            first_job.params,
            max_new_tokens=first_job.params.max_new_tokens - len(output_ids),
            min_new_tokens=max(first_job.params.min_new_tokens - len(output_ids), 0),
        )
        tokens = np.concatenate([first_job.prompt, np.array(output_ids, np.int32)])
        request = _copy(self._unstarted, tokens=tokens, params=params, grammar_matcher=self._grammar_matcher)
        previous = self.call
        job = Job(request, first_job.names, previous.input_processor.tokenizer, stream=True)
        previous.abandon()
        self.call = Call(previous.owner, previous.core, previous.input_processor, [job])
        return self.call


def _copy(request: Request, **changes: Any) -> Request:
    """Return a copy of a request that has not started, which shares nothing that running changes."""
    return replace(request, media=[replace(item) for item in request.media], page_keys=[], **changes)
