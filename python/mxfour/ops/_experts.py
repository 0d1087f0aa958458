"""The expert block as PyTorch ops: one for each direction."""

from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxfour._native import cuda_index, native
from mxfour.ops._common import (
    as_bf16,
    check_device,
    check_floats,
    check_integers,
    check_out,
    deliver,
    wants_grad,
    written,
)


class Block(NamedTuple):
    """The arguments that describe the experts, in the ops' order."""

    gate_up: Tensor
    down: Tensor
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    gate_up_a: Tensor | None  # adapters' factors, as in mxfour/lora.h
    gate_up_b: Tensor | None
    down_a: Tensor | None
    down_b: Tensor | None
    hidden: int
    intermediate: int
    recipe: int
    limit: float
    kernels: str

    @property
    def factors(self) -> tuple[Tensor | None, ...]:
        return self.gate_up_a, self.gate_up_b, self.down_a, self.down_b


def experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    block: Block,
    status: Tensor,
    per_slot: bool,
    out: Tensor | None,
    workspace: Tensor | None,
    addend: Tensor | None,
) -> Tensor:
    x = as_bf16("experts", x)
    if x.dim() != 2 or x.shape[1] != block.hidden:
        raise ValueError(
            f"experts: x must have shape [tokens, {block.hidden}], got {list(x.shape)}"
        )
    if ids.dim() != 2:
        raise ValueError(f"experts: ids must have shape [tokens, top-k], got {list(ids.shape)}")
    check_integers("experts", "ids", ids, block.gate_up.device)
    check_device("experts", block.gate_up.device, x=x, weights=weights)
    if weights.dtype in (torch.float16, torch.float64):
        weights = weights.float()
    shape, dtype = _result(x, ids, per_slot)
    if out is not None:
        check_out("experts", out, shape, dtype, block.gate_up.device)
    if addend is not None:
        check_floats("experts", "addend", addend, x.shape, x.device)
    if wants_grad(x, weights, out, addend, *block.factors):
        rest = status, per_slot, workspace, addend
        return deliver(torch.ops.mxfour.experts(x, ids, weights, *block, *rest), out)
    out = x.new_empty(shape, dtype=dtype) if out is None else out
    native.experts(x, ids, weights, *block, status, out, None, workspace, addend)
    return written(out)


def workspace_bytes(block: Block, slots: int, rank: int) -> int:
    device, count = cuda_index(block.gate_up.device), block.gate_up.shape[0]
    return int(
        native.experts_bytes(device, count, block.hidden, block.intermediate, rank, rank, slots)[0]
    )


def _result(x: Tensor, ids: Tensor, per_slot: bool) -> tuple[tuple[int, ...], torch.dtype]:
    return ((*ids.shape, x.shape[1]), torch.float32) if per_slot else (x.shape, torch.bfloat16)


def _saved_bytes(block: Block, slots: Any) -> Any:
    """Room for what the forward pass keeps, as a formula that `torch.compile` can carry.

    A row is a slot's gate and up and its share of the schedule, and each adapter's input and
    low-rank row. A GPU pads each expert in use to eight rows. The library checks that the result is
    enough.
    """
    count = block.gate_up.shape[0]
    rows = slots + 7 * torch.sym_min(slots, count)
    row = 4 * (block.intermediate + 32) + 16
    for a in (block.gate_up_a, block.down_a):
        if a is not None:
            row += (2 if a.is_cuda else 4) * (a.shape[2] + 32) + 4 * (a.shape[1] + 32)
    return rows * row + 16 * count + 2048


# An op with autograd may not declare a mutation. No traced code depends on these two: `status` is
# only read by `check()`, and `workspace` by nobody.
@torch.library.custom_op("mxfour::experts_forward", mutates_args=())
def _forward(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    gate_up_a: Tensor | None,
    gate_up_b: Tensor | None,
    down_a: Tensor | None,
    down_b: Tensor | None,
    hidden: int,
    intermediate: int,
    recipe: int,
    limit: float,
    kernels: str,
    status: Tensor,
    per_slot: bool,
    workspace: Tensor | None,
    addend: Tensor | None,
) -> tuple[Tensor, Tensor]:
    tensors = (gate_up, down, gate_up_bias, down_bias, gate_up_a, gate_up_b, down_a, down_b)
    block = Block(*tensors, hidden, intermediate, recipe, limit, kernels)
    out, saved = _allocate_forward(x, ids, weights, *block, status, per_slot, workspace, addend)
    native.experts(x, ids, weights, *block, status, out, saved, workspace, addend)
    return out, saved


