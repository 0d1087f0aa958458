"""A loaded gpt-oss's `generate`: transformers' arguments and results, on our decoder."""

from typing import Any

import torch
from torch import Tensor
from transformers.models.gpt_oss import modeling_gpt_oss as stock

from mxfour.generation._fast import FastPath
from mxfour.generation._generate import (
    MAX_BATCH,
    context_of,
    fall_back,
    first_given,
    jobs_of,
    token_ids,
)
from mxfour.generation._sequences import Sampling
from mxfour.generation._weights import Unsupported

_HANDLED = {
    *("inputs", "input_ids", "attention_mask", "streamer", "num_return_sequences"),
    *("max_new_tokens", "max_length", "min_new_tokens", "do_sample", "temperature", "top_k"),
    *("top_p", "eos_token_id", "pad_token_id"),
    # These change no token.
    *("bos_token_id", "use_cache", "cache_implementation", "disable_compile", "compile_config"),
    *("tokenizer", "transformers_version", "_from_model_config"),
}
_NEUTRAL_AT_ONE = ("num_beams", "repetition_penalty", "length_penalty", "typical_p")
_USUAL_NEW_TOKENS, _USUAL_TOP_K = 20, 50  # transformers'


class GptOssForCausalLM(stock.GptOssForCausalLM):  # saved configs record the class by its name
    def generate(self, *arguments: Any, seed: int | None = None, **options: Any) -> Any:
        """With a `seed`, a prompt's tokens do not depend on its batch. Without one, the seed comes
        from PyTorch's generator."""
        try:
            call = _Call(self, arguments, options)
            fast = FastPath(self)
        except Unsupported as reason:
            fall_back(reason)
            if seed is not None:
                torch.manual_seed(seed)
            return super().generate(*arguments, **options)
        sequences = call.run(fast, seed)
        fast.close()
        return sequences


class _Call:
    def __init__(self, model: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        if len(arguments) > 2:
            raise Unsupported("these positional arguments")
        given = dict(zip(("inputs", "generation_config"), arguments, strict=False)) | options
        self.model = model
        self.settings: dict[str, Any] = {}
        for config in (model.generation_config, given.pop("generation_config", None)):
            self.settings |= {} if config is None else config.to_diff_dict()
        self.settings |= given
        for name, value in self.settings.items():
            if name not in _HANDLED and not _is_neutral(name, value):
                raise Unsupported(name)

        ids = self.settings.get("inputs")
        ids = self.settings.get("input_ids") if ids is None else ids
        if not isinstance(ids, Tensor) or ids.dim() != 2 or ids.numel() == 0:
            raise Unsupported("a call without input_ids [batch, length]")
        repeats = self._get("num_return_sequences", 1)
        if repeats > 1 and not self._get("do_sample", False):
            raise Unsupported("num_return_sequences without do_sample")
        self.ids = ids.repeat_interleave(repeats, 0)
        self.stops = token_ids(model, "eos_token_id", self._get("eos_token_id", ()))
        self.pad = int(self._get("pad_token_id", self.stops[0] if self.stops else -1))
        usual = torch.ones_like(ids) if self.pad in self.stops else ids != self.pad
        mask = self._get("attention_mask", usual).repeat_interleave(repeats, 0).bool().cpu()
        if mask.shape != self.ids.shape or not mask[:, -1].all():
            raise Unsupported("padding on the right")
        if (mask.int().diff() < 0).any():
            raise Unsupported("gaps in the attention_mask")
        if len(mask) > MAX_BATCH and self._get("streamer", False):
            raise Unsupported(f"a streamer for more than {MAX_BATCH} sequences")
        self.prompts = [row[kept] for row, kept in zip(self.ids.cpu(), mask, strict=True)]

    def run(self, fast: FastPath, seed: int | None) -> Tensor:
        length, streamer = self.ids.shape[1], self.settings.get("streamer")
        most = self._get("max_length", min(length + _USUAL_NEW_TOKENS, context_of(self.model)))
        if (new_tokens := self._get("max_new_tokens", most - length)) < 1 and most <= length:
            raise ValueError(f"the prompt has {length} tokens, which leaves no room within {most}")
        jobs = jobs_of(self.model, self.prompts, new_tokens, seed)
        sampling = Sampling(
            self._get("temperature", 1) if self._get("do_sample", False) else 0,
            self._get("top_k", _USUAL_TOP_K),
            self._get("top_p", 1),
            tuple(self.stops),
            self._get("min_new_tokens", 0),
        )

        def on_tokens(tokens: list[int | None]) -> None:
            if streamer is not None:
                streamer.put(torch.tensor([first_given(t, self.pad) for t in tokens], device="cpu"))

        if streamer is not None:
            streamer.put(self.ids.cpu())
        rows = [
            completion.tokens
            for first in range(0, len(jobs), MAX_BATCH)
            for completion in fast.run(jobs[first : first + MAX_BATCH], sampling, on_tokens)
        ]
        if streamer is not None:
            streamer.end()
        longest = max(map(len, rows))
        new = self.ids.new_tensor([row + [self.pad] * (longest - len(row)) for row in rows])
        return torch.cat([self.ids, new], 1)

    def _get(self, name: str, default: Any) -> Any:
        return first_given(self.settings.get(name), default)


def _is_neutral(name: str, value: Any) -> bool:
    if name in _NEUTRAL_AT_ONE:
        return value in (None, 1)
    is_off = name.startswith(("output_", "return_", "synced_", "min_", "no_repeat_")) and not value
    return value is None or is_off or (isinstance(value, list) and not value)
