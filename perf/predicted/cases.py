"""The cases of `bench predicted`, with the times that other engines take on them.

Each published time is the best of SGLang, vLLM and TensorRT-LLM on one H100 SXM, in microseconds. NVIDIA measured them,
and published them in the package aiconfigurator-core 0.12.0, under the Apache License 2.0.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from tritium.kernels.linear.quantised import Form
from tritium.models.weights.quantised_matrix import FP8Activations

DEVICE_NAME = "NVIDIA H100 80GB HBM3"  # what an H100 SXM calls itself, and so what its tuning tables are filed under
EXPERT_LOAD = "power_law_1.01"
PAGE_SIZE = 16
_K = 1024


class WeightFormat(NamedTuple):
    """How a loaded checkpoint's weights are held."""

    form: Form | None = None  # None is bfloat16
    scale_dtype: torch.dtype = torch.bfloat16
    activations: FP8Activations | None = None


class Gemm(NamedTuple):
    """One linear layer."""

    weights: WeightFormat
    num_tokens: int
    num_inputs: int = 12288
    num_outputs: int = 4096


class Attention(NamedTuple):
    """One call of paged attention, with Llama 3 8B's heads."""

    seq_lens: tuple[int, ...]
    is_prefill: bool = False  # every token is a query; otherwise only each request's last
    fp8_cache: bool = False
    num_heads: int = 32
    num_kv_heads: int = 8
    head_dim: int = 128


class LatentDecode(NamedTuple):
    """One call of DeepSeek V3's latent attention, with one query for each request."""

    seq_lens: tuple[int, ...]
    num_heads: int
    entry_width: int = 576
    value_width: int = 512


class Mixture(NamedTuple):
    """One mixture of experts, from the router's logits to the weighted sum. The sizes are Qwen3-30B-A3B's."""

    weights: WeightFormat
    num_tokens: int
    num_experts: int = 128
    top_k: int = 8
    hidden_size: int = 2048
    expert_width: int = 768
    clamp: tuple[float, float] | None = None  # the limit and alpha of GPT-OSS's gate


class Step(NamedTuple):
    """One whole step of a model in bfloat16, from its token ids to its sampled tokens."""

    model: str
    seq_lens: tuple[int, ...]
    is_prefill: bool = False
    is_deterministic: bool = False


Subject = Gemm | Attention | LatentDecode | Mixture | Step


class Case(NamedTuple):
    """One thing to predict, and what to compare its time with."""

    family: str
    name: str
    description: str
    subject: Subject
    published_us: float | None = None
    shows_roofline: bool = False  # it has the metric `vs_roofline`
    even_subject: Subject | None = None  # an even batch with as many keys, for the metric `vs_even`
    fastest_subject: Subject | None = None  # the same step without deterministic inference, for `vs_fastest`

    @property
    def prefix(self) -> str:
        """What the names of the case's metrics start with."""
        return f"{self.family}.{self.name}"

    @property
    def metric_names(self) -> list[str]:
        has_ratio = {
            "published": self.published_us,
            "roofline": self.shows_roofline,
            "even": self.even_subject,
            "fastest": self.fastest_subject,
        }
        ratios = [f"{self.prefix}.vs_{name}" for name in has_ratio if has_ratio[name]]
        return [f"{self.prefix}.predicted_us", *ratios]


_FORMATS = {
    "bf16": WeightFormat(),
    "fp8": WeightFormat(Form("fp8"), torch.float32, FP8Activations("token")),
    "fp8_block": WeightFormat(Form("fp8", 128), torch.float32, FP8Activations("block")),
    "int4": WeightFormat(Form("int4", 128, has_zeros=True)),
    "mxfp4": WeightFormat(Form("fp4", 32)),
}

# By format, then by the number of tokens.
_GEMM_US = {
    "bf16": {1: 37.3, 64: 40.1, 256: 52.4, 8192: 1005},
    "fp8": {1: 25.7, 64: 26.5, 256: 37.4, 8192: 707},
    "fp8_block": {1: 25.3, 64: 24.1, 256: 31.9, 8192: 659},
}
_MOE_US = {
    "bf16": {1: 41.7, 64: 384, 8192: 1514},
    "fp8_block": {1: 28.2, 64: 218, 8192: 1372},
    "int4": {1: 27.3, 64: 148, 8192: 2837},
    "mxfp4": {1: 62.7, 64: 530, 8192: 3968},
}
# By the number of requests and their length in units of 1,024 tokens.
_DECODE_US = {(1, 1): 11.7, (1, 32): 57.0, (64, 4): 354, (256, 1): 364}
_FP8_DECODE_US = {(1, 1): 8.4, (1, 32): 35.2, (64, 4): 183, (256, 1): 188}
# By the prompt's length in units of 1,024 tokens.
_PREFILL_US = {1: 29.4, 8: 912, 16: 3310}
# By the number of heads.
_LATENT_DECODE_US = {128: 139, 16: 119}

