"""The native model's gradients against stock PEFT in FP32, and its bits against the engine's."""

import statistics
from itertools import product
from unittest import mock

import mxfour
import pytest
import torch
from checkpoints import prompt, with_random_adapter
from mxfour.models import _training
from mxfour.models._keeping import Keep, Plan
from mxfour.models._training import Passes
from mxfour.models._view import View
from mxfour.models.generated import packed_moe
from mxfour.train._learner import enable_checkpointing
from peft import LoraConfig, PeftModel, get_peft_model
from routing import EVERY_ROW, Following, recording
from support import relative_error, row_errors, same_bits, seeded, worst_row_error
from test_families import CASES, pair
from transformers import GptOssConfig, PreTrainedModel

pytestmark = pytest.mark.filterwarnings("error:the native model")

GRADIENTS = 0.03


def trained(model):
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def gradients(model, ids, **options):
    """Of the loss, in each trained tensor and in the embeddings."""
    ids = ids.to(model.device)
    x = model.get_input_embeddings()(ids).detach().requires_grad_()
    loss = model(inputs_embeds=x, labels=ids, use_cache=False, **options).loss
    leaves = trained(model) | {"x": x}
    return dict(zip(leaves, torch.autograd.grad(loss, [*leaves.values()]), strict=True))


def assert_follows(model, stock, ids):
    with recording(len(ids)) as choices, torch.no_grad():
        model(ids.to(model.device))
    with Following(choices):
        expected = gradients(stock, ids)
    found = gradients(model, ids)
    assert found.keys() == expected.keys()
    errors = {name: relative_error(found[name], expected[name]) for name in found}
    assert statistics.mean(errors.values()) < 0.02, errors
    # Where attention is nearly even, most of a query's gradient cancels.
    assert all(e < GRADIENTS * (2 if "q_proj" in n else 1) for n, e in errors.items()), errors
    assert worst_row_error(found["x"][:, :-1], expected["x"][:, :-1]) < 4 * GRADIENTS


def with_plan(model, plan):
    model.get_base_model().base_model.mxfour_passes = Passes(plan)
    return model


@pytest.mark.parametrize("name", CASES)
def test_gradients_match_stock_peft(device, name, tmp_path):
    model, stock = pair(tmp_path / "model", name, device)
    model = with_random_adapter(model, 5, alpha=2, expert_rank=3)
    model.save_pretrained(tmp_path)
    stock = PeftModel.from_pretrained(stock, tmp_path, is_trainable=True, torch_device="cpu")
    assert_follows(model, stock, torch.tensor([prompt(150), prompt(150, 1)]))


def test_adapters_of_mixed_ranks_on_some_projections(path, tmp_path):
    model, stock = pair(tmp_path, "gpt-oss", path)
    ranks = {"v_proj": 9, "1.self_attn.q_proj": 2}
    config = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], rank_pattern=ranks, lora_alpha=4)
    config.init_lora_weights = False
    model, stock = get_peft_model(model, config), get_peft_model(stock, config)
    stock.load_state_dict(trained(model), strict=False)
    for each in (model, stock):
        next(iter(trained(each).values())).requires_grad_(False)
    assert_follows(model, stock, torch.tensor([prompt(77)]))


@pytest.mark.parametrize("name", ["gpt-oss", "qwen3", "granite", "tied llama"])
def test_every_plan_and_every_run_gives_the_same_bits(device, name, tmp_path):
    model = with_random_adapter(pair(tmp_path, name, device)[0])
    ids = torch.tensor([prompt(130), prompt(130, 1)])
    expected = gradients(model, ids)
    for keeps, on_host in product(product(Keep, Keep), {False, device.type == "cuda"}):
        found = gradients(with_plan(model, Plan(keeps, on_host)), ids)
        assert all(same_bits(found[name], expected[name]) for name in found), (keeps, on_host)


def test_each_plan_keeps_less_than_the_one_before(device, small_gpt_oss):
    model, ids = mxfour.add_lora(mxfour.load(small_gpt_oss, device), 4), torch.tensor([prompt(500)])
    known = {p.untyped_storage().data_ptr() for p in model.parameters()}

    def kept(plan):
        sizes = {}

        def note(tensor):
            if tensor.device == model.device and tensor.untyped_storage().data_ptr() not in known:
                sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            with_plan(model, plan).base_model.model.model(ids.to(device))
        return sum(sizes.values())

    plans = [Plan((keep, keep)) for keep in reversed(Keep)]
    plans += [Plan((Keep.INPUT, Keep.INPUT), True)] * (device.type == "cuda")
    sizes = [*map(kept, plans)]
    assert sizes == sorted(set(sizes), reverse=True)
    assert sizes[2] < 3.2 * 500 * 2 * model.config.hidden_size  # two inputs and the last norm's


