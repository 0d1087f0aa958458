"""`mxfour eval`, `mxfour.ask` and the backend for lm-eval."""

import copy
import json
import math
import subprocess
import sys
from pathlib import Path

import mxfour
import pytest
import torch
from checkpoints import round_experts, write_family
from mxfour.cli import main
from mxfour.generation._answers import Answerer
from peft import PeftModel
from serving import Server
from transformers import AutoTokenizer

RECORDS = [
    {"id": f"00{n}", "prompt": f"{word}?", "completion": f"{word.upper()}!"}
    for n, word in enumerate(["one", "two", "six", "ten"])
]


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_lines(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return name


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, small_gpt_oss):
    """An adapter that knows the records by heart, and transformers' own model without it."""
    folder, tokenizer = (
        tmp_path_factory.mktemp("tuned"),
        AutoTokenizer.from_pretrained(small_gpt_oss),
    )
    tokenizer.eos_token = "<|end|>"
    ids = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    stock = round_experts(write_family(folder / "model", "llama", initializer_range=0.15, **ids))
    tokenizer.save_pretrained(folder / "model")
    settings = {"steps": 60, "max_length": 128, "learning_rate": 1e-2, "quantize": True}
    mxfour.finetune(folder / "model", RECORDS, folder / "adapter", device="cpu", **settings)
    return folder / "adapter", stock


@torch.no_grad()
def stock_figures(model, examples):
    losses, right = [], []
    for example in examples:
        ids, trained = torch.tensor(example.tokens).long(), torch.tensor(example.trained[1:])
        logits, targets = model(ids[None]).logits[0, :-1][trained], ids[1:][trained]
        losses += torch.nn.functional.cross_entropy(logits, targets, reduction="none").tolist()
        right += (logits.argmax(1) == targets).tolist()
    return len(losses), sum(losses) / len(losses), sum(right) / len(right)


def test_the_figures_before_and_after_are_transformers(tuned, device, capsys):
    adapter, stock = tuned
    data = write_lines("a.jsonl", [*RECORDS[:3], RECORDS[3] | {"completion": "TEA!"}])
    words = ["eval", str(adapter), "--data", data, "--device", device.type, "--generate"]
    assert main([*words, "--json", "a.json", "--max-new-tokens", "9"]) == 0
    found, examples = json.loads(Path("a.json").read_text()), mxfour.examples(adapter, data)
    adapted = PeftModel.from_pretrained(copy.deepcopy(stock), adapter)
    for own, model in ((found["model"], stock), (found["adapter"], adapted)):
        tokens, loss, accuracy = stock_figures(model, examples)
        assert (own["tokens"], own["token_accuracy"]) == (tokens, accuracy)
        assert own["loss"] == pytest.approx(loss, rel=2e-2)
        assert own["perplexity"] == pytest.approx(math.exp(own["loss"]))
    assert [own["answers_matched"] for own in found.values()] == [0, 0.75]
    assert "0.0%       75.0%" in capsys.readouterr().out
    (other,) = map(json.loads, Path("differences.jsonl").read_text().splitlines())
    assert (other["where"], other["id"]) == ("a.jsonl, line 4", "003")
    assert (other["expected"]["content"], other["found"]["content"]) == ("TEA!", "TEN!")

    assert main([*words, "--max-new-tokens", "2"]) == 0
    assert len(Path("differences.jsonl").read_text().splitlines()) == 1
    assert len(Path("differences-2.jsonl").read_text().splitlines()) == 4
    assert main([*words, "--json", data]) == 1


def test_reasoning_in_an_answers_text_is_not_compared(tuned):
    data = [RECORDS[0] | {"completion": "<think>Louder.</think>\n\nONE!"}]
    assert mxfour.evaluate(tuned[0], data, generate=True)["adapter"]["answers_matched"] == 1


def test_calls_match_by_their_values(scratch_gpt_oss, monkeypatch):
    template = scratch_gpt_oss / "chat_template.jinja"
    shown = "{{ message.content }}{{ message.tool_calls | tojson if message.tool_calls }}"
    template.write_text(template.read_text().replace("{{ message.content }}", shown))

    def calling(arguments):
        calls = [{"function": {"name": "add", "arguments": arguments}}]
        return {"role": "assistant", "content": "", "tool_calls": calls}

    written = ['{"b": 2.0,"a":1}', '{"a": true, "b": 2}', '{"a": "1", "b": 2}', '{"a": 1, "b": 2']
    replies = [(calling(text), mxfour.Completion()) for text in written]
    monkeypatch.setattr(Answerer, "replies", lambda *_: replies)
    data = 4 * [{"messages": [{"role": "user", "content": "1+2"}, calling({"a": 1, "b": 2})]}]
    own = mxfour.evaluate(scratch_gpt_oss, data, generate=True)["model"]
    assert own["tool_calls_matched"] == 0.25
    assert [each["where"] for each in own["differences"]] == ["record 2", "record 3", "record 4"]


