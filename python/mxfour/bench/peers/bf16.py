"""PyTorch's grouped product on decoded weights: the two products alone, on sorted rows."""

from collections.abc import Iterator

import torch
from torch import Tensor

from mxfour import reference
from mxfour.bench.peers.contender import Contender, fused_gate_up, sort_slots
from mxfour.bench.timing import Call
from mxfour.generated import ExpertWeights


def missing() -> str | None:
    return (
        None
        if torch.cuda.get_device_capability()[0] >= 9
        else "BF16: needs Hopper or later to run in a graph"
    )


def contenders(weights: ExpertWeights, _copies: int) -> Iterator[Contender]:
    count, intermediate, _ = weights.gate.shape
    gate_up, down = (
        torch.stack([reference.dequantize(packed[e]).bfloat16() for e in range(count)]).mT
        for packed in (fused_gate_up(weights), weights.down)
    )

    def bind(_copy: int, x: Tensor, ids: Tensor, _weights: Tensor) -> Call:
        order, counts = sort_slots(ids, count)
        rows, ends = x[order // ids.shape[1]], counts.cumsum(0).int()
        return lambda: torch._grouped_mm(
            torch._grouped_mm(rows, gate_up, ends)[:, :intermediate], down, ends
        )

    yield Contender("BF16", "torch._grouped_mm", bind, None)
