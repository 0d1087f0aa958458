"""Judges a model on data, and an adapter against the model without it."""

import json
import math
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

import torch

from mxfour._loading import from_source, with_adapter
from mxfour.chat._prompts import Prompter
from mxfour.chat._replies import CONTENT, parse_reply
from mxfour.data._messages import Message
from mxfour.data._records import Record, read_records, template_options
from mxfour.data._tables import Source, sources_of
from mxfour.generation._answers import Answerer, Prompts, encode
from mxfour.models._source import Where, open_source
from mxfour.train._data import Data
from mxfour.train._examples import Example
from mxfour.train._report import say
from mxfour.train._score import judge
from mxfour.train.settings import READING, Settings

Figures = dict[str, Any]

_ROWS = {
    "loss": ("loss", "{:.4f}"),
    "perplexity": ("perplexity", "{:.3f}"),
    "token_accuracy": ("token accuracy", "{:.1%}"),
    "answers_matched": ("answers that match", "{:.1%}"),
    "tool_calls_matched": ("tool calls that match", "{:.1%}"),
}


def evaluate(
    model: Where,
    data: Source,
    *,
    adapter: Where | None = None,
    generate: bool = False,
    max_new_tokens: int = 512,
    any_base: bool = False,
    quantize: bool = False,
    device: str | torch.device | None = None,
    experts_device: str | torch.device | None = None,
    revision: str | None = None,
    **settings: Any,
) -> dict[str, Figures]:
    """The figures of `mxfour eval`, under "model" and, if there is one, "adapter".

    With `generate`, each also has the records whose answers differ, as "differences". `settings`
    say how the data is read, as for `finetune`.
    """
    if unknown := settings.keys() - set(READING):
        raise TypeError(f"evaluate() got an unexpected keyword argument {min(unknown)!r}")
    chosen, sources = Settings(**settings, holdout=0), sources_of(data)
    with open_source(model, revision, adapter) as source:
        found = Data(source, chosen, datetime.now())
        found.read(sources, None, say, lambda: None)
        questions = _Questions(found, sources) if generate else None
        loaded = from_source(source, device, quantize=quantize, experts_device=experts_device)
        if source.adapter is not None and not any_base:
            loaded.mxfour_origin.check(source.adapter)

        def figures(each: Any) -> Figures:
            answers = questions.ask(each, max_new_tokens) if questions else {}
            return _on_tokens(each, found.examples) | answers

        results = {"model": figures(loaded)}
        if source.adapter is not None:
            results["adapter"] = figures(with_adapter(loaded, source, any_base))
    return results


def run(arguments: Namespace) -> None:
    """`mxfour eval`. The files have the differences of the adapter, if there is one."""
    inputs = [Path(each).expanduser().resolve() for each in arguments.data]
    for path in filter(None, (arguments.json, arguments.differences)):
        if path.resolve() in inputs or path.is_dir() or not path.parent.is_dir():
            raise ValueError(
                f"{path} cannot be written: it is an input or a folder, or lies in none"
            )
    if arguments.differences and not arguments.generate:
        raise ValueError("--differences needs --generate")
    names = [*READING, "adapter", "generate", "max_new_tokens", "any_base", "quantize", "device"]
    options = {name: getattr(arguments, name) for name in (*names, "experts_device", "revision")}
    results = evaluate(arguments.model, arguments.data, **options)
    print(_table(results), flush=True)
    *_, differences = [figures.pop("differences", []) for figures in results.values()]
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
    if differences or arguments.differences:
        usual = (Path(f"differences{f'-{n}' if n > 1 else ''}.jsonl") for n in count(1))
        path = arguments.differences or next(each for each in usual if not each.exists())
        lines = (json.dumps(each, ensure_ascii=False) + "\n" for each in differences)
        path.write_text("".join(lines), encoding="utf-8", errors="backslashreplace")
        say(f"{len(differences):,} that differ are in {path}")


def _table(results: dict[str, Figures]) -> str:
    lines = [f"{'':22}" + "".join(f"{name:>12}" for name in results)]
    for key, (label, form) in _ROWS.items():
        if key in results["model"]:
            cells = (f"{form.format(each[key]):>12}" for each in results.values())
            lines.append(f"{label:22}" + "".join(cells))
    return "\n".join(lines)


