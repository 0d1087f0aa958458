"""Back to the published layout, a shard for each layer."""

import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as stock

from mxfour.models._checkpoint import Checkpoint
from mxfour.models._modules import FrozenLinear, RoutedExperts
from mxfour.models._private import saves_only_its_adapter
from mxfour.models._sharded import refuse_to_save
from mxfour.models.deepseek_v4.names import fp8_block, published

_INDEX = "model.safetensors.index.json"


class DeepseekV4ForCausalLM(stock.DeepseekV4ForCausalLM):  # PEFT records the class by its name
    published_config: dict[str, Any]  # as it was read: transformers would rename its keys
    left_on_disk: Mapping[str, Path] = {}  # the drafter's tensors, which only saving reads

    def save_pretrained(self, save_directory: str | os.PathLike[str], **options: Any) -> None:
        """Only one layer passes through host memory at a time."""
        if saves_only_its_adapter(self):
            return super().save_pretrained(save_directory, **options)
        if getattr(self, "peft_config", None):
            raise ValueError("the model has adapters; save the PEFT model around it instead")
        refuse_to_save(self)
        if unknown := [
            name for name, value in options.items() if value and name != "is_main_process"
        ]:
            raise ValueError(f"saving DeepSeek-V4 does not take {unknown[0]}")
        if not options.get("is_main_process", True):
            return None
        folder = Path(save_directory)
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.glob("model*.safetensors*")):
            raise FileExistsError(f"{folder} holds a model already; save to a new folder")
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            _write(self, Path(scratch))
            for path in sorted(Path(scratch).iterdir(), key=lambda path: path.name == _INDEX):
                path.replace(folder / path.name)
        return None


def _write(model: Any, folder: Path) -> None:
    files: dict[str, str] = {}
    size = 0
    for number, tensors in enumerate(_shards(model)):
        shard = f"model-{number:05}.safetensors"
        save_file(tensors, folder / shard, {"format": "pt"})
        files |= dict.fromkeys(tensors, shard)
        size += sum(tensor.nbytes for tensor in tensors.values())
    index = {"metadata": {"total_size": size}, "weight_map": files}
    (folder / _INDEX).write_text(json.dumps(index, indent=2))
    (folder / "config.json").write_text(json.dumps(model.published_config, indent=2))
    model.generation_config.save_pretrained(folder)


def _shards(model: Any) -> Iterator[dict[str, Tensor]]:
    block, left = fp8_block(model.published_config), model.left_on_disk
    sources = {file: Checkpoint(file) for file in sorted(set(left.values()))}
    modules = groupby(model.named_modules(), lambda pair: re.findall(r"layers\.\d+", pair[0]))
    for _, group in modules:
        yield {
            name: tensor.detach().cpu().contiguous()
            for prefix, module in group
            for name, tensor in _tensors(prefix, module, block)
        }
    for file, source in sources.items():
        yield {name: source.as_stored(name) for name in left if left[name] == file}


def _tensors(prefix: str, module: Any, block: int) -> Iterator[tuple[str, Tensor]]:
    """Those that a module holds itself."""
    name = published(prefix)
    if isinstance(module, RoutedExperts):
        gate_up, down = module.packed()
        for matrix, packed in (("w1", gate_up[:, 0::2]), ("w2", down), ("w3", gate_up[:, 1::2])):
            for expert, (codes, scales) in enumerate(zip(packed.codes, packed.scales, strict=True)):
                at = f"{name}.{expert}.{matrix}"
                yield f"{at}.weight", codes.clone().view(torch.int8)
                yield f"{at}.scale", scales.clone().view(torch.float8_e8m0fnu)
    elif isinstance(module, FrozenLinear):
        values, scales = module.dense.weight.flatten(0, -2), module.dense.scales
        yield f"{name}.weight", values if scales is None else values.view(torch.float8_e4m3fn)
        if scales is not None:
            step = block // module.dense.block
            yield f"{name}.scale", scales.flatten(0, -2)[::step, ::step].view(torch.float8_e8m0fnu)
    elif not prefix.endswith((".dense", ".rotary_emb")):
        for own, tensor in (
            *module.named_parameters(prefix, False),
            *module.named_buffers(prefix, False),
        ):
            is_bf16 = own.endswith(".weight")
            yield published(own), tensor.bfloat16() if is_bf16 else tensor
