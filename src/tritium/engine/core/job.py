"""A `Job`, which produces one sample of one prompt, and the `Update`s that it sends to the caller's thread.

A *piece* holds one request's logprobs, hidden states or the like, for the positions of one step.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tritium.batch.request import Request
from tritium.engine.core.stop_strings import StopMatch, StopSearch
from tritium.engine.worker.readout import Piece
from tritium.messaging import Local


class Update(NamedTuple):
    """The tokens and other outputs that a job has produced since its last update.

    It is all that a caller learns from the core, since a frontend in another process has only a copy of the job.
    """

    job: Local["Job"]
    token_ids: list[int]
    pieces: list[Piece]  # logprobs, hidden states and the like
    finish_reason: dict[str, Any] | None
    text: str | None  # the whole text, if a stop string cut it
    weight_version: str = ""

    @property
    def state(self) -> tuple[Any, ...]:
        """The fields after `pieces`, which say how the job stands and not what it has produced."""
        return self[3:]


def abort_reason(message: str, status_code: int | None = None) -> dict[str, Any]:
    """Return the `finish_reason` of an aborted request. A `status_code` says that the request is not at fault."""
    reason: dict[str, Any] = {"type": "abort", "message": message}
    if status_code is not None:
        reason["status_code"] = status_code
    return reason


class Job:
    """A request together with its caller's side of it: its ids, its stop strings, and how much has been sent.

    Most jobs run one request. A subclass may run several in turn, by overriding `advance_request`.
    """

    deliver: Callable[[Update | BaseException], object]  # set by the call that submits the job
    # A call may set this too. A frontend in another process then calls it, on its event loop, with streamed tokens that
    # come with nothing else, and so makes no `Update` for them.
    deliver_tokens: Callable[[Sequence[int]], None] | None = None

    def __init__(self, request: Request, names: tuple[str, ...], tokenizer: Any, stream: bool) -> None:
        self.request = request
        self.names = names  # every request id that aborts it: its call's, its prompt's, and last its own
        self.stream = stream
        # Records that features keep with the job, each under its own class. The core never reads them.
        self.attachments: dict[type, Any] = {}
        # Whether the job ends with its current request. A prefill server sets it: the decode server runs any others.
        self.ends_with_request = False

        # What the caller asked for. The request's own fields change as it runs.
        self.prompt = request.tokens
        self.params = request.params
        self.readout = request.readout  # which logprobs, hidden states and the like to return
        source = request.source  # the text or audio that a sequence-to-sequence model reads
        self.reads_text = source is not None and source.modality == "text"  # the user's prompt is the source, as in T5
        self.prompt_tokens = source.tokens if source and self.reads_text else request.prompt_len

        self.pieces: list[Piece] = []  # logprobs, hidden states and the like that have not been sent yet
        self.kept_pieces = 0  # how many of those are from earlier requests, and so stay if this one starts over
        self.num_sent = 0  # how many output tokens the caller has been sent
        self.weight_version = ""  # the label of the weights that gave its latest tokens; the core sets it
        self.withheld_by: object = None  # the admission stage that keeps its updates back, unless it is aborted

        self.stop_search = StopSearch(tokenizer, self.prompt, self.params) if self.params.stop else None
        self.cut_text: str | None = None  # the final text, once a stop string has been found

    @property
    def cached_tokens(self) -> int:
        """How many of the user's prompt tokens came from a cache."""
        num_cached = self.request.cached_source if self.reads_text else self.request.cached_tokens
        return num_cached or 0

    @property
    def is_aborted(self) -> bool:
        return self._has_finished_by("abort")

    def output(self, start: int) -> list[int]:
        """Return the output tokens from the one at index `start` on."""
        return self.request.tokens[self.request.prompt_len + start :].tolist()

    def advance_request(self) -> bool:
        """Put the job's next request in place of the one that has ended. Return False if there is none."""
        return False

    def prepare_retry(self) -> None:
        """Drop a failed request's pieces if it has no output yet, since the retry computes them again."""
        if len(self.request.tokens) == self.request.prompt_len:
            del self.pieces[self.kept_pieces :]

    def find_stop_string(self) -> StopMatch | None:
        """Return the stop string that the newest tokens complete, if any."""
        if self.stop_search is None:
            return None
        new_tokens = self.output(self.stop_search.num_tokens)
        match = self.stop_search.extend(new_tokens, ends_with_stop_token=self._has_finished_by("stop"))
        if match:
            self.cut_text = match.text
        return match

    def send(self) -> None:
        """Send the caller an update, if the request has finished or is streamed and has new tokens."""
        finish_reason = self.request.finish_reason
        if not finish_reason and not self.stream:
            return
        new_tokens = self.output(self.num_sent)
        if not finish_reason and not new_tokens:
            return
        update = Update(self, new_tokens, self.pieces, finish_reason, self.cut_text, self.weight_version)
        self.num_sent += len(new_tokens)
        self.pieces = []
        self.kept_pieces = 0
        self.deliver(update)

    def _has_finished_by(self, finish_type: str) -> bool:
        reason = self.request.finish_reason
        return reason is not None and reason["type"] == finish_type
