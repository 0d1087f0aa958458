"""Linears on BF16, FP32 and FP8 weights, against FP64."""

import copy
import itertools
import random
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import mxfour
import numpy as np
import pytest
import torch
from mxfour.generated import random_fp8, random_normal
from mxfour.kernels import Overlap, use_overlap
from mxfour.nn import DenseLinear
from mxfour.ops import linear, linear_pair
from support import TOLERANCE, relative_error, same_bits, seeded, worst_row_error

KINDS = ["bf16", "f32", "fp8", "fp8 32", "fp8 f32", "fp8 32 f32"]
TOKENS = [1, 5, 7, 8, 9, 33, 130, 512, 1000]
FLOATS = [torch.float32, torch.bfloat16]
ROUTER_TOLERANCE = 1e-4


def make_weight(kind, shape, device, seed=0):
    generator = seeded(seed, device)
    if kind.startswith("fp8"):
        return random_fp8(shape, generator, 32 if "32" in kind.split() else 128, "f32" not in kind)
    weight = torch.randn(shape, generator=generator, device=device) / shape[-1] ** 0.5
    return weight if kind == "f32" else weight.bfloat16()


def make_input(tokens, columns, device, outliers=False):
    """Also the rows that are probes: one entry each, a power of two."""
    generator = seeded(tokens)
    x = random_normal((tokens, columns), generator)
    if outliers:
        x[:, torch.randperm(columns, generator=generator)[: -(-columns // 100)]] *= 30
    probes = torch.randperm(tokens, generator=generator)[: tokens // 8]
    entries = torch.tensor([sign * 2.0**power for sign in (1, -1) for power in range(3, 8)])
    x[probes] = 0
    places, picks = (torch.randint(n, probes.shape, generator=generator) for n in (columns, 10))
    x[probes, places] = entries[picks].bfloat16()
    return x.to(device), probes


def faults(out, x, weight, probes, tolerance):
    expected = mxfour.reference.linear(x, weight).to(out.dtype).double()
    rows = (out - expected).norm(dim=1) / expected.norm(dim=1)
    checks = {
        "not finite": out.isfinite().all(),
        "overall": relative_error(out, expected) <= tolerance,
        "a row": (rows <= 5 * tolerance).all(),
        "a probe": (rows[probes] <= 1e-3).all(),
    }
    return [name for name, holds in checks.items() if not holds]


def check_batches(layer, weight, tolerance):
    for tokens in TOKENS:
        for outliers in (False, True):
            x, probes = make_input(tokens, weight.shape[1], weight.device, outliers)
            assert faults(layer(x), x, weight, probes, tolerance) == [], (tokens, outliers)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(136, 1152), (77, 1031)], ids=str)
def test_matches_fp64(path, kind, shape):
    weight = make_weight(kind, shape, path)
    tolerance = ROUTER_TOLERANCE if kind == "f32" else TOLERANCE
    check_batches(lambda x: linear(x, weight), weight, tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("invariant", [True, False])
@pytest.mark.parametrize(
    ("kind", "shape"),
    [("bf16", shape) for shape in ((2304, 8192), (8192, 1024), (4096, 8192), (8192, 4096))]
    + [("f32", (256, 8192)), ("fp8", (4096, 8192)), ("fp8 32 f32", (32768, 1024))],
    ids=str,
)
def test_matches_fp64_at_full_size(kind, shape, invariant):
    weight = make_weight(kind, shape, "cuda")
    layer = DenseLinear(weight, invariant=invariant, compress=kind == "bf16")
    check_batches(layer, weight, ROUTER_TOLERANCE if kind == "f32" else TOLERANCE)


def test_the_check_rejects_a_router_from_bf16_weights(device):
    weight = make_weight("f32", (256, 2048), device)
    x, probes = make_input(33, 2048, device)
    out = linear(x, weight.bfloat16(), out_dtype=torch.float32)
    assert faults(out, x, weight, probes, ROUTER_TOLERANCE) == ["overall", "a row", "a probe"]


@pytest.mark.parametrize("seed", range(12))
def test_any_shape_with_bias_groups_and_either_output(path, seed):
    draw = random.Random(seed)
    for kind in KINDS:
        tokens, rows, columns = (int(limit ** draw.random()) for limit in (400, 500, 3000))
        groups = draw.choice([(), (), (1,), (3,)])
        weight = make_weight(kind, (*groups, rows, columns), path, seed)
        x = random_normal((tokens, *groups, columns), seeded(seed)).to(path)
        bias = random_normal((*groups, rows), seeded(1)).to(path, draw.choice(FLOATS))
        expected = mxfour.reference.linear(x, weight, bias)
        wide, narrow = (
            linear(x, weight, bias, out_dtype=dtype, invariant=seed % 2 == 0) for dtype in FLOATS
        )
        assert (wide - expected).abs().max() < 1e-4, (kind, groups, tokens, rows, columns)
        assert torch.allclose(narrow.double(), expected, rtol=2**-8, atol=1e-4)


@pytest.mark.parametrize("tokens", [8, 256])
@pytest.mark.parametrize("block", [32, 128])
def test_every_fp8_code_under_wide_scales(path, tokens, block):
    every = np.setdiff1d(np.arange(256), [0x7F, 0xFF]).astype(np.uint8)
    codes = np.random.default_rng(0).choice(every, (256, 256))
    scales = torch.randint(10, 240, (256 // block,) * 2, generator=seeded(), dtype=torch.uint8)
    scales[:, 1:] = scales[:, :1] + torch.randint(6, scales[:, 1:].shape, generator=seeded())
    factors = np.kron(2.0 ** (scales.numpy().astype(int) - 127), np.ones((block, block)))
    expected = torch.from_numpy(codes.view(ml_dtypes.float8_e4m3fn).astype(np.float64) * factors)
    weight = mxfour.Fp8(torch.from_numpy(codes), scales).to(path)
    assert torch.equal(weight.dequantize(torch.float64).cpu(), expected)
    outs = [linear(x, weight) for x in torch.eye(256, device=path).bfloat16().split(tokens)]
    assert torch.equal(torch.cat(outs).double().cpu(), expected.T)


def test_fp32_scales_of_zero_and_either_sign(path):
    weight = make_weight("fp8 32 f32", (64, 4096 + 96), path)
    weight.scales[0, ::3], weight.scales[1, ::2] = 0, -1e3
    for tokens in (3, 70):
        x = random_normal((tokens, 4096 + 96), seeded()).to(path)
        out, expected = (
            linear(x, weight, out_dtype=torch.float32),
            mxfour.reference.linear(x, weight),
        )
        assert all(
            relative_error(out[:, n : n + 32], expected[:, n : n + 32]) < 1e-5 for n in (0, 32)
        )


@pytest.mark.parametrize("tokens", [20, 70])
def test_only_some_rows_have_scales_that_need_a_remainder(path, tokens):
    weight = make_weight("fp8 32", (160, 2304), path)
    weight.scales[1, 40], weight.scales[2, 3] = 140, 150
    x = random_normal((tokens, 2304), seeded()).to(path)
    out, expected = linear(x, weight, out_dtype=torch.float32), mxfour.reference.linear(x, weight)
    assert ((out - expected).norm(dim=0) < 1e-5 * expected.norm(dim=0)).all()


def check_same_bits(layer, columns, device, sizes):
    x = random_normal((sizes[-1], columns), seeded(1)).to(device)
    whole = layer(x, out_dtype=torch.float32)
    for size in sizes:
        assert same_bits(layer(x[-size:], out_dtype=torch.float32), whole[-size:]), size


@pytest.mark.parametrize("kind", KINDS)
def test_a_row_has_the_same_bits_in_any_batch(path, kind):
    layer = DenseLinear(make_weight(kind, (100, 2600), path), torch.ones(100))
    check_same_bits(layer, 2600, path, [1, 2, 8, 9, 17, 33, 65, 130, 300])


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["sm90", "sm80"])
@pytest.mark.parametrize("kind", ["bf16", "compressed", "f32", "fp8", "fp8 32 f32"])
@pytest.mark.parametrize(
    "shape", [(256, 8192), (1024, 4096), (2304, 8192), (4096, 2880), (8192, 1024), (20001, 515)]
)
def test_the_same_bits_from_every_kernel(kernels, kind, shape):
    if kernels not in mxfour.available_kernels("cuda"):
        pytest.skip(f"this card cannot run {kernels}")
    layer = DenseLinear(make_weight(kind, shape, "cuda"), compress=kind == "compressed")
    sizes = [1, 8, 9, 16, 20, 32, 33, 64, 100, 128, 200, 256, 300, 512, 1024, 2000, 4096]
    with mxfour.use_kernels(kernels):
        check_same_bits(layer, shape[1], "cuda", sizes)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["bf16", "fp8", "fp8 32", "fp8 f32", "fp8 32 f32"])
@pytest.mark.parametrize(
    "shape", [(5112, 2840), (2872, 4072), (2296, 8152), (8184, 1000), (4088, 4040)], ids=str
)
def test_bf16_results_are_the_fp32_ones_rounded(kind, shape):
    """Only they come from the turned and the wide tiles. dense_plan_test.cpp says which do."""
    weight = make_weight(kind, shape, "cuda")
    layer = DenseLinear(weight, random_normal(shape[:1], seeded(1, "cuda")))
    for tokens in (250, 1020, 4090):
        x = random_normal((tokens, shape[1]), seeded(2, "cuda")).requires_grad_()
        out = layer(x)
        assert same_bits(out, layer(x, out_dtype=torch.float32).bfloat16()), tokens
        grad = random_normal(out.shape, seeded(3, "cuda"))
        (whole,) = torch.autograd.grad(out, x, grad)
        (last,) = torch.autograd.grad(layer(x[-9:]), x, grad[-9:])
        assert same_bits(whole[-9:], last[-9:]), tokens
        assert worst_row_error(whole, grad.double() @ layer.dequantize().double()) < 5e-3


@pytest.mark.gpu
def test_compression_keeps_rare_values_and_declines_sparse_weights():
    weight = make_weight("bf16", (5001, 1000), "cuda")
    weight[::9, ::70] = 0
    weight[37, 64:128] *= torch.logspace(-30, 30, 64, device="cuda")
    layer = DenseLinear(weight, compress=True)
    assert layer.compressed is not None
    layer.weight = torch.zeros_like(weight)  # so that nothing else can be what is read
    outs = [layer(x) for x in torch.eye(1000, device="cuda").bfloat16().split(24)]
    assert torch.equal(torch.cat(outs), weight.T)
    x = torch.eye(3, 1000, device="cuda").bfloat16()
    assert torch.equal(layer(x, rows=4870), weight[:4870, :3].T)

    layer.load_state_dict({"weight": -weight})
    assert torch.equal(layer(x), -weight[:, :3].T)
    assert layer.cpu().compressed is None
    with pytest.warns(UserWarning, match="vary too much"):
        assert DenseLinear(weight.relu(), compress=True).compressed is None


@pytest.mark.parametrize("kind", ["bf16", "f32", "fp8"])
def test_first_rows_pairs_and_outputs(device, kind):
    weight, other, small = (
        make_weight(kind, (rows, 512), device, seed) for seed, rows in enumerate((300, 300, 5))
    )
    bias = torch.arange(300.0, device=device)
    for tokens in (2, 50):
        x = random_normal((tokens, 2, 512), seeded()).to(device)
        expected = mxfour.reference.linear(x, weight, bias)
        assert relative_error(linear(x, weight, bias, rows=131), expected[..., :131]) < 4e-3
        for second in (other, small):
            both = linear_pair(x, weight, second, qdq=128)
            rounded = mxfour.ops.qdq(x, 128)
            assert all(map(same_bits, both, (linear(rounded, weight), linear(rounded, second))))
        assert same_bits(DenseLinear(weight).beside(DenseLinear(other), x)[1], linear(x, other))

        wide = linear(x[:, 1], weight, bias, out_dtype=torch.float32)
        room = torch.full((tokens, 301), 7.0, device=device)
        for out in (room[:, 1:], torch.empty((300, tokens), device=device).T):
            assert linear(x[:, 1], weight, bias, out=out) is out
            assert same_bits(out, wide)
        assert (room[:, 0] == 7).all()
    square = make_weight(kind, (512, 512), device)
    expected = linear(x, square, out_dtype=torch.bfloat16)
    assert same_bits(linear(x, square, out=x), expected)
    assert linear(x[:0], weight).shape == (0, 2, 300)
    assert linear(x[0, 0], weight).shape == (300,)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("groups", "invariant"), [((), True), ((), False), ((2,), True)])
def test_gradients_with_an_adapter_and_qdq(path, kind, groups, invariant):
    weight, generator = make_weight(kind, (*groups, 203, 288), path), seeded()
    shapes = [(40, *groups, 288), (*groups, 203), (*groups, 5, 288), (*groups, 203, 5)]
    x, bias, a, b = (random_normal(shape, generator).to(path) for shape in shapes)
    grad = random_normal((40, *groups, 203), generator).to(path)
    leaves = [x, bias, a.float() / 17, b.float() / 3] + ([] if "fp8" in kind else [weight])

    def results(function, leaves):
        x, bias, a, b, *trained = leaves = [leaf.detach().requires_grad_() for leaf in leaves]
        out = function(x, trained[0] if trained else weight, bias, lora=(a, b))
        return out, *torch.autograd.grad(out, leaves, grad.to(out))

    def exact(x, *rest, **options):
        return mxfour.reference.linear(mxfour.reference.qdq(x, 32), *rest, **options)

    def ours(*arguments, **options):
        return linear(*arguments, qdq=32, invariant=invariant, **options)

    actual, expected = results(ours, leaves), results(exact, [leaf.double() for leaf in leaves])
    assert max(map(relative_error, actual, expected)) < 6e-3
    rounded_once = actual[0].bfloat16() == expected[0].bfloat16()
    assert rounded_once.float().mean() > 0.98


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
def test_gradients_and_fp32_results_of_any_size(seed):
    tokens, rows, columns = (random.Random(seed + n).randint(1, 1 << seed + 2) for n in (0, 50, 99))
    weight = random_normal((rows, columns), seeded(1, "cuda"))
    x = random_normal((tokens, columns), seeded(2, "cuda")).requires_grad_()
    grad = random_normal((tokens, rows), seeded(3, "cuda"))
    out = linear(x, weight, out_dtype=torch.float32)
    assert worst_row_error(out, x.double() @ weight.double().T) < 1e-4
    assert (
        worst_row_error(*torch.autograd.grad(out, x, grad), grad.double() @ weight.double()) < 5e-3
    )


@pytest.mark.gpu
def test_a_gradient_through_a_weight_of_several_slabs():
    weight = make_weight("bf16", (70001, 2100), "cuda")
    x = random_normal((3, 2100), seeded()).cuda().requires_grad_()
    grad = random_normal((3, 70001), seeded()).cuda()
    (actual,) = torch.autograd.grad(linear(x, weight), x, grad)
    assert relative_error(actual, grad.double() @ weight.double()) < 4e-3


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [9, 40])
def test_more_items_than_a_side_of_the_grid_holds(tokens):
    weight = make_weight("bf16", (70001, 8, 32), "cuda")
    x = random_normal((tokens, 70001, 32), seeded(0, "cuda"))
    assert relative_error(linear(x, weight), mxfour.reference.linear(x, weight)) < 4e-3


@pytest.mark.parametrize("kind", ["bf16", "fp8"])
def test_the_module_moves_saves_compiles_and_adapts(device, kind):
    weight, other = (make_weight(kind, (33, 100), "cpu", seed) for seed in (0, 1))
    layer = DenseLinear(weight, torch.ones(33)).to(device).half()
    x = random_normal((4, 100), seeded()).to(device)
    expected = linear(x, weight.to(device), torch.ones(33, device=device))
    assert same_bits(layer(x), expected)
    assert same_bits(copy.deepcopy(layer)(x), expected)
    assert same_bits(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), expected)
    fresh = DenseLinear(other, torch.zeros(33), device=device)
    fresh.load_state_dict(layer.state_dict())
    assert same_bits(fresh(x), expected)

    adapted = mxfour.nn.LoraLinear(layer, rank=3)
    torch.nn.init.normal_(adapted.lora.b)
    assert relative_error(adapted(x), x.double().cpu() @ adapted.merged().double().T + 1) < 4e-3


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [4, 100])
def test_a_chain_in_a_graph_allocates_nothing(tokens):
    layer = DenseLinear(make_weight("fp8", (1024, 1024), "cuda"), qdq=128)
    x, y, z = (random_normal((tokens, 1024), seeded(seed)).cuda() for seed in range(3))
    workspace = torch.empty(layer.workspace_bytes(tokens), dtype=torch.uint8, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        for source, target in ((x, y), (y, z), (z, y), (y, z)):
            layer(source, out=target, workspace=workspace)
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == before
    for _ in range(20):
        expected = x.normal_()
        graph.replay()
        for _ in range(4):
            expected = layer(expected)
            torch.cuda.synchronize()
        assert same_bits(z, expected)


X, W = torch.ones(2, 64).bfloat16(), torch.ones(8, 64).bfloat16()
CODES, SCALES = torch.ones(8, 64).byte(), torch.ones(1, 1)
MISTAKES = {
    r"x must have shape \[..., 64\], got \[2, 63\]": lambda: linear(X[:, 1:], W),
    r"x must have shape \[..., 3, 64\]": lambda: linear(X, W.expand(3, 8, 64)),
    "x must be bfloat16": lambda: linear(X.float(), W),
    "weight must be a bfloat16 or float32 tensor": lambda: linear(X, W.half()),
    r"weight must have shape \[N, K\]": lambda: linear(X, W[:0]),
    r"bias must have shape \[8\]": lambda: linear(X, W, torch.ones(4), rows=4),
    "rows must be from 1 to 8": lambda: linear(X, W, rows=9),
    "output must be bfloat16 or float32": lambda: linear(X, W, out_dtype=torch.half),
    r"out must be torch.float32 with shape \[2, 8\]": lambda: linear(X, W, out=torch.ones(8, 2)),
    "blocks of 32, 64 or 128": lambda: linear(X, W, qdq=16),
    "workspace must have at least": lambda: linear(X, W, workspace=torch.ones(1).byte()),
    "the same inputs, type": lambda: linear_pair(X, W, W.float()),
    r"scales must have shape \[1, 1\] or \[1, 2\]": lambda: mxfour.Fp8(CODES, torch.ones(8, 1)),
    r"codes is not finite at \[0, 0\]": lambda: mxfour.Fp8(CODES * 255, SCALES),
    "scales is not finite": lambda: mxfour.Fp8(CODES, SCALES.byte() * 255),
    "codes must be a float8_e4m3fn": lambda: mxfour.Fp8(W, SCALES),
    "compress is for a bfloat16 weight": lambda: DenseLinear(W.float(), compress=True),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        MISTAKES[message]()


def test_the_example_of_five_layers():
    example = Path(__file__).parents[2] / "examples" / "projections.py"
    lines = subprocess.check_output([sys.executable, example, "3"], text=True).splitlines()
    assert "unpooler  torch.bfloat16 [3, 1024]" in lines[3]
    errors = [float(line.split()[-1]) for line in lines]
    assert max(errors[:4]) < 4e-3
    assert errors[4] < ROUTER_TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 9, 32, 70])
def test_running_ahead_changes_no_bit(tokens):
    """In a graph, where each kernel does start before its input exists."""
    generator = seeded(0, "cuda")
    sides = [2880, 5120, 4096, 2880, 32, 2880]
    weights = [random_normal((n, k), generator, k**-0.5) for k, n in itertools.pairwise(sides)]
    weights[1] = mxfour.nn.DenseLinear(weights[1], compress=True)
    weights[2] = random_fp8(weights[2].shape, generator)
    x = random_normal((tokens, sides[0]), generator)

    def chain():
        rows = x
        for weight in weights:
            rows = weight(rows) if callable(weight) else mxfour.ops.linear(rows, weight)
            rows = mxfour.ops.rms_norm(rows)
        return rows

    graph = torch.cuda.CUDAGraph()
    with use_overlap(Overlap.RUN_AHEAD), torch.cuda.graph(graph):
        out = chain()
    for _ in range(3):
        x.normal_(generator=generator)
        graph.replay()
        with use_overlap(Overlap.NONE):
            assert same_bits(out, chain())
