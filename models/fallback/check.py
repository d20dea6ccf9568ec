"""Decides how a model runs through transformers, by trying it at a tiny size before any weight is read.

Each way of running it must give two sequences that share their steps the logits that transformers gives each alone.
"""

import copy
import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tritium.batch.tables import Step
from tritium.errors import InputError
from tritium.kernels.distributed.collectives import Group, Ranks
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.fallback.image_check import image_towers
from tritium.models.fallback.images import FallbackWithImages
from tritium.models.fallback.model import Architecture, Fallback
from tritium.models.fallback.names import Names
from tritium.models.fallback.recorder import Untraceable
from tritium.models.fallback.sharding import layer_plan
from tritium.models.fallback.tracing import find_parts
from tritium.models.fallback.transformers_model import build_network, is_only_multimodal, quietly
from tritium.models.fallback.whole import WholeModel
from tritium.models.layers.linear import Linear
from tritium.models.layers.moe.experts import Experts
from tritium.models.loading.checkpoint import Checkpoint
from tritium.models.loading.loader import fill
from tritium.models.loading.matching import match_tensors
from tritium.models.loading.stored import Stored
from tritium.models.losses import Losses
from tritium.models.model import Model
from tritium.models.setup import ModelSetup
from tritium.models.tiny import tiny_network

_LENGTH = 24
# (sequence, start, stop) of each entry in each step: two prompts in chunks and in both orders, then single tokens.
_STEPS = [[(0, 0, 14), (1, 0, 5)], [(1, 5, 22), (0, 14, 23)], [(1, 22, 23)], [(0, 23, 24), (1, 23, 24)]]
_TOLERANCE = 1e-3


class _Trial(NamedTuple):
    """A tiny model, and its logits for two sequences."""

    config: Any
    network: Any
    ids: Tensor  # [sequences, tokens]
    logits: Tensor  # [sequences, tokens, vocab]
    kernels: Kernels
    setup: ModelSetup

    def agrees(self, logits: Tensor) -> bool:
        return bool((logits - self.logits).abs().max() <= _TOLERANCE * self.logits.std())


@torch.no_grad()
def fallback_family(checkpoint: Checkpoint, config: Any) -> type[Model]:
    """Return the class that runs a checkpoint through transformers. Raise an error with the reason if none can.

    `config` gets the tie between the embedding and the head that the model really has.
    """
    _check_kind(checkpoint, config)
    trial, takes_embeddings = _make_trial(checkpoint, config)
    whole = _check_whole(trial)
    try:
        family, model = _check_traced(checkpoint, config, trial, whole, takes_embeddings)
        _check_real_size(family, config)
    except Exception as error:
        reason = str(error) if isinstance(error, Untraceable) else f"its code cannot be traced ({_summary(error)})"
        losses = Losses.everything(reason)._replace(images=reason if _has_vision(config) else "")
        return type("WholeModel", (WholeModel,), {"losses": losses})

    _declare_tie(config, trial.network)
    has_products = any(isinstance(module, Linear | Experts) for module in model.layers.modules())
    why_plain = "" if has_products else "its layers do not multiply with torch's nn.Linear"
    family.losses = Losses(
        tensor_parallel=_why_not_sharded(family, trial),
        quantisation=why_plain,
        lora=why_plain,
        draft_heads="" if model.has_one_stream else "its layers pass on more than one residual stream",
    )
    return _with_images(family, config, trial) if _has_vision(config) else family


def _has_vision(config: Any) -> bool:
    return getattr(config, "vision_config", None) is not None


def _with_images(family: type[Fallback], config: Any, trial: _Trial) -> type[Fallback]:
    """Return the family with its image encoder, or as it is and with the reason that it takes only text."""
    try:
        towers = image_towers(family.architecture, config, trial.network)
    except InputError as error:
        family.losses = family.losses._replace(images=str(error))
        return family
    return type("Fallback", (FallbackWithImages, family), {"towers": towers})


