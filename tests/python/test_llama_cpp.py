"""llama.cpp loads what we write, and predicts as transformers and mxfour do."""

import mxfour
import pytest
from checkpoints import adapt, edit_config, logits_of, stock_gpt_oss
from ggufs import PROMPT, distance, llama_logits
from transformers import AutoConfig, AutoTokenizer

pytestmark = pytest.mark.usefixtures("llama_cpp")


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
@pytest.mark.parametrize(("experts", "bound"), [("bf16", 5e-3), ("mxfp4", 3e-2)])
def test_predictions(ckpt, scratch_gpt_oss, out, tmp_path, experts, bound):
    """ggml rounds the inputs of packed experts to 8 bits."""
    rope = AutoConfig.from_pretrained(scratch_gpt_oss).rope_parameters
    edit_config(scratch_gpt_oss, rope_parameters=rope | {"truncate": True})  # as ggml rounds
    ids = AutoTokenizer.from_pretrained(scratch_gpt_oss)(PROMPT, return_tensors="pt").input_ids
    flags = ["--outfile", out, "--outtype=f32", "--experts", experts]
    ckpt("convert", scratch_gpt_oss, *flags)
    stock = stock_gpt_oss(scratch_gpt_oss)
    plain = logits_of(stock, ids)[0, -1]
    assert distance(llama_logits(out), plain) < bound

    adapt(
        stock,
        tmp_path / "lora",
        0.1,
        target_modules=["q_proj", "v_proj", "embed_tokens"],
        target_parameters=["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
        use_rslora=True,
    )
    adapted = logits_of(stock, ids)[0, -1]
    assert distance(plain, adapted) > 0.3
    lora = tmp_path / "lora.gguf"
    ckpt("convert", tmp_path / "lora", "--base", out, "--outfile", lora)
    found = llama_logits(out, "--lora", lora)
    assert distance(found, adapted) < bound
    ours = mxfour.load_adapter(mxfour.load(scratch_gpt_oss, "cpu"), tmp_path / "lora")
    assert distance(found, logits_of(ours, ids)[0, -1].float()) < 4e-2
