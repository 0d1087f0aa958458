"""The plug-in in vLLM's own layers and loader, and with a GPU in its engine."""

import json
import shutil
from contextlib import contextmanager
from types import SimpleNamespace

import mxfour
import pytest
import torch
from mxfour.models.generated import write_gpt_oss_weights
from safetensors.torch import load_file
from transformers import GptOssConfig

pytest.importorskip("vllm", reason="needs vLLM, which pins its own PyTorch")

from vllm.config import (
    DeviceConfig,
    ModelConfig,
    ParallelConfig,
    VllmConfig,
    set_current_vllm_config,
)
from vllm.config.lora import LoRAConfig
from vllm.distributed import parallel_state
from vllm.model_executor.models import gpt_oss
from vllm.plugins import load_general_plugins
from vllm.utils.torch_utils import set_default_torch_dtype

HIDDEN, EXPERTS, TOP_K = 256, 8, 4
BLOCKS = 7  # of the experts' width, so that no number of ranks shares them evenly
AT = "model.layers.0.mlp.experts."


@pytest.fixture(scope="module")
def folder(tmp_path_factory, small_gpt_oss):
    load_general_plugins()
    folder = shutil.copytree(small_gpt_oss, tmp_path_factory.mktemp("vllm") / "model")
    config = GptOssConfig.from_pretrained(folder)
    sizes = {"hidden_size": HIDDEN, "intermediate_size": 32 * BLOCKS, "head_dim": 64}
    config.update(sizes | {"num_attention_heads": 8, "num_key_value_heads": 8})
    config.save_pretrained(folder)
    write_gpt_oss_weights(folder, torch.Generator().manual_seed(0))
    return folder


def model_config(folder, quantization="mxfour"):
    return ModelConfig(
        str(folder), quantization=quantization, skip_tokenizer_init=True, max_model_len=64
    )


@contextmanager
def as_rank(folder, device, rank=0, ranks=1, lora=None, **parallel):
    """vLLM's model with its attention left out, as one rank of several would build it."""
    config = VllmConfig(
        model_config(folder), device_config=DeviceConfig(device.type), lora_config=lora
    )
    config.parallel_config = ParallelConfig(distributed_executor_backend="mp")
    vars(config.parallel_config).update(parallel, tensor_parallel_size=ranks)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("_TP", "_EP", "_DP", "_PP", "_PCP", "_DCP"):
            own, size = (rank, ranks) if name in ("_TP", "_EP") else (0, 1)
            size = parallel.get("data_parallel_size", 1) if name == "_DP" else size
            group = SimpleNamespace(
                rank_in_group=own, world_size=size, is_first_rank=True, is_last_rank=True
            )
            patch.setattr(parallel_state, name, group)
        patch.setattr(gpt_oss.TransformerBlock, "attention_cls", torch.nn.Identity)
        with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16), device:
            model = gpt_oss.GptOssForCausalLM(vllm_config=config)
        with set_current_vllm_config(config):
            yield model


def load(model, tensors):
    """Gives the first layer's experts."""
    model.load_weights((name, tensor.clone()) for name, tensor in tensors.items())
    layer = model.model.layers[0].mlp.experts.routed_experts
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def routed(tokens, device):
    generator = torch.Generator().manual_seed(tokens)
    x = torch.randn(tokens, HIDDEN, generator=generator).bfloat16()
    scores, ids = torch.randn(tokens, EXPERTS, generator=generator).topk(TOP_K)
    return x.to(device), scores.softmax(1).to(device), ids.int().to(device)


def in_fp64(tensors, x, weights, ids):
    def matrices(name):
        blocks = tensors[f"{AT}{name}_blocks"].flatten(2)
        return mxfour.Packed(blocks, tensors[f"{AT}{name}_scales"]).dequantize().double()[ids.cpu()]

    def bias(name):
        return tensors[f"{AT}{name}_bias"].double()[ids.cpu()]

    both = torch.einsum("tknh,th->tkn", matrices("gate_up_proj"), x.cpu().double()) + bias(
        "gate_up_proj"
    )
    gate, up = both[..., 0::2].clamp(max=7), both[..., 1::2].clamp(-7, 7)
    hidden = gate * torch.sigmoid(1.702 * gate) * (up + 1)
    each = torch.einsum("tkhn,tkn->tkh", matrices("down_proj"), hidden) + bias("down_proj")
    return (each * weights.cpu()[..., None]).sum(1)


