from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mxfour.bench.timing import Call
from mxfour.generated import ExpertWeights
from mxfour.packed import Packed


@dataclass(frozen=True)
class Contender:
    """One configuration of an implementation. The fastest of each name is reported."""

    name: str
    variant: str
    # (copy of the weights, x, ids, weights) to the call that is timed. Its own work is not.
    bind: Callable[[int, Tensor, Tensor, Tensor], Call]
    # What the output should equal, or None if it is not a whole expert block.
    computes: ExpertWeights | None


def as_gpt_oss(weights: ExpertWeights) -> ExpertWeights:
    """The peers have only gpt-oss's activation, and so skip DeepSeek's quantisation."""
    return replace(weights, recipe="gpt-oss")


def interleave(gate: Tensor, up: Tensor) -> Tensor:
    return torch.stack([gate, up], 2).flatten(1, 2)


def fused_gate_up(weights: ExpertWeights) -> Packed:
    return Packed(
        interleave(weights.gate.codes, weights.up.codes),
        interleave(weights.gate.scales, weights.up.scales),
    )


def sort_slots(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The slots in order of expert, and each expert's count, as int32."""
    return ids.flatten().argsort(stable=True).int(), ids.flatten().bincount(minlength=experts).int()
