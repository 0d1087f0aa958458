"""The engine: the same bits whatever else it does, the requests' settings, and failures."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import mxfour
import pytest
import torch
from checkpoints import prompt, with_random_adapter, write_family
from mxfour import Engine, Request
from mxfour._native import native
from mxfour.generation import _core
from mxfour.models.generated import packed_moe
from peft import LoraConfig
from support import seeded
from transformers import GptOssConfig, RepetitionPenaltyLogitsProcessor

pytestmark = pytest.mark.filterwarnings("error:the native model")


@pytest.fixture
def model(device, small_gpt_oss):
    return mxfour.load(small_gpt_oss, device)


def varied(count, longest=200):
    """With shared beginnings, and every kind of setting."""
    draw, stems = random.Random(0), [prompt(longest, seed) for seed in range(4)]
    kinds = [
        {},
        {"temperature": 0},
        {"top_k": 20, "top_p": 0.9, "top_log_probs": 3},
        {"min_p": 0.05, "stop_tokens": range(30), "min_new_tokens": 3},
        {"logit_bias": {5: 4.0}, "prompt_log_probs": True},
    ]
    return [
        Request(
            draw.choice(stems)[: draw.randint(0, longest)] + prompt(draw.randint(1, 20), i),
            draw.randint(1, 40),
            seed=i,
            **({"repetition_penalty": 1.3} if i % 41 == 7 else draw.choice(kinds)),
        )
        for i in range(count)
    ]


def alone(model, requests, engine=None):
    """Each on an empty cache."""
    return [(engine or Engine(model, 2048, sequences=64)).generate([r])[0] for r in requests]


def test_the_same_bits_in_any_company_order_chunking_and_cache(model):
    requests = varied(300)
    together = Engine(model, 65536, sequences=300).generate(requests)
    assert sum(done.cached_tokens > 0 for done in together) > 100
    assert alone(model, requests[:12]) == together[:12]
    for sizes in (
        {"cache_tokens": 320},
        {"cache_tokens": 2048, "batch_tokens": 37},
    ):  # these preempt
        assert Engine(model, **sizes).generate(requests[59::-1]) == together[59::-1]


@pytest.mark.parametrize(
    ("family", "settings"),
    [("qwen3_moe", {"head_dim": 128}), ("mixtral", {"sliding_window": 40}), ("llama", {})],
)
def test_the_same_bits_in_other_families(device, family, settings, tmp_path):
    write_family(tmp_path, family, **settings)
    model = with_random_adapter(mxfour.load(tmp_path, device, quantize=True), 20)
    requests = varied(16)
    assert Engine(model, 400, batch_tokens=64).generate(requests) == alone(model, requests)


def test_a_prompt_scores_as_it_was_decoded(model):
    first = Request(prompt(1000), 60, seed=0, stop_tokens=[], top_log_probs=20)
    (done,) = Engine(model, 2048).generate([first])
    again = replace(first, token_ids=first.token_ids + done.tokens, prompt_log_probs=True)
    (scored,) = Engine(model, 2048).generate([again])
    assert scored.prompt_log_probs[-60:] == done.log_probs
    assert scored.prompt_top_log_probs[-60:] == done.top_log_probs


def test_prefixes_are_reused_within_and_between_calls(model):
    engine, ids = Engine(model, 4096), prompt(500)
    first, repeat = engine.generate([Request(ids, 80, stop_tokens=[])] * 2)
    assert (first.cached_tokens, repeat.cached_tokens) == (0, 480)
    assert first.tokens != repeat.tokens  # each drew its own seed
    later = [Request(each, 4, seed=0) for each in (ids + first.tokens + [1], ids[:333], ids[:64])]
    found = engine.generate(later)
    assert [done.cached_tokens for done in found] == [576, 320, 32]
    assert found == alone(model, later)


def test_several_adapters_share_a_batch(model, small_gpt_oss, tmp_path):
    engine = Engine(model, 8192)
    for name, rank, targets in (
        ("a", 4, ["attention", "experts"]),
        ("b", 40, ["attention"]),
        ("c", 17, ["experts"]),
    ):
        tuned = with_random_adapter(mxfour.load(small_gpt_oss, "cpu"), rank, targets=targets)
        tuned.save_pretrained(tmp_path / name)
        engine.load_adapter(name, tmp_path / name)
    plain = varied(6)
    requests = [replace(each, adapter=name) for each in plain for name in ("a", None, "b", "c")]
    together = engine.generate(requests)
    assert together[1::4] == alone(model, plain)
    assert len({done.log_probs[0] for done in together}) == len(requests)
    single = Engine(model, 256)
    for name in "abc":
        single.load_adapter(name, tmp_path / name)
    assert alone(model, requests, single) == together

    request = Request(prompt(100), 5, seed=0, adapter="a")
    _, expected = engine.generate([request, replace(request, adapter="b")])
    engine.load_adapter("a", tmp_path / "b")
    (done,) = engine.generate([request])
    assert (done, done.cached_tokens) == (expected, 0)
    with pytest.raises(ValueError, match=r"no adapter 'd'.*\['a', 'b', 'c'\]"):
        engine.submit(replace(request, adapter="d"))


def test_every_change_to_the_model_is_seen(model):
    model = with_random_adapter(model)
    model.add_adapter("other", LoraConfig(target_modules=["k_proj"], init_lora_weights=False))
    layer = model.model.model.layers[0]
    attention, experts = layer.self_attn, layer.mlp.experts
    engine, request = Engine(model, 1024), Request(prompt(100), 6, seed=0, stop_tokens=[])
    seen = engine.generate([request])

    def check():
        (done,) = engine.generate([request])
        assert done.cached_tokens == 0
        assert [done] == alone(model, [request])
        assert done not in seen
        assert engine.generate([request])[0].cached_tokens == 96
        seen.append(done)

    for change in (
        lambda: attention.q_proj.lora_A["default"].weight.data.add_(0.01),
        lambda: experts.lora_B["default"].weight.data[5].add_(1),
        lambda: attention.o_proj.scale_layer(3),
        lambda: model.set_adapter("other"),
        lambda: attention.k_proj.base_layer.weight.data[3, 5].add_(1),
        lambda: setattr(attention.v_proj.base_layer.weight, "data", -attention.v_proj.weight),
        lambda: layer.input_layernorm.weight.data.mul_(2),
        lambda: experts.get_base_layer().down_bias.data.add_(1),
        lambda: experts.get_base_layer().down.copy_(experts.get_base_layer().down.flip(0)),
    ):
        change()
        check()
    with model.disable_adapter():
        check()
    assert engine.generate([request]) == seen[-2:-1]


@pytest.mark.gpu
def test_the_heads_copy_changes_no_bit(small_gpt_oss):
    """`mxfour.generate` has no copy. The last head is too sparse to compress."""
    model = mxfour.load(small_gpt_oss, "cuda")
    engine, head = Engine(model, 256), model.lm_head.weight.data
    assert engine._core.sizes.compresses_head
    for change in (head.neg_, head.neg_, head[:, ::2].zero_):
        change()
        expected = mxfour.generate(model, [prompt(20)], 8, temperature=0, stop_tokens=[])
        assert engine.generate([Request(prompt(20), 8, 0, stop_tokens=[])]) == expected


def all_log_probs(model, ids):
    """From biased draws, twenty tokens at a time being too few."""
    requests = [Request(ids, 1, 0, logit_bias={token: 1e4}) for token in range(259)]
    return torch.tensor([done.log_probs[0] for done in Engine(model, 16384).generate(requests)])


def test_penalties_biases_and_top_log_probs(model):
    ids, bias = prompt(12), {7: 1.5, 9: -torch.inf}
    settings = {"presence_penalty": -1.5, "frequency_penalty": 0.75, "logit_bias": bias}
    request = Request(ids, 8, 0, stop_tokens=[], top_log_probs=5, **settings)
    (done,) = Engine(model, 256).generate([request])
    assert len(set(done.tokens)) < 8
    for i, token in enumerate(done.tokens):
        raw = all_log_probs(model, ids + done.tokens[:i])
        counts = torch.tensor(done.tokens[:i], dtype=torch.int64).bincount(minlength=259)
        edited = raw + 1.5 * (counts > 0) - 0.75 * counts
        edited[list(bias)] += torch.tensor(list(bias.values()))
        assert (token, done.log_probs[i]) == (edited.argmax(), raw[token])
        values, best = raw.topk(5)
        assert list(done.top_log_probs[i].items()) == list(
            zip(best.tolist(), values.tolist(), strict=True)
        )
    assert raw.exp().sum() == pytest.approx(1, abs=1e-5)

    ids = prompt(200)
    (done,) = Engine(model, 256).generate(
        [Request(ids, 10, 0, stop_tokens=[], repetition_penalty=2.0)]
    )
    whole = torch.tensor([ids + done.tokens], device=model.device)
    with torch.no_grad():
        logits = model(whole).logits.float()
    for at in range(200, 210):
        scores = RepetitionPenaltyLogitsProcessor(2.0)(whole[:, :at], logits[:, at - 1].clone())[0]
        assert scores[whole[0, at]] > scores.max() - 0.03


def test_masks_and_the_least_length(model):
    def ascending(tokens):
        return torch.arange(259) > tokens[-1] if tokens else [3, 31]

    engine = Engine(model, 1024)
    grammar = Request(prompt(5), 3, top_k=3, seed=0, stop_tokens=range(250, 259), mask=ascending)
    early = Request(prompt(5), 9, seed=0, stop_tokens=range(250))
    masked, stopped, held = engine.generate([grammar, early, replace(early, min_new_tokens=4)])
    assert masked.tokens[0] in (3, 31)
    assert masked.tokens == sorted(set(masked.tokens))
    assert len(masked.tokens) > 1
    assert masked.log_probs[0] == all_log_probs(model, prompt(5))[masked.tokens[0]]
    assert (len(stopped.tokens), len(held.tokens), held.stopped) == (1, 5, True)
    for nothing in ([], bytes(32) + b"\xf8"):  # whose bits lie past the vocabulary
        with pytest.raises(ValueError, match="the mask allows no token"):
            engine.generate([replace(grammar, mask=lambda seen, n=nothing: n if seen else [1])])
    bits = replace(grammar, mask=lambda _: (1 << 77).to_bytes(33, "little"))
    assert engine.generate([bits])[0].tokens == [77] * 3


def test_submit_step_and_cancel(model):
    engine, requests = (
        Engine(model, 1024),
        [Request(prompt(50, i), 9, seed=i, stop_tokens=[]) for i in range(3)],
    )
    expected = alone(model, requests)
    first, second = map(engine.submit, requests[:2])
    assert engine.step() == engine.step() == [first, second]
    engine.cancel(second)
    third = engine.submit(requests[2])
    while not (first.done and third.done):
        assert second not in engine.step()
    engine.cancel(first)
    assert [first.completion, third.completion] == expected[::2]
    assert (second.done, second.completion.tokens) == (True, expected[1].tokens[:2])
    assert engine.step() == []
    with pytest.raises(ValueError, match="another engine"):
        engine.cancel(Engine(model, 64).submit(requests[0]))


def test_requests_that_can_never_run_are_refused(model):
    engine = Engine(model, 128)
    assert len(engine.generate([Request(prompt(100), 29, stop_tokens=[])])[0].tokens) == 29
    for message, settings in {
        "100 tokens, which with 30 new ones go past the engine's cache_tokens of 128": {
            "max_new_tokens": 30
        },
        "past the model's context of 131072": {"max_new_tokens": 2**40},
        "the prompt is empty": {"token_ids": []},
        "token_ids must have ids from 0 to 258": {"token_ids": [2**40]},
        "stop_tokens must have ids from 0 to 258, got -1": {"stop_tokens": [-1]},
        "logit_bias must have ids": {"logit_bias": {259: 1}},
        "logit_bias must be below infinity": {"logit_bias": {1: torch.nan}},
        "top_log_probs must be from 0 to 20": {"top_log_probs": 21},
        "repetition_penalty must be positive": {"repetition_penalty": 0},
        "min_p must be from 0 to 1": {"min_p": 2},
        "top_k must be a whole number": {"top_k": 0.5},
    }.items():
        with pytest.raises(ValueError, match=message):
            engine.submit(replace(Request(prompt(100), 5), **settings))
    assert engine.step() == []


def test_exceptions_and_interrupts_leave_it_usable(model, monkeypatch):
    engine, requests = Engine(model, 512), varied(8)
    expected = alone(model, requests)

    def fail(_index, _token):
        raise KeyboardInterrupt

    bystander = engine.submit(requests[0])
    with pytest.raises(KeyboardInterrupt):
        engine.generate(requests, fail)
    assert engine.generate(requests) == expected
    assert bystander.completion == expected[0]

    class Interrupted:
        """As by a signal that comes while the library runs."""

        def __getattr__(self, name):
            return getattr(native, name)

        def step(self, *given):
            result = native.step(*given)
            if next(coin) < 0.5:
                raise KeyboardInterrupt
            return result

    coin = iter(random.Random(0).random, None)
    monkeypatch.setattr(_core, "native", Interrupted())
    handles, interrupts = list(map(engine.submit, requests)), 0
    while not all(handle.done for handle in handles):
        try:
            engine.step()
        except KeyboardInterrupt:
            interrupts += 1
    assert interrupts > 10
    assert [handle.completion for handle in handles] == expected


def test_logits_that_are_not_finite_spoil_no_other_request(model):
    model.model.embed_tokens.weight.data[257] = torch.nan
    engine, ids = Engine(model, 1024), prompt(70)
    with pytest.raises(FloatingPointError, match="new token 1 are not finite"):
        engine.generate([Request([*ids, 257], 3)])
    request = Request(ids, 9, 0, logit_bias={257: -torch.inf})
    bad, good = map(engine.submit, [Request([*ids, 257], 3), request])
    while not good.done:
        engine.step()
    assert isinstance(bad.error, FloatingPointError)
    assert [good.completion] == alone(model, [request])


def test_threads_are_served(model):
    engine, requests = Engine(model, 1024), varied(24)
    heard = [[] for _ in requests]

    def run(first):
        return engine.generate(
            requests[first : first + 6], lambda i, token: heard[first + i].append(token)
        )

    with ThreadPoolExecutor(4) as pool:
        found = [done for some in pool.map(run, range(0, 24, 6)) for done in some]
    assert found == Engine(model, 8192).generate(requests)
    assert heard == [done.tokens for done in found]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt_oss", {"num_local_experts": 32, "hidden_size": 2880}),
        ("qwen3_moe", {"num_experts": 128, "num_experts_per_tok": 8, "hidden_size": 2048}),
        ("mixtral", {"num_local_experts": 16}),
        ("granitemoe", {"num_local_experts": 48, "hidden_size": 128, "residual_multiplier": 0.22}),
    ],
)
def test_a_few_tokens_are_routed_in_one_launch_with_the_same_bits(family, settings, tmp_path):
    write_family(tmp_path, family, **settings)
    model, requests = mxfour.load(tmp_path, "cuda", quantize=True), varied(60)
    assert Engine(model, 16384).generate(requests)[:6] == alone(model, requests[:6])


@pytest.mark.gpu
def test_experts_on_the_host(small_gpt_oss, monkeypatch):
    model = with_random_adapter(mxfour.load(small_gpt_oss, "cuda", experts_device="cpu"))
    engine, requests = Engine(model, 512), varied(8)
    expected = alone(model, requests)
    with monkeypatch.context() as patch:
        patch.setattr(mxfour.nn.Experts, "forward", lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            engine.generate(requests)
    assert engine.generate(requests) == expected
    on_card = alone(with_random_adapter(mxfour.load(small_gpt_oss, "cuda")), requests)
    firsts = [[done.log_probs[0] for done in each] for each in (expected, on_card)]
    assert firsts[0] == pytest.approx(firsts[1], abs=0.05)


@pytest.mark.gpu
def test_a_long_prompt_among_short_ones_at_the_real_width():
    config = GptOssConfig(num_hidden_layers=2, num_local_experts=32)
    model = with_random_adapter(packed_moe(config, seeded(0, "cuda")), 32, expert_rank=8)
    requests = [*varied(63), Request(prompt(60000), 20, seed=0, stop_tokens=[], top_log_probs=20)]
    together = Engine(model, 80000).generate(requests)
    assert Engine(model, 60032, batch_tokens=3000).generate(requests[-1:]) == together[-1:]
    assert alone(model, requests[:4]) == together[:4]
