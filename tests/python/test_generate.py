"""`mxfour.generate` and `model.generate`, against transformers' own loop."""

import gc
import json
import warnings
import weakref
from functools import partial

import mxfour
import pytest
import torch
from checkpoints import FAMILIES, edit_config, prompt, with_random_adapter, write_family
from mxfour.generation import _generate, _sizes
from support import same_bits
from transformers import GenerationMixin

pytestmark = pytest.mark.filterwarnings("error:the native model")


def stock_generate(model, *arguments, **options):
    with pytest.warns(UserWarning, match="lacks a cache of transformers'"):
        return GenerationMixin.generate(model, *arguments, **options)


@pytest.mark.parametrize("adapted", [False, True])
def test_a_sequence_has_the_same_bits_in_any_batch(path, small_gpt_oss, adapted):
    model = mxfour.load(small_gpt_oss, path)
    model = with_random_adapter(model) if adapted else model
    prompts = [prompt(1 + 37 * i % 150, i) for i in range(66)]
    options = {"temperature": 0.9, "top_p": 0.95, "seed": 3, "stop_tokens": range(20)}
    together = mxfour.generate(model, prompts, 12, **options)
    assert len({len(each.tokens) for each in together}) > 5
    assert all(each.stopped == (each.tokens[-1] < 20) for each in together)
    assert all(min(each.tokens[:-1], default=20) >= 20 for each in together)
    for some in ([0], [65], [7, 3], range(30, 47)):
        found = mxfour.generate(model, [prompts[i] for i in some], 12, batch_size=5, **options)
        assert found == [together[i] for i in some]


def test_the_cache_is_sized_to_the_call_and_to_the_memory(small_gpt_oss, monkeypatch):
    model, prompts = mxfour.load(small_gpt_oss, "cpu"), [prompt(300, i) for i in range(20)]
    expected = mxfour.generate(model, prompts, 20, stop_tokens=[])
    core = _generate._KEPT.pop(model)
    assert core.sizes.cache_tokens == 20 * 320
    monkeypatch.setattr(_sizes, "free_bytes", lambda *_: core.bytes - 2**19)
    assert mxfour.generate(model, prompts, 20, stop_tokens=[]) == expected
    assert _generate._KEPT.pop(model).sizes.cache_tokens < 20 * 320
    monkeypatch.setattr(_sizes, "free_bytes", lambda *_: 1000)
    with pytest.raises(MemoryError, match=r"room for a cache of 32 tokens.* has 320"):
        mxfour.generate(model, prompts, 20)


def test_seeds(small_gpt_oss):
    model = mxfour.load(small_gpt_oss, "cpu")

    def tokens(**options):
        done = mxfour.generate(model, [prompt(5)] * 2, 8, temperature=1, **options)
        return [each.tokens for each in done]

    assert tokens(seed=1) == tokens(seed=1, batch_size=1) != tokens(seed=2)
    assert tokens(seed=1)[0] != tokens(seed=1)[1]
    torch.manual_seed(0)
    first, second = tokens(), tokens()
    torch.manual_seed(0)
    assert tokens() == first != second


def test_generating_copies_no_weights_and_leaves_the_model_whole(device, small_gpt_oss, tmp_path):
    model = mxfour.load(small_gpt_oss, device)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    mxfour.generate(model, [prompt(5)], 3)
    model.save_pretrained(tmp_path)
    after = mxfour.load(tmp_path, device).state_dict()
    assert all(same_bits(tensor, after[name]) for name, tensor in before.items())
    core, weight = (
        weakref.ref(_generate._KEPT[model]),
        weakref.ref(model.lm_head.weight.untyped_storage()),
    )
    assert core().view is None
    del model
    gc.collect()
    assert core() is weight() is None


class Streamer(list):
    def put(self, value):
        self.append(value.tolist())

    def end(self):
        self.append("end")


