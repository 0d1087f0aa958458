"""A run's examples: read, fitted to a length, and some held out."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from mxfour._hub import opened
from mxfour.data._records import read_records
from mxfour.data._tables import Source
from mxfour.models._folder import readable
from mxfour.models._settings import read_config
from mxfour.models._tokenizer import load_tokenizer, stop_tokens
from mxfour.train._batches import hold_out
from mxfour.train._examples import Encoder, Example
from mxfour.train._report import say
from mxfour.train.settings import USUAL_LENGTH, Settings


def examples(
    model: Any, data: Source, *, revision: str | None = None, **settings: Any
) -> list[Example]:
    """What `finetune` would train on with these settings, with none held out.

    `model` is a folder, a Hub id, a GGUF or a loaded model. No weights are read.
    """
    chosen = replace(Settings(**settings), holdout=0)
    with opened(getattr(model, "name_or_path", model), revision, weights=False) as source:
        found = Data(source, chosen, datetime.now())
    found.read(data, None, say, lambda: None)
    return found.examples


class _Whole(NamedTuple):
    """One record."""

    place: str
    examples: list[Example]
    is_text: bool  # which can be split without loss


class Data:
    """`today` is what the chat template is shown."""

    def __init__(self, source: Path, settings: Settings, today: datetime) -> None:
        with readable(source, "config.json") as clean:
            self.config, self.tokenizer = read_config(clean), load_tokenizer(source)
            stops = stop_tokens(clean, self.config, self.tokenizer)
        self.settings = settings
        self._context = getattr(self.config, "max_position_embeddings", 2**20)
        self._encoder = Encoder(self.tokenizer, stops, settings, today)

    def read(
        self,
        data: Source,
        eval_data: Source | None,
        say: Callable[[str], None],
        check: Callable[[], None],
    ) -> None:
        """Every record is checked, and whatever is left out or may surprise is counted aloud."""
        sources = [data] if eval_data is None else [data, eval_data]
        remarks = [defaultdict[str, list[str]](list) for _ in sources]
        wholes = [
            self._encode(source, own, check) for source, own in zip(sources, remarks, strict=True)
        ]
        lengths = (
            len(e.tokens) for own in wholes for w in own if not w.is_text for e in w.examples
        )
        self.length = min(self.settings.max_length or max([USUAL_LENGTH, *lengths]), self._context)
        groups = [self._fit(*each, say) for each in zip(sources, wholes, remarks, strict=True)]
        if eval_data is None:
            self.examples, self.held_out = hold_out(groups[0], self.settings)
        else:
            self.examples, self.held_out = ([e for group in own for e in group] for own in groups)
        if (
            largest := max(int(e.tokens.max()) for e in self.examples + self.held_out)
        ) >= self.config.vocab_size:
            raise ValueError(f"the tokenizer gives id {largest}, beyond the model's vocabulary")

    def _encode(
        self, source: Source, remarks: dict[str, list[str]], check: Callable[[], None]
    ) -> list[_Whole]:
        wholes, unused = [], dict[str, None]()
        places = []
        for record in read_records(source, self.settings.ignore_fields):
            check()
            try:
                found, is_quoted = self._encoder.encode(record)
            except (ValueError, TimeoutError) as error:
                raise ValueError(f"{record.place}: {error}") from None
            wholes.append(whole := _Whole(record.place, found, isinstance(record.content, str)))
            longest = max((len(example.tokens) for example in found), default=0)
            if longest > self._context and not whole.is_text and self.settings.max_length is None:
                raise ValueError(
                    f"{record.place} has {longest:,} tokens, and the model's context is "
                    f"{self._context:,}; shorten or remove it, or have long conversations cut "
                    f"with --max-length {self._context}"
                )
            if is_quoted:
                remarks[
                    "with special tokens spelled out, kept as text (see --special-tokens)"
                ].append(record.place)
            if record.unused:
                unused |= dict.fromkeys(record.unused)
                places.append(record.place)
        if unused:
            remarks[f"with columns that are not used ({', '.join(unused)[:200]})"] = places
        return wholes

    def _fit(
        self,
        source: Source,
        wholes: list[_Whole],
        remarks: dict[str, list[str]],
        say: Callable[[str], None],
    ) -> list[list[Example]]:
        groups: list[list[Example]] = []
        for place, found, is_text in wholes:
            pieces = (
                p for e in found for p in islice(e.pieces(self.length), None if is_text else 1)
            )
            kept = [piece for piece in pieces if piece.trained.any()]
            groups += [[piece] for piece in kept] if is_text else [kept] if kept else []
            if not is_text and any(len(example.tokens) > self.length for example in found):
                remarks[f"cut short at {self.length:,} tokens (--max-length)"].append(place)
            if not kept:
                remarks["left out, having no trainable token"].append(place)
        tokens = sum(len(example.tokens) for group in groups for example in group)
        trained = sum(int(example.trained.sum()) for group in groups for example in group)
        say(
            f"{source}: {len(wholes):,} records, {tokens:,} tokens, {trained:,} of them with a loss"
        )
        for text, places in remarks.items():
            say(f"{len(places):,} of {len(wholes):,} records {text}; the first is {places[0]}")
        if not groups:
            raise ValueError(f"{source} has no example with a token to train on")
        return groups
