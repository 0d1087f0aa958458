"""Every op in plain FP64 PyTorch, with the model's roundings and nothing else.

It shares no code with the kernels, runs on any device, and autograd gives its gradients, every
rounding counting as the identity. Results are FP64 and lack only their last rounding.
"""

import torch
from torch import Tensor

from mxfour._recipes import QDQ_BLOCKS, resolve_limit, weighs_activation
from mxfour.fp8 import Fp8
from mxfour.packed import BLOCK, Packed

__all__ = [
    "attention",
    "dequantize",
    "experts",
    "linear",
    "log_probs",
    "mhc_collapse",
    "mhc_expand",
    "mhc_head",
    "mhc_mix",
    "qdq",
    "rms_norm",
    "rope",
    "route",
]

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def dequantize(weight: Packed | Fp8) -> Tensor:
    if isinstance(weight, Fp8):
        return weight.dequantize(torch.float64)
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


def linear(
    x: Tensor,
    weight: Packed | Fp8 | Tensor,
    bias: Tensor | None = None,
    *,
    lora: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    x = x.double()
    matrix = weight.to(x) if isinstance(weight, Tensor) else dequantize(weight.to(x.device))

    def times(rows: Tensor, factor: Tensor) -> Tensor:
        return (
            rows @ factor.T if factor.dim() == 2 else torch.einsum("...gk,gnk->...gn", rows, factor)
        )

    product = times(x, matrix)
    if lora is not None:
        product = product + times(times(x, lora[0].to(x)), lora[1].to(x))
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
    gate_up_lora: tuple[Tensor, Tensor] | None = None,
    down_lora: tuple[Tensor, Tensor] | None = None,
    addend: Tensor | None = None,
    per_slot: bool = False,
) -> Tensor:
    """`mxfour.nn.Experts`, built and called in one go."""
    limit = resolve_limit(recipe, limit)
    block, weighs_early = QDQ_BLOCKS.get(recipe), weighs_activation(recipe)
    count = gate.shape[0]
    x, weights = x.double(), weights.double()
    x = qdq(x, block) if block else x

    gate_lora, up_lora = (
        gate_up_lora and (gate_up_lora[0], gate_up_lora[1][:, side::2]) for side in (0, 1)
    )

    def project(
        rows: Tensor,
        weight: Packed,
        bias: Tensor | None,
        lora: tuple[Tensor, Tensor] | None,
        expert: int,
        rounded: bool = True,
    ) -> Tensor:
        y = linear(rows, weight[expert], lora=lora and (lora[0][expert], lora[1][expert]))
        if bias is not None:
            y = (_bf16(y) if rounded and recipe == "gpt-oss" else y) + bias[expert].to(y)
        return _bf16(y) if rounded else y

    slots = x.new_zeros((*ids.shape, x.shape[1]))
    slots[(ids < 0) | (ids > count)] = torch.nan
    for expert in ids[(ids >= 0) & (ids < count)].unique().tolist():
        tokens, places = torch.where(ids == expert)
        weight = weights[tokens, places, None]
        g = _clamp(project(x[tokens], gate, gate_bias, gate_lora, expert), -torch.inf, limit)
        u = _clamp(project(x[tokens], up, up_bias, up_lora, expert), -limit, limit)
        if recipe == "gpt-oss":
            h = _bf16(_bf16(g * _bf16(torch.sigmoid(_bf16(1.702 * g)))) * _bf16(u + 1))
        elif weighs_early:
            h = _bf16(weight * (g * torch.sigmoid(g) * u))
            h = qdq(h, block) if block else h
        else:
            h = _bf16(g * torch.sigmoid(g) * u)
        y = project(h, down, down_bias, down_lora, expert, rounded=not per_slot)
        slots[tokens, places] = y if per_slot or weighs_early else weight * y
    return slots if per_slot else slots.sum(1) + (0 if addend is None else addend)


