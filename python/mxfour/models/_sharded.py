"""Routed experts of which each rank holds a share."""

from typing import Any

import torch
from torch import Tensor

from mxfour._ranks import Ranks
from mxfour._recipes import weighs_activation
from mxfour.models._modules import RoutedExperts
from mxfour.ops._collectives import exchanged, shared, sum_slots, summed
from mxfour.ops._lora import Lora


class ShardedExperts(RoutedExperts):
    """Each slot runs on its expert's rank, and has the bits that one process gives it."""

    ranks: Ranks
    shares: list[range]
    has_own_tokens = False  # and otherwise all ranks have the same
    has_shared_out_adapters = False

    @property
    def all_experts(self) -> int:
        return self.shares[-1].stop

    @property
    def qweight(self) -> Tensor:
        """PEFT makes whole adapters, for which only the host may have room."""
        return torch.empty(0, dtype=torch.uint8, device="cpu")

    def forward(
        self, x: Tensor, ids: Tensor, weights: Tensor, addend: Tensor | None = None, **loras: Any
    ) -> Tensor:
        is_early = weighs_activation(self.recipe)
        rows, factors = x.bfloat16(), weights if is_early else torch.ones_like(weights)
        if not self.has_own_tokens:
            rows, factors = shared(self.ranks, rows), shared(self.ranks, factors)
        rows = rows[:, None].expand(-1, ids.shape[1], -1).flatten(0, 1)
        run = self._send if self.has_own_tokens else self._sum
        slots = run(rows, ids.flatten().long(), factors.flatten(), loras).unflatten(0, ids.shape)
        return sum_slots(slots, ids, None if is_early else weights, addend).to(x)

    def _own(self, rows: Tensor, ids: Tensor, factors: Tensor, loras: dict[str, Lora]) -> Tensor:
        local = ids - self.shares[self.ranks.rank].start
        local = local.where((local >= 0) & (local < self.num_experts), self.num_experts)
        return super().forward(rows, local[:, None], factors[:, None], None, **loras)

    def _sum(self, rows: Tensor, ids: Tensor, factors: Tensor, loras: dict[str, Lora]) -> Tensor:
        return summed(self.ranks, self._own(rows, ids, factors, loras))

    def _send(self, rows: Tensor, ids: Tensor, factors: Tensor, loras: dict[str, Lora]) -> Tensor:
        ranks, (ids, order) = self.ranks, ids.sort(stable=True)
        ends = ids.new_tensor([0, *(share.stop for share in self.shares)])
        counts, one_each = torch.searchsorted(ids, ends).diff(), [1] * ranks.size
        sent, received = counts.tolist(), ranks.exchange(counts, one_each, one_each).tolist()
        rows, ids, factors = (
            exchanged(ranks, each, sent, received) for each in (rows[order], ids, factors[order])
        )
        return exchanged(ranks, self._own(rows, ids, factors, loras), received, sent)[
            order.argsort()
        ]

    def _save_to_state_dict(self, *arguments: Any) -> None:
        if self.has_shared_out_adapters:
            raise ValueError(
                "each rank holds only a share of the experts' adapters, so they cannot be saved "
                "from here; finetune(expert_parallel=True) saves them whole"
            )
        super()._save_to_state_dict(*arguments)


def own_experts(ranks: Ranks | None, count: int) -> range:
    return range(count) if ranks is None else ranks.shares(count, "experts")[ranks.rank]


def as_share(experts: Any, ranks: Ranks | None, count: int) -> Any:
    """Makes a module built from `own_experts` act as all `count`."""
    if ranks is not None:
        experts.__class__ = ShardedExperts
        experts.ranks, experts.shares = ranks, ranks.shares(count, "experts")
    return experts


def sharded(model: torch.nn.Module) -> list[ShardedExperts]:
    return [module for module in model.modules() if isinstance(module, ShardedExperts)]


def ranks_of(model: torch.nn.Module) -> Ranks:
    return next((module.ranks for module in sharded(model)), Ranks(alone=True))


def refuse_to_save(model: torch.nn.Module) -> None:
    if sharded(model):
        raise ValueError(
            "each rank holds only a share of the experts, so the model cannot be saved"
        )
