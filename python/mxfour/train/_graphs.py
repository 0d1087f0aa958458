"""A sequence's forward and backward pass as one CUDA graph.

Launching a pass's thousands of kernels from Python takes longer than running them, up to several
thousand tokens. Sequences are padded to a few sizes, so that few graphs serve a whole run.
"""

import gc
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxfour.train._batches import Batch

MAX_TOKENS = 8192

# Those whose code is known never to wait for the device.
_FAMILIES = ("gpt_oss", "granitemoe", "llama", "mixtral", "qwen3_moe")

Pass = Callable[[Batch, Tensor], Tensor]


def can_capture(model: Any) -> bool:
    config = model.config
    rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type", "default")
    noise = [v for k, v in vars(config).items() if k.endswith(("dropout", "jitter_noise"))]
    return (
        config.model_type in _FAMILIES
        and rope not in ("dynamic", "longrope")
        and not any(noise)
        and all(buffer.is_cuda for buffer in model.buffers())
    )


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    batch: Batch
    loss: Tensor


class Graphs:
    """`run(batch, weight)` returns a weighted loss, and adds its gradients to tensors that stay."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.weight = torch.ones((), device=device)
        self.stream = torch.cuda.Stream(device)
        self.pool = torch.cuda.graph_pool_handle()  # shared, as no graph leaves anything in it
        self.graphs: dict[tuple[int, int], _Graph] = {}

    def prepare(self, batch: Batch, run: Pass) -> None:
        """Captures a graph for this size if there is none. That spoils the gradients."""
        if (size := _size(batch)) in self.graphs or size[0] > MAX_TOKENS:
            return
        inputs, graph = batch.padded(*size).to(self.device), torch.cuda.CUDAGraph()
        loss = torch.zeros_like(self.weight)
        with torch.cuda.device(self.device):
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                run(inputs, self.weight)  # compiles and allocates what a capture may not
            gc.collect()  # destroying an earlier run's graph would end the capture
            with torch.cuda.graph(graph, self.pool, self.stream, "thread_local"):
                loss.copy_(run(inputs, self.weight))
        self.graphs[size] = _Graph(graph, inputs, loss)

    def replay(self, batch: Batch, weight: float) -> Tensor | None:
        """None for a sequence that is too long to have a graph."""
        if (found := self.graphs.get(size := _size(batch))) is None:
            return None
        for target, source in zip(found.batch, batch.padded(*size), strict=True):
            target.copy_(source)
        self.weight.fill_(weight)
        found.graph.replay()
        return found.loss.clone()


def _size(batch: Batch) -> tuple[int, int]:
    """Tokens, padded by under a quarter once they are many, and targets, to a quarter of that."""
    tokens = batch.ids.numel()
    tokens += -tokens % max(128, (1 << tokens.bit_length()) // 8)
    return tokens, len(batch.places) + -len(batch.places) % (tokens // 4)
