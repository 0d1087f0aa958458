from collections.abc import Callable

import torch
from torch import Tensor

from mxfour._native import native
from mxfour._prepared import Matrices, check_packed
from mxfour._recipes import LIMITS, resolve_limit
from mxfour.kernels import forced_kernels
from mxfour.nn._base import PackedModule, check_bias
from mxfour.ops._experts import Block, experts, workspace_bytes
from mxfour.ops._lora import Lora, kernel_factors
from mxfour.packed import Packed, host_rows


class Experts(PackedModule):
    """E frozen, gated experts: `gate` and `up` [E, I, H] and `down` [E, H, I].

    `recipe` is "gpt-oss", "deepseek-v4", "deepseek-v4.1", "deepseek-no-qdq" or "silu", and `limit`
    replaces its clamp. The biases are [E, I], [E, I] and [E, H]. The module keeps its own copy of
    the weights on `device`, by default where they are now.
    """

    gate_up: Tensor
    down: Tensor
    gate_up_bias: Tensor | None  # [E, 2I], gate and up alternating
    down_bias: Tensor | None
    status: Tensor

    def __init__(
        self,
        gate: Packed,
        up: Packed,
        down: Packed,
        recipe: str = "gpt-oss",
        *,
        gate_bias: Tensor | None = None,
        up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        limit: float | None = None,
        device: str | torch.device | None = None,
    ) -> None:
        super().__init__()
        count, intermediate, hidden = check_shapes(gate, up, down, device)
        check_bias("gate_bias", gate_bias, (count, intermediate))
        check_bias("up_bias", up_bias, (count, intermediate))
        check_bias("down_bias", down_bias, (count, hidden))
        self.num_experts, self.hidden_size, self.intermediate_size = count, hidden, intermediate
        self.recipe, self.limit = recipe, resolve_limit(recipe, limit)

        device = torch.device(device or gate.device)
        fused = Matrices(count, 2 * intermediate, hidden, gated=True)
        self._add_weights(
            "gate_up", fused, fused.prepare("gate_up", _interleaver(fused, gate, up), device)
        )
        plain = Matrices(count, hidden, intermediate)
        self._add_weights("down", plain, plain.prepare("down", down.__getitem__, device))
        self._add_bias("gate_up_bias", _interleave_biases(gate_bias, up_bias))
        self._add_bias("down_bias", down_bias)
        self.register_buffer(
            "status", torch.zeros(1, dtype=torch.int32, device=device), persistent=False
        )

    def forward(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        *,
        gate_up_lora: Lora | None = None,
        down_lora: Lora | None = None,
        addend: Tensor | None = None,
        per_slot: bool = False,
        out: Tensor | None = None,
        workspace: Tensor | None = None,
    ) -> Tensor:
        """Sends BF16 `x` [T, H] to experts `ids` [T, k] and sums their outputs by `weights` [T, k].

        Id E stands for another rank's expert and is skipped. Any other id outside the experts makes
        its row NaN and is reported by `check()`. With `per_slot`, the result is FP32 [T, k, H]:
        each expert's output before its rounding and the sum. A BF16 `addend` [T, H], such as a
        shared expert's output, joins the sum before that is rounded.

        An adapter is a pair (A [E, rank, K], B [E, N, rank]), with any scale folded in. The rows of
        `gate_up_lora`'s B alternate between gate and up.
        """
        block = self._block(gate_up_lora, down_lora)
        return experts(x, ids, weights, block, self.status, per_slot, out, workspace, addend)

    def check(self) -> None:
        """Raises if any call since the last check had an invalid id. Waits for the device."""
        if self.status.is_cuda:
            torch.cuda.synchronize(self.device)  # the call may have been on another stream
        if self.status.item():
            self.status.zero_()
            raise RuntimeError(
                f"experts: ids held an invalid expert id, and its row is NaN; expected 0 to "
                f"{self.num_experts - 1}, or {self.num_experts} for another rank's"
            )

    def workspace_bytes(self, tokens: int, top_k: int, rank: int = 0) -> int:
        """The size of a uint8 `workspace=` that serves up to this many tokens, and this rank."""
        return workspace_bytes(self._block(), tokens * top_k, rank)

    def packed(self) -> tuple[Packed, Packed]:
        """The weights on the host: gate and up [E, 2I, H], their rows alternating, and down."""
        return self._matrices["gate_up"].restore(self.gate_up), self._matrices["down"].restore(
            self.down
        )

    def extra_repr(self) -> str:
        sizes = f"{self.num_experts} x {self.hidden_size} x {self.intermediate_size}"
        return f"{sizes}, recipe={self.recipe!r}"

    def _block(self, gate_up_lora: Lora | None = None, down_lora: Lora | None = None) -> Block:
        gate_up = self.gate_up
        count, hidden, intermediate = self.num_experts, self.hidden_size, self.intermediate_size
        fused, plain = (count, 2 * intermediate, hidden), (count, hidden, intermediate)
        gate_up_a, gate_up_b = kernel_factors(
            "experts", "gate_up_lora", gate_up_lora, fused, gate_up.device
        )
        down_a, down_b = kernel_factors("experts", "down_lora", down_lora, plain, gate_up.device)
        return Block(
            gate_up,
            self.down,
            self.gate_up_bias,
            self.down_bias,
            gate_up_a,
            gate_up_b,
            down_a,
            down_b,
            hidden,
            intermediate,
            list(LIMITS).index(self.recipe),
            self.limit,
            forced_kernels(gate_up.device),
        )


