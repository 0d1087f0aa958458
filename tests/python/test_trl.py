"""TRL's trainers on the native model, against TRL's own head."""

import json
import runpy
import sys
from pathlib import Path

import mxfour
import pytest
import torch
from checkpoints import with_random_adapter
from datasets import Dataset
from mxfour.models._lora import prepare_for_training
from mxfour.trl import DPOTrainer, GRPOTrainer, SFTTrainer
from peft import LoraConfig
from support import relative_error, same_bits
from transformers import AutoTokenizer, Trainer, TrainingArguments
from trl import DPOConfig, GRPOConfig, SFTConfig
from trl.trainer.utils import add_fused_lm_head

pytestmark = pytest.mark.filterwarnings("error:the native")

QUESTIONS = [f"What is {n} and {n}?" + " Be brief." * (n % 3) for n in range(8)]
FIELDS = ("log_probs", "entropy", "mean_logits", "log_sum_sq_probs", "is_top1")


@pytest.fixture
def given(small_gpt_oss, tmp_path, device, monkeypatch):
    """(a model, the tokenizer, the settings that every config needs)"""
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    settings = {"output_dir": tmp_path, "use_cpu": device.type == "cpu", "logging_steps": 1}
    settings |= {"save_strategy": "no", "learning_rate": 3e-3, "per_device_train_batch_size": 4}
    return (
        mxfour.load(small_gpt_oss, device),
        AutoTokenizer.from_pretrained(small_gpt_oss),
        settings,
    )


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def mean_id(completion_ids, **_):
    return [sum(ids) / len(ids) for ids in completion_ids]


def grpo(given, kind=GRPOTrainer, prompts=QUESTIONS, reward=mean_id, options=(), **changes):
    model, tokenizer, settings = given
    settings |= {"num_generations": 4, "max_completion_length": 12, "max_steps": 3} | changes
    data = Dataset.from_dict({"prompt": prompts})
    options = dict(options) or {
        "peft_config": LoraConfig(target_modules="all-linear", lora_dropout=0.3)
    }
    return kind(model, reward, GRPOConfig(**settings), data, processing_class=tokenizer, **options)


@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_grpos_sampler_and_trainer_have_the_same_bits(given, temperature):
    seen = []

    class Watching(GRPOTrainer):
        def _compute_loss(self, model, inputs):
            self.inputs = inputs
            return super()._compute_loss(model, inputs)

        def _get_per_token_logps_and_entropies(self, *arguments, **options):
            found = super()._get_per_token_logps_and_entropies(*arguments, **options)
            if found[0].requires_grad:
                real = self.inputs["completion_mask"].bool()
                assert same_bits(found[0][real], self.inputs["sampling_per_token_logps"][real])
                seen.append(self.inputs["completion_ids"].tolist())
            return found

    given[0].config.attention_dropout = 0.5
    trainer = grpo(
        given, Watching, temperature=temperature, per_device_train_batch_size=8, beta=0.1, top_k=40
    )
    trainer.train()
    assert [len(set(map(tuple, replies))) for replies in seen] == [8, 8, 8]
    assert logged(trainer, "kl")[0] == 0 < logged(trainer, "kl")[-1]
    assert not logged(trainer, "aux_loss")


def test_a_groups_replies_share_its_prompt_and_the_cache_then_goes(given, monkeypatch):
    done, complete = [], mxfour.trl.complete
    monkeypatch.setattr(mxfour.trl, "complete", lambda *a: done.extend(complete(*a)) or done)
    monkeypatch.setattr(mxfour.generation._generate, "_KEPT_BYTES", 0)
    grpo(given, prompts=["Again and again. " * 12], max_steps=1).train()
    assert sorted(each.cached_tokens for each in done) == [0, 192, 192, 192]
    assert given[0] not in mxfour.generation._generate._KEPT


def test_rewards_get_the_answer_apart_from_the_reasoning(given, data, device):
    seen, tokenizer = [], AutoTokenizer.from_pretrained(data / "tiny-gpt-oss/hf")
    given = mxfour.load(data / "tiny-gpt-oss/hf", device), tokenizer, given[2]
    reply = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>4"

    class Scripted(GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_):
            return [tokenizer.encode(f"{reply}<|return|>")] * len(prompt_ids), None, None

    prompts = [[{"role": "user", "content": "2 and 2?"}]]
    note = lambda completions, **_: seen.extend(completions) or [0.0] * 4  # noqa: E731
    grpo(given, Scripted, prompts, note, max_steps=1).train()
    assert seen[0] == [{"role": "assistant", "reasoning": "Hm.", "content": "4"}]


