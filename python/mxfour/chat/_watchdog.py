"""Stops Python code that runs away. Jinja's sandbox bounds neither time nor memory, and a signal
reaches only the main thread."""

import ctypes
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache

import psutil

_PERIOD = 0.05  # seconds


class _Runaway(BaseException):
    """No `Exception`, so that the code that it stops cannot take it for its own."""


@dataclass
class _Watched:
    clock: int  # the thread's own, which stands still while it waits
    deadline: float
    most_bytes: int
    first_bytes: int = 0  # when it was first seen


_WATCHED: dict[int, _Watched] = {}  # by thread


@contextmanager
def limited(what: str, seconds: float, most_bytes: int) -> Iterator[None]:
    """Raises TimeoutError if this thread computes for longer, or the process grows by more."""
    thread = threading.get_ident()
    clock = time.pthread_getcpuclockid(thread)
    try:
        try:
            _WATCHED[thread] = _Watched(clock, time.clock_gettime(clock) + seconds, most_bytes)
            _alarm(os.getpid()).set()
            yield
        finally:
            _WATCHED.pop(thread, None)
    except _Runaway:
        limits = f"{seconds} seconds or {most_bytes >> 30} GiB"
        raise TimeoutError(f"{what} went past the limit of {limits}") from None


@cache
def _alarm(_process: int) -> threading.Event:
    """Wakes the one watching thread, since starting one takes longer than most renderings."""
    alarm = threading.Event()
    threading.Thread(target=_watch, args=(alarm,), daemon=True).start()
    return alarm


def _watch(alarm: threading.Event) -> None:
    while _WATCHED or alarm.wait():
        alarm.clear()
        time.sleep(_PERIOD)
        used = psutil.Process().memory_info().rss
        for thread, own in _WATCHED.copy().items():
            own.first_bytes = own.first_bytes or used
            with suppress(OSError):  # the thread has ended since
                is_late = time.clock_gettime(own.clock) > own.deadline
                if (is_late or used - own.first_bytes > own.most_bytes) and _WATCHED.pop(
                    thread, None
                ) is own:
                    ctypes.pythonapi.PyThreadState_SetAsyncExc(
                        ctypes.c_ulong(thread), ctypes.py_object(_Runaway)
                    )
