"""The hidden states from which a drafter works."""

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from mxfour._native import native
from mxfour.kernels import forced_kernels
from mxfour.models._view import View
from mxfour.models._view_adapters import active_adapter, copy_of_active, lending_experts


class Tapper:
    """For a model that does not change, with its active adapter."""

    def __init__(self, view: View, taps: Sequence[int]) -> None:
        active_adapter(view.parts)
        self.view, self.taps = view, list(taps)
        self.model, self.adapter = view.build(), copy_of_active(view)

    def __call__(self, texts: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
        """For all their tokens: the taps side by side, and the state after the last norm."""
        view, width = self.view, self.view.embedding.shape[1]
        tokens = torch.tensor([*chain(*texts)], dtype=torch.int32, device="cpu")
        tapped, hidden = (
            view.embedding.new_empty((len(tokens), n * width)) for n in (len(self.taps), 1)
        )
        numbers, none = (self.model.number, self.adapter.native.number), hidden[0, :0].byte()
        with lending_experts(view, {self.adapter.id: self.adapter}):
            native.forward(
                *numbers,
                tokens,
                [*map(len, texts)],
                0,
                none,
                none,
                forced_kernels(view.device),
                hidden,
                self.taps,
                tapped,
            )
        return tapped, hidden
