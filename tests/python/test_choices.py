"""A served reply is the same however its tokens arrive."""

import random

import mxfour
import pytest
from mxfour.chat._replies import Reply
from mxfour.generation._engine import Handle
from mxfour.models._tokenizer import load_tokenizer
from mxfour.serve._choices import Choice, PlainText

WORDS = ["a", "ab", "ba", " ", "\n", "好", "é", "🙂"]


@pytest.fixture(scope="module")
def harmony(data):
    return load_tokenizer(data / "tiny-gpt-oss/hf")


def read(tokenizer, reader, tokens, stops, draw, longest):
    end = tokenizer.eos_token_id
    handle = Handle(mxfour.Request([1], len(tokens), stop_tokens=[end]))
    added = set(tokenizer.get_added_vocab().values())
    choice, deltas = Choice(0, handle, reader, stops, len(tokens), added, in_runs=True), []
    while not choice.finish:
        handle.completion.tokens = tokens[: choice.count + draw.randint(1, longest)]
        deltas.append(choice.advance())
    texts = ["".join(delta.text(kind) for delta in deltas) for kind in ("reasoning", "content")]
    calls = [call for delta in deltas for call in delta.calls]
    return *texts, calls, choice.finish, choice.count, choice.reasoning_count


def test_a_chat(harmony):
    draw = random.Random(0)
    for _ in range(100):
        thought, said = ("".join(draw.choices(WORDS, k=12)) for _ in range(2))
        thinking = f"<|channel|>analysis<|message|>{thought}<|end|>"
        header = draw.choice(["<|channel|>final", "<|channel|>commentary to=functions.f json"])
        tokens = harmony(
            f"{thinking}<|start|>assistant{header}<|message|>{said}<|return|>"
        ).input_ids
        cut = draw.choice([len(tokens), draw.randint(1, len(tokens))])
        single, *others = (
            read(harmony, Reply(harmony), tokens[:cut], [], draw, most) for most in (1, 5, 200)
        )
        assert others == [single] * 2
        if cut == len(tokens):
            is_final = header.endswith("final")
            assert single[:2] == (thought, said * is_final)
            finish = "stop" if is_final else "tool_calls"
            assert single[3:] == (finish, cut, len(harmony(thinking).input_ids))


def test_stop_strings(harmony):
    draw = random.Random(0)
    for _ in range(500):
        said, *stops = ("".join(draw.choices(WORDS, k=k)) for k in (20, 2, 3))
        tokens = harmony(said).input_ids
        single, other = (
            read(harmony, PlainText(harmony, [1]), tokens, stops, draw, most) for most in (1, 9)
        )
        assert single == other
        starts = (harmony.decode(tokens[:count]) for count in range(len(tokens) + 1))
        first = next((text for text in starts if any(stop in text for stop in stops)), said)
        expected = min((first.partition(stop)[0] for stop in stops), key=len)
        assert (single[1], single[3]) == (expected, "length" if expected == said else "stop")
