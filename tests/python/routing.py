"""Holds every row of a model's logits to a reference.

Where two experts nearly tie, BF16 and FP32 may choose differently, and that row and those that
attend to it then differ widely. So the reference is made to follow our choices, which it checks.
"""

from collections import defaultdict
from contextlib import contextmanager
from functools import wraps
from unittest import mock

import torch
from checkpoints import logits_of, some_ids
from mxfour.models._modules import ModelExperts
from mxfour.models._view import View
from support import same_bits, worst_row_error
from torch.overrides import TorchFunctionMode

EVERY_ROW = 0.02
NEAR_TIE = 0.1  # of the scores' standard deviation


@contextmanager
def recording(rows=1):
    """Gives a list that ends up with each routed layer's choices, over all calls on `rows` rows."""
    calls, choices, forward = defaultdict(list), [], ModelExperts.forward

    @wraps(forward)  # or the native model would take it for a user's own
    def noting(self, x, ids, *arguments, **options):
        if self.num_experts > 1:
            calls[self].append(ids.long().cpu().reshape(rows, -1, ids.shape[-1]))
        return forward(self, x, ids, *arguments, **options)

    with (
        mock.patch.object(View, "is_inside", return_value=False),
        mock.patch.object(ModelExperts, "forward", noting),
    ):
        yield choices
    choices += [torch.cat(each, 1).flatten(0, 1) for each in calls.values()]


class Following(TorchFunctionMode):
    """Answers each router's `topk` with the next of these choices."""

    def __init__(self, choices, near_tie=NEAR_TIE):
        super().__init__()
        self.left, self.near_tie = list(choices), near_tie

    def __torch_function__(self, function, _types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        is_choice = function in (torch.topk, torch.Tensor.topk) and self.left
        if not is_choice or result.indices.shape != self.left[0].shape:
            return result
        scores, ids = arguments[0], self.left.pop(0)
        chosen = scores.gather(-1, ids)
        assert (result.values.amin(-1) - chosen.amin(-1)).max() <= self.near_tie * scores.std()
        return torch.return_types.topk((chosen, ids))


def following(choices, stock, ids):
    with Following(choices) as mode:
        logits = logits_of(stock, ids)
    assert not mode.left
    return logits


def routed_logits(model, ids):
    """(the logits, the choices that led to them)"""
    with recording(len(ids)) as choices:
        logits = logits_of(model, ids)
    assert same_bits(logits, logits_of(model, ids))
    return logits, choices


def matches(model, stock, ids=None, bound=EVERY_ROW):
    ids = some_ids() if ids is None else ids
    logits, choices = routed_logits(model, ids)
    return worst_row_error(logits, following(choices, stock, ids)) < bound
