"""The formats of quantised checkpoints. A weight's tensors become one `Stored`, under its usual name."""

import re
from collections.abc import Callable, Iterable, Iterator
from math import prod

import torch
from torch import Tensor

from tritium.errors import InputError
from tritium.kernels.linear.quantised import split_bytes
from tritium.kernels.runtime.language import cdiv
from tritium.models.loading.checkpoint import reading
from tritium.models.loading.kv_scales import is_kv_scale
from tritium.models.loading.quantised.matrix import Matrix
from tritium.models.loading.quantised.schemes import Scheme
from tritium.models.loading.stored import Stored

# These are for quantising activations, which keep their own types here. The cache's scales are among the matches.
_UNUSED = re.compile(r"[._]((input|output|activation|[qkv]|kv|prob)_(scale|zero_point)|input_scale_ub)$")
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of eight outputs, where each lies in its word
Read = Callable[[str], Tensor]


def joined(scheme: Scheme, tensors: Iterable[Stored]) -> list[Stored]:
    """All tensors, with those of each quantised weight as one."""
    left = {each.name: each for each in tensors if is_kv_scale(each.name) or not _UNUSED.search(each.name)}
    weights = [weight for name in list(left) if name in left for weight in _weight(scheme, name, left)]
    return [*left.values(), *weights]


def _weight(scheme: Scheme, name: str, left: dict[str, Stored]) -> Iterator[Stored]:
    """If `name` holds codes, takes that weight's tensors out of `left`."""
    module, _, leaf = name.rpartition(".")
    own, parts = left[name], {"codes": name}
    if leaf == "qweight" and scheme.method in ("awq", "gptq") and len(own.shape) == 2:
        parts |= {"scales": f"{module}.scales", "zeros": f"{module}.qzeros", "groups": f"{module}.g_idx"}
        name, decode = f"{module}.weight", _awq if scheme.method == "awq" else _gptq
    elif name.endswith("_blocks") and len(own.shape) == 4:
        name, decode = name.removesuffix("_blocks"), _scaled
        parts["scales"] = f"{name}_scales"
    elif (name.endswith("_packed") or own.dtype in ("F8_E4M3", "F8_E5M2", "I8")) and len(own.shape) in (2, 3):
        name, decode = name.removesuffix("_packed"), _scaled
        names = f"{name}_scale_inv", f"{name}_scale", f"{module}.scale"
        parts["scales"] = next((each for each in names if each in left), names[1])
        parts |= {"zeros": f"{name}_zero_point", "groups": f"{name}_g_idx", "shape": f"{name}_shape"}
    else:
        return
    if own.dtype == "F8_E5M2":
        raise InputError(f"tensor {own.name} is E5M2; FP8 weights must be E4M3")
    for part in "scales", *(["zeros"] if decode is not _scaled else ["shape"] * (own.dtype == "I32")):
        if parts[part] not in left:
            raise InputError(f"the quantised tensor {own.name} lacks its {parts[part]}")
    found = {part: left.pop(each) for part, each in parts.items() if each in left}
    with reading(f"the quantised tensor {own.name}"):
        shape = _shape(scheme, found)

    def matrix(expert: int | None, device: torch.device) -> Matrix:
        def read(part: str) -> Tensor:
            if expert is None or len(found[part].shape) < 1:
                return found[part].raw().to(device)
            return found[part].raw((slice(expert, expert + 1),))[0].to(device)

        with reading(f"the quantised tensor {own.name}"):
            return _checked(decode(scheme, read, found, shape[-2:]), shape[-2:])

    groups = found["scales"].shape[:1] if decode is not _scaled else found["scales"].shape[len(shape) - 1 :][-1:]
    group = cdiv(shape[-1], groups[0]) if groups and groups[0] > 1 else 0
    form = own.dtype, prod(shape) // prod(own.shape), group, found["scales"].dtype, "zeros" in found
    is_transposed = len(own.shape) == 4  # as GPT-OSS has its experts when they are not quantised
    stored_shape = (shape[0], shape[2], shape[1]) if is_transposed else shape
    yield Stored(name, stored_shape, dtype=str(form), matrix=matrix, transposed=is_transposed)


def _is_fp4(scheme: Scheme, codes: Stored) -> bool:
    return codes.dtype == "U8" or (codes.dtype == "I8" and scheme.method == "fp8")


def _shape(scheme: Scheme, found: dict[str, Stored]) -> tuple[int, ...]:
    """[..., outputs, inputs]."""
    codes = found["codes"]
    if scheme.method == "awq":
        return 8 * codes.shape[1], codes.shape[0]
    if scheme.method == "gptq":
        return codes.shape[1], codes.shape[0] * found["scales"].shape[1] // found["zeros"].shape[1]
    if codes.dtype == "I32":
        return *codes.shape[:-1], int(found["shape"].raw().flatten()[-1])
    if len(codes.shape) == 4:
        return *codes.shape[:2], 2 * codes.shape[2] * codes.shape[3]
    return *codes.shape[:-1], codes.shape[-1] << _is_fp4(scheme, codes)


def _unpacked(words: Tensor, bits: int) -> Tensor:
    """Along the last axis, from each word's low end."""
    octets = words.contiguous().view(torch.uint8)
    return split_bytes(octets) if bits == 4 else octets


def _integers(codes: Tensor, zeros: Tensor | None, bits: int) -> tuple[str, Tensor, Tensor | None]:
    """From unsigned codes and zeros, as all packed formats have them."""
    if zeros is not None and bool((zeros == 1 << bits - 1).all()):
        zeros = None
    if bits == 8:
        codes, zeros = codes ^ 128, None if zeros is None else zeros ^ 128
    return f"int{bits}", codes, None if zeros is None else zeros.view(torch.int8)


