"""A request as the loop follows it, and the updates that it sends to the caller's thread."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tritium.batch.request import Request
from tritium.engine.readout import Piece
from tritium.engine.text import Detokenizer, find_stop


class Update(NamedTuple):
    """What is new since a job's last update."""

    job: "Job"
    token_ids: list[int]
    pieces: list[Piece]
    finish_reason: dict[str, Any] | None
    text: str | None  # the whole text, if a stop string cut it


class Job:
    deliver: Callable[[Update | BaseException], object]  # set by the call that submits it

    def __init__(self, request: Request, names: tuple[str, ...], tokenizer: Any, stream: bool) -> None:
        self.request, self.stream = request, stream
        self.names = names  # every id that aborts it: its call's, its prompt's, and last its own
        self.prompt = request.tokens
        self.pieces: list[Piece] = []
        self.sent = self.scanned = request.prompt_len
        self.searched = 0
        self.cut_text: str | None = None
        params = request.params
        self.text = Detokenizer(tokenizer, self.prompt, params.skip_special_tokens) if params.stop else None

    def stop_string(self) -> str | None:
        """Look at the newest tokens. A stop token's own text is not searched."""
        request = self.request
        if self.text is None or (request.finish_reason or {}).get("type") in ("stop", "abort"):
            return None
        text = self.text.extend(request.tokens[self.scanned :].tolist())
        found = find_stop(text, self.searched, request.params.stop)
        self.scanned, self.searched = len(request.tokens), len(text)
        if found is None or self.scanned - request.prompt_len < request.params.min_new_tokens:
            return None
        self.cut_text = text[: found[0]]
        return found[1]

    def send(self) -> None:
        request = self.request
        if self.stream or request.finish_reason:
            update = Update(
                self, request.tokens[self.sent :].tolist(), self.pieces, request.finish_reason, self.cut_text
            )
            self.sent, self.pieces = len(request.tokens), []
            self.deliver(update)
