"""gpt-oss on our kernels alone: prompts in chunks, and then a CUDA graph for each step."""

import gc
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from mxfour import ops
from mxfour._native import native
from mxfour.generation._sequences import Sequences
from mxfour.generation._weights import Layer, Linear, Weights
from mxfour.kernels import Overlap, forced_kernels, use_overlap
from mxfour.ops._dense_kernels import Operands, launch

CHUNK_TOKENS = 4096
_LEAST_SLOTS = 64

_Attend = Callable[[Layer, Tensor, Tensor, Tensor], None]  # with the cache, qkv and the output


class _Piece(NamedTuple):
    """Of one prompt, within a chunk."""

    row: int
    start: int
    tokens: slice


def _chunks(lengths: Iterable[int]) -> Iterator[list[_Piece]]:
    """A prompt is cut at fixed positions. Short pieces share a pass over the weights, which no
    kernel's result depends on."""
    pieces, used = list[_Piece](), 0
    for row, length in enumerate(lengths):
        for start in range(0, length, CHUNK_TOKENS):
            count = min(CHUNK_TOKENS, length - start)
            if used + count > CHUNK_TOKENS:
                yield pieces
                pieces, used = [], 0
            pieces.append(_Piece(row, start, slice(used, used + count)))
            used += count
    yield pieces


class Decoder:
    """The cache and the graphs for a number of sequences of up to `capacity` tokens.

    It keeps no reference to the weights, which come with each call.
    """

    def __init__(self, weights: Weights, rows: int, capacity: int) -> None:
        config, like = weights.config, weights.embedding
        self.rows, self.capacity = rows, capacity
        self.sequences = Sequences(rows, like.device)
        self.turns = like.new_empty((capacity, config.head_dim))
        self.caches = [
            like.new_empty(
                (
                    rows,
                    config.num_key_value_heads,
                    max(layer.window or capacity, _LEAST_SLOTS),
                    2 * config.head_dim,
                )
            )
            for layer in weights.layers
        ]
        self.logits = like.new_empty((rows, len(weights.head)), dtype=torch.float32)
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Tensor | None]] = {}

    def prefill(
        self, weights: Weights, prompts: Sequence[list[int]], banned: Sequence[int]
    ) -> None:
        """Draws each sequence's first token."""
        device, kernels = self.turns.device, forced_kernels(self.turns.device)
        angles = weights.rotary(self.turns, torch.arange(self.capacity, device=device)[None])
        torch.cat([each[0, :, : self.turns.shape[1] // 2] for each in angles], 1, out=self.turns)
        ids = torch.tensor([token for prompt in prompts for token in prompt], device=device)
        last = self.turns.new_empty((self.rows, weights.embedding.shape[1]))

        def attend(
            pieces: list[_Piece], layer: Layer, cache: Tensor, qkv: Tensor, out: Tensor
        ) -> None:
            for row, start, tokens in pieces:
                site = cache[row, None], self.turns, layer.sinks, layer.window
                native.attend_prompt(qkv[tokens], *site, start, kernels, out[tokens])

        for pieces in _chunks(map(len, prompts)):
            own, ids = ids.tensor_split([pieces[-1].tokens.stop])
            hidden = self._layers(weights, own, partial(attend, pieces))
            for row, _, tokens in pieces:
                last[row] = hidden[tokens.stop - 1]
        self._draw(weights, last, self._on_device(banned))

    def step(self, weights: Weights, banned: Sequence[int]) -> None:
        """Draws the next token of each. The first such step runs as it is, and is then captured."""
        if found := self._graphs.get(banned):
            return found[0].replay()
        barred = self._on_device(banned)
        self._step(weights, barred)
        if self.turns.is_cuda and weights.can_capture:
            self._graphs[banned] = _capture(lambda: self._step(weights, barred)), barred
        return None

    def _on_device(self, tokens: Sequence[int]) -> Tensor | None:
        return torch.tensor(tokens, device=self.turns.device) if tokens else None

    def _step(self, weights: Weights, banned: Tensor | None) -> None:
        kernels = forced_kernels(self.turns.device)

        def attend(layer: Layer, cache: Tensor, qkv: Tensor, out: Tensor) -> None:
            site = cache, self.turns, layer.sinks, layer.window
            native.attend_step(qkv, *site, self.sequences.positions, kernels, out)

        # The step opens with a kernel of PyTorch's, which waits for the last step's draw to end.
        with use_overlap(Overlap.RUN_AHEAD):
            self._draw(weights, self._layers(weights, self.sequences.tokens, attend), banned)

    def _layers(self, weights: Weights, tokens: Tensor, attend: _Attend) -> Tensor:
        """Through the last norm."""
        config, branch = weights.config, None
        x = weights.embedding.index_select(0, tokens)
        normed = torch.empty_like(x)
        heads = x.new_empty((len(x), config.num_attention_heads, config.head_dim))
        ids = x.new_empty((len(x), config.num_experts_per_tok), dtype=torch.int32)
        shares, eps = torch.empty_like(ids, dtype=x.dtype), config.rms_norm_eps
        for layer, cache in zip(weights.layers, self.caches, strict=True):
            native.add_and_norm(x, branch, layer.gains[0], eps, normed)
            attend(
                layer, cache, _apply(layer.qkv, normed).unflatten(1, (-1, config.head_dim)), heads
            )
            branch = _apply(layer.out, heads.flatten(1))
            native.add_and_norm(x, branch, layer.gains[1], eps, normed)
            native.route(_apply(layer.router, normed), True, 1.0, None, True, ids, shares)
            branch = layer.experts(normed, ids, shares, **layer.expert_loras)
        native.add_and_norm(x, branch, weights.gain, eps, normed)
        return normed

    def _draw(self, weights: Weights, hidden: Tensor, banned: Tensor | None) -> None:
        ops.linear(hidden, weights.head, out=self.logits)
        if banned is not None:
            self.logits.index_fill_(1, banned, -torch.inf)
        self.sequences.draw(self.logits)


def _apply(linear: Linear, x: Tensor) -> Tensor:
    """`ops.linear` without its checks, whose time a short prompt would wait for."""

    def times(rows: Tensor, weight: Tensor, dtype: torch.dtype, *more: Tensor | None) -> Tensor:
        out = rows.new_empty((len(rows), 1, len(weight)), dtype=dtype)
        operands = Operands(weight[None], None, None, *(more or (None, None)))
        launch(rows[:, None], [(operands, out)], 0, 0, True, forced_kernels(x.device), None)
        return out

    addend = None
    if linear.lora:
        narrow = times(x, linear.lora[0], torch.float32)[:, 0]
        parts = x.new_empty((len(x), 2, narrow.shape[1]))
        torch.sub(narrow, parts[:, 0].copy_(narrow), out=parts[:, 1])
        addend = times(parts.flatten(1), linear.lora[1], torch.float32)
    bias = None if linear.bias is None else linear.bias[None]
    return times(x, linear.weight, x.dtype, bias, addend)[:, 0]


def _capture(run: Callable[[], None]) -> torch.cuda.CUDAGraph:
    """Without `torch.cuda.graph`, whose collecting of garbage takes longer than a short answer."""
    graph, collects = torch.cuda.CUDAGraph(), gc.isenabled()
    gc.disable()  # destroying an earlier graph would end the capture
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                run()
            finally:
                graph.capture_end()
    finally:
        if collects:
            gc.enable()
    return graph
