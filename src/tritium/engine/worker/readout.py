"""Logprobs, hidden states, embeddings and declared outputs, computed after a step for the requests that asked."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritium.batch.request import Plan, Readout, Request, Span
from tritium.batch.tables import Tables
from tritium.engine.worker.processed_logits import processed_logits
from tritium.models.model import Model

# A prompt's logits exist for this many (position, token) pairs at a time: 64 MiB in float32.
SLICE_LOGITS = 1 << 24


class Piece(NamedTuple):
    """Host tensors for consecutive positions of one request. Valid once the step's event has passed."""

    span: Span
    kind: str  # input, output, prompt_hidden, hidden, pooled, or the name of a declared output
    # Values [positions, ...]; or the pooled hidden state and the embedding; or
    # (logprobs, ids) of the token itself [positions, 1], of the most likely
    # tokens [positions, k] and of the tokens asked for [positions, ids].
    tensors: tuple[Tensor, ...]

    def kept(self, positions: int | None = None) -> "Piece":
        """A copy to hold until the request ends: out of pinned memory, and apart from its neighbours' values."""
        parts = (each[:positions] for each in self.tensors)
        return self._replace(tensors=tuple(torch.empty(t.shape, dtype=t.dtype).copy_(t) for t in parts))


class _Scoring(NamedTuple):
    """How a request's output tokens are scored. Requests that agree on it are scored together."""

    top_k: int
    token_ids: tuple[int, ...]
    is_processed: bool
    is_adjusted: bool  # it has a bias, penalties or min_new_tokens, and its logprobs follow them

    @staticmethod
    def of(request: Request) -> "_Scoring":
        readout = request.readout
        assert readout
        is_adjusted = readout.processed and request.params.adjusts_logits
        return _Scoring(readout.top_k, readout.token_ids, readout.processed, is_adjusted)


