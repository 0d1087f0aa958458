import warnings
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from mxfour._native import native
from mxfour.fp8 import Fp8
from mxfour.nn._base import check_bias
from mxfour.ops._dense import Dense, Projection, compress, dense_linear
from mxfour.ops._dense_kernels import aligned
from mxfour.ops._lora import Lora


class DenseLinear(torch.nn.Module):
    """`mxfour.ops.linear` with a frozen BF16, FP32 or FP8 `weight`, which it shares if it can.

    With `compress`, a GPU also holds a BF16 weight [N, K] in 12 bits, which takes 76% more memory
    and makes calls with few rows faster. The results are the same. Casts leave it alone.
    """

    weight: Tensor
    scales: Tensor | None
    bias: Tensor | None
    compressed: Tensor | None

    def __init__(
        self,
        weight: Tensor | Fp8,
        bias: Tensor | None = None,
        *,
        qdq: int | None = None,
        invariant: bool = True,
        compress: bool = False,
        device: str | torch.device | None = None,
    ) -> None:
        super().__init__()
        values, scales, self.block, _ = Dense.of(weight)
        check_bias("bias", bias, values.shape[:-1])
        if compress and (values.dtype != torch.bfloat16 or values.dim() != 2):
            raise ValueError("compress is for a bfloat16 weight [N, K]")
        self.out_features, self.in_features = values.shape[-2:]
        self.qdq, self.invariant, self.compress = qdq, invariant, compress
        self.register_buffer("weight", values.detach())
        self.register_buffer("scales", scales)
        self.register_buffer("bias", None if bias is None else bias.detach().float().contiguous())
        self.register_buffer("compressed", None, persistent=False)
        self._move(torch.device(device or values.device))

    def forward(
        self,
        x: Tensor,
        *,
        rows: int | None = None,
        lora: Lora | None = None,
        out: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
        workspace: Tensor | None = None,
    ) -> Tensor:
        projection = Projection(self._dense(), self.bias, lora, out).first(rows)
        return self._run(x, [projection], out_dtype, workspace)[0]

    def beside(
        self, other: "DenseLinear", x: Tensor, *, out_dtype: torch.dtype | None = None
    ) -> tuple[Tensor, Tensor]:
        """`self(x)` and `other(x)`, as `mxfour.ops.linear_pair` computes them."""
        if (other.qdq, other.invariant) != (self.qdq, self.invariant):
            raise ValueError("linear: both layers must have the same qdq and invariant")
        both = [Projection(layer._dense(), layer.bias) for layer in (self, other)]
        first, second = self._run(x, both, out_dtype, None)
        return first, second

    def workspace_bytes(self, tokens: int) -> int:
        """The size of a uint8 `workspace=` that serves up to this many rows."""
        values = self.weight if self.weight.dim() == 3 else self.weight[None]
        return int(native.dense_bytes(values, tokens, self.qdq or 0))

    def dequantize(self) -> Tensor:
        """The weight's values, as FP32."""
        if self.scales is None:
            return self.weight.float()
        return Fp8(self.weight, self.scales, self.block).dequantize(torch.float32)

    def extra_repr(self) -> str:
        kind = "fp8" if self.scales is not None else str(self.weight.dtype).removeprefix("torch.")
        return f"{kind} {list(self.weight.shape)}, bias={self.bias is not None}"

    def _dense(self) -> Dense:
        return Dense(self.weight, self.scales, self.block, self.compressed)

    def _run(
        self, x: Tensor, all_: list[Projection], dtype: torch.dtype | None, scratch: Tensor | None
    ) -> list[Tensor]:
        return dense_linear(
            x, all_, out_dtype=dtype, qdq=self.qdq, invariant=self.invariant, workspace=scratch
        )

    def _move(self, device: torch.device) -> None:
        moved = {name: buffer.to(device) for name, buffer in self.named_buffers()}
        moved["weight"] = aligned(moved["weight"])
        self._buffers.update(moved)
        if self.compressed is None or device.type != "cuda":
            self._compress()

    def _compress(self) -> None:
        wanted = self.compress and self.weight.is_cuda
        self.compressed = compress(self.weight) if wanted else None
        if wanted and self.compressed is None:
            warnings.warn("this weight's exponents vary too much to compress it", stacklevel=4)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._move(fn(torch.empty(0, dtype=torch.uint8, device=self.weight.device)).device)
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        if self.scales is not None:  # a plain copy would take FP8's values for its bytes
            names = {prefix + "weight": self.weight, prefix + "scales": self.scales}
            codes, scales = (state_dict.get(name, own).cpu() for name, own in names.items())
            given = Fp8(codes, scales, self.block)
            if given.scales.dtype != self.scales.dtype:
                raise TypeError(f"{prefix}scales must be {self.scales.dtype}")
            for name, tensor in zip(names, (given.codes, given.scales), strict=True):
                state_dict.update({name: tensor} if name in state_dict else {})
        super()._load_from_state_dict(state_dict, prefix, *rest)
        self._compress()
