"""The one way for a layer that is called without a `Context` to see its step.

A model file calls `self.mlp(x)` or `self.o_proj(x)` with a tensor alone, and so does every plugin. Yet with
data-parallel attention an MLP must know how many tokens the other groups have, and a linear layer with adapters which
micro-batch it is in. So `Decoder.run_layers` binds its `Step` here while its layers run, and nothing else does. The
step is immutable, and each thread has its own binding.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from tritium.batch.tables import Step

_step: ContextVar[Step | None] = ContextVar("running_step", default=None)


@contextmanager
def running(step: Step) -> Iterator[None]:
    """Make `step` the one that `running_step` returns."""
    token = _step.set(step)
    try:
        yield
    finally:
        _step.reset(token)


def running_step() -> Step | None:
    """Return the step whose layers this thread is running.

    The answer is None outside a model's layers, and in compiled layers. Those serve only what graphs can hold: a step
    in one micro-batch, with all attention groups padded to one size. So None means such a step.
    """
    return None if torch.compiler.is_compiling() else _step.get()
