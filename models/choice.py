"""Resolves a checkpoint to the class that runs it and to its task, and builds the model.

The class is native, a plugin's, or the fallback on transformers' code. The task is to generate, embed or classify.

A *family* is the class that runs an architecture. A checkpoint's *scheme* is its parsed `quantization_config`.
"""

import inspect
import re
import traceback
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tritium.batch.limits import Limits
from tritium.errors import InputError
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.decoder import Decoder
from tritium.models.fallback.transformers_model import build_network, converted_tensors, load_network
from tritium.models.loading.checkpoint import Checkpoint
from tritium.models.loading.loader import (
    checkpoint_tensors,
    kernels_for_scheme,
    load_embedder,
    load_model,
    pack_weights,
)
from tritium.models.loading.random_weights import load_random
from tritium.models.loading.stored import Stored
from tritium.models.loading.vocabulary import narrow_vocabulary, round_head, widen_logits
from tritium.models.model import Model
from tritium.models.pooling import PoolingConfig, read_pooling
from tritium.models.registry import families, find_family, is_native, split_name
from tritium.models.setup import ModelSetup, Task


class Refusal(InputError):
    """Raised for a model that the transformers fallback cannot run correctly."""

    def __init__(self, architecture: str, reason: str, advice: str) -> None:
        super().__init__(f"{architecture} cannot run through transformers' code: {reason}. {advice}")
        self.reason = reason


@dataclass
class ModelChoice:
    """A checkpoint, with the class, config and task that it will run with. It holds no weights."""

    checkpoint: Checkpoint
    family: type[Model]  # the class that runs it
    config: Any  # transformers' config object
    task: Task
    pooling: PoolingConfig

    @property
    def origin(self) -> str:
        """Where the model's code comes from: "native", "plugin" or "transformers"."""
        if self.family.is_fallback:
            return "transformers"
        assert issubclass(self.family, Decoder)
        return "native" if is_native(self.family) else "plugin"

    @property
    def whole_prompts(self) -> bool:
        """Whether a prompt must run in one step, as for bidirectional attention or pooling over all tokens."""
        return self.family.two_way or self.pooling.modes != ("lasttoken",)

    def tensors(self, dtype: torch.dtype, checkpoint: Checkpoint | None = None) -> list[Stored]:
        """Return the tensors that fill the model, from its own checkpoint or from another one of the same model."""
        checkpoint = checkpoint or self.checkpoint
        if not self.family.is_fallback:
            return checkpoint_tensors(checkpoint)
        if not issubclass(self.family, Decoder):
            return converted_tensors(self.checkpoint, checkpoint, self.config, dtype)
        family: Any = self.family
        return family.tensors(checkpoint, self.config, dtype)

    def build(self, kernels: Kernels, limits: Limits, seed: int | None) -> Model:
        """Build the model and load its weights. With a `seed` they are random, and the meta device has none."""
        kernels.page_size = limits.page_size
        try:
            return self._build(kernels, limits, seed)
        except (AttributeError, LookupError, NameError, TypeError, NotImplementedError, re.error) as error:
            if self.origin != "plugin":
                raise
            raise _plugin_error(self.family, error) from error

    def _build(self, kernels: Kernels, limits: Limits, seed: int | None) -> Model:
        """Build this rank's model, fill its weights, and pack them for their kernels."""
        setup = ModelSetup(
            self.task, limits.max_len, limits.step_tokens, self.pooling, drafter_reads_embeddings=limits.lookahead > 0
        )
        scheme = self.checkpoint.scheme
        reads_weights = kernels.device.type != "meta" and seed is None

        model: Model
        if not issubclass(self.family, Decoder):
            model = self._build_whole(kernels, setup, seed)
        elif reads_weights:
            model = load_model(self.family, self.checkpoint, self.config, kernels, setup, self.tensors(kernels.dtype))
        else:
            model = self.family(self.config, kernels_for_scheme(kernels, scheme, {}), setup)

        if reads_weights:
            load_embedder(model, self.checkpoint)
        else:
            load_random(model, scheme, kernels, seed or 0, self.config.dtype)
        if scheme and isinstance(model, Decoder):
            round_head(model, kernels, scheme)
            narrow_vocabulary(model, kernels, self.config.dtype or torch.bfloat16)
            model.quantisation = str(scheme)
            model.count_weights(kernels)
        model.drop_other_stages(kernels)
        if isinstance(model, Decoder):
            widen_logits(model, kernels)
        pack_weights(model)
        model.after_loading(has_random_weights=not reads_weights)
        return model

    def _build_whole(self, kernels: Kernels, setup: ModelSetup, seed: int | None) -> Model:
        """Build transformers' model, and wrap it so that it runs on paged attention."""
        checkpoint = self.checkpoint
        is_meta = kernels.device.type == "meta"
        if is_meta or seed is not None:
            network = build_network(checkpoint, self.config, "generate", kernels.dtype, kernels.device, seed or 0)
        else:
            network = load_network(checkpoint, self.config, "generate", kernels.dtype).to(kernels.device)
        try:
            return self.family(self.config, kernels, setup, network)  # type: ignore[call-arg]
        except RuntimeError as error:
            if not is_meta:
                raise
            cause = f"transformers' code for {checkpoint.architecture} does not run without weights ({error})"
            raise InputError(f"{cause}, which ranks, `tune` and `bench` need") from None


