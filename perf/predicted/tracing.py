"""Records what a layer or a step asks of the device, by running it on the meta device."""

import inspect
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tritium.kernels.attention.op import Variant, attention, attention_sample
from tritium.kernels.moe.grouping import group_by_expert
from tritium.kernels.runtime.binding import Binding
from tritium.kernels.runtime.registry import Inputs, Sample, bindings
from tritium.perf.explain.validation.expert_loads import choose_experts
from tritium.perf.predicted.cases import EXPERT_LOAD


@dataclass
class OpCall:
    """Equal calls of one op, such as those of all of a model's layers."""

    binding: Binding
    make_sample: Callable[[Inputs], Sample]
    count: int = 1


@dataclass
class Work:
    """Everything that a case runs on the device."""

    op_calls: list[OpCall]
    torch_calls: list[Callable[[], object]] = field(default_factory=list)  # between the ops, on meta tensors


class Lengths(NamedTuple):
    """The requests of a step."""

    query_lens: Sequence[int] = ()
    seq_lens: Sequence[int] = ()

    @staticmethod
    def of(seq_lens: Sequence[int], is_prefill: bool) -> "Lengths":
        """Return the lengths of a step that prefills whole prompts, or else decodes one token for each."""
        return Lengths(seq_lens if is_prefill else [1] * len(seq_lens), seq_lens)


def trace(function: Callable[[], object], lengths: Lengths | None = None) -> Work:
    """Return the work of a function of meta tensors. Any attention in it is over requests of these lengths."""
    tracer = _Tracer(lengths or Lengths())
    with torch.inference_mode(), tracer:
        function()
    return Work(list(tracer.op_calls.values()), tracer.torch_calls)


class _Tracer(TorchDispatchMode):
    """Collects the calls of tritium's ops, equal ones once, and torch's calls between them."""

    def __init__(self, lengths: Lengths) -> None:
        super().__init__()
        self.lengths = lengths
        self.op_calls: dict[Hashable, OpCall] = {}
        self.torch_calls: list[Callable[[], object]] = []

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        outputs = function(*args, **kwargs)
        if function.namespace == "tritium":
            self._add_op_call(bindings[args[-1]], args[:-1])
        elif any(isinstance(output, Tensor) and output.is_meta for output in tree_leaves(outputs)):
            self.torch_calls.append(partial(function, *args, **kwargs))
        return outputs

    def _add_op_call(self, binding: Binding, args: tuple[Any, ...]) -> None:
        shapes = [(arg.shape, arg.dtype) if isinstance(arg, Tensor) else repr(arg) for arg in args]
        identity = (binding.handle, *shapes)
        if identity in self.op_calls:
            self.op_calls[identity].count += 1
        else:
            self.op_calls[identity] = OpCall(binding, partial(_realize, binding, args, self.lengths))


def _realize(binding: Binding, args: tuple[Any, ...], lengths: Lengths, make: Inputs) -> Sample:
    """Return a sample for a traced call, with the integers that decide its work: lengths, and the experts' loads."""
    op = binding.op
    if op is attention:
        q, k_cache = args[:2]
        page_size, num_kv_heads, head_dim = k_cache.shape[1:]
        shape = (q.shape[1], num_kv_heads, head_dim, page_size)
        padding = len(q) - sum(lengths.query_lens)
        variant = Variant.of(*args[op.required :])
        return attention_sample(make, lengths.query_lens, lengths.seq_lens, shape, padding, variant)

    sample = op.realize(make, *args)
    named_args = dict(zip(inspect.signature(op.reference).parameters, sample.args, strict=False))
    if op is group_by_expert:
        num_tokens, top_k = named_args["ids"].shape
        named_args["ids"] = make.ints(choose_experts(EXPERT_LOAD, num_tokens, top_k, named_args["experts"]))
    elif {"order", "starts"} <= named_args.keys():  # a product that is grouped by expert
        num_tokens = len(sample.args[0])
        top_k = len(named_args["order"]) // num_tokens
        num_experts = len(named_args["starts"]) - 2
        expert_ids = make.ints(choose_experts(EXPERT_LOAD, num_tokens, top_k, num_experts))
        named_args["order"], named_args["starts"] = group_by_expert(expert_ids, num_experts)

    # An op's own sample may hold scales in another dtype than the layer does, which would be another build.
    if "scales" in named_args:
        traced_scales = args[list(named_args).index("scales")]
        named_args["scales"] = named_args["scales"].to(traced_scales.dtype)
    return sample._replace(args=tuple(named_args.values()))
