"""Attention through FlashInfer's paged wrappers. Decode buckets can be captured; other steps run eagerly.

A wrapper plans a step on the host and copies the plan to the device, where its kernels read it. Each decode bucket has
its own wrapper, because the bucket's graph holds the addresses of that wrapper's buffers.
"""

from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tritium.errors import InputError
from tritium.kernels.attention.fp8_cache import FP8
from tritium.kernels.attention.op import Layout, attention
from tritium.kernels.runtime.language import cdiv

_HEAD_DIMS = (64, 128, 192, 256, 512)
_FA3_HEAD_DIMS = (64, 128, 256)
# What FlashInfer gives each wrapper for its plans.
_DEFAULT_PLAN_BYTES = 8 << 20
# The FlashAttention-3 planner lists up to 4096 tiles for each head apart, with seven int32 for each tile.
_FA3_PLAN_BYTES_PER_HEAD = 4096 * 7 * 4


def unsupported(device: torch.device, dtype: torch.dtype) -> str | None:
    """Return why FlashInfer cannot run here, or None if it can."""
    if device.type != "cuda":
        return "FlashInfer needs a CUDA device"
    if dtype == torch.float32:
        return "FlashInfer needs float16 or bfloat16"
    try:
        import_module("flashinfer")
    except Exception as error:  # it also checks its companion packages' versions
        return f"FlashInfer does not import ({error}); install tritium's `flashinfer` extra"
    return None


def is_hopper(device: torch.device) -> bool:
    """Return whether the device can run FlashInfer's FlashAttention-3 kernels."""
    return torch.cuda.get_device_capability(device)[0] == 9


def is_captured(layout: Layout) -> bool:
    """Return whether a graph may hold this step's attention."""
    return layout.uniform and layout.bucketed


def pinned(array: np.ndarray) -> Tensor:
    """Return an int32 copy in pinned memory, which FlashInfer can read and upload without waiting for the device."""
    return torch.from_numpy(array.astype(np.int32)).pin_memory()


def indptr(counts: np.ndarray) -> Tensor:
    """Return where each of these consecutive runs starts, and then where the last one ends."""
    return pinned(np.concatenate([[0], counts.cumsum()]))


class Requests(NamedTuple):
    """The requests of one plan. Each has at least one query and one key."""

    query_lens: np.ndarray  # [requests]
    seq_lens: np.ndarray  # [requests]
    page_ids: np.ndarray  # [requests, pages]
    page_size: int

    @staticmethod
    def of(layout: Layout) -> "Requests":
        """Return a step's requests. Padding, and the only request of a warm-up step, read a slot of the spare page."""
        num_pages, page_size = layout.k_cache.shape[:2]
        num_real = len(layout.seq_lens)
        num_planned = layout.padded_requests if is_captured(layout) else max(num_real, 1)
        padding = (0, num_planned - num_real)
        width = layout.page_ids.shape[1]
        page_ids = np.full((num_planned, max(width, 1)), num_pages - 1, np.int32)
        page_ids[:num_real, :width] = layout.page_ids
        query_lens = np.pad(layout.query_lens, padding, constant_values=1)
        seq_lens = np.pad(layout.seq_lens, padding, constant_values=1)
        return Requests(query_lens, seq_lens, page_ids, page_size)

    @property
    def page_counts(self) -> np.ndarray:
        return cdiv(self.seq_lens, self.page_size)

    @property
    def kv_indices(self) -> np.ndarray:
        """The pages of all requests, one request after another."""
        is_owned = np.arange(self.page_ids.shape[1]) < self.page_counts[:, None]
        return self.page_ids[is_owned]


