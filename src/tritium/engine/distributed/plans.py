"""Prepares a step's plan for sending to a rank, and completes it there.

A plan's encoding is derived from its type. A request crosses only once, with its admission, so the rank remembers it
for the spans of later steps.

A *span* is the range of a request's positions that one step covers.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import replace

import numpy as np
from torch import Tensor

from tritium.batch.limits import DraftShape
from tritium.batch.request import Admission, Plan, Readout, Request, Span


def idle_plan(draft: DraftShape | None = None) -> Plan:
    """Return a plan with no entries, for an attention group that has no work but must join the others' collectives."""
    empty = np.zeros(0, np.int64)
    return Plan(empty, empty, empty, empty, empty, [], [], [], empty, draft)


def feature_name(salt: str | None, digest: bytes) -> str:
    """Return the name under which ranks keep the encoder's features of a media item."""
    return f"{digest.hex()} {salt!r}"


def plan_to_send(plan: Plan) -> Plan:
    """Return the plan without what ranks already have: only the first part of a split prefill changes the tables."""
    part, _ = plan.part
    return plan if part == 1 else replace(plan, admissions=[], page_writes=[])


class PlanReceiver:
    """Restores the parts of a plan that are not sent: the request of each span, and the features of media."""

    def __init__(self, find_features: Callable[[str], dict[str, Tensor]], is_last_stage: bool) -> None:
        self.find_features = find_features
        self.is_last_stage = is_last_stage  # only that one has logits and final hidden states
        self.requests: dict[int, Request] = {}  # by row, until another request takes the row

    def complete(self, plan: Plan) -> Plan:
        """Return a received plan as the runner needs it."""
        for admission in plan.admissions:
            self._admit(admission)
        if plan.spans:
            plan = replace(plan, spans=[self._with_request(span, plan.rows[span.entry]) for span in plan.spans])
        if len(plan.grammar_entries) and not self.is_last_stage:
            plan = replace(plan, grammar_entries=plan.grammar_entries[:0])
        return plan

    def _admit(self, admission: Admission) -> None:
        request = admission.request
        if request.readout and not self.is_last_stage:
            request.readout = Readout(outputs=request.readout.outputs)
        for item in request.items:
            item.features = self.find_features(feature_name(request.salt, item.digest))
        remembered = copy(request)
        remembered.source = None  # only the admission reads its features
        self.requests[admission.row] = remembered

    def _with_request(self, span: Span, row: int) -> Span:
        request = self.requests[row]
        if span.stop >= request.prompt_len and (request.media or request.inputs):
            # This step ends the prompt, so later ones need not keep its features and embeddings alive.
            remembered = copy(request)
            remembered.inputs = {}
            remembered.media = ()
            self.requests[row] = remembered
        return span._replace(request=request)
