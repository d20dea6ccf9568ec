"""Hooks that compare each module's input and output with the reference's, and then substitute the reference's.

Substitution keeps an error from spreading. So a wrong output is the fault of the module itself, and a wrong input is
the fault of the module that contains it.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tritium.kernels.moe.grouping import NO_EXPERT
from tritium.models.decoder import Decoder
from tritium.models.layers.attention.compressed import CompressedAttention
from tritium.models.layers.attention.indexer import Selector
from tritium.models.layers.attention.standard import Attention, CrossAttention
from tritium.models.layers.embedding import Embedding
from tritium.models.layers.linear import Linear
from tritium.models.layers.mlp import MLP, GatedMLP
from tritium.models.layers.moe.experts import Experts
from tritium.models.layers.moe.mixture import MoE
from tritium.models.layers.ngram_embedding import NgramEmbedding
from tritium.models.layers.norm import LayerNorm, RMSNorm
from tritium.models.layers.recurrent.base import GatedNorm, Recurrent
from tritium.models.layers.recurrent.short_convolution import ShortConvolution
from tritium.models.model import Model
from tritium.models.weights.shard import Share
from tritium.models.weights.weight import Weight
from tritium.perf.verify.module_io import Routing, by_token, routing_of
from tritium.perf.verify.reference import Reference
from tritium.perf.verify.selections import as_selection, score_gaps

# The error allowed in float32, as a share of the largest value of a token's vector.
TOLERANCE = 1e-4
# These modules see only some tokens, so they are judged by the model's results.
HEADS = ("lm_head", "score", "embedder")
# What to check when a module of each kind differs. The first kind that matches is used.
_HINTS: dict[Any, str] = {
    Attention: "the rotary style and settings, the scale, the window, the soft cap, and the norms of queries and keys",
    Recurrent: "the order of the first product's parts, the convolution, the step's bias and limits, and the decay",
    ShortConvolution: "the order of the first product's parts, and the size and bias of the convolution",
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
    """One difference from the reference. The fields' names are those of the JSON report."""

    module: str  # the reference's name for it, where it has one
    what: str
    error: float | None = None  # None if it could not be measured
    where: str = ""
    hint: str = ""


class Chunk(NamedTuple):
    """The positions of one of the reference's sequences that a step computes."""

    sequence: str
    start: int
    stop: int


