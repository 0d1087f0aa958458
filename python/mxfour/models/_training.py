"""The native model's layers in autograd. Each is a node of its own, so its memory goes and its
adapter's gradient comes as soon as its backward pass ends."""

from collections.abc import Callable, Iterator, Sequence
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
from mxfour.models._keeping import Footprint, Keep, Plan
from mxfour.models._outside import answering
from mxfour.models._sharded import ShardedExperts
from mxfour.models._view import View
from mxfour.models._view_adapters import EXPERT_SITES, LayerFactors, for_experts, joined_factors
from mxfour.ops._lora import Lora

_GPU_SLACK = 2**30


@dataclass
class Passes:
    """How a backbone's passes with gradients run, as its attribute `mxfour_passes`."""

    plan: Plan | None = None  # by default what fits, or the layers' inputs under checkpointing
    check: Callable[[], None] = lambda: None  # between layers; it abandons a pass by raising
    stays: bool = False  # whether the caller promises that only adapters change
    seen: tuple[View, Owned] | None = None


def run_layers(
    backbone: Any, view: View, model: Owned, x: Tensor, lengths: list[int], passes: Passes
) -> Tensor:
    """From the embeddings [T, H] of texts of these `lengths` to the last norm's result."""
    plan = passes.plan or _usual_plan(backbone, view, len(x))
    own = _Pass(view, model, lengths, plan, passes.check)
    for index, parts in enumerate(view.parts):
        loras = LayerFactors.of(parts).in_order()
        x = _Layer.apply(x, own, index, *chain(*(lora or (None, None) for lora in loras)))
    return _LastNorm.apply(x, own)


