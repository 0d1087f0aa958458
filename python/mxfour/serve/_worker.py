"""The thread that runs the engine. Everything that touches the device happens on it."""

import asyncio
import math
import os
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import TypeVar

from mxfour.generation._engine import FixedEngine, Handle
from mxfour.generation._request import Request

T = TypeVar("T")

# Sending a chunk costs about the same whatever it holds, in the interpreter that the engine and new
# requests need too. So after a round of chunks the loop rests for a multiple of the time it took.
_REST, _REST_FOR_ARRIVALS = 3, 12
_LONGEST_REST = 0.5  # seconds


@dataclass(eq=False)
class Job:
    """One client's requests. Their completions only grow, so other threads may read them."""

    handles: list[Handle] = field(default_factory=list)
    has_news: asyncio.Event = field(default_factory=asyncio.Event)


class Worker:
    """Runs within a `with`, for the event loop that enters it."""

    def __init__(self, engine: FixedEngine) -> None:
        self.engine, self.load = engine, engine.load()
        self.is_well = True  # unless the latest step has failed
        self.arriving = 0  # requests that wait for their turn to be prepared
        self._orders = SimpleQueue[Callable[[], None] | None]()
        self._jobs: dict[Handle, Job] = {}
        self._untold = set[Job]()
        self._round = 0.0, 0.0  # when the latest one ended, and how long it took
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)

    def __enter__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._orders.put(None)
        self._thread.join()

    async def call(self, function: Callable[[], T]) -> T:
        """Between two steps."""
        future = Future[T]()

        def order() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except Exception as error:
                    future.set_exception(error)

        self._orders.put(order)
        return await asyncio.wrap_future(future)

    async def submit(self, job: Job, requests: Sequence[Request]) -> None:
        """None of them runs if one is refused."""

        def submit_all() -> None:
            try:
                for request in requests:
                    job.handles.append(self.engine.submit(request))
                    self._jobs[job.handles[-1]] = job
            except Exception:
                self._cancel(job.handles)
                raise

        await self.call(submit_all)

    def cancel(self, handles: Iterable[Handle]) -> None:
        self._orders.put(lambda: self._cancel(handles))

    def _cancel(self, handles: Iterable[Handle]) -> None:
        for handle in handles:
            self.engine.cancel(handle)
            self._jobs.pop(handle, None)

    def _run(self) -> None:
        """Without this thread every client would wait for ever, so the process ends with it."""
        try:
            self._work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    def _work(self) -> None:
        while True:
            while not self._jobs or not self._orders.empty():
                if (order := self._orders.get()) is None:
                    return
                order()
                self.load = self.engine.load()
            try:
                touched, self.is_well = self.engine.step(), True
            except Exception as error:  # such as the device's, which no one request has caused
                touched, self.is_well = list(self._jobs), False
                for handle in touched:
                    self.engine.fail(handle, error)
            self.load = self.engine.load()
            self._tell(touched)

    def _tell(self, touched: Iterable[Handle]) -> None:
        """A first or a last token at once, and the others as often as the loop can afford."""
        jobs = set[Job]()
        for handle in touched:
            job = self._jobs.pop(handle) if handle.done else self._jobs[handle]
            (jobs if handle.done or len(handle.completion.tokens) == 1 else self._untold).add(job)
        ended, seconds = self._round
        rest = min(seconds * (_REST_FOR_ARRIVALS if self.arriving else _REST), _LONGEST_REST)
        if self._untold and (time.monotonic() >= ended + rest or not self._jobs):
            self._round = math.inf, 0.0
            self._loop.call_soon_threadsafe(self._send_round, jobs | self._untold)
            self._untold.clear()
        elif jobs:
            self._loop.call_soon_threadsafe(_wake, jobs)

    def _send_round(self, jobs: Iterable[Job]) -> None:
        def finish(start: float) -> None:
            self._round = (now := time.monotonic()), now - start

        _wake(jobs)
        self._loop.call_soon(finish, time.monotonic())  # after all that have just been woken


def _wake(jobs: Iterable[Job]) -> None:
    for job in jobs:
        job.has_news.set()
