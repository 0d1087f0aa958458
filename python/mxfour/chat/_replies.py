"""From the tokens that a model wrote to a message, whole or as they come."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from mxfour.chat import _dsml, _harmony
from mxfour.chat._template import OPENS_THOUGHT
from mxfour.models._private import loaded_response_template

REASONING, CONTENT = "reasoning", "content"

_CALL_TAGS = {
    "tagged_call": ("<tool_call>", "</tool_call>"),
    "dsml_calls": (_dsml.OPEN, _dsml.CLOSE),
}

# What most other families write.
_TAGGED = {
    "start_anchor_pattern": r"\A",
    "fields": {
        REASONING: {"open_pattern": r"\A\s*<think>\s*", "close_pattern": r"\s*</think>\s*"},
        **{
            name: {
                "open_pattern": rf"(?P<opening>\s*{opening})",
                "close": closing,
                "content_args": {"strip": False},
                "transform": {"opening": "{opening}", "block": "{content}"},
            }
            for name, (opening, closing) in _CALL_TAGS.items()
        },
        "stray": {"content_args": {"strip": False}},
    },
}
_TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>", _dsml.MARK)


def parse_reply(
    tokenizer: Any, token_ids: Iterable[int], *, prompt: Iterable[int] = ()
) -> dict[str, Any]:
    """An OpenAI message, with `content`, `reasoning` and `tool_calls`, from a reply's tokens.

    The `prompt` matters only where it opens the reasoning. Special tokens that the model has
    spelled out stay text, and a reply that was cut short gives what it has.
    """
    reply = Reply(tokenizer, prompt)
    for token in token_ids:
        reply.put(int(token))
    reply.end()
    return reply.message


class Reply:
    """`put` and `end` give the new pieces of the reasoning and of the content, with those names."""

    def __init__(self, tokenizer: Any, prompt: Iterable[int] = ()) -> None:
        specials = {
            key: t.content for key, t in tokenizer.added_tokens_decoder.items() if t.special
        }
        is_harmony = "<|channel|>" in specials.values()
        template, structure = _template(is_harmony), _harmony.STRUCTURE if is_harmony else _TAGS
        self._hidden = {key for key, text in specials.items() if text not in structure}
        prompt = list(prompt)
        ending = tokenizer.backend_tokenizer.decode(list(map(int, prompt[-16:])), False)
        opened = "<think>" if OPENS_THOUGHT.search(ending) and not is_harmony else ""
        self._parser = tokenizer.get_response_parser(template, prefix=opened, token_ids=True)
        self._is_over = False
        self._place = len(prompt)
        self.message: dict[str, Any] = {
            "role": "assistant",
            CONTENT: "",
            REASONING: "",
            "tool_calls": [],
        }

    def put(self, *tokens: int) -> list[tuple[str, str]]:
        shown = [token for token in tokens if token not in self._hidden]
        return self._take(self._parser.feed(shown)) if shown else []

    def end(self) -> list[tuple[str, str]]:
        self._is_over = True
        return self._take(self._parser.finalize()[1])

    def _take(self, events: list[dict[str, Any]]) -> list[tuple[str, str]]:
        pieces = []
        for event in events:
            for name, text in self._pieces(event):
                self.message[name] += text
                pieces.append((name, text))
        return pieces

    def _pieces(self, event: dict[str, Any]) -> Iterator[tuple[str, str]]:
        match event["type"], event["field"]:
            case "region_open", "reasoning" | "content" as name if self.message[name]:
                yield name, "\n"
            case "region_chunk", "reasoning" | "content" | "stray" as name:
                yield REASONING if name == REASONING else CONTENT, event["text"]
            case "region_close", "tool_calls":
                self._add_call(**event["value"])
            case "region_close", "tagged_call" | "dsml_calls" as kind:
                block = event["value"]["block"]
                try:
                    calls = _dsml.calls_in(block) if kind == "dsml_calls" else [_call_in(block)]
                except (ValueError, TypeError, KeyError, RecursionError):  # then it is text
                    closing = "" if self._is_over else _CALL_TAGS[kind][1]
                    yield CONTENT, event["value"]["opening"] + block + closing
                else:
                    for call in calls:
                        self._add_call(*call)

    def _add_call(self, name: str, arguments: str) -> None:
        """Its id repeats with the reply, and differs from those of a conversation's other turns."""
        calls, function = self.message["tool_calls"], {"name": name, "arguments": arguments}
        seen = json.dumps([self._place, self.message[REASONING], self.message[CONTENT], function])
        own = f"call_{hashlib.sha256(seen.encode()).hexdigest()[:16]}{len(calls)}"
        calls.append({"id": own, "type": "function", "function": function})


@cache
def _template(is_harmony: bool) -> Any:
    return loaded_response_template(_harmony.RESPONSE_TEMPLATE if is_harmony else _TAGGED)


def _call_in(block: str) -> tuple[str, str]:
    call = json.loads(block)
    if not isinstance(call["name"], str):
        raise TypeError("a call's name is text")
    return call["name"], json.dumps(call.get("arguments", {}), ensure_ascii=False)
