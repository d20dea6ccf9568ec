"""Adapters on the encoder of an encoder-decoder.

The encoder runs for one request at a time, before its adapter is on the device. So the matrices travel with the
encoder's other inputs, and plain torch applies them.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from hashlib import sha256

from torch import Tensor

from tritium.batch.media import Media, Part
from tritium.batch.request import LoRAWeights
from tritium.models.layers.linear import Linear

_DOWN = ".lora_down"
_UP = ".lora_up"


def with_adapter(source: Media, lora_weights: LoRAWeights | None) -> Media:
    """Return a copy of an encoder's input that is to be encoded with an adapter, or with none.

    The adapter goes into the digest, which keys both the encoder's output and cross-attention's cached pages.
    """
    if lora_weights is None:
        return replace(source)
    matrices = {}
    for name, (down, up) in lora_weights.weights.items():
        if name.startswith("encoder."):
            matrices[name + _DOWN] = down
            matrices[name + _UP] = up

    def load() -> list[Part]:
        (part,) = source.load()  # an encoder-decoder reads its input whole
        return [part._replace(inputs=part.inputs | matrices)]

    return replace(source, digest=sha256(source.digest + lora_weights.digest).digest(), load=load)


class EncoderAdapter:
    """Applies the matrices among an encoder's inputs to its linear layers.

    transformers' code calls those layers with a tensor alone, so the inputs are kept here while the encoder runs.
    """

    def __init__(self, linears: Mapping[str, Linear]) -> None:
        self.inputs: Mapping[str, Tensor] = {}
        for name, linear in linears.items():
            linear.matrix.attach_adapter(partial(self._add, name))

    @contextmanager
    def applying(self, inputs: Mapping[str, Tensor]) -> Iterator[None]:
        """Adapt the encoder by whatever `with_adapter` has put into these inputs."""
        self.inputs = inputs
        try:
            yield
        finally:
            self.inputs = {}

    def _add(self, name: str, x: Tensor, out: Tensor) -> Tensor:
        down = self.inputs.get(name + _DOWN)
        if down is None:
            return out
        return out.addmm(x @ down.T, self.inputs[name + _UP])
