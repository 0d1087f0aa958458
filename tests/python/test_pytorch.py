"""The ops as citizens of PyTorch: opcheck, compile, autocast, buffers, streams and graphs."""

import copy
from concurrent.futures import ThreadPoolExecutor

import mxfour
import pytest
import torch
from mxfour._native import cuda_index, native
from mxfour.generated import random_packed
from mxfour.ops._experts import _saved_bytes
from safetensors.torch import load, save
from support import Case, on, same_bits, seeded, with_gradients
from torch.utils.checkpoint import checkpoint


@pytest.fixture
def experts(device):
    return Case().make("gpt-oss")[0].module(device)


@pytest.fixture
def inputs(device):
    return on(device, Case().make("gpt-oss")[1])


@pytest.fixture
def linear(device):
    return mxfour.nn.Linear(random_packed((96, 96), seeded()), torch.ones(96), device=device)


def all_same(a, b):
    return all(same_bits(x, y) for x, y in zip(a, b, strict=True))


@pytest.mark.parametrize("per_slot", [False, True])
def test_opcheck_experts(experts, inputs, per_slot):
    x, ids, weights, _ = inputs
    block = experts._block()
    arguments = (
        x.requires_grad_(),
        ids,
        weights.requires_grad_(),
        *block,
        experts.status,
        per_slot,
        None,
        None,
    )
    out, saved = torch.ops.mxfour.experts_forward(*arguments)
    torch.library.opcheck(torch.ops.mxfour.experts, arguments)
    # The fourth check compares outputs between runs, which means nothing for the opaque `saved`.
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    torch.library.opcheck(torch.ops.mxfour.experts_forward, arguments, test_utils=checks)
    x, weights, out = x.detach(), weights.detach(), out.detach()
    torch.library.opcheck(
        torch.ops.mxfour.experts_backward,
        (out.bfloat16(), ids, weights, *block, saved, [True] + [False] * 4),
    )
    torch.library.opcheck(
        native.experts.default, (x, ids, weights, *block, experts.status, out, None, None, None)
    )


def test_opcheck_linear_and_qdq(linear, inputs):
    x = inputs[0].requires_grad_()
    bias = linear.bias.clone().requires_grad_()
    torch.library.opcheck(
        torch.ops.mxfour.linear, (x, linear.weight, bias, None, None, 96, 96, False, "", None)
    )
    torch.library.opcheck(torch.ops.mxfour.qdq, (x, 64))


def test_compiles_as_one_graph_for_any_token_count(experts, linear, inputs):
    def network(x, ids, weights):
        return linear(experts(mxfour.ops.qdq(x), ids, weights))

    torch.compiler.reset()
    compiled = torch.compile(network, fullgraph=True, dynamic=True)
    for tokens in (37, 2):
        part = [tensor[:tokens].clone() for tensor in inputs]
        assert all_same(with_gradients(compiled, *part), with_gradients(network, *part))
        assert same_bits(compiled(*part[:3]), network(*part[:3]))

    x, ids, weights, _ = inputs
    for needs_grad in (False, True):
        compiled(
            x.clone().requires_grad_(needs_grad),
            ids - 1,
            weights.clone().requires_grad_(needs_grad),
        )
        with pytest.raises(RuntimeError, match="invalid expert id"):
            experts.check()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(device, experts, linear, inputs, dtype):
    x, ids, weights, grad = inputs
    with torch.autocast(device.type, dtype):
        out, grad_x, _ = with_gradients(experts, x.float(), ids, weights, grad)
        assert same_bits(linear(x.float()), linear(x))
        assert same_bits(mxfour.ops.qdq(x.float()), mxfour.ops.qdq(x))
    expected = with_gradients(experts, *inputs)
    assert same_bits(out, expected[0])
    assert same_bits(grad_x, expected[1].float())


def test_every_type_of_ids_and_weights(experts, inputs):
    x, ids, weights, grad = inputs
    weights = weights.bfloat16()
    expected = with_gradients(experts, x, ids, weights.float(), grad)
    for dtype in (torch.bfloat16, torch.float16, torch.float64):
        actual = with_gradients(experts, x, ids.int(), weights.to(dtype), grad)
        assert all_same(actual, (*expected[:2], expected[2].to(dtype)))