def test_the_method_returns_what_transformers_does(device, small_gpt_oss):
    model = mxfour.load(small_gpt_oss, device)
    model.lm_head.weight.data[8:] = 0  # few, well separated candidates
    ids = torch.tensor([prompt(30), [258] * 21 + prompt(9, 1)], device=device)
    first = int(model.generate(ids[:1], max_new_tokens=2)[0, -1])
    masked = {"attention_mask": ids != 258, "pad_token_id": 258}
    for options in (
        {"max_new_tokens": 4},
        {"max_length": 33},
        {"max_new_tokens": 4, "do_sample": True, "min_p": 1.0},
        {"max_new_tokens": 4, "eos_token_id": first},
        {"max_new_tokens": 4, "eos_token_id": [first], "min_new_tokens": 3},
        {"max_new_tokens": 4, "do_sample": True, "top_k": 1, "num_return_sequences": 2},
    ):
        ours, theirs = Streamer(), Streamer()
        found = model.generate(input_ids=ids, streamer=ours, **masked, **options)
        expected = stock_generate(model, ids, streamer=theirs, **masked, **options)
        assert found.tolist() == expected.tolist(), options
        assert ours[1:] == theirs[1:]
        assert (found.dtype, found.device) == (expected.dtype, expected.device)
    sampled = {"do_sample": True, "max_new_tokens": 6, "seed": 5, "eos_token_id": []}
    alone = model.generate(ids[1:, 21:], **sampled)
    assert model.generate(ids, **masked, **sampled)[1, 30:].tolist() == alone[0, 9:].tolist()


def test_what_the_engine_lacks_goes_to_transformers(small_gpt_oss):
    model, ids = mxfour.load(small_gpt_oss, "cpu"), torch.tensor([prompt(6)])
    for options in ({"num_beams": 2}, {"no_repeat_ngram_size": 1}, {"output_scores": True}):
        with pytest.warns(UserWarning, match=f"lacks {next(iter(options))}, so transformers'"):
            found = model.generate(ids, max_new_tokens=4, **options)
        assert torch.equal(found, stock_generate(model, ids, max_new_tokens=4, **options))
    (fast,) = mxfour.generate(model, ids, 3, temperature=1, seed=0)
    model.model.layers[1].register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match=r"the hook on model\.layers\.1"):
        (plain,) = mxfour.generate(model, ids, 3, temperature=1, seed=0)
    assert plain.tokens == fast.tokens
    assert plain.log_probs == pytest.approx(fast.log_probs, abs=0.05)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_generates_as_transformers_does(device, family, tmp_path):
    write_family(tmp_path, family, max_position_embeddings=48)
    model, ids = (
        mxfour.load(tmp_path, device, quantize=True),
        torch.tensor([prompt(40)], device=device),
    )
    model.generation_config.eos_token_id = None
    model.generation_config.repetition_penalty = 1.7
    found = model.generate(ids, max_new_tokens=4)
    assert found.tolist() == stock_generate(model, ids, max_new_tokens=4).tolist()
    assert mxfour.generate(model, ids, 4)[0].tokens == found[0, 40:].tolist()
    with pytest.warns(UserWarning, match="lacks positions past the context of 48"):
        assert model.generate(ids, max_new_tokens=10).shape == (1, 50)
    model.generation_config.suppress_tokens = [int(found[0, 40])]
    with pytest.warns(UserWarning, match="lacks suppress_tokens"):
        assert mxfour.generate(model, ids, 1)[0].tokens != found[0, 40:41].tolist()


