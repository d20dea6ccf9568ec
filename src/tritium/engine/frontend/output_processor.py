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
from tritium.engine.frontend.detokenizer import Detokenizer, TokenTexts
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
    """Collects one job's updates, and detokenizes them.

    Taking a token costs the same however long the output is. `text`, `meta_info` and `output` copy all of it.
    """

    def __init__(self, job: Job, index: int, tokenizer: Any, token_text: TokenTexts) -> None:
        params = job.params
        self.job = job
        self.index = index
        self.token_text = token_text
        known_texts = token_text.known_texts.get(params.skip_special_tokens)
        self.detokenizer = Detokenizer(
            tokenizer, job.prompt, params.skip_special_tokens, params.spaces_between_special_tokens, known_texts
        )
        self.partial_stop = PartialStop(params.stop) if params.stop else None
        self.output_ids: list[int] = []
        self.meta_lists = self._empty_meta_lists()  # the lists of `meta_info` that grow with each position
        self.pooled: dict[str, list[float]] = {}
        self.reports_cache = True  # otherwise results count no token as cached
        self.latest_update = Update(job, [], [], None, None)
        self.state: tuple[Any, ...] | None = None  # that of the latest update
        self.finish_reason: dict[str, Any] | None = None
        # What the latest tokens have added to the text. While the job runs, the text leaves out what may still change
        # or become a stop string.
        self.new_text = ""
        self._text_parts: list[str] = []
        # A stream's reader may set this, to be given the new text of plain tokens at once and without being woken. It
        # returns whether it has dealt with the text. It is dropped whenever the reader gets this processor again.
        self.shortcut: Callable[[str], bool] | None = None

    def add(self, update: Update) -> Output:
        """Take an update, and return the result so far."""
        self.take(update)
        return self.output()

    def take(self, update: Update) -> None:
        """Take an update's tokens and pieces."""
        self.latest_update = update
        self.state = update.state
        self.finish_reason = update.finish_reason
        for piece in update.pieces:
            self._add_piece(piece)
        if update.finish_reason is None:
            self.take_tokens(update.token_ids)
            return
        self.output_ids += update.token_ids
        whole_text = self._whole_text(update, update.finish_reason["type"])
        self.new_text = whole_text[len(self.text) :]
        self._text_parts = [whole_text]

    def take_tokens(self, token_ids: list[int]) -> None:
        """Take tokens that come with nothing else, and do not end the job."""
        self.output_ids += token_ids
        text = self.detokenizer.add_token(token_ids[0]) if len(token_ids) == 1 else self.detokenizer.add(token_ids)
        if self.partial_stop is not None:
            text = self.partial_stop.release(text)
        self.new_text = text
        self._text_parts.append(text)

    @property
    def text(self) -> str:
        """All the text so far."""
        text = "".join(self._text_parts)
        self._text_parts = [text]
        return text

    def meta_info(self) -> MetaInfo:
        """Return the `meta_info` of the result so far."""
        job = self.job
        num_tokens = len(self.output_ids)
        meta_info: Any = {
            "id": job.names[-1],
            "prompt_tokens": job.prompt_tokens,
            "completion_tokens": num_tokens,
            "cached_tokens": job.cached_tokens if self.reports_cache else 0,
            "finish_reason": self.finish_reason,
            "weight_version": self.latest_update.weight_version,
        }
        for name, entries in self.meta_lists.items():
            meta_info[name] = entries[: self._reported_length(name, num_tokens)]
        if self.finish_reason and DraftCounts in job.attachments:
            meta_info |= _speculation_figures(job.attachments[DraftCounts].tally)
        return meta_info

    def output(self) -> Output:
        """Return the result so far, which later updates leave as it is."""
        output: Any = {
            "text": self.text,
            "output_ids": list(self.output_ids),
            "meta_info": self.meta_info(),
            "index": self.index,
        }
        return output | self.pooled

    def _whole_text(self, last_update: Update, finish_type: str) -> str:
        """Return the text of a job that has ended."""
        if last_update.text is not None:
            return last_update.text
        trims_stop_token = finish_type == "stop" and not self.job.params.no_stop_trim
        return self.detokenizer.finish(last_update.token_ids[:-1] if trims_stop_token else last_update.token_ids)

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


# A processor as the reader of a stream sees it: `index`, `new_text`, `output_ids`, `finish_reason` and the result so
# far. It is the same object for all of a job's tokens, and changes when the reader asks for more.
Progress = OutputProcessor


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
