"""What transformers computes for a few sequences, at every module. It can be saved, and used on another machine."""

import copy
import json
import tempfile
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from tritium.errors import InputError
from tritium.models.fallback.ngram_reference import PlainNgrams
from tritium.models.fallback.transformers_model import Kind, correct_latent_norms, load_network, quietly
from tritium.models.layers.ngram_embedding import Ngrams
from tritium.models.layers.rope import longest_context, switch_length
from tritium.models.loading.checkpoint import Checkpoint
from tritium.models.loading.files import reading
from tritium.models.registry import find_family
from tritium.models.setup import Task
from tritium.models.tiny import ROPE_THRESHOLD, tiny_network, with_low_thresholds
from tritium.perf.verify.media import Example, example, shrink_tower

FORMAT = 1
_SCORED_TOKENS = 384  # of the vocabulary, at each position
# A few random sequences bring a real model to a tipping point, where transformers' own float32 results are over 1e-3
# from float64's. So sequences are drawn again while a nudge of about three roundings moves a result by over half that.
_DRAWS, _NUDGE, _STEADY = 4, 3e-7, 5e-4
_OLDER_FIELDS = {"rope_theta", "rope_scaling", "torch_dtype", "auto_map"}


@dataclass
class Reference:
    source: str
    task: Task
    tiny: bool
    original: dict[str, Any]  # the checkpoint's config
    settings: dict[str, Any]  # and as it ran
    modules: list[str]
    # "sequence/ids", "/types", "/media" and "/result"; "sequence/module/in", "/out", "/experts" and "/weights";
    # "scored"; and for a tiny model "weights/name".
    tensors: dict[str, Tensor]

    def save(self, path: Path) -> None:
        firsts: dict[int, str] = {}
        twins = {key: firsts.setdefault(id(tensor), key) for key, tensor in self.tensors.items()}
        facts = {each.name: getattr(self, each.name) for each in fields(self) if each.name != "tensors"}
        facts |= {"format": FORMAT, "twins": {key: first for key, first in twins.items() if key != first}}
        save_file({key: self.tensors[key] for key in firsts.values()}, path, {"tritium_reference": json.dumps(facts)})

    @staticmethod
    def load(path: Path) -> "Reference":
        with reading(f"{path} as a reference that `tritium verify --save-reference` wrote"):
            with safe_open(path, "pt") as file:
                facts = json.loads((file.metadata() or {})["tritium_reference"])
            if (found := facts.pop("format")) != FORMAT:
                raise InputError(f"{path} has format {found!r}; this tritium reads references of format {FORMAT}")
            tensors = load_file(path)
            tensors |= {key: tensors[first] for key, first in facts.pop("twins").items()}
            return Reference(**facts, tensors=tensors)

    def check_origin(self, checkpoint: Checkpoint, tiny: bool) -> None:
        ours, theirs = json.loads(json.dumps([checkpoint.settings, self.original]))
        for name in sorted((ours.keys() | theirs.keys()) - {"transformers_version", "_name_or_path"}):
            if ours.get(name) != theirs.get(name):
                raise InputError(
                    f"the reference is of another model: "
                    f"its {name} is {theirs.get(name)!r:.80}, not {ours.get(name)!r:.80}"
                )
        if tiny and not self.tiny:
            raise InputError("the reference was made from the real weights; leave --tiny out")

    def write_weights(self, folder: Path) -> Path:
        weights = {key.partition("/")[2]: each for key, each in self.tensors.items() if key.startswith("weights/")}
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(self.settings))
        return folder


@torch.no_grad()
def record_reference(checkpoint: Checkpoint, task: Task, tiny: bool, model_impl: str = "auto") -> Reference:
    """Windows and RoPE thresholds are lowered for real weights too, so that short sequences cross them."""
    family = find_family(checkpoint.architecture)
    is_renamed = checkpoint.settings["model_type"] not in transformers.CONFIG_MAPPING and not checkpoint.has_code
    config, tensors = checkpoint.config(like=family.model_type if family and is_renamed else ""), {}
    with_media = bool(family and family.towers and task == "generate" and model_impl != "transformers")
    kind: Kind = "whole" if with_media else task
    if tiny:
        config, network = tiny_network(checkpoint, config, kind, shrink_tower if family and family.towers else None)
        with tempfile.TemporaryDirectory() as folder, quietly(), reading("the tiny model's weights"):
            network.save_pretrained(folder)  # under the names that checkpoints use
            tensors = {
                f"weights/{name}": each.clone() for name, each in load_file(f"{folder}/model.safetensors").items()
            }
    elif checkpoint.scheme:
        raise InputError(f"{checkpoint.name} is quantised, so transformers has no exact twin of it; use --tiny")
    else:
        config = with_low_thresholds(config)
        network = load_network(checkpoint, config, kind, torch.float32)
    correct_latent_norms(network)
    generator, steadiest = torch.Generator().manual_seed(0), float("inf")
    scored = torch.randperm(config.get_text_config().vocab_size, generator=generator)[:_SCORED_TOKENS]
    tensors["scored"], chosen = scored.sort().values, dict[str, Tensor]()
    subject = _Subject(network, config, task, family if with_media else None, tensors["scored"])
    for _ in range(_DRAWS):
        recorded, inputs = subject.record(generator)
        wobble = 0 if tiny else max(subject.wobble(recorded[f"{name}/result"], own) for name, own in inputs.items())
        if wobble < steadiest or not chosen:
            steadiest, chosen = wobble, recorded
        if wobble <= _STEADY:
            break
    tensors |= chosen
    modules = [key.split("/")[1] for key in tensors if key.startswith("short/") and key.endswith("/out")]
    code = "the checkpoint's code" if checkpoint.runs_code else f"transformers {transformers.__version__}"
    source = f"{type(network).__name__} of {code}"
    if any(isinstance(each, PlainNgrams) for each in network.modules()):
        source += ", which has no n-gram embeddings and is given tritium's brute-force version of them"
    elif is_renamed:
        unknown = sorted(checkpoint.settings.keys() - type(config)().to_dict().keys() - _OLDER_FIELDS)
        source += f", which only stands in for model_type {checkpoint.settings['model_type']!r}"
        source += f" and knows nothing of {', '.join(unknown)}" * bool(unknown)
    return Reference(source, task, tiny, checkpoint.settings, config.to_dict(), modules, tensors)


