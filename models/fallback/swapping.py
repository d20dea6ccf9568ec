"""Replaces a trace's linear layers, embedding, head, experts and attention by calls to tritium's blocks."""

import operator
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Node

from tritium.kernels.layers.activation import ACTIVATIONS
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.fallback.attention import PagedAttention, cache_groups
from tritium.models.fallback.blocks import GatherOutputs, SumOverRanks, routing_of_real_tokens
from tritium.models.fallback.recorder import LENGTHS, Untraceable, arguments, facts, insert_before
from tritium.models.fallback.sharding import Split
from tritium.models.fallback.tracing import Trace, attention_call, experts_call
from tritium.models.layers.linear import Linear
from tritium.models.layers.moe.experts import Experts
from tritium.models.weights.shard import Share

# Sibling products of one input become one, if they have these names. Checkpoints quantise such siblings alike.
_FUSED_PRODUCTS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "query_key_value": ("query", "key", "value"),
    "w13": ("w1", "w3"),
}
_MIN_QUANTISED_OUTPUTS = 16  # narrower layers are gates, and cost next to nothing


def layer_context() -> Any:
    """The target of the nodes that stand for a layer's `Context`. Such nodes are replaced, never run."""
    raise NotImplementedError


def layer_cache() -> Any:
    """The target of the nodes that stand for a layer's cache. Such nodes are replaced, never run."""
    raise NotImplementedError


class _Product(NamedTuple):
    """A call of a linear layer."""

    node: Node
    x: Node
    name: str  # of the module, in transformers' model
    has_bias: bool
    split: Split

    @property
    def leaf(self) -> str:
        return self.name.rpartition(".")[2]