def test_mistakes_are_named(scratch_gpt_oss):
    edit_config(scratch_gpt_oss, max_position_embeddings=24)
    model, ids = mxfour.load(scratch_gpt_oss, "cpu"), prompt(20)
    assert model.generate(torch.tensor([ids]), eos_token_id=[]).shape == (1, 24)
    for message, call in {
        "go past the model's context of 24": lambda: mxfour.generate(model, [ids], 5),
        "prompt 1 has 20 tokens": lambda: model.generate(torch.tensor([ids]), max_new_tokens=5),
        "prompt 2 is empty": lambda: mxfour.generate(model, [ids, []], 1),
        "ids from 0 to 258": lambda: mxfour.generate(model, [[259]], 1),
        "put a single one in a list": lambda: mxfour.generate(model, ids, 1),
        "must be token ids": lambda: mxfour.generate(model, ["Hi"], 1),
        "top_p must be": lambda: mxfour.generate(model, [ids], 1, top_p=2),
        "batch_size must be": lambda: mxfour.generate(model, [ids], 1, batch_size=0),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    model.model.norm.weight.data[3] = torch.nan
    with pytest.raises(FloatingPointError, match="new token 1 are not finite"):
        mxfour.generate(model, [ids], 2)


@pytest.mark.parametrize("more", [{}, {"no_repeat_ngram_size": 2}], ids=["engine", "transformers"])
def test_the_models_settings_are_honoured_and_leave_log_probs_alone(scratch_gpt_oss, more):
    edit_config(scratch_gpt_oss, num_experts_per_tok=8)  # all, so that no near tie decides
    warnings.filterwarnings("ignore", "the native model lacks")

    def sample(**settings):
        (scratch_gpt_oss / "generation_config.json").write_text(
            json.dumps({"do_sample": True} | more | settings)
        )
        model = mxfour.load(scratch_gpt_oss, "cpu")
        (done,) = mxfour.generate(model, [[5, 6, 7]], 64, seed=0, stop_tokens=[])
        with torch.no_grad():
            own = (
                model(torch.tensor([[5, 6, 7, *done.tokens]]))
                .logits[0, 2:-1]
                .float()
                .log_softmax(1)
            )
        assert (own[range(64), done.tokens] - torch.tensor(done.log_probs)).abs().max() < 0.1
        return done.tokens, own

    plain, _ = sample(temperature=0.1)
    assert len(set(plain)) < 64
    for penalty in (
        {"repetition_penalty": 100.0},
        {"presence_penalty": 100},
        {"frequency_penalty": 100},
    ):
        assert len(set(sample(temperature=0.1, **penalty)[0])) == 64
    if not more:
        for narrow in ({"min_p": 1}, {"epsilon_cutoff": 0.99}, {"top_h": 0.001}):
            tokens, own = sample(**narrow)
            assert (own.amax(1) - own[range(64), tokens]).max() < 0.1


def test_top_k_of_none_and_pytorchs_generator(small_gpt_oss):
    model, ids = mxfour.load(small_gpt_oss, "cpu"), torch.tensor([[5, 6, 7]])
    generate = partial(model.generate, ids, do_sample=True, max_new_tokens=20, eos_token_id=None)
    assert generate(top_k=None, seed=0).equal(generate(top_k=0, seed=0))
    assert not generate(top_k=None, seed=0).equal(generate(seed=0))
    torch.manual_seed(1)
    generate(), mxfour.generate(model, [[5]], 2, temperature=1)
    state = torch.get_rng_state()
    with pytest.warns(UserWarning, match="lacks typical_p"):
        assert generate(seed=2, typical_p=0.9).equal(generate(seed=2, typical_p=0.9))
    assert torch.initial_seed() == 1
    assert torch.get_rng_state().equal(state)


@pytest.mark.gpu
def test_a_seed_leaves_the_cards_generator_alone(small_gpt_oss):
    model, ids = mxfour.load(small_gpt_oss, "cuda"), torch.tensor([[5, 6, 7]], device="cuda")
    generate = partial(model.generate, ids, do_sample=True, max_new_tokens=20, typical_p=0.9)
    state = torch.cuda.get_rng_state()
    with pytest.warns(UserWarning, match="lacks typical_p"):
        first, again, other = (generate(seed=seed) for seed in (2, 2, 3))
    assert first.equal(again)
    assert not first.equal(other)
    assert torch.cuda.get_rng_state().equal(state)
