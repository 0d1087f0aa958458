"""A model's chat template, given each conversation in the form that it shows whole.

What a template can show is found by rendering small conversations, not from a list of templates.
"""

import json
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from functools import cache, cached_property, lru_cache
from itertools import takewhile
from typing import Any

from mxfour.chat import _harmony, _tools
from mxfour.chat._marks import Marks
from mxfour.chat._render import Renderer
from mxfour.chat._tokens import any_of, quote
from mxfour.data._messages import REASONING_NAMES, Message
from mxfour.data._records import Conversation

INSTRUCTIONS = ("system", "developer")
OPENS_THOUGHT = re.compile(r"<think>\s*\Z")

_THOUGHT = re.compile(r"\s*(<think>)?(.*?)</think>\s*(.*)", re.DOTALL)
_QUESTION, _ANSWER = {"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}
_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "f",
            "description": "F.",
            "parameters": {"type": "object", "properties": {}},
        },
    }
]


class Template:
    """`options` hold where a conversation gives none of that name. With `special_tokens`, those
    that a message spells out count as such."""

    def __init__(
        self, tokenizer: Any, today: datetime, options: dict[str, Any], special_tokens: bool = False
    ) -> None:
        self.tokenizer, self.options, self.special_tokens = tokenizer, options, special_tokens
        self._render = Renderer(tokenizer, today)
        self._source = self._render.source([])
        self._is_harmony = _harmony.is_template(self._source)
        self._fitted_tools = lru_cache(64)(self._fit_tools)
        self._shows = cache(self._probe_roles)

        # The assistant's own text is given a template's other tokens, such as those around a call.
        added = [t for t in tokenizer.added_tokens_decoder.values() if len(t.content.strip()) > 1]
        plain = self._try([_QUESTION, _ANSWER, _QUESTION], prompt=True)
        plain += self._try([{"role": "system", "content": "."}, _QUESTION])
        roles = [t.content for t in added if t.special or t.content in plain]
        rest = self._source + self._try(_exchange(1, {}, ""), _TOOLS)
        self._own_marks = any_of(roles)
        self.marks = any_of([*roles, *(t.content for t in added if t.content in rest)])

    def prompt(self, conversation: Conversation) -> str:
        """For the next turn, with nothing left out but earlier turns' reasoning."""
        ready, _ = self.prepare(conversation)
        self.check(ready, self.marked(ready, prompt=True)[0], range(len(ready.messages)))
        return self.text(ready, prompt=True)

    def prepare(self, given: Conversation) -> tuple[Conversation, bool]:
        """As the other methods take it, and whether it spells out a token that now stays text."""
        messages = [self._with_reasoning_apart(message) for message in given.messages]
        parts: tuple[Any, ...] = messages, given.tools, self.options | given.options
        marks = (self._own_marks if m["role"] == "assistant" else self.marks for m in messages)
        quoted: tuple[Any, ...] = (
            list(map(quote, messages, marks)),
            *(quote(part, self.marks) for part in parts[1:]),
        )
        messages, tools, options = parts if self.special_tokens else quoted
        if self._is_harmony and options.get("reasoning_effort", "low") not in _harmony.EFFORTS:
            raise ValueError(
                f"reasoning_effort must be low, medium or high; got {options['reasoning_effort']!r}"
            )
        messages = self._with_instructions(messages)
        if any("tool_calls" in message for message in messages) and not self._shows_two_calls:
            messages = list(_one_call_at_a_time(messages))
        tools = tools and self._fitted_tools(json.dumps(tools))
        return Conversation(messages, tools, options), not self.special_tokens and quoted != parts

    def text(self, ready: Conversation, prompt: bool = False) -> str:
        messages, preambles = list(map(self._spelled, ready.messages)), list[str]()
        if self._is_harmony:
            messages, preambles = _harmony.without_preambles(messages)
        return _harmony.with_preambles(
            self._render(messages, ready.tools, ready.options, prompt), preambles
        )

    def marked(
        self, ready: Conversation, prompt: bool = False
    ) -> tuple[list[tuple[int, str]], str]:
        """Each message's fields that are left out, and the text with its marks."""
        marks = Marks()
        messages = [
            marks.in_message(message, index) for index, message in enumerate(ready.messages)
        ]
        text = self.text(replace(ready, messages=messages), prompt)
        return marks.absent_from(text), text

    def check(self, ready: Conversation, absent: list[tuple[int, str]], context: range) -> None:
        """Refuses what is `absent` from the messages of a turn's `context`."""
        for index, name in absent:
            if index in context and name != "reasoning":
                raise left_out(ready.messages[index], name)

    @cached_property
    def opens_thought(self) -> bool:
        return bool(OPENS_THOUGHT.search(self._try([_QUESTION], prompt=True)))

    def _with_reasoning_apart(self, message: Message) -> Message:
        if (
            message["role"] != "assistant"
            or "reasoning" in message
            or "</think>" not in message["content"]
        ):
            return message
        found = _THOUGHT.fullmatch(message["content"])
        if (
            not found
            or not (found[1] or self.opens_thought)
            or not (self._reads_reasoning or self._thinks)
        ):
            return message
        reasoning = found[2].strip("\n")
        return (
            message
            | {"content": found[3]}
            | ({"reasoning": reasoning} if reasoning.strip() else {})
        )

    def _with_instructions(self, messages: list[Message]) -> list[Message]:
        if any(m["role"] == "developer" for m in messages) and not self._shows(("developer",)):
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        first = list(takewhile(lambda message: message["role"] in INSTRUCTIONS, messages))
        if len(first) < 2 or self._shows(tuple(message["role"] for message in first[:2])):
            return messages
        fields = {name: value for message in reversed(first) for name, value in message.items()}
        return [
            fields | {"content": "\n\n".join(m["content"] for m in first)},
            *messages[len(first) :],
        ]

    def _spelled(self, message: Message) -> Message:
        """With each field as this template reads it."""
        own = {name: value for name, value in message.items() if name != "weight"}
        if own["role"] == "assistant" and (reasoning := own.pop("reasoning", None)):
            if self._reads_reasoning:
                own |= dict.fromkeys(REASONING_NAMES, reasoning)
            elif self._thinks:
                own["content"] = f"<think>\n{reasoning}\n</think>\n\n{own['content']}"
        if not isinstance(own["content"], str) and not self._dumps_results:
            own["content"] = json.dumps(own["content"], ensure_ascii=False)
        if "tool_calls" in own and self._joins_arguments:
            own["tool_calls"] = [
                call
                | {
                    "function": call["function"]
                    | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
                }
                for call in own["tool_calls"]
            ]
        return own

    def _fit_tools(self, tools: str) -> list[Any]:
        return _tools.fitted(
            json.loads(tools), lambda form: self._render([_QUESTION], form, {}, True)
        )

    def _try(
        self, messages: list[Message], tools: list[Any] | None = None, prompt: bool = False
    ) -> str:
        """Empty if the template refuses it."""
        try:
            return self._render(messages, tools or [], {}, prompt)
        except ValueError:
            return ""

    def _probe_roles(self, roles: tuple[str, ...]) -> bool:
        marks = Marks()
        messages = [{"role": role, "content": marks.new(role)} for role in roles]
        return not marks.absent_from(self._try([*messages, _QUESTION]))

    @cached_property
    def _reads_reasoning(self) -> bool:
        return "pondered" in self._try(
            [_QUESTION, _ANSWER | dict.fromkeys(REASONING_NAMES, "pondered")]
        )

    @cached_property
    def _thinks(self) -> bool:
        return "think>" in self._source or "<think>" in self.tokenizer.get_added_vocab()

    @cached_property
    def _joins_arguments(self) -> bool:
        """Whether it takes them as JSON text, and would fail on an object or show Python's form."""
        text = self._try(_exchange(1, {"key": "value"}, "")[:2], _TOOLS)
        return "value" not in text or "{'key'" in text

    @cached_property
    def _dumps_results(self) -> bool:
        return '{"key": "value"}' in self._try(
            _exchange(1, self._no_arguments, {"key": "value"}), _TOOLS
        )

    @cached_property
    def _shows_two_calls(self) -> bool:
        return "function1" in self._try(_exchange(2, self._no_arguments, "")[:2], _TOOLS)

    @property
    def _no_arguments(self) -> Any:
        return "{}" if self._joins_arguments else {}


