"""Latent attention through FlashInfer's MLA wrapper, which has DeepSeek's sizes and a plain causal mask."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tritium.errors import InputError
from tritium.kernels.attention.flashinfer_backend import Planner, Requests, indptr, is_hopper, pinned, unsupported
from tritium.kernels.attention.fp8_cache import FP8
from tritium.kernels.attention.op import Layout
from tritium.kernels.mla.op import empty_outputs, latent_attention
from tritium.kernels.runtime.registry import Key
from tritium.kernels.runtime.target import Target

_RANK = 512
_ROPE = 64
# A plan holds 16384 work items. A token of up to 128 heads makes at most one, and split keys add at most one for each
# multiprocessor. A longer step takes several plans.
_MAX_PLAN_TOKENS = 15 * 1024
# Each multiprocessor may leave two tiles of 64 partial results: a 16-bit output and a float32 log-sum-exp for each.
_WORKSPACE_BYTES_PER_MULTIPROCESSOR = 2 * 64 * (2 * _RANK + 4)


class Part(NamedTuple):
    """A run of a step's tokens, and the wrapper that has planned it."""

    tokens: slice
    wrapper: Any


def padded_heads(heads: int) -> int:
    """Return the next power of two. FlashInfer's causal mask can lose a key where a tile ends inside a token."""
    return 1 << (heads - 1).bit_length()


def requests_within(requests: Requests, tokens: slice) -> Requests:
    """Return the requests that have queries among these tokens of the step, cut to those queries."""
    ends = requests.query_lens.cumsum()
    starts = ends - requests.query_lens
    cut_ends = np.minimum(ends, tokens.stop)
    query_lens = cut_ends - np.maximum(starts, tokens.start)
    seq_lens = requests.seq_lens - (ends - cut_ends)
    kept = query_lens > 0
    return Requests(query_lens[kept], seq_lens[kept], requests.page_ids[kept], requests.page_size)


def _serves(target: Target, key: Key) -> bool:
    """Return whether FlashInfer has a kernel for this key. For an FP8 cache it has one only on sm_90, in bfloat16."""
    if key.family.endswith(" fp8") and not (target.capability == 90 and key.family.startswith("bfloat16")):
        return False
    return f"x{_RANK + _ROPE}/{_RANK} " in key.family


@latent_attention.implementation(
    "flashinfer",
    unsupported=unsupported,
    captures=("uniform",),
    external=True,
    serves=_serves,
)
class FlashInferLatentAttention(Planner):
    """Runs `latent_attention` with a wrapper for each decode bucket, and for each part of any other step."""

    def __init__(self) -> None:
        super().__init__()
        self.wrappers: dict[tuple[int, int], Any] = {}  # by decode bucket (0 if eager) and the part's first token
        self.parts: list[Part] = []

    def __call__(
        self, q: Tensor, cache: Tensor, page_ids: Tensor, rows: Tensor, query_starts: Tensor, seq_lens: Tensor,
        uniform: bool, scale: float, value_width: int, page_size: int, fp8: bool = False,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        heads, width = q.shape[1:]
        sizes = (value_width, width - value_width)
        if sizes != (_RANK, _ROPE):
            raise InputError(f"FlashInfer needs a latent and a rotated key of {(_RANK, _ROPE)} columns, got {sizes}")
        if padded_heads(heads) > heads:
            q = torch.nn.functional.pad(q, (0, 0, 0, padded_heads(heads) - heads))
        out, lse = empty_outputs(q, value_width)
        q_nope, q_pe = q.split(sizes, 2)
        ckv_cache, kpe_cache = cache.split(sizes, 2)
        fp8_scales = {"ckv_scale": 1.0, "kpe_scale": 1.0} if fp8 else {}
        for tokens, wrapper in self.parts:
            wrapper.run(
                q_nope=q_nope[tokens],
                q_pe=q_pe[tokens],
                ckv_cache=ckv_cache,
                kpe_cache=kpe_cache,
                out=out[tokens],
                lse=lse[tokens],
                return_lse=True,
                return_lse_base_on_e=True,
                **fp8_scales,
            )
        out = out[:, :heads].contiguous()
        lse = lse[:, :heads].contiguous()
        if self.captured:
            is_padding = seq_lens[:, None] == 0
            out.masked_fill_(is_padding[..., None], 0)
            lse.masked_fill_(is_padding, -torch.inf)
        else:
            out[self.num_tokens :] = 0
            lse[self.num_tokens :] = -torch.inf
        return out, lse

    def plan(self, layout: Layout, requests: Requests) -> None:
        """Cut the step into parts that fit a plan, and plan each with its own wrapper."""
        cache = layout.k_cache
        if cache.dtype == FP8 and not (is_hopper(cache.device) and layout.query_dtype == torch.bfloat16):
            raise InputError("FlashInfer reads latents with kv_cache_dtype='fp8' only on sm_90, and only in bfloat16")
        bucket = layout.padded_requests if self.captured else 0
        num_planned = int(requests.query_lens.sum())
        self.parts = []
        for start in range(0, num_planned, _MAX_PLAN_TOKENS):
            if (bucket, start) not in self.wrappers:
                self.wrappers[bucket, start] = self.make_wrapper(layout)
            tokens = slice(start, min(start + _MAX_PLAN_TOKENS, num_planned))
            part = Part(tokens, self.wrappers[bucket, start])
            self.plan_part(part.wrapper, layout, requests_within(requests, tokens))
            self.parts.append(part)

    def plan_part(self, wrapper: Any, layout: Layout, requests: Requests) -> None:
        """Give a wrapper the lengths and pages of one part's requests."""
        wrapper.plan(
            qo_indptr=indptr(requests.query_lens),
            kv_indptr=indptr(requests.page_counts),
            # These stay on the host: release 0.7 reads their range, which on the device would wait for it.
            kv_indices=pinned(requests.kv_indices),
            kv_len_arr=pinned(requests.seq_lens),
            num_heads=padded_heads(layout.heads),
            head_dim_ckv=_RANK,
            head_dim_kpe=_ROPE,
            page_size=requests.page_size,
            causal=not self.captured,
            sm_scale=layout.scale,
            q_data_type=layout.query_dtype or layout.k_cache.dtype,
            kv_data_type=layout.k_cache.dtype,
        )

    def make_wrapper(self, layout: Layout) -> Any:
        """Make a wrapper for this kind of step.

        Its backend is named, because from release 0.7 "auto" may choose one that cannot plan again under a graph.
        """
        device = layout.k_cache.device
        backend = "fa3" if is_hopper(device) else "fa2"
        multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
        workspace = self.workspace.at_least(multiprocessors * _WORKSPACE_BYTES_PER_MULTIPROCESSOR, device)
        if not self.captured:
            return self.library.BatchMLAPagedAttentionWrapper(workspace, backend=backend)
        bucket = layout.padded_requests
        return self.library.BatchMLAPagedAttentionWrapper(
            workspace,
            use_cuda_graph=True,
            qo_indptr=torch.zeros(bucket + 1, dtype=torch.int32, device=device),
            kv_indptr=torch.zeros(bucket + 1, dtype=torch.int32, device=device),
            kv_indices=self.kv_indices.at_least(bucket * layout.max_pages, device),
            kv_len_arr=torch.zeros(bucket, dtype=torch.int32, device=device),
            backend=backend,
        )
