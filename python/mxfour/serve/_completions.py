"""/v1/completions"""

from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from mxfour.chat._replies import CONTENT
from mxfour.generation._request import Request, check_ids
from mxfour.serve._call import ChoicesCall, Json
from mxfour.serve._choices import Delta, PlainText
from mxfour.serve._errors import Refusal
from mxfour.serve._models import Served
from mxfour.serve._options import MAX_CHOICES, Count, Likeliest, Options

MAX_SCORED = 2**18  # log-probabilities in one reply, with the likeliest tokens'

_Ids = Annotated[list[int], Field(min_length=1, fail_fast=True)]


class Body(Options):
    prompt: str | _Ids | Annotated[list[str | _Ids], Field(min_length=1, fail_fast=True)]
    max_tokens: Count = 16
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    echo: bool = False
    logprobs: Likeliest | None = None
    return_token_ids: bool = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""


class Completions(ChoicesCall):
    PREFIX, OBJECTS = "cmpl-", ("text_completion", "text_completion")

    def __init__(self, body: Body, served: Served) -> None:
        super().__init__(body, served)
        self.body, self.n, self.gives_ids = body, body.n, body.return_token_ids
        is_single = isinstance(body.prompt, str) or isinstance(body.prompt[0], int)
        self._given: list[str | list[int]] = [body.prompt] if is_single else body.prompt  # type: ignore[list-item, assignment]
        if len(self._given) * body.n > MAX_CHOICES:
            raise Refusal(f"the most prompts times n is {MAX_CHOICES}", "prompt")
        encode = self.vocabulary.encode_text
        encoded = [encode(each) if isinstance(each, str) else each for each in self._given]
        for ids in encoded:
            check_ids(served.model, "a prompt", ids)
        prompts = [ids for ids in encoded for _ in range(body.n)]
        scores_prompt = body.echo and body.logprobs is not None
        if scores_prompt and sum(map(len, prompts)) * (1 + (body.logprobs or 0)) > MAX_SCORED:
            raise Refusal(f"the most log-probabilities to echo is {MAX_SCORED:,}", "logprobs")
        self.requests = served.requests(
            body,
            prompts,
            body.max_tokens,
            top_log_probs=body.logprobs or 0,
            prompt_log_probs=scores_prompt,
        )
        self._offsets = Counter[int]()  # by choice

    def reader(self, request: Request) -> PlainText:
        return PlainText(self.vocabulary.tokenizer, request.token_ids)

    def most_of(self, request: Request) -> int:
        return self.body.max_tokens  # which may be 0, to score a prompt

    def choice(self, delta: Delta, is_whole: bool) -> Json:
        text, given = delta.text(CONTENT), self._given[delta.choice.index // self.n]
        if self.body.echo and delta.is_first:
            backend = self.vocabulary.tokenizer.backend_tokenizer
            text = (given if isinstance(given, str) else backend.decode(given, False)) + text
        if self.body.logprobs is None:
            return {"text": text, "logprobs": None}
        rows = list(self._rows(delta))
        names = "tokens", "token_logprobs", "top_logprobs", "text_offset"
        return {"text": text, "logprobs": {n: [r[i] for r in rows] for i, n in enumerate(names)}}

    def _rows(self, delta: Delta) -> Iterator[tuple[str, float | None, Json | None, int]]:
        """With the stop token, which lm-eval counts on. Offsets are into the tokens, joined."""
        handle, index = delta.choice.handle, delta.choice.index
        done, prompt = handle.completion, handle.request.token_ids
        found: list[tuple[int, float | None, dict[int, float]]] = []
        if self.body.echo and delta.is_first:
            tops = done.prompt_top_log_probs or [{}] * (len(prompt) - 1)
            found += [
                (prompt[0], None, {}),
                *zip(prompt[1:], done.prompt_log_probs, tops, strict=True),
            ]
        for at in delta.tokens:
            top = done.top_log_probs[at] if done.top_log_probs else {}
            found.append((done.tokens[at], done.log_probs[at], top))
        for token, log_prob, top in found:
            own, offset = self.scored(token, log_prob or 0.0), self._offsets[index]
            self._offsets[index] += len(own["token"])
            if log_prob is None:
                yield own["token"], None, None, offset
                continue
            # Of two tokens that are spelled alike, the likelier stays.
            ranked = sorted((top | {token: log_prob}).items(), key=lambda each: each[1])
            by_text = {e["token"]: e["logprob"] for e in (self.scored(*each) for each in ranked)}
            yield own["token"], own["logprob"], dict(reversed(by_text.items())), offset
