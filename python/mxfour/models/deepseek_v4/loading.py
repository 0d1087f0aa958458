"""Builds transformers' model without weights, and fills it one tensor at a time."""

import copy
import re
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as stock

from mxfour._native import native
from mxfour._ranks import Ranks
from mxfour._recipes import QDQ_BLOCKS
from mxfour.fp8 import Fp8
from mxfour.models import _head, _modules
from mxfour.models._peft_layers import adopt_wrappers
from mxfour.models._sharded import as_share, own_experts
from mxfour.models.deepseek_v4 import attention, layers, saving
from mxfour.models.deepseek_v4.names import fp8_block, published
from mxfour.nn import DenseLinear, HyperConnection
from mxfour.packed import BLOCK, Packed

_RECIPE = "deepseek-v4"
_E8M0 = torch.float8_e8m0fnu
_FP8 = ("wq_a", "wq_b", "wkv", "wo_a", "wo_b", "w1", "w2", "w3")
_WIDE = ("BF16", "F16", "F32")
_SEAMS = {  # where the first ends, of two projections that the native model reads as one
    **dict.fromkeys(("wq_a", "wkv"), "q_lora_rank"),
    **dict.fromkeys(("w1", "w3"), "moe_intermediate_size"),
}
_BF16 = ("embed.weight", "head.weight", ".gate.weight")  # all other loose tensors are held in FP32
_SUPPORTED = {
    "scoring_func": "sqrtsoftplus",
    "hidden_act": "silu",
    "norm_topk_prob": True,
    "n_shared_experts": 1,
    "mlp_bias": False,
    "attention_bias": False,
    "tie_word_embeddings": False,
}


class Source(Protocol):
    """A `Checkpoint`, or generated weights."""

    types: dict[str, str]

    def read(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor: ...


def check(config: Any) -> None:
    for name, value in _SUPPORTED.items():
        if (found := getattr(config, name)) != value:
            raise ValueError(
                f"config.json's {name} must be {value!r} for DeepSeek-V4, got {found!r}"
            )
    index, plain = config.index_head_dim, config.head_dim - config.qk_rope_head_dim
    if index < BLOCK or index.bit_count() != 1 or plain % BLOCK:
        raise ValueError(
            "config.json's index_head_dim must be a power of two from 32, and head_dim less "
            f"qk_rope_head_dim a multiple of 32; got {index} and {plain}"
        )


def drafters(names: set[str], config: Any) -> set[str]:
    """Among those that were not read. Any but these and other ranks' experts is refused."""
    pattern = re.compile(r"layers\.(\d+)\.ffn\.experts\.(\d+)\.w[123]\.(weight|scale)")
    names = names - {
        found[0]
        for found in filter(None, map(pattern.fullmatch, names))
        if int(found[1]) < config.num_hidden_layers and int(found[2]) < config.n_routed_experts
    }
    if stray := sorted(name for name in names if not name.startswith("mtp.")):
        more = f", and {len(stray) - 1} more" if stray[1:] else ""
        raise ValueError(f"the checkpoint has {stray[0]}{more}, for which the model has no place")
    return names


def build(
    config: Any,
    settings: dict[str, Any],
    source: Source,
    device: torch.device,
    homes: Sequence[torch.device],
    qdq: bool = True,
    attn_implementation: str | None = None,
    ranks: Ranks | None = None,
    read_experts: Callable[..., _modules.RoutedExperts] | None = None,
) -> Any:
    """`settings` is config.json as it was read, and `homes` are the devices of each layer's routed
    experts. Every weight is frozen."""
    check(config)
    left = iter(homes)
    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)
    block, recipe = fp8_block(settings), _RECIPE if qdq else "deepseek-no-qdq"
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation=attn_implementation or attention.NAME
        )

    for name, module in list(model.named_modules()):
        if isinstance(module, stock.DeepseekV4Experts):
            count = config.n_routed_experts
            experts = (read_experts or experts_of)(
                source, published(name), config, own_experts(ranks, count), recipe, next(left)
            )
            _modules.install(model, name, as_share(experts, ranks, count))
        elif isinstance(module, torch.nn.Linear) and name != "lm_head":
            own = _linear(source, published(name), module, block, qdq, device, config)
            model.set_submodule(name, own)
        elif isinstance(module, stock.DeepseekV4HyperConnection):
            model.set_submodule(name, _site(config))
        elif isinstance(module, stock.DeepseekV4RotaryEmbedding):
            model.set_submodule(name, attention.Rotary(config).to(device))
        elif type(module) in layers.CLASSES:
            module.__class__ = layers.CLASSES[type(module)]
    loose = {
        name: _loose(source, published(name), tensor, config).to(device)
        for name, tensor in model.state_dict().items()
        if tensor.is_meta
    }
    for name, tensor in loose.items():
        owner, _, own = name.rpartition(".")
        module = model.get_submodule(owner)
        is_parameter = isinstance(getattr(module, own), torch.nn.Parameter)
        setattr(module, own, torch.nn.Parameter(tensor, False) if is_parameter else tensor)

    for layer in model.model.layers:
        _widen_if_mixed(layer.self_attn.q_a_proj, layer.self_attn.kv_proj)
        _widen_if_mixed(layer.mlp.shared_experts.gate_proj, layer.mlp.shared_experts.up_proj)
        attention.install(layer.self_attn, qdq)
        layer.mlp.shared_experts.register_forward_pre_hook(adopt_wrappers)
    model.model.hc_head.norm_eps = config.rms_norm_eps
    _head.install(model)
    model.__class__, model.published_config = saving.DeepseekV4ForCausalLM, settings
    return model.eval()


