"""TRL's trainers on the native model. They keep TRL's losses and settings.

Needs `pip install mxfour[trl]`.
"""

import types
import warnings
from functools import wraps
from typing import Any

import torch.distributed as dist
import trl
from peft import PeftConfig, PeftModel
from torch import Tensor
from transformers import TrainingArguments
from trl.trainer.utils import FusedCausalLMOutput, disable_dropout_in_model

from mxfour._loading import load
from mxfour._ranks import PATIENCE
from mxfour.chat import _harmony
from mxfour.generation._generate import complete, requests_of, snapshot_or_notice
from mxfour.generation._request import Request, integers
from mxfour.models._backbone import notify
from mxfour.models._head import logit_scale, plain_head
from mxfour.models._lora import prepare_for_training
from mxfour.models._stock import Unsupported
from mxfour.models._view import NOISES
from mxfour.ops._head import IGNORE, Head
from mxfour.train._batches import derive_seed

__all__ = ["DPOTrainer", "GRPOTrainer", "SFTTrainer"]

_USUAL_TIMEOUT = 1800  # transformers', in seconds
_FOR_TRLS_HEAD = ("support_ids", "score_ids", "output_router_logits")
_FOR_THE_ENGINE = {
    *("max_new_tokens", "min_new_tokens", "do_sample", "temperature", "top_p", "top_k", "min_p"),
    *("repetition_penalty", "eos_token_id", "pad_token_id", "bos_token_id", "cache_implementation"),
}


class _Native:
    """Comes before one of TRL's trainers."""

    args: Any
    model: Any

    def __init__(self, model: Any, *arguments: Any, **options: Any) -> None:
        given = (*arguments, *options.values())
        if not isinstance(model, PeftModel) and not any(isinstance(e, PeftConfig) for e in given):
            raise ValueError(
                "packed weights are frozen, so the model needs adapters: "
                "give a peft_config, or a model from mxfour.add_lora"
            )
        for settings in (each for each in given if isinstance(each, TrainingArguments)):
            if settings.ddp_timeout == _USUAL_TIMEOUT and dist.is_initialized():
                dist.distributed_c10d._set_pg_timeout(PATIENCE)
            if getattr(settings, "cast_lm_head_to_fp32", False):  # ours sums in FP32 as it is
                settings.cast_lm_head_to_fp32 = False
            if isinstance(model, str) and getattr(settings, "model_init_kwargs", None):
                raise ValueError("model_init_kwargs are transformers'; give mxfour.load's model")
        model = load(model) if isinstance(model, str) else model
        super().__init__(model, *arguments, **options)  # type: ignore[call-arg]
        prepare_for_training(self.model)
        if self.args.router_aux_loss_coef is None:  # gpt-oss's config has 0.9, for frozen routers
            self.router_aux_loss_coef, self.aux_loss_enabled = 0.0, False
        _bind_head(self.model.get_base_model(), getattr(self, "temperature", 1.0))


class SFTTrainer(_Native, trl.SFTTrainer):
    pass


class DPOTrainer(_Native, trl.DPOTrainer):
    pass


class GRPOTrainer(_Native, trl.GRPOTrainer):
    """Its rollouts run on the engine, with the adapter as it is then."""

    def __init__(self, model: Any, *arguments: Any, **options: Any) -> None:
        super().__init__(model, *arguments, **options)
        disable_dropout_in_model(self.model)
        for name in NOISES:
            if getattr(self.model.config, name, 0):
                setattr(self.model.config, name, 0.0)
        tokenizer = self._tokenizer
        if "<|channel|>" in tokenizer.get_added_vocab() and not tokenizer.response_template:
            defaults = {"defaults": {"role": "assistant"}}
            tokenizer.response_template = _harmony.RESPONSE_TEMPLATE | defaults
        self._rollouts = 0, 0  # a step, and how many there have been in it

    def _generate_single_turn(
        self, prompt_ids: list[list[int]], *others: Any, **options: Any
    ) -> Any:
        model = self.model.get_base_model()
        if self.use_vllm or not self._engine_serves(model):
            return super()._generate_single_turn(prompt_ids, *others, **options)
        settings = self.generation_config
        pattern = Request(
            [],
            settings.max_new_tokens,
            settings.temperature if settings.do_sample else 0,
            settings.top_k or 0,
            1 if settings.top_p is None else settings.top_p,
            stop_tokens=integers("eos_token_id", settings.eos_token_id),
            min_new_tokens=settings.min_new_tokens or 0,
            min_p=settings.min_p or 0,
            repetition_penalty=settings.repetition_penalty or 1,
            tempered_log_probs=settings.do_sample and settings.temperature == self.temperature,
        )
        step, count = self.state.global_step, self._rollouts[1] + 1
        self._rollouts = step, count if self._rollouts[0] == step else 1
        seed = derive_seed(self.args.seed, self.accelerator.process_index, *self._rollouts)
        done = list(complete(model, requests_of(model, prompt_ids, pattern, seed), None))
        log_probs = [each.tempered_log_probs for each in done]
        return [each.tokens for each in done], log_probs if all(log_probs) else None, None

    def _engine_serves(self, model: Any) -> bool:
        for name in self.generation_kwargs.keys() - _FOR_THE_ENGINE:
            notify(Unsupported(name))
            return False
        return snapshot_or_notice(model) is not None


def _bind_head(model: Any, temperature: float) -> None:
    """Takes over the `forward` that TRL has given the model."""
    theirs = model.forward

    @wraps(type(model).forward)
    def forward(self: Any, *arguments: Any, fused_lm_head: bool = False, **options: Any) -> Any:
        if not fused_lm_head:
            return theirs(*arguments, **options)
        try:
            for name in _FOR_TRLS_HEAD:
                given = options.get(name, getattr(self.config, name, None))
                if given is not None and given is not False:
                    raise Unsupported(name)
            head = Head(plain_head(self), logit_scale(self.config), temperature)
        except Unsupported as reason:
            warnings.warn(f"the native head lacks {reason}, so TRL's own runs", stacklevel=2)
            return theirs(*arguments, fused_lm_head=True, **options)
        return _scored(self, head, *arguments, **options)

    model.forward = types.MethodType(forward, model)


def _scored(
    model: Any,
    head: Head,
    *arguments: Any,
    labels: Tensor | None = None,
    shift_labels: Any = None,
    num_items_in_batch: Tensor | int | None = None,
    router_aux_loss_coef: float | None = None,
    **options: Any,
) -> Any:
    targets = labels[:, 1:] if shift_labels is None and labels is not None else shift_labels
    counts = targets != IGNORE
    places = counts.nonzero(as_tuple=True)  # before the pass, as it waits for the device
    hidden = model.base_model(*arguments, **options | {"use_cache": False}).last_hidden_state
    rows = hidden.flatten(0, 1).index_select(0, places[0] * hidden.shape[1] + places[1])
    scores = head.scores(rows.bfloat16(), targets[places])
    log_probs, entropy, mean_logits, log_sum_sq_probs, is_top1 = (
        each.new_zeros(counts.shape).index_put(places, each) for each in scores
    )
    items = max(len(rows), 1) if num_items_in_batch is None else num_items_in_batch
    return FusedCausalLMOutput(
        loss=-log_probs.sum() / items,
        log_probs=log_probs,
        entropy=entropy,
        log_sum_sq_probs=log_sum_sq_probs,
        mean_logits=mean_logits,
        is_top1=is_top1.bool(),
        label_mask=counts,
    )