def assert_rows_close(found, expected):
    assert ((found.cpu() - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.015


@pytest.mark.parametrize("by_expert", [False, True])
@pytest.mark.parametrize("ranks", [1, 2, 4, 8])
def test_the_ranks_shares_sum_to_the_whole(folder, device, ranks, by_expert):
    tensors, cases = load_file(folder / "model-00000.safetensors"), [1, 5, 70]
    sums = [0] * len(cases)
    for rank in range(ranks):
        with as_rank(folder, device, rank, ranks, enable_expert_parallel=by_expert) as model:
            layer = load(model, tensors)
            assert not list(layer.parameters())  # no second copy
            for i, tokens in enumerate(cases):
                sums[i] += layer.forward_modular(*routed(tokens, device)).double()
    for tokens, found in zip(cases, sums, strict=True):
        assert_rows_close(found, in_fp64(tensors, *routed(tokens, device)))


def test_rows_of_padding_are_skipped(folder, device, monkeypatch):
    monkeypatch.setenv("VLLM_MOE_SKIP_PADDING", "1")
    tensors, (x, weights, ids) = load_file(folder / "model-00000.safetensors"), routed(5, device)
    ids[3:] = -1
    with as_rank(folder, device) as model:
        found = load(model, tensors).forward_modular(x, weights, ids)
    assert_rows_close(found[:3], in_fp64(tensors, x[:3], weights[:3], ids[:3]))
    assert not found[3:].any()


def test_reloaded_weights_take_the_place_of_the_old(folder, device):
    from vllm.model_executor.model_loader import reload

    old, new = (load_file(folder / f"model-0000{i}.safetensors") for i in (0, 1))
    new = {name.replace("layers.1", "layers.0"): tensor for name, tensor in new.items()}
    with as_rank(folder, device) as model:
        with device:
            reload.record_metadata_for_reloading(model)
        layer = load(model, old)
        address = layer.quant_method._experts.down.data_ptr()
        with device:
            reload.initialize_layerwise_reload(model)
            model.load_weights(new.items())
            reload.finalize_layerwise_reload(model, model_config(folder))
        found = layer.forward_modular(*routed(5, device))
    assert layer.quant_method._experts.down.data_ptr() == address
    assert_rows_close(found, in_fp64(new, *routed(5, device)))


def test_nothing_changes_until_it_is_asked_for(folder):
    assert model_config(folder, None).quantization == "gpt_oss_mxfp4"


def test_another_checkpoint_is_refused_by_name(folder, tmp_path):
    fields = json.loads((folder / "config.json").read_text())
    fields["quantization_config"] = {"quant_method": "fp8"}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    with pytest.raises(ValueError, match="got gpt_oss in fp8"):
        model_config(tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora": LoRAConfig()}, "--lora-target-modules"),
        ({"lora": LoRAConfig(target_modules=["o_proj", "experts"])}, "--lora-target-modules"),
        (
            {
                "data_parallel_size": 2,
                "enable_expert_parallel": True,
                "all2all_backend": "deepep_low_latency",
            },
            "got deepep_low_latency",
        ),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(folder, settings, message):
    with pytest.raises(ValueError, match=message), as_rank(folder, torch.device("cpu"), **settings):
        pass


@pytest.mark.gpu
def test_its_engine_gives_the_log_probabilities_of_vllms_own(folder, tmp_path):
    """And with an adapter, those of our own model."""
    from mxfour.bench.peers.vllm import Process

    model = mxfour.add_lora(mxfour.load(folder), 8, ("attention",))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.2)
    model.save_pretrained(tmp_path)
    tokens = torch.randint(256, (200,), generator=torch.Generator().manual_seed(0)).tolist()
    small = {
        "kv_cache_memory_bytes": 1 << 28,
        "gpu_memory_utilization": 0.01,
        "compilation_config": {"cudagraph_capture_sizes": [1, 256]},
    }
    adapters = {"enable_lora": True, "lora_target_modules": ["qkv_proj", "o_proj"]}
    with (
        Process(folder, None, **small) as own,
        Process(folder, "mxfour", **small, **adapters) as ours,
    ):
        expected = torch.tensor([own.log_probs(tokens), mxfour.score(model, [tokens])[0].tolist()])
        found = torch.tensor([ours.log_probs(tokens), ours.log_probs(tokens, tmp_path)])
    gaps = (found - expected).abs()
    assert gaps.quantile(0.9, 1).max() < 0.05  # a router's near tie moves a few rows further
    assert gaps.max() < 0.5
    assert (expected[0] - expected[1]).abs().mean() > 0.2
