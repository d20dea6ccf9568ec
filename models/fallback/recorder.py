"""Records the torch calls of any Python code as a torch.fx graph that takes any number of tokens.

The code runs on the meta device, so it cannot depend on a tensor's values. It is recorded at two lengths. An integer
that differs between the two recordings follows the number of tokens, and becomes an expression of it.
"""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MethodDescriptorType
from typing import Any

import numpy as np
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

from tritium.errors import InputError

LENGTHS = 6, 7  # the numbers of tokens of the two recordings
_OPERATOR_ALIASES = {"div": "truediv", "idiv": "itruediv"}


class Untraceable(InputError):
    """Raised, with the reason, for a model whose code cannot become a graph of tritium's blocks."""


@dataclass
class Facts:
    """What is known of a node. It lies in the node's `meta`."""

    segment: int  # the part of the model that made the call
    value: Any = None  # the result at the first of `LENGTHS`
    version: int = 0  # the result's count of changes in place, when it was made
    has_effect: bool = False  # the call changes one of its arguments, or a cache
    token_axes: tuple[int, ...] = ()  # the axes of the result whose size follows the number of tokens

    @property
    def is_changed(self) -> bool:
        """Whether a later call changes the result in place, itself or through a view."""
        return isinstance(self.value, Tensor) and self.value._version != self.version


def facts(node: Node) -> Facts:
    """Return what is known of a node."""
    return node.meta["facts"]


def arguments(node: Node) -> tuple[Any, ...]:
    """Return a node's positional arguments, whose types the caller knows from its target."""
    return node.args


def insert_before(node: Node, op: str, target: Any, *args: Any) -> Node:
    """Add a call to a node's graph and segment, just before that node."""
    with node.graph.inserting_before(node):
        inserted = node.graph.create_node(op, target, args)
    inserted.meta["facts"] = Facts(facts(node).segment)
    return inserted


def num_tokens() -> int:
    """The target of the nodes that stand for the number of tokens. Such nodes are replaced, never run."""
    raise NotImplementedError


class Recorder(TorchFunctionMode):
    """While it is entered, adds a node to `graph` for each torch call that makes or changes a tensor."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        """`tensors` are the parameters and buffers that the code may read, by their names."""
        super().__init__()
        self.graph = Graph()
        self.segment = 0
        self._names = {id(tensor): name for name, tensor in tensors.items()}
        self._nodes: dict[int, Node] = {}  # by the id of a tensor, which the node's facts keep alive

    def add(self, op: str, target: Any, args: Any, keywords: Any, result: Any, has_effect: bool = False) -> Node:
        """Add a node whose arguments may hold tensors. From now on it stands for `result`."""
        args, keywords = map_aggregate((tuple(args), dict(keywords)), self._as_argument)
        node = self.graph.create_node(op, target, args, keywords, name="call" if op != "placeholder" else None)
        node.meta["facts"] = Facts(self.segment, result, has_effect=has_effect)
        if isinstance(result, Tensor):
            facts(node).version = result._version
            self._nodes[id(result)] = node
        elif isinstance(result, tuple | list):
            for index, element in enumerate(result):
                self.add("call_function", operator.getitem, (node, index), {}, element)
        return node

    def node_of(self, tensor: Tensor) -> Node:
        """Return the node that stands for a tensor."""
        if id(tensor) in self._nodes:
            return self._nodes[id(tensor)]
        if id(tensor) not in self._names:
            raise Untraceable("its code keeps a tensor that is neither a parameter nor a buffer")
        return self.add("get_attr", self._names[id(tensor)], (), {}, tensor)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        inputs = [leaf for leaf in _leaves((args, keywords)) if isinstance(leaf, Tensor)]
        versions = [tensor._version for tensor in inputs]
        try:
            result = function(*args, **keywords)
        except (RuntimeError, NotImplementedError) as error:
            if "meta" not in str(error).lower() and "data-independent" not in str(error):
                raise
            raise Untraceable(f"its code depends on a tensor's values (`{function.__name__}`)") from error

        changed = [tensor for tensor, version in zip(inputs, versions, strict=True) if tensor._version != version]
        if any(id(tensor) in self._names for tensor in changed):
            raise Untraceable("its code changes its own buffers as it runs")
        is_input = any(result is tensor for tensor in inputs)
        if changed:
            self.add(*_as_call(function, args), keywords, None if is_input else result, has_effect=True)
        elif not is_input and any(isinstance(leaf, Tensor) for leaf in _leaves(result)):
            self.add(*_as_call(function, args), keywords, result)
        return result

    def _as_argument(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return self.node_of(leaf)
        return leaf.item() if isinstance(leaf, np.generic) else leaf


def _leaves(nested: Any) -> list[Any]:
    """Return all that lies in nested tuples, lists, dicts and slices."""
    if isinstance(nested, dict):
        nested = list(nested.values())
    elif isinstance(nested, slice):
        nested = nested.start, nested.stop, nested.step
    if isinstance(nested, tuple | list):
        return [leaf for element in nested for leaf in _leaves(element)]
    return [nested]


def _as_call(function: Callable[..., Any], args: tuple[Any, ...]) -> tuple[str, Any, tuple[Any, ...]]:
    """Return the op, the target and the arguments of the node for a call."""
    name = function.__name__
    if name == "__get__":  # a property, such as `T`
        return "call_function", getattr, (*args, function.__self__.__name__)  # type: ignore[attr-defined]
    if name.startswith("__"):
        word = name.strip("_")
        if word.startswith("r") and word != "rshift":  # a reflected operator, as in `1 - x`
            word = word[1:]
            args = args[::-1]
        return "call_function", getattr(operator, f"__{_OPERATOR_ALIASES.get(word, word)}__"), args
    if isinstance(function, MethodDescriptorType) or function.__module__ == "torch._tensor":
        return "call_method", name, args
    return "call_function", function, args


def generalise(graph: Graph, longer: Graph) -> None:
    """Make a graph take any number of tokens, given the recording of the same code with one token more."""
    nodes = list(graph.nodes)
    if [node.target for node in nodes] != [node.target for node in longer.nodes]:
        raise Untraceable("its code takes another path for each number of tokens")
    for node, twin in zip(nodes, longer.nodes, strict=True):
        _generalise_arguments(node, twin)
        value = facts(node).value
        if isinstance(value, Tensor):
            sizes = zip(value.shape, facts(twin).value.shape, strict=True)
            facts(node).token_axes = tuple(axis for axis, (size, other) in enumerate(sizes) if size != other)


def _generalise_arguments(node: Node, twin: Node) -> None:
    """Replace each of a node's arguments that differs from its twin's by a linear function of the number of tokens."""
    twin_leaves = iter(_leaves((twin.args, twin.kwargs)))

    def generalised(leaf: Any) -> Any:
        other = next(twin_leaves)
        if isinstance(leaf, Node) or leaf == other:
            return leaf
        if type(leaf) is not int or type(other) is not int:
            raise Untraceable("its code computes with the number of tokens in a step")
        slope = other - leaf
        offset = leaf - slope * LENGTHS[0]
        count = insert_before(node, "call_function", num_tokens)
        if slope != 1:
            count = insert_before(node, "call_function", operator.mul, count, slope)
        return insert_before(node, "call_function", operator.add, count, offset) if offset else count

    node.args, node.kwargs = map_aggregate((node.args, node.kwargs), generalised)
