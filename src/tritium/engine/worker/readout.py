"""Logprobs, hidden states, embeddings and declared outputs, computed after a step for the requests that asked.

A *declared output* is a per-token tensor that a model offers besides its logits, such as `routed_experts`. A *span* is
the range of a request's positions that one step covers. An *entry* is one request's place in a step's plan, and a *row*
its lasting place in the scheduler's tables. A step has *landed* once its results are on the host.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tritium.batch.request import Plan, Readout, Request, Span
from tritium.batch.tables import Tables
from tritium.engine.worker.processed_logits import processed_logits
from tritium.models.model import Model

# A prompt's logits exist for this many (position, token) pairs at a time: 64 MiB in float32.
SLICE_LOGITS = 1 << 24


class Piece(NamedTuple):
    """One request's extra outputs at consecutive positions. Its host tensors are valid once the step has landed.

    | `kind` | `tensors` |
    | --- | --- |
    | "input", "output" | The logprobs of prompt or output tokens: the six tensors of `_score` |
    | "prompt_hidden", "hidden" | Hidden states [positions, hidden] of prompt or output tokens |
    | "pooled" | The pooled hidden state, and the embedding or the labels' logits |
    | the name of a declared output | Its values [positions, ...] |
    """

    span: Span
    kind: str
    tensors: tuple[Tensor, ...]

    def kept(self, positions: int | None = None) -> "Piece":
        """Return a copy of the first positions to hold until the request ends.

        The copy is out of pinned memory, and shares no storage with its neighbours' values.
        """
        copies = []
        for tensor in self.tensors:
            leading = tensor[:positions]
            copies.append(torch.empty(leading.shape, dtype=leading.dtype).copy_(leading))
        return self._replace(tensors=tuple(copies))


class _Scoring(NamedTuple):
    """A request's settings for output logprobs. Requests with equal settings are scored together."""

    top_k: int
    token_ids: tuple[int, ...]
    is_processed: bool
    is_adjusted: bool  # it has a bias, penalties or min_new_tokens, and its logprobs follow them

    @staticmethod
    def of(request: Request) -> "_Scoring":
        """Return the scoring that a request asks for."""
        readout = request.readout
        assert readout
        is_adjusted = readout.processed and request.params.adjusts_logits
        return _Scoring(readout.top_k, readout.token_ids, readout.processed, is_adjusted)