@torch.no_grad()
def _on_tokens(model: Any, examples: list[Example]) -> Figures:
    total, right, tokens = 0.0, 0, 0
    texts = [
        (example.tokens.tolist(), example.trained.nonzero()[0].tolist()) for example in examples
    ]
    for log_probs, is_likeliest in judge(model, texts):
        total -= float(log_probs.double().sum())
        right, tokens = right + int(is_likeliest.sum()), tokens + len(log_probs)
    if not math.isfinite(loss := total / tokens):
        raise FloatingPointError(f"the loss is {loss}; the model or its adapter is damaged")
    figures = {"loss": loss, "perplexity": math.exp(min(loss, 700))}
    return {"tokens": tokens, **figures, "token_accuracy": right / tokens}


class _Questions:
    """Each conversation up to the answer that it ends in."""

    def __init__(self, data: Data, sources: list[Source]) -> None:
        self.tokenizer, settings = data.tokenizer, data.settings
        self.records: list[Record] = []
        self.expected: list[Message] = []
        records = [r for each in sources for r in read_records(each, settings.ignore_fields)]
        for record in records:
            if not isinstance(whole := record.content, str) and len(whole.messages) > 1:
                *asked, last = whole.messages
                if last["role"] == "assistant" and last.get("weight") != 0:
                    self.records.append(replace(record, content=replace(whole, messages=asked)))
                    self.expected.append(self._as_parsed(last))
        if not self.records:
            raise ValueError("--generate needs conversations that end in the assistant's answer")
        if left_out := len(records) - len(self.records):
            say(f"{left_out:,} of {len(records):,} records end in no answer, and are not asked")
        options = template_options(settings.reasoning_effort, settings.chat_template_kwargs)
        prompter = Prompter(self.tokenizer, None, False, options, settings.special_tokens)
        self.prompts: Prompts = encode(prompter, self.records)

    def _as_parsed(self, answer: Message) -> Message:
        """Its text may spell out reasoning or calls, which a reply has apart."""
        if not any(tag in answer[CONTENT] for tag in ("<think>", "<tool_call>")):
            return answer
        ids = self.tokenizer(answer[CONTENT], add_special_tokens=False).input_ids
        parsed = parse_reply(self.tokenizer, ids)
        return parsed | {"tool_calls": [*parsed["tool_calls"], *answer.get("tool_calls", ())]}

    def ask(self, model: Any, max_new_tokens: int) -> Figures:
        """Greedily. An answer matches apart from the space around it, and a call by its values."""
        replies = Answerer(model, self.tokenizer, max_new_tokens, 0).replies(self.prompts)
        matches: dict[str, list[bool]] = {}
        differences = []
        for record, own, (reply, done) in zip(self.records, self.expected, replies, strict=True):
            expected, found = _essence(own), _essence(reply)
            kind = "tool_calls" if expected["tool_calls"] else "answers"
            keys = ["tool_calls"] if expected["tool_calls"] else [CONTENT, "tool_calls"]
            is_same = _canonical([expected[k] for k in keys]) == _canonical(
                [found[k] for k in keys]
            )
            matches.setdefault(kind, []).append(is_same)
            if not is_same:
                where = {"where": record.place} | ({} if record.id is None else {"id": record.id})
                differences.append(
                    where | {"expected": expected, "found": found, "stopped": done.stopped}
                )
        counts = {kind: len(each) for kind, each in matches.items()}
        shares = {f"{kind}_matched": sum(each) / len(each) for kind, each in matches.items()}
        return counts | shares | {"differences": differences}


def _essence(message: Message) -> Message:
    return {CONTENT: message[CONTENT].strip(), "tool_calls": list(_calls(message))}


def _calls(message: Message) -> Iterator[dict[str, Any]]:
    for call in message.get("tool_calls", ()):
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        try:
            yield {"name": name, "arguments": json.loads(arguments)}
        except (TypeError, ValueError, RecursionError):  # the data's are parsed already
            yield {"name": name, "arguments": arguments}


def _canonical(value: Any) -> Any:
    """In which true is not 1, as it is in Python, though 1.0 is."""
    return json.dumps(json.loads(json.dumps(value), parse_int=float), sort_keys=True)
