"""DSpark's loss, and how often drafts hold, for texts with their target's states."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mxfour._native import SCORED_A_ROW, native
from mxfour.models.drafters.network import Ends, Network
from mxfour.ops._exact import product
from mxfour.ops._head import chunk_rows

SHARES = {"dspark": (0.1, 0.9), "cross-entropy": (1.0, 0.0)}  # with that of sum |p - q|
_FADING = 4  # places in which a guess's weight falls by e


class Blocks(NamedTuple):
    """Texts that are padded to one length, and some anchors in each."""

    tokens: Tensor  # [N, T]
    lengths: Tensor  # [N]
    taps: Tensor  # [N, T, taps H]
    hidden: Tensor  # [N, T, H], after the target's last norm
    anchors: Tensor  # [N, A]. One at a text's last token has nothing to guess


class _Guesses:
    """A row for each guess, whose Markov head is fed the true tokens."""

    def __init__(self, network: Network, blocks: Blocks) -> None:
        tokens, lengths, taps, _, anchors = blocks
        self.ends, self.places = network.ends, torch.arange(network.layout.guesses).to(anchors)
        self.positions = anchors[..., None] + self.places  # of the target's logits for it
        self.exists = self.positions + 1 < lengths[:, None, None]
        texts = torch.arange(len(tokens), device=tokens.device)[:, None, None]
        self.at = texts, self.positions.clamp(max=tokens.shape[1] - 2)
        self.wanted = tokens[texts, self.at[1] + 1].flatten()
        self.rows = network(taps, tokens, anchors)
        self.previous, self.table = network.after(tokens[self.at])
        self.inputs = torch.cat([self.rows.normed, self.previous], -1).flatten(0, 2)


def _chunks(count: int, head: Tensor) -> Iterator[slice]:
    step = chunk_rows(len(head), head.device)
    return (slice(first, first + step) for first in range(0, count, step))


def _both(head: Tensor, table: Tensor) -> Tensor:
    return torch.cat([head, table.bfloat16()], 1) if table.numel() else head


def _logits(rows: Tensor, weight: Tensor, scale: float) -> Tensor:
    logits = product(rows, weight.mT)
    return logits if scale == 1 else logits.mul_(scale)


def loss_of(network: Network, blocks: Blocks, target: Ends, kind: str = "dspark") -> Tensor:
    own = _Guesses(network, blocks)
    weights = own.exists * (-own.places / _FADING).exp()
    weights = (weights / weights.sum()).flatten()
    given = own.wanted, weights, blocks.hidden[own.at].flatten(0, 2), own.ends, target, SHARES[kind]
    loss, distances = _Distances.apply(own.inputs, own.table, *given)
    if network.layout.confidence_inputs:
        logits = network.confidence_logits(own.rows.for_confidence, own.previous).flatten()
        loss = loss + torch.nn.functional.binary_cross_entropy_with_logits(
            logits, (1 - distances / 2).clamp(0, 1), weights, reduction="sum"
        )
    total: Tensor = loss
    return total


class _Distances(torch.autograd.Function):
    """The weighted sum of both terms, and each row's sum |p - q|. The forward pass works out the
    gradients while it has a chunk's logits."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        table: Tensor,
        wanted: Tensor,
        weights: Tensor,
        hidden: Tensor,
        ends: Ends,
        target: Ends,
        shares: tuple[float, float],
    ) -> tuple[Tensor, Tensor]:
        both, (of_surprise, of_distance) = _both(ends.head, table), shares
        surprises, distances = torch.empty_like(weights), torch.empty_like(weights)
        grad_inputs, grad_table = torch.empty_like(inputs), table.new_zeros(table.shape).float()
        for rows in _chunks(len(inputs), both):
            q = _logits(inputs[rows], both, ends.logit_scale).softmax(1)
            gaps = _logits(hidden[rows], target.head, target.logit_scale).softmax(1).sub_(q)
            chosen = q.gather(1, wanted[rows, None])
            surprises[rows] = -chosen[:, 0].clamp(min=torch.finfo(q.dtype).tiny).log()
            distances[rows] = torch.linalg.vector_norm(gaps, 1, 1)
            if not ctx.needs_input_grad[0]:
                continue
            # Through the softmax, with s = sign(p - q), sum |p - q| has the slope q (s . q - s).
            signed = gaps.sign_().mul_(q)
            q.mul_(signed.sum(1, keepdim=True).mul_(of_distance).add_(of_surprise))
            q.scatter_(1, wanted[rows, None], q.gather(1, wanted[rows, None]) - of_surprise)
            slopes = torch.sub(q, signed, alpha=of_distance, out=inputs.new_empty(q.shape))
            factors = weights[rows, None] * ends.logit_scale
            grad_inputs[rows] = product(slopes, both) * factors
            if table.numel():
                previous = inputs[rows, -table.shape[1] :] * factors
                grad_table += product(slopes.mT, previous.bfloat16())
        ctx.save_for_backward(grad_inputs, grad_table)
        ctx.mark_non_differentiable(distances)
        return (weights * (of_surprise * surprises + of_distance * distances)).sum(), distances

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, _unused: Tensor) -> tuple[Tensor | None, ...]:
        return *(each * grad for each in ctx.saved_tensors), *[None] * 6


@torch.no_grad()
def guesses_that_hold(
    network: Network, blocks: Blocks, seeds: Sequence[int], sampling: tuple[float, int, float]
) -> Tensor:
    """For each anchor: how many in a row the drafter draws as the target did, with its noise."""
    own = _Guesses(network, blocks)
    both, positions = _both(own.ends.head, own.table), own.positions.flatten().tolist()
    row_seeds = [seed for seed in seeds for _ in range(own.positions[0].numel())]
    scored = own.wanted.new_empty((len(positions), SCORED_A_ROW, 2), dtype=torch.int32)
    for rows in _chunks(len(positions), both):
        logits = _logits(own.inputs[rows], both, own.ends.logit_scale)
        for first in range(0, len(logits), 2**15):  # within the sampler's limit
            part = slice(rows.start + first, min(rows.start + first + 2**15, rows.stop))
            noise = row_seeds[part], positions[part]
            native.sample(logits[first : first + 2**15], *sampling, 0.0, *noise, scored[part])
    holds = (scored[:, 0, 0] == own.wanted).view_as(own.exists) & own.exists
    return holds.cumprod(-1).sum(-1)
