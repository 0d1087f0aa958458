"""DFlash and DSpark: against FP64, in the engine, and what is refused."""

from copy import copy
from functools import cache

import mxfour
import pytest
import torch
from checkpoints import edit_config, edit_tensors, prompt, with_random_adapter, write_family
from deepseek import write_small_v4
from drafters import KINDS, write_drafter
from mxfour import Engine, Request
from mxfour.drafting._loss import Blocks, guesses_that_hold, loss_of
from mxfour.generated import random_normal
from mxfour.models._taps import Tapper
from mxfour.models._view import View
from mxfour.models.drafters.drafter import BlockDrafter
from mxfour.models.drafters.loading import Stored
from mxfour.ops import _block_attention
from support import relative_error, row_errors, same_bits, seeded, worst_row_error

# One flipped FP8 rounding moves a value by an eighth, and others follow from it.
TOLERANCES = {"dflash": 0.02, "dspark": 0.02, "v4": 0.06, "v4.1": 0.06}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Each kind's folder and reference. V4's is the target for all that can have one."""

    @cache
    def write(kind):
        folder = tmp_path_factory.mktemp(kind)
        exact = write_drafter(folder, kind)
        if kind == "dflash":
            ends = write("v4")[1]
            exact.w |= {own: ends.w[name] for own, name in zip(exact.ends, ends.ends, strict=True)}
        return folder, exact

    return write


def network_of(written, kind, device):
    view = View(mxfour.load(written("v4")[0], device)) if kind == "dflash" else None
    return Stored(written(kind)[0]).read(view, device)


def give_lora(network, exact):
    """Returns the reference's own copy of all that is trained."""
    generator = seeded(3)
    network.add_lora(4, generator)
    for name, tensor in network.adapter().items():
        if "lora_B" in name:
            tensor.copy_(torch.randn(tensor.shape, generator=generator) / 3)
    copies = {n: t.detach().double().cpu().requires_grad_() for n, t in network.adapter().items()}
    exact = copy(exact)
    exact.w = exact.w | copies
    return exact, copies


def some_states(*shape):
    """With outliers, which tell one size of quantised block from another."""
    states = random_normal((*shape, 2, 256), seeded(1))
    states[..., 5] *= 8
    return states


@pytest.mark.parametrize("kind", KINDS)
def test_a_draft_matches_fp64(path, written, kind):
    network, exact, states = network_of(written, kind, path), written(kind)[1], some_states(1030)
    for length in (1, 30, 125, 200, 1020, "with an adapter"):
        if isinstance(length, str):
            length, (exact, _) = 160, give_lora(network, exact)
        found = BlockDrafter(network).draft(states[:length], 99)
        with torch.no_grad():
            logits, confidences = exact(states[:length], 99, found.tokens)
        assert worst_row_error(found.logits, logits) < TOLERANCES[kind]
        assert found.tokens == found.logits.argmax(1).tolist()
        if confidences is None:
            assert found.evidence == [*range(8), 7, 7, 7]
        else:
            assert (torch.tensor(found.evidence) + 0.5 - 8 * confidences).abs().max() < 0.8


@pytest.mark.parametrize("kind", ["v4", "v4.1"])
def test_every_row_sees_the_same_128_positions(device, written, kind):
    drafter, states = mxfour.load_drafter(written(kind)[0], device=device), some_states(190)
    found = [drafter.draft(states, 3).logits]
    for first_kept in (62, 63):
        states[:first_kept] *= -1
        found.append(drafter.draft(states, 3).logits)
        states[:first_kept] *= -1
    assert same_bits(found[0], found[1])
    assert (found[0] != found[2]).any(1).all()


@pytest.mark.parametrize("kind", KINDS)
def test_the_loss_and_its_gradients_match_fp64(device, written, kind, monkeypatch):
    monkeypatch.setattr(_block_attention, "CHUNK_SCORES", 2 * 5 * 6 * 150 * 2)
    monkeypatch.setattr("mxfour.drafting._loss.chunk_rows", lambda *_: 7)
    network = network_of(written, kind, device)
    exact, copies = give_lora(network, written(kind)[1])
    lengths, anchors = [150, 40], [[3, 60, 141, 147], [1, 20, 38, 39]]
    tokens = torch.randint(264, (2, 150), generator=seeded(2))
    taps, hidden = some_states(2, 150), random_normal((2, 150, 256), seeded(4), 2)
    given = tokens, torch.tensor(lengths), taps.flatten(2), hidden, torch.tensor(anchors)
    trained = [each.requires_grad_() for each in network.adapter().values()]
    ends = network.ends._replace(logit_scale=0.5)
    runs = []
    for _ in range(2):
        loss = loss_of(network, Blocks(*(each.to(device) for each in given)), ends)
        runs.append(torch.autograd.grad(loss, trained))
    assert all(map(same_bits, *runs))

    terms, total = [], 0
    for text, own in enumerate(anchors):
        for at in own:
            following = [*tokens[text, at + 1 :].tolist(), *[0] * 12]
            logits, confidences = exact(taps[text, :at], int(tokens[text, at]), following)
            for place in range(min(len(logits), lengths[text] - at - 1)):
                p = (0.5 * exact.w[exact.ends[1]] @ hidden[text, at + place].double()).softmax(0)
                q, weight = logits[place].softmax(0), torch.tensor(-place / 4).exp()
                term = -0.1 * q[following[place]].log() + 0.9 * (p - q).abs().sum()
                if confidences is not None:
                    chance, guess = torch.minimum(p, q).sum().detach(), confidences[place]
                    term = term - chance * guess.log() - (1 - chance) * (1 - guess).log()
                terms, total = [*terms, weight * term], total + weight
    expected = sum(terms) / total
    assert loss.item() == pytest.approx(expected.item(), rel=0.01)
    grads = torch.autograd.grad(expected, [*copies.values()])
    errors = dict(zip(copies, map(relative_error, runs[0], grads), strict=True))
    assert max(errors.values()) < 4 * TOLERANCES[kind], errors


