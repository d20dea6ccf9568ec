"""Logprobs, hidden states, embeddings and declared outputs, computed after a step for the requests that asked."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritium.batch.request import Plan, Readout, Span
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


def slice_positions(vocab_size: int) -> int:
    return max(SLICE_LOGITS // vocab_size, 1)


def read_out(plan: Plan, hidden: Tensor, logits: Tensor, sampled: Tensor, model: Model) -> Iterator[Piece]:
    """hidden [tokens, hidden], logits [entries, vocab] and sampled [entries] are the step's."""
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
                alike[readout.top_k, readout.token_ids].append(span)
    if pooled:
        vectors = model.pool(hidden[: plan.query_lens.sum()], upload(plan.query_lens, hidden))
        states, embeddings = (_download(each.float()) for each in vectors)
        yield from (Piece(span, "pooled", (states[span.entry], embeddings[span.entry])) for span in pooled)
    for (top_k, token_ids), spans in alike.items():
        entries = upload([span.entry for span in spans], logits)
        scores = _scores(logits[entries], sampled[entries].clamp(min=0).long(), top_k, token_ids)
        for span, *tensors in zip(spans, *(each.split(1) for each in scores), strict=True):
            yield Piece(span, "output", tuple(tensors))


def read_out_runs(
    plan: Plan, hidden: Tensor, logits: Tensor, runs: Tensor, path: Tensor, model: Model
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
            alike[readout.top_k, readout.token_ids].append(span)
    for (top_k, token_ids), spans in alike.items():
        entries = upload([span.entry for span in spans], logits)
        scores = _scores(logits[path[entries].flatten()], runs[entries].flatten().clamp(min=0).long(), top_k, token_ids)
        for span, *tensors in zip(spans, *(each.split(runs.shape[1]) for each in scores), strict=True):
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
    logprobs = logits.log_softmax(-1, dtype=torch.float32)[:, :vocab_size]
    targets, asked = targets[:, None], upload(token_ids, logits).repeat(len(logits), 1)
    parts = logprobs.gather(1, targets), targets, *logprobs.topk(top_k), logprobs.gather(1, asked), asked
    return tuple(map(_download, parts))


def upload(ids: Any, beside: Tensor, dtype: torch.dtype = torch.int64) -> Tensor:
    host = torch.tensor(ids, dtype=dtype)
    return (host.pin_memory() if beside.is_cuda else host).to(beside.device, non_blocking=True)


def _download(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", non_blocking=True, copy=True)
