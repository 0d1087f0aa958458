"""Five projections of a large model's layer, prepared once and then run by one call.

    python examples/projections.py [TOKENS]

The weights are generated, at the sizes that one GPU in eight holds of Muse Spark Open.
"""

import sys

import mxfour
import torch
from torch import Tensor

SHAPES = {
    "qkv_gate": (2304, 8192),
    "o": (8192, 1024),
    "pooler": (4096, 8192),
    "unpooler": (8192, 4096),
    "router": (256, 8192),
}

Layers = dict[str, mxfour.nn.DenseLinear]


def prepare(weights: dict[str, Tensor]) -> Layers:
    return {
        name: mxfour.nn.DenseLinear(weight, compress=weight.dtype == torch.bfloat16)
        for name, weight in weights.items()
    }


def project(layers: Layers, name: str, x: Tensor, out: Tensor | None = None) -> Tensor:
    """For up to 8 tokens, only the unpooler's first 1,024 outputs are wanted."""
    return layers[name](x, rows=1024 if name == "unpooler" and len(x) <= 8 else None, out=out)


def main() -> None:
    tokens = int(sys.argv[1]) if len(sys.argv) > 1 else 8
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        weights = {name: torch.randn(shape) / shape[1] ** 0.5 for name, shape in SHAPES.items()}
        weights = {name: w if name == "router" else w.bfloat16() for name, w in weights.items()}
        inputs = {name: torch.randn(tokens, shape[1]).bfloat16() for name, shape in SHAPES.items()}
    layers = prepare(weights)
    for name, x in inputs.items():
        y = project(layers, name, x)
        exact = mxfour.reference.linear(x, weights[name][: y.shape[1]])
        print(f"{name:<9} {y.dtype} {list(y.shape)}, error {(y - exact).norm() / exact.norm():.1e}")


if __name__ == "__main__":
    main()
