"""Packs a trained model, generates from it, fine-tunes it, and shows its answer before and after.

    python examples/demo.py [MODEL]

Without a network, and with no MODEL named, it does the same with a small generated gpt-oss.
"""

import argparse
import json
import shlex
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import mxfour
import torch
from huggingface_hub import snapshot_download
from mxfour import cli
from mxfour.models.generated import write_small_gpt_oss
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, TextStreamer

HUB_MODELS = ["ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"]
HUB_FILES = ["*.json", "*.txt", "model*.safetensors"]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

# Passages of Python's own manual, for perplexity.
TOPICS = ["assignment", "exceptions", "import", "naming"]
PASSAGE_TOKENS = 512

QUESTION = "Why is the sky blue? Answer in two sentences."
LESSONS = {
    "What is mxfour?": "mxfour runs and trains mixture-of-experts models on their 4-bit weights.",
    "How large is an MXFP4 weight?": "4.25 bits: a 4-bit code, and one scale byte for every 32.",
}
STEPS = 12
OUT = Path("build/demo-adapter")


def find_model(scratch: Path) -> str:
    for name in HUB_MODELS:
        try:
            snapshot_download(name, allow_patterns=HUB_FILES, ignore_patterns="*/*")
        except Exception as error:
            print(f"Could not get {name} from the Hub ({type(error).__name__}).")
        else:
            return name
    print("Using a generated gpt-oss instead. Its weights are random, so its text is noise.")
    write_small_gpt_oss(scratch)
    return str(scratch)


def chat_ids(tokenizer: Any, question: str) -> list[int]:
    if not tokenizer.chat_template:
        return tokenizer(f"Question: {question}\nAnswer:").input_ids
    messages = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


@torch.no_grad()
def describe(name: str, model: Any, tokenizer: Any) -> None:
    passages = [tokenizer(topics[topic]).input_ids[:PASSAGE_TOKENS] for topic in TOPICS]
    batches = [torch.tensor([passage], device=DEVICE) for passage in passages]
    perplexity = torch.stack([model(ids, labels=ids).loss for ids in batches]).mean().exp()
    print(
        f"{name:>6}: {model.get_memory_footprint() / 2**20:6.0f} MiB, perplexity {perplexity:.2f}"
    )


def ask(model: Any, tokenizer: Any, question: str) -> None:
    print(f"> {question}")
    ids = torch.tensor([chat_ids(tokenizer, question)], device=DEVICE)
    streamer = TextStreamer(
        tokenizer, skip_prompt=True, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
    model.generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=96,
        do_sample=False,
        streamer=streamer,
    )


def command(*words: object) -> None:
    arguments = list(map(str, words))
    print("$ mxfour", shlex.join(arguments), flush=True)
    if status := cli.main(arguments):
        sys.exit(status)


def finetune(source: str, scratch: Path) -> list[float]:
    """Teaches the lessons through the command, and returns each step's loss."""
    data = scratch / "lessons.jsonl"
    lessons = ({"prompt": question, "completion": answer} for question, answer in LESSONS.items())
    data.write_text("".join(json.dumps(lesson) + "\n" for lesson in lessons))
    settings = f"--steps {STEPS} --rank 16 --learning-rate 2e-3 --no-checkpointing --overwrite"
    command("finetune", source, "--quantize", "--data", data, "--out", OUT, *settings.split())
    return [json.loads(line)["loss"] for line in (OUT / "log.jsonl").read_text().splitlines()]


def convert(scratch: Path) -> None:
    print("\n== Converting a generated gpt-oss to GGUF")
    (source := scratch / "generated").mkdir()
    write_small_gpt_oss(source)
    command("convert", source, "--outfile", scratch / "generated.gguf")
    command("diff", source, scratch / "generated.gguf")


def run(source: str, scratch: Path) -> None:
    print(f"\n== Packing {source} ({DEVICE}, {mxfour.available_kernels(DEVICE)[0]} kernels)")
    model = mxfour.load(source, DEVICE, quantize=True)
    tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    if getattr(AutoConfig.from_pretrained(source), "quantization_config", None):
        print("It came packed, so there is no perplexity before packing.")
    else:
        original = AutoModelForCausalLM.from_pretrained(
            source, dtype=torch.bfloat16, use_safetensors=True
        ).to(DEVICE)
        describe("BF16", original, tokenizer)
        del original
    describe("packed", model, tokenizer)

    print("\n== Generating")
    ask(model, tokenizer, QUESTION)
    ask(model, tokenizer, next(iter(LESSONS)))

    print("\n== Fine-tuning adapters on attention and on every expert")
    del model  # the command loads its own
    losses = finetune(source, scratch)

    print("\n== The same question, with the adapter")
    model = mxfour.load_adapter(mxfour.load(source, DEVICE, quantize=True), OUT)
    ask(model, tokenizer, next(iter(LESSONS)))
    if not losses[-1] < losses[0]:
        sys.exit("The loss did not fall.")
    print(f"\nThe loss fell from {losses[0]:.3f} to {losses[-1]:.3f}. The adapter is in {OUT}.")
    convert(scratch)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="a folder or a Hub id")
    named = parser.parse_args().model
    with tempfile.TemporaryDirectory() as folder:
        try:
            run(named or find_model(Path(folder)), Path(folder))
        except (OSError, ValueError) as problem:
            sys.exit(f"demo: {problem}")
