"""A whole LoRA step, beside transformers and PEFT on BF16 weights."""

import gc
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from peft import LoraConfig, get_peft_model

from mxfour.bench.setup import set_up
from mxfour.bench.shapes import MODELS
from mxfour.bench.timing import wall_clock
from mxfour.bench.whole import config_of, packed_model, peer_context, peer_model
from mxfour.kernels import choose_device
from mxfour.models import deepseek_v4
from mxfour.train import _memory
from mxfour.train._batches import Batch
from mxfour.train._learner import Learner, enable_checkpointing
from mxfour.train.settings import Settings

RANK = 32
PEER = "transformers + PEFT"

_UNTIMED_STEPS = 2
_TIMED_STEPS = 3

Step = Callable[[Batch], float]


@dataclass
class Row:
    model: str
    trainer: str
    expert_rank: int  # 0 for adapters on attention alone
    tokens: int
    tokens_per_second: float | None = None  # None if it does not fit
    peak_gib: float | None = None
    reserved_gib: float | None = None
    estimated_gib: float | None = None
    losses: tuple[float, float] | None = None  # of the first and the last step


def bench(arguments: Namespace) -> None:
    if choose_device(arguments.device).type != "cuda":
        raise ValueError("bench train needs a GPU")
    step = f"one sequence, rank {RANK} on attention, checkpointing, AdamW"
    cases = arguments.tokens or [4096], arguments.expert_ranks or [0, 8], not arguments.no_peers
    with set_up(arguments, step=step) as (device, _, results):
        for name in arguments.shapes or MODELS:
            for row in _run(name, *cases, device):
                print(_line(row), flush=True)
                results.add(row)


def _run(
    name: str, lengths: list[int], expert_ranks: list[int], with_peers: bool, device: torch.device
) -> Iterator[Row]:
    for expert_rank in expert_ranks:
        targets = ("attention", "experts") if expert_rank else ("attention",)
        settings = Settings(rank=RANK, expert_rank=expert_rank or None, targets=targets)
        rows = [Row(name, "mxfour", expert_rank, tokens) for tokens in lengths]
        for row in rows:
            job = _memory.Job(
                _memory.Sizes.of(config_of(name), settings.targets),
                settings,
                row.tokens,
                device,
                device,
            )
            row.estimated_gib = job.needs()[device] / _memory.GIB
        yield from _measure(rows, _ours, config_of(name), settings, device)
    if with_peers:
        rows = [Row(name, PEER, 0, tokens) for tokens in lengths]
        yield from _measure(rows, _peer, config_of(name), Settings(), device)


def _ours(config: Any, settings: Settings, generator: torch.Generator) -> Step:
    learner = Learner(packed_model(config, generator), settings)
    return lambda batch: learner.step(1, [batch], settings.learning_rate)[0]


def _peer(config: Any, settings: Settings, generator: torch.Generator) -> Step:
    base = peer_model(config, generator)
    if config.model_type == deepseek_v4.MODEL_TYPE:  # which has eager attention alone
        targets = [f"self_attn.{name}" for name in deepseek_v4.ADAPTED_PROJECTIONS]
    else:
        targets = [f"{letter}_proj" for letter in "qkvo"]
        base.set_attn_implementation("flex_attention")
    enable_checkpointing(base)
    lora = LoraConfig(r=RANK, lora_alpha=RANK, target_modules=targets)
    model = get_peft_model(base, lora).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, settings.learning_rate, fused=True)

    def step(batch: Batch) -> float:
        ids = batch.ids.to(generator.device)
        optimizer.zero_grad()
        with peer_context(config, generator.device):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        return float(loss.detach())

    return step


def _measure(
    rows: list[Row],
    build: Callable[[Any, Settings, torch.Generator], Step],
    config: Any,
    settings: Settings,
    device: torch.device,
) -> Iterator[Row]:
    """Fills in the rows. Wall clock, the median of a few steps on one random sequence."""
    step = None
    for row in rows:
        gc.collect()
        torch.cuda.empty_cache()
        ids = torch.randint(
            config.vocab_size, (1, row.tokens), generator=torch.Generator().manual_seed(0)
        )
        places = torch.arange(row.tokens)
        batch = Batch(ids, places[None], places[:-1], ids[:, 1:])
        try:
            step = step or build(config, settings, torch.Generator(device).manual_seed(0))
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()  # now: a graph allocates only as it is captured
            losses: list[float] = []
            for _ in range(_UNTIMED_STEPS):
                _take_step(step, batch, losses)
            seconds = wall_clock(partial(_take_step, step, batch, losses), _TIMED_STEPS)
        except torch.OutOfMemoryError:
            pass
        else:
            row.tokens_per_second = row.tokens / seconds
            row.peak_gib = torch.cuda.max_memory_allocated() / _memory.GIB
            row.reserved_gib = torch.cuda.max_memory_reserved() / _memory.GIB
            row.losses = losses[0], losses[-1]
        yield row


def _take_step(step: Step, batch: Batch, losses: list[float]) -> None:
    losses.append(step(batch))
    torch.cuda.synchronize()


def _line(row: Row) -> str:
    experts = f", rank {row.expert_rank} on experts" if row.expert_rank else ""
    label = f"{row.model:>13}{row.tokens:>7} tokens  {row.trainer + experts:<28}"
    if row.losses is None:
        return f"{label}does not fit"
    estimate = f", {row.estimated_gib:.1f} estimated" if row.estimated_gib else ""
    return (
        f"{label}{row.tokens_per_second:>8,.0f} tokens/s  peak {row.peak_gib:.2f} GiB "
        f"({row.reserved_gib:.1f} reserved{estimate})  "
        f"loss {row.losses[0]:.3f} to {row.losses[1]:.3f}"
    )
