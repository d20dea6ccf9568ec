"""The scheduler decides what runs in each step, and takes in what comes back.

The engine alternates between two calls. `plan` returns the next step: a token for each decoding request, then prompt
chunks, then draft tokens. `settle` takes the tokens that a finished step sampled. The next step is planned while the
last one still runs, so the scheduler counts both the tokens that it has *planned* and those *known* on the host.

Running requests are rows of arrays, so a step costs the same few array operations however many there are. Python
touches a request only when it starts, ends or is streamed.

A request is *retracted* (preempted, in vLLM's terms) when it goes back to the queue to free its pages. A *slot* is one
token's place in the KV cache. A request's *source* is what an encoder-decoder's encoder reads.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import numpy as np

from tritium.batch.cache.pages import LeakError
from tritium.batch.cache.radix import page_keys, source_keys
from tritium.batch.cache.states import allocator_for
from tritium.batch.limits import DraftShape, Limits
from tritium.batch.longest_prefix import LongestPrefixQueue
from tritium.batch.preemption import Preemption
from tritium.batch.request import Admission, PageWrites, Plan, Request, Span
from tritium.batch.speculative.draft_length import DraftCandidates, DraftLengthPolicy
from tritium.batch.waiting import WaitingQueue
from tritium.kernels.sampling.op import NO_TOKEN
from tritium.kernels.speculative.accept import NOT_REACHED
from tritium.kernels.step.mrope import START, STOP


@dataclass
class _PlanInProgress:
    """The parts of a `Plan` that the phases of `Scheduler.plan` have collected so far."""

    page_writes: list[list[PageWrites]]  # by cache group
    admissions: list[Admission] = field(default_factory=list)
    chunk_lens: dict[int, int] = field(default_factory=dict)  # by row

    def add_pages(self, new_pages: Sequence[PageWrites]) -> None:
        """Add the new pages of the first cache groups, one item for each."""
        for group, writes in enumerate(new_pages):
            self.page_writes[group].append(writes)


class Scheduler:
    """Continuous batching with chunked prefill, a prefix cache and, optionally, speculative decoding."""

    def __init__(
        self,
        limits: Limits,
        num_pages: Sequence[int],
        draft_policy: DraftLengthPolicy | None = None,
        *,
        cache_prefixes: bool = True,
        longest_prefix_first: bool = False,
        preemption: Preemption | None = None,
    ) -> None:
        """`num_pages` has an entry for each cache group. Without a `draft_policy`, no row has draft tokens.

        Without `preemption`, priorities only order the queue and the retractions that a lack of pages forces.
        """
        self.limits = limits
        self.draft_policy = draft_policy
        self.preemption = preemption
        self.cache_prefixes = cache_prefixes and not limits.whole_prompts

        # An allocator records who owns each page of one cache group.
        self.allocators = [allocator_for(limits, group, pages) for group, pages in enumerate(num_pages)]
        self.growing = self.allocators[: limits.growing_groups]  # these grow with a request's tokens
        self.sources = self.allocators[limits.growing_groups :]  # an encoder-decoder's cross-attention cache, if any
        self.sliding = [allocator for allocator in self.allocators if allocator.window]

        self.waiting = WaitingQueue()
        if longest_prefix_first:
            keeps_longest_prefixes = max(self.growing, key=attrgetter("reach"))
            self.waiting = LongestPrefixQueue(self.prefix_keys, keeps_longest_prefixes)
        self.short_of_pages: Request | None = None  # it could not be admitted, and no row has been released since
        self.is_paused = False  # `plan` gives no step
        self.requests: dict[int, Request] = {}  # by row, in order of admission
        self.retractions = 0
        self.num_generated = 0  # output tokens since start
        self.on_admission: Callable[[Admission], None] | None = None
        # Called with (request, page keys, pages to leave free) before an admission. It may add to the prefix cache.
        self.restore: Callable[[Request, list[bytes], int], None] | None = None

        num_rows = limits.rows
        self.live = np.zeros(num_rows, bool)  # holds a running request
        self.closing = np.zeros(num_rows, bool)  # its request has left, but a step in flight still touches the row
        self.failed = np.zeros(num_rows, bool)  # its pages may hold NaN, so they must leave the prefix cache
        self.had_cache_hit = np.zeros(num_rows, bool)
        self.watched = np.zeros(num_rows, bool)  # `settle` reports every token, not only the last
        self.streamed = np.zeros(num_rows, bool)  # its tokens are read from `tokens`, until its request leaves
        self.needs_span = np.zeros(num_rows, bool)  # gets a `Span`: it has extra inputs, media or a readout
        self.has_grammar = np.zeros(num_rows, bool)  # samples under a grammar's mask
        self.takes_drafts = np.zeros(num_rows, bool)

        self.in_flight = np.zeros(num_rows, np.int64)  # unsettled steps that hold the row
        self.planned = np.zeros(num_rows, np.int64)  # tokens in the KV cache once all those steps have run, at most
        self.known = np.zeros(num_rows, np.int64)  # tokens that the host has seen
        self.prefill_len = np.zeros(num_rows, np.int64)  # tokens at admission: the prompt, and any earlier output
        self.final_len = np.zeros(num_rows, np.int64)  # the prompt and `max_new_tokens`
        self.decode_len = np.zeros(num_rows, np.int64)  # tokens in the KV cache at which the row stops decoding
        self.context_len = np.zeros(num_rows, np.int64)  # the most tokens in the KV cache, draft tokens included

        self.tokens = np.zeros((num_rows, limits.max_len + 1), np.int32)
        self.stops = np.zeros((num_rows, limits.vocab_size), bool)  # whether a token ends the row's request

    @property
    def idle(self) -> bool:
        """Whether no request waits or holds a row."""
        return not self.waiting.groups and not self.requests

    def add(self, request: Request) -> None:
        """Queue a request whose prompt and output fit `limits.max_len`."""
        self.waiting.add(request)

    def plan(self, chosen: np.ndarray | bool = True, prompts: bool = True) -> Plan | None:
        """Return the next step, or None if nothing can run until an earlier step has settled.

        `chosen` [table rows] limits the rows that may decode. Without `prompts`, the step has no prefill.
        """
        if self.is_paused:
            return None
        if self.limits.switch_len:
            self._restart_rows_at_rope_switch()
        if self.preemption and self.waiting.groups and not self._preempt(self.preemption):
            return None
        if prompts and self.waiting.groups and not self._share_rows_between_calls():
            return None

        decode = self._plan_decode(chosen)
        if decode is None:
            return None
        decode_rows, step = decode
        if prompts:
            self._plan_prefill(step)
        if not len(decode_rows) and not step.chunk_lens:
            return None
        return self._complete_plan(decode_rows, step)

    def settle(self, plan: Plan, sampled: np.ndarray) -> list[Request]:
        """Take in the tokens of a finished forward pass. Return the requests that ended, failed or are watched.

        `sampled` is [entries]. After a pass that verified draft tokens it is [entries, depth + 1], as `accept` records.
        """
        if plan.draft:
            sampled = self._append_accepted_drafts(plan, sampled)
        self.in_flight[plan.rows] -= 1
        self._free_unneeded_pages(plan)
        updated = self._append_sampled_tokens(plan, sampled)
        for row in np.flatnonzero(self.closing & (self.in_flight == 0)).tolist():
            self._release(row)
        return updated

    def finish(self, request: Request, reason: dict[str, Any]) -> None:
        """End a request, whether it waits or runs. Tokens that are still in flight for it will be dropped."""
        request.finish_reason = reason
        self.waiting.discard(request)
        if request.row is not None:
            self._close(request.row)

    def withdraw(self, request: Request) -> None:
        """Take out a request, which keeps its output and may be added again. No step may be in flight."""
        if request.row is not None:
            self._retract(request)
        self.waiting.discard(request)

    def retract(self) -> None:
        """Send the newest running request of the lowest priority back to the queue. No step may be in flight."""
        self._retract(self._in_order_of_retraction()[0])

    def prefix_keys(self, request: Request, length: int) -> list[bytes]:
        """Return the prefix cache's keys for the full pages in the first `length` tokens of a waiting request."""
        switch_len = self.limits.switch_len
        if 0 < switch_len < len(request.tokens) and not request.switch_offset:
            # Past LongRoPE's threshold the request uses the second part of the rotary table, and so has other keys.
            request.switch_offset = switch_len
            request.page_keys = []
        return self._page_keys(request, request.tokens[: length + self.limits.lookahead])

    def check_idle(self) -> None:
        """Raise unless every page is free or cached. The check is cheap enough to run whenever the engine is idle."""
        for allocator in self.allocators:
            if allocator.available != allocator.num_pages or allocator.tree.locks or self.in_flight.any():
                raise LeakError(
                    f"idle, yet only {allocator.available} of {allocator.num_pages} pages are free or cached"
                )

    # The phases of `plan`, in order.

    def _restart_rows_at_rope_switch(self) -> None:
        """Requeue the requests that have grown past LongRoPE's threshold, to be computed anew with the long angles."""
        has_stopped = self.planned >= np.maximum(self.decode_len, self.prefill_len)
        for row in np.flatnonzero(self.live & has_stopped & (self.in_flight == 0)).tolist():
            self._requeue(row)

    def _preempt(self, preemption: Preemption) -> bool:
        """Retract the requests that are in the way of higher priorities. Return False if steps must settle first."""
        if self.live.all():
            victims = preemption.for_rows(self.waiting, self._in_order_of_retraction())
        elif self.short_of_pages and self.short_of_pages is self.waiting.first():
            request = self.short_of_pages
            keys = self.prefix_keys(request, request.reusable_len)
            running = [other for other in self._in_order_of_retraction() if other.row is not None]
            victims = preemption.for_pages(request, keys, running, self.growing)
        else:
            return True
        if victims and self.in_flight.any():
            return False
        for victim in victims:
            self._retract(victim)
        return True

    def _share_rows_between_calls(self) -> bool:
        """If every row is taken, free one for a call that has none. Return False if steps must settle first.

        A *call* is one `generate` or one HTTP request, with all its prompts. So a large batch cannot starve the others.
        """
        if not self.live.all():
            return True
        group = self.waiting.group_to_retract()
        if group is None:
            return True
        victim = next(request for request in self._in_order_of_retraction() if request.group is group)
        if victim.priority > self.waiting.priorities[-1]:
            return True
        if self.in_flight.any():
            return False
        self._retract(victim)
        return True

    def _plan_decode(self, chosen: np.ndarray | bool) -> tuple[np.ndarray, _PlanInProgress] | None:
        """Reserve a slot for each decoding row's next token, and return those rows with the beginning of a plan.

        While pages are short, requests are retracted. Return None if steps must settle before that.
        """
        while True:
            is_decoding = self.live & (self.planned >= self.prefill_len) & (self.planned < self.decode_len)
            rows = np.flatnonzero(is_decoding & chosen)
            new_pages = self._grow(rows, self.planned[rows] + 1)
            if new_pages is not None:
                page_writes = [[writes] for writes in new_pages] + [[] for _ in self.sources]
                return rows, _PlanInProgress(page_writes)
            if self.in_flight.any():
                return None
            self.retract()

    def _plan_prefill(self, step: _PlanInProgress) -> None:
        """Add prompt chunks up to the step's budget: first of prompts that have begun, then of waiting requests."""
        unfinished_rows = np.flatnonzero(self.live & (self.planned < self.prefill_len)).tolist()
        token_budget = self.limits.chunk_size
        upload_budget = self.limits.admitted_tokens
        while token_budget and (unfinished_rows or self.waiting.groups):
            if unfinished_rows:
                row = unfinished_rows.pop()
            else:
                max_tokens = min(upload_budget, token_budget) if self.limits.whole_prompts else upload_budget
                admission = self._admit(max_tokens, step)
                if admission is None:
                    return
                row = admission.row
                upload_budget -= len(admission.tokens)

            remaining = int(self.prefill_len[row] - self.planned[row])
            chunk_len = self._reserve_chunk(row, min(remaining, token_budget), step)
            if not chunk_len:
                return
            step.chunk_lens[row] = chunk_len

            # Steps run in order and each layer writes before it attends, so these pages can be shared at once.
            keys = self._row_page_keys(row, self.planned[row] + chunk_len)
            for allocator in self.growing:
                allocator.publish(row, keys)

            if chunk_len < remaining:  # a prompt that was cut ends the step's prefill
                return
            token_budget -= chunk_len

    def _reserve_chunk(self, row: int, chunk_len: int, step: _PlanInProgress) -> int:
        """Return how many of a prompt's next `chunk_len` tokens can run, and give the row their pages.

        Cache groups with a sliding window get their pages chunk by chunk, and may be short of them.
        """
        start = int(self.planned[row])
        if self.sliding:
            max_len = min(allocator.room(row) for allocator in self.sliding)
            chunk_len = min(chunk_len, max_len - start)

        media_spans = self.requests[row].spans
        if self.limits.two_way_span and media_spans is not None:
            # An image whose tokens attend to each other must run in one chunk.
            stop = start + chunk_len
            is_cut = (media_spans[:, START] < stop) & (stop < media_spans[:, STOP])
            if is_cut.any():
                image_start = int(media_spans[is_cut, START][0])
                chunk_len = max(image_start - start, 0)

        if self.sliding:
            new_pages = self._grow(np.array([row]), np.array([start + chunk_len]))
            assert new_pages is not None
            step.add_pages(new_pages)
        return chunk_len

    def _plan_drafts(self, rows: np.ndarray, step: _PlanInProgress) -> tuple[DraftShape, np.ndarray] | None:
        """Choose a shape of draft, and reserve slots for it in the decoding `rows` that can take it.

        Return the shape and those rows' indices in `rows`, or None if no row drafts. Drafts get only the pages that
        decode and prefill have left, so no request waits or is retracted for them.
        """
        assert self.draft_policy
        cached_lens = self.planned[rows]
        free_slots = self.context_len[rows] - cached_lens
        useful_lens = self.final_len[rows] - cached_lens - 2  # the root and the target's own token come anyway
        num_prompt_tokens = sum(step.chunk_lens.values())

        can_draft = self.takes_drafts[rows]
        if num_prompt_tokens or not can_draft.all():
            # A request about to finish gains nothing from drafts. It has them only to spare the step a second pass.
            can_draft &= useful_lens > 0
        if not can_draft.any():
            return None

        max_useful_len = int(useful_lens[can_draft].max())
        candidates = DraftCandidates(
            rows[can_draft], free_slots[can_draft], max_useful_len, len(rows), num_prompt_tokens
        )
        draft = self.draft_policy.choose(candidates)
        if draft is None:
            return None

        entries = np.flatnonzero(can_draft & (free_slots >= draft.reach))
        new_pages = self._grow(rows[entries], cached_lens[entries] + draft.reach)
        if new_pages is None or not len(entries):
            return None
        step.add_pages(new_pages)
        return draft, entries

    def _complete_plan(self, decode_rows: np.ndarray, step: _PlanInProgress) -> Plan:
        """Add the draft tokens, count the step's tokens as planned, and return its plan."""
        rows = decode_rows
        query_lens = np.ones_like(rows)
        if step.chunk_lens:
            rows = np.append(rows, list(step.chunk_lens))
            query_lens = np.append(query_lens, list(step.chunk_lens.values()))

        draft = None
        draft_lens = np.zeros_like(rows)
        drafting = self._plan_drafts(decode_rows, step) if self.draft_policy else None
        if drafting:
            draft, drafting_entries = drafting
            draft_lens[drafting_entries] = draft.depth

        # Until the step settles, every draft token counts as accepted.
        added_lens = query_lens + draft_lens
        self.planned[rows] += added_lens
        self.in_flight[rows] += 1

        seq_lens = self.planned[rows]
        logit_lens = (seq_lens >= self.prefill_len[rows]).astype(np.int64)
        span_entries = np.flatnonzero(self.needs_span[rows]).tolist()
        return Plan(
            rows=rows,
            query_lens=query_lens,
            draft_lens=draft_lens,
            logit_lens=logit_lens,
            seq_lens=seq_lens,
            admissions=step.admissions,
            page_writes=step.page_writes,
            spans=[self._span(rows[entry], entry, added_lens[entry]) for entry in span_entries],
            grammar_entries=np.flatnonzero(logit_lens & self.has_grammar[rows]),
            draft=draft,
        )

    def _span(self, row: int, entry: int, num_tokens: int) -> Span:
        """Return the `Span` of a row's last `num_tokens` planned positions, and advance `unread_from` past them."""
        request = self.requests[row]
        stop = int(self.planned[row])
        span = Span(request, entry, stop - int(num_tokens), stop, request.unread_from)
        request.unread_from = max(request.unread_from, stop)
        return span

    # Admission.

    def _admit(self, max_tokens: int, step: _PlanInProgress) -> Admission | None:
        """Start the first waiting request, if it has at most `max_tokens`, a row is free and its prompt has pages."""
        if len(self.requests) == self.limits.rows:
            return None
        request = self.waiting.first()
        if len(request.tokens) > max_tokens:
            return None

        row = int(np.argmin(self.live | self.closing))
        admission = self._allocate_prompt(row, request)
        if admission is None:
            for allocator in self.allocators:
                allocator.release(row)
            # While a prefill runs, the cause may be a recurrent state that it has yet to write. That passes by itself.
            if self.preemption and not (self.live & (self.known == self.prefill_len)).any():
                self.short_of_pages = request
            return None

        self._start_row(admission)
        step.admissions.append(admission)
        if self.on_admission:
            self.on_admission(admission)
        for writes, allocator in zip(step.page_writes, self.allocators, strict=True):
            columns = np.arange(allocator.first[row], allocator.counts[row])
            writes.append(PageWrites(np.full_like(columns, row), columns, allocator.table[row, columns]))
        return admission

    def _allocate_prompt(self, row: int, request: Request) -> Admission | None:
        """Give a row the cached pages of its prompt, and fresh ones for the rest. Return None if pages are short."""
        page_size = self.limits.page_size
        keys = self.prefix_keys(request, request.reusable_len)
        # Leaving a page for each running request keeps a newcomer from being retracted at once.
        spare_pages = int(self.live.sum())
        if self.restore:
            self.restore(request, keys, spare_pages)

        # The prefix hit is the longest from which every cache group can resume.
        is_resumable = np.all([allocator.resumable(keys) for allocator in self.growing], axis=0)
        hit_pages = int(np.flatnonzero(is_resumable)[-1])
        for allocator in self.growing:
            allocator.share(row, keys[:hit_pages])

        longest_match = max(allocator.tree.match(keys) for allocator in self.growing) * page_size
        for allocator in self.growing:
            if not allocator.admit(row, len(request.tokens), spare_pages, longest_match):
                return None

        source_slots = None
        if request.source:
            source_slots = self._allocate_source(row, request)
            if source_slots is None:
                return None
        return Admission(row, request, request.tokens, hit_pages * page_size, source_slots)

    def _allocate_source(self, row: int, request: Request) -> np.ndarray | None:
        """Give a row pages for its encoder's keys and values. Return the slots to fill, or None if pages are short."""
        assert request.source
        (allocator,) = self.sources
        source_len = request.source.tokens
        page_size = self.limits.page_size

        keys = source_keys(request, page_size) if self.cache_prefixes and request.shares_pages else []
        hit_pages = allocator.tree.match(keys)
        allocator.share(row, keys[:hit_pages])
        if allocator.grow(np.array([row]), np.array([source_len])) is None:
            return None
        allocator.publish(row, keys)

        positions = np.arange(hit_pages * page_size, source_len)
        if request.cached_source is None:
            request.cached_source = source_len - len(positions)
        return allocator.table[row, positions // page_size] * page_size + positions % page_size

    def _start_row(self, admission: Admission) -> None:
        """Move an admitted request from the queue into its row of the arrays."""
        row = admission.row
        request = admission.request
        num_tokens = len(admission.tokens)

        self.waiting.start(request)
        self.requests[row] = request
        request.row = row
        if request.cached_tokens is None:
            request.cached_tokens = admission.length

        self.live[row] = True
        self.failed[row] = False
        self.had_cache_hit[row] = admission.length > 0
        self.watched[row] = request.watched
        self.needs_span[row] = bool(request.inputs or request.readout or request.media)
        self.has_grammar[row] = request.grammar_matcher is not None
        self.takes_drafts[row] = request.takes_drafts

        context_len = self.limits.max_len
        if num_tokens <= self.limits.switch_len:  # it must start again at LongRoPE's threshold
            context_len = min(context_len, self.limits.switch_len)
        final_len = request.prompt_len + request.params.max_new_tokens
        self.planned[row] = admission.length
        self.known[row] = num_tokens
        self.prefill_len[row] = num_tokens
        self.final_len[row] = final_len
        self.decode_len[row] = min(final_len - 1, context_len)
        self.context_len[row] = context_len

        self.tokens[row, :num_tokens] = admission.tokens
        self.stops[row, list(request.params.stop_token_ids)] = True
        if self.draft_policy:
            self.draft_policy.tallies[row] = 0 if request.tally is None else request.tally

    # The phases of `settle`, in order.

    def _append_accepted_drafts(self, plan: Plan, runs: np.ndarray) -> np.ndarray:
        """Append each row's new tokens, `runs` [entries, depth + 1], up to but not including the last that it keeps.

        Return those last tokens [entries], which are then handled as the tokens of any other step.
        """
        assert plan.draft and self.draft_policy
        rows = plan.rows
        is_live = self.live[rows]
        num_accepted = (runs[:, 1:] != NOT_REACHED).sum(axis=1)
        num_rejected = plan.draft_lens - num_accepted
        self.planned[rows] -= num_rejected
        for span in plan.spans:
            span.request.unread_from -= int(num_rejected[span.entry])

        # A run is cut at `max_new_tokens`, or earlier at a stop token.
        num_wanted = self.final_len[rows] - self.known[rows]
        last_wanted = np.where(is_live, np.minimum(num_accepted, num_wanted - 1), 0)
        columns = np.arange(runs.shape[1])
        is_end = self.stops[rows[:, None], runs.clip(0)] | (columns == last_wanted[:, None])
        num_used = is_end.argmax(axis=1)

        entries, offsets = np.nonzero(columns < num_used[:, None])
        self.tokens[rows[entries], self.known[rows[entries]] + offsets] = runs[entries, offsets]
        self.known[rows] += num_used
        self.num_generated += len(entries)
        self.draft_policy.count(plan.draft, rows[is_live], num_accepted[is_live], num_used[is_live])
        return runs[np.arange(len(rows)), num_used]

    def _free_unneeded_pages(self, plan: Plan) -> None:
        """Give back the pages that have left a sliding window, and those of rejected draft tokens."""
        is_live = self.live[plan.rows]
        for allocator in self.sliding:
            settled_lens = np.minimum(plan.seq_lens, self.known[plan.rows])
            allocator.slide(plan.rows[is_live], settled_lens[is_live])

        if self.draft_policy:
            # A step in flight may still write to the pages past a row's length.
            rows = plan.rows[is_live & (plan.logit_lens > 0) & (self.in_flight[plan.rows] == 0)]
            for allocator in self.growing:
                allocator.roll_back(rows, self.planned[rows])

    def _append_sampled_tokens(self, plan: Plan, sampled: np.ndarray) -> list[Request]:
        """Append the tokens [entries], end the requests that are done, and return those to report."""
        has_sampled = (plan.logit_lens > 0) & self.live[plan.rows]
        rows = plan.rows[has_sampled]
        tokens = sampled[has_sampled]

        is_wanted = self.known[rows] < self.final_len[rows]  # false only for max_new_tokens=0
        has_failed = tokens == NO_TOKEN
        self.tokens[rows, self.known[rows]] = tokens
        is_new = is_wanted & ~has_failed
        self.known[rows] += is_new
        self.num_generated += int(np.count_nonzero(is_new))
        has_stopped = is_wanted & self.stops[rows, tokens]
        has_ended = has_failed | has_stopped | (self.known[rows] == self.final_len[rows])

        updated = []
        for i in np.flatnonzero(has_ended | self.watched[rows]).tolist():
            row = int(rows[i])
            request = self.requests[row]
            request.tokens = self.tokens[row, : self.known[row]]
            updated.append(request)
            if has_failed[i]:
                self._retry_or_abort(row, had_drafts=plan.draft is not None)
            elif has_stopped[i]:
                self.finish(request, {"type": "stop", "matched": int(tokens[i])})
            elif has_ended[i]:
                self.finish(request, {"type": "length", "length": request.params.max_new_tokens})
        return updated

    def _retry_or_abort(self, row: int, had_drafts: bool) -> None:
        """Handle a row that could sample no token.

        An overflow spreads to the earlier tokens of its chunk, since a masked weight of 0 times NaN is NaN. So the
        cause may be a rejected draft token, or another request's token in a shared page. If the row had either, it is
        computed once more without them.
        """
        request = self.requests[row]
        self.failed[row] = True
        if not had_drafts and not self.had_cache_hit[row]:
            message = "no token can be sampled: the logits are not numbers, or every token is banned"
            self.finish(request, {"type": "abort", "message": message})
            return

        request.shares_pages = False
        if had_drafts:
            request.takes_drafts = False
        if len(request.tokens) == request.prompt_len:
            request.cached_tokens = None
            request.start_reading()
        self._requeue(row)

    # Leaving a row.

    def _in_order_of_retraction(self) -> list[Request]:
        """Return the requests that hold rows: the lowest priority first, and among equals the newest."""
        newest_first = reversed(self.requests.values())
        return sorted(newest_first, key=attrgetter("priority"))

    def _retract(self, request: Request) -> None:
        assert request.row is not None
        self._requeue(request.row)
        self.retractions += 1

    def _requeue(self, row: int) -> None:
        """Move a row's request to the head of the queue. It will resume with a prefill of its prompt and output."""
        request = self.requests[row]
        self._close(row)
        self.waiting.add_first(request)

    def _close(self, row: int) -> None:
        """Take a request out of its row. The row and its pages are released once no step in flight touches them."""
        request = self.requests[row]
        request.tokens = self.tokens[row, : self.known[row]].copy()
        request.row = None
        if self.draft_policy:
            request.tally = self.draft_policy.tallies[row].copy()
        self.live[row] = False
        self.streamed[row] = False
        self.closing[row] = True
        self.waiting.stop(request)
        if not self.in_flight[row]:
            self._release(row)

    def _release(self, row: int) -> None:
        """Free a closed row. Its full pages stay in the prefix cache, unless it failed."""
        keys = self._row_page_keys(row, self.planned[row])
        for allocator in self.allocators:
            if self.failed[row]:
                allocator.discard(row)
            else:
                allocator.release(row, () if allocator in self.sources else keys)
        request = self.requests.pop(row)
        self.stops[row, list(request.params.stop_token_ids)] = False
        self.closing[row] = False
        self.short_of_pages = None

    # Pages.

    def _grow(self, rows: np.ndarray, lengths: np.ndarray) -> list[PageWrites] | None:
        """Give rows the pages for `lengths` tokens in every growing group. If one is short, give none in any."""
        old_capacities = [allocator.counts[rows] * allocator.page_size for allocator in self.growing]
        new_pages: list[PageWrites] = []
        for allocator in self.growing:
            writes = allocator.grow(rows, lengths)
            if writes is None:
                for group in range(len(new_pages)):
                    self.growing[group].roll_back(rows, old_capacities[group])
                return None
            new_pages.append(writes)
        return new_pages

    def _page_keys(self, request: Request, tokens: np.ndarray) -> list[bytes]:
        """Return the keys of the full pages in `tokens`, or none if the request stays out of the prefix cache."""
        if not request.shares_pages or not (self.cache_prefixes or request.page_scope):
            return []
        keys = page_keys(request, tokens, self.limits.page_size, self.limits.lookahead)
        if request.page_scope:
            return [request.page_scope + key for key in keys]
        return keys

    def _row_page_keys(self, row: int, cached_len: int) -> list[bytes]:
        """Return the keys of a row's full pages among its first `cached_len` slots, as far as its tokens are known."""
        num_tokens = min(cached_len + self.limits.lookahead, self.known[row])
        return self._page_keys(self.requests[row], self.tokens[row, :num_tokens])
