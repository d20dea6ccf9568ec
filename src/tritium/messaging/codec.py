"""Encodes a message as one frame of bytes, and decodes it.

A frame has a header, then the message in msgpack, then the bytes of its tensors and large arrays. Those stay outside
msgpack so that they may pass its limit of 4 GiB, and so that the receiver gets views of the frame instead of copies.
"""

import math
import struct
import sys
from functools import cache, partial
from typing import Any, Generic, TypeVar
from zlib import crc32

import msgpack

from tritium.messaging.schema import MessageError, derive_schema

Message = TypeVar("Message")

# The magic bytes, the fingerprint of the message's type, the size of the msgpack part, and the size of the frame.
HEADER = struct.Struct("<4sIQQ")
_MAGIC = b"TRT1"
DEFAULT_MAX_BYTES = 1 << 30
_ALIGNMENT = 16  # of each array within the frame

# Codes of msgpack's extension types. An array is described by 64-bit words: its dtype, its offset, and its shape.
_ARRAY = 1
_TENSOR = 2
_LONG_INTEGER = 3  # one that needs more than 64 bits
# A step's plan is many short numpy vectors. Each is cheaper to send as its own bytes, under this code plus its dtype.
_SHORT_VECTOR = 16
_MAX_SHORT_BYTES = 1 << 14

_ARRAY_DTYPES = (
    *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)
_TENSOR_DTYPES = (
    *_ARRAY_DTYPES,
    *("bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
)

# A user's text may hold half of a surrogate pair, which strict UTF-8 refuses.
_UNICODE_ERRORS = "surrogatepass"


class VersionError(MessageError):
    """The sender's message types differ from the receiver's, as they may between two versions of tritium."""


class Codec(Generic[Message]):
    """Encodes and decodes the values of one type hint, usually a union of messages. Any thread may use it."""

    def __init__(self, hint: Any, max_bytes: int = DEFAULT_MAX_BYTES) -> None:
        """Derive the encoding. A frame of more than `max_bytes` is refused by both the sender and the receiver."""
        self.schema = derive_schema(hint)
        self.max_bytes = max_bytes
        self.fingerprint = crc32(self.schema.description.encode())

    def encode(self, message: Message) -> bytes:
        """Return the frame of a message. Tensors must be on the host."""
        arrays = _ArrayWriter()
        flat = self.schema.flatten(message) if self.schema.flatten else message
        body = msgpack.packb(flat, default=arrays.describe, unicode_errors=_UNICODE_ERRORS)
        padding = bytes(-(HEADER.size + len(body)) % _ALIGNMENT)
        frame_bytes = HEADER.size + len(body) + len(padding) + arrays.num_bytes
        if frame_bytes > self.max_bytes:
            raise self._too_large(frame_bytes)
        header = HEADER.pack(_MAGIC, self.fingerprint, len(body), frame_bytes)
        return b"".join([header, body, padding, *arrays.buffers])

    def frame_size(self, header: bytes | bytearray) -> int:
        """Check the header at the start of a frame, and return the size of the whole frame."""
        if len(header) < HEADER.size or not header.startswith(_MAGIC):
            raise MessageError("this is not a tritium message")
        _, fingerprint, body_bytes, frame_bytes = HEADER.unpack_from(header)
        if fingerprint != self.fingerprint:
            raise VersionError("the message's type is not the expected one: the two sides may run different versions")
        if frame_bytes > self.max_bytes:
            raise self._too_large(frame_bytes)
        if HEADER.size + body_bytes > frame_bytes:
            raise MessageError("the message is malformed: its header's sizes do not fit together")
        return int(frame_bytes)

    def decode(self, frame: bytes | bytearray) -> Message:
        """Return the message in a frame, or raise `MessageError`. Its arrays share a bytearray's memory."""
        frame_bytes = self.frame_size(frame)
        if frame_bytes != len(frame):
            raise MessageError(f"the message has {len(frame)} bytes, but its header says {frame_bytes}")
        _, _, body_bytes, _ = HEADER.unpack_from(frame)
        body_end = HEADER.size + body_bytes
        arrays_start = body_end + -body_end % _ALIGNMENT
        if isinstance(frame, bytes) and arrays_start < frame_bytes:
            frame = bytearray(frame)  # torch has no read-only tensors
        try:
            flat = msgpack.unpackb(
                memoryview(frame)[HEADER.size : body_end],
                ext_hook=partial(_read_extension, frame, arrays_start),
                strict_map_key=False,
                unicode_errors=_UNICODE_ERRORS,
            )
            message: Message = self.schema.rebuild(flat)
        except (ValueError, TypeError, OverflowError, RuntimeError, struct.error) as error:
            raise MessageError(f"the message is malformed: {str(error) or type(error).__name__}") from None
        return message

    def _too_large(self, frame_bytes: int) -> MessageError:
        return MessageError(f"a message of {frame_bytes} bytes is past the limit of {self.max_bytes}")


class _ArrayWriter:
    """Collects the bytes of the arrays in one message."""

    def __init__(self) -> None:
        self.buffers: list[Any] = []
        self.num_bytes = 0

    def describe(self, value: Any) -> Any:
        """Return the msgpack form of an array, a tensor or a long integer."""
        # If a library has not been imported, the value cannot be one of its arrays.
        numpy = sys.modules.get("numpy")
        if numpy and isinstance(value, numpy.ndarray):
            if value.ndim == 1 and value.nbytes <= _MAX_SHORT_BYTES:
                code = _SHORT_VECTOR + _dtype_index(value.dtype)
                return msgpack.ExtType._make((code, value.tobytes()))  # the constructor's checks cost more than this
            return self._add(_ARRAY, value, value.tobytes())
        if numpy and isinstance(value, numpy.generic):
            return value.item()
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor):
            # Not `view(-1)`: a contiguous tensor of one element or none may have any stride.
            elements = value.detach().contiguous().as_strided((value.numel(),), (1,))
            return self._add(_TENSOR, value, elements.view(torch.uint8).numpy())
        if isinstance(value, int):
            return msgpack.ExtType(_LONG_INTEGER, value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True))
        raise MessageError(f"a value of type {type(value).__name__} cannot be sent to another process")

    def _add(self, code: int, array: Any, buffer: Any) -> msgpack.ExtType:
        words = struct.pack(f"<{2 + array.ndim}Q", _dtype_index(array.dtype), self.num_bytes, *array.shape)
        padding = bytes(-len(buffer) % _ALIGNMENT)
        self.buffers += (buffer, padding)
        self.num_bytes += len(buffer) + len(padding)
        return msgpack.ExtType(code, words)