def slice_positions(vocab_size: int) -> int:
    return max(SLICE_LOGITS // vocab_size, 1)


def read_out(
    plan: Plan, hidden: Tensor, logits: Tensor, masked: Tensor | None, sampled: Tensor, model: Model, tables: Tables
) -> Iterator[Piece]:
    """hidden [tokens, hidden], logits [entries, vocab] and sampled [entries] are the step's.

    masked [guided entries, vocab] holds the logits of the entries with a grammar, under its mask.
    """
    starts, alike, pooled = plan.query_starts, defaultdict(list), []
    for span in plan.spans:
        if (readout := span.request.readout) is None:
            continue
        if readout.pooled:
            pooled += [span] * int(plan.logit_lens[span.entry])
            if not readout.hidden_states:
                continue
        # After a retraction, some positions run a second time.
        first = max(span.start, span.unread_from)
        for name in readout.outputs if first < span.stop else ():
            values = model.outputs[name][starts[span.entry] :][first - span.start : span.stop - span.start]
            yield Piece(span, name, (_download(values),))
        own = hidden[starts[span.entry] :][: span.stop - span.start]
        if span.start < span.request.prompt_len:
            yield from _prompt_pieces(span, readout, own, model.head, logits.shape[1])
        if plan.logit_lens[span.entry]:
            if readout.hidden_states and span.stop > span.request.prompt_len:
                yield Piece(span, "hidden", (_download(own[-1:]),))
            if readout.logprobs:
                alike[_Scoring.of(span.request)].append(span)
    if pooled:
        vectors = model.pool(hidden[: plan.query_lens.sum()], upload(plan.query_lens, hidden))
        states, embeddings = (_download(each.float()) for each in vectors)
        yield from (Piece(span, "pooled", (states[span.entry], embeddings[span.entry])) for span in pooled)
    for scoring, spans in alike.items():
        entries = upload([span.entry for span in spans], logits)
        source = logits
        if scoring.is_processed and masked is not None:
            source = logits.index_copy(0, upload(plan.guided, logits), masked)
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
    """The same for a step with drafts, where runs and path are [entries, depth + 1]. Each piece has all those
    positions, since the host does not know yet where a run ends."""
    alike = defaultdict(list)
    for span in plan.spans:
        if (readout := span.request.readout) is None:
            continue
        states = [(name, model.outputs[name]) for name in readout.outputs] + [
            ("hidden", hidden)
        ] * readout.hidden_states
        yield from (
            Piece(span, name, (_download(values.index_select(0, path[span.entry])),)) for name, values in states
        )
        if readout.logprobs:
            alike[_Scoring.of(span.request)].append(span)
    for scoring, spans in alike.items():
        logits = masked_logits if scoring.is_processed else raw_logits
        entries = upload([span.entry for span in spans], logits)
        yield from _output_pieces(plan, spans, scoring, logits[path[entries]], runs[entries], tables)


def _output_pieces(
    plan: Plan, spans: list[Span], scoring: _Scoring, logits: Tensor, drawn: Tensor, tables: Tables
) -> Iterator[Piece]:
    """Score the tokens drawn [spans, positions] from logits [spans, positions, vocab]."""
    num_copies = 4 if scoring.is_adjusted else 1  # penalties hold several copies of the logits at once
    spans_per_slice = slice_positions(num_copies * logits[0].numel())
    for start in range(0, len(spans), spans_per_slice):
        part = slice(start, start + spans_per_slice)
        scored = logits[part]
        if scoring.is_processed:
            rows = upload(plan.rows[[span.entry for span in spans[part]]], logits)
            scored = processed_logits(scored, drawn[part], rows, tables, scoring.is_adjusted)
        targets = drawn[part].flatten().clamp(min=0).long()
        scores = _scores(scored.flatten(0, 1), targets, scoring.top_k, scoring.token_ids)
        for span, *tensors in zip(spans[part], *(score.split(drawn.shape[1]) for score in scores), strict=True):
            yield Piece(span, "output", tuple(tensors))


def _prompt_pieces(
    span: Span, readout: Readout, hidden: Tensor, head: Callable[[Tensor], Tensor], vocab_size: int
) -> Iterator[Piece]:
    request = span.request
    first, stop = max(span.start, span.unread_from), min(span.stop, request.prompt_len)
    if readout.hidden_states and first < stop:
        yield Piece(span, "prompt_hidden", (_download(hidden[first - span.start : stop - span.start]),))
    if readout.prompt_start is not None:
        # A position's logits score the token after it.
        first, stop = max(first, readout.prompt_start - 1), min(stop, request.prompt_len - 1)
        size = slice_positions(vocab_size)
        for start in range(first, stop, size):
            end = min(start + size, stop)
            logits = head(hidden[start - span.start : end - span.start])
            targets = upload(request.tokens[start + 1 : end + 1], logits)
            yield Piece(span, "input", _scores(logits, targets, readout.top_k, readout.token_ids))


def _scores(logits: Tensor, targets: Tensor, top_k: int, token_ids: tuple[int, ...]) -> tuple[Tensor, ...]:
    vocab_size = logits.shape[1]
    if ragged := -vocab_size % 8:  # on a GPU, the order of a row's sum follows its address
        logits = torch.nn.functional.pad(logits, (0, ragged), value=-torch.inf)
    logprobs = logits.float().log_softmax(-1)[:, :vocab_size]
    logprobs.clamp_(min=torch.finfo(torch.float32).min)  # JSON has no minus infinity for a token that is banned
    targets, asked = targets[:, None], upload(token_ids, logits).repeat(len(logits), 1)
    parts = logprobs.gather(1, targets), targets, *logprobs.topk(top_k), logprobs.gather(1, asked), asked
    return tuple(map(_download, parts))


def upload(ids: Any, beside: Tensor, dtype: torch.dtype = torch.int64) -> Tensor:
    host = torch.tensor(ids, dtype=dtype)
    return (host.pin_memory() if beside.is_cuda else host).to(beside.device, non_blocking=True)


def _download(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", non_blocking=True, copy=True)
