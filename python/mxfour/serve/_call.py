"""What each of the three APIs makes of a request, and what two of them share."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar

from mxfour.generation._engine import Handle
from mxfour.generation._request import Request
from mxfour.serve._choices import Choice, Delta, Reader, Usage
from mxfour.serve._errors import Refusal
from mxfour.serve._models import Served
from mxfour.serve._options import Options

Json = dict[str, Any]
Event = Json | str  # of a stream

_NEVER = -9999.0  # for minus infinity, which JSON lacks


class Call(ABC):
    """Making one checks the request and renders its prompts, which may take a while."""

    PREFIX: ClassVar[str]  # of its id

    requests: list[Request]
    n = 1
    in_runs = True  # as in Choice

    def __init__(self, options: Options, served: Served) -> None:
        self.options, self.served, self.vocabulary = options, served, served.vocabulary
        self.id, self.created = self.PREFIX + secrets.token_hex(12), int(time.time())
        self.choices: Sequence[Choice] = ()  # once they are under way

    @abstractmethod
    def reader(self, request: Request) -> Reader: ...

    def begin(self, handles: Sequence[Handle], readers: Sequence[Reader]) -> None:
        stops, added = self.options.stops, self.vocabulary.added_ids
        self.choices = [
            Choice(i, handle, readers[i], stops, self.most_of(handle.request), added, self.in_runs)
            for i, handle in enumerate(handles)
        ]

    def most_of(self, request: Request) -> int:
        """How many of its new tokens the reply may have."""
        return request.max_new_tokens

    @abstractmethod
    def whole(self) -> Json: ...

    def opening(self) -> Iterable[Event]:
        return ()

    @abstractmethod
    def events(self, delta: Delta) -> Iterable[Event]: ...

    @abstractmethod
    def closing(self) -> Iterable[Event]: ...

    @abstractmethod
    def failure(self, refusal: Refusal) -> Iterable[Event]: ...

    def scored(self, token: int, log_prob: float) -> Json:
        spelled = self.vocabulary.bytes_of(token)
        text = spelled.decode(errors="replace")
        return {"token": text, "logprob": max(log_prob, _NEVER), "bytes": list(spelled)}

    def log_probs(self, choice: Choice, places: Iterable[int]) -> list[Json]:
        """As the chat API and the Responses API have them."""
        done, entries = choice.handle.completion, []
        for at in places:
            top = done.top_log_probs[at].items() if done.top_log_probs else ()
            own = self.scored(done.tokens[at], done.log_probs[at])
            entries.append(own | {"top_logprobs": [self.scored(*each) for each in top]})
        return entries


class ChoicesCall(Call):
    """The chat and completions APIs, which answer with a list of choices."""

    OBJECTS: ClassVar[tuple[str, str]]  # whole, and in a stream

    gives_ids = False

    @abstractmethod
    def choice(self, delta: Delta, is_whole: bool) -> Json: ...

    def whole(self) -> Json:
        choices = [self._choice(each.whole(), True) for each in self.choices]
        return self.envelope(self.OBJECTS[0], choices, True)

    def events(self, delta: Delta) -> Iterator[Event]:
        counts = self.options.stream_options.continuous_usage_stats
        yield self.envelope(self.OBJECTS[1], [self._choice(delta, False)], counts)

    def closing(self) -> Iterator[Event]:
        if self.options.stream_options.include_usage:
            yield self.envelope(self.OBJECTS[1], [], True)
        yield "[DONE]"

    def failure(self, refusal: Refusal) -> Iterable[Event]:
        return {"error": refusal.body}, "[DONE]"

    def _choice(self, delta: Delta, is_whole: bool) -> Json:
        own, handle = self.choice(delta, is_whole), delta.choice.handle
        if self.gives_ids:
            own["token_ids"] = handle.completion.tokens[delta.tokens.start : delta.tokens.stop]
            own["prompt_token_ids"] = handle.request.token_ids if delta.is_first else None
        return {"index": delta.choice.index, **own, "finish_reason": delta.finish}

    def envelope(self, kind: str, choices: list[Json], counts: bool) -> Json:
        found = {"id": self.id, "object": kind, "created": self.created, "model": self.served.name}
        return found | {"choices": choices, "usage": self._usage() if counts else None}

    def _usage(self) -> Json:
        usage = Usage.of(self.choices, self.n)
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.new,
            "total_tokens": usage.prompt + usage.new,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        }
