"""The table of expert-block cases, and the measures that the tests share."""

import os
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch
from mxfour.generated import ExpertWeights, random_normal, random_routing

RECIPES = ["gpt-oss", "deepseek-v4", "deepseek-v4.1", "deepseek-no-qdq", "silu"]
TOLERANCE = 1e-2


def seeded(seed=0, device="cpu"):
    return torch.Generator(device).manual_seed(seed)


def relative_error(actual, expected):
    actual, expected = actual.detach().double().cpu(), expected.detach().double().cpu()
    assert actual.shape == expected.shape
    return float((actual - expected).norm() / expected.norm())


def missing(what):
    """CI has all that the tests need but a GPU, so there a skip would hide a fault."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}")


def row_errors(actual, expected):
    actual, expected = actual.detach().double().cpu(), expected.detach().double().cpu()
    assert actual.shape == expected.shape
    return (actual - expected).norm(dim=-1) / expected.norm(dim=-1)


def worst_row_error(actual, expected):
    return float(row_errors(actual, expected).max())


def differ(a, b, by):
    """Whether most rows do."""
    return row_errors(a, b).median() > by


def same_bits(a, b):
    return a.shape == b.shape and torch.equal(
        *(
            t.detach().cpu().clone(memory_format=torch.contiguous_format).view(torch.uint8)
            for t in (a, b)
        )
    )


def with_gradients(function, x, ids, weights, grad, **options):
    """(output, gradient of x, gradient of the weights)"""
    x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
    out = function(x, ids, weights, **options)
    grads = torch.autograd.grad(out, (x, weights), grad.to(out), materialize_grads=True)
    return out.detach(), *grads


@dataclass
class Case:
    experts: int = 6
    hidden: int = 96
    intermediate: int = 160
    top_k: int = 2
    tokens: int = 37
    change: Callable | None = None  # edits x and ids in place

    def make(self, recipe, seed=0, device="cpu"):
        """(weights, (x, ids, routing weights, gradient of the output))"""
        generator = seeded(seed, device)
        block = ExpertWeights.random(
            self.experts, self.hidden, self.intermediate, recipe, generator
        )
        x, grad = (random_normal((self.tokens, self.hidden), generator) for _ in range(2))
        ids, weights = random_routing(self.tokens, self.experts, self.top_k, generator)
        if self.change:
            self.change(x, ids)
        return block, (x, ids, weights, grad)


CASES = {
    "one token": Case(tokens=1),
    "wide intermediate": Case(),
    "wide hidden": Case(hidden=416, intermediate=96),
    "square": Case(hidden=320, intermediate=320, top_k=4, tokens=12),
    "smallest": Case(experts=1, hidden=32, intermediate=32, top_k=1, tokens=9),
    "every expert": Case(experts=7, top_k=7),
    "many experts": Case(experts=2100, hidden=32, intermediate=32, top_k=3, tokens=60),
    "many tokens": Case(experts=3, hidden=288, intermediate=288, tokens=700),
    "a few rows each": Case(experts=12, hidden=288, intermediate=416),
    "long rows": Case(experts=2, hidden=2080, intermediate=1056, tokens=11),
    "widest top-k": Case(experts=50, hidden=224, intermediate=544, top_k=8, tokens=5),
    "outliers": Case(hidden=256, change=lambda x, ids: x[:, 5::50].mul_(30)),
    "clamped": Case(change=lambda x, ids: x.mul_(8)),
    "beyond fp16": Case(change=lambda x, ids: x[::3, 7].fill_(280576.0)),
    "empty experts": Case(experts=9, change=lambda x, ids: ids.copy_(ids % 2 * 6 + 1)),
    "one expert": Case(tokens=300, change=lambda x, ids: ids.fill_(4)),
    "other rank": Case(change=lambda x, ids: ids.masked_fill_(ids % 3 == 0, 6)),
}


def on(device, tensors):
    return [tensor.to(device) for tensor in tensors]
