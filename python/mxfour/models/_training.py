"""The native model's layers in autograd. Each is a node of its own, so its memory goes and its
adapter's gradient comes as soon as its backward pass ends."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mxfour._memory import free_bytes
from mxfour._native import Owned, native
from mxfour.kernels import forced_kernels
from mxfour.models._gradients import Gradients
from mxfour.models._keeping import Keep, Plan, footprint_of
from mxfour.models._outside import answering
from mxfour.models._sharded import ShardedExperts
from mxfour.models._stock import Parts
from mxfour.models._view import View
from mxfour.models._view_adapters import (
    DENSE_FIELDS,
    EXPERT_SITES,
    FIELDS,
    LayerFactors,
    active_adapter,
)

_GPU_SLACK = 2**30


@dataclass
class Passes:
    """How a backbone's passes with gradients run, as its attribute `mxfour_passes`."""

    plan: Plan | None = None  # by default what fits, or the layers' inputs under checkpointing
    check: Callable[[], None] = lambda: None  # between layers; it abandons a pass by raising
    stays: bool = False  # whether the caller promises that only adapters change
    seen: tuple[View, Owned] | None = None


def run_layers(
    backbone: Any,
    view: View,
    model: Owned,
    x: Tensor,
    lengths: list[int],
    tokens: Tensor,
    passes: Passes,
) -> Tensor:
    """From the embeddings [T, H] of texts of these `lengths` to the last norm's result."""
    plan = passes.plan or _usual_plan(backbone, view, len(x))
    own = _Pass(
        view, native.begin_training(model.number, lengths, tokens, x.detach()), plan, passes.check
    )
    for index, parts in enumerate(view.parts):
        active_adapter([parts])  # a check, which the layers before it hide
        loras = LayerFactors.of(parts).in_order()
        factors = chain(*(lora or (None, None) for lora in loras))
        x = _Layer.apply(x, own, index, *factors, *parts.connections)
    return _LastNorm.apply(x, own, *view.last_connection)


def _usual_plan(backbone: Any, view: View, tokens: int) -> Plan:
    active_adapter(view.parts[-1:])
    last = LayerFactors.of(view.parts[-1]).in_order()
    rank, expert_rank = (
        max((lora[0].shape[1] for lora in own if lora), default=0) for own in (last[:-2], last[-2:])
    )
    intermediate = max(experts.intermediate_size for experts in view.experts)
    devices = view.device, view.experts[0].device
    footprint = footprint_of(
        view.config, view.windowed, intermediate, tokens, rank, expert_rank, *devices
    )
    recomputes_all = backbone.training and is_checkpointing(backbone)
    fastest, *others = footprint.plans(recomputes_all)
    if any(isinstance(experts, ShardedExperts) for experts in view.experts):
        return fastest  # all ranks must recompute alike
    free = free_bytes(view.device, _GPU_SLACK)
    if footprint.needs(fastest)[view.device] <= free or not others:
        return fastest
    # Half of what is spare stays free, for an optimiser's state or a second pass.
    smallest = footprint.needs(others[-1])[view.device]
    fitting = (p for p in others if 2 * footprint.needs(p)[view.device] <= free + smallest)
    return next(fitting, others[-1])


def is_checkpointing(backbone: Any) -> bool:
    """transformers has renamed the setting."""
    names = "activation_checkpointing", "gradient_checkpointing"
    return any(vars(backbone).get(name) for name in names)


class _Pass:
    """What the layers of one pass share."""

    def __init__(
        self, view: View, begun: tuple[int, Tensor, Tensor], plan: Plan, check: Callable[[], None]
    ) -> None:
        self.view, self.plan, self.check = view, plan, check
        self.kernels = forced_kernels(view.device)
        number, self.words, self.turns = begun
        self.native = Owned(number)
        self.stream = torch.cuda.Stream(view.device) if plan.inputs_on_host else None
        self.inputs: dict[int, Tensor] = {}  # by layer: on the host, or on their way back

    def arguments(self, index: int, x: Tensor, loras: LayerFactors) -> tuple[Any, ...]:
        fields = loras.for_native(self.view, index, trains=True)
        adapter = list(fields), [*chain(*fields.values())]
        rest = self.words, self.turns, x, self.kernels
        return self.native.number, index, self.plan.keeps[index], *adapter, *rest

    @contextmanager
    def moving(self, index: int, source: Tensor | None) -> Iterator[None]:
        """Copies a layer's input to the host or back, beside the work that is launched within."""
        if self.stream is None or source is None:
            yield
            return
        device, current = self.view.device, torch.cuda.current_stream(self.view.device)
        where: Any = {"device": "cpu", "pin_memory": True} if source.is_cuda else {"device": device}
        self.inputs[index] = target = torch.empty_like(source, **where)
        self.stream.wait_stream(current)
        with torch.cuda.stream(self.stream):
            target.copy_(source, non_blocking=True)
        try:
            yield
        finally:
            current.wait_stream(self.stream)


