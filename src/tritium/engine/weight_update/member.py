"""Joins the torch.distributed group in which a trainer, as rank 0, broadcasts weights. It is not the default group."""

import socket
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tritium.errors import InputError

_NCCL_TIMEOUT = timedelta(days=7)  # when it expires it ends the process, so `_wait` keeps the time instead
_POLL_SECONDS = 0.0002


class Member:
    """One device's membership of a trainer's group. On a GPU the backend is NCCL, and else gloo."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.backend: Any = None
        self.timeout_seconds = 0.0

    def join(self, host: str, port: int, rank: int, size: int, name: str, seconds: float) -> None:
        """Join the group whose store listens at `host` and `port`. `seconds` limits this and every later wait."""
        self.timeout_seconds = seconds
        timeout = timedelta(seconds=seconds)
        try:
            local_host = _local_address_towards(host, port)
            store: dist.Store = dist.TCPStore(host, port, size, timeout=timeout)
            # The keys that torch's `_new_process_group_helper` uses, under the prefix that trainers give it.
            for prefix in name, f"{name}/", f"{self.device.type}/":
                store = dist.PrefixStore(prefix, store)
            self.store = store
            if self.device.type == "cuda":
                self.backend = _nccl_backend(store, rank, size)
            else:
                self.backend = _gloo_backend(store, rank, size, local_host, timeout)
        except (OSError, UnicodeError, RuntimeError) as error:
            raise InputError(f"cannot join group {name!r} at {host}, port {port}: {_first_line(error)}") from None

    def receive(self, name: str, dtype: str, shape: Sequence[int]) -> Tensor:
        """Return the trainer's next broadcast, on the device."""
        try:
            tensor = torch.empty(tuple(shape), dtype=getattr(torch, dtype), device=self.device)
            last_element = tensor.view(-1)[-1:]
            if tensor.is_floating_point():
                # A broadcast does not say how much came, but a short one leaves this in place.
                last_element.fill_(torch.nan)
            self._wait(self.backend.broadcast([tensor]))
        except (RuntimeError, TimeoutError) as error:
            raise InputError(f"the trainer did not send {name}: {_first_line(error)}") from None
        if tensor.is_floating_point() and last_element.float().isnan().any():
            raise InputError(f"the trainer's {name} ends in NaN, or is smaller than its dtype and shape say")
        return tensor

    def leave(self) -> None:
        """Close the group's sockets, so that a trainer that is still sending gets an error instead of waiting."""
        if self.backend:
            self.backend.abort()

    def _wait(self, work: Any) -> None:
        deadline = time.monotonic() + self.timeout_seconds
        while self.device.type == "cuda" and not work.is_completed():
            if time.monotonic() > deadline:
                raise TimeoutError(f"nothing came in dist_timeout={self.timeout_seconds:g} seconds")
            time.sleep(_POLL_SECONDS)
        work.wait()


def _nccl_backend(store: dist.Store, rank: int, size: int) -> Any:
    backend_class: Any = dist.ProcessGroupNCCL
    options = backend_class.Options()
    options._timeout = _NCCL_TIMEOUT
    return backend_class(store, rank, size, options)


def _gloo_backend(store: dist.Store, rank: int, size: int, local_host: str, timeout: timedelta) -> Any:
    backend_class: Any = dist.ProcessGroupGloo
    options = backend_class._Options()
    options._timeout = timeout
    options._devices = [backend_class.create_device(local_host)]
    options._threads = 1
    return backend_class(store, rank, size, options)


def _local_address_towards(host: str, port: int) -> str:
    """Return the address of the interface that reaches a host: for one on loopback, loopback. Nothing is sent."""
    family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:300] or type(error).__name__
