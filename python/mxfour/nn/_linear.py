import torch
from torch import Tensor

from mxfour._native import native
from mxfour.nn._base import PackedModule, check_bias
from mxfour.ops._lora import Lora
from mxfour.ops._packed_linear import prepare_linear, prepared_linear
from mxfour.packed import Packed


class Linear(PackedModule):
    """`mxfour.ops.linear` with a frozen `weight` [N, K] and `bias` [N], prepared only once."""

    weight: Tensor
    bias: Tensor | None

    def __init__(
        self,
        weight: Packed,
        bias: Tensor | None = None,
        *,
        device: str | torch.device | None = None,
    ) -> None:
        super().__init__()
        self._add_weights("weight", *prepare_linear(weight, device))
        self.out_features, self.in_features = weight.shape
        check_bias("bias", bias, (self.out_features,))
        self._add_bias("bias", bias)

    def forward(
        self,
        x: Tensor,
        *,
        lora: Lora | None = None,
        out: Tensor | None = None,
        workspace: Tensor | None = None,
    ) -> Tensor:
        return prepared_linear(
            x, self.weight, self._matrices["weight"], self.bias, lora, out, workspace
        )

    def workspace_bytes(self, tokens: int, rank: int = 0) -> int:
        """The size of a uint8 `workspace=` that serves up to this many rows, and this rank."""
        return int(
            native.linear_bytes(self.weight, self.out_features, self.in_features, rank, tokens)
        )

    def packed(self) -> Packed:
        """The weight as it was given, on the host."""
        return self._matrices["weight"].restore(self.weight)[0]

    def extra_repr(self) -> str:
        return f"{self.in_features} to {self.out_features}, bias={self.bias is not None}"
