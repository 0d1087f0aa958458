"""Runs a chat template, which is a stranger's program."""

import ctypes
import inspect
import json
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any

import psutil

from mxfour.data._messages import Message
from mxfour.models._folder import blaming

MAX_SECONDS, MAX_BYTES = 5, 2**30  # for one rendering

# Replaced in the template's text, because transformers passes it no functions.
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")


class Renderer:
    """`today` stands in for the clock, which some templates read, so that a run can be repeated."""

    def __init__(self, tokenizer: Any, today: datetime) -> None:
        self.tokenizer, self.today = tokenizer, today
        taken = {
            "messages",
            "conversations",
            *inspect.signature(tokenizer.apply_chat_template).parameters,
        }
        self._reserved = taken - {"documents"}

    def source(self, tools: list[Any]) -> str:
        with blaming("the chat template"):
            return str(self.tokenizer.get_chat_template(None, tools or None))

    def __call__(
        self, messages: list[Message], tools: list[Any], options: dict[str, Any], prompt: bool
    ) -> str:
        source = _CLOCK.sub(
            lambda call: json.dumps(self.today.strftime(call[2])), self.source(tools)
        )
        for name in options:
            if name in self._reserved or not re.search(rf"(?<![\w.]){re.escape(name)}\b", source):
                raise ValueError(f"the chat template takes no option {name!r}")
        with blaming("the chat template"), _limited():
            return self.tokenizer.apply_chat_template(
                messages,
                tools=tools or None,
                add_generation_prompt=prompt,
                tokenize=False,
                chat_template=source,
                **options,
            )


class Runaway(BaseException):
    """No `Exception`, so that neither Jinja nor a probe of the template takes it for its own."""


@contextmanager
def _limited() -> Iterator[None]:
    """Jinja's sandbox bounds neither time nor memory, and a signal reaches only the main thread."""
    thread, done = threading.get_ident(), threading.Event()
    clock = time.pthread_getcpuclockid(thread)
    start = time.clock_gettime(clock)

    def watch() -> None:
        least = None
        while not done.wait(0.05):
            used = psutil.Process().memory_info().rss
            least = min(least or used, used)
            if time.clock_gettime(clock) - start > MAX_SECONDS or used - least > MAX_BYTES:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(thread), ctypes.py_object(Runaway)
                )
                return

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        try:
            yield
        finally:
            done.set()
            watcher.join()
    except Runaway:
        raise TimeoutError(
            f"the chat template went past the limit of {MAX_SECONDS} seconds or "
            f"{MAX_BYTES >> 30} GiB for one conversation"
        ) from None
