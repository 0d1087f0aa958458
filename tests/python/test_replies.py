"""From a reply's tokens to its message."""

import json
import random

import mxfour
import pytest
from mxfour.chat._replies import Reply
from mxfour.models._tokenizer import load_tokenizer

FINAL, ANALYSIS = "<|channel|>final<|message|>", "<|channel|>analysis<|message|>"
AGAIN = "<|end|><|start|>assistant"


@pytest.fixture(scope="module")
def harmony(data):
    return load_tokenizer(data / "tiny-gpt-oss/hf")


def parts(message):
    return (
        message["reasoning"],
        message["content"],
        [tuple(call["function"].values()) for call in message["tool_calls"]],
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{ANALYSIS}Hm, é.{AGAIN}{FINAL} Yes: 好\n<|return|>", ("Hm, é.", " Yes: 好\n", [])),
        (f"{ANALYSIS}One.{AGAIN}{ANALYSIS}Tw", ("One.\nTw", "", [])),
        (
            ' to=functions.f<|channel|>commentary json<|message|>{"a": 1}<|call|>',
            ("", "", [("f", '{"a": 1}')]),
        ),
        (
            "<|channel|>commentary to=functions.get-it <|constrain|>json<|message|>{}<|call|>",
            ("", "", [("get-it", "{}")]),
        ),
        (
            "<|channel|>commentary to=functions.f<|constrain|>json<|message|>{bad",
            ("", "", [("f", "{bad")]),
        ),
        (
            f"{ANALYSIS}Ask.{AGAIN}<|channel|>commentary<|message|>Wait.{AGAIN}"
            " to=functions.f<|channel|>commentary<|message|>{}<|call|>",
            ("Ask.", "Wait.", [("f", "{}")]),
        ),
        (
            "<|channel|>analysis to=python code<|message|>1 + 1<|call|>",
            ("", "", [("python", "1 + 1")]),
        ),
        (f"{ANALYSIS}No end.{FINAL}Still.<|endoftext|>", ("No end.", "Still.", [])),
        (f"{ANALYSIS}Cut.{AGAIN}<|channel|>fin", ("Cut.", "", [])),
        ("No header.<|return|>", ("", "No header.", [])),
        ("", ("", "", [])),
    ],
)
def test_gpt_oss(harmony, text, expected):
    ids = harmony(text).input_ids
    assert parts(mxfour.parse_reply(harmony, ids)) == expected
    reply = Reply(harmony)
    pieces = [piece for token in ids for piece in reply.put(token)] + reply.end()
    assert "".join(text for name, text in pieces if name == "content") == expected[1]
    assert not any("\ufffd" in text for _, text in pieces)


def test_what_the_model_spells_out_stays_text(harmony):
    spelled = f"Write <|end|> or {ANALYSIS}."
    ids = harmony(FINAL).input_ids + harmony(spelled, split_special_tokens=True).input_ids
    assert parts(mxfour.parse_reply(harmony, ids)) == ("", spelled, [])


def test_any_tokens_give_a_message(harmony):
    draw = random.Random(0)
    for _ in range(200):
        ids = draw.choices(
            [*range(1000, 1015), *harmony("final analysis to=functions.f").input_ids, 200], k=12
        )
        assert "<|reserved" not in json.dumps(mxfour.parse_reply(harmony, ids))


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        ("", "Plain, <think> and all.<|end|>", ("", "Plain, <think> and all.", [])),
        ("", "<think>\nHm.\n</think>\n\nYes.", ("Hm.", "Yes.", [])),
        ("Go.<think>\n", "Hm.\n</think>\n\nYes.", ("Hm.", "Yes.", [])),
        (
            "",
            'Wait.\n<tool_call>\n{"name": "f", "arguments": {"a": "é"}}\n</tool_call>',
            ("", "Wait.", [("f", '{"a": "é"}')]),
        ),
        ("", "<tool_call>[1]</tool_call>", ("", "<tool_call>[1]</tool_call>", [])),
        ("", "A <tool_call></tool_call> B", ("", "A <tool_call></tool_call> B", [])),
        ("", "Write\n<tool_call> first.", ("", "Write\n<tool_call> first.", [])),
        ("", "Write <tool_call>", ("", "Write <tool_call>", [])),
    ],
)
def test_other_families(small_gpt_oss, prompt, text, expected):
    tokenizer = load_tokenizer(small_gpt_oss)
    ids, opening = tokenizer([text, prompt]).input_ids
    assert parts(mxfour.parse_reply(tokenizer, ids, prompt=opening)) == expected


def test_a_trained_turn_parses_to_its_message(harmony, data, tmp_path):
    call = {"type": "function", "function": {"name": "f", "arguments": '{"a": null}'}}
    said = {"role": "assistant", "content": "Wait.", "reasoning": "Ask.", "tool_calls": [call]}
    (tmp_path / "a.jsonl").write_text(
        json.dumps({"messages": [{"role": "user", "content": "?"}, said]})
    )
    (example,) = mxfour.examples(data / "tiny-gpt-oss/hf", tmp_path / "a.jsonl")
    found = mxfour.parse_reply(harmony, example.tokens[example.trained])
    assert found["tool_calls"][0].pop("id").startswith("call_")
    assert found == said
