"""mxfour-ckpt on a generated gpt-oss, beside a plain copy of the same files."""

import os
import re
import shutil
import subprocess
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers import GptOssConfig

from mxfour._ckpt import find_program
from mxfour.bench.setup import Results
from mxfour.bench.shapes import MODELS
from mxfour.models.generated import write_gpt_oss_weights, write_small_gpt_oss


def bench(arguments: Namespace) -> None:
    """Works in the temporary folder, which needs room for 5.2 times the packed model."""
    results = Results(arguments.json, cores=os.cpu_count(), method="cold page cache, final sync")
    for name in arguments.shapes or ["gpt-oss-20b"]:
        print(f"\n{name:<28}{'seconds':>9}{'GB read':>9}{'written':>9}{'peak MB':>9}")
        with tempfile.TemporaryDirectory(prefix="mxfour-") as scratch:
            for job, row in _jobs(Path(scratch), MODELS[name]):
                print(
                    f"{job:<28}{row['seconds']:>9.1f}{row['read'] / 1e9:>9.1f}"
                    f"{row['written'] / 1e9:>9.1f}{row['resident'] / 1e6:>9.0f}",
                    flush=True,
                )
                results.add({"model": name, "job": job, **row})


def _jobs(scratch: Path, sizes: dict[str, int]) -> Iterator[tuple[str, dict[str, Any]]]:
    packed, back, wide = (scratch / name for name in ("packed", "back", "wide"))
    copy, gguf = scratch / "copy", scratch / "model.gguf"
    write_small_gpt_oss(packed)  # for its tokenizer
    for path in packed.glob("model*"):
        path.unlink()
    GptOssConfig(**sizes).save_pretrained(packed)
    write_gpt_oss_weights(packed, torch.Generator().manual_seed(0))

    def convert(source: Path, target: Path, *flags: str) -> dict[str, Any]:
        return _time(
            [find_program(), "convert", source, "--outfile", target, *flags], source, target
        )

    yield "cat", _time(["sh", "-c", 'cat "$0"/model* > "$1"', packed, copy], packed, copy)
    copy.unlink()
    yield "folder to GGUF", convert(packed, gguf)
    shutil.rmtree(packed)
    yield "GGUF to folder", convert(gguf, back)
    gguf.unlink()
    yield "MXFP4 to BF16, folders", convert(back, wide, "--experts", "bf16")
    yield "BF16 to MXFP4, folders", convert(wide, packed, "--experts", "mxfp4")
    subprocess.run([find_program(), "diff", back, packed], check=True, stdout=subprocess.DEVNULL)


def _time(words: list[str | Path], source: Path, target: Path) -> dict[str, Any]:
    os.sync()
    for path in _files(source):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start, resident = time.perf_counter(), 0
    with subprocess.Popen(words, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:  # getrusage() would count this process's pages in
            with suppress(OSError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                resident = max([resident, *map(int, re.findall(r"VmHWM:\s*(\d+)", status))])
            time.sleep(0.02)
    if process.returncode != 0:
        raise RuntimeError(f"{words[0]} failed with status {process.returncode}")
    os.sync()
    seconds = time.perf_counter() - start
    read, written = (sum(file.stat().st_size for file in _files(path)) for path in (source, target))
    return {"seconds": seconds, "read": read, "written": written, "resident": 1024 * resident}


def _files(path: Path) -> list[Path]:
    return list(path.iterdir()) if path.is_dir() else [path]
