"""The admission stage in which a request waits until its LoRA adapter has a slot on the device."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from tritium.batch.request import ADAPTER, LoRAWeights, Plan, Request
from tritium.engine.core.admission import AdmissionStage, StageOutcome
from tritium.engine.core.job import Job

# Called with a request that has got its slot.
OnReady = Callable[[Request], object]


@dataclass
class _Slot:
    """The device memory for one adapter's weights."""

    number: int  # counted from 1, since 0 stands for the base model
    users: set[Request] = field(default_factory=set)
    is_closing: bool = False  # it takes no more requests, so that it comes free for an adapter that waits


class AdapterSlots:
    """Assigns the `max_loras_per_batch` slots to adapters, which are identified by the digests of their weights.

    A request holds its adapter's slot until it ends. Adapters get slots in the order in which they began to wait. One
    slot closes for each waiting adapter, so a wait lasts no longer than the requests that were already let in.

    Replicas that step together share one table, since their ranks run each other's tokens through shared layers.
    """

    def __init__(self, num_slots: int) -> None:
        self.num_slots = num_slots
        self.slots: OrderedDict[bytes, _Slot] = OrderedDict()  # least recently used first
        self.waiting: dict[bytes, dict[Request, OnReady]] = {}
        self.on_device: dict[int, bytes] = {}  # each slot's adapter, once the planned steps have run

    def acquire(self, request: Request, on_ready: OnReady) -> None:
        """Give a request its adapter's slot, now or later, and then call `on_ready`."""
        assert request.lora_weights
        digest = request.lora_weights.digest
        slot = self.slots.get(digest)
        if slot and not slot.is_closing:
            self._grant(slot, request, on_ready)
        else:
            self.waiting.setdefault(digest, {})[request] = on_ready
            self._serve_waiting()

    def release(self, request: Request) -> None:
        """End a request's use of its slot, or its wait for one."""
        assert request.lora_weights
        digest = request.lora_weights.digest
        if digest in self.waiting:
            self.waiting[digest].pop(request, None)
            if not self.waiting[digest]:
                del self.waiting[digest]
        if digest in self.slots:
            self.slots[digest].users.discard(request)
            self.slots.move_to_end(digest)
        self._serve_waiting()

    def close_for_waiting(self) -> None:
        """Close one slot for each waiting adapter, those with the fewest requests first.

        This runs once a step and not in `acquire`, so that requests which arrive together run together.
        """
        open_slots = [slot for slot in self.slots.values() if not slot.is_closing]
        num_closing = len(self.slots) - len(open_slots)
        num_lacking = len(self.waiting) - num_closing
        if num_lacking > 0:
            open_slots.sort(key=lambda slot: len(slot.users))
            for slot in open_slots[:num_lacking]:
                slot.is_closing = True

    def take_loads(self, plan: Plan) -> list[tuple[int, LoRAWeights]]:
        """Return the slots that must get other weights before this plan runs, and count them as loaded."""
        loads = []
        for admission in plan.admissions:
            weights = admission.request.lora_weights
            if weights is None:
                continue
            slot_number = admission.request.values[ADAPTER]
            if self.on_device.get(slot_number) != weights.digest:
                self.on_device[slot_number] = weights.digest
                loads.append((slot_number, weights))
        return loads

    def _serve_waiting(self) -> None:
        """Give slots to the adapters that have waited longest. If none waits any more, open every slot again."""
        while self.waiting:
            digest = next(iter(self.waiting))
            slot = self._find_slot(digest)
            if slot is None:
                return
            self.slots[digest] = slot
            slot.is_closing = False
            for request, on_ready in self.waiting.pop(digest).items():
                self._grant(slot, request, on_ready)
        for slot in self.slots.values():
            slot.is_closing = False

    def _find_slot(self, digest: bytes) -> _Slot | None:
        """Return the adapter's own slot, else a new one, else the least recently used one that has no requests."""
        if digest in self.slots:
            return self.slots[digest]
        if len(self.slots) < self.num_slots:
            return _Slot(len(self.slots) + 1)
        for other_digest, slot in self.slots.items():
            if not slot.users:
                return self.slots.pop(other_digest)
        return None

    def _grant(self, slot: _Slot, request: Request, on_ready: OnReady) -> None:
        slot.users.add(request)
        request.values = request.values | {ADAPTER: slot.number}
        on_ready(request)


class AdapterStage(AdmissionStage):
    """Keeps one replica's requests waiting until `AdapterSlots` has given their adapters a slot."""

    def __init__(self, slots: AdapterSlots) -> None:
        self.slots = slots
        self.ready: list[Request] = []  # they have their slots, and move on at the next poll

    def add(self, job: Job) -> bool:
        """Let a request move on at once if it needs no slot, or gets one and no earlier request is ahead of it."""
        request = job.request
        if request.lora_weights is None:
            return True
        self.slots.acquire(request, self.ready.append)
        if self.ready == [request]:
            self.ready.clear()
            return True
        return False

    def poll(self) -> list[StageOutcome]:
        self.slots.close_for_waiting()
        outcomes = [StageOutcome(request) for request in self.ready]
        self.ready.clear()
        return outcomes

    def release(self, request: Request) -> None:
        if request.lora_weights is not None:
            self.slots.release(request)

    def prepare(self, plan: Plan | None) -> Plan | None:
        """Attach an adapter's weights to the first plan that needs them.

        Their copy then follows every step that read the slot's previous weights, on every rank.
        """
        if plan is None:
            return None
        loads = self.slots.take_loads(plan)
        return replace(plan, loads=loads) if loads else plan