def _check_kind(checkpoint: Checkpoint, config: Any) -> None:
    """Refuse what the config and the model's class show to be beyond the fallback."""
    generates = config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or is_only_multimodal(config)
    if not generates and not checkpoint.runs_code:
        raise InputError(f"transformers has no causal language model of type {config.model_type!r}")
    known = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type, ""), None)
    if known and not known._can_set_attn_implementation():
        raise InputError("it does not use transformers' attention interface")
    kinds = " ".join(map(str, getattr(config.get_text_config(), "layer_types", None) or ()))
    if re.search("mamba|linear_attention|conv|hybrid|recurrent", kinds):
        raise InputError("it has recurrent or convolutional layers")


def _make_trial(checkpoint: Checkpoint, config: Any) -> tuple[_Trial, bool]:
    """Return the tiny model with transformers' logits, and whether it can take embeddings in place of ids."""
    small, network = tiny_network(checkpoint, config, "generate")
    vocab_size = small.get_text_config().vocab_size
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(min(5, vocab_size - 1), max(vocab_size * 3 // 4, 6), (2, _LENGTH), generator=generator)
    try:
        with quietly():
            logits = torch.cat([network(input_ids=sequence[None], use_cache=False).logits for sequence in ids])
    except Exception as error:
        raise InputError(f"it fails on a packed step ({_summary(error)})") from error
    kernels = Kernels(torch.device("cpu"), torch.float32, "torch")
    setup = ModelSetup("generate", WholeModel.longest(small), 2 * _LENGTH)
    trial = _Trial(small, network, ids, logits, kernels, setup)
    return trial, _takes_embeddings(trial)


def _takes_embeddings(trial: _Trial) -> bool:
    """Return whether the embedding module's output is all that the model needs of the ids, as `inputs_embeds`."""
    network = trial.network
    try:
        with quietly():
            embeddings = network.get_input_embeddings()(trial.ids)
            return trial.agrees(network(inputs_embeds=embeddings, use_cache=False).logits)
    except Exception:
        return False


def _check_whole(trial: _Trial) -> WholeModel:
    """Run transformers' own object on paged attention, and raise unless it is right."""
    try:
        with quietly():
            model = WholeModel(trial.config, trial.kernels, trial.setup, trial.network)
            logits = _in_steps(model, trial)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"it fails on a packed step ({_summary(error)})") from error
    vocab_size = trial.config.get_text_config().vocab_size
    if logits.shape[-1] != vocab_size:
        raise InputError(f"it gives {logits.shape[-1]} logits for a vocabulary of {vocab_size}")
    if not trial.agrees(logits):
        raise InputError("its tokens depend on each other, or on their place in a step, other than through attention")
    return model


def _check_traced(
    checkpoint: Checkpoint, config: Any, trial: _Trial, whole: WholeModel, takes_embeddings: bool
) -> tuple[type[Fallback], Fallback]:
    """Return the class of the traced model and its tiny instance. Raise unless that is right."""
    parts = find_parts(trial.network, whole.attention_modules)
    full_size = build_network(checkpoint, config, "generate", torch.float32, torch.device("meta"))
    architecture = Architecture(checkpoint, parts, Names(full_size, parts), takes_embeddings)
    family: Any = type("Fallback", (Fallback,), {"architecture": architecture})
    model = _traced_model(family, trial, Ranks())
    if not trial.agrees(_in_steps(model, trial)):
        raise Untraceable("its trace does not compute what its code does")
    return family, model


def _check_real_size(family: type[Fallback], config: Any) -> None:
    """Raise unless the model can be traced with its real config and dtype, in which its code may take other paths."""
    kernels = Kernels(torch.device("meta"), config.dtype or torch.bfloat16, "torch")
    family(copy.deepcopy(config), kernels, ModelSetup("generate", _LENGTH, _LENGTH))


def _declare_tie(config: Any, network: Any) -> None:
    is_tied = network.get_input_embeddings().weight is network.get_output_embeddings().weight
    config.tie_word_embeddings = is_tied
    config.get_text_config().tie_word_embeddings = is_tied


def _traced_model(family: type[Fallback], trial: _Trial, ranks: Ranks) -> Fallback:
    """Build the tiny model as a real one is built, and let the loader fill it."""
    config = copy.deepcopy(trial.config)
    _declare_tie(config, trial.network)
    model = family(config, trial.kernels.with_settings(ranks=ranks), trial.setup)
    tensors = trial.network.state_dict()
    stored = {family.own_name(name): Stored(name, tuple(each.shape), loaded=each) for name, each in tensors.items()}
    assignments, fit = match_tensors(model, stored)
    if fit.problems:
        raise Untraceable(f"its tensors do not fit its trace; {fit}")
    fill(assignments)
    return model


def _why_not_sharded(family: type[Fallback], trial: _Trial) -> str:
    """Return why ranks cannot split a model, or nothing if two ranks, each in a thread, get its logits."""
    if not layer_plan(trial.network, family.architecture.parts.layers):
        return "transformers has no tp_plan for it"
    exchange = _Exchange([torch.empty(0)] * 2, threading.Barrier(2))

    def run_rank(model: Fallback) -> Tensor | None:
        try:
            return _in_steps(model, trial)
        except threading.BrokenBarrierError:  # the other rank has the cause
            return None
        except Exception:
            exchange.barrier.abort()
            raise

    try:
        groups = [_ThreadGroup(rank, exchange) for rank in range(2)]
        models = [_traced_model(family, trial, Ranks(attention=group, stage=group)) for group in groups]
        with ThreadPoolExecutor(len(models)) as threads:
            results = list(threads.map(run_rank, models))
    except Exception as error:
        return f"its code fails on a rank's share of its tp_plan ({_summary(error)})"
    is_right = all(logits is not None and trial.agrees(logits) for logits in results)
    return "" if is_right else "its tp_plan changes its logits"


class _Exchange(NamedTuple):
    """Where the threads of a `_ThreadGroup` meet."""

    tensors: list[Tensor]  # one from each rank
    barrier: threading.Barrier


class _ThreadGroup(Group):
    """A group whose ranks are threads of this process."""

    def __init__(self, rank: int, exchange: _Exchange) -> None:
        super().__init__(rank, len(exchange.tensors))
        self.exchange = exchange

    def all_reduce(self, x: Tensor) -> Tensor:
        return x.copy_(self.sum_terms(self.all_gather(x)))

    def all_gather(self, x: Tensor) -> Tensor:
        self.exchange.tensors[self.rank] = x
        self.exchange.barrier.wait()
        gathered = torch.cat(self.exchange.tensors)
        self.exchange.barrier.wait()
        return gathered


@torch.inference_mode()
def _in_steps(model: Model, trial: _Trial) -> Tensor:
    """Return the logits [sequences, tokens, vocab] of the ids, run as `_STEPS` says. Each sequence has one page."""
    kernels = trial.kernels
    caches = [group.allocate(2, _LENGTH, kernels.dtype, kernels.device) for group in model.layer_groups]
    for cache in caches:
        for pool in cache:
            pool.zero_()
    prepares: list[Callable[[Any], None] | None] = [group.prepare(kernels) for group in model.groups]

    logits = torch.empty(0)
    for entries in _STEPS:
        for prepare in filter(None, prepares):
            prepare(SimpleNamespace(key=None))  # the torch implementation plans from the tensors
        step = _make_step(model, trial.ids, entries)
        step_logits = model.head(model(step, caches))
        if not logits.numel():
            logits = torch.zeros(trial.ids.numel(), step_logits.shape[-1])
        logits[step.slots[0]] = step_logits
    return logits.view(*trial.ids.shape, -1)


def _make_step(model: Model, ids: Tensor, entries: list[tuple[int, int, int]]) -> Step:
    """Return the step of some (sequence, start, stop). A token's slot is its place among all the ids."""
    num_groups = len(model.groups)
    slots = torch.cat([row * _LENGTH + torch.arange(start, stop) for row, start, stop in entries])
    rows, starts, stops = torch.tensor(entries).T
    query_starts = torch.tensor([0, *accumulate((stops - starts).tolist())])
    page_ids = torch.arange(2).view(1, 2, 1).expand(num_groups, 2, 1)
    inputs = {declared.name: torch.zeros(len(slots), *declared.shape) for declared in model.inputs}
    per_token = ids.flatten()[slots].int(), (slots % _LENGTH)[None].int(), slots.expand(num_groups, -1)
    return Step(*per_token, query_starts, stops, rows, query_starts, rows, page_ids, inputs, False)


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error)[:120]}"