def _site(config: Any) -> HyperConnection:
    return HyperConnection(
        config.hidden_size,
        config.hc_mult,
        iters=config.hc_sinkhorn_iters,
        norm_eps=config.rms_norm_eps,
        eps=config.hc_eps,
        device="meta",
    )


def _loose(source: Source, name: str, like: Tensor, config: Any) -> Tensor:
    if like.is_floating_point():
        return source.read(
            name, like.shape, torch.bfloat16 if name.endswith(_BF16) else torch.float32
        )
    ids = source.read(name, like.shape, torch.int64)
    if ids.min() < 0 or ids.max() >= config.n_routed_experts:
        raise ValueError(f"{name} must hold expert ids from 0 to {config.n_routed_experts - 1}")
    return ids


def _linear(
    source: Source,
    name: str,
    like: torch.nn.Linear,
    block: int,
    qdq: bool,
    device: torch.device,
    config: Any,
) -> torch.nn.Module:
    shape, is_compressor = like.weight.shape, ".compressor." in name
    if is_compressor or not name.endswith(_FP8):
        weight = source.read(f"{name}.weight", shape, torch.bfloat16)
        dtype = torch.float32 if is_compressor else None
        return _modules.FrozenLinear(DenseLinear(weight, device=device), out_dtype=dtype)

    groups = getattr(like, "n_groups", 0)
    rounding = QDQ_BLOCKS[_RECIPE] if qdq and not groups else None
    return _modules.FrozenLinear(
        fp8_of(source, name, shape, groups, block, rounding, device, config)
    )


def fp8_of(
    source: Source,
    name: str,
    shape: tuple[int, ...],
    groups: int,
    block: int,
    rounding: int | None,
    device: torch.device,
    config: Any,
) -> DenseLinear:
    """A matrix that is published as FP8, in so many `groups` or none."""
    if source.types.get(f"{name}.weight") in _WIDE and f"{name}.scale" not in source.types:
        weight = source.read(f"{name}.weight", shape, torch.bfloat16)  # as a merge leaves it
        weight = weight.unflatten(0, (groups, -1)) if groups else weight
        return DenseLinear(weight, qdq=rounding, device=device)

    codes = source.read(f"{name}.weight", shape, torch.float8_e4m3fn).to(device)
    grid = tuple(-(-side // block) for side in shape)
    scales = source.read(f"{name}.scale", grid, _E8M0).to(device).view(torch.uint8)
    if groups:
        if (rows := len(codes) // groups) % BLOCK:
            raise ValueError(f"{name}'s groups must have a multiple of 32 rows, got {rows}")
        scales, block = _cut_at(rows, scales, shape, block)
        codes, scales = codes.unflatten(0, (groups, -1)), scales.unflatten(0, (groups, -1))
    elif seam := _SEAMS.get(name.rpartition(".")[2]):
        scales, block = _cut_at(getattr(config, seam), scales, shape, block)
    try:
        fp8 = Fp8(codes, scales, block)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from error
    return DenseLinear(fp8, qdq=rounding)


def _widen_if_mixed(*pair: Any) -> None:
    """The native model reads the two as one matrix."""
    if any(each.dense.scales is None for each in pair):
        for each in pair:
            each.dense = DenseLinear(each.dense.dequantize().bfloat16(), qdq=each.dense.qdq)


def _cut_at(row: int, scales: Tensor, shape: Sequence[int], block: int) -> tuple[Tensor, int]:
    """Where a block would span that row, the scales are repeated for smaller blocks."""
    if row % block == 0:
        return scales, block
    scales = scales.repeat_interleave(block // BLOCK, 0).repeat_interleave(block // BLOCK, 1)
    return scales[: -(-shape[0] // BLOCK), : -(-shape[1] // BLOCK)], BLOCK


def experts_of(
    source: Source, name: str, config: Any, own: range, recipe: str, device: torch.device
) -> _modules.RoutedExperts:
    def stacked(matrix: str, rows: int, columns: int) -> Packed:
        codes = torch.empty((len(own), rows, columns // 2), dtype=torch.uint8)
        scales = codes.new_empty((len(codes), rows, columns // BLOCK))
        for index, expert in enumerate(own):
            at = f"{name}.{expert}.{matrix}"
            for part, to, dtype in (("weight", codes, torch.int8), ("scale", scales, _E8M0)):
                to[index] = source.read(f"{at}.{part}", to.shape[1:], dtype).view(torch.uint8)
            native.validate(f"{at}.scale", codes[index], scales[index])
        return Packed(codes, scales)

    hidden, intermediate = config.hidden_size, config.moe_intermediate_size
    return _modules.RoutedExperts(
        stacked("w1", intermediate, hidden),
        stacked("w3", intermediate, hidden),
        stacked("w2", hidden, intermediate),
        recipe,
        limit=config.swiglu_limit,
        device=device,
    )
