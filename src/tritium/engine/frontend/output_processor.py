"""What `generate` returns, assembled from a job's updates on the caller's thread."""

from collections.abc import Callable
from typing import Any, NotRequired, TypedDict

import numpy as np

from tritium.batch.speculative.draft_length import totals
from tritium.engine.core.job import Job, Update
from tritium.engine.frontend.detokenizer import Detokenizer
from tritium.engine.frontend.stops import PartialStop
from tritium.engine.worker.readout import Piece

Logprob = tuple[float | None, int, str | None]


class MetaInfo(TypedDict):
    id: str
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    finish_reason: dict[str, Any] | None
    input_token_logprobs: NotRequired[list[Logprob]]
    output_token_logprobs: NotRequired[list[Logprob]]
    input_top_logprobs: NotRequired[list[list[Logprob] | None]]
    output_top_logprobs: NotRequired[list[list[Logprob]]]
    input_token_ids_logprobs: NotRequired[list[list[Logprob] | None]]
    output_token_ids_logprobs: NotRequired[list[list[Logprob]]]
    hidden_states: NotRequired[list[Any]]
    routed_experts: NotRequired[list[list[list[int]]]]
    indexer_topk: NotRequired[list[list[list[int]]]]
    spec_verify_ct: NotRequired[int]
    spec_draft_token_num: NotRequired[int]
    spec_accept_token_num: NotRequired[int]
    spec_accept_length: NotRequired[float]
    spec_accept_rate: NotRequired[float]
    spec_accept_histogram: NotRequired[list[int]]


class Output(TypedDict):
    text: str
    output_ids: list[int]
    meta_info: MetaInfo
    index: int  # its place among the call's results
    embedding: NotRequired[list[float]]
    pooled_hidden_state: NotRequired[list[float]]


def _draft_figures(tally: np.ndarray) -> dict[str, Any]:
    verified, drafted, accepted = totals(tally)
    return {
        "spec_verify_ct": verified,
        "spec_draft_token_num": drafted,
        "spec_accept_token_num": accepted,
        "spec_accept_length": 1 + accepted / max(verified, 1),
        "spec_accept_rate": accepted / max(drafted, 1),
        "spec_accept_histogram": tally[1:].tolist(),
    }


class OutputProcessor:
    def __init__(self, job: Job, index: int, tokenizer: Any, token_text: Callable[[int], str | None]) -> None:
        self.job, self.index, self.token_text = job, index, token_text
        self.detokenizer = Detokenizer(tokenizer, job.prompt, job.params.skip_special_tokens)
        self.partial_stop = PartialStop(job.params.stop)
        self.output_ids: list[int] = []
        self.lists: dict[str, list[Any]] = {}
        readout = job.readout
        if readout and readout.logprobs:
            for kind, wanted in (("token", True), ("top", readout.top_k), ("token_ids", readout.token_ids)):
                if wanted:
                    # Nothing comes before the first token, so nothing scores it.
                    first = (None, int(job.prompt[0]), token_text(int(job.prompt[0]))) if kind == "token" else None
                    self.lists[f"input_{kind}_logprobs"] = [first] if readout.prompt_start == 0 else []
                    self.lists[f"output_{kind}_logprobs"] = []
        if readout and readout.hidden_states:
            self.lists["hidden_states"] = [[]]
        self.lists |= {name: [] for name in (readout.outputs if readout else ())}
        self.pooled: dict[str, list[float]] = {}

    def add(self, update: Update) -> Output:
        """The result so far. Earlier ones stay as they were."""
        job, reason = self.job, update.finish_reason
        self.output_ids += update.token_ids
        for piece in update.pieces:
            self._add_piece(piece)
        if update.text is not None:
            text = update.text
        elif reason is None:
            self.detokenizer.extend(update.token_ids)
            text = self.partial_stop.safe_text(self.detokenizer.stable)
        else:
            text = self.detokenizer.finish(update.token_ids[:-1] if reason["type"] == "stop" else update.token_ids)
        count = len(self.output_ids)
        meta_info: Any = {
            "id": self.job.names[-1],
            "prompt_tokens": job.prompt_tokens,
            "completion_tokens": count,
            "cached_tokens": job.cached_tokens,
            "finish_reason": reason,
        }
        meta_info |= {name: found[: self._wanted(name, count)] for name, found in self.lists.items()}
        if reason and job.tally is not None:
            meta_info |= _draft_figures(job.tally)
        output: Any = {"text": text, "output_ids": list(self.output_ids), "meta_info": meta_info, "index": self.index}
        return output | self.pooled

    def _wanted(self, name: str, count: int) -> int | None:
        """A request for no new tokens still samples one, and a run of drafts may go past a request's end."""
        if name.startswith(("input", "output")):
            return count if name.startswith("output") else None
        return max(count - 1, 0) + (1 if name == "hidden_states" else len(self.job.prompt))

    def _add_piece(self, piece: Piece) -> None:
        rows = [tensor.tolist() for tensor in piece.tensors]
        if piece.kind == "prompt_hidden":
            self.lists["hidden_states"][0] += rows[0]
        elif piece.kind == "hidden":
            self.lists["hidden_states"] += rows[0]
        elif piece.kind == "pooled":
            self.pooled = {"pooled_hidden_state": rows[0], "embedding": rows[1]}
        elif piece.kind in self.lists:
            self.lists[piece.kind] += rows[0]
        else:
            for kind, logprobs, ids in zip(("token", "top", "token_ids"), rows[::2], rows[1::2], strict=True):
                if (found := self.lists.get(f"{piece.kind}_{kind}_logprobs")) is not None:
                    for values, tokens in zip(logprobs, ids, strict=True):
                        triples = list(zip(values, tokens, map(self.token_text, tokens), strict=True))
                        found.append(triples[0] if kind == "token" else triples)
