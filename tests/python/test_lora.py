"""Low-rank updates in the kernels, against FP64."""

import mxfour
import pytest
import torch
from mxfour.generated import random_normal, random_packed
from support import CASES, RECIPES, TOLERANCE, Case, on, relative_error, same_bits, seeded

NAMES = ("out", "x", "weights", "gate_up A", "gate_up B", "down A", "down B")


def random_lora(shape, rank, generator):
    """An update half as large as the weights that `random_packed` makes."""
    *count, rows, columns = shape
    a = torch.randn((*count, rank, columns), generator=generator) / columns**0.5
    return [a, torch.randn((*count, rows, rank), generator=generator) / (2 * rank**0.5)]


def adapters(case, gate_up_rank, down_rank):
    generator = seeded(1)
    gate_up = (case.experts, 2 * case.intermediate, case.hidden)
    down = (case.experts, case.hidden, case.intermediate)
    return [
        *(random_lora(gate_up, gate_up_rank, generator) if gate_up_rank else (None, None)),
        *(random_lora(down, down_rank, generator) if down_rank else (None, None)),
    ]


def run(function, inputs, factors, device="cpu", **options):
    """The output and every gradient, by name."""
    x, ids, weights, grad = on(device, inputs)
    x, weights, *factors = leaves = [
        None if t is None else t.detach().to(device).requires_grad_()
        for t in (x, weights, *factors)
    ]
    pairs = [None if factors[i] is None else tuple(factors[i : i + 2]) for i in (0, 2)]
    out = function(x, ids, weights, gate_up_lora=pairs[0], down_lora=pairs[1], **options)
    out.backward(grad.to(out))
    found = zip(NAMES, (out.detach(), *(t if t is None else t.grad for t in leaves)), strict=True)
    return {name: tensor for name, tensor in found if tensor is not None}


def compare(device, case, recipe, ranks, per_slot=False):
    block, inputs = case.make(recipe)
    if per_slot:
        inputs = (*inputs[:3], random_normal((case.tokens, case.top_k, case.hidden), seeded(2)))
    factors = adapters(case, *ranks)
    wide = (inputs[0].double(), *inputs[1:])
    expected = run(block.reference, wide, factors, per_slot=per_slot)
    actual = run(block.module(device), inputs, factors, device, per_slot=per_slot)
    assert len(expected) >= 4
    errors = {name: relative_error(actual[name], expected[name]) for name in expected}
    assert all(error <= TOLERANCE for error in errors.values()), errors


@pytest.mark.parametrize("name", CASES)
def test_every_case_matches_fp64(path, name):
    compare(path, CASES[name], "gpt-oss", (8, 8))


@pytest.mark.parametrize("per_slot", [False, True])
@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_matches_fp64(path, recipe, per_slot):
    compare(path, Case(hidden=288, tokens=150), recipe, (5, 24), per_slot)


@pytest.mark.parametrize("ranks", [(1, 1), (3, 0), (0, 17), (16, 32), (64, 33), (256, 128)])
@pytest.mark.parametrize("tokens", [6, 330])
def test_any_rank(path, ranks, tokens):
    compare(path, Case(experts=3, tokens=tokens), "silu", ranks)


def test_weights_with_large_scales_do_not_scale_the_update(path):
    """Such a matrix has its sums raised after the product, and the update must not be."""
    weight = random_packed((96, 64), seeded())
    weight = mxfour.Packed(weight.codes, weight.scales + 16)
    a, b = random_lora((96, 64), 4, seeded(1))
    x, lora = random_normal((9, 64), seeded(2)), (a, b * 2**16)
    out = mxfour.nn.Linear(weight, device=path)(x.to(path), lora=on(path, lora))
    assert relative_error(out, mxfour.reference.linear(x, weight, lora=lora)) < 3e-3


def test_a_zero_b_changes_no_bit(path):
    case = Case()
    block, inputs = case.make("deepseek-v4.1")
    factors = adapters(case, 8, 8)
    factors[1].zero_(), factors[3].zero_()
    plain = run(block.module(path), inputs, [None] * 4, path)
    adapted = run(block.module(path), inputs, factors, path)
    assert all(torch.equal(plain[name], adapted[name]) for name in plain)
    assert adapted["down B"].any()
    assert not adapted["down A"].any()


def test_gradients_repeat_and_rows_stand_alone(path):
    case = Case(experts=5, top_k=3, tokens=1500, hidden=64, intermediate=64)
    block, inputs = case.make("gpt-oss")
    module, factors = block.module(path), adapters(case, 8, 40)
    first, *again = (run(module, inputs, factors, path) for _ in range(3))
    assert all(same_bits(first[name], other[name]) for other in again for name in first)
    for tokens in (1, 7, 100):
        few = run(module, [t[:tokens] for t in inputs], factors, path)
        assert all(same_bits(few[name], first[name][:tokens]) for name in NAMES[:3])


@pytest.mark.parametrize("tokens", [0, 20])
def test_experts_without_rows_get_zero_gradients(path, tokens):
    case = Case(tokens=tokens, change=lambda x, ids: ids.copy_(ids % 2 * 3 + 1))
    block, inputs = case.make("silu")
    found = run(block.module(path), inputs, adapters(case, 4, 4), path)
    for name in NAMES[3:]:
        reached = found[name].flatten(1).any(1).nonzero().flatten().tolist()
        assert reached == ([1, 4] if tokens else [])


