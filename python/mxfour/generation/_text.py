"""Between a user's text and a model's tokens."""

import sys
from functools import lru_cache
from typing import Any

from mxfour.data._records import Message
from mxfour.models._folder import blaming
from mxfour.models._tokenizer import Quoting

REASONING, ANSWER = "reasoning", "answer"


class Prompter:
    """Puts conversations through the chat template, unless that is `raw` or there is none."""

    def __init__(self, tokenizer: Any, system: str | None, raw: bool) -> None:
        self.tokenizer, self.system, self.quoting = tokenizer, system, Quoting(tokenizer)
        self.has_template = bool(tokenizer.chat_template) and not raw
        self.why_not = ", which --raw turns off" if raw else ", and this model has none"
        if system is not None:
            self.need_template("--system")
        if not raw and not self.has_template:
            print(
                "This model has no chat template, so it will continue the prompt.", file=sys.stderr
            )

    def need_template(self, what: str) -> None:
        if not self.has_template:
            raise ValueError(f"{what} needs the chat template{self.why_not}")

    def encode(self, prompt: str | list[Message], tools: list[Any] | None = None) -> list[int]:
        if isinstance(prompt, str) and not self.has_template:
            if not (ids := self.tokenizer(_checked(prompt)).input_ids):
                raise ValueError("the prompt is empty")
            return list(ids)
        self.need_template("a conversation")
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if self.system is not None and messages[0]["role"] not in ("system", "developer"):
            messages = [{"role": "system", "content": self.system}, *messages]
        for message in messages:
            _checked(message["content"])
        quoted, tools = self.quoting.quote(messages), self.quoting.quote(tools)
        with blaming("the chat template"):
            text = self.tokenizer.apply_chat_template(
                quoted, tools=tools, add_generation_prompt=True, tokenize=False
            )
        return self.quoting.encode(text)[0]


def _checked(text: str) -> str:
    if any("\ud800" <= character <= "\udfff" for character in text):
        raise ValueError("the prompt is not valid UTF-8; check the terminal's encoding")
    return text


class Detokenizer:
    """Text as tokens come, holding back a character until all its bytes are there."""

    def __init__(self, tokenizer: Any, skip_special_tokens: bool) -> None:
        self.tokenizer, self.skips = tokenizer, skip_special_tokens
        self.given: list[int] = []  # the last few, on which a leading space may depend
        self.held: list[int] = []

    def put(self, token: int) -> str:
        self.held.append(token)
        return "" if self._decode(self.given + self.held).endswith("\ufffd") else self.flush()

    def flush(self) -> str:
        text = self._decode(self.given + self.held)[len(self._decode(self.given)) :]
        self.given, self.held = self.held if text else self.given, []
        return text

    def _decode(self, tokens: list[int]) -> str:
        options = {"skip_special_tokens": self.skips, "clean_up_tokenization_spaces": False}
        return str(self.tokenizer.decode(tokens, **options))


@lru_cache(1)
def _marks(tokenizer: Any) -> dict[int, str]:
    """The added tokens, or none if the model has no channels."""
    marks = {key: token.content for key, token in tokenizer.added_tokens_decoder.items()}
    return marks if "<|channel|>" in marks.values() else {}


class Channels:
    """Sorts a reply into reasoning and answer, by gpt-oss's headers."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.text = tokenizer, Detokenizer(tokenizer, True)
        self.marks = _marks(tokenizer)
        self.header: list[int] | None = None  # while inside one
        self.channel = ANSWER
        self.parts = {REASONING: "", ANSWER: ""}

    def put(self, token: int) -> tuple[str, str]:
        """The channel, and its new text."""
        mark = self.marks.get(token)
        if self.header is None and mark in ("<|start|>", "<|channel|>"):
            self.header = []
            return self.flush()
        if self.header is None:
            return self._add(self.text.put(token))
        if mark != "<|message|>":
            self.header.append(token)
            return self.channel, ""
        header, self.header = self.tokenizer.decode(self.header), None
        self.channel = REASONING if "analysis" in header else ANSWER
        return self._add("\n" if self.parts[self.channel] else "")

    def flush(self) -> tuple[str, str]:
        return self._add(self.text.flush())

    def _add(self, text: str) -> tuple[str, str]:
        self.parts[self.channel] += text
        return self.channel, text
