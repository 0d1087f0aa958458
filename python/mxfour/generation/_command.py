"""`mxfour generate`: answers go to stdout, and all else to stderr."""

import json
import os
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tokenizers.decoders import DecodeStream

from mxfour._hub import locate, opened
from mxfour._ranks import Ranks, joined
from mxfour._terminal import printable
from mxfour.chat._prompts import Prompter
from mxfour.chat._replies import CONTENT, REASONING, Reply, parse_reply
from mxfour.data._messages import Message
from mxfour.data._records import Conversation, read_prompts, template_options
from mxfour.generation import _plain
from mxfour.generation._engine import Engine, context_of, unwrapped
from mxfour.generation._generate import complete, pattern_of, requests_of, snapshot_or_notice
from mxfour.generation._request import Completion
from mxfour.models import _gpt_oss, load
from mxfour.models._load import adapter_for
from mxfour.models._tokenizer import load_tokenizer


def run(arguments: Namespace) -> None:
    with joined(arguments.device) as (ranks, device), ExitStack() as stack:
        if ranks.size > 1 and not arguments.expert_parallel:
            raise ValueError("several ranks generate together only with --expert-parallel")
        with opened(arguments.model, arguments.revision) as folder:
            asked = None if arguments.adapter is None else locate(arguments.adapter)
            adapter = adapter_for(folder, asked)
            tokenizer = load_tokenizer(folder, adapter)
            options = template_options(arguments.reasoning_effort, arguments.chat_template_kwargs)
            prompter = Prompter(tokenizer, arguments.system, arguments.raw, options)
            prompts = dict(_prompts(arguments, prompter))
            model = load(
                folder,
                device,
                quantize=arguments.quantize,
                experts_device=arguments.experts_device,
                expert_parallel=arguments.expert_parallel,
                own_adapter=False,
            )
        if adapter is not None:
            from mxfour.models._adapter import load_adapter  # importing PEFT takes seconds

            model = unwrapped(load_adapter(model, adapter, any_base=arguments.any_base))
        writer = _Writer(model, tokenizer, arguments)
        if ranks.rank > 0:
            nowhere = stack.enter_context(Path(os.devnull).open("w", encoding="utf-8"))
            stack.enter_context(redirect_stdout(nowhere))
            stack.enter_context(redirect_stderr(nowhere))
        if arguments.chat:
            writer.chat(prompter, ranks)
        elif arguments.prompts:
            writer.lines(prompts)
        else:
            writer.stream(prompts)


def _prompts(arguments: Namespace, prompter: Prompter) -> Iterator[tuple[str, list[int]]]:
    """Each with its place, for errors."""
    if arguments.chat:
        prompter.need_template("--chat")
    elif arguments.prompts is None:
        yield (
            "the prompt",
            prompter.encode(Conversation([{"role": "user", "content": arguments.prompt}])),
        )
    else:
        for index, record in enumerate(read_prompts(arguments.prompts, arguments.ignore_fields), 1):
            try:
                ids = prompter.encode(record.content)  # type: ignore[arg-type]
            except ValueError as error:
                raise ValueError(f"{record.place}: {error}") from error
            yield f"prompt {index} ({record.place})", ids


