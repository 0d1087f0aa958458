"""Our place in transformers' loading and saving. It loads the dense tensors, and we the experts."""

import copy
import re
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from mxfour._ranks import Ranks
from mxfour.models import _compressed, _gpt_oss
from mxfour.models._private import expect_unused, saves_only_its_adapter
from mxfour.models._sharded import refuse_to_save
from mxfour.models._sites import Site, find_sites

METHOD = "mxfour"  # "mxfp4" is taken by transformers' own quantizer, which cannot train


@register_quantization_config(METHOD)
class Config(QuantizationConfigMixin):
    def __init__(self, saved_as: dict[str, Any], is_packed: bool, ranks: Ranks | None) -> None:
        self.quant_method = METHOD
        self.saved_as = saved_as
        self.is_packed = is_packed  # in the checkpoint
        self.ranks = ranks  # that share out the experts

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self.saved_as)


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    """Between loading and `load()`'s last steps, `sites` are the modules that await replacement."""

    def __init__(self, quantization_config: Config, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self.sites: list[Site] = []
        self.owners: dict[str, Site] = {}  # of the weights to quantise
        self.shapes: dict[str, torch.Size] = {}  # transformers 5.17 checks none under a quantizer
        self.errors: list[str] = []  # transformers would bury an exception in its report

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        self.sites = find_sites(model)
        for site in self.sites:
            site.share_among(self.quantization_config.ranks)
        is_gpt_oss = model.config.model_type == _gpt_oss.MODEL_TYPE
        if not is_gpt_oss:
            names = [site.name for site in self.sites]
            self.quantization_config.saved_as = _compressed.settings(model, names)
        if self.quantization_config.is_packed:
            for site in self.sites:
                model.set_submodule(site.name, torch.nn.Identity())
            ours = {
                f"^{re.escape(name)}$"
                for site in self.sites
                for name in _gpt_oss.tensor_names(site.name)
            }
            if not is_gpt_oss:  # whose sites check their own tensors
                ours = {rf"^{re.escape(site.name)}\." for site in self.sites}
            expect_unused(model, ours)
        else:
            self.owners = {
                f"{site.name}.{weight}": site for site in self.sites for weight in site.weights
            }
        self.shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self.owners

    def get_quantize_ops(self) -> "_Pack":
        return _Pack(self)

    def get_state_dict_and_metadata(
        self, model: Any
    ) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        if saves_only_its_adapter(model):
            return None, {}
        refuse_to_save(model)
        layout = _gpt_oss if model.config.model_type == _gpt_oss.MODEL_TYPE else _compressed
        return layout.published_state(model), {}

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


class _Pack(ConversionOps):
    """Takes a weight as soon as transformers has assembled it, so few are unpacked at a time."""

    def __init__(self, quantizer: Quantizer) -> None:
        self.quantizer = quantizer

    def convert(
        self, tensors: dict[str, Any], missing_keys: set[str], **_: Any
    ) -> dict[str, Tensor]:
        for name, values in tensors.items():
            site = self.quantizer.owners[name]
            missing_keys.discard(name)
            try:
                site.pack(
                    name.removeprefix(f"{site.name}."),
                    values[0] if isinstance(values, list) else values,
                )
            except (RuntimeError, ValueError) as error:
                self.quantizer.errors.append(f"{name}: {error}")
        return {}
