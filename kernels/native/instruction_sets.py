"""The x86 instruction sets that the C++ kernels can be built for, and those that this processor has."""

from typing import NamedTuple

import torch

_AVX512_FLAGS = ("-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq")


class InstructionSet(NamedTuple):
    """The instructions that one build uses. Each set includes AVX2, FMA and F16C."""

    name: str
    lanes: int  # the float32 values in a vector
    has_vnni: bool = False  # products of bytes, summed in int32
    has_bf16: bool = False  # products of bfloat16, summed in float32
    # Whether the instructions beyond AVX2 are written out in portable C++, so that any processor can test them.
    is_emulated: bool = False

    def emulated(self) -> "InstructionSet":
        """Return the set that gives this one's results on plain AVX2."""
        return self._replace(name=f"emulated {self.name}", is_emulated=True)

    def flags(self) -> list[str]:
        """Return the compiler's flags: the macros that vectors.h reads, and the instructions that it may emit."""
        macros = {
            "LANES": self.lanes,
            "HAS_VNNI": self.has_vnni,
            "HAS_BF16": self.has_bf16,
            "EMULATED": self.is_emulated,
        }
        flags = [f"-D{name}={int(value)}" for name, value in macros.items()]
        if self.is_emulated:
            return [*flags, "-O1"]  # which changes no result, and builds faster
        if self.lanes == 16:
            flags += _AVX512_FLAGS
        if self.has_vnni:
            flags.append("-mavx512vnni" if self.lanes == 16 else "-mavxvnni")
        if self.has_bf16:
            flags.append("-mavx512bf16")
        return flags


AVX2 = InstructionSet("AVX2", 8)
AVX2_VNNI = InstructionSet("AVX2 VNNI", 8, has_vnni=True)
AVX512 = InstructionSet("AVX-512", 16)
AVX512_VNNI = InstructionSet("AVX-512 VNNI", 16, has_vnni=True)
AVX512_BF16 = InstructionSet("AVX-512 BF16", 16, has_vnni=True, has_bf16=True)

# What each set needs beyond its vector width, by the names of `torch.cpu.get_capabilities`. The best set is first.
_FEATURES = {
    AVX512_BF16: ("avx512_vnni", "avx512_bf16"),
    AVX512_VNNI: ("avx512_vnni",),
    AVX512: (),
    AVX2_VNNI: ("avx_vnni",),
    AVX2: (),
}
INSTRUCTION_SETS = tuple(_FEATURES)
# The widest vectors, by torch's name for the instructions that its own kernels use.
_WIDEST_LANES = {"AVX2": 8, "AVX512": 16}


def available_sets() -> list[InstructionSet]:
    """Return the sets that this processor can run, the best first. A processor without AVX2 has none."""
    widest_lanes = _WIDEST_LANES.get(torch.backends.cpu.get_cpu_capability(), 0)
    features = torch.cpu.get_capabilities()
    return [
        instructions
        for instructions, needed in _FEATURES.items()
        if instructions.lanes <= widest_lanes and all(features.get(name) for name in needed)
    ]


def has_amx() -> bool:
    """Return whether this processor has Intel's matrix unit for bfloat16, and the system lets this process use it."""
    is_present = AVX512_BF16 in available_sets() and torch.cpu.get_capabilities().get("amx_bf16")
    return bool(is_present and torch.backends.mkldnn.is_available() and torch.cpu._init_amx())


def preferred_sets() -> list[InstructionSet]:
    """Return the sets that are worth building for this processor, the fastest first."""
    # On AMD's cores `dot_pairs` has twice the rate of float32's FMA. On Intel's cores with AMX it has about half.
    has_slow_pairs = torch.cpu.get_capabilities().get("amx_bf16")
    return [instructions for instructions in available_sets() if not (instructions.has_bf16 and has_slow_pairs)]
