"""A model with adapters and its optimiser: one update at a time, whole or not at all."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from mxfour.models._head import log_probs, select
from mxfour.models._lora import add_lora
from mxfour.train._batches import Batch, derive_seed
from mxfour.train._graphs import Graphs, can_capture
from mxfour.train.settings import Settings

_MOMENTS = ("exp_avg", "exp_avg_sq")


class Learner:
    """`check` is called between ops, and abandons a step by raising."""

    def __init__(
        self, model: Any, settings: Settings, check: Callable[[], None] = lambda: None
    ) -> None:
        self.settings, self.check, self.device = settings, check, model.device
        torch.manual_seed(settings.seed)
        self.model = add_lora(
            model,
            settings.rank,
            settings.targets,
            alpha=settings.alpha,
            expert_rank=settings.experts_rank,
        )
        self.graphs = Graphs(self.device) if can_capture(model) else None
        if settings.checkpointing:
            options = {"use_reentrant": False, "preserve_rng_state": self.graphs is None}
            model.gradient_checkpointing_enable(options)
        # With or without checkpointing, the first layer then takes the same path as the others.
        model.enable_input_require_grads()
        self.parameters = {n: p for n, p in self.model.named_parameters() if p.requires_grad}
        self.optimizer = torch.optim.AdamW(
            self.parameters.values(), weight_decay=settings.weight_decay, fused=True
        )
        for parameter in self.parameters.values():
            parameter.grad = torch.zeros_like(parameter)
            moments = {name: torch.zeros_like(parameter) for name in _MOMENTS}
            self.optimizer.state[parameter] = {"step": parameter.new_zeros(()), **moments}

    def step(self, number: int, batches: list[Batch], rate: float) -> tuple[float, float]:
        """Returns the mean loss over all the batches' targets, and the gradient's norm."""
        torch.manual_seed(derive_seed(self.settings.seed, "step", number))  # for any dropout
        self.model.train()
        if self.graphs:
            for batch in batches:
                self.graphs.prepare(batch, self._differentiate)
        self.optimizer.zero_grad(set_to_none=False)
        weight = 1 / sum(len(batch.places) for batch in batches)
        parts = []
        for batch in batches:
            self.check()
            part = self.graphs.replay(batch, weight) if self.graphs else None
            parts.append(
                self._differentiate(batch.to(self.device), weight) if part is None else part
            )
        limit = self.settings.max_grad_norm or math.inf
        norm = float(torch.nn.utils.clip_grad_norm_(self.parameters.values(), limit))
        loss = float(torch.stack(parts).sum())
        if not math.isfinite(loss + norm):
            raise FloatingPointError(
                f"step {number} has a loss of {loss} and a gradient norm of {norm}, and was not "
                "applied; try a lower --learning-rate"
            )
        self.check()
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.step()
        return loss, norm

    @torch.no_grad()
    def evaluate(self, batches: Iterable[Batch]) -> float:
        self.model.eval()
        sums = [
            (float(self._summed_loss(batch.to(self.device))), len(batch.places))
            for batch in batches
        ]
        return sum(loss for loss, _ in sums) / sum(targets for _, targets in sums)

    def tensors(self) -> dict[str, Tensor]:
        """All that changes in training, but for the count of steps."""
        found = {}
        for name, parameter in self.parameters.items():
            found[f"adapter/{name}"] = parameter.detach()
            found |= {f"{each}/{name}": self.optimizer.state[parameter][each] for each in _MOMENTS}
        return found

    def restore(self, tensors: dict[str, Tensor], steps: int) -> None:
        own = self.tensors()
        for name in sorted(own.keys() | tensors.keys()):
            if name not in own or name not in tensors or own[name].shape != tensors[name].shape:
                raise ValueError(f"the saved state and the model do not agree on {name}")
            own[name].copy_(tensors[name])
        for state in self.optimizer.state.values():
            state["step"].fill_(steps)

    def _differentiate(self, batch: Batch, weight: Tensor | float) -> Tensor:
        loss = self._summed_loss(batch) * weight
        loss.backward()
        return loss.detach()

    def _summed_loss(self, batch: Batch) -> Tensor:
        output = self.model(input_ids=batch.ids, position_ids=batch.positions, use_cache=False)
        return -log_probs(select(output.logits, batch.places), batch.targets, self.check).sum()
