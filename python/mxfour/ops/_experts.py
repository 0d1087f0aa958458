"""The expert block as PyTorch ops: one for each direction."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxfour._native import cuda_index, native
from mxfour.ops._common import as_bf16, check_device, check_out, deliver, wants_grad, written


class Block(NamedTuple):
    """The arguments that describe the experts, in the ops' order."""

    gate_up: Tensor
    down: Tensor
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    hidden: int
    intermediate: int
    recipe: int
    limit: float
    kernels: str


def experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    block: Block,
    status: Tensor,
    per_slot: bool,
    out: Tensor | None,
    workspace: Tensor | None,
) -> Tensor:
    x = as_bf16("experts", x)
    if x.dim() != 2 or x.shape[1] != block.hidden:
        raise ValueError(
            f"experts: x must have shape [tokens, {block.hidden}], got {list(x.shape)}"
        )
    if ids.dim() != 2:
        raise ValueError(f"experts: ids must have shape [tokens, top-k], got {list(ids.shape)}")
    if ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"experts: ids must be int32 or int64, got {ids.dtype}")
    check_device("experts", block.gate_up.device, x=x, ids=ids, weights=weights)
    if weights.dtype in (torch.float16, torch.float64):
        weights = weights.float()
    shape, dtype = _result(x, ids, per_slot)
    if out is not None:
        check_out("experts", out, shape, dtype, block.gate_up.device)
    if wants_grad(x, weights, out):
        result = torch.ops.mxfour.experts(x, ids, weights, *block, status, per_slot, workspace)
        return deliver(result, out)
    out = x.new_empty(shape, dtype=dtype) if out is None else out
    native.experts(x, ids, weights, *block, status, out, None, workspace)
    return written(out)


def workspace_bytes(block: Block, slots: int) -> int:
    return _sizes(block, slots)[0]


def _sizes(block: Block, slots: int) -> list[int]:
    device = cuda_index(block.gate_up.device)
    return list(
        native.experts_bytes(
            device, block.gate_up.shape[0], block.hidden, block.intermediate, slots
        )
    )


def _result(x: Tensor, ids: Tensor, per_slot: bool) -> tuple[tuple[int, ...], torch.dtype]:
    return ((*ids.shape, x.shape[1]), torch.float32) if per_slot else (x.shape, torch.bfloat16)


def _saved_bytes(block: Block, slots: Any) -> Any:
    """Room for what the forward pass keeps, as a formula that `torch.compile` can carry.

    A row is a slot's gate and up and its share of the schedule. A GPU pads each expert in use to
    eight rows. The library checks that the result is enough.
    """
    count = block.gate_up.shape[0]
    rows = slots + 7 * torch.sym_min(slots, count)
    return rows * (4 * (block.intermediate + 32) + 16) + 16 * count + 1024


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
    hidden: int,
    intermediate: int,
    recipe: int,
    limit: float,
    kernels: str,
    status: Tensor,
    per_slot: bool,
    workspace: Tensor | None,
) -> tuple[Tensor, Tensor]:
    block = Block(
        gate_up, down, gate_up_bias, down_bias, hidden, intermediate, recipe, limit, kernels
    )
    out, saved = _allocate_forward(x, ids, weights, *block, status, per_slot, workspace)
    native.experts(x, ids, weights, *block, status, out, saved, workspace)
    return out, saved


def _allocate_forward(
    x: Tensor, ids: Tensor, _weights: Tensor, *rest: Any
) -> tuple[Tensor, Tensor]:
    *block, _, per_slot, _ = rest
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
    hidden: int,
    intermediate: int,
    recipe: int,
    limit: float,
    kernels: str,
    saved: Tensor,
    for_weights: bool,
) -> tuple[Tensor, Tensor]:
    block = Block(
        gate_up, down, gate_up_bias, down_bias, hidden, intermediate, recipe, limit, kernels
    )
    grad_x, grad_weights = _allocate_backward(grad, ids, for_weights)
    native.experts_backward(
        grad, ids, weights, *block, saved, grad_x, grad_weights if for_weights else None
    )
    return grad_x, grad_weights


def _allocate_backward(grad: Tensor, ids: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    for_weights = rest[-1]
    grad_weights = grad.new_empty(ids.shape if for_weights else 0, dtype=torch.float32)
    return grad.new_empty((grad.shape[0], grad.shape[-1])), grad_weights


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[1:7], output[1])  # ids, weights and the block's four tensors
    ctx.settings = inputs[7:12]
    ctx.set_materialize_grads(False)  # or autograd fills a gradient of zeros for `saved`


def _differentiate(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    grads: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    if grad is not None:
        *tensors, saved = ctx.saved_tensors
        for_weights = ctx.needs_input_grad[2]
        grads[0], grad_weights = _backward(
            grad.to(torch.bfloat16), *tensors, *ctx.settings, saved, for_weights
        )
        grads[2] = grad_weights.to(tensors[1].dtype) if for_weights else None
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
