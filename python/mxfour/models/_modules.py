"""What takes the place of a model's own modules, and looks enough like them for PEFT to adapt."""

from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor

from mxfour.models._peft_layers import absent_weight, adopt_wrappers, factors_of
from mxfour.nn import DenseLinear, Experts
from mxfour.ops._lora import Lora, join_gate_and_up


def install(model: torch.nn.Module, name: str, module: torch.nn.Module) -> None:
    """Puts one of these modules in its place."""
    model.set_submodule(name, module)
    if isinstance(module, RoutedExperts):  # PEFT may wrap it at any time, and tells nobody
        model.get_submodule(name.rpartition(".")[0]).register_forward_pre_hook(adopt_wrappers)


class ModelExperts(Experts):
    """Returns the type and device it is given: PEFT's helpers and autocast leave some activations
    FP32, and the experts may live apart from the rest of the model."""

    is_pinned = False  # to its device, whatever happens to the model

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        addend: Tensor | None = None,
        **loras: Lora | None,
    ) -> Tensor:
        here = self.device
        moved: dict[str, Any] = {
            name: (lora[0].to(here), lora[1].to(here)) for name, lora in loras.items() if lora
        }
        moved["addend"] = None if addend is None else addend.to(here, torch.bfloat16)
        rows = x.to(here, torch.bfloat16)
        return super().forward(rows, ids.to(here), weights.to(here), **moved).to(x)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return self if self.is_pinned else super()._apply(fn, recurse)


class RoutedExperts(ModelExperts):
    """transformers' standard experts. PEFT's `target_parameters` finds their usual two names."""

    @property
    def is_transposed(self) -> bool:
        """gpt-oss alone stores [E, K, N], and has gate and up alternate."""
        return self.recipe == "gpt-oss"

    @property
    def all_experts(self) -> int:
        """With those on other ranks."""
        return self.num_experts

    @property
    def gate_up_proj(self) -> torch.nn.Parameter:
        return self._absent(2 * self.intermediate_size, self.hidden_size)

    @property
    def down_proj(self) -> torch.nn.Parameter:
        return self._absent(self.hidden_size, self.intermediate_size)

    @property
    def qweight(self) -> Tensor:
        """PEFT puts adapters on this tensor's device."""
        return self.gate_up

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, torch.nn.Parameter]]:
        """PEFT asks each module for its own. Optimisers and state dicts never come this way."""
        for name in () if recurse else ("gate_up_proj", "down_proj"):
            yield f"{prefix}.{name}" if prefix else name, getattr(self, name)

    def _absent(self, rows: int, columns: int) -> torch.nn.Parameter:
        sides = (columns, rows) if self.is_transposed else (rows, columns)
        return absent_weight((self.all_experts, *sides), self.qweight.device)


class GatedMlp(torch.nn.Module):
    """A dense gated MLP, as a single expert that takes every token."""

    def __init__(self, expert: ModelExperts) -> None:
        super().__init__()
        self.expert = expert
        hidden, intermediate = expert.hidden_size, expert.intermediate_size
        self.gate_proj = _Projection(expert, hidden, intermediate)
        self.up_proj = _Projection(expert, hidden, intermediate)
        self.down_proj = _Projection(expert, intermediate, hidden)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        ids = rows.new_zeros((rows.shape[0], 1), dtype=torch.int32)
        weights = torch.ones_like(ids, dtype=torch.float32)
        return self.expert(rows, ids, weights, **self.loras()).view(x.shape)

    def loras(self) -> dict[str, Lora | None]:
        """PEFT's active adapters, as the expert's keywords."""
        gate, up, down = map(factors_of, (self.gate_proj, self.up_proj, self.down_proj))
        return {"gate_up_lora": join_gate_and_up(gate, up), "down_lora": down}


class FrozenLinear(torch.nn.Linear):
    """A `DenseLinear` that PEFT takes for a linear layer. Its groups count as one tall matrix."""

    def __init__(self, dense: DenseLinear, out_dtype: torch.dtype | None = None) -> None:
        torch.nn.Module.__init__(self)
        self.dense, self.out_dtype = dense, out_dtype
        self.in_features, self.out_features = dense.in_features, dense.weight[..., 0].numel()
        self.register_parameter("bias", None)

    @property
    def weight(self) -> torch.nn.Parameter:  # type: ignore[override]
        return absent_weight((self.out_features, self.in_features), self.dense.weight.device)

    def forward(self, input: Tensor, lora: Lora | None = None) -> Tensor:
        """`lora` comes as from `factors_of`."""
        if lora is not None:
            shape = self.dense.weight.shape[:-1]
            lora = lora[0][0].expand(*shape[:-1], -1, -1), lora[1][0].unflatten(0, shape)
        return self.dense(input.bfloat16(), lora=lora, out_dtype=self.out_dtype)


class _Projection(torch.nn.Linear):
    """Holds a projection's name, so that PEFT has somewhere to put its adapter. It never runs."""

    def __init__(self, expert: ModelExperts, inputs: int, outputs: int) -> None:
        torch.nn.Module.__init__(self)
        self.in_features, self.out_features = inputs, outputs
        self.owner = (expert,)  # in a tuple, or it would become a child
        self.register_parameter("bias", None)

    @property
    def weight(self) -> torch.nn.Parameter:  # type: ignore[override]
        return absent_weight((self.out_features, self.in_features), self.owner[0].device)

    def forward(self, input: Tensor) -> Tensor:
        raise RuntimeError("a packed MLP's projections run only together, through the MLP")
