"""Whole runs: what they leave, and that stopping them loses nothing."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import mxfour
import pytest
import torch
from checkpoints import FAMILIES, edit_tensors, stock_gpt_oss, write_family
from mxfour.bench import train as bench
from mxfour.cli import main
from mxfour.models._keeping import Keep
from mxfour.train import _learner, _memory
from mxfour.train.settings import Settings
from peft import PeftModel
from routing import matches
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import GptOssConfig

ADAPTER, STATE = "adapter_model.safetensors", "state/run.safetensors"
SETTINGS = {
    "steps": 12,
    "rank": 4,
    "expert_rank": 2,
    "max_length": 96,
    "accumulate": 2,
    "learning_rate": 5e-3,
    "holdout": 0.1,
    "eval_every": 5,
}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]

pytestmark = pytest.mark.filterwarnings("error::FutureWarning:transformers")


@pytest.fixture(scope="module")
def squares(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "squares.csv"
    path.write_text(
        "prompt,completion\n" + "".join(f"{n} squared?,It is {n * n}.\n" for n in range(40))
    )
    return path


@pytest.fixture
def run(small_gpt_oss, squares, tmp_path):
    def finetune(name="out", model=small_gpt_oss, data=squares, **options):
        return mxfour.finetune(
            model, data, tmp_path / name, **SETTINGS | {"device": "cpu"} | options
        )

    return finetune


@pytest.fixture(scope="module")
def unbroken(small_gpt_oss, squares, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    assert (
        main(
            [
                "finetune",
                str(small_gpt_oss),
                f"--data={squares}",
                f"--out={out}",
                "--device=cpu",
                *FLAGS,
            ]
        )
        == 0
    )
    return out


def log_of(folder):
    return [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]


def assert_same_run(a, b):
    assert (a / ADAPTER).read_bytes() == (b / ADAPTER).read_bytes()
    first, second = (
        [(e["step"], e["loss"], e.get("held_out_loss")) for e in log_of(f)] for f in (a, b)
    )
    assert first == second


class CancelAt(threading.Event):
    """Is set once it has been asked so many times since the log reached so many steps."""

    def __init__(self, out, steps, checks):
        super().__init__()
        self.log, self.steps, self.left = out / "log.jsonl", steps, checks

    def is_set(self):
        self.left -= self.steps == 0 or (
            self.log.exists() and self.log.read_text().count("\n") >= self.steps
        )
        return self.left < 0


def test_a_run_learns_and_its_adapter_loads_in_stock_peft(unbroken, small_gpt_oss):
    names = {ADAPTER, "state", "best", "adapter_config.json", "log.jsonl", "loss.png"}
    assert {path.name for path in unbroken.iterdir()} == names
    assert (unbroken / "loss.png").read_bytes().startswith(b"\x89PNG")
    log = log_of(unbroken)
    assert [entry["step"] for entry in log] == list(range(1, 13))
    assert [entry["step"] for entry in log if "held_out_loss" in entry] == [5, 10, 12]
    assert max(log[-1]["loss"], log[-1]["held_out_loss"]) < log[0]["loss"] - 1
    ours = mxfour.load_adapter(mxfour.load(small_gpt_oss, "cpu"), unbroken)
    stock = PeftModel.from_pretrained(stock_gpt_oss(small_gpt_oss), unbroken, torch_device="cpu")
    assert matches(ours, stock)


def test_packing_and_accumulation_leave_a_steps_loss_and_gradient_alone(run):
    whole = {"steps": None, "holdout": 0, "min_steps": 0}
    (packed,) = run("a", max_length=2048, **whole).log
    (apart,) = run("b", packing=False, accumulate=40, **whole).log
    assert packed["tokens"] == apart["tokens"]
    assert packed["loss"] == pytest.approx(apart["loss"], rel=1e-3)
    assert packed["grad_norm"] == pytest.approx(apart["grad_norm"], rel=2e-2)


def test_checkpointing_changes_no_bit(run, unbroken, tmp_path):
    run(checkpointing=True)
    assert_same_run(tmp_path / "out", unbroken)


def test_the_flags_for_held_out_data_and_the_experts_device(
    small_gpt_oss, squares, tmp_path, capsys
):
    (held := tmp_path / "held.txt").write_text("One.\n\nTwo.\n")
    command = ["finetune", str(small_gpt_oss), f"--data={squares}", f"--eval-data={held}"]
    command += [f"--out={tmp_path / 'out'}", "--device=cpu", "--steps=1"]
    assert main([*command, "--experts-device=cuda:99"]) == 1
    assert "cuda:99 is not available" in capsys.readouterr().err
    assert main([*command, "--experts-device=cpu"]) == 0
    assert "on 40 examples; 2 held out" in capsys.readouterr().err
    assert log_of(tmp_path / "out")[0]["held_out_loss"] > 1


def test_the_benchmarks_own_step_trains(capsys):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 8}
    config = GptOssConfig(num_hidden_layers=2, num_local_experts=4, vocab_size=300, **sizes)
    step = bench._ours(config, Settings(), torch.Generator().manual_seed(0))
    ids = torch.arange(64)[None]
    first, *_, last = (step(bench.batch_of(ids), None) for _ in range(3))
    assert last < first
    assert main(["bench", "train", "--device=cpu"]) == 1
    assert "needs a GPU" in capsys.readouterr().err


def test_the_schedule():
    rates = [
        Settings(learning_rate=1, warmup=0.2, decay="linear").rate_at(n, 10) for n in range(1, 11)
    ]
    assert rates == pytest.approx([0.5, 1, *(n / 8 for n in range(8, 0, -1))])
    assert Settings(learning_rate=2, warmup=0).rate_at(6, 10) == pytest.approx(1)


@pytest.mark.parametrize(
    "where", ["cpu", *(pytest.param(w, marks=pytest.mark.gpu) for w in ("cuda", "cuda, cpu"))]
)
def test_cancelling_anywhere_and_resuming_gives_the_same_bits(run, tmp_path, where):
    devices = dict(zip(("device", "experts_device"), where.split(", "), strict=False))
    run("unbroken", **devices)
    # While reading the data, in a forward pass, in a backward pass, in the held-out loss, ...
    points = [(0, 9), (1, 1), (2, 4), (3, 5), (4, 0), (5, 3), (7, 11), (9, 2)]
    for steps, checks in points:
        result = run(resume=True, cancel=CancelAt(tmp_path / "out", steps, checks), **devices)
        assert steps <= len(result.log) <= steps + 1
    assert run(resume=True, **devices).finished
    assert_same_run(tmp_path / "out", tmp_path / "unbroken")


@pytest.mark.filterwarnings("error:the native model")
@pytest.mark.parametrize("family", ["gpt_oss", *FAMILIES])
def test_it_takes_the_fastest_plan_that_fits(run, small_gpt_oss, tmp_path, capsys, device, family):
    folder = tmp_path / "model"
    config = write_family(folder, family, vocab_size=260).config
    for file in (*small_gpt_oss.glob("tokenizer*"), *small_gpt_oss.glob("*.jinja")):
        shutil.copy(file, folder)
    options = {"model": folder, "device": device, "quantize": True, "max_length": 300, "steps": 2}
    run("roomy", **options)
    assert "keeps everything." in capsys.readouterr().err

    job = _memory.Job(
        _memory.Sizes.of(config, Settings.targets), Settings(**SETTINGS), 300, device, device
    )
    least = replace(job, plan=job.footprint().uniform(Keep.INPUT)).needs()[device]
    run("tight", **options, max_memory=least / 2**30)
    assert "keeps the layers' inputs." in capsys.readouterr().err
    assert_same_run(tmp_path / "tight", tmp_path / "roomy")


def test_plans_go_from_the_fastest_to_the_smallest():
    card = torch.device("cuda")
    sizes = _memory.Sizes.of(bench.config_of("gpt-oss-20b"), ["attention"])
    job = _memory.Job(sizes, Settings(targets=("attention",)), 32768, card, card)

    def within(gib):
        return str(job.planned({card: gib * 2**30, _memory.HOST: 2**40}).plan)

    assert within(140) == "everything"
    assert within(30).startswith("the layers' inputs, and the attention of ")
    assert "all of" in within(30)
    assert "all of" not in within(22)
    assert within(19).startswith("the layers' inputs on the host")
    assert within(1) == "the layers' inputs on the host"


def test_another_thread_can_cancel(run, tmp_path):
    cancel, results = threading.Event(), []
    worker = threading.Thread(target=lambda: results.append(run(steps=10**6, cancel=cancel)))
    worker.start()
    wait_for_steps(tmp_path / "out", 2, worker.is_alive)
    with pytest.raises(RuntimeError, match="another run is writing"):
        run(overwrite=True)
    cancel.set()
    worker.join()
    assert not results[0].finished
    assert log_of(tmp_path / "out") == results[0].log


def wait_for_steps(out, steps, is_alive):
    log = out / "log.jsonl"
    while not log.exists() or log.read_text().count("\n") < steps:
        assert is_alive()
        time.sleep(0.005)


def test_signals(small_gpt_oss, squares, unbroken, run, tmp_path):
    out = tmp_path / "out"
    command = [sys.executable, "-m", "mxfour", "finetune", small_gpt_oss, "--data", squares]
    command += ["--out", out, "--device=cpu", "--resume", *FLAGS]
    for steps, number, status in (
        (2, signal.SIGINT, 130),
        (4, signal.SIGTERM, -15),
        (6, signal.SIGHUP, -1),
        (9, 9, -9),
    ):
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            wait_for_steps(out, steps, lambda process=process: process.poll() is None)
            process.send_signal(number)
            said = process.communicate()[1]
        assert process.returncode == status, said
        assert number == 9 or f"Saved step {len(log_of(out))} of 12" in said
    run(resume=True)
    assert_same_run(out, unbroken)


@pytest.mark.parametrize("renames", range(7))
def test_dying_between_any_two_writes(run, unbroken, tmp_path, monkeypatch, renames):
    """Nothing changes the folder but a rename or a line of the log, so these are all its states."""
    allowed = iter(range(renames))
    rename = os.replace

    def replace(source, target):
        if next(allowed, None) is None:
            raise SystemExit
        rename(source, target)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):  # noqa: PT012
        patch.setattr(os, "replace", replace)
        run(save_every=4)
    (tmp_path / "out" / ".partial").mkdir(parents=True, exist_ok=True)
    (tmp_path / "out" / ".partial" / ADAPTER).write_text("half")
    if (log := tmp_path / "out" / "log.jsonl").exists():
        log.write_text(log.read_text() + '{"step": ')
    run(resume=True)
    assert_same_run(tmp_path / "out", unbroken)


def test_a_non_finite_loss_is_never_saved(run, unbroken, tmp_path, monkeypatch):
    calls, log_probs = iter(range(100)), _learner.log_probs
    with monkeypatch.context() as patch:
        patch.setattr(
            _learner,
            "log_probs",
            lambda *a: (
                log_probs(*a) * (torch.nan if torch.is_grad_enabled() and next(calls) == 7 else 1)
            ),
        )
        with pytest.raises(FloatingPointError, match="step 4 has a loss of nan"):
            run()
    assert len(log_of(tmp_path / "out")) == 3
    run(resume=True)
    assert_same_run(tmp_path / "out", unbroken)
    with pytest.raises(FloatingPointError):
        run("wild", learning_rate=1e39, save_every=1)
    assert all(t.isfinite().all() for t in load_file(tmp_path / "wild" / STATE).values())


def test_resuming_names_what_changed(run, scratch_gpt_oss, squares, tmp_path):
    run(steps=2, model=scratch_gpt_oss)
    before = (tmp_path / "out" / STATE).read_bytes()

    def resume(**options):
        return run(**{"steps": 2, "model": scratch_gpt_oss, "resume": True} | options)

    with pytest.raises(ValueError, match="--rank was 4 and is now 5; --seed was 0 and is now 1"):
        resume(rank=5, seed=1)
    other = tmp_path / "other.csv"
    other.write_text(squares.read_text().replace("is 4.", "is 5."))
    with pytest.raises(ValueError, match="data has changed"):
        resume(data=other)
    other.write_text("\ufeff" + squares.read_text().replace(",", ";"), newline="\r\n")
    edit_tensors(scratch_gpt_oss, lambda tensors: tensors["model.norm.weight"][3].add_(1))
    with pytest.raises(ValueError, match="the model has changed"):
        resume()
    assert (tmp_path / "out" / STATE).read_bytes() == before
    assert run(steps=2, data=other, resume=True, save_every=7).finished


def test_a_used_folder_and_other_formats_are_left_alone(run, tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    (out / "notes.txt").write_text("mine")
    for options in ({}, {"resume": True}):
        with pytest.raises(FileExistsError, match="--overwrite starts anew"):
            run(**options)
    run(steps=1, overwrite=True)
    assert (out / "notes.txt").read_text() == "mine"
    with pytest.raises(FileExistsError, match="--resume continues"):
        run(steps=1)

    with safe_open(out / STATE, "pt") as file:
        header = json.loads(file.metadata()["mxfour"])
    assert header["format_version"] == 2
    save_file({}, out / STATE, {"mxfour": json.dumps(header | {"format_version": 3})})
    with pytest.raises(ValueError, match="has format version 3"):
        run(steps=1, resume=True)
    (out / STATE).write_text("junk")
    with pytest.raises(ValueError, match="is damaged"):
        run(steps=1, resume=True)


def test_mistakes_stop_the_run_before_it_writes(run, tmp_path):
    with pytest.raises(MemoryError, match=r"needs about .* would fit with --max-length 512"):
        run(max_length=2048, max_memory=0.012)
    with pytest.raises(ValueError, match="--rank must be a whole number, from 1 to 128; got 0"):
        run(rank=0)
    for name in ("epochs", "accumulate"):
        with pytest.raises(ValueError, match=f"--{name} must be a whole number, from 1 to"):
            run(**{"steps": None, name: 10**8})
    with pytest.raises(ValueError, match="--learning-rate must be a number"):
        run(learning_rate=torch.nan)
    with pytest.raises(FileNotFoundError, match=r"absent\.csv is not a file"):
        run(data=tmp_path / "absent.csv")
    assert not (tmp_path / "out").exists()


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_an_overwritten_run_stays_until_a_step_is_trained(run, tmp_path, monkeypatch):
    run(steps=2)
    (tmp_path / "out" / ADAPTER).chmod(0o600)
    before, cancel = files_of(tmp_path / "out"), threading.Event()
    log_probs = _learner.log_probs
    with monkeypatch.context() as patch:
        patch.setattr(_learner, "log_probs", lambda *given: cancel.set() or log_probs(*given))
        assert not run(overwrite=True, seed=1, cancel=cancel).log
        patch.setattr(_learner, "log_probs", lambda *given: log_probs(*given) * torch.nan)
        with pytest.raises(FloatingPointError):
            run(overwrite=True, seed=1)
    assert files_of(tmp_path / "out") == before
    assert run(steps=3, overwrite=True, seed=1).log == log_of(tmp_path / "out")
    assert (tmp_path / "out" / ADAPTER).stat().st_mode & 0o777 == 0o600


def test_a_resume_takes_the_saved_settings(run, small_gpt_oss, squares, unbroken, tmp_path):
    run(cancel=CancelAt(tmp_path / "out", 3, 0))
    assert (
        main(
            [
                "finetune",
                str(small_gpt_oss),
                f"--data={squares}",
                f"--out={tmp_path}/out",
                "--device=cpu",
                "--resume",
            ]
        )
        == 0
    )
    assert_same_run(tmp_path / "out", unbroken)


def test_a_dry_run_needs_no_weights(scratch_gpt_oss, squares, capsys):
    for path in scratch_gpt_oss.glob("model*"):
        path.unlink()
    assert (
        main(["finetune", str(scratch_gpt_oss), f"--data={squares}", "--dry-run", "--holdout=0"])
        == 0
    )
    out, err = capsys.readouterr()
    assert (
        "line 3: 37 tokens, 9 trained\n<|start|>user<|message|>1 squared?<|end|>"
        "<|start|>assistant<|message|>⟦It is 1.<|end|>⟧" in out
    )
    assert re.search(r"33 to 64 +40 #", out)
    assert "40 records" in err
    assert "Memory: about" in err


def test_an_adapter_knows_its_base(unbroken, small_gpt_oss, scratch_gpt_oss, ckpt, out, tmp_path):
    ckpt("convert", small_gpt_oss, "--outfile", out, "--outtype=f32")
    ckpt("convert", small_gpt_oss, "--outfile", tmp_path / "unpacked", "--experts=bf16")
    for same in (out, tmp_path / "unpacked"):
        mxfour.load_adapter(mxfour.load(same, "cpu", quantize=True), unbroken)
        ckpt("merge", same, unbroken, "--outfile", tmp_path / "merged.gguf")
    edit_tensors(
        scratch_gpt_oss, lambda t: t["model.layers.1.mlp.experts.down_proj_scales"].add_(1)
    )
    other, words = (
        mxfour.load(scratch_gpt_oss, "cpu"),
        ["merge", scratch_gpt_oss, unbroken, "--outfile", out],
    )
    for load in (
        partial(mxfour.Engine(other, 64).load_adapter, "name"),
        partial(mxfour.load_adapter, other),
    ):
        with pytest.raises(ValueError, match="whose weights differ from this model's; --any-base"):
            load(unbroken)
        load(unbroken, any_base=True)
    assert "whose weights differ" in ckpt(*words, status=1)
    ckpt(*words, "--any-base")


def test_a_card_that_shares_the_hosts_memory_counts_it_once(monkeypatch):
    card, sizes = (
        torch.device("cuda"),
        _memory.Sizes.of(bench.config_of("gpt-oss-20b"), ["experts"]),
    )
    job = _memory.Job(sizes, Settings(targets=("experts",)), 4096, card, _memory.HOST)
    room = dict.fromkeys(job.needs(), max(job.needs().values()))
    assert job.fits(room)
    assert not replace(job, is_unified=True).fits(room)

    facts = {"mem_get_info": (1, 1), "memory_reserved": 7, "memory_allocated": 2}
    facts["get_device_properties"] = SimpleNamespace(is_integrated=1)
    for name, value in facts.items():
        monkeypatch.setattr(torch.cuda, name, lambda _, value=value: value)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=1000))
    assert _memory.free_bytes(card, 100) == 905
