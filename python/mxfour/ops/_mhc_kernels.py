"""The hyper-connections' kernels on contiguous [T, n, H], with autograd."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mxfour._native import native
from mxfour.kernels import forced_kernels
from mxfour.ops._dense_kernels import Operands, project
from mxfour.ops._exact import product, split


class Settings(NamedTuple):
    iters: int
    norm_eps: float
    eps: float


def _floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty((len(like), *shape), dtype=torch.float32)


def _gates(
    x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, settings: Settings, collapsed: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
    """The projection, 1 / RMS, pre, and unless the site has only pre, post and comb."""
    rows = x.flatten(1)[:, None]
    parts = rows if x.dtype == torch.bfloat16 else torch.cat(split(rows))
    operands = Operands(fn[None], None, None, None, None)
    projected = project(parts, *operands, torch.float32, 0, True, forced_kernels(x.device))[:, 0]
    if x.dtype != torch.bfloat16:
        projected = projected[: len(x)] + projected[len(x) :]
    n = x.shape[1]
    inverse_rms, pre = _floats(x), _floats(x, n)
    post, comb = (None, None) if len(fn) == n else (_floats(x, n), _floats(x, n, n))
    native.mhc_mix(x, projected, scale, base, inverse_rms, *settings, pre, post, comb, collapsed)
    return projected, inverse_rms, pre, post, comb


class Mix(torch.autograd.Function):
    """Gives pre, post, comb and the collapsed streams, or None for those that there are not."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        fn: Tensor,
        scale: Tensor,
        base: Tensor,
        settings: Settings,
        collapses: bool,
        recompute: bool,
    ) -> tuple[Tensor | None, ...]:
        collapsed = x.new_empty((len(x), x.shape[2])) if collapses else None
        projected, inverse_rms, pre, post, comb = _gates(x, fn, scale, base, settings, collapsed)
        kept = () if recompute else (projected, inverse_rms, pre)
        ctx.save_for_backward(x, fn, scale, base, *kept)
        ctx.settings = settings
        return pre, post, comb, collapsed

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        x, fn, scale, base, *kept = ctx.saved_tensors
        projected, inverse_rms, pre = kept or _gates(x, fn, scale, base, ctx.settings, None)[:3]
        grad_pre, grad_post, grad_comb, grad_collapsed = (
            None if grad is None else grad.contiguous() for grad in grads
        )
        if grad_collapsed is not None:
            dots, rows = _floats(x, x.shape[1], 1), grad_collapsed[:, None]
            native.mhc_blend_backward(x, pre[..., None], None, None, rows, None, dots, None, None)
            grad_pre = dots[..., 0].add_(grads[0])
        grad_logits = _floats(x, len(fn))
        site = projected, scale, base, inverse_rms.clone(), *ctx.settings
        native.mhc_mix(None, *site, grad_pre, grad_post, grad_comb, grad_logits)

        n = x.shape[1]
        sizes = [n, n, n * n][: len(scale)]
        scales = torch.cat([each.expand(size) for each, size in zip(scale, sizes, strict=True)])
        weighted = grad_logits * projected * inverse_rms[:, None]  # by the mixes
        grad_projected = grad_logits * scales * inverse_rms[:, None]
        wants_x, wants_fn, wants_scale, wants_base = ctx.needs_input_grad[:4]
        grad_x = torch.empty_like(x) if wants_x else None
        if grad_x is not None:
            slope = (weighted * scales).sum(1) * inverse_rms * inverse_rms / -fn.shape[1]
            own = (None, None) if grad_collapsed is None else (pre, grad_collapsed)
            native.mhc_input_gradient(x, fn, grad_projected, slope, *own, grad_x)
        return (
            grad_x,
            _fn_gradient(grad_projected, x.flatten(1)) if wants_fn else None,
            torch.stack([s.sum() for s in weighted.sum(0).split(sizes)]) if wants_scale else None,
            grad_logits.sum(0) if wants_base else None,
            None,
            None,
            None,
        )


def _fn_gradient(grad_projected: Tensor, rows: Tensor) -> Tensor:
    if rows.dtype == torch.bfloat16:
        return product(grad_projected.mT, rows)
    with torch.autocast(rows.device.type, enabled=False):
        return grad_projected.mT @ rows


class Blend(torch.autograd.Function):
    """[T, m, H] from x [T, n, H] and comb [T, n, m], and perhaps y [T, H] and post [T, m]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, comb: Tensor, y: Tensor | None, post: Tensor | None) -> Tensor:
        out = x.new_empty((len(x), comb.shape[2], x.shape[2]))
        native.mhc_blend(x, comb, y, post, out)
        ctx.save_for_backward(x, comb, y, post)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        grads = [
            torch.empty_like(each) if wanted else None
            for each, wanted in zip(inputs, ctx.needs_input_grad, strict=True)
        ]
        native.mhc_blend_backward(*inputs, grad.contiguous(), *grads)
        return tuple(grads)
