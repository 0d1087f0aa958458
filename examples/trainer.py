"""Trains adapters on attention and the experts with transformers' Trainer.

python examples/trainer.py MODEL OUT
"""

import sys
from pydoc_data.topics import topics

import mxfour
import torch
from transformers import AutoTokenizer, Trainer, TrainingArguments

source, out = sys.argv[1:]
model = mxfour.add_lora(mxfour.load(source, quantize=True), rank=16)

ids = AutoTokenizer.from_pretrained(source)(topics["exceptions"], return_tensors="pt").input_ids[0]
examples = [{"input_ids": row, "labels": row} for row in ids.unfold(0, 64, 64)]

arguments = TrainingArguments(
    out,
    max_steps=12,
    learning_rate=2e-3,
    per_device_train_batch_size=2,
    gradient_checkpointing=True,
    bf16=True,
    logging_steps=1,
    use_cpu=not torch.cuda.is_available(),
)
Trainer(model, arguments, train_dataset=examples).train()
model.save_pretrained(out)
