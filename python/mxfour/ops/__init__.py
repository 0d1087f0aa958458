"""Differentiable ops. The expert block is `mxfour.nn.Experts`."""

from mxfour.ops._linear import linear
from mxfour.ops._qdq import qdq

__all__ = ["linear", "qdq"]
