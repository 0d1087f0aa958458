"""The cached attention and the sampler, against FP64 and transformers' filters."""

import pytest
import torch
from mxfour import reference
from mxfour._native import native
from mxfour.generated import random_normal
from mxfour.generation._sequences import Job, Sampling, Sequences
from mxfour.kernels import forced_kernels
from mxfour.ops._rotary import rotate
from support import relative_error, same_bits, seeded
from transformers import TopKLogitsWarper, TopPLogitsWarper


class Layer:
    def __init__(self, device, heads, kv_heads, size, window, length, rows=1):
        generator = seeded(0, device)
        self.counts, self.window, self.kernels = (
            [heads, kv_heads, kv_heads],
            window,
            forced_kernels(device),
        )
        self.qkv = random_normal((length, sum(self.counts), size), generator, 1.5)
        self.sinks = random_normal((heads,), generator, 2).float()
        angles = random_normal((length, size // 2), generator, 3).float()
        self.turns = torch.cat([angles.cos(), angles.sin()], 1).bfloat16()
        self.cache = self.qkv.new_full(
            (rows, kv_heads, max(window or length, 64), 2 * size), torch.nan
        )

    def prompt(self, start, end, row=0):
        qkv = self.qkv[start:end].clone()
        out = torch.full_like(qkv[:, : self.counts[0]], torch.nan).contiguous()
        site = self.cache[row, None], self.turns, self.sinks, self.window
        native.attend_prompt(qkv, *site, start, self.kernels, out)
        return out

    def step(self, *positions):
        places = torch.tensor(positions, dtype=torch.int32, device=self.qkv.device)
        qkv = self.qkv[places.clamp(0, len(self.qkv) - 1)]
        out = torch.full_like(qkv[:, : self.counts[0]], 7).contiguous()
        site = self.cache, self.turns, self.sinks, self.window
        native.attend_step(qkv, *site, places, self.kernels, out)
        return out

    def exact(self):
        q, k, v = self.qkv.transpose(0, 1)[None].split(self.counts, 1)
        q, k = (rotate(each, *self.turns.chunk(2, 1)) for each in (q, k))
        return reference.attention(q, k, v, sinks=self.sinks, window=self.window or None)[0]


SHAPES = [
    (16, 2, 64, 0),
    (16, 2, 64, 128),
    (4, 2, 32, 0),
    (3, 1, 32, 5),
    (16, 1, 64, 300),
    (2, 2, 64, 1),
    (8, 1, 64, 100),
]


@pytest.mark.parametrize("shape", SHAPES)
def test_prompts_and_steps_match_fp64_and_each_other(path, shape):
    layer = Layer(path, *shape, 600)
    whole = layer.prompt(0, 600)
    assert relative_error(whole, layer.exact()) < 3e-3
    layer.cache.fill_(torch.nan)
    pieces = [layer.step(0), layer.prompt(1, 126), *map(layer.step, range(126, 131))]
    pieces += [layer.prompt(131, 140), layer.prompt(140, 510), *map(layer.step, range(510, 530))]
    assert same_bits(torch.cat([*pieces, layer.prompt(530, 600)]), whole)


@pytest.mark.parametrize("window", [0, 128])
def test_a_batch_of_steps(device, window):
    lengths = [2400, 1, 255, 256, 64]
    layer = Layer(device, 8, 1, 64, window, 2401, rows=len(lengths) + 2)
    whole = layer.prompt(0, 2401)
    for row, length in enumerate(lengths):
        layer.prompt(0, length, row)
    *live, idle, beyond = layer.step(*lengths, -1, 2401)
    assert same_bits(torch.stack(live), whole[lengths])
    assert not idle.any()
    assert beyond.isnan().all()
    assert layer.cache[-2:].isnan().all()


def test_a_prompt_beyond_the_cache_is_refused():
    layer = Layer(torch.device("cpu"), 2, 1, 32, 0, 10)
    with pytest.raises(RuntimeError, match="10 tokens from position 1 do not fit in 10"):
        native.attend_prompt(layer.qkv, layer.cache, layer.turns, layer.sinks, 0, 1, "", layer.qkv)


def draw(logits, temperature, top_k=0, top_p=1, seeds=None):
    jobs = [Job([0], 2, seed) for seed in seeds or range(len(logits))]
    sequences = Sequences(len(logits), logits.device)
    sequences.start(jobs, Sampling(temperature, top_k, top_p, ()))
    sequences.draw(logits.contiguous())
    return sequences


def allowed(logits, temperature, top_k, top_p):
    scores = logits.double().cpu() / temperature
    scores = TopKLogitsWarper(top_k)(None, scores) if top_k else scores
    return (TopPLogitsWarper(top_p)(None, scores) if top_p < 1 else scores).softmax(-1)


FILTERS = [(1, 0, 1), (0.6, 0, 1), (2, 7, 1), (1, 0, 0.7), (1.5, 20, 0.8), (1, 10**9, 0.0)]


@pytest.mark.parametrize("settings", FILTERS)
def test_draws_follow_the_filtered_distribution(device, settings):
    logits, count = 3 * torch.randn(1, 600, generator=seeded()), 8000
    shares = allowed(logits, *settings)[0]
    tokens = draw(logits.to(device).expand(count, -1), *settings).tokens
    found = tokens.cpu().bincount(minlength=600)
    assert not found[shares == 0].any()
    assert ((found - count * shares).abs() <= 4.5 * (count * shares).sqrt() + 2).all()


@pytest.mark.parametrize("settings", [(1, 50, 1), (1, 3000, 1), (0.7, 0, 0.9), (1, 900, 0.5)])
def test_filters_at_the_real_vocabulary(device, settings):
    """A filtered draw is the free draw from the tokens that transformers keeps."""
    logits = 2 * torch.randn(12, 201088, generator=seeded())
    kept = logits.masked_fill(allowed(logits, *settings) == 0, -torch.inf)
    filtered = draw(logits.to(device), *settings)
    assert filtered.tokens.tolist() == draw(kept.to(device), settings[0]).tokens.tolist()
    exact = logits.double().log_softmax(1)[range(12), filtered.tokens.cpu()]
    assert relative_error(filtered.log_probs, exact) < 1e-6
    alone = draw(logits[5:6].to(device), *settings, seeds=[5])
    assert same_bits(alone.drawn[:, 0], filtered.drawn[:, 5])


def test_ties_ends_and_logits_that_are_not_finite(device):
    logits = torch.zeros(3, 1000, device=device)
    logits[0, [700, 300]], logits[1, :600], logits[2, 5] = 1, -torch.inf, torch.nan
    sequences = draw(logits, 0)
    assert sequences.tokens.tolist()[:2] == [300, 600]
    assert sequences.log_probs.isnan().tolist() == [False, False, True]
    assert sequences.positions.tolist() == [1] * 3
    for _ in range(2):
        sequences.draw(logits)
        assert sequences.positions.tolist() == [-1] * 3
    assert set(draw(logits[:1].expand(40, -1), 1, 1).tokens.tolist()) == {300, 700}
    assert draw(logits, 1, 5, 0.5).log_probs.isnan().tolist() == [False, False, True]
