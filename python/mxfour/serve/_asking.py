"""From a conversation with tools and a format to requests, for the chat and Responses APIs."""

import re
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import Field

from mxfour.data._messages import read_messages, read_tools, with_results_in_order
from mxfour.data._records import Conversation, template_options
from mxfour.generation._request import Request
from mxfour.serve._errors import Refusal
from mxfour.serve._grammar import Allowed
from mxfour.serve._models import Served
from mxfour.serve._options import Likeliest, Options, Strict

Mode = Literal["none", "auto", "required"]

_NAME = re.compile(r"[\w.-]{1,128}", re.ASCII)


class Schema(Strict):
    """The grammar keeps to it whatever `strict` says."""

    name: str = ""
    description: str = ""
    strict: bool = True
    definition: dict[str, Any] = Field(alias="schema")


class PlainFormat(Strict):
    type: Literal["text", "json_object"]

    @property
    def definition(self) -> dict[str, Any] | None:
        return None if self.type == "text" else {"type": "object"}


class ChatOptions(Options):
    parallel_tool_calls: bool = True
    top_logprobs: Likeliest = 0
    chat_template_kwargs: dict[str, Any] | None = None


@dataclass(frozen=True)
class Asking:
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]
    mode: Mode
    only: str | None  # the function that it must call
    schema: dict[str, Any] | None
    effort: str | None

    def requests(
        self, options: ChatOptions, served: Served, most: int | None, n: int = 1
    ) -> list[Request]:
        tools = read_tools(self.tools, "tools")
        allowed = self._allowed(options, served, [tool["function"] for tool in tools])
        messages = read_messages(self.messages, "messages", served.ignored_fields)
        settings = template_options(self.effort, options.chat_template_kwargs)
        asked = Conversation(with_results_in_order(messages), tools, settings)
        ids = served.vocabulary.encode_chat(asked)
        requests = served.requests(options, [ids] * n, most, top_log_probs=options.top_logprobs)
        if allowed is None:
            return requests
        for name in ("ignore_eos", "min_tokens"):
            if getattr(options, name):
                raise Refusal(f"{name} cannot go with a schema or a rule for tools", name)
        masks = served.vocabulary.masks(allowed, ids, n)
        pairs = zip(requests, masks, strict=True)
        return [replace(request, mask=mask, min_new_tokens=0) for request, mask in pairs]

    def has_only_added_tags(self, served: Served) -> bool:
        """Whether all that sets the parts of its reply apart are tokens of their own."""
        added, template = served.vocabulary.added, str(served.vocabulary.tokenizer.chat_template)
        spells_thoughts = "think>" in template and "</think>" not in added
        return "<|channel|>" in added or not (self.tools or spells_thoughts)

    def _allowed(
        self, options: ChatOptions, served: Served, functions: list[dict[str, Any]]
    ) -> Allowed | None:
        """None if any reply will do."""
        for function in functions:
            if not _NAME.fullmatch(name := function["name"]):
                raise Refusal(f"{name!r} must be up to 128 letters, digits, _, . and -", "tools")
        chosen = [f for f in functions if self.mode != "none" and self.only in (None, f["name"])]
        if self.mode == "required" and not chosen:
            raise Refusal(f"tools must have {self.only or 'a function'} to call", "tool_choice")
        several = options.parallel_tool_calls and self.only is None
        calls_once = "<|call|>" in served.vocabulary.added  # which ends its reply
        has_rules = self.mode != "auto" or any(f.get("strict") for f in functions)
        if self.schema is None and not (functions and (has_rules or not (several or calls_once))):
            return None
        return Allowed(self.mode != "required", self.schema, chosen, several)
