"""What a drafter's config.json says, and whether that fits a model."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from transformers import DeepseekV4Config, Qwen3Config

from mxfour.models._folder import blaming
from mxfour.models._settings import check_sizes
from mxfour.models._view import settings_of

DFLASH, DSPARK = "DFlashDraftModel", "Qwen3DSparkModel"
V4, V41 = "deepseek_v4", "deepseek_v41"

MAX_GUESSES = 15  # as in mxfour/drafting.h


@dataclass(frozen=True)
class Layout:
    kind: str
    published: Mapping[str, Any]  # config.json
    config: Any  # of its own layers, as transformers reads that
    rows: int  # of a block
    mask: int
    taps: tuple[int, ...]  # the target's layers whose inputs it reads
    target_layers: int | None
    markov_rank: int = 0
    confidence_inputs: int = 0

    @property
    def is_deepseek(self) -> bool:
        return self.kind in (V4, V41)

    @property
    def guesses(self) -> int:
        return self.rows - (self.kind == DFLASH)

    @property
    def settings(self) -> str:
        """For the native model, to which Qwen3's layers are Llama's with two more norms."""
        own = {"is_v41_drafter": self.kind == V41} if self.is_deepseek else {"model_type": "llama"}
        return json.dumps(json.loads(settings_of(self.config)) | own)

    def check(self, target: Any) -> None:
        """`target` is a model's config."""
        if self.kind == V41:
            raise ValueError("this is DeepSeek-V4.1's drafter, which runs on given states alone")
        for what, own, theirs in (
            ("vocabulary", self.config.vocab_size, target.vocab_size),
            ("width", self.config.hidden_size, target.hidden_size),
            ("number of layers", self.target_layers, target.num_hidden_layers),
        ):
            if own not in (None, theirs):
                raise ValueError(
                    f"the drafter is for a {what} of {own}, and the model's is {theirs}"
                )
        if max(self.taps) > target.num_hidden_layers:
            raise ValueError(
                f"the drafter reads layer {max(self.taps) - 1}, and the model has "
                f"{target.num_hidden_layers} layers"
            )


def read_layout(published: Mapping[str, Any], names: Collection[str] = ()) -> Layout:
    """From config.json and, for DeepSeek's form, the names of the checkpoint's tensors."""
    family = str(published.get("model_type"))
    if family.startswith(V4):
        layout = _deepseek(published, V41 if family.startswith(V41) else V4, names)
    else:
        layout = _qwen(published)
    if not (layout.rows > 1 and layout.guesses <= MAX_GUESSES):
        raise ValueError(f"a block of {layout.rows} must give 1 to {MAX_GUESSES} guesses")
    if layout.mask >= layout.config.vocab_size:
        raise ValueError(f"config.json: the mask token {layout.mask} is not in the vocabulary")
    return layout


def _qwen(given: Mapping[str, Any]) -> Layout:
    kind = given.get("architectures")
    if kind not in ([DFLASH], [DSPARK]):
        raise ValueError(
            f"config.json's architectures is {str(kind)[:80]}; the drafters are {DFLASH}, "
            f"{DSPARK} and DeepSeek-V4's DSpark"
        )
    is_dflash = kind == [DFLASH]
    own = {**given, **_section(given, "dflash_config")} if is_dflash else given
    rank = 0 if is_dflash else _count(own, "markov_rank", 0)
    if rank and (head := own.get("markov_head_type", "vanilla")) != "vanilla":
        raise ValueError(f"config.json's markov_head_type is {head!r}; only 'vanilla' is supported")
    check_sizes(given)
    with blaming("config.json"):
        config = Qwen3Config(**_without(given, "model_type"))
    if set(config.layer_types) != {"full_attention"}:
        raise ValueError("config.json's layer_types must all be full_attention for a drafter")
    is_confident = not is_dflash and bool(own.get("enable_confidence_head"))
    return Layout(
        kind[0],
        given,
        config,
        _count(own, "block_size"),
        _count(own, "mask_token_id"),
        _taps(own, "target_layer_ids", 1),
        own.get("num_target_layers"),
        rank,
        is_confident * (config.hidden_size + rank * bool(own.get("confidence_head_with_markov"))),
    )


def _deepseek(published: Mapping[str, Any], kind: str, names: Collection[str]) -> Layout:
    if any(name.startswith("mtp.0.e_proj") for name in names):
        raise ValueError(
            "this mtp.0 is that of the first DeepSeek-V4, which predicts one token; the drafter "
            "must be DSpark, as in V4-Flash-0731"
        )
    stages = {found[1] for name in names if (found := re.match(r"mtp\.(\d+)\.", name))}
    if not stages:
        raise ValueError("this DeepSeek checkpoint has no mtp.* tensors, and so no drafter")
    given = {**published, **_section(published, "text_config")}
    own = _without(given, "model_type", "text_config", "layer_types", "mlp_layer_types")
    own |= {"num_hidden_layers": len(stages), "compress_ratios": [0] * len(stages)}
    for name in ("n_routed_experts", "num_experts_per_tok"):
        own |= {name: own[f"dspark_{name}"]} if f"dspark_{name}" in own else {}
    check_sizes(own)
    with blaming("config.json"):
        config = DeepseekV4Config(**own | {"num_hash_layers": 0})
    rank = _count(given, "dspark_markov_rank")
    return Layout(
        kind,
        published,
        config,
        _count(given, "dspark_block_size"),
        _count(given, "dspark_noise_token_id"),
        _taps(given, "dspark_target_layer_ids", int(kind == V4)),
        given.get("num_hidden_layers"),
        rank,
        config.hidden_size + rank,
    )


def _without(given: Mapping[str, Any], *names: str) -> dict[str, Any]:
    """A copy, which transformers may change."""
    return {
        name: value for name, value in json.loads(json.dumps(given)).items() if name not in names
    }


def _section(given: Mapping[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(section := given.get(name, {}), dict):
        raise ValueError(f"config.json's {name} must be an object")
    return section


def _count(given: Mapping[str, Any], name: str, usual: int | None = None) -> int:
    if type(value := given.get(name, usual)) is not int or not 0 <= value < 2**20:
        raise ValueError(f"config.json's {name} must be a whole number, got {value!r:.80}")
    return value


def _taps(given: Mapping[str, Any], name: str, shift: int) -> tuple[int, ...]:
    """What leaves a layer enters the next."""
    ids = given.get(name)
    if not (ids and isinstance(ids, list) and all(type(i) is int and i >= -shift for i in ids)):
        raise ValueError(f"config.json's {name} must be a list of layers, got {str(ids)[:80]}")
    return tuple(each + shift for each in ids)
