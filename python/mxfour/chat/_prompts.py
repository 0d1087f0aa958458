"""From a user's question to the tokens that a model answers."""

import sys
from dataclasses import replace
from datetime import datetime
from typing import Any

from mxfour.chat._template import INSTRUCTIONS, Template
from mxfour.chat._tokens import Tokens
from mxfour.data._records import Conversation


class Prompter:
    """Puts conversations through the chat template, unless that is `raw` or there is none."""

    def __init__(
        self,
        tokenizer: Any,
        system: str | None,
        raw: bool,
        options: dict[str, Any],
        special_tokens: bool = False,
    ) -> None:
        self.tokenizer, self.system, self.tokens = tokenizer, system, Tokens(tokenizer)
        has_template = bool(tokenizer.chat_template) and not raw
        self.template = (
            Template(tokenizer, datetime.now(), options, special_tokens) if has_template else None
        )
        self.why_not = ", which --raw turns off" if raw else ", and this model has none"
        if system is not None:
            self.need_template("--system")
        for name in options:
            self.need_template(name)
        if not raw and not has_template:
            print(
                "This model has no chat template, so it will continue the prompt.", file=sys.stderr
            )

    def need_template(self, what: str) -> Template:
        if self.template is None:
            raise ValueError(f"{what} needs the chat template{self.why_not}")
        return self.template

    def encode(self, asked: Conversation) -> list[int]:
        first = asked.messages[0]
        for text in (self.system or "", *(str(message["content"]) for message in asked.messages)):
            if any("\ud800" <= character <= "\udfff" for character in text):
                raise ValueError("the prompt is not valid UTF-8; check the terminal's encoding")
        if self.template is None and asked == Conversation(
            [{"role": "user", "content": first["content"]}]
        ):
            if not (ids := self.tokenizer(first["content"]).input_ids):
                raise ValueError("the prompt is empty")
            return list(ids)
        if self.system is not None and first["role"] not in INSTRUCTIONS:
            asked = replace(
                asked, messages=[{"role": "system", "content": self.system}, *asked.messages]
            )
        return self.tokens.encode(self.need_template("a conversation").prompt(asked))
