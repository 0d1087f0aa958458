"""`mxfour generate`: the answer streams to stdout, and the speed goes to stderr."""

import sys
import time
from typing import Any

import torch
from transformers import TextStreamer

from mxfour._hub import locate, opened
from mxfour.models import _gpt_oss, load
from mxfour.models._folder import blaming
from mxfour.models._tokenizer import Quoting, load_tokenizer


def generate(
    source: str,
    prompt: str,
    *,
    system: str | None,
    raw: bool,
    adapter: str | None,
    quantize: bool,
    device: str | None,
    experts_device: str | None,
    max_new_tokens: int,
    temperature: float | None,
    seed: int | None,
) -> None:
    with opened(source) as folder:
        adapter_folder = None if adapter is None else locate(adapter)
        tokenizer = load_tokenizer(folder)
        ids = _encode(tokenizer, prompt, system, raw)
        model = load(folder, device, quantize=quantize, experts_device=experts_device)
    context = getattr(model.config, "max_position_embeddings", sys.maxsize)
    if len(ids) >= context:
        raise ValueError(f"the prompt has {len(ids)} tokens, and the model's context is {context}")
    if adapter_folder is not None:
        from mxfour.models._adapter import load_adapter  # importing PEFT takes seconds

        model = load_adapter(model, adapter_folder)

    options: dict[str, Any] = {"max_new_tokens": min(max_new_tokens, context - len(ids))}
    if temperature is not None:
        options |= (
            {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
        )
    if seed is not None:
        torch.manual_seed(seed)
    # gpt-oss's special tokens are all that sets its reasoning apart from its answer.
    streamer = _TimedStreamer(
        tokenizer, skip_special_tokens=model.config.model_type != _gpt_oss.MODEL_TYPE
    )
    inputs = torch.tensor([ids], device=model.device)
    model.generate(
        input_ids=inputs, attention_mask=torch.ones_like(inputs), streamer=streamer, **options
    )
    print(streamer.summary(len(ids)), file=sys.stderr)


def _encode(tokenizer: Any, prompt: str, system: str | None, raw: bool) -> list[int]:
    if any("\ud800" <= character <= "\udfff" for character in prompt + (system or "")):
        raise ValueError("the prompt is not valid UTF-8; check the terminal's encoding")
    if raw or not tokenizer.chat_template:
        if system is not None:
            raise ValueError(
                "--system needs the chat template"
                + (", which --raw turns off" if raw else ", and this model has none")
            )
        if not raw:
            print(
                "This model has no chat template, so it will continue the prompt.", file=sys.stderr
            )
        if not (ids := tokenizer(prompt).input_ids):
            raise ValueError("the prompt is empty")
        return ids

    quoting = Quoting(tokenizer)
    texts = {"system": system, "user": prompt}
    messages = [
        {"role": role, "content": quoting.quote(text)}
        for role, text in texts.items()
        if text is not None
    ]
    with blaming("the chat template"):
        rendered = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False
        )
    return quoting.encode(rendered)[0]


class _TimedStreamer(TextStreamer):
    def __init__(self, tokenizer: Any, skip_special_tokens: bool) -> None:
        super().__init__(
            tokenizer,
            skip_prompt=True,
            skip_special_tokens=skip_special_tokens,
            clean_up_tokenization_spaces=False,
        )
        self.times: list[float] = []  # of the prompt, then of each new token

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        super().put(value)

    def summary(self, prompt_tokens: int) -> str:
        start, first, *rest = self.times
        rate = len(rest) / (rest[-1] - first) if rest else 1 / (first - start)
        return (
            f"{prompt_tokens} prompt tokens in {first - start:.2f} s, "
            f"{len(rest) + 1} new tokens at {rate:.1f} tokens/s"
        )
