"""What takes the place of a model's own modules."""

import torch
from torch import Tensor

from mxfour.nn import Experts


class ModelExperts(Experts):
    """Returns the type it is given: PEFT's helpers and autocast leave some activations FP32."""

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(x.to(torch.bfloat16), ids, weights).to(x.dtype)


class GatedMlp(torch.nn.Module):
    """A dense gated MLP, as a single expert that takes every token."""

    def __init__(self, expert: ModelExperts) -> None:
        super().__init__()
        self.expert = expert

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        ids = rows.new_zeros((rows.shape[0], 1), dtype=torch.int32)
        return self.expert(rows, ids, torch.ones_like(ids, dtype=torch.float32)).view(x.shape)
