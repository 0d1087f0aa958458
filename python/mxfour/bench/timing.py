"""How calls are timed, and the machine's ceilings."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

Call = Callable[[], Tensor]

_MIN_SECONDS = 0.15
_MIN_ROUNDS = 5

# Bytes and BF16 operations a second, from NVIDIA's data sheets.
_DATA_SHEETS = {"NVIDIA H200": (4.8e12, 989e12), "NVIDIA H100 80GB HBM3": (3.35e12, 989e12)}


def measure(
    calls: Sequence[Call], device: torch.device, stream: torch.cuda.Stream | None = None
) -> tuple[float, Tensor]:
    """The median seconds a call over rounds of all `calls`, and what the last timed call returned.

    On a GPU a round is one replay of a CUDA graph, captured on `stream`.
    """
    run = _graphed(calls, stream) if device.type == "cuda" else _eager(calls)
    run()
    rounds: list[float] = []
    while len(rounds) < _MIN_ROUNDS or sum(rounds) < _MIN_SECONDS:
        seconds, result = run()
        rounds.append(seconds)
    return statistics.median(rounds) / len(calls), result


def wall_clock(call: Callable[[], object], rounds: int, enough_seconds: float = math.inf) -> float:
    """The median seconds of a long call that waits for its own result."""
    times: list[float] = []
    while len(times) < rounds and sum(times) < enough_seconds:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _eager(calls: Sequence[Call]) -> Callable[[], tuple[float, Tensor]]:
    def run() -> tuple[float, Tensor]:
        start = time.perf_counter()
        for call in calls:
            result = call()
        return time.perf_counter() - start, result

    return run


def _graphed(
    calls: Sequence[Call], stream: torch.cuda.Stream | None
) -> Callable[[], tuple[float, Tensor]]:
    _eager(calls)()  # compiles whatever compiles on first use
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        _, result = _eager(calls)()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def run() -> tuple[float, Tensor]:
        result.fill_(torch.nan)  # so that a replay that writes nothing cannot pass
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3, result

    return run


@dataclass(frozen=True)
class Ceilings:
    bytes_per_second: float
    operations_per_second: float
    source: str

    def __str__(self) -> str:
        return (
            f"{self.bytes_per_second / 1e9:,.0f} GB/s and "
            f"{self.operations_per_second / 1e9:,.0f} GFLOP/s ({self.source})"
        )

    @classmethod
    def of(cls, device: torch.device) -> "Ceilings":
        """The data sheet's, or else what PyTorch reaches in a read and in a product."""
        if device.type == "cuda" and (name := torch.cuda.get_device_name(device)) in _DATA_SHEETS:
            return cls(*_DATA_SHEETS[name], "data sheet")
        memory = torch.ones(2**27, device=device)
        side = 8192 if device.type == "cuda" else 1024
        squares = [
            torch.randn(side, side, device=device, dtype=dtype)
            for dtype in (torch.float32, torch.bfloat16)
        ]
        product = min(measure([partial(torch.mm, square, square)], device)[0] for square in squares)
        return cls(
            memory.nbytes / measure([memory.sum], device)[0], 2 * side**3 / product, "measured"
        )

    def floor(self, size: float, operations: float) -> float:
        return max(size / self.bytes_per_second, operations / self.operations_per_second)
