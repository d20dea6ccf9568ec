"""A mixture of experts: a router, the experts that it picks, and any that every token takes."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tritium.errors import InputError, unknown_name
from tritium.kernels.moe import router_logits
from tritium.kernels.moe.combine import add_identity_experts
from tritium.kernels.moe.router import SCORES, Rule, route_and_group, route_experts
from tritium.kernels.runtime.binding import Binding
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.layers.caches import Context
from tritium.models.layers.linear import Linear, WideLinear
from tritium.models.layers.mlp import MLP, GatedMLP
from tritium.models.layers.moe.experts import Experts
from tritium.models.layers.stock import is_stock
from tritium.models.weights.formats.base import NormInputs
from tritium.models.weights.slots import Slot, parameter

_UNGROUPED = 1, 1, 1


class MoE(nn.Module):
    """A router, `gate`, picks `top_k` of the `experts` for each token. The op `route_experts` defines its rule.

    - `normalise`: the chosen experts' weights sum to one before they are multiplied by `scale`.
    - `float32`: the router's logits are not rounded to the model's dtype.
    - `corrected`: `gate.e_score_correction_bias` is added to the scores for the choice.
    - `groups`: the number of groups of experts, how many are kept, and how many of its best experts score a group.
    - `table`: the length of `gate.tid2eid`, which names the experts of each token id.
    - `identities`: the number of further experts that return their input.
    - `shared_gate`: the sigmoid of `shared_expert_gate` weighs the shared experts.

    Latent experts lie between `fc1_latent_proj` and `fc2_latent_proj`. The router and the shared experts do not.
    """

    # This layer's parts of the model's buffers, which the model sets.
    load: Tensor  # [experts]: the number of tokens routed to each expert so far
    log: Tensor  # [step tokens, top_k]: the experts of the step's tokens

    def __init__(
        self,
        kernels: Kernels,
        experts: Experts,
        top_k: int,
        *,
        normalise: bool = True,
        bias: bool = False,
        score: str = "softmax",
        scale: float = 1.0,
        float32: bool = False,
        corrected: bool = False,
        groups: tuple[int, int, int] | None = None,
        table: int = 0,
        identities: int = 0,
        shared_gate: bool = False,
    ) -> None:
        super().__init__()
        num_identities = identities or 0
        self.count = experts.count + num_identities
        self.top_k = top_k
        self.normalise = bool(normalise)
        if not isinstance(top_k, int) or not 0 < top_k <= self.count:
            raise InputError(f"num_experts_per_tok must be from 1 to {self.count}, got {top_k}")
        if score not in SCORES:
            raise unknown_name("scoring_func", score, SCORES)
        self.rule = Rule(score, float(scale), *self._checked_groups(groups), num_identities, experts.fused)

        # The shared gate is one more row of the router. cuBLAS is slow at so odd a width.
        router_outputs = {"gate": self.count, "shared_expert_gate": 1} if shared_gate else self.count
        is_wide = (float32 or shared_gate) and kernels.dtype != torch.float32
        router_class = WideLinear if is_wide else Linear
        self.gate = router_class(kernels, experts.model_hidden, router_outputs, bias, quantisable=False)
        self.experts = experts
        self.correction = parameter(kernels, self.count, dtype=torch.float32) if corrected else None
        self.table = parameter(kernels, table, top_k, dtype=torch.int32) if table else None
        self.shared_experts = _unfused_shared_experts(kernels, experts)
        self.fc1_latent_proj = Linear(kernels, experts.model_hidden, experts.hidden) if experts.is_latent else None
        self.fc2_latent_proj = Linear(kernels, experts.hidden, experts.model_hidden) if experts.is_latent else None
        self.normed_logits = kernels.bind(router_logits.normed_router_logits) if kernels.fuses_products else None
        self.route = kernels.bind(route_experts)
        self.fused_route: Binding | None = None
        takes_grouping = type(experts).forward is Experts.forward  # a subclass's may take only ids and weights
        if takes_grouping and experts.keeps_routing and self.route.default.name == "triton":
            self.fused_route = kernels.bind(route_and_group)
        self.add_identities = kernels.bind(add_identity_experts) if identities else None
        adds_nothing = self.shared_experts is None and not identities and not experts.is_latent
        self.can_defer_combine = adds_nothing and experts.combine_and_norm is not None

    def forward(self, x: Tensor, context: Context, token_ids: Tensor | None = None) -> Any:
        """Map x [tokens, hidden] to [tokens, hidden]. A router with a `table` needs token_ids [tokens].

        If the context says `defers_combine`, the result may be `ExpertOutputs` instead.
        """
        return self._mix(x, self.gate(x), context, token_ids)

    def takes_norm(self, x: Tensor) -> bool:
        """Return whether `forward_with_norm` should replace the norm of x [tokens, hidden] and `forward`."""
        # Compiled layers take any number of tokens, so they do not branch on it.
        if self.normed_logits is None or torch.compiler.is_compiling() or len(x) > router_logits.MAX_TOKENS:
            return False
        return is_stock(self.gate, Linear) and self.gate.matrix.is_plain

    def forward_with_norm(
        self, norm: NormInputs, context: Context, token_ids: Tensor | None = None
    ) -> tuple[Any, Tensor]:
        """Return `forward` of the normalised sum, and the sum. The router's product does the add and the norm."""
        assert self.normed_logits is not None
        x, total, logits = self.normed_logits(*norm, self.gate.weight, self.gate.bias)
        return self._mix(x, logits, context, token_ids), total

    def _mix(self, x: Tensor, logits: Tensor, context: Context, token_ids: Tensor | None) -> Any:
        """Return the result of `forward`, given the router's logits [tokens, experts]."""
        ids, weights, *grouping = self._choose_experts(logits, context, token_ids)
        if self.can_defer_combine and context.defers_combine:
            return self.experts.forward_uncombined(x, ids, weights, *grouping)
        if self.fc1_latent_proj is None or self.fc2_latent_proj is None:
            total = self.experts(x, ids, weights, *grouping)
        else:
            total = self.fc2_latent_proj(self.experts(self.fc1_latent_proj(x), ids, weights, *grouping))
        if self.add_identities:
            total = self.add_identities(total, x, ids, weights)
        if self.shared_experts is None:
            return total
        if logits.shape[1] == self.count:
            return total + self.shared_experts(x)
        return total.addcmul(self.shared_experts(x), logits[:, self.count :].sigmoid().to(x.dtype))

    def _choose_experts(self, logits: Tensor, context: Context, token_ids: Tensor | None) -> tuple[Tensor, ...]:
        """Return each token's expert ids and their weights, both [tokens, top_k + fused], and record the choice.

        Their grouping by expert follows, if the router makes it.
        """
        assert self.table is None or token_ids is not None
        log = self.log[context.offset :] if context.offset else self.log
        scalar_rule = self.rule[:-3]  # the rule's last three fields are the tensors that follow
        tensors = self.correction, self.table, None if self.table is None else token_ids
        route = self.fused_route or self.route
        return route(logits, context.slots, self.load, log, self.normalise, *scalar_rule, *tensors)

    def slots(self, name: str) -> Iterator[Slot]:
        """Yield the loader's rules (each a `Slot`) for the router's correction bias and its table of token ids."""
        if self.correction is not None:
            yield Slot(f"{name}.gate.e_score_correction_bias", self.correction, self.correction.shape)
        if self.table is not None:
            table_name = f"{name}.gate.tid2eid"
            yield Slot(table_name, self.table, self.table.shape, partial(self._checked_table, table_name))

    def pack(self) -> None:
        """Let the experts' weights take a faster layout, once they are loaded."""
        self.experts.pack(self.top_k)

    def _checked_table(self, name: str, table: Tensor) -> Tensor:
        if table.min() < 0 or table.max() >= self.count:
            raise InputError(f"tensor {name} names experts outside 0 to {self.count - 1}")
        return table

    def _checked_groups(self, groups: tuple[int, int, int] | None) -> tuple[int, int, int]:
        """Return the rule for groups, or that of one group if it keeps them all. Refuse one that cannot work."""
        num_groups, num_kept, num_best = groups or _UNGROUPED
        if not num_groups or num_groups == num_kept:
            return _UNGROUPED
        group_size, remainder = divmod(self.count, num_groups)
        keeps_some = num_kept and 0 < num_kept < num_groups
        if not keeps_some or remainder or group_size < max(num_best, self.top_k / num_kept):
            raise InputError(
                f"n_group={num_groups} and topk_group={num_kept} do not fit a choice of {self.top_k} among "
                f"{self.count} experts"
            )
        return num_groups, num_kept, num_best


def _unfused_shared_experts(kernels: Kernels, experts: Experts) -> MLP | GatedMLP | None:
    """Build the MLP that every token takes, unless there is none or it is among the routed experts."""
    if not experts.shared or experts.fused:
        return None
    if not experts.gated:
        return MLP(kernels, experts.model_hidden, experts.shared, experts.act)
    return GatedMLP(kernels, experts.model_hidden, experts.shared, experts.act, limit=experts.limit)
