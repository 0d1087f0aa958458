"""From a request's tokens, as they come, to the pieces of its reply.

A reply is the same however its tokens arrive.
"""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple, Protocol

from tokenizers.decoders import DecodeStream

from mxfour.chat._replies import CONTENT, REASONING
from mxfour.generation._engine import Handle

CALL = "call"

_CONTEXT = 8  # tokens of the prompt, which decide whether a reply's first begins with a space


class Reader(Protocol):
    """As `Reply`."""

    message: dict[str, Any]

    def put(self, *tokens: int) -> list[tuple[str, str]]: ...
    def end(self) -> list[tuple[str, str]]: ...


class PlainText:
    def __init__(self, tokenizer: Any, prompt: Sequence[int]) -> None:
        self.message: dict[str, Any] = {"tool_calls": []}
        self._backend = tokenizer.backend_tokenizer
        self._stream = DecodeStream(skip_special_tokens=True)
        self._held: list[int] = []  # within a character
        self.put(*prompt[-_CONTEXT:])

    def put(self, *tokens: int) -> list[tuple[str, str]]:
        said = ""
        for token in tokens:
            text = self._stream.step(self._backend, token)
            self._held = [*self._held, token] if text is None else []
            said += text or ""
        return [(CONTENT, said)]

    def end(self) -> list[tuple[str, str]]:
        return [(CONTENT, self._backend.decode(self._held))]


class Piece(NamedTuple):
    kind: str  # REASONING, CONTENT or CALL
    value: Any  # text, or the call
    end: int  # how many tokens it took to know it


@dataclass
class Delta:
    """What is new in a choice."""

    choice: "Choice"
    tokens: range
    pieces: list[Piece]
    is_first: bool
    finish: str | None

    def text(self, kind: str) -> str:
        return "".join(piece.value for piece in self.pieces if piece.kind == kind)

    @property
    def calls(self) -> list[Any]:
        return [piece.value for piece in self.pieces if piece.kind == CALL]


@dataclass
class Choice:
    """Its content ends before the first of the `stops`. It takes at most `most` tokens.

    A parser takes a run of tokens in little more time than one. So `in_runs`, for a reply in which
    only `added` tokens change anything, those between them are read together.
    """

    index: int
    handle: Handle
    reader: Reader
    stops: Sequence[str]
    most: int
    added: Container[int]
    in_runs: bool
    count: int = 0  # of the tokens read
    reasoning_count: int = 0
    finish: str | None = None
    pieces: list[Piece] = field(default_factory=list)
    _calls: int = 0
    _thinks: bool = False
    _held: str = ""  # which may be the start of a stop

    def advance(self) -> Delta | None:
        """Raises the request's error."""
        is_done, completion = self.handle.done, self.handle.completion  # in this order
        available, first, said = len(completion.tokens), self.count, len(self.pieces)
        if self.finish or (available == first and not is_done):
            return None
        if self.handle.error:
            raise self.handle.error
        tokens = completion.tokens[first : min(available, self.most)]
        has_stopped = bool(tokens) and tokens[-1] in (self.handle.request.stop_tokens or ())
        for run in self._runs(tokens[:-1] if has_stopped else tokens):
            self.count += len(run)
            if self._take(self.reader.put(*run)):
                break
            if self._thinks:
                self.reasoning_count, self._thinks = self.count, run[0] not in self.added
        else:
            self.count += has_stopped
        is_over = has_stopped or self.count == self.most or is_done
        if is_over and not self.finish and not self._take(self.reader.end()):
            self._release(len(self._held))
            if self._thinks:
                self.reasoning_count = self.count - has_stopped
            self.finish = ("tool_calls" if self._calls else "stop") if has_stopped else "length"
        return Delta(self, range(first, self.count), self.pieces[said:], first == 0, self.finish)

    def whole(self) -> Delta:
        return Delta(self, range(self.count), self.pieces, True, self.finish)

    def _runs(self, tokens: list[int]) -> Iterator[list[int]]:
        for is_added, group in groupby(tokens, self.added.__contains__):
            run = list(group)
            is_apart = is_added or self.stops or not self.in_runs
            yield from ([token] for token in run) if is_apart else [run]

    def _take(self, pieces: list[tuple[str, str]]) -> bool:
        """Whether a stop has come."""
        for kind, text in pieces:
            self._thinks = kind == REASONING
            if self._thinks:
                self._release(len(self._held))
                self.pieces.append(Piece(kind, text, self.count))
            elif self._say(text):
                self.finish = "stop"
                return True
        for call in self.reader.message["tool_calls"][self._calls :]:
            self._release(len(self._held))
            self.pieces.append(Piece(CALL, call | {"index": self._calls}, self.count))
            self._calls += 1
        return False

    def _say(self, text: str) -> bool:
        held = self._held = self._held + text
        stops = self.stops if self.count > self.handle.request.min_new_tokens else ()
        if found := [at for stop in stops if (at := held.find(stop)) >= 0]:
            self._release(min(found))
            return True
        self._release(min((_start_of(stop, held) for stop in stops), default=len(held)))
        return False

    def _release(self, length: int) -> None:
        if length:
            self.pieces.append(Piece(CONTENT, self._held[:length], self.count))
            self._held = self._held[length:]


def _start_of(stop: str, text: str) -> int:
    """Where the longest beginning of `stop` is that the text ends in."""
    at = text.find(stop[0], max(0, len(text) - len(stop)))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at


class Usage(NamedTuple):
    prompt: int
    cached: int
    new: int
    reasoning: int

    @classmethod
    def of(cls, choices: Sequence[Choice], n: int = 1) -> "Usage":
        """A prompt counts once for its `n` choices."""
        return cls(
            sum(len(choice.handle.request.token_ids) for choice in choices[::n]),
            sum(choice.handle.completion.cached_tokens for choice in choices[::n]),
            sum(choice.count for choice in choices),
            sum(choice.reasoning_count for choice in choices),
        )
