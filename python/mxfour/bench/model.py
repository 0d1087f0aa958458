"""`model.generate` by the wall clock, beside transformers on BF16 weights."""

import gc
from argparse import Namespace
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import mxfour
from mxfour._memory import free_bytes
from mxfour.bench.setup import set_up
from mxfour.bench.timing import wall_clock
from mxfour.bench.whole import config_of, packed_model, peer_bytes, peer_context, peer_model
from mxfour.models._backbone import FAMILIES
from mxfour.train._memory import GIB, GPU_SLACK

PEER = "transformers"

_TIMED_SECONDS = 2
_GAP_TOKENS = 4096


@dataclass
class Row:
    model: str
    runner: str
    batch: int
    prompt_tokens: int
    new_tokens: int
    prefill_tokens_per_second: float  # up to the first new token
    tokens_per_second: float  # new ones, over the whole call
    decode_tokens_per_second: float  # after the first
    peak_gib: float | None
    unequal_log_probs: int | None = None  # to the training pass's


def bench(arguments: Namespace) -> None:
    cases = [
        (batch, length, arguments.new_tokens or 256)
        for length in arguments.tokens or [512]
        for batch in arguments.batches or [1]
    ]
    with set_up(arguments) as (device, _, results):
        for name in arguments.shapes or ["gpt-oss-20b"]:
            for runner in ("mxfour",) if arguments.no_peers else ("mxfour", PEER):
                gc.collect()
                if runner == PEER and peer_bytes(config_of(name)) > free_bytes(device, GPU_SLACK):
                    print(f"{name}, {runner}: does not fit")
                    continue
                for row in _run(name, runner, cases, device):
                    print(_line(row), flush=True)
                    results.add(row)


def _run(
    name: str, runner: str, cases: list[tuple[int, int, int]], device: torch.device
) -> Iterator[Row]:
    config, generator = config_of(name), torch.Generator(device).manual_seed(0)
    model = (peer_model if runner == PEER else packed_model)(config, generator)
    model.generation_config.eos_token_id = None
    on_gpu = device.type == "cuda"
    is_ours = runner != PEER and config.model_type in FAMILIES
    for batch, length, new in cases:
        ids = torch.randint(config.vocab_size, (batch, length), generator=generator, device=device)
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        with peer_context(config, device) if runner == PEER else nullcontext():
            _generate(model, ids, 3)
            whole, first = (
                wall_clock(partial(_generate, model, ids, count), 5, _TIMED_SECONDS)
                for count in (new, 1)
            )
        peak = torch.cuda.max_memory_allocated() / GIB if on_gpu else None
        rates = batch * length / first, batch * new / whole, batch * (new - 1) / (whole - first)
        row = Row(name, runner, batch, length, new, *rates, peak)
        if is_ours and (batch, length, new) == cases[-1]:  # last, as it changes the model
            row.unequal_log_probs = _unequal(model, ids[0, :_GAP_TOKENS], new)
        yield row


def _unequal(model: Any, prompt: torch.Tensor, count: int) -> int:
    """With a live adapter, before and after a step of training."""
    model = mxfour.add_lora(model, 32, expert_rank=8)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    unequal = 0
    for _ in range(2):
        (done,) = mxfour.generate(model, [prompt], count, temperature=1, seed=0)
        found = mxfour.score(model, [prompt.tolist() + done.tokens])[0][-count:]
        unequal += int((found != found.new_tensor(done.log_probs)).sum())
        found.mean().backward()
        optimizer.step()
    return unequal


def _generate(model: Any, ids: torch.Tensor, count: int) -> None:
    """Sampled, so that the tokens, and with them the routing, vary."""
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": count, "pad_token_id": 0}
    out = model.generate(ids, attention_mask=torch.ones_like(ids), **options).cpu()
    if out.shape[1] != ids.shape[1] + count:
        raise RuntimeError("the timed call stopped early")


def _line(row: Row) -> str:
    peak = f", peak {row.peak_gib:.1f} GiB" if row.peak_gib else ""
    gaps = ""
    if row.unequal_log_probs is not None:
        counts = f"{row.unequal_log_probs} of {2 * row.new_tokens}"
        gaps = f"\n  {counts} log-probabilities differ from the training pass's"
    return (
        f"{row.model}, {row.runner}, {row.batch} x ({row.prompt_tokens} + {row.new_tokens}): "
        f"{row.tokens_per_second:,.1f} tokens/s ({row.decode_tokens_per_second:,.1f} after the "
        f"first), prefill {row.prefill_tokens_per_second:,.0f} tokens/s{peak}{gaps}"
    )
