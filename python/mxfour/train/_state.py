"""A run's folder. The state is the truth, and every other file can be rewritten from it."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from mxfour.models._checkpoint import Checkpoint
from mxfour.models._folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, readable, tokenizer_files
from mxfour.train._folder import OutFolder
from mxfour.train._report import is_best
from mxfour.train.settings import FREE, Settings, flag

FORMAT_VERSION = 2
ARITHMETIC = 3  # goes up whenever a release changes the bits of a training step

# Not at the top, where SGLang takes every safetensors file for a part of the adapter.
STATE, LOG, PLOT = "state/run.safetensors", "log.jsonl", "loss.png"
BEST = "best"  # a folder with the adapter of the lowest held-out loss
FORMAT_1_KEPT = "state/format-1.safetensors"
_FORMAT_1 = "state.safetensors"

_ENTRY = "mxfour"


@dataclass(frozen=True)
class Identity:
    """What a resumed run must share with its start."""

    settings: dict[str, Any]
    model: dict[str, str]  # each file's digest
    data: dict[str, str]  # of the tokens to train on, and of those held out
    started: str  # the time that the chat template is shown
    hardware: str  # only the last bits depend on this and the next
    arithmetic: int = ARITHMETIC

    def differences(self, saved: "Identity") -> list[str]:
        """Apart from the data's."""
        found = [
            f"{flag(name)} was {saved.settings[name]} and is now {value}"
            for name, value in self.settings.items()
            if name not in FREE and saved.settings.get(name, value) != value
        ]
        files = sorted({name for name, _ in self.model.items() ^ saved.model.items()})
        if files:
            found.append(f"the model has changed ({', '.join(files[:3])})")
        return found


@dataclass
class State:
    identity: Identity
    log: list[dict[str, Any]] = field(default_factory=list)  # an entry for each whole step
    version: int = FORMAT_VERSION  # of the file that it was read from


def model_digests(folder: Path, start: Path | None) -> dict[str, str]:
    """With those of the adapter that the run starts from."""

    def of_file(path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    with readable(folder, "config.json") as clean, ThreadPoolExecutor() as pool:
        shards = sorted(set(Checkpoint(clean).files.values()))
        config = json.dumps(json.loads((clean / "config.json").read_bytes()), sort_keys=True)
        digests = dict(zip((path.name for path in shards), pool.map(of_file, shards), strict=True))
    if start is not None:
        digests["--adapter"] = of_file(start / ADAPTER_WEIGHTS)
    return digests | {"config.json": hashlib.sha256(config.encode()).hexdigest()}


class RunFolder(OutFolder):
    check_settings: Callable[..., object]
    holds_another_run = False  # which the next save replaces

    @contextmanager
    def claim(self, resume: bool, overwrite: bool) -> Iterator[State | None]:
        """Locks the folder against other runs, and gives the state to resume from, if any."""
        if resume and overwrite:
            raise ValueError("give --resume or --overwrite, not both")
        with self.locked():
            yield self._inspect(resume, overwrite)

    def read_tensors(self) -> dict[str, Tensor]:
        tensors = load_file(self._state_file())
        del tensors["log"]
        return tensors

    def write_state(self, scratch: Path, state: State, tensors: dict[str, Tensor]) -> None:
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise FloatingPointError(
                f"step {len(state.log)} made the weights non-finite, so it was not saved; "
                "try a lower --learning-rate"
            )
        log = torch.frombuffer(bytearray(json.dumps(state.log).encode()), dtype=torch.uint8)
        header = {"format_version": FORMAT_VERSION, **asdict(state.identity)}
        save_file(tensors | {"log": log}, scratch / STATE, {_ENTRY: json.dumps(header)})

    def write_log(self, log: list[dict[str, Any]]) -> None:
        self.replace(LOG, "".join(json.dumps(entry) + "\n" for entry in log).encode())

    def append_log(self, entry: dict[str, Any]) -> None:
        with (self.path / LOG).open("a") as file:
            file.write(json.dumps(entry) + "\n")

    def _inspect(self, resume: bool, overwrite: bool) -> State | None:
        has_state = self._state_file().exists()
        if resume and has_state:
            return self._read_state()
        own = (self.path / STATE).parent  # which a kill may leave empty
        self.holds_another_run = has_state or self.has_files(own)
        if self.holds_another_run and not overwrite:
            problem = f"has no {STATE} to resume from" if resume else "is in use"
            choices = "--resume continues its run, and " if has_state else ""
            raise FileExistsError(f"{self.path} {problem}; {choices}--overwrite starts anew there")
        return None

    def _replaced_by(self, name: str) -> Path:
        return self._state_file() if name == STATE else self.path / name

    def _state_file(self) -> Path:
        is_old = (self.path / _FORMAT_1).exists() and not (self.path / STATE).exists()
        return self.path / (_FORMAT_1 if is_old else STATE)

    def _read_state(self) -> State:
        path = self._state_file()
        try:
            with safe_open(path, "pt") as file:
                header = json.loads(file.metadata()[_ENTRY])
                if (version := header.pop("format_version")) in (1, FORMAT_VERSION):
                    log = json.loads(file.get_tensor("log").numpy().tobytes())
                    identity = Identity(**{"arithmetic": 1} | header)
                    if version == 1:  # as that planned its steps
                        identity.settings.setdefault("min_steps", 0)
                    self.check_settings(**identity.settings)
                    return State(identity, log, version)
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is damaged, or is not a training state: {error}") from error
        raise ValueError(
            f"{path} has format version {version}, and this mxfour reads up to {FORMAT_VERSION}"
        )


class Folder(RunFolder):
    """An adapter's."""

    check_settings = Settings

    def save(
        self, state: State, tensors: dict[str, Tensor], model: Any, start: Path | None
    ) -> None:
        """The state and then the adapter, each file whole or as it was. The adapter has the
        tokenizer's files of the one that it started from."""
        tensors = {name: tensor.cpu() for name, tensor in tensors.items()}
        adapter = {
            k.removeprefix("adapter/"): v for k, v in tensors.items() if k.startswith("adapter/")
        }
        inherited = tokenizer_files(start) if start else []
        own = [ADAPTER_CONFIG, ADAPTER_WEIGHTS, *inherited]
        best = [f"{BEST}/{name}" for name in own] if is_best(state.log) else []
        with self.staging(STATE, *own, *best) as scratch:
            self.write_state(scratch, state, tensors)
            model.save_pretrained(scratch, state_dict=adapter, save_embedding_layers=False)
            for name in inherited:
                shutil.copyfile(Path(start or "", name), scratch / name)
            for name, copy in zip(own, best, strict=False):
                shutil.copyfile(scratch / name, scratch / copy)
            if self.holds_another_run:
                for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
                    (self.path / BEST / name).unlink(missing_ok=True)
        if (self.path / _FORMAT_1).exists():
            (self.path / _FORMAT_1).replace(self.path / FORMAT_1_KEPT)
        if self.holds_another_run:
            (self.path / FORMAT_1_KEPT).unlink(missing_ok=True)
            self.holds_another_run = False
