"""`vllm serve openai/gpt-oss-120b --quantization mxfour`

Every process of vLLM imports this file, asked or not, so it uses only vLLM's base class.
"""

from typing import Any

import torch
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

NAME = "mxfour"

_STOCK_NAME = "gpt_oss_mxfp4"


def register() -> None:
    register_quantization_config(NAME)(Config)


class Config(QuantizationConfig):
    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        """vLLM asks this of every quantised checkpoint."""
        if user_quant != NAME:
            return None
        family, method = getattr(hf_config, "model_type", None), hf_quant_cfg.get("quant_method")
        if family != "gpt_oss" or method not in ("mxfp4", _STOCK_NAME):
            raise ValueError(
                f"--quantization {NAME} is for gpt_oss in mxfp4, got {family} in {method}"
            )
        return NAME

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Config":
        return cls()

    @classmethod
    def get_name(cls) -> str:
        """By this name vLLM's loader knows how a rank's share of the experts is laid out."""
        return _STOCK_NAME

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16]

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from mxfour.vllm._experts import method_for

        return method_for(layer)
