"""DeepSeek's activation quantisation."""

from typing import Any

import torch
from torch import Tensor

from mxfour._native import native
from mxfour.ops._common import as_bf16, check_out, deliver, wants_grad, written


def qdq(x: Tensor, block: int = 32, *, out: Tensor | None = None) -> Tensor:
    """Rounds each `block` (32, 64 or 128) of BF16 `x` [..., K] to scaled E4M3 and back.

    The gradient is the identity.
    """
    x = as_bf16("qdq", x)
    if x.dim() == 0:
        raise ValueError("qdq: x must have shape [..., K], got a scalar")
    if out is not None:
        check_out("qdq", out, x.shape, x.dtype, x.device)
        if x.dim() == 2 and not wants_grad(x, out):
            native.qdq(x, block, out)
            return written(out)
    return deliver(_qdq(x.unsqueeze(0).flatten(0, -2), block).view(x.shape), out)


@torch.library.custom_op("mxfour::qdq", mutates_args=())
def _qdq(x: Tensor, block: int) -> Tensor:
    out = _allocate(x, block)
    native.qdq(x, block, out)
    return out


def _allocate(x: Tensor, _block: int) -> Tensor:
    return x.new_empty(x.shape)


def _backward(_ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    return grad, None


_qdq.register_fake(_allocate)
_qdq.register_autograd(_backward)
