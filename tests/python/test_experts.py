"""The expert block's numbers, on every family of kernels."""

import functools
import random

import mxfour
import pytest
import torch
from mxfour.generated import ExpertWeights, random_normal, random_packed
from support import (
    CASES,
    RECIPES,
    TOLERANCE,
    Case,
    on,
    relative_error,
    row_errors,
    same_bits,
    seeded,
    with_gradients,
)


def reference_results(block, x, ids, weights, grad, **options):
    return with_gradients(block.reference, x.double(), ids, weights.double(), grad, **options)


@functools.cache
def solved(name, recipe):
    block, inputs = CASES[name].make(recipe)
    return block, inputs, reference_results(block, *inputs)


def assert_close(actual, expected):
    for name, a, e in zip(("output", "grad x", "grad weights"), actual, expected, strict=True):
        assert relative_error(a, e) <= TOLERANCE if e.any() else not a.any(), name


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("name", CASES)
def test_matches_fp64(path, name, recipe):
    block, inputs, expected = solved(name, recipe)
    experts, inputs = block.module(path), on(path, inputs)
    actual = with_gradients(experts, *inputs)
    assert_close(actual, expected)
    assert same_bits(experts(*inputs[:3]), actual[0]), (
        "the result depends on whether gradients are on"
    )
    experts.check()


@pytest.fixture
def int8():
    if "avx2" not in mxfour.available_kernels():
        pytest.skip("this machine cannot run avx2")
    with mxfour.use_kernels("avx2-int8"):
        yield


@pytest.mark.usefixtures("int8")
@pytest.mark.parametrize("blocks", [1, 2, 3, 4, 5, 11])
def test_int8_is_exact_on_the_rounded_activations(blocks):
    weight = random_packed((96, 32 * blocks), seeded(blocks))
    x = (
        random_normal((7, blocks, 32), seeded())
        * 4.0 ** torch.arange(-3, 4)[:, None, None].bfloat16()
    )
    x[1, 0], x[2] = 0, x[2].sign()
    step = x.float().abs().amax(2, keepdim=True).clamp(min=1e-30) / 127
    rounded = (x.float() * step.reciprocal()).round().double() * step
    linear, x = mxfour.nn.Linear(weight), x.flatten(1)
    found, expected = linear(x), rounded.flatten(1) @ weight.dequantize().double().T
    assert (
        (found - expected).abs() <= 2**-8 * expected.abs() + 1e-5 * expected.abs().amax(1, True)
    ).all()
    assert same_bits(torch.cat([linear(row[None]) for row in x]), found)
    x[3, -1] = torch.nan
    assert linear(x).isnan().all(1).tolist() == [row == 3 for row in range(7)]


@pytest.mark.usefixtures("int8")
@pytest.mark.parametrize("recipe", ["gpt-oss", "silu"])
def test_int8_keeps_to_its_stated_error(recipe):
    block, (x, ids, weights, _) = Case(6, 352, 416, 2, 30).make(recipe)
    errors = row_errors(block.module("cpu")(x, ids, weights), block.reference(x, ids, weights))
    assert 3e-3 < errors.mean() < errors.max() < 2e-2


@pytest.mark.parametrize("seed", range(8))
def test_random_shapes_match_fp64(path, seed):
    draw = random.Random(seed)
    experts = draw.randint(1, 20)
    case = Case(
        experts,
        32 * draw.randint(1, 12),
        32 * draw.randint(1, 12),
        draw.randint(1, experts),
        draw.randint(1, 150),
    )
    block, inputs = case.make(RECIPES[seed % len(RECIPES)], seed)
    assert_close(
        with_gradients(block.module(path), *on(path, inputs)), reference_results(block, *inputs)
    )


@pytest.mark.parametrize("recipe", RECIPES)
def test_rounds_where_the_recipe_says(path, recipe):
    """A misplaced rounding stays within 1e-2, but changes the last bit of a great many outputs."""
    block, inputs, expected = solved("outliers", recipe)
    out = block.module(path)(*on(path, inputs[:3])).cpu()
    assert (out == expected[0].bfloat16()).float().mean() > 0.97


