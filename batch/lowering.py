"""Lowering: a `Plan` becomes one packet of 32-bit words on the host, and the packet becomes a `Step` on the device.

So a step needs one small copy, and the host builds no tensor for each token. The packet has three parts:

    counts     4 words: the numbers of entries, tokens and patches, and one unused
    entries    4 words for each table row: row, query start, query length, whether it samples
    patches    2 words each: an address in `Tables.arena`, and its new value

Only the patches that are used are copied. The *tables* hold each running request's state on the device.
A *declared buffer* is an extra input that a model asks for by name, such as `input_embeds`. Both are in tables.py.
An *entry* is one request's part of the step, and a *patch* is a write of one word to the tables.
"""

from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from tritium.batch.limits import Limits
from tritium.batch.request import SUPPLIED, Admission, Plan, Request
from tritium.batch.tables import Buffers, Shape, Step, Tables, TokenInput
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.runtime.language import cdiv
from tritium.kernels.sampling import op as sampling
from tritium.kernels.step.lowering import lower, patch_tables
from tritium.kernels.step.mrope import SPAN_WORDS, span_positions

_COUNT_WORDS = 4
_ENTRY_WORDS = 4
_PATCH_WORDS = 2
_SAMPLES_COLUMN = 3  # of an entry

Words = TypeVar("Words", np.ndarray, Tensor)


class Lowering:
    """Owns the device's tables and argument buffers. `pack` runs on the host, and `expand` on the device."""

    def __init__(
        self, limits: Limits, kernels: Kernels, declared: Sequence[TokenInput], values: Sequence[str] = ()
    ) -> None:
        """`declared` are the model's inputs for each token. `values` names those with one integer for each request."""
        self.limits = limits
        self.declared = declared
        self.tables = Tables(limits, kernels.device, values)
        self.buffers = Buffers(limits, self.tables, declared)
        self.patch_tables = kernels.bind(patch_tables)
        self.lower = kernels.bind(lower)
        self.span_positions = kernels.bind(span_positions) if limits.spans else None

        self.header_words = _COUNT_WORDS + _ENTRY_WORDS * limits.rows
        packet_words = self.header_words + _PATCH_WORDS * _max_patches(limits, len(values))
        self.packet = torch.zeros(packet_words, dtype=torch.int32, device=kernels.device)
        # The parts of declared buffers that the last step filled, each with the padding that must be put back.
        self.filled_inputs: list[tuple[Tensor, float]] = []

    # On the host.

    def pack(self, plan: Plan, words: np.ndarray) -> int:
        """Write the plan into a host packet, and return how many words that took."""
        counts, entries, patches = self._split_packet(words)
        num_entries = len(plan.rows)
        entries[:num_entries].T[:] = plan.rows, plan.query_starts, plan.query_lens, plan.logit_lens
        if not plan.draft:
            # These entries sample later, under their masks. With drafts, all entries wait for the masks.
            entries[plan.grammar_entries, _SAMPLES_COLUMN] = 0

        num_patches = 0
        for addresses, new_values in self._patches(plan):
            stop = num_patches + addresses.size
            patches[num_patches:stop].T[:] = addresses, new_values
            num_patches = stop
        counts[:3] = num_entries, plan.query_lens.sum(), num_patches
        return self.header_words + _PATCH_WORDS * num_patches

    def uploads(self, plan: Plan) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield (device, host) pairs to copy, for what is too large for the packet. A steady decode step has none."""
        for admission in plan.admissions:
            if admission.request.params.adjusts_logits:
                yield self.tables.history[admission.row], _history_row(admission, self.limits.vocab_size)
                yield self.tables.bias[admission.row], _bias_row(admission.request, self.limits.vocab_size)

        stale_inputs = self.filled_inputs
        self.filled_inputs = []
        for target, pad in stale_inputs:
            yield target, torch.tensor(pad, dtype=target.dtype)

        for span in plan.spans:
            request = span.request
            for spec in self.declared:
                if spec.name in request.inputs and span.start < request.prompt_len:
                    source = request.inputs[spec.name][span.start : span.stop]
                    query_start = plan.query_starts[span.entry]
                    target = self.buffers.inputs[spec.name][query_start : query_start + len(source)]
                    self.filled_inputs.append((target, spec.pad))
                    yield target, source

    def features(self, plan: Plan) -> Iterator[tuple[Tensor, np.ndarray, Tensor]]:
        """Yield (features, their places in the step, their buffer) for the step's media. Call it after `uploads`."""
        for span in plan.spans:
            if span.start >= span.request.prompt_len:
                continue
            for item in span.request.media:
                first, stop = item.places.searchsorted([span.start, span.stop])
                if first == stop:
                    continue
                places = item.places[first:stop] + (plan.query_starts[span.entry] - span.start)
                for name, features in item.features.items():
                    buffer = self.buffers.inputs[name]
                    self.filled_inputs.append((buffer[places[0] : places[-1] + 1], 0))
                    yield features[first:stop], places, buffer

    def _patches(self, plan: Plan) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the plan's changes to the tables, as pairs of addresses in the arena and their new values."""
        page_ids = self.tables.page_ids
        for group, group_writes in enumerate(plan.page_writes):
            group_start = page_ids.storage_offset() + group * page_ids.stride(0)
            for writes in group_writes:
                yield group_start + writes.rows * page_ids.stride(1) + writes.columns, writes.page_ids

        if plan.token_writes:
            table = self.tables.tokens
            rows, positions, tokens = plan.token_writes
            yield table.storage_offset() + rows * table.stride(0) + positions, tokens

        for admission in plan.admissions:
            for table, new_values in self._new_row(admission):
                row_start = int(table.storage_offset()) + admission.row * table.stride(0)
                yield row_start + np.arange(len(new_values)), new_values

    def _new_row(self, admission: Admission) -> Iterator[tuple[Tensor, np.ndarray]]:
        """Yield each table with the words at the start of an admitted request's row."""
        tables = self.tables
        request = admission.request
        tokens = admission.tokens
        if request.media:
            tokens = tokens.copy()
            tokens[np.concatenate([item.places for item in request.media])] = SUPPLIED

        yield tables.tokens, tokens
        yield tables.lengths, np.array([admission.length])
        yield tables.mrope_deltas, np.array([request.mrope_delta + request.switch_offset])
        yield tables.ints, _int_settings(request)
        yield tables.floats, _float_settings(request).view(np.int32)
        for name, table in tables.values.items():
            yield table, np.array([request.values.get(name, 0)])
        if self.span_positions:
            spans = np.zeros(0) if request.spans is None else request.spans
            yield tables.spans, spans.ravel()
            yield tables.span_counts, np.array([len(spans)])

    # On the device.

    def plan_first_row(self, num_tokens: int) -> None:
        """Make the packet that of a step which runs the first table row's next tokens, and samples nothing."""
        counts, entries, _ = self._split_packet(self.packet)
        counts.copy_(torch.tensor([1, num_tokens, 0, 0], dtype=torch.int32))
        entries[0].copy_(torch.tensor([0, 0, num_tokens, 0], dtype=torch.int32))

    def expand(self, shape: Shape) -> Step:
        """Apply the packet that was copied last to the tables, fill the argument buffers, and return the step."""
        tables = self.tables
        counts, entries, patches = self._split_packet(self.packet)
        step = self.buffers.step(shape)
        self.patch_tables(tables.arena, patches, counts)

        inputs = tables.tokens, tables.page_ids, tables.lengths, tables.mrope_deltas
        token_outputs = step.input_ids, step.positions, step.slots
        request_outputs = step.query_starts, step.seq_lens, step.rows, step.logit_tokens, step.logit_rows
        self.lower(counts, entries, *inputs, *token_outputs, *request_outputs, self.limits.page_size)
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

    def _split_packet(self, words: Words) -> tuple[Words, Words, Words]:
        """Return views of a packet's counts, entries [table rows, 4] and patches [capacity, 2]."""
        counts = words[:_COUNT_WORDS]
        entries = words[_COUNT_WORDS : self.header_words].reshape(-1, _ENTRY_WORDS)
        patches = words[self.header_words :].reshape(-1, _PATCH_WORDS)
        return counts, entries, patches


