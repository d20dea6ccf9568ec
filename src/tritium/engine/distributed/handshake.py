"""The messages with which machines and ranks join the driver.

The process that forks a machine's ranks imports this module, so it must import nothing that may touch CUDA.
"""

from typing import Any, NamedTuple

from tritium.engine.config.options import Options
from tritium.errors import EngineError, InputError
from tritium.messaging import Codec

# Anyone who can reach the driver's port may send a hello, so its size is limited before the secret is checked.
_MAX_HELLO_BYTES = 1 << 20


class NodeConfig(NamedTuple):
    """The settings with which a machine starts its ranks."""

    options: Options
    on_gpu: bool
    driver_address: tuple[str, int]
    secret: str  # which the driver asks of all who join
    facts: dict[str, Any]  # what all machines must agree on
    record: bool = False  # `start_runner`'s argument


class NodeHello(NamedTuple):
    """A machine's first message to the driver."""

    node_rank: int
    secret: str
    facts: dict[str, Any]


class RankHello(NamedTuple):
    """A rank's first message to the driver."""

    rank: int
    secret: str


class Welcome(NamedTuple):
    """The driver's answer to a machine that may start its ranks."""

    store_port: int  # of the `TCPStore` in which ranks find each other


class Shutdown(NamedTuple):
    """The message that a machine's ranks end. Without an error, the engine has shut down in order."""

    error: str | None = None
    is_input_error: bool = False

    def raise_error(self) -> None:
        """Raise the error, if there is one."""
        if self.error is not None:
            raise (InputError if self.is_input_error else EngineError)(self.error)


NODE_CONFIG: Codec[NodeConfig] = Codec(NodeConfig)
HELLO: Codec[NodeHello | RankHello] = Codec(NodeHello | RankHello, _MAX_HELLO_BYTES)
NODE_STATUS: Codec[Welcome | Shutdown] = Codec(Welcome | Shutdown)
