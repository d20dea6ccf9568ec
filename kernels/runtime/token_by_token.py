"""Batch-invariant forms of the ops that run on torch on a CPU, for deterministic inference.

torch picks a product's blocking and a sum's order by the shape, and may round the last elements of a tensor by other
code than the rest. So these ops run their reference once for each token, as if it were a decode step by itself. Every
shape then depends only on the model and on the token's position.
"""

import inspect
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tritium.kernels.runtime.registry import Implementation, Op

# By op, the arguments whose first axis is the step's tokens. The first of each is never None.
_TOKEN_ARGUMENTS = {
    "add_identity_experts": ("total", "x", "ids", "weights"),
    "block_sparse_attention": ("q", "selected"),
    "cache_block_keys": ("projected", "cos_sin", "slots", "raw_slots"),
    "collapse_streams": ("streams", "x", "gains", "mix"),
    "compress_rows": ("positions", "slots"),
    "index_cache": ("q", "k", "cos_sin", "slots"),
    "merge_attention": ("out_a", "lse_a", "out_b", "lse_b"),
    "mix_streams": ("streams", "x", "gains", "mix"),
    "read_streams": ("normed", "logits"),
    "select_entries": ("q", "weights"),
    "store_shared_rows": ("projected", "cos_sin", "slots", "raw_slots"),
    "stream_gates": ("logits",),
    "turn_heads": ("x", "cos_sin"),
    "turn_heads_back": ("x", "cos_sin"),
    "write_streams": ("streams", "output", "gains"),
}


def batch_invariant(op: Op, implementation: Implementation) -> Implementation:
    """Return an op's torch implementation in a form whose bits do not depend on the batch, if it needs one."""
    if op.name not in _TOKEN_ARGUMENTS:
        return implementation
    signature = inspect.signature(op.reference)
    assert signature.parameters.keys() >= set(_TOKEN_ARGUMENTS[op.name]), f"{op.name} has other arguments"

    def run(*args: Any, **optional: Any) -> Any:
        return _run_token_by_token(op, signature.bind(*args, **optional).arguments)

    return replace(implementation, function=run, traceable=False)


def _run_token_by_token(op: Op, arguments: dict[str, Any]) -> Any:
    """Call the reference for each token, and join the results."""
    assert arguments.get("tree") is None, "deterministic inference has no trees of drafts"
    token_names = [name for name in _TOKEN_ARGUMENTS[op.name] if arguments.get(name) is not None]
    num_tokens = len(arguments[token_names[0]])
    if not num_tokens:
        return op.reference(**arguments)

    results = []
    for token, request in enumerate(_single_token_requests(arguments, num_tokens)):
        token_arguments = arguments | request
        for name in token_names:
            row = arguments[name][token : token + 1]
            # A copy is always aligned alike, and BLAS picks its code by the alignment too.
            token_arguments[name] = row if name in op.mutates else row.clone(memory_format=torch.contiguous_format)
        results.append(op.reference(**token_arguments))

    if results[0] is None:
        return None
    if isinstance(results[0], Tensor):
        return torch.cat(results)
    return tuple(torch.cat(parts) for parts in zip(*results, strict=True))


def _single_token_requests(arguments: dict[str, Any], num_tokens: int) -> Iterator[dict[str, Tensor]]:
    """Yield for each token the arguments that describe a step of its request alone, ending with that token.

    They are empty for an op that knows nothing of requests. A token of padding gets a request without queries.
    """
    if "query_starts" not in arguments:
        yield from ({} for _ in range(num_tokens))
        return
    query_starts = arguments["query_starts"]
    starts = query_starts.tolist()
    entry_of = {token: entry for entry in range(len(starts) - 1) for token in range(starts[entry], starts[entry + 1])}
    for token in range(num_tokens):
        entry = entry_of.get(token, 0)
        num_queries = 1 if token in entry_of else 0
        request = {
            "rows": arguments["rows"][entry : entry + 1],
            "query_starts": query_starts.new_tensor([0, num_queries]),
        }
        if "seq_lens" in arguments:
            num_later_tokens = starts[entry + 1] - token - 1
            request["seq_lens"] = arguments["seq_lens"][entry : entry + 1] - num_later_tokens
        yield request
