"""Latent attention through FlashInfer's MLA wrapper, which has DeepSeek's sizes and a plain causal mask."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tritium.errors import InputError
from tritium.kernels.attention import Layout
from tritium.kernels.attention_flashinfer import Wrappers, offsets, unsupported
from tritium.kernels.language import cdiv
from tritium.kernels.latent import empty_outputs, latent_attention

_RANK, _ROPE = 512, 64


@latent_attention.implementation(
    "flashinfer",
    unsupported=unsupported,
    captures=("uniform",),
    external=True,
    serves=lambda target, key: f"x{_RANK + _ROPE}/{_RANK} " in key.family,
)
class FlashInferLatentAttention(Wrappers):
    def __call__(
        self, q: Tensor, cache: Tensor, page_ids: Tensor, rows: Tensor, query_starts: Tensor, seq_lens: Tensor,
        uniform: bool, scale: float, value_width: int, page_size: int,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        if (sizes := (value_width, q.shape[2] - value_width)) != (_RANK, _ROPE):
            raise InputError(f"FlashInfer needs a latent and a rotated key of {(_RANK, _ROPE)} columns, got {sizes}")
        (out, lse), planned = empty_outputs(q, value_width), len(q) if self.captured else max(self.num_tokens, 1)
        parts = *q[:planned].split(sizes, 2), *cache.split(sizes, 2)
        self.wrapper.run(*parts, out=out[:planned], lse=lse[:planned], return_lse=True, return_lse_base_on_e=True)
        if self.captured:
            is_padding = seq_lens[:, None] == 0
            return out.masked_fill_(is_padding[..., None], 0), lse.masked_fill_(is_padding, -torch.inf)
        out[self.num_tokens :], lse[self.num_tokens :] = 0, -torch.inf
        return out, lse

    def make(self, layout: Layout, bucket: int) -> Any:
        sizes = (bucket + 1, bucket + 1, bucket * layout.max_pages, bucket) if bucket else ()
        buffers = (torch.zeros(size, dtype=torch.int32, device=layout.k_cache.device) for size in sizes)
        return self.library.BatchMLAPagedAttentionWrapper(self.workspace, bool(bucket), *buffers)

    def plan(self, layout: Layout, query_lens: np.ndarray, seq_lens: np.ndarray, indices: np.ndarray) -> None:
        page_size, dtype = layout.k_cache.shape[1], layout.k_cache.dtype
        arrays = self.staged(layout, offsets(query_lens), offsets(cdiv(seq_lens, page_size)), indices, seq_lens)
        self.wrapper.plan(*arrays, layout.heads, _RANK, _ROPE, page_size, not self.captured, layout.scale, dtype, dtype)
