"""What earlier versions stored: a run stopped after three of six steps, on a generated model."""

import shutil
from pathlib import Path
from unittest import mock

import mxfour
import pytest
import torch
from deepseek import write_small_v4
from mxfour.train._learner import Learner
from mxfour.train._state import Folder
from mxfour.train._stopping import Stopped
from safetensors.torch import load_file
from support import differ, row_errors, worst_row_error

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


def test_deepseek_v4s_adapter_loads_and_its_run_resumes(stored, tmp_path):
    """The model is too large to store, and its generated weights' last bits depend on the CPU."""
    write_small_v4(tmp_path)
    run = shutil.copytree(stored / "deepseek-v4/run", tmp_path / "run")
    expected, ids = load_file(stored / "deepseek-v4/expected.safetensors"), torch.arange(12)[None]
    model = mxfour.load(tmp_path, "cpu", qdq=False)
    assert row_errors(model(ids).logits, expected["logits"]).min() > 0.06
    errors = row_errors(mxfour.load_adapter(model, run)(ids).logits, expected["logits"])
    assert (errors > 0.03).sum() <= 2  # a near tie in a router may go the other way

    with Folder(run).claim(resume=True, overwrite=False) as state:
        digests = state.identity.model
    with mock.patch("mxfour.train._finetune.model_digests", return_value=digests):
        log = mxfour.finetune(tmp_path, stored / "data.jsonl", run, resume=True, device="cpu").log
    assert [entry["loss"] for entry in log] == pytest.approx(expected["losses"].tolist(), rel=0.04)


def test_a_state_dict_from_a_gpu_loads(stored, device):
    """tiles.bin is the weight of a 32 x 32 nn.Linear, in a GPU's layout."""
    at = torch.arange(32 * 16)
    codes, scales = (at * 37 + at // 7).byte().view(32, 16), (at[:32, None] + 100).byte()
    layer = mxfour.nn.Linear(mxfour.quantize(torch.zeros(32, 32)), device=device)
    layer.load_state_dict(
        {"weight": torch.tensor([list((stored / "tiles.bin").read_bytes())]).byte()}
    )
    assert torch.equal(layer.packed().codes, codes)
    assert torch.equal(layer.packed().scales, scales)
