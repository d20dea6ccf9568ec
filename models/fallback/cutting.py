"""Cuts a trace into one Python function for each segment: the embedding, each layer, the final norm and the head.

Whatever a segment leaves for later ones is in the carry, with the tokens on its first axis and the hidden states first.
Values that no token affects are not carried. Constants are computed here, once, and the rest by each segment anew.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate

from tritium.models.fallback.blocks import PlainTensors
from tritium.models.fallback.recorder import LENGTHS, Untraceable, facts, num_tokens
from tritium.models.fallback.sharding import Split
from tritium.models.fallback.swapping import layer_cache, layer_context
from tritium.models.fallback.tracing import Trace

_CPU = torch.device("cpu")


class Wiring(NamedTuple):
    """How a layer sits in the carry."""

    reads: tuple[int, ...]  # the places in the carry of the tensors that the layer takes
    next_carry: tuple[int, ...]  # the places of the next carry's tensors in the layer's outputs, followed by the carry


class Cut:
    """Finds what passes between a trace's segments, and writes their functions.

    A function's first argument is the module that has its blocks and, as `plain`, its `PlainTensors`.
    """

    def __init__(self, trace: Trace, splits: Mapping[str, Split], own_name: Callable[[str], str]) -> None:
        self.trace = trace
        self.splits = splits
        self.own_name = own_name
        self.finish_segment = trace.num_layers + 1
        self.head_segment = trace.num_layers + 2
        self.constants: set[Node] = set()
        self.recomputed: set[Node] = set()  # these read only parameters, constants and the number of tokens
        self.nodes: defaultdict[int, list[Node]] = defaultdict(list)  # all others, by segment
        self._classify_nodes()
        self.carries = self._find_carries()  # for each segment, the nodes that enter it
        if self.carries[self.head_segment] != [trace.hidden]:
            raise Untraceable("its head reads more than the final hidden states")
        self._functions: dict[str, Callable[..., Any]] = {}  # by their source

    def embed(self, plain: PlainTensors) -> Callable[..., Any]:
        """Return the function from (ids, positions, supplied) to the first carry."""
        placeholders = [node for node in self.nodes[0] if node.op == "placeholder"]
        return self._function(0, placeholders, self.carries[1], plain)

    def layer(self, index: int, plain: PlainTensors) -> tuple[Callable[..., Any], Wiring]:
        """Return a layer's function from (*tensors, context, cache) to its outputs. Layers of a kind get the same."""
        segment = index + 1
        carry = self.carries[segment]
        used = dict.fromkeys(source for node in self.nodes[segment] for source in node.all_input_nodes)
        inputs = self._stream_first([node for node in used if node in carry], segment)
        outputs = self.outputs(index)
        available = [*outputs, *carry]
        wiring = Wiring(tuple(map(carry.index, inputs)), tuple(map(available.index, self.carries[segment + 1])))
        return self._function(segment, inputs, outputs, plain), wiring

    def outputs(self, index: int) -> list[Node]:
        """Return the nodes that a layer adds to the carry."""
        return [node for node in self.carries[index + 2] if facts(node).segment == index + 1]

    def finish(self, plain: PlainTensors) -> Callable[..., Any]:
        """Return the function from the last carry to a tuple of the final hidden states."""
        return self._function(self.finish_segment, self.carries[self.finish_segment], [self.trace.hidden], plain)

    def head(self, plain: PlainTensors) -> Callable[..., Any]:
        """Return the function from final hidden states to a tuple of their logits."""
        return self._function(self.head_segment, [self.trace.hidden], [self.trace.logits], plain)

    def _classify_nodes(self) -> None:
        for node in self.trace.graph.nodes:
            known = facts(node)
            sources = node.all_input_nodes
            is_pure = node.op not in ("placeholder", "call_module") and not known.has_effect and not known.is_changed
            is_parameter = node.op == "get_attr" and node.target not in self.trace.buffers
            if is_parameter or node.target in (num_tokens, layer_context, layer_cache):
                self.recomputed.add(node)
            elif is_pure and self.constants.issuperset(sources):
                self.constants.add(node)
            elif is_pure and all(source in self.constants or source in self.recomputed for source in sources):
                self.recomputed.add(node)
            else:
                self.nodes[known.segment].append(node)

    def _find_carries(self) -> dict[int, list[Node]]:
        carries: dict[int, list[Node]] = {segment: [] for segment in range(1, self.head_segment + 1)}
        for segment in range(self.head_segment):
            for node in self.nodes[segment]:
                last_use = max((facts(user).segment for user in node.users), default=segment)
                for later in range(segment + 1, last_use + 1):
                    carries[later].append(node)
        return {segment: self._stream_first(carry, segment) for segment, carry in carries.items()}

    def _stream_first(self, nodes: list[Node], segment: int) -> list[Node]:
        return sorted(nodes, key=lambda node: node is not self.trace.streams.get(segment))

    def _function(
        self, segment: int, inputs: Sequence[Node], outputs: Sequence[Node], plain: PlainTensors
    ) -> Callable[..., Any]:
        writer = _Writer(self, segment, plain)
        writer.take(inputs)
        for node in self.nodes[segment]:
            writer.copy(node)
        writer.graph.output(tuple(writer.as_carried(node) for node in outputs))

        source = writer.graph.python_code("self").src
        if source not in self._functions:
            module = GraphModule(nn.Module(), Graph())
            module.graph = writer.graph  # this makes Python code of it
            self._functions[source] = type(module).forward
        return self._functions[source]


