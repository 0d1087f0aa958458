"""`mxfour draft capture`, `train` and `eval`."""

import json
import os
import shutil
import signal

import mxfour
import pytest
import torch
from checkpoints import edit_tensors, tensors_of
from drafters import write_drafter
from mxfour.cli import main
from mxfour.drafting import _capture, _learner
from mxfour.drafting._store import Header, Store, Text, Writer
from mxfour.generated import random_normal
from mxfour.models._taps import Tapper
from mxfour.models._view import View
from support import same_bits, seeded

SMALL = ["--layers", 1, "--block-size", 3, "--markov-rank", 32, "--anchors", 8, "--batch-size", 6]


@pytest.fixture
def draft(capsys):
    def run(command, model, *words, status=0):
        assert main(["draft", command, str(model), *map(str, words)]) == status
        return "".join(capsys.readouterr())

    return run


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    path = tmp_path_factory.mktemp("prompts") / "prompts.jsonl"
    path.write_text(
        "".join(json.dumps({"prompt": f"{i * 7919} and {i}"}) + "\n" for i in range(24))
    )
    return path


def capture_flags(prompts, out):
    return "--prompts", prompts, "--out", out, "--max-new-tokens", 24, "--temperature", 0


@pytest.fixture(scope="module")
def store(small_gpt_oss, prompts, tmp_path_factory):
    out = tmp_path_factory.mktemp("store")
    flags = *capture_flags(prompts, out), "--replies", 2, "--device", "cpu"
    assert main(["draft", "capture", str(small_gpt_oss), *map(str, flags)]) == 0
    return out


def log_of(folder):
    return [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]


def test_a_capture_holds_the_models_own_and_goes_on(
    draft, small_gpt_oss, prompts, store, tmp_path, monkeypatch
):
    whole, model = Store(store), mxfour.load(small_gpt_oss, "cpu")
    assert [text.prompt for text in whole.texts] == [*range(24)] * 2
    assert len({text.seed for text in whole.texts}) == 48
    text = whole.texts[30]
    request = mxfour.Request(text.tokens[: text.prompt_length], 24, 0, seed=text.seed)
    (done,) = mxfour.Engine(model, 256).generate([request])
    assert text.tokens[text.prompt_length :] == done.tokens
    assert all(map(same_bits, whole.states([30]), Tapper(View(model), [1, 2])([text.tokens])))

    monkeypatch.setattr(_capture, "_PART_TOKENS", 500)
    flags = *capture_flags(prompts, tmp_path), "--replies", 2, "--device", "cpu"
    draft("capture", small_gpt_oss, *flags)
    for part in Store(tmp_path).parts[2:]:  # as a kill leaves it
        part.unlink()
    kept = len(Store(tmp_path).texts)
    assert f"{48 - kept} of 48 replies to go" in draft("capture", small_gpt_oss, *flags)
    assert Store(tmp_path).texts == whole.texts
    assert all(map(same_bits, Store(tmp_path).states(range(48)), whole.states(range(48))))

    assert "begun with other seed" in draft("capture", small_gpt_oss, *flags, "--seed", 1, status=1)
    other = capture_flags(prompts, prompts.parent)
    assert "is not a store" in draft("capture", small_gpt_oss, *other, status=1)


def test_a_damaged_store_is_named(store, tmp_path):
    folder = shutil.copytree(store, tmp_path / "store")
    part, header = folder / "part-000000.safetensors", folder / "store.json"
    part.write_bytes(part.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"part-000000\.safetensors is damaged"):
        Store(folder)
    part.rename(folder / "part-000001.safetensors")
    with pytest.raises(ValueError, match=r"part-000000\.safetensors is missing"):
        Store(folder)
    header.write_text(header.read_text().replace('"format_version": 1', '"format_version": 2'))
    with pytest.raises(ValueError, match="format version 2, and this mxfour reads 1"):
        Store(folder)


