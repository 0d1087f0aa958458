"""From records to tokens, each marked as trained on or not."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mxfour.data._records import Record, read_records
from mxfour.models._tokenizer import Quoting
from mxfour.train._chat import Chat


class Example(NamedTuple):
    ids: NDArray[np.int32]
    trained: NDArray[np.bool_]  # never the first token, which nothing predicts


def digest(examples: Iterable[Example]) -> str:
    """Of what the model sees, so a file that is saved again in another form keeps it."""
    hashed = hashlib.sha256()
    for example in examples:
        hashed.update(np.where(example.trained, example.ids, ~example.ids).astype("<i4").tobytes())
        hashed.update(b"\xff\xff\xff\x7f")
    return hashed.hexdigest()


class Encoder:
    def __init__(
        self, tokenizer: Any, max_length: int, special_tokens: bool, today: datetime
    ) -> None:
        self.tokenizer, self.max_length, self.special_tokens = tokenizer, max_length, special_tokens
        self.quoting = Quoting(tokenizer)
        self.chat = Chat(tokenizer, self.quoting.specials, today)
        first, last = tokenizer.bos_token_id, tokenizer.eos_token_id
        self.opening = [first] if tokenizer("a").input_ids[:1] == [first] else []
        self.closing = [] if last is None else [last]

    def read(
        self, path: Path, say: Callable[[str], None], check: Callable[[], None]
    ) -> list[Example]:
        """Every record is checked, and whatever is lost or may surprise is counted aloud."""
        examples: list[Example] = []
        remarks: list[list[str]] = [[], [], []]
        cut, empty, quoted = remarks
        count = 0
        for record in read_records(path):
            count += 1
            check()
            try:
                safe = self._quote(record)
                whole = self._encode(safe)
            except ValueError as error:
                raise ValueError(f"{record.place}: {error}") from None
            pieces = islice(self._pieces(whole), 1 if record.text is None else None)
            kept = [piece for piece in pieces if piece.trained.any()]
            examples += kept
            if record.text is None and len(whole.ids) > self.max_length:
                cut.append(record.place)
            if not kept:
                empty.append(record.place)
            if safe != record:
                quoted.append(record.place)

        tokens = sum(len(example.ids) for example in examples)
        trained = sum(int(example.trained.sum()) for example in examples)
        say(f"{path}: {count:,} records, {tokens:,} tokens, {trained:,} of them with a loss")
        texts = (
            f"cut short at {self.max_length:,} tokens (--max-length)",
            "left out, having no trainable token",
            "with special tokens spelled out, kept as text (see --special-tokens)",
        )
        for places, text in zip(remarks, texts, strict=True):
            if places:
                say(f"{len(places):,} of {count:,} records {text}; the first is {places[0]}")
        if not examples:
            raise ValueError(f"{path} has no example with a token to train on")
        return examples

    def _quote(self, record: Record) -> Record:
        quoted = Record(**self.quoting.quote(vars(record)) | {"place": record.place})
        return record if self.special_tokens else quoted

    def _encode(self, record: Record) -> Example:
        if record.text is not None:
            return self._continuation("", record.text)
        if not self.tokenizer.chat_template:
            if record.context != 1 or len(record.messages) != 2:
                raise ValueError(
                    "the model has no chat template; use text, or prompt and completion"
                )
            return self._continuation(*(message["content"] for message in record.messages))
        text, spans = self.chat.render(record.messages, record.context, record.tools)
        ids, ranges = self.quoting.encode(text)
        starts, ends = np.array(ranges, dtype=np.int64).reshape(-1, 2).T
        trained = np.zeros(len(ids), dtype=bool)
        for start, end in spans:
            trained |= (ends > start) & (starts < end)
        return Example(np.array(ids, dtype=np.int32), trained)

    def _continuation(self, prompt: str, text: str) -> Example:
        ids, ranges = self.quoting.encode(prompt + text)
        trained = [False] * len(self.opening) + [end > len(prompt) for _, end in ranges]
        trained += [True] * len(self.closing)
        return Example(
            np.array(self.opening + ids + self.closing, dtype=np.int32),
            np.array(trained, dtype=bool) & bool(text.strip()),
        )

    def _pieces(self, whole: Example) -> Iterator[Example]:
        """They overlap by one token, so that each token is still predicted once."""
        for first in range(0, len(whole.ids) - 1, self.max_length - 1):
            part = slice(first, first + self.max_length)
            trained = whole.trained[part].copy()
            trained[0] = False
            yield Example(whole.ids[part].copy(), trained)