def test_no_decoded_matrix_is_saved(device):
    case = Case(experts=2, hidden=1024, intermediate=1024, tokens=4)
    block, inputs = case.make("gpt-oss")
    module, sizes = block.module(device), []

    def note(tensor):
        if not any(tensor is buffer for buffer in module.buffers()):
            sizes.append(tensor.nbytes)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        run(module, inputs, adapters(case, 4, 4), device)
    assert 0 < sum(sizes) < 1024 * 1024 * 2 / 2


def test_opcheck_and_compile(device):
    case = Case()
    block, inputs = case.make("gpt-oss")
    module, factors = block.module(device), adapters(case, 4, 20)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    eager, traced = (run(each, inputs, factors, device) for each in (module, compiled))
    assert all(same_bits(eager[name], traced[name]) for name in NAMES)
    x, ids, weights, _ = on(device, inputs)
    factors = on(device, factors)
    arguments = module._block(factors[:2], factors[2:])
    for factor in arguments.factors:
        factor.requires_grad_()
    torch.library.opcheck(
        torch.ops.mxfour.experts, (x, ids, weights, *arguments, module.status, False, None, None)
    )


def test_bad_adapters_are_named(device):
    case = Case()
    block, inputs = case.make("silu")
    module, inputs = block.module(device), on(device, inputs[:3])
    a, b = on(device, adapters(case, 0, 4)[2:])
    with pytest.raises(ValueError, match=r"down_lora must be A \[6, rank, 160\] and B \[6, 96, r"):
        module(*inputs, down_lora=(a, b.mT))
    with pytest.raises(ValueError, match="down_lora must have a rank from 1 to 256, got 0"):
        module(*inputs, down_lora=(a[:, :0], b[..., :0]))
    with pytest.raises(ValueError, match="down_lora's B must be on"):
        module(*inputs, down_lora=(a, b.to("meta")))
    with pytest.raises(ValueError, match="rank must be a whole number from 1 to 128, got 129"):
        mxfour.nn.LoraExperts(module, 129)


def linear_layers(kind, device):
    """(module, its weight as the reference takes it)"""
    weight, bias = random_packed((160, 288), seeded()), random_normal((160,), seeded(1))
    if kind == "mxfp4":
        return mxfour.nn.Linear(weight, bias, device=device), weight
    layer = torch.nn.Linear(288, 160, dtype=torch.bfloat16)
    layer.load_state_dict({"weight": weight.dequantize(), "bias": bias})
    return layer.to(device), weight


@pytest.mark.parametrize("rank", [1, 8, 21, 128])
@pytest.mark.parametrize("kind", ["mxfp4", "bf16"])
def test_linear_matches_fp64_and_rounds_once(path, kind, rank):
    base, weight = linear_layers(kind, path)
    layer = mxfour.nn.LoraLinear(base, rank, alpha=2 * rank)
    assert [name for name, p in layer.named_parameters() if p.requires_grad] == ["lora.a", "lora.b"]
    x, grad = random_normal((3, 50, 288), seeded(2)), random_normal((3, 50, 160), seeded(3))
    assert (layer(x.to(path)) != base(x.to(path))).float().mean() < 1e-3
    a, b = random_lora((160, 288), rank, seeded(4))
    layer.lora.load_state_dict({"a": a, "b": b})

    leaves = [t.double().requires_grad_() for t in (x, a, b)]
    expected = mxfour.reference.linear(
        leaves[0], weight, base.bias, lora=(2 * leaves[1], leaves[2])
    )
    expected.backward(grad.double())
    x = x.to(path).requires_grad_()
    out = layer(x)
    out.backward(grad.to(path))
    assert (out.cpu() != expected.bfloat16()).float().mean() < 0.02  # two roundings differ in 30%
    for actual, leaf in zip((x, layer.lora.a, layer.lora.b), leaves, strict=True):
        assert relative_error(actual.grad, leaf.grad) <= TOLERANCE
    merged = mxfour.reference.dequantize(weight) + 2 * b.double() @ a.double()
    assert relative_error(layer.merged(), merged) < 1e-6
    assert layer.bfloat16().lora.a.dtype == torch.float32


@pytest.mark.parametrize("shared_a", [True, False])
def test_the_experts_module_computes_what_merged_holds(device, shared_a):
    block, inputs = Case().make("silu")
    layer = mxfour.nn.LoraExperts(block.module(device), 4, alpha=8, shared_a=shared_a)
    x, ids, weights, _ = inputs
    assert torch.equal(layer(*on(device, inputs[:3])), layer.base(*on(device, inputs[:3])))
    assert len(list(layer.parameters())) == (4 if shared_a else 6)
    for seed, adapter in enumerate(list(layer.children())[1:]):
        adapter.b.data.copy_(torch.randn(adapter.b.shape, generator=seeded(seed)) / 4)
    gate, up, down = (matrix.double()[ids] for matrix in layer.merged())
    column = x.double()[:, None, :, None]
    slots = down @ (torch.nn.functional.silu(gate @ column) * (up @ column))
    expected = (slots[..., 0] * weights[..., None]).sum(1)
    assert relative_error(layer(*on(device, inputs[:3])), expected) <= TOLERANCE
    assert relative_error(block.reference(x, ids, weights), expected) > 0.3