class Probe:
    """Hooks into a model, and collects its differences from the reference. Set `chunks` before each step."""

    def __init__(self, model: Model, reference: Reference) -> None:
        self.model = model
        self.tensors = reference.tensors
        self.chunks: list[Chunk] = []
        # Whether modules' inputs and outputs are replaced by the reference's. Tokens, routing and the keys that sparse
        # attention selects are always replaced, since a near tie may fall either way.
        self.substitutes = True

        self.findings: list[Finding] = []
        self.errors: dict[str, float] = {}  # the largest error of each module that was compared
        self.has_run: set[str] = set()
        self.call_stack: list[str] = []  # the modules that are running, outermost first
        self.last_finished = ""

        to_tritium_name = model.own_name if isinstance(model, Decoder) else "network.{}".format
        self.reference_names = {to_tritium_name(name): name for name in reference.modules}
        self.layers = set(model.layers) if isinstance(model, Decoder) else set()
        self.modules = self._modules_to_compare()
        self._install_hooks(reference)

    @property
    def running_module(self) -> str:
        """The name of the innermost module that is running. The model itself has the empty name."""
        return self.call_stack[-1] if self.call_stack else ""

    def not_compared(self) -> list[str]:
        """Return the modules that have weights and ran, but had nothing in the reference to be compared with."""
        if self.model.is_fallback:
            return []
        uncompared = self.has_run - self.errors.keys()
        return [name for name, module in self.modules.items() if name in uncompared and _has_own_weights(module)]

    def label(self, name: str) -> str:
        """Return what a report calls a module: the reference's name for it, where it has one."""
        return self.reference_names.get(name, name) or "the model"

    def _modules_to_compare(self) -> dict[str, nn.Module]:
        """Return the modules that run within a step, on all of its tokens, and whose code is tritium's."""
        # An encoder runs outside steps. Its output is compared where it arrives.
        tower_patterns = [rf"^{name}\b" for name in self.model.towers]
        outside_steps = re.compile("|".join([*tower_patterns, r"encoder_attn\.[kv]_proj"]))
        modules = {
            name: module
            for name, module in self.model.named_modules()
            if name.partition(".")[0] not in HEADS and not outside_steps.search(name)
        }
        if not self.model.is_fallback:
            return modules
        if isinstance(self.model, Decoder):  # a traced model; all between its products is transformers' own code
            return {name: own for name, own in modules.items() if isinstance(own, Linear | Experts) or not name}

        # In transformers' own model object, only attention is tritium's.
        attention_modules: Any = self.model.attention_modules
        routed = {
            name
            for name, reference_name in self.reference_names.items()
            if f"short/{reference_name}/experts" in self.tensors
        }
        return {
            name: module
            for name, module in modules.items()
            if module in attention_modules or name in routed or not name
        }

    def _install_hooks(self, reference: Reference) -> None:
        """Hook into the start of each step, the modules to compare, and the indexers' selections."""
        model = self.model
        model.run_layers = partial(self._run_on_reference_tokens, model.run_layers)  # type: ignore[method-assign]
        for name, module in self.modules.items():
            if module is model:
                continue
            if isinstance(module, GatedMLP):
                module.fused_gate_up = None  # the fused op would bypass the hooks of the first product
            if isinstance(module, MoE):
                module.fused_route = None  # its grouping would not follow the substituted routing
            module.register_forward_pre_hook(partial(self._on_enter, name), with_kwargs=True)
            module.register_forward_hook(partial(self._on_leave, name))

        selectors = [module for module in self.modules.values() if isinstance(module, Selector)]
        indexer_names = [name for name in reference.modules if name.endswith(".indexer")]
        for selector, indexer_name in zip(selectors, indexer_names, strict=False):
            selector.register_forward_hook(partial(self._substitute_selection, indexer_name))

    def _expected(self, key: str) -> Tensor | None:
        """Return the reference's tensor for this step's tokens, or None if one of the sequences lacks it."""
        slices = []
        for chunk in self.chunks:
            tensor = self.tensors.get(f"{chunk.sequence}/{key}")
            if tensor is None:
                return None
            slices.append(tensor[chunk.start : chunk.stop])
        return torch.cat(slices)

    def _part_names(self, name: str) -> list[str]:
        """Return the modules that this one stands for: a fused linear layer stands for several."""
        module = self.modules[name]
        return module.part_names(name) if isinstance(module, Linear) else [name]

    def _run_on_reference_tokens(self, run_layers: Callable[..., Any], context: Any, *args: Any) -> Any:
        """Put the reference's tokens in place of the sampled ones, in the step and in the table, and run the layers."""
        ids = context.input_ids
        expected_ids = self._expected("ids")
        assert expected_ids is not None
        ids.copy_(ids.where(ids < 0, expected_ids.to(ids)))  # a negative id stands for a supplied embedding

        ids_by_chunk = ids.split([chunk.stop - chunk.start for chunk in self.chunks])
        for row, chunk_ids, chunk in zip(context.rows.tolist(), ids_by_chunk, self.chunks, strict=False):
            context.tokens[row, chunk.start : chunk.stop] = chunk_ids
        self.call_stack = []
        self.last_finished = ""
        return run_layers(context, *args)

    def _substitute_selection(
        self, indexer_name: str, selector: Selector, args: tuple[Any, ...], selected: Tensor
    ) -> Tensor:
        """Compare an indexer's selection with the reference's, and return the reference's."""
        selections = []
        for chunk in self.chunks:
            recorded = self.tensors[f"{chunk.sequence}/{indexer_name}/out"][chunk.start : chunk.stop]
            selections.append(as_selection(recorded, chunk.start, selector))
        expected = torch.cat(selections).to(selected.device)

        error = float(score_gaps(selector, args, selected, expected).max())
        if error > TOLERANCE:
            hint = "the rotary style of its queries and keys, their norms, and the weights of its heads"
            self.findings.append(Finding(indexer_name, "it selects other keys", error, hint=hint))
        return expected

    def _on_enter(self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Compare a module's input, and return its arguments with the reference's input substituted."""
        parent = self.running_module
        self.has_run.add(name)
        self.call_stack.append(name)
        args = self._substitute_routing(name, parent, args)

        inputs = args or (kwargs.get("hidden_states"),)
        if not self.substitutes or not _is_float_tensor(inputs[0]):
            return args, kwargs
        first_part = self._part_names(name)[0]
        expected = self._expected(f"{self.reference_names.get(first_part)}/in")
        if expected is None:
            return args, kwargs

        # A layer, or a norm with a residual, gets the residual stream as several tensors that add up to it.
        takes_terms = module in self.layers or isinstance(module, RMSNorm | LayerNorm)
        terms = _leading_terms(inputs if takes_terms else inputs[:1])
        what = f"it differs {self._location(parent, first_part)}"
        if not self._compare(parent, what, _sum_terms(module, terms), expected):
            return args, kwargs

        substitutes = _split_into_terms(module, expected, terms)
        if args:
            return (*substitutes, *args[len(substitutes) :]), kwargs
        return args, kwargs | {"hidden_states": substitutes[0]}

    def _substitute_routing(self, name: str, parent: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Return a module's arguments. If they hold a routing, compare it and substitute the reference's."""
        routing = routing_of(args)
        if routing is None:
            return args
        reference_name = self.reference_names.get(self._part_names(name)[0])
        expected_experts = self._expected(f"{reference_name}/experts")
        if expected_experts is None:
            return args
        expected_weights = self._expected(f"{reference_name}/weights")
        assert expected_weights is not None
        expected = Routing(expected_experts, expected_weights)

        module = self.modules[name]
        if isinstance(module, Experts):
            expected = _in_tritium_form(module, expected, routing)
            routing = _without_identity_weights(routing)
        if self.substitutes:
            # Only the sorted weights are compared: which of two equal experts is chosen is no fault.
            what = f"the router's weights differ, {self._location(parent, name)}"
            self._compare(parent, what, routing.weights.sort(-1).values, expected.weights.sort(-1).values)
        if expected.experts.shape != routing.experts.shape:
            return args
        return args[0], expected.experts.to(routing.experts), expected.weights.to(routing.weights), *args[3:]

    def _location(self, parent: str, name: str) -> str:
        """Say where in `parent` the input of `name` was computed: after the last sibling that ran, if there is one."""
        if self.last_finished and self.last_finished.startswith(parent):
            return f"between {self.label(self.last_finished)} and {self.label(name)}"
        return f"before {self.label(name)}"

    def _on_leave(self, name: str, module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        """Compare a module's output, and return it with the reference's output substituted."""
        self.call_stack.pop()
        part_names = self._part_names(name)
        what = "its output differs"
        if self.last_finished.startswith(f"{name}."):
            what += f", after {self.label(self.last_finished)}"
        self.last_finished = part_names[-1]

        outputs = output if isinstance(output, tuple) else (output,)
        if not self.substitutes or not isinstance(outputs[0], Tensor):
            return output
        expected_parts = self._expected_outputs(module, part_names)
        if expected_parts is None:
            return output

        terms = _leading_terms(outputs) if module in self.layers else [outputs[0]]
        total = _sum_terms(module, terms)
        actual_parts: Sequence[Tensor] = [total]
        if isinstance(module, Linear) and module.parts:
            actual_parts = total.split(list(module.parts.values()), -1)
        shapes_match = True
        for part_name, actual, expected in zip(part_names, actual_parts, expected_parts, strict=True):
            shapes_match &= self._compare(part_name, what, actual, expected, output_of=name)
        if not shapes_match:
            return output

        substitutes = _split_into_terms(module, torch.cat(expected_parts, -1), terms)
        if isinstance(output, tuple):
            return (*substitutes, *outputs[len(terms) :])
        return substitutes[0]

    def _expected_outputs(self, module: nn.Module, part_names: list[str]) -> list[Tensor] | None:
        """Return the reference's output for each part of a module that has just finished, or None if it lacks one."""
        if isinstance(module, Experts) and module.fused:
            # With the shared experts among them, the experts give the output of the whole mixture.
            part_names = self.call_stack[-1:]
        if isinstance(module, MoE) and part_names[0] not in self.reference_names:
            # The reference has its router and its experts loose in the layer.
            part_names = [f"{part_names[0]}.experts"]
        outputs = []
        for part_name in part_names:
            output = self._expected(f"{self.reference_names.get(part_name)}/out")
            if output is None:
                return None
            outputs.append(output)
        if isinstance(module, Linear):
            return [_in_loaded_order(output, pieces) for output, pieces in zip(outputs, module.pieces, strict=True)]
        return outputs

    def _compare(self, blamed: str, what: str, actual: Tensor, expected: Tensor, output_of: str | None = None) -> bool:
        """Add a finding against the module `blamed` if two tensors [tokens, ...] differ.

        If they are the output of a module, its error is kept too. Return False if their shapes differ, so that one
        cannot be substituted for the other.
        """
        actual_rows = by_token(actual, len(expected))
        if actual_rows is None or actual_rows.numel() != expected.numel():
            shapes = f"{what}: its shape is {list(actual.shape)}, and the reference's {list(expected.shape)}"
            self.findings.append(Finding(self.label(blamed), shapes))
            return False

        errors = _relative_errors(actual_rows, expected)
        max_error = float(errors.max())
        if output_of:
            self.errors[output_of] = max(self.errors.get(output_of, 0), max_error)
        if max_error > TOLERANCE:
            first_wrong_token = int((errors > TOLERANCE).int().argmax())
            where = self._describe_token(first_wrong_token)
            hint = _hint_for(self.modules.get(output_of or blamed))
            self.findings.append(Finding(self.label(blamed), what, max_error, where, hint))
        return True

    def _describe_token(self, index: int) -> str:
        """Say at which position, and in which phase, the step's token number `index` is."""
        for chunk in self.chunks:
            chunk_len = chunk.stop - chunk.start
            if index < chunk_len:
                break
            index -= chunk_len
        phase = "decode" if chunk_len == 1 else "prefill"
        return f"first at position {chunk.start + index}, in {phase}"


def _relative_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """Return [tokens]: each token's largest error, as a share of its largest expected value."""
    num_tokens = len(expected)
    actual = actual.cpu().reshape(num_tokens, -1).double()
    expected = expected.cpu().reshape(num_tokens, -1).double()
    min_scale = 1 if expected.shape[1] == 1 else 1e-6  # a lone value, such as a gate's, may be near 0 by chance
    scales = expected.abs().amax(1).clamp(min=min_scale)
    return ((actual - expected).abs().amax(1) / scales).nan_to_num(1e30)


def _hint_for(module: nn.Module | None) -> str:
    """Return advice on what to check in a module of this kind, or an empty string."""
    for kind, hint in _HINTS.items():
        if isinstance(module, kind):
            return hint
    return ""


def _has_own_weights(module: nn.Module) -> bool:
    return bool(module._parameters) or any(isinstance(child, Weight) for child in module.children())


def _in_loaded_order(output: Tensor, pieces: list[Share]) -> Tensor:
    """Return the columns of the reference's output for the rows that a linear layer loaded, in the layer's order."""
    if len(pieces) == 1 and pieces[0].size == pieces[0].whole:
        return output
    return torch.cat([output[..., piece.stored] for piece in pieces], -1)


def _in_tritium_form(module: Experts, expected: Routing, actual: Routing) -> Routing:
    """Return the reference's routing as tritium's `Experts` takes it.

    Identity experts, which return their input, become `NO_EXPERT`. The shared experts, which the reference runs as a
    separate module, are appended from `actual`.
    """
    routed_experts = expected.experts.where(expected.experts < module.count, NO_EXPERT)
    first_shared = actual.experts.shape[1] - module.fused
    experts = torch.cat([routed_experts.to(actual.experts), actual.experts[:, first_shared:]], 1)
    weights = torch.cat([expected.weights.to(actual.weights), actual.weights[:, first_shared:]], 1)
    return _without_identity_weights(Routing(experts, weights))


def _without_identity_weights(routing: Routing) -> Routing:
    """Return the routing with a weight of 0 for each identity expert."""
    return Routing(routing.experts, routing.weights.where(routing.experts >= 0, 0))


def _is_float_tensor(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _leading_terms(values: Sequence[Any]) -> list[Tensor]:
    """Return the float tensors at the start of `values`, which add up to the residual stream.

    What else a layer hands on comes after them: integers, such as the keys that sparse attention selected, or a tensor
    with more axes than the first, such as Gemma 4's per-layer inputs.
    """
    return list(takewhile(lambda value: _is_float_tensor(value) and value.ndim <= values[0].ndim, values))


def _sum_terms(module: Any, terms: list[Tensor]) -> Tensor:
    """Return the residual stream that the terms make up. A layer in which that is no plain sum has `residual_of`."""
    if hasattr(module, "residual_of"):
        return module.residual_of(terms)
    return sum(terms[1:], terms[0])


def _split_into_terms(module: Any, total: Tensor, like: list[Tensor]) -> list[Tensor]:
    """Return terms shaped as `like` that make up `total`. This is the inverse of `_sum_terms`."""
    if hasattr(module, "carry_of"):
        return list(module.carry_of(total.to(like[0])))
    zeros = [torch.zeros_like(term) for term in like[:-1]]
    last = like[-1]
    return [*zeros, total.to(last).reshape(last.shape).clone()]
