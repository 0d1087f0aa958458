"""What block drafters cost. Generated weights say nothing about how often guesses hold."""

import copy
import time
from argparse import Namespace
from collections.abc import Iterator
from itertools import pairwise
from statistics import mean, median
from typing import Any, NamedTuple

import torch
from torch import Tensor

import mxfour
from mxfour._native import Owned, native
from mxfour.bench.engine import Cases, Figures, Row
from mxfour.bench.setup import set_up
from mxfour.bench.shapes import V41_DRAFTER
from mxfour.bench.timing import measure, wall_clock
from mxfour.bench.whole import config_of, packed_model
from mxfour.drafting._learner import Learner
from mxfour.drafting._loss import Blocks
from mxfour.drafting.settings import DraftSettings
from mxfour.generated import random_normal
from mxfour.kernels import Overlap, forced_kernels, use_overlap
from mxfour.models._backbone import on_stock_layers
from mxfour.models._taps import Tapper
from mxfour.models._view import View
from mxfour.models.deepseek_v4.generated import Weights
from mxfour.models.drafters.deepseek import DeepseekNetwork
from mxfour.models.drafters.drafter import BlockDrafter
from mxfour.models.drafters.fresh import FreshNetwork
from mxfour.models.drafters.layout import DFLASH, V41, read_layout
from mxfour.models.drafters.network import Ends
from mxfour.nn import Experts

_WIDE = 21  # of gpt-oss-20b's 32 experts: what 8 unrelated tokens touch

GPT_OSS_DFLASH = {  # z-lab/gpt-oss-20b-DFlash
    "architectures": [DFLASH],
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 7680,
    "num_hidden_layers": 8,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "block_size": 8,
    "dflash_config": {"mask_token_id": 200000, "target_layer_ids": [1, 6, 11, 16, 21]},
}
V41_DSPARK = {  # where it differs from transformers' DeepseekV4Config
    "model_type": V41,
    "hidden_size": 5120,
    "moe_intermediate_size": 2304,
    "q_lora_rank": 1280,
    "rms_norm_eps": 1e-20,
    "dspark_n_routed_experts": 128,
    "dspark_num_experts_per_tok": 3,
    "dspark_block_size": 5,
    "dspark_noise_token_id": 128799,
    "dspark_target_layer_ids": [37, 38, 39],
    "dspark_markov_rank": 256,
    "quantization_config": {"weight_block_size": [32, 32]},
}


def bench(arguments: Namespace) -> None:
    with set_up(arguments) as (device, _, results):
        for name in arguments.shapes or ["gpt-oss-20b", V41_DRAFTER]:
            generator = torch.Generator(device).manual_seed(0)
            if name == V41_DRAFTER:
                figures = of_v41(GeneratedV41(V41_DSPARK, generator), generator)
            else:
                model = packed_model(config_of(name), generator)
                figures = of_dflash(model, GPT_OSS_DFLASH, generator, arguments.batches)
            for figure in figures:
                results.add(row := Row(name, *figure))
                print(f"{name}, {row.case}: {row.value:,.3f} {row.unit}", flush=True)


def of_dflash(
    model: Any, published: dict[str, Any], generator: torch.Generator, batches: list[int] | None
) -> Figures:
    model.get_input_embeddings().weight.data *= 64  # so that a draft's tokens are routed apart
    network = FreshNetwork(read_layout(published), Ends.of(View(model)), generator)
    drafter = BlockDrafter(network)
    rounds = _rounds(model, drafter)
    wide = [each for each in rounds if each.experts >= _WIDE] or rounds
    case = f"a round that checks {drafter.layout.guesses + 1} tokens"
    yield case, 1e3 * median(each.seconds for each in wide), "ms"
    yield "experts that a layer touches in it", mean(each.experts for each in wide), "experts"

    # Logits this sharp leave the shared noise no say.
    network.loose["norm.weight"] *= 64
    engines = [mxfour.Engine(model, 2**18, each) for each in (None, BlockDrafter(network))]
    for count in batches or (1, 8, 64, 256):
        plain, useless = (Cases(model, engine=each).rate([(512, 256)] * count) for each in engines)
        yield f"{count} x (512 + 256) with a useless drafter, against none", useless / plain, "x"


class Round(NamedTuple):
    seconds: float
    experts: float


