"""A plan becomes one packet of 32-bit words on the host, and the packet becomes a `Step` on the device.

The packet: four counts (requests, tokens, patches, unused), an entry of four words for each table row, then the
(address, value) patches to the tables. Only the used part is copied.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tritium.batch.limits import Limits
from tritium.batch.request import SUPPLIED, Admission, Plan
from tritium.batch.tables import Buffers, Shape, Step, Tables, TokenInput
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.runtime.language import cdiv
from tritium.kernels.sampling import op as sampling
from tritium.kernels.step.lowering import lower, patch_tables
from tritium.kernels.step.mrope import SPAN_WORDS, span_positions


class Lowering:
    def __init__(
        self, limits: Limits, kernels: Kernels, declared: Sequence[TokenInput], values: Sequence[str] = ()
    ) -> None:
        """`values` names the declared buffers that hold an integer for each request, and 0 for padding."""
        self.limits, self.declared = limits, declared
        self.tables = Tables(limits, kernels.device, values)
        self.buffers = Buffers(limits, self.tables, declared)
        self.patch_tables, self.lower = kernels.bind(patch_tables), kernels.bind(lower)
        self.span_positions = kernels.bind(span_positions) if limits.spans else None
        self.header = 4 + 4 * limits.rows
        pages = limits.groups * (limits.admitted_tokens // limits.page_size + limits.rows)
        pages += limits.rows * cdiv(limits.source_len, limits.page_size)
        pages += limits.groups * limits.rows * cdiv(limits.draft.reach if limits.draft else 0, limits.page_size)
        patches = limits.admitted_tokens + pages + limits.rows * (3 + len(values) + 2 * sampling.SETTINGS_WIDTH)
        patches += SPAN_WORDS * min(limits.rows * limits.spans, limits.admitted_tokens)
        self.packet = torch.zeros(self.header + 2 * patches, dtype=torch.int32, device=kernels.device)
        self.supplied: list[tuple[Tensor, float]] = []  # parts of declared buffers that hold no padding now

    def pack(self, plan: Plan, words: np.ndarray) -> int:
        """Write the plan into a host packet, and return how many words that took."""
        counts, entries, patches = self._parts(words)
        entries[: len(plan.rows)].T[:] = plan.rows, plan.query_starts, plan.query_lens, plan.logit_lens
        if not plan.draft:  # these entries sample later, under their masks. With drafts, all entries wait for those
            entries[plan.guided, 3] = 0
        used = 0
        for addresses, patched in self._patches(plan):
            patches[used : used + len(addresses)].T[:] = addresses, patched
            used += len(addresses)
        counts[:3] = len(plan.rows), plan.query_lens.sum(), used
        return self.header + 2 * used

    def uploads(self, plan: Plan) -> Iterator[tuple[Tensor, Tensor]]:
        """(device, host) pairs for what is too wide for the packet. A steady decode step has none."""
        for admission in plan.admissions:
            if admission.request.params.adjusts_logits:
                history, bias = self._adjustments(admission)
                yield from ((self.tables.history[admission.row], history), (self.tables.bias[admission.row], bias))
        stale, self.supplied = self.supplied, []
        yield from ((part, torch.tensor(pad, dtype=part.dtype)) for part, pad in stale)
        for span in plan.spans:
            for each in self.declared:
                if each.name in span.request.inputs and span.start < span.request.prompt_len:
                    given, first = span.request.inputs[each.name][span.start : span.stop], plan.query_starts[span.entry]
                    self.supplied.append((self.buffers.inputs[each.name][first : first + len(given)], each.pad))
                    yield self.supplied[-1][0], given

    def features(self, plan: Plan) -> Iterator[tuple[Tensor, np.ndarray, Tensor]]:
        """(features, their places in the step, their buffer) for the media in this step. Call it after `uploads`."""
        for span in plan.spans:
            for item in span.request.media if span.start < span.request.prompt_len else ():
                first, last = item.places.searchsorted([span.start, span.stop])
                places = item.places[first:last] + (plan.query_starts[span.entry] - span.start)
                for name, features in item.features.items() if first < last else ():
                    buffer = self.buffers.inputs[name]
                    self.supplied.append((buffer[places[0] : places[-1] + 1], 0))
                    yield features[first:last], places, buffer

    def expand(self, shape: Shape) -> Step:
        """On the device: apply the packet that was copied last, and fill the argument buffers."""
        (counts, entries, patches), tables, step = self._parts(self.packet), self.tables, self.buffers.step(shape)
        self.patch_tables(tables.arena, patches, counts)
        read = tables.tokens, tables.page_ids, tables.lengths, tables.mrope_deltas
        self.lower(counts, entries, *read, *step[:8], self.limits.page_size)
        if self.span_positions:
            layout = step.rows, step.query_starts, step.seq_lens
            self.span_positions(tables.spans, tables.span_counts, *layout, step.positions, step.ahead)
        return self.lowered_step(shape) if tables.values else step

    def lowered_step(self, shape: Shape) -> Step:
        """Return the step that `expand` made last, with the values that are declared for each request."""
        step = self.buffers.step(shape)
        for name, table in self.tables.values.items():
            step.inputs[name] = table.index_select(0, step.rows).masked_fill_(step.seq_lens == 0, 0)
        return step

    def _parts(self, words: Any) -> tuple[Any, Any, Any]:
        return words[:4], words[4 : self.header].reshape(-1, 4), words[self.header :].reshape(-1, 2)

    def _patches(self, plan: Plan) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        tables = self.tables
        for group, writes in enumerate(plan.page_writes):
            base = tables.page_ids.storage_offset() + group * tables.page_ids.stride(0)
            for rows, columns, page_ids in writes:
                yield base + rows * tables.page_ids.stride(1) + columns, page_ids
        if plan.token_writes:
            rows, positions, tokens = plan.token_writes
            yield tables.tokens.storage_offset() + rows * tables.tokens.stride(0) + positions, tokens
        for row, request, tokens, length, _ in plan.admissions:
            if request.media:
                tokens = tokens.copy()
                tokens[np.concatenate([item.places for item in request.media])] = SUPPLIED
            params = request.params
            ints, floats = np.zeros(sampling.SETTINGS_WIDTH, np.int32), np.zeros(sampling.SETTINGS_WIDTH, np.float32)
            ints[[sampling.SEED_LOW, sampling.SEED_HIGH]] = np.array([request.seed], np.uint64).view(np.int32)
            ints[sampling.TOP_K], ints[sampling.PROMPT_LEN] = params.top_k, request.prompt_len
            ints[sampling.MIN_NEW_TOKENS], ints[sampling.ADJUSTED] = params.min_new_tokens, params.adjusts_logits
            floats[sampling.TEMPERATURE], floats[sampling.REPETITION] = params.temperature, params.repetition_penalty
            floats[sampling.TOP_P], floats[sampling.MIN_P] = params.top_p, params.min_p
            floats[sampling.FREQUENCY], floats[sampling.PRESENCE] = params.frequency_penalty, params.presence_penalty
            others = [(tables.values[name], np.array([request.values.get(name, 0)])) for name in tables.values]
            if self.span_positions:
                spans = np.zeros(0) if request.spans is None else request.spans
                others += (tables.spans, spans.ravel()), (tables.span_counts, np.array([len(spans)]))
            for table, patched in (
                *others,
                (tables.tokens, tokens),
                (tables.lengths, np.array([length])),
                (tables.mrope_deltas, np.array([request.mrope_delta + request.switch_offset])),
                (tables.ints, ints),
                (tables.floats, floats.view(np.int32)),
            ):
                yield table.storage_offset() + row * table.stride(0) + np.arange(len(patched)), patched

    def _adjustments(self, admission: Admission) -> tuple[Tensor, Tensor]:
        """The sampler's history and bias rows. Built from the tokens, they also resume a retracted request."""
        request, vocab = admission.request, self.limits.vocab_size
        prompt, output = np.split(admission.tokens, [request.prompt_len])
        history = (np.bincount(output, minlength=vocab) * sampling.GENERATED).astype(np.int32)
        history[prompt[prompt >= 0]] |= sampling.IN_PROMPT
        history[list(request.params.stop_token_ids)] |= sampling.STOPS
        bias = torch.zeros(vocab, dtype=torch.float64)
        bias.numpy()[list(request.params.logit_bias)] = list(request.params.logit_bias.values())
        return torch.from_numpy(history), bias.float()
