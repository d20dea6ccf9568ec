"""The bootstrap room of a disaggregated request, which its job keeps in `Job.attachments`."""

from typing import NamedTuple


class Room(NamedTuple):
    """SGLang's `bootstrap_room`: the id by which a request's prefill and decode sides find each other."""

    number: int
    host: str  # the prefill engine's
    port: int
    ordinal: int = 0  # among a call's jobs with the same number

    @property
    def name(self) -> str:
        return f"{self.number}/{self.ordinal}"