@pytest.mark.parametrize("family", ["gpt_oss", "granitemoe", "deepseek_v4"])
def test_the_taps_are_what_leaves_transformers_layers(device, family, small_gpt_oss, tmp_path):
    if family != "gpt_oss":
        write_small_v4(tmp_path) if family == "deepseek_v4" else write_family(tmp_path, family)
    folder = small_gpt_oss if family == "gpt_oss" else tmp_path
    model = mxfour.load(folder, device, quantize=True, qdq=False)
    ids, layers, expected = prompt(40), model.model.layers, []
    tapped, hidden = Tapper(View(model), range(len(layers) + 1))([ids])
    with torch.no_grad():
        assert same_bits(hidden, model.model(torch.tensor([ids], device=device))[0][0])
        layers[0].register_forward_pre_hook(lambda _, given: expected.append(given[0][0]))
        for layer in layers:
            layer.register_forward_hook(lambda _, __, out: expected.append(out[0]))
        with pytest.warns(UserWarning, match="the native model lacks"):
            model(torch.tensor([ids], device=device))
    for found, streams in zip(tapped.chunk(len(layers) + 1, 1), expected, strict=True):
        mean = streams.double().view(40, -1, found.shape[1]).mean(1)
        assert (row_errors(found, mean) > 0.03).sum() < 6  # a near tie may go to another expert


def pair(written, kind, device, tmp_path):
    """A target and a drafter for it."""
    if kind.endswith("on v4"):
        return mxfour.load(written("v4")[0], device), written(kind.split()[0])[0]
    kind, _, family = kind.split()
    write_family(
        tmp_path / "model", family, **{"sliding_window": 40} if family == "mixtral" else {}
    )
    model = mxfour.load(tmp_path / "model", device, quantize=True)
    sizes = model.config.vocab_size, model.config.hidden_size, model.config.num_hidden_layers
    write_drafter(tmp_path / "drafter", kind, *sizes)
    return model, tmp_path / "drafter"


PAIRS = ["dflash on mixtral", "dspark on granitemoe", "v4 on v4", "dflash on v4"]
SETTINGS = [
    {"temperature": 0},
    {"temperature": 4},
    {"temperature": 3, "top_k": 50, "top_log_probs": 2},
    {"temperature": 5, "top_p": 0.9, "prompt_log_probs": True},
    {"temperature": 4, "stop_tokens": range(12), "min_new_tokens": 9},
    {"temperature": 4, "frequency_penalty": 0.2, "repetition_penalty": 1.1, "logit_bias": {3: 2}},
    {"mask": lambda tokens: [5, 6 + len(tokens) % 2]},
]


@pytest.mark.parametrize("kind", PAIRS)
def test_the_same_bits_with_and_without(device, written, kind, tmp_path):
    """At these temperatures the shared noise makes many of a random drafter's guesses hold."""
    model, folder = pair(written, kind, device, tmp_path)
    model = with_random_adapter(model)
    drafter = mxfour.load_drafter(folder, model)
    requests = [
        Request(prompt(20 + 17 * i, i % 2), 40 + i, seed=i, **{"stop_tokens": []} | own)
        for i, own in enumerate(SETTINGS)
    ]
    expected = Engine(model, 2048).generate(requests)
    for sizes in ({"cache_tokens": 2048}, {"cache_tokens": 256}):  # which preempts
        found = Engine(model, drafter=drafter, draft_tokens=9, **sizes).generate(requests)
        assert found == expected
        assert 15 < sum(done.accepted for done in found) < sum(done.drafted for done in found) - 50
        assert found[6].drafted == 0  # a mask is for one token
    assert Engine(model, 2048, folder, sequences=2).generate(requests) == expected


