import math
from typing import Any

import torch
from torch import Tensor

from mxfour.nn._base import Fp32Module
from mxfour.ops._mhc import MAX_STREAMS, MhcSite, mhc_expand_mix, mhc_mix_collapse


class HyperConnection(Fp32Module):
    """One site of `streams` residual streams, with trainable FP32 `fn`, `scale` and `base`.

    It starts close to a plain residual connection: the sublayer reads the streams' mean, and its
    result is added to each. A random `fn` lets the streams part.
    """

    def __init__(
        self,
        hidden_size: int,
        streams: int = 4,
        *,
        iters: int = 20,
        norm_eps: float = 1e-6,
        eps: float = 1e-6,
        recompute: bool = False,
        device: str | torch.device | None = None,
    ) -> None:
        super().__init__()
        if hidden_size < 1 or not 1 <= streams <= MAX_STREAMS:
            raise ValueError(
                f"there must be 1 to {MAX_STREAMS} streams of a positive size, "
                f"got {streams} of {hidden_size}"
            )
        self.hidden_size, self.streams, self.recompute = hidden_size, streams, recompute
        self.iters, self.norm_eps, self.eps = iters, norm_eps, eps
        columns = streams * hidden_size
        comb = 4 * torch.eye(streams, dtype=torch.float32, device=device)
        pre = comb.new_full((streams,), -math.log(streams - 1) if streams > 1 else 4)
        fn = comb.new_empty((streams * (streams + 2), columns)).normal_(0, columns**-0.5)
        self.fn = torch.nn.Parameter(fn)
        self.scale = torch.nn.Parameter(comb.new_full((3,), 0.01))
        self.base = torch.nn.Parameter(torch.cat([pre, torch.zeros_like(pre), comb.flatten()]))

    def forward(
        self,
        x: Tensor | MhcSite,
        y: Tensor | None = None,
        *,
        pre: Tensor | None = None,
        norm: Tensor | None = None,
    ) -> MhcSite:
        """Opens this site on streams `x` [..., n, H], or on `x.expand(y)` for the site before it.

        `pre` and `norm` are those of `mxfour.ops.mhc_mix_collapse`.
        """
        own = self.fn, self.scale, self.base, self.iters, self.norm_eps, self.eps
        options: dict[str, Any] = {"pre": pre, "norm": norm, "recompute": self.recompute}
        if isinstance(x, Tensor) and y is None:
            return mhc_mix_collapse(x, *own, **options)
        if isinstance(x, MhcSite) and y is not None:
            return mhc_expand_mix(y, x.streams, x.post, x.comb, *own, **options)
        raise TypeError("give the streams alone, or the site before and its sublayer's result")

    def extra_repr(self) -> str:
        return f"{self.streams} x {self.hidden_size}"
