"""Prefill/decode disaggregation. The same request comes to both engines, and they meet in its `bootstrap_room`.

1. Decode says which model and which prompt it has. Prefill checks that both are its own.
2. Decode reserves host pages, and names those that it lacks. Only then does prefill begin.
3. Prefill sends the first token, its logprobs and other extra outputs, and the pages.
4. Decode goes on as a retracted request would, with a prefix hit on those pages.

Each replica has a `Handover`, and all of an engine's share its `Exchange`. So the two sides may route a request to any
of their replicas.

A *hand-over* is this transfer for one request. A *flow* is a generator that yields whenever its request must wait; see
kv_transfer/flows.py. The *facts* are the values that both sides must agree on.
"""

from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from functools import partial
from hashlib import sha256
from http import HTTPStatus
from typing import Any, TypeVar

import numpy as np

from tritium import values
from tritium.batch.cache.radix import page_keys
from tritium.batch.cache.tiers.hierarchy import Page, PageReservation
from tritium.batch.cache.tiers.page_format import FORMAT
from tritium.batch.cache.tiers.private import new_scope, unscoped
from tritium.batch.request import Request
from tritium.engine.config.options import Options
from tritium.engine.core.admission import StageOutcome
from tritium.engine.core.job import Job
from tritium.engine.kv_transfer.flows import Condition, Flow
from tritium.engine.kv_transfer.identity import peer_identity, peer_namespace
from tritium.engine.kv_transfer.link import Exchange, Link, LinkError
from tritium.engine.kv_transfer.prefetch import Prefetcher
from tritium.engine.kv_transfer.protocol import KVPage, PagesNeeded, PrefillOutput, Received
from tritium.engine.kv_transfer.room import Room
from tritium.engine.kv_transfer.tiers import CacheTiers

Value = TypeVar("Value")
# The functions that free a hand-over's pages once its link has closed and cannot touch them.
Cleanups = list[Callable[[], None]]


