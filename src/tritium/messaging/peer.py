"""Calls the methods of objects in another process. Arguments and results are encoded by the methods' type hints.

    peer.offer("store", store)               # in one process
    store = peer.proxy("store", Store)       # in the other
    await store.get("key")

Every public method of the class is forwarded. Its declaration says where it runs in the process that offers it:

| Method | Runs on | The caller gets |
| --- | --- | --- |
| returns `Future[X]` | the receiving thread, in order, so it must not block | a future |
| `async def` | the event loop that `offer` was given | a coroutine |
| marked `@quick` | the receiving thread | the result |
| marked `@one_way` | the receiving thread | nothing, and does not wait |
| any other | a new thread | the result |

A one-way method whose only argument is `bytes` is the cheapest to call, since nothing is encoded.
"""

import asyncio
import inspect
import itertools
import logging
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from enum import Enum, IntEnum, auto
from functools import cache, partial
from types import GenericAlias, NoneType, SimpleNamespace
from typing import Any, NamedTuple, TypeVar, cast, get_args, get_origin, get_type_hints
from zlib import crc32

from tritium.errors import EngineError, InputError
from tritium.messaging.channel import Channel
from tritium.messaging.codec import Codec

Interface = TypeVar("Interface")
Function = TypeVar("Function", bound=Callable[..., Any])

# Goes before each frame: its `_Kind`, the method's number, and the call's number. Before plain bytes, the last is
# their length.
_PREFIX = struct.Struct("<BIQ")
_MAX_BYTES = 1 << 40  # both ends are processes of one program, and a prompt's hidden states can be gigabytes

_log = logging.getLogger("tritium")


class _Kind(IntEnum):
    CALL = 0
    RESULT = 1
    FAILURE = 2
    BYTES = 3  # a one-way call with plain bytes in place of a frame


class _Style(Enum):
    """The rows of the table above, and a method that is not forwarded."""

    FUTURE = auto()
    ASYNC = auto()
    QUICK = auto()
    ONE_WAY = auto()
    BLOCKING = auto()
    LOCAL = auto()


class _Failure(NamedTuple):
    """The error that a call has raised."""

    is_bad_input: bool
    message: str


_FAILURE: Codec[_Failure] = Codec(_Failure)


def _marking(style: _Style) -> Callable[[Function], Function]:
    def mark(method: Function) -> Function:
        vars(method)["call_style"] = style
        return method

    return mark


quick = _marking(_Style.QUICK)
one_way = _marking(_Style.ONE_WAY)
not_forwarded = _marking(_Style.LOCAL)


class _Method:
    """The style and the codecs of one method."""

    def __init__(self, function: Callable[..., Any]) -> None:
        """Raise `TypeError` if an argument or the result cannot be sent."""
        hints = get_type_hints(function)
        result_hint = hints["return"]
        self.style = _Style.BLOCKING
        if inspect.iscoroutinefunction(function):
            self.style = _Style.ASYNC
        elif get_origin(result_hint) is Future:
            self.style = _Style.FUTURE
            (result_hint,) = get_args(result_hint)
        self.style = getattr(function, "call_style", self.style)

        _, *parameters = inspect.signature(function).parameters.values()
        self.signature = inspect.Signature(parameters)
        self.names = [parameter.name for parameter in parameters]
        argument_hints = tuple(hints[name] for name in self.names)
        self.takes_plain_bytes = self.style is _Style.ONE_WAY and argument_hints == (bytes,)
        try:
            self.arguments: Codec[Any] = Codec(GenericAlias(tuple, argument_hints or (NoneType, ...)), _MAX_BYTES)
            self.result: Codec[Any] = Codec(result_hint or NoneType, _MAX_BYTES)
        except TypeError as error:
            raise TypeError(f"{function.__qualname__}: {error}") from None

    def encode_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
        """Return the frame of a call's arguments, with the defaults filled in."""
        if kwargs or len(args) != len(self.names):
            bound = self.signature.bind(*args, **kwargs)
            bound.apply_defaults()
            args = tuple(bound.arguments.values())
        return self.arguments.encode(args)


