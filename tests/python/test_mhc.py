"""Hyper-connections, against the shared vectors and FP64."""

import pytest
import torch
from mxfour import nn, ops, reference
from mxfour._native import native
from mxfour.generated import random_normal, random_site
from safetensors.torch import load_file
from support import relative_error, same_bits, seeded

GATES, STREAMS = 1e-4, 6e-3


def apart(module, **options):
    def site(x, y, fn, scale, base):
        pre, post, comb = module.mhc_mix(x, fn, scale, base, **options)
        return module.mhc_collapse(x, pre), module.mhc_expand(y, x, post, comb), pre, post, comb

    return site


def fused(**options):
    def site(x, y, fn, scale, base):
        own = ops.mhc_mix_collapse(x, fn, scale, base, **options)
        return own.row, own.expand(y), own.pre, own.post, own.comb

    return site


def with_gradients(function, inputs, grads=None):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    outs = function(*leaves)
    grads = grads or [random_normal(out.shape, seeded(i)) for i, out in enumerate(outs)]
    pairs = [(out, grad.to(out)) for out, grad in zip(outs, grads, strict=False)]
    used, given = zip(*pairs, strict=True)
    return [*outs, *torch.autograd.grad(used, leaves, given)]


def errors(function, exact, inputs):
    expected = with_gradients(exact, [tensor.double() for tensor in inputs])
    return list(map(relative_error, with_gradients(function, inputs), expected))


@pytest.mark.parametrize("site", [apart(ops), fused(), apart(reference)])
def test_the_shared_vectors(device, data, site):
    vectors = load_file(data / "vectors" / "mhc.safetensors", str(device))
    names = ["x", "y", "fn", "scale", "base"]
    outs = ["collapsed", "expanded", "pre", "post", "comb"]
    grads = [vectors[f"grad_{name}"] for name in outs[:3]]
    results = with_gradients(site, [vectors[name] for name in names], grads)
    for name, result in zip(outs + [f"grad_{name}" for name in names], results, strict=True):
        assert relative_error(result, vectors[name]) < (GATES if name in outs[2:] else STREAMS), (
            name
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("tokens", "n", "hidden", "iters"),
    [
        (1, 4, 4096, 20),
        (150, 4, 1160, 20),
        (9, 4, 33, 1),
        (37, 2, 64, 3),
        (5, 3, 7, 64),
        (18, 8, 40, 20),
        (1030, 4, 72, 20),
        (1025, 3, 8, 2),
    ],
)
def test_matches_fp64(device, dtype, tokens, n, hidden, iters):
    x, y, *parameters = random_site(tokens, n, hidden, seeded(0, device))
    inputs = [x, y] if dtype == torch.bfloat16 else [x.float() * 1.001, y.float() * 1.001]
    options = {"iters": iters, "norm_eps": 1e-2, "eps": 1e-4}
    for site in (apart(ops, **options), fused(**options, recompute=True)):
        found = errors(site, apart(reference, **options), inputs + parameters)
        assert max(found[2:5]) < GATES
        assert max(found) < (STREAMS if dtype == torch.bfloat16 else 3e-4), found


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shape", [(1031, 4, 4096), (1133, 4, 7168), (4099, 2, 512)])
def test_many_tokens_have_the_bits_of_a_few(dtype, shape):
    x, y, *parameters = random_site(*shape, seeded(0, torch.device("cuda")))
    inputs = [x.to(dtype), y.to(dtype), *parameters]
    for site in (apart(ops), fused()):
        found = errors(site, apart(reference), inputs)
        assert max(found) < (STREAMS if dtype == torch.bfloat16 else 3e-4), found
    whole = ops.mhc_mix_collapse(inputs[0], *parameters)
    pieces = [ops.mhc_mix_collapse(piece, *parameters) for piece in inputs[0].chunk(16)]
    for name in ("row", "pre", "post", "comb"):
        assert same_bits(getattr(whole, name), torch.cat([getattr(each, name) for each in pieces]))


def two_sites(delayed, **options):
    def sites(x, y, fn, scale, base, gain):
        first = ops.mhc_mix_collapse(x, fn, scale, base, norm=gain, **options)
        given = y, first.streams, first.post, first.comb, fn.flip(0), scale, base
        second = ops.mhc_expand_mix(
            *given, pre=first.pre if delayed else None, norm=gain, **options
        )
        return first.row, second.row, second.expand(y)

    return sites


def two_sites_apart(module, delayed, rounded=lambda values: values):
    def sites(x, y, fn, scale, base, gain):
        pre, post, comb = module.mhc_mix(x, fn, scale, base)
        streams = rounded(module.mhc_expand(y, x, post, comb))
        own, post, comb = module.mhc_mix(streams, fn.flip(0), scale, base)
        rows = module.mhc_collapse(x, pre), module.mhc_collapse(streams, pre if delayed else own)
        normed = (module.rms_norm(rounded(row), gain) for row in rows)
        return *normed, module.mhc_expand(y, streams, post, comb)

    return sites


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("delayed", [False, True])
@pytest.mark.parametrize("shape", [(43, 4, 5120), (1100, 4, 264), (20, 4, 36), (17, 2, 64)])
def test_the_fused_forms(device, dtype, delayed, shape):
    x, y, *parameters = random_site(*shape, seeded(0, device))
    gain = 1 + random_normal(shape[-1:], seeded(1, device), 0.3).float()
    inputs = [x.to(dtype), y.to(dtype), *parameters, gain]
    rounded = [reference._bf16] if dtype == torch.bfloat16 else []
    found = errors(two_sites(delayed), two_sites_apart(reference, delayed, *rounded), inputs)
    assert max(found) < (STREAMS if dtype == torch.bfloat16 else 3e-4), found
    kept = with_gradients(two_sites(delayed), inputs)
    assert all(map(same_bits, kept, with_gradients(two_sites(delayed, recompute=True), inputs)))
    assert all(map(same_bits, kept, two_sites_apart(ops, delayed)(*inputs)))


