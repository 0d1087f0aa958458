"""Each page's Python snippets run, in order, as one program, and the chart shows its data."""

import json
import re
import runpy
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from safetensors.torch import load_file

ROOT = Path(__file__).parents[2]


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
    "docs/models.md": lambda n: n["model"].config.model_type == "gpt_oss",
    "docs/generating.md": lambda n: len(n["done"]) == 2 and n["ids"].shape[1] > 3,
    "docs/engine.md": lambda n: n["handle"].completion.cached_tokens == 96,
    "docs/parallel.md": lambda n: n["y"].shape == (5, 96),
    "docs/finetuning.md": lambda n: n["model"].peft_config["default"].r == 8,
    "README.md": lambda n: all(
        t.any() for t in load_file("adapter/adapter_model.safetensors").values()
    ),
}


@pytest.mark.parametrize("page", CHECKS)
def test_the_snippets(page, small_gpt_oss, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert CHECKS[page](run(page, small_gpt_oss))


def test_no_page_is_left_out():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    assert {str(p.relative_to(ROOT)) for p in pages if "```python" in p.read_text()} == set(CHECKS)


def test_the_chart_shows_the_benchmarks_rows(tmp_path):
    figures = ROOT / "docs/figures"
    runpy.run_path(figures / "chart.py")["draw"](figures / "experts.json", tmp_path / "drawn.svg")
    rows = json.loads((figures / "experts.json").read_text())["rows"]
    times = [row["timings"] for row in rows if "drafter" not in row["shape"]]
    gains = [t["triton_kernels"]["microseconds"] / t["mxfour"]["microseconds"] for t in times]
    for chart in (figures / "experts.svg", tmp_path / "drawn.svg"):
        labels = " ".join(text.text for text in ElementTree.parse(chart).iterfind(".//{*}text"))
        assert " ".join(f"{gain:.1f}" for gain in gains) in labels