@pytest.mark.parametrize("kind", ["dspark", "dflash"])
def test_training_raises_what_the_engine_accepts(
    device, draft, scratch_gpt_oss, prompts, tmp_path, kind
):
    """With so large an embedding, a token all but decides the next."""
    edit_tensors(scratch_gpt_oss, lambda tensors: tensors["model.embed_tokens.weight"].mul_(50))
    here, store, new, tuned = ("--device", device), *(tmp_path / each for each in "abc")
    draft("capture", scratch_gpt_oss, *capture_flags(prompts, store), "--no-states", *here)
    train = "train", scratch_gpt_oss, "--store", store, "--holdout", 0.2, *here
    said = draft(
        *train, "--out", new, *SMALL, "--kind", kind, "--steps", 100, "--learning-rate", 0.01
    )
    log = log_of(new)
    best = max(
        (entry for entry in log if "tokens_a_round" in entry), key=lambda e: e["tokens_a_round"]
    )
    assert best["tokens_a_round"] > log[0]["tokens_a_round_before"] + 0.5
    assert f"{best['tokens_a_round']:.3f} at step {best['step']}, whose drafter" in said
    assert (new / "loss.png").read_bytes().startswith(b"\x89PNG")

    # The adapter begins as the checkpoint that was kept, and at this rate stays that.
    said = draft(*train, "--out", tuned, "--drafter", new, "--steps", 1, "--learning-rate", 0)
    assert log_of(tuned)[0]["tokens_a_round_before"] == pytest.approx(
        best["tokens_a_round"], abs=0.06
    )
    assert "No step beat the drafter that the run began with" in said

    figures = []
    for drafter in (new, tuned, "ngram"):
        flags = "--prompts", prompts, "--max-new-tokens", 24, "--temperature", 0, "--timed", 2
        json_flags = "--json", tmp_path / "figures.json"
        said = draft("eval", scratch_gpt_oss, "--drafter", drafter, *flags, *json_flags, *here)
        figures.append(json.loads((tmp_path / "figures.json").read_text()))
        assert f"{figures[-1]['tokens_a_round']:.3f} tokens a round" in said
        assert figures[-1]["tokens_per_second"] > 0
    replies = sum(len(text.tokens) - text.prompt_length - 1 for text in Store(store).texts)
    assert all(round(own["rounds"] * own["tokens_a_round"]) == replies for own in figures)
    assert figures[0]["rounds"] == figures[1]["rounds"] < replies / 1.5
    assert len(figures[0]["accepted_by_position"]) == 3 - (kind == "dflash")
    assert main(["generate", str(scratch_gpt_oss), "--prompt", "a", "--drafter", str(tuned)]) == 0


def test_a_stopped_run_resumes_to_the_same_bits(
    device, draft, small_gpt_oss, store, tmp_path, monkeypatch
):
    train = "train", small_gpt_oss, "--store", store, "--device", device
    flags = *SMALL, "--steps", 10, "--learning-rate", 0.01
    draft(*train, "--out", tmp_path / "whole", *flags)
    step, count = _learner.Learner.step, iter(range(100))

    def interrupted(*given):
        if next(count) == 3:
            os.kill(os.getpid(), signal.SIGINT)
        return step(*given)

    monkeypatch.setattr(_learner.Learner, "step", interrupted)
    out = "--out", tmp_path / "parts"
    assert "Stopped after step 4 of 10" in draft(*train, *out, *flags, status=130)
    assert "--resume continues" in draft(*train, *out, status=1)
    assert "--seed was 0 and is now 1" in draft(*train, *out, "--resume", "--seed", 1, status=1)
    draft(*train, *out, "--resume")
    whole, parts = (tmp_path / name for name in ("whole", "parts"))
    assert [e["loss"] for e in log_of(whole)] == [e["loss"] for e in log_of(parts)]
    assert (whole / "model.safetensors").read_bytes() == (parts / "model.safetensors").read_bytes()


def test_lora_for_v41_on_given_states(device, draft, tmp_path):
    """Its target cannot be loaded, so the store comes from elsewhere."""
    base, out, writer = tmp_path / "v41", tmp_path / "out", Writer(tmp_path / "store")
    write_drafter(base, "v4.1")
    texts = [Text([20 + i] * 5 + [1, 2, 3] * 10, i, 5, i) for i in range(6)]
    head = tensors_of(base)["head.weight"]
    hidden = 12 * head[[token for text in texts for token in [*text.tokens[1:], 1]]]
    taps = random_normal((len(hidden), 512), seeded())
    with writer.locked():
        writer.begin(Header("", "", len(texts), [1, 3], 0.0, 0, 1.0, 30, 0))
        writer.add(texts, (taps, hidden))
    flags = "--steps", 60, "--learning-rate", 0.015, "--rank", 4, "--anchors", 6, "--device", device
    draft("train", base, "--drafter", base, "--store", writer.path, "--out", out, *flags)
    states = taps[:8].view(8, 2, 256)
    assert mxfour.load_drafter(out, device=device).draft(states, 1).tokens == [2, 3, 1, 2, 3]
    assert mxfour.load_drafter(base, device=device).draft(states, 1).tokens[:2] != [2, 3]
    base.rename(tmp_path / "elsewhere")
    with pytest.raises(FileNotFoundError, match="is an adapter, and the drafter that its"):
        mxfour.load_drafter(out)


def test_mistakes_are_named(draft, scratch_gpt_oss, store, tmp_path):
    write_drafter(given := tmp_path / "given", "dflash", 264, 128, 2)
    train = "train", scratch_gpt_oss, "--store", store, "--out", tmp_path / "out"
    for message, words in {
        "--layers is for a new drafter": ("--drafter", given, "--layers", 2),
        "--rank is for the adapter": ("--rank", 2),
        "--kind must be dspark or dflash": ("--kind", "eagle"),
        "--block-size must be a whole number, from 2 to 15": ("--block-size", 99),
    }.items():
        assert message in draft(*train, *words, status=1)
    over_itself = "--out", given, "--drafter", given, "--overwrite"
    assert "holds the drafter to start from" in draft(*train[:4], *over_itself, status=1)
    edit_tensors(scratch_gpt_oss, lambda tensors: tensors["lm_head.weight"].mul_(torch.tensor(2)))
    assert "has the states of another model" in draft(*train, status=1)
    assert not (tmp_path / "out").exists()
