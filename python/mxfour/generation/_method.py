"""A loaded model's `generate`: transformers' arguments and results, on the engine."""

from typing import Any

import torch
from torch import Tensor

from mxfour.generation._core import Snapshot
from mxfour.generation._engine import context_of
from mxfour.generation._generate import first_given, on_engine, requests_of
from mxfour.generation._request import Request, integers
from mxfour.models import _gpt_oss
from mxfour.models._backbone import FAMILIES, extended, notify, on_stock_layers
from mxfour.models._private import NOT_A_SETTING
from mxfour.models._stock import Unsupported

_HANDLED = {
    *("inputs", "input_ids", "attention_mask", "streamer", "num_return_sequences"),
    *("max_new_tokens", "max_length", "min_new_tokens", "do_sample", "temperature", "top_k"),
    *("top_p", "min_p", "repetition_penalty", "eos_token_id", "pad_token_id"),
    # These change no token.
    *("bos_token_id", "use_cache", "cache_implementation", "disable_compile", "compile_config"),
    *("tokenizer", "transformers_version", NOT_A_SETTING),
}
_NEUTRAL_AT_ONE = ("num_beams", "length_penalty", "typical_p")
_USUAL_NEW_TOKENS, _USUAL_TOP_K = 20, 50  # transformers'


def with_generate(model: Any) -> Any:
    if model.config.model_type in FAMILIES:
        model.__class__ = extended(model.__class__, _methods)
    return model


def _methods(stock: Any) -> dict[str, Any]:
    def generate(self: Any, *arguments: Any, seed: int | None = None, **options: Any) -> Any:
        """With a `seed`, a prompt's tokens do not depend on its batch. Without one, the seed comes
        from PyTorch's generator."""
        try:
            call = _Call(self, arguments, options)
        except Unsupported as reason:
            notify(reason)
        else:
            return call.run(seed)
        cards = [self.device] if self.device.type == "cuda" else []
        with torch.random.fork_rng(cards, enabled=seed is not None), on_stock_layers():
            if seed is not None:
                torch.default_generator.manual_seed(seed)
                for card in cards:
                    torch.cuda.default_generators[card.index].manual_seed(seed)
            return stock.generate(self, *arguments, **options)

    return {"generate": generate}


class _Call:
    """Raises `Unsupported` before it does anything else."""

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
        self.stops = integers("eos_token_id", self._get("eos_token_id", ()))
        self.pad = int(self._get("pad_token_id", self.stops[0] if self.stops else -1))
        usual = torch.ones_like(ids) if self.pad in self.stops else ids != self.pad
        mask = self._get("attention_mask", usual).repeat_interleave(repeats, 0).bool().cpu()
        if mask.shape != self.ids.shape or not mask[:, -1].all():
            raise Unsupported("padding on the right")
        if (mask.int().diff() < 0).any():
            raise Unsupported("gaps in the attention_mask")
        self.prompts = [row[kept] for row, kept in zip(self.ids.cpu(), mask, strict=True)]

        length = self.ids.shape[1]
        most = self._get("max_length", min(length + _USUAL_NEW_TOKENS, context_of(model)))
        self.new_tokens = self._get("max_new_tokens", most - length)
        if self.new_tokens < 1 and most <= length:
            raise ValueError(f"the prompt has {length} tokens, which leaves no room within {most}")
        goes_past = max(map(len, self.prompts)) + self.new_tokens > context_of(model)
        if goes_past and model.config.model_type != _gpt_oss.MODEL_TYPE:  # for which it is an error
            raise Unsupported(f"positions past the context of {context_of(model)}")
        self.snapshot = Snapshot(model)

    def run(self, seed: int | None) -> Tensor:
        pattern = Request(
            [],
            self.new_tokens,
            self._get("temperature", 1) if self._get("do_sample", False) else 0,
            self.settings.get("top_k", _USUAL_TOP_K) or 0,
            self._get("top_p", 1),
            stop_tokens=[
                token for token in self.stops if 0 <= token < self.model.config.vocab_size
            ],
            min_new_tokens=self._get("min_new_tokens", 0),
            min_p=self._get("min_p", 0),
            repetition_penalty=self._get("repetition_penalty", 1),
        )
        requests = requests_of(self.model, self.prompts, pattern, seed)
        streamer = self.settings.get("streamer")
        columns = None if streamer is None else _Columns(streamer, self)
        done = on_engine(self.model, self.snapshot, requests, None, columns)
        rows = [completion.tokens for completion in done]
        if streamer is not None:
            streamer.end()
        longest = max(map(len, rows))
        new = self.ids.new_tensor([row + [self.pad] * (longest - len(row)) for row in rows])
        return torch.cat([self.ids, new], 1)

    def _get(self, name: str, default: Any) -> Any:
        return first_given(self.settings.get(name), default)


class _Columns:
    """Gives a streamer one token of every row at a time, as transformers does."""

    def __init__(self, streamer: Any, call: _Call) -> None:
        self.streamer, self.stops, self.pad, self.shown = streamer, call.stops, call.pad, 0
        self.rows = [list[int]() for _ in call.prompts]
        streamer.put(call.ids.cpu())

    def __call__(self, index: int, token: int) -> None:
        self.rows[index].append(token)
        while all(map(self._is_ready, self.rows)) and max(map(len, self.rows)) > self.shown:
            column = [row[self.shown] if len(row) > self.shown else self.pad for row in self.rows]
            self.streamer.put(torch.tensor(column, device="cpu"))
            self.shown += 1

    def _is_ready(self, row: list[int]) -> bool:
        return len(row) > self.shown or (bool(row) and row[-1] in self.stops)


def _is_neutral(name: str, value: Any) -> bool:
    if name in _NEUTRAL_AT_ONE:
        return value in (None, 1)
    is_off = name.startswith(("output_", "return_", "synced_", "min_", "no_repeat_")) and not value
    return value is None or is_off or (isinstance(value, list) and not value)