def test_what_the_engine_lacks_is_named(given):
    trainer = grpo(given, max_steps=1, generation_kwargs={"no_repeat_ngram_size": 2})
    with pytest.warns(UserWarning, match="lacks no_repeat_ngram_size"):
        trainer.train()
    with pytest.raises(ValueError, match="the model needs adapters"):
        grpo((mxfour.load(given[0].name_or_path), *given[1:]), options={"peft_config": None})


def test_our_head_gives_what_trls_gives(given):
    model = with_random_adapter(given[0])
    trainer = grpo((model, *given[1:]), temperature=0.7, options={"peft_config": None})
    ids = torch.randint(250, (3, 40), generator=torch.Generator().manual_seed(0)).to(model.device)
    mask = torch.arange(40, device=model.device) >= ids.new_tensor([[0], [7], [20]])
    with torch.no_grad():
        ids[:, -1] = model(ids, mask).logits[:, -2].argmax(-1)
    labels = ids.masked_fill(~mask.roll(2, 1) | ~mask, -100)
    leaves = [p for p in model.parameters() if p.requires_grad]

    def run():
        out = trainer.model(ids, mask, labels=labels, fused_lm_head=True)
        grads = [
            torch.cat([g.flatten() for g in torch.autograd.grad(loss, leaves, retain_graph=True)])
            for loss in (out.loss, out.entropy.sum())
        ]
        return out, grads

    ours, our_grads = run()
    add_fused_lm_head(model.get_base_model(), 0.7, cast_lm_head_to_fp32=True, outputs=FIELDS)
    prepare_for_training(model)
    theirs, their_grads = run()
    for name in (*FIELDS, "loss", "label_mask"):
        torch.testing.assert_close(ours[name], theirs[name], rtol=1e-4, atol=1e-4, msg=name)
    assert ours.is_top1[:, -1].all()
    assert max(map(relative_error, our_grads, their_grads)) < 0.02


def test_dpo_raises_its_margin_from_the_reference(given):
    model, tokenizer, settings = given
    data = Dataset.from_list(
        [{"prompt": q, "chosen": " Yes", "rejected": " No."} for q in QUESTIONS]
    )
    config = DPOConfig(**settings, max_steps=6, use_weighting=True)
    trainer = DPOTrainer(
        mxfour.add_lora(model, 4), args=config, train_dataset=data, processing_class=tokenizer
    )
    trainer.train()
    margins = logged(trainer, "rewards/margins")
    assert margins[0] == 0
    assert margins[-1] > 0.3


@pytest.mark.parametrize("packing", [False, True])
def test_sft_has_the_models_own_loss(given, packing):
    model, tokenizer, settings = given
    config = SFTConfig(**settings, max_steps=5, packing=packing, max_length=64, eval_steps=5)
    data = Dataset.from_dict({"text": QUESTIONS})
    model = mxfour.add_lora(model, 4)
    trainer = SFTTrainer(model, config, None, data, data, tokenizer)
    texts = [tokenizer.encode(text + tokenizer.eos_token) for text in QUESTIONS]
    with torch.no_grad():
        expected = -torch.cat(mxfour.score(model, texts)).mean().item()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-4)
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < expected - 0.2


def test_a_balance_loss_that_is_asked_for_enters(given):
    model, tokenizer, settings = given
    config = SFTConfig(**settings, max_steps=1, router_aux_loss_coef=0.5)
    data = Dataset.from_dict({"text": QUESTIONS})
    trainer = SFTTrainer(mxfour.add_lora(model, 4), config, None, data, None, tokenizer)
    with pytest.warns(UserWarning, match="lacks output_router_logits"):
        trainer.train()
    assert logged(trainer, "aux_loss")[0] > 0


@pytest.mark.parametrize("checkpointing", [False, True])
def test_transformers_trainer_runs_natively(given, checkpointing):
    model, _, settings = given
    rows = [{"input_ids": [5, 6, 7, n], "labels": [5, 6, 7, n]} for n in range(8)]
    settings |= {"gradient_checkpointing": checkpointing, "neftune_noise_alpha": 1, "max_steps": 4}
    arguments = TrainingArguments(**settings, bf16=True)
    trainer = Trainer(mxfour.add_lora(model, 4), arguments, train_dataset=rows)
    trainer.train()
    assert logged(trainer, "loss")[-1] < logged(trainer, "loss")[0] - 0.3


@pytest.mark.parametrize(
    ("example", "figure"), [("grpo.py", "reward"), ("dpo.py", "rewards/margins")]
)
def test_the_examples_run(given, tmp_path, monkeypatch, example, figure):
    monkeypatch.setattr(sys, "argv", [example, given[0].name_or_path, str(tmp_path), "2"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / example))
    state = json.loads((tmp_path / "checkpoint-2" / "trainer_state.json").read_text())
    assert state["log_history"][1][figure] != 0
    mxfour.load_adapter(given[0], tmp_path)