@cache
def forwarded_methods(interface: type) -> dict[str, _Method]:
    """Return the methods of a class that another process may call, by name."""
    methods = {}
    for name, function in inspect.getmembers(interface, inspect.isfunction):
        if not name.startswith("_") and getattr(function, "call_style", None) is not _Style.LOCAL:
            methods[name] = _Method(function)
    return methods


class _Offer(NamedTuple):
    """A method that the other process may call."""

    method: _Method
    function: Callable[..., Any]
    event_loop: asyncio.AbstractEventLoop | None


class _PendingCall(NamedTuple):
    method: _Method
    future: Future[Any]


class _Outbox:
    """Sends bytes in order and never waits: what the socket does not take at once is left to a thread."""

    def __init__(self, connected: socket.socket) -> None:
        self.socket = connected
        self.lock = threading.Lock()
        self.backlog: deque[memoryview] = deque()  # a thread is sending for as long as this is not empty

    def send(self, data: bytes) -> None:
        """Send the bytes, or drop them if the connection has closed. The receiving thread notices that."""
        with self.lock:
            if self.backlog:
                self.backlog.append(memoryview(data))
                return
            try:
                num_sent = self.socket.send(data, socket.MSG_DONTWAIT)
            except BlockingIOError:
                num_sent = 0
            except OSError:
                return
            if num_sent < len(data):
                self.backlog.append(memoryview(data)[num_sent:])
                threading.Thread(target=self._send_backlog, name="tritium-send", daemon=True).start()

    def _send_backlog(self) -> None:
        while True:
            with suppress(OSError):
                self.socket.sendall(self.backlog[0])
            with self.lock:
                self.backlog.popleft()
                if not self.backlog:
                    return


