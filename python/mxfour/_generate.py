"""`mxfour generate`: the answer streams to stdout, and the speed goes to stderr."""

import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, TextStreamer
from transformers.utils import logging

from mxfour.models import _gpt_oss, load
from mxfour.models._folder import blaming, locate, readable
from mxfour.models._load import read_config


def generate(
    source: str,
    prompt: str,
    *,
    system: str | None,
    raw: bool,
    adapter: str | None,
    quantize: bool,
    device: str | None,
    max_new_tokens: int,
    temperature: float | None,
    seed: int | None,
) -> None:
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    folder = locate(source)
    adapter_folder = None if adapter is None else locate(adapter)
    tokenizer = _load_tokenizer(folder)
    ids = _encode(tokenizer, prompt, system, raw)

    model = load(folder, device, quantize=quantize)
    context = getattr(model.config, "max_position_embeddings", sys.maxsize)
    if len(ids) >= context:
        raise ValueError(f"the prompt has {len(ids)} tokens, and the model's context is {context}")
    if adapter_folder is not None:
        from mxfour.models._adapter import apply_adapter  # importing PEFT takes seconds

        model = apply_adapter(model, adapter_folder)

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


def _load_tokenizer(folder: Path) -> Any:
    with readable(folder, "config.json") as clean:
        # Given no vocabulary, transformers makes up an empty one.
        if not any(
            (clean / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")
        ):
            raise FileNotFoundError(f"{folder} has no tokenizer.json")
        config = read_config(clean)
        with blaming("tokenizer.json or tokenizer_config.json"):
            tokenizer = AutoTokenizer.from_pretrained(clean, config=config, trust_remote_code=False)
            tokenizer("Some settings are not looked at before the first use.")
    return tokenizer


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

    # A message that spells out a special token must stay text, and not open a turn of its own.
    # So render the template around markers, and encode what the user wrote separately.
    texts = {"system": system, "user": prompt}
    specials = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    quoted = {
        role: text
        for role, text in texts.items()
        if text and any(special in text for special in specials)
    }
    messages = [
        {"role": role, "content": f"\0{role}\0" if role in quoted else text}
        for role, text in texts.items()
        if text is not None
    ]
    with blaming("the chat template"):
        rendered = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False
        )
    ids = []
    for index, piece in enumerate(rendered.split("\0")):
        is_quoted = index % 2 == 1
        ids += tokenizer(
            quoted[piece] if is_quoted else piece,
            add_special_tokens=False,
            split_special_tokens=is_quoted,
        ).input_ids
    return ids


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
