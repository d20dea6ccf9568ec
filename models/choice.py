"""How a checkpoint runs: natively, by a plugin or through transformers; as a generator, an embedder or a classifier."""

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
from tritium.compatibility import Feature, check_compatible
from tritium.errors import InputError
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.decoder import Decoder
from tritium.models.fallback.transformers_model import build_network, load_network
from tritium.models.loading.checkpoint import Checkpoint
from tritium.models.loading.loader import building, load_embedder, load_model, pack_weights
from tritium.models.loading.random_weights import load_random
from tritium.models.loading.vocabulary import narrow_vocabulary
from tritium.models.model import Model
from tritium.models.pooling import PoolingConfig, read_pooling
from tritium.models.registry import families, find_family, is_native, split_name
from tritium.models.setup import Setup, Task


class Refusal(InputError):
    """A model that the fallback cannot run rightly."""

    def __init__(self, architecture: str, reason: str, advice: str) -> None:
        super().__init__(f"{architecture} cannot run through transformers' code: {reason}. {advice}")
        self.reason = reason


@dataclass
class Choice:
    checkpoint: Checkpoint
    family: type[Model]
    config: Any
    task: Task
    pooling: PoolingConfig

    @property
    def origin(self) -> str:
        if not issubclass(self.family, Decoder):
            return "transformers"
        return "native" if is_native(self.family) else "plugin"

    @property
    def whole_prompts(self) -> bool:
        return self.family.two_way or self.pooling.modes != ("lasttoken",)

    def build(self, kernels: Kernels, limits: Limits, seed: int | None) -> Model:
        """With a `seed`, the weights are random. On the meta device there are none."""
        kernels.page_size = limits.page_size
        try:
            return self._build(kernels, limits, seed)
        except (AttributeError, LookupError, NameError, TypeError, NotImplementedError, re.error) as error:
            if self.origin != "plugin":
                raise
            frames = traceback.extract_tb(error.__traceback__)
            own = [each for each in frames if each.filename == inspect.getfile(self.family)]
            place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
            cause = f"the pattern {error.pattern!r}: {error}" if isinstance(error, re.error) else repr(error)
            raise InputError(f"{self.family.__name__} could not be built{place}: {cause}") from error

    def _build(self, kernels: Kernels, limits: Limits, seed: int | None) -> Model:
        setup, checkpoint = (
            Setup(self.task, limits.max_len, limits.step_tokens, self.pooling, lends_embeddings=limits.lookahead > 0),
            self.checkpoint,
        )
        is_hollow, scheme = kernels.device.type == "meta", checkpoint.scheme
        model: Model
        if not issubclass(self.family, Decoder):
            if is_hollow or seed is not None:
                network = build_network(checkpoint, self.config, "generate", kernels.dtype, kernels.device, seed or 0)
            else:
                network = load_network(checkpoint, self.config, "generate", kernels.dtype).to(kernels.device)
            try:
                model = self.family(self.config, kernels, setup, network)  # type: ignore[call-arg]
            except RuntimeError as error:
                if not is_hollow:
                    raise
                cause = f"transformers' code for {checkpoint.architecture} does not run without weights ({error})"
                raise InputError(f"{cause}, which ranks, `tune` and `bench` need") from None
        elif is_hollow or seed is not None:
            with building(kernels, scheme, {}):
                model = self.family(self.config, kernels, setup)
        else:
            model = load_model(self.family, checkpoint, self.config, kernels, setup)
        if is_hollow or seed is not None:
            load_random(model, scheme, kernels, seed or 0, self.config.dtype)
        else:
            load_embedder(model, checkpoint)
        if scheme and isinstance(model, Decoder):
            narrow_vocabulary(model, kernels, self.config.dtype or torch.bfloat16)
            model.quantisation = str(scheme)
            model.count_weights(kernels)
        model.keep_stage(kernels)
        pack_weights(model)
        return model


def choose_model(checkpoint: Checkpoint, impl: str = "auto", is_embedding: bool = False) -> Choice:
    """Raises, with what to do, if it cannot run. No weights are read."""
    architecture, model_type = checkpoint.architecture, checkpoint.settings["model_type"]
    named = split_name(architecture)[1] or "generate"
    family: Any = None if impl == "transformers" else find_family(architecture)
    is_causal_lm = split_name(architecture)[1] == "generate" and model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if family and is_native(family) and is_causal_lm:
        family = find_family(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type])  # transformers goes by this field
    if family:
        config = checkpoint.config(like=family.model_type)
        if getattr(config.get_text_config(), "is_causal", True) is False and not family.two_way:
            raise InputError(f"{architecture} with is_causal=false, which attends both ways, is not supported")
    else:
        from tritium.models.fallback.model import Fallback  # transformers' model code takes seconds to import

        family, config = Fallback, _fallback_config(checkpoint, impl, named)
    if checkpoint.scheme and not issubclass(family, Decoder):
        check_compatible([Feature.QUANTISATION, Feature.FALLBACK], {Feature.QUANTISATION: "a quantised model"})
    task, pooling = choose_task(checkpoint, is_embedding or "generate" not in family.tasks)
    if task not in family.tasks and family.towers:
        raise InputError(f"{architecture} cannot be loaded to {task}")
    return Choice(checkpoint, family, config, task, pooling or family.default_pooling)


def choose_task(checkpoint: Checkpoint, is_embedding: bool) -> tuple[Task, PoolingConfig | None]:
    """And the pooling that the checkpoint declares."""
    task = split_name(checkpoint.architecture)[1] or "generate"
    pooling = None if task == "classify" else checkpoint.read_sentence_transformers(read_pooling)
    return "embed" if task == "generate" and (is_embedding or pooling) else task, pooling


def _has_type(architecture: str, config: Any) -> bool:
    is_listed = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type) == architecture
    return is_listed or isinstance(config, getattr(transformers, architecture).config_class)


def _fallback_config(checkpoint: Checkpoint, impl: str, task: Task) -> Any:
    from tritium.models.fallback.check import check_fallback

    architecture, port = checkpoint.architecture, f"`tritium port {checkpoint.name} --output FILE` starts a model file"
    if impl == "native":
        raise InputError(f"{architecture} has no native file; model_impl='auto' tries transformers' code, and {port}")
    if not hasattr(transformers, architecture) and not checkpoint.settings.get("auto_map"):
        nearest = "".join(f" (did you mean {name!r}?)" for name in get_close_matches(architecture, families(), 1, 0.9))
        raise InputError(
            f"unknown architecture {architecture!r}{nearest}: neither tritium nor transformers "
            f"{transformers.__version__} has it. Upgrade transformers, or give its plugin with --plugin; {port}"
        )
    config = checkpoint.config()
    try:
        is_other_head = re.search(r"For[A-Z]", architecture) and not re.search("LM|Generation", architecture)
        if task != "generate" or config.is_encoder_decoder or is_other_head:
            raise InputError("it is not a decoder that generates text")
        if hasattr(transformers, architecture) and not _has_type(architecture, config):
            raise InputError(f"its config is of another model_type, {config.model_type!r}")
        check_fallback(checkpoint, config)
    except InputError as error:
        raise Refusal(architecture, str(error), port) from None
    return config
