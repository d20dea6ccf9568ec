"""Prefill/decode disaggregation. The same request comes to both engines, and they meet in its room.

1. Decode says who it is and which prompt it has. Prefill checks that both are its own.
2. Decode reserves host pages, and names those that it lacks. Only then does prefill begin.
3. Prefill sends the first token, what was read out, and the pages.
4. Decode goes on as a retracted request would, with a prefix hit on them.
"""

from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from functools import partial
from hashlib import sha256
from typing import Any, Protocol, TypeVar

import numpy as np

from tritium import values
from tritium.batch.cache.radix import page_keys
from tritium.batch.cache.tiers.hierarchy import Claim, Page
from tritium.batch.cache.tiers.page_format import FORMAT
from tritium.batch.request import Request
from tritium.engine.config.options import Options
from tritium.engine.core.job import Job
from tritium.engine.kv_transfer.link import Exchange, Link, LinkError
from tritium.engine.kv_transfer.protocol import KVPage, PagesNeeded, PrefillOutput, Received
from tritium.engine.kv_transfer.stage import Flow, Tiers
from tritium.engine.worker.readout import Piece

Made = TypeVar("Made")


class Owner(Protocol):
    def queue(self, request: Request) -> None: ...

    def update(self, job: Job) -> None: ...

    def fail(self, job: Job, message: str) -> None: ...