_STEP_MODELS = {"llama_8b": ("llama-3.1-8b", "Llama-3.1-8B"), "qwen3_30b": ("qwen3-30b-a3b", "Qwen3-30B-A3B")}


def all_cases() -> list[Case]:
    """Return every case, in the order of the table in docs/performance.md."""
    return [*_gemm_cases(), *_attention_cases(), *_moe_cases(), *_latent_cases(), *_step_cases()]


def _token_case(family: str, subject: Gemm | Mixture, published_us: float | None = None) -> Case:
    num_tokens = subject.num_tokens
    description = "1 token" if num_tokens == 1 else f"{num_tokens:,} tokens"
    return Case(family, f"tokens_{num_tokens}", description, subject, published_us)


def _gemm_cases() -> Iterator[Case]:
    for format_name, times in _GEMM_US.items():
        for num_tokens, published_us in times.items():
            yield _token_case(f"gemm.{format_name}", Gemm(_FORMATS[format_name], num_tokens), published_us)
    for num_tokens in (1, 16, 64, 256, 8192):
        yield _token_case("gemm.int4", Gemm(_FORMATS["int4"], num_tokens))._replace(shows_roofline=True)


def _attention_cases() -> Iterator[Case]:
    """Yield decode with each kind of cache, then the uneven batch, then prefill."""
    for fp8_cache, times in ((False, _DECODE_US), (True, _FP8_DECODE_US)):
        for (num_requests, length), published_us in times.items():
            name = f"{num_requests}x{length}k"
            description = f"{num_requests} x {length}k"
            if fp8_cache:
                name = f"fp8_{name}"
                description += ", FP8 cache"
            subject = Attention((length * _K,) * num_requests, fp8_cache=fp8_cache)
            yield Case("attention.decode", name, description, subject, published_us)

    uneven_lens = (_K,) * 63 + (64 * _K,)
    even_lens = (sum(uneven_lens) // len(uneven_lens),) * len(uneven_lens)
    uneven = Attention(uneven_lens)
    yield Case("attention.decode", "uneven", "63 x 1k and 1 x 64k", uneven, even_subject=Attention(even_lens))

    for length, published_us in _PREFILL_US.items():
        subject = Attention((length * _K,), is_prefill=True)
        yield Case("attention.prefill", f"{length}k", f"{length}k", subject, published_us)


def _moe_cases() -> Iterator[Case]:
    for format_name, times in _MOE_US.items():
        for num_tokens, published_us in times.items():
            subject = Mixture(_FORMATS[format_name], num_tokens)
            if format_name == "mxfp4":  # GPT-OSS-120B
                subject = subject._replace(top_k=4, hidden_size=2880, expert_width=2880, clamp=(7.0, 1.702))
            yield _token_case(f"moe.{format_name}", subject, published_us)


def _latent_cases() -> Iterator[Case]:
    for num_heads, published_us in _LATENT_DECODE_US.items():
        subject = LatentDecode((4 * _K,) * 64, num_heads)
        yield Case("mla.decode", f"heads_{num_heads}", f"64 x 4k, {num_heads} heads", subject, published_us)


def _step_cases() -> Iterator[Case]:
    """Yield the steps of two large models, then those that stand for the engine benchmark's other aims."""

    def step_case(name: str, description: str, step: Step) -> Case:
        return Case("step", name, description, step, shows_roofline=True)

    for name, (model, title) in _STEP_MODELS.items():
        for num_requests in (1, 64):
            subject = Step(model, (_K,) * num_requests)
            yield step_case(f"{name}_batch_{num_requests}", f"{title}, decode {num_requests} x 1k", subject)
        yield step_case(f"{name}_prefill_8k", f"{title}, prefill 8k", Step(model, (8 * _K,), is_prefill=True))

    yield step_case("llama_1b_short", "Llama-3.2-1B, decode 1 x 96", Step("llama-3.2-1b", (96,)))
    offline_lens = tuple(range(200, 1480, 5))  # about those of the workload `offline`, halfway through
    yield step_case("qwen3_600m_offline", "Qwen3-0.6B, decode 256 x 200 to 1,475", Step("qwen3-0.6b", offline_lens))
    yield step_case("qwen3_8b_offline", "Qwen3-8B, decode 256 x 200 to 1,475", Step("qwen3-8b", offline_lens))

    fastest = Step("llama-3.1-8b", (_K,) * 64)
    description = "Llama-3.1-8B, decode 64 x 1k, deterministic"
    deterministic = fastest._replace(is_deterministic=True)
    yield Case("step", "llama_8b_deterministic", description, deterministic, fastest_subject=fastest)
