"""Regional compilation, which is torch.compile for one layer at a time: layers of a kind share their compiled code."""

import threading
from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from tritium.compiler.graphs import call_whole

# Each kind of layer compiles once for each form of step. Features add forms, and soon pass torch's limit of 8.
_MAX_VARIANTS = 128


def _call(layer: Any, carry: Any, context: Any, cache: Any) -> Any:
    """Run one layer. `carry` is the tuple of tensors that each layer hands to the next, such as the residual."""
    return layer(*carry, context, cache)


def _defers_writes(cache: Any) -> bool:
    """Return whether a layer's cache has a list to which it adds Python callbacks (see `CacheGroup.tentative`).

    Compiled code cannot return those, so a recurrent layer verifies drafts uncompiled.
    """
    return any(isinstance(part, list) or (isinstance(part, tuple) and _defers_writes(part)) for part in cache)


@cache
def _keep_the_fake_cuda_guard_alive() -> None:
    """Let a thread that never ends own the fake device guard of a CUDA build that finds no GPU.

    In torch 2.11 that guard serves the whole process, but is destroyed with the first thread that compiles. After an
    engine's shutdown, the next backward pass would crash.
    """
    if torch.version.cuda is None or torch.cuda.is_available():
        return
    is_set = threading.Event()

    def hold_guard() -> None:
        torch._C._ensureCUDADeviceGuardSet()
        is_set.set()
        threading.Event().wait()

    threading.Thread(target=hold_guard, name="tritium-device-guard", daemon=True).start()
    is_set.wait()


class CompiledLayers:
    """Runs a layer through compiled code. A graph break is an error."""

    def __init__(self, backend: str = "inductor") -> None:
        _keep_the_fake_cuda_guard_alive()
        self.compilations = 0
        self.backend = torch._dynamo.lookup_backend(backend)
        # Dynamo keeps compiled code, and its limit on recompiling, by code object, so each engine gets its own.
        function = FunctionType(_call.__code__.replace(), _call.__globals__)
        compiled = torch.compile(function, backend=self._compile, fullgraph=True, dynamic=False)
        self.compiled = torch._dynamo.config.patch(recompile_limit=_MAX_VARIANTS)(compiled)

    def __call__(self, layer: Any, carry: tuple[Tensor, ...], context: Any, cache: Any) -> tuple[Tensor, ...]:
        if _defers_writes(cache):
            return _call(layer, carry, context, cache)

        # `ahead` counts the later tokens of a token's media item. `others` has the contexts of a layer's other caches.
        per_token = [*carry, context.positions, context.input_ids, context.ahead]
        for cache_context in (context, *context.others):
            per_token += cache_context.cos_sin, cache_context.slots
        per_request = [context.rows, context.query_starts, context.seq_lens, context.encoder_lens]
        for tensor in per_token + per_request:
            if tensor is not None:
                torch._dynamo.maybe_mark_dynamic(tensor, 0)

        if context.tree is not None:
            torch._dynamo.maybe_mark_dynamic(context.tree, (0, 1))
        return call_whole(self.compiled, layer, carry, context, cache)

    def _compile(self, graph: Any, inputs: Any) -> Callable[..., Any]:
        """Count a compilation, and pass it to the real backend."""
        self.compilations += 1
        return self.backend(graph, inputs)
