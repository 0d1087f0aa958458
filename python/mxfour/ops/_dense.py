"""Linears whose weights are BF16, FP32 or FP8: their checks, and the way to the kernels."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mxfour._native import native
from mxfour.fp8 import Fp8
from mxfour.kernels import forced_kernels
from mxfour.ops._common import (
    as_bf16,
    check_device,
    check_floats,
    check_out,
    deliver,
    wants_grad,
    written,
)
from mxfour.ops._dense_kernels import Operands, launch, project
from mxfour.ops._lora import Lora, check_lora
from mxfour.ops._qdq import qdq as round_to_fp8

_FLOATS = (torch.bfloat16, torch.float32)


class Dense(NamedTuple):
    values: Tensor  # [N, K] or [G, N, K]; uint8 for FP8
    scales: Tensor | None = None
    block: int = 0
    compressed: Tensor | None = None

    @classmethod
    def of(cls, weight: Tensor | Fp8) -> "Dense":
        if isinstance(weight, Fp8):
            dense = cls(weight.codes, weight.scales, weight.block)
        elif isinstance(weight, Tensor) and weight.dtype in _FLOATS:
            dense = cls(weight)
        else:
            raise TypeError(
                "linear: weight must be a bfloat16 or float32 tensor, a mxfour.Fp8 or a "
                f"mxfour.Packed, got {getattr(weight, 'dtype', type(weight).__name__)}"
            )
        if len(weight.shape) not in (2, 3) or 0 in weight.shape:
            raise ValueError(
                f"linear: weight must have shape [N, K] or [G, N, K], got {list(weight.shape)}"
            )
        return dense


class Projection(NamedTuple):
    weight: Dense
    bias: Tensor | None = None
    lora: Lora | None = None
    out: Tensor | None = None

    def first(self, rows: int | None) -> "Projection":
        """Its first outputs alone, as views."""
        if rows is None:
            return self
        weight, bias, lora, out = self
        if not 1 <= rows <= (most := weight.values.shape[-2]):
            raise ValueError(f"linear: rows must be from 1 to {most}, got {rows}")
        _check(self)
        return Projection(
            weight._replace(values=weight.values[..., :rows, :]),
            None if bias is None else bias[..., :rows],
            lora and (lora[0], lora[1][..., :rows, :]),
            out,
        )


def dense_linear(
    x: Tensor,
    projections: Sequence[Projection],
    *,
    out_dtype: torch.dtype | None,
    qdq: int | None,
    invariant: bool,
    workspace: Tensor | None,
) -> list[Tensor]:
    x = as_bf16("linear", x)
    weight = projections[0].weight
    inputs = (*weight.values.shape[:-2], weight.values.shape[-1])
    if x.shape[-len(inputs) :] != inputs:
        sides = ", ".join(map(str, inputs))
        raise ValueError(f"linear: x must have shape [..., {sides}], got {list(x.shape)}")
    check_device("linear", weight.values.device, x=x)
    results = [_result(x, inputs, each, weight, out_dtype) for each in projections]
    tensors = [
        t for w, bias, lora, out in projections for t in (w.values, bias, out, *(lora or ()))
    ]
    is_traced = wants_grad(x, *tensors) or torch.compiler.is_compiling() or x.is_meta
    if qdq is not None and (qdq == 0 or is_traced or any(each.lora for each in projections)):
        x, qdq = round_to_fp8(x, qdq), None
    rows = x.reshape(-1, *(1, *inputs)[-2:])
    mode = invariant, forced_kernels(x.device)
    operands = [_operands(rows, each, mode) for each in projections]
    if is_traced:
        return [
            deliver(project(rows, *own, dtype, each.weight.block, *mode).view(shape), each.out)
            for each, own, (shape, dtype) in zip(projections, operands, results, strict=True)
        ]

    outs = [
        each.out
        if each.out is not None and _is_direct(each.out, x)
        else x.new_empty(shape, dtype=dtype)
        for each, (shape, dtype) in zip(projections, results, strict=True)
    ]
    views = [
        out.view(len(rows), *own.values.shape[:2]) for out, own in zip(outs, operands, strict=True)
    ]
    launch(rows, list(zip(operands, views, strict=True)), weight.block, qdq or 0, *mode, workspace)
    return [
        written(out) if out is each.out else deliver(out, each.out)
        for each, out in zip(projections, outs, strict=True)
    ]


def compress(values: Tensor) -> Tensor | None:
    """BF16 [N, K] in 12 bits, on its device, or None if its exponents vary too much."""
    packed = torch.empty(native.compressed_bytes(*values.shape), dtype=torch.uint8, device="cpu")
    fits = native.compress(values.detach().cpu().contiguous(), packed)
    return packed.to(values.device) if fits else None


def _check(projection: Projection) -> None:
    (values, *_), bias, lora, _ = projection
    if lora is not None:
        check_lora("linear", "lora", lora, values.shape, values.device)
    if bias is not None:
        check_floats("linear", "bias", bias, values.shape[:-1], values.device)


def _result(
    x: Tensor, inputs: tuple[int, ...], each: Projection, first: Dense, dtype: torch.dtype | None
) -> tuple[tuple[int, ...], torch.dtype]:
    """Checks a projection, and gives the shape and type of its output."""
    _check(each)
    values = each.weight.values
    own = (*values.shape[:-2], values.shape[-1]), values.dtype, each.weight.block, values.device
    if own != (inputs, first.values.dtype, first.block, x.device):
        raise ValueError("linear: both weights must have the same inputs, type, block and device")
    if dtype is None:
        usual = torch.float32 if values.dtype == torch.float32 else torch.bfloat16
        dtype = usual if each.out is None else each.out.dtype
    if dtype not in _FLOATS:
        raise TypeError(f"linear: the output must be bfloat16 or float32, got {dtype}")
    shape = (*x.shape[:-1], values.shape[-2])
    if each.out is not None:
        check_out("linear", each.out, shape, dtype, x.device)
    return shape, dtype


def _is_direct(out: Tensor, x: Tensor) -> bool:
    has_rows = out.is_contiguous() or (out.dim() == 2 and out.stride(1) == 1)
    return has_rows and out.untyped_storage().data_ptr() != x.untyped_storage().data_ptr()


def _grouped(matrices: Tensor) -> Tensor:
    return matrices if matrices.dim() == 3 else matrices[None]


def _operands(rows: Tensor, each: Projection, mode: tuple[bool, str]) -> Operands:
    (values, scales, _, compressed), bias, lora, _ = each
    values = _grouped(values)
    if bias is not None:
        bias = (bias if bias.dtype in _FLOATS else bias.float()).contiguous().view(values.shape[:2])
    addend = None if lora is None else _update(rows, lora, mode)
    return Operands(values, None if scales is None else _grouped(scales), compressed, bias, addend)


def _update(rows: Tensor, lora: Lora, mode: tuple[bool, str]) -> Tensor:
    """FP32 B A x, on the kernels for FP32 weights. A x passes as its high and its low part."""

    def times(inputs: Tensor, factor: Tensor) -> Tensor:
        operands = Operands(_grouped(factor.float()), None, None, None, None)
        out: Tensor = project(inputs, *operands, torch.float32, 0, *mode)
        return out

    narrow = times(rows, lora[0])
    high = narrow.bfloat16()
    low = (narrow - high).detach().bfloat16()
    with torch.autocast(rows.device.type, enabled=False):
        return times(torch.cat([high, low], -1), torch.cat([lora[1], lora[1]], -1))
