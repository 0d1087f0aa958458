"""A model's tokenizer, and the tokens that end its replies."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from mxfour._ckpt import opened
from mxfour._native import native, refusals
from mxfour.models._folder import blaming, readable
from mxfour.models._origin import origin_of
from mxfour.models._settings import read_config, read_generation_config

_CALL = "<|call|>"  # which the published gpt-oss's settings leave out
_V4_USER = "<\uff5cUser\uff5c>"


def load_tokenizer(folder: Path, adapter: Path | None = None) -> Any:
    """With whatever files of its own the `adapter` has."""
    with readable(folder, "config.json", adapter=adapter) as clean:
        # Given no vocabulary, transformers makes up an empty one.
        if not any(
            (clean / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")
        ):
            raise FileNotFoundError(f"{folder} has no tokenizer.json")
        config = read_config(clean)
        with blaming("tokenizer.json or tokenizer_config.json"):
            tokenizer = AutoTokenizer.from_pretrained(clean, config=config, trust_remote_code=False)
            tokenizer("Some settings are not looked at before the first use.")
        is_v4 = config.model_type == "deepseek_v4" and _V4_USER in tokenizer.get_added_vocab()
        if is_v4 and not tokenizer.chat_template:
            with refusals():
                tokenizer.chat_template = native.deepseek_template(str(folder))
    return tokenizer


def tokenizer_of(model: Any) -> Any:
    """Of a model from `mxfour.load` and the adapter that it was given. It is read once."""
    origin = origin_of(model)
    if not origin.tokenizer:
        with opened(model.name_or_path, origin.revision, weights=False) as folder:
            origin.tokenizer.append(load_tokenizer(folder, origin.adapter))
    return origin.tokenizer[0]


def added_tokens(clean: Path) -> dict[str, int]:
    """By their text, without the seconds that loading the tokenizer takes."""
    with blaming("tokenizer.json or tokenizer_config.json"):
        listed = _read(clean / "tokenizer_config.json").get("added_tokens_decoder", {})
        added = {token["content"]: int(key) for key, token in listed.items()}
        return added | {
            t["content"]: t["id"] for t in _read(clean / "tokenizer.json").get("added_tokens", ())
        }


def end_tokens(clean: Path, added: Mapping[str, int]) -> list[int]:
    """The one that the tokenizer's settings name, and `<|call|>`."""
    own = (_read(clean / "special_tokens_map.json") | _read(clean / "tokenizer_config.json")).get(
        "eos_token"
    )
    texts = str(own.get("content") if isinstance(own, dict) else own), _CALL
    return [added[text] for text in texts if text in added]


def stop_tokens(clean: Path, config: Any, tokenizer: Any) -> dict[str, int]:
    """All that end a reply, by their text, with the tokenizer's own first."""
    named = getattr(read_generation_config(clean) or config, "eos_token_id", None)
    ids = [tokenizer.eos_token_id, tokenizer.get_added_vocab().get(_CALL)]
    ids += named if isinstance(named, list) else [named]
    known = (token for token in ids if token is not None and token >= 0)
    return {
        text: token
        for token in known
        if (text := tokenizer.backend_tokenizer.decode([token], False))
    }


def _read(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.is_file() else {}
