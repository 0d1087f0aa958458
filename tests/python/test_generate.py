"""The decoder, `mxfour.generate` and `model.generate`, against transformers' own forward pass."""

import gc
import weakref

import mxfour
import pytest
import torch
from checkpoints import edit_config, stock_gpt_oss
from mxfour.generation import _decoder, _fast
from mxfour.generation._sequences import Sequences
from mxfour.models.generated import packed_gpt_oss
from peft import LoraConfig, get_peft_model
from support import median_row_error, same_bits, seeded
from transformers import GenerationMixin, GptOssConfig

pytestmark = pytest.mark.filterwarnings("error:the fast decoder")


def prompt(length, seed=0):
    return torch.randint(256, (length,), generator=seeded(seed)).tolist()


def decode(model, ids, count):
    """The tokens, and the logits that they were drawn from."""
    logits = []

    def recording(method):
        def run(decoder, *given):
            method(decoder, *given)
            logits.append(decoder.logits[0].clone())

        return run

    with pytest.MonkeyPatch.context() as patch:
        for name in ("prefill", "step"):
            patch.setattr(_decoder.Decoder, name, recording(getattr(_decoder.Decoder, name)))
        (done,) = mxfour.generate(model, [ids], count, temperature=1, seed=0, stop_tokens=[])
    return done.tokens, torch.stack(logits)


@torch.no_grad()
def plain_logits(model, ids, tokens):
    whole = torch.tensor([ids + tokens[:-1]], device=model.device)
    return model(input_ids=whole, logits_to_keep=len(tokens)).logits[0]


def randomised(model):
    for index, (name, parameter) in enumerate(model.named_parameters()):
        if "lora_B" in name:
            parameter.data.copy_(0.1 * torch.randn(parameter.shape, generator=seeded(index)))
    return model


@pytest.mark.parametrize("length", [1, 124, 127, 128, 129, 4200])
def test_logits_match_the_plain_path(device, small_gpt_oss, length):
    model, ids = mxfour.load(small_gpt_oss, device), prompt(length)
    tokens, logits = decode(model, ids, 7)
    for plain in (model, stock_gpt_oss(small_gpt_oss)):
        assert median_row_error(logits, plain_logits(plain, ids, tokens)) <= 0.015


@pytest.mark.gpu
@pytest.mark.parametrize("length", [127, 4200])
def test_two_layers_of_the_real_width(length):
    config = GptOssConfig(num_hidden_layers=2, num_local_experts=32)
    model, ids = packed_gpt_oss(config, seeded(0, "cuda")), prompt(length)
    tokens, logits = decode(model, ids, 20)
    assert median_row_error(logits, plain_logits(model, ids, tokens)) <= 0.015


def test_the_shared_checkpoint(device, data):
    from safetensors.torch import load_file

    expected = load_file(data / "tiny-gpt-oss" / "hf-logits.safetensors")
    model = mxfour.load(data / "tiny-gpt-oss" / "hf", device)
    ids, exact = expected["input_ids"].flatten().tolist(), expected["logits"].flatten(0, -2)
    logits = torch.cat([decode(model, ids[:length], 1)[1] for length in range(120, 141)])
    assert median_row_error(logits, exact[119:140]) <= 0.015


@pytest.mark.parametrize("adapted", [False, True])
def test_a_sequence_has_the_same_bits_in_any_batch(path, small_gpt_oss, adapted, monkeypatch):
    model = mxfour.load(small_gpt_oss, path)
    model = randomised(mxfour.add_lora(model, 4)) if adapted else model
    prompts = [prompt(1 + 37 * i % 150, i) for i in range(66)]
    options = {"temperature": 0.9, "top_p": 0.95, "seed": 3, "stop_tokens": range(20)}
    together = mxfour.generate(model, prompts, 12, **options)
    assert len({len(each.tokens) for each in together}) > 5
    assert all(each.stopped == (each.tokens[-1] < 20) for each in together)
    assert all(min(each.tokens[:-1], default=20) >= 20 for each in together)
    monkeypatch.setattr(_decoder, "CHUNK_TOKENS", 50)
    for some in ([0], [65], [7, 3], range(30, 47)):
        found = mxfour.generate(model, [prompts[i] for i in some], 12, **options)
        assert found == [together[i] for i in some]


def test_a_prompt_gives_the_log_probs_that_decoding_gave(device, small_gpt_oss):
    model, ids = mxfour.load(small_gpt_oss, device), prompt(250)
    (done,) = mxfour.generate(model, [ids], 10, stop_tokens=[])
    again = mxfour.generate(model, [ids + done.tokens[:i] for i in range(10)], 1)
    assert [each.log_probs[0] for each in again] == done.log_probs
    training = plain_logits(mxfour.add_lora(model, 4), ids, done.tokens).log_softmax(1)
    assert (
        training[range(10), done.tokens].cpu() - torch.tensor(done.log_probs)
    ).abs().median() < 0.02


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


