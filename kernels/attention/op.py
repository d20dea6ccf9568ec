"""Paged, variable-length attention with grouped-query heads: one op for prefill, decode and mixed steps.

For one request and one head, with `k` and `v` gathered from the request's pages, the op computes:

    scores = (q @ k.T * scale).masked_fill(key_positions > query_positions[:, None], -inf)
    out = scores.softmax(-1) @ v

The full definition is `attention`, at the end of this file. Before it come the records that describe a step, and the
samples, cost and tuning key that the op is declared with.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tritium.kernels.attention.fp8_cache import FP8, to_fp8
from tritium.kernels.runtime.language import cdiv
from tritium.kernels.runtime.registry import Cost, Inputs, Key, Sample, dtype_name, op


class Layout(NamedTuple):
    """A step's shape on the host, for implementations that plan there. The arrays leave out padding requests."""

    query_lens: np.ndarray  # [requests]
    seq_lens: np.ndarray  # [requests], this step's tokens included
    page_ids: np.ndarray  # [requests, pages]; entries past a request's length mean nothing
    padded_requests: int  # the number of requests with padding
    uniform: bool  # every request has one query
    bucketed: bool  # the shape is one of a few fixed ones, which graphs are captured for
    k_cache: Tensor  # any layer's, for its shape, dtype and device
    max_pages: int  # the most that one request can have
    key: Key | None = None
    heads: int = 0
    scale: float = 1.0
    query_dtype: torch.dtype | None = None  # if it is not given, it is the cache's


class Variant(NamedTuple):
    """How a layer departs from plain causal attention. The fields are the op's optional arguments."""

    window: int = 0
    soft_cap: float = 0.0
    sinks: bool = False
    two_way: bool = False
    ahead: bool = False
    bias: bool = False
    tree: bool = False
    fp8: bool = False
    chunked: bool = False

    @staticmethod
    def of(*optional: Any) -> "Variant":
        """Return the variant of a call with these optional arguments. A tensor counts as True, and None as False."""
        fields: list[Any] = [isinstance(argument, Tensor) or argument or False for argument in optional]
        return Variant(*fields)

    @property
    def needs(self) -> tuple[str, ...]:
        """The names of the optional arguments that an implementation must take to run this variant."""
        return tuple(name for name, value in self._asdict().items() if value)

    def __str__(self) -> str:
        return "".join(f" window={self.window}" if name == "window" else f" {name}" for name in self.needs)


PLAIN = Variant()


def window_start(position: int, window: int, chunked: bool = False) -> int:
    """Return the first key that a query at `position` sees. A `window` of 0 stands for full attention."""
    if not window:
        return 0
    if chunked:
        return max(position, 0) // window * window
    return max(position - window + 1, 0)


def attention_key(dtype: torch.dtype, tokens: int, heads: int, k_cache: Tensor, uniform: bool, variant: Variant) -> Key:
    """Return a step's tuning key. It has no context length, because a graph's kernels must serve every length."""
    page_size, kv_heads, head_dim = k_cache.shape[1:]
    kind = "decode" if uniform else "ragged"
    return Key.of(f"{dtype_name(dtype)} {heads}/{kv_heads}x{head_dim} page={page_size} {kind}{variant}", tokens)


def _key(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, page_ids: Tensor, rows: Tensor, query_starts: Tensor,
    seq_lens: Tensor, uniform: bool, scale: float, *optional: Any,
) -> Key:  # fmt: skip
    return attention_key(q.dtype, len(q), q.shape[1], k_cache, uniform, Variant.of(*optional))


