"""A drafter and its optimiser, on a store's texts."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import chain

import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_

from mxfour.drafting._loss import Blocks, guesses_that_hold, loss_of
from mxfour.drafting._store import Text
from mxfour.drafting.settings import DraftSettings
from mxfour.models.drafters.network import Ends, Network

States = Callable[[Sequence[int]], tuple[Tensor, Tensor]]  # as Store.states

_MOMENTS = ("exp_avg", "exp_avg_sq")


class Texts:
    """By their numbers in a store."""

    def __init__(self, texts: Sequence[Text], states: States, device: torch.device) -> None:
        self.all, self.states, self.device = texts, states, device

    def blocks(self, numbers: Sequence[int], anchors: Sequence[Sequence[int]]) -> Blocks:
        texts, most = [self.all[each] for each in numbers], max(map(len, anchors))
        lengths = torch.tensor([len(text.tokens) for text in texts], device="cpu")
        filled = [
            [*own, *[len(text.tokens) - 1] * (most - len(own))]
            for own, text in zip(anchors, texts, strict=True)
        ]
        # A text is padded with its last token, which no anchor sees.
        rows = torch.arange(int(lengths.max()), device="cpu").minimum(lengths[:, None] - 1)
        rows = (rows + (lengths.cumsum(0) - lengths)[:, None]).to(self.device)
        tokens = lengths.new_tensor([*chain(*(text.tokens for text in texts))])
        tokens, taps, hidden = (t.to(self.device)[rows] for t in (tokens, *self.states(numbers)))
        return Blocks(tokens, lengths.to(self.device), taps, hidden, tokens.new_tensor(filled))

    def anchors_of(self, number: int) -> range:
        """The tokens of a reply that another follows."""
        return range(self.all[number].prompt_length, len(self.all[number].tokens) - 1)


class Learner:
    def __init__(
        self, network: Network, parameters: dict[str, Tensor], target: Ends, settings: DraftSettings
    ) -> None:
        self.network, self.parameters = network, parameters
        self.target, self.settings = target, settings
        self.optimizer = torch.optim.AdamW(
            [each.requires_grad_() for each in parameters.values()],
            betas=(0.9, 0.95),
            weight_decay=settings.weight_decay,
            fused=True,
        )
        for parameter in parameters.values():
            moments = {name: torch.zeros_like(parameter) for name in _MOMENTS}
            self.optimizer.state[parameter] = {"step": parameter.new_zeros(()), **moments}

    def step(self, blocks: Blocks, rate: float) -> tuple[float, float]:
        """Whole or not at all. Returns the loss and the gradient's norm."""
        self.optimizer.zero_grad()
        total = loss_of(self.network, blocks, self.target, self.settings.loss)
        total.backward()
        most = self.settings.max_grad_norm or math.inf
        norm, loss = float(clip_grad_norm_(self.parameters.values(), most)), float(total.detach())
        if not math.isfinite(loss + norm):
            raise FloatingPointError(
                f"a step has a loss of {loss} and a gradient norm of {norm}, and was not applied; "
                "try a lower --learning-rate"
            )
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.step()
        return loss, norm

    def tokens_a_round(
        self, texts: Texts, numbers: Sequence[int], sampling: tuple[float, int, float]
    ) -> float:
        """As the engine would go through these replies if it checked every guess."""
        tokens = rounds = 0
        most = self.settings.batch_size * self.settings.anchors  # blocks at a time
        step = max(1, most // max(len(texts.anchors_of(each)) for each in numbers))
        for first in range(0, len(numbers), step):
            own = numbers[first : first + step]
            anchors = [texts.anchors_of(each) for each in own]
            blocks, seeds = texts.blocks(own, anchors), [texts.all[each].seed for each in own]
            parts = (blocks._replace(anchors=each) for each in blocks.anchors.split(most, 1))
            held = torch.cat(
                [guesses_that_hold(self.network, p, seeds, sampling) for p in parts], 1
            )
            for counts, length in zip(held.tolist(), map(len, anchors), strict=True):
                at = 0
                while at < length:
                    at, rounds = at + counts[at] + 1, rounds + 1
                tokens += length
        return tokens / rounds

    def tensors(self) -> dict[str, Tensor]:
        """All that changes in training, but for the count of steps."""
        return dict(self._state())

    def restore(self, tensors: dict[str, Tensor], steps: int) -> None:
        own = self.tensors()
        for name in sorted(own.keys() | tensors.keys()):
            if name not in own or name not in tensors or own[name].shape != tensors[name].shape:
                raise ValueError(f"the saved state and the drafter do not agree on {name}")
            own[name].copy_(tensors[name])
        for state in self.optimizer.state.values():
            state["step"].fill_(steps)

    def _state(self) -> Iterator[tuple[str, Tensor]]:
        for name, parameter in self.parameters.items():
            yield f"drafter/{name}", parameter.detach()
            for moment in _MOMENTS:
                yield f"{moment}/{name}", self.optimizer.state[parameter][moment]
