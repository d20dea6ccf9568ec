"""What sparse attention reads in a decode step, and how evenly context parallelism deals a prompt out."""

from collections import Counter
from collections.abc import Iterator

import torch

from tritium.kernels.distributed.context_parallel import deal_tokens
from tritium.kernels.mla.op import latent_attention
from tritium.kernels.runtime.binding import Binding
from tritium.kernels.runtime.interpreter import interpret
from tritium.kernels.runtime.launch import divert
from tritium.kernels.runtime.registry import Inputs, Op
from tritium.kernels.runtime.target import INTERPRETER
from tritium.kernels.sparse.indexer import select_entries, selection_sample
from tritium.perf.results import Metric

CONTEXTS, TOP_K, INDEX_DIM, LATENT_WIDTH = (100, 2000), 64, 16, 48
PROMPT, RANKS = 8192, 8
_HEADS, _PAGE_SIZE = 4, 16


def sparse_counters() -> Iterator[Metric]:
    make = Inputs(torch.device("cpu"), torch.float32, full_size=False)
    for length in CONTEXTS:
        args = selection_sample(make, [1], [length], (_HEADS, INDEX_DIM, TOP_K, _PAGE_SIZE, 1)).args
        selected, keys = _interpreted(select_entries, *args)
        q, pool = make.normal(1, _HEADS, LATENT_WIDTH), make.normal(len(args[2]), _PAGE_SIZE, LATENT_WIDTH)
        _, latents = _interpreted(latent_attention, q, pool, *args[3:8], 1.0, 32, _PAGE_SIZE, 0, 1, selected)
        for name, size in ("index_keys", keys), ("latents", latents):
            yield Metric(f"sparse.decode_at_{length}.{name}_loaded", "bytes", "lower", [size], True)
    step, pairs = (torch.zeros(PROMPT, dtype=torch.int32), *map(make.ints, ([0], [0, PROMPT], [PROMPT]))), []
    for rank in range(RANKS):
        starts, lengths = deal_tokens(*step, False, rank, RANKS)[3:5]
        pairs.append(int((starts.diff() * (2 * lengths - starts.diff() + 1) // 2).sum()))
    yield Metric(f"sparse.prefill_cp{RANKS}.busiest_rank", "of all pairs", "lower", [max(pairs) / sum(pairs)], True)


def _interpreted(op: Op, *args: object) -> tuple[object, int]:
    """The result of its Triton kernels, and the bytes that they loaded from the pool."""
    loaded = Counter[str]()
    with divert(lambda launch: loaded.update(interpret(launch).loaded)):
        return Binding(op, op.implementations["triton"], INTERPRETER)(*args), loaded["cache"]
