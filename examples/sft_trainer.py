"""Trains adapters on attention and the experts with TRL's SFTTrainer (`pip install mxfour[trl]`).

python examples/sft_trainer.py MODEL OUT
"""

import sys

import mxfour
import torch
from datasets import Dataset
from mxfour.trl import SFTTrainer
from transformers import AutoTokenizer
from trl import SFTConfig

source, out = sys.argv[1:]
model = mxfour.add_lora(mxfour.load(source, quantize=True), rank=16)

conversations = [
    [
        {"role": "user", "content": f"What is {n} squared?"},
        {"role": "assistant", "content": f"{n} squared is {n * n}."},
    ]
    for n in range(40)
]
arguments = SFTConfig(
    out,
    max_steps=12,
    learning_rate=1e-3,
    per_device_train_batch_size=2,
    logging_steps=1,
    use_cpu=not torch.cuda.is_available(),
)
SFTTrainer(
    model,
    arguments,
    train_dataset=Dataset.from_dict({"messages": conversations}),
    processing_class=AutoTokenizer.from_pretrained(source),
).train()
model.save_pretrained(out)
