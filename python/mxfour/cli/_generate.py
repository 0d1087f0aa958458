"""`mxfour generate`: answers go to stdout, and all else to stderr."""

import json
import os
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

from tokenizers.decoders import DecodeStream

from mxfour._loading import from_source, with_adapter
from mxfour._ranks import Ranks, joined
from mxfour._terminal import printable
from mxfour.chat._prompts import Prompter
from mxfour.chat._replies import CONTENT, REASONING, Reply
from mxfour.data._messages import Message
from mxfour.data._records import Conversation, Record, read_prompts, template_options
from mxfour.generation._answers import Answerer, Prompts, encode
from mxfour.generation._engine import Engine
from mxfour.generation._generate import snapshot_or_notice, without_engine
from mxfour.models import _gpt_oss
from mxfour.models._source import open_source
from mxfour.models._tokenizer import load_tokenizer


def run(arguments: Namespace) -> None:
    with joined(arguments.device) as (ranks, device), ExitStack() as stack:
        if ranks.size > 1 and not arguments.expert_parallel:
            raise ValueError("several ranks generate together only with --expert-parallel")
        with open_source(arguments.model, arguments.revision, arguments.adapter) as source:
            tokenizer = load_tokenizer(source.folder, source.adapter)
            options = template_options(arguments.reasoning_effort, arguments.chat_template_kwargs)
            prompter = Prompter(tokenizer, arguments.system, arguments.raw, options)
            records, prompts = _prompts(arguments, prompter)
            model = from_source(
                source,
                device,
                quantize=arguments.quantize,
                experts_device=arguments.experts_device,
                expert_parallel=arguments.expert_parallel,
            )
        writer = _Writer(with_adapter(model, source, arguments.any_base), tokenizer, arguments)
        if ranks.rank > 0:
            nowhere = stack.enter_context(Path(os.devnull).open("w", encoding="utf-8"))
            stack.enter_context(redirect_stdout(nowhere))
            stack.enter_context(redirect_stderr(nowhere))
        if arguments.chat:
            writer.chat(prompter, ranks)
        elif arguments.prompts:
            writer.lines(records, prompts)
        else:
            writer.stream(prompts)


def _prompts(arguments: Namespace, prompter: Prompter) -> tuple[list[Record], Prompts]:
    if arguments.chat:
        prompter.need_template("--chat")
        return [], {}
    if arguments.prompts is None:
        asked = Conversation([{"role": "user", "content": arguments.prompt}])
        return [], {"the prompt": prompter.encode(asked)}
    records = read_prompts(arguments.prompts, arguments.ignore_fields)
    return records, encode(prompter, records)


class _Writer(Answerer):
    def __init__(self, model: Any, tokenizer: Any, arguments: Namespace) -> None:
        sampling = arguments.temperature, arguments.top_k, arguments.top_p, arguments.seed
        super().__init__(
            model,
            tokenizer,
            arguments.max_new_tokens,
            *sampling,
            arguments.stop or (),
            arguments.batch_size,
            arguments.drafter,
        )
        self.drafter = arguments.drafter

    def stream(self, prompts: Prompts) -> None:
        # gpt-oss's special tokens are all that sets its reasoning apart from its answer.
        skips = self.model.config.model_type != _gpt_oss.MODEL_TYPE
        text = DecodeStream(skip_special_tokens=skips)
        backend, held = self.tokenizer.backend_tokenizer, list[int]()

        def on_token(token: int) -> None:
            piece = text.step(backend, token)
            held[:] = [*held, token] if piece is None else []
            _show(piece or "")

        self._timed(prompts, on_token, lambda: _show(backend.decode(held, skips) + "\n"))

    def lines(self, records: list[Record], prompts: Prompts) -> None:
        start, count = time.perf_counter(), 0
        for index, (message, done) in enumerate(self.replies(prompts)):
            known = {"index": index} | ({} if (own := records[index].id) is None else {"id": own})
            parts = {
                "reasoning": message[REASONING],
                "answer": message[CONTENT],
                "tool_calls": message["tool_calls"],
            }
            fields = {name: getattr(done, name) for name in ("tokens", "log_probs", "stopped")}
            print(json.dumps(known | parts | fields), flush=True)
            count += len(done.tokens)
        rate = count / (time.perf_counter() - start)
        print(f"{len(prompts)} prompts, {count} new tokens at {rate:.1f} tokens/s", file=sys.stderr)

    def chat(self, prompter: Prompter, ranks: Ranks) -> None:
        print("Each line is a message. /new starts again, and Ctrl-D ends.", file=sys.stderr)
        if snapshot_or_notice(self.model) is None:
            self.run = partial(without_engine, self.model, drafter=self.drafter)
        else:  # which keeps the history's keys and values from one turn to the next
            self.run = Engine(self.model, drafter=self.drafter, sequences=1).stream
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
        prompts: Prompts,
        on_token: Callable[[int], None],
        end: Callable[[], None],
    ) -> None:
        times = [time.perf_counter()]

        def note(_index: int, token: int) -> None:
            times.append(time.perf_counter())
            on_token(token)

        (completion,) = self.complete(prompts, note)
        end()
        (ids,), (start, first, *rest) = prompts.values(), times
        rate = len(rest) / (rest[-1] - first) if rest else 1 / (first - start)
        cached = f" ({completion.cached_tokens} cached)" if completion.cached_tokens else ""
        guesses = f"; {completion.accepted} of {completion.drafted} guesses held"
        print(
            f"{len(ids)} prompt tokens{cached} in {first - start:.2f} s, "
            f"{len(rest) + 1} new tokens at {rate:.1f} tokens/s{guesses if self.drafter else ''}",
            file=sys.stderr,
        )


def _show(text: str, file: Any = None) -> None:
    print(printable(text), end="", file=file, flush=True)


def _read_line() -> str | None:
    _show("> ", sys.stderr)
    line = sys.stdin.readline()
    return line.rstrip("\r\n") if line else None
