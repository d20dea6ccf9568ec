"""Which files and addresses a request's media may name. A server sets this; a program's own calls may name any."""

import socket
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from ipaddress import IPv6Address, ip_address, ip_network
from pathlib import Path
from typing import Any

from tritium.errors import InputError

_TRANSLATED = ip_network("64:ff9b::/96")  # IPv4 addresses behind NAT64


@dataclass
class Access:
    folder: Path | None = None  # resolved
    domains: tuple[str, ...] = ()  # if there are any, only these, wherever they are; else any public address

    def __post_init__(self) -> None:
        self.connections: list[socket.socket] = []
        self.has_hung_up = False

    def hang_up(self) -> None:
        """End the downloads made under these rules, from any thread."""
        self.has_hung_up = True
        with suppress(IndexError):
            while True:
                with self.connections.pop() as connection, suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

    def path(self, path: Path) -> Path:
        if self.folder is None or not (path := path.resolve()).is_relative_to(self.folder):
            raise InputError("this server reads local media only under --allowed-local-media-path")
        return path

    def connect(self, address: tuple[str, int], timeout: Any, *_: Any) -> socket.socket:
        connection = self._checked(address, timeout)
        self.connections.append(connection.dup())  # TLS takes the original over
        if self.has_hung_up:
            self.hang_up()
        return connection

    def _checked(self, address: tuple[str, int], timeout: Any) -> socket.socket:
        """Every redirect comes here too. It connects to the very addresses that it checked."""
        host, port = address
        if self.domains:
            if host.lower() not in self.domains:
                raise InputError(f"{host[:200]} is not among this server's --allowed-media-domains")
            return socket.create_connection(address, timeout)
        found = [str(each[4][0]) for each in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]
        if not all(map(is_public, found)):
            raise InputError(f"{host[:200]} is a private address; --allowed-media-domains may allow it")
        for other in found[:-1]:
            try:
                return socket.create_connection((other, port), timeout)
            except OSError:
                continue
        return socket.create_connection((found[-1], port), timeout)


def is_public(text: str) -> bool:
    address = ip_address(text)
    if isinstance(address, IPv6Address):
        inner = ip_address(int(address) & 0xFFFFFFFF) if address in _TRANSLATED else None
        address = address.ipv4_mapped or address.sixtofour or inner or address
    return address.is_global and not address.is_multicast


access: ContextVar[Access | None] = ContextVar("access", default=None)
