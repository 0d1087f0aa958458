"""Any walk that a grammar's masks allow parses to a reply of the kind that was asked for."""

import json
import random

import jsonschema
import mxfour
import numpy as np
import pytest
from llguidance import hf
from mxfour.chat._dsml import MARK
from mxfour.models._tokenizer import load_tokenizer
from mxfour.serve._grammar import Allowed, Grammar

SCHEMA = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "size": {"$ref": "#/$defs/size"},
        "tags": {"type": "array", "items": {"enum": ["é", "<|end|>", 2]}, "maxItems": 2},
    },
    "required": ["text", "size"],
    "additionalProperties": False,
    "$defs": {"size": {"type": "integer", "minimum": 3, "maximum": 12}},
}
FUNCTIONS = [{"name": "first", "parameters": SCHEMA, "strict": True}, {"name": "get-it"}]
ADDED = {
    "harmony": [],
    "plain": [],
    "tags": ["<think>", "</think>", "<tool_call>", "</tool_call>"],
    "dsml": ["<think>", "</think>", MARK],
}
CASES = {
    "a schema": Allowed(schema=SCHEMA),
    "calls": Allowed(False, None, FUNCTIONS),
    "one call": Allowed(False, None, FUNCTIONS, several=False),
    "no call": Allowed(),
    "either": Allowed(True, None, FUNCTIONS),
}


@pytest.fixture(scope="module", params=ADDED)
def family(request, data, small_gpt_oss):
    is_harmony = request.param == "harmony"
    tokenizer = load_tokenizer(data / "tiny-gpt-oss/hf" if is_harmony else small_gpt_oss)
    tokenizer.add_tokens(ADDED[request.param])
    return request.param, tokenizer, hf.from_tokenizer(tokenizer)


def walk(draw, mask, tokenizer):
    """It likes to spell tags, and to end what it has begun."""
    wishes = [
        '"',
        "}",
        "]",
        "<tool_call>",
        "</think>",
        f"</{MARK}",
        f"<{MARK}tool_calls>",
        "<|end|>",
    ]
    wishes = [*tokenizer([*wishes, "<think>"]).input_ids, [tokenizer.eos_token_id]]
    tokens, wish = [], []
    while tokenizer.eos_token_id not in tokens:
        allowed = np.unpackbits(np.frombuffer(mask(tokens), np.uint8), bitorder="little")
        wish = wish or draw.choice([*wishes, [], [], []])
        is_granted = wish and allowed[wish[0]]
        tokens.append(wish[0] if is_granted else int(draw.choice(np.flatnonzero(allowed))))
        wish = wish[1:] if is_granted else []
    return tokens[:-1]


@pytest.mark.parametrize("ending", ["", "<think>\n"])
@pytest.mark.parametrize("case", CASES)
def test_random_walks(family, case, ending):
    (name, tokenizer, tokens), allowed, draw = family, CASES[case], random.Random(0)
    masks = Grammar(allowed, tokenizer.get_added_vocab(), ending).masks(tokens, 30)
    prompt = tokenizer(ending).input_ids
    replies = [
        mxfour.parse_reply(tokenizer, walk(draw, m, tokenizer), prompt=prompt) for m in masks
    ]
    for reply in replies:
        if allowed.schema:
            jsonschema.validate(json.loads(reply["content"]), SCHEMA)
        assert allowed.answer or (reply["tool_calls"] and not reply["content"])
        assert len(reply["tool_calls"]) <= (99 if allowed.several else 1) * bool(allowed.functions)
        for call in (each["function"] for each in reply["tool_calls"]):
            schema = {"first": SCHEMA, "get-it": {"const": {}}}[call["name"]]
            jsonschema.validate(json.loads(call["arguments"]), schema)
    assert any(reply["tool_calls"] for reply in replies) == bool(allowed.functions)
    assert any(reply["content"] for reply in replies) == allowed.answer
    if name != "plain" or ending:
        assert any(reply["reasoning"] for reply in replies)
