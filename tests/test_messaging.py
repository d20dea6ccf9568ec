"""Messages between processes: what their types carry, what is refused, and the channel."""

import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import Enum
from typing import Any, Literal, NamedTuple

import msgpack
import numpy as np
import pytest
import torch

from tritium.batch.params import SamplingParams
from tritium.batch.request import Admission, Readout, Request, Span
from tritium.engine.distributed.commands import CALLS, Call, RunStep
from tritium.engine.distributed.plans import PlanReceiver, idle_plan
from tritium.messaging import Channel, Codec, Local, MessageError, VersionError
from tritium.messaging.codec import HEADER


class Color(Enum):
    RED = object()


class Point(NamedTuple):
    x: int
    y: float = 0.0


class Ping(NamedTuple):
    pass


@dataclass(frozen=True)
class Everything:
    text: str
    key: bytes
    numbers: tuple[int, ...]
    pairs: set[tuple[int, bytes]]
    bias: Mapping[int, float]
    points: Sequence[Point | None]
    choice: Point | Ping | list[str] | None
    side: Literal["left", "right"]
    color: Color
    extra: Any


@dataclass
class Job:
    tokens: np.ndarray
    on_done: Local[Callable[[], None]]
    pages: Local[list[int]] = field(default_factory=list)
    prompt_len: int = field(init=False)

    def __post_init__(self):
        self.prompt_len = len(self.tokens)


EVERYTHING = Everything(
    text="half of a pair: \ud83d",
    key=b"\0a",
    numbers=(-(2**63), 2**64 - 1, 10**30, -(10**30)),
    pairs={(1, b"a"), (2, b"b")},
    bias={3: -np.inf},
    points=[Point(1, 2.5), None],
    choice=Ping(),
    side="left",
    color=Color.RED,
    extra={"nested": [1, None, "a"]},
)


def round_trip(hint, value):
    codec = Codec(hint)
    return codec.decode(codec.encode(value))


def frame_of(codec, flat, arrays=b""):
    """Return a frame with a valid header around any msgpack value."""
    body = msgpack.packb(flat)
    padded = body + bytes(-(HEADER.size + len(body)) % 16)
    return HEADER.pack(b"TRT1", codec.fingerprint, len(body), HEADER.size + len(padded + arrays)) + padded + arrays


@pytest.mark.parametrize("choice", [Ping(), Point(1), ["a"], None])
def test_every_kind_of_field_arrives_with_its_type(choice):
    message = replace(EVERYTHING, choice=choice)
    received = round_trip(Everything, message)
    assert received == message
    assert type(received.choice) is type(choice)
    assert type(received.points[0]) is Point


def test_arrays_and_tensors_keep_their_values_and_are_writable():
    tensors = [torch.randn(3, 5).bfloat16().t(), torch.empty(0, 4), torch.tensor(True), torch.arange(9)[4::7]]
    torch.testing.assert_close(round_trip(list[torch.Tensor], tensors), tensors, rtol=0, atol=0)
    arrays = [
        np.arange(6).reshape(2, 3).T,
        np.zeros(0, np.int32),
        np.array(1.5, np.float16),
        np.arange(9)[::2],
        np.arange(9000),
    ]
    for received, array in zip(round_trip(list[np.ndarray], arrays), arrays, strict=True):
        np.testing.assert_array_equal(received, array, strict=True)
        assert received.flags.writeable
    assert round_trip(Point, Point(np.int32(3), np.float32(0.5))) == (3, 0.5)


def test_local_fields_stay_behind():
    job = Job(np.arange(5), print, [1, 2])
    job.prompt_len = 3
    received = round_trip(Job, job)
    assert (received.on_done, received.pages, received.prompt_len) == (None, [], 3)


def test_what_cannot_be_sent_is_named():
    @dataclass
    class Unmarked:
        on_done: Callable[[], None]

    with pytest.raises(TypeError, match=r"Unmarked\.on_done.*Local"):
        Codec(Unmarked)
    for hint, value in (Any, print), (np.ndarray, np.array([print])), (Point | Ping, EVERYTHING):
        with pytest.raises(MessageError):
            Codec(hint).encode(value)


