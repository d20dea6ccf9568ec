"""DeepSeek sparse attention (DSA): latent attention over the top-k tokens that an indexer selects for each query."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from tritium.errors import InputError
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.layers.attention.context_parallel import ContextParallelSplit, with_whole_heads
from tritium.models.layers.attention.indexer import Indexer
from tritium.models.layers.attention.mla import LATENT_NORM_EPS, LatentAttention
from tritium.models.layers.caches import Context, Pools


class SparseAttention(LatentAttention):
    """Latent attention that reads only a selection of the earlier tokens.

    With `indexes` the layer has an indexer, whose rotary style `interleaved` gives. Without it, the layer is
    given an earlier layer's selection. With `hands_on`, it returns the selection too, for the next layer.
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
        attention_kernels = with_whole_heads(kernels) if kernels.ranks.splits_tokens else kernels
        super().__init__(config, attention_kernels, eps=eps, selects=True)
        assert self.rotary
        self.indexer = Indexer(config, kernels, self.rotary, interleaved=interleaved) if indexes else None
        self.hands_on = hands_on
        self.split = ContextParallelSplit(kernels) if kernels.ranks.splits_tokens else None

    def forward(self, x: Tensor, context: Context, cache: Any, selected: Tensor | None = None) -> Any:
        """Return a tuple of the output [tokens, hidden] and, with `hands_on`, the selection [tokens, index_topk]."""
        # The first of each is the latents', and the second is the indexer's.
        contexts = (context, *context.others)
        caches = cache if self.indexer else (cache,)
        if self.split:
            out, selected = self._context_parallel(self.split, x, contexts, caches, selected)
        else:
            q_latent, index_queries = self._write_caches(x, contexts, caches)
            out, selected = self._select_and_attend(q_latent, index_queries, contexts, caches, selected)
        return (out, selected) if self.hands_on else (out,)

    def _write_caches(self, x: Tensor, contexts: Sequence[Context], caches: Sequence[Pools]) -> tuple[Tensor, Any]:
        """Cache the latents and the indexer's keys. Return the query latents, and what `Indexer.store` returns."""
        q_latent = self.store(x, contexts[0], caches[0])
        index_queries = self.indexer.store(x, q_latent, contexts[1], caches[1]) if self.indexer else ()
        return q_latent, index_queries

    def _select_and_attend(
        self, q_latent: Tensor, index_queries: Any, contexts: Sequence[Context], caches: Sequence[Pools], selected: Any
    ) -> tuple[Tensor, Any]:
        """Return the output and the selection. A layer without an indexer uses the selection that it is given."""
        if self.indexer:
            (index_keys,) = caches[1]
            q, head_weights = index_queries
            # Under context parallelism, the selection is recorded later, once the ranks' parts are gathered.
            select = self.indexer.selector.choose if self.split else self.indexer.selector
            selected = select(q, head_weights, index_keys, contexts[1], index_keys.shape[1])
        return self.attend(q_latent, contexts[0], caches[0], selected), selected

    def _context_parallel(
        self,
        split: ContextParallelSplit,
        x: Tensor,
        contexts: Sequence[Context],
        caches: Sequence[Pools],
        selected: Any,
    ) -> tuple[Tensor, Any]:
        """Attend for this rank's part of the tokens, and gather the output and the selection of all ranks."""
        local = split(contexts)
        local_x = local.select(x)
        scratch_caches = local.scratch_caches(caches)
        q_latent, index_queries = self._write_caches(local_x, local.contexts, scratch_caches)
        local.write_caches(scratch_caches, contexts, caches)

        inherited = None if self.indexer else local.select(selected)
        out, local_selected = self._select_and_attend(q_latent, index_queries, local.contexts, caches, inherited)
        if self.indexer and (self.hands_on or self.indexer.selector.log is not None):
            selected = self.indexer.selector.record(local.gather(local_selected), contexts[1])
        return local.gather(out), selected


def splits_tokens(model: nn.Module) -> bool:
    """Return whether any layer of a model runs with context parallelism."""
    return any(isinstance(module, SparseAttention) and module.split for module in model.modules())
