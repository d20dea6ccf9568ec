"""A request as the loop follows it, and the updates that it sends to the caller's thread."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tritium.batch.request import Request
from tritium.engine.frontend.detokenizer import Detokenizer, find_stop
from tritium.engine.frontend.stops import completes_stop
from tritium.engine.worker.readout import Piece


class Update(NamedTuple):
    """What is new since a job's last update."""

    job: "Job"
    token_ids: list[int]
    pieces: list[Piece]
    finish_reason: dict[str, Any] | None
    text: str | None  # the whole text, if a stop string cut it


class Room(NamedTuple):
    """Where a request's prefill and decode sides meet."""

    number: int
    host: str  # the prefill engine's
    port: int
    ordinal: int = 0  # among a call's jobs with the same number

    @property
    def name(self) -> str:
        return f"{self.number}/{self.ordinal}"


class Job:
    deliver: Callable[[Update | BaseException], object]  # set by the call that submits it

    def __init__(self, request: Request, names: tuple[str, ...], tokenizer: Any, stream: bool) -> None:
        self.request, self.stream = request, stream
        self.names = names  # every id that aborts it: its call's, its prompt's, and last its own
        self.prompt, self.params, self.readout = request.tokens, request.params, request.readout
        self.reads_text = bool(request.source and request.source.modality == "text")  # its prompt is its source
        self.prompt_tokens = request.source.tokens if request.source and self.reads_text else request.prompt_len
        self.pieces: list[Piece] = []
        self.kept_pieces = 0  # those of its earlier requests, which stay if this one starts over
        self.sent = self.scanned = self.searched = 0
        self.cut_text: str | None = None
        self.tally: np.ndarray | None = None  # of its drafts, once it has ended
        self.room: Room | None = None
        self.is_withheld = False  # its end is not reported yet, unless that is an abort
        params = request.params
        self.text = Detokenizer(tokenizer, self.prompt, params.skip_special_tokens) if params.stop else None

    @property
    def cached_tokens(self) -> int:
        return (self.request.cached_source if self.reads_text else self.request.cached_tokens) or 0

    def output(self, start: int) -> list[int]:
        return self.request.tokens[self.request.prompt_len + start :].tolist()

    def go_on(self) -> bool:
        """Called when its request has ended. True if another has taken its place."""
        return False

    def stop_string(self) -> tuple[str, int] | None:
        """One that the newest tokens complete, and how many came after it. A stop token's own text is not searched."""
        if self.text is None:
            return None
        fresh = self.output(self.scanned)
        is_stopped = (self.request.finish_reason or {}).get("type") == "stop"
        for count, token in enumerate(fresh[: len(fresh) - is_stopped], 1):
            text = self.text.extend([token])
            num_searched = self.searched
            self.searched = len(text)
            self.scanned += 1
            if self.scanned < self.params.min_new_tokens or not completes_stop(text, num_searched, self.params.stop):
                continue
            if found := find_stop(text, num_searched, self.params.stop):
                self.cut_text = text[: found[0]]
                return found[1], len(fresh) - count
        return None

    def send(self) -> None:
        if ((reason := self.request.finish_reason) or self.stream) and ((fresh := self.output(self.sent)) or reason):
            update = Update(self, fresh, self.pieces, reason, self.cut_text)
            self.sent, self.pieces, self.kept_pieces = self.sent + len(fresh), [], 0
            self.deliver(update)
