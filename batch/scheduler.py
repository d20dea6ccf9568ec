"""Decides what runs in each step, and settles what comes back.

Running requests are rows of arrays, so a step costs the same few array operations however many there are. Python
touches a request only when it starts, ends or has asked to be watched.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tritium.batch.cache.pages import LeakError
from tritium.batch.cache.radix import page_keys, source_keys
from tritium.batch.cache.states import ledger_for
from tritium.batch.limits import Draft, Limits
from tritium.batch.request import Admission, PageWrites, Plan, Request, Span
from tritium.batch.waiting import WaitingQueue
from tritium.kernels.sampling.op import NO_TOKEN
from tritium.kernels.step.mrope import START, STOP


class Scheduler:
    def __init__(self, limits: Limits, num_pages: Sequence[int], *, cache_prefixes: bool = True) -> None:
        """`num_pages` has an entry for each cache group."""
        self.limits, self.cache_prefixes = limits, cache_prefixes and not limits.whole_prompts
        self.ledgers = [ledger_for(limits, group, pages) for group, pages in enumerate(num_pages)]
        self.growing, self.sources = self.ledgers[: limits.own_groups], self.ledgers[limits.own_groups :]
        self.sliding = [ledger for ledger in self.ledgers if ledger.window]
        self.waiting = WaitingQueue()
        self.requests: dict[int, Request] = {}  # by row, in order of admission
        self.retractions = 0
        # It may add to the cache just before a request with these keys is admitted, and must leave so many pages.
        self.restore: Callable[[Request, list[bytes], int], None] | None = None

        def per_row(dtype: type, *width: int) -> np.ndarray:
            return np.zeros((limits.rows, *width), dtype)

        self.live = per_row(bool)
        self.closing = per_row(bool)  # ended, but a step in flight still touches the row
        self.hit, self.failed = per_row(bool), per_row(bool)
        self.watched, self.spanned, self.guided = per_row(bool), per_row(bool), per_row(bool)
        self.in_flight = per_row(np.int64)
        self.planned = per_row(np.int64)  # tokens in the cache once all steps in flight have run, at most
        self.known = per_row(np.int64)  # tokens that the host has seen
        self.prefill_len = per_row(np.int64)  # tokens at admission: the prompt, and the output before a retraction
        self.final_len = per_row(np.int64)
        self.decode_len = per_row(np.int64)  # tokens in the cache at which it stops decoding
        self.context_len = per_row(np.int64)  # the most tokens in the cache, drafts included
        self.tokens = per_row(np.int32, limits.max_len + 1)
        self.stops = per_row(bool, limits.vocab_size)

    @property
    def idle(self) -> bool:
        return not self.waiting.groups and not self.requests

    def add(self, request: Request) -> None:
        """Queue a request whose prompt and output fit `limits.max_len`."""
        self.waiting.add(request)

    def finish(self, request: Request, reason: dict[str, Any]) -> None:
        """End a request, wherever it is. Results that are still in flight for it will be dropped."""
        request.finish_reason = reason
        self.waiting.discard(request)
        if request.row is not None:
            self._close(request.row)

    def plan(self, chosen: np.ndarray | bool = True, prompts: bool = True) -> Plan | None:
        """Every decoding row that is `chosen`, then as many prompt tokens as fit. None if nothing can run before a
        step settles."""
        if self.limits.switch_len:
            self._restart_at_switch()
        if prompts and self.waiting.groups and not self._share_rows():
            return None
        while True:
            decoding = self.live & (self.planned >= self.prefill_len) & (self.planned < self.decode_len) & chosen
            rows = np.flatnonzero(decoding)
            if (grown := self._grow(rows, self.planned[rows] + 1)) is not None:
                break
            if self.in_flight.any():
                return None
            self.retract()

        page_writes, admissions = [[writes] for writes in grown] + [[] for _ in self.sources], []
        prefilling = np.flatnonzero(self.live & (self.planned < self.prefill_len)).tolist()
        chunks, budget, uploads = {}, self.limits.chunk * prompts, self.limits.admitted_tokens
        while budget:
            if prefilling:
                row = prefilling.pop()
            elif admission := self._admit(min(uploads, budget) if self.limits.whole_prompts else uploads, page_writes):
                admissions.append(admission)
                row, uploads = admission.row, uploads - len(admission.tokens)
            else:
                break
            left = int(self.prefill_len[row] - self.planned[row])
            if not (size := self._reserve(row, min(left, budget), page_writes)):
                break
            chunks[row], budget = size, budget - size if size == left else 0
            # Steps run in order and each layer writes before it attends, so these pages can be shared at once.
            keys = self._row_keys(row, self.planned[row] + size)
            for ledger in self.growing:
                ledger.publish(row, keys)

        query_lens = np.concatenate([np.ones_like(rows), np.fromiter(chunks.values(), np.int64)])
        rows = np.concatenate([rows, np.fromiter(chunks, np.int64)])
        if not len(rows):
            return None
        self.planned[rows] += query_lens
        draft = None if chunks else self._widen(rows, page_writes)
        self.in_flight[rows] += 1
        seq_lens = self.planned[rows]
        most = query_lens + draft.depth if draft else query_lens
        spans = [self._span(rows[i], i, most[i]) for i in np.flatnonzero(self.spanned[rows]).tolist()]
        logit_lens = (seq_lens >= self.prefill_len[rows]).astype(np.int64)
        guided = (logit_lens * self.guided[rows]).nonzero()[0]
        return Plan(rows, query_lens, logit_lens, seq_lens, admissions, page_writes, spans, guided, draft)

    def settle(self, plan: Plan, sampled: np.ndarray) -> list[Request]:
        """Take in a step's tokens [entries]. Return the requests that ended, failed or are watched, up to date."""
        self.in_flight[plan.rows] -= 1
        self._trim(plan)
        fresh = (plan.logit_lens > 0) & self.live[plan.rows]
        rows, tokens = plan.rows[fresh], sampled[fresh]
        wanted, failed = self.known[rows] < self.final_len[rows], tokens == NO_TOKEN
        self.tokens[rows, self.known[rows]] = tokens
        self.known[rows] += wanted & ~failed
        stopped = wanted & self.stops[rows, tokens]
        ended = failed | stopped | (self.known[rows] == self.final_len[rows])

        updated = []
        for i in np.flatnonzero(ended | self.watched[rows]).tolist():
            row = int(rows[i])
            updated.append(request := self.requests[row])
            request.tokens = self.tokens[row, : self.known[row]]
            if failed[i]:
                self._fail(row, plan)
            elif stopped[i]:
                self.finish(request, {"type": "stop", "matched": int(tokens[i])})
            elif ended[i]:
                self.finish(request, {"type": "length", "length": request.params.max_new_tokens})
        for row in np.flatnonzero(self.closing & (self.in_flight == 0)).tolist():
            self._release(row)
        return updated

    def retract(self) -> None:
        """Send the newest running request back to the head of the queue. No step may be in flight."""
        self._requeue(next(reversed(self.requests)))
        self.retractions += 1

    def prefix_keys(self, request: Request, length: int) -> list[bytes]:
        """Those of the full pages in the first tokens of a request that has no row."""
        if 0 < (switch := self.limits.switch_len) < len(request.tokens) and not request.switch_offset:
            request.switch_offset, request.page_keys = switch, []  # the rotary table's second part begins there
        return self._keys(request, request.tokens[: length + self.limits.lookahead])

    def check_idle(self) -> None:
        """The leak check, cheap enough to run whenever the engine goes idle."""
        for ledger in self.ledgers:
            if ledger.available != ledger.num_pages or ledger.tree.locks or self.in_flight.any():
                raise LeakError(f"idle, yet only {ledger.available} of {ledger.num_pages} pages are free or cached")

    def _widen(self, rows: np.ndarray, page_writes: list[list[PageWrites]]) -> Draft | None:
        """A step transform may give more tokens to a step in which every row decodes."""
        return None

    def _trim(self, plan: Plan) -> None:
        """Give back the pages that a settled step's rows no longer need."""
        for ledger in self.sliding:
            settled = np.minimum(plan.seq_lens, self.known[plan.rows])
            ledger.slide(plan.rows[self.live[plan.rows]], settled[self.live[plan.rows]])

    def _share_rows(self) -> bool:
        """If every row is taken, free one for a call that has none. Return False if steps must settle first."""
        if not self.live.all() or (group := self.waiting.group_to_retract()) is None:
            return True
        if self.in_flight.any():
            return False
        self._requeue(next(row for row in reversed(self.requests) if self.requests[row].group is group))
        self.retractions += 1
        return True

    def _restart_at_switch(self) -> None:
        """A request that has grown past the switch is computed anew, as one that began past it would be."""
        due = self.live & (self.planned >= np.maximum(self.decode_len, self.prefill_len)) & (self.in_flight == 0)
        for row in np.flatnonzero(due).tolist():
            self._requeue(row)

    def _reserve(self, row: int, size: int, page_writes: list[list[PageWrites]]) -> int:
        """How much of a chunk can run. Groups with a window get their pages chunk by chunk, and may be short."""
        if self.sliding:
            size = min(size, min(ledger.room(row) for ledger in self.sliding) - int(self.planned[row]))
        if self.limits.two_way_span and (spans := self.requests[row].spans) is not None:
            stop = self.planned[row] + size
            cut = spans[(spans[:, START] < stop) & (stop < spans[:, STOP]), START]
            size = max(int(cut[0] - self.planned[row]), 0) if len(cut) else size
        if not self.sliding:
            return size
        grown = self._grow(np.array([row]), self.planned[[row]] + size)
        for writes, more in zip(page_writes[: len(self.growing)], grown or (), strict=True):
            writes.append(more)
        return size

    def _requeue(self, row: int) -> None:
        request = self.requests[row]
        self._close(row)
        self.waiting.add_first(request)

    def _may_retry(self, row: int, plan: Plan) -> bool:
        """An overflow spreads to earlier tokens of its chunk, since a masked weight of 0 times NaN is NaN. So the
        cause may be another request's, in a shared page."""
        return bool(self.hit[row])

    def _fail(self, row: int, plan: Plan) -> None:
        request, self.failed[row] = self.requests[row], True
        if self._may_retry(row, plan):
            request.shares_pages = False
            if len(request.tokens) == request.prompt_len:
                request.cached_tokens = None
                request.start_reading()
            self._requeue(row)
        else:
            message = "no token can be sampled: the logits are not numbers, or every token is banned"
            self.finish(request, {"type": "abort", "message": message})

    def _admit(self, uploads: int, page_writes: list[list[PageWrites]]) -> Admission | None:
        """Start the first waiting request, if there is a row and its whole prompt has pages."""
        if not self.waiting.groups or len(self.requests) == self.limits.rows:
            return None
        request = self.waiting.first()
        if len(request.tokens) > uploads:
            return None
        row, tokens, page_size = int(np.argmin(self.live | self.closing)), request.tokens, self.limits.page_size
        switch, keys = self.limits.switch_len, self.prefix_keys(request, request.reusable_len)
        # Leaving a page for each running request keeps a newcomer from being retracted at once.
        spare = int(self.live.sum())
        if self.restore:
            self.restore(request, keys, spare)
        hit = int(np.flatnonzero(np.all([ledger.resumable(keys) for ledger in self.growing], 0))[-1])
        for ledger in self.growing:
            ledger.share(row, keys[:hit])
        cached = max(ledger.tree.match(keys) for ledger in self.growing) * page_size
        fits = all(ledger.admit(row, len(tokens), spare, cached) for ledger in self.growing)
        source_slots = self._place_source(row, request) if fits and request.source else None
        if not fits or (request.source and source_slots is None):
            for ledger in self.ledgers:
                ledger.release(row)
            return None
        for writes, ledger in zip(page_writes, self.ledgers, strict=True):
            columns = np.arange(ledger.first[row], ledger.counts[row])
            writes.append(PageWrites(np.full_like(columns, row), columns, ledger.table[row, columns]))

        self.waiting.start(request)
        self.requests[row], request.row, self.live[row] = request, row, True
        self.watched[row], self.spanned[row] = request.watched, bool(request.inputs or request.readout or request.media)
        self.planned[row], self.known[row], self.prefill_len[row] = hit * page_size, len(tokens), len(tokens)
        self.hit[row], self.failed[row], self.guided[row] = hit > 0, False, request.guide is not None
        self.final_len[row] = request.prompt_len + request.params.max_new_tokens
        self.context_len[row] = min(switch, self.limits.max_len) if len(tokens) <= switch else self.limits.max_len
        self.decode_len[row] = min(self.final_len[row] - 1, self.context_len[row])
        self.tokens[row, : len(tokens)] = tokens
        self.stops[row, list(request.params.stop_token_ids)] = True
        if request.cached_tokens is None:
            request.cached_tokens = hit * page_size
        return Admission(row, request, tokens, hit * page_size, source_slots)

    def _place_source(self, row: int, request: Request) -> np.ndarray | None:
        """Give a row the pages of its encoder's keys and values. Return the slots to fill, or None without room."""
        assert request.source
        (ledger,), count, page_size = self.sources, request.source.tokens, self.limits.page_size
        keys = source_keys(request, page_size) if self.cache_prefixes and request.shares_pages else []
        ledger.share(row, keys[: (hit := ledger.tree.match(keys))])
        if ledger.grow(np.array([row]), np.array([count])) is None:
            return None
        ledger.publish(row, keys)
        index = np.arange(hit * page_size, count)
        if request.cached_source is None:
            request.cached_source = count - len(index)
        return ledger.table[row, index // page_size] * page_size + index % page_size

    def _grow(self, rows: np.ndarray, lengths: np.ndarray) -> list[PageWrites] | None:
        """Pages in every group, or in none."""
        before = [ledger.counts[rows] * ledger.page_size for ledger in self.growing]
        grown: list[PageWrites] = []
        for ledger in self.growing:
            if (writes := ledger.grow(rows, lengths)) is None:
                for earlier, capacity in zip(self.ledgers[: len(grown)], before, strict=False):
                    earlier.roll_back(rows, capacity)
                return None
            grown.append(writes)
        return grown

    def _span(self, row: int, entry: int, query_len: int) -> Span:
        request, stop = self.requests[row], int(self.planned[row])
        span = Span(request, entry, stop - int(query_len), stop, request.unread_from)
        request.unread_from = max(request.unread_from, stop)
        return span

    def _keys(self, request: Request, tokens: np.ndarray) -> list[bytes]:
        shares = self.cache_prefixes and request.shares_pages
        return page_keys(request, tokens, self.limits.page_size, self.limits.lookahead) if shares else []

    def _row_keys(self, row: int, cached: int) -> list[bytes]:
        return self._keys(self.requests[row], self.tokens[row, : min(cached + self.limits.lookahead, self.known[row])])

    def _close(self, row: int) -> None:
        request = self.requests[row]
        request.tokens, request.row = self.tokens[row, : self.known[row]].copy(), None
        self.live[row], self.closing[row] = False, True
        self.waiting.stop(request)
        if not self.in_flight[row]:
            self._release(row)

    def _release(self, row: int) -> None:
        keys = self._row_keys(row, self.planned[row])
        for ledger in self.ledgers:
            if self.failed[row]:
                ledger.discard(row)
            else:
                ledger.release(row, () if ledger in self.sources else keys)
        self.stops[row, list(self.requests.pop(row).params.stop_token_ids)] = False
        self.closing[row] = False
