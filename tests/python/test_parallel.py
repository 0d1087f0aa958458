"""Several processes under torchrun, against one."""

import json
import shutil
import subprocess
import sys
import time
from functools import cache

import mxfour
import parallel_job
import psutil
import pytest
import torch
from checkpoints import stock_gpt_oss
from deepseek import write_small_v4
from mxfour import _ranks
from mxfour.cli import main
from parallel_job import AfterSteps, of_an_engine, of_blocks, of_models, train
from safetensors import safe_open
from safetensors.torch import load_file
from support import relative_error, worst_row_error


def torchrun(ranks, *words):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr"]
    return [*launcher, "127.0.0.1", "--nproc-per-node", str(ranks), *map(str, words)]


def log_of(folder):
    return [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def root(tmp_path_factory, small_gpt_oss):
    root = tmp_path_factory.mktemp("parallel")
    shutil.copytree(small_gpt_oss, root / "gpt-oss")
    stock_gpt_oss(small_gpt_oss).bfloat16().save_pretrained(root / "bf16")
    (root / "v4").mkdir()
    write_small_v4(root / "v4")
    texts = (f"{n} times {n} is {n * n}." + " So it is." * (n % 3) for n in range(25))
    (root / "data.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return root


@cache
def alone(root, device):
    out = root / f"{device}-alone"
    for name in ("gpt-oss", "v4"):
        train(root, name, out / name, device)
    train(root, "gpt-oss", out / "stopped", device, cancel=AfterSteps(out / "stopped", 2))
    models = of_models(root, out, device, False) | of_an_engine(root, device)
    return out, models, of_blocks(device, mxfour.nn.Experts)


@pytest.fixture(
    scope="module",
    params=[
        ("cpu", 2),
        ("cpu", 3),
        *(pytest.param(("cuda", n), marks=pytest.mark.gpu) for n in (1, 2)),
    ],
    ids=lambda pair: f"{pair[0]}{pair[1]}",
)
def job(request, root):
    device, ranks = request.param
    alone(root, device)
    done = subprocess.run(
        torchrun(ranks, parallel_job.__file__, root, device),
        capture_output=True,
        text=True,
        check=False,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr[-6000:]
    return device, ranks, root / f"{device}-{ranks}"


def assert_same_run(found, expected):
    for ours, theirs in zip(log_of(found), log_of(expected), strict=True):
        assert ours["tokens"] == theirs["tokens"]
        assert ours["grad_norm"] == pytest.approx(
            theirs["grad_norm"], rel=5e-3 if ours["step"] == 1 else 0.05
        )
        for name in {"loss", "held_out_loss"} & theirs.keys():
            assert ours[name] == pytest.approx(theirs[name], rel=5e-3)
    ours, theirs = (load_file(each / "adapter_model.safetensors") for each in (found, expected))
    assert ours.keys() == theirs.keys()
    # AdamW makes a whole step of a gradient that is only rounding, and B is nothing but steps.
    of_b = 0.25 if found.name == "v4" else 0.1
    for name in theirs:
        assert relative_error(ours[name], theirs[name]) < (of_b if "lora_B" in name else 0.02), name


@pytest.mark.parametrize("run", ["data-parallel", "gpt-oss", "v4", "resumed"])
def test_training_agrees_with_one_process(root, job, run):
    device, _, out = job
    assert_same_run(out / run, alone(root, device)[0] / ("v4" if run == "v4" else "gpt-oss"))


def test_a_stopped_run_resumes_in_one_process(root, job):
    device, _, out = job
    assert len(log_of(out / "stopped")) == 2
    assert train(root, "gpt-oss", out / "stopped", device, resume=True).finished
    assert_same_run(out / "stopped", alone(root, device)[0] / "gpt-oss")


def test_each_rank_holds_a_share_and_computes_the_whole(root, job):
    device, ranks, out = job
    _, models, blocks = alone(root, device)
    found = [load_file(out / f"{rank}.safetensors") for rank in range(ranks)]
    for name, expected in models.items():
        if name.endswith("held"):
            assert torch.equal(sum(each[name] for each in found), expected)
            assert all((each[name] - expected / ranks).abs().max() < 1 for each in found)
        elif name.endswith("tokens"):
            assert all(torch.equal(each[name], expected) for each in found), name
        else:
            assert all(worst_row_error(each[name], expected) < 1e-3 for each in found), name
    for name, expected in blocks.items():
        assert all(relative_error(each[name], expected) < 6e-3 for each in found), name
    with safe_open(out / "0.safetensors", "pt") as file:
        has_cards = device == "cuda" and ranks <= torch.cuda.device_count()
        assert ("nccl" in file.metadata()["backend"]) == has_cards


def test_generate_prints_once(root, capsys):
    words = [
        "generate",
        root / "gpt-oss",
        "--prompt",
        "Hi",
        "--max-new-tokens",
        "6",
        "--device",
        "cpu",
    ]
    command = torchrun(2, "-m", "mxfour", *words, "--expert-parallel")
    done = subprocess.run(command, capture_output=True, check=True, timeout=300)
    assert main(list(map(str, words))) == 0
    assert done.stdout.decode() == capsys.readouterr().out


def test_a_rank_that_dies_ends_the_job_and_leaves_a_save(root, tmp_path):
    out = tmp_path / "out"
    words = ["finetune", root / "gpt-oss", "--data", root / "data.jsonl", "--out", out]
    words += ["--device", "cpu", "--steps", "5000", "--max-length", "48", "--save-every", "2"]
    command = torchrun(2, "-m", "mxfour", *words, "--expert-parallel")
    message, errors = "mxfour: another rank has ended", tmp_path / "err"
    with errors.open("w") as err, psutil.Popen(command, stderr=err) as launcher:

        def wait_until(has_happened):
            deadline = time.monotonic() + 300
            while not has_happened():
                assert launcher.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.05)

        try:
            wait_until(AfterSteps(out, 3).is_set)
            launcher.suspend()  # or it might end the other rank before that has noticed
            next(each for each in launcher.children() if each.environ().get("RANK") == "1").kill()
            wait_until(lambda: message in errors.read_text())
            launcher.resume()
            assert launcher.wait(120) != 0
        finally:
            if launcher.is_running():
                launcher.terminate()
                launcher.resume()
    assert message in errors.read_text()
    steps = len(log_of(out))
    options = {"steps": 5000, "max_length": 48, "cancel": AfterSteps(out, steps + 1)}
    log = mxfour.finetune(
        root / "gpt-oss", root / "data.jsonl", out, device="cpu", resume=True, **options
    ).log
    assert [entry["step"] for entry in log] == list(range(1, steps + 2))


def test_a_share_is_not_saved_as_the_whole(root, tmp_path):
    model = mxfour.load(root / "gpt-oss", "cpu", expert_parallel=True)
    with pytest.raises(ValueError, match="only a share of the experts"):
        model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="only a share of the experts' adapters"):
        mxfour.add_lora(model, 4).save_pretrained(tmp_path)


def test_a_gpu_without_a_number_is_the_local_ranks(monkeypatch):
    monkeypatch.setattr(_ranks, "choose_device", lambda device: torch.device(device or "cuda"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert _ranks.own_device(None) == torch.device("cuda")
    for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "LOCAL_RANK"):
        monkeypatch.setenv(name, "2")
    found = [str(_ranks.own_device(device)) for device in (None, "cuda", "cuda:1", "cpu")]
    assert found == ["cuda:2", "cuda:2", "cuda:1", "cpu"]
