"""The linear ops, for every kind of weight."""

import torch
from torch import Tensor

from mxfour.fp8 import Fp8
from mxfour.ops._dense import Dense, Projection, dense_linear
from mxfour.ops._lora import Lora
from mxfour.ops._packed_linear import prepare_linear, prepared_linear
from mxfour.ops._qdq import qdq as round_to_fp8
from mxfour.packed import Packed


def linear(
    x: Tensor,
    weight: Tensor | Fp8 | Packed,
    bias: Tensor | None = None,
    *,
    rows: int | None = None,
    lora: Lora | None = None,
    qdq: int | None = None,
    invariant: bool = True,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    """BF16 `x` [..., K] times the transpose of `weight` [N, K], plus `bias` [N], rounded once.

    The result is FP32 for an FP32 weight and otherwise BF16, unless `out` or `out_dtype` says so.
    A weight [G, N, K] takes `x` [..., G, K] to [..., G, N]. `rows` keeps the first outputs alone.
    With `lora`, a pair (A [rank, K], B [N, rank]), the weight acts as W + B A. `qdq` is a block
    size with which `x` passes through `mxfour.ops.qdq` first. Without `invariant`, a row's last
    bits may depend on the size of its batch.

    A `Packed` weight is one matrix with a BF16 result. It is validated and reordered on the host
    in every call. `mxfour.nn.Linear` does that once, as a CUDA graph or `torch.compile` needs.
    """
    if not isinstance(weight, Packed):
        projection = Projection(Dense.of(weight), bias, lora, out).first(rows)
        return dense_linear(
            x, [projection], out_dtype=out_dtype, qdq=qdq, invariant=invariant, workspace=workspace
        )[0]
    if rows is not None or out_dtype not in (None, torch.bfloat16):
        raise ValueError("linear: a Packed weight gives all of its rows, in bfloat16")
    matrices, data = prepare_linear(weight, None)
    x = x if qdq is None else round_to_fp8(x, qdq)
    return prepared_linear(
        x, data, matrices, None if bias is None else bias.float(), lora, out, workspace
    )


def linear_pair(
    x: Tensor,
    first: Tensor | Fp8,
    second: Tensor | Fp8,
    *,
    qdq: int | None = None,
    invariant: bool = True,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`linear` with each of two weights of one kind, such as gate and up, with the same bits.

    It is one launch if their shapes are equal and no gradient is wanted.
    """
    both = [Projection(Dense.of(weight)) for weight in (first, second)]
    one, other = dense_linear(
        x, both, out_dtype=out_dtype, qdq=qdq, invariant=invariant, workspace=None
    )
    return one, other