def left_out(message: Message, name: str) -> ValueError:
    start = " ".join(str(message["content"]).split())[:30]
    can_be_ignored = name != "content" and not name.startswith("call's")
    advice = f"; --ignore-fields {name} drops it" if can_be_ignored else ""
    return ValueError(
        f"the chat template leaves out the {name} of the {message['role']} message "
        f"{start!r}{advice}"
    )


def _exchange(count: int, arguments: Any, result: Any) -> list[Message]:
    calls = [
        {
            "id": f"call{n:05}",
            "type": "function",
            "function": {"name": f"function{n}", "arguments": arguments},
        }
        for n in range(count)
    ]
    answer = {"role": "tool", "tool_call_id": "call00000", "name": "function0", "content": result}
    return [_QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}, answer]


def _one_call_at_a_time(messages: list[Message]) -> Iterator[Message]:
    """Each followed by its result. Results are in their calls' order, but some may be missing."""
    waiting = deque[Message]()
    for message in messages:
        if calls := message.get("tool_calls"):
            bare = {name: message[name] for name in ("role", "weight") if name in message} | {
                "content": ""
            }
            waiting += [
                (bare if n else message) | {"tool_calls": [call]} for n, call in enumerate(calls)
            ]
            continue
        while waiting:
            yield (asked := waiting.popleft())
            (call,) = asked["tool_calls"]
            same_id = call.get("id") in (None, message.get("tool_call_id", call.get("id")))
            if (
                message["role"] == "tool"
                and same_id
                and message["name"] == call["function"]["name"]
            ):
                break
        yield message
    yield from waiting
