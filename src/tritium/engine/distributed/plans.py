"""A plan as a message, with what a rank needs of each request that it admits."""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from torch import Tensor

from tritium.batch.limits import Draft
from tritium.batch.media import Media
from tritium.batch.params import SamplingParams
from tritium.batch.request import Admission, LoRAWeights, PageWrites, Plan, Readout, Request, Span
from tritium.batch.tables import Shape
from tritium.engine.distributed.wire import Message

_ARRAYS = "rows", "query_lens", "draft_lens", "logit_lens", "seq_lens", "guided"
_FIELDS = "seed", "inputs", "spans", "values", "switch_offset", "prompt_len"
_SETTINGS = (
    "min_new_tokens", "temperature", "top_k", "top_p", "min_p", "frequency_penalty", "presence_penalty",
    "repetition_penalty", "stop_token_ids",
)  # fmt: skip


def idle_plan(draft: Draft | None = None) -> Plan:
    """For a group that has no work, but must join the others' collectives."""
    none = np.zeros(0, np.int64)
    return Plan(none, none, none, none, none, [], [], [], none, draft)


def feature_name(salt: str | None, digest: bytes) -> str:
    return f"{digest.hex()} {salt!r}"


def write_plan(plan: Plan) -> Message:
    is_first = plan.part[0] == 1  # later parts change no table
    return {
        "arrays": np.concatenate([getattr(plan, name) for name in _ARRAYS]),
        "entries": len(plan.rows),
        "admissions": [_write_admission(each) for each in plan.admissions if is_first],
        "page_writes": [np.concatenate(group, 1) if group else None for group in plan.page_writes if is_first],
        "spans": [span[1:] for span in plan.spans],
        **{name: getattr(plan, name) for name in ("draft", "token_writes", "size", "is_eager", "part", "loads")},
    }


def _write_admission(admission: Admission) -> Message:
    request = admission.request
    return {
        "admission": [admission.row, *admission[2:]],
        "fields": {name: getattr(request, name) for name in _FIELDS},
        "settings": {name: getattr(request.params, name) for name in _SETTINGS},
        "logit_bias": list(request.params.logit_bias.items()),
        "readout": request.readout and asdict(request.readout),
        "items": [[feature_name(request.salt, item.digest), item.places] for item in request.items],
        "has_source": request.source is not None,
    }


class PlanReader:
    """It keeps each row's request until the next takes the row."""

    def __init__(self, features: Callable[[str], dict[str, Tensor]], samples: bool) -> None:
        """Only the stage that `samples` has logits and final hidden states to read out."""
        self.features, self.samples = features, samples
        self.requests: dict[int, Request] = {}

    def read(self, message: Message) -> Plan:
        *arrays, guided = np.split(message["arrays"], message["entries"] * np.arange(1, len(_ARRAYS)))
        rows, query_lens, draft_lens, logit_lens, seq_lens = arrays
        admissions = [self._admit(each) for each in message["admissions"]]
        page_writes = [[] if each is None else [PageWrites(*each)] for each in message["page_writes"]]
        spans = [Span(self.requests[rows[entry]], entry, *rest) for entry, *rest in message["spans"]]
        for span in spans:
            if span.stop >= span.request.prompt_len and (span.request.media or span.request.inputs):
                self.requests[rows[span.entry]] = slim = replace(span.request, inputs={}, media=())
                slim.prompt_len = span.request.prompt_len
        kinds: dict[str, Any] = {"draft": Draft, "token_writes": PageWrites, "size": Shape}
        return Plan(
            rows, query_lens, draft_lens, logit_lens, seq_lens, admissions, page_writes, spans,
            guided if self.samples else guided[:0], is_eager=message["is_eager"], part=tuple(message["part"]),
            loads=[(slot, LoRAWeights(*lora_weights)) for slot, lora_weights in message["loads"]],
            **{name: message[name] and kind(*message[name]) for name, kind in kinds.items()},
        )  # fmt: skip

    def _admit(self, message: Message) -> Admission:
        row, tokens, *rest = message["admission"]
        request = Request(tokens, SamplingParams(**message["settings"], logit_bias=dict(message["logit_bias"])))
        vars(request).update(message["fields"])
        if asked := message["readout"]:
            readout = Readout(**asked | {name: tuple(asked[name]) for name in ("token_ids", "outputs")})
            request.readout = readout if self.samples else Readout(outputs=readout.outputs)
        items = [Media("", b"", 0, list, places, features=self.features(name)) for name, places in message["items"]]
        if message["has_source"]:
            (request.source,) = items
        else:
            request.media = items
        self.requests[row] = replace(request, source=None)
        self.requests[row].prompt_len = request.prompt_len
        return Admission(row, request, tokens, *rest)
