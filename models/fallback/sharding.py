"""Reads a model's `tp_plan`, and gives its modules the shapes that one rank has, so that the trace is that rank's."""

import re
from typing import Any, NamedTuple

import torch
from torch import nn

from tritium.kernels.distributed.collectives import Group
from tritium.models.weights.shard import Indivisible, Share

_KV_PROJECTIONS = ("k_proj", "v_proj")


class Split(NamedTuple):
    """One rank's part of a linear layer or, with `rows` alone, of a plain parameter."""

    rows: Share  # the outputs
    columns: Share  # the inputs; the ranks' results are summed unless it is all of them
    is_hidden: bool = False  # the model's code sees whole tensors: outputs are gathered, or inputs sliced

    @property
    def splits_rows(self) -> bool:
        return self.rows.size < self.rows.whole

    @property
    def splits_columns(self) -> bool:
        return self.columns.size < self.columns.whole


def layer_plan(network: Any, layers_name: str) -> dict[str, str]:
    """Return the entries of a model's `tp_plan` for its layers."""
    return {name: style for name, style in (network.tp_plan or {}).items() if name.startswith(layers_name)}


def shard_network(network: Any, layers_name: str, group: Group) -> dict[str, Split]:
    """Narrow a model on the meta device to this rank's share. Return the splits, by a module's or parameter's name.

    Whatever has another style than these stays whole on every rank. Experts split themselves.
    """
    if group.size == 1:
        return {}
    plan = layer_plan(network, layers_name)

    def style_of(name: str) -> str | None:
        return plan.get(re.sub(r"\.\d+(?=\.|$)", ".*", name))

    splits = {}
    for name, module in network.named_modules():
        if isinstance(module, nn.Linear):
            parent = network.get_submodule(name.rpartition(".")[0])
            if split := _linear_split(name, module, parent, style_of(name), group):
                splits[name] = split
                _narrow_linear(module, split)
            continue
        for leaf, weight in list(module.named_parameters(recurse=False)):
            if style_of(f"{name}.{leaf}") == "colwise" and weight.ndim == 1:  # such as a sink for each head
                rows = Share.of(group, len(weight), f"values of {leaf}")
                splits[f"{name}.{leaf}"] = Split(rows, Share.all(1))
                setattr(module, leaf, _resized(weight, rows.size))
    return splits


def _linear_split(name: str, linear: nn.Linear, parent: Any, style: str | None, group: Group) -> Split | None:
    """Return this rank's part of a linear layer, or None if it has all of it."""
    leaf = name.rpartition(".")[2]
    rows = Share.all(linear.out_features)
    columns = Share.all(linear.in_features)
    if style in ("colwise", "unit_colwise"):
        return Split(_output_share(leaf, linear, parent, group), columns)
    if style == "rowwise":
        return Split(rows, Share.of(group, columns.whole, f"inputs of {leaf}"))
    if style == "colwise_gather_output" and rows.whole % group.size == 0:
        return Split(Share.of(group, rows.whole, f"outputs of {leaf}"), columns, is_hidden=True)
    if style == "rowwise_split_input" and columns.whole % group.size == 0:
        return Split(rows, Share.of(group, columns.whole, f"inputs of {leaf}"), is_hidden=True)
    return None


def _output_share(leaf: str, linear: nn.Linear, parent: Any, group: Group) -> Share:
    """Return this rank's outputs of a layer. Ranks hold whole heads, and share a key-value head if there are few."""
    head_dim = getattr(parent, "head_dim", None)
    if isinstance(head_dim, int) and leaf == "q_proj" and linear.out_features % head_dim == 0:
        Share.of(group, linear.out_features // head_dim, "attention heads")
    if isinstance(head_dim, int) and leaf in _KV_PROJECTIONS and hasattr(parent, "k_proj"):
        kv_heads, remainder = divmod(parent.k_proj.out_features, head_dim)
        if remainder or linear.out_features % kv_heads:
            raise Indivisible(f"the outputs of {leaf} are not whole heads")
        return Share.of(group, kv_heads, "key-value heads", replicates=True).times(linear.out_features // kv_heads)
    return Share.of(group, linear.out_features, f"outputs of {leaf}")


def _narrow_linear(linear: nn.Linear, split: Split) -> None:
    if split.is_hidden:
        return
    linear.weight = _resized(linear.weight, split.rows.size, split.columns.size)
    if linear.bias is not None:
        linear.bias = _resized(linear.bias, split.rows.size)


def _resized(weight: torch.Tensor, *shape: int) -> nn.Parameter:
    return nn.Parameter(weight.new_empty(shape), requires_grad=False)