@dataclass
class _Subject:
    network: Any
    config: Any
    task: Task
    family: Any  # if it gets media
    scored: Tensor
    is_nudged: bool = False

    def __post_init__(self) -> None:
        for path, module in self.network.named_modules() if self.family else ():
            if self.family.own_name(path) in self.family.towers:
                module.forward = partial(self._remembered, module.forward, [])

    def _remembered(self, forward: Any, known: list[tuple[Any, Any]], *args: Any, **keywords: Any) -> Any:
        """Many sequences have the same media, and a real encoder takes longer than all the rest."""
        tensors = (each for each in tree_leaves((args, keywords)) if isinstance(each, Tensor))
        key = self.is_nudged, [(each.shape, each.numpy().tobytes()) for each in tensors]
        if (output := next((output for own, output in known if own == key), None)) is None:
            known.append((key, output := forward(*args, **keywords)))
        return copy.deepcopy(output)

    def record(self, generator: torch.Generator) -> tuple[dict[str, Tensor], dict[str, dict[str, Tensor]]]:
        """The tensors of newly drawn sequences, and the inputs of each."""
        config, family, text = self.config, self.family, self.config.get_text_config()
        tensors: dict[str, Tensor] = {}
        given = {}
        for name, ids in _sequences(
            text, family.longest(config) if family else longest_context(text), generator
        ).items():
            media = Example([], [], {})
            if family and (name != "short" or config.is_encoder_decoder):
                tensors[f"{name}/media"] = torch.tensor(variant := int(name != "short"))
                media, place = example(config, variant), len(tensors["short/ids"]) + 1 if variant else 0
                ids = torch.cat([ids[:place], torch.tensor(media.ids, dtype=ids.dtype), ids[place:]])
            tensors[f"{name}/ids"], inputs = ids, media.inputs_for(config, ids)
            if (types := getattr(text, "type_vocab_size", 0)) > 1 and self.task != "generate":
                tensors[f"{name}/types"] = torch.arange(len(ids)) * types // len(ids)
                inputs["token_type_ids"] = tensors[f"{name}/types"][None]
            if name == "crossing":  # each position's logits are those of the sequence that ends there
                switch = switch_length(text)
                before, after = (self._result({"input_ids": each[None]}) for each in (ids[:switch], ids))
                tensors[f"{name}/result"] = torch.cat([before, after[switch:]])
                continue
            given[name] = inputs
            tensors |= {f"{name}/{key}": each for key, each in self._traced(len(ids), inputs).items()}
            if media.ids:  # our embedding gives the media's features too
                paths = {family.own_name(path): path for path, _ in self.network.named_modules()}
                tensors[f"{name}/{paths['embed_tokens']}/out"] = tensors[f"{name}/{paths['layers.0']}/in"]
        return tensors, given

    def wobble(self, result: Tensor, inputs: dict[str, Tensor]) -> float:
        """How far the result moves when each linear layer's output is off in its last bits."""
        generator = torch.Generator().manual_seed(0)

        def nudge(module: nn.Module, args: Any, output: Any) -> Any:
            is_plain = isinstance(output, Tensor)
            return output * (1 + _NUDGE * torch.randn(output.shape, generator=generator)) if is_plain else output

        with ExitStack() as hooks:
            self.is_nudged = True
            hooks.callback(setattr, self, "is_nudged", False)
            for module in self.network.modules():
                if isinstance(module, nn.Linear):
                    hooks.enter_context(module.register_forward_hook(nudge))
            return float((self._result(inputs) - result).nan_to_num(0).abs().max())

    def _traced(self, tokens: int, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        recorder, head = _Recorder(tokens), self.network.get_output_embeddings()
        with ExitStack() as hooks:
            for path, module in self.network.named_modules():
                if path and next(module.parameters(), None) is not None and module is not head:
                    enter, leave = partial(recorder.enter, path), partial(recorder.leave, path)
                    hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(leave))
            return {"result": self._result(inputs)} | recorder.recorded()

    def _result(self, inputs: dict[str, Tensor]) -> Tensor:
        with reading(f"the output of transformers' {type(self.network).__name__}"), quietly():
            output = self.network(use_cache=False, **inputs)
        if self.task == "generate":
            return output.logits[0].float().log_softmax(-1)[:, self.scored]
        return (output.logits if self.task == "classify" else output.last_hidden_state)[0].clone()


