"""A model with adapters and its optimiser: one update at a time, whole or not at all."""

import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from mxfour._ranks import Ranks
from mxfour.models._adapter import load_adapter
from mxfour.models._head import log_probs, select
from mxfour.models._keeping import Plan
from mxfour.models._lora import add_lora
from mxfour.models._origin import origin_of
from mxfour.models._sharded import sharded
from mxfour.models._sharded_factors import Factor, factors
from mxfour.models._training import Passes
from mxfour.train._batches import Batch, derive_seed
from mxfour.train.settings import Settings

_MOMENTS = ("exp_avg", "exp_avg_sq")


def enable_checkpointing(model: Any) -> None:
    """transformers has renamed the method, and will drop its old name."""
    enable = getattr(model, "activation_checkpointing_enable", None)
    (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})


class Learner:
    """`check` is called between ops, and abandons a step by raising. All `ranks` are given all
    batches, and each works on its own. The adapter is new, unless there is one to `start` from."""

    def __init__(
        self,
        model: Any,
        settings: Settings,
        check: Callable[[], None] = lambda: None,
        ranks: Ranks | None = None,
        plan: Plan | None = None,
        start: Path | None = None,
    ) -> None:
        self.settings, self.check, self.device = settings, check, model.device
        self.ranks = ranks or Ranks(alone=True)
        self.sharded = sharded(model)
        for experts in self.sharded:
            experts.has_own_tokens = True
        torch.manual_seed(settings.seed)
        if start is None:
            self.model = add_lora(
                model,
                settings.rank,
                settings.targets,
                alpha=settings.alpha,
                expert_rank=settings.chosen_expert_rank,
            )
        else:  # whose base the caller has checked
            self.model = load_adapter(model, start, trainable=True, any_base=True)
            self.model.peft_config["default"].base_model_name_or_path = model.name_or_path
            self.model.peft_config["default"].revision = origin_of(model).revision
        self.model.train()
        model.base_model.mxfour_passes = self.passes = Passes(plan, check, stays=True)
        if settings.checkpointing is not False:
            enable_checkpointing(model)
        # With or without checkpointing, the first layer then takes the same path as the others.
        model.enable_input_require_grads()
        self.parameters = {n: p for n, p in self.model.named_parameters() if p.requires_grad}
        self.factors = dict(factors(model))  # of which other ranks have the rest
        self.optimizer = torch.optim.AdamW(
            self.parameters.values(), weight_decay=settings.weight_decay, fused=True
        )
        for parameter in self.parameters.values():
            parameter.grad = torch.zeros_like(parameter)
            moments = {name: torch.zeros_like(parameter) for name in _MOMENTS}
            self.optimizer.state[parameter] = {"step": parameter.new_zeros(()), **moments}

    def step(self, number: int, batches: list[Batch], rate: float) -> tuple[float, float]:
        """Returns the mean loss over all the batches' targets, and the gradient's norm."""
        own = self._own(batches)
        if not self.model.training:
            self.model.train()
        self.optimizer.zero_grad(set_to_none=False)
        weight = 1 / sum(len(batch.places) for batch in batches)
        total = torch.zeros((), device=self.device)
        for index, batch in own.items():
            self.check()
            torch.manual_seed(derive_seed(self.settings.seed, "dropout", number, index))
            part = self._summed_loss(batch) * weight
            part.backward()
            total += part.detach()
        norm, loss = self._gather_gradients(), float(self.ranks.sum(total))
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
        batches = list(batches)
        losses = map(self._summed_loss, self._own(batches).values())
        total = torch.tensor(sum(map(float, losses)), dtype=torch.float64, device="cpu")
        return float(self.ranks.sum(total)) / sum(len(batch.places) for batch in batches)

    def tensors(self) -> dict[str, Tensor]:
        """All that changes in training, but for the count of steps. On rank 0 they are whole."""
        return {name: factor.gather(own) if factor else own for name, own, factor in self._state()}

    def restore(self, tensors: dict[str, Tensor], steps: int) -> None:
        known = {name: (own, factor) for name, own, factor in self._state()}
        shapes = {name: f.whole_shape(own) if f else own.shape for name, (own, f) in known.items()}
        for name in sorted(known.keys() | tensors.keys()):
            if name not in tensors or shapes.get(name) != tensors[name].shape:
                raise ValueError(f"the saved state and the model do not agree on {name}")
            own, factor = known[name]
            own.copy_(factor.own_part(tensors[name]) if factor else tensors[name])
        for state in self.optimizer.state.values():
            state["step"].fill_(steps)

    def _state(self) -> Iterator[tuple[str, Tensor, Factor | None]]:
        for name, parameter in self.parameters.items():
            moments = {each: self.optimizer.state[parameter][each] for each in _MOMENTS}
            for kind, tensor in ({"adapter": parameter.detach()} | moments).items():
                yield f"{kind}/{name}", tensor, self.factors.get(parameter)

    def _own(self, batches: list[Batch]) -> dict[int, Batch]:
        """By their places. A rank that holds experts must take part in the others' passes too."""
        count = len(batches) + (-len(batches) % self.ranks.size if self.sharded else 0)
        return {
            index: batches[index] if index < len(batches) else Batch.idle()
            for index in range(self.ranks.rank, count, self.ranks.size)
        }

    def _gather_gradients(self) -> float:
        """Sums those that all ranks have, clips all by their norm, and gives that."""
        apart = [p.grad for p in self.parameters.values() if p in self.factors]
        common = [self.ranks.sum(p.grad) for p in self.parameters.values() if p not in self.factors]
        norm = get_total_norm(common).to(self.device)
        if apart:
            norm = norm.hypot(self.ranks.sum(get_total_norm(apart).to(self.device).square()).sqrt())
        clip_grads_with_norm_(
            self.parameters.values(), self.settings.max_grad_norm or math.inf, norm
        )
        return float(norm)

    def _summed_loss(self, batch: Batch) -> Tensor:
        batch = batch.to(self.device)
        output = self.model(input_ids=batch.ids, position_ids=batch.positions, use_cache=False)
        return -log_probs(select(output.logits, batch.places), batch.targets, self.check).sum()
