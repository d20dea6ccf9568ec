"""The stage that gives adapters their slots on the device."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from tritium.batch.request import ADAPTER, LoRAWeights, Plan, Request


@dataclass
class _Slot:
    number: int
    users: set[Request] = field(default_factory=set)
    is_closing: bool = False  # it takes no more requests, so that it comes free for an adapter that waits


class AdapterStage:
    """It stands before the scheduler. A request holds its adapter's slot from here until it ends.

    Adapters go by their digests, and get slots in the order in which they began to wait. One slot closes for each
    that waits, so every wait ends with requests that were already let in.
    """

    def __init__(self, slots: int, admit: Callable[[Request], None], plan: Callable[[], Plan | None]) -> None:
        self.count, self.admit, self.next_plan = slots, admit, plan
        self.slots: OrderedDict[bytes, _Slot] = OrderedDict()  # least recently used first
        self.waiting: dict[bytes, dict[Request, None]] = {}
        self.on_device: dict[int, bytes] = {}  # once the steps that are planned have run

    def add(self, request: Request) -> None:
        if request.lora_weights is None:
            self.admit(request)
        elif (slot := self.slots.get(digest := request.lora_weights.digest)) and not slot.is_closing:
            self._let_in(request, slot)
        else:
            self.waiting.setdefault(digest, {})[request] = None
            self._hand_out()

    def release(self, request: Request) -> None:
        if request.lora_weights is None:
            return
        digest = request.lora_weights.digest
        self.waiting.get(digest, {}).pop(request, None)
        if not self.waiting.get(digest, True):
            del self.waiting[digest]
        if slot := self.slots.get(digest):
            slot.users.discard(request)
            self.slots.move_to_end(digest)
        self._hand_out()

    def plan(self) -> Plan | None:
        """The next step. An adapter's weights ride with the first request that needs them, so they follow every step
        that reads the slot's last ones."""
        # Slots close only here, so that requests which arrive together run together.
        if (lacking := len(self.waiting) - sum(slot.is_closing for slot in self.slots.values())) > 0:
            still_open = (slot for slot in self.slots.values() if not slot.is_closing)
            for slot in sorted(still_open, key=lambda slot: len(slot.users))[:lacking]:
                slot.is_closing = True
        if (plan := self.next_plan()) is None:
            return None
        loads: list[tuple[int, LoRAWeights]] = []
        for request in (admission.request for admission in plan.admissions):
            if (
                request.lora_weights
                and self.on_device.get(number := request.values[ADAPTER]) != request.lora_weights.digest
            ):
                self.on_device[number] = request.lora_weights.digest
                loads.append((number, request.lora_weights))
        return replace(plan, loads=loads) if loads else plan

    def _hand_out(self) -> None:
        while self.waiting and (slot := self._slot_for(digest := next(iter(self.waiting)))):
            self.slots[digest], slot.is_closing = slot, False
            for request in self.waiting.pop(digest):
                self._let_in(request, slot)
        for slot in () if self.waiting else self.slots.values():
            slot.is_closing = False

    def _slot_for(self, digest: bytes) -> _Slot | None:
        if digest in self.slots:
            return self.slots[digest]
        if len(self.slots) < self.count:
            return _Slot(len(self.slots) + 1)
        unused = next((other for other, slot in self.slots.items() if not slot.users), None)
        return None if unused is None else self.slots.pop(unused)

    def _let_in(self, request: Request, slot: _Slot) -> None:
        slot.users.add(request)
        request.values = request.values | {ADAPTER: slot.number}
        self.admit(request)