def slice_positions(vocab_size: int) -> int:
    """Return how many positions' logits are computed at a time."""
    return max(SLICE_LOGITS // vocab_size, 1)


def read_out(
    plan: Plan,
    hidden: Tensor,
    logits: Tensor,
    masked_logits: Tensor | None,
    sampled: Tensor,
    model: Model,
    tables: Tables,
) -> Iterator[Piece]:
    """Yield the pieces that requests asked for, after a step without draft tokens.

    hidden [tokens, hidden], logits [entries, vocab] and sampled [entries] are the step's. masked_logits
    [grammar entries, vocab] are the logits of the entries with a grammar, under its mask.
    """
    query_starts = plan.query_starts
    pooled_spans: list[Span] = []
    scored_spans: dict[_Scoring, list[Span]] = defaultdict(list)
    for span in plan.spans:
        request = span.request
        readout = request.readout
        if readout is None:
            continue
        has_sampled = plan.logit_lens[span.entry] > 0
        if readout.pooled and has_sampled:
            pooled_spans.append(span)
        if readout.pooled and not readout.hidden_states:
            continue

        first_token = query_starts[span.entry]
        tokens = slice(first_token, first_token + span.stop - span.start)
        for name in readout.outputs:
            # After a retraction, some positions run a second time.
            num_repeated = max(span.unread_from - span.start, 0)
            if span.start + num_repeated < span.stop:
                yield Piece(span, name, (_download(model.outputs[name][tokens][num_repeated:]),))
        if span.start < request.prompt_len:
            yield from _prompt_pieces(span, readout, hidden[tokens], model.head, logits.shape[1])
        if has_sampled and readout.hidden_states and span.stop > request.prompt_len:
            yield Piece(span, "hidden", (_download(hidden[tokens][-1:]),))
        if has_sampled and readout.logprobs:
            scored_spans[_Scoring.of(request)].append(span)

    if pooled_spans:
        yield from _pooled_pieces(plan, pooled_spans, hidden, model)
    for scoring, spans in scored_spans.items():
        entries = upload([span.entry for span in spans], logits)
        source = logits
        if scoring.is_processed and masked_logits is not None:
            source = logits.index_copy(0, upload(plan.grammar_entries, logits), masked_logits)
        yield from _output_pieces(plan, spans, scoring, source[entries, None], sampled[entries, None], tables)


def read_out_runs(
    plan: Plan,
    hidden: Tensor,
    raw_logits: Tensor,
    masked_logits: Tensor,
    runs: Tensor,
    path: Tensor,
    model: Model,
    tables: Tables,
) -> Iterator[Piece]:
    """Yield the pieces that requests asked for, after a pass that verified draft tokens.

    hidden and both logits have a row for each node. runs and path [entries, depth + 1] are the sampled tokens and their
    nodes. Each piece has all depth + 1 positions, since the host does not know yet where a run ends.

    A *run* is the tokens that one verify pass gives a request: its accepted draft tokens, then the target's own.
    """
    scored_spans: dict[_Scoring, list[Span]] = defaultdict(list)
    for span in plan.spans:
        readout = span.request.readout
        if readout is None:
            continue
        sources = {name: model.outputs[name] for name in readout.outputs}
        if readout.hidden_states:
            sources["hidden"] = hidden
        for kind, values in sources.items():
            yield Piece(span, kind, (_download(values.index_select(0, path[span.entry])),))
        if readout.logprobs:
            scored_spans[_Scoring.of(span.request)].append(span)

    for scoring, spans in scored_spans.items():
        logits = masked_logits if scoring.is_processed else raw_logits
        entries = upload([span.entry for span in spans], logits)
        yield from _output_pieces(plan, spans, scoring, logits[path[entries]], runs[entries], tables)


def _pooled_pieces(plan: Plan, spans: list[Span], hidden: Tensor, model: Model) -> Iterator[Piece]:
    """Pool the hidden states [tokens, hidden] of every entry, and yield the results of `spans`."""
    num_tokens = plan.query_lens.sum()
    pooled, embeddings = model.pool(hidden[:num_tokens], upload(plan.query_lens, hidden))
    pooled = _download(pooled.float())
    embeddings = _download(embeddings.float())
    for span in spans:
        yield Piece(span, "pooled", (pooled[span.entry], embeddings[span.entry]))


def _output_pieces(
    plan: Plan, spans: list[Span], scoring: _Scoring, logits: Tensor, sampled: Tensor, tables: Tables
) -> Iterator[Piece]:
    """Yield the logprobs of the tokens sampled [spans, positions] from logits [spans, positions, vocab]."""
    num_positions = sampled.shape[1]
    num_copies = 4 if scoring.is_adjusted else 1  # penalties hold several copies of the logits at once
    spans_per_slice = slice_positions(num_copies * logits[0].numel())
    for start in range(0, len(spans), spans_per_slice):
        part = slice(start, start + spans_per_slice)
        part_logits = logits[part]
        if scoring.is_processed:
            entries = [span.entry for span in spans[part]]
            rows = upload(plan.rows[entries], logits)
            part_logits = processed_logits(part_logits, sampled[part], rows, tables, scoring.is_adjusted)

        targets = sampled[part].flatten().clamp(min=0).long()
        scores = _score(part_logits.flatten(0, 1), targets, scoring.top_k, scoring.token_ids)
        scores_by_span = [tensor.split(num_positions) for tensor in scores]
        for span, *tensors in zip(spans[part], *scores_by_span, strict=True):
            yield Piece(span, "output", tuple(tensors))


def _prompt_pieces(
    span: Span, readout: Readout, hidden: Tensor, head: Callable[[Tensor], Tensor], vocab_size: int
) -> Iterator[Piece]:
    """Yield the hidden states and logprobs of a span's prompt tokens, from hidden [the span's tokens, hidden]."""
    request = span.request
    first = max(span.start, span.unread_from)
    stop = min(span.stop, request.prompt_len)
    if readout.hidden_states and first < stop:
        yield Piece(span, "prompt_hidden", (_download(hidden[first - span.start : stop - span.start]),))
    if readout.prompt_start is None:
        return

    # A position's logits score the token after it.
    first = max(first, readout.prompt_start - 1)
    stop = min(stop, request.prompt_len - 1)
    slice_len = slice_positions(vocab_size)
    for start in range(first, stop, slice_len):
        end = min(start + slice_len, stop)
        logits = head(hidden[start - span.start : end - span.start])
        targets = upload(request.tokens[start + 1 : end + 1], logits)
        yield Piece(span, "input", _score(logits, targets, readout.top_k, readout.token_ids))


def _score(logits: Tensor, targets: Tensor, top_k: int, token_ids: tuple[int, ...]) -> tuple[Tensor, ...]:
    """Return three pairs of (logprobs, ids) on the host, for logits [positions, vocab].

    They are those of targets [positions, 1], of the most likely tokens [positions, top_k], and of `token_ids`
    [positions, ids].
    """
    vocab_size = logits.shape[1]
    padding = -vocab_size % 8
    if padding:  # on a GPU, the order of a row's sum follows its address
        logits = torch.nn.functional.pad(logits, (0, padding), value=-torch.inf)
    logprobs = logits.float().log_softmax(-1)[:, :vocab_size]
    logprobs.clamp_(min=torch.finfo(torch.float32).min)  # JSON has no minus infinity for a token that is banned

    target_ids = targets[:, None]
    top_logprobs, top_ids = logprobs.topk(top_k)
    asked_ids = upload(token_ids, logits).repeat(len(logits), 1)
    scores = (
        logprobs.gather(1, target_ids),
        target_ids,
        top_logprobs,
        top_ids,
        logprobs.gather(1, asked_ids),
        asked_ids,
    )
    return tuple(map(_download, scores))


def upload(values: Sequence[int] | np.ndarray, beside: Tensor, dtype: torch.dtype = torch.int64) -> Tensor:
    """Return a copy of host integers on the device of `beside`, without waiting for that device."""
    host = torch.tensor(values, dtype=dtype)
    if beside.is_cuda:
        host = host.pin_memory()
    return host.to(beside.device, non_blocking=True)


def _download(tensor: Tensor) -> Tensor:
    """Start a copy to the host, and return its target."""
    return tensor.to("cpu", non_blocking=True, copy=True)
