"""A plain MXFP4 linear, from the expert kernels."""

from typing import Any

import torch
from torch import Tensor

from mxfour._native import native
from mxfour._prepared import Matrices, check_packed
from mxfour.kernels import forced_kernels
from mxfour.ops._common import as_bf16, check_device, check_out, deliver, wants_grad, written
from mxfour.ops._exact import product
from mxfour.ops._lora import Lora, factor_gradients, kernel_factors
from mxfour.packed import Packed


def prepare_linear(weight: Packed, device: str | torch.device | None) -> tuple[Matrices, Tensor]:
    check_packed("weight", weight)
    if len(weight.shape) != 2:
        raise ValueError(f"weight must have shape [N, K], got {list(weight.shape)}")
    matrices = Matrices(1, weight.shape[0], weight.shape[1])
    return matrices, matrices.prepare(
        "weight", lambda _: weight, torch.device(device or weight.device)
    )


def prepared_linear(
    x: Tensor,
    weight: Tensor,
    shape: Matrices,
    bias: Tensor | None,
    lora: Lora | None,
    out: Tensor | None,
    workspace: Tensor | None,
) -> Tensor:
    x = as_bf16("linear", x)
    if x.dim() == 0 or x.shape[-1] != shape.columns:
        raise ValueError(f"linear: x must have shape [..., {shape.columns}], got {list(x.shape)}")
    check_device("linear", weight.device, x=x)
    out_shape = (*x.shape[:-1], shape.rows)
    if out is not None:
        check_out("linear", out, out_shape, x.dtype, weight.device)
    factors = kernel_factors("linear", "lora", lora, (shape.rows, shape.columns), weight.device)
    a, b = (None if factor is None else factor[None] for factor in factors)
    arguments = (
        weight,
        bias,
        a,
        b,
        shape.rows,
        shape.columns,
        False,
        forced_kernels(weight.device),
    )
    if wants_grad(x, bias, a, b, out) or (out is not None and out.dim() != 2):
        return deliver(
            _linear(x.reshape(-1, shape.columns), *arguments, workspace).view(out_shape), out
        )
    out = x.new_empty(out_shape) if out is None else out
    native.linear(x.reshape(-1, shape.columns), *arguments, out.view(-1, shape.rows), workspace)
    return written(out)


# An op with autograd may not declare a mutation, and nobody may read `workspace` afterwards.
@torch.library.custom_op("mxfour::linear", mutates_args=())
def _linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    a: Tensor | None,
    b: Tensor | None,
    rows: int,
    columns: int,
    transposed: bool,
    kernels: str,
    workspace: Tensor | None,
) -> Tensor:
    out = _allocate(x, weight, bias, a, b, rows, columns, transposed)
    native.linear(x, weight, bias, a, b, rows, columns, transposed, kernels, out, workspace)
    return out


def _allocate(
    x: Tensor,
    _weight: Tensor,
    _bias: Tensor | None,
    _a: Tensor | None,
    _b: Tensor | None,
    rows: int,
    columns: int,
    transposed: bool,
    *_: Any,
) -> Tensor:
    return x.new_empty((x.shape[0], columns if transposed else rows))


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, a, b, rows, columns, transposed, kernels, _ = inputs
    ctx.save_for_backward(None if a is None else x, weight, a, b)
    ctx.arguments = (rows, columns, not transposed, kernels)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, a, b = ctx.saved_tensors
    needs = ctx.needs_input_grad
    grads: list[Tensor | None] = [None] * len(needs)
    if needs[0]:
        grads[0] = _linear(grad, weight, None, a, b, *ctx.arguments, None)
    if needs[2]:
        grads[2] = grad.sum(0, dtype=torch.float32)
    if needs[3] or needs[4]:
        if not ctx.arguments[2]:  # this is the gradient of a gradient, so the sides have swapped
            x, grad = grad, x
        low, grad_low = (product(f[0], rows.mT).mT.bfloat16() for f, rows in ((a, x), (b, grad)))
        grad_a, grad_b = factor_gradients(x, grad, low, grad_low)
        grads[3:5] = grad_a[None], grad_b.mT[None]
    return tuple(grads)


_linear.register_fake(_allocate)
_linear.register_autograd(_backward, setup_context=_keep)