def test_adapters_and_changes_between_calls_are_seen(device, small_gpt_oss):
    model, ids = mxfour.load(small_gpt_oss, device), prompt(20)
    with torch.inference_mode():
        bare = decode(model, ids, 3)[1]
    model = mxfour.add_lora(model, 4)
    assert same_bits(decode(model, ids, 3)[1], bare)
    attention = model.model.model.layers[0].self_attn
    for change in (
        lambda: randomised(model),
        lambda: attention.k_proj.base_layer.weight.data.mul_(-1),
        lambda: setattr(attention.v_proj.base_layer.weight, "data", -attention.v_proj.weight),
        lambda: model.model.model.norm.weight.data.mul_(2),
    ):
        change()
        tokens, logits = decode(model, ids, 5)
        assert median_row_error(logits, plain_logits(model, ids, tokens)) <= 0.015
    model(input_ids=torch.tensor([ids], device=device)).logits.sum().backward()

    model = randomised(
        get_peft_model(mxfour.load(small_gpt_oss, device), LoraConfig(target_modules=["k_proj"]))
    )
    tokens, logits = decode(model, ids, 5)
    assert median_row_error(logits, plain_logits(model, ids, tokens)) <= 0.015
    assert not same_bits(logits[0], bare[0])
    with model.disable_adapter():
        assert same_bits(decode(model, ids, 3)[1], bare)


def test_generating_copies_no_weights_and_leaves_the_model_whole(device, small_gpt_oss, tmp_path):
    model = mxfour.load(small_gpt_oss, device)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    mxfour.generate(model, [prompt(5)], 3)
    model.save_pretrained(tmp_path)
    after = mxfour.load(tmp_path, device).state_dict()
    assert all(same_bits(tensor, after[name]) for name, tensor in before.items())
    assert all(copy.numel() <= 256 for copy in _fast._KEPT[model].copies.values())
    decoder = weakref.ref(_fast._KEPT[model].decoder)
    del model
    gc.collect()
    assert decoder() is None


@pytest.mark.gpu
def test_a_step_is_one_graph(small_gpt_oss, monkeypatch):
    model, draws = mxfour.load(small_gpt_oss, "cuda"), []
    draw = Sequences.draw
    monkeypatch.setattr(Sequences, "draw", lambda *given: draws.append(draw(*given)))
    for from_python in (3, 4):  # the prompt's, the first step's and its capture; then the prompt's
        assert len(mxfour.generate(model, [prompt(9)], 40, stop_tokens=[])[0].tokens) == 40
        assert len(draws) == from_python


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
        {"max_new_tokens": 4, "eos_token_id": first},
        {"max_new_tokens": 4, "eos_token_id": [first], "min_new_tokens": 3},
        {"max_new_tokens": 4, "do_sample": True, "top_k": 1, "num_return_sequences": 2},
    ):
        ours, theirs = Streamer(), Streamer()
        found = model.generate(input_ids=ids, streamer=ours, **masked, **options)
        expected = GenerationMixin.generate(model, ids, streamer=theirs, **masked, **options)
        assert found.tolist() == expected.tolist(), options
        assert ours[1:] == theirs[1:]
        assert (found.dtype, found.device) == (expected.dtype, expected.device)
    sampled = {"do_sample": True, "max_new_tokens": 6, "seed": 5, "eos_token_id": []}
    alone = model.generate(ids[1:, 21:], **sampled)
    assert model.generate(ids, **masked, **sampled)[1, 30:].tolist() == alone[0, 9:].tolist()


def test_what_the_decoder_lacks_goes_to_transformers(small_gpt_oss):
    model, ids = mxfour.load(small_gpt_oss, "cpu"), torch.tensor([prompt(6)])
    for options in ({"num_beams": 2}, {"repetition_penalty": 3.0}, {"output_scores": True}):
        with pytest.warns(UserWarning, match=f"lacks {next(iter(options))}, so transformers'"):
            found = model.generate(ids, max_new_tokens=4, **options)
        assert torch.equal(found, GenerationMixin.generate(model, ids, max_new_tokens=4, **options))
    (fast,) = mxfour.generate(model, ids, 3, temperature=1, seed=0)
    model.model.layers[1].register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match=r"the hook on model\.layers\.1"):
        (plain,) = mxfour.generate(model, ids, 3, temperature=1, seed=0)
    assert plain.tokens == fast.tokens
    assert plain.log_probs == pytest.approx(fast.log_probs, abs=0.05)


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
        "batch_size must be": lambda: mxfour.generate(model, [ids], 1, batch_size=65),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    model.model.norm.weight.data[3] = torch.nan
    with pytest.raises(FloatingPointError, match="new token 1 are not finite"):
        mxfour.generate(model, [ids], 2)
