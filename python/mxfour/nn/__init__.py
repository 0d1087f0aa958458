"""Modules that hold frozen weights, and adapters for them."""

from mxfour.nn._dense import DenseLinear
from mxfour.nn._experts import Experts
from mxfour.nn._linear import Linear
from mxfour.nn._lora import LoraExperts, LoraLinear

__all__ = ["DenseLinear", "Experts", "Linear", "LoraExperts", "LoraLinear"]
