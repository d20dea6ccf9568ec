"""Records a reference: runs transformers' model on a few random sequences, and keeps what each module computes."""

import copy
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from tritium.errors import InputError
from tritium.models.fallback.ngram_reference import PlainNgrams
from tritium.models.fallback.transformers_model import Kind, correct_latent_norms, load_network, quietly
from tritium.models.layers.attention.rope import longest_context, switch_length
from tritium.models.layers.ngram_embedding import Ngrams
from tritium.models.loading.checkpoint import Checkpoint
from tritium.models.loading.files import reading
from tritium.models.registry import find_family
from tritium.models.setup import Task
from tritium.models.tiny import ROPE_THRESHOLD, tiny_network, with_low_thresholds
from tritium.perf.verify.layer_settings import record_attributes
from tritium.perf.verify.media import MediaExample, media_example, shrink_tower
from tritium.perf.verify.module_io import ModuleRecorder
from tritium.perf.verify.reference import Reference

_NUM_SCORED_TOKENS = 384  # how many of the vocabulary's logprobs are kept at each position

# On a few random sequences a real model is ill-conditioned: transformers' own float32 results are over 1e-3 from its
# float64 ones. So sequences are sampled again if `_NOISE`, about three float32 roundings, moves a result by half that.
_MAX_ATTEMPTS = 4
_NOISE = 3e-7
_MAX_SENSITIVITY = 5e-4

# Fields of older configs, which a config class understands without having them.
_OLDER_FIELDS = {"rope_theta", "rope_scaling", "torch_dtype", "auto_map"}


@torch.no_grad()
def record_reference(checkpoint: Checkpoint, task: Task, tiny: bool, model_impl: str = "auto") -> Reference:
    """Run transformers on the checkpoint, or with `tiny` on a small random model of its config.

    Sliding windows and RoPE thresholds are lowered for real weights too, so that short sequences cross them.
    """
    family = find_family(checkpoint.architecture)
    is_renamed = checkpoint.settings["model_type"] not in transformers.CONFIG_MAPPING and not checkpoint.has_code
    config = checkpoint.config(like=family.model_type if family and is_renamed else "")
    has_towers = bool(family and family.towers)
    with_media = has_towers and task == "generate" and model_impl != "transformers"
    kind: Kind = "whole" if with_media else task

    real_config = config
    tensors = {}
    if tiny:
        config, network = tiny_network(checkpoint, config, kind, shrink_tower if has_towers else None)
        tensors = _checkpoint_weights(network)
    elif checkpoint.scheme:
        raise InputError(f"{checkpoint.name} is quantised, so transformers has no exact twin of it; use --tiny")
    else:
        config = with_low_thresholds(config)
        network = load_network(checkpoint, config, kind, torch.float32)
    correct_latent_norms(network)

    generator = torch.Generator().manual_seed(0)
    shuffled_ids = torch.randperm(config.get_text_config().vocab_size, generator=generator)
    tensors["scored"] = shuffled_ids[:_NUM_SCORED_TOKENS].sort().values
    model = _ReferenceModel(network, config, task, family if with_media else None, tensors["scored"])
    if tiny:
        tensors |= model.record(generator).tensors
    else:
        tensors |= _record_stable_sequences(model, generator)

    modules = [key.split("/")[1] for key in tensors if key.startswith("short/") and key.endswith("/out")]
    source = _describe_source(checkpoint, config, network, is_renamed)
    layer_settings = record_attributes(checkpoint, real_config, kind, network)
    return Reference(source, task, tiny, checkpoint.settings, config.to_dict(), modules, tensors, layer_settings)


class _Recording(NamedTuple):
    """One set of sequences, as transformers ran them."""

    tensors: dict[str, Tensor]  # under the keys of `Reference.tensors`
    inputs: dict[str, dict[str, Tensor]]  # the model's keyword arguments, by sequence


