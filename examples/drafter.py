"""The feed-forward half of a layer of DeepSeek-V4.1's drafter, in one CUDA graph.

    python examples/drafter.py

The weights are generated, at the published size. One graph serves 1 to 20 rows: spare rows get the
id that stands for another rank's expert, so they read no routed weights. Without a GPU, a small
layer runs with no graph.
"""

import mxfour
import torch
from mxfour import ops
from mxfour.generated import ExpertWeights, random_fp8, random_normal
from torch import Tensor

EXPERTS, TOP_K, STREAMS, MAX_ROWS = 128, 3, 4, 20
BLOCK, LIMIT, ROUTE_SCALE = 32, 10, 1.5


class FeedForward:
    def __init__(self, hidden: int, intermediate: int, generator: torch.Generator) -> None:
        device = generator.device
        self.site = mxfour.nn.HyperConnection(hidden, STREAMS, norm_eps=1e-20, device=device)
        self.gain = torch.ones(hidden, device=device)
        self.router = random_normal((EXPERTS, hidden), generator, hidden**-0.5)
        self.bias = random_normal((EXPERTS,), generator, 0.05).float()
        self.experts = ExpertWeights.random(
            EXPERTS, hidden, intermediate, "deepseek-v4.1", generator
        ).module()
        self.gate, self.up, self.down = (
            mxfour.nn.DenseLinear(random_fp8(shape, generator, BLOCK), qdq=BLOCK)
            for shape in ((intermediate, hidden), (intermediate, hidden), (hidden, intermediate))
        )

    @torch.no_grad()
    def __call__(self, x: Tensor, pre: Tensor, is_spare: Tensor) -> tuple[Tensor, Tensor]:
        """Collapses by the attention's `pre`, and gives the new streams and its own `pre`."""
        site = self.site(x, pre=pre, norm=self.gain)
        logits = ops.linear(site.row, self.router, out_dtype=torch.float32)
        ids, weights = ops.route(logits, TOP_K, bias=self.bias, scale=ROUTE_SCALE)
        gate, up = (each.float() for each in self.gate.beside(self.up, site.row))
        activation = torch.nn.functional.silu(gate.clamp(max=LIMIT)) * up.clamp(-LIMIT, LIMIT)
        shared = self.down(activation.bfloat16())
        y = self.experts(site.row, ids.masked_fill(is_spare, EXPERTS), weights, addend=shared)
        return site.expand(y), site.pre


def main() -> None:
    on_gpu = torch.cuda.is_available()
    generator = torch.Generator("cuda" if on_gpu else "cpu").manual_seed(0)
    hidden, intermediate = (5120, 2304) if on_gpu else (128, 64)
    layer = FeedForward(hidden, intermediate, generator)
    x = random_normal((MAX_ROWS, STREAMS, hidden), generator)
    pre = random_normal((MAX_ROWS, STREAMS), generator).float().sigmoid()
    is_spare = x.new_zeros((MAX_ROWS, 1), dtype=torch.bool)
    out = layer(x, pre, is_spare)[0]
    if on_gpu:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = layer(x, pre, is_spare)[0]

    for rows in (1, 5, 10, 20):
        x.copy_(random_normal(x.shape, generator))
        is_spare[:rows], is_spare[rows:] = False, True
        timing = ""
        if on_gpu:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            for _ in range(100):
                graph.replay()
            end.record()
            end.synchronize()
            timing = f" in {10 * start.elapsed_time(end):.0f} us"
        else:
            out = layer(x, pre, is_spare)[0]
        alone = layer(x[:rows], pre[:rows], is_spare[:rows])[0]
        verdict = "the same bits as" if torch.equal(out[:rows], alone) else "NOT those of"
        print(f"{rows} rows{timing}: {verdict} a call with these rows alone")


if __name__ == "__main__":
    main()
