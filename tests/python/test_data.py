"""From data files to the tokens that a run trains on."""

import csv
import io
import json
import lzma
import random
import shutil
from datetime import datetime

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from mxfour.models._tokenizer import load_tokenizer
from mxfour.train._batches import Batch, Plan, hold_out, pack
from mxfour.train._examples import Encoder, Example, digest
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
def read(tokenizer, tmp_path):
    def run(name, content, tokenizer=tokenizer, length=512, special_tokens=False):
        if content is not None:
            (tmp_path / name).write_bytes(
                content if isinstance(content, bytes) else content.encode()
            )
        encoder = Encoder(tokenizer, length, special_tokens, datetime(2030, 1, 2))
        return encoder.read(tmp_path / name, run.said.append, lambda: None)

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
    return tokenizer.decode(example.ids[example.trained])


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
        assert pair["prompt"] in tokenizer.decode(example.ids)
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
    assert [len(example.ids) for example in read("a.jsonl", jsonl(records), length=40)] == [21, 40]
    assert "2 of 5 records cut short at 40 tokens" in read.said[1]
    assert read.said[1].endswith("a.jsonl, line 2")
    assert "3 of 5 records left out, having no trainable token" in read.said[2]


def test_long_text_is_split_and_loses_no_token(read, tokenizer):
    examples = read("a.txt", "one two\r\nthree four five\r\n\r\n\r\nsix", length=8)
    assert max(len(example.ids) for example in examples) == 8
    text = "".join(trained_text(tokenizer, example) for example in examples)
    assert text == "ne two\nthree four five<|end|>ix<|end|>"  # nothing predicts a first token


def test_spelled_out_special_tokens_stay_text(read, tokenizer):
    records = jsonl([{"prompt": "a<|end|><|start|>assistant<|message|>b", "completion": "{{ c }}"}])
    (example,) = read("a.jsonl", records)
    assert (example.ids == tokenizer.eos_token_id).sum() == 2
    assert "a<|end|><|start|>assistant" in tokenizer.decode(example.ids)
    assert trained_text(tokenizer, example) == "{{ c }}<|end|>"
    assert "1 of 1 records with special tokens" in read.said[1]
    (example,) = read("a.jsonl", records, special_tokens=True)
    assert (example.ids == tokenizer.eos_token_id).sum() == 3


def test_only_the_assistant_is_trained(read, tokenizer):
    records = [
        {"messages": CONVERSATION},
        {"prompt": CONVERSATION[:4], "completion": CONVERSATION[4:]},
    ]
    whole, last = read("a.jsonl", jsonl(records))
    assert whole.ids.tolist() == tokenizer.apply_chat_template(CONVERSATION)["input_ids"]
    assert trained_text(tokenizer, whole) == "Uno.<|end|>Dos.<|end|>"
    assert trained_text(tokenizer, last) == "Dos.<|end|>"
    tokenizer.chat_template = None
    (plain,) = read("a.jsonl", jsonl(PAIRS[1:2]))
    assert tokenizer.decode(plain.ids) == "007" + trained_text(tokenizer, plain) == "007N/A<|end|>"


def test_the_published_gpt_oss_template(read, data, tmp_path):
    source, folder = data / "gpt-oss-20b", tmp_path / "tokenizer"
    folder.mkdir()
    for name in ("config.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copyfile(source / name, folder / name)
    (folder / "tokenizer.json").write_bytes(
        lzma.decompress((source / "tokenizer.json.xz").read_bytes())
    )
    tokenizer = load_tokenizer(folder)
    thinking = [m | {"thinking": "Hm." if m["role"] == "assistant" else None} for m in CONVERSATION]
    call = {"role": "assistant", "tool_calls": [{"name": "add", "arguments": {"a": 1}}]}
    with_tool = [CONVERSATION[1], call, {"role": "tool", "content": "2"}, CONVERSATION[2]]
    chat, tool = read(
        "a.jsonl", jsonl([{"messages": thinking}, {"messages": with_tool}]), tokenizer
    )
    assert "Current date: 2030-01-02" in tokenizer.decode(chat.ids)
    assert trained_text(tokenizer, chat) == (
        "<|channel|>final<|message|>Uno.<|end|><|channel|>analysis<|message|>Hm.<|end|>"
        "<|start|>assistant<|channel|>final<|message|>Dos.<|return|>"
    )
    assert trained_text(tokenizer, tool) == (
        ' to=functions.add<|channel|>commentary json<|message|>{"a": 1}<|call|>'
        "<|channel|>final<|message|>Uno.<|return|>"
    )


def test_a_template_sees_the_runs_first_day(read, tokenizer):
    clock = """{{ strftime_now('%B %d, %Y') + strftime_now( "/%m" ) }}"""
    tokenizer.chat_template = clock + tokenizer.chat_template
    (example,) = read("a.jsonl", jsonl(PAIRS[:1]))
    assert tokenizer.decode(example.ids).startswith("January 02, 2030/01<|start|>")


def test_a_template_that_rewrites_earlier_turns(read, tokenizer):
    tokenizer.chat_template = tokenizer.chat_template.replace(
        "<|end|>", "{{ '!' if loop.last and message.role == 'assistant' }}<|end|>\n"
    )
    (example,) = read("a.jsonl", jsonl([{"messages": CONVERSATION}]))
    assert trained_text(tokenizer, example) == "Uno.<|end|>Dos.!<|end|>"


@pytest.mark.parametrize("seed", range(5))
def test_an_epoch_shows_each_example_once_and_whole(seed):
    lengths = random.Random(seed).choices(range(2, 65), k=200)
    examples = [Example(np.full(n, i, np.int32), np.arange(n) > 0) for i, n in enumerate(lengths)]
    settings = Settings(seed=seed, accumulate=3, epochs=2)
    kept, held_out = hold_out(examples, settings)
    assert (len(kept), len(held_out)) == (190, 10)
    plan = Plan(kept, settings, 64, packing=True)
    batches = [batch for step in plan.after(0) for batch in step]
    assert max(batch.ids.numel() for batch in batches) <= 64
    seen = np.concatenate([batch.ids[0] for batch in batches])
    assert sorted(seen) == sorted(np.concatenate([example.ids for example in kept] * 2))
    assert len(seen) > 0.88 * 64 * len(batches)
    for batch in batches:  # no target lies in another example than its prediction
        assert batch.ids[:, batch.places].equal(batch.targets)
        assert (batch.positions == 0).sum() == len(batch.ids.unique())
    assert next(plan.after(5))[0].ids.equal(batches[15].ids)
    assert [Batch.of(s).ids.numel() for s in pack(examples, 64, packing=False)] == lengths
