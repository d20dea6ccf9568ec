"""Hooks that compare what enters and leaves each module with the reference, then put the reference's in its place.

So an error never spreads. A wrong output is the module's own fault, and a wrong input that of the module around it.
"""

import re
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from tritium.kernels.moe.grouping import NO_EXPERT
from tritium.models.decoder import Decoder
from tritium.models.layers.attention import Attention, CrossAttention
from tritium.models.layers.compressed import CompressedAttention
from tritium.models.layers.embedding import Embedding
from tritium.models.layers.experts import Experts
from tritium.models.layers.indexer import Selector
from tritium.models.layers.linear import Linear
from tritium.models.layers.mlp import MLP, GatedMLP
from tritium.models.layers.moe import MoE
from tritium.models.layers.ngram_embedding import NgramEmbedding
from tritium.models.layers.norm import LayerNorm, RMSNorm
from tritium.models.layers.recurrent import GatedNorm, Recurrent
from tritium.models.model import Model
from tritium.models.weights.shard import Share
from tritium.models.weights.weight import Weight
from tritium.perf.verify.reference import Reference, by_token, routing_of
from tritium.perf.verify.selections import as_selection, shortfalls

Routing = tuple[Tensor, Tensor]  # experts and their weights
# Of the largest value of a token's vector, in float32.
TOLERANCE = 1e-4
# They see only some tokens, so the model's results stand for them.
HEADS = ("lm_head", "score", "embedder")
_HINTS: dict[Any, str] = {
    Attention: "the rotary style and settings, the scale, the window, the soft cap, and the norms of queries and keys",
    Recurrent: "the order of the first product's parts, the convolution, the step's bias and limits, and the decay",
    GatedNorm: "the size of its groups, its epsilon, and whether the gate comes before the norm",
    CompressedAttention: "the rotary settings, the window, the sinks, the compressor, and the indexer's choice",
    (GatedMLP, MLP): "the activation, and which of the gate and up projections comes first",
    MoE: "the router: its scores, groups and scale, how many experts it picks, and whether weights are normalised",
    Experts: "the experts' activation, biases and layout",
    (RMSNorm, LayerNorm): "the kind of norm, its epsilon, and the offset of its weight",
    CrossAttention: "the encoder's output, the projections of its keys and values, and the scale",
    Embedding: "its scale and its indices; at the positions of media, the encoder",
    NgramEmbedding: "the hash of each table, what ends an n-gram, and the mean",
    Linear: "its bias, and whether the weight is stored transposed",
}


@dataclass
class Finding:
    module: str  # the reference's name for it, where it has one
    what: str
    error: float | None = None  # None if it could not be measured
    where: str = ""
    hint: str = ""


