"""Which measurements the constants are fitted on, and which are held out to report the error.

A held-out row is chosen before its error is seen. Once rows have led to a change of the model, they no longer test it:
replace them with shapes that nobody has looked at.
"""

from dataclasses import dataclass
from itertools import product

SGLANG_EXPERTS = "SGLang experts"
VLLM_EXPERTS = "vLLM experts"
PREFILL = "SGLang prefill attention"
DECODE = "SGLang decode attention"
DELTA_RULE = "SGLang gated delta rule"
CUBLAS = "cuBLAS"


@dataclass(frozen=True)
class Experts:
    """One rank's share of a layer of gated experts, without expert parallelism."""

    dtype: str  # "bfloat16" or "fp8_block"
    hidden_size: int
    width: int  # of one expert, before it is split over `tp_size` ranks
    top_k: int
    num_experts: int
    tp_size: int
    num_tokens: int
    load: str  # "balanced" or "power_law_1.01"


@dataclass(frozen=True)
class Attention:
    """A batch of equally long sequences. Heads of 256 have a sliding window; heads of 512 have none."""

    dtype: str  # "bfloat16" or "fp8": the KV cache's, and in a prefill the queries' too
    num_heads: int
    num_kv_heads: int
    head_size: int
    batch_size: int
    length: int


@dataclass(frozen=True)
class DeltaRule:
    """One decode step of a gated delta rule with heads of 128."""

    num_key_heads: int
    num_value_heads: int
    batch_size: int


@dataclass(frozen=True)
class Matmul:
    """A bfloat16 linear layer."""

    num_tokens: int
    num_outputs: int
    num_inputs: int


@dataclass(frozen=True)
class Case:
    """A peer's kernel at one shape."""

    source: str
    shape: Experts | Attention | DeltaRule | Matmul

    @property
    def label(self) -> str:
        return " ".join(str(value) for value in (self.source, *vars(self.shape).values()))


# A layer is (dtype, hidden size, expert width, top-k, experts, tp_size). No model is on both sides.
# Each side has layers for which the peers ship tuned configurations, and layers that get their defaults.
_FIT_LAYERS = (
    ("bfloat16", 4096, 1536, 8, 128, 4),
    ("bfloat16", 4096, 1536, 8, 128, 1),
    ("bfloat16", 4096, 14336, 2, 8, 2),
    ("bfloat16", 4096, 14336, 2, 8, 1),
    ("bfloat16", 4096, 1024, 10, 512, 8),
    ("bfloat16", 6144, 2560, 8, 160, 4),
    ("bfloat16", 2048, 512, 8, 256, 1),
    ("fp8_block", 4096, 1536, 8, 128, 4),
    ("fp8_block", 4096, 14336, 2, 8, 1),
    ("fp8_block", 6144, 2560, 8, 160, 4),
    ("fp8_block", 2048, 512, 8, 256, 1),
)
_HELD_OUT_LAYERS = (
    ("bfloat16", 2048, 768, 8, 128, 1),
    ("bfloat16", 6144, 16384, 2, 8, 4),
    ("bfloat16", 3072, 1024, 8, 256, 2),
    ("bfloat16", 6144, 2048, 8, 256, 8),
    ("fp8_block", 2048, 768, 8, 128, 1),
    ("fp8_block", 3072, 1536, 8, 256, 4),
    ("fp8_block", 7168, 2048, 8, 256, 8),
    ("fp8_block", 6144, 2048, 8, 256, 2),
)
_FIT_TOKENS = (1, 16, 96, 512, 2048, 8192)
_HELD_OUT_TOKENS = (1, 4, 64, 256, 1024, 8192)
_LOADS = ("balanced", "power_law_1.01")

