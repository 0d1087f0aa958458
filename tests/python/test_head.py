"""The vocabulary head and its losses, against FP64."""

import mxfour
import pytest
import torch
from mxfour.generated import random_normal
from mxfour.ops import _exact, _head
from support import relative_error, seeded

VOCABULARY = 1003


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(_head, "CHUNK_LOGITS", 16 * VOCABULARY)
    monkeypatch.setattr(_exact, "_CPU_SLICE", 300 * 96)


@pytest.fixture
def weight(device):
    return random_normal((VOCABULARY, 96), seeded(), 0.3).to(device)


def rows(device, dtype):
    return torch.randn((2, 37, 96), generator=seeded(1)).to(device, dtype).requires_grad_()


def some_targets(device):
    targets = torch.randint(VOCABULARY, (2, 37), generator=seeded(2))
    targets[0, ::3] = -100
    return targets.to(device)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 4e-3), (torch.float32, 3e-5)])
def test_logits_keep_fp32_precision(device, weight, dtype, tolerance):
    x, grad = rows(device, dtype), torch.randn((2, 37, VOCABULARY), generator=seeded(3)).to(device)
    with torch.autocast(device.type, torch.bfloat16):
        out = mxfour.ops.logits(x, weight)
    out.backward(grad)
    assert relative_error(out, x.double() @ weight.double().T) < 2e-5
    assert relative_error(x.grad, grad.double() @ weight.double()) < tolerance


@pytest.mark.parametrize("scale", [1.0, 1 / 6])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 4e-3), (torch.float32, 1e-4)])
def test_log_probs_match_fp64(device, weight, dtype, tolerance, scale):
    x, targets = rows(device, dtype), some_targets(device)
    grad = torch.randn((2, 37), generator=seeded(3)).to(device)
    wide = x.detach().double().requires_grad_()
    expected = mxfour.reference.log_probs(wide, weight, targets, scale=scale)
    out = mxfour.ops.log_probs(x, weight, targets, scale=scale)
    out.backward(grad), expected.backward(grad.double())
    assert relative_error(out, expected) < 2e-5
    assert relative_error(x.grad, wide.grad) < tolerance
    assert not x.grad[0, ::3].any()


@pytest.mark.parametrize("vocabulary", [1, 255, 1003, 20001])
def test_the_figures_and_the_entropys_gradient_match_fp64(path, vocabulary):
    weight = random_normal((vocabulary, 96), seeded(), 0.3).to(path)
    x = random_normal((50, 96), seeded(1)).to(path).requires_grad_()
    wide, grad = x.detach().double().requires_grad_(), torch.randn(50, generator=seeded()).to(path)
    logits = wide @ weight.double().T * 0.5 / 0.7
    targets = torch.randint(vocabulary, (50,), generator=seeded()).to(path)
    targets[::2] = logits.argmax(1)[::2]
    every = logits.log_softmax(1)
    expected = _head.Scores(
        every[range(50), targets],
        -(every.exp() * every).sum(1),
        logits.mean(1),
        (2 * every).logsumexp(1),
        (logits.argmax(1) == targets).double(),
    )
    found = _head.Head(weight, 0.5, 0.7).scores(x, targets)
    torch.testing.assert_close([each.double() for each in found], [*expected], rtol=0, atol=3e-5)
    for mix in (1, 0), (0, 1), (1, 3):
        ours, exact = (
            torch.autograd.grad(mix[0] * each[0] + mix[1] * each[1], leaf, grad, True)[0]
            for each, leaf in ((found, x), (expected, wide))
        )
        assert ((ours - exact).norm(dim=1) <= 8e-3 * exact.norm(dim=1)).all()


def test_confident_tokens_keep_an_accurate_gradient(device, weight):
    targets = torch.arange(40, device=device)
    x = (weight[targets] * 1.6).requires_grad_()
    wide = x.detach().double().requires_grad_()
    expected = mxfour.reference.log_probs(wide, weight, targets)
    assert expected.median() > -0.01
    mxfour.ops.log_probs(x, weight, targets).sum().backward(), expected.sum().backward()
    assert relative_error(x.grad, wide.grad) < 5e-3


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy_is_pytorchs(device, weight, reduction):
    x, targets = rows(device, torch.bfloat16).flatten(0, 1), some_targets(device).flatten()
    expected = torch.nn.functional.cross_entropy(
        x.double() @ weight.double().T, targets, reduction=reduction
    )
    out = mxfour.ops.cross_entropy(x, weight, targets, reduction=reduction)
    assert relative_error(out, expected) < 1e-5


def test_the_logits_never_exist_all_at_once(weight, monkeypatch):
    largest = []

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            out = op(*args, **(kwargs or {}))
            largest.append(out.numel() if isinstance(out, torch.Tensor) else 0)
            return out

    x = random_normal((800, 96), seeded()).to(weight.device).requires_grad_()
    with Watch():
        mxfour.ops.cross_entropy(x, weight, x.new_zeros(800, dtype=torch.int64)).backward()
    assert max(largest) < 800 * VOCABULARY / 8


def test_edges_and_errors(device, weight):
    x = rows(device, torch.bfloat16)[0, :3]
    out = mxfour.ops.log_probs(x, weight, torch.tensor([VOCABULARY, 5, -1], device=device))
    assert out.isnan().tolist() == [True, False, True]
    assert mxfour.ops.cross_entropy(x, weight, torch.full((3,), -100, device=device)) == 0
    assert mxfour.ops.logits(x[:0].float(), weight).shape == (0, VOCABULARY)
    with pytest.raises(ValueError, match=r"targets must have shape \[3\], got \[2\]"):
        mxfour.ops.log_probs(x, weight, torch.tensor([1, 2], device=device))
    with pytest.raises(ValueError, match="weight must be frozen"):
        mxfour.ops.logits(x, weight.clone().requires_grad_())
    with pytest.raises(TypeError, match="weight must be bfloat16"):
        mxfour.ops.logits(x, weight.float())
