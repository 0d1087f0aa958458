"""What a user names as MODEL: a model, or an adapter that names its own."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from mxfour._ckpt import opened
from mxfour._hub import locate
from mxfour.models._folder import ADAPTER_CONFIG, readable
from mxfour.models._origin import is_marked

Where = str | os.PathLike[str]


@dataclass(frozen=True)
class Source:
    name: str  # of the model, as the user or the adapter gives it
    revision: str | None
    folder: Path
    adapter: Path | None

    @property
    def was_packed(self) -> bool:
        """Whether its adapter was trained by mxfour, and so on packed experts."""
        return self.adapter is not None and is_marked(self.adapter)


@contextmanager
def open_source(
    model: Where, revision: str | None = None, adapter: Where | None = None, weights: bool = True
) -> Iterator[Source]:
    """Its adapter is `adapter`, or else the one in the folder that `model` names."""
    with ExitStack() as stack:
        folder = stack.enter_context(opened(model, revision, weights))
        chosen = None if adapter is None else locate(adapter)
        if (folder / ADAPTER_CONFIG).exists():
            if chosen is not None and not chosen.samefile(folder):
                raise second_adapter(folder)
            chosen = folder
        if chosen == folder and not (folder / "config.json").exists():
            chosen = folder if weights else locate(model, True, revision)
            with readable(folder, ADAPTER_CONFIG) as clean:
                settings = json.loads((clean / ADAPTER_CONFIG).read_bytes())
            base, revision = settings.get("base_model_name_or_path"), settings.get("revision")
            try:
                if not (base and isinstance(base, str) and isinstance(revision, str | None)):
                    raise FileNotFoundError(f"its {ADAPTER_CONFIG} names none")
                folder = stack.enter_context(opened(base, revision, weights))
            except FileNotFoundError as error:
                raise FileNotFoundError(
                    f"{model} is an adapter, and its model is missing: {error}; name the model, "
                    "and give this as its --adapter"
                ) from error
            if (folder / ADAPTER_CONFIG).exists():
                raise second_adapter(folder)
            model = base
        yield Source(str(model), revision, folder, chosen)


def second_adapter(folder: Path) -> ValueError:
    return ValueError(
        f"{folder} holds an adapter of its own; fold that in first with `mxfour "
        f"{'convert' if (folder / 'config.json').exists() else 'merge'}`, or move it out"
    )