class Swap:
    """Rewrites a trace in place. `blocks` then has a constructor for each module that a layer's nodes call."""

    def __init__(self, trace: Trace, kernels: Kernels, splits: Mapping[str, Split], max_len: int) -> None:
        self.trace = trace
        self.kernels = kernels
        self.splits = splits
        # By segment, and by the block's name within its layer. Attention comes first, in the order of its calls.
        self.blocks: defaultdict[int, dict[str, Callable[[], nn.Module]]] = defaultdict(dict)
        self.top_k: dict[str, int] = {}  # by the experts' name within their layer

        routers = {router for node in self._calls(experts_call) for router in _nearest_products(arguments(node)[2])}
        self._swap_attention(max_len)
        self._swap_experts()
        self._swap_vocabulary()
        self._swap_products(routers)
        for node in trace.graph.nodes:
            # Fused products give tensors with other strides, which `view` may not take.
            is_view = node.op == "call_method" and node.target == "view" and not facts(node).is_changed
            if is_view and not isinstance(arguments(node)[1], torch.dtype):
                node.target = "reshape"

    def _calls(self, target: Callable[..., Any]) -> list[Node]:
        return [node for node in self.trace.graph.nodes if node.target is target]

    def _name_in_layer(self, name: str, node: Node) -> str | None:
        """Return a module's name within the layer that a node belongs to, or None if it lies outside that layer."""
        prefix = f"{self.trace.parts.layers}.{facts(node).segment - 1}."
        return name.removeprefix(prefix) if name.startswith(prefix) else None

    def _call_block(self, before: Node, name: str, constructor: Callable[[], nn.Module], *args: Any) -> Node:
        self.blocks[facts(before).segment][name] = constructor
        return insert_before(before, "call_module", name, *args)

    def _swap_attention(self, max_len: int) -> None:
        """Put `PagedAttention` under the name of the module that made the call, where the cache's scales are stored."""
        calls = self.trace.attention_calls
        groups = cache_groups(calls, self.kernels, LENGTHS[0], max_len)
        module_names = {module: name for name, module in self.trace.network.named_modules()}
        nodes = self._calls(attention_call)
        segments = [facts(node).segment for node in nodes]
        for node, call, group in zip(nodes, calls, groups, strict=True):
            segment = facts(node).segment
            number = len(self.blocks[segment])
            name = self._name_in_layer(module_names[call.module], node)
            if name is None:
                raise Untraceable("its layers share an attention module")
            if name in self.blocks[segment]:
                name += f".call_{number}"

            context = insert_before(node, "call_function", layer_context)
            cache = insert_before(node, "call_function", layer_cache)
            if number > 0:
                others = insert_before(node, "call_function", getattr, context, "others")
                context = insert_before(node, "call_function", operator.getitem, others, number - 1)
            if segments.count(segment) > 1:
                cache = insert_before(node, "call_function", operator.getitem, cache, number)
            constructor = partial(PagedAttention, self.kernels, group)
            _take_result(node, self._call_block(node, name, constructor, *node.args, context, cache))

    def _swap_experts(self) -> None:
        for node in self._calls(experts_call):
            full_name, x, ids, weights = arguments(node)
            name = self._name_in_layer(full_name, node)
            if name is None or facts(x).value.shape[:-1] != LENGTHS[:1]:
                raise Untraceable("its experts do not take one row for each token of their own layer")
            constructor = _experts_like(self.trace.network.get_submodule(full_name), self.kernels)
            self.top_k[name] = facts(ids).value.shape[-1]

            context = insert_before(node, "call_function", layer_context)
            routing = insert_before(node, "call_function", routing_of_real_tokens, ids, weights, context)
            ids, weights = (insert_before(node, "call_function", operator.getitem, routing, index) for index in (0, 1))
            rows = insert_before(node, "call_method", "contiguous", x)
            _take_result(node, self._call_block(node, name, constructor, rows, ids, weights))

    def _swap_vocabulary(self) -> None:
        """Call the model's `embed_tokens` and `logits_of` in place of transformers' embedding table and head."""
        network = self.trace.network
        table = network.get_submodule(self.trace.parts.embedding).weight
        head = network.get_submodule(self.trace.parts.head).weight
        for node in self._calls(F.embedding):
            if facts(arguments(node)[1]).value is table:
                flat_ids = insert_before(node, "call_method", "flatten", arguments(node)[0])
                ids = insert_before(node, "call_method", "int", flat_ids)
                _take_result(node, insert_before(node, "call_module", "embed_tokens", ids))
        for node in self._calls(F.linear):
            if facts(arguments(node)[1]).value is head:
                _take_result(node, insert_before(node, "call_module", "logits_of", _as_rows(node, arguments(node)[0])))
        for node in self.trace.graph.nodes:
            if node.op == "get_attr" and node.users and any(facts(node).value is weight for weight in (table, head)):
                raise Untraceable("its code uses the embedding table or the head's weight directly")

    def _swap_products(self, routers: set[Node]) -> None:
        siblings: defaultdict[tuple[Node, str], dict[str, _Product]] = defaultdict(dict)
        for node in self._calls(F.linear):
            if product := self._as_product(node):
                siblings[product.x, product.name.rpartition(".")[0]][product.leaf] = product

        for by_leaf in siblings.values():
            for fused_leaf, leaves in _FUSED_PRODUCTS.items():
                if set(leaves) <= by_leaf.keys() and _can_fuse([by_leaf[leaf] for leaf in leaves]):
                    self._swap_fused(fused_leaf, [by_leaf.pop(leaf) for leaf in leaves], quantisable=True)
            for leaf, product in by_leaf.items():
                is_gate = product.node in routers or product.split.rows.whole < _MIN_QUANTISED_OUTPUTS
                self._swap_fused(leaf, [product], quantisable=not is_gate)

        for node in self.trace.graph.nodes:
            if node.op == "get_attr" and node.users and node.target.rpartition(".")[0] in self.splits:
                raise Untraceable(f"its code uses {node.target} other than as a linear layer")

    def _as_product(self, node: Node) -> _Product | None:
        """Describe a call of `F.linear`, if it is a layer's only use of a weight and has one row for each token."""
        if node.kwargs:
            return None
        x, weight, *others = arguments(node)
        bias = others[0] if others else None
        if weight.op != "get_attr" or len(weight.users) > 1 or not weight.target.endswith(".weight"):
            return None
        name = weight.target.removesuffix(".weight")
        has_own_bias = bias is not None and bias.target == f"{name}.bias" and len(bias.users) == 1
        if self._name_in_layer(name, node) is None or (bias is not None and not has_own_bias):
            return None
        values = facts(weight).value
        is_by_token = prod(facts(x).value.shape[:-1]) == LENGTHS[0] and len(facts(x).token_axes) == 1
        if not is_by_token or values.dtype != self.kernels.dtype or values.ndim != 2:
            return None
        split = self.splits.get(name) or Split(Share.all(values.shape[0]), Share.all(values.shape[1]))
        return _Product(node, x, name, has_own_bias, split)

    def _swap_fused(self, leaf: str, products: list[_Product], quantisable: bool) -> None:
        """Replace one product, or several of one input, by a `Linear` of this name and any collectives."""
        first = min(product.node for product in products)
        split = products[0].split
        ranks = self.kernels.ranks.attention
        outputs = {product.leaf: product.split.rows for product in products} if len(products) > 1 else split.rows
        constructor = partial(
            Linear,
            self.kernels,
            split.columns,
            [outputs] if isinstance(outputs, Share) else outputs,
            products[0].has_bias,
            quantisable=quantisable,
        )
        name = self._name_in_layer(products[0].name.removesuffix(products[0].leaf) + leaf, first)
        assert name is not None

        x = products[0].x
        if split.is_hidden and split.splits_columns:
            x = insert_before(first, "call_function", operator.getitem, x, (..., split.columns.stored))
        result = self._call_block(first, name, constructor, _as_rows(first, x))
        if split.splits_columns:
            result = self._call_block(first, "sum_over_ranks", partial(SumOverRanks, ranks), result)

        start = 0
        for product in products:
            part = result
            if len(products) > 1:
                columns = slice(start, start + product.split.rows.size)
                part = insert_before(product.node, "call_function", operator.getitem, result, (..., columns))
                start = columns.stop
            if product.split.is_hidden and product.split.splits_rows:
                part = self._call_block(product.node, "gather_outputs", partial(GatherOutputs, ranks), part)
            _take_result(product.node, part)


