"""gpt-oss's chat format, where its template and transformers leave off."""

import re
from typing import Any

from mxfour.data._messages import Message

EFFORTS = ("low", "medium", "high")
STRUCTURE = tuple(
    f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end", "return", "call")
)

_SLOT = "\ufdd1"  # a noncharacter, which users' text cannot hold
_CALL = re.compile(rf"(<\|start\|>assistant to=functions\.){_SLOT}(\d+){_SLOT}")
_RESULT = re.compile(rf"{_SLOT}\d+{_SLOT}")


def is_template(source: str) -> bool:
    return "<|start|>assistant to=" in source and "<|channel|>analysis" in source


def without_preambles(messages: list[Message]) -> tuple[list[Message], list[str]]:
    """What the assistant says before a call belongs on the commentary channel. The template would
    take it for reasoning, or refuse it, so it gets only a slot in the function's name."""
    kept, preambles = [], list[str]()
    for message in messages:
        if "tool_calls" in message and message["content"]:
            (call,) = message["tool_calls"]
            name = f"{_SLOT}{len(preambles)}{_SLOT}{call['function']['name']}"
            preambles.append(message["content"])
            call = call | {"function": call["function"] | {"name": name}}
            message = message | {"content": "", "tool_calls": [call]}
        kept.append(message)
    return kept, preambles


def with_preambles(text: str, preambles: list[str]) -> str:
    def fill(call: re.Match[str]) -> str:
        said = preambles[int(call[2])]
        return f"<|start|>assistant<|channel|>commentary<|message|>{said}<|end|>{call[1]}"

    return _RESULT.sub("", _CALL.sub(fill, text)) if preambles else text


def _field(header: str, **more: Any) -> dict[str, Any]:
    return {
        "open_pattern": header + r"<\|message\|>",
        "close_pattern": rf"{_END}|(?=<\|(?:start|channel)\|>)",
        "content_args": {"strip": False},
        **more,
    }


# A recipient stands before or after the channel, and a type such as " <|constrain|>json" follows.
_END = r"<\|(?:end|return|call)\|>"
_START = r"(?:<\|start\|>assistant)?"
_CHANNEL, _TYPE = r"<\|channel\|>\w*", r"(?: ?<\|constrain\|>\w*| \w+)?"
_TO = r" to=(?:functions\.)?(?P<name>[^\s<]+)"

# For transformers' parser. Text outside any message is "stray".
RESPONSE_TEMPLATE = {
    "start_anchor": "<|start|>assistant",
    "fields": {
        "reasoning": _field(rf"{_START}<\|channel\|>analysis{_TYPE}"),
        "content": _field(rf"{_START}(?:<\|channel\|>(?!analysis)\w*{_TYPE})?"),
        "tool_calls": _field(
            rf"{_START}(?:{_TO}{_CHANNEL}|{_CHANNEL}{_TO}){_TYPE}",
            transform={"name": "{name}", "arguments": "{content}"},
        ),
        "header": {  # that is cut short or malformed
            "open_pattern": r"<\|(?:start|channel)\|>|\A to=functions\.",
            "close_pattern": rf"<\|message\|>|{_END}",
        },
        "stray": {"close_pattern": _END, "content_args": {"strip": False}},
    },
}
