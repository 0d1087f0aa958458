"""What a reply may be, as a grammar for llguidance in the model's own format of replies.

The reasoning is always free. Each format here is one that `Reply` parses.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from mxfour.chat import _dsml
from mxfour.chat._template import OPENS_THOUGHT
from mxfour.chat._tokens import any_of

MAX_GRAMMAR_BYTES = 2**18

_ANY = "/(?s:.*)/"
_LIMITS = LLParserLimits(verbose_errors=False)
# With free whitespace, a model that would rather not go on can write it for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@dataclass(frozen=True)
class Allowed:
    answer: bool = True
    schema: Mapping[str, Any] | None = None  # of the answer
    functions: Sequence[Mapping[str, Any]] = ()  # that it may call
    several: bool = True  # calls


class Grammar:
    """`added` has the tokenizer's added tokens, and `ending` is the end of the prompt."""

    def __init__(self, allowed: Allowed, added: Mapping[str, int], ending: str) -> None:
        self._allowed, self._added, self._ending = allowed, added, ending
        self._rules: list[str] = []
        self._schemas: list[dict[str, Any]] = []

    def masks(self, tokens: LLTokenizer, count: int) -> list[Callable[[list[int]], bytes]]:
        """For so many requests. Raises ValueError if llguidance cannot keep to a schema."""
        start = self._harmony() if "<|channel|>" in self._added else self._tagged()
        lark = "\n".join([f"start: {start}", *self._rules])
        source = json.dumps({"grammars": [{"lark_grammar": lark}, *self._schemas]})
        if len(source) > MAX_GRAMMAR_BYTES:
            raise ValueError(f"the schemas go past the limit of {MAX_GRAMMAR_BYTES:,} bytes")
        matcher = LLMatcher(tokens, source, log_level=0, limits=_LIMITS)
        _check(matcher)
        return [_Mask(matcher.deep_copy()) for _ in range(count)]

    def _harmony(self) -> str:
        say, text, options = self._say, self._terminal(_ANY), []
        again = say("<|end|><|start|>assistant")
        if (schema := self._allowed.schema) is not None and self._allowed.answer:
            headers = say("<|channel|>final"), say("<|channel|>final <|constrain|>json")
            options.append(f"{_either(headers)} {say('<|message|>')} {self._json(schema, True)}")
        elif self._allowed.answer:
            options.append(f"{say('<|channel|>final<|message|>')} {text}")
        preamble = f"{say('<|channel|>commentary<|message|>')} {text} {again}"
        for function in self._allowed.functions:
            to = f" to=functions.{function['name']}"  # as the model writes it, and the template
            headers = (
                say(f"<|channel|>commentary{to} <|constrain|>json<|message|>"),
                say(f"{to}<|channel|>commentary json<|message|>"),
            )
            before = f"({preamble})? " * (self._allowed.answer and schema is None)
            options.append(f"{before}{_either(headers)} {self._arguments(function)}")
        return f"({say('<|channel|>analysis<|message|>')} {text} {again})? {_either(options)}"

    def _tagged(self) -> str:
        allowed, options = self._allowed, []
        is_dsml = _dsml.MARK in self._added
        opening = _dsml.OPEN if is_dsml else "<tool_call>"
        speaks = allowed.answer and allowed.schema is None
        if speaks:
            options.append(self._text_without(opening))
        elif allowed.answer:
            options.append(self._json(allowed.schema, True))
        if allowed.functions:
            first = self._until(opening) if speaks else self._say("\n\n" * is_dsml + opening)
            options.append(f"{first} {self._dsml_calls() if is_dsml else self._tagged_calls()}")
        return f"{self._thought()} {_either(options)}"

    def _thought(self) -> str:
        rest = self._until("</think>") + self._terminal(r"/\n{1,2}/") + "?"
        if OPENS_THOUGHT.search(self._ending):
            return rest
        is_closed = self._ending.rstrip().endswith("</think>")
        can_open = "<think>" in self._added and not is_closed
        return f"({self._say('<think>')} {rest})?" if can_open else ""

    def _tagged_calls(self) -> str:
        say = self._say
        calls = [
            say(f'\n{{"name": {json.dumps(each["name"])}, "arguments": ') + self._arguments(each)
            for each in self._allowed.functions
        ]
        call = self._rule(_either(calls) + say("}\n</tool_call>"))
        return call + ("(" + say("\n<tool_call>") + call + ")*") * self._allowed.several

    def _dsml_calls(self) -> str:
        calls = [
            self._say(f'\n<{_dsml.MARK}invoke name="{each["name"]}">') + self._parameters(each)
            for each in self._allowed.functions
        ]
        call = self._rule(_either(calls) + self._say(f"\n</{_dsml.MARK}invoke>"))
        return call + "+" * self._allowed.several + self._say(f"\n{_dsml.CLOSE}")

    def _parameters(self, function: Mapping[str, Any]) -> str:
        """Each stands apart, as bare text if it is any string, and otherwise as JSON."""
        whole, close = function.get("parameters", {}), f"</{_dsml.MARK}parameter>"
        shared = {name: whole[name] for name in ("$defs", "definitions") if name in whole}
        known = {*shared, "type", "properties", "required", "additionalProperties"}
        beyond = whole.keys() - known - {"title", "description", "$schema"}
        properties, required = whole.get("properties", {}), whole.get("required", [])
        is_plain = isinstance(properties, dict) and isinstance(required, list)
        if not is_plain or not all(isinstance(each, dict) for each in properties.values()):
            raise ValueError(f"the parameters of {function['name']} are no schema of an object")
        if beyond and function.get("strict"):
            raise ValueError(f"this model's calls cannot keep to {min(beyond)} of the parameters")
        parts = []
        for name, schema in properties.items():
            plain = {own: each for own, each in schema.items() if own not in _ANNOTATIONS}
            is_text = plain == {"type": "string"}
            head = f'\n<{_dsml.MARK}parameter name="{name}" string="{json.dumps(is_text)}">'
            value = (
                self._until(close)
                if is_text
                else self._json(shared | schema, bool(function.get("strict"))) + self._say(close)
            )
            parts.append(f"({self._say(head)} {value}){'' if name in required else '?'}")
        return " ".join(parts)

    def _arguments(self, function: Mapping[str, Any]) -> str:
        schema = function.get("parameters", {"additionalProperties": False})
        return self._json({"type": "object"} | schema, bool(function.get("strict")))

    def _json(self, schema: Any, is_strict: bool) -> str:
        """Unless it is strict, keywords that llguidance lacks are passed over."""
        name = f"schema{len(self._schemas)}"
        settings = _LAYOUT | {"lenient": not is_strict, "coerce_one_of": not is_strict}
        self._schemas.append({"name": name, "json_schema": {**schema, "x-guidance": settings}})
        return f" @{name} "

    def _say(self, text: str) -> str:
        """With each added token in it as that token."""
        words = (
            f"<[{self._added[part]}]>" if part in self._added else json.dumps(part)
            for part in self._split(text)
        )
        return f" {' '.join(words)} "

    def _split(self, text: str) -> list[str]:
        marks = any_of(mark for mark in self._added if mark in text and mark.strip())
        return [part for part in re.split(f"({marks.pattern})", text) if part]

    def _text_without(self, tag: str) -> str:
        return self._terminal(f"{_ANY} & ~({_ANY} {json.dumps(tag)} {_ANY})")

    def _until(self, tag: str) -> str:
        """The lexer is greedy, so the tag's first letters must be of one terminal with the text."""
        text, lead = self._text_without(tag), self._split(tag)[0]
        if lead in self._added:
            return f"{text} {self._say(tag)}"
        return self._terminal(f"{text} {json.dumps(lead)}") + self._say(tag[len(lead) :])

    def _terminal(self, body: str) -> str:
        self._rules.append(f"T{len(self._rules)}: {body}")
        return f" T{len(self._rules) - 1}"

    def _rule(self, body: str) -> str:
        self._rules.append(f"r{len(self._rules)}: {body}")
        return f" r{len(self._rules) - 1}"


_ANNOTATIONS = ("title", "description", "default", "examples")


def _either(options: Sequence[str]) -> str:
    return f"({' | '.join(options)})"


class _Mask:
    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher, self._seen = matcher, 0

    def __call__(self, tokens: list[int]) -> bytes:
        self._matcher.consume_tokens(tokens[self._seen :])
        self._seen = len(tokens)
        mask = self._matcher.compute_bitmask()
        _check(self._matcher)
        return mask


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise ValueError(f"the schema cannot be kept to: {matcher.get_error().splitlines()[0]}")
