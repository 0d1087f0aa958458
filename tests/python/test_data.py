"""From data files to the tokens that a run trains on."""

import csv
import io
import json
import random
import subprocess
import sys
from datetime import datetime

import datasets
import mxfour
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from checkpoints import edit_config
from mxfour.data._records import read_prompts
from mxfour.models._source import Source
from mxfour.models._tokenizer import load_tokenizer
from mxfour.train._batches import Batch, Plan, hold_out, pack
from mxfour.train._data import Data
from mxfour.train._examples import Example, digest
from mxfour.train.settings import Settings

PAIRS = [
    {"prompt": "Größe; in m, bitte?", "completion": 'Two "metres",\nor so'},
    {"prompt": "007", "completion": "N/A"},
    {"prompt": "2024-01-02", "completion": "=1.50"},
]
CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "One?"},
    {"role": "assistant", "content": "Uno."},
    {"role": "user", "content": "Two?"},
    {"role": "assistant", "content": "Dos."},
]


@pytest.fixture
def tokenizer(small_gpt_oss):
    return load_tokenizer(small_gpt_oss)


@pytest.fixture
def read(scratch_gpt_oss, tmp_path):
    def run(name, content, **settings):
        if content is not None:
            (tmp_path / name).write_bytes(
                content if isinstance(content, bytes) else content.encode()
            )
        source = Source("model", None, scratch_gpt_oss, None)
        found = Data(source, Settings(holdout=0, **settings), datetime(2030, 1, 2))
        found.read([tmp_path / name], None, run.said.append, lambda: None)
        return found.examples

    run.said = []
    return run


def jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def table(records, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, records[0], **{"lineterminator": "\n"} | dialect)
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


def trained_text(tokenizer, example):
    return tokenizer.decode(example.tokens[example.trained])


FORMS = {
    "bom.jsonl": "\ufeff" + jsonl(PAIRS),
    "crlf and blanks.jsonl": "\r\n" + jsonl(PAIRS).replace("\n", "\r\n \r\n"),
    "utf16.JSONL": jsonl(PAIRS).encode("utf-16"),
    "case.jsonl": jsonl(PAIRS)
    .replace('"prompt"', '"Prompt"')
    .replace('"completion"', '"COMPLETION "'),
    "array.json": json.dumps(PAIRS, indent=2),
    "lines.json": jsonl([pair | {"id": 3, "messages": None} for pair in PAIRS]),
    "plain.csv": table(PAIRS),
    "excel.csv": "\ufeff" + table(PAIRS, delimiter=";").replace("\n", "\r\n") + ";\r\n\r\n",
    "titled.csv": "sep=;\nMy data\n\n" + table(PAIRS, delimiter=";").replace("prompt", " PROMPT"),
    "spaced.csv": table(PAIRS, delimiter="|").replace("|", "| "),
    "tabs.tsv": table(PAIRS, delimiter="\t", quoting=csv.QUOTE_ALL).encode("utf-16"),
    "messages.csv": table(
        [
            {
                "messages": json.dumps(
                    [{"role": "User", "content": p}, {"role": "assistant", "content": c}]
                )
            }
            for p, c in map(dict.values, PAIRS)
        ]
    ),
}


@pytest.mark.parametrize("name", [*FORMS, "table.parquet"])
def test_every_form_gives_the_same_tokens(read, tokenizer, tmp_path, name):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(PAIRS), tmp_path / "table.parquet")
    examples = read(name, FORMS.get(name))
    assert digest(examples) == digest(read("clean.jsonl", jsonl(PAIRS)))
    for example, pair in zip(examples, PAIRS, strict=True):
        assert pair["prompt"] in tokenizer.decode(example.tokens)
        assert trained_text(tokenizer, example) == pair["completion"] + "<|end|>"


