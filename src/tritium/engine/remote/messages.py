"""What a frontend and a core in two processes say to each other, besides the calls of `CoreClient`.

A *job* is one sample of one prompt. The frontend numbers its jobs, and keeps a copy of each that never runs.

A *lease* is a number for something that stays in the core's process: an adapter's weights or a compiled grammar. That
process keeps the thing until the frontend ends the lease, so a request gets what it was prepared with.
"""

from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from tritium.batch.media import Media, Part
from tritium.batch.request import Readout, Request
from tritium.engine.core.job import Update
from tritium.engine.frontend.model_facts import ModelFacts
from tritium.engine.kv_transfer.room import Room
from tritium.messaging.peer import one_way, quick


class SentJob(NamedTuple):
    """A job on its way to the core."""

    number: int
    names: tuple[str, ...]
    stream: bool
    request: Request  # of a transcription, the template
    # Like a prompt's later samples, it has the tokens, inputs and parameters of the job before it. They are not sent.
    repeats_prompt: bool
    watched: bool
    readout: Readout | None
    room: Room | None
    adapter_lease: int | None
    grammar_lease: int | None
    audio_windows: list[Media] | None  # of a transcription


class SentUpdate(NamedTuple):
    """A job's update, with what the frontend's copy of the job must learn. It may repeat tokens that were streamed."""

    number: int
    update: Update
    first_token: int  # the index in the output of the update's first token
    cached_tokens: int
    draft_tally: np.ndarray | None


class AdapterLease(NamedTuple):
    number: int
    digest: bytes


def pack_tokens(job_numbers: np.ndarray, token_ids: np.ndarray) -> bytes:
    """Return the bytes of streamed tokens: their jobs' numbers as int64, and then their ids as int32."""
    return job_numbers.tobytes() + token_ids.tobytes()


def unpack_tokens(packed: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Return the arguments of `pack_tokens`."""
    num_tokens = len(packed) // (np.int64().nbytes + np.int32().nbytes)
    job_numbers = np.frombuffer(packed, np.int64, num_tokens)
    return job_numbers, np.frombuffer(packed, np.int32, offset=job_numbers.nbytes)


class CoreSide(Protocol):
    """The calls that a frontend makes to the core's process."""

    @quick
    def model_facts(self) -> ModelFacts:
        """Return the facts about the model. The first call waits until it has loaded."""

    def submit(self, jobs: list[SentJob]) -> Future[None]:
        """Start all the jobs of one call, or none."""

    def abort(self, numbers: list[int], message: str) -> Future[None]:
        """End those of the jobs that are still open."""

    def prepare_prompt(self, ids: np.ndarray) -> tuple[np.ndarray, dict[str, Tensor]]:
        """Return what the model's own `prepare` gives for a prompt to encode."""

    def lease_grammar(self, kind: str, text: str) -> int:
        """Compile a grammar, and return a lease of it."""

    @quick
    def lease_adapter(self, name: Any) -> AdapterLease:
        """Return a lease of the adapter with this name."""

    @one_way
    def end_lease(self, lease: int) -> None:
        """Say that no further job will name a lease."""

    @quick
    def adapter_paths(self) -> dict[str, str]:
        """Return the folder of each loaded adapter."""

    def load_adapter(self, name: Any, path: Any) -> None:
        """Read an adapter, which every frontend can then name."""

    def unload_adapter(self, name: Any) -> None:
        """Free an adapter's name."""

    @one_way
    def forget_media(self) -> None:
        """Have every frontend empty its cache of preprocessed media."""


class FrontendSide(Protocol):
    """The calls that the core's process makes to a frontend."""

    @one_way
    def take_step(self, updates: list[SentUpdate], job_numbers: np.ndarray, token_ids: np.ndarray) -> None:
        """Take all that one step has given this frontend's jobs: first the updates, then streamed tokens.

        The arrays are [tokens]. A job that has got several tokens stands there several times, in their order.
        """

    @one_way
    def take_tokens(self, packed: bytes) -> None:
        """Take a step that has only streamed tokens, from `pack_tokens`. Most steps are such, and this costs less."""

    @one_way
    def take_failures(self, messages: dict[int, str], stop_reason: str | None) -> None:
        """Take an error for each of these jobs, and the reason why the core has stopped, if it has."""

    def load_media(self, number: int, index: int) -> Future[list[Part]]:
        """Preprocess one of a job's media items or audio windows, which the encoder is about to need."""

    @one_way
    def forget_media(self) -> None:
        """Empty the cache of preprocessed media."""
