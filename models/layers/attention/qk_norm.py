"""The QK-norm across all heads, on a rank that may hold only some of them."""

from torch import Tensor

from tritium.kernels.layers.qk_norm import qk_mean_squares, qk_rms_norm
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.layers.norm import RMSNorm
from tritium.models.weights.shard import Share


class NormAcrossHeads:
    """Applies two norms, whose weights cover all ranks' heads, to this rank's queries and keys."""

    def __init__(self, kernels: Kernels, queries: Share, keys: Share) -> None:
        """The shares are this rank's columns of `q_proj` and `k_proj`."""
        self.ranks = kernels.ranks.attention
        self.queries = queries
        self.keys = keys
        self.mean_squares = kernels.bind(qk_mean_squares) if self.ranks.size > 1 else None
        self.normalise = kernels.bind(qk_rms_norm)

    def __call__(self, qkv: Tensor, q_norm: RMSNorm, k_norm: RMSNorm) -> None:
        """Normalise the queries and keys in the QKV product [tokens, columns], in place."""
        means = None
        if self.mean_squares is not None:
            own_term = self.mean_squares(qkv, self.queries.size, self.keys.size, self.ranks.size)
            means = self.ranks.all_reduce(own_term)
        self.normalise(qkv, q_norm.weight[self.queries.stored], k_norm.weight[self.keys.stored], means, q_norm.eps)
