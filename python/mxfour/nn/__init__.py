"""Modules that hold frozen MXFP4 weights."""

from mxfour.nn._experts import Experts
from mxfour.nn._linear import Linear

__all__ = ["Experts", "Linear"]