def array_extension(*words):
    return msgpack.ExtType(1, np.array(words, "<u8").tobytes())


@pytest.mark.parametrize(
    ("hint", "flat", "message"),
    [
        (Point | Ping, ["Pong", []], "unknown message 'Pong'"),
        (Point | Ping, 7, "expected a message's name"),
        (Point, [1], "the 2 fields of Point"),
        (Point, ["1", 2.0], "Point.x: expected int, got str"),
        (list[int], [1, 2.0], "expected int, got float"),
        (dict[int, str], {"a": "b"}, "expected int, got str"),
        (Literal["left"], "up", "expected one of"),
        (np.ndarray, [1, 2], "expected ndarray"),
        (np.ndarray, array_extension(99, 0, 1), "unknown dtype"),
        (np.ndarray, array_extension(1, 0, 17), "outside the message"),
        (np.ndarray, array_extension(1, 2**64 - 16, 1), "outside the message"),
        (np.ndarray, array_extension(1), "malformed"),
    ],
)
def test_a_malformed_message_is_refused_with_its_fault(hint, flat, message):
    codec = Codec(hint)
    with pytest.raises(MessageError, match=message):
        codec.decode(frame_of(codec, flat, bytes(16)))


def test_a_damaged_frame_raises_nothing_but_message_error():
    codec = Codec(tuple[Everything, np.ndarray, torch.Tensor])
    frame = codec.encode((EVERYTHING, np.arange(3), torch.ones(2, 2)))
    random = np.random.default_rng(0)
    num_refused = 0
    for position in range(len(frame)):
        with pytest.raises(MessageError):
            codec.decode(frame[:position])
        for value in random.integers(256, size=8):
            damaged = bytearray(frame)
            damaged[position] = value
            try:
                codec.decode(damaged)
            except MessageError:
                num_refused += 1
    assert num_refused > len(frame)


def test_another_version_of_a_message_is_refused():
    newer = NamedTuple("Point", [("x", int), ("z", float)])  # noqa: UP014
    with pytest.raises(VersionError, match="different versions"):
        Codec(Point).decode(Codec(newer).encode(newer(1, 2.0)))


def test_a_channel_carries_messages_in_order_and_checks_a_size_before_it_reads():
    near, far = map(Channel, socket.socketpair())
    codec = Codec(bytes)
    messages = [b"", bytes(range(256)) * 8192, b"last"]
    sender = threading.Thread(target=lambda: [near.send(codec, message) for message in messages])
    sender.start()
    assert [far.receive(codec) for _ in messages] == messages
    sender.join()

    near.send_frame(codec.encode(bytes(1000))[: HEADER.size])
    with pytest.raises(MessageError, match="past the limit of 100"):
        far.receive(Codec(bytes, max_bytes=100))
    near.close()
    with pytest.raises(ConnectionError):
        far.receive(codec)


def test_messaging_imports_neither_torch_nor_numpy():
    code = "import sys; from tritium.messaging import Codec; codec = Codec(list[int]); codec.decode(codec.encode([1]));"
    code += "assert not {'torch', 'numpy'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_rank_gets_every_sampling_parameter_and_remembers_a_request_for_its_later_spans():
    params = SamplingParams(max_new_tokens=10**30, top_k=3, logit_bias={5: -np.inf}, stop=("a",), stop_token_ids=(2,))
    request = Request(np.arange(6), params, seed=2**64 - 1, readout=Readout(logprobs=True), group=print)
    request.tokens = np.arange(8)  # it resumes after a retraction
    receiver = PlanReceiver(lambda name: {}, is_last_stage=True)
    for admissions in [Admission(3, request, request.tokens, 0)], []:
        plan = replace(idle_plan(), rows=np.array([3]), admissions=admissions, spans=[Span(request, 0, 0, 8, 6)])
        command = CALLS.decode(CALLS.encode(Call(0, RunStep(plan)))).command
        received = receiver.complete(command.plan).spans[0].request
        assert (received.prompt_len, received.seed, received.readout) == (6, request.seed, request.readout)
        for parameter in fields(params):
            assert getattr(received.params, parameter.name) == getattr(params, parameter.name)
