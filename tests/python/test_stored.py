"""What earlier versions stored: a run stopped after three of six steps, on a generated model."""

import shutil
from pathlib import Path
from unittest import mock

import mxfour
import pytest
import torch
from mxfour.train._learner import Learner
from mxfour.train._stopping import Stopped
from safetensors.torch import load_file
from support import differ, worst_row_error

VERSIONS = sorted(Path(__file__).with_name("stored").iterdir())

pytestmark = pytest.mark.parametrize("stored", VERSIONS, ids=lambda path: path.name)


def test_the_adapter_gives_the_same_logits(stored):
    expected, ids = load_file(stored / "expected.safetensors")["logits"], torch.arange(12)[None]
    model = mxfour.load(stored / "model", "cpu")
    assert differ(model(ids).logits, expected, 0.03)
    assert worst_row_error(mxfour.load_adapter(model, stored / "run")(ids).logits, expected) < 0.01


def test_the_run_resumes_to_the_same_losses(stored, tmp_path, capsys):
    run = shutil.copytree(stored / "run", tmp_path / "run")
    log = mxfour.finetune(
        stored / "model", stored / "data.jsonl", run, resume=True, device="cpu"
    ).log
    expected = load_file(stored / "expected.safetensors")["losses"].tolist()
    assert [entry["loss"] for entry in log[:3]] == expected[:3]
    assert [entry["loss"] for entry in log] == pytest.approx(expected, rel=5e-3)
    assert [path.name for path in run.glob("*.safetensors")] == ["adapter_model.safetensors"]
    said = capsys.readouterr().err
    assert "last bits" in said
    assert "other tokens" not in said


def test_a_run_whose_tokens_are_corrected_goes_on(stored, tmp_path, capsys):
    """format-1/turns is a run on a conversation with a turn of weight 0, which it trained."""
    run, data = shutil.copytree(stored / "turns", tmp_path / "run"), stored / "turns.jsonl"
    old = load_file(stored / "turns/state.safetensors")
    with mock.patch.object(Learner, "step", side_effect=Stopped):
        assert len(mxfour.finetune(stored / "model", data, run, resume=True, device="cpu").log) == 3
    assert "gives other tokens than when the run began" in capsys.readouterr().err
    torch.testing.assert_close(load_file(run / "state/run.safetensors"), old, atol=0, rtol=0)
    assert (run / "state/format-1.safetensors").read_bytes() == (
        stored / "turns/state.safetensors"
    ).read_bytes()
    assert mxfour.finetune(stored / "model", data, run, resume=True, device="cpu").finished
    assert "other tokens" not in capsys.readouterr().err
