"""What test_parallel.py has each rank do, and does itself in one process.

torchrun --nproc-per-node N parallel_job.py FOLDER DEVICE
"""

import shutil
import sys
import warnings
from pathlib import Path
from unittest.mock import patch

import mxfour
import torch
from mxfour._ranks import joined
from mxfour.generated import random_normal
from mxfour.generation import _engine, _sizes
from safetensors.torch import save_file
from support import Case, seeded
from torch.nn.parallel import DistributedDataParallel

SETTINGS = {
    "steps": 4,
    "accumulate": 4,
    "max_length": 48,
    "rank": 4,
    "learning_rate": 1e-3,
    "holdout": 0.2,
}
PROMPTS = [[5, 6, 7], list(range(140))]


class AfterSteps:
    """A `cancel` that sets itself."""

    def __init__(self, out, steps):
        self.log, self.steps = out / "log.jsonl", steps

    def is_set(self):
        return self.log.exists() and len(self.log.read_text().splitlines()) >= self.steps


def train(root, model, out, device, **options):
    return mxfour.finetune(
        root / model, root / "data.jsonl", out, device=device, **SETTINGS, **options
    )


def of_models(root, out, device, parallel):
    found = {}
    for name in ("gpt-oss", "v4", "bf16"):
        model = mxfour.load(root / name, device, quantize=name == "bf16", expert_parallel=parallel)
        held = (m.num_experts for m in model.modules() if isinstance(m, mxfour.nn.Experts))
        found[f"{name} held"] = torch.tensor(list(held))
        if name != "bf16":
            model = mxfour.load_adapter(model, out / name)
        with torch.no_grad():
            found[f"{name} logits"] = model(torch.tensor(PROMPTS[1:], device=device)).logits + 0
        done = mxfour.generate(model, PROMPTS, 5, temperature=1, seed=0, stop_tokens=[])
        found[f"{name} tokens"] = torch.tensor([each.tokens for each in done])
    return found


@patch.object(_sizes, "_HEAD_SHARE", 0)
def of_an_engine(root, device, ranks=None):
    """The last rank has room for so few tokens that requests are preempted."""
    model = mxfour.load(root / "gpt-oss", device, expert_parallel=ranks is not None)
    options = {"batch_tokens": 64, "sequences": 8}
    wanted = mxfour.Engine(model, 224, **options)._core.bytes
    is_short = ranks is None or ranks.rank == ranks.size - 1
    free = (wanted + 1) / _engine._SHARES[torch.device(device).type] * (1 if is_short else 8)
    with patch.object(_sizes, "free_bytes", lambda *_: free):
        engine = mxfour.Engine(model, **options)
    requests = [mxfour.Request(range(i, 60 + i), 9, seed=i, stop_tokens=[]) for i in range(4)]
    return {
        "the engine's cache_tokens": torch.tensor([engine.cache_tokens]),
        "the engine's tokens": torch.tensor([done.tokens for done in engine.generate(requests)]),
    }


def of_blocks(device, kind):
    found = {}
    for recipe in ("gpt-oss", "deepseek-v4", "silu"):
        block, (x, ids, weights, grad) = Case(intermediate=416, top_k=3).make(recipe)
        shapes = (6, 4, 96), (6, 832, 4), (6, 4, 416), (6, 96, 4)
        factors = [random_normal(s, seeded(i), 0.05).float() for i, s in enumerate(shapes)]
        x, weights, addend, *factors = leaves = [
            t.to(device).requires_grad_() for t in (x, weights, grad / 4, *factors)
        ]
        out = kind(**vars(block), device=device)(
            x,
            ids.to(device),
            weights,
            gate_up_lora=factors[:2],
            down_lora=factors[2:],
            addend=addend,
        )
        results = out.detach(), *torch.autograd.grad(out, leaves, grad.to(device))
        found |= {f"{recipe} {index}": tensor for index, tensor in enumerate(results)}
    return found


def under_ddp(root, device, rank):
    """Ranks have other tokens, and one has another expert, which a broadcast would overwrite."""
    model = mxfour.add_lora(mxfour.load(root / "gpt-oss", device), 2)
    experts = next(m for m in model.modules() if isinstance(m, mxfour.nn.Experts))
    experts.down[0] = experts.down[rank]
    before, wrapped = experts.down.clone(), DistributedDataParallel(model)
    ids = torch.arange(rank, rank + 20, device=device)[None]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the native model")
        for _ in range(2):
            wrapped(ids, labels=ids).loss.backward()
    assert experts.down.equal(before)
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])


def main(root, device):
    with joined(device) as (ranks, device):
        out = root / f"{device.type}-{ranks.size}"
        train(root, "gpt-oss", out / "data-parallel", device)
        train(root, "gpt-oss", out / "gpt-oss", device, expert_parallel=True)
        train(root, "v4", out / "v4", device, expert_parallel=True)
        stopping = AfterSteps(out / "stopped", 2) if ranks.rank == 0 else None
        train(root, "gpt-oss", out / "stopped", device, expert_parallel=True, cancel=stopping)
        alone = root / f"{device.type}-alone"
        ranks.from_first(lambda: shutil.copytree(alone / "stopped", out / "resumed"))
        train(root, "gpt-oss", out / "resumed", device, expert_parallel=True, resume=True)

        found = of_models(root, alone, device, True) | of_blocks(device, mxfour.nn.SplitExperts)
        found |= of_an_engine(root, device, ranks)
        gradient = under_ddp(root, device, ranks.rank)
        assert gradient.any()
        assert gradient.cpu().equal(ranks.from_first(gradient.cpu))
        backend = torch.distributed.get_backend_config()
        tensors = {name: tensor.cpu().contiguous() for name, tensor in found.items()}
        save_file(tensors, out / f"{ranks.rank}.safetensors", {"backend": backend})


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
