"""Lists the features that options switch on and the traits that a model has, for the compatibility table."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from tritium.compatibility import Feature, check_compatible
from tritium.engine.config.options import Options
from tritium.errors import InputError

if TYPE_CHECKING:  # options are checked before torch is imported
    from tritium.models.choice import ModelChoice

_PARALLEL_FEATURES = Feature.TENSOR_PARALLEL, Feature.PIPELINE_PARALLEL, Feature.DATA_PARALLEL, Feature.EXPERT_PARALLEL


def option_features(options: Options) -> set[Feature]:
    """Return the features that these options switch on."""
    algorithm = options.speculative_algorithm
    min_threshold = min(options.speculative_accept_threshold_single, options.speculative_accept_threshold_acc)
    is_on = {
        Feature.TENSOR_PARALLEL: options.tp_size > 1,
        Feature.PIPELINE_PARALLEL: options.pp_size > 1,
        Feature.DATA_PARALLEL: options.dp_size > 1,
        Feature.EXPERT_PARALLEL: options.ep_size > 1,
        Feature.EXPERT_BALANCING: options.enable_eplb,
        Feature.DP_ATTENTION: options.enable_dp_attention,
        Feature.TWO_BATCH_OVERLAP: options.enable_two_batch_overlap,
        Feature.PREFILL_CONTEXT_PARALLEL: options.enable_prefill_cp,
        Feature.PD_MULTIPLEXING: options.enable_pdmux,
        Feature.DISAGGREGATION: options.disaggregation_mode is not None,
        Feature.HIERARCHICAL_CACHE: options.enable_hierarchical_cache,
        Feature.NO_RADIX_CACHE: options.disable_radix_cache,
        Feature.KV_CANARY: options.enable_kv_canary,
        Feature.FP8_CACHE: options.kv_cache_dtype == "fp8",
        Feature.QUANTISATION: options.quantization is not None,
        Feature.LORA: options.has_lora,
        Feature.TORCH_COMPILE: bool(options.enable_torch_compile),
        Feature.DETERMINISTIC: options.enable_deterministic_inference,
        Feature.FLASHINFER: options.attention_backend == "flashinfer",
        Feature.TORCH_BACKEND: "torch" in (options.kernel_backend, options.attention_backend),
        Feature.SPECULATION: algorithm is not None,
        Feature.DRAFT_MODEL: algorithm == "STANDALONE",
        Feature.DRAFT_HEAD: algorithm in ("EAGLE", "EAGLE3", "NEXTN"),
        Feature.DRAFT_TREES: options.speculative_eagle_topk > 1,
        Feature.RELAXED_ACCEPTANCE: min_threshold < 1,
    }
    return {feature for feature in is_on if is_on[feature]}


def model_features(choice: "ModelChoice") -> set[Feature]:
    """Return the traits that a model's config shows, before the model is built."""
    family = choice.family
    has_trait = {
        Feature.FALLBACK: choice.origin == "transformers",
        Feature.ENCODER_DECODER: family.longest_source(choice.config) > 0,
        Feature.ENCODES_ONLY: choice.task != "generate",
        Feature.WHOLE_PROMPTS: choice.whole_prompts,
        Feature.BIDIRECTIONAL: family.two_way or family.two_way_span(choice.config) > 0,
    }
    return {feature for feature in has_trait if has_trait[feature]}


def check_features(options: Options, traits: Iterable[Feature] = ()) -> None:
    """Raise `InputError` if the options exclude each other, or one of them excludes a trait of the model."""
    check_compatible(option_features(options).union(traits), _spellings(options))


def check_losses(options: Options, choice: "ModelChoice") -> None:
    """Raise `InputError` if an option needs a feature that this model loses by running through transformers."""
    losses = choice.family.losses
    reasons = {
        Feature.TENSOR_PARALLEL: losses.tensor_parallel,
        Feature.PIPELINE_PARALLEL: losses.pipeline,
        Feature.PD_MULTIPLEXING: losses.pipeline,
        Feature.TORCH_COMPILE: losses.compilation,
        Feature.LORA: losses.lora,
        Feature.DRAFT_HEAD: losses.draft_heads,
    }
    features = option_features(options)
    for feature, reason in reasons.items():
        if reason and feature in features:
            option = _spellings(options).get(feature, feature.value)
            raise InputError(f"{option} excludes {choice.checkpoint.architecture} through transformers: {reason}")


def _spellings(options: Options) -> dict[Feature, str]:
    """Return the user's own words for the features whose names would not show what was asked."""
    spellings = {feature: f"{feature.value}={getattr(options, feature.value)}" for feature in _PARALLEL_FEATURES}
    spellings[Feature.LORA] = "LoRA (lora_paths, enable_lora)"
    return spellings