class Handover:
    """One replica's side of each hand-over, as a flow of its `PageStage`."""

    def __init__(self, options: Options, tiers: CacheTiers, prefetcher: Prefetcher, exchange: Exchange) -> None:
        self.is_prefill = options.disaggregation_mode == "prefill"
        self.tiers = tiers
        self.prefetcher = prefetcher
        self.exchange = exchange
        self.counts = tiers.counts["peer"]
        self.promised_pages = 0  # the host pages that running prompts will need for sending

    def __call__(self, job: Job) -> Flow[None]:
        """Take a job through its hand-over. If that fails, tell the peer why, and abort the job."""
        # Of a job with several requests, such as a transcription, the first is handed over. Decode runs the others.
        room: Room = job.attachments.pop(Room)
        job.ends_with_request = self.is_prefill
        if self.tiers.has_private_pages:
            job.request.page_scope = new_scope()
        link = Link(self.exchange)
        cleanups: Cleanups = []
        run_side = self._run_prefill_side if self.is_prefill else self._run_decode_side
        failure: str | None = "its request was aborted"  # unless the flow gets further
        try:
            yield from run_side(job, room, link, cleanups)
            failure = None
        except LinkError as error:
            failure = str(error)
            self.counts["errors"] += 1
        finally:
            self.tiers.flows.clean_up_after(link.close(failure), partial(_run_all, cleanups))
        if failure is not None:
            message = f"the hand-over in bootstrap_room {room.number} failed: {failure}"
            yield StageOutcome(job.request, message, HTTPStatus.SERVICE_UNAVAILABLE.value)

    def _run_prefill_side(self, job: Job, room: Room, link: Link, cleanups: Cleanups) -> Flow[None]:
        """Wait for the decode side, run the prompt, and send the first token and the pages."""
        request = job.request
        tiers = self.tiers
        meeting = self._meet_decode_side(link, room, self._facts(request), self._prompt_keys(request))
        needed_keys = yield from self._await(link, meeting)
        yield from self.prefetcher.prefetch(request)
        yield from self._promise_pages(link, max(map(len, needed_keys)), cleanups)

        request.params = replace(request.params, max_new_tokens=min(request.params.max_new_tokens, 1))
        yield StageOutcome(request, withholds=True)
        yield from self._wait_unless_interrupted(link, lambda: request.finish_reason)

        reservation = PageReservation(tiers.groups, needed_keys)
        cleanups.append(reservation.release)
        pages = reservation.hold()
        yield from tiers.wait_for_copies()
        pages = [_with_shared_key(page) for page in pages]
        page_names = [(page.group, page.key) for page in pages]
        first_tokens = request.tokens[request.prompt_len :].tolist()
        output = PrefillOutput(first_tokens, request.cached_tokens or 0, list(job.pieces), page_names)
        yield from self._await(link, self._send_prefill(link, output, pages))

        # The decode engine reports the prompt's logprobs. A router would put this side's before them.
        job.pieces = [piece for piece in job.pieces if piece.kind != "input"]
        yield StageOutcome(request)

    def _promise_pages(self, link: Link, num_pages: int, cleanups: Cleanups) -> Flow[None]:
        """Wait until the host's pools have room for a prompt's pages, so that prompts run no faster than they leave."""
        pool_pages = min(len(tier.memory) for tier in self.tiers.groups)

        def has_room() -> bool:
            return not self.promised_pages or self.promised_pages + num_pages <= pool_pages

        def withdraw() -> None:
            self.promised_pages -= num_pages

        yield from self._wait_unless_interrupted(link, has_room)
        self.promised_pages += num_pages
        cleanups.append(withdraw)

    def _run_decode_side(self, job: Job, room: Room, link: Link, cleanups: Cleanups) -> Flow[None]:
        """Reserve host pages, have the prefill side fill them, and continue the request from its first token."""
        request = job.request
        tiers = self.tiers
        yield from self._await(link, link.dial(room, self._facts(request)))
        keys = self._prompt_keys(request) if request.params.max_new_tokens > 1 else []
        tiers.claim_queue.append(request)
        try:
            reservation = yield from tiers.reserve_host_pages(request, keys, link.is_interrupted)
        finally:
            tiers.claim_queue.remove(request)

        depth_before = tiers.hierarchy.depth(keys)
        pages = reservation.reserve()
        filled: set[tuple[int, bytes]] = set()
        commit_pages = partial(reservation.land, pages, filled)
        cleanups.append(commit_pages)
        output = yield from self._await(link, self._receive_prefill(link, request, keys, pages, filled))
        cleanups.remove(commit_pages)
        commit_pages()
        tiers.note_gain(request, "peer", tiers.hierarchy.depth(keys) - depth_before)

        _continue_from(job, output)
        yield StageOutcome(request)

    def _prompt_keys(self, request: Request) -> list[bytes]:
        return self.tiers.scheduler.prefix_keys(request, request.prompt_len)

    def _facts(self, request: Request) -> dict[str, Any]:
        """Return all that the two sides must agree on. The names are what an error shows."""
        (prompt_key,) = page_keys(replace(request, page_keys=[]), request.tokens, request.prompt_len)
        arguments = repr((request.readout, bool(request.params.max_new_tokens))).encode()
        return {
            "format": FORMAT,
            "kv_cache_dtype": None,  # an identity has these two keys only for 8-bit types
            "activation_dtype": None,
            **peer_identity(self.tiers.identity),
            "prompt or adapter": prompt_key.hex(),
            "logprob or output arguments": sha256(arguments).hexdigest(),
        }

    def _await(self, link: Link, coroutine: Coroutine[Any, Any, Value]) -> Flow[Value]:
        """Run a coroutine on the exchange's thread, and return its result. Any failure becomes a `LinkError`."""
        future = link.run(coroutine)
        yield from self.tiers.flows.wait_for([future])
        try:
            return future.result()
        except LinkError:
            raise
        except (OSError, TimeoutError):
            raise LinkError("the peer hung up or stopped answering") from None
        except Exception as error:
            raise LinkError(f"the peer's message is not understood ({type(error).__name__})") from None

    def _wait_unless_interrupted(self, link: Link, condition: Condition) -> Flow[None]:
        """Wait for a condition, at a time when the peer speaks only to give up."""
        yield lambda: condition() or link.is_interrupted()
        if link.is_interrupted():
            yield from self._await(link, link.raise_interruption())

    # The rest runs on the exchange's thread.

    async def _meet_decode_side(
        self, link: Link, room: Room, facts: dict[str, Any], keys: list[bytes]
    ) -> list[list[bytes]]:
        """Wait for a decode side that has the same facts. Return the keys that it needs, for each cache group."""
        await link.accept(room, facts)
        needed = await link.receive(PagesNeeded)
        needed_keys = []
        for group in range(len(self.tiers.groups)):
            columns = sorted(set(needed.columns[group]))
            needed_keys.append([keys[column] for column in columns])
        return needed_keys

    async def _send_prefill(self, link: Link, output: PrefillOutput, pages: list[Page]) -> None:
        """Send the output and each page, and wait until the decode side has them."""
        await link.send(output)
        page_namespace = peer_namespace(self.tiers.identity)
        for page in pages:
            encoded = self.tiers.transfers.export_page(page_namespace, page)
            await link.send(KVPage(encoded))
            self.counts["bytes_written"] += len(encoded)
        await link.receive(Received)

    async def _receive_prefill(
        self, link: Link, request: Request, keys: Sequence[bytes], pages: list[Page], filled: set[tuple[int, bytes]]
    ) -> PrefillOutput:
        """Ask for these empty pages and receive the prefill. Each page that arrives intact is added to `filled`."""
        column_of = {key: column for column, key in enumerate(keys)}
        columns: list[list[int]] = [[] for _ in self.tiers.groups]
        for page in pages:
            columns[page.group].append(column_of[page.key])
        if link.is_interrupted():
            await link.raise_interruption()
        await link.send(PagesNeeded(columns))

        output = await link.receive(PrefillOutput)
        awaited_pages = {(page.group, unscoped(page.key)): page for page in pages}
        page_namespace = peer_namespace(self.tiers.identity)
        for page_name in output.pages:
            page = awaited_pages.pop(page_name)
            message = await link.receive(KVPage)
            if self.tiers.transfers.import_page(page_namespace, _with_shared_key(page), message.encoded):
                filled.add((page.group, page.key))
            self.counts["bytes_read"] += len(message.encoded)
        self.counts["errors"] += len(pages) - len(filled)  # this side computes them itself

        first_tokens = values.token_ids("first", output.first_token_ids, self.tiers.scheduler.limits.vocab_size)
        if len(first_tokens) != min(request.params.max_new_tokens, 1):
            raise LinkError("the peer sent no first token")
        await link.send(Received())
        return output


def _with_shared_key(page: Page) -> Page:
    """Return a host page under the key that both sides compute for it."""
    return page._replace(key=unscoped(page.key))


def _continue_from(job: Job, output: PrefillOutput) -> None:
    """Put a job in the state that it would have after its own prefill, which may have finished it."""
    request = job.request
    first_tokens = output.first_token_ids
    request.tokens = np.append(request.tokens, first_tokens).astype(np.int32)
    request.cached_tokens = output.cached_tokens
    request.unread_from = request.prompt_len
    job.pieces = output.pieces
    if first_tokens and first_tokens[0] in request.params.stop_token_ids:
        request.finish_reason = {"type": "stop", "matched": first_tokens[0]}
    elif len(first_tokens) == request.params.max_new_tokens:
        request.finish_reason = {"type": "length", "length": len(first_tokens)}


def _run_all(cleanups: Cleanups) -> None:
    for cleanup in cleanups:
        cleanup()
