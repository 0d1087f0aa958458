"""The loop around the decoder. The host reads a step's tokens while the next step runs."""

from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from mxfour.generation._decoder import Decoder
from mxfour.generation._sequences import Completion, Job, OnTokens, Sampling
from mxfour.generation._weights import Weights
from mxfour.kernels import forced_kernels

_KEPT_CACHE_BYTES = 256 * 2**20
_CAPACITY_STEP = 256


@dataclass
class _Kept:
    """What one call leaves for the next, which saves capturing the graph again."""

    copies: dict[Hashable, Tensor] = field(default_factory=dict)
    fingerprint: Hashable = None
    decoder: Decoder | None = None


_KEPT = WeakKeyDictionary[Any, _Kept]()


class FastPath:
    """Raises `Unsupported` before it does anything else."""

    @torch.inference_mode(False)
    @torch.no_grad()
    def __init__(self, model: Any) -> None:
        self.model, self.kept = (
            model,
            _KEPT.pop(model, _Kept()),
        )  # other threads get their own
        self.weights = Weights(model, self.kept.copies)
        self.device = self.weights.embedding.device

    @torch.inference_mode(False)
    @torch.no_grad()
    def run(self, jobs: Sequence[Job], sampling: Sampling, on_tokens: OnTokens) -> list[Completion]:
        with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
            decoder = self._decoder(jobs)
            decoder.sequences.start(jobs, sampling)
            completions = self._loop(decoder, jobs, sampling, on_tokens)
        if sum(cache.nbytes for cache in decoder.caches) <= _KEPT_CACHE_BYTES:
            self.kept.decoder = decoder
        return completions

    def close(self) -> None:
        _KEPT[self.model] = self.kept

    def _decoder(self, jobs: Sequence[Job]) -> Decoder:
        needed = max(len(job.prompt) + job.new_tokens for job in jobs)
        fingerprint = len(jobs), forced_kernels(self.device), self.weights.fingerprint()
        kept, self.kept.decoder = self.kept.decoder, None
        if kept and kept.capacity >= needed and self.kept.fingerprint == fingerprint:
            return kept
        del kept
        self.kept.fingerprint = fingerprint
        try:
            return Decoder(self.weights, len(jobs), needed + -needed % _CAPACITY_STEP)
        except torch.OutOfMemoryError as error:
            raise MemoryError(
                f"{self.device} has no room for the cache of {len(jobs)} sequences of {needed} "
                "tokens; use a smaller batch, or fewer new tokens"
            ) from error

    def _loop(
        self, decoder: Decoder, jobs: Sequence[Job], sampling: Sampling, on_tokens: OnTokens
    ) -> list[Completion]:
        sequences, on_gpu = decoder.sequences, self.device.type == "cuda"
        steps, ahead = max(job.new_tokens for job in jobs), int(on_gpu and self.weights.can_capture)
        inbox = torch.empty((2, 2, len(jobs)), dtype=torch.int32, device="cpu", pin_memory=on_gpu)
        events = [torch.cuda.Event() for _ in inbox] if on_gpu else []

        def launch(step: int) -> None:
            banned = sampling.stop_tokens if step < sampling.min_new_tokens else ()
            if step == 0:
                decoder.prefill(self.weights, [job.prompt for job in jobs], banned)
            else:
                decoder.step(self.weights, banned)
            inbox[step % 2].copy_(sequences.drawn, non_blocking=True)
            if events:
                events[step % 2].record()

        completions, live = [Completion() for _ in jobs], set(range(len(jobs)))
        for step in range(-ahead, steps):
            if step + ahead < steps:
                launch(step + ahead)
            if step < 0:
                continue
            if events:
                events[step % 2].synchronize()
            tokens, bits = inbox[step % 2]
            drawn, log_probs = tokens.tolist(), bits.view(torch.float32).tolist()
            for row in live:
                sampling.record(completions[row], drawn[row], log_probs[row])
                if completions[row].stopped:
                    sequences.positions[row : row + 1].fill_(-1)
            on_tokens([token if row in live else None for row, token in enumerate(drawn)])
            live = {r for r in live if not completions[r].stopped and step + 1 < jobs[r].new_tokens}
            if not live:
                break
        if on_gpu:  # a step may still be running, and its graph be dropped
            torch.cuda.current_stream().synchronize()
        return completions
