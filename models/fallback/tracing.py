"""Traces transformers' model on the meta device, and notes which part of the model made each call.

The parts are the *segments* of the trace, numbered in order: the embedding, each layer, what follows the layers up to
the final hidden states, and the head.
"""

import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node
from transformers import PreTrainedModel

from tritium.models.fallback.attention import PROBING, AttentionCall, attending
from tritium.models.fallback.recorder import LENGTHS, Recorder, Untraceable, facts, generalise
from tritium.models.fallback.transformers_model import quietly

_META = torch.device("meta")
# Subclasses of nn.Linear that only spell its product differently.
_PLAIN_LINEARS = {"FalconLinear"}


def attention_call(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
    """The target of the nodes that stand for a call to attention. Such nodes are replaced, never run."""
    raise NotImplementedError


def experts_call(name: str, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """The target of the nodes that stand for a call to the experts of this name. They are replaced, never run."""
    raise NotImplementedError


class Parts(NamedTuple):
    """The names of the main modules in transformers' model."""

    layers: str  # the list of them
    embedding: str
    head: str


@dataclass
class Trace:
    """A model's graph, from `ids`, `positions` and `supplied` embeddings, each [tokens, ...], to its logits."""

    network: Any  # transformers' model, on the meta device
    parts: Parts
    graph: Graph
    attention_calls: list[AttentionCall]  # in the order of their nodes
    streams: dict[int, Node]  # for a segment, the hidden states that enter it
    logits: Node
    buffers: dict[str, Tensor]  # the values of the buffers that checkpoints do not store, such as rotary frequencies

    @property
    def num_layers(self) -> int:
        return len(self.network.get_submodule(self.parts.layers))

    @property
    def hidden(self) -> Node:
        """The final hidden states [1, tokens, hidden], which enter the head."""
        return self.streams[self.num_layers + 2]


def find_parts(network: Any, attention_modules: list[nn.Module]) -> Parts:
    """Return the names of a model's main modules. The layers are the outermost list that has all the attention."""
    names = {module: name for name, module in network.named_modules()}
    lists = (module for module in names if isinstance(module, nn.ModuleList))
    layers = next((layers for layers in lists if set(attention_modules) <= set(layers.modules())), None)
    if layers is None:
        raise Untraceable("its layers are not one list that runs in order")
    embedding = network.get_input_embeddings()
    head = network.get_output_embeddings()
    if not isinstance(embedding, nn.Embedding) or not isinstance(head, nn.Linear):
        raise Untraceable("it lacks a plain embedding table or output layer")
    return Parts(names[layers], names[embedding], names[head])


def trace_network(network: Any, parts: Parts, dtype: torch.dtype, takes_embeddings: bool) -> Trace:
    """Trace a model on the meta device, which is changed for the purpose.

    With `takes_embeddings`, a negative id takes its row of `supplied` in place of the embedding module's output.
    """
    with quietly(), torch.inference_mode(False), torch.no_grad():
        _keep_float32(network, dtype)
        buffers = _derived_buffers(network)
        for module in network.modules():
            _fix_rotary_frequencies(module)
            if type(module).__name__ in _PLAIN_LINEARS:
                module.__class__ = nn.Linear
        network.set_attn_implementation(PROBING)
        first, longer = (_Pass(network, parts, takes_embeddings) for _ in LENGTHS)
        logits = first.run(LENGTHS[0])
        longer.run(LENGTHS[1])

    graph = first.recorder.graph
    generalise(graph, longer.recorder.graph)
    trace = Trace(network, parts, graph, first.attention_calls, first.streams, logits, buffers)
    for node in reversed(graph.nodes):
        is_needed = node.users or node.op == "placeholder" or node is logits or facts(node).has_effect
        if not is_needed:
            graph.erase_node(node)
    return trace


def is_experts(module: nn.Module) -> bool:
    """Return whether a module has transformers' experts interface: (x, ids, weights) to the weighted sum."""
    return hasattr(module, "_apply_gate") and hasattr(module, "is_transposed")


class _Pass:
    """One recording of a model, with the hooks that follow it through its segments."""

    def __init__(self, network: Any, parts: Parts, takes_embeddings: bool) -> None:
        self.network = network
        self.parts = parts
        self.takes_embeddings = takes_embeddings
        self.layers = network.get_submodule(parts.layers)
        self.recorder = Recorder(dict(network.named_parameters()) | dict(network.named_buffers()))
        self.attention_calls: list[AttentionCall] = []
        self.streams: dict[int, Node] = {}
        self.last_layer_end: Node | None = None  # the last node of the latest layer
        self.backbone_end: Node | None = None

    def run(self, length: int) -> Node:
        """Record the model on `length` tokens, and return the node of its logits."""
        embedding = self.network.get_submodule(self.parts.embedding)
        ids = self._placeholder("ids", torch.int32, length)
        positions = self._placeholder("positions", torch.int32, length)
        supplied = self._placeholder("supplied", embedding.weight.dtype, length, embedding.embedding_dim)

        def take_supplied(module: nn.Module, args: Any, rows: Tensor) -> Tensor:
            return torch.where(ids[:, None] < 0, supplied, rows)

        with ExitStack() as hooks:
            self._install_hooks(hooks)
            if self.takes_embeddings:
                hooks.enter_context(embedding.register_forward_hook(take_supplied))
            with attending(self._attend), self.recorder:
                output = self.network(
                    input_ids=ids.clamp(min=0).long()[None],
                    position_ids=positions.long()[None],
                    attention_mask=torch.ones(1, length, dtype=torch.long, device=_META),
                    use_cache=False,
                )
        self._mark_last_segments()
        return self.recorder.node_of(output.logits)

    def _placeholder(self, name: str, dtype: torch.dtype, *shape: int) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=_META)
        self.recorder.add("placeholder", name, (), {}, tensor)
        return tensor

    def _install_hooks(self, hooks: ExitStack) -> None:
        for index, layer in enumerate(self.layers):
            hooks.enter_context(layer.register_forward_pre_hook(partial(self._enter_layer, index), with_kwargs=True))
            hooks.enter_context(layer.register_forward_hook(self._leave_layer))
        for name, module in self.network.named_modules():
            if is_experts(module):
                hooks.enter_context(patch.object(module, "forward", partial(self._run_experts, name)))
            elif name and not name.startswith(self.parts.layers):
                hooks.enter_context(module.register_forward_hook(self._leave_outer_module))

    def _attend(self, call: AttentionCall) -> Tensor:
        self.attention_calls.append(call)
        result = call.query.new_empty(call.result_shape)
        args = call.query, call.key, call.value, call.sinks
        self.recorder.add("call_function", attention_call, args, {}, result, has_effect=True)
        return result

    def _run_experts(self, name: str, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        result = torch.empty_like(hidden_states)
        self.recorder.add("call_function", experts_call, (name, hidden_states, top_k_index, top_k_weights), {}, result)
        return result

    def _enter_layer(self, index: int, layer: nn.Module, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        segment = index + 1
        if segment <= self.recorder.segment:
            raise Untraceable("its layers are not one list that runs in order")
        if self.last_layer_end is not None:
            for node in self._nodes_after(self.last_layer_end):
                _hoist_if_independent(node)
        self.recorder.segment = segment
        self.streams[segment] = self.recorder.node_of(args[0] if args else keywords["hidden_states"])

    def _leave_layer(self, layer: nn.Module, args: Any, output: Any) -> None:
        hidden = output if isinstance(output, Tensor) else output[0]
        self.streams[self.recorder.segment + 1] = self.recorder.node_of(hidden)
        self.last_layer_end = self._last_node()

    def _leave_outer_module(self, module: nn.Module, args: Any, output: Any) -> None:
        if hasattr(output, "last_hidden_state"):  # of several backbones, the outermost finishes last
            self.streams[len(self.layers) + 2] = self.recorder.node_of(output.last_hidden_state)
            self.backbone_end = self._last_node()

    def _mark_last_segments(self) -> None:
        if self.last_layer_end is None or self.backbone_end is None:
            raise Untraceable("its layers are not one list that runs in order")
        for node in self._nodes_after(self.last_layer_end):
            facts(node).segment = len(self.layers) + 1
        for node in self._nodes_after(self.backbone_end):
            facts(node).segment = len(self.layers) + 2

    def _last_node(self) -> Node:
        return next(iter(reversed(self.recorder.graph.nodes)))

    def _nodes_after(self, node: Node) -> list[Node]:
        nodes = []
        while (node := node.next).op != "root":
            nodes.append(node)
        return nodes


def _hoist_if_independent(node: Node) -> None:
    """Move a call between two layers to the embedding, if it reads nothing later. It often has a layer's index."""
    sources = [facts(source) for source in node.all_input_nodes]
    if not facts(node).has_effect and all(source.segment == 0 and not source.is_changed for source in sources):
        facts(node).segment = 0


def _keep_float32(network: Any, dtype: torch.dtype) -> None:
    """Widen the tensors that transformers loads as float32 whatever the model's dtype."""
    patterns = [pattern.replace("*", ".*") for pattern in network._get_dtype_plan(dtype)]
    for name, tensor in network.state_dict(keep_vars=True).items():
        if any(re.search(pattern, name) for pattern in patterns):
            tensor.data = tensor.data.float()


def _derived_buffers(network: Any) -> dict[str, Tensor]:
    """Return the buffers that follow from the config, made on the CPU as transformers does when it loads a model."""
    values: dict[str, Tensor] = {}
    initialisers: dict[nn.Module, Callable[[nn.Module], None]] = {}
    for model in network.modules():
        if isinstance(model, PreTrainedModel):  # inner ones come later, and take over their own modules
            initialisers |= dict.fromkeys(model.modules(), model._init_weights)
    for module_name, module in network.named_modules():
        names = [name for name in module._non_persistent_buffers_set if module._buffers.get(name) is not None]
        if not names:
            continue
        placeholders = dict(module._buffers)
        for name in names:
            module._buffers[name] = torch.zeros_like(placeholders[name], device="cpu")
        initialisers[module](module)
        values |= {f"{module_name}.{name}".lstrip("."): module._buffers[name] for name in names}
        module._buffers.update(placeholders)
    return values


def _fix_rotary_frequencies(module: Any) -> None:
    """Keep a rotary embedding from looking at a step's length. It would act on that only past the context's end."""
    rope_type = getattr(module, "rope_type", None)
    if isinstance(rope_type, dict):
        module.rope_type = {layer_type: _static_rope_type(kind) for layer_type, kind in rope_type.items()}
    elif isinstance(rope_type, str):
        module.rope_type = _static_rope_type(rope_type)


def _static_rope_type(rope_type: str) -> str:
    return "default" if rope_type in ("dynamic", "longrope") else rope_type
