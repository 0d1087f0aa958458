"""Runs a chat template, which is a stranger's program."""

import inspect
import json
import re
from datetime import datetime
from functools import lru_cache
from typing import Any

from mxfour.chat._watchdog import limited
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
        source = _on_day(self.source(tools), self.today)
        for name in options:
            if name in self._reserved or not re.search(rf"(?<![\w.]){re.escape(name)}\b", source):
                raise ValueError(f"the chat template takes no option {name!r}")
        with blaming("the chat template"), limited("the chat template", MAX_SECONDS, MAX_BYTES):
            return self.tokenizer.apply_chat_template(
                messages,
                tools=tools or None,
                add_generation_prompt=prompt,
                tokenize=False,
                chat_template=source,
                **options,
            )


@lru_cache(4)
def _on_day(source: str, today: datetime) -> str:
    return _CLOCK.sub(lambda call: json.dumps(today.strftime(call[2])), source)
