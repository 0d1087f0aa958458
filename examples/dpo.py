"""Teaches a model to prefer a right sum to one that is slightly off, by DPO.

python examples/dpo.py HuggingFaceTB/SmolLM2-135M-Instruct OUT [STEPS]
"""

import random
import sys

import mxfour
import torch
from datasets import Dataset
from mxfour.trl import DPOTrainer
from transformers import AutoTokenizer
from trl import DPOConfig

source, out, steps = [*sys.argv[1:], "40"][:3]
model = mxfour.add_lora(mxfour.load(source, quantize=True), rank=16)

draw = random.Random(0)
preferences = [
    {
        "prompt": [{"role": "user", "content": f"What is {a} + {b}?"}],
        "chosen": [{"role": "assistant", "content": f"It is {a + b}."}],
        "rejected": [{"role": "assistant", "content": f"It is {a + b + draw.choice([-2, 1, 3])}."}],
    }
    for a in range(1, 20)
    for b in range(1, 20)
]
arguments = DPOConfig(
    out,
    max_steps=int(steps),
    learning_rate=3e-4,
    per_device_train_batch_size=8,
    gradient_checkpointing=False,
    logging_steps=1,
    use_cpu=not torch.cuda.is_available(),
)
DPOTrainer(
    model,
    args=arguments,
    train_dataset=Dataset.from_list(preferences),
    processing_class=AutoTokenizer.from_pretrained(source),
).train()
model.save_pretrained(out)