def _max_patches(limits: Limits, num_values: int) -> int:
    """Return the most table words that one step can change."""
    # In each cache group: the admitted prompts' pages, one more page for each row, and those of its draft.
    draft_pages = cdiv(limits.draft.reach, limits.page_size) if limits.draft else 0
    group_pages = limits.admitted_tokens // limits.page_size + limits.rows * (1 + draft_pages)
    source_pages = limits.rows * cdiv(limits.source_len, limits.page_size)
    # For each admitted row: its length, M-RoPE delta and number of spans, its values, and its two rows of settings.
    row_words = 3 + num_values + 2 * sampling.SETTINGS_WIDTH
    if limits.draft:  # in a pipeline, a decoding row gets the tokens of its last step instead
        row_words = max(row_words, limits.draft.depth + 1)
    span_words = SPAN_WORDS * min(limits.rows * limits.spans, limits.admitted_tokens)
    return limits.admitted_tokens + limits.groups * group_pages + source_pages + limits.rows * row_words + span_words


def _int_settings(request: Request) -> np.ndarray:
    """Return the request's row of the sampler's integer settings."""
    params = request.params
    seed_low, seed_high = np.array([request.seed], np.uint64).view(np.int32)
    ints = np.zeros(sampling.SETTINGS_WIDTH, np.int32)
    ints[sampling.SEED_LOW] = seed_low
    ints[sampling.SEED_HIGH] = seed_high
    ints[sampling.TOP_K] = params.top_k
    ints[sampling.PROMPT_LEN] = request.prompt_len
    ints[sampling.MIN_NEW_TOKENS] = params.min_new_tokens
    ints[sampling.ADJUSTED] = params.adjusts_logits
    return ints


def _float_settings(request: Request) -> np.ndarray:
    """Return the request's row of the sampler's float settings."""
    params = request.params
    floats = np.zeros(sampling.SETTINGS_WIDTH, np.float32)
    floats[sampling.TEMPERATURE] = params.temperature
    floats[sampling.TOP_P] = params.top_p
    floats[sampling.MIN_P] = params.min_p
    floats[sampling.REPETITION] = params.repetition_penalty
    floats[sampling.FREQUENCY] = params.frequency_penalty
    floats[sampling.PRESENCE] = params.presence_penalty
    return floats


def _history_row(admission: Admission, vocab_size: int) -> Tensor:
    """Return the sampler's history [vocab] of a request. It counts any earlier output, so a retracted one resumes."""
    request = admission.request
    prompt, output = np.split(admission.tokens, [request.prompt_len])
    history = (np.bincount(output, minlength=vocab_size) * sampling.GENERATED).astype(np.int32)
    history[prompt[prompt >= 0]] |= sampling.IN_PROMPT
    history[list(request.params.stop_token_ids)] |= sampling.STOPS
    return torch.from_numpy(history)


def _bias_row(request: Request, vocab_size: int) -> Tensor:
    """Return the request's `logit_bias` as a dense row [vocab]."""
    logit_bias = request.params.logit_bias
    bias = torch.zeros(vocab_size, dtype=torch.float64)  # a bias may lie outside float32's range
    bias.numpy()[list(logit_bias)] = list(logit_bias.values())
    return bias.float()
