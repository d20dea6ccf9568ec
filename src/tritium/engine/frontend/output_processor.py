"""Assembles the results of `generate` from a job's updates, on the caller's thread.

A *piece* holds one request's logprobs, hidden states or the like, for the positions of one step. A *declared output* is
a per-token tensor that a model offers besides its logits, such as `routed_experts`.
"""

from collections.abc import Callable
from typing import Any, NotRequired, TypedDict

import numpy as np

from tritium.batch.speculative.draft_length import totals
from tritium.engine.core.hooks.draft_feedback import DraftCounts
from tritium.engine.core.job import Job, Update
from tritium.engine.frontend.detokenizer import Detokenizer
from tritium.engine.frontend.stops import PartialStop
from tritium.engine.worker.readout import Piece

Logprob = tuple[float | None, int, str | None]  # SGLang's triple: the logprob, the token's id and its text

# The logprobs in a piece, in its order: of the token itself, of the likeliest tokens, and of `token_ids_logprob`.
_LOGPROB_KINDS = ("token", "top", "token_ids")


class MetaInfo(TypedDict):
    """A result's `meta_info`, under SGLang's names. docs/python-api.md describes each key."""

    id: str
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    finish_reason: dict[str, Any] | None
    weight_version: str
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
    """The result of one sample of one prompt. In a stream it holds all the output so far."""

    text: str
    output_ids: list[int]
    meta_info: MetaInfo
    index: int  # its position among the call's results
    embedding: NotRequired[list[float]]
    pooled_hidden_state: NotRequired[list[float]]


class OutputProcessor:
    """Collects one job's updates, and detokenizes them."""

    def __init__(self, job: Job, index: int, tokenizer: Any, token_text: Callable[[int], str | None]) -> None:
        self.job = job
        self.index = index
        self.token_text = token_text
        self.detokenizer = Detokenizer(
            tokenizer, job.prompt, job.params.skip_special_tokens, job.params.spaces_between_special_tokens
        )
        self.partial_stop = PartialStop(job.params.stop)
        self.output_ids: list[int] = []
        self.meta_lists = self._empty_meta_lists()  # the lists of `meta_info` that grow with each position
        self.pooled: dict[str, list[float]] = {}

    def add(self, update: Update) -> Output:
        """Take an update, and return the result so far. Earlier results stay as they were."""
        job = self.job
        self.output_ids += update.token_ids
        for piece in update.pieces:
            self._add_piece(piece)

        num_tokens = len(self.output_ids)
        meta_info: Any = {
            "id": job.names[-1],
            "prompt_tokens": job.prompt_tokens,
            "completion_tokens": num_tokens,
            "cached_tokens": job.cached_tokens,
            "finish_reason": update.finish_reason,
            "weight_version": update.weight_version,
        }
        for name, entries in self.meta_lists.items():
            meta_info[name] = entries[: self._reported_length(name, num_tokens)]
        if update.finish_reason and DraftCounts in job.attachments:
            meta_info |= _speculation_figures(job.attachments[DraftCounts].tally)

        output: Any = {
            "text": self._text(update),
            "output_ids": list(self.output_ids),
            "meta_info": meta_info,
            "index": self.index,
        }
        return output | self.pooled

    def _text(self, update: Update) -> str:
        """Return the text so far. While the job runs, it leaves out what may still change or become a stop string."""
        if update.text is not None:
            return update.text
        if update.finish_reason is None:
            self.detokenizer.extend(update.token_ids)
            return self.partial_stop.safe_text(self.detokenizer.stable)
        trims_stop_token = update.finish_reason["type"] == "stop" and not self.job.params.no_stop_trim
        return self.detokenizer.finish(update.token_ids[:-1] if trims_stop_token else update.token_ids)

    def _empty_meta_lists(self) -> dict[str, list[Any]]:
        """Return a list for everything that the job's readout asks for, by its key in `meta_info`."""
        readout = self.job.readout
        lists: dict[str, list[Any]] = {}
        if readout is None:
            return lists
        if readout.logprobs:
            is_requested = {"token": True, "top": readout.top_k, "token_ids": readout.token_ids}
            for kind in _LOGPROB_KINDS:
                if is_requested[kind]:
                    # Nothing comes before the first token, so nothing scores it.
                    lists[f"input_{kind}_logprobs"] = [None] if readout.prompt_start == 0 else []
                    lists[f"output_{kind}_logprobs"] = []
            if readout.prompt_start == 0:
                first_token = int(self.job.prompt[0])
                lists["input_token_logprobs"] = [(None, first_token, self.token_text(first_token))]
        if readout.hidden_states:
            lists["hidden_states"] = [[]]  # the first entry is the prompt's matrix
        for name in readout.outputs:
            lists[name] = []
        return lists

    def _reported_length(self, name: str, num_tokens: int) -> int | None:
        """Return how many entries of a list belong to an output of `num_tokens` tokens, or None for all.

        There may be more: a request for no new tokens still samples one, and draft tokens may go past a request's end.
        """
        if name.startswith("input"):
            return None
        if name.startswith("output"):
            return num_tokens
        num_prompt_entries = 1 if name == "hidden_states" else len(self.job.prompt)
        return num_prompt_entries + max(num_tokens - 1, 0)  # the last token never goes through the model

    def _add_piece(self, piece: Piece) -> None:
        """Add the values that a step read out for some consecutive positions."""
        columns = [tensor.tolist() for tensor in piece.tensors]
        if piece.kind == "prompt_hidden":
            self.meta_lists["hidden_states"][0] += columns[0]
        elif piece.kind == "hidden":
            self.meta_lists["hidden_states"] += columns[0]
        elif piece.kind == "pooled":
            pooled_hidden_state, embedding = columns
            self.pooled = {"pooled_hidden_state": pooled_hidden_state, "embedding": embedding}
        elif piece.kind in self.meta_lists:  # a declared output
            self.meta_lists[piece.kind] += columns[0]
        else:
            for kind, logprobs, ids in zip(_LOGPROB_KINDS, columns[::2], columns[1::2], strict=True):
                self._add_logprobs(piece.kind, kind, logprobs, ids)

    def _add_logprobs(self, side: str, kind: str, logprobs: list[list[float]], ids: list[list[int]]) -> None:
        """Add logprobs and their token ids, both [positions, tokens], to the `input` or the `output` side."""
        entries = self.meta_lists.get(f"{side}_{kind}_logprobs")
        if entries is None:
            return
        for position_logprobs, position_ids in zip(logprobs, ids, strict=True):
            triples = list(zip(position_logprobs, position_ids, map(self.token_text, position_ids), strict=True))
            entries.append(triples[0] if kind == "token" else triples)


def _speculation_figures(draft_counts: np.ndarray) -> dict[str, Any]:
    """Return the keys of `meta_info` that say how many of a request's draft tokens were accepted."""
    verified, drafted, accepted = totals(draft_counts)
    return {
        "spec_verify_ct": verified,
        "spec_draft_token_num": drafted,
        "spec_accept_token_num": accepted,
        "spec_accept_length": 1 + accepted / max(verified, 1),
        "spec_accept_rate": accepted / max(drafted, 1),
        "spec_accept_histogram": draft_counts[1:].tolist(),
    }
