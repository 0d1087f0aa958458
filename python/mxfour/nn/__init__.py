"""Modules that hold frozen MXFP4 weights, and adapters for them."""

from mxfour.nn._experts import Experts
from mxfour.nn._linear import Linear
from mxfour.nn._lora import LoraExperts, LoraLinear

__all__ = ["Experts", "Linear", "LoraExperts", "LoraLinear"]