def _awq(scheme: Scheme, read: Read, found: dict[str, Stored], shape: tuple[int, ...]) -> Matrix:
    codes, zeros = (
        _unpacked(read(part), 4).unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1).t() for part in ("codes", "zeros")
    )
    scales = read("scales").t()
    return Matrix("int4", codes, scales, zeros.view(torch.int8), _span(scheme, 1, shape[1], scales.shape[1]))


def _gptq(scheme: Scheme, read: Read, found: dict[str, Stored], shape: tuple[int, ...]) -> Matrix:
    bits, scales = 32 * found["codes"].shape[0] // shape[1], read("scales").t()
    # The first format subtracts one from each zero of a whole word, so a zero of 0 borrows from its neighbour.
    zeros = _unpacked(read("zeros") + scheme.offset * (0x11111111 if bits == 4 else 0x01010101), bits).t()
    kind, codes, points = _integers(_unpacked(read("codes").t(), bits), zeros, bits)
    points = zeros.view(torch.int8) if bits == 4 and scheme.dense and scheme.dense.has_zeros else points
    matrix = Matrix(kind, codes, scales, points, _span(scheme, 1, shape[1], scales.shape[1]))
    return _sorted(matrix, read("groups")) if "groups" in found else matrix


def _scaled(scheme: Scheme, read: Read, found: dict[str, Stored], shape: tuple[int, ...]) -> Matrix:
    """Codes along the inputs, and a scale for each block."""
    (outputs, inputs), codes, scales = shape, read("codes").flatten(1), read("scales")
    zeros = read("zeros") if "zeros" in found else None
    if scales.element_size() == 1:
        if scales.dtype not in (torch.uint8, torch.float8_e8m0fnu):
            raise InputError(f"tensor {found['scales'].name} is {scales.dtype}, as in NVFP4, which is not supported")
        scales = scales.view(torch.float8_e8m0fnu).to(torch.bfloat16)
    scales = scales if scales.ndim == 2 else scales.reshape(-1, 1)
    if codes.dtype == torch.int32:
        bits = 4 if codes.shape[1] == cdiv(inputs, 8) else 8
        if zeros is not None:
            is_packed = zeros.dtype == torch.int32
            zeros = (
                _unpacked(zeros.t(), bits).t()[: len(scales)] if is_packed else (zeros.int() + (1 << bits - 1)).byte()
            )
        kind, codes, zeros = _integers(_unpacked(codes, bits)[:, :inputs], zeros, bits)
    elif codes.dtype == torch.int8 and not _is_fp4(scheme, found["codes"]):
        kind, codes, zeros = "int8", codes.view(torch.uint8), zeros if zeros is not None and zeros.any() else None
    else:
        if zeros is not None and zeros.float().any():
            raise InputError(f"tensor {found['zeros'].name} gives floating-point codes a zero, which is not supported")
        kind, codes, zeros = "fp4" if _is_fp4(scheme, found["codes"]) else "fp8", codes.view(torch.uint8), None
        codes = split_bytes(codes) if kind == "fp4" else codes
    rows = torch.arange(outputs, device=codes.device) // (_span(scheme, 0, outputs, len(scales)) or outputs)
    zeros = None if zeros is None else zeros.to(torch.int8).reshape(scales.shape)[rows]
    group = 32 if kind == "fp4" and inputs > 32 else _span(scheme, 1, inputs, scales.shape[1])
    matrix = Matrix(kind, codes, scales[rows], zeros, group)
    return _sorted(matrix, read("groups")) if "groups" in found else matrix


def _span(scheme: Scheme, axis: int, size: int, count: int) -> int:
    """How many of `size` rows or columns share each of `count` scales. 0 is all."""
    declared = [block[axis] for block in scheme.blocks if block[axis]]
    for span in (*declared, max(size // count, 1)) if count > 1 else ():
        if cdiv(size, span) == count and (span in declared or size % count == 0):
            return span
    if count > 1:
        raise ValueError(f"{count} scales do not fit {size} {('rows', 'columns')[axis]}")
    return 0


def _sorted(matrix: Matrix, groups: Tensor) -> Matrix:
    """`groups` has each input's group, or is unset at -1. Columns are sorted by it."""
    usual = torch.arange(inputs := matrix.codes.shape[1], device=groups.device) // (matrix.group or inputs)
    if bool((groups == -1).all()) or torch.equal(groups.long(), usual):
        return matrix
    found, order = groups.long().sort(stable=True)
    if not torch.equal(found, usual):
        raise ValueError("its g_idx does not give each group as many inputs")
    return matrix._replace(codes=matrix.codes[:, order], order=order.int())


def _checked(matrix: Matrix, shape: tuple[int, ...]) -> Matrix:
    """The kernels trust these sizes, and have no code for NaN."""
    scales = shape[0], matrix.form.groups(shape[1])
    if matrix.codes.shape != shape or any(each is not None and each.shape != scales for each in matrix[2:4]):
        raise ValueError(f"its codes, scales and zeros do not fit a weight of shape {list(shape)}")
    if matrix.scales.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise ValueError(f"its scales are {matrix.scales.dtype}")
    if not matrix.scales.isfinite().all() or (matrix.kind == "fp8" and bool((matrix.codes & 127 == 127).any())):
        raise ValueError("it holds NaN or infinity")
    return matrix
