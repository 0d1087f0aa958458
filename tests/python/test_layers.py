"""Dependencies point one way, and what is private to transformers and PEFT stays in one file."""

import ast
import re
from collections import namedtuple
from pathlib import Path

import pytest
import torch
from mxfour.models import _private
from peft import LoraConfig, get_peft_model
from peft.tuners.tuners_utils import BaseTuner
from transformers import AutoModelForCausalLM, GenerationConfig, Qwen3MoeConfig

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "python/mxfour"

# Each may use those after it.
PYTHON = """__main__ cli bench vllm serve trl lm_eval drafting train _loading generation chat data
    models generated reference nn ops _prepared _ranks kernels packed fp8 _native _ckpt _hub _memory
    _recipes _lora_limits _terminal"""
NATIVE = "bindings tools engine model convert io ops cuda cpu core format mxfour"


def nodes_of(path):
    return ast.walk(ast.parse(path.read_text()))


def python_imports():
    """Inside functions too. The package's own `__init__` loads its names on first use."""
    for path in sorted(set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}):
        for node in nodes_of(path):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for name in node.names:
                    top, *rest = f"{getattr(node, 'module', '')}.{name.name}".strip(".").split(".")
                    if top == "mxfour" and rest and not rest[0].startswith("__"):
                        yield path, path.relative_to(PACKAGE).parts[0].removesuffix(".py"), rest[0]


def native_includes():
    folders = [
        ROOT / "bindings",
        ROOT / "tools",
        ROOT / "include/mxfour",
        *(ROOT / "src").iterdir(),
    ]
    for folder in folders:
        for path in (each for each in folder.rglob("*") if each.is_file()):
            for used in re.findall(r'#include "(\w+)/', path.read_text()):
                yield path, folder.name, used


@pytest.mark.parametrize(
    ("order", "edges"), [(PYTHON, python_imports), (NATIVE, native_includes)], ids=["Python", "C++"]
)
def test_dependencies_point_down(order, edges):
    place, found = order.split().index, list(edges())
    assert len(found) > 400
    assert [(path.name, used) for path, own, used in found if place(used) < place(own)] == []


def test_no_other_file_touches_a_private_name_of_transformers_or_peft():
    nodes = {path: list(nodes_of(path)) for path in PACKAGE.rglob("*.py")}
    del nodes[Path(_private.__file__)]
    pytorchs = (
        *dir(torch.nn.Module()),
        *dir(torch),
        *dir(torch.Tensor),
        *dir(torch.nn.modules.module),
    )
    known = {*pytorchs, *dir(namedtuple("Any", "")), "_exit", "_schema"}
    known.add("_ddp_params_and_buffers_to_ignore")
    for node in (node for own in nodes.values() for node in own):
        match node:
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.Name(id=name):
                known.add(name)
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                known.add(name)
    strangers = {
        (path.name, node.attr)
        for path, own in nodes.items()
        for node in own
        if isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr)
        if node.attr not in known and path.name not in ("trl.py", "lm_eval.py")  # pinned extras
    }
    assert not strangers


def test_each_private_name_still_does_its_job(tmp_path, monkeypatch):
    sizes = {"hidden_size": 32, "moe_intermediate_size": 32, "num_experts": 8, "vocab_size": 8}
    config = Qwen3MoeConfig(**sizes, num_hidden_layers=1, num_attention_heads=4)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    assert _private.attention_of(model.config) == "eager"
    assert _private.NOT_A_SETTING in GenerationConfig.from_model_config(config).to_diff_dict()
    gate = _private.gate_of(model.model.layers[0].mlp.experts)
    assert gate(torch.tensor([[30.0, 2.0]])).item() == pytest.approx(60)

    class Lenient(type(model)):
        def __init__(self, config):
            super().__init__(config)
            _private.expect_unused(self, ["^spare$"])

    extras = {"spare": torch.ones(1), "stray": torch.ones(1)}
    model.save_pretrained(tmp_path, state_dict=model.state_dict() | extras)
    report = Lenient.from_pretrained(tmp_path, output_loading_info=True)[1]
    assert {"spare", "stray"} & set(report["unexpected_keys"]) == {"stray"}

    lora, merged = LoraConfig(target_modules=["q_proj"]), []
    assert not _private.saves_only_its_adapter(model)
    model.add_adapter(lora)
    assert _private.saves_only_its_adapter(model)
    adapted = get_peft_model(AutoModelForCausalLM.from_config(config), lora)
    monkeypatch.setattr(BaseTuner, "_check_merge_allowed", BaseTuner._check_merge_allowed)
    _private.before_merging(lambda own: merged.append(own is adapted.get_base_model()))
    adapted.merge_adapter()
    assert merged == [True]
