"""Finds what the assistant writes in a conversation, as the model's chat template renders it."""

import json
import re
from datetime import datetime
from os.path import commonprefix
from typing import Any

from mxfour.data._records import Message
from mxfour.models._folder import blaming

Span = tuple[int, int]

# Replaced in the template's text, because some releases of transformers pass it no functions.
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")


class Chat:
    """`today` stands in for the clock, which some templates read, so that a run can be repeated."""

    def __init__(self, tokenizer: Any, specials: re.Pattern[str], today: datetime) -> None:
        self.tokenizer, self.specials, self.today = tokenizer, specials, today

    def render(
        self, messages: list[Message], context: int, tools: list[Any] | None
    ) -> tuple[str, list[Span]]:
        """The text, and the assistant's parts of it after the first `context` messages.

        A part starts where a prompt would end, and takes in the token that ends the turn.
        """
        text = self._text(messages, tools)
        turns = [
            index
            for index, message in enumerate(messages)
            if message["role"] == "assistant" and index >= context and _has_substance(message)
        ]
        spans = self._by_growth(text, messages, turns, tools)
        if spans is None:
            spans = self._by_headers(text, messages, turns)
        return text, [(start, start + len(text[start:end].rstrip())) for start, end in spans]

    def _text(self, messages: list[Message], tools: list[Any] | None, prompt: bool = False) -> str:
        with blaming("the chat template"):
            template = self.tokenizer.get_chat_template(None, tools)
            return self.tokenizer.apply_chat_template(
                messages,
                tools=tools,
                add_generation_prompt=prompt,
                tokenize=False,
                chat_template=_CLOCK.sub(self._frozen, template),
            )

    def _frozen(self, call: re.Match[str]) -> str:
        return json.dumps(self.today.strftime(call[2]))

    def _by_growth(
        self, text: str, messages: list[Message], turns: list[int], tools: list[Any] | None
    ) -> list[Span] | None:
        """For templates under which a longer conversation only adds to a shorter one's text."""
        spans = []
        for turn in turns:
            if turn == 0:
                return None
            before = self._text(messages[:turn], tools, prompt=True)
            through = self._text(messages[: turn + 1], tools)
            if not (text.startswith(through) and through.startswith(before)):
                return None
            spans.append((len(before), len(through)))
        return spans

    def _by_headers(self, text: str, messages: list[Message], turns: list[int]) -> list[Span]:
        """For those, like gpt-oss's, that rewrite earlier turns but open each with one token."""
        question = [{"role": "user", "content": "?"}]
        answered = self._text([*question, {"role": "assistant", "content": "!"}], None)
        opened = commonprefix([self._text(question, None, prompt=True), answered])  # noqa: RUF071
        header = opened.removeprefix(self._text(question, None))
        found: list[Span] = []
        if opener := self.specials.match(header):
            one = f"{re.escape(header)}(?:(?!{re.escape(opener[0])}).)*"
            runs = re.finditer(f"(?:{one})+", text, re.DOTALL)
            found = [(run.start() + len(header), run.end()) for run in runs]

        # Neighbouring messages of the assistant make one run.
        runs_of: dict[int, int] = {}
        count = 0
        for index, message in enumerate(messages):
            if message["role"] == "assistant":
                count += index - 1 not in runs_of
                runs_of[index] = count - 1
        if len(found) != count:
            raise ValueError("the assistant's turns cannot be found in the chat template's text")
        return [found[run] for run in sorted({runs_of[turn] for turn in turns})]


def _has_substance(message: Message) -> bool:
    return any(str(value).strip() for name, value in message.items() if name != "role" and value)