def _usual_plan(backbone: Any, view: View, tokens: int) -> Plan:
    first, last = view.parts[0], LayerFactors.of(view.parts[-1]).in_order()
    rank, expert_rank = (
        max((lora[0].shape[1] for lora in own if lora), default=0) for own in (last[:4], last[4:])
    )
    footprint = Footprint(
        tokens,
        view.windowed,
        view.embedding.shape[1],
        first.projections[0].out_features,
        first.projections[1].out_features,
        max(experts.intermediate_size for experts in view.experts),
        getattr(view.config, "num_experts_per_tok", 1),
        len(view.embedding),
        rank,
        expert_rank,
        view.device,
        view.experts[0].device,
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
        self, view: View, model: Owned, lengths: list[int], plan: Plan, check: Callable[[], None]
    ) -> None:
        self.view, self.plan, self.check = view, plan, check
        self.kernels = forced_kernels(view.device)
        self.turns = view.embedding.new_empty((sum(lengths), view.parts[0].attention.head_dim))
        number, self.words = native.begin_training(model.number, lengths, self.turns)
        self.native = Owned(number)
        self.stream = torch.cuda.Stream(view.device) if plan.inputs_on_host else None
        self.inputs: dict[int, Tensor] = {}  # by layer: on the host, or on their way back

    def arguments(self, index: int, x: Tensor, loras: Sequence[Lora | None]) -> tuple[Any, ...]:
        parts = self.view.parts[index]
        joined = [
            joined_factors(loras[:3], parts.projections, self.view.device, True),
            joined_factors(loras[3:4], [parts.out], self.view.device, True),
        ]
        if self.view.is_inside(index):
            joined += [[*for_experts(each, self.view.device)] if each else [] for each in loras[4:]]
        fields = [field for field, own in enumerate(joined) if own]
        factors = [*chain(*joined)]
        keep = self.plan.keeps[index]
        return (
            self.native.number,
            index,
            keep,
            fields,
            factors,
            self.words,
            self.turns,
            x,
            self.kernels,
        )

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

    def forward(self, loras: dict[str, Lora], x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if not self.keeps:
            return self.experts(x, ids, weights, **loras)
        self.graph = self._record(loras, x, ids, weights)
        return self.graph[0].detach()

    def backward(
        self, loras: dict[str, Lora], x: Tensor, ids: Tensor, weights: Tensor, grad: Tensor
    ) -> Sequence[Tensor]:
        """The gradients of x, of the weights, and of each factor."""
        (out, leaves), self.graph = self.graph or self._record(loras, x, ids, weights), None
        return torch.autograd.grad(out, leaves, grad.clone(), materialize_grads=True)

    @torch.enable_grad()
    def _record(
        self, loras: dict[str, Lora], x: Tensor, ids: Tensor, weights: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        given = x.clone(), weights.clone(), *chain(*loras.values())
        x, weights, *factors = leaves = [each.detach().requires_grad_() for each in given]
        pairs = dict(zip(loras, _pairs(factors), strict=True))
        return self.experts(x, ids.clone(), weights, **pairs), leaves


def _pairs(factors: Sequence[Any]) -> list[Any]:
    return [None if a is None else (a, b) for a, b in zip(factors[::2], factors[1::2], strict=True)]


def _of_experts(loras: Sequence[Lora | None]) -> dict[str, Lora]:
    return {name: lora for name, lora in zip(EXPERT_SITES, loras[4:], strict=True) if lora}


class _Layer(torch.autograd.Function):
    """`factors` are A and B of q, k, v, out, the experts' gate and up, and their down."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, own: _Pass, index: int, *factors: Tensor | None) -> Tensor:
        own.check()
        loras, out = _pairs(factors), torch.empty_like(x)
        outside = _OutsideExperts(own.view.experts[index], own.plan.keeps[index] == Keep.ALL)

        def answer(_layer: int, _adapter: int, *tensors: Tensor) -> None:
            tensors[3].copy_(outside.forward(_of_experts(loras), *tensors[:3]))

        with answering(answer), own.moving(index, x):
            kept = native.layer(*own.arguments(index, x, loras), out)
        ctx.save_for_backward(own.inputs.get(index, x), kept, *factors)
        ctx.own, ctx.index, ctx.outside = own, index, outside
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        own, index, (x, kept, *factors) = ctx.own, ctx.index, ctx.saved_tensors
        own.check()
        x, loras = own.inputs.pop(index, x).to(grad.device, non_blocking=True), _pairs(factors)
        gradients = _Gradients(own, index, loras, ctx.needs_input_grad[3:])

        def answer(*tensors: Tensor) -> None:
            found = iter(ctx.outside.backward(_of_experts(loras), *tensors[:4]))
            tensors[4].copy_(next(found))
            tensors[5].copy_(next(found))
            gradients.of_factors[8:] = [
                None if each is None else next(found) for each in factors[8:]
            ]

        grad_x = torch.empty_like(x)
        with answering(answer), own.moving(index - 1, own.inputs.get(index - 1)):
            arguments = own.arguments(index, x, loras)
            native.layer_backward(
                *arguments, kept, grad.contiguous(), grad_x, gradients.fields, gradients.tensors
            )
        return grad_x, None, None, *gradients.of_factors


class _Gradients:
    """Memory for those of a layer's that are wanted, as the native model and as autograd see it."""

    def __init__(
        self, own: _Pass, index: int, loras: Sequence[Lora | None], wanted: Sequence[bool]
    ) -> None:
        self.fields, self.tensors = list[int](), list[Tensor]()
        self.of_factors: list[Tensor | None] = [None] * len(wanted)
        self.like, parts = own.turns, own.view.parts[index]
        if any(wanted[:6]):
            self._add_dense(0, 0, loras[:3], parts.projections)
        if any(wanted[6:8]):
            self._add_dense(1, 6, loras[3:4], [parts.out])
        for field, first, lora in ((2, 8, loras[4]), (3, 10, loras[5])):
            if lora and any(wanted[first : first + 2]) and own.view.is_inside(index):
                a, b = self._add(field, lora[0].shape, lora[1].mT.shape)
                self.of_factors[first : first + 2] = a, b.mT

    def _add(self, field: int, *shapes: Sequence[int]) -> list[Tensor]:
        pair = [self.like.new_empty(shape, dtype=torch.float32) for shape in shapes]
        self.fields.append(field)
        self.tensors += pair
        return pair

    def _add_dense(
        self, field: int, first: int, loras: Sequence[Lora | None], layers: Sequence[Any]
    ) -> None:
        rank, widths = (
            max(lora[0].shape[1] for lora in loras if lora),
            [e.out_features for e in layers],
        )
        rows = len(layers) * rank
        a, b = self._add(field, (rows, layers[0].in_features), (rows, sum(widths)))
        for part, (lora, own_b) in enumerate(zip(loras, b.split(widths, 1), strict=True)):
            if lora:
                own = None, slice(part * rank, part * rank + lora[0].shape[1])
                self.of_factors[first + 2 * part : first + 2 * part + 2] = a[own], own_b[own].mT


class _LastNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, own: _Pass) -> Tensor:
        native.finish(own.native.number, x, hidden := torch.empty_like(x))
        ctx.save_for_backward(x)
        ctx.own = own
        return hidden

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (x,), own = ctx.saved_tensors, ctx.own
        grad_x = torch.empty_like(x)
        native.finish_backward(own.native.number, x, grad.contiguous(), grad_x)
        return grad_x, None
