"""Products with quantised weights and unquantised inputs, for dense layers and for experts."""

from tritium.kernels.linear.quantised.layout import (
    BITS,
    Form,
    PackedMatrix,
    dequantise,
    pack_nibbles,
    random_weight,
    split_bytes,
)
from tritium.kernels.linear.quantised.op import quantised_experts, quantised_linear

__all__ = [
    "BITS",
    "Form",
    "PackedMatrix",
    "dequantise",
    "pack_nibbles",
    "quantised_experts",
    "quantised_linear",
    "random_weight",
    "split_bytes",
]
