"""DeepSeek-V4's hyper-connections. Streams `x` are BF16 or FP32 [..., n, H], and gates are FP32."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from mxfour.ops._common import as_floats, check_floats, check_rows
from mxfour.ops._mhc_kernels import Settings, blend, mix

MAX_STREAMS = 8


class MhcSite(NamedTuple):
    """An open site: `row` goes into the sublayer, and its result into `expand`."""

    row: Tensor
    pre: Tensor
    post: Tensor
    comb: Tensor
    streams: Tensor  # those that were mixed; their gradient costs less through these

    def expand(self, y: Tensor) -> Tensor:
        return mhc_expand(y, self.streams, self.post, self.comb)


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
    site = _site("mhc_mix", x, fn, scale, base)
    _, pre, post, comb, _ = _mix(x, site, Settings(iters, norm_eps, eps), recompute, False)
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
    pre: Tensor | None = None,
    norm: Tensor | None = None,
    recompute: bool = False,
) -> MhcSite:
    """`mhc_mix`, then `mhc_collapse` by the site's own pre or an earlier `pre`, and then, given its
    gain `norm` [H], `rms_norm` with `norm_eps`."""
    site = _site("mhc_mix_collapse", x, fn, scale, base, pre, norm)
    return MhcSite(*_mix(x, site, Settings(iters, norm_eps, eps), recompute))


def mhc_expand_mix(
    y: Tensor,
    x: Tensor,
    post: Tensor,
    comb: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    iters: int = 20,
    norm_eps: float = 1e-6,
    eps: float = 1e-6,
    *,
    pre: Tensor | None = None,
    norm: Tensor | None = None,
    recompute: bool = False,
) -> MhcSite:
    """`mhc_mix_collapse` of `mhc_expand(y, x, post, comb)`, in one pass fewer over the streams."""
    site = _site("mhc_expand_mix", x, fn, scale, base, pre, norm)
    streams, sums = _expand("mhc_expand_mix", y, x, post, comb, site[0].detach())
    return MhcSite(*_mix(streams, site, Settings(iters, norm_eps, eps), recompute, sums=sums))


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
    site = _site("mhc_head", x, fn, scale, base)
    if gain is not None:
        site[0] = site[0] * as_floats("mhc_head", "gain", gain, fn.shape[-1:], x.device)
    row, pre, *_ = _mix(x, site, Settings(1, norm_eps, eps), recompute)
    return row, pre


def mhc_collapse(x: Tensor, pre: Tensor) -> Tensor:
    """The sum of the streams by `pre` [..., n], rounded once: [..., H]."""
    _check_streams("mhc_collapse", x)
    pre = as_floats("mhc_collapse", "pre", pre, x.shape[:-1], x.device)
    out = blend(_rows(x), pre.view(-1, x.shape[-2], 1), None, None, None)[0]
    return out.view(*x.shape[:-2], x.shape[-1])


def mhc_expand(y: Tensor, x: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    """New streams, of which k is post[k] y + the sum over j of comb[j, k] x[j], rounded once.

    The branch `y` is [..., H], and takes the streams' type.
    """
    _check_streams("mhc_expand", x)
    return _expand("mhc_expand", y, x, post, comb, None)[0]


def _expand(
    op: str, y: Tensor, x: Tensor, post: Tensor, comb: Tensor, fn: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    *lead, n, hidden = x.shape
    check_floats(op, "y", y, (*lead, hidden), x.device)
    comb = as_floats(op, "comb", comb, (*lead, n, n), x.device)
    post = as_floats(op, "post", post, (*lead, n), x.device)
    y = (y if y.dtype == x.dtype else y.to(x.dtype)).contiguous()
    if len(lead) == 1:
        return blend(x.contiguous(), comb, y, post, fn)
    out, sums = blend(_rows(x), comb.view(-1, n, n), y.view(-1, hidden), post.view(-1, n), fn)
    return out.view(x.shape), sums


def _site(
    op: str,
    x: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    pre: Tensor | None = None,
    norm: Tensor | None = None,
) -> list[Any]:
    """Checks these, and gives all but `x` as the kernels take them."""
    _check_streams(op, x)
    n, hidden = x.shape[-2:]
    mixes, scales = (n, 1) if op == "mhc_head" else (n * (n + 2), 3)
    return [
        as_floats(op, "fn", fn, (mixes, n * hidden), x.device),
        as_floats(op, "scale", scale, (scales,), x.device),
        as_floats(op, "base", base, (mixes,), x.device),
        None if pre is None else as_floats(op, "pre", pre, x.shape[:-1], x.device).view(-1, n),
        None if norm is None else as_floats(op, "norm", norm, (hidden,), x.device),
    ]


def _mix(
    x: Tensor,
    site: list[Any],
    settings: Settings,
    recompute: bool,
    collapses: bool = True,
    sums: Tensor | None = None,
) -> Sequence[Any]:
    if x.dim() == 3:
        return mix(x.contiguous(), site, sums, settings, collapses, recompute)
    results = mix(_rows(x), site, sums, settings, collapses, recompute)
    return [None if t is None else t.view(*x.shape[:-2], *t.shape[1:]) for t in results]


def _check_streams(op: str, x: Tensor) -> None:
    check_rows(op, "x", x, "..., n, H")
    if not 1 <= x.shape[-2] <= MAX_STREAMS:
        raise ValueError(
            f"{op}: x must have shape [..., n, H] with 1 to {MAX_STREAMS} streams, "
            f"got {list(x.shape)}"
        )


def _rows(x: Tensor) -> Tensor:
    return x.contiguous().view(-1, *x.shape[-2:])