def test_the_module_starts_as_a_residual_connection(device):
    x, y, *_ = random_site(9, 4, 64, seeded(0, device))
    first, second = (nn.HyperConnection(64, device=device).bfloat16() for _ in range(2))
    site = first(x)
    assert first.fn.dtype == torch.float32
    assert relative_error(site.row, x.float().mean(1)) < 0.02
    assert relative_error(site.expand(y), x + y[:, None]) < 0.06
    assert same_bits(second(site, y).row, second(site.expand(y)).row)
    with pytest.raises(TypeError, match="the site before and its sublayer's result"):
        second(site)


@pytest.mark.parametrize("n", [1, 4, 5])
def test_the_head_with_a_gain(device, n):
    x, _, fn, scale, base = random_site(21, n, 96, seeded(0, device))
    gain = 1 + random_normal((n * 96,), seeded(1, device), 0.3).float()
    found = errors(ops.mhc_head, reference.mhc_head, [x, fn[:n], scale[:1], base[:n], gain])
    assert found[1] < GATES
    assert max(found) < STREAMS


def test_one_stream(device):
    inputs = random_site(6, 1, 48, seeded(0, device))
    assert max(map(relative_error, fused()(*inputs), apart(reference)(*inputs))) < STREAMS


def test_combs_first_axis_is_the_source(device):
    x = torch.arange(1.0, 5, device=device)[:, None].expand(4, 8)
    comb = torch.zeros(4, 4, device=device)
    comb[0, 3] = 1
    out = ops.mhc_expand(torch.full((8,), 10.0, device=device), x, x[:, 0], comb)
    assert out[:, 0].tolist() == [10, 20, 30, 41]


def test_large_logits_and_rows_of_zeros(device):
    x, y, fn, scale, base = random_site(12, 4, 64, seeded(0, device))
    x[::3] = 0
    inputs = [x, y, fn, scale * 100, base]
    results = with_gradients(fused(norm_eps=1e-20), inputs)
    assert all(result.isfinite().all() for result in results)
    expected = apart(reference, norm_eps=1e-20)(*inputs)
    assert max(map(relative_error, results, expected)) < STREAMS


def test_layouts_batches_and_frozen_inputs(device):
    x, y, *parameters = inputs = random_site(300, 4, 512, seeded(0, device))
    whole = with_gradients(fused(), inputs)
    assert all(map(same_bits, whole, with_gradients(fused(recompute=True), inputs)))
    strided = x.mT.contiguous().mT.view(2, 150, 4, 512)
    outs = fused()(strided, y.view(2, 150, 512), *parameters)
    assert all(same_bits(out.flatten(0, 1), own) for out, own in zip(outs, whole, strict=False))
    for size in (0, 1, 9, 40):
        outs = with_gradients(fused(), [x[:size], y[:size], *parameters])[:5]
        assert all(same_bits(out, own[:size]) for out, own in zip(outs, whole, strict=False))
    for index, tensor in enumerate(inputs):

        def alone(leaf, index=index):
            outs = fused()(*inputs[:index], leaf, *inputs[index + 1 :])
            return [out + 0 * leaf.sum().to(out.dtype) for out in outs]

        assert torch.equal(with_gradients(alone, [tensor])[-1], whole[5 + index])


def test_recomputing_keeps_only_the_inputs(device):
    x, _, *parameters = (t.requires_grad_() for t in random_site(5, 4, 32, seeded(0, device)))
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.data_ptr()), lambda _: 0):
        with torch.no_grad():
            ops.mhc_mix_collapse(x, *parameters)
        assert not kept
        ops.mhc_mix_collapse(x, *parameters, recompute=True)
    assert kept == [tensor.data_ptr() for tensor in (x, *parameters)]


X, Y, FN, SCALE, BASE = random_site(3, 4, 16, seeded())
MISTAKES = {
    r"fn must have shape \[24, 64\], got \[4, 64\]": lambda: ops.mhc_mix(X, FN[:4], SCALE, BASE),
    r"scale must have shape \[1\]": lambda: ops.mhc_head(X, FN[:4], SCALE, BASE[:4]),
    r"gain must have shape \[64\]": lambda: ops.mhc_head(X, FN[:4], SCALE[:1], BASE[:4], BASE),
    "iters must be from 1 to 64": lambda: ops.mhc_mix(X, FN, SCALE, BASE, iters=0),
    "eps and norm_eps must be at least 0": lambda: ops.mhc_mix(X, FN, SCALE, BASE, eps=-1.0),
    "with 1 to 8 streams": lambda: ops.mhc_collapse(X.mT, torch.ones(3, 16)),
    "x must be bfloat16 or float32": lambda: ops.mhc_collapse(X.half(), torch.ones(3, 4)),
    r"comb must have shape \[3, 4, 4\]": lambda: ops.mhc_expand(Y, X, X[..., 0], X[..., :3]),
    r"y must have shape \[3, 16\]": lambda: ops.mhc_expand(X, X, X[..., 0], X[..., :4]),
    "fn_parts needs a GPU": lambda: native.mhc_input_gradient(
        X, FN, torch.ones(3, 25), None, None, None, X.clone(), FN[None].clone()
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        MISTAKES[message]()
