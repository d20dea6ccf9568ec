"""The step hook that gives each request with a grammar the mask of the tokens that may come next.

To *settle* a step is to give its sampled tokens to the scheduler, as vLLM's `update_from_output` does. An *entry* is
one request's place in a step's plan, and a *row* its lasting place in the scheduler's tables.
"""

import numpy as np

from tritium.batch.request import Request
from tritium.batch.scheduler import Scheduler
from tritium.engine.core.job import Job
from tritium.engine.core.step_hook import ReplicaControl, StepHook
from tritium.engine.frontend.grammars import MaskRequest, fill_masks
from tritium.engine.worker.interface import Result
from tritium.kernels.runtime.language import cdiv


class GrammarMasks(StepHook):
    """Fills a result's masks between a step's forward pass and its sampling.

    A mask depends on the request's last token. If rows are planned before that token has settled (`plans_ahead`), the
    earlier steps settle first, while this step's forward pass runs. With speculative decoding, a request also gets a
    mask after each of its draft tokens.
    """

    def __init__(self, scheduler: Scheduler, plans_ahead: bool) -> None:
        self.scheduler = scheduler
        self.plans_ahead = plans_ahead

    def would_block(self) -> bool:
        return self.plans_ahead and bool((self.scheduler.has_grammar & self.scheduler.live).any())

    def before_sampling(self, result: Result, replica: ReplicaControl) -> None:
        """Write the masks of the plan's grammar entries, and abort the requests whose grammars fail."""
        plan = result.plan
        if not len(plan.grammar_entries):
            return
        if self.plans_ahead:
            replica.drain()

        scheduler = self.scheduler
        drafts = result.wait_for_drafts() if result.wait_for_drafts else None
        num_nodes = plan.draft.nodes if plan.draft else 1
        result.masks = np.zeros((len(plan.grammar_entries), num_nodes, cdiv(scheduler.limits.vocab_size, 32)), np.int32)
        mask_requests: dict[Request, MaskRequest] = {}
        for masks, entry in zip(result.masks, plan.grammar_entries.tolist(), strict=True):
            row = int(plan.rows[entry])
            if not scheduler.live[row]:
                continue
            request = scheduler.requests[row]
            output = scheduler.tokens[row, request.prompt_len : scheduler.known[row]]
            draft_ids = drafts.ids[entry, 1:].tolist() if drafts else []
            draft_parents = drafts.parents[entry, 1:].tolist() if drafts else []
            mask_requests[request] = MaskRequest(request.grammar_matcher, output, masks, draft_ids, draft_parents)

        failures = fill_masks(list(mask_requests.values()))
        for request in mask_requests:
            if request.grammar_matcher in failures:
                replica.abort_job(replica.jobs[request], failures[request.grammar_matcher])

    def release(self, job: Job) -> None:
        if job.request.grammar_matcher:
            job.request.grammar_matcher.release()