def _rounds(model: Any, drafter: BlockDrafter) -> list[Round]:
    engine = mxfour.Engine(model, 4096, drafter, draft_tokens=drafter.layout.guesses)
    prompt = torch.randint(model.config.vocab_size, (512,)).tolist()
    for seed in range(2):  # the first captures the graphs
        handle, steps = engine.submit(mxfour.Request(prompt, 256, seed=seed, stop_tokens=[])), []
        while not handle.done:
            engine.step()
            steps.append((time.perf_counter(), len(handle.completion.tokens)))
    reply = handle.completion.tokens
    return [
        Round(end - start, _touched(model, drafter, prompt + reply[:count], seed))
        for (start, count), (end, _) in list(pairwise(steps))[2:-8][:32]  # the last check fewer
    ]


@torch.no_grad()
def _touched(model: Any, drafter: BlockDrafter, tokens: list[int], seed: int) -> float:
    """A hook sees the routing of the round after these tokens, on transformers' layers."""
    states = Tapper(View(model), drafter.taps)([tokens[:-1]])[0].unflatten(
        1, (len(drafter.taps), -1)
    )
    guesses, counts = drafter.draft(states, tokens[-1], temperature=1, seed=seed).tokens, []

    def count(_module: Any, given: tuple[Tensor, ...]) -> None:
        counts.append(len(given[1][-1 - len(guesses) :].unique()))

    hooks = [m.register_forward_pre_hook(count) for m in model.modules() if isinstance(m, Experts)]
    with on_stock_layers():
        model.base_model(torch.tensor([tokens + guesses], device=model.device), use_cache=False)
    for hook in hooks:
        hook.remove()
    return mean(counts)


class GeneratedV41(DeepseekNetwork):
    """The stages' experts are copies of one another."""

    def __init__(self, published: dict[str, Any], generator: torch.Generator) -> None:
        layout = read_layout(published, [f"mtp.{stage}." for stage in range(3)])
        source, self._first = Weights(layout.config, generator, 32), list[Experts]()
        shape = layout.config.vocab_size, layout.config.hidden_size
        embedding, head = (source.read(name, shape, torch.bfloat16) for name in ("embed", "head"))
        super().__init__(layout, source, Ends(embedding, head))

    def _read_experts(self, source: Any, at: str) -> Experts:
        self._first = self._first or [super()._read_experts(source, at)]
        return copy.deepcopy(self._first[0])


def of_v41(
    network: DeepseekNetwork, generator: torch.Generator
) -> Iterator[tuple[str, float, str]]:
    drafter, config, device = BlockDrafter(network), network.config, network.device
    taps = random_normal((4, 1024, len(drafter.taps) * config.hidden_size), generator)
    logits, guesses = drafter.outputs()

    def plan(count: int, earlier: int = 0) -> Owned:
        text = 1, taps.shape[1], count
        return Owned(native.plan_draft(drafter.native.number, taps, *text, 1.0, 0, 1.0, 0, earlier))

    def draft(own: Owned, count: int) -> Tensor:
        native.draft(own.number, taps[0, -count:], forced_kernels(device), logits, guesses)
        return logits

    draft(whole := plan(taps.shape[1]), taps.shape[1])
    latest = plan(3, whole.number)
    with use_overlap(Overlap.RUN_AHEAD):
        seconds, found = measure([lambda: draft(latest, 3)], device)
    if not found.isfinite().all():
        raise RuntimeError("the timed draft's logits are not finite")
    yield "one draft, with the keys of 3 new tokens", 1e3 * seconds, "ms"

    network.add_lora(32, generator)
    learner = Learner(network, network.adapter(), network.ends, DraftSettings())
    for name, texts in (("128 anchors in each of 4 texts", 4), ("128 anchors in one text", 1)):
        tokens = torch.randint(config.vocab_size, taps[:texts].shape[:2], device=device)
        blocks = Blocks(
            tokens,
            tokens.new_full((texts,), tokens.shape[1]),
            taps[:texts],
            random_normal((*tokens.shape, config.hidden_size), generator),
            tokens.new_ones(tokens.shape).float()[:, 128:-8].multinomial(128) + 128,
        )
        learner.step(blocks, 2e-4)
        seconds = wall_clock(lambda own=blocks: learner.step(own, 2e-4), 5)  # type: ignore[misc]
        yield f"LoRA of rank 32, {name} of 1,024", blocks.anchors.numel() / seconds, "blocks/s"
