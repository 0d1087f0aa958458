"""Rotary position embeddings on each head's trailing values."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mxfour._native import native
from mxfour.ops._common import as_floats, check_integers, check_rows


@dataclass(frozen=True)
class Yarn:
    """Slows by `factor` the pairs that turn fewer than `beta_slow` times in `original_length`
    positions, and spares those that turn more than `beta_fast` times. `truncate` widens the ramp
    between them to whole pairs."""

    factor: float
    original_length: int
    beta_fast: float = 32
    beta_slow: float = 1
    truncate: bool = True


def rope_frequencies(
    dims: int,
    theta: float = 10000.0,
    yarn: Yarn | None = None,
    device: str | torch.device | None = None,
) -> Tensor:
    """FP32 [dims / 2]: each pair's angle for one position."""
    if dims < 2 or dims % 2 or not theta > 1:
        raise ValueError(
            f"rope: dims must be even and positive, and theta above 1; got {dims}, {theta}"
        )
    pairs = torch.arange(dims // 2, dtype=torch.float32, device="cpu")
    frequencies = 1 / theta ** (2 * pairs / dims)
    if yarn is not None:
        low, high = (
            dims / 2 * math.log(yarn.original_length / (2 * math.pi * turns), theta)
            for turns in (yarn.beta_fast, yarn.beta_slow)
        )
        if yarn.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, dims - 1)
        ramp = ((pairs - low) / max(high - low, 1e-3)).clamp(0, 1)
        frequencies = frequencies * (1 - ramp) + frequencies / yarn.factor * ramp
    return frequencies.to(device)


def rope(
    x: Tensor,
    positions: Tensor,
    frequencies: Tensor,
    *,
    halves: bool = False,
    inverse: bool = False,
    amplitude: float = 1.0,
) -> Tensor:
    """Turns the last 2 R values of BF16 or FP32 `x` [..., heads, D] by `positions` [...] times
    `frequencies` [R], and rounds once. A pair is two neighbours or, with `halves`, R apart."""
    check_rows("rope", "x", x, "..., heads, D")
    check_integers("rope", "positions", positions, x.device)
    try:
        positions = positions.expand(x.shape[:-2])
    except RuntimeError:
        raise ValueError(
            f"rope: positions must broadcast to {list(x.shape[:-2])}, got {list(positions.shape)}"
        ) from None
    frequencies = as_floats("rope", "frequencies", frequencies, (frequencies.numel(),), x.device)
    angles = positions.long().contiguous().view(-1), frequencies.detach()
    rows = x.contiguous().view(-1, *x.shape[-2:])
    out: Tensor = _Rope.apply(rows, *angles, amplitude, halves, inverse)
    return out.view(x.shape)


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, positions: Tensor, frequencies: Tensor, *how: Any) -> Tensor:
        out = torch.empty_like(x)
        native.rope(x, positions, frequencies, *how, out)
        ctx.save_for_backward(positions, frequencies)
        ctx.how = how
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *same, inverse = ctx.how
        return _Rope.apply(grad.contiguous(), *ctx.saved_tensors, *same, not inverse), *[None] * 5