def _allocate_forward(
    x: Tensor, ids: Tensor, _weights: Tensor, *rest: Any
) -> tuple[Tensor, Tensor]:
    *block, _, per_slot, _, _ = rest
    shape, dtype = _result(x, ids, per_slot)
    return x.new_empty(shape, dtype=dtype), x.new_empty(
        _saved_bytes(Block(*block), ids.numel()), dtype=torch.uint8
    )


@torch.library.custom_op("mxfour::experts_backward", mutates_args=())
def _backward(
    grad: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    gate_up_a: Tensor | None,
    gate_up_b: Tensor | None,
    down_a: Tensor | None,
    down_b: Tensor | None,
    hidden: int,
    intermediate: int,
    recipe: int,
    limit: float,
    kernels: str,
    saved: Tensor,
    wanted: list[bool],
) -> list[Tensor]:
    """The gradient of x, then those `wanted` of the routing weights and the four factors."""
    tensors = (gate_up, down, gate_up_bias, down_bias, gate_up_a, gate_up_b, down_a, down_b)
    block = Block(*tensors, hidden, intermediate, recipe, limit, kernels)
    grads = _allocate_backward(grad, ids, weights, *block, saved, wanted)
    native.experts_backward(
        grad, ids, weights, *block, saved, grads[0], *_spread(grads[1:], wanted)
    )
    return grads


def _allocate_backward(grad: Tensor, _ids: Tensor, weights: Tensor, *rest: Any) -> list[Tensor]:
    *block, _, wanted = rest
    others = compress((weights, *Block(*block).factors), wanted)
    return [
        grad.new_empty((grad.shape[0], grad.shape[-1])),
        *(grad.new_empty(like.shape, dtype=torch.float32) for like in others if like is not None),
    ]


def _spread(grads: list[Tensor], wanted: list[bool]) -> list[Tensor | None]:
    remaining = iter(grads)
    return [next(remaining) if each else None for each in wanted]


# Where these stand among the forward op's arguments.
_WEIGHTS, _FACTORS, _SETTINGS = 2, slice(7, 11), slice(11, 16)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[1 : _SETTINGS.start], output[1])
    ctx.settings = inputs[_SETTINGS]
    ctx.set_materialize_grads(False)  # or autograd fills a gradient of zeros for `saved`


def _differentiate(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    needs = ctx.needs_input_grad
    grads: list[Tensor | None] = [None] * len(needs)
    if grad is not None:
        *tensors, saved = ctx.saved_tensors
        gate_up, down = any(needs[_FACTORS][:2]), any(needs[_FACTORS][2:])  # factors come in pairs
        wanted = [needs[_WEIGHTS], gate_up, gate_up, down, down]
        grads[0], *rest = _backward(grad.to(torch.bfloat16), *tensors, *ctx.settings, saved, wanted)
        grad_weights, *grads[_FACTORS] = _spread(rest, wanted)
        grads[_WEIGHTS] = None if grad_weights is None else grad_weights.to(tensors[1].dtype)
        grads[-1] = grad if needs[-1] else None  # the addend's
    return tuple(grads)


_forward.register_fake(_allocate_forward)
_backward.register_fake(_allocate_backward)
_forward.register_autograd(_differentiate, setup_context=_keep)

# The op that callers see leaves out `saved`, whose bytes, unlike any result, vary from run to run.
_schema = str(torch.ops.mxfour.experts_forward.default._schema)
torch.library.define(
    "mxfour::experts", _schema[_schema.index("(") : _schema.index(" -> ")] + " -> Tensor"
)
torch.library.impl(
    "mxfour::experts", "CompositeImplicitAutograd", lambda *arguments: _forward(*arguments)[0]
)
