"""Trainable low-rank adapters around frozen modules, for models that do not go through PEFT."""

import math
from typing import Any

import torch
from torch import Tensor

from mxfour._lora_limits import MAX_RANK
from mxfour.nn._base import Fp32Module
from mxfour.nn._dense import DenseLinear
from mxfour.nn._experts import Experts
from mxfour.nn._linear import Linear
from mxfour.ops._lora import Lora, bf16_linear, join_gate_and_up


def check_rank(name: str, rank: int) -> None:
    if not isinstance(rank, int) or not 1 <= rank <= MAX_RANK:
        raise ValueError(f"{name} must be a whole number from 1 to {MAX_RANK}, got {rank!r}")


class Adapter(Fp32Module):
    """FP32 `a` [..., rank, K], random, and `b` [..., N, rank], zero."""

    def __init__(
        self, shape: tuple[int, ...], rank: int, alpha: float | None, device: torch.device
    ) -> None:
        super().__init__()
        check_rank("rank", rank)
        *count, rows, columns = shape
        bound = 1 / math.sqrt(columns)
        a = torch.empty((*count, rank, columns), dtype=torch.float32, device=device)
        self.a = torch.nn.Parameter(a.uniform_(-bound, bound))
        self.b = torch.nn.Parameter(a.new_zeros((*count, rows, rank)))
        self.scale = 1.0 if alpha is None else alpha / rank

    def forward(self) -> Lora:
        return self.a * self.scale, self.b


class LoraLinear(torch.nn.Module):
    """`base` with its weight as W + (alpha / rank) B A. `alpha` defaults to the rank.

    `base` is a `mxfour.nn.Linear`, a `DenseLinear` or a BF16 `torch.nn.Linear`, and is frozen.
    """

    def __init__(
        self, base: Linear | DenseLinear | torch.nn.Linear, rank: int, alpha: float | None = None
    ) -> None:
        super().__init__()
        if not isinstance(base, Linear | DenseLinear | torch.nn.Linear):
            raise TypeError(f"base must be a linear layer, got {type(base).__name__}")
        if isinstance(base, torch.nn.Linear) and base.weight.dtype != torch.bfloat16:
            raise TypeError(f"base must have MXFP4 or bfloat16 weights, got {base.weight.dtype}")
        shape = (*base.weight.shape[:-2], base.out_features, base.in_features)
        self.lora = Adapter(shape, rank, alpha, base.weight.device)
        self.base = base.requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(self.base, Linear | DenseLinear):
            return self.base(x, lora=self.lora())
        return bf16_linear(x, self.base.weight, self.base.bias, self.lora())

    @torch.no_grad()
    def merged(self) -> Tensor:
        """The weight plus its update: FP32 [N, K], on the host."""
        base = self.base
        if isinstance(base, DenseLinear):
            return _sum(base.dequantize(), self.lora())
        return _sum(
            base.packed().dequantize() if isinstance(base, Linear) else base.weight, self.lora()
        )


class LoraExperts(torch.nn.Module):
    """`base` with an adapter on each expert's gate, up and down. It is called like `base`.

    With `shared_a`, gate and up have one adapter, `gate_up`, whose rows alternate between them as
    in a checkpoint that fuses the two. Otherwise they are `gate` and `up`.
    """

    def __init__(
        self, base: Experts, rank: int, alpha: float | None = None, *, shared_a: bool = True
    ) -> None:
        super().__init__()
        if not isinstance(base, Experts):
            raise TypeError(f"base must be a mxfour.nn.Experts, got {type(base).__name__}")
        hidden, intermediate = base.hidden_size, base.intermediate_size

        def adapter(rows: int, columns: int) -> Adapter:
            return Adapter((base.num_experts, rows, columns), rank, alpha, base.device)

        self.base, self.shared_a = base, shared_a
        if shared_a:
            self.gate_up = adapter(2 * intermediate, hidden)
        else:
            self.gate, self.up = adapter(intermediate, hidden), adapter(intermediate, hidden)
        self.down = adapter(hidden, intermediate)

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor, **options: Any) -> Tensor:
        return self.base(
            x, ids, weights, gate_up_lora=self._gate_up(), down_lora=self.down(), **options
        )

    @torch.no_grad()
    def merged(self) -> tuple[Tensor, Tensor, Tensor]:
        """Gate, up and down plus their updates: FP32, on the host."""
        gate_up, down = (packed.dequantize() for packed in self.base.packed())
        fused = _sum(gate_up, self._gate_up())
        return fused[:, 0::2], fused[:, 1::2], _sum(down, self.down())

    def _gate_up(self) -> Any:
        return self.gate_up() if self.shared_a else join_gate_and_up(self.gate(), self.up())


def _sum(weight: Tensor, lora: Lora) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        return (lora[1].cpu() @ lora[0].cpu()).add_(weight.cpu())
