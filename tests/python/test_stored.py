"""What earlier versions stored: a run stopped after three of six steps, on a generated model."""

import shutil
from pathlib import Path

import mxfour
import pytest
import torch
from safetensors.torch import load_file
from support import differ, worst_row_error

VERSIONS = sorted(Path(__file__).with_name("stored").iterdir())

pytestmark = pytest.mark.parametrize("stored", VERSIONS, ids=lambda path: path.name)


def test_the_adapter_gives_the_same_logits(stored):
    expected, ids = load_file(stored / "expected.safetensors")["logits"], torch.arange(12)[None]
    model = mxfour.load(stored / "model", "cpu")
    assert differ(model(ids).logits, expected, 0.03)
    assert worst_row_error(mxfour.load_adapter(model, stored / "run")(ids).logits, expected) < 0.01


def test_the_run_resumes_to_the_same_losses(stored, tmp_path):
    run = shutil.copytree(stored / "run", tmp_path / "run")
    settings = {"steps": 6, "rank": 2, "max_length": 40, "learning_rate": 0.02, "device": "cpu"}
    log = mxfour.finetune(stored / "model", stored / "data.jsonl", run, resume=True, **settings).log
    expected = load_file(stored / "expected.safetensors")["losses"].tolist()
    assert [entry["loss"] for entry in log[:3]] == expected[:3]
    assert [entry["loss"] for entry in log] == pytest.approx(expected, rel=5e-3)