@cache
def _dtype_index(dtype: Any) -> int:
    """Return the number that stands for a numpy or torch dtype in a frame."""
    name = str(dtype).removeprefix("torch.")
    if name not in _TENSOR_DTYPES:
        raise MessageError(f"an array of dtype {name} cannot be sent to another process")
    return _TENSOR_DTYPES.index(name)


@cache
def _dtype_at(code: int, index: int) -> Any:
    """Return the numpy or torch dtype that a number stands for. No number stands for Python objects."""
    if code == _ARRAY and index < len(_ARRAY_DTYPES):
        import numpy

        return numpy.dtype(_ARRAY_DTYPES[index])
    if code == _TENSOR and index < len(_TENSOR_DTYPES):
        import torch

        return getattr(torch, _TENSOR_DTYPES[index])
    raise MessageError(f"unknown dtype {index} of extension type {code}")


def _read_extension(frame: bytes | bytearray, arrays_start: int, code: int, payload: bytes) -> Any:
    """Return the array, tensor or long integer that `_ArrayWriter.describe` wrote."""
    if code >= _SHORT_VECTOR:
        dtype = _dtype_at(_ARRAY, code - _SHORT_VECTOR)
        return sys.modules["numpy"].frombuffer(bytearray(payload), dtype)
    if code == _LONG_INTEGER:
        return int.from_bytes(payload, "little", signed=True)
    dtype_index, offset, *shape = struct.unpack(f"<{min(len(payload) // 8, 64)}Q", payload)
    dtype = _dtype_at(code, dtype_index)
    num_elements = math.prod(shape)
    start = arrays_start + offset
    if start % _ALIGNMENT or start + num_elements * dtype.itemsize > len(frame):
        raise MessageError(f"an array of shape {shape} lies outside the message")
    if code == _ARRAY:
        return sys.modules["numpy"].ndarray(shape, dtype, frame, start)
    torch = sys.modules["torch"]
    if not num_elements:
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(frame, dtype=dtype, count=num_elements, offset=start).view(shape)
