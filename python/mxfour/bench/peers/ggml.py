"""ggml's routed product on the CPU, in the graph that llama.cpp builds for gpt-oss.

MXFOUR_GGML names a folder with libggml-base.so and libggml-cpu.so.
"""

import ctypes
import os
import weakref
from collections.abc import Iterator
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mxfour.bench.peers.contender import Contender, as_gpt_oss
from mxfour.bench.timing import Call
from mxfour.generated import ExpertWeights
from mxfour.packed import Packed

_TYPES = {torch.float32: 0, torch.int32: 26}
_MXFP4 = 39


def missing() -> str | None:
    return (
        None
        if os.environ.get("MXFOUR_GGML")
        else "ggml: set MXFOUR_GGML to the folder of its libraries"
    )


def contenders(weights: ExpertWeights, _copies: int) -> Iterator[Contender]:
    ggml = _Library(Path(os.environ["MXFOUR_GGML"]))
    for kind in ggml.buffer_types():
        name = ctypes.string_at(ggml.backend_buft_name(kind)).decode()
        if name in ("CPU", "CPU_REPACK"):
            yield Contender("ggml", name, _Block(ggml, weights, kind).bind, as_gpt_oss(weights))


class _InitParams(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


class _Library:
    """`library.name(...)` calls ggml_name and takes the result as a pointer."""

    def __init__(self, folder: Path) -> None:
        ctypes.CDLL(str(folder / "libggml-base.so"), ctypes.RTLD_GLOBAL)
        self._library = ctypes.CDLL(str(folder / "libggml-cpu.so"))
        self.cpu = self.backend_cpu_init()
        self.backend_cpu_set_n_threads(self.cpu, c_int(torch.get_num_threads()))

    def __getattr__(self, name: str) -> Any:
        function = getattr(self._library, f"ggml_{name}")
        function.restype = c_void_p
        return lambda *arguments: c_void_p(function(*arguments))

    def new_context(self) -> c_void_p:
        return self.init(_InitParams(2**20, None, True))

    def new_tensor(self, context: c_void_p, kind: int, shape: torch.Size) -> c_void_p:
        return self.new_tensor_3d(
            context, c_int(kind), *(c_int64(n) for n in (*reversed(shape), 1)[:3])
        )

    def fill(self, tensor: c_void_p, values: Tensor) -> None:
        self.backend_tensor_set(
            tensor, c_void_p(values.data_ptr()), c_size_t(0), c_size_t(values.nbytes)
        )

    def buffer_types(self) -> Iterator[c_void_p]:
        """The plain one, and those in which ggml reorders weights for this processor."""
        yield self.backend_cpu_buffer_type()
        address = self.backend_reg_get_proc_address(
            self.backend_cpu_reg(), c_char_p(b"ggml_backend_dev_get_extra_bufts")
        )
        extras = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address.value)(
            self.backend_get_device(self.cpu)
        )
        yield from map(c_void_p, iter(iter(extras).__next__, None))


class _Block:
    def __init__(self, ggml: _Library, weights: ExpertWeights, buffer_type: c_void_p) -> None:
        self.ggml, self.biases = ggml, (weights.gate_bias, weights.up_bias, weights.down_bias)
        context = ggml.new_context()
        packed = (weights.gate, weights.up, weights.down)
        self.matrices = [ggml.new_tensor(context, _MXFP4, matrix.shape) for matrix in packed]
        weakref.finalize(
            self,
            ggml.backend_buffer_free,
            ggml.backend_alloc_ctx_tensors_from_buft(context, buffer_type),
        )
        for tensor, matrix in zip(self.matrices, packed, strict=True):
            ggml.fill(tensor, _ggml_blocks(matrix))

    def bind(self, _copy: int, x: Tensor, ids: Tensor, weights: Tensor) -> Call:
        ggml, context = self.ggml, self.ggml.new_context()
        inputs = []

        def constant(values: Tensor) -> c_void_p:
            inputs.append((ggml.new_tensor(context, _TYPES[values.dtype], values.shape), values))
            return inputs[-1][0]

        chosen = constant(ids.int())

        def project(index: int, rows: c_void_p) -> c_void_p:
            y, bias = (
                ggml.mul_mat_id(context, self.matrices[index], rows, chosen),
                self.biases[index],
            )
            return y if bias is None else ggml.add_id(context, y, constant(bias.float()), chosen)

        rows = constant(x.float()[:, None])
        h = ggml.swiglu_oai(context, project(0, rows), project(1, rows), c_float(1.702), c_float(7))
        slots = ggml.mul(context, project(2, h), constant(weights[..., None]))
        (tokens, hidden), top_k = x.shape, ids.shape[1]
        y, *others = (
            ggml.view_2d(
                context,
                slots,
                c_int64(hidden),
                c_int64(tokens),
                c_size_t(4 * hidden * top_k),
                c_size_t(4 * hidden * k),
            )
            for k in range(top_k)
        )
        for other in others:
            y = ggml.add(context, y, other)
        graph = ggml.new_graph(context)
        ggml.build_forward_expand(graph, y)
        buffer = ggml.backend_alloc_ctx_tensors(context, ggml.cpu)
        for tensor, values in inputs:
            ggml.fill(tensor, values)
        memory = (c_float * x.numel()).from_address(ggml.get_data(y).value)
        out = torch.frombuffer(memory, dtype=torch.float32).view(x.shape)

        def call() -> Tensor:
            ggml.backend_graph_compute(ggml.cpu, graph)
            return out

        weakref.finalize(call, ggml.backend_buffer_free, buffer)
        return call


def _ggml_blocks(packed: Packed) -> Tensor:
    """17 bytes a block: the scale, then element j in a low nibble and j + 16 in the high one."""
    codes = packed.codes.unflatten(-1, (-1, 2, 8))
    nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
    return torch.cat([packed.scales[..., None], nibbles[..., 0, :] | nibbles[..., 1, :] << 4], -1)
