"""Every op in plain FP64 PyTorch, with the model's roundings and nothing else.

It shares no code with the kernels, runs on any device, and autograd gives its gradients, every
rounding counting as the identity. Results are FP64 and lack only their last rounding.
"""

import torch
from torch import Tensor

from mxfour._recipes import resolve_limit
from mxfour.packed import BLOCK, Packed

__all__ = ["dequantize", "experts", "linear", "qdq"]

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_QDQ_BLOCKS = {"deepseek-v4": 128, "deepseek-v4.1": 32}


def dequantize(weight: Packed) -> Tensor:
    values = torch.tensor(
        [*_MAGNITUDES, *(-m for m in _MAGNITUDES)], dtype=torch.float64, device=weight.device
    )
    pairs = torch.cartesian_prod(values, values).flip(1)  # of each byte, low nibble first
    blocks = torch.nn.functional.embedding(weight.codes.int(), pairs).view(
        *weight.scales.shape, BLOCK
    )
    scales = _power_of_two(weight.scales.long() - 127).masked_fill(weight.scales == 255, torch.nan)
    return blocks.mul_(scales[..., None]).flatten(-2)


def qdq(x: Tensor, block: int = 32) -> Tensor:
    x = x.double()
    blocks = torch.nn.functional.pad(x.detach(), (0, -x.shape[-1] % block)).unflatten(
        -1, (-1, block)
    )
    largest = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-4)
    mantissa, exponent = torch.frexp(largest)  # 448 is 0.875 * 2^9
    scale = _power_of_two(exponent.long() - 9 + (mantissa > 0.875)).where(
        largest.isfinite(), torch.nan
    )
    rounded = (blocks / scale).float().to(torch.float8_e4m3fn).double() * scale
    return _straight_through(x, rounded.flatten(-2)[..., : x.shape[-1]])


def linear(x: Tensor, weight: Packed, bias: Tensor | None = None) -> Tensor:
    product = x.double() @ dequantize(weight.to(x.device)).T
    return product if bias is None else product + bias.to(product)


def experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate: Packed,
    up: Packed,
    down: Packed,
    recipe: str = "gpt-oss",
    *,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    limit: float | None = None,
    per_slot: bool = False,
) -> Tensor:
    """`mxfour.nn.Experts`, built and called in one go."""
    limit = resolve_limit(recipe, limit)
    block = _QDQ_BLOCKS.get(recipe)
    count = gate.shape[0]
    x, weights = x.double(), weights.double()
    x = qdq(x, block) if block else x

    def project(
        rows: Tensor, weight: Packed, bias: Tensor | None, expert: int, rounded: bool = True
    ) -> Tensor:
        y = linear(rows, weight[expert])
        if bias is not None:
            y = (_bf16(y) if rounded and recipe == "gpt-oss" else y) + bias[expert].to(y)
        return _bf16(y) if rounded else y

    slots = x.new_zeros((*ids.shape, x.shape[1]))
    slots[(ids < 0) | (ids > count)] = torch.nan
    for expert in ids[(ids >= 0) & (ids < count)].unique().tolist():
        tokens, places = torch.where(ids == expert)
        weight = weights[tokens, places, None]
        g = _clamp(project(x[tokens], gate, gate_bias, expert), -torch.inf, limit)
        u = _clamp(project(x[tokens], up, up_bias, expert), -limit, limit)
        if recipe == "gpt-oss":
            h = _bf16(_bf16(g * _bf16(torch.sigmoid(_bf16(1.702 * g)))) * _bf16(u + 1))
        elif block:
            h = qdq(_bf16(weight * (g * torch.sigmoid(g) * u)), block)
        else:
            h = _bf16(g * torch.sigmoid(g) * u)
        y = project(h, down, down_bias, expert, rounded=not per_slot)
        slots[tokens, places] = y if per_slot or block else weight * y
    return slots if per_slot else slots.sum(1)


def _power_of_two(exponent: Tensor) -> Tensor:
    return ((exponent + 1023) << 52).view(torch.float64)


def _clamp(x: Tensor, low: float, high: float) -> Tensor:
    """The gradient passes at the bounds themselves, whatever this PyTorch's `clamp` does there."""
    return torch.where((x < low) | (x > high), x.detach().clamp(low, high), x)


def _straight_through(x: Tensor, rounded: Tensor) -> Tensor:
    return rounded + (x - x.detach()).nan_to_num(0.0) if x.requires_grad else rounded


def _bf16(x: Tensor) -> Tensor:
    return _straight_through(x, x.detach().to(torch.bfloat16).double())
