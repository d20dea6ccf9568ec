"""What a rank does for each of the front's messages. It keeps no books of its own."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tritium.batch.cache.tiers.hierarchy import Page
from tritium.batch.cache.tiers.host import Moves
from tritium.batch.request import Plan
from tritium.compiler.streams import Event
from tritium.engine.config.options import Options
from tritium.engine.core.stages.encoders import run_encoder
from tritium.engine.distributed.expert_balancer import Balancer
from tritium.engine.distributed.plans import PlanReader
from tritium.engine.distributed.two_batch_overlap import TwoBatches
from tritium.engine.distributed.wire import Link, Message
from tritium.engine.kv_transfer.settings import namespace
from tritium.engine.weight_update.api import in_thread
from tritium.engine.weight_update.worker import WeightUpdateWorker
from tritium.engine.worker.runner import DEPTH, Result, Runner
from tritium.errors import InputError
from tritium.models.choice import Choice
from tritium.models.layers.sharding import token_counts

# These touch only host memory that no step uses, so they need not wait behind steps.
UNORDERED = "storage", "shard", "stage"


class Executor:
    def __init__(
        self,
        options: Options,
        choice: Choice,
        runner: Runner,
        num_pages: list[int],
        identity: dict[str, Any] | None,
        link: Link,
        spawn: Callable[[Callable[[], object]], None],
    ) -> None:
        self.runner, self.num_pages, self.link, self.identity = runner, num_pages, link, identity
        ranks, limits = runner.kernels.ranks, runner.limits
        self.answers_steps, self.samples = ranks.attention.rank == 0, ranks.pipeline.rank == ranks.pipeline.size - 1
        self.reader, self.room = PlanReader(self._features_of, self.samples), threading.Semaphore(DEPTH)
        self.features: dict[str, Tensor] = {}
        self.encodes = getattr(runner.model, "encodes", False)
        # For implementations that plan on the host, the page tables as the scheduler has them.
        shape = limits.rows * any(runner.prepares), limits.row_pages
        self.ledgers: Any = [SimpleNamespace(table=np.zeros(shape, np.int32)) for _ in num_pages]
        self.balancer = Balancer(runner.model, runner.kernels) if options.enable_eplb else None
        self.halves = TwoBatches(runner) if options.enable_two_batch_overlap else None
        self.update_worker = WeightUpdateWorker(options, choice, runner, identity, self.balancer)
        self.masked: Event | None = None  # of the last step with masks
        if options.enable_dp_attention and runner.variants:
            self._dry_run_packed(options.dp_size)
        self.transfers: Any = None
        if identity:
            from tritium.engine.kv_transfer.stage import open_movers

            movers = open_movers(options, runner, runner.layers, num_pages[: limits.own_groups], identity)
            (self.transfers, self.store), self.namespace = movers, namespace(identity)
        # Steps and copies land on different streams, and neither's answer waits for the other's.
        self.steps, self.copies = (SimpleQueue[tuple[Event, Callable[[], object]]]() for _ in range(2))
        spawn(lambda: self._answer_once_landed(self.steps))
        spawn(lambda: self._answer_once_landed(self.copies))

    def describe(self) -> Message:
        pools = self.transfers.pools if self.transfers else []
        return {
            "num_pages": self.num_pages,
            "host_pages": [len(pool) for pool in pools],
            "host_page_bytes": [pool[0].nbytes for pool in pools],
            "identity": self.identity,
            "has_store": bool(self.transfers and self.store),
        }

    def obey(self, message: Message) -> None:
        commands: dict[str, Callable[..., None]] = {
            "step": self._step, "encode": self._encode, "move": self._move, "storage": self._storage,
            "shard": self._shard, "balance": self._balance, "stats": self._stats, "stage": self._stage,
            "change": self._change,
        }  # fmt: skip
        number = message.pop("id")
        commands[message.pop("do")](lambda answer: self.link.send({"id": number, "answer": answer}), **message)

    def _dry_run_packed(self, groups: int) -> None:
        """The warm-up's steps are all padded, and packed ones have kernels of their own."""
        runner = self.runner
        for power in range(1, runner.limits.step_tokens.bit_length()):
            token_counts.set((2**power,) * groups)
            runner.dry_run(runner.buckets.shape(2**power, uniform=False))
        runner.compilations_at_start = runner.compilations

    def _step(self, answer: Any, plan: Message, masks: Tensor | None, counts: list[int] | None, halves: bool) -> None:
        runner, own = self.runner, self.reader.read(plan)
        self.room.acquire()  # the runner has host buffers for so many
        self._mirror_pages(own)
        token_counts.set(None if counts is None else tuple(counts))
        if self.halves:
            self.halves.choose(halves)
        result = runner.launch(own, self.ledgers)
        if masks is not None and self.samples:
            if self.masked:  # there is one buffer, and an earlier step may not have read it yet
                self.masked.synchronize()
            runner.masks[: len(masks)] = masks
        runner.finish(result)
        self.masked = result.landed if masks is not None else self.masked

        def report() -> None:
            if self.answers_steps:
                answer(self._outcome(result))
            self.room.release()

        self.steps.put((result.landed, report))

    def _outcome(self, result: Result) -> Message:
        return {
            "sampled": result.sampled,
            "confidence": result.confidence,
            "pieces": [[piece.span.entry, piece.kind, piece.tensors] for piece in result.pieces],
            "shape": result.shape,
            "milliseconds": result.started.elapsed_time(result.landed),
        }

    def _mirror_pages(self, plan: Plan) -> None:
        for ledger, writes in zip(self.ledgers, plan.page_writes, strict=False):
            for rows, columns, page_ids in writes if len(ledger.table) else ():
                ledger.table[rows, columns] = page_ids

    def _encode(
        self, answer: Any, name: str, tokens: int, start: int, stop: int, parts: list[Message], kept: list[str]
    ) -> None:
        """The answer is why it failed, if it did."""
        model, failure = self.runner.model, None
        self.features = {each: self.features[each] for each in kept if each in self.features}
        try:
            if self.encodes and not start:
                shape = len(model.features), tokens, model.hidden_size
                self.features[name] = torch.empty(shape, dtype=model.dtype, device=self.runner.kernels.device)
            if self.encodes:
                run_encoder(model, parts, self.features[name][:, start:stop])
        except Exception as error:  # such as too little memory for one large picture
            failure = str(error) or type(error).__name__
        answer(failure)

    def _features_of(self, name: str) -> dict[str, Tensor]:
        return dict(zip(self.runner.model.features, self.features[name], strict=True)) if self.encodes else {}

    def _move(self, answer: Any, batch: list[Any]) -> None:
        self.transfers.move([Moves(saves, dict(loads), is_awaited=is_awaited) for saves, loads, is_awaited in batch])
        self.copies.put((self.transfers.in_flight.pop()[1], lambda: answer(None)))

    def _storage(self, answer: Any, action: str, pages: list[Any]) -> None:
        """Each page is its group and key, and to read or write it, its place in the host's pool."""
        store = self.store
        assert store

        def reply(future: Future[Any]) -> None:
            answer({"found": list(future.result() or ()), "counts": dict(store.counts), "is_resting": store.is_resting})

        if action in ("find", "delete"):
            future = (store.find if action == "find" else store.delete)([(group, key) for group, key in pages])
        else:
            own = [self._host_page(*each) for each in pages]
            future = store.write(own) if action == "write" else store.read_batch(own)
        future.add_done_callback(reply)

    def _shard(self, answer: Any, page: list[Any], given: bytes | None = None) -> None:
        """Give this rank's part of a host page for a peer, or take a peer's."""
        own = self.namespace, self._host_page(*page)
        answer(self.transfers.export_page(*own) if given is None else self.transfers.import_page(*own, given))

    def _host_page(self, group: int, key: bytes, place: int) -> Page:
        return Page(group, key, self.transfers.pools[group][place].numpy().view(np.uint8))

    def _balance(self, answer: Any) -> None:
        assert self.balancer
        self.balancer.rebalance()
        answer(None)

    def _stage(self, answer: Any, action: str, arguments: Message) -> None:
        """A trainer may keep it waiting for minutes, during which storage must still be served."""
        in_thread(lambda: answer(self._attempt(action, arguments)))

    def _change(self, answer: Any, action: str, arguments: Message) -> None:
        token_counts.set(None)  # graphs are captured as at start
        if self.halves:
            self.halves.choose(False)
        outcome = self._attempt(action, arguments)
        if action == "commit" or (action == "lend" and "kv_cache" in self.update_worker.memory_release.lent):
            self.features = {}
        if action == "commit" and self.identity:
            self.namespace = namespace(self.identity | {"weights": self.update_worker.weights})
            if self.store:
                self.store.namespace = self.namespace
        answer(outcome)

    def _attempt(self, action: str, arguments: Message) -> Message:
        try:
            return {"value": self.update_worker.do(action, **arguments)}
        except InputError as error:
            return {"failure": str(error)}

    def _stats(self, answer: Any) -> None:
        own = {"pid": os.getpid(), "device": str(self.runner.kernels.device)}
        answer(self.runner.stats(self.num_pages) | own | {"experts_moved": self.balancer.moved if self.balancer else 0})

    def _answer_once_landed(self, queue: SimpleQueue[tuple[Event, Callable[[], object]]]) -> None:
        if (device := self.runner.kernels.device).type == "cuda":
            torch.cuda.set_device(device)
        while True:
            event, report = queue.get()
            event.synchronize()
            report()
