"""Run and train MXFP4 mixture-of-experts models on their packed weights."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mxfour import nn, ops, reference
    from mxfour.kernels import available_kernels, use_kernels
    from mxfour.models import load
    from mxfour.packed import Packed, quantize

__version__ = "0.1.0"
__all__ = [
    "Packed",
    "available_kernels",
    "load",
    "nn",
    "ops",
    "quantize",
    "reference",
    "use_kernels",
]

# Names load on first use, so the command line starts without importing PyTorch.
_HOMES = {
    "Packed": "packed",
    "quantize": "packed",
    "available_kernels": "kernels",
    "use_kernels": "kernels",
    "load": "models",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"mxfour.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"mxfour.{name}")
    raise AttributeError(f"module 'mxfour' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
