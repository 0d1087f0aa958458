"""Random weights of realistic scale, for benchmarks, tests and trials without a download."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mxfour import reference
from mxfour.fp8 import Fp8
from mxfour.nn import Experts
from mxfour.packed import BLOCK, Packed

_CODE_DEVIATION = 2.93  # of uniformly random E2M1 codes


def random_packed(shape: tuple[int, ...], generator: torch.Generator) -> Packed:
    """Uniform codes under three neighbouring scales, with a deviation near 1/sqrt(K)."""
    *rows, columns = shape
    scale = 127 + math.floor(math.log2(1 / (_CODE_DEVIATION * math.sqrt(columns))))

    def draw(low: int, high: int, width: int) -> Tensor:
        return torch.randint(
            low,
            high,
            (*rows, width),
            dtype=torch.uint8,
            generator=generator,
            device=generator.device,
        )

    return Packed(draw(0, 256, columns // 2), draw(scale - 1, scale + 2, columns // BLOCK))


def random_fp8(
    shape: tuple[int, ...], generator: torch.Generator, block: int = 128, exact_scales: bool = True
) -> Fp8:
    """Normal with a deviation of 1/sqrt(K), under varied scales: E8M0 if exact, or else FP32."""
    *groups, rows, columns = shape
    grid = (*groups, -(-rows // block), -(-columns // block))
    exponents = 3 * torch.rand(grid, generator=generator, device=generator.device)
    exponents -= math.log2(64 * math.sqrt(columns))
    scales = (exponents.ceil() + 127).byte() if exact_scales else exponents.exp2()
    ones = torch.ones(shape, device=generator.device).to(torch.float8_e4m3fn)
    steps = Fp8(ones, scales, block).dequantize(torch.float32)
    codes = random_normal(shape, generator, 1 / math.sqrt(columns)) / steps
    return Fp8(codes.clamp(-448, 448).to(torch.float8_e4m3fn), scales, block)


def random_normal(
    shape: tuple[int, ...], generator: torch.Generator, deviation: float = 1
) -> Tensor:
    return (torch.randn(shape, generator=generator, device=generator.device) * deviation).bfloat16()


def random_site(tokens: int, streams: int, hidden: int, generator: torch.Generator) -> list[Tensor]:
    """A hyper-connection's BF16 streams and branch, and its FP32 fn, scale and base."""
    mixes, columns = streams * (streams + 2), streams * hidden
    fn, scale, base = (
        torch.randn(shape, generator=generator, device=generator.device)
        for shape in ((mixes, columns), (3,), (mixes,))
    )
    x, y = (random_normal((tokens, *rest), generator) for rest in ((streams, hidden), (hidden,)))
    return [x, y, fn / math.sqrt(columns), 1 + scale / 4, base / 2]


def random_routing(
    tokens: int, experts: int, top_k: int, generator: torch.Generator, skew: float = 0
) -> tuple[Tensor, Tensor]:
    """Each token's distinct ids, e drawn in proportion to 1/(e + 1)^skew, and their weights."""
    popularity = torch.arange(1.0, experts + 1, device=generator.device) ** -skew
    arrivals = popularity.new_empty(tokens, experts).exponential_(generator=generator) / popularity
    return arrivals.topk(top_k, largest=False).indices, random_normal(
        (tokens, top_k), generator
    ).float().softmax(-1)


@dataclass
class ExpertWeights:
    """One block's weights, from which both the module and its FP64 reference are made."""

    gate: Packed
    up: Packed
    down: Packed
    recipe: str
    gate_bias: Tensor | None = None
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None

    @classmethod
    def random(
        cls, experts: int, hidden: int, intermediate: int, recipe: str, generator: torch.Generator
    ) -> "ExpertWeights":
        """With biases for gpt-oss alone, as published."""
        shapes = [(experts, intermediate, hidden)] * 2 + [(experts, hidden, intermediate)]
        gate, up, down = (random_packed(shape, generator) for shape in shapes)
        biases = [
            random_normal(shape[:2], generator, 0.3) for shape in shapes if recipe == "gpt-oss"
        ]
        return cls(gate, up, down, recipe, *biases)

    def module(self, device: str | torch.device | None = None) -> Experts:
        return Experts(**vars(self), device=device)

    def reference(self, x: Tensor, ids: Tensor, weights: Tensor, **options: Any) -> Tensor:
        return reference.experts(x, ids, weights, **vars(self), **options)