class Peer:
    """One end of a channel over which two processes call each other. Any thread may call, and sending never blocks.

    An `InputError` reaches the caller as it is, and any other error as an `EngineError`. Once the channel has closed,
    calls raise an `EngineError` with `closed_message`.
    """

    def __init__(self, channel: Channel, closed_message: str) -> None:
        self.closed_message = closed_message
        self.closed: Future[None] = Future()  # done after the last call from the other process has been started
        self._channel = channel
        self._outbox = _Outbox(channel.socket)
        self._offers: dict[int, _Offer] = {}
        self._call_numbers = itertools.count()
        self._pending: dict[int, _PendingCall] = {}
        self._lock = threading.Lock()  # for `_pending` and `_is_open`
        self._is_open = True

    def offer(
        self,
        name: str,
        target: object,
        interface: type | None = None,
        event_loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        """Let the other process call the methods of `target` that `interface`, by default its class, declares."""
        for method_name, method in forwarded_methods(interface or type(target)).items():
            self._offers[_method_number(name, method_name)] = _Offer(method, getattr(target, method_name), event_loop)

    def proxy(self, name: str, interface: Callable[..., Interface]) -> Interface:
        """Return a stand-in for the object that the other process offers under this name. It has only methods."""
        callers = {
            _Style.FUTURE: self._start_call,
            _Style.ASYNC: self._await_call,
            _Style.ONE_WAY: self._notify,
            _Style.QUICK: self._wait_for_call,
            _Style.BLOCKING: self._wait_for_call,
        }
        functions = {}
        for method_name, method in forwarded_methods(cast(type, interface)).items():
            number = _method_number(name, method_name)
            if method.takes_plain_bytes:
                functions[method_name] = partial(self._send_bytes, number)
            else:
                functions[method_name] = partial(callers[method.style], number, method)
        return cast(Interface, SimpleNamespace(**functions))

    def start(self) -> None:
        """Begin to receive, on a thread. The other process's calls have waited until now."""
        threading.Thread(target=self._receive_all, name="tritium-receive", daemon=True).start()

    def close(self) -> None:
        """Hang up. The receiving thread then fails the calls that are waiting, and completes `closed`."""
        with suppress(OSError):
            self._channel.socket.shutdown(socket.SHUT_RDWR)

    # Calling the other process.

    def _send_bytes(self, number: int, data: bytes) -> None:
        self._outbox.send(_PREFIX.pack(_Kind.BYTES, number, len(data)) + data)

    def _notify(self, number: int, method: _Method, /, *args: Any, **kwargs: Any) -> None:
        self._outbox.send(_PREFIX.pack(_Kind.CALL, number, 0) + method.encode_call(args, kwargs))

    def _start_call(self, number: int, method: _Method, /, *args: Any, **kwargs: Any) -> Future[Any]:
        frame = method.encode_call(args, kwargs)
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()  # a call that has been sent cannot be taken back
        with self._lock:
            if not self._is_open:
                raise EngineError(self.closed_message)
            call_number = next(self._call_numbers)
            self._pending[call_number] = _PendingCall(method, future)
        self._outbox.send(_PREFIX.pack(_Kind.CALL, number, call_number) + frame)
        return future

    def _wait_for_call(self, number: int, method: _Method, /, *args: Any, **kwargs: Any) -> Any:
        return self._start_call(number, method, *args, **kwargs).result()

    async def _await_call(self, number: int, method: _Method, /, *args: Any, **kwargs: Any) -> Any:
        return await asyncio.wrap_future(self._start_call(number, method, *args, **kwargs))

    # Receiving.

    def _receive_all(self) -> None:
        """Take calls and answers until the channel closes. This is the receiving thread's body."""
        try:
            while True:
                self._receive_one()
        except OSError:
            pass
        except Exception:
            _log.exception("a message from another process could not be handled")
        self.close()
        with self._lock:
            self._is_open = False
            unanswered = list(self._pending.values())
            self._pending.clear()
        self.closed.set_result(None)
        for call in unanswered:
            call.future.set_exception(EngineError(self.closed_message))

    def _receive_one(self) -> None:
        kind, number, call_number = _PREFIX.unpack(self._channel.receive_bytes(_PREFIX.size))
        if kind == _Kind.BYTES:
            self._offers[number].function(bytes(self._channel.receive_bytes(call_number)))
            return
        if kind == _Kind.CALL:
            offer = self._offers[number]
            arguments = self._channel.receive(offer.method.arguments)
            self._serve(offer, call_number, dict(zip(offer.method.names, arguments, strict=True)))
            return
        call = self._pending[call_number]
        answer = self._channel.receive(call.method.result if kind == _Kind.RESULT else _FAILURE)
        with self._lock:
            del self._pending[call_number]
        if kind == _Kind.RESULT:
            call.future.set_result(answer)
        else:
            error_class = InputError if answer.is_bad_input else EngineError
            call.future.set_exception(error_class(answer.message))

    def _serve(self, offer: _Offer, call_number: int, keywords: dict[str, Any]) -> None:
        """Run a call from the other process where its style says, and answer when it has ended."""
        run = partial(offer.function, **keywords)
        answer = partial(self._answer, offer.method, call_number)
        style = offer.method.style
        if style is _Style.ONE_WAY:
            run()
        elif style is _Style.QUICK:
            answer(run)
        elif style is _Style.BLOCKING:
            threading.Thread(target=answer, args=(run,), name="tritium-call", daemon=True).start()
        else:
            future: Future[Any] = Future()
            try:
                if style is _Style.FUTURE:
                    future = run()
                else:
                    assert offer.event_loop
                    future = asyncio.run_coroutine_threadsafe(run(), offer.event_loop)
            except Exception as error:
                future.set_exception(error)
            future.add_done_callback(lambda done: answer(done.result))

    def _answer(self, method: _Method, call_number: int, get_result: Callable[[], Any]) -> None:
        """Send what `get_result` returns or raises."""
        try:
            frame = method.result.encode(get_result())
            kind = _Kind.RESULT
        except Exception as error:
            message = str(error)
            if not isinstance(error, InputError | EngineError):
                _log.exception("a call from another process failed")
                message = repr(error)
            frame = _FAILURE.encode(_Failure(isinstance(error, InputError), message))
            kind = _Kind.FAILURE
        self._outbox.send(_PREFIX.pack(kind, 0, call_number) + frame)


def _method_number(name: str, method_name: str) -> int:
    return crc32(f"{name}.{method_name}".encode())
