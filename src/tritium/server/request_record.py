"""What becomes of one HTTP request, for its line in the log and its count in the metrics."""

import logging
import uuid
from contextvars import ContextVar
from dataclasses import dataclass
from urllib.parse import quote

_MAX_ID_CHARACTERS = 128

_log = logging.getLogger("tritium.server")


@dataclass
class RequestRecord:
    """The facts about an HTTP request that its route leaves behind. The guard reads them when the request has ended."""

    header_id: str | None  # the `x-request-id` that a client or a router sent
    rid: str | None = None  # the id of its first prompt, once that is known
    # A stream that fails gets its error's status. A request whose client left before any response has none.
    status: int | None = None
    error: str | None = None  # the message that the client was sent

    @property
    def request_id(self) -> str:
        """The id by which a client finds the request in the log. It is safe in a header."""
        if not self.header_id and not self.rid:
            self.rid = uuid.uuid4().hex
        return _printable_id(self.header_id or self.rid or "")

    def log_failure(self, method: str, path: str) -> None:
        """Log the request's error, if it had one. Whatever a client wrote stands in quotes, with escapes."""
        if self.status is None or self.error is None:
            return
        name = self.request_id
        if self.header_id and self.rid:
            name += f" (rid {_printable_id(self.rid)})"
        level = logging.ERROR if self.status >= 500 else logging.WARNING
        line = "request %s failed with %d: %s %a: %a"
        _log.log(level, line, name, self.status, method[:16], path[:200], self.error[:1000])


# The guard sets it for each request. The tasks that a route starts inherit it.
current_record: ContextVar[RequestRecord | None] = ContextVar("request_record", default=None)


def note_rid(rid: object) -> None:
    """Name the current request by a prompt's id, which has not been checked yet, unless it has a name."""
    record = current_record.get()
    if record and not record.rid and isinstance(rid, str):
        record.rid = rid


def note_status(status: int) -> None:
    """Say that the current request's route has made a response."""
    if record := current_record.get():
        record.status = status


def note_failure(status: int, message: str) -> None:
    """Say that the current request ends with this error."""
    if record := current_record.get():
        record.status = status
        record.error = message


def request_id_headers() -> dict[str, str]:
    """Return the headers in which OpenAI's and Anthropic's clients look for the current request's id."""
    record = current_record.get()
    return dict.fromkeys(("x-request-id", "request-id"), record.request_id) if record else {}


def _printable_id(request_id: str) -> str:
    return quote(request_id[:_MAX_ID_CHARACTERS], safe=":=", errors="replace")
