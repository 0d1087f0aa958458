"""One hyper-connection site of four streams, beside torch.compile and Liger."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

from mxfour import ops, reference
from mxfour.bench.setup import set_up
from mxfour.bench.shapes import HIDDEN
from mxfour.bench.timing import measure
from mxfour.generated import random_site

Site = Callable[..., tuple[Tensor, Tensor]]

_STREAMS = 4
_MOVED = (14, 37)  # rows that a token must read or write: forward, and with the backward pass
_COLD_BYTES = 100 * 2**20
_MOST_COPIES = 64


def bench(arguments: Namespace) -> None:
    with set_up(arguments) as (device, ceilings, results):
        sites = {"mxfour": _ours} | ({} if arguments.no_peers else _peers(device))
        print("microseconds for mix + collapse, then expand: forward, and with the backward pass")
        for hidden in (HIDDEN[name] for name in arguments.shapes or HIDDEN):
            for count in arguments.tokens or (1, 8192 if device.type == "cuda" else 256):
                torch.compiler.reset()  # or after a few shapes it would stop compiling
                copies = _copies(count, hidden, device)
                floors = [ceilings.floor(2 * count * hidden * rows, 0) * 1e6 for rows in _MOVED]
                times = {"floor": floors} | {
                    label: _time(site, copies, device) for label, site in sites.items()
                }
                fused = _time_in_model(copies, device)
                cells = (f"{label} {a:,.1f} and {b:,.1f}" for label, (a, b) in times.items())
                print(
                    f"{_STREAMS} x {hidden}, {count} tokens: {'; '.join(cells)}; "
                    f"expand + mix + collapse + norm, fused: {fused:,.1f}",
                    flush=True,
                )
                results.add(
                    {"hidden": hidden, "tokens": count, "microseconds": times, "fused": fused}
                )


def _peers(device: torch.device) -> dict[str, Site]:
    compiled: dict[str, Site] = {"torch.compile": torch.compile(_plain, dynamic=False)}
    if device.type == "cuda" and find_spec("liger_kernel"):
        return compiled | {"Liger": _liger}
    print("Liger is left out: it needs a GPU and `pip install liger-kernel`")
    return compiled


def _copies(tokens: int, hidden: int, device: torch.device) -> list[list[Tensor]]:
    generator = torch.Generator(device).manual_seed(0)
    copies = [random_site(tokens, _STREAMS, hidden, generator)]
    count = min(_MOST_COPIES, -(-_COLD_BYTES // sum(tensor.nbytes for tensor in copies[0])))
    return copies + [random_site(tokens, _STREAMS, hidden, generator) for _ in range(count - 1)]


def _time_in_model(copies: list[list[Tensor]], device: torch.device) -> float:
    """From one sublayer's result to the next one's input."""
    x, _, fn, scale, base = copies[0]
    gain = torch.ones(x.shape[-1], device=device)
    _, post, comb = ops.mhc_mix(x, fn, scale, base)

    def forward(inputs: Sequence[Tensor]) -> Tensor:
        x, y, fn, scale, base = inputs
        return ops.mhc_expand_mix(y, x, post, comb, fn, scale, base, norm=gain).row

    return measure([partial(forward, inputs) for inputs in copies], device)[0] * 1e6


def _time(site: Site, copies: list[list[Tensor]], device: torch.device) -> list[float]:
    def forward(inputs: Sequence[Tensor]) -> Tensor:
        return site(*inputs)[1]

    def both(inputs: Sequence[Tensor]) -> Tensor:
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        return torch.autograd.grad(site(*leaves), leaves, (inputs[1], inputs[0]))[0]

    seconds, out = measure([partial(forward, inputs) for inputs in copies], device)
    x, y, fn, scale, base = copies[-1]
    exact = reference.mhc_expand(y[:64], x[:64], *reference.mhc_mix(x[:64], fn, scale, base)[1:])
    if not (out[:64] - exact).norm() < 6e-3 * exact.norm():
        raise RuntimeError("the timed output differs from FP64")
    return [seconds * 1e6, measure([partial(both, inputs) for inputs in copies], device)[0] * 1e6]


def _ours(x: Tensor, y: Tensor, *parameters: Tensor) -> tuple[Tensor, Tensor]:
    fn, scale, base = parameters
    site = ops.mhc_mix_collapse(x, fn, scale, base)
    return site.row, site.expand(y)


def _liger(x: Tensor, y: Tensor, *parameters: Tensor) -> tuple[Tensor, Tensor]:
    """With its BF16 projection. Its comb has the target first."""
    from liger_kernel.transformers import functional as liger

    fn, scale, base = parameters
    pre, post, comb = liger.liger_mhc_coeffs(
        x, fn.mT.to(x.dtype, memory_format=torch.contiguous_format), base, *scale, pre_eps=1e-6
    )
    return liger.liger_mhc_pre(x, pre), liger.liger_mhc_post_res(x, y, post, comb.mT.contiguous())


def _plain(x: Tensor, y: Tensor, *parameters: Tensor) -> tuple[Tensor, Tensor]:
    """The reference's formulas in FP32."""
    fn, scale, base = parameters
    pre, post, comb = reference.mhc_mix(x, fn, scale, base, dtype=torch.float32)
    collapsed = reference.mhc_collapse(x, pre, dtype=torch.float32)
    expanded = reference.mhc_expand(y, x, post, comb, dtype=torch.float32)
    return collapsed.to(x.dtype), expanded.to(x.dtype)
