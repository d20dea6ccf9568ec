"""Rules for which files and addresses a request's media may name. A server sets them; the offline engine has none."""

import socket
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from ipaddress import IPv6Address, ip_address, ip_network
from pathlib import Path
from typing import Any

from tritium.errors import InputError

_NAT64_NETWORK = ip_network("64:ff9b::/96")  # its last 32 bits are an IPv4 address


@dataclass
class MediaAccess:
    """A server's rules for media, and the downloads that one request has opened under them."""

    folder: Path | None = None  # the only folder whose files may be read, with its links resolved
    domains: tuple[str, ...] = ()  # the only hosts to download from, private ones too; if empty, any public address

    def __post_init__(self) -> None:
        self.connections: list[socket.socket] = []
        self.is_cancelled = False

    def cancel_downloads(self) -> None:
        """End the downloads made under these rules, and any that start later. Any thread may call it."""
        self.is_cancelled = True
        with suppress(IndexError):  # another thread may take the last one
            while True:
                with self.connections.pop() as connection, suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

    def check_path(self, path: Path) -> Path:
        """Return the path with its links resolved, or refuse it if it leads out of the allowed folder."""
        if self.folder is not None:
            resolved = path.resolve()
            if resolved.is_relative_to(self.folder):
                return resolved
        raise InputError("this server reads local media only under --allowed-local-media-path")

    def connect(self, address: tuple[str, int], timeout: Any, *_: Any) -> socket.socket:
        """Stand in for `socket.create_connection` in a download. Every redirect comes here too."""
        connection = self._connect_if_allowed(address, timeout)
        self.connections.append(connection.dup())  # TLS takes the original over
        if self.is_cancelled:
            self.cancel_downloads()
        return connection

    def _connect_if_allowed(self, address: tuple[str, int], timeout: Any) -> socket.socket:
        """Connect to the very addresses that were checked, since a second look-up could give others."""
        host, port = address
        if self.domains:
            if host.lower() not in self.domains:
                raise InputError(f"{host[:200]} is not among this server's --allowed-media-domains")
            return socket.create_connection(address, timeout)

        answers = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        ips = [str(socket_address[0]) for *_, socket_address in answers]
        if not all(map(is_public, ips)):
            raise InputError(f"{host[:200]} is a private address; --allowed-media-domains may allow it")
        for ip in ips[:-1]:
            with suppress(OSError):
                return socket.create_connection((ip, port), timeout)
        return socket.create_connection((ips[-1], port), timeout)


def is_public(ip: str) -> bool:
    """Return whether an IP address is on the public internet. An IPv6 address that wraps an IPv4 one counts as that."""
    address = ip_address(ip)
    if isinstance(address, IPv6Address):
        behind_nat64 = ip_address(int(address) & 0xFFFFFFFF) if address in _NAT64_NETWORK else None
        address = address.ipv4_mapped or address.sixtofour or behind_nat64 or address
    return address.is_global and not address.is_multicast


# The rules for the work on this thread, or None outside a server.
current_access: ContextVar[MediaAccess | None] = ContextVar("media_access", default=None)
