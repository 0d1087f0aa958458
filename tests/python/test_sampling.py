"""The sampler, against FP64 and transformers' filters."""

import pytest
import torch
from mxfour._native import SCORED_A_ROW, native
from support import relative_error, same_bits, seeded
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper


def draw(logits, temperature, top_k=0, top_p=1, min_p=0, seeds=None, position=0):
    """The tokens and their log-probabilities."""
    scored = logits.new_empty((len(logits), SCORED_A_ROW, 2), dtype=torch.int32)
    rows = list(seeds or range(len(logits))), [position] * len(logits)
    native.sample(logits.contiguous(), temperature, top_k, top_p, min_p, *rows, scored)
    return scored[:, 0, 0].cpu(), scored.view(torch.float32)[:, 0, 1].cpu()


def allowed(logits, temperature, top_k, top_p, min_p=0):
    scores = logits.double().cpu() / temperature
    scores = TopKLogitsWarper(top_k)(None, scores) if top_k else scores
    scores = TopPLogitsWarper(top_p)(None, scores) if top_p < 1 else scores
    return (MinPLogitsWarper(min_p)(None, scores) if min_p else scores).softmax(-1)


FILTERS = [(1, 0, 1), (0.6, 0, 1), (2, 7, 1), (1, 0, 0.7), (1.5, 20, 0.8), (1, 10**9, 0.0)]
FILTERS += [(2, 0, 1, 0.1), (3, 50, 0.9, 0.2)]


@pytest.mark.parametrize("settings", FILTERS)
def test_draws_follow_the_filtered_distribution(device, settings):
    logits, count = 3 * torch.randn(1, 600, generator=seeded()), 8000
    shares = allowed(logits, *settings)[0]
    tokens = draw(logits.to(device).expand(count, -1), *settings)[0]
    found = tokens.bincount(minlength=600)
    assert not found[shares == 0].any()
    assert ((found - count * shares).abs() <= 4.5 * (count * shares).sqrt() + 2).all()


@pytest.mark.parametrize("settings", [(1, 50, 1), (1, 3000, 1), (0.7, 0, 0.9), (1, 900, 0.5)])
def test_filters_at_the_real_vocabulary(device, settings):
    """A filtered draw is the free draw from the tokens that transformers keeps."""
    logits = 2 * torch.randn(12, 201088, generator=seeded())
    kept = logits.masked_fill(allowed(logits, *settings) == 0, -torch.inf)
    tokens, log_probs = draw(logits.to(device), *settings)
    assert tokens.tolist() == draw(kept.to(device), settings[0])[0].tolist()
    assert relative_error(log_probs, logits.double().log_softmax(1)[range(12), tokens]) < 1e-6
    assert same_bits(draw(logits[5:6].to(device), *settings, seeds=[5])[1], log_probs[5:6])


def test_noise_follows_the_seed_the_position_and_the_token(device):
    """So a draw stands when tokens that lost are taken away, which is how a draft is checked."""
    logits = torch.randn(1, 700, generator=seeded()).expand(64, -1).to(device)
    tokens = draw(logits, 1, position=3)[0]
    fewer = logits.masked_fill(torch.arange(700, device=device) % 2 == 1, -torch.inf)
    even = tokens % 2 == 0
    assert even.sum() > 16
    assert draw(fewer, 1, position=3)[0][even].equal(tokens[even])
    assert (draw(logits, 1, position=4)[0] != tokens).sum() > 56


def test_ties_and_logits_that_are_not_finite(device):
    logits = torch.zeros(4, 1000, device=device)
    logits[0, [700, 300]], logits[1, :600], logits[2, 5], logits[3] = (
        1,
        -torch.inf,
        torch.nan,
        -torch.inf,
    )
    tokens, log_probs = draw(logits, 0)
    assert tokens.tolist()[:2] == [300, 600]
    assert log_probs.isnan().tolist() == [False, False, True, True]
    assert set(draw(logits[:1].expand(40, -1), 1, 1)[0].tolist()) == {300, 700}
    assert draw(logits, 1, 5, 0.5)[1].isnan().tolist() == [False, False, True, True]
