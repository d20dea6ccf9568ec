"""Typed messages between processes.

A message is a dataclass or a NamedTuple. A `Codec` derives its encoding from the type hints, so a new field needs no
other edit, and a `Channel` carries the encoded messages over a socket:

    class Sampled(NamedTuple):
        request_id: int
        token_ids: np.ndarray
        on_done: Local[Callable[[], None] | None] = None  # not sent

    OUTPUTS: Codec[Sampled | Finished] = Codec(Sampled | Finished)
    channel.send(OUTPUTS, Sampled(7, token_ids))
    message = channel.receive(OUTPUTS)  # in the other process

`peer.Peer` builds on these to call the methods of objects in another process.

Nothing is unpickled: a receiver builds only the types that its own codec names. This package imports neither numpy nor
torch until an array arrives.
"""

from tritium.messaging.channel import Channel, parent_channel, start_child
from tritium.messaging.codec import Codec, Message, VersionError
from tritium.messaging.schema import Local, MessageError, sent_fields

__all__ = [
    "Channel",
    "Codec",
    "Local",
    "Message",
    "MessageError",
    "VersionError",
    "parent_channel",
    "sent_fields",
    "start_child",
]
