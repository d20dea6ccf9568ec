"""Inductor, torch.compile's code generator, with the settings that serving needs.

On a GPU it writes Triton, which a CUDA graph captures like any launch. On a CPU it writes C++, whose calls are added
to a native graph here.
"""

import inspect
from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType
from typing import Any, cast

import torch
from torch import Tensor

from tritium.compiler.native_graphs import generated_buffer, run_generated_kernel
from tritium.kernels.native.library import GRAPH_TOKENS
from tritium.kernels.runtime.registry import bindings

Compiled = Callable[..., Any]

_SETTINGS = {
    # No kernel is chosen by timing. Tensor-parallel ranks then sum in the same order, and route tokens alike.
    "deterministic": True,
    "triton.autotune_pointwise": False,
    # Neither are there templates for matrix products, which on a CPU are right only with their own number of threads.
    "max_autotune": False,
    "max_autotune_gemm": False,
    # A fused kernel rounds where the eager code does, so pages of the KV cache mean the same either way.
    "emulate_precision_casts": True,
    # A norm stays one launch, however few tokens the first step has.
    "split_reductions": False,
    # The generated code is then one function, which is what `_recordable` takes.
    "graph_partition": False,
}


def inductor(graph: Any, inputs: Any) -> Compiled:
    """Compile a graph that Dynamo has traced. Inductor's caches on disk keep the result for later starts."""
    from torch._functorch import config as autograd_config
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    if any(isinstance(value, Tensor) and value.is_cuda for value in inputs):
        return cast(Compiled, compile_fx(graph, inputs, config_patches=_SETTINGS))

    def compile_recordably(*args: Any, **kwargs: Any) -> Any:
        code: Any = compile_fx_inner(*args, **kwargs)
        if hasattr(code, "current_callable"):  # a graph that computes nothing has no generated code
            code.current_callable = _recordable(code.current_callable, fits_any_decode_size(inputs))
        return code

    # A hit in this outer cache would pass `compile_recordably` over. The cache of generated code lies within it.
    with autograd_config.patch(enable_autograd_cache=False):
        return cast(Compiled, compile_fx(graph, inputs, compile_recordably, _SETTINGS))


def fits_any_decode_size(inputs: Any) -> bool:
    """Return whether a graph that has been compiled for these inputs is right for 2 to `GRAPH_TOKENS` tokens.

    Only then may one step's launches serve another size. Each assumption of the compiler about a size is a *guard*. In
    a decode step, the sizes that vary are the number of tokens, and one more than that.
    """
    sizes = [value for value in inputs if isinstance(value, torch.SymInt)]
    if not sizes:
        return False
    shapes = sizes[0].node.shape_env
    traced = shapes.backed_var_to_val if hasattr(shapes, "backed_var_to_val") else shapes.var_to_val
    traced_tokens = min(size.node.hint for size in sizes)
    for num_tokens in range(2, GRAPH_TOKENS + 1):
        values = {symbol: value + num_tokens - traced_tokens for symbol, value in traced.items()}
        if not all(guard.expr.xreplace(values) for guard in shapes.guards):
            return False
    return True


def _recordable(call: Any, fits_any_size: bool) -> Callable[[list[Any]], Any]:
    """Return a version of Inductor's generated function that a native graph can record.

    That function allocates buffers, and calls its C++ kernels and tritium's ops, through global names. In the copy that
    is returned, those names lead to the pools of buffers, to any recorder, and straight to the ops' bindings.
    """
    names = call.__globals__ | {
        "empty_strided_cpu": generated_buffer,
        "torch": _Patched(torch, ops=_Patched(torch.ops, tritium=_DirectOps())),
    }
    for name, value in call.__globals__.items():
        if inspect.isbuiltin(value) and value.__name__ == "kernel":
            names[name] = partial(run_generated_kernel, value, fits_any_size)
    function = FunctionType(call.__code__, names)
    return MethodType(function, call.__self__) if inspect.ismethod(call) else function


class _Patched:
    """Stands for a module, with some of its attributes replaced."""

    def __init__(self, module: Any, **replacements: Any) -> None:
        self._module = module
        vars(self).update(replacements)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class _DirectOps:
    """Stands for `torch.ops.tritium`, without torch's dispatcher, which takes longer than a small kernel does."""

    def __getattr__(self, op_name: str) -> "_DirectOps":
        return self

    def default(self, *args: Any) -> Any:
        """Call any of the ops. Its last argument names the binding."""
        return bindings[args[-1]](*args[:-1])
