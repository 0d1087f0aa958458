"""The native model of each family, against transformers in FP32 on the same decoded weights."""

import copy
import io

import mxfour
import pytest
import torch
from checkpoints import (
    edit_config,
    logits_of,
    prompt,
    round_experts,
    stock_gpt_oss,
    with_random_adapter,
    write_family,
)
from mxfour.models._backbone import on_stock_layers
from mxfour.models.generated import packed_moe
from peft import PeftModel
from routing import EVERY_ROW, Following, following, matches, recording, routed_logits
from support import differ, row_errors, same_bits, seeded, worst_row_error
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import GptOssConfig

pytestmark = pytest.mark.filterwarnings("error:the native model")

LENGTH = 300  # past every window, and every original context
SLIPS = list(range(5, LENGTH, 30))
MEDIAN = 0.015


def rope(kind, **settings):
    given = {"rope_type": kind, "rope_theta": 1000.0, "original_max_position_embeddings": 64}
    return {"rope_parameters": given | settings, "max_position_embeddings": 512}


GRANITE = {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "logits_scaling": 6.0}
CASES = {
    "gpt-oss": (
        "gpt_oss",
        {"num_local_experts": 6, "sliding_window": 40, **rope("yarn", factor=8.0, truncate=False)},
    ),
    "qwen3": ("qwen3_moe", {"head_dim": 128, "norm_topk_prob": True, **rope("yarn", factor=8.0)}),
    "qwen3 with a window": (
        "qwen3_moe",
        {
            "use_sliding_window": True,
            "sliding_window": 50,
            "attention_bias": True,
            "rope_parameters": {"rope_type": "default", "rope_theta": 30.0},
        },
    ),
    "mixtral": ("mixtral", {"head_dim": 64, "sliding_window": 70}),
    "granite": ("granitemoe", {**GRANITE, "hidden_size": 128, "attention_multiplier": 1.0}),
    "llama3": ("llama", rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)),
    "tied llama": (
        "llama",
        {"tie_word_embeddings": True, "num_attention_heads": 6, "hidden_size": 96},
    ),
    "linear llama": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 1.25}},
    ),
}


def pair(folder, name, device):
    family, settings = CASES[name]
    stock = write_family(folder, family, **settings)
    return mxfour.load(folder, device, quantize=True), round_experts(stock)


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_every_row_matches_transformers(device, name, tmp_path):
    model, stock = pair(tmp_path, name, device)
    ids = torch.tensor([prompt(LENGTH), prompt(LENGTH, 1)])
    logits, choices = routed_logits(model, ids)
    expected = following(choices, stock, ids)
    assert row_errors(logits, expected).median() < MEDIAN
    assert worst_row_error(logits, expected) < EVERY_ROW

    # The bound catches a row that is turned for the next position, which the median does not.
    positions = torch.arange(LENGTH).repeat(2, 1)
    positions[:, SLIPS] += 1
    with Following(choices, near_tie=torch.inf):
        errors = row_errors(logits, stock(ids, torch.ones_like(ids), positions).logits)
    assert errors[:, SLIPS].median() > EVERY_ROW

    # The engine scores a prompt, and decodes, on the same model.
    request = mxfour.Request(ids[0, :-30], 30, seed=0, stop_tokens=[], prompt_log_probs=True)
    (done,) = mxfour.Engine(model, 512, batch_tokens=100).generate([request])
    whole = torch.tensor([request.token_ids + done.tokens])
    expected = following(routed_logits(model, whole)[1], stock, whole)[0]
    chosen = expected.log_softmax(1)[range(LENGTH - 1), whole[0, 1:]]
    gaps = torch.tensor(done.prompt_log_probs + done.log_probs) - chosen
    assert gaps.abs().max() < 3 * EVERY_ROW * expected.std()


@pytest.mark.parametrize("name", ["gpt-oss", "qwen3", "granite", "llama3"])
@torch.no_grad()
def test_adapters_match_peft(device, name, tmp_path):
    model, stock = pair(tmp_path / "model", name, device)
    ids = torch.tensor([prompt(100)])
    bare = logits_of(model, ids)
    engine = mxfour.Engine(copy.deepcopy(model), 256)
    model = with_random_adapter(model, 5, alpha=15, expert_rank=3)
    model.save_pretrained(tmp_path / "adapter")
    merged = PeftModel.from_pretrained(stock, tmp_path / "adapter").merge_and_unload()
    assert matches(model, merged, ids)
    assert differ(bare, logits_of(merged, ids), 2 * EVERY_ROW)

    engine.load_adapter("tuned", tmp_path / "adapter")
    settings = {"seed": 1, "stop_tokens": [], "prompt_log_probs": True}
    (read,) = engine.generate([mxfour.Request(ids[0], 6, adapter="tuned", **settings)])
    (own,) = mxfour.Engine(model, 256).generate([mxfour.Request(ids[0], 6, **settings)])
    assert read == own


@pytest.mark.gpu
@torch.no_grad()
def test_two_layers_of_the_real_width():
    """With every expert chosen, so that no row can go to others."""
    config = GptOssConfig(num_hidden_layers=2, num_local_experts=4, vocab_size=4096)
    model, ids = packed_moe(config, seeded(0, "cuda")), torch.tensor([prompt(4200)], device="cuda")
    with on_stock_layers():
        expected = model(ids).logits
    assert row_errors(model(ids).logits, expected).max() < 0.03