class Probe:
    """Set `places` before each step: its entries as (sequence, start, stop)."""

    def __init__(self, model: Model, reference: Reference) -> None:
        self.model, self.tensors = model, reference.tensors
        self.places: list[tuple[str, int, int]] = []
        self.feeds = True  # else only tokens and routing are the reference's, since a near tie may fall either way
        self.findings: list[Finding] = []
        self.errors: dict[str, float] = {}  # the largest of each module that was compared
        self.ran: set[str] = set()
        self.open: list[str] = []
        self.latest = ""
        own_name = model.own_name if isinstance(model, Decoder) else "network.{}".format
        self.twins = {own_name(name): name for name in reference.modules}
        self.modules = {name: each for name, each in model.named_modules() if name.partition(".")[0] not in HEADS}
        # An encoder runs outside steps. What it gives is compared where it arrives.
        apart = re.compile("|".join([*(rf"^{name}\b" for name in model.towers), r"encoder_attn\.[kv]_proj"]))
        self.modules = {name: each for name, each in self.modules.items() if not apart.search(name)}
        self.layers = set(model.layers) if isinstance(model, Decoder) else set()
        if not isinstance(model, Decoder):  # all else is transformers' own code
            ours: Any = model.attention_modules
            is_routed = {name for name, twin in self.twins.items() if f"short/{twin}/experts" in self.tensors}
            self.modules = {
                name: each for name, each in self.modules.items() if each in ours or name in is_routed or not name
            }
        model.run_layers = partial(self._run_on_reference_tokens, model.run_layers)  # type: ignore[method-assign]
        for name, module in list(self.modules.items())[1:]:
            if isinstance(module, GatedMLP):
                module.fused_gate_up = None  # it would pass by the first product's hooks
            module.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True)
            module.register_forward_hook(partial(self._leave, name))
        selectors = [name for name, each in self.modules.items() if isinstance(each, Selector)]
        indexers = [name for name in reference.modules if name.endswith(".indexer")]
        for name, twin in zip(selectors, indexers, strict=False):
            self.modules[name].register_forward_hook(partial(self._force_selection, twin))

    def unmatched(self) -> list[str]:
        """Modules with weights of their own that ran, and met nothing to be compared with."""
        weighted = (name for name in self.modules if name in self.ran and _has_own_weights(self.modules[name]))
        return [name for name in weighted if name not in self.errors and isinstance(self.model, Decoder)]

    def label(self, name: str) -> str:
        return self.twins.get(name, name) or "the model"

    def _expected(self, key: str) -> Tensor | None:
        parts = [self.tensors.get(f"{sequence}/{key}") for sequence, _, _ in self.places]
        if any(part is None for part in parts):
            return None
        return torch.cat(
            [part[start:stop] for part, (_, start, stop) in zip(parts, self.places, strict=True) if part is not None]
        )

    def _run_on_reference_tokens(self, run_layers: Any, *args: Any) -> Any:
        self._force_tokens(args)
        return run_layers(*args)

    def _force_tokens(self, args: tuple[Any, ...]) -> None:
        ids, wanted = args[0].input_ids, self._expected("ids")
        assert wanted is not None
        ids.copy_(ids.where(ids < 0, wanted.to(ids)))
        pieces = ids.split([stop - start for _, start, stop in self.places])
        for row, own, (_, start, stop) in zip(args[0].rows.tolist(), pieces, self.places, strict=False):
            args[0].tokens[row, start:stop] = own
        self.open, self.latest = [], ""

    def _force_selection(self, twin: str, selector: Selector, args: tuple[Any, ...], own: Tensor) -> Tensor:
        parts = (
            as_selection(self.tensors[f"{sequence}/{twin}/out"][start:stop], start, selector)
            for sequence, start, stop in self.places
        )
        theirs = torch.cat([*parts]).to(own.device)
        if (error := float(shortfalls(selector, args, own, theirs).max())) > TOLERANCE:
            hint = "the rotary style of its queries and keys, their norms, and the weights of its heads"
            self.findings.append(Finding(twin, "it selects other keys", error, hint=hint))
        return theirs

    def _parts(self, name: str) -> list[str]:
        module = self.modules[name]
        return module.part_names(name) if isinstance(module, Linear) else [name]

    def _enter(self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.ran.add(name)
        parent, twin = self.open[-1] if self.open else "", self.twins.get(self._parts(name)[0])
        self.open.append(name)
        between = (
            f"between {self.label(self.latest)} and" if self.latest.startswith(parent) and self.latest else "before"
        )
        if (routing := routing_of(args)) and (ids := self._expected(f"{twin}/experts")) is not None:
            weights = self._expected(f"{twin}/weights")
            assert weights is not None
            if isinstance(module, Experts):
                routing, (ids, weights) = _alike(module, routing, (ids, weights))
            if self.feeds:  # by weight, in order of size: which of two equal experts is chosen is no fault
                got, expected = (each.sort(-1).values for each in (routing[1], weights))
                self._compare(parent, f"the router's weights differ, {between} {self.label(name)}", got, expected)
            if ids.shape == routing[0].shape:
                args = args[0], ids.to(routing[0]), weights.to(routing[1]), *args[3:]
        given = args or (kwargs.get("hidden_states"),)
        is_vector = isinstance(given[0], Tensor) and given[0].is_floating_point()
        if not self.feeds or not is_vector or (wanted := self._expected(f"{twin}/in")) is None:
            return args, kwargs
        # A layer, or a norm with a residual, gets the stream as a sum of tensors.
        is_sum = module in self.layers or isinstance(module, RMSNorm | LayerNorm)
        terms = list(takewhile(_is_term, given)) if is_sum else [given[0]]
        if self._compare(
            parent, f"it differs {between} {self.label(self._parts(name)[0])}", _total(module, terms), wanted
        ):
            fed = _as_terms(module, wanted, terms)
            return ((*fed, *args[len(fed) :]), kwargs) if args else (args, kwargs | {"hidden_states": fed[0]})
        return args, kwargs

    def _leave(self, name: str, module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        self.open.pop()
        parts, outputs = self._parts(name), output if isinstance(output, tuple) else (output,)
        # With shared experts among them, experts give the whole mixture's output.
        twins = self.open[-1:] if isinstance(module, Experts) and module.fused else parts
        expected = [self._expected(f"{self.twins.get(part)}/out") for part in twins]
        after = f", after {self.label(self.latest)}" if self.latest.startswith(f"{name}.") else ""
        self.latest = parts[-1]
        if not self.feeds or not isinstance(outputs[0], Tensor) or any(each is None for each in expected):
            return output
        terms = list(takewhile(_is_term, outputs) if module in self.layers else outputs[:1])
        got, wanted = _total(module, terms), [each for each in expected if each is not None]
        if isinstance(module, Linear):
            wanted = [_reordered(*each) for each in zip(wanted, module.pieces, strict=True)]
        pieces = got.split([*module.parts.values()], -1) if isinstance(module, Linear) and module.parts else [got]
        fits = [
            self._compare(*each, name=name)
            for each in zip(parts, [f"its output differs{after}"] * len(parts), pieces, wanted, strict=True)
        ]
        if not all(fits):
            return output
        fed = (*_as_terms(module, torch.cat(wanted, -1), terms), *outputs[len(terms) :])
        return fed if isinstance(output, tuple) else fed[0]

    def _compare(self, blamed: str, what: str, got: Tensor, expected: Tensor, name: str | None = None) -> bool:
        """False if their shapes differ, so that one cannot stand in for the other."""
        module = self.modules.get(name or blamed)
        hint = next((hint for kind, hint in _HINTS.items() if isinstance(module, kind)), "")
        own = by_token(got, len(expected))
        if own is None or own.numel() != expected.numel():
            shapes = f"{what}: its shape is {list(got.shape)}, and the reference's {list(expected.shape)}"
            self.findings.append(Finding(self.label(blamed), shapes))
            return False
        own, expected = (each.cpu().reshape(len(expected), -1).double() for each in (own, expected))
        least = 1 if expected.shape[1] == 1 else 1e-6  # a lone value, such as a gate's, may be near 0 by chance
        errors = ((own - expected).abs().amax(1) / expected.abs().amax(1).clamp(min=least)).nan_to_num(1e30)
        if name:
            self.errors[name] = max(self.errors.get(name, 0), float(errors.max()))
        if errors.max() > TOLERANCE:
            tokens = [(position, stop - start) for _, start, stop in self.places for position in range(start, stop)]
            position, run = tokens[int((errors > TOLERANCE).int().argmax())]
            where = f"first at position {position}, in {'decode' if run == 1 else 'prefill'}"
            self.findings.append(Finding(self.label(blamed), what, float(errors.max()), where, hint))
        return True


def _reordered(output: Tensor, pieces: list[Share]) -> Tensor:
    """A product may take a stored weight's rows in another order, or only some of them."""
    return output if pieces[0].size == pieces[0].whole else torch.cat([output[..., each.stored] for each in pieces], -1)


def _has_own_weights(module: nn.Module) -> bool:
    return bool(module._parameters) or any(isinstance(child, Weight) for child in module.children())


def _alike(experts: Experts, own: Routing, theirs: Routing) -> tuple[Routing, Routing]:
    """Both routings with our shared experts, which the reference has apart, and with no weight for identities."""
    ids, weights = (
        torch.cat([their.to(ours), ours[:, ours.shape[1] - experts.fused :]], 1)
        for ours, their in zip(own, (theirs[0].where(theirs[0] < experts.count, NO_EXPERT), theirs[1]), strict=True)
    )
    return (own[0], own[1].where(own[0] >= 0, 0)), (ids, weights.where(ids >= 0, 0))


def _total(module: Any, terms: list[Tensor]) -> Tensor:
    """A layer whose carry is no plain sum has `residual_of` and `carry_of`."""
    return module.residual_of(terms) if hasattr(module, "residual_of") else sum(terms[1:], terms[0])


def _as_terms(module: Any, total: Tensor, like: list[Tensor]) -> list[Tensor]:
    if hasattr(module, "carry_of"):
        return list(module.carry_of(total.to(like[0])))
    return [*map(torch.zeros_like, like[:-1]), total.to(like[-1]).reshape(like[-1].shape).clone()]


def _is_term(value: Any) -> bool:
    """Of the residual stream. A carry's integers, such as a selection, follow them."""
    return isinstance(value, Tensor) and value.is_floating_point()
