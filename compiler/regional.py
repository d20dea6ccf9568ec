"""Regional compilation, which is torch.compile for one layer at a time: layers of a kind share their compiled code."""

import threading
from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental import _config as shapes_config

from tritium.compiler.graphs import call_whole
from tritium.compiler.native_graphs import paused_recording, within_recording

Carry = tuple[Tensor, ...]  # the tensors that each layer hands to the next, such as the residual
Backend = Callable[[Any, Any], Callable[..., Any]]  # maps a traced graph and its example inputs to a function

# Each kind of layer compiles once for each form of step. Features add forms, and soon pass torch's limit of 8.
_MAX_VARIANTS = 128


def _call_if_compiled(layer: Any, carry: Carry, context: Any, cache: Any) -> Carry | None:
    """The function that Dynamo compiles. Where Dynamo has no code for a call, Python runs this, and gets None."""
    return layer(*carry, context, cache) if torch.compiler.is_dynamo_compiling() else None


def defers_writes(cache: Any) -> bool:
    """Return whether a layer's cache has a list to which it adds Python callbacks (see `CacheGroup.tentative`).

    Compiled code cannot return those, so a recurrent layer verifies drafts uncompiled.
    """
    return any(isinstance(part, list) or (isinstance(part, tuple) and defers_writes(part)) for part in cache)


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
    """Runs a layer through compiled code. A graph break is an error, which is what the gates want.

    An engine has `FusedLayers` instead, which runs such a layer as it is.
    """

    def __init__(self, backend: str | Backend) -> None:
        _keep_the_fake_cuda_guard_alive()
        self.compilations = 0
        self.backend = torch._dynamo.lookup_backend(backend)
        # Dynamo keeps compiled code, and its limit on recompiling, by code object, so each engine gets its own.
        self._function = FunctionType(_call_if_compiled.__code__.replace(), _call_if_compiled.__globals__)
        self._compiled = _with_settings(
            torch.compile(self._function, backend=self._compile, fullgraph=True, dynamic=False)
        )

    def __call__(self, layer: Any, carry: Carry, context: Any, cache: Any) -> Carry:
        return self._run_compiled(layer, carry, context, cache) or layer(*carry, context, cache)

    def stop_compiling(self) -> None:
        """From now on, run only code that has been compiled. A call that none of it fits runs uncompiled."""
        self._compiled = torch._dynamo.run(self._function)

    def _run_compiled(self, layer: Any, carry: Carry, context: Any, cache: Any) -> Carry | None:
        """Return the next carry, or None if there is no compiled code for this call and so nothing has run."""
        if defers_writes(cache):
            return None
        _mark_dynamic_axes(carry, context)
        with paused_recording():
            return call_whole(self._compiled, layer, carry, context, cache)

    def _compile(self, graph: Any, inputs: Any) -> Callable[..., Any]:
        """Count a compilation, and pass it to the real backend."""
        self.compilations += 1
        return within_recording(self.backend(graph, inputs))


def _with_settings(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Return a compiled layer call that runs under the settings with which Dynamo should trace it."""

    def call(layer: Any, carry: Carry, context: Any, cache: Any) -> Any:
        # Size-oblivious code that was traced for several requests serves one too. A step that is traced with a size of
        # 1 does without that: torch then specialises on the size, and Inductor fuses as well as for any other.
        is_oblivious = len(carry[0]) > 1 and (context is None or len(context.rows) > 1)
        with (
            torch._dynamo.config.patch(recompile_limit=_MAX_VARIANTS),
            shapes_config.patch(backed_size_oblivious=is_oblivious),  # type: ignore[attr-defined]
        ):
            return compiled(layer, carry, context, cache)

    return call


def _mark_dynamic_axes(carry: Carry, context: Any) -> None:
    """Tell Dynamo which axes count tokens or requests, so that one graph serves steps of all sizes."""
    for tensor in carry:
        if tensor is not None:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
    if context is None:  # the code before and after the layers has none
        return

    # `ahead` counts the later tokens of a token's media item. `others` has the contexts of a layer's other caches.
    per_token = [context.positions, context.input_ids, context.ahead]
    for cache_context in (context, *context.others):
        per_token += cache_context.cos_sin, cache_context.slots
    per_request = [context.rows, context.query_starts, context.seq_lens, context.encoder_lens]
    for tensor in per_token + per_request:
        if tensor is not None:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
    if context.tree is not None:
        torch._dynamo.maybe_mark_dynamic(context.tree, (0, 1))
