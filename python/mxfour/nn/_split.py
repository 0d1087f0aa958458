from typing import Any

import torch
from torch import Tensor

from mxfour._ranks import Ranks
from mxfour._recipes import QDQ_BLOCKS, weighs_activation
from mxfour.nn._base import check_bias
from mxfour.nn._experts import Experts, check_shapes
from mxfour.ops._collectives import shared, sum_slots, summed
from mxfour.ops._common import as_bf16
from mxfour.ops._lora import Lora, check_lora
from mxfour.packed import BLOCK, Packed


class SplitExperts(torch.nn.Module):
    """`Experts` of which each rank in `group` keeps a range of the intermediate size.

    All ranks give it the whole weights, and then the same inputs and adapters. Their FP32 parts of
    each slot are summed before that is rounded, and all get the whole result and gradients.
    """

    def __init__(
        self,
        gate: Packed,
        up: Packed,
        down: Packed,
        recipe: str = "gpt-oss",
        *,
        gate_bias: Tensor | None = None,
        up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        limit: float | None = None,
        device: str | torch.device | None = None,
        group: Any = None,
    ) -> None:
        super().__init__()
        count, intermediate, _ = self.sizes = check_shapes(gate, up, down, device)
        check_bias("gate_bias", gate_bias, (count, intermediate))
        check_bias("up_bias", up_bias, (count, intermediate))
        self.ranks, unit = Ranks(group), QDQ_BLOCKS.get(recipe, BLOCK)
        own = self.ranks.shares(-(-intermediate // unit), f"blocks of {unit}")[self.ranks.rank]
        first, last = own.start * unit, min(own.stop * unit, intermediate)
        self.part = part = slice(first, last)
        codes, scales = slice(first // 2, last // 2), slice(first // BLOCK, last // BLOCK)
        self.experts = Experts(
            gate[:, part],
            up[:, part],
            Packed(down.codes[..., codes], down.scales[..., scales]),
            recipe,
            gate_bias=None if gate_bias is None else gate_bias[:, part],
            up_bias=None if up_bias is None else up_bias[:, part],
            down_bias=down_bias if self.ranks.rank == 0 else None,
            limit=limit,
            device=device,
        )

    def forward(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        *,
        gate_up_lora: Lora | None = None,
        down_lora: Lora | None = None,
        addend: Tensor | None = None,
    ) -> Tensor:
        ranks, part, (count, intermediate, hidden) = self.ranks, self.part, self.sizes
        if gate_up_lora:
            shape = count, 2 * intermediate, hidden
            check_lora("experts", "gate_up_lora", gate_up_lora, shape, self.experts.device)
            a, b = (shared(ranks, factor) for factor in gate_up_lora)
            gate_up_lora = a, b[:, 2 * part.start : 2 * part.stop]
        if down_lora:
            shape = count, hidden, intermediate
            check_lora("experts", "down_lora", down_lora, shape, self.experts.device)
            a, b = (shared(ranks, factor) for factor in down_lora)
            down_lora = a[..., part], b
        is_early = weighs_activation(self.experts.recipe)
        parts = self.experts(
            shared(ranks, as_bf16("experts", x)),
            ids,
            shared(ranks, weights) if is_early else weights.detach(),
            gate_up_lora=gate_up_lora,
            down_lora=down_lora,
            per_slot=True,
        )
        return sum_slots(
            summed(ranks, parts).bfloat16(), ids, None if is_early else weights, addend
        )
