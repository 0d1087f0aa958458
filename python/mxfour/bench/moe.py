"""The expert block beside its peers and its floor."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from mxfour.bench import peers
from mxfour.bench.peers.contender import Contender
from mxfour.bench.shapes import SHAPES, Shape
from mxfour.bench.timing import Ceilings, measure
from mxfour.generated import ExpertWeights, random_normal, random_routing
from mxfour.nn import Experts

OURS = "mxfour"
BACKWARD = "backward"

_COLD_BYTES = 1.5e9  # weights to rotate over, many times any GPU's L2
_CHECKED_ROWS = 8

Inputs = tuple[Tensor, Tensor, Tensor]


@dataclass
class Timing:
    microseconds: float
    error: float | None  # relative L2 against FP64, on sampled rows of the timed output
    variant: str = ""


@dataclass
class Row:
    shape: str
    tokens: int
    floor_microseconds: float
    timings: dict[str, Timing] = field(default_factory=dict)


def run(
    name: str,
    tokens: Sequence[int],
    device: torch.device,
    ceilings: Ceilings,
    *,
    skew: float,
    backward: bool,
    with_peers: bool,
) -> Iterator[Row]:
    shape = SHAPES[name]
    generator = torch.Generator(device).manual_seed(0)
    weights = ExpertWeights.random(
        shape.experts, shape.hidden, shape.intermediate, shape.recipe, generator
    )
    copies = (
        max(2, math.ceil(_COLD_BYTES / (shape.experts * _expert_bytes(shape))))
        if device.type == "cuda"
        else 1
    )
    blocks = [weights.module()]
    blocks += [copy.deepcopy(blocks[0]) for _ in range(copies - 1)]
    contenders = [Contender(OURS, "", lambda i, *inputs: partial(blocks[i], *inputs), weights)]
    contenders += peers.contenders(weights, copies, device) if with_peers else []

    for count in tokens:
        # Enough calls in a round to hide its launch, each with a routing of its own.
        calls = copies * max(
            1, min(16, (8192 if device.type == "cuda" else 32) // count) // copies * 2
        )
        inputs = [
            (
                random_normal((count, shape.hidden), generator),
                *random_routing(count, shape.experts, shape.top_k, generator, skew),
            )
            for _ in range(calls)
        ]
        used = sum(len(ids.unique()) for _, ids, _ in inputs) / calls
        operations = 6 * count * shape.top_k * shape.hidden * shape.intermediate
        row = Row(name, count, 1e6 * ceilings.floor(used * _expert_bytes(shape), operations))
        for contender in contenders:
            timing = _time_forward(contender, copies, inputs)
            if (
                contender.name not in row.timings
                or timing.microseconds < row.timings[contender.name].microseconds
            ):
                row.timings[contender.name] = timing
        if backward:
            row.timings[BACKWARD] = _time_backward(
                blocks, weights, inputs, random_normal((count, shape.hidden), generator)
            )
        yield row


def _expert_bytes(shape: Shape) -> float:
    return 3 * shape.hidden * shape.intermediate * 17 / 32


def _sample(*tensors: Tensor) -> list[Tensor]:
    rows = torch.linspace(0, len(tensors[0]) - 1, _CHECKED_ROWS).long().unique()
    return [tensor[rows].detach() for tensor in tensors]


def _error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.double() - expected).norm() / expected.norm())


def _time_forward(contender: Contender, copies: int, inputs: list[Inputs]) -> Timing:
    calls = [contender.bind(i % copies, *each) for i, each in enumerate(inputs)]
    seconds, out = measure(calls, inputs[0][0].device)
    out, x, ids, weights = _sample(out, *inputs[-1]) if contender.computes else (out, *inputs[-1])
    error = (
        _error(out, contender.computes.reference(x, ids, weights)) if contender.computes else None
    )
    return Timing(1e6 * seconds, error, contender.variant)


def _time_backward(
    blocks: list[Experts], weights: ExpertWeights, inputs: list[Inputs], grad: Tensor
) -> Timing:
    """Both gradients, as training needs them. The error is that of the input's."""

    def differentiate(out: Tensor, *leaves: Tensor) -> Tensor:
        return torch.autograd.grad(out, leaves, grad, retain_graph=True)[0]

    # A backward pass runs on the stream of its forward pass, so that is the one to capture.
    stream = torch.cuda.Stream() if grad.is_cuda else None
    if stream:
        torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        calls = []
        for i, (x, ids, scores) in enumerate(inputs):
            x, scores = x.detach().requires_grad_(), scores.detach().requires_grad_()
            calls.append(partial(differentiate, blocks[i % len(blocks)](x, ids, scores), x, scores))
        seconds, grad_x = measure(calls, grad.device, stream)

    grad_x, grad, x, ids, scores = _sample(grad_x, grad, *inputs[-1])
    x = x.double().requires_grad_()
    return Timing(
        1e6 * seconds, _error(grad_x, differentiate(weights.reference(x, ids, scores), x))
    )
