"""From conversations to parsed replies: what the command line and `mxfour.ask` share."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from mxfour.chat._prompts import Prompter
from mxfour.chat._replies import parse_reply
from mxfour.data._messages import Message
from mxfour.data._records import Record, read_prompts, template_options
from mxfour.generation._engine import OnToken, context_of, unwrapped
from mxfour.generation._generate import complete, pattern_of, requests_of
from mxfour.generation._request import Completion, Request
from mxfour.generation._sizes import Drafter
from mxfour.models._tokenizer import tokenizer_of

Prompts = dict[str, list[int]]  # by their places, for errors


def ask(
    model: Any,
    prompts: Any,
    max_new_tokens: int = 512,
    *,
    system: str | None = None,
    raw: bool = False,
    reasoning_effort: str | None = None,
    chat_template_kwargs: dict[str, Any] | None = None,
    ignore_fields: Sequence[str] = (),
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    stop: Sequence[str] = (),
    batch_size: int | None = None,
    drafter: Drafter = None,
) -> Any:
    """Answers a text, a list of messages or a record with an OpenAI message, and a list of those
    with a list. `model` comes from `mxfour.load`. The keywords are `mxfour generate`'s flags.
    """
    is_single = isinstance(prompts, str | dict) or _is_conversation(prompts)
    rows = [prompts] if is_single else list(prompts)
    if not rows:
        return []
    rows = [{"messages": row} if isinstance(row, list) else row for row in rows]
    options = template_options(reasoning_effort, chat_template_kwargs)
    prompter = Prompter(tokenizer_of(model), system, raw, options)
    sampling = temperature, top_k, top_p, seed, [stop] if isinstance(stop, str) else stop
    answerer = Answerer(model, prompter.tokenizer, max_new_tokens, *sampling, batch_size, drafter)
    encoded = encode(prompter, read_prompts(rows, ignore_fields))
    replies = [reply for reply, _ in answerer.replies(encoded)]
    return replies[0] if is_single else replies


def _is_conversation(given: Any) -> bool:
    first = given[0] if isinstance(given, list) and given else None
    return isinstance(first, dict) and not first.keys().isdisjoint(("role", "from"))


def encode(prompter: Prompter, records: Iterable[Record]) -> Prompts:
    prompts = {}
    for index, record in enumerate(records, 1):
        try:
            ids = prompter.encode(record.content)  # type: ignore[arg-type]
        except ValueError as error:
            raise ValueError(f"{record.place}: {error}") from error
        prompts[f"prompt {index} ({record.place})"] = ids
    return prompts


class Answerer:
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        max_new_tokens: int,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: Sequence[str] = (),
        batch_size: int | None = None,
        drafter: Drafter = None,
    ) -> None:
        self.model, self.tokenizer, self.seed = unwrapped(model), tokenizer, seed
        pattern = pattern_of(self.model, 1, temperature, top_k, top_p, None)
        self.stops = [*(pattern.stop_tokens or ()), *map(self._token, stop)]
        self.pattern, self.most = replace(pattern, stop_tokens=self.stops), max_new_tokens
        self.run: Callable[..., Iterator[Completion]] = partial(
            complete, self.model, batch_size=batch_size, drafter=drafter
        )

    def complete(self, prompts: Prompts, on_token: OnToken | None = None) -> Iterator[Completion]:
        return self.run(self.requests([*prompts.items()]), on_token=on_token)

    def requests(self, prompts: Sequence[tuple[str, list[int]]]) -> list[Request]:
        """An answer ends with the context, if not before."""
        context = context_of(self.model)
        for place, ids in prompts:
            if len(ids) >= context:
                raise ValueError(
                    f"{place} has {len(ids)} tokens, and the model's context is {context}"
                )
        return [
            replace(request, max_new_tokens=min(self.most, context - len(request.token_ids)))
            for request in requests_of(self.model, (p for _, p in prompts), self.pattern, self.seed)
        ]

    def replies(self, prompts: Prompts) -> Iterator[tuple[Message, Completion]]:
        for done, ids in zip(self.complete(prompts), prompts.values(), strict=True):
            tokens = done.tokens[: -1 if done.stopped else None]
            yield parse_reply(self.tokenizer, tokens, prompt=ids), done

    def _token(self, text: str) -> int:
        ids = self.tokenizer(text, add_special_tokens=False).input_ids
        if len(ids) != 1:
            raise ValueError(f"--stop takes single tokens, and {text!r} is {len(ids)}")
        return int(ids[0])
