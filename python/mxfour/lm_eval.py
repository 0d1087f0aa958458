"""A backend for lm-eval (`pip install mxfour[lm-eval]`). Importing this registers it as "mxfour".

`python -m mxfour.lm_eval` is lm-eval's own command line, with the backend known to it.
"""

from dataclasses import replace
from typing import Any

import torch
from lm_eval.api.registry import register_model
from lm_eval.models.huggingface import HFLM
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mxfour._loading import from_source, with_adapter
from mxfour.generation._engine import Engine, unwrapped
from mxfour.generation._generate import pattern_of, requests_of, snapshot_or_notice
from mxfour.models._source import open_source
from mxfour.models._tokenizer import tokenizer_of
from mxfour.train._score import judge

_AT_ONCE = 2048  # prompts in a call; the results do not depend on it


@register_model("mxfour")
class Model(HFLM):
    """`pretrained` is a loaded model or names one. Other keywords are those of lm-eval's "hf"."""

    def __init__(
        self,
        pretrained: Any,
        adapter: str | None = None,
        *,
        any_base: bool = False,
        quantize: bool = False,
        device: str | None = None,
        experts_device: str | None = None,
        revision: str | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(pretrained, torch.nn.Module):
            if device == "cuda:0" and not torch.cuda.is_available():  # the command line's default
                device = None
            with open_source(pretrained, revision, adapter) as source:
                model = from_source(
                    source, device, quantize=quantize, experts_device=experts_device
                )
                pretrained = with_adapter(model, source, any_base)
        elif adapter is not None:
            raise ValueError("adapter goes with a model's name; use load_adapter on a loaded one")
        options.setdefault("tokenizer", tokenizer_of(pretrained))
        self._is_native = snapshot_or_notice(unwrapped(pretrained)) is not None
        options |= {"batch_size": _AT_ONCE} if self._is_native else {}
        super().__init__(pretrained, backend="causal", **options)

    @torch.no_grad()
    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        texts = []
        for _, context, ending in requests:
            if not 0 < len(ending) <= self.max_length:
                raise ValueError(f"a continuation must have from 1 to {self.max_length} tokens")
            ids = (context + ending)[-self.max_length - 1 :]
            texts.append((ids, list(range(len(ids) - len(ending), len(ids)))))
        results = [(float(own.sum()), bool(best.all())) for own, best in judge(self.model, texts)]
        for (key, *_), result in zip(requests, results, strict=True):
            if key is not None:
                self.cache_hook.add_partial("loglikelihood", key, result)
        return results

    def _model_generate(
        self, context: Tensor, max_length: int, stop: list[str], **options: Any
    ) -> Tensor:
        if not self._is_native:
            return super()._model_generate(context, max_length, stop, **options)
        model, mask = unwrapped(self.model), options.pop("attention_mask").bool()
        temperature = options.pop("temperature", 0) * options.pop("do_sample", True)
        filters = options.pop("top_k", None), options.pop("top_p", None)
        pattern = pattern_of(model, max_length - context.shape[1], temperature, *filters, None)
        if unknown := options.keys() - {"min_p", "repetition_penalty", "min_new_tokens"}:
            raise ValueError(f"the engine lacks the generation setting {min(unknown)}")
        prompts = (row[kept] for row, kept in zip(context, mask, strict=True))
        engine = Engine(model)
        handles = list(
            map(engine.submit, requests_of(model, prompts, replace(pattern, **options), None))
        )
        longest = max(len(text.encode()) for text in stop)  # in tokens, at most
        while not all(handle.done for handle in handles):
            for handle in engine.step():
                if handle.error:
                    raise handle.error
                ending = self.tokenizer.decode(handle.completion.tokens[-longest:])
                if any(text and text in ending for text in stop):
                    engine.cancel(handle)
        replies = [context.new_tensor(handle.completion.tokens) for handle in handles]
        return torch.cat([context, pad_sequence(replies, True, self.eot_token_id)], 1)


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
