"""Each page's Python snippets and commands run, in order, and the chart shows its data."""

import io
import json
import os
import re
import runpy
import shlex
import subprocess
import sysconfig
from pathlib import Path
from xml.etree import ElementTree

import mxfour
import pytest
import torch
from mxfour import cli
from mxfour._hub import locate
from safetensors.torch import load_file

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chat = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]}
    lines = json.dumps(chat) + "\n"
    Path("chats.jsonl").write_text(2 * lines)
    Path("questions.jsonl").write_text(lines + lines.replace("Hi", "Hu"))


def run(page, model):
    """`model` stands in for every one on the Hub."""
    text = re.sub(r'"[\w-]+/[\w.-]+"', repr(str(model)), (ROOT / page).read_text())
    names = {}
    for snippet in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(snippet if torch.cuda.is_available() else snippet.replace('"cuda"', '"cpu"'), names)
    return names


CHECKS = {
    "docs/ops.md": lambda n: (
        n["y"].shape == (5, 96) and n["adapted"].down.b.grad.any() and n["x"].grad.any()
    ),
    "docs/data.md": lambda n: n["first"].where == "chats.jsonl, line 1" and len(n["rest"]) == 1,
    "docs/models.md": lambda n: n["model"].config.model_type == "gpt_oss",
    "docs/generating.md": lambda n: len(n["done"]) == 2 and n["ids"].shape[1] > 3,
    "docs/evaluating.md": lambda n: n["figures"]["model"]["tokens"] == 2,
    "docs/engine.md": lambda n: n["handle"].completion.cached_tokens == 96,
    "docs/parallel.md": lambda n: n["y"].shape == (5, 96),
    "docs/finetuning.md": lambda n: n["model"].peft_config["default"].r == 8,
    "docs/preferences.md": lambda n: n["trainer"].state.global_step == 1 and n["found"].grad_fn,
    "README.md": lambda n: all(
        t.any() for t in load_file("adapter/adapter_model.safetensors").values()
    ),
}


@pytest.mark.parametrize("page", CHECKS)
def test_the_snippets(page, small_gpt_oss):
    assert CHECKS[page](run(page, small_gpt_oss))


def commands_of(page):
    """The words after each `mxfour` in its shell blocks, and whether torchrun starts that."""
    for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL):
        for before, line in re.findall(
            r"^(\S*\b|\S* |torchrun .*)mxfour ([^>\n]*)", block, re.MULTILINE
        ):
            yield shlex.split(line), before.startswith("torchrun")


@pytest.mark.parametrize(
    "page", [p for p in PAGES if any(commands_of(p)) and p != TUTORIAL], ids=lambda p: p.name
)
def test_the_commands(page, small_gpt_oss, monkeypatch):
    """Benchmarks, servers and jobs for eight GPUs are only parsed. Other tests run them."""
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    if page.name == "converting.md":
        mxfour.finetune(small_gpt_oss, "chats.jsonl", "adapter", rank=2)
    for words, is_parallel in commands_of(page):
        words = [str(small_gpt_oss) if word == "openai/gpt-oss-20b" else word for word in words]
        if is_parallel or words[0] in ("bench", "serve"):
            assert cli.make_parser().parse_args(words).run
        else:
            assert cli.main(words) == 0, words


@pytest.mark.usefixtures("llama_cpp")
def test_the_tutorial_ends_in_a_right_answer_from_llama_cpp():
    try:
        locate("HuggingFaceTB/SmolLM2-135M-Instruct")
    except FileNotFoundError:
        pytest.skip("needs the Hub")
    Path("examples").symlink_to(ROOT / "examples")
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    (block,) = re.findall(r"```sh\n(.*?)```", TUTORIAL.read_text(), re.DOTALL)
    if not (is_whole := os.environ.get("MXFOUR_TUTORIAL") == "whole"):  # which takes many minutes
        block = block.replace("dates 160", "dates 8\nsed -i 5,$d test.jsonl")
        block = block.replace("--out adapter", "--out adapter --steps 2")
        block = block.replace("--single-turn", "--single-turn --predict 4")
        block = re.sub(r"(--generate|generate adapter)", r"\1 --max-new-tokens 4", block)
    options = {"stdin": subprocess.DEVNULL, "env": os.environ | {"PATH": path}, "text": True}
    *_, judged, ours, _, theirs = (
        subprocess.check_output(shlex.split(line), **options) for line in block.splitlines()
    )
    before, after = map(float, re.search(r"match +(\S+)% +(\S+)%", judged).groups())
    assert before < 10
    if not is_whole:
        return
    assert after > 80
    assert "Stamp 9 March 1987" not in Path("train.jsonl").read_text()
    assert ours.strip() == "1987/03/09"
    assert "1987/03/09" in theirs


def test_no_page_is_left_out():
    assert {str(p.relative_to(ROOT)) for p in PAGES if "```python" in p.read_text()} == set(CHECKS)


def test_the_chart_shows_the_benchmarks_rows(tmp_path):
    figures = ROOT / "docs/figures"
    runpy.run_path(figures / "chart.py")["draw"](figures / "experts.json", tmp_path / "drawn.svg")
    gains = [
        row["timings"]["triton_kernels"]["microseconds"] / row["timings"]["mxfour"]["microseconds"]
        for row in json.loads((figures / "experts.json").read_text())["rows"]
        if "drafter" not in row["shape"]
    ]
    for chart in (figures / "experts.svg", tmp_path / "drawn.svg"):
        labels = " ".join(text.text for text in ElementTree.parse(chart).iterfind(".//{*}text"))
        assert " ".join(f"{gain:.1f}" for gain in gains) in labels