def _plugin_error(family: type[Model], error: Exception) -> InputError:
    """Return a one-line error for a mistake in a plugin's model file, with the line of that file where it showed."""
    frames = traceback.extract_tb(error.__traceback__)
    plugin_frames = [frame for frame in frames if frame.filename == inspect.getfile(family)]
    location = ""
    if plugin_frames:
        location = f" ({Path(plugin_frames[-1].filename).name}, line {plugin_frames[-1].lineno})"
    cause = f"the pattern {error.pattern!r}: {error}" if isinstance(error, re.error) else repr(error)
    return InputError(f"{family.__name__} could not be built{location}: {cause}")


def choose_model(checkpoint: Checkpoint, impl: str = "auto", is_embedding: bool = False) -> ModelChoice:
    """Decide how a checkpoint runs, without reading its weights. If it cannot run, raise an error that says what to do.

    `impl` is the option `model_impl`.
    """
    architecture = checkpoint.architecture
    model_type = checkpoint.settings["model_type"]
    _, named_task = split_name(architecture)

    family: Any = None if impl == "transformers" else find_family(architecture)
    is_causal_lm = named_task == "generate" and model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if family and is_native(family) and is_causal_lm:
        # transformers goes by `model_type`, even where the architecture's name says otherwise.
        family = find_family(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type])
    if family:
        config = checkpoint.config(like=family.model_type)
        if getattr(config.get_text_config(), "is_causal", True) is False and not family.two_way:
            raise InputError(f"{architecture} with is_causal=false, which attends both ways, is not supported")
    else:
        family, config = _choose_fallback(checkpoint, impl, named_task or "generate")
    if checkpoint.scheme and family.losses.quantisation:
        raise InputError(f"{architecture} cannot be quantised through transformers: {family.losses.quantisation}")

    task, pooling = choose_task(checkpoint, is_embedding or "generate" not in family.tasks)
    if task not in family.tasks and family.towers:
        raise InputError(f"{architecture} cannot be loaded to {task}")
    return ModelChoice(checkpoint, family, config, task, pooling or family.default_pooling)


def choose_task(checkpoint: Checkpoint, is_embedding: bool) -> tuple[Task, PoolingConfig | None]:
    """Return a checkpoint's task, and the pooling that its sentence-transformers files declare, if any."""
    task = split_name(checkpoint.architecture)[1] or "generate"
    pooling = None if task == "classify" else checkpoint.read_sentence_transformers(read_pooling)
    if task == "generate" and (is_embedding or pooling):
        task = "embed"
    return task, pooling


def _config_fits(architecture: str, config: Any) -> bool:
    """Return whether a config is of the model type to which one of transformers' architectures belongs."""
    is_listed = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type) == architecture
    return is_listed or isinstance(config, getattr(transformers, architecture).config_class)


def _choose_fallback(checkpoint: Checkpoint, impl: str, task: Task) -> tuple[type[Model], Any]:
    """Return the class and the config of a model that has no native file, after checking that the class is right."""
    from tritium.models.fallback.check import fallback_family  # transformers' model code takes seconds to import

    architecture = checkpoint.architecture
    advice = f"`tritium port {checkpoint.name} --output FILE` starts a model file"
    if impl == "native":
        raise InputError(f"{architecture} has no native file; model_impl='auto' tries transformers' code, and {advice}")
    if not hasattr(transformers, architecture) and not checkpoint.settings.get("auto_map"):
        similar = get_close_matches(architecture, families(), n=1, cutoff=0.9)
        suggestion = f" (did you mean {similar[0]!r}?)" if similar else ""
        raise InputError(
            f"unknown architecture {architecture!r}{suggestion}: neither tritium nor transformers "
            f"{transformers.__version__} has it. Upgrade transformers, or give its plugin with --plugin; {advice}"
        )

    config = checkpoint.config()
    try:
        is_other_head = re.search(r"For[A-Z]", architecture) and not re.search("LM|Generation", architecture)
        if task != "generate" or config.is_encoder_decoder or is_other_head:
            raise InputError("it is not a decoder that generates text")
        if hasattr(transformers, architecture) and not _config_fits(architecture, config):
            raise InputError(f"its config is of another model_type, {config.model_type!r}")
        return fallback_family(checkpoint, config), config
    except InputError as error:
        raise Refusal(architecture, str(error), advice) from None
