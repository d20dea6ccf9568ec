"""The pairs of features that cannot work together.

`REFUSED_PAIRS` is the only list of them. An engine refuses these pairs at start, docs/compatibility.md shows them, and
tests/engine/test_compatibility.py runs the other pairs.
"""

from collections.abc import Iterable, Mapping
from enum import Enum
from typing import NamedTuple

from tritium.errors import InputError


class Feature(Enum):
    """An option that is switched on, or a trait of the model. The value is its name in errors and in the docs."""

    TENSOR_PARALLEL = "tp_size"
    PIPELINE_PARALLEL = "pp_size"
    DATA_PARALLEL = "dp_size"
    EXPERT_PARALLEL = "ep_size"
    EXPERT_BALANCING = "enable_eplb"
    DP_ATTENTION = "enable_dp_attention"
    TWO_BATCH_OVERLAP = "enable_two_batch_overlap"
    PREFILL_CONTEXT_PARALLEL = "enable_prefill_cp"
    PD_MULTIPLEXING = "enable_pdmux"
    DISAGGREGATION = "disaggregation_mode"
    HIERARCHICAL_CACHE = "enable_hierarchical_cache"
    NO_RADIX_CACHE = "disable_radix_cache"
    KV_CANARY = "enable_kv_canary"
    FP8_CACHE = "kv_cache_dtype='fp8'"
    QUANTISATION = "quantization"
    LORA = "enable_lora"
    TORCH_COMPILE = "enable_torch_compile"
    DETERMINISTIC = "enable_deterministic_inference"
    FLASHINFER = "attention_backend='flashinfer'"
    TORCH_BACKEND = "a torch backend"
    SPECULATION = "speculative_algorithm"
    DRAFT_MODEL = "speculative_algorithm=STANDALONE"
    DRAFT_HEAD = "an EAGLE or NEXTN head"
    DRAFT_TREES = "speculative_eagle_topk above 1"
    RELAXED_ACCEPTANCE = "a speculative_accept_threshold below 1"

    FALLBACK = "a model that runs through transformers"
    ENCODER_DECODER = "an encoder-decoder"
    ENCODES_ONLY = "a model that only encodes"
    WHOLE_PROMPTS = "a model that reads prompts whole"  # without chunked prefill; see `Limits.whole_prompts`
    BIDIRECTIONAL = "tokens that attend to later ones"
    RECURRENT = "recurrent layers"
    SPARSE_ATTENTION = "sparse or compressed attention"


class RefusedPair(NamedTuple):
    """Two features, and the reason that they cannot work together."""

    first: Feature
    second: Feature
    reason: str


F = Feature
_HOST_LENGTHS = "FlashInfer plans each step on the host, and only the device knows how many draft tokens were accepted"
_KEYED_PAGES = "pages move by their keys in the prefix cache"

REFUSED_PAIRS = [
    RefusedPair(F.DETERMINISTIC, F.TORCH_COMPILE, "the order of a compiled kernel's sums varies with the shape"),
    RefusedPair(F.DETERMINISTIC, F.FLASHINFER, "the order of FlashInfer's sums depends on the batch"),
    RefusedPair(F.DETERMINISTIC, F.TORCH_BACKEND, "the order of torch's sums depends on the batch"),
    RefusedPair(F.DETERMINISTIC, F.FALLBACK, "the order of torch's sums depends on the batch"),
    RefusedPair(
        F.DETERMINISTIC, F.DRAFT_TREES, "a key's place in a tree, and so the order of a sum, follows the batch"
    ),
    RefusedPair(
        F.DETERMINISTIC, F.RELAXED_ACCEPTANCE, "the output depends on the drafts, whose length follows the batch"
    ),
    RefusedPair(F.DETERMINISTIC, F.RECURRENT, "the order of a recurrence's sums follows the prefill chunks"),
    RefusedPair(
        F.DETERMINISTIC, F.EXPERT_BALANCING, "a rank adds up its own experts, and which those are follows the load"
    ),
    RefusedPair(F.SPECULATION, F.FLASHINFER, _HOST_LENGTHS),
    RefusedPair(F.SPECULATION, F.ENCODES_ONLY, "there are no output tokens to draft"),
    RefusedPair(F.DRAFT_TREES, F.SPARSE_ATTENTION, "its cache takes only chains of drafts"),
    RefusedPair(F.DRAFT_HEAD, F.ENCODER_DECODER, "a head has no cross-attention to the encoder's output"),
    RefusedPair(F.DRAFT_MODEL, F.ENCODER_DECODER, "a request has one encoder's output, and the drafter needs its own"),
    RefusedPair(F.HIERARCHICAL_CACHE, F.NO_RADIX_CACHE, _KEYED_PAGES),
    RefusedPair(F.HIERARCHICAL_CACHE, F.WHOLE_PROMPTS, "such a model reuses no prefix"),
    RefusedPair(F.DISAGGREGATION, F.ENCODES_ONLY, "there is no decode to hand over"),
    RefusedPair(
        F.TWO_BATCH_OVERLAP, F.FLASHINFER, "FlashInfer plans a whole step on the host, and it is cut on the device"
    ),
    RefusedPair(F.TWO_BATCH_OVERLAP, F.BIDIRECTIONAL, "the first micro-batch runs before the second has its keys"),
    RefusedPair(F.TWO_BATCH_OVERLAP, F.RECURRENT, "no state is kept where a step is cut"),
    RefusedPair(
        F.PD_MULTIPLEXING,
        F.DP_ATTENTION,
        "all groups must run the same layers in a step, and each splits its own prefill",
    ),
    RefusedPair(F.EXPERT_BALANCING, F.FALLBACK, "transformers' routers do not count the tokens of each expert"),
]


def refused_pair(features: Iterable[Feature]) -> RefusedPair | None:
    """Return the first refused pair among these features, if there is one."""
    present = set(features)
    return next((pair for pair in REFUSED_PAIRS if {pair.first, pair.second} <= present), None)


def check_compatible(features: Iterable[Feature], spellings: Mapping[Feature, str] | None = None) -> None:
    """Raise `InputError` if two of these features cannot work together.

    `spellings` gives the message the user's own words for a feature, such as "tp_size=2", in place of its name.
    """
    pair = refused_pair(features)
    if pair is None:
        return
    spellings = spellings or {}
    first = spellings.get(pair.first, pair.first.value)
    second = spellings.get(pair.second, pair.second.value)
    raise InputError(f"{first} excludes {second}: {pair.reason}")
