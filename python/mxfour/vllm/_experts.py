"""One rank's share of a layer's experts. vLLM routes before it, and sums the ranks after it."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.utils import set_weight_attrs

from mxfour.kernels import choose_device
from mxfour.nn import Experts
from mxfour.packed import BLOCK, Packed
from mxfour.vllm import NAME

_ADAPTED = ("qkv_proj", "q_proj", "k_proj", "v_proj", "o_proj", "router")
_EXCHANGE = "allgather_reducescatter"  # which vLLM does around any method


def method_for(layer: torch.nn.Module) -> Any:
    if isinstance(layer, LinearBase):
        return UnquantizedLinearMethod()
    if not isinstance(layer, RoutedExperts):
        return None
    config, parallel = get_current_vllm_config(), layer.moe_config.moe_parallel_config
    model, lora = config.model_config.hf_config, config.lora_config
    asked = f"--quantization {NAME}"
    if model.model_type != "gpt_oss" or not getattr(model, "quantization_config", None):
        raise ValueError(f"{asked} is for gpt_oss in mxfp4, got an unquantised {model.model_type}")
    if lora and not set(lora.target_modules or [None]) <= set(_ADAPTED):
        raise ValueError(
            f"{asked} takes no adapters on the experts, so --enable-lora needs "
            f"--lora-target-modules with some of {' '.join(_ADAPTED)}"
        )
    if parallel.use_all2all_kernels and parallel.all2all_backend != _EXCHANGE:
        raise ValueError(
            f"{asked} needs --all2all-backend {_EXCHANGE}, got {parallel.all2all_backend}"
        )
    return Method(layer.moe_config, getattr(model, "swiglu_limit", None))


class Method(FusedMoEMethodBase):
    weight_dtype = "gpt_oss_mxfp4"  # vLLM's loader reads it

    def __init__(self, moe: Any, limit: float | None) -> None:
        super().__init__(moe)
        self._limit = limit
        self._experts: Experts | None = None

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, *_: Any, **__: Any
    ) -> tuple[int, int]:
        """The loader cuts at whole blocks. Zeros fill what the last rank lacks."""
        return hidden_size, -(-intermediate_size_per_partition // BLOCK) * BLOCK

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        def add(name: str, dtype: torch.dtype, *shape: int) -> None:
            weight = torch.nn.Parameter(torch.zeros(num_experts, *shape, dtype=dtype), False)
            layer.register_parameter(name, weight)
            set_weight_attrs(weight, attributes)

        own = intermediate_size_per_partition
        for name, rows, columns in (("w13", 2 * own, hidden_size), ("w2", hidden_size, own)):
            add(f"{name}_weight", torch.uint8, rows, columns // 2)
            add(f"{name}_weight_scale", torch.uint8, rows, columns // BLOCK)
            add(f"{name}_bias", params_dtype, rows)

    def process_weights_after_loading(self, layer: Any) -> None:
        """The checkpoint's layout goes, and the kernels' takes its place."""
        gate_up = Packed(layer.w13_weight.data, layer.w13_weight_scale.data)
        experts = Experts(
            gate_up[:, 0::2],
            gate_up[:, 1::2],
            Packed(layer.w2_weight.data, layer.w2_weight_scale.data),
            gate_bias=layer.w13_bias[:, 0::2],
            up_bias=layer.w13_bias[:, 1::2],
            down_bias=layer.w2_bias,
            limit=self._limit,
            device=choose_device(gate_up.device),
        )
        for name, _ in list(layer.named_parameters(recurse=False)):
            delattr(layer, name)
        if layer.expert_map is not None or envs.VLLM_MOE_SKIP_PADDING:
            experts.register_buffer("local_ids", _local_ids(layer.expert_map, experts))
        if self._experts is None:
            self._experts = experts
            return
        for kept, new in zip(self._experts.buffers(), experts.buffers(), strict=True):
            kept.copy_(new)  # a reload: the graphs hold the old addresses

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def maybe_make_prepare_finalize(self, *_: Any, **__: Any) -> None:
        return None

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any
    ) -> Tensor:
        assert self._experts is not None
        local_ids = getattr(self._experts, "local_ids", None)
        return self._experts(
            x, topk_ids if local_ids is None else local_ids[topk_ids], topk_weights
        )


def _local_ids(expert_map: Tensor | None, experts: Experts) -> Tensor:
    """By vLLM's id. Its -1, for a row of padding, finds the last entry and is skipped too."""
    skipped = experts.num_experts
    own = range(skipped) if expert_map is None else expert_map.tolist()
    ids = [skipped if each < 0 else each for each in (*own, -1)]
    return torch.tensor(ids, dtype=torch.int32, device=experts.device)
