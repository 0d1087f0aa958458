"""OpenAI's triton_kernels, in the interfaces it had before and after December 2025.

Its sorting of the tokens is left out of the time.
"""

from collections.abc import Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from torch import Tensor

from mxfour.bench.peers.contender import (
    Contender,
    as_gpt_oss,
    fused_gate_up,
    interleave,
    sort_slots,
)
from mxfour.bench.timing import Call
from mxfour.generated import ExpertWeights
from mxfour.packed import Packed


def missing() -> str | None:
    return None if find_spec("triton_kernels") else "triton_kernels: not installed"


def contenders(weights: ExpertWeights, copies: int) -> Iterator[Contender]:
    # The newer interface's kernels refuse weights laid out for four warps.
    for warps in (4, 8) if _is_old() else (8,):
        blocks = [_Block(weights, warps) for _ in range(copies)]
        yield Contender(
            "triton_kernels", f"{warps} warps", partial(_bind, blocks), as_gpt_oss(weights)
        )


def _is_old() -> bool:
    return find_spec("triton_kernels.matmul_ogs") is not None


def _bind(blocks: list["_Block"], copy: int, x: Tensor, ids: Tensor, weights: Tensor) -> Call:
    return blocks[copy].bind(x, ids, weights)


class _Block:
    def __init__(self, weights: ExpertWeights, warps: int) -> None:
        from triton_kernels.swiglu import swiglu_fn

        self.is_old = _is_old()
        self.api = import_module(
            "triton_kernels.matmul_ogs" if self.is_old else "triton_kernels.matmul"
        )
        self.count = weights.gate.shape[0]
        gate_bias, up_bias = weights.gate_bias, weights.up_bias
        bias = None if gate_bias is None or up_bias is None else interleave(gate_bias, up_bias)
        self.gate_up = self._layer(fused_gate_up(weights), bias, warps)
        self.down = self._layer(weights.down, weights.down_bias, warps)
        specs = self.api.FnSpecs("swiglu", swiglu_fn, ("alpha", "limit"), reduction_n=2)
        self.activation = self.api.FusedActivation(specs, (1.702, 7.0))

    def _layer(self, packed: Packed, bias: Tensor | None, warps: int) -> Any:
        from triton_kernels.tensor import FP4, convert_layout, wrap_torch_tensor
        from triton_kernels.tensor_details import layout

        kind, options = layout.make_default_matmul_mxfp4_w_layout(mx_axis=1)
        codes = convert_layout(wrap_torch_tensor(packed.codes.mT, dtype=FP4), kind, **options)
        kind, options = layout.make_default_matmul_mxfp4_w_scale_layout(mx_axis=1, num_warps=warps)
        scales = convert_layout(wrap_torch_tensor(packed.scales.mT), kind, **options)
        precision = self.api.PrecisionConfig(
            **{"weight_scale" if self.is_old else "b_mx_scale": scales}
        )
        matmul = self.api.matmul_ogs if self.is_old else self.api.matmul
        bias = None if bias is None else bias.float()
        return lambda rows, *routing, **more: matmul(
            rows, codes, bias, *routing, precision_config=precision, **more
        )

    def bind(self, x: Tensor, ids: Tensor, weights: Tensor) -> Call:
        from triton_kernels.reduce import reduce
        from triton_kernels.tensor import make_ragged_tensor_metadata

        top_k = ids.shape[1]
        order, counts = sort_slots(ids, self.count)
        routing = make_ragged_tensor_metadata(counts, ids.numel())
        gammas = weights.flatten()[order]
        gather, scatter = order // top_k, order
        if self.is_old:
            inverse = order.argsort().int()
            routing = self.api.RoutingData(gammas, counts, self.count, top_k, routing)
            gather, scatter = (
                self.api.GatherIndx(order, inverse),
                self.api.ScatterIndx(inverse, order),
            )

        def call() -> Tensor:
            h = self.gate_up(x, routing, gather_indx=gather, fused_activation=self.activation)
            y = self.down(h, routing, scatter_indx=scatter, gammas=gammas)
            return y if self.is_old else reduce(y.view(len(x), top_k, -1), dim=1)[0]

        return call
