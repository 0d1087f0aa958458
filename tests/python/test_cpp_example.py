"""The C++ examples, which `make test` builds against an installed copy of the library."""

import subprocess
from pathlib import Path

import mxfour
import pytest
import torch
from checkpoints import prompt
from safetensors.torch import load_file
from support import TOLERANCE, relative_error

PROGRAM = Path(__file__).parents[2] / "build" / "example" / "expert_block"

pytestmark = pytest.mark.skipif(not PROGRAM.exists(), reason="needs `make example`")


def test_it_computes_the_block(small_gpt_oss):
    stored = load_file(small_gpt_oss / "model-00000.safetensors")
    (gate_up, first), (down, second) = (
        (
            mxfour.Packed(stored[f"{at}_blocks"].flatten(-2), stored[f"{at}_scales"]),
            stored[f"{at}_bias"],
        )
        for at in (f"model.layers.0.mlp.experts.{name}_proj" for name in ("gate_up", "down"))
    )
    expected = mxfour.reference.experts(
        *(torch.ones(1, 128), torch.tensor([[0, 1]]), torch.tensor([[0.75, 0.25]])),
        *(gate_up[:, 0::2], gate_up[:, 1::2], down),
        gate_bias=first[:, 0::2],
        up_bias=first[:, 1::2],
        down_bias=second,
    )
    printed = subprocess.check_output([PROGRAM, small_gpt_oss], text=True)
    assert relative_error(torch.tensor([list(map(float, printed.split()))]), expected) < TOLERANCE


def test_a_missing_tensor_is_named(small_gpt_oss):
    shard = small_gpt_oss / "model-00001.safetensors"
    done = subprocess.run([PROGRAM, shard], capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert "there is no tensor model.layers.0.mlp.experts.gate_up_proj_scales" in done.stderr


def test_it_generates_the_tokens_that_python_gets(device, data):
    folder, prompts = data / "tiny-gpt-oss" / "hf", [prompt(150), prompt(3, 1)]
    model = mxfour.load(folder, device)
    expected = mxfour.generate(model, prompts, 40, temperature=0, stop_tokens=[])
    words = [PROGRAM.with_name("generate"), folder, device.type, "40"]
    printed = subprocess.check_output(
        words + [" ".join(map(str, ids)) for ids in prompts], text=True
    )
    assert [list(map(int, line.split())) for line in printed.splitlines()] == [
        done.tokens for done in expected
    ]
