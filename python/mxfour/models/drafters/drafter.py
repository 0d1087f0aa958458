"""A block drafter as the native one."""

from typing import NamedTuple

import torch
from torch import Tensor

from mxfour._native import Owned, native, refusals, signed
from mxfour.kernels import forced_kernels
from mxfour.models._view import named
from mxfour.models._view_adapters import FIELDS, joined_factors
from mxfour.models.drafters.layout import DFLASH
from mxfour.models.drafters.network import Network


class Draft(NamedTuple):
    tokens: list[int]
    logits: Tensor  # FP32 [guesses, V], each after the guess before it
    evidence: list[int]  # the confidence in eighths, or without that head the place


class BlockDrafter:
    """From `mxfour.load_drafter`. `taps` are the target's layers whose inputs it reads."""

    @torch.no_grad()
    def __init__(self, network: Network) -> None:
        layout, (embedding, head, self._scale) = network.layout, network.ends
        self.layout, self.taps, self.device = layout, layout.taps, network.device
        tensors = network.native_tensors() | {"embedding": embedding, "head": head}
        if layout.markov_rank:
            tables = (network.loose[name].bfloat16() for name in network.markov)
            tensors |= zip(("markov", "markov.logits"), tables, strict=True)
        if layout.confidence_inputs:
            weights = head.new_zeros(head.shape[1] + layout.markov_rank + 1, dtype=torch.float32)
            weights[: layout.confidence_inputs] = network.loose[f"{network.confidence}.weight"][0]
            weights[-1:] = network.loose.get(f"{network.confidence}.bias", 0)
            tensors["confidence"] = weights
        layers, adapter = Owned(native.new_layers()), _adapter_of(network)
        self._kept = tensors, network.add_native_layers(layers)
        block = layout.rows, layout.mask, layout.kind != DFLASH, layout.taps, self._scale
        with refusals():
            number = native.new_drafter(
                layout.settings, layers.number, *named(tensors), *block, adapter.number
            )
        self.native = Owned(number)

    def draft(
        self,
        states: Tensor,
        anchor: int,
        *,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int = 0,
    ) -> Draft:
        """What follows the token `anchor`. `states` [T, taps, H] are of all positions before it."""
        config = self.layout.config
        if states.shape[1:] != (shape := (len(self.taps), config.hidden_size)):
            raise ValueError(
                f"states must have shape [T, {shape[0]}, {shape[1]}], got {list(states.shape)}"
            )
        tapped = states.to(self.device, torch.bfloat16).flatten(1).contiguous()
        logits, guesses = self.outputs()
        text, sampling = (
            (anchor, len(states), len(states)),
            (temperature, top_k, top_p, signed(seed)),
        )
        with refusals():
            plan = Owned(native.plan_draft(self.native.number, tapped, *text, *sampling))
        native.draft(plan.number, tapped, forced_kernels(self.device), logits, guesses)
        tokens, evidence = guesses.T.tolist()
        return Draft(tokens, logits * self._scale, evidence)

    def outputs(self) -> tuple[Tensor, Tensor]:
        """Room for one draft's logits and guesses."""
        shape = self.layout.guesses, self.layout.config.vocab_size
        logits = torch.empty(shape, dtype=torch.float32, device=self.device)
        return logits, logits.new_empty((len(logits), 2), dtype=torch.int32)


def _adapter_of(network: Network) -> Owned:
    places, factors = [], list[Tensor]()
    for index, sites in enumerate(network.native_factors()):
        for field, site in enumerate(sites):
            if any(loras := [m.lora and (m.lora[0][None], m.lora[1][None]) for m in site]):
                places.append(FIELDS * index + field)
                factors += joined_factors(loras, [m.dense for m in site], network.device, False)
    return Owned(native.new_adapter(network.config.num_hidden_layers, places, factors)[0])
