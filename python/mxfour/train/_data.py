"""A run's examples: read, fitted to a length, and some held out."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime
from itertools import islice
from typing import Any, NamedTuple

from mxfour.data._records import read_records
from mxfour.data._tables import Source, name_of, sources_of
from mxfour.models._folder import readable
from mxfour.models._origin import origin_of
from mxfour.models._settings import read_config
from mxfour.models._source import Source as ModelSource
from mxfour.models._source import open_source
from mxfour.models._tokenizer import load_tokenizer, stop_tokens
from mxfour.train._batches import hold_out, weighted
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
    origin, sources = origin_of(model), sources_of(data)
    name = getattr(model, "name_or_path", model)
    with open_source(name, revision or origin.revision, origin.adapter, weights=False) as source:
        found = Data(source, chosen, datetime.now())
    found.read(sources, None, say, lambda: None)
    return found.examples


class _Whole(NamedTuple):
    """One record."""

    place: str
    examples: list[Example]
    is_text: bool  # which can be split without loss


class Data:
    """`today` is what the chat template is shown."""

    def __init__(self, source: ModelSource, settings: Settings, today: datetime) -> None:
        with readable(source.folder, "config.json") as clean:
            self.config, self.tokenizer = (
                read_config(clean),
                load_tokenizer(source.folder, source.adapter),
            )
            stops = stop_tokens(clean, self.config, self.tokenizer)
        self.settings = settings
        self._context = getattr(self.config, "max_position_embeddings", 2**20)
        self._encoder = Encoder(self.tokenizer, stops, settings, today)

    def read(
        self,
        data: list[Source],
        eval_data: list[Source] | None,
        say: Callable[[str], None],
        check: Callable[[], None],
        weights: Sequence[float] | None = None,
    ) -> None:
        """Every record is checked, and whatever is left out or may surprise is counted aloud."""
        sources = data + (eval_data or [])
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
            kept, self.held_out = hold_out(groups, self.settings)
        else:
            kept, self.held_out = (
                groups[: len(data)],
                [e for own in groups[len(data) :] for g in own for e in g],
            )
        self.examples = weighted(kept, weights or [1] * len(data), self.settings.seed)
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
            f"{name_of(source)}: {len(wholes):,} records, {tokens:,} tokens, "
            f"{trained:,} of them with a loss"
        )
        for text, places in remarks.items():
            say(f"{len(places):,} of {len(wholes):,} records {text}; the first is {places[0]}")
        if not groups:
            raise ValueError(f"{name_of(source)} has no example with a token to train on")
        return groups