def _sequences(config: Any, longest: int, generator: torch.Generator) -> dict[str, Tensor]:
    """Three within the RoPE threshold, of which two begin alike; then, if the context allows, some beyond it."""
    switch, longest = switch_length(config), longest - 3
    edge = min(switch or ROPE_THRESHOLD, longest)
    if edge < 16:
        raise InputError(f"a context or RoPE threshold of {edge} tokens is too short to verify")
    lengths = {"short": edge * 23 // 64, "chunked": edge * 53 // 64, "sibling": edge * 41 // 64}
    if longest >= edge + 8:
        lengths |= {"long": min(edge + 15, longest)} | ({"crossing": edge + 3} if switch else {})
    # The ends of a vocabulary are where special tokens lie.
    low, high = config.vocab_size // 50, max(config.vocab_size * 3 // 4, 1)
    sequences = {name: torch.randint(low, high, (length,), generator=generator) for name, length in lengths.items()}
    for ids in sequences.values():
        ids[ids == getattr(config, "pad_token_id", None)] += 1
        if ngrams := Ngrams.of(config):  # they restart there
            ids[9::10] = ngrams.end
    sequences["sibling"][: edge * 26 // 64] = sequences["chunked"][: edge * 26 // 64]
    return sequences


def by_token(value: Any, tokens: int) -> Tensor | None:
    """The first tensor of a module's inputs or outputs, with tokens as its first axis; None if it has no such form."""
    while isinstance(value, tuple | list) and value:
        value = value[0]
    if not isinstance(value, Tensor):
        return None
    if value.shape[:2] == (1, tokens) and (tokens > 1 or value.ndim > 2):
        return value[0]
    return value if value.shape[:1] == (tokens,) else None


def routing_of(args: tuple[Any, ...]) -> tuple[Tensor, Tensor] | None:
    """The chosen experts and their weights, if these are the arguments of a module of experts."""
    fits = len(args) > 2 and all(isinstance(each, Tensor) and each.ndim == 2 for each in args[:3])
    return (args[1], args[2]) if fits and args[1].shape == args[2].shape and not args[1].is_floating_point() else None


def _as_in_later_releases(module: Any, args: tuple[Any, ...], output: Any) -> Any:
    """Return a module's output, with two differences of LongCat in transformers 5.17 undone.

    There its router gives no logits, and its experts add the identity experts themselves.
    """
    kind = type(module).__name__
    if kind == "LongcatFlashTopkRouter" and len(output) == 2:
        return nn.functional.linear(args[0].flatten(0, -2).float(), module.classifier.weight.float())
    if kind == "LongcatFlashExperts" and hasattr(module, "identity_expert"):
        hidden, experts, weights = args
        return module.forward(hidden, experts, weights * (experts < module.num_routed_experts))
    return output


class _Recorder:
    def __init__(self, tokens: int) -> None:
        self.tokens, self.calls = tokens, Counter[str]()
        self.found: dict[str, Tensor] = {}
        self.copies: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}

    def enter(self, path: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.calls[path] += 1
        self._keep(f"{path}/in", self._by_head(module, args or kwargs.get("hidden_states")))
        for name, each in zip(("experts", "weights"), routing_of(args) or (), strict=False):
            self._keep(f"{path}/{name}", each)

    def leave(self, path: str, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        self._keep(f"{path}/out", self._by_head(module, _as_in_later_releases(module, args, output)))

    def _by_head(self, module: nn.Module, value: Any) -> Any:
        """A gated norm may have a row for each head of each token."""
        first = value[0] if isinstance(value, tuple) else value
        is_flat = type(module).__name__.endswith("NormGated") and first.ndim == 2 and len(first) % self.tokens == 0
        return first.reshape(self.tokens, -1) if is_flat else value

    def recorded(self) -> dict[str, Tensor]:
        """A module that ran twice has no one input."""
        return {key: each for key, each in self.found.items() if self.calls[key.partition("/")[0]] == 1}

    def _keep(self, key: str, value: Any) -> None:
        if (tensor := by_token(value, self.tokens)) is not None:
            # One module's output is the next one's input. The original is held so that its address stays its own.
            identity = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor._version
            if identity not in self.copies:
                self.copies[identity] = tensor, tensor.clone(memory_format=torch.contiguous_format)
            self.found[key] = self.copies[identity][1]
