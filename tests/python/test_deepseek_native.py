"""DeepSeek-V4 on the native model: the same bits in the engine and in training."""

import json
import shutil
from dataclasses import replace
from itertools import product
from unittest import mock

import mxfour
import pytest
import torch
from checkpoints import prompt, with_random_adapter
from deepseek import CONFIG, write_small_v4
from deepseek_reference import Reference
from mxfour import Engine, Request
from mxfour.bench.whole import config_of
from mxfour.models import _training
from mxfour.models._keeping import Keep, Plan
from mxfour.models._view import View
from mxfour.models.deepseek_v4.placement import dense_bytes, fewest_on_host
from routing import recording
from support import relative_error, row_errors, same_bits, seeded, worst_row_error
from test_engine import alone, varied
from test_training import trained, with_plan

pytestmark = pytest.mark.filterwarnings("error:the native model")

EVERYTHING = ("attention", "experts", "mhc")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its indexer has to choose from 83 tokens on."""
    write_small_v4(folder := tmp_path_factory.mktemp("v4"))
    (folder / "config.json").write_text(json.dumps(CONFIG | {"index_topk": 20}))
    return folder


def gradients(model, ids, **options):
    ids, leaves = ids.to(model.device), trained(model)
    loss = model(input_ids=ids, labels=ids, use_cache=False, **options).loss
    return dict(zip(leaves, torch.autograd.grad(loss, [*leaves.values()]), strict=True))


@pytest.mark.parametrize("qdq", [True, False])
def test_the_same_bits_in_any_company_order_chunking_and_cache(device, folder, qdq):
    model, requests = mxfour.load(folder, device, qdq=qdq), varied(24, 280)
    together = Engine(model, 16384).generate(requests)
    assert sum(done.cached_tokens > 0 for done in together) > 5
    assert alone(model, requests[:5]) == together[:5]
    assert Engine(model, 400, batch_tokens=37).generate(requests[::-2]) == together[::-2]


def test_a_prefix_is_reused_inside_a_group_of_either_ratio(device, folder):
    model = mxfour.load(folder, device)
    engine, ids = Engine(model, 4096), prompt(300)
    engine.generate([Request(ids, 1)])
    later = [Request(ids[:n] + prompt(40, n), 70, seed=0, stop_tokens=[]) for n in (96, 130, 230)]
    found = engine.generate(later)
    assert [done.cached_tokens for done in found] == [96, 128, 224]
    assert found == alone(model, later)


def test_a_rollouts_log_probs_are_the_training_passs(device, folder):
    model = with_random_adapter(mxfour.load(folder, device), targets=EVERYTHING)
    engine, optimizer = Engine(model, 1024), torch.optim.AdamW(trained(model).values(), 0.01)
    requests = [Request(prompt(n, n), 30, seed=n, stop_tokens=[]) for n in (1, 70, 240)]
    before = None
    for _ in range(2):
        done = engine.generate(requests)
        texts = [[*r.token_ids, *each.tokens] for r, each in zip(requests, done, strict=True)]
        found = mxfour.score(model.train(), texts)
        assert [own[-30:].tolist() for own in found] == [each.log_probs for each in done]
        with torch.no_grad():
            assert all(map(same_bits, mxfour.score(model, texts), found))
        assert done != before
        before = done
        torch.cat(found).mean().backward()
        optimizer.step()


def test_adapters_share_a_batch(device, folder, tmp_path):
    tuned = with_random_adapter(mxfour.load(folder, device))
    tuned.save_pretrained(tmp_path)
    model, plain = mxfour.load(folder, device), varied(3)
    engine = Engine(model, 2048)
    engine.load_adapter("tuned", tmp_path)
    found = engine.generate([replace(r, adapter=name) for r in plain for name in (None, "tuned")])
    assert (found[::2], found[1::2]) == (alone(model, plain), alone(tuned, plain))
    assert found[0] != found[1]


def test_every_plan_gives_the_same_bits_and_packed_texts_stay_apart(device, folder):
    model = with_random_adapter(mxfour.load(folder, device), targets=EVERYTHING)
    ids = torch.tensor([prompt(135), prompt(135, 1)])
    expected = gradients(model, ids)
    for keep, on_host in product(Keep, {False, device.type == "cuda"}):
        found = gradients(with_plan(model, Plan((keep,) * 4, on_host)), ids)
        assert all(same_bits(found[name], expected[name]) for name in found), (keep, on_host)
    ids, positions = ids.to(device), torch.arange(270, device=device)[None] % 135
    packed = model(input_ids=ids.view(1, -1), position_ids=positions, use_cache=False).logits
    assert same_bits(packed.view(2, 135, -1), model(ids, use_cache=False).logits + 0)


def test_experts_outside_the_native_model(device, folder):
    model = with_random_adapter(mxfour.load(folder, device))
    ids, requests = torch.tensor([prompt(90)]), varied(3)
    inside, generated = gradients(model, ids), alone(model, requests)
    with mock.patch.object(View, "is_inside", lambda _, layer: layer % 2):
        assert Engine(model, 1024).generate(requests) == generated
        for keep in (Keep.ALL, Keep.INPUT):
            found = gradients(with_plan(model, Plan((keep,) * 4)), ids)
            assert max(relative_error(found[name], inside[name]) for name in found) < 1e-2


@pytest.mark.gpu
def test_some_layers_experts_on_the_host(folder):
    model = mxfour.load(folder, "cuda", qdq=False, host_layers=1).to("cuda")
    homes = [layer.mlp.experts.device.type for layer in model.model.layers]
    assert homes == ["cpu", "cuda", "cuda", "cuda"]
    ids = torch.tensor([prompt(60)], device="cuda")
    whole = mxfour.load(folder, "cuda", qdq=False)
    assert relative_error(model(ids).logits, whole(ids).logits) < 0.03
    assert len(mxfour.generate(model, [prompt(9)], 5, stop_tokens=[])[0].tokens) == 5
    assert all(g.isfinite().all() for g in gradients(with_random_adapter(model), ids).values())


def test_as_few_layers_as_must_go_to_the_host(folder):
    model = mxfour.load(folder, "cpu")
    held = sum(t.nbytes for name, t in model.state_dict().items() if ".experts." not in name)
    assert 0.95 * held < dense_bytes(model.config) <= held
    config = config_of("deepseek-v4-flash")
    assert [fewest_on_host(config, 256, gib << 30) for gib in (179, 139, 79, 8)] == [0, 5, 23, 43]
    with pytest.raises(ValueError, match="host_layers must be from 0 to 4"):
        mxfour.load(folder, "cpu", host_layers=5)


def test_a_cache_that_is_read_comes_from_transformers_layers(device, folder):
    model, ids = mxfour.load(folder, device, qdq=False), torch.tensor([prompt(40)], device=device)
    with torch.no_grad():
        whole, first = model(ids).logits, model(ids[:, :30], use_cache=True)
        with pytest.warns(UserWarning, match="the native model lacks a cache"):
            rest = model(ids[:, 30:], past_key_values=first.past_key_values).logits
    assert worst_row_error(rest, whole[:, 30:]) < 0.03


def test_a_shape_that_the_kernels_lack_is_named(folder, tmp_path):
    shutil.copytree(folder, tmp_path / "model")
    (tmp_path / "model/config.json").write_text(json.dumps(CONFIG | {"sliding_window": 16}))
    with pytest.warns(UserWarning, match="lacks a model whose sliding_window is 16"):
        mxfour.load(tmp_path / "model", "cpu")(torch.tensor([prompt(20)]))


def test_each_layer_has_the_references_arithmetic(device, tmp_path):
    """On equal inputs, since quantising turns an earlier layer's last bit into a whole step."""
    values, ids, passes = write_small_v4(tmp_path), torch.tensor(prompt(200)), []
    model, layer = mxfour.load(tmp_path, device), _training._Layer.apply
    model.enable_input_require_grads()

    def noting(x, *others):
        passes.append((x, layer(x, *others)))
        return passes[-1][1]

    with mock.patch.object(_training._Layer, "apply", noting), recording() as choices:
        model(ids[None].to(device), use_cache=False)
    for index, (x, out) in enumerate(passes):
        grad = torch.randn(out.shape, generator=seeded()).bfloat16()
        (found,) = torch.autograd.grad(out, x, grad.to(device))
        x = x.detach().double().cpu().requires_grad_()
        exact, plain = (
            Reference(values, qdq, choices=[choices[index]])
            .layer(index, x.view(200, 4, -1), ids)
            .flatten(1)
            for qdq in (True, False)
        )
        assert row_errors(out, exact).median() < 0.7 * row_errors(out, plain).median()
        assert worst_row_error(out, exact) < 0.07
        assert worst_row_error(found, torch.autograd.grad(exact, x, grad.double())[0]) < 0.04
    assert len(passes) == 4