class _Writer:
    def __init__(self, model: Any, tokenizer: Any, arguments: Namespace) -> None:
        self.model, self.tokenizer, self.arguments = model, tokenizer, arguments
        pattern = pattern_of(
            model, 1, arguments.temperature, arguments.top_k, arguments.top_p, None
        )
        self.stops = [*(pattern.stop_tokens or ()), *map(self._token, arguments.stop or ())]
        self.pattern = replace(pattern, stop_tokens=self.stops)
        self.complete: Callable[..., Iterator[Completion]] = partial(
            complete, model, batch_size=arguments.batch_size
        )

    def stream(self, prompts: dict[str, list[int]]) -> None:
        # gpt-oss's special tokens are all that sets its reasoning apart from its answer.
        skips = self.model.config.model_type != _gpt_oss.MODEL_TYPE
        text = DecodeStream(skip_special_tokens=skips)
        backend, held = self.tokenizer.backend_tokenizer, list[int]()

        def on_token(token: int) -> None:
            piece = text.step(backend, token)
            held[:] = [*held, token] if piece is None else []
            _show(piece or "")

        self._timed(prompts, on_token, lambda: _show(backend.decode(held, skips) + "\n"))

    def lines(self, prompts: dict[str, list[int]]) -> None:
        start, count = time.perf_counter(), 0
        for index, (ids, done) in enumerate(
            zip(prompts.values(), self._complete(prompts), strict=True)
        ):
            message = parse_reply(
                self.tokenizer, done.tokens[: -1 if done.stopped else None], prompt=ids
            )
            parts = {
                "reasoning": message[REASONING],
                "answer": message[CONTENT],
                "tool_calls": message["tool_calls"],
            }
            fields = {name: getattr(done, name) for name in ("tokens", "log_probs", "stopped")}
            print(json.dumps({"index": index, **parts, **fields}), flush=True)
            count += len(done.tokens)
        rate = count / (time.perf_counter() - start)
        print(f"{len(prompts)} prompts, {count} new tokens at {rate:.1f} tokens/s", file=sys.stderr)

    def chat(self, prompter: Prompter, ranks: Ranks) -> None:
        print("Each line is a message. /new starts again, and Ctrl-D ends.", file=sys.stderr)
        if snapshot_or_notice(self.model) is None:
            self.complete = partial(_plain.complete, self.model)
        else:  # which keeps the history's keys and values from one turn to the next
            self.complete = Engine(self.model, sequences=1).stream
        messages: list[Message] = []
        while (line := ranks.from_first(_read_line)) is not None:
            if line.strip() == "/new":
                messages = []
            elif line.strip():
                asked = [*messages, {"role": "user", "content": line}]
                try:
                    answer = self._reply(prompter.encode(Conversation(asked)))
                except ValueError as error:  # the conversation stays as it was
                    _show(f"mxfour: {error}\n", sys.stderr)
                else:
                    messages = [*asked, {"role": "assistant", "content": answer}]

    def _reply(self, ids: list[int]) -> str:
        reply, shown = Reply(self.tokenizer, ids), [CONTENT]

        def show(pieces: list[tuple[str, str]]) -> None:
            for part, text in pieces:
                if part != shown[-1]:
                    _show("[reasoning] " if part == REASONING else "\n[answer]\n", sys.stderr)
                    shown.append(part)
                _show(text, sys.stderr if part == REASONING else sys.stdout)

        def on_token(token: int) -> None:
            if token not in self.stops:
                show(reply.put(token))

        def end() -> None:
            show(reply.end())
            print(flush=True)
            for call in reply.message["tool_calls"]:
                _show(
                    "[a call that nothing answers] {name} {arguments}\n".format(**call["function"]),
                    sys.stderr,
                )

        self._timed({"the conversation": ids}, on_token, end)
        return str(reply.message[CONTENT])

    def _timed(
        self,
        prompts: dict[str, list[int]],
        on_token: Callable[[int], None],
        end: Callable[[], None],
    ) -> None:
        times = [time.perf_counter()]

        def note(_index: int, token: int) -> None:
            times.append(time.perf_counter())
            on_token(token)

        (completion,) = self._complete(prompts, note)
        end()
        (ids,), (start, first, *rest) = prompts.values(), times
        rate = len(rest) / (rest[-1] - first) if rest else 1 / (first - start)
        cached = f" ({completion.cached_tokens} cached)" if completion.cached_tokens else ""
        print(
            f"{len(ids)} prompt tokens{cached} in {first - start:.2f} s, "
            f"{len(rest) + 1} new tokens at {rate:.1f} tokens/s",
            file=sys.stderr,
        )

    def _complete(
        self, prompts: dict[str, list[int]], on_token: Callable[[int, int], None] | None = None
    ) -> Iterator[Completion]:
        """An answer ends with the context, if not before."""
        context, most = context_of(self.model), self.arguments.max_new_tokens
        for place, ids in prompts.items():
            if len(ids) >= context:
                raise ValueError(
                    f"{place} has {len(ids)} tokens, and the model's context is {context}"
                )
        requests = [
            replace(request, max_new_tokens=min(most, context - len(request.token_ids)))
            for request in requests_of(
                self.model, prompts.values(), self.pattern, self.arguments.seed
            )
        ]
        return self.complete(requests, on_token=on_token)

    def _token(self, text: str) -> int:
        ids = self.tokenizer(text, add_special_tokens=False).input_ids
        if len(ids) != 1:
            raise ValueError(f"--stop takes single tokens, and {text!r} is {len(ids)}")
        return int(ids[0])


def _show(text: str, file: Any = None) -> None:
    print(printable(text), end="", file=file, flush=True)


def _read_line() -> str | None:
    _show("> ", sys.stderr)
    line = sys.stdin.readline()
    return line.rstrip("\r\n") if line else None
