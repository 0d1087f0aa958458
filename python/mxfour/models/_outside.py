"""Experts that are on the host or on other ranks, which the native model asks Python to run."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

_running = threading.local()

_OPS = {
    "run_experts": "int layer, int adapter, Tensor x, Tensor ids, Tensor weights, Tensor(a!) out",
    "differentiate_experts": "Tensor x, Tensor ids, Tensor weights, Tensor grad_out, "
    "Tensor(a!) grad_x, Tensor(b!) grad_weights",
}


@contextmanager
def answering(answer: Callable[..., Any]) -> Iterator[None]:
    """`answer` gets the op's arguments, whose memory lasts only until it returns."""
    _running.answer, _running.error = answer, None
    try:
        yield
    except RuntimeError as error:
        raise (_running.error or error) from None
    finally:
        vars(_running).clear()


def _ask(*arguments: Any) -> bool:
    try:
        _running.answer(*arguments)
    except BaseException as error:  # which cannot pass through the library
        _running.error = error
        return False
    return True


_LIBRARY = torch.library.Library("mxfour", "FRAGMENT")
for _name, _arguments in _OPS.items():
    _LIBRARY.define(f"{_name}({_arguments}) -> bool")
    _LIBRARY.impl(_name, _ask, "CompositeExplicitAutograd")
