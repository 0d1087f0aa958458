"""The dense kernels on [T, G, K] and [G, N, K], with autograd."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxfour._native import native
from mxfour.ops._exact import product, split

LIBRARY_TOKENS = 128  # beyond which the fast mode leaves BF16 to cuBLAS


class Operands(NamedTuple):
    values: Tensor  # [G, N, K]
    scales: Tensor | None
    compressed: Tensor | None
    bias: Tensor | None  # [G, N]
    addend: Tensor | None  # FP32 [T, G, N]


def aligned(tensor: Tensor) -> Tensor:
    """`tensor`, or else a copy, whose rows are contiguous and lie in whole 16-byte units."""
    *rows, columns = tensor.shape
    size = tensor.element_size()
    padded = columns + -columns % (16 // size)
    steps = [(step, n - 1) for step, n in zip(tensor.stride(), rows, strict=False) if n > 1]
    end = int(tensor.storage_offset()) + sum(step * last for step, last in steps) + padded
    if (
        tensor.stride(-1) == 1
        and tensor.data_ptr() % 16 == 0
        and all(step > 0 and step * size % 16 == 0 for step, _ in steps)
        and end * size <= tensor.untyped_storage().nbytes()
    ):
        return tensor
    return tensor.new_empty((*rows, padded))[..., :columns].copy_(tensor)


def launch(
    x: Tensor,
    projections: Sequence[tuple[Operands, Tensor]],
    block: int,
    qdq: int,
    invariant: bool,
    kernels: str,
    workspace: Tensor | None,
) -> None:
    """Writes one or two outputs, whose rows are contiguous."""
    if not invariant and not qdq and all(_suits_library(x, *each) for each in projections):
        for (values, _, _, bias, _), out in projections:
            with torch.autocast("cuda", enabled=False):
                if bias is None:
                    torch.mm(x[:, 0], values[0].mT, out=out[:, 0])
                else:
                    torch.addmm(bias[0], x[:, 0], values[0].mT, out=out[:, 0])
        return
    arguments = [
        tensor for (values, *rest), out in projections for tensor in (aligned(values), *rest, out)
    ]
    arguments += [None] * (12 - len(arguments))
    native.dense(aligned(x), *arguments, block, qdq, invariant, kernels, workspace)


def _suits_library(x: Tensor, operands: Operands, out: Tensor) -> bool:
    types = {t.dtype for t in (operands.values, operands.bias, out) if t is not None}
    is_plain = types == {torch.bfloat16} and operands.addend is None and x.shape[1] == 1
    return x.is_cuda and len(x) > LIBRARY_TOKENS and is_plain


@torch.library.custom_op("mxfour::dense", mutates_args=())
def project(
    x: Tensor,
    values: Tensor,
    scales: Tensor | None,
    compressed: Tensor | None,
    bias: Tensor | None,
    addend: Tensor | None,
    dtype: torch.dtype,
    block: int,
    invariant: bool,
    kernels: str,
) -> Tensor:
    operands = Operands(values, scales, compressed, bias, addend)
    out = _allocate(x, *operands, dtype)
    launch(x, [(operands, out)], block, 0, invariant, kernels, None)
    return out


def _allocate(x: Tensor, values: Tensor, *rest: Any) -> Tensor:
    return x.new_empty((len(x), *values.shape[:2]), dtype=rest[4])


@torch.library.custom_op("mxfour::dense_backward", mutates_args=())
def _input_gradient(
    grad: Tensor, values: Tensor, scales: Tensor | None, block: int, invariant: bool, kernels: str
) -> Tensor:
    if grad.is_cuda and not invariant and grad.dtype == values.dtype == torch.bfloat16:
        return torch.bmm(grad.transpose(0, 1), values).transpose(0, 1).contiguous()
    rows = grad if grad.dtype == torch.bfloat16 else torch.cat(split(grad))
    out = grad.new_empty((len(rows), len(values), values.shape[2]))
    native.dense_backward(aligned(rows), aligned(values), scales, block, invariant, kernels, out)
    return out if rows is grad else (out[: len(grad)] + out[len(grad) :]).bfloat16()


def _allocate_gradient(grad: Tensor, values: Tensor, *_: Any) -> Tensor:
    return grad.new_empty((len(grad), len(values), values.shape[2]), dtype=torch.bfloat16)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, values, scales, *_, block, invariant, kernels = inputs
    ctx.save_for_backward(x if values.requires_grad else None, values, scales)
    ctx.arguments = block, invariant, kernels


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, values, scales = ctx.saved_tensors
    needs = ctx.needs_input_grad
    grads: list[Tensor | None] = [None] * len(needs)
    if needs[0]:
        grads[0] = _input_gradient(grad, values, scales, *ctx.arguments)
    if needs[1]:
        grads[1] = torch.stack([product(grad[:, g].mT, x[:, g]) for g in range(len(values))])
    if needs[4]:
        grads[4] = grad.sum(0, dtype=torch.float32)
    if needs[5]:
        grads[5] = grad
    return tuple(grads)


project.register_fake(_allocate)
project.register_autograd(_backward, setup_context=_keep)
_input_gradient.register_fake(_allocate_gradient)
