"""Teaches a model to answer sums rightly and briefly, by GRPO (`pip install mxfour[trl]`).

python examples/grpo.py HuggingFaceTB/SmolLM2-135M-Instruct OUT [STEPS]
"""

import random
import re
import sys

import mxfour
import torch
from datasets import Dataset
from mxfour.trl import GRPOTrainer
from transformers import AutoTokenizer
from trl import GRPOConfig

source, out, steps = [*sys.argv[1:], "40"][:3]
model = mxfour.add_lora(mxfour.load(source, quantize=True), rank=16)

pairs = [(a, b) for a in range(1, 20) for b in range(1, 20)]
random.Random(0).shuffle(pairs)
questions = [
    {"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "answer": str(a + b)}
    for a, b in pairs
]


def is_right(completions: list[list[dict]], answer: list[str], **_: object) -> list[float]:
    """By the reply's last number."""
    numbers = (re.findall(r"\d+", reply[0]["content"])[-1:] for reply in completions)
    return [float(last == [right]) for last, right in zip(numbers, answer, strict=True)]


def is_brief(completions: list[list[dict]], **_: object) -> list[float]:
    return [1 / max(1, len(reply[0]["content"].split())) for reply in completions]


arguments = GRPOConfig(
    out,
    max_steps=int(steps),
    learning_rate=3e-4,
    per_device_train_batch_size=32,
    num_generations=8,
    max_completion_length=16,
    temperature=0.7,
    gradient_checkpointing=False,
    logging_steps=1,
    use_cpu=not torch.cuda.is_available(),
)
GRPOTrainer(
    model,
    [is_right, is_brief],
    arguments,
    train_dataset=Dataset.from_list(questions),
    processing_class=AutoTokenizer.from_pretrained(source),
).train()
model.save_pretrained(out)
