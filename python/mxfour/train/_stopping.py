"""A request to stop is only ever noted. The trainer acts on it between ops, never in an update."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from mxfour._ranks import Ranks
from mxfour.nn import Experts


class Stopped(Exception):
    pass


class Stopper:
    def __init__(self, cancel: threading.Event | None, ranks: Ranks) -> None:
        self.cancel, self.ranks = cancel, ranks
        self.signal: int | None = None

    @property
    def is_asked(self) -> bool:
        return self.signal is not None or (self.cancel is not None and self.cancel.is_set())

    def check(self, *_: Any) -> None:
        """One rank of several must not leave a step alone, so for them this does nothing."""
        if self.is_asked and self.ranks.size == 1:
            raise Stopped

    def check_together(self) -> None:
        if self.ranks.sum(torch.tensor(int(self.is_asked), device="cpu")):
            raise Stopped

    def watch(self, model: torch.nn.Module) -> None:
        """Checks around every costly op of transformers' own layers, in both directions."""

        def after(_module: Any, _inputs: Any, out: Any) -> None:
            self.check()
            if type(out) is Tensor and out.requires_grad:
                out.register_hook(self.check)

        for module in model.modules():
            if isinstance(module, Experts | torch.nn.Linear) or hasattr(module, "base_layer"):
                module.register_forward_pre_hook(self.check)
                module.register_forward_hook(after)

    @contextmanager
    def holding_signals(self) -> Iterator[None]:
        """Holds back SIGINT, SIGTERM and SIGHUP, and on leaving passes them to their handlers."""

        def note(number: int, _frame: Any) -> None:
            self.signal = number

        is_main = threading.current_thread() is threading.main_thread()
        numbers = [signal.SIGINT, signal.SIGTERM] if is_main else []
        if is_main and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
            numbers.append(signal.SIGHUP)
        previous = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
            if self.signal is not None:  # even after an error
                signal.raise_signal(self.signal)