@pytest.mark.parametrize(
    ("free", "checkpointing", "keep"),
    [(2**40, False, Keep.ALL), (2**40, True, Keep.INPUT), (0, False, Keep.INPUT)],
)
def test_a_bare_loop_keeps_what_fits(small_gpt_oss, monkeypatch, free, checkpointing, keep):
    model = mxfour.load(small_gpt_oss, "cpu")
    if checkpointing:
        enable_checkpointing(model)
    monkeypatch.setattr(_training, "free_bytes", lambda *_: free)
    with mock.patch.object(_training, "_Pass", wraps=_training._Pass) as made:
        mxfour.add_lora(model, 4).train()(torch.tensor([prompt(20)]))
    assert made.call_args.args[2] == Plan((keep, keep))


def test_more_tokens_than_the_experts_take_at_once(device, tmp_path):
    model = with_random_adapter(pair(tmp_path, "gpt-oss", device)[0])
    ids = torch.tensor([prompt(300, seed) for seed in range(28)])
    whole, first, second = (gradients(model, each) for each in (ids, *ids.chunk(2)))
    for name in trained(model):
        assert relative_error(whole[name], (first[name] + second[name]) / 2) < 5e-3, name
    again = gradients(with_plan(model, Plan((Keep.INPUT, Keep.ATTENTION))), ids)
    assert all(same_bits(again[name], whole[name]) for name in whole)


@pytest.mark.parametrize("name", ["gpt-oss", "mixtral", "llama3"])
def test_experts_outside_the_native_model_get_the_same_gradients(device, name, tmp_path):
    model, ids = with_random_adapter(pair(tmp_path, name, device)[0]), torch.tensor([prompt(90)])
    inside = gradients(model, ids)
    with mock.patch.object(View, "is_inside", return_value=False):
        kept, again = (
            gradients(with_plan(model, Plan((k, k))), ids) for k in (Keep.ALL, Keep.INPUT)
        )
    for name, expected in inside.items():
        assert same_bits(kept[name], again[name])
        assert relative_error(kept[name], expected) < 1e-2, name


@pytest.mark.parametrize("name", CASES)
def test_a_rollouts_log_probs_are_the_training_passs(device, name, tmp_path):
    model = with_random_adapter(pair(tmp_path, name, device)[0])
    engine, optimizer = mxfour.Engine(model, 1024), torch.optim.AdamW(trained(model).values(), 0.01)
    settings = {"temperature": 0.7, "top_k": 50, "stop_tokens": [], "tempered_log_probs": True}
    requests = [mxfour.Request(prompt(n, n), 40, seed=n, **settings) for n in (1, 33, 140)]
    before = None
    for _ in range(3):
        done = engine.generate(requests)
        texts = [[*r.token_ids, *each.tokens] for r, each in zip(requests, done, strict=True)]
        plain, tempered = (mxfour.score(model.train(), texts, t) for t in (1, 0.7))
        assert [own[-40:].tolist() for own in plain] == [each.log_probs for each in done]
        assert [own[-40:].tolist() for own in tempered] == [
            each.tempered_log_probs for each in done
        ]
        assert done != before
        before = done
        torch.cat(tempered).mean().backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.gpu
def test_the_bits_are_equal_at_the_real_width_and_a_long_context(path):
    if path.type != "cuda":
        pytest.skip("too large for a CPU")
    config = GptOssConfig(num_hidden_layers=2, num_local_experts=8)
    model = with_random_adapter(packed_moe(config, seeded(0, "cuda")), 32, alpha=4, expert_rank=8)
    texts = [prompt(4100), prompt(700, 1)]
    done = mxfour.generate(model, texts, 24, temperature=1, seed=0, stop_tokens=[])
    texts = [text + each.tokens for text, each in zip(texts, done, strict=True)]
    found = mxfour.score(model, texts)
    assert found[0].requires_grad
    assert [own[-24:].tolist() for own in found] == [each.log_probs for each in done]


@pytest.mark.parametrize("name", ["granite", "qwen3"])
def test_score_matches_transformers_and_the_models_own_loss(device, name, tmp_path):
    model, stock = pair(tmp_path, name, device)
    ids = torch.tensor([prompt(60)])
    with torch.no_grad():
        with recording() as choices:
            (found,) = mxfour.score(model, ids, 0.5)
        with Following(choices):
            logits = stock(ids[:, :-1]).logits[0] / 0.5
        expected = logits.log_softmax(1)[range(59), ids[0, 1:]]
        assert (found.cpu() - expected).abs().max() < 3 * EVERY_ROW * logits.std()
        assert [len(each) for each in mxfour.score(model, [[5], [5, 6]])] == [0, 1]
    with pytest.warns(UserWarning, match=r"lacks a gradient for lm_head\.weight"):
        (slow,) = mxfour.score(model, ids, 0.5)
    assert slow.requires_grad
    assert (slow - found).abs().median() < EVERY_ROW * logits.std()

    model, ids = with_random_adapter(model), ids.to(device)
    assert -mxfour.score(model, ids)[0].sum() / 59 == model(ids, labels=ids).loss
    with pytest.raises(TypeError, match="a list of texts"):
        mxfour.score(model, [1, 2])
    with pytest.raises(ValueError, match="text 2 must have from 1 to"):
        mxfour.score(model, [[1], []])
    with pytest.raises(ValueError, match="temperature must be positive"):
        mxfour.score(model, [[1, 2]], 0)
    with pytest.raises(ValueError, match="need a temperature above 0"):
        mxfour.Engine(model, 64).submit(mxfour.Request([1], 1, 0, tempered_log_probs=True))