def test_ask_answers_as_the_command_does(tuned, capsys):
    model = mxfour.load(tuned[0])
    assert mxfour.ask(model, "two?")["content"] == "TWO!"
    assert mxfour.ask(model, [{"role": "user", "content": "six?"}], stop="X")["content"] == "SI"
    mixed = ["one?", [{"role": "user", "content": "two?"}], RECORDS[2]]
    assert [reply["content"] for reply in mxfour.ask(model, mixed)] == ["ONE!", "TWO!", "SIX!"]

    flags = ["--system=Hm", "--temperature=2", "--seed=3", "--max-new-tokens=9"]
    assert (
        main(["generate", str(tuned[0]), "--prompts", write_lines("a.jsonl", RECORDS), *flags]) == 0
    )
    lines = list(map(json.loads, capsys.readouterr().out.splitlines()))
    replies = mxfour.ask(model, RECORDS, 9, system="Hm", temperature=2, seed=3)
    assert [line["answer"] for line in lines] == [reply["content"] for reply in replies]
    assert [line["id"] for line in lines] == ["000", "001", "002", "003"]


@pytest.fixture
def tasks():
    """A folder with one of each of lm-eval's kinds of request."""
    turn = "<|start|>user<|message|>{}<|end|><|start|>assistant<|message|>"
    rows = [{"q": turn.format(r["prompt"]), "a": r["completion"][:3]} for r in RECORDS]
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {"test": write_lines("rows.jsonl", rows)},
            "cache_dir": ".",
        },
        "test_split": "test",
        "doc_to_text": "q",
        "doc_to_target": "a",
        "target_delimiter": "",
    }
    kinds = {
        "multiple_choice": {"doc_to_choice": ["ONE", "TWO", "SIX", "TEN"]},
        "loglikelihood_rolling": {"doc_to_target": "{{q}}{{a}}{{q}}"},
        "generate_until": {"generation_kwargs": {"until": ["X", "!"], "max_gen_toks": 8}},
    }
    Path("tasks").mkdir()
    for kind, own in kinds.items():
        settings = common | own | {"task": f"own_{kind}", "output_type": kind}
        Path(f"tasks/{kind}.yaml").write_text(json.dumps(settings))
    return [f"own_{kind}" for kind in kinds]


def test_lm_eval_gives_what_its_own_backend_does(tuned, tasks, device):
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager
    from mxfour.lm_eval import Model

    adapter, stock = tuned
    adapted = PeftModel.from_pretrained(copy.deepcopy(stock), adapter)
    theirs = HFLM(adapted, tokenizer=str(adapter.with_name("model")), max_length=32)
    manager = TaskManager(include_path="tasks", include_defaults=False)
    found, expected = (
        lm_eval.simple_evaluate(each, tasks=tasks, task_manager=manager, bootstrap_iters=0)[
            "samples"
        ]
        for each in (Model(str(adapter), device=device.type, max_length=32), theirs)
    )
    choices, rolling, generated = (
        [[sample["filtered_resps"] for sample in each[task]] for each in (found, expected)]
        for task in tasks
    )
    assert generated[0] == generated[1] == [["ONE"], ["TWO"], ["SI"], ["TEN"]]
    for ours, stocks in (choices, rolling):
        torch.testing.assert_close(torch.tensor(ours), torch.tensor(stocks), rtol=3e-2, atol=0.05)


def test_lm_eval_gives_the_same_through_the_server(tuned, tasks):
    import lm_eval
    from lm_eval.models.openai_completions import LocalCompletionsAPI
    from lm_eval.tasks import TaskManager
    from mxfour.lm_eval import Model

    adapter, manager = str(tuned[0]), TaskManager(include_path="tasks", include_defaults=False)
    with Server(adapter) as server:
        remote = LocalCompletionsAPI(
            f"{server.url}/v1/completions",
            "huggingface",
            model=adapter,
            tokenizer=str(tuned[0].with_name("model")),
            batch_size=4,
        )
        found, expected = (
            lm_eval.simple_evaluate(each, tasks=tasks[::2], task_manager=manager, bootstrap_iters=0)
            for each in (remote, Model(adapter, device="cpu"))
        )
    choices, generated = (
        [
            [sample["filtered_resps"] for sample in each["samples"][task]]
            for each in (found, expected)
        ]
        for task in tasks[::2]
    )
    assert generated[0] == generated[1] == [["ONE"], ["TWO"], ["SI"], ["TEN"]]
    torch.testing.assert_close(*map(torch.tensor, choices), rtol=1e-5, atol=1e-5)


def test_lm_evals_command_line_knows_the_backend(tuned, tasks):
    words = [sys.executable, "-m", "mxfour.lm_eval", "--model", "mxfour", "--include_path", "tasks"]
    words += ["--model_args", f"pretrained={tuned[0]}", "--tasks", tasks[0], "--output_path", "out"]
    subprocess.run(words, check=True, capture_output=True)
    (path,) = Path("out").rglob("results*.json")
    assert json.loads(path.read_text())["results"][tasks[0]]["acc,none"] == 1
