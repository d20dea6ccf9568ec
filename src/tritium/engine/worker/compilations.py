"""Counts what a worker has compiled, so that `compiles_after_start` can show that serving compiles nothing."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from tritium.compiler.regional import CompiledLayers
from tritium.kernels.runtime.launch import Launch, divert, observe


class Compilations:
    """The variants of Triton kernels that have been launched, and the graphs that torch.compile has built."""

    def __init__(self, device: torch.device, compiled_layers: CompiledLayers | None) -> None:
        self.device = device
        self.compiled_layers = compiled_layers
        self.variants: set[object] = set()
        self.at_start = 0
        self.num_compiled_layers = 0  # the layers that run compiled
        self.compile_seconds = 0.0  # what torch.compile added to the start

    @property
    def total(self) -> int:
        num_layer_graphs = self.compiled_layers.compilations if self.compiled_layers else 0
        return len(self.variants) + num_layer_graphs

    @property
    def after_start(self) -> int:
        return self.total - self.at_start

    def mark_started(self) -> None:
        """Count all that has been compiled so far as part of the engine's start."""
        self.at_start = self.total

    def counting(self) -> AbstractContextManager[None]:
        """Return a context in which the variant of each Triton launch is noted."""
        return observe(lambda launch, variant: self.variants.add(variant))

    @contextmanager
    def dry_running(self) -> Iterator[None]:
        """Return a context like that of `counting`, for launches whose results nobody reads."""
        # The interpreter has nothing to compile, so there it is enough to note each variant.
        skipping = nullcontext() if self.device.type == "cuda" else divert(Launch.variant)
        with skipping, self.counting():
            yield