@pytest.mark.parametrize("recipe", ["deepseek-v4", "deepseek-v4.1"])
@pytest.mark.parametrize("tokens", [3, 200])
def test_activations_are_quantised_in_blocks_of_the_recipe(path, recipe, tokens):
    """One huge activation flushes the rest of its block, and down reads only that rest."""
    block, (x, ids, weights, _) = Case(experts=2, intermediate=288, tokens=tokens).make(recipe)
    block.gate_bias, block.up_bias = torch.full((2, 288), -14.0), torch.ones(2, 288)
    block.gate_bias[:, 3::128] = block.up_bias[:, 3::128] = 10
    block.down.codes[..., 1::64] = 0
    weights = weights * 1000
    expected = block.reference(x, ids, weights)
    assert relative_error(block.module(path)(*on(path, (x, ids, weights))), expected) <= TOLERANCE
    block.recipe = "deepseek-v4.1" if recipe == "deepseek-v4" else "deepseek-v4"
    assert relative_error(block.reference(x, ids, weights), expected) > 5 * TOLERANCE


@pytest.mark.parametrize("recipe", RECIPES)
def test_per_slot_output(path, recipe):
    block, (x, ids, weights, _) = CASES["other rank"].make(recipe)
    inputs = (x, ids, weights, random_normal((*ids.shape, x.shape[1]), seeded(1)))
    actual = with_gradients(block.module(path), *on(path, inputs), per_slot=True)
    assert_close(actual, reference_results(block, *inputs, per_slot=True))
    out = actual[0].cpu()
    assert out.dtype == torch.float32
    assert not torch.equal(out, out.bfloat16().float())
    assert not out[ids == 6].any()


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_row_has_the_same_bits_in_any_batch(path, recipe):
    case = (
        Case(experts=8, hidden=544, intermediate=288, top_k=3, tokens=4096)
        if path.type == "cuda"
        else Case(tokens=4096)
    )
    block, inputs = case.make(recipe)
    experts, inputs = block.module(path), on(path, inputs)
    whole = with_gradients(experts, *inputs)
    for size in (1, 2, 3, 8, 9, 16, 17, 22, 33, 64, 129, 255, 400, 1000, 4096):
        rows = torch.randperm(4096, generator=seeded(size))[:size]
        part = with_gradients(experts, *(tensor[rows] for tensor in inputs))
        assert all(same_bits(a, b[rows]) for a, b in zip(part, whole, strict=True)), size


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("name", CASES)
def test_a_few_tokens_without_gradients_have_the_same_bits(path, name, recipe):
    """On a GPU they have kernels of their own."""
    block, inputs, _ = solved(name, recipe)
    experts, (x, ids, weights, addend) = block.module(path), on(path, inputs)
    whole = experts(x.detach().requires_grad_(), ids, weights, addend=addend)
    for rows in (slice(1), slice(-3, None)):
        part = experts(x[rows], ids[rows], weights[rows], addend=addend[rows])
        assert same_bits(part, whole[rows])


@pytest.mark.parametrize("shift", [12, 40], ids=["lowered", "wide"])
def test_one_token_has_the_same_bits_under_large_scales(path, shift):
    block, inputs = Case(hidden=352).make("silu")
    for matrix in (block.gate, block.up, block.down):
        matrix.scales[:, 0] += shift
        matrix.scales[:, 1] -= 2 * shift
    experts, (x, ids, weights, _) = block.module(path), on(path, inputs)
    x = x / 2**shift
    alone = experts(x[:1], ids[:1], weights[:1])
    assert relative_error(alone, block.reference(x[:1].cpu(), *(t[:1] for t in inputs[1:3]))) < 1e-2
    assert same_bits(alone, experts(x, ids, weights)[:1])


