"""The names that a request's `model` may have: the model, and its adapters."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from llguidance import LLTokenizer, hf

from mxfour.chat._template import Template
from mxfour.chat._tokens import Tokens, any_of, quote
from mxfour.data._records import Conversation
from mxfour.generation._engine import FixedEngine, context_of
from mxfour.generation._request import Request, own_stop_tokens
from mxfour.models._folder import tokenizer_files
from mxfour.models._source import Source
from mxfour.models._tokenizer import load_tokenizer
from mxfour.serve._errors import Refusal
from mxfour.serve._grammar import Allowed, Grammar
from mxfour.serve._options import Options

MAX_ADAPTERS = 64

_ENDING = 16  # tokens of a prompt, which show whether it opens the reasoning


class Vocabulary:
    """A tokenizer, with all that is made from it once. Text that it is given stays text."""

    def __init__(self, tokenizer: Any, model: Any, longest: int) -> None:
        self.tokenizer, self.longest, self.size = tokenizer, longest, model.config.vocab_size
        self.added: dict[str, int] = tokenizer.get_added_vocab()
        self.added_ids = set(self.added.values())
        ends = dict.fromkeys([*own_stop_tokens(model), tokenizer.eos_token_id])
        self.ends = [token for token in ends if token is not None and token < self.size]
        self._tokens = Tokens(tokenizer)
        self._template: tuple[date, Template] | None = None

    @cached_property
    def for_grammars(self) -> LLTokenizer:
        size = max(self.size, len(self.tokenizer))
        return hf.from_tokenizer(self.tokenizer, size, self.ends or None)

    def bytes_of(self, token: int) -> bytes:
        return self.for_grammars.decode_bytes([token])

    def encode_text(self, text: str) -> list[int]:
        added = self.tokenizer.added_tokens_decoder.values()
        marks = (
            self._todays_template().marks
            if self.tokenizer.chat_template
            else any_of(token.content for token in added if token.special)
        )
        return [*self.tokenizer("").input_ids, *self._encode(quote(text, marks))]

    def encode_chat(self, conversation: Conversation) -> list[int]:
        if not self.tokenizer.chat_template:
            raise ValueError("this model has no chat template; use /v1/completions")
        return self._encode(self._todays_template().prompt(conversation))

    def masks(
        self, allowed: Allowed, prompt: Sequence[int], count: int
    ) -> list[Callable[[list[int]], bytes]]:
        ending = self.tokenizer.backend_tokenizer.decode(prompt[-_ENDING:], False)
        return Grammar(allowed, self.added, ending).masks(self.for_grammars, count)

    def _todays_template(self) -> Template:
        if self._template is None or self._template[0] != date.today():
            self._template = date.today(), Template(self.tokenizer, datetime.now(), {})
        return self._template[1]

    def _encode(self, text: str) -> list[int]:
        ids: list[int] = []
        for part in self._tokens.parts(text):
            ids += part
            if len(ids) >= self.longest:
                raise _too_long(f"the prompt has at least {len(ids)} tokens", self.longest)
        return ids


@dataclass(frozen=True)
class Served:
    name: str
    model: Any
    vocabulary: Vocabulary
    adapter: str | None
    ignored_fields: Collection[str]

    def requests(
        self, options: Options, prompts: list[list[int]], most: int | None, **more: Any
    ) -> list[Request]:
        """Without a `most`, a reply may fill the context."""
        requests, longest = [], self.vocabulary.longest
        for request in options.requests(self.model, self.vocabulary.ends, prompts):
            length = len(request.token_ids)
            new = max(longest - length if most is None else most, 1)
            if length + new > longest:
                raise _too_long(f"the prompt has {length} tokens, and {new} more may come", longest)
            requests.append(replace(request, max_new_tokens=new, adapter=self.adapter, **more))
        return requests


def _too_long(what: str, longest: int) -> Refusal:
    return Refusal(f"{what}; the most in all is {longest}", code="context_length_exceeded")


class Models:
    """`name` stands for the source's model, with the source's adapter if it has one."""

    def __init__(
        self,
        name: str,
        model: Any,
        engine: FixedEngine,
        source: Source,
        ignored_fields: Collection[str],
        any_base: bool,
    ) -> None:
        self._engine, self._folder, self._any_base = engine, source.folder, any_base
        longest = min(context_of(model), engine.cache_tokens)
        vocabulary = Vocabulary(load_tokenizer(source.folder), model, longest)
        self._base = Served(name, model, vocabulary, None, ignored_fields)
        self.name, self.by_name = name, {name: self._base}
        if source.adapter is not None:
            self.add(self.prepare(name, source.adapter), source.adapter)

    def find(self, name: str | None) -> Served:
        if (found := self.by_name.get(self.name if name is None else name)) is None:
            message = f"there is no model {name!r}; there are {', '.join(self.by_name)}"
            raise Refusal(message, "model", 404, "model_not_found")
        return found

    def prepare(self, name: str, adapter: Path) -> Served:
        """What needs no device. An adapter may bring its own tokenizer or chat template."""
        base = self._base
        if not tokenizer_files(adapter):
            return replace(base, name=name, adapter=name)
        own = Vocabulary(load_tokenizer(self._folder, adapter), base.model, base.vocabulary.longest)
        return replace(base, name=name, adapter=name, vocabulary=own)

    # These two are for the engine's thread. Readers see `by_name` whole, as it was or as it is.

    def add(self, served: Served, adapter: Path) -> None:
        if served.name not in self.by_name and len(self.by_name) > MAX_ADAPTERS:
            raise ValueError(f"the most adapters at once is {MAX_ADAPTERS}; unload one")
        self._engine.load_adapter(served.name, adapter, any_base=self._any_base)
        self.by_name = self.by_name | {served.name: served}

    def remove(self, name: str) -> None:
        self.find(name)
        self.by_name = {own: each for own, each in self.by_name.items() if own != name}
        self._engine.unload_adapter(name)
