"""A folder that one process writes, each file whole or not at all."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

_SCRATCH = ".partial"


class OutFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @contextmanager
    def locked(self) -> Iterator[None]:
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"{self.path} is a file; --out must name a folder")
        is_new = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        handle = os.open(self.path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                is_new = False
                raise RuntimeError(f"another run is writing to {self.path}") from None
            except OSError:
                pass  # some network file systems have no such locks
            yield
        finally:
            if is_new and not any(self.path.iterdir()):
                self.path.rmdir()
            os.close(handle)

    def has_files(self, *apart_from: Path) -> bool:
        return any(path not in (self.path / _SCRATCH, *apart_from) for path in self.path.iterdir())

    def replace(self, name: str, content: bytes) -> None:
        with self.staging(name) as scratch:
            (scratch / name).write_bytes(content)

    @contextmanager
    def staging(self, *names: str) -> Iterator[Path]:
        """Gives a folder to write these files in, and then moves them here in their order."""
        scratch = self.path / _SCRATCH
        shutil.rmtree(scratch, ignore_errors=True)
        for name in names:
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            try:
                yield scratch
            except SafetensorError as error:
                raise OSError(f"could not save to {self.path}: {error}") from error
            for name in names:
                like = old if (old := self._replaced_by(name)).exists() else scratch  # the umask's
                (scratch / name).chmod(like.stat().st_mode & 0o666)
                _sync(scratch / name)
            for name in names:
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                (scratch / name).replace(self.path / name)
                _sync((self.path / name).parent)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def _replaced_by(self, name: str) -> Path:
        return self.path / name


def _sync(path: Path) -> None:
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)
