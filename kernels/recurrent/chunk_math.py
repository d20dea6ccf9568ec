"""The arithmetic that the Triton kernels of the recurrence share."""

from tritium.kernels.recurrent.op import L2_NORM_EPS
from tritium.kernels.runtime.language import jit, tl

NORM_EPS = tl.constexpr(L2_NORM_EPS)


@jit()
def time_step(x: tl.tensor, min_dt: tl.tensor, max_dt: tl.tensor) -> tl.tensor:
    """Return softplus(x), clamped to the two limits."""
    # softplus(x) is max(x, 0) + log(1 + z), with z = exp(-|x|).
    z = tl.exp(-tl.abs(x))
    # 1 + z would lose the digits of a short step, so there a series takes over.
    is_small = z < 0.02
    series = z * (1 - z * (0.5 - z * (1 / 3 - z / 4)))
    log1p_z = tl.where(is_small, series, tl.log(1 + z))
    softplus = tl.maximum(x, 0.0) + log1p_z
    return tl.minimum(tl.maximum(softplus, min_dt), max_dt)


@jit()
def invert_unit_lower(lower: tl.tensor, CHUNK: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """Return the inverse of the identity plus `lower` [CHUNK, CHUNK], which is strictly lower triangular.

    Each round joins the inverses of neighbouring diagonal blocks. Unlike a series of powers, this stays accurate when
    keys repeat.
    """
    indices = tl.arange(0, CHUNK)
    # A cell lies in a diagonal block of size n, a power of two, if this is below n.
    index_xor = indices[:, None] ^ indices[None, :]
    inverse = tl.where(index_xor == 0, 1.0, tl.where(index_xor == 1, -lower, 0.0))
    block_size = tl.full([], 2, tl.int32)
    while block_size < CHUNK:
        off_diagonal = tl.where((index_xor >= block_size) & (index_xor < 2 * block_size), -lower, 0.0)
        left = tl.dot(inverse, off_diagonal, input_precision=PRECISION)
        inverse = tl.dot(left, inverse, inverse, input_precision=PRECISION)
        block_size *= 2
    return inverse