class _Writer:
    """Copies one segment's nodes to a graph of its own."""

    def __init__(self, cut: Cut, segment: int, plain: PlainTensors) -> None:
        self.cut = cut
        self.segment = segment
        self.is_layer = 0 < segment < cut.finish_segment
        self.plain = plain
        self.graph = Graph()
        self.copies: dict[Node, Node] = {}
        self.special: dict[Callable[..., Any], Node] = {}  # the copies of the nodes that stand for something

    def take(self, inputs: Sequence[Node]) -> None:
        """Declare the function's arguments, and give each the shape that transformers' code expects."""
        arguments = [self.graph.placeholder(f"input_{number}") for number in range(len(inputs))]
        if self.is_layer:
            self.special[layer_context] = self.graph.placeholder("context")
            self.special[layer_cache] = self.graph.placeholder("cache")
        if arguments:
            self.special[num_tokens] = self.graph.call_method("size", (arguments[0], 0))

        for node, argument in zip(inputs, arguments, strict=True):
            axis = _token_axis(node)
            if _is_one_sequence(node):
                argument = self.graph.call_method("unsqueeze", (argument, 0))
            elif axis > 0:
                moved = self.graph.call_method("movedim", (argument, 0, axis))
                argument = self.graph.call_method("contiguous", (moved,))
            self.copies[node] = argument

    def as_carried(self, node: Node) -> Node:
        """Return a copy of a node as a contiguous tensor with the tokens first."""
        copy = self.copy(node)
        axis = _token_axis(node)
        if _is_one_sequence(node):
            copy = self.graph.call_function(operator.getitem, (copy, 0))
        elif axis > 0:
            copy = self.graph.call_method("movedim", (copy, axis, 0))
        return self.graph.call_method("contiguous", (copy,))

    def copy(self, node: Node) -> Node:
        """Return a node's copy. Make it, after all that it reads, if there is none yet."""
        if node not in self.copies:
            self.copies[node] = self._new_copy(node)
        return self.copies[node]

    def _new_copy(self, node: Node) -> Node:
        if node.target in self.special:
            return self.special[node.target]
        if node in self.cut.constants and isinstance(facts(node).value, Tensor):
            return self._read(self.plain.add_constant(_evaluate(node, self.cut.trace.buffers)))
        if node.op == "get_attr":
            return self._read(self._add_parameter(node))

        def copied(leaf: Any) -> Any:
            return self.copy(leaf) if isinstance(leaf, Node) else _on(leaf, self.plain.kernels.device)

        args, keywords = map_aggregate((node.args, node.kwargs), copied)
        return self.graph.create_node(node.op, node.target, args, keywords)

    def _read(self, attribute: str) -> Node:
        return self.graph.create_node("get_attr", f"plain.{attribute}")

    def _add_parameter(self, node: Node) -> str:
        full_name = str(node.target)
        name = self.cut.own_name(full_name)
        is_in_own_layer = name.startswith(f"layers.{self.segment - 1}.")
        if not is_in_own_layer and (self.is_layer or name.startswith("layers.")):
            raise Untraceable(f"{full_name} is used outside its own layer")
        split = self.cut.splits.get(full_name)
        return self.plain.add_parameter(name, facts(node).value, split.rows if split else None)


def _token_axis(node: Node) -> int:
    """Return the axis of the tokens in a tensor that passes between segments."""
    known = facts(node)
    if len(known.token_axes) != 1 or known.value.shape[known.token_axes[0]] != LENGTHS[0]:
        raise Untraceable("its layers pass on a value that has no row for each token")
    return known.token_axes[0]


def _is_one_sequence(node: Node) -> bool:
    """Return whether a node is [1, tokens, ...], which is the usual shape in transformers."""
    return _token_axis(node) == 1 and len(facts(node).value) == 1


def _on(argument: Any, device: torch.device) -> Any:
    """Return an argument of a call, with a real device in place of the trace's."""
    return device if isinstance(argument, torch.device) and argument.type == "meta" else argument


def _evaluate(node: Node, buffers: Mapping[str, Tensor]) -> Any:
    """Compute a constant on the CPU."""
    if node.op == "get_attr":
        return buffers[str(node.target)]

    def evaluated(leaf: Any) -> Any:
        return _evaluate(leaf, buffers) if isinstance(leaf, Node) else _on(leaf, _CPU)

    args, keywords = map_aggregate((node.args, node.kwargs), evaluated)
    if isinstance(node.target, str):
        return getattr(args[0], node.target)(*args[1:], **keywords)
    return node.target(*args, **keywords)