class SharedBuffer:
    """Device memory that several wrappers use, one at a time.

    A request for more than it has gets a new tensor. Earlier wrappers keep the tensor that they were given, so no graph
    ever holds a freed one. An engine prepares its largest bucket first, and so ends up with one tensor.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self.tensor = torch.empty(0, dtype=dtype)

    def at_least(self, size: int, device: torch.device) -> Tensor:
        """Return a tensor of `size` elements or more."""
        if len(self.tensor) < size:
            self.tensor = torch.empty(size, dtype=self.tensor.dtype, device=device)
        return self.tensor


class Planner:
    """The state of one binding to FlashInfer. `prepare` plans a step before its layers run."""

    def __init__(self) -> None:
        self.library = import_module("flashinfer")
        self.workspace = SharedBuffer(torch.uint8)
        self.kv_indices = SharedBuffer(torch.int32)
        self.plan_copied = torch.cuda.Event()
        self.num_tokens = 0  # without padding
        self.captured = False  # a graph may hold this step

    def plan(self, layout: Layout, requests: Requests) -> None:
        """Plan these requests with the wrapper for this kind of step."""
        raise NotImplementedError

    def prepare(self, layout: Layout) -> None:
        """Plan a step. This runs once for all layers, outside any graph."""
        self.num_tokens = int(layout.query_lens.sum())
        self.captured = is_captured(layout)
        requests = Requests.of(layout)
        # A wrapper writes each plan to the pinned buffer that its last plan is copied from.
        self.plan_copied.synchronize()
        self.plan(layout, requests)
        self.plan_copied.record()


def workspace_bytes(layout: Layout) -> int:
    """Return the most that this step's wrapper, or the eager one, can need for the partial results of split keys.

    The FlashAttention-2 planner cuts queries into tiles. It reserves a float32 output and log-sum-exp for every row
    of every tile and every head. This is the need of release 0.6; later ones need less.
    """
    kv_heads, head_dim = layout.k_cache.shape[2:]
    group_size = layout.heads // kv_heads
    multiprocessors = torch.cuda.get_device_properties(layout.k_cache.device).multi_processor_count
    # An eager plan splits keys only until each multiprocessor has two blocks. Its tiles have up to 128 rows.
    split_tiles = 2 * multiprocessors // kv_heads
    num_rows = max(split_tiles, 1) * 128
    if is_captured(layout):
        # A graph's plan always splits, and allows for a part-filled tile in every request.
        if group_size <= 16:
            tile_rows = 16
        elif group_size <= 64:
            tile_rows = 64
        else:
            tile_rows = 128
        num_tiles = cdiv(layout.padded_requests * group_size, tile_rows) + layout.padded_requests
        num_rows = max(num_rows, num_tiles * tile_rows)
    return num_rows * layout.heads * (head_dim + 1) * 4


@attention.implementation(
    "flashinfer",
    unsupported=unsupported,
    captures=("uniform",),
    external=True,
    serves=lambda target, key: any(f"x{head_dim} " in key.family for head_dim in _HEAD_DIMS),
)
class FlashInferAttention(Planner):
    """Runs `attention` with a decode wrapper for each bucket, and one prefill wrapper for all other steps."""

    def __init__(self) -> None:
        super().__init__()
        self.wrappers: dict[int, Any] = {}  # by decode bucket; 0 has the eager one
        self.wrapper: Any = None  # the one that has planned this step

    def __call__(
        self, q: Tensor, k_cache: Tensor, v_cache: Tensor, page_ids: Tensor, rows: Tensor, query_starts: Tensor,
        seq_lens: Tensor, uniform: bool, scale: float, fp8: bool = False,
    ) -> Tensor:  # fmt: skip
        if self.captured:
            out = self.wrapper.run(q, (k_cache, v_cache))
            return out.masked_fill_(seq_lens[:, None, None] == 0, 0)
        out = torch.empty_like(q)
        num_planned = max(self.num_tokens, 1)
        self.wrapper.run(q[:num_planned], (k_cache, v_cache), out=out[:num_planned])
        out[self.num_tokens :] = 0
        return out

    def plan(self, layout: Layout, requests: Requests) -> None:
        """Choose this step's wrapper, which is made on first use, and give it the requests' pages."""
        cache = layout.k_cache
        page_size, kv_heads, head_dim = cache.shape[1:]
        if head_dim not in _HEAD_DIMS:
            raise InputError(f"FlashInfer needs a head size among {_HEAD_DIMS}, got {head_dim}")
        bucket = layout.padded_requests if self.captured else 0
        if bucket not in self.wrappers:
            self.wrappers[bucket] = self.decode_wrapper(layout) if bucket else self.eager_wrapper(layout)
        self.wrapper = self.wrappers[bucket]

        # From the host, these wrappers would copy the indices with a blocking call.
        kv_indices = pinned(requests.kv_indices).to(cache.device, non_blocking=True)
        last_page_lens = pinned((requests.seq_lens - 1) % page_size + 1)
        pages = (indptr(requests.page_counts), kv_indices, last_page_lens)
        sizes = (layout.heads, kv_heads, head_dim, page_size)
        query_dtype = layout.query_dtype or cache.dtype
        settings = {"sm_scale": layout.scale, "q_data_type": query_dtype, "kv_data_type": cache.dtype}
        if self.captured:
            self.wrapper.plan(*pages, *sizes, **settings)
        else:
            self.wrapper.plan(indptr(requests.query_lens), *pages, *sizes, causal=True, **settings)

    def eager_wrapper(self, layout: Layout) -> Any:
        """Make the wrapper for steps without a graph.

        Its backend is named, because from release 0.7 "auto" chooses one for each step, and would compile it there.
        """
        device = layout.k_cache.device
        # FlashAttention-3 reads an FP8 cache only with FP8 queries.
        suits_fa3 = layout.k_cache.shape[3] in _FA3_HEAD_DIMS and layout.k_cache.dtype != FP8
        backend = "fa3" if is_hopper(device) and suits_fa3 else "fa2"
        workspace = self.workspace.at_least(workspace_bytes(layout), device)
        wrapper = self.library.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD", backend=backend)
        plan_bytes = _DEFAULT_PLAN_BYTES + layout.heads * _FA3_PLAN_BYTES_PER_HEAD
        wrapper.reset_workspace_buffer(workspace, torch.empty(plan_bytes, dtype=torch.uint8, device=device))
        return wrapper

    def decode_wrapper(self, layout: Layout) -> Any:
        """Make the wrapper for one decode bucket."""
        device = layout.k_cache.device
        bucket = layout.padded_requests
        return self.library.BatchDecodeWithPagedKVCacheWrapper(
            self.workspace.at_least(workspace_bytes(layout), device),
            "NHD",
            use_cuda_graph=True,
            use_tensor_cores=True,
            paged_kv_indptr_buffer=torch.zeros(bucket + 1, dtype=torch.int32, device=device),
            paged_kv_indices_buffer=self.kv_indices.at_least(bucket * layout.max_pages, device),
            paged_kv_last_page_len_buffer=torch.zeros(bucket, dtype=torch.int32, device=device),
            backend="fa2",
        )