def _can_fuse(products: list[_Product]) -> bool:
    """Return whether products of one input can run as one: nothing changes the input, and they differ only in rows."""
    kinds = {(product.has_bias, product.split.columns, facts(product.node).segment) for product in products}
    return len(kinds) == 1 and not products[0].split.splits_columns and not facts(products[0].x).is_changed


def _as_rows(before: Node, x: Node) -> Node:
    """Return a node for x [..., width] as a contiguous matrix [rows, width]."""
    return insert_before(before, "call_method", "contiguous", insert_before(before, "call_method", "flatten", x, 0, -2))


def _take_result(node: Node, result: Node) -> None:
    """Turn a node into a view of a block's result in the shape that the node had, so that its users and facts hold."""
    token_axis = facts(node).token_axes[0]
    shape = tuple(-1 if axis == token_axis else size for axis, size in enumerate(facts(node).value.shape))
    node.op = "call_method"
    node.target = "reshape"
    node.args = result, shape
    node.kwargs = {}


def _nearest_products(node: Node) -> set[Node]:
    """Return the calls of `F.linear` that reach a node through no other product, no block and no earlier segment."""
    products = set()
    seen = set()
    pending = [node]
    while pending:
        current = pending.pop()
        if current in seen or facts(current).segment != facts(node).segment:
            continue
        seen.add(current)
        if current.target is F.linear:
            products.add(current)
        elif current.target not in (attention_call, experts_call):
            pending += current.all_input_nodes
    return products


def _experts_like(module: Any, kernels: Kernels) -> Callable[[], Experts]:
    """Return a constructor of the `Experts` that compute what one of transformers' experts modules does."""
    shapes = {name: weight.shape for name, weight in module.state_dict().items()}
    is_plain = shapes.keys() == {"gate_up_proj", "down_proj"}
    is_clamped = shapes.keys() == {"gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias"}
    if not is_plain and not (is_clamped and module.is_transposed):
        raise Untraceable("its experts have a layout that tritium's grouped products lack")

    # The gate is recognised by its values, over a range that crosses any limit.
    gate = torch.linspace(-150, 150, 3001)[None]
    up = gate.roll(777)
    limit = float(getattr(module, "limit", None) or getattr(module, "swiglu_limit", None) or 0)
    if is_clamped:
        count, width, hidden = shapes["down_proj"]
        alpha = float(getattr(module, "alpha", 0))
        gate_up = torch.stack([gate, up], -1).flatten(1)
        gate = gate.clamp(max=limit)
        if _is_close(module._apply_gate(gate_up), (up.clamp(-limit, limit) + 1) * gate * (gate * alpha).sigmoid()):
            return partial(Experts, kernels, count, hidden, width, "silu", (limit, alpha))
    else:
        count, hidden, width = shapes["down_proj"]
        if module.is_transposed:  # the loader tells that from the tensors' shapes
            hidden, width = width, hidden
        expected = module._apply_gate(torch.cat([gate, up], 1))
        for kind, activate in ACTIVATIONS.items():
            if _is_close(expected, activate(gate) * up):
                return partial(Experts, kernels, count, hidden, width, kind)
            if _is_close(expected, activate(gate.clamp(max=limit)) * up.clamp(-limit, limit)):
                return partial(Experts, kernels, count, hidden, width, kind, limit=limit)
    raise Untraceable("its experts have an activation that tritium's grouped products lack")


def _is_close(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, rtol=1e-5, atol=1e-4)