class _OutsideExperts:
    """One layer's, through autograd. Its graph lasts from the forward pass if it `keeps` that."""

    def __init__(self, experts: Any, keeps: bool) -> None:
        self.experts, self.keeps = experts, keeps
        self.graph: tuple[Tensor, list[Tensor]] | None = None

    def forward(
        self,
        loras: Mapping[str, Any],
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        addend: Tensor | None,
    ) -> Tensor:
        if not self.keeps:
            return self.experts(x, ids, weights, addend, **loras)
        self.graph = self._record(loras, x, ids, weights, addend)
        return self.graph[0].detach()

    def backward(
        self, loras: Mapping[str, Any], x: Tensor, ids: Tensor, weights: Tensor, grad: Tensor
    ) -> Sequence[Tensor]:
        """The gradients of x, of the weights, and of each factor."""
        (out, leaves), self.graph = self.graph or self._record(loras, x, ids, weights), None
        return torch.autograd.grad(out, leaves, grad.clone(), materialize_grads=True)

    @torch.enable_grad()
    def _record(
        self,
        loras: Mapping[str, Any],
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        addend: Tensor | None = None,
    ) -> tuple[Tensor, list[Tensor]]:
        given = x.clone(), weights.clone(), *chain(*loras.values())
        x, weights, *factors = leaves = [each.detach().requires_grad_() for each in given]
        pairs = dict(zip(loras, _pairs(factors), strict=True))
        return self.experts(x, ids.clone(), weights, addend, **pairs), leaves


def _pairs(factors: Sequence[Any]) -> list[Any]:
    return [None if a is None else (a, b) for a, b in zip(factors[::2], factors[1::2], strict=True)]


class _Layer(torch.autograd.Function):
    """`given` are A and B of each of `LayerFactors.in_order`, and then `Parts.connections`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, own: _Pass, index: int, *given: Tensor | None) -> Tensor:
        own.check()
        loras, out = _factors_in(own.view.parts[index], given), torch.empty_like(x)
        outside = _OutsideExperts(own.view.experts[index], own.plan.keeps[index] == Keep.ALL)

        def answer(_layer: int, _adapter: int, *tensors: Tensor) -> None:
            rows, ids, weights, result = tensors
            addend = result if own.view.is_v4 else None
            result.copy_(outside.forward(loras.experts, rows, ids, weights, addend))

        with answering(answer), own.moving(index, x):
            kept = native.layer(*own.arguments(index, x, loras), out)
        ctx.save_for_backward(own.inputs.get(index, x), kept, *given)
        ctx.own, ctx.index, ctx.outside = own, index, outside
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        own, index, (x, kept, *given) = ctx.own, ctx.index, ctx.saved_tensors
        own.check()
        x, parts = (
            own.inputs.pop(index, x).to(grad.device, non_blocking=True),
            own.view.parts[index],
        )
        loras, gradients = _factors_in(parts, given), Gradients(x, ctx.needs_input_grad[3:])
        for field, (site, layers) in enumerate(zip(loras.dense, parts.sites, strict=True)):
            gradients.add_dense(field, site, layers)
        outside = {}  # where the gradients of its factors go
        for field, name in enumerate(EXPERT_SITES, DENSE_FIELDS):
            outside[name] = len(gradients.found)
            gradients.add_experts(
                field, loras.experts.get(name) if own.view.is_inside(index) else None
            )
        for first in range(0, len(parts.connections), 3):
            gradients.add_connection(FIELDS + first // 3, parts.connections[first : first + 3])

        def answer(*tensors: Tensor) -> None:
            found = iter(ctx.outside.backward(loras.experts, *tensors[:4]))
            tensors[4].copy_(next(found))
            tensors[5].copy_(next(found))
            for name in loras.experts:
                gradients.found[outside[name] : outside[name] + 2] = next(found), next(found)

        grad_x = torch.empty_like(x)
        with answering(answer), own.moving(index - 1, own.inputs.get(index - 1)):
            arguments = own.arguments(index, x, loras)
            native.layer_backward(
                *arguments, kept, grad.contiguous(), grad_x, gradients.fields, gradients.tensors
            )
        return grad_x, None, None, *gradients.finish()


def _factors_in(parts: Parts, given: Sequence[Tensor | None]) -> LayerFactors:
    return LayerFactors.from_order(parts, _pairs(given[: len(given) - len(parts.connections)]))


class _LastNorm(torch.autograd.Function):
    """With DeepSeek-V4's last `connection` before it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, own: _Pass, *connection: Tensor) -> Tensor:
        hidden = x.new_empty((len(x), own.view.embedding.shape[1]))
        native.finish(own.native.number, x, hidden)
        ctx.save_for_backward(x, *connection)
        ctx.own = own
        return hidden

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, *connection), own = ctx.saved_tensors, ctx.own
        grad_x, gradients = torch.empty_like(x), Gradients(x, ctx.needs_input_grad[2:])
        if connection:
            gradients.add_connection(0, connection)
        native.finish_backward(own.native.number, x, grad.contiguous(), grad_x, gradients.tensors)
        return grad_x, None, *gradients.finish()
