"""The hyper-connections' kernels on contiguous [T, n, H], with autograd."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mxfour._native import cuda_index, native
from mxfour.ops._common import wants_grad
from mxfour.ops._exact import product
from mxfour.ops._norm import norm_gradients


class Settings(NamedTuple):
    iters: int
    norm_eps: float
    eps: float


class _Opened(NamedTuple):
    mixes: Tensor  # the projection, and 1 / RMS
    pre: Tensor
    post: Tensor | None
    comb: Tensor | None


def _floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(like.shape[0], *shape, dtype=torch.float32)


def _new_sums(x: Tensor, fn: Tensor) -> Tensor:
    mixes, columns = fn.shape
    return fn.new_empty(x.shape[0], native.mhc_slices(cuda_index(x.device), columns), mixes + 1)


def _open(
    x: Tensor,
    site: tuple[Tensor, Tensor, Tensor],
    settings: Settings,
    sums: Tensor | None = None,
    collapse: tuple[Tensor | None, ...] = (None,) * 4,  # as MhcCollapse
) -> _Opened:
    fn, scale, base = site
    if sums is None:
        sums = _new_sums(x, fn)
        native.mhc_project(x, fn, sums)
    (tokens, n, _), count = x.shape, fn.shape[0]
    mixes, pre, post, comb = fn.new_empty(tokens, count + 1), fn.new_empty(tokens, n), None, None
    if count != n:
        post, comb = fn.new_empty(tokens, n), fn.new_empty(tokens, n, n)
    native.mhc_mix(x, sums, scale, base, mixes, *settings, pre, post, comb, *collapse)
    return _Opened(mixes, pre, post, comb)


def mix(
    x: Tensor,
    site: Sequence[Any],
    sums: Tensor | None,
    settings: Settings,
    collapses: bool,
    recompute: bool,
) -> tuple[Tensor | None, ...]:
    """As `_Mix`, which for a few tokens costs more than the kernels do."""
    if wants_grad(x, *site):
        return _Mix.apply(x, *site, sums, settings, collapses, not recompute)
    fn, scale, base, given_pre, gain = site
    tokens, _, hidden = x.shape
    row = x.new_empty(tokens, hidden) if collapses else None
    collapse = row, given_pre, gain, None if gain is None else row
    return row, *_open(x, (fn, scale, base), settings, sums, collapse)[1:], x


def blend(
    x: Tensor, comb: Tensor, y: Tensor | None, post: Tensor | None, fn: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """[T, m, H] from x [T, n, H] and comb [T, n, m], and perhaps y [T, H] and post [T, m].

    Given the next site's `fn`, it also gives the `sums` for `mix`, which differentiates them.
    """
    if wants_grad(x, comb, y, post):
        return _Blend.apply(x, comb, y, post, fn)
    tokens, _, hidden = x.shape
    out = x.new_empty(tokens, comb.shape[2], hidden)
    sums = None if fn is None else _new_sums(x, fn)
    native.mhc_blend(x, comb, y, post, out, fn, sums)
    return out, sums


class _Mix(torch.autograd.Function):
    """Gives the sublayer's input, pre, post, comb and `x`, with None for those that there are not.

    A gradient that comes back through that `x` is added in the kernel, which saves autograd's pass.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        fn: Tensor,
        scale: Tensor,
        base: Tensor,
        given_pre: Tensor | None,
        gain: Tensor | None,
        sums: Tensor | None,
        settings: Settings,
        collapses: bool,
        keeps: bool,
    ) -> tuple[Tensor | None, ...]:
        row = x.new_empty((len(x), x.shape[2])) if collapses else None
        total = torch.empty_like(x[:, 0]) if keeps and gain is not None else row
        collapse = total, given_pre, gain, None if gain is None else row
        mixes, pre, post, comb = _open(x, (fn, scale, base), settings, sums, collapse)
        kept = (mixes, pre, None if gain is None else total) if keeps else ()
        ctx.save_for_backward(x, fn, scale, base, given_pre, gain, *kept)
        ctx.set_materialize_grads(False)
        ctx.settings = settings
        return row, pre, post, comb, x.view_as(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        x, fn, scale, base, given_pre, gain, *kept = ctx.saved_tensors
        mixes, pre, total = kept or (*_open(x, (fn, scale, base), ctx.settings)[:2], None)
        grad_row, grad_pre, *grad_rest, addend = (g if g is None else g.contiguous() for g in grads)
        wants_x, wants_fn, wants_scale, wants_base, _, wants_gain = ctx.needs_input_grad[:6]
        n, weights = x.shape[1], pre if given_pre is None else given_pre

        grad_gain = grad_given = None
        if grad_row is not None:
            if gain is not None:
                if total is None:
                    total = blend(x, weights[..., None], None, None, None)[0][:, 0]
                eps = ctx.settings.norm_eps
                grad_row, grad_gain = norm_gradients(total, gain, eps, grad_row, wants_gain)
            dots, operands = _floats(x, n), (x, weights[..., None], None, None)
            native.mhc_blend_backward(
                *operands, grad_row[:, None], None, dots[..., None], None, None
            )
            if given_pre is None:
                grad_pre = dots if grad_pre is None else dots.add_(grad_pre)
            else:
                grad_given = dots

        shapes = [(n,)] if len(fn) == n else [(n,), (n,), (n, n)]
        gates: list[Tensor | None] = [grad_pre, *grad_rest]
        for index, shape in enumerate(shapes):
            if gates[index] is None:
                gates[index] = _floats(x, *shape).zero_()
        grad_mixes, terms = torch.empty_like(mixes), _floats(x, len(base) + len(scale))
        native.mhc_mix_backward(x, scale, base, mixes, *ctx.settings, *gates, grad_mixes, terms)

        grad_x = grad_fn = grad_base = grad_scale = None
        count = native.mhc_fn_parts(x, fn, grad_row, addend) if wants_fn else 0
        parts = fn.new_empty(count, *fn.shape) if count else None
        if wants_x or parts is not None:  # so that fn's has the same bits with x frozen
            inflows = None if grad_row is None else weights, grad_row, addend
            grad_x = torch.empty_like(x)
            native.mhc_input_gradient(x, fn, grad_mixes, *inflows, grad_x, parts)
        if wants_fn:
            grad_fn = (
                _fn_gradient(grad_mixes[:, :-1], x.flatten(1)) if parts is None else parts.sum(0)
            )
        if wants_base or wants_scale:
            grad_base, grad_scale = terms.sum(0).split([len(base), len(scale)])
        return grad_x, grad_fn, grad_scale, grad_base, grad_given, grad_gain, *[None] * 4


def _fn_gradient(grad_projected: Tensor, rows: Tensor) -> Tensor:
    if rows.dtype == torch.bfloat16:
        return product(grad_projected.mT, rows)
    with torch.autocast(rows.device.type, enabled=False):
        return grad_projected.mT @ rows


class _Blend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, comb: Tensor, y: Tensor | None, post: Tensor | None, fn: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        out, sums = blend(x, comb, y, post, fn)
        ctx.save_for_backward(x, comb, y, post)
        ctx.set_materialize_grads(False)
        if sums is not None:
            ctx.mark_non_differentiable(sums)
        return out, sums

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 5
        inputs = ctx.saved_tensors
        grads = [
            torch.empty_like(each) if wanted else None
            for each, wanted in zip(inputs, ctx.needs_input_grad[:4], strict=True)
        ]
        native.mhc_blend_backward(*inputs, grad.contiguous(), *grads)
        return *grads, None
