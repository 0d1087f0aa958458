"""Adapters on routed experts of which each rank holds a share."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxfour.models._sharded import ShardedExperts


class Factor(NamedTuple):
    """One of PEFT's factors on sharded experts, or anything of its shape. In A, [E rank, K], the
    experts are the outer index, and in B, [N, rank E], the inner."""

    experts: ShardedExperts
    is_a: bool

    def whole_shape(self, part: Tensor) -> tuple[int, ...]:
        shape, axis = list(part.shape), 0 if self.is_a else 1
        shape[axis] = shape[axis] // self.experts.num_experts * self.experts.all_experts
        return tuple(shape)

    def own_part(self, whole: Tensor) -> Tensor:
        own = self.experts.shares[self.experts.ranks.rank]
        return self._joined(self._apart(whole, self.experts.all_experts)[own.start : own.stop])

    def gather(self, part: Tensor) -> Tensor:
        """The whole on rank 0's host, and nothing on the others."""
        ranks, count = self.experts.ranks, self.experts.num_experts
        sent = [count] + [0] * (ranks.size - 1)
        received = [len(share) * (ranks.rank == 0) for share in self.experts.shares]
        return self._joined(ranks.exchange(self._apart(part, count), sent, received).cpu())

    def _apart(self, factor: Tensor, count: int) -> Tensor:
        if self.is_a:
            return factor.unflatten(0, (count, -1))
        return factor.unflatten(1, (-1, count)).movedim(2, 0)

    def _joined(self, each: Tensor) -> Tensor:
        joined = each.flatten(0, 1) if self.is_a else each.movedim(0, 2).flatten(1)
        return joined.clone(memory_format=torch.contiguous_format)


def factors(model: torch.nn.Module) -> Iterator[tuple[torch.nn.Parameter, Factor]]:
    for layer in model.modules():
        base: Any = layer.get_base_layer() if hasattr(layer, "lora_A") else None  # type: ignore[operator]
        if isinstance(base, ShardedExperts):
            for name, parameter in layer.named_parameters():
                if name.startswith("lora_"):
                    yield parameter, Factor(base, name.startswith("lora_A"))


def keep_own_factors(model: torch.nn.Module) -> None:
    """PEFT makes and loads them whole, which keeps their first values those of one process."""
    for parameter, factor in factors(model):
        parameter.data = factor.own_part(parameter.data).to(factor.experts.device)
        factor.experts.has_shared_out_adapters = True
