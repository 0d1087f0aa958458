"""100 steps on a trained model and real text, beside stock PEFT in FP32 on the decoded weights.

It takes ten minutes or more on two cores, so it runs only if MXFOUR_TRAINED_MODEL names a model,
such as HuggingFaceTB/SmolLM2-135M-Instruct.
"""

import json
import os
from pydoc_data.topics import topics

import mxfour
import pytest
import torch
from checkpoints import round_experts
from mxfour._hub import locate
from mxfour.train import _learner
from peft import PeftModel
from transformers import AutoModelForCausalLM

MODEL = os.environ.get("MXFOUR_TRAINED_MODEL")


@pytest.mark.skipif(not MODEL, reason="slow; set MXFOUR_TRAINED_MODEL")
def test_the_loss_curve_follows_stock_peft(tmp_path, monkeypatch):
    source = locate(MODEL)
    paragraphs = dict.fromkeys(
        " ".join(p.split()) for t in topics.values() for p in t.split("\n\n")
    )
    data = tmp_path / "manual.json"
    # Prose alone. On a document that opens with a table's border, SmolLM2 is so ill-conditioned
    # that transformers' own BF16 and FP32 losses differ by a tenth.
    prose = [p for p in paragraphs if 200 < len(p) < 800 and p[0].isupper() and "+-" not in p]
    data.write_text(json.dumps([{"text": p} for p in prose]))

    seen, step = [], _learner.Learner.step

    def recording(learner, number, batches, rate):
        if number == 1:
            learner.model.save_pretrained(tmp_path / "start")
        seen.append((*batches, rate))
        return step(learner, number, batches, rate)

    monkeypatch.setattr(_learner.Learner, "step", recording)
    settings = {"steps": 100, "rank": 8, "max_length": 256, "holdout": 0}
    log = mxfour.finetune(
        source, data, tmp_path / "out", device="cpu", quantize=True, checkpointing=False, **settings
    ).log

    stock = round_experts(AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32))
    stock = PeftModel.from_pretrained(
        stock, tmp_path / "start", is_trainable=True, torch_device="cpu"
    )
    trained = [parameter for parameter in stock.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, weight_decay=0, fused=True)
    losses = []
    for batch, rate in seen:
        documents = batch.ids[0].tensor_split((batch.positions[0] == 0).nonzero()[1:, 0])
        loss = sum(stock(ids[None], labels=ids[None]).loss * (len(ids) - 1) for ids in documents)
        (loss / len(batch.places)).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item() / len(batch.places))

    ours, theirs = torch.tensor([entry["loss"] for entry in log]), torch.tensor(losses)
    gaps = (ours / theirs - 1).abs()
    print(f"gap in a step's loss: mean {gaps.mean():.2%}, largest {gaps.max():.2%}")
    print(f"loss {theirs[:10].mean():.3f} to {theirs[-10:].mean():.3f}")
    assert theirs[-20:].mean() < theirs[:20].mean() - 0.15
    assert gaps.max() <= 0.01, gaps.topk(5)
