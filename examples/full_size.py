"""Tries a full-size gpt-oss on a GPU without downloading its weights.

    python examples/full_size.py FOLDER

FOLDER holds the published config.json, tokenizer and chat template. Random weights in the
published layout go to a temporary folder (13 GiB for gpt-oss-20b), so the text is noise, but
memory and speed are the real model's, routing aside.
"""

import argparse
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import mxfour
import torch
from mxfour.models.generated import write_gpt_oss_weights
from transformers import AutoTokenizer

NEW_TOKENS = 64
TRAINING_TOKENS = 1024


@contextmanager
def measured(name: str) -> Iterator[None]:
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    yield
    torch.cuda.synchronize()
    allocated, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    print(
        f"{name}: {time.perf_counter() - start:.2f} s, "
        f"peak {allocated / 2**30:.2f} GiB ({reserved / 2**30:.2f} reserved)"
    )


def run(folder: Path) -> None:
    write_gpt_oss_weights(folder, torch.Generator("cuda").manual_seed(0))
    with measured("load"):
        model = mxfour.load(folder, "cuda")

    tokenizer = AutoTokenizer.from_pretrained(folder)
    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    ).to("cuda")
    for _ in range(2):  # the first round includes one-off set-up
        with measured(f"generate {NEW_TOKENS} tokens"):
            output = model.generate(**prompt, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS)
    print(repr(tokenizer.decode(output[0, -8:])))

    model.gradient_checkpointing_enable()
    model = mxfour.add_lora(model, rank=32, expert_rank=8).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    ids = torch.randint(len(tokenizer), (1, TRAINING_TOKENS), device="cuda")
    for _ in range(3):
        with measured(f"LoRA step on {TRAINING_TOKENS} tokens"):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        print(f"loss {loss.item():.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    settings = parser.parse_args().folder
    with tempfile.TemporaryDirectory() as scratch:
        for file in (*settings.glob("*.json"), *settings.glob("*.jinja")):
            shutil.copyfile(file, Path(scratch, file.name))
        run(Path(scratch))
