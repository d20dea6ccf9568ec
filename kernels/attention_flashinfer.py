"""Attention through FlashInfer's paged wrappers. Decode buckets can be captured; other steps run eagerly."""

from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tritium.kernels.attention import Layout, attention
from tritium.kernels.language import cdiv

_WORKSPACE_BYTES = 256 << 20


def unsupported(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cuda":
        return "FlashInfer needs a CUDA device"
    if dtype == torch.float32:
        return "FlashInfer needs float16 or bfloat16"
    try:
        import_module("flashinfer")
    except Exception as error:  # it also checks its companion packages' versions
        return f"FlashInfer does not import ({error}); install tritium's `flashinfer` extra"
    return None


def offsets(counts: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], counts.cumsum()])


class Wrappers:
    """FlashInfer's wrappers for one binding. `prepare` plans the step in the one that will run it."""

    def __init__(self) -> None:
        self.library = import_module("flashinfer")
        self.workspace: Tensor | None = None
        self.wrappers: dict[int, Any] = {}  # by decode bucket, whose graph holds the wrapper's buffers; 0 for the rest
        self.planned: torch.cuda.Event | None = None
        self.wrapper: Any = None
        self.num_tokens, self.captured = 0, False

    def make(self, layout: Layout, bucket: int) -> Any:
        raise NotImplementedError

    def plan(self, layout: Layout, query_lens: np.ndarray, seq_lens: np.ndarray, indices: np.ndarray) -> None:
        raise NotImplementedError

    def prepare(self, layout: Layout) -> None:
        cache, query_lens, seq_lens, page_ids = layout.k_cache, layout.query_lens, layout.seq_lens, layout.page_ids
        num_pages, page_size = cache.shape[:2]
        self.num_tokens, self.captured = int(query_lens.sum()), layout.uniform and layout.bucketed
        # Padding requests, and the only request of a warm-up step, read one slot of the spare page.
        padding = layout.padded_requests - len(seq_lens) if self.captured else int(not len(seq_lens))
        owned = page_ids[np.arange(page_ids.shape[1]) < cdiv(seq_lens, page_size)[:, None]]
        indices = np.pad(owned, (0, padding), constant_values=num_pages - 1)
        query_lens, seq_lens = (np.pad(lens, (0, padding), constant_values=1) for lens in (query_lens, seq_lens))
        if self.workspace is None:
            self.workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=cache.device)
        if (bucket := layout.padded_requests if self.captured else 0) not in self.wrappers:
            self.wrappers[bucket] = self.make(layout, bucket)
        self.wrapper = self.wrappers[bucket]
        self.plan(layout, query_lens, seq_lens, indices)
        if cache.is_cuda:
            self.planned = torch.cuda.Event()
            self.planned.record()

    def staged(self, layout: Layout, *arrays: np.ndarray) -> list[Tensor]:
        """The arrays of a plan as its wrapper takes them. The last but one has the pages' indices."""
        host = [torch.from_numpy(array.astype(np.int32)) for array in arrays]
        if layout.k_cache.is_cuda:
            host = [tensor.pin_memory() for tensor in host]
            host[-2] = host[-2].to(layout.k_cache.device, non_blocking=True)  # FlashInfer would copy them blocking
            if self.planned is not None:
                self.planned.synchronize()  # plan() rewrites a pinned buffer that the last plan is copied from
        return host


@attention.implementation("flashinfer", unsupported=unsupported, captures=("uniform",), external=True)
class FlashInferAttention(Wrappers):
    def __call__(
        self, q: Tensor, k_cache: Tensor, v_cache: Tensor, page_ids: Tensor, rows: Tensor, query_starts: Tensor,
        seq_lens: Tensor, uniform: bool, scale: float,
    ) -> Tensor:  # fmt: skip
        if self.captured:
            return self.wrapper.run(q, (k_cache, v_cache)).masked_fill_(seq_lens[:, None, None] == 0, 0)
        out, planned = torch.empty_like(q), max(self.num_tokens, 1)
        self.wrapper.run(q[:planned], (k_cache, v_cache), out=out[:planned])
        out[self.num_tokens :] = 0
        return out

    def make(self, layout: Layout, bucket: int) -> Any:
        if not bucket:
            return self.library.BatchPrefillWithPagedKVCacheWrapper(self.workspace, "NHD")
        indptr, indices, last = (
            torch.zeros(size, dtype=torch.int32, device=layout.k_cache.device)
            for size in (bucket + 1, bucket * layout.max_pages, bucket)
        )
        return self.library.BatchDecodeWithPagedKVCacheWrapper(
            self.workspace, "NHD", use_cuda_graph=True, use_tensor_cores=True,
            paged_kv_indptr_buffer=indptr, paged_kv_indices_buffer=indices, paged_kv_last_page_len_buffer=last,
        )  # fmt: skip

    def plan(self, layout: Layout, query_lens: np.ndarray, seq_lens: np.ndarray, indices: np.ndarray) -> None:
        (page_size, kv_heads, dim), dtype = layout.k_cache.shape[1:], layout.k_cache.dtype
        arrays = [offsets(query_lens), offsets(cdiv(seq_lens, page_size)), indices, (seq_lens - 1) % page_size + 1]
        causal = {} if self.captured else {"causal": True}
        self.wrapper.plan(
            *self.staged(layout, *arrays[self.captured :]), layout.heads, kv_heads, dim, page_size,
            sm_scale=layout.scale, q_data_type=dtype, kv_data_type=dtype, **causal,
        )  # fmt: skip