class Handover:
    def __init__(self, options: Options, tiers: Tiers, owner: Owner) -> None:
        self.tiers, self.owner, self.gives = tiers, owner, options.disaggregation_mode == "prefill"
        address = options.disaggregation_bootstrap_host or "127.0.0.1", options.disaggregation_bootstrap_port
        self.exchange = Exchange(address if self.gives else None, options.disaggregation_timeout)
        self.counts, self.promised = tiers.counts["peer"], 0  # host pages that running prompts will need

    def flow(self, job: Job) -> Flow[None]:
        link, cleanups = Link(self.exchange), list[Callable[[], None]]()
        reason: str | None = "its request was aborted"
        try:
            yield from (self._give if self.gives else self._take)(job, link, cleanups)
            reason = None
        except LinkError as error:
            reason = str(error)
            self.counts["errors"] += 1
            assert job.room
            self.owner.fail(job, f"the hand-over in bootstrap_room {job.room.number} failed: {error}")
        finally:
            self.tiers.afterwards(link.close(reason), lambda: [cleanup() for cleanup in cleanups])

    def close(self) -> None:
        for request in list(self.tiers.flows):
            self.tiers.release(request)
        self.exchange.close()

    def _give(self, job: Job, link: Link, cleanups: list[Callable[[], None]]) -> Flow[None]:
        request, tiers = job.request, self.tiers
        needed = yield from self._ask(link, self._hear_wishes(job, link, self._hello(request), self._keys(request)))
        yield from tiers.prefetch(request)
        # Prompts run no faster than their pages leave.
        count, room = max(map(len, needed)), min(len(tier.memory) for tier in tiers.groups)
        yield from self._unless_interrupted(link, lambda: not self.promised or self.promised + count <= room)
        self.promised += count
        cleanups.append(lambda: setattr(self, "promised", self.promised - count))
        request.params = replace(request.params, max_new_tokens=min(request.params.max_new_tokens, 1))
        job.is_withheld = True
        self.owner.queue(request)
        yield from self._unless_interrupted(link, lambda: request.finish_reason)

        claim = Claim(tiers.groups, needed)
        cleanups.append(claim.release)
        pages = claim.hold()
        yield from tiers.copies_landed()
        yield from self._ask(link, self._send(link, job.output(0), request.cached_tokens, list(job.pieces), pages))
        # The decode engine reports the prompt's logprobs. A router would put ours before them.
        job.pieces, job.is_withheld = [piece for piece in job.pieces if piece.kind != "input"], False
        self.owner.update(job)

    def _take(self, job: Job, link: Link, cleanups: list[Callable[[], None]]) -> Flow[None]:
        request, tiers, filled = job.request, self.tiers, set[tuple[int, bytes]]()
        assert job.room
        yield from self._ask(link, link.dial(job.room, self._hello(request)))
        keys = self._keys(request) if request.params.max_new_tokens > 1 else []
        tiers.line.append(request)
        try:
            claim = yield from tiers.claim(request, tiers.hierarchy.needed(keys), link.is_interrupted)
        finally:
            tiers.line.remove(request)
        before, pages = tiers.hierarchy.depth(keys), claim.reserve()
        cleanups.append(land := partial(claim.land, pages, filled))
        first, cached_tokens, pieces = yield from self._ask(link, self._receive(link, request, keys, pages, filled))
        cleanups.remove(land)
        land()
        tiers.visits[request].gains["peer"] += max(tiers.hierarchy.depth(keys) - before, 0)

        request.tokens = np.append(request.tokens, first).astype(np.int32)
        request.cached_tokens, request.unread_from, job.pieces = cached_tokens, request.prompt_len, pieces
        if first and first[0] in request.params.stop_token_ids:
            request.finish_reason = {"type": "stop", "matched": first[0]}
        elif len(first) == request.params.max_new_tokens:
            request.finish_reason = {"type": "length", "length": len(first)}
        self.owner.update(job)
        if not request.finish_reason:
            self.owner.queue(request)

    def _keys(self, request: Request) -> list[bytes]:
        return self.tiers.scheduler.prefix_keys(request, request.prompt_len)

    def _hello(self, request: Request) -> dict[str, Any]:
        (prompt,) = page_keys(replace(request, page_keys=[]), request.tokens, request.prompt_len)
        asked = repr((request.readout, bool(request.params.max_new_tokens))).encode()
        facts = {"prompt or adapter": prompt.hex(), "logprob or output arguments": sha256(asked).hexdigest()}
        return {"format": FORMAT, "kv_cache_dtype": None, **self.tiers.identity, **facts}

    def _ask(self, link: Link, work: Coroutine[Any, Any, Made]) -> Flow[Made]:
        yield from self.tiers.until([future := link.run(work)])
        try:
            return future.result()
        except LinkError:
            raise
        except (OSError, TimeoutError):
            raise LinkError("the peer hung up or stopped answering") from None
        except Exception as error:
            raise LinkError(f"the peer's message is not understood ({type(error).__name__})") from None

    def _unless_interrupted(self, link: Link, can_go_on: Callable[[], object]) -> Flow[None]:
        yield lambda: can_go_on() or link.is_interrupted()
        if link.is_interrupted():
            yield from self._ask(link, link.raise_interruption())

    # The rest runs on the exchange's thread.

    async def _hear_wishes(self, job: Job, link: Link, own: dict[str, Any], keys: list[bytes]) -> list[list[bytes]]:
        assert job.room
        await link.accept(job.room, own)
        columns = (await link.receive(PagesNeeded)).columns
        return [[keys[column] for column in sorted({*columns[group]})] for group in range(len(self.tiers.groups))]

    async def _send(self, link: Link, first: list[int], cached: Any, pieces: list[Piece], pages: list[Page]) -> None:
        await link.send(PrefillOutput(first, cached, pieces, [(page.group, page.key) for page in pages]))
        for page in pages:
            encoded = self.tiers.transfers.export_page(self.tiers.namespace, page)
            await link.send(KVPage(encoded))
            self.counts["bytes_written"] += len(encoded)
        await link.receive(Received)

    async def _receive(
        self, link: Link, request: Request, keys: Sequence[bytes], pages: list[Page], filled: set[tuple[int, bytes]]
    ) -> tuple[list[int], int, list[Piece]]:
        column, wanted = {key: i for i, key in enumerate(keys)}, {(each.group, each.key): each for each in pages}
        columns = [[column[each.key] for each in pages if each.group == g] for g in range(len(self.tiers.groups))]
        if link.is_interrupted():
            await link.raise_interruption()
        await link.send(PagesNeeded(columns))
        output = await link.receive(PrefillOutput)
        for group, key in output.pages:
            page = wanted.pop((group, key))
            encoded = (await link.receive(KVPage)).encoded
            if self.tiers.transfers.import_page(self.tiers.namespace, page, encoded):
                filled.add(page[:2])
            self.counts["bytes_read"] += len(encoded)
        self.counts["errors"] += len(pages) - len(filled)  # they are computed here
        first = values.token_ids("first", output.first_token_ids, self.tiers.scheduler.limits.vocab_size)
        if len(first) != min(request.params.max_new_tokens, 1):
            raise LinkError("the peer sent no first token")
        await link.send(Received())
        return first, output.cached_tokens, output.pieces