# Heads are (dtype, query heads, KV heads, head size), and a batch is (sequences, tokens in each).
_FIT_PREFILL_HEADS = (("bfloat16", 2, 1, 256), ("bfloat16", 8, 4, 256), ("bfloat16", 8, 1, 512), ("fp8", 8, 4, 256))
_FIT_PREFILL_BATCHES = ((1, 16), (1, 256), (1, 1024), (1, 4096), (4, 2048), (16, 512), (64, 128), (1, 12288))
_HELD_OUT_PREFILL_HEADS = (
    ("bfloat16", 4, 2, 256),
    ("bfloat16", 16, 8, 256),
    ("bfloat16", 16, 2, 512),
    ("fp8", 16, 8, 256),
)
_HELD_OUT_PREFILL_BATCHES = ((1, 64), (1, 512), (1, 2048), (1, 8192), (2, 3072), (8, 1024), (32, 256))
_DECODE_HEADS = (
    ("bfloat16", 1, 1, 512),
    ("bfloat16", 2, 1, 256),
    ("bfloat16", 8, 4, 256),
    ("bfloat16", 8, 1, 512),
    ("fp8", 8, 4, 256),
    ("fp8", 8, 1, 512),
)
_DECODE_BATCHES = ((1, 2048), (2, 16384), (4, 512), (16, 8192), (128, 2048), (512, 256))

_DELTA_RULE_HEADS = ((4, 8), (16, 32), (16, 64))
_DELTA_RULE_BATCHES = (1, 4, 16, 64, 256, 512)

_FIT_WIDTHS = (512, 1536, 3072, 5120, 8192, 16384)
_HELD_OUT_WIDTHS = (1024, 2048, 4096, 7168, 12288)
_MATMUL_TOKENS = (1, 16, 64, 128, 256, 512, 1024, 2048, 8192)


def fit_cases() -> list[Case]:
    """Return the cases that the constants, and the model's structure, may be fitted to."""
    return [
        *_expert_cases(SGLANG_EXPERTS, _FIT_LAYERS, _FIT_TOKENS),
        *_attention_cases(PREFILL, _FIT_PREFILL_HEADS, _FIT_PREFILL_BATCHES),
        *_matmul_cases(_FIT_WIDTHS),
    ]


def held_out_cases() -> list[Case]:
    """Return the cases that only report the error: other shapes of the fitted kernels, and other kernels."""
    delta_rules = product(_DELTA_RULE_HEADS, _DELTA_RULE_BATCHES)
    return [
        *_expert_cases(SGLANG_EXPERTS, _HELD_OUT_LAYERS, _HELD_OUT_TOKENS),
        *_attention_cases(PREFILL, _HELD_OUT_PREFILL_HEADS, _HELD_OUT_PREFILL_BATCHES),
        *_expert_cases(VLLM_EXPERTS, _HELD_OUT_LAYERS, _HELD_OUT_TOKENS),
        *_attention_cases(DECODE, _DECODE_HEADS, _DECODE_BATCHES),
        *(Case(DELTA_RULE, DeltaRule(*heads, batch_size)) for heads, batch_size in delta_rules),
        *_matmul_cases(_HELD_OUT_WIDTHS),
    ]


def _expert_cases(
    source: str, layers: tuple[tuple[str, int, int, int, int, int], ...], token_counts: tuple[int, ...]
) -> list[Case]:
    """Return each layer at each token count. The two loads alternate like a chessboard's colours."""
    cases = []
    for row, layer in enumerate(layers):
        for column, num_tokens in enumerate(token_counts):
            load = _LOADS[(row + column) % 2]
            cases.append(Case(source, Experts(*layer, num_tokens, load)))
    return cases


def _attention_cases(
    source: str, head_layouts: tuple[tuple[str, int, int, int], ...], batches: tuple[tuple[int, int], ...]
) -> list[Case]:
    return [Case(source, Attention(*heads, *batch)) for heads, batch in product(head_layouts, batches)]


def _matmul_cases(widths: tuple[int, ...]) -> list[Case]:
    return [Case(CUBLAS, Matmul(*sizes)) for sizes in product(_MATMUL_TOKENS, widths, widths)]
