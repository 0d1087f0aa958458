"""Every private name of transformers and PEFT that mxfour reads, writes or replaces."""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

from torch import Tensor

NOT_A_SETTING = "_from_model_config"  # in a GenerationConfig


def attention_of(config: Any) -> str | None:
    return config._attn_implementation


def gate_of(experts: Any) -> Callable[[Tensor], Tensor]:
    """The activation, from gate and up side by side."""
    return experts._apply_gate


def saves_only_its_adapter(model: Any) -> bool:
    return getattr(model, "_hf_peft_config_loaded", False)


def expect_unused(model: Any, patterns: Iterable[str]) -> None:
    """Tensors of a checkpoint that transformers is not to report."""
    earlier = model._keys_to_ignore_on_load_unexpected or ()
    model._keys_to_ignore_on_load_unexpected = {*earlier, *patterns}


def loaded_response_template(template: dict[str, Any]) -> Any:
    """Checked and compiled, which a parser would do again for every reply."""
    from transformers.utils.chat_parsing.response_templates import load_response_template

    return load_response_template(template)


def before_merging(check: Callable[[Any], None]) -> None:
    """PEFT then calls `check(model)` before it merges the first layer of any model."""
    from peft.tuners.tuners_utils import BaseTuner

    @wraps(stock := BaseTuner._check_merge_allowed)
    def both(self: Any) -> None:
        check(self.model)
        stock(self)

    BaseTuner._check_merge_allowed = both