def log_probs(x: Tensor, weight: Tensor, targets: Tensor, *, scale: float = 1.0) -> Tensor:
    scores = (scale * linear(x, weight)).log_softmax(-1)
    return scores.gather(-1, targets.long().clamp(min=0)[..., None])[..., 0] * (targets != -100)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    sinks: Tensor | None = None,
    window: int | None = None,
    documents: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """Holds every score, so its memory is quadratic."""
    _, heads, length, size = q.shape
    k, v = (x.double().repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    scores = q.double() @ k.mT * (size**-0.5 if scale is None else scale)
    visible = q.new_ones((length, length), dtype=torch.bool).tril().triu(1 - (window or length))
    if documents is not None:
        visible = visible & (documents[:, None, :, None] == documents[:, None, None, :])
    scores = scores.masked_fill(~visible, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = torch.logaddexp(total, sinks.double()[:, None, None])
    return ((scores - total).exp() @ v).transpose(1, 2)


def mhc_mix(
    x: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    iters: int = 20,
    norm_eps: float = 1e-6,
    eps: float = 1e-6,
    *,
    dtype: torch.dtype = torch.float64,
) -> tuple[Tensor, Tensor, Tensor]:
    n = x.shape[-2]
    mixes = _normalised(x.to(dtype).flatten(-2), norm_eps) @ fn.to(dtype).T
    pre, post, comb = (
        part * factor + bias
        for part, factor, bias in zip(
            mixes.split([n, n, n * n], -1), scale, base.split([n, n, n * n]), strict=True
        )
    )
    comb = comb.unflatten(-1, (n, n)).softmax(-1) + eps
    for axis in [-2] + [-1, -2] * (iters - 1):
        comb = comb / (comb.sum(axis, keepdim=True) + eps)
    return pre.sigmoid() + eps, 2 * post.sigmoid(), comb


def mhc_head(
    x: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    gain: Tensor | None = None,
    norm_eps: float = 1e-6,
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor]:
    rows = _normalised(x.double().flatten(-2), norm_eps) * (1 if gain is None else gain)
    pre = (rows @ fn.double().T * scale + base).sigmoid() + eps
    return mhc_collapse(x, pre), pre


def mhc_collapse(x: Tensor, pre: Tensor, *, dtype: torch.dtype = torch.float64) -> Tensor:
    return (pre[..., None] * x.to(dtype)).sum(-2)


def mhc_expand(
    y: Tensor, x: Tensor, post: Tensor, comb: Tensor, *, dtype: torch.dtype = torch.float64
) -> Tensor:
    mixed = (comb[..., None] * x.to(dtype)[..., None, :]).sum(-3)
    return post[..., None] * y.to(dtype)[..., None, :] + mixed


def rms_norm(x: Tensor, gain: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    return _normalised(x.double(), eps) * (1 if gain is None else gain)


def rope(
    x: Tensor,
    positions: Tensor,
    frequencies: Tensor,
    *,
    halves: bool = False,
    inverse: bool = False,
    amplitude: float = 1.0,
) -> Tensor:
    """The angles are FP32, as in the models."""
    angles = (positions[..., None, None].float() * frequencies.float()).double()
    turns = amplitude * torch.exp((-1j if inverse else 1j) * angles)
    plain, pairs = x.double().tensor_split([x.shape[-1] - 2 * len(frequencies)], -1)
    axis = -2 if halves else -1
    turned = turns * torch.complex(
        *pairs.unflatten(-1, (2, -1) if halves else (-1, 2)).unbind(axis)
    )
    return torch.cat([plain, torch.stack([turned.real, turned.imag], axis).flatten(-2)], -1)


def route(
    logits: Tensor,
    top_k: int,
    scoring: str = "sqrtsoftplus",
    *,
    bias: Tensor | None = None,
    ids: Tensor | None = None,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    z = logits.double()
    scores = z if scoring == "softmax" else z.logaddexp(z.new_zeros(())).sqrt()
    if ids is None:
        ranked = scores + (0 if bias is None else bias)
        ids = ranked.argsort(dim=-1, descending=True, stable=True)[..., :top_k]
    chosen = scores.gather(-1, ids.long())
    if scoring == "softmax":
        return ids.int(), scale * chosen.softmax(-1)
    return ids.int(), scale * chosen / (chosen.sum(-1, keepdim=True) + 1e-20)


def _normalised(rows: Tensor, eps: float) -> Tensor:
    return rows * (rows.square().mean(-1, keepdim=True) + eps).rsqrt()


def _power_of_two(exponent: Tensor) -> Tensor:
    return ((exponent + 1023) << 52).view(torch.float64)


def _clamp(x: Tensor, low: float, high: float) -> Tensor:
    """The gradient passes at the bounds themselves, whatever this PyTorch's `clamp` does there."""
    return torch.where((x < low) | (x > high), x.detach().clamp(low, high), x)


def _straight_through(x: Tensor, rounded: Tensor) -> Tensor:
    return rounded + (x - x.detach()).nan_to_num(0.0) if x.requires_grad else rounded


def _bf16(x: Tensor) -> Tensor:
    return _straight_through(x, x.detach().to(torch.bfloat16).double())
