"""DeepSeek-V4's hyper-connections. Streams `x` are BF16 or FP32 [..., n, H], and gates are FP32."""

from typing import Any

import torch
from torch import Tensor

from mxfour.ops._common import check_floats
from mxfour.ops._mhc_kernels import Blend, Mix, Settings

MAX_STREAMS = 8


def mhc_mix(
    x: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    iters: int = 20,
    norm_eps: float = 1e-6,
    eps: float = 1e-6,
    *,
    recompute: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """A site's pre [..., n], post [..., n] and comb [..., n, n], whose first n is the source.

    With M = n (n + 2), `fn` is [M, n H], `scale` [3] and `base` [M]. With `recompute`, the backward
    pass keeps the inputs alone.
    """
    settings = Settings(iters, norm_eps, eps)
    pre, post, comb, _ = _mix("mhc_mix", x, fn, scale, base, settings, False, recompute)
    return pre, post, comb


def mhc_mix_collapse(
    x: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    iters: int = 20,
    norm_eps: float = 1e-6,
    eps: float = 1e-6,
    *,
    recompute: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`mhc_collapse(x, pre)`, and then `mhc_mix`'s pre, post and comb, with less memory traffic."""
    settings = Settings(iters, norm_eps, eps)
    pre, post, comb, collapsed = _mix("mhc_mix", x, fn, scale, base, settings, True, recompute)
    return collapsed, pre, post, comb


def mhc_head(
    x: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    gain: Tensor | None = None,
    norm_eps: float = 1e-6,
    eps: float = 1e-6,
    *,
    recompute: bool = False,
) -> tuple[Tensor, Tensor]:
    """The collapsed streams and pre, at a site with `fn` [n, n H], `scale` [1] and `base` [n].

    `gain` [n H] multiplies the normalised streams on their way to `fn`.
    """
    if gain is not None:
        fn = fn.float() * _floats("mhc_head", "gain", gain, fn.shape[-1:], fn)
    settings = Settings(1, norm_eps, eps)
    pre, _, _, collapsed = _mix("mhc_head", x, fn, scale, base, settings, True, recompute)
    return collapsed, pre


def mhc_collapse(x: Tensor, pre: Tensor) -> Tensor:
    """The sum of the streams by `pre` [..., n], rounded once: [..., H]."""
    rows = _streams("mhc_collapse", x)
    pre = _floats("mhc_collapse", "pre", pre, x.shape[:-1], x)
    out: Tensor = Blend.apply(rows, pre.view(*rows.shape[:2], 1), None, None)
    return out.view(*x.shape[:-2], x.shape[-1])


def mhc_expand(y: Tensor, x: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    """New streams, of which k is post[k] y + the sum over j of comb[j, k] x[j], rounded once.

    The branch `y` is [..., H], and takes the streams' type.
    """
    rows = _streams("mhc_expand", x)
    tokens, n, hidden = rows.shape
    check_floats("mhc_expand", "y", y, (*x.shape[:-2], hidden), x.device)
    out: Tensor = Blend.apply(
        rows,
        _floats("mhc_expand", "comb", comb, (*x.shape[:-1], n), x).view(tokens, n, n),
        y.to(x.dtype).contiguous().view(tokens, hidden),
        _floats("mhc_expand", "post", post, x.shape[:-1], x).view(tokens, n),
    )
    return out.view(x.shape)


def _mix(op: str, x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, *options: Any) -> list[Any]:
    rows = _streams(op, x)
    _, n, hidden = rows.shape
    mixes, scales = (n, 1) if op == "mhc_head" else (n * (n + 2), 3)
    results = Mix.apply(
        rows,
        _floats(op, "fn", fn, (mixes, n * hidden), x),
        _floats(op, "scale", scale, (scales,), x),
        _floats(op, "base", base, (mixes,), x),
        *options,
    )
    return [None if t is None else t.view(*x.shape[:-2], *t.shape[1:]) for t in results]


def _streams(op: str, x: Tensor) -> Tensor:
    if x.dtype not in (torch.bfloat16, torch.float32):
        raise TypeError(f"{op}: x must be bfloat16 or float32, got {x.dtype}")
    if x.dim() < 2 or not 1 <= x.shape[-2] <= MAX_STREAMS or x.shape[-1] == 0:
        raise ValueError(
            f"{op}: x must have shape [..., n, H] with 1 to {MAX_STREAMS} streams, "
            f"got {list(x.shape)}"
        )
    return x.contiguous().view(-1, *x.shape[-2:])


def _floats(op: str, name: str, tensor: Tensor, shape: tuple[int, ...], like: Tensor) -> Tensor:
    check_floats(op, name, tensor, shape, like.device)
    return tensor.float().contiguous()
