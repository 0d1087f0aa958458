"""transformers models whose experts run on our kernels."""

from mxfour.models._load import load

__all__ = ["load"]
