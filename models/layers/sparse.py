"""Latent attention over the keys that an indexer selects."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from torch import Tensor, nn

from tritium.errors import InputError
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.layers.caches import Context, Pools
from tritium.models.layers.context_parallel import ContextParallelSplit, whole_heads
from tritium.models.layers.indexer import Indexer
from tritium.models.layers.mla import LATENT_NORM_EPS, LatentAttention


class SparseAttention(LatentAttention):
    """With `indexes` it has an indexer, whose keys are `interleaved` or not; without, it is given a selection.

    With `hands_on`, the next layer needs the selection too.
    """

    def __init__(
        self,
        config: Any,
        kernels: Kernels,
        *,
        indexes: bool,
        hands_on: bool,
        interleaved: bool,
        eps: float = LATENT_NORM_EPS,
    ) -> None:
        if not config.q_lora_rank:
            raise InputError("an indexer reads the queries' latent, so it needs q_lora_rank")
        with whole_heads(kernels) if kernels.ranks.splits_tokens else nullcontext():
            super().__init__(config, kernels, eps=eps, selects=True)
        assert self.rotary
        self.indexer = Indexer(config, kernels, self.rotary, interleaved=interleaved) if indexes else None
        self.hands_on, self.split = hands_on, ContextParallelSplit(kernels) if kernels.ranks.splits_tokens else None

    def forward(self, x: Tensor, context: Context, cache: Any, selected: Tensor | None = None) -> Any:
        """The output, and then the selection if it is handed on."""
        contexts, caches = (context, *context.others), cache if self.indexer else (cache,)
        if self.split:
            out, selected = self._in_shares(self.split, x, contexts, caches, selected)
        else:
            latent, asked = self._store(x, contexts, caches)
            out, selected = self._read(latent, asked, contexts, caches, selected)
        return (out, selected) if self.hands_on else (out,)

    def _store(self, x: Tensor, contexts: Sequence[Context], caches: Sequence[Pools]) -> tuple[Tensor, Any]:
        latent = self.store(x, contexts[0], caches[0])
        return latent, self.indexer.store(x, latent, contexts[1], caches[1]) if self.indexer else ()

    def _read(
        self, latent: Tensor, asked: Any, contexts: Sequence[Context], caches: Sequence[Pools], selected: Any
    ) -> tuple[Tensor, Any]:
        if self.indexer:
            (pool,), (q, weights), selector = caches[1], asked, self.indexer.selector
            selected = (selector.choose if self.split else selector)(q, weights, pool, contexts[1], pool.shape[1])
        return self.attend(latent, contexts[0], caches[0], selected), selected

    def _in_shares(
        self,
        split: ContextParallelSplit,
        x: Tensor,
        contexts: Sequence[Context],
        caches: Sequence[Pools],
        selected: Any,
    ) -> tuple[Tensor, Any]:
        local = split(contexts)
        latent, asked = self._store(local.select(x), local.contexts, staged := local.scratch_caches(caches))
        local.write_caches(staged, contexts, caches)
        out, own = self._read(latent, asked, local.contexts, caches, None if self.indexer else local.select(selected))
        if self.indexer and (self.hands_on or self.indexer.selector.log is not None):
            selected = self.indexer.selector.note(local.gather(own), contexts[1])
        return local.gather(out), selected


def splits_tokens(model: nn.Module) -> bool:
    return any(isinstance(each, SparseAttention) and each.split for each in model.modules())
