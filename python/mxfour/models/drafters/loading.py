"""From a folder or a Hub id to a drafter, which may be an adapter that names its own."""

import json
from pathlib import Path
from typing import Any

import torch

from mxfour._hub import locate
from mxfour._lora_limits import MAX_RANK
from mxfour._ranks import own_device
from mxfour.models._checkpoint import Checkpoint
from mxfour.models._folder import ADAPTER_WEIGHTS, LORA_CONFIG, readable
from mxfour.models._source import Where
from mxfour.models._stock import Unsupported
from mxfour.models._view import View
from mxfour.models.drafters import deepseek, qwen
from mxfour.models.drafters.drafter import BlockDrafter
from mxfour.models.drafters.layout import Layout, read_layout
from mxfour.models.drafters.network import Ends, Network

LORA_FORMAT = 1


def load_drafter(
    drafter: Where, model: Any = None, device: str | torch.device | None = None
) -> BlockDrafter:
    """A block drafter from a folder or a Hub id, on the device of the `model` that it drafts for.

    One that holds its own embedding and head needs no model: it then drafts on given states.
    """
    view = None
    if model is not None:
        try:
            view = View(model.get_base_model() if hasattr(model, "get_base_model") else model)
        except Unsupported as reason:
            raise ValueError(f"a drafter needs the native model, which lacks {reason}") from None
    return BlockDrafter(Stored(drafter).read(view, device))


class Stored:
    """Its settings, before any weight is read."""

    def __init__(self, drafter: Where) -> None:
        self.folder = folder = locate(drafter)
        self.adapter: Path | None = None
        self.base = str(folder.absolute() if Path(drafter).expanduser().exists() else drafter)
        if (folder / LORA_CONFIG).exists():
            self.adapter, self.base = folder, _base_of(folder)
            try:
                self.folder = locate(self.base)
            except FileNotFoundError as error:
                raise FileNotFoundError(
                    f"{drafter} is an adapter, and the drafter that its {LORA_CONFIG} names is "
                    f"missing: {error}"
                ) from error
        published = _settings(self.folder, "config.json")
        self.checkpoint = Checkpoint(self.folder)
        self.layout: Layout = read_layout(published, self.checkpoint.files)

    def read(self, view: View | None, device: str | torch.device | None = None) -> Network:
        layout, checkpoint = self.layout, self.checkpoint
        if view is not None:
            layout.check(view.config)
        kind = deepseek.DeepseekNetwork if layout.is_deepseek else qwen.QwenNetwork
        network = kind(layout, checkpoint, self._ends(view, device))
        stray = {
            name
            for name in checkpoint.unread
            # All else in DeepSeek's checkpoint is the target's, or for images.
            if not layout.is_deepseek or (name.startswith("mtp.") and not name.endswith("bias_vl"))
        }
        if stray:
            raise ValueError(f"the checkpoint has {min(stray)}, for which the drafter has no place")
        if self.adapter is not None:
            _read_adapter(network, self.adapter / ADAPTER_WEIGHTS)
        return network

    def _ends(self, view: View | None, device: str | torch.device | None) -> Ends:
        """The target's, unless the drafter has other values of its own."""
        config, is_deepseek = self.layout.config, self.layout.is_deepseek
        shared = None if view is None else Ends.of(view)
        home = own_device(device) if view is None else view.device
        tables = []
        for index, name in enumerate(deepseek.ENDS if is_deepseek else qwen.COPIES):
            if shared is not None and (is_deepseek or name not in self.checkpoint.files):
                tables.append(shared[:2][index])
                continue
            if name not in self.checkpoint.files:
                raise ValueError(f"this drafter has no {name} of its own, so it needs its model")
            shape = config.vocab_size, config.hidden_size
            own = self.checkpoint.read(name, shape, torch.bfloat16).to(home)
            is_shared = shared is not None and own.equal(shared[:2][index])
            tables.append(shared[:2][index] if shared and is_shared else own)
        return Ends(tables[0], tables[1], 1.0 if shared is None else shared.logit_scale)


def _settings(folder: Path, name: str) -> Any:
    with readable(folder, name) as clean:
        return json.loads((clean / name).read_bytes())


def _base_of(folder: Path) -> str:
    settings = _settings(folder, LORA_CONFIG)
    if (version := settings.get("format_version")) != LORA_FORMAT:
        raise ValueError(
            f"{folder / LORA_CONFIG} has format version {version}, and this mxfour reads "
            f"{LORA_FORMAT}"
        )
    if not isinstance(base := settings.get("drafter"), str):
        raise ValueError(f"{folder / LORA_CONFIG} names no drafter")
    return base


def _read_adapter(network: Network, path: Path) -> None:
    stored = Checkpoint(path)
    rank = stored.shapes.get(f"{network.adaptable[0]}.lora_A.weight", [0])[0]
    if not 1 <= rank <= MAX_RANK:
        raise ValueError(f"{path} is not an adapter of this drafter, of a rank up to {MAX_RANK}")
    network.add_lora(rank, torch.Generator())
    for name, tensor in network.adapter().items():
        tensor.copy_(stored.read(name, tensor.shape, torch.float32))
    if stored.unread:
        raise ValueError(f"{path} has {min(stored.unread)}, for which the drafter has no place")
