"""RMSNorm, RoPE and the router, against the shared vectors, transformers and FP64."""

from functools import partial

import pytest
import torch
from mxfour import ops, reference
from safetensors.torch import load_file
from support import relative_error, same_bits, seeded
from transformers import DeepseekV4Config, GptOssConfig
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4RotaryEmbedding
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssRotaryEmbedding

TYPES = {torch.bfloat16: 3e-3, torch.float32: 2e-6}


def normal(*shape, device="cpu", seed=0):
    return torch.randn(shape, generator=seeded(seed)).to(device)


def worst_error(function, exact, *inputs):
    """Of the result and of every gradient."""

    def run(each, tensors):
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        out = each(*leaves)
        return out, *torch.autograd.grad(out, leaves, normal(*out.shape, seed=9).bfloat16().to(out))

    return max(map(relative_error, run(function, inputs), run(exact, [t.double() for t in inputs])))


@pytest.mark.parametrize("module", [ops, reference])
def test_the_shared_vectors(device, data, module):
    v = load_file(data / "vectors" / "norm_rope.safetensors", str(device))
    angles = v["positions"], ops.rope_frequencies(64, device=device)
    found = {
        "rms_norm": module.rms_norm(v["x"], v["gain"]),
        "rope": module.rope(v["x"], *angles),
        "rope_inverse": module.rope(v["x"], *angles, inverse=True),
    }
    assert all(relative_error(out.bfloat16(), v[name]) < 3e-4 for name, out in found.items())


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("shape", [(3, 2880), (2, 70, 128), (5, 7168), (9, 33), (2, 20001), (8,)])
def test_the_norm(device, dtype, shape):
    x, gain = normal(*shape, device=device).to(dtype), 1 + normal(shape[-1], device=device, seed=1)
    both = [partial(module.rms_norm, eps=0.01) for module in (ops, reference)]
    assert worst_error(*both, x, gain) < TYPES[dtype]
    assert worst_error(*both, x) < TYPES[dtype]


def test_the_norm_of_odd_rows(device):
    x = normal(64, 40, device=device).bfloat16().mT
    x[3] = 0
    out = ops.rms_norm(x, eps=1e-20)
    assert not out[3].any()
    for rows in (slice(0), slice(5, 6)):
        assert same_bits(ops.rms_norm(x[rows], eps=1e-20), out[rows])


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("halves", [False, True])
@pytest.mark.parametrize(("heads", "size", "dims"), [(64, 512, 64), (3, 64, 64), (2, 21, 6)])
def test_the_rotation(device, dtype, halves, heads, size, dims):
    x = normal(2, 5, heads, size, device=device).to(dtype)
    positions = torch.tensor([0, 1, 77, 4097, 1_000_000], device=device)
    for inverse in (False, True):
        options = {"halves": halves, "inverse": inverse, "amplitude": 1.35}
        options |= {
            "positions": positions,
            "frequencies": ops.rope_frequencies(dims, device=device),
        }
        both = [partial(module.rope, **options) for module in (ops, reference)]
        assert worst_error(*both, x) < TYPES[dtype]
        assert same_bits(both[0](x)[..., : size - dims], x[..., : size - dims])


def test_yarn_is_that_of_the_models():
    own = ops.rope_frequencies(64, 150000, ops.Yarn(32, 4096, truncate=False))
    torch.testing.assert_close(
        own, GptOssRotaryEmbedding(GptOssConfig()).inv_freq, rtol=1e-6, atol=0
    )
    yarn = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 65536}
    rotary = DeepseekV4RotaryEmbedding(DeepseekV4Config(rope_parameters=yarn))
    own = ops.rope_frequencies(64, 160000, ops.Yarn(16, 65536))
    torch.testing.assert_close(own, rotary.compress_inv_freq, rtol=1e-6, atol=0)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("scoring", ["sqrtsoftplus", "softmax"])
@pytest.mark.parametrize(("experts", "top_k"), [(256, 6), (32, 4), (7, 7), (1000, 40)])
def test_the_router(device, dtype, scoring, experts, top_k):
    logits = (2 * normal(3, 11, experts, device=device)).to(dtype)
    table = torch.randint(experts, (3, 11, top_k), generator=seeded()).to(device)
    for choice in ({}, {"bias": normal(experts, device=device, seed=1)}, {"ids": table}):
        own, exact = (
            partial(module.route, top_k=top_k, scoring=scoring, scale=1.5, **choice)
            for module in (ops, reference)
        )
        assert torch.equal(own(logits)[0], exact(logits)[0])
        weights = [lambda z, each=each: each(z)[1] for each in (own, exact)]
        assert worst_error(*weights, logits) < TYPES[dtype]


@pytest.mark.parametrize("scoring", ["sqrtsoftplus", "softmax"])
def test_ties_and_extremes(device, scoring):
    logits = torch.zeros(4, 100, device=device)
    logits[0, ::2], logits[0, 70], logits[1], logits[2, 90:] = -0.0, 1, -1e4, 1e4
    logits[3, 50] = torch.nan
    ids, weights = ops.route(logits.requires_grad_(), 3, scoring)
    assert ids.tolist() == [[70, 0, 1], [0, 1, 2], [90, 91, 92], [50, 0, 1]]
    (grad,) = torch.autograd.grad(weights[:, 0].sum(), logits)
    assert (weights.sum(1) + grad.sum(1)).isfinite().tolist() == [True, True, True, False]
    given = torch.tensor([[0, 1], [0, 100], [-1, 2], [2**32, 3]], device=device)
    assert ops.route(logits, 2, scoring, ids=given)[1][:, 1].isnan().tolist() == [0, 1, 1, 1]
    assert ops.route(logits[:0], 3, scoring)[0].shape == (0, 3)


X, PLACES, TURNS = normal(3, 2, 8), torch.arange(3), ops.rope_frequencies(8)
MISTAKES = {
    r"gain must have shape \[8\]": lambda: ops.rms_norm(X, TURNS),
    "eps must be at least 0": lambda: ops.rms_norm(X, eps=-1.0),
    "x must be bfloat16 or float32": lambda: ops.rms_norm(X.half()),
    r"positions must broadcast to \[3\]": lambda: ops.rope(X, PLACES[:2], TURNS),
    "positions must be int32 or int64": lambda: ops.rope(X, PLACES.float(), TURNS),
    "4 frequencies need heads of at least 8": lambda: ops.rope(X[..., :6], PLACES, TURNS),
    "dims must be even": lambda: ops.rope_frequencies(7),
    "top_k must be from 1 to 8": lambda: ops.route(X, 9),
    "scoring must be": lambda: ops.route(X, 2, "sigmoid"),
    r"ids must have shape \[3, 2, 2\]": lambda: ops.route(X, 2, ids=PLACES),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        MISTAKES[message]()