def test_padded_and_packed_texts_get_the_gradients_that_they_have_alone(device, small_gpt_oss):
    model = with_random_adapter(mxfour.load(small_gpt_oss, device))
    texts = [torch.tensor(prompt(n, n), device=device) for n in (170, 1, 45)]

    def of_embeddings(ids, real, **options):
        x = model.get_input_embeddings()(ids).requires_grad_()
        hidden = model.get_base_model().model(inputs_embeds=x, **options)[0]
        hidden[real].float().square().mul(torch.arange(x.shape[-1], device=device)).sum().backward()
        assert not x.grad[~real].any()
        return x.grad[real]

    alone = torch.cat([of_embeddings(text[None], text[None] >= 0) for text in texts])
    ids, positions = torch.cat(texts), torch.cat([torch.arange(len(text)) for text in texts])
    packed = of_embeddings(ids[None], ids[None] >= 0, position_ids=positions[None].to(device))
    assert row_errors(packed, alone).max() < 0.02
    for side in ("left", "right"):
        rows = torch.nn.utils.rnn.pad_sequence(texts, True, -1, side)
        assert same_bits(
            of_embeddings(rows.clamp(min=0), rows >= 0, attention_mask=rows >= 0), packed
        )


def test_a_pass_stops_between_layers_in_either_direction(small_gpt_oss):
    model, ids = with_random_adapter(mxfour.load(small_gpt_oss, "cpu")), torch.tensor([prompt(30)])
    expected = gradients(model, ids)
    for calls in range(4):
        check = mock.Mock(side_effect=[None] * calls + [KeyboardInterrupt])
        model.get_base_model().model.mxfour_passes = Passes(check=check)
        with pytest.raises(KeyboardInterrupt):
            gradients(model, ids)
    found = gradients(with_plan(model, None), ids)
    assert all(same_bits(found[name], expected[name]) for name in found)


def test_backward_twice_and_a_changed_adapter(small_gpt_oss):
    model, ids = with_random_adapter(mxfour.load(small_gpt_oss, "cpu")), torch.tensor([prompt(30)])
    loss, leaves = model(ids, labels=ids).loss, [*trained(model).values()]
    first, second = (torch.autograd.grad(loss, leaves, retain_graph=True) for _ in range(2))
    assert all(map(same_bits, first, second))
    with torch.no_grad():
        leaves[1].add_(1)
    with pytest.raises(RuntimeError, match=r"modified by an inplace operation|modified inplace"):
        loss.backward()


def test_what_else_is_trained_gets_its_gradient_too(tmp_path):
    model, stock = pair(tmp_path, "llama3", "cpu")
    ids = torch.tensor([prompt(40)])

    def error(name):
        for each in (model, stock):
            each.requires_grad_(False).get_parameter(name).requires_grad_()
            each(ids, labels=ids).loss.backward()
        return relative_error(*(each.get_parameter(name).grad for each in (model, stock)))

    assert error("model.embed_tokens.weight") < GRADIENTS
    assert error("lm_head.weight") < GRADIENTS
    for name in ("layers.1.self_attn.k_proj", "layers.0.input_layernorm", "norm"):
        with pytest.warns(UserWarning, match=f"lacks a gradient for {name}"):
            assert error(f"model.{name}.weight") < GRADIENTS

    model, seen = mxfour.add_lora(model, 2), []
    model.get_base_model().model.layers[0].register_full_backward_hook(lambda *_: seen.append(1))
    with pytest.warns(UserWarning, match=r"lacks the hook on layers\.0"):
        model(ids, labels=ids).loss.backward()
    assert seen


def test_the_cache_of_a_pass_with_gradients_is_made_when_it_is_read(tmp_path):
    model = with_random_adapter(pair(tmp_path, "llama3", "cpu")[0])
    ids = torch.tensor([prompt(40)])
    cache = model(ids[:, :30]).past_key_values
    assert not hasattr(cache, "dtype")
    with pytest.warns(UserWarning, match="lacks a cache"):
        found = model(ids[:, 30:], past_key_values=cache).logits
    assert worst_row_error(found, model(ids).logits[:, 30:]) < EVERY_ROW


@pytest.mark.parametrize("name", ["gpt-oss", "tied llama"])
def test_modes_and_counts_are_transformers(name, tmp_path):
    model = with_random_adapter(pair(tmp_path, name, torch.device("cpu"))[0]).train()
    base = model.get_base_model()
    for flags in product([False, True], repeat=2):
        assert model.num_parameters(*flags) == PreTrainedModel.num_parameters(base, *flags)
    assert [*map(id, model.parameters())] == [id(p) for _, p in model.named_parameters()]
    base.model.layers[1].self_attn.eval()
    assert all(each.training for each in model.train().modules())
    assert not any(each.training for each in model.eval().modules())
