"""Packs a trained model, generates from it, and trains a LoRA adapter through its packed experts.

    python examples/demo.py [MODEL]

Without a network, and with no MODEL named, it does the same with a small generated gpt-oss.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import mxfour
import torch
from huggingface_hub import snapshot_download
from mxfour.models.generated import write_small_gpt_oss
from peft import LoraConfig, get_peft_model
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


def train(model: Any, tokenizer: Any) -> list[float]:
    """Teaches the lessons, with the loss on the answers alone, and returns each step's."""
    examples = []
    for question, answer in LESSONS.items():
        prompt = chat_ids(tokenizer, question)
        reply = [*tokenizer(answer, add_special_tokens=False).input_ids, tokenizer.eos_token_id]
        examples.append(
            torch.tensor([[prompt + reply], [[-100] * len(prompt) + reply]], device=DEVICE)
        )

    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    losses = []
    for step in range(1, STEPS + 1):
        start, total = time.perf_counter(), 0.0
        for ids, labels in examples:
            loss = model(input_ids=ids, labels=labels).loss / len(examples)
            loss.backward()
            total += loss.item()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(total)
        print(f"step {step:2}  loss {total:.3f}  {time.perf_counter() - start:.1f} s")
    return losses


def run(source: str) -> None:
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

    print("\n== Training a LoRA adapter on attention")
    torch.manual_seed(0)
    model = get_peft_model(
        model,
        LoraConfig(r=16, lora_alpha=32, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"]),
    )
    losses = train(model, tokenizer)
    ask(model, tokenizer, next(iter(LESSONS)))
    if not losses[-1] < losses[0]:
        sys.exit("The loss did not fall.")
    print(f"\nThe loss fell from {losses[0]:.3f} to {losses[-1]:.3f}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="a folder or a Hub id")
    named = parser.parse_args().model
    with tempfile.TemporaryDirectory() as folder:
        try:
            run(named or find_model(Path(folder)))
        except (OSError, ValueError) as problem:
            sys.exit(f"demo: {problem}")
