"""A drafter's weights under their published names, and its pass for training."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxfour._native import Owned, native, refusals
from mxfour.models._view import View
from mxfour.models.deepseek_v4.loading import Source
from mxfour.models.drafters.layout import Layout
from mxfour.nn import DenseLinear
from mxfour.ops._lora import Lora


class Ends(NamedTuple):
    """The embedding and the head that a drafter shares with its target."""

    embedding: Tensor
    head: Tensor
    logit_scale: float = 1.0

    @classmethod
    def of(cls, view: View) -> "Ends":
        return cls(view.embedding, view.ends["head"], 1 / getattr(view.config, "logits_scaling", 1))


@dataclass(eq=False)
class Frozen:
    """A given drafter's matrix. Its adapter's scale is 1."""

    dense: DenseLinear
    lora: Lora | None = None

    def __call__(self, x: Tensor) -> Tensor:
        return self.dense(x, lora=self.lora)

    def merged(self) -> tuple[Tensor, Tensor | None]:
        """Its weight and its bias in BF16."""
        weight, bias = self.dense.dequantize(), self.dense.bias
        weight = weight if self.lora is None else weight.addmm(self.lora[1], self.lora[0])
        return weight.bfloat16(), None if bias is None else bias.bfloat16()


@dataclass(eq=False)
class Trained:
    """A new drafter's matrix. It is learnt in `units` of its inputs."""

    weight: Tensor
    units: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        dtype = x.dtype if x.is_cuda else torch.float32  # most CPUs multiply that faster
        return torch.nn.functional.linear(x.to(dtype), self._whole().to(dtype)).to(x.dtype)

    def merged(self) -> tuple[Tensor, Tensor | None]:
        return self._whole().bfloat16(), None

    def _whole(self) -> Tensor:
        return self.weight if self.units is None else self.weight / self.units


class Rows(NamedTuple):
    """Those that guess, [N, A, guesses, H]."""

    normed: Tensor
    for_confidence: Tensor


class Network(ABC):
    """`matrices` are named without ".weight". `loose` has all else but the experts, in FP32."""

    markov: tuple[str, str]  # the names of its two tables
    confidence: str

    def __init__(self, layout: Layout, source: Source, ends: Ends) -> None:
        self.layout, self.config, self.ends = layout, layout.config, ends
        self.device = ends.head.device
        self.matrices: dict[str, Frozen | Trained] = {}
        self.loose: dict[str, Tensor] = {}
        self.adaptable: list[str] = []
        with refusals():
            self.amplitude, *frequencies = native.rotation(layout.settings)
        self.frequencies = torch.tensor(frequencies, dtype=torch.float32, device=self.device)
        self._read(source)
        for name in self.markov if layout.markov_rank else ():
            self._read_loose(source, name, self.config.vocab_size, layout.markov_rank)
        if layout.confidence_inputs:
            self._read_loose(source, f"{self.confidence}.weight", 1, layout.confidence_inputs)
        if layout.confidence_inputs and not layout.is_deepseek:
            self._read_loose(source, f"{self.confidence}.bias", 1)

    @abstractmethod
    def _read(self, source: Source) -> None: ...

    @abstractmethod
    def _layers(self, x: Tensor, taps: Tensor, anchors: Tensor, positions: Tensor) -> Rows: ...

    @abstractmethod
    def add_native_layers(self, layers: Owned) -> list[Any]:
        """Returns what must outlive them."""

    @abstractmethod
    def native_tensors(self) -> dict[str, Tensor]:
        """Those of the context and of the last norm."""

    def native_factors(self) -> list[list[Sequence[Frozen]]]:
        """For each layer, the matrices at each site whose adapters the native layers apply."""
        return []

    def __call__(self, taps: Tensor, tokens: Tensor, anchors: Tensor) -> Rows:
        """For texts `tokens` [N, T] with their `taps` [N, T, taps H], at `anchors` [N, A]."""
        layout = self.layout
        ids = tokens.new_full((*anchors.shape, layout.rows), layout.mask)
        ids[..., 0] = tokens.gather(1, anchors)
        positions = anchors[..., None] + torch.arange(layout.rows, device=self.device)
        rows = self._layers(self.ends.embedding[ids], taps, anchors, positions)
        return Rows(*(each[:, :, -layout.guesses :] for each in rows))

    def after(self, previous: Tensor) -> tuple[Tensor, Tensor]:
        """The Markov head's rows for these tokens, and what multiplies them. Both may be empty."""
        if not self.layout.markov_rank:
            head = self.ends.head
            return head.new_empty((*previous.shape, 0)), head[:, :0]
        return self.loose[self.markov[0]][previous].bfloat16(), self.loose[self.markov[1]]

    def confidence_logits(self, rows: Tensor, previous: Tensor) -> Tensor:
        weights = self.loose[f"{self.confidence}.weight"][0]
        inputs = torch.cat([rows, previous], -1)[..., : len(weights)]
        return (inputs * weights).sum(-1) + self.loose.get(f"{self.confidence}.bias", 0)

    def heads(self) -> dict[str, Tensor]:
        """The Markov and confidence heads' tensors, which are trained whole."""
        return {
            n: t for n, t in self.loose.items() if n.startswith((*self.markov, self.confidence))
        }

    def add_lora(self, rank: int, generator: torch.Generator) -> None:
        for matrix in self._frozen().values():
            rows, columns = matrix.dense.weight.shape
            a = torch.randn((rank, columns), generator=generator, device=generator.device)
            a = a.to(self.device) / math.sqrt(3 * columns)
            matrix.lora = a, a.new_zeros((rows, rank))

    def adapter(self) -> dict[str, Tensor]:
        """All that LoRA trains."""
        return self.heads() | {
            f"{name}.lora_{side}.weight": factor
            for name, matrix in self._frozen().items()
            for side, factor in zip("AB", matrix.lora or (), strict=False)
        }

    def _frozen(self) -> dict[str, Frozen]:
        return {n: m for n in self.adaptable if isinstance(m := self.matrices[n], Frozen)}

    def _read_loose(self, source: Source, name: str, *shape: int) -> None:
        self.loose[name] = source.read(name, shape, torch.float32).to(self.device)
