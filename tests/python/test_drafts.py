"""A drafter changes no bit."""

from dataclasses import replace

import mxfour
import pytest
from checkpoints import edit_config, prompt, with_random_adapter, write_family
from deepseek import write_small_v4
from mxfour import Engine, Request
from mxfour.cli import main

pytestmark = pytest.mark.filterwarnings("error:the native model")

KINDS = [
    {"temperature": 0},
    {},
    {"top_k": 2, "top_log_probs": 3, "tempered_log_probs": True},
    {"top_p": 0.6, "prompt_log_probs": True},
    {"stop_tokens": [6], "min_new_tokens": 9},
    {"frequency_penalty": 0.02, "presence_penalty": 0.5, "repetition_penalty": 1.1},
    {"mask": lambda tokens: [5, 6 + len(tokens) % 2]},
]


def repetitive(count):
    """Random weights repeat nothing of themselves, so a bias makes most guesses hold."""
    common = {"stop_tokens": [], "logit_bias": {5: 12.0, 6: 9.0, 7: 9.0}}
    return [
        Request(prompt(20 + 13 * i, i % 2), 50 + i, seed=i, **common | KINDS[i % len(KINDS)])
        for i in range(count)
    ]


@pytest.mark.parametrize("family", ["gpt_oss", "mixtral", "llama"])
def test_the_same_bits_with_and_without(device, family, small_gpt_oss, tmp_path):
    if family != "gpt_oss":
        write_family(tmp_path, family, **({"sliding_window": 40} if family == "mixtral" else {}))
    folder = small_gpt_oss if family == "gpt_oss" else tmp_path
    model = with_random_adapter(mxfour.load(folder, device, quantize=True))
    requests = repetitive(14)
    expected = Engine(model, 8192).generate(requests)
    assert not any(done.drafted for done in expected)
    for sizes in ({"cache_tokens": 8192, "sequences": 1}, {"cache_tokens": 288}):  # which preempts
        engine = Engine(model, drafter="ngram", **sizes)
        found = engine.generate(requests)
        assert found == expected
        assert 100 < sum(done.accepted for done in found) < sum(done.drafted for done in found) - 20
        assert not any(done.drafted for done in found[6::7])  # a mask is for one token

        # The pages that guesses have passed through serve as prefixes.
        longer = replace(requests[1], token_ids=requests[1].token_ids + expected[1].tokens)
        again = [engine.generate([each])[0] for each in (requests[1], longer)]
        assert again[1].cached_tokens == 64
        assert again[1] == Engine(model, 256).generate([longer])[0]


def test_guesses_that_fail_are_soon_left_unchecked(small_gpt_oss):
    engine = Engine(mxfour.load(small_gpt_oss, "cpu"), 1024, "ngram")
    (done,) = engine.generate([Request(prompt(400), 400, 5.0, seed=0, stop_tokens=[])])
    assert done.drafted < 20


def test_from_generate_and_the_command(small_gpt_oss, capsys):
    model = mxfour.load(small_gpt_oss, "cpu")
    plain, drafted, again = (
        mxfour.generate(model, [[1, 2] * 4], 200, temperature=0, stop_tokens=[], drafter=each)[0]
        for each in (None, "ngram", None)
    )
    assert plain == drafted
    assert drafted.drafted > again.drafted == 0
    words = ["generate", str(small_gpt_oss), "--prompt", "aaaa", "--max-new-tokens", "40"]
    outputs = []
    for more in ([], ["--drafter", "ngram"]):
        assert main([*words, *more]) == 0
        outputs.append(capsys.readouterr())
    assert outputs[0].out == outputs[1].out
    assert "guesses held" in outputs[1].err


@pytest.mark.parametrize("qdq", [True, False])
def test_rejected_tokens_leave_no_trace_in_the_compressors(device, tmp_path, qdq):
    """Drafts cross the ends of pages and of both ratios' groups, while the indexer chooses."""
    write_small_v4(tmp_path)
    edit_config(tmp_path, index_topk=20)
    model = mxfour.load(tmp_path, device, qdq=qdq)
    requests = [replace(each, token_ids=prompt(85 + 9 * each.seed)) for each in repetitive(4)]
    expected = Engine(model, 1024).generate(requests)
    for cache_tokens in (1024, 416):  # which preempts
        engine = Engine(model, cache_tokens, "ngram", draft_tokens=7)
        found = engine.generate(requests)
        assert found == expected
        assert 50 < sum(done.accepted for done in found) < sum(done.drafted for done in found) - 50
    longer = replace(requests[1], token_ids=requests[1].token_ids + expected[1].tokens)
    again = [engine.generate([each])[0] for each in (requests[1], longer)][1]
    assert again.cached_tokens == 128
    assert again == Engine(model, 256).generate([longer])[0]