@pytest.mark.parametrize("is_wide", [False, True])
def test_every_run_length_has_the_same_bits(path, is_wide):
    """The GPU has a loop for each multiple of eight rows, and one for widely spread scales."""
    block, inputs = Case(experts=1, hidden=160, top_k=1, tokens=216).make("gpt-oss")
    for matrix in (block.gate, block.up, block.down):
        matrix.codes[:, 0, :16] = 0
    inputs = on(path, inputs)
    whole = with_gradients(block.module(path), *inputs)
    for matrix in (block.gate, block.up, block.down) * is_wide:
        matrix.scales[:, 0, 0] = 200  # of zeros
    experts = block.module(path)
    for size in range(5, 216, 8):
        part = with_gradients(experts, *(tensor[:size] for tensor in inputs))
        assert all(same_bits(a, b[:size]) for a, b in zip(part, whole, strict=True)), size


@pytest.mark.parametrize("path", ["avx512", "avx2", "portable"], indirect=True)
@pytest.mark.parametrize(("hidden", "intermediate"), [(1568, 96), (768, 800), (576, 32)])
def test_panels_give_the_bits_of_single_rows(path, hidden, intermediate):
    """Whole and partial panels, in both products and directions, for each length of a run."""
    case = Case(experts=1, hidden=hidden, intermediate=intermediate, top_k=1, tokens=49)
    block, inputs = case.make("gpt-oss")
    experts = block.module(path)
    rows = [with_gradients(experts, *(t[row, None] for t in inputs)) for row in range(49)]
    alone = [torch.cat(parts) for parts in zip(*rows, strict=True)]
    assert_close(alone, reference_results(block, *inputs))
    for size in range(2, 50):
        part = with_gradients(experts, *(tensor[:size] for tensor in inputs))
        assert all(same_bits(a, b[:size]) for a, b in zip(part, alone, strict=True)), size


def test_the_order_of_a_tokens_slots_does_not_matter(path):
    block, inputs = CASES["every expert"].make("deepseek-v4")
    block.down.scales[::2] += 20  # so that the order of an FP32 sum shows
    experts, (x, ids, weights, _) = block.module(path), on(path, inputs)
    flipped = experts(x, ids.flip(1), weights.flip(1))
    assert same_bits(experts(x, ids, weights), flipped)
    for row in range(8):
        assert same_bits(experts(x[row, None], ids[row, None], weights[row, None])[0], flipped[row])


@pytest.mark.parametrize("bad", [-1, 7, 2**31 + 2, 2**32, -(2**40)])
@pytest.mark.parametrize("per_slot", [False, True])
def test_an_invalid_id_spoils_its_row_alone(path, bad, per_slot):
    block, inputs = Case().make("gpt-oss")
    experts, (x, ids, weights, grad) = block.module(path), on(path, inputs)
    grad = torch.stack([grad, grad], 1) if per_slot else grad
    clean = with_gradients(experts, x, ids, weights, grad, per_slot=per_slot)
    spoilt_ids = ids.clone()
    spoilt_ids[4, 1] = bad
    spoilt = with_gradients(experts, x, spoilt_ids, weights, grad, per_slot=per_slot)
    others = torch.arange(len(x)) != 4
    assert all(same_bits(a[others], b[others]) for a, b in zip(spoilt, clean, strict=True))
    assert (spoilt[0][4, 1] if per_slot else spoilt[0][4]).isnan().all()
    assert spoilt[1][4].isnan().all()
    experts(x, ids, weights)  # a good call does not clear the status
    with pytest.raises(RuntimeError, match="invalid expert id"):
        experts.check()
    experts.check()
    assert experts(x[4:5], spoilt_ids[4:5], weights[4:5]).isnan().all()
    with pytest.raises(RuntimeError, match="invalid expert id"):
        experts.check()


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_nan_input_spoils_its_row_alone(path, recipe):
    block, inputs = Case().make(recipe)
    experts, (x, ids, weights, _) = block.module(path), on(path, inputs)
    clean = experts(x, ids, weights)
    x[0, 3] = torch.nan
    out = experts(x, ids, weights)
    assert out[0].isnan().all()
    assert same_bits(out[1:], clean[1:])


