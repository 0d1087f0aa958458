import torch
from torch import Tensor

Rotation = tuple[Tensor, Tensor]
"""Cosines and sines [B or 1, T, D / 2]."""


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turns each pair (x[i], x[i + D / 2]), rounding after every operator as gpt-oss does."""
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)
