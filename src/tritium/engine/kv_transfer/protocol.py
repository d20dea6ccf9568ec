"""The messages between a decode engine and a prefill engine for one request, in the order in which they are sent.

A *room* is SGLang's `bootstrap_room`: the id by which a request's two sides find each other.
"""

from typing import Any, NamedTuple

from tritium.engine.worker.readout import Piece
from tritium.messaging import Codec


class Hello(NamedTuple):
    """Decode names the request's room, and describes its model and its prompt."""

    room: str
    facts: dict[str, Any]  # prefill's must be the same


class Accepted(NamedTuple):
    """Prefill has the same request, and agrees with the facts."""


class PagesNeeded(NamedTuple):
    """Decode has reserved host pages for the KV pages that it lacks."""

    columns: list[list[int]]  # for each cache group, the pages' places in the prompt


class PrefillOutput(NamedTuple):
    """Prefill has run the prompt. A `KVPage` follows for each of `pages`."""

    first_token_ids: list[int]  # none if the request asks for no tokens
    cached_tokens: int
    pieces: list[Piece]  # the logprobs and other outputs so far
    pages: list[tuple[int, bytes]]  # (group, key)


class KVPage(NamedTuple):
    """One page of the KV cache, in the format that storage has too."""

    encoded: bytes


class Received(NamedTuple):
    """Decode confirms that it has the output and all pages."""


class Abort(NamedTuple):
    """Either side gives up, at any time."""

    reason: str


PeerMessage = Hello | Accepted | PagesNeeded | PrefillOutput | KVPage | Received | Abort

# The most bytes in one message, by direction.
MAX_BYTES_TO_PREFILL = 64 << 20
MAX_BYTES_TO_DECODE = 1 << 30

PEER_MESSAGES: Codec[PeerMessage] = Codec(PeerMessage, MAX_BYTES_TO_DECODE)
