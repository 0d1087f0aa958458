"""Modules that hold frozen weights, adapters for them, and the hyper-connection."""

from mxfour.nn._dense import DenseLinear
from mxfour.nn._experts import Experts
from mxfour.nn._hyper import HyperConnection
from mxfour.nn._linear import Linear
from mxfour.nn._lora import LoraExperts, LoraLinear
from mxfour.nn._split import SplitExperts

__all__ = [
    "DenseLinear",
    "Experts",
    "HyperConnection",
    "Linear",
    "LoraExperts",
    "LoraLinear",
    "SplitExperts",
]