@pytest.mark.parametrize("name", ["gpt-oss", "qwen3", "llama3"])
@torch.no_grad()
def test_padding_packing_and_a_cache_that_goes_on(device, name, tmp_path):
    model, stock = pair(tmp_path, name, device)
    texts = [torch.tensor([prompt(length, length)], device=device) for length in (90, 55)]
    alone = [model.base_model(text).last_hidden_state[0] for text in texts]
    positions = torch.cat([torch.arange(90), torch.arange(55)])[None].to(device)
    packed = model.base_model(torch.cat(texts, 1), position_ids=positions, use_cache=False)
    assert same_bits(packed.last_hidden_state[0], torch.cat(alone))

    ids = torch.cat([texts[0], torch.nn.functional.pad(texts[1], (35, 0))])
    mask = (torch.arange(95, device=device) >= torch.tensor([[0], [35]], device=device)).long()
    assert same_bits(model.base_model(ids, mask[:, :90]).last_hidden_state[1, 35:], alone[1])
    more = torch.tensor([prompt(5, 7)] * 2, device=device)
    with recording() as choices:
        cache = model(ids, mask[:, :90]).past_key_values
        with pytest.warns(UserWarning, match="lacks a cache of transformers'"):
            found = model(more, mask, past_key_values=cache).logits
    parts = [each.split([90, 55, 5, 5]) for each in choices]
    for row, text in enumerate(texts):
        own = [torch.cat(each[row::2]) for each in parts]
        expected = following(own, stock, torch.cat([text, more[:1]], 1))
        assert worst_row_error(found[row], expected[0, -5:]) < EVERY_ROW


@torch.no_grad()
def test_what_the_native_model_lacks_runs_on_transformers_layers(tmp_path):
    model, stock = pair(tmp_path, "llama3", "cpu")
    ids = torch.tensor([prompt(40)])
    with pytest.warns(UserWarning, match="lacks output_hidden_states"):
        found = model(ids, output_hidden_states=True).hidden_states
    expected = stock(ids, output_hidden_states=True).hidden_states
    assert worst_row_error(torch.cat(found), torch.cat(expected)) < EVERY_ROW
    gaps = (torch.arange(40)[None] != 7).long()
    for reason, given in {
        "inputs_embeds": {"inputs_embeds": stock.model.embed_tokens(ids).bfloat16()},
        "gaps in the attention_mask": {"input_ids": ids, "attention_mask": gaps},
        "position_ids that": {"input_ids": ids, "position_ids": 2 * torch.arange(40)[None]},
    }.items():
        with pytest.warns(UserWarning, match=f"lacks {reason}"):
            found = model(**given).logits
        wide = {
            key: value.float() if value.is_floating_point() else value
            for key, value in given.items()
        }
        assert worst_row_error(found, stock(**wide).logits) < EVERY_ROW

    class Doubled(type(model.model.norm)):
        def forward(self, x):
            return 2 * super().forward(x)

    model.model.norm.__class__ = Doubled
    with pytest.warns(UserWarning, match="lacks Doubled at norm"):
        assert worst_row_error(model(ids).logits, 2 * stock(ids).logits) < EVERY_ROW
    with pytest.raises(ValueError, match=r"the engine lacks Doubled at model\.norm"):
        mxfour.Engine(model)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, _types, arguments=(), options=None):
        result = op(*arguments, **options or {})
        self.elements = max(self.elements, result.numel() if torch.is_tensor(result) else 0)
        return result


@torch.no_grad()
def test_long_passes_take_linear_memory_and_fallbacks_the_same_arithmetic(device, small_gpt_oss):
    model, ids = mxfour.load(small_gpt_oss, device), torch.tensor([prompt(4096)], device=device)
    with LargestTensor() as native:
        model(ids)
    notice = pytest.warns(UserWarning, match="lacks output_hidden_states")
    with LargestTensor() as fallback, notice, recording() as choices:
        found = mxfour.add_lora(model, 4)(ids, output_hidden_states=True).logits
    assert max(native.elements, fallback.elements) < 4096**2 / 2
    assert worst_row_error(found, following(choices, stock_gpt_oss(small_gpt_oss), ids)) < EVERY_ROW


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"head_dim": 16}, "head_dim is 16"),
        (rope("dynamic", factor=2.0), 'rope_type is "dynamic"'),
        ({"is_causal": False}, "is_causal is false"),
    ],
)
@torch.no_grad()
def test_a_setting_is_never_ignored(settings, reason, tmp_path):
    stock = round_experts(write_family(tmp_path, "llama", **settings))
    edit_config(tmp_path, **settings)
    model, ids = mxfour.load(tmp_path, "cpu", quantize=True), torch.tensor([prompt(80)])
    with pytest.warns(UserWarning, match=f"lacks a model whose {reason}"):
        assert worst_row_error(model(ids).logits, stock(ids).logits) < EVERY_ROW
    with pytest.warns(UserWarning, match=f"lacks a model whose {reason}"):
        assert len(mxfour.generate(model, ids, 2, stop_tokens=[])[0].tokens) == 2


@torch.no_grad()
def test_a_model_survives_pickling_and_refuses_unknown_tokens(small_gpt_oss):
    model, ids, file = mxfour.load(small_gpt_oss, "cpu"), torch.tensor([prompt(9)]), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    again = torch.load(file, weights_only=False)
    assert type(again) is type(model)
    assert same_bits(again(ids).logits, model(ids).logits)
    with pytest.raises(IndexError, match="from 0 to 258"):
        model(-ids)
