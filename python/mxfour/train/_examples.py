"""From records to tokens, each marked as trained on or not."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mxfour.chat._template import Template
from mxfour.chat._tokens import Tokens, any_of, quote
from mxfour.chat._turns import Turns
from mxfour.data._records import Conversation, Record, template_options
from mxfour.train.settings import Settings


@dataclass(frozen=True, eq=False)
class Example:
    tokens: NDArray[np.int32]
    trained: NDArray[np.bool_]  # never the first token, which nothing predicts
    where: str  # its record

    def pieces(self, length: int) -> Iterator["Example"]:
        """They overlap by one token, so that each token is still predicted once."""
        for first in range(0, len(self.tokens) - 1, length - 1):
            trained = self.trained[first : first + length].copy()
            trained[0] = False
            yield Example(self.tokens[first : first + length].copy(), trained, self.where)


def digest(examples: Iterable[Example]) -> str:
    """Of what the model sees, so a file that is saved again in another form keeps it."""
    hashed = hashlib.sha256()
    for each in examples:
        hashed.update(np.where(each.trained, each.tokens, ~each.tokens).astype("<i4").tobytes())
        hashed.update(b"\xff\xff\xff\x7f")
    return hashed.hexdigest()


class Encoder:
    def __init__(
        self, tokenizer: Any, stops: dict[str, int], settings: Settings, today: datetime
    ) -> None:
        self.tokens, self.special_tokens = Tokens(tokenizer), settings.special_tokens
        self.specials = any_of(
            t.content for t in tokenizer.added_tokens_decoder.values() if t.special
        )
        self.options = template_options(settings.reasoning_effort, settings.chat_template_kwargs)
        self.turns = None
        if tokenizer.chat_template:
            self.turns = Turns(Template(tokenizer, today, self.options, self.special_tokens), stops)
        first, last = tokenizer.bos_token_id, tokenizer.eos_token_id
        self.opening = [first] if tokenizer("a").input_ids[:1] == [first] else []
        self.closing = [] if last is None else [last]

    def encode(self, record: Record) -> tuple[list[Example], bool]:
        """Its examples, whole, and whether it spells out a special token that stays text."""
        if isinstance(record.content, str):
            return self._continuation("", record.content, record.place)
        if self.turns is None:
            prompt, text = self._pair(record.content)
            return self._continuation(prompt, text, record.place)
        ready, is_quoted = self.turns.template.prepare(record.content)
        examples = [
            Example(np.array(each.ids, np.int32), np.array(each.trained, bool), record.place)
            for each in self.turns.tokenize(ready)
        ]
        return examples, is_quoted

    def _pair(self, given: Conversation) -> list[str]:
        texts = [message["content"] for message in given.messages]
        plain = [
            {"role": role, "content": text}
            for role, text in zip(("user", "assistant"), texts, strict=False)
        ]
        if len(texts) != 2 or given != Conversation(plain) or self.options:
            raise ValueError(
                "the model has no chat template; use text, or prompt and completion alone"
            )
        return texts

    def _continuation(self, prompt: str, text: str, where: str) -> tuple[list[Example], bool]:
        quoted = quote([prompt, text], self.specials)
        is_quoted = quoted != [prompt, text] and not self.special_tokens
        prompt, text = quoted if is_quoted else (prompt, text)
        if not text.strip():
            return [], is_quoted
        before, after, _ = self.tokens.answer(prompt, text) if prompt else ([], [], True)
        parts = [before, after] if prompt else self.tokens.parts(text)
        ids = np.concatenate([_ids(part) for part in parts])
        # With `special_tokens`, the text may have these already.
        opening = [] if ids[:1].tolist() == self.opening else self.opening
        is_closed = text.rstrip().endswith(self.tokens.tokenizer.eos_token or ())
        ids = np.concatenate([_ids(opening), ids, _ids([] if is_closed else self.closing)])
        trained = np.ones(len(ids), bool)
        trained[: max(1, len(opening) + len(before))] = False
        return [Example(ids, trained, where)], is_quoted


def _ids(tokens: Any) -> NDArray[np.int32]:
    return np.asarray(tokens, np.int32)
