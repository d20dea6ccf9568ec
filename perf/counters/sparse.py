"""Counters of sparse attention: what decode reads, and how evenly context parallelism splits a prefill."""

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
from tritium.perf.counters.metric import plain_counter
from tritium.perf.results import Metric

CONTEXTS = (100, 2000)
TOP_K = 64
INDEX_DIM = 16
LATENT_WIDTH = 48
_VALUE_WIDTH = 32
_NUM_HEADS = 4
_PAGE_SIZE = 16

_PROMPT_LEN = 8192
_CP_SIZE = 8


def sparse_counters() -> Iterator[Metric]:
    """Yield `sparse.*`: decode's loads at each of CONTEXTS, and the busiest rank's share of a prefill."""
    make = Inputs(torch.device("cpu"), torch.float32, full_size=False)
    for context_len in CONTEXTS:
        yield from _decode_counters(make, context_len)
    yield plain_counter(f"sparse.prefill_cp{_CP_SIZE}.busiest_rank", "of all pairs", _busiest_rank_share(make))


def _decode_counters(make: Inputs, context_len: int) -> Iterator[Metric]:
    """Yield the bytes that the indexer loads to select entries for one token, and that attention then loads."""
    sample = selection_sample(make, [1], [context_len], (_NUM_HEADS, INDEX_DIM, TOP_K, _PAGE_SIZE, 1))
    selected, key_bytes = _interpret_op(select_entries, *sample.args)

    _, _, index_keys, page_ids, rows, query_starts, seq_lens, uniform, *_ = sample.args
    q = make.normal(1, _NUM_HEADS, LATENT_WIDTH)
    latents = make.normal(len(index_keys), _PAGE_SIZE, LATENT_WIDTH)
    layout = (page_ids, rows, query_starts, seq_lens, uniform)
    scale = 1.0
    window = 0
    ratio = 1
    _, latent_bytes = _interpret_op(
        latent_attention, q, latents, *layout, scale, _VALUE_WIDTH, _PAGE_SIZE, window, ratio, selected
    )
    yield plain_counter(f"sparse.decode_at_{context_len}.index_keys_loaded", "bytes", key_bytes)
    yield plain_counter(f"sparse.decode_at_{context_len}.latents_loaded", "bytes", latent_bytes)


def _busiest_rank_share(make: Inputs) -> float:
    """Return the largest share of a long prompt's (query, key) pairs that one context-parallel rank computes."""
    slots = torch.zeros(_PROMPT_LEN, dtype=torch.int32)
    rows = make.ints([0])
    query_starts = make.ints([0, _PROMPT_LEN])
    seq_lens = make.ints([_PROMPT_LEN])

    pairs_by_rank = []
    for rank in range(_CP_SIZE):
        split = deal_tokens(slots, rows, query_starts, seq_lens, False, rank, _CP_SIZE)
        _, _, _, chunk_starts, chunk_seq_lens, _ = split
        chunk_lens = chunk_starts.diff()
        causal_pairs = chunk_lens * (2 * chunk_seq_lens - chunk_lens + 1) // 2
        pairs_by_rank.append(int(causal_pairs.sum()))
    return max(pairs_by_rank) / sum(pairs_by_rank)


def _interpret_op(op: Op, *args: object) -> tuple[object, int]:
    """Run an op's Triton kernels in the interpreter. Return the result, and the bytes loaded from the cache."""
    loaded = Counter[str]()
    with divert(lambda launch: loaded.update(interpret(launch).loaded)):
        result = Binding(op, op.implementations["triton"], INTERPRETER)(*args)
    return result, loaded["cache"]