def check_shapes(
    gate: Packed, up: Packed, down: Packed, device: str | torch.device | None
) -> tuple[int, int, int]:
    check_packed("gate", gate)
    if len(gate.shape) != 3:
        raise ValueError(
            f"gate must have shape [experts, intermediate, hidden], got {list(gate.shape)}"
        )
    count, intermediate, hidden = gate.shape
    for name, weight, shape in (
        ("up", up, gate.shape),
        ("down", down, (count, hidden, intermediate)),
    ):
        check_packed(name, weight)
        if weight.shape != shape:
            raise ValueError(
                f"{name} must have shape {list(shape)} to match gate, got {list(weight.shape)}"
            )
        if device is None and weight.device != gate.device:
            raise ValueError(f"{name} must be on {gate.device} like gate, got {weight.device}")
    return count, intermediate, hidden


def _interleaver(fused: Matrices, gate: Packed, up: Packed) -> Callable[[int], Packed]:
    def interleave(expert: int) -> Packed:
        parts = gate[expert], up[expert]
        codes = _alternating(*(part.codes for part in parts))
        scales = _alternating(*(part.scales for part in parts))
        try:
            native.validate("", codes, scales)
        except RuntimeError:  # again, for an error that names the half and its row
            for name, part in zip(("gate", "up"), parts, strict=True):
                native.validate(
                    fused.label(name, expert), *map(host_rows, (part.codes, part.scales))
                )
            raise
        return Packed(codes, scales)

    return interleave


def _alternating(first: Tensor, second: Tensor) -> Tensor:
    """Their rows in turn, on the host. gpt-oss's lie so already."""
    rows, width = first.shape
    lie_so = (
        first.stride() == second.stride() == (2 * width, 1)
        and first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
        and second.storage_offset() == first.storage_offset() + width
    )
    if lie_so:
        return host_rows(first.as_strided((2 * rows, width), (width, 1)))
    return torch.stack([first.cpu(), second.cpu()], 1).flatten(0, 1)


def _interleave_biases(gate: Tensor | None, up: Tensor | None) -> Tensor | None:
    given = gate if gate is not None else up
    if given is None:
        return None
    halves = [torch.zeros_like(given) if half is None else half for half in (gate, up)]
    return torch.stack([half.cpu().float() for half in halves], -1).flatten(1)
