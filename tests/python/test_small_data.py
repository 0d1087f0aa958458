"""A run on little data: its steps, its best adapter, its sources, and going on from it."""

import gzip
import json
import shutil
from collections import Counter

import datasets
import mxfour
import pytest
from checkpoints import edit_settings, edit_tensors, logits_of, with_random_adapter, write_family
from mxfour.cli import main
from mxfour.data import _tables
from mxfour.train import _learner
from mxfour.train._batches import Plan, weighted
from mxfour.train.settings import Settings
from safetensors.torch import load_file
from support import same_bits

ADAPTER = "adapter_model.safetensors"
RECORDS = [{"prompt": f"{n} squared?", "completion": f"It is {n * n}."} for n in range(40)]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.jsonl").write_text(LINES)


@pytest.fixture
def run(small_gpt_oss):
    def finetune(out, model=small_gpt_oss, data="a.jsonl", **options):
        usual = {"device": "cpu", "steps": 4, "max_length": 96, "holdout": 0.1}
        return mxfour.finetune(model, data, out, **usual | options).log

    return finetune


def tokens_of(model, data):
    return [example.tokens.tolist() for example in mxfour.examples(model, data)]


def are_equal(first, second):
    first, second = (load_file(f"{folder}/{ADAPTER}") for folder in (first, second))
    return first.keys() == second.keys() and all(first[n].equal(second[n]) for n in first)


@pytest.mark.parametrize(
    ("copies", "settings", "epochs", "steps"),
    [
        (1, {}, 5, (200, 200)),
        (4, {}, 2, (320, 320)),
        (25, {}, 1, (300, 500)),
        (25, {"accumulate": 8}, 3, (375, 375)),
        (1000, {}, 1, (770, 800)),
        (1, {"epochs": 2}, 2, (80, 80)),
        (4, {"min_steps": 0}, 1, (4, 4)),
    ],
)
def test_little_data_gives_enough_steps(small_gpt_oss, copies, settings, epochs, steps):
    examples = mxfour.examples(small_gpt_oss, RECORDS) * copies
    plan = Plan(examples, Settings(**settings), 2048, True)
    assert steps[0] <= plan.steps <= steps[1]
    seen = sum(batch.ids.numel() for batches in plan.after(0) for batch in batches)
    assert seen == epochs * sum(len(example.tokens) for example in examples)


def test_the_best_adapter_is_kept_beside_the_last(run, monkeypatch, capsys):
    losses = iter([5.0, 4.0, 3.0, 3.0, 3.5])
    monkeypatch.setattr(_learner.Learner, "evaluate", lambda *_: next(losses))
    steady = {"decay": "none", "warmup": 0, "rank": 2}
    log = run("out", **steady)
    assert (log[0]["held_out_loss_before"], log[-1]["held_out_loss"]) == (5, 3.5)
    said = capsys.readouterr().err
    assert "5.0000 before training, 3.0000 at step 2, 3.5000 at the last step" in said
    assert "of step 2, is in out/best" in said
    assert "hardly" not in said

    monkeypatch.setattr(_learner.Learner, "evaluate", lambda *_: 5.0)
    run("two", steps=2, **steady)
    assert "hardly fallen" in capsys.readouterr().err
    assert are_equal("out/best", "two")
    assert not are_equal("out", "two")
    run("out", overwrite=True, holdout=0, rank=2)
    with pytest.raises(FileNotFoundError):
        mxfour.load("out/best")


@pytest.mark.parametrize("as_model", [False, True])
def test_a_run_goes_on_from_an_adapter(run, tmp_path, as_model):
    first = run("first", rank=4, expert_rank=2, learning_rate=5e-3)
    before = (tmp_path / "first" / ADAPTER).read_bytes()
    start = {"model": "first"} if as_model else {"adapter": "first"}
    second = run("second", **start)
    assert second[0]["held_out_loss_before"] == first[-1]["held_out_loss"]
    assert (tmp_path / "first" / ADAPTER).read_bytes() == before
    assert not are_equal("first", "second")
    assert run("second", resume=True, **start) == second
    shutil.rmtree("first")
    assert mxfour.load("second", "cpu").peft_config["default"].rank_pattern["q_proj"] == 4


def test_what_cannot_go_on_is_refused(run, scratch_gpt_oss):
    run("first", rank=2)
    with pytest.raises(ValueError, match="--rank is the adapter's own"):
        run("second", adapter="first", rank=8)
    for adapter in ("first", "first/best"):
        with pytest.raises(ValueError, match="give a new folder"):
            run("first", adapter=adapter, overwrite=True)
    run("second", adapter="first")
    with pytest.raises(ValueError, match="--adapter"):
        run("second", resume=True)
    edit_tensors(scratch_gpt_oss, lambda all: all["model.norm.weight"].mul_(2))
    with pytest.raises(ValueError, match="--any-base"):
        run("third", scratch_gpt_oss, adapter="first")
    assert run("third", scratch_gpt_oss, adapter="first", any_base=True)


