"""The options that all three APIs share, and their limits. Any other is refused by name."""

import secrets
from dataclasses import replace
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, model_validator

from mxfour.data._json import DECODER, checked
from mxfour.generation._generate import pattern_of
from mxfour.generation._request import Request, seeds_of

MAX_BODY_BYTES = 8 * 2**20
MAX_CHOICES = 128  # of one request: its prompts times `n`
MAX_MESSAGES = 4096
MAX_TOOLS = 256

Count = Annotated[int, Field(ge=0, lt=2**31)]
Length = Annotated[int, Field(ge=1, lt=2**31)]
Likeliest = Annotated[int, Field(ge=0, le=20)]
Tools = Annotated[list[dict[str, Any]], Field(max_length=MAX_TOOLS)]
Messages = Annotated[list[dict[str, Any]], Field(min_length=1, max_length=MAX_MESSAGES)]

_Share = Annotated[float, Field(ge=0, le=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Stop = Annotated[str, StringConstraints(min_length=1, max_length=256)]
_TokenId = Annotated[str, StringConstraints(pattern=r"^[0-9]{1,9}$")]

# They label a request, or ask for storing or for speed, and change no reply.
_WITHOUT_EFFECT = {
    *("user", "metadata", "client_metadata", "safety_identifier", "service_tier", "store"),
    *(
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "prediction",
        "cache_prompt",
    ),
}
_GREEDY_BELOW = 1e-5  # where dividing by the temperature could overflow


class Strict(BaseModel):
    """A null stands for an absent field."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}

    @classmethod
    def read(cls, body: bytes) -> Self:
        try:
            given = checked(DECODER.decode(body.decode("utf-8-sig")), "the body")
        except RecursionError:
            raise ValueError("the body is nested too deep") from None
        except ValueError as error:
            raise ValueError(f"the body cannot be read as JSON: {error}") from None
        if not isinstance(given, dict):
            raise ValueError("the body must be a JSON object")
        return cls.model_validate({n: v for n, v in given.items() if n not in _WITHOUT_EFFECT})


class StreamOptions(Strict):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False  # which is only padding, and is left out


class Options(Strict):
    """Sampling settings that are left out are the model's own."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    seed: int | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: _Share | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None  # -1 and 0 keep all
    min_p: _Share | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    logit_bias: Annotated[
        dict[_TokenId, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=1024)
    ] = {}
    stop: _Stop | Annotated[list[_Stop], Field(max_length=64)] = []
    stop_token_ids: Annotated[list[Count], Field(max_length=64)] = []
    ignore_eos: bool = False
    min_tokens: Count | None = None

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    def requests(self, model: Any, ends: list[int], prompts: list[list[int]]) -> list[Request]:
        """Each with a seed of its own, as `mxfour.generate` derives it."""
        temperature = self.temperature and self.temperature * (self.temperature >= _GREEDY_BELOW)
        top_k = self.top_k and max(self.top_k, 0)
        stops = [*([] if self.ignore_eos else ends), *self.stop_token_ids]
        given: dict[str, Any] = {
            "min_new_tokens": self.min_tokens,
            "min_p": self.min_p,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "repetition_penalty": self.repetition_penalty,
            "logit_bias": {int(token): bias for token, bias in self.logit_bias.items()},
        }
        pattern = replace(
            pattern_of(model, 1, temperature, top_k, self.top_p, stops),
            **{name: value for name, value in given.items() if value is not None},
        )
        seeds = seeds_of(prompts, secrets.randbits(63) if self.seed is None else self.seed)
        return [replace(pattern, token_ids=p, seed=s) for p, s in zip(prompts, seeds, strict=True)]
