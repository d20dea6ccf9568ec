"""Values for the Triton kernels that Inductor generates. It launches them itself, past `JITFunction.run`."""

from functools import cache, wraps

import triton.language as tl
from triton.language.extra import libdevice

from tritium.compiler.fused_layers import FusedLayers
from tritium.kernels.runtime.launch import Launch


def _tanh(x):
    return 1 - 2 / (tl.exp(2 * x) + 1)


# The interpreter has no libdevice, so these changes give it the functions that layers commonly need.
LIBDEVICE = [
    (libdevice, name, lambda x, name=name: getattr(tl, name)(x))
    for name in ("cos", "erf", "exp", "exp2", "floor", "log", "rsqrt", "sin", "sqrt")
] + [(libdevice, "tanh", _tanh), (libdevice, "log1p", lambda x: tl.log(1 + x)), (libdevice, "isnan", lambda x: x != x)]


@cache
def _patch_inductor(announcing):
    from torch._inductor import config
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    # With either of these, this process would hold a kernel's binary without the source that the interpreter needs.
    config.compile_threads = 1
    config.use_static_cuda_launcher = False
    run = CachingAutotuner.run

    @wraps(run)
    def run_with_values(kernel, *args, **keywords):
        if not kernel.launchers:
            kernel.precompile()
        del kernel.launchers[1:]  # it would time the others, and times mean nothing here
        chosen = kernel.launchers[0].config
        values, grid = kernel._interpret_args_grid(args, chosen)
        with announcing(Launch(kernel.fn, grid, values, chosen.kwargs)):
            return run(kernel, *args, **keywords)

    CachingAutotuner.run = run_with_values


def install(announcing):
    """Inductor takes seconds to import, so it is patched only when an engine first compiles."""
    compile_graph = FusedLayers._compile

    @wraps(compile_graph)
    def patch_and_compile(*args):
        _patch_inductor(announcing)
        return compile_graph(*args)

    FusedLayers._compile = patch_and_compile
