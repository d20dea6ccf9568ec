"""Builds transformers' own model for a checkpoint. It is the reference of `verify`, and what the fallback runs."""

import copy
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.utils import logging

from tritium.errors import InputError
from tritium.models.fallback.ngram_reference import add_ngrams
from tritium.models.loading.checkpoint import Checkpoint
from tritium.models.loading.files import list_names, reading
from tritium.models.loading.stored import Stored, stored_tensors
from tritium.models.setup import Task

# "whole" generates with its encoder, where "generate" may be the text model alone.
Kind = Task | Literal["whole"]
# Masks and frequencies, which older checkpoints store and the config implies.
DERIVED_TENSORS = re.compile(r"(inv_freq|masked_bias|position_ids|att(n|ention)\.bias|causal_mask)$")
_AUTO_CLASSES = {
    "generate": "AutoModelForCausalLM",
    "embed": "AutoModel",
    "classify": "AutoModelForSequenceClassification",
}


@contextmanager
def quietly() -> Iterator[None]:
    """Silence transformers' logs, warnings and progress bars. They are often about a config that tritium changed."""
    verbosity, shows_progress = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)
        if shows_progress:
            logging.enable_progress_bar()


def build_network(
    checkpoint: Checkpoint, config: Any, task: Kind, dtype: torch.dtype, device: torch.device, seed: int = 0
) -> Any:
    """Build transformers' model with its initial random weights and eager attention."""
    with reading(f"transformers' model for {checkpoint.architecture}"), quietly(), torch.random.fork_rng([]), device:
        torch.default_generator.manual_seed(seed)
        network = _auto_class(task, config).from_config(copy.deepcopy(config), **_settings(checkpoint, dtype))
        add_ngrams(network)
        return network.eval()


def load_network(checkpoint: Checkpoint, config: Any, task: Kind, dtype: torch.dtype) -> Any:
    """Load transformers' model with the checkpoint's weights. Missing or unused tensors are an error."""
    folder = checkpoint.weight_files()[0].parent
    with reading(f"the weights of {checkpoint.name}"), quietly():
        config, settings = copy.deepcopy(config), _settings(checkpoint, dtype)
        if checkpoint.runs_code:  # the class lies with the config, which the weights need not
            auto_class = type(build_network(checkpoint, config, task, dtype, torch.device("meta")))
        else:
            auto_class = _auto_class(task, config)
        network, found = auto_class.from_pretrained(
            folder, config=config, use_safetensors=True, output_loading_info=True, **settings
        )
    if missing := [name for name in found["missing_keys"] if not (task == "embed" and name.startswith("pooler."))]:
        raise InputError(
            f"the tensors of {checkpoint.name} do not fit {type(network).__name__}; missing: {list_names(missing)}"
        )
    # A tower that text never reaches may be left out, but nothing of the layers that run.
    stacks = tuple(f"{name}." for name, each in network.named_modules() if isinstance(each, torch.nn.ModuleList))
    unexpected = [name for name in found["unexpected_keys"] if not DERIVED_TENSORS.search(name)]
    if unused := [name for name in unexpected if name.startswith(stacks)]:
        raise InputError(
            f"the tensors of {checkpoint.name} do not fit {type(network).__name__}; unused: {list_names(unused)}"
        )
    with torch.device("meta"):
        ngrams = add_ngrams(network)
    if ngrams:
        stored = {
            each.name.partition("ngram_embeddings.")[2]: each for each in stored_tensors(checkpoint.weight_files())
        }
        with reading(f"the n-gram tables of {checkpoint.name}"):
            ngrams.load_state_dict({name: each.read().to(dtype) for name, each in stored.items() if name}, assign=True)
    return network.eval()


def converted_tensors(model: Checkpoint, weights: Checkpoint, config: Any, dtype: torch.dtype) -> list[Stored]:
    """Return the tensors of `weights` as transformers' model holds them. Only `model` may bring code that runs."""
    with_these_weights = model.with_settings(model.settings, weights.weight_files()[0].parent)
    network = load_network(with_these_weights, config, "generate", dtype)
    return [Stored(name, tuple(values.shape), loaded=values) for name, values in network.state_dict().items()]


def correct_latent_norms(network: Any) -> None:
    """Give GLM's latent norms the epsilon of its config, which transformers does not pass to them."""
    if network.config.model_type not in ("glm_moe_dsa", "glm4_moe_lite"):
        return
    for name, module in network.named_modules():
        if name.endswith((".q_a_layernorm", ".kv_a_layernorm")):
            module.variance_epsilon = network.config.rms_norm_eps


def is_only_multimodal(config: Any) -> bool:
    """Return whether transformers has a vision-language model for a config, and no causal language model."""
    is_causal_lm = config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return not is_causal_lm and config.model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def _auto_class(task: Kind, config: Any) -> Any:
    """Return the `AutoModel` class for a task."""
    if task == "generate" and is_only_multimodal(config):
        return transformers.AutoModelForImageTextToText
    if task == "whole":
        is_spoken = hasattr(config, "num_mel_bins")
        name = "ImageTextToText" if hasattr(config, "vision_config") else "SpeechSeq2Seq" if is_spoken else "Seq2SeqLM"
        return getattr(transformers, f"AutoModelFor{name}")
    return getattr(transformers, _AUTO_CLASSES[task])


def _settings(checkpoint: Checkpoint, dtype: torch.dtype) -> dict[str, Any]:
    return {"dtype": dtype, "attn_implementation": "eager", "trust_remote_code": checkpoint.runs_code}