GOOD = '{"text": "a"}\n\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", GOOD + '{"text": "b"\n' + GOOD, "line 3: not valid JSON"),
        ("a.jsonl", GOOD + '{"text": 5}', "line 3: text must be text, got 5"),
        ("a.jsonl", GOOD + '{"question": "b"}', "line 3: expected messages, .* found question"),
        ("a.jsonl", GOOD + '{"prompt": "b"}', "line 3: the record has no completion"),
        ("a.jsonl", GOOD + '{"text": "a", "text": "b"}', "line 3: .*'text' appears twice"),
        ("a.jsonl", GOOD + '{"text": "\\ud83d"}', "line 3: text holds half of a UTF-16 pair"),
        ("a.jsonl", GOOD + '{"messages": [{"role": "bot"}]}', "line 3: message 1 .* got 'bot'"),
        ("a.jsonl", GOOD + '{"messages": [{"role": "user"}]}', "line 3: the content of message 1"),
        ("a.jsonl", GOOD + "[" * 100_000, "line 3: not valid JSON"),
        ("a.jsonl", GOOD.encode() + b'{"text": "\xe9"}', "line 3: this is not UTF-8"),
        ("a.json", '[\n{"text": "a"},\n"b"\n]', "line 3: a record must be an object, got str"),
        ("a.json", '[\n{"text": "a"},\n', "the file ends before its array does"),
        ("a.csv", 'prompt,completion\n"a\nb",c\nd,e,f\n', "line 4: 3 fields under 2 columns"),
        ("a.csv", 'text\na\n"b\nc\n', "line 3: not valid CSV"),
        ("a.csv", "question,answer\na,b\ntext,c\nd,e\n", "line 1: expected a header"),
        ("a.csv", "text\nmap\ntext\nkey\n", "line 3: this may be a second header"),
        ("a.tsv", 'prompt\tcompletion\na\t"5 pipe\nb\tc\nd\tof 7"\n', "line 2: a quote that opens"),
        ("a.txt", "\n \n", "has no example"),
        ("a.parquet", "text", "cannot be read as Parquet"),
        ("a.xlsx", "", "must end in"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_bad_record_is_named(read, name, content, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read(name, content)


def test_losses_are_counted_aloud(read):
    records = [
        {"prompt": "a", "completion": "b"},
        {"prompt": "a", "completion": "b" * 99},
        {"prompt": "a" * 99, "completion": "b"},
        {"messages": [{"role": "user", "content": "a"}]},
        {"prompt": "a", "completion": ""},
    ]
    assert [len(example.tokens) for example in read("a.jsonl", jsonl(records), max_length=40)] == [
        21,
        40,
    ]
    assert "2 of 5 records cut short at 40 tokens" in read.said[1]
    assert read.said[1].endswith("a.jsonl, line 2")
    assert "3 of 5 records left out, having no trainable token" in read.said[2]


def test_long_text_is_split_and_loses_no_token(read, tokenizer):
    examples = read("a.txt", "one two\r\nthree four five\r\n\r\n\r\nsix", max_length=8)
    assert max(len(example.tokens) for example in examples) == 8
    text = "".join(trained_text(tokenizer, example) for example in examples)
    assert text == "ne two\nthree four five<|end|>ix<|end|>"  # nothing predicts a first token


def test_spelled_out_special_tokens_stay_text(read, tokenizer):
    records = jsonl([{"prompt": "a<|end|><|start|>assistant<|message|>b", "completion": "{{ c }}"}])
    (example,) = read("a.jsonl", records)
    assert (example.tokens == tokenizer.eos_token_id).sum() == 2
    assert "a<|end|><|start|>assistant" in tokenizer.decode(example.tokens)
    assert trained_text(tokenizer, example) == "{{ c }}<|end|>"
    assert "1 of 1 records with special tokens" in read.said[1]
    (example,) = read("a.jsonl", records, special_tokens=True)
    assert (example.tokens == tokenizer.eos_token_id).sum() == 3


def test_only_the_assistant_is_trained(read, tokenizer, scratch_gpt_oss):
    records = [
        {"messages": CONVERSATION},
        {"prompt": CONVERSATION[:4], "completion": CONVERSATION[4:]},
    ]
    whole, last = read("a.jsonl", jsonl(records))
    assert whole.tokens.tolist() == tokenizer.apply_chat_template(CONVERSATION)["input_ids"]
    assert trained_text(tokenizer, whole) == "Uno.<|end|>Dos.<|end|>"
    assert trained_text(tokenizer, last) == "Dos.<|end|>"
    (scratch_gpt_oss / "chat_template.jinja").unlink()
    (plain,) = read("a.jsonl", jsonl(PAIRS[1:2]))
    assert (
        tokenizer.decode(plain.tokens) == "007" + trained_text(tokenizer, plain) == "007N/A<|end|>"
    )


def test_a_template_sees_the_runs_first_day(read, tokenizer, scratch_gpt_oss):
    clock = """{{ strftime_now('%B %d, %Y') + strftime_now( "/%m" ) }}"""
    (scratch_gpt_oss / "chat_template.jinja").write_text(clock + tokenizer.chat_template)
    (example,) = read("a.jsonl", jsonl(PAIRS[:1]))
    assert tokenizer.decode(example.tokens).startswith("January 02, 2030/01<|start|>")


def test_sharegpt_and_alpaca_are_conversations(read):
    names = {"system": "system", "user": "human", "assistant": "gpt"}
    shared = [{"from": names[m["role"]], "value": m["content"]} for m in CONVERSATION]
    alpaca = {
        "system": "Be brief.",
        "history": [["One?", "Uno."]],
        "instruction": "Two?",
        "input": "",
        "output": "Dos.",
    }
    forms = [
        {"conversations": shared},
        alpaca,
        {"system": "Be brief.", "messages": CONVERSATION[1:]},
    ]
    expected = digest(read("a.jsonl", jsonl([{"messages": CONVERSATION}])))
    assert [digest(read("a.jsonl", jsonl([form]))) for form in forms] == [expected] * 3
    filled = {"instruction": "Add.", "input": "1, 2", "output": "3", "text": "### Add.", "id": 7}
    assert digest(read("a.csv", table([filled]))) == digest(
        read("b.jsonl", jsonl([{"prompt": "Add.\n\n1, 2", "completion": "3"}]))
    )
    assert "1 of 1 records with columns that are not used (text, id)" in read.said[-2]


def test_an_escaped_line_end_is_the_users_text(read, tokenizer):
    (example,) = read(
        "a.jsonl", jsonl([{"prompt": "a", "completion": "b\r\nc\r"}]).replace("}\n", "}\r\n")
    )
    assert trained_text(tokenizer, example) == "b\r\nc\r<|end|>"


def test_a_text_that_has_its_end_token_gets_no_second(read, tokenizer, scratch_gpt_oss):
    tokenizer.bos_token, tokenizer.add_bos_token = "<|start|>", True
    tokenizer.save_pretrained(scratch_gpt_oss)
    plain, spelled = read(
        "a.jsonl", jsonl([{"text": "ab"}, {"text": "<|start|>ab<|end|>"}]), special_tokens=True
    )
    assert tokenizer.decode(plain.tokens) == "<|start|>ab<|end|>"
    assert digest([spelled]) == digest([plain])


def test_a_row_that_is_like_the_header(read, tokenizer):
    assert [
        tokenizer.decode(e.tokens[:-1]) for e in read("a.csv", 'text\nmap\nTEXT\n"text"\n')
    ] == ["map", "TEXT", "text"]
    assert len(read("joined.csv", table(PAIRS) + table(PAIRS))) == 6


@pytest.mark.parametrize(
    "content", ['prompt\na\n""\nb\n', "prompt\na\n\nb\n", "prompt,id\na,1\n,\nb,3\n"]
)
def test_an_empty_prompt_shifts_no_index(tmp_path, content):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(ValueError, match=r"line 3: expected .* an empty row"):
        read_prompts(tmp_path / "a.csv")
    (tmp_path / "a.csv").write_text("prompt\na\nb\n\n\n")
    assert len(read_prompts(tmp_path / "a.csv")) == 2


def test_a_prompt_leaves_out_the_answer_that_it_ends_in(tmp_path):
    records = [
        {"messages": CONVERSATION[3:]},
        {"prompt": "Two?", "completion": "Dos."},
        {"instruction": "Two?", "output": "Dos."},
        "Two?",
    ]
    (tmp_path / "a.jsonl").write_text(jsonl(records))
    assert [each.content.messages for each in read_prompts(tmp_path / "a.jsonl")] == [
        CONVERSATION[3:4]
    ] * 4


def test_a_data_set_goes_through_its_library(read, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "set").mkdir()
    for split, rows in (("train", PAIRS), ("test", PAIRS[:1])):
        pyarrow.parquet.write_table(
            pyarrow.Table.from_pylist(rows), tmp_path / "set" / f"{split}.parquet"
        )
    assert digest(read("set", None)) == digest(read("a.jsonl", jsonl(PAIRS)))
    for name in ("set:test", "set:default:test"):
        assert digest(read(name, None)) == digest(read("a.jsonl", jsonl(PAIRS[:1])))
    with pytest.raises(FileNotFoundError, match=r"set:dev is not a file, nor a data set .*dev"):
        read("set:dev", None)


def test_nothing_is_cut_unless_that_is_asked(read, scratch_gpt_oss):
    records = jsonl([{"prompt": "a", "completion": "b"}, {"prompt": "a" * 3000, "completion": "b"}])
    assert [int(example.trained.sum()) for example in read("a.jsonl", records)] == [2, 2]
    assert len(read("a.jsonl", records, max_length=2048)) == 1
    edit_config(scratch_gpt_oss, max_position_embeddings=2500)
    with pytest.raises(
        ValueError, match=r"line 2 has 3,020 tokens, .* context is 2,500; .* --max-length 2500"
    ):
        read("a.jsonl", records)


def test_examples_from_a_folder_a_gguf_or_a_model(small_gpt_oss, tokenizer, tmp_path, ckpt, out):
    (tmp_path / "a.jsonl").write_text(jsonl(PAIRS * 10))
    found = mxfour.examples(small_gpt_oss, tmp_path / "a.jsonl")
    assert [example.where for example in found] == [
        f"{tmp_path}/a.jsonl, line {n + 1}" for n in range(30)
    ]
    assert trained_text(tokenizer, found[1]) == "N/A<|end|>"
    ckpt("convert", small_gpt_oss, "--outfile", out)
    for model in (out, mxfour.load(small_gpt_oss, "cpu")):
        assert digest(mxfour.examples(model, tmp_path / "a.jsonl")) == digest(found)


def test_one_long_text_takes_no_more_memory_than_paragraphs(small_gpt_oss, tmp_path):
    words = random.Random(0).choices(["tide", "Größe", "7", "\n", "潮"], k=300_000)
    (tmp_path / "a.jsonl").write_text(jsonl([{"text": " ".join(words)}]))
    program = """if 1:
        import mxfour, resource, sys
        peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        open("small.txt", "w").write("a b"), mxfour.examples(sys.argv[1], "small.txt")
        before = peak()
        found = mxfour.examples(sys.argv[1], "a.jsonl")
        print(sum(example.trained.sum() for example in found), peak() - before)"""
    done = subprocess.run(
        [sys.executable, "-c", program, small_gpt_oss],
        cwd=tmp_path,
        capture_output=True,
        check=True,
    )
    trained, kibibytes = map(int, done.stdout.split())
    assert trained == len(" ".join(words).encode())
    assert kibibytes * 1024 < 50 * trained  # the tokenizer takes 250 for a text that it gets whole


def test_a_repeat_among_many_keys_is_found(read):
    keys = ", ".join(
        f'"k{n}": 1' for n in [*range(200_000), 199_999]
    )  # hours, if it were quadratic
    with pytest.raises(ValueError, match="'k199999' appears twice"):
        read("a.jsonl", f"{{{keys}}}")


@pytest.mark.parametrize("seed", range(5))
def test_an_epoch_shows_each_example_once_and_whole(seed):
    lengths = random.Random(seed).choices(range(2, 65), k=200)
    examples = [
        Example(np.full(n, i, np.int32), np.arange(n) > 0, "") for i, n in enumerate(lengths)
    ]
    settings = Settings(seed=seed, accumulate=3, epochs=2, min_steps=0)
    (groups,), held_out = hold_out([[[example] for example in examples]], settings)
    kept = [example for (example,) in groups]
    assert (len(kept), len(held_out)) == (190, 10)
    plan = Plan(kept, settings, 64, packing=True)
    batches = [batch for step in plan.after(0) for batch in step]
    assert max(batch.ids.numel() for batch in batches) <= 64
    seen = np.concatenate([batch.ids[0] for batch in batches])
    assert sorted(seen) == sorted(np.concatenate([example.tokens for example in kept] * 2))
    assert len(seen) > 0.88 * 64 * len(batches)
    for batch in batches:  # no target lies in another example than its prediction
        assert batch.ids[:, batch.places].equal(batch.targets)
        assert (batch.positions == 0).sum() == len(batch.ids.unique())
    assert next(plan.after(5))[0].ids.equal(batches[15].ids)
    assert [Batch.of(s).ids.numel() for s in pack(examples, 64, packing=False)] == lengths