@dataclass
class _ReferenceModel:
    """transformers' model, with what is needed to run sequences through it."""

    network: Any
    config: Any
    task: Task
    family: Any  # None unless the sequences get media
    scored_ids: Tensor
    is_noisy: bool = False

    def __post_init__(self) -> None:
        if not self.family:
            return
        for path, module in self.network.named_modules():
            if self.family.own_name(path) in self.family.towers:
                module.forward = partial(self._cached_forward, module.forward, {})

    def record(self, generator: torch.Generator) -> _Recording:
        """Sample a new set of sequences, and record each of them."""
        text_config = self.config.get_text_config()
        if self.family:
            context_len = self.family.longest(self.config)
        elif hasattr(text_config, "max_position_embeddings"):
            context_len = longest_context(text_config)
        else:  # a purely recurrent model has no positions
            context_len = sys.maxsize
        num_token_types = getattr(text_config, "type_vocab_size", 0)
        sequences = _random_sequences(text_config, context_len, generator)

        recording = _Recording({}, {})
        for name, ids in sequences.items():
            tensors = {}
            media = MediaExample([], [], {})
            if self.family:  # Mistral's image token lies among the ordinary ones
                ids[ids == getattr(self.config, "image_token_id", None)] += 1
            if self.family and (name != "short" or self.config.is_encoder_decoder):
                variant = 0 if name == "short" else 1
                tensors["media"] = torch.tensor(variant)
                media = media_example(self.config, variant)
                if not media.items:  # the config has no encoder
                    del tensors["media"]
                media_start = len(sequences["short"]) + 1 if variant else 0
                media_ids = torch.tensor(media.ids, dtype=ids.dtype)
                ids = torch.cat([ids[:media_start], media_ids, ids[media_start:]])
            tensors["ids"] = ids

            inputs = media.inputs_for(self.config, ids)
            if num_token_types > 1 and self.task != "generate":
                tensors["types"] = torch.arange(len(ids)) * num_token_types // len(ids)
                inputs["token_type_ids"] = tensors["types"][None]

            if name == "crossing":
                tensors["result"] = self._result_across(ids, switch_length(text_config))
            else:
                recording.inputs[name] = inputs
                tensors |= self._run_with_hooks(len(ids), inputs)
                if media.ids:  # tritium's embedding gives the media's features too
                    paths = {self.family.own_name(path): path for path, _ in self.network.named_modules()}
                    # Where the residual is several streams side by side, each starts as the embedding.
                    first_stream = tensors[f"{paths['layers.0']}/in"][..., : text_config.hidden_size]
                    tensors[f"{paths['embed_tokens']}/out"] = first_stream.contiguous()
            recording.tensors.update({f"{name}/{key}": tensor for key, tensor in tensors.items()})
        return recording

    def sensitivity(self, result: Tensor, inputs: dict[str, Tensor]) -> float:
        """Return how far the result moves when each linear layer's output is off in its last bits."""
        generator = torch.Generator().manual_seed(0)

        def add_noise(module: nn.Module, args: Any, output: Any) -> Any:
            if not isinstance(output, Tensor):
                return output
            return output * (1 + _NOISE * torch.randn(output.shape, generator=generator))

        with ExitStack() as hooks:
            self.is_noisy = True
            hooks.callback(setattr, self, "is_noisy", False)
            for module in self.network.modules():
                if isinstance(module, nn.Linear):
                    hooks.enter_context(module.register_forward_hook(add_noise))
            noisy_result = self._result(inputs)
        return float((noisy_result - result).nan_to_num(0).abs().max())

    def _cached_forward(self, forward: Callable[..., Any], cache: dict[Any, Any], *args: Any, **kwargs: Any) -> Any:
        """Run an encoder once for each input. Many sequences have the same media, and a real encoder is slow."""
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        contents = tuple((tensor.shape, tensor.numpy().tobytes()) for tensor in tensors)
        key = (self.is_noisy, contents)
        if key not in cache:
            cache[key] = forward(*args, **kwargs)
        return copy.deepcopy(cache[key])

    def _run_with_hooks(self, num_tokens: int, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the result, and the inputs and outputs of every module that has weights, except the LM head."""
        recorder = ModuleRecorder(num_tokens)
        head = self.network.get_output_embeddings()
        with ExitStack() as hooks:
            for path, module in self.network.named_modules():
                has_weights = next(module.parameters(), None) is not None
                if not path or not has_weights or module is head:
                    continue
                hooks.enter_context(module.register_forward_pre_hook(partial(recorder.enter, path), with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(partial(recorder.leave, path)))
            result = self._result(inputs)
        return {"result": result} | recorder.recorded()

    def _result_across(self, ids: Tensor, threshold: int) -> Tensor:
        """Return the result of a sequence that crosses a RoPE threshold as it is decoded.

        Each position's logits are those of the sequence that ends there.
        """
        within = self._result({"input_ids": ids[None, :threshold]})
        beyond = self._result({"input_ids": ids[None]})
        return torch.cat([within, beyond[threshold:]])

    def _result(self, inputs: dict[str, Tensor]) -> Tensor:
        """Return the scored tokens' logprobs, the classes' logits or the last hidden states, by the task."""
        with reading(f"the output of transformers' {type(self.network).__name__}"), quietly():
            output = self.network(use_cache=False, **inputs)
        if self.task == "generate":
            return output.logits[0].float().log_softmax(-1)[:, self.scored_ids]
        if self.task == "classify":
            return output.logits[0].clone()
        return output.last_hidden_state[0].clone()


def _record_stable_sequences(model: _ReferenceModel, generator: torch.Generator) -> dict[str, Tensor]:
    """Record sets of sequences until rounding errors barely move one. Return the least sensitive set."""
    best_tensors: dict[str, Tensor] = {}
    best_sensitivity = float("inf")
    for _ in range(_MAX_ATTEMPTS):
        tensors, inputs_by_sequence = model.record(generator)
        sensitivity = max(
            model.sensitivity(tensors[f"{name}/result"], inputs) for name, inputs in inputs_by_sequence.items()
        )
        if sensitivity < best_sensitivity or not best_tensors:
            best_sensitivity = sensitivity
            best_tensors = tensors
        if sensitivity <= _MAX_SENSITIVITY:
            break
    return best_tensors


def _random_sequences(config: Any, context_len: int, generator: torch.Generator) -> dict[str, Tensor]:
    """Return the token ids of the sequences, by name.

    "short", "chunked" and "sibling" stay within the RoPE threshold, and the last two share a prefix. If the context
    allows, "long" is well beyond the threshold, and "crossing" passes it during decode.
    """
    rope_switch = switch_length(config)
    max_len = context_len - 3
    threshold = min(rope_switch or ROPE_THRESHOLD, max_len)
    if threshold < 16:
        raise InputError(f"a context or RoPE threshold of {threshold} tokens is too short to verify")
    lengths = {"short": threshold * 23 // 64, "chunked": threshold * 53 // 64, "sibling": threshold * 41 // 64}
    if max_len >= threshold + 8:
        lengths["long"] = min(threshold + 15, max_len)
        if rope_switch:
            lengths["crossing"] = threshold + 3

    # The ends of a vocabulary are where special tokens lie.
    low = config.vocab_size // 50
    high = max(config.vocab_size * 3 // 4, 1)
    sequences = {}
    for name, length in lengths.items():
        ids = torch.randint(low, high, (length,), generator=generator)
        ids[ids == getattr(config, "pad_token_id", None)] += 1
        if ngrams := Ngrams.of(config):  # n-grams restart at this token
            ids[9::10] = ngrams.end
        sequences[name] = ids

    prefix_len = threshold * 26 // 64
    sequences["sibling"][:prefix_len] = sequences["chunked"][:prefix_len]
    return sequences


def _checkpoint_weights(network: Any) -> dict[str, Tensor]:
    """Return a network's weights under the names that checkpoints use, each after "weights/"."""
    with tempfile.TemporaryDirectory() as folder, quietly(), reading("the tiny model's weights"):
        network.save_pretrained(folder)
        weights = load_file(f"{folder}/model.safetensors")
        return {f"weights/{name}": weight.clone() for name, weight in weights.items()}


def _describe_source(checkpoint: Checkpoint, config: Any, network: nn.Module, is_renamed: bool) -> str:
    """Say which code computed the reference, and where it only stands in for the model."""
    code = "the checkpoint's code" if checkpoint.runs_code else f"transformers {transformers.__version__}"
    source = f"{type(network).__name__} of {code}"
    if any(isinstance(module, PlainNgrams) for module in network.modules()):
        source += ", which has no n-gram embeddings and is given tritium's brute-force version of them"
    elif is_renamed:
        source += f", which only stands in for model_type {checkpoint.settings['model_type']!r}"
        known_fields = type(config)().to_dict().keys() | _OLDER_FIELDS
        if unknown_fields := sorted(checkpoint.settings.keys() - known_fields):
            source += f" and knows nothing of {', '.join(unknown_fields)}"
    return source