VIEWS = {
    "dense": lambda buffer, rows, columns: buffer[: rows * columns].view(rows, columns),
    "padded rows": lambda buffer, rows, columns: buffer.view(-1, 200)[:rows, 8 : 8 + columns],
    "misaligned": lambda buffer, rows, columns: buffer.view(-1, 200)[:rows, 3 : 3 + columns],
    "every other column": lambda buffer, rows, columns: buffer.view(-1, 200)[
        :rows, : 2 * columns : 2
    ],
    "transposed": lambda buffer, rows, columns: buffer.view(-1, 200)[:columns, :rows].T,
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_strided_inputs(experts, linear, inputs, view):
    strided = [view(tensor.new_zeros(20000), *tensor.shape).copy_(tensor) for tensor in inputs]
    assert all_same(with_gradients(experts, *strided), with_gradients(experts, *inputs))
    assert same_bits(linear(strided[0]), linear(inputs[0]))
    assert same_bits(mxfour.ops.qdq(strided[0]), mxfour.ops.qdq(inputs[0]))


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("needs_grad", [False, True])
def test_out_is_filled_and_nothing_beside_it(experts, linear, inputs, view, needs_grad):
    x, ids, weights, grad = inputs
    x.requires_grad_(needs_grad)
    for op, rest in ((experts, (ids, weights)), (linear, ()), (mxfour.ops.qdq, ())):
        buffer, expected = x.new_full((20000,), 7), x.new_full((20000,), 7)
        out = view(buffer, *x.shape)
        view(expected, *x.shape).copy_(op(x, *rest))
        assert op(x, *rest, out=out) is out
        assert same_bits(buffer, expected)
        if needs_grad:
            assert all_same(
                torch.autograd.grad(out, x, grad), torch.autograd.grad(op(x, *rest), x, grad)
            )


def test_out_may_be_the_input_or_hold_slots(experts, linear, inputs):
    x, ids, weights, _ = inputs
    for op, rest in ((experts, (ids, weights)), (linear, ()), (mxfour.ops.qdq, ())):
        both = x.clone()
        assert same_bits(op(both, *rest, out=both), op(x, *rest))
    out = weights.new_empty(2, 37, 96).transpose(0, 1)
    assert same_bits(
        experts(x, ids, weights, per_slot=True, out=out), experts(x, ids, weights, per_slot=True)
    )


def test_autograd_notices_a_tensor_overwritten_through_out(experts, inputs):
    x, ids, weights, buffer = inputs
    product = x.clone().requires_grad_() * buffer
    experts(x, ids, weights, out=buffer)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


@pytest.mark.parametrize("fill", [0, 255])
def test_a_dirty_workspace_of_the_stated_size_is_enough(device, experts, linear, inputs, fill):
    for tokens in (1, 37):
        part = [tensor[:tokens] for tensor in inputs]
        size = experts.workspace_bytes(tokens, 2)
        buffer = torch.full((size + 4096,), fill, dtype=torch.uint8, device=device)
        assert all_same(
            with_gradients(experts, *part, workspace=buffer[:size]), with_gradients(experts, *part)
        )
        assert (buffer[:size] != fill).any()
        assert (buffer[size:] == fill).all()
        buffer = buffer.new_full((linear.workspace_bytes(tokens),), fill)
        assert same_bits(linear(part[0], workspace=buffer), linear(part[0]))


def test_the_saved_size_formula_covers_the_librarys(experts):
    index = cuda_index(experts.device)
    for count, intermediate in ((1, 32), (6, 160), (256, 2048), (5000, 96)):
        block = experts._block()._replace(gate_up=torch.empty(count, 0), intermediate=intermediate)
        for slots in (0, 1, 7, 100, 65537):
            needed = native.experts_bytes(index, count, 96, intermediate, 0, 0, slots)[1]
            assert needed <= _saved_bytes(block, slots)
            for rank in (1, 16, 17, 256):
                a = [torch.empty(0, rank, k, device=experts.device) for k in (96, intermediate)]
                needed = native.experts_bytes(index, count, 96, intermediate, rank, rank, slots)[1]
                assert needed <= _saved_bytes(block._replace(gate_up_a=a[0], down_a=a[1]), slots)


def test_gradients_with_stride_zero_one_at_a_time_and_under_checkpointing(experts, inputs):
    x, ids, weights, grad = inputs
    _, grad_x, grad_weights = expected = with_gradients(
        experts, x, ids, weights, torch.ones_like(grad)
    )
    assert all_same(
        with_gradients(
            lambda *a: checkpoint(experts, *a, use_reentrant=False),
            x,
            ids,
            weights,
            torch.ones_like(grad),
        ),
        expected,
    )
    leaf = x.clone().requires_grad_()
    assert same_bits(torch.autograd.grad(experts(leaf, ids, weights).sum(), leaf)[0], grad_x)
    leaf = weights.clone().requires_grad_()
    assert same_bits(torch.autograd.grad(experts(x, ids, leaf).sum(), leaf)[0], grad_weights)


def test_the_backward_pass_keeps_the_kernels_of_the_forward_pass(device, experts, inputs):
    x, ids, weights, grad = inputs
    with mxfour.use_kernels(mxfour.available_kernels(device)[-1]):
        expected = with_gradients(experts, *inputs)[1]
        out = experts(x.requires_grad_(), ids, weights)
    assert same_bits(torch.autograd.grad(out, x, grad)[0], expected)


def test_threads_share_a_block_and_their_number_changes_nothing(experts, inputs):
    expected = with_gradients(experts, *inputs)
    with ThreadPoolExecutor(3) as pool:
        assert all(
            all_same(result, expected)
            for result in pool.map(lambda _: with_gradients(experts, *inputs), range(12))
        )
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(threads + 3)
        assert all_same(with_gradients(experts, *inputs), expected)
    finally:
        torch.set_num_threads(threads)


def test_casting_copying_moving_and_state_dicts(device, experts, inputs):
    expected = experts(*inputs[:3])
    state = load(save(experts.state_dict()))
    for other in (copy.deepcopy(experts).half(), copy.deepcopy(experts).cpu().to(device)):
        assert same_bits(other(*inputs[:3]), expected)
    for home in ("cpu", device):  # a state dict from either device loads on the other
        other = Case().make("gpt-oss", seed=1)[0].module(home)
        other.load_state_dict(state)
        assert same_bits(other.to(device)(*inputs[:3]), expected)
    with pytest.raises(ValueError, match="down must be uint8"):
        experts.load_state_dict(state | {"down": state["down"][:, 1:]})


def test_packed_gives_back_the_bytes(device):
    block, _ = Case().make("silu")
    block.up.scales[1, 5] = 250
    block.down.scales[2] += 14
    gate_up, down = block.module(device).packed()
    pairs = [(gate_up[:, 0::2], block.gate), (gate_up[:, 1::2], block.up), (down, block.down)]
    pairs.append((mxfour.nn.Linear(block.up[1], device=device).packed(), block.up[1]))
    assert all(same_bits(a.codes, b.codes) and same_bits(a.scales, b.scales) for a, b in pairs)


@pytest.mark.gpu
class TestStreamsAndGraphs:
    @pytest.fixture(params=["sm90", "sm80"])
    def experts(self, request):
        if request.param not in mxfour.available_kernels("cuda"):
            pytest.skip(f"this card cannot run {request.param}")
        with mxfour.use_kernels(request.param):
            yield Case(16, 1024, 1024).make("gpt-oss", device="cuda")[0].module()

    @staticmethod
    def draw(tokens, seed):
        return Case(16, 1024, 32, 4, tokens).make("gpt-oss", seed, "cuda")[1]

    def test_work_is_ordered_on_a_side_stream(self, experts):
        x, ids, weights, grad = self.draw(50, 1)
        expected = with_gradients(experts, x, ids, weights, grad)
        late = torch.zeros_like(x)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(200_000_000)
            late.copy_(x)
            assert all_same(with_gradients(experts, late, ids, weights, grad), expected)

    @pytest.mark.parametrize("tokens", [2, 600])
    def test_two_streams_run_one_block_at_once(self, experts, tokens):
        batches = [self.draw(tokens, seed)[:3] for seed in (1, 2)]
        expected = [experts(*batch) for batch in batches]
        streams = [torch.cuda.Stream() for _ in batches]
        torch.cuda.synchronize()
        for stream in streams:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(50_000_000)  # so that both queues are full when they start
        results = []
        for _ in range(30):
            for stream, batch in zip(streams, batches, strict=True):
                with torch.cuda.stream(stream):
                    results.append(experts(*batch))
        torch.cuda.synchronize()
        assert all_same(results, expected * 30)

    @pytest.mark.parametrize("tokens", [1, 5, 600])
    def test_a_graph_follows_new_inputs_and_routing(self, experts, tokens):
        def step(x, ids, weights, grad):
            # Each call's kernels start while the last one's still run, in the same workspace.
            for routing in [(ids + shift) % 16 for shift in range(3)]:
                x = experts(x, routing, weights)
            return with_gradients(experts, x, ids, weights, grad)

        static = self.draw(tokens, 0)
        graph = torch.cuda.CUDAGraph()
        step(*static)
        with torch.cuda.graph(graph):
            results = step(*static)
        for seed in (1, 2, 3):
            fresh = self.draw(tokens, seed)
            torch._foreach_copy_(list(static), list(fresh))
            graph.replay()
            x = fresh[0]
            for shift in range(3):
                x = experts(x, (fresh[1] + shift) % 16, fresh[2]).cpu().cuda()
            assert all_same(results, with_gradients(experts, x, *fresh[1:]))

    def test_nothing_is_allocated_given_out_and_workspace(self, experts):
        x, ids, weights, out = self.draw(50, 1)
        workspace = x.new_empty(experts.workspace_bytes(50, 4), dtype=torch.uint8)
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        experts(x, ids, weights, out=out, workspace=workspace)
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == before
