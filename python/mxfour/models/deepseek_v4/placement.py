"""Which layers' routed experts go to the host, where a card cannot hold them all."""

import warnings
from typing import Any

import torch

from mxfour._memory import free_bytes, is_in_host_memory
from mxfour._ranks import Ranks
from mxfour.models._sharded import own_experts

_HOST = torch.device("cpu")
_SPARE = 0.06  # of the free memory, for the engine's cache and a pass's buffers
_GPU_SLACK = 2**30


def homes_of(
    config: Any, home: torch.device, count: int | None, ranks: Ranks | None, may_move: bool
) -> list[torch.device]:
    """For each layer: the host for the first `count`, which by default is as few as must be."""
    layers = config.num_hidden_layers
    if count is not None and (not isinstance(count, int) or not 0 <= count <= layers):
        raise ValueError(f"host_layers must be from 0 to {layers}, got {count!r}")
    if count is None:
        count = 0
        if may_move and not is_in_host_memory(home):
            experts = len(own_experts(ranks, config.n_routed_experts))
            count = fewest_on_host(config, experts, free_bytes(home, _GPU_SLACK))
        if count:
            warnings.warn(
                f"{home} has no room for the whole model, so the experts of {count} of its "
                f"{layers} layers run on the host, which is slower",
                stacklevel=4,
            )
    return [_HOST] * count + [home] * (layers - count)


def fewest_on_host(config: Any, experts: int, free: int) -> int:
    """With so many `experts` in a layer, and so many `free` bytes."""
    each = experts * 3 * config.hidden_size * config.moe_intermediate_size * 17 // 32
    fitting = int(free * (1 - _SPARE) - dense_bytes(config)) // each
    return int(config.num_hidden_layers - min(max(fitting, 0), config.num_hidden_layers))


def dense_bytes(config: Any) -> int:
    """Of all the matrices but the routed experts'."""
    c, hidden, streams = config, config.hidden_size, config.hc_mult
    heads, narrow = c.num_attention_heads * c.head_dim, c.o_groups * c.o_lora_rank
    fp8 = hidden * (c.q_lora_rank + c.head_dim + narrow + 3 * c.moe_intermediate_size)
    fp8 += heads * (c.q_lora_rank + c.o_lora_rank)
    layer = fp8 + hidden * (2 * c.n_routed_experts + 8 * streams**2 * (streams + 2))
    index = c.index_n_heads * (c.index_head_dim * c.q_lora_rank + 2 * hidden)
    compressors = {
        "compressed_sparse_attention": 8 * hidden * (c.head_dim + c.index_head_dim) + index,
        "heavily_compressed_attention": 4 * hidden * c.head_dim,
    }
    layers = sum(layer + compressors.get(kind, 0) for kind in c.layer_types)
    return int(layers + 4 * c.vocab_size * hidden)
