"""Dense projections on cold weights, beside PyTorch's own products: cuBLAS, on a GPU."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from mxfour import reference
from mxfour.bench.shapes import Layer
from mxfour.bench.timing import Ceilings, measure
from mxfour.fp8 import Fp8
from mxfour.generated import random_fp8, random_normal
from mxfour.kernels import Overlap, use_overlap
from mxfour.nn import DenseLinear
from mxfour.ops._exact import product, split

# Copies of a weight take turns until this much has been read, and a graph has at least so many
# calls unless they are long.
_COLD_BYTES = 400 * 2**20
_CALLS = 24
_CHECKED_ROWS = 64

# Ours: fast, invariant, invariant without compression, and invariant with launches overlapping.
MODES = ("fast", "invariant", "plain", "overlapped")


@dataclass(frozen=True)
class Row:
    layer: str
    tokens: int
    floor: float  # in microseconds, like the times
    peers: dict[str, float]
    ours: dict[str, float]
    error: float  # the largest of ours: relative L2 against FP64, on the timed outputs

    @property
    def library(self) -> float:
        return min(self.peers.values())


def run(
    name: str, layer: Layer, counts: Sequence[int], device: torch.device, ceilings: Ceilings
) -> Iterator[Row]:
    generator = torch.Generator(device).manual_seed(0)
    groups = (layer.groups,) if layer.groups > 1 else ()
    weight = _weight(layer, (*groups, layer.rows, layer.columns), generator)
    first = DenseLinear(weight, compress=layer.kind == "bf16" and not groups)
    row_bytes = first.weight.nbytes // layer.rows
    copies = -(-_COLD_BYTES // (row_bytes * layer.rows_for(min(counts))))
    ours = [copy.deepcopy(first) for _ in range(min(copies, 64))]
    theirs = [_peer_weights(each) for each in ours]

    for tokens in counts:
        rows = layer.rows_for(tokens)
        x = random_normal((tokens, *groups, layer.columns), generator)
        expected = reference.linear(x[-_CHECKED_ROWS:], weight)[..., :rows]
        out = torch.empty_like(first(x, rows=rows))
        operations = 2 * x.numel() * rows
        floor = ceilings.floor(rows * row_bytes + x.nbytes + out.nbytes, operations)
        rounds = -(-_CALLS // len(ours)) if floor < 5e-5 else 1

        peers = {
            peer: measure([partial(call, weights) for weights in theirs] * rounds, device)[0] * 1e6
            for peer, call in _peers(layer, x, rows).items()
        }
        times, errors = {}, []
        for mode in MODES if device.type == "cuda" else MODES[1:2]:
            calls = [partial(_in_mode(each, mode), x, rows=rows, out=out) for each in ours]
            with use_overlap(Overlap.PREPARE if mode == "overlapped" else Overlap.NONE):
                seconds, result = measure(calls * rounds, device)
            times[mode] = seconds * 1e6
            errors.append((result[-_CHECKED_ROWS:] - expected).norm() / expected.norm())
        yield Row(name, tokens, floor * 1e6, peers, times, torch.stack(errors).max().item())


def _weight(layer: Layer, shape: tuple[int, ...], generator: torch.Generator) -> Tensor | Fp8:
    if layer.kind == "fp8":
        return random_fp8(shape, generator)
    values = torch.randn(shape, generator=generator, device=generator.device) / layer.columns**0.5
    return values if layer.kind == "f32" else values.bfloat16()


def _in_mode(layer: DenseLinear, mode: str) -> DenseLinear:
    """On the same memory, since placement alone moves a time by a few percent."""
    same = (
        DenseLinear(layer.weight) if mode == "plain" and layer.scales is None else copy.copy(layer)
    )
    same.invariant = mode != "fast"
    return same


def _peer_weights(layer: DenseLinear) -> tuple[Tensor, ...]:
    if layer.weight.dtype == torch.float32:
        return layer.weight, torch.cat(split(layer.weight))
    return (layer.weight if layer.scales is None else layer.dequantize().bfloat16(),)


def _peers(layer: Layer, x: Tensor, rows: int) -> dict[str, Callable[[tuple[Tensor, ...]], Tensor]]:
    if layer.groups > 1:
        return {"bf16": lambda w: torch.bmm(x.transpose(0, 1), w[0].mT)}
    if layer.kind != "f32":
        return {"bf16": lambda w: torch.mm(x, w[0][:rows].mT)}
    wide = x.float()
    return {
        "f32": lambda w: torch.mm(wide, w[0].mT),
        "high + low, two products": lambda w: product(x, w[1][:rows].mT).add_(
            product(x, w[1][rows:].mT)
        ),
        "high + low, one product": lambda w: torch.add(*product(x, w[1].mT).chunk(2, 1)),
    }