def test_an_adapters_template_is_trained_with_and_handed_on(run, small_gpt_oss, tmp_path):
    run("first", rank=2)
    template = (small_gpt_oss / "chat_template.jinja").read_text()
    (tmp_path / "first/chat_template.jinja").write_text("Own. " + template)
    run("second", "first")
    for folder in ("second", "second/best"):
        assert (tmp_path / folder / "chat_template.jinja").read_text() == "Own. " + template
    assert len(tokens_of("second", RECORDS)[0]) == 5 + len(tokens_of(small_gpt_oss, RECORDS)[0])


def test_an_adapters_folder_serves_as_the_model(small_gpt_oss, tmp_path, capsys):
    write_family(tmp_path / "llama", "llama", vocab_size=300)
    for path in [*small_gpt_oss.glob("tokenizer*"), small_gpt_oss / "chat_template.jinja"]:
        shutil.copy(path, "llama")
    trained = with_random_adapter(mxfour.load("llama", "cpu", quantize=True))
    trained.save_pretrained("lora")
    assert same_bits(logits_of(mxfour.load("lora", "cpu")), logits_of(trained))
    for words in (
        "generate lora --prompt Hi --max-new-tokens 2",
        "generate llama --adapter lora --prompt Hi --max-new-tokens 2",
        "eval lora --data a.jsonl",
        "finetune lora --data a.jsonl --dry-run",
        "merge lora --outfile merged",
    ):
        assert main(words.split()) == 0, capsys.readouterr().err
    edit_settings(tmp_path / "lora", base_model_name_or_path="gone")
    assert main(["generate", "lora", "--prompt", "Hi"]) == 1
    assert "lora is an adapter, and its model is missing: gone" in capsys.readouterr().err


def test_sources_of_every_kind_give_the_same(small_gpt_oss, tmp_path):
    (tmp_path / "parts/more").mkdir(parents=True)
    table = "".join(f"{r['prompt']}\t{r['completion']}\n" for r in RECORDS[25:])
    (tmp_path / "parts/1.jsonl").write_text("".join(LINES.splitlines(True)[:25]))
    (tmp_path / "parts/more/2.tsv.gz").write_bytes(
        gzip.compress(f"prompt\tcompletion\n{table}".encode())
    )
    for other in ("README.md", ".DS_Store"):
        (tmp_path / "parts" / other).write_text("No data.")
    expected, data_set = tokens_of(small_gpt_oss, "a.jsonl"), datasets.Dataset.from_list(RECORDS)
    for data in (
        *(RECORDS, iter(RECORDS), data_set, data_set.to_iterable_dataset(), "parts"),
        ["parts/1.jsonl", "parts/more/2.tsv.gz"],
        [RECORDS[:25], data_set.select(range(25, 40))],
    ):
        assert tokens_of(small_gpt_oss, data) == expected
    (tmp_path / "splits").mkdir()
    for name in ("train", "test"):
        shutil.copy("a.jsonl", f"splits/{name}.jsonl")
    assert tokens_of(small_gpt_oss, "splits") == expected


def test_bad_sources_are_named(small_gpt_oss, tmp_path, monkeypatch):
    (tmp_path / "empty").mkdir()
    (tmp_path / "cut.jsonl.gz").write_bytes(gzip.compress(LINES.encode())[:-20])
    (tmp_path / "large.txt.gz").write_bytes(gzip.compress(b"a" * 10**5))
    monkeypatch.setattr(_tables, "MAX_FILE_BYTES", 10**4)
    for data, message in (
        ("empty", "holds no data files"),
        ("cut.jsonl.gz", "cut.jsonl.gz cannot be unpacked"),
        ("large.txt.gz", "larger than the limit"),
        (["a.jsonl", "b.jsonl"], "b.jsonl is not a file"),
        ([*RECORDS[:2], {"prompt": "Alone"}], "record 3: the record has no completion"),
        (datasets.DatasetDict(train=datasets.Dataset.from_list(RECORDS)), "one split"),
        ([], "no example"),
    ):
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            mxfour.examples(small_gpt_oss, data)


def test_weights_repeat_and_sample_what_is_not_held_out(small_gpt_oss, capsys):
    sources = [[[f"{name}{n}"] for n in range(10)] for name in "ab"]
    counts = Counter(weighted(sources, [2.5, 0.3], 0))
    assert sorted(counts[f"a{n}"] for n in range(10)) == [2] * 5 + [3] * 5
    assert sorted(counts[f"b{n}"] for n in range(10)) == [0] * 7 + [1] * 3
    words = ["finetune", str(small_gpt_oss), "--dry-run", "--data", "a.jsonl", "a.jsonl"]
    assert main([*words, "--data-weights", "3", "3"]) == 0
    assert "on 228 examples, 2 times over; 4 held out" in capsys.readouterr().err
    for wrong in (["1"], ["1", "0"], ["1", "nan"]):
        assert main([*words, "--data-weights", *wrong]) == 1
        assert "--data-weights must be 2 numbers" in capsys.readouterr().err
