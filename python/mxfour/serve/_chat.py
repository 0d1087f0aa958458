"""/v1/chat/completions"""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from mxfour.chat._replies import CONTENT, REASONING, Reply
from mxfour.generation._request import Request
from mxfour.serve._asking import Asking, ChatOptions, Mode, PlainFormat, Schema
from mxfour.serve._call import ChoicesCall, Event, Json
from mxfour.serve._choices import Delta
from mxfour.serve._errors import Refusal
from mxfour.serve._models import Served
from mxfour.serve._options import MAX_CHOICES, Length, Messages, Strict, Tools


class Function(Strict):
    name: str


class NamedChoice(Strict):
    type: Literal["function"]
    function: Function


class SchemaFormat(Strict):
    type: Literal["json_schema"]
    json_schema: Schema

    @property
    def definition(self) -> dict[str, Any]:
        return self.json_schema.definition


class Body(ChatOptions):
    messages: Messages
    max_tokens: Length | None = None
    max_completion_tokens: Length | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    logprobs: bool = False
    reasoning_effort: str | None = None
    tools: Tools = []
    tool_choice: Mode | NamedChoice = "auto"
    response_format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] | None = (
        None
    )
    return_token_ids: bool = False
    modalities: list[Literal["text"]] = []
    verbosity: Literal["medium"] = "medium"


class Chat(ChoicesCall):
    PREFIX, OBJECTS = "chatcmpl-", ("chat.completion", "chat.completion.chunk")

    def __init__(self, body: Body, served: Served) -> None:
        super().__init__(body, served)
        self.n, self.gives_ids, self._scores = body.n, body.return_token_ids, body.logprobs
        if body.top_logprobs and not body.logprobs:
            raise Refusal("top_logprobs needs logprobs", "top_logprobs")
        most = body.max_completion_tokens or body.max_tokens
        if body.max_tokens not in (None, most):
            raise Refusal("max_tokens and max_completion_tokens differ", "max_tokens")
        choice, form = body.tool_choice, body.response_format
        asking = Asking(
            [*map(_as_sent, body.messages)],
            body.tools,
            choice if isinstance(choice, str) else "required",
            None if isinstance(choice, str) else choice.function.name,
            form.definition if form else None,
            body.reasoning_effort,
        )
        self.requests = asking.requests(body, served, most, body.n)
        self.in_runs = asking.has_only_added_tags(served)

    def reader(self, request: Request) -> Reply:
        return Reply(self.vocabulary.tokenizer, request.token_ids)

    def events(self, delta: Delta) -> Iterator[Event]:
        """The role comes alone, or the openai client would count the first scores twice."""
        if delta.is_first:
            role = {"role": "assistant", CONTENT: ""}
            own = {"index": delta.choice.index, "delta": role, "finish_reason": None}
            yield self.envelope(self.OBJECTS[1], [own], False)
        yield from super().events(delta)

    def choice(self, delta: Delta, is_whole: bool) -> Json:
        content, reasoning, calls = delta.text(CONTENT), delta.text(REASONING), delta.calls
        message: Json = {"role": "assistant"} if is_whole else {}
        if content or is_whole:
            message[CONTENT] = None if calls and not content else content
        if reasoning:  # vLLM's name, and SGLang's
            message |= dict.fromkeys((REASONING, "reasoning_content"), reasoning)
        if calls:
            message["tool_calls"] = [_without(c, "index") for c in calls] if is_whole else calls
        scores = None
        if self._scores:
            tokens, ends = delta.choice.handle.completion.tokens, delta.choice.handle.request
            places = (at for at in delta.tokens if tokens[at] not in (ends.stop_tokens or ()))
            scores = {CONTENT: self.log_probs(delta.choice, places), "refusal": None}
        return {"message" if is_whole else "delta": message, "logprobs": scores}


def _as_sent(message: Json) -> Json:
    """Without the parsed copies that the openai client adds to a reply that it sends back."""
    own = _without(message, "parsed")
    if isinstance(calls := own.get("tool_calls"), list):
        own["tool_calls"] = [
            call | {"function": _without(call["function"], "parsed_arguments")}
            if isinstance(call, dict) and isinstance(call.get("function"), dict)
            else call
            for call in calls
        ]
    return own


def _without(fields: Json, name: str) -> Json:
    return {own: value for own, value in fields.items() if own != name}