@pytest.mark.parametrize("kind", PAIRS)
def test_the_engine_drafts_as_on_given_states_also_from_a_prefix(device, written, kind, tmp_path):
    model, folder = pair(written, kind, device, tmp_path)
    network = Stored(folder).read(View(model))
    drafter, request = (
        BlockDrafter(network),
        Request(prompt(170), 60, 4, 80, seed=5, stop_tokens=[]),
    )
    engine = Engine(model, 1024, drafter, draft_tokens=15)
    first, again = (engine.generate([request])[0] for _ in range(2))
    assert again.cached_tokens == 160
    tokens = request.token_ids + first.tokens
    tapped, hidden = Tapper(View(model), drafter.taps)([tokens])

    def held_at(at):
        states = tapped[:at].unflatten(1, (2, -1))
        guesses = drafter.draft(states, tokens[at], temperature=4, top_k=80, seed=5).tokens
        holds = [a == b for a, b in zip(guesses, tokens[at + 1 :], strict=False)]
        return [*holds, False].index(False)

    held, at, accepted = {at: held_at(at) for at in range(170, 229)}, 170, 0
    while at < 229:
        accepted, at = accepted + min(held[at], 228 - at), at + held[at] + 1
    assert first.accepted == again.accepted == accepted > 5

    # Training's pass has other last bits, so a few draws may differ.
    given = [tokens], [len(tokens)], [[*held]]
    ids, lengths, anchors = (torch.tensor(each, device=device) for each in given)
    blocks = Blocks(ids, lengths, tapped[None], hidden[None], anchors)
    found = guesses_that_hold(network, blocks, [5], (4, 80, 1))[0].tolist()
    assert sum(a != b for a, b in zip(found, held.values(), strict=True)) < 7


def test_a_useless_drafter_is_soon_left_alone(written):
    model = mxfour.load(written("v4")[0], "cpu")
    request = Request(prompt(9), 150, 0.05, seed=0, stop_tokens=[])
    (done,) = Engine(model, 256, written("dspark")[0]).generate([request])
    assert done.drafted < 10
    assert mxfour.generate(model, [[1, 2]], 5, drafter=written("v4")[0], seed=0) == mxfour.generate(
        model, [[1, 2]], 5, seed=0
    )
    with pytest.raises(ValueError, match="draft_tokens must be from 0 to 15, got 16"):
        Engine(model, 256, "ngram", draft_tokens=16)
    with pytest.raises(ValueError, match="draft_tokens needs a drafter"):
        Engine(model, 256, draft_tokens=1)


REFUSALS = {
    "a vocabulary of 300, and the model's is 264": {"vocab_size": 300},
    "a width of 128, and the model's is 256": {"hidden_size": 128},
    "a number of layers of 24, and the model's is 4": {"num_target_layers": 24},
    "reads layer 4, and the model has 4 layers": {"target_layer_ids": [0, 4]},
    "architectures is .'DFlash2DraftModel'.": {"architectures": ["DFlash2DraftModel"]},
    "markov_head_type is 'gated'": {"markov_head_type": "gated"},
    "a block of 16 must give 1 to 15 guesses": {"block_size": 16},
    "block_size must be a whole number, got '5'": {"block_size": "5"},
    "the mask token 264 is not in": {"mask_token_id": 264},
    "target_layer_ids must be a list": {"target_layer_ids": []},
    "must all be full_attention": {"layer_types": ["sliding_attention"] * 2},
    "head_dim is 96": {"head_dim": 96},
    r"has confidence_head.proj.bias, for which": {"enable_confidence_head": False},
    r"has no layers.2.input_layernorm.weight": {"num_hidden_layers": 3},
}


def test_what_does_not_fit_is_refused_by_name(written, small_gpt_oss, tmp_path):
    model = mxfour.load(written("v4")[0], "cpu")
    write_drafter(tmp_path, "dspark")
    config = (tmp_path / "config.json").read_text()
    for message, changes in REFUSALS.items():
        edit_config(tmp_path, **changes)
        with pytest.raises(ValueError, match=message):
            Engine(model, 64, tmp_path)
        (tmp_path / "config.json").write_text(config)
    with pytest.raises(ValueError, match=r"V4\.1's drafter, which runs on given states"):
        Engine(model, 64, written("v4.1")[0])
    with pytest.raises(ValueError, match=r"no embed_tokens\.weight of its own"):
        mxfour.load_drafter(written("dflash")[0])
    with pytest.raises(ValueError, match="its vocabulary is 264, and the model's is"):
        Engine(mxfour.load(small_gpt_oss, "cpu"), 64, mxfour.load_drafter(tmp_path, device="cpu"))
    with pytest.raises(FileNotFoundError, match="ngrams does not exist"):
        Engine(model, 64, "ngrams")

    write_small_v4(tmp_path)
    edit_tensors(tmp_path, lambda all_: all_.update({"mtp.0.e_proj.weight": torch.zeros(1)}))
    with pytest.raises(ValueError, match="the first DeepSeek-V4, which predicts one token"):
        Engine(model, 64, tmp_path)