def _cost(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, page_ids: Tensor, rows: Tensor, query_starts: Tensor,
    seq_lens: Tensor, uniform: bool, scale: float, *optional: Any,
) -> Cost:  # fmt: skip
    """Count one read of every visible key and value, and two products for every visible pair of query and key."""
    variant = Variant.of(*optional)
    query_lens = query_starts.diff().long()
    seq_lens = seq_lens.long()
    prefix_lens = seq_lens - query_lens
    window = variant.window or int(seq_lens.max())

    def causal_pairs(lens: Tensor) -> Tensor:
        if variant.chunked:
            in_last_chunk = lens % window
            return (lens // window * window * (window + 1) + in_last_chunk * (in_last_chunk + 1)) // 2
        within_window = lens.clamp(max=window)
        return within_window * (within_window + 1) // 2 + (lens - within_window) * window

    pairs = query_lens * seq_lens if variant.two_way else causal_pairs(seq_lens) - causal_pairs(prefix_lens)
    cached_keys_read = prefix_lens % window if variant.chunked else prefix_lens.clamp(max=window - 1)
    keys_read = query_lens + cached_keys_read
    num_bytes = 2 * q.nbytes + 2 * int(keys_read.sum()) * k_cache[0, 0].nbytes
    return Cost(num_bytes, 4 * int(pairs.sum()) * q[0].numel())


def random_parents(make: Inputs, nodes: int) -> list[int]:
    """Return a random tree as each node's parent. A parent comes before its children, and the root's is -1."""
    steps_back = make.below(4, nodes - 1).tolist()
    return [-1, *(max(previous - back, 0) for previous, back in enumerate(steps_back))]


def tree_distances(parents: Sequence[int]) -> Tensor:
    """Return [nodes, nodes]: the number of edges from each node up to each of its ancestors, and -1 for other nodes."""
    distances = np.full((len(parents), len(parents)), -1, np.int32)
    for node, parent in enumerate(parents):
        if parent >= 0:
            distances[node] = np.where(distances[parent] >= 0, distances[parent] + 1, -1)
        distances[node, node] = 0
    return torch.from_numpy(distances)


def sample_tree_size(query_lens: Sequence[int], seq_lens: Sequence[int]) -> int:
    """Return the number of nodes in a sample's trees. With several requests, some nodes are from an earlier pass."""
    cached_nodes = 5 if len(query_lens) > 1 else 0
    return min(max(query_lens) + cached_nodes, *seq_lens)


def random_tree_mask(make: Inputs, query_lens: Sequence[int], num_nodes: int, padding: int) -> Tensor:
    """Return the op's `tree` [tokens, nodes] for a random tree in each request. Padding tokens get arbitrary rows."""
    masks = []
    for query_len in query_lens:
        distances = tree_distances(random_parents(make, num_nodes))
        masks.append(make.ints(distances[-query_len:]))
    masks.append(make.below(3, padding, num_nodes))
    return torch.cat(masks)


def padded_requests(
    make: Inputs, rows: Tensor, query_lens: Sequence[int], seq_lens: Sequence[int], padding: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the op's `rows`, `query_starts` and `seq_lens`, with `padding` empty requests after the real ones."""
    zeros = [0] * padding
    padded_rows = torch.cat([rows, make.ints(zeros)])
    query_starts = make.ints([0, *accumulate([*query_lens, *zeros])])
    return padded_rows, query_starts, make.ints([*seq_lens, *zeros])


def step_kind(query_lens: Sequence[int]) -> str:
    """Return "decode", "mixed" or "prefill", for a sample's name."""
    if max(query_lens) == 1:
        return "decode"
    return "mixed" if min(query_lens) == 1 else "prefill"


def _optional_arguments(
    make: Inputs, variant: Variant, query_lens: Sequence[int], heads: int, num_nodes: int, padding: int
) -> tuple[Any, ...]:
    """Return random values for the optional arguments that a variant uses."""
    if variant == PLAIN:
        return ()
    sinks = make.normal(heads) if variant.sinks else None
    ahead = None
    if variant.ahead:  # of every 90 tokens, a run of 81 see each other
        tokens = torch.arange(sum(query_lens) + padding, device=make.device)
        ahead = (-tokens % 90 - 9).clamp(min=0).int()
    bias = make.normal(heads, 40) if variant.bias else None
    tree = random_tree_mask(make, query_lens, num_nodes, padding) if variant.tree else None
    arguments = (variant.window, variant.soft_cap, sinks, variant.two_way, ahead, bias, tree)
    if variant.chunked:
        return (*arguments, variant.fp8, True)
    return (*arguments, True) if variant.fp8 else arguments


def attention_sample(
    make: Inputs, query_lens: Sequence[int], seq_lens: Sequence[int], shape: tuple[int, int, int, int],
    padding: int = 0, variant: Variant = PLAIN, shared: int = 0,
) -> Sample:  # fmt: skip
    """Make requests on scattered pages, with NaN in every slot that none of them owns or that has left its window.

    `shape` is (heads, kv_heads, head_dim, page_size). `padding` adds that many tokens and requests. Requests share the
    whole pages of their first `shared` keys, unless there is a window.
    """
    heads, kv_heads, head_dim, page_size = shape
    num_requests = len(query_lens)
    num_nodes = sample_tree_size(query_lens, seq_lens) if variant.tree else 0

    page_counts = [cdiv(seq_len, page_size) for seq_len in seq_lens]
    pages = make.shuffled(sum(page_counts) + 1)
    nan_page = pages[-1]
    pages_by_request = pages[:-1].split(page_counts)
    page_ids = nan_page.repeat(num_requests + 1, max(page_counts))
    rows = make.shuffled(num_requests + 1)[:num_requests]
    caches = [make.normal(len(pages) + 1, page_size, kv_heads, head_dim) for _ in "kv"]
    requests = zip(rows.tolist(), pages_by_request, query_lens, seq_lens, strict=True)
    for row, request_pages, query_len, seq_len in requests:
        min_position = min(seq_len - query_len, seq_len - num_nodes + 1)
        first_page = window_start(min_position, variant.window, variant.chunked) // page_size
        page_ids[row, first_page : len(request_pages)] = request_pages[first_page:]
        if not make.shapes_only:
            last_page_len = (seq_len - 1) % page_size + 1
            for cache in caches:
                cache[request_pages[-1], last_page_len:] = torch.nan
                cache[nan_page] = torch.nan
    if variant.fp8:
        caches = [torch.empty_like(cache, dtype=FP8) if make.shapes_only else to_fp8(cache) for cache in caches]
    if shared and not variant.window:
        longest_request = max(range(num_requests), key=seq_lens.__getitem__)
        for row, seq_len in zip(rows.tolist(), seq_lens, strict=True):
            num_shared_pages = min(shared, seq_len) // page_size
            page_ids[row, :num_shared_pages] = pages_by_request[longest_request][:num_shared_pages]

    uniform = max(query_lens) == 1
    scale = head_dim**-0.5
    q = make.normal(sum(query_lens) + padding, heads, head_dim)
    request_args = padded_requests(make, rows, query_lens, seq_lens, padding)
    optional = _optional_arguments(make, variant, query_lens, heads, num_nodes, padding)
    args: tuple[Any, ...] = (q, *caches, page_ids, *request_args, uniform, scale, *optional)
    layout = Layout(
        query_lens=np.array(query_lens),
        seq_lens=np.array(seq_lens),
        page_ids=page_ids[rows].cpu().numpy(),
        padded_requests=num_requests + padding,
        uniform=uniform,
        bucketed=True,
        k_cache=caches[0],
        max_pages=max(page_counts),
        key=_key(*args),
        heads=heads,
        scale=scale,
        query_dtype=q.dtype,
    )
    kind = f"shared {step_kind(query_lens)}" if shared else step_kind(query_lens)
    name = f"{kind} {num_requests}x{max(seq_lens)} {heads}/{kv_heads}x{head_dim} page {page_size}{variant}"
    return Sample(name, args, layout)


def _samples(make: Inputs) -> Iterator[Sample]:
    """Yield the steps that every implementation is checked on."""
    if make.full_size:
        for shape in (32, 8, 128, 16), (9, 3, 64, 16):
            yield attention_sample(make, [1], [4000], shape)
            yield attention_sample(make, [1] * 120, range(1, 600, 5), shape, padding=8)
            yield attention_sample(make, [9], [3000], shape, padding=7)
            yield attention_sample(make, [1, 1500, 500], [700, 1500, 1111], shape, padding=47)
        yield attention_sample(make, [1, 1000], [300, 1000], (28, 4, 128, 16))
        yield attention_sample(make, [1, 1000], [300, 1000], (8, 4, 256, 16))
        yield attention_sample(make, [1, 1000], [3000, 1500], (8, 4, 256, 16), variant=Variant(1024, 50.0))
        yield attention_sample(make, [1, 1], [3000, 70], (64, 8, 64, 16), variant=Variant(128, sinks=True))
        yield attention_sample(make, [9, 500], [9, 500], (12, 12, 32, 16), variant=Variant(two_way=True))
        yield attention_sample(make, [1, 600], [3000, 1500], (8, 4, 256, 16), variant=Variant(1024, ahead=True))
        yield attention_sample(make, [1, 90], [300, 200], (12, 12, 64, 16), variant=Variant(bias=True))
        yield attention_sample(make, [32] * 2, [3000, 70], (32, 8, 128, 16), variant=Variant(tree=True))
        yield attention_sample(make, [1], [4000], (32, 8, 128, 16), variant=Variant(fp8=True))
        yield attention_sample(make, [1, 1000], [700, 1500], (32, 8, 128, 16), variant=Variant(fp8=True))
        yield attention_sample(make, [1, 1], [3000, 1025], (40, 8, 128, 16), variant=Variant(1024, chunked=True))
        yield attention_sample(make, [1, 1000], [2048, 1500], (40, 8, 128, 16), variant=Variant(1024, chunked=True))
    elif make.long:  # more requests than a program searches at a time
        yield attention_sample(make, [2] + [1] * 259, [3] * 260, (1, 1, 16, 4))
        yield attention_sample(make, [3], [150], (4, 1, 64, 16))  # more heads than it merges at a time
        yield attention_sample(make, [2], [1200], (1, 1, 16, 1))  # more pages than it compares at a time
        yield attention_sample(make, [1], [2200], (1, 1, 16, 4))  # more parts than it merges at a time
        yield attention_sample(make, [1] * 33, [3] * 32 + [900], (1, 1, 16, 4))  # more lengths than a warp holds
    else:
        yield attention_sample(make, [1], [300], (4, 1, 16, 16))
        yield attention_sample(make, [1, 1, 1], [1, 64, 65], (6, 2, 24, 1), padding=1)
        yield attention_sample(make, [1] * 5, [140, 200, 129, 150, 70], (4, 1, 16, 16), padding=1, shared=130)
        yield attention_sample(make, [3], [270], (2, 1, 16, 4), padding=1)
        yield attention_sample(make, [1, 70, 5], [33, 70, 133], (6, 2, 16, 4), padding=3)
        yield attention_sample(make, [1, 1], [200, 3], (2, 1, 16, 4), 1, Variant(70, sinks=True))
        yield attention_sample(make, [1, 1], [3, 300], (2, 1, 16, 4), 1, Variant(260, 1.5, sinks=True, bias=True))
        yield attention_sample(make, [1, 40], [20, 190], (2, 1, 16, 4), 2, Variant(130, 1.5, sinks=True))
        yield attention_sample(make, [1, 70, 5], [1, 70, 5], (2, 2, 16, 4), 2, Variant(two_way=True))
        yield attention_sample(make, [1, 6], [70, 3], (2, 2, 16, 4), 1, Variant(two_way=True))
        yield attention_sample(make, [1, 100], [9, 130], (2, 1, 16, 4), 1, Variant(50, ahead=True))
        yield attention_sample(make, [1, 5], [140, 70], (4, 2, 16, 4), 1, Variant(bias=True))
        yield attention_sample(make, [9], [133], (4, 1, 16, 4), 1, Variant(tree=True))
        yield attention_sample(make, [12, 12], [70, 17], (4, 2, 16, 1), 2, Variant(3, tree=True))
        yield attention_sample(make, [1, 1], [140, 3], (4, 1, 16, 16), 1, Variant(fp8=True))
        yield attention_sample(make, [9], [80], (4, 2, 24, 4), 1, Variant(40, fp8=True))
        yield attention_sample(make, [1, 1, 1], [400, 261, 260], (2, 1, 16, 4), 1, Variant(260, chunked=True))
        yield attention_sample(make, [1, 40], [151, 310], (2, 1, 16, 4), 2, Variant(150, chunked=True))
        yield attention_sample(make, [12, 12], [70, 17], (4, 2, 16, 1), 2, Variant(5, tree=True, chunked=True))


class StepLengths(NamedTuple):
    """The requests of a step that is made up for tuning."""

    query_lens: list[int]
    seq_lens: list[int]
    padding: int  # tokens, and as many requests


def typical_step(make: Inputs, num_tokens: int, uniform: bool, min_context: int = 2) -> StepLengths:
    """Return a step of `num_tokens` to tune on: decoding requests, or prefill chunks, or with `make.mixed` both.

    Decoding requests have half to one and a half times the typical context length. Chunks end at that length.
    """
    context_len = max(make.context, min_context)
    padding = int(make.mixed and num_tokens > 2)
    num_tokens -= padding
    if uniform:
        num_decodes = num_tokens
    elif make.mixed:
        num_decodes = min((num_tokens - 1) // 2, 32)
    else:
        num_decodes = 0
    decode_lens = [context_len // 2 + context_len * (2 * i + 1) // (2 * num_decodes) for i in range(num_decodes)]
    chunk_lens = [min(context_len, num_tokens - start) for start in range(num_decodes, num_tokens, context_len)]
    return StepLengths([1] * num_decodes + chunk_lens, decode_lens + [context_len] * len(chunk_lens), padding)


def _realize(
    make: Inputs, q: Tensor, k_cache: Tensor, v_cache: Tensor, page_ids: Tensor, rows: Tensor, query_starts: Tensor,
    seq_lens: Tensor, uniform: bool, scale: float, *optional: Any,
) -> Sample:  # fmt: skip
    """Make a sample with the tuning key of a traced call."""
    num_tokens, heads, head_dim = q.shape
    page_size, kv_heads = k_cache.shape[1:3]
    shape = (heads, kv_heads, head_dim, page_size)
    variant = Variant.of(*optional)
    if variant.tree:
        query_len = num_tokens // len(rows)
        seq_len = max(make.context, 2) + num_tokens
        return attention_sample(make, [query_len] * len(rows), [seq_len] * len(rows), shape, 0, variant)
    step = typical_step(make, num_tokens, uniform)
    return attention_sample(make, step.query_lens, step.seq_lens, shape, step.padding, variant, make.shared)


@op(
    samples=_samples,
    cost=_cost,
    key=_key,
    realize=_realize,
    fake=lambda q, *_: torch.empty_like(q),
    optional=Variant._fields,
)
def attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, page_ids: Tensor, rows: Tensor, query_starts: Tensor,
    seq_lens: Tensor, uniform: bool, scale: float,
    window: int = 0, soft_cap: float = 0.0, sinks: Tensor | None = None, two_way: bool = False,
    ahead: Tensor | None = None, bias: Tensor | None = None, tree: Tensor | None = None, fp8: bool = False,
    chunked: bool = False,
) -> Tensor:  # fmt: skip
    """Attend from each query to its request's cached keys, up to its own position. Padding tokens come out as zero.

    The step:
        q [tokens, heads, head_dim]: the queries of all requests, one request after another.
        k_cache, v_cache [pages, page_size, kv_heads, head_dim]: they hold this step's keys and values already.
        page_ids [table rows, pages]: the page table.
        rows [requests]: each request's row of the page table.
        query_starts [requests + 1]: where each request's queries start in `q`.
        seq_lens [requests]: each request's length. Its queries are the last of these tokens.
        uniform: promises one token a request, with as many padding tokens as padding requests.

    The variants:
        window: a query sees only this many keys, its own included. Pages before the first query's window may be gone.
        soft_cap: scores become `soft_cap * tanh(scores / soft_cap)`.
        sinks [heads]: the score of one more key, whose value is zero.
        two_way: a query sees all of its request's keys, which may be another sequence's. It takes no window.
        ahead [tokens]: how many later keys each query sees too. From one query to the next it falls by at most one.
        bias [heads, distances]: added to a score by how far back the key lies. The last column serves all beyond it.
        tree [tokens, nodes]: a request's last keys are the nodes of a tree of draft tokens, root first and parents
            before children. Of those a query sees only its ancestors: `tree` says how far above it each node is, or -1.
            A window counts along that path. Such a step is not uniform, and takes no `two_way`, `ahead` or `bias`.
        fp8: the caches are float8_e4m3fn. Otherwise they have the queries' dtype.
        chunked: the window does not slide. The sequence is cut into chunks of `window` tokens, and a query sees the
            keys from the start of its own chunk on (Llama 4's chunked attention).
    """
    page_size, kv_heads = k_cache.shape[1:3]
    group_size = q.shape[1] // kv_heads
    out = torch.zeros_like(q)
    starts = query_starts.tolist()
    for row, seq_len, start, stop in zip(rows.tolist(), seq_lens.tolist(), starts, starts[1:], strict=False):
        query_len = stop - start
        prefix_len = seq_len - query_len
        tree_root = seq_len if tree is None else seq_len - tree.shape[1]
        first_key = window_start(min(prefix_len, tree_root + 1), window, chunked)
        query_positions = torch.arange(prefix_len, seq_len, device=q.device)
        key_positions = torch.arange(min(first_key, seq_len), seq_len, device=q.device)

        # [queries, keys]: how far each key lies behind each query.
        distances = query_positions[:, None] - key_positions
        if tree is not None:
            depths = tree[start:stop, :1]
            to_prefix = tree_root + depths - key_positions
            to_nodes = tree[start:stop, (key_positions - tree_root).clamp(min=0)]
            distances = torch.where(key_positions < tree_root, to_prefix, to_nodes)
            query_positions = tree_root + depths[:, 0]

        pages = page_ids[row, key_positions // page_size]
        offsets = key_positions % page_size
        k = k_cache[pages, offsets].float().repeat_interleave(group_size, 1)
        v = v_cache[pages, offsets].float().repeat_interleave(group_size, 1)

        scores = torch.einsum("qhd,khd->hqk", q[start:stop].float(), k) * scale
        if soft_cap:
            scores = (scores / soft_cap).tanh() * soft_cap
        if bias is not None:
            scores = scores + bias[:, distances.clamp(0, bias.shape[1] - 1)]
        if not two_way:
            min_distance = 0 if ahead is None else -ahead[start:stop, None]
            is_visible = (distances >= min_distance) & (distances < (window or seq_len))
            if chunked:
                is_visible &= distances <= query_positions[:, None] % window
            scores = scores.where(is_visible, -torch.inf)
        if sinks is not None:
            sink_scores = sinks.float()[:, None, None].expand(-1, query_len, 1)
            scores = torch.cat([scores, sink_scores], -1)
        probs = scores.softmax(-1)[..., : len(key_positions)]
        out[start:stop] = torch.einsum("hqk,khd->qhd", probs, v)
    return out