def test_all_slots_on_other_ranks(path):
    block, inputs = Case(change=lambda x, ids: ids.fill_(6)).make("gpt-oss")
    assert not any(result.any() for result in with_gradients(block.module(path), *on(path, inputs)))


def test_no_tokens(path):
    block, inputs = Case(tokens=0).make("gpt-oss")
    results = with_gradients(block.module(path), *on(path, inputs))
    assert [tuple(result.shape) for result in results] == [(0, 96), (0, 96), (0, 2)]


@pytest.mark.parametrize(
    ("gate", "up", "value"),
    [(1, 0, 0.8457957659), (8, 8, 55.99962503), (-8, -8, 5.859857319e-5), (-1, 2, -0.4626127022)],
)
def test_gpt_oss_activation_check_values(path, gate, up, value):
    zero, identity = mxfour.quantize(torch.zeros(1, 32, 32)), mxfour.quantize(torch.eye(32)[None])
    block = ExpertWeights(
        zero,
        zero,
        identity,
        "gpt-oss",
        torch.full((1, 32), float(gate)),
        torch.full((1, 32), float(up)),
    )
    inputs = torch.zeros(1, 32).bfloat16(), torch.zeros(1, 1, dtype=torch.int32), torch.ones(1, 1)
    g, u = torch.tensor(gate).bfloat16().clamp(max=7), torch.tensor(up).bfloat16().clamp(-7, 7)
    in_bf16 = g * torch.sigmoid(1.702 * g) * (u + 1)  # as the published model runs it
    assert in_bf16.item() == pytest.approx(value, rel=2**-6)
    for out in (block.reference(*inputs), block.module(path)(*on(path, inputs))):
        assert out[0, 0].item() == in_bf16.item()


def test_a_custom_limit(device):
    block, (x, ids, weights, _) = Case().make("gpt-oss")
    out = mxfour.nn.Experts(**vars(block), limit=0.5, device=device)(*on(device, (x, ids, weights)))
    assert (
        relative_error(out, mxfour.reference.experts(x, ids, weights, **vars(block), limit=0.5))
        <= TOLERANCE
    )
    assert relative_error(out, block.reference(x, ids, weights)) > 0.1


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["sm90", "sm80"])
@pytest.mark.parametrize(
    ("case", "recipe"),
    [(Case(32, 2880, 2880, 4, 4096), "gpt-oss"), (Case(24, 4096, 2048, 6, 1024), "deepseek-v4")],
    ids=["gpt-oss", "v4"],
)
def test_published_sizes(kernels, case, recipe):
    """Only at this size does each thread block work through many items."""
    if kernels not in mxfour.available_kernels("cuda"):
        pytest.skip(f"this card cannot run {kernels}")
    block, inputs = case.make(recipe, device="cuda")
    experts = block.module()
    with mxfour.use_kernels(kernels):
        whole = with_gradients(experts, *inputs)
        assert_close(whole, reference_results(block, *inputs))
        for size in (1, 4, 16, 64, 256):
            part = with_gradients(experts, *(tensor[-size:] for tensor in inputs))
            assert all(same_bits(a, b[-size:]) for a, b in zip(part, whole, strict=True)), size
            assert same_bits(experts(*(tensor[-size:] for tensor in inputs[:3])), part[0]), size


def test_an_addend_joins_the_sum_before_its_rounding(device):
    block, (x, ids, weights, grad) = Case(top_k=3).make("deepseek-v4", device=device)
    module, addend = block.module(), (-0.9 * block.module()(x, ids, weights)).requires_grad_()
    slots = module(x, ids, weights, per_slot=True).bfloat16().double()
    out = module(x, ids, weights, addend=addend)
    assert relative_error(out, slots.sum(1) + addend) < 2.5e-3
    assert same_bits(torch.autograd.grad(out, addend, grad)[0], grad)
    with pytest.raises(RuntimeError, match="an addend joins the sum"):
        module(x, ids, weights, addend=addend, per_slot=True)
