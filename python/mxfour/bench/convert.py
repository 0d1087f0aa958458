"""mxfour-ckpt on a generated model, beside a plain copy of the same files."""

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
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, GptOssConfig

from mxfour._ckpt import find_program
from mxfour.bench.setup import Results
from mxfour.bench.shapes import MODELS, QWEN3
from mxfour.bench.whole import config_of
from mxfour.models.generated import write_gpt_oss_weights, write_small_gpt_oss

QWEN3_LAYERS = 6  # of 48, which would take 120 GB


def bench(arguments: Namespace) -> None:
    """Works in the temporary folder, which needs room for 5.2 times the packed model."""
    results = Results(arguments.json, cores=os.cpu_count(), method="cold page cache, final sync")
    for name in arguments.shapes or ["gpt-oss-20b"]:
        print(f"\n{name:<28}{'seconds':>9}{'GB read':>9}{'written':>9}{'peak MB':>9}")
        with tempfile.TemporaryDirectory(prefix="mxfour-") as scratch:
            folder = Path(scratch)
            for job, row in _qwens_jobs(folder) if name == QWEN3 else _jobs(folder, MODELS[name]):
                print(
                    f"{job:<28}{row['seconds']:>9.1f}{row['read'] / 1e9:>9.1f}"
                    f"{row['written'] / 1e9:>9.1f}{row['resident'] / 1e6:>9.0f}",
                    flush=True,
                )
                results.add({"model": name, "job": job, **row})


def _jobs(scratch: Path, sizes: dict[str, int]) -> Iterator[tuple[str, dict[str, Any]]]:
    packed, back, wide = (scratch / name for name in ("packed", "back", "wide"))
    gguf = scratch / "model.gguf"
    _begin(packed, GptOssConfig(**sizes))
    write_gpt_oss_weights(packed, torch.Generator().manual_seed(0))
    yield "cat", _copy(packed)
    yield "folder to GGUF", _convert(packed, gguf)
    shutil.rmtree(packed)
    yield "GGUF to folder", _convert(gguf, back)
    gguf.unlink()
    yield "MXFP4 to BF16, folders", _convert(back, wide, "--experts", "bf16")
    yield "BF16 to MXFP4, folders", _convert(wide, packed, "--experts", "mxfp4")
    subprocess.run([find_program(), "diff", back, packed], check=True, stdout=subprocess.DEVNULL)


def _qwens_jobs(scratch: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    wide, gguf, config = scratch / "wide", scratch / "model.gguf", config_of(QWEN3)
    config.num_hidden_layers = QWEN3_LAYERS
    _begin(wide, config)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    generator = torch.Generator().manual_seed(0)
    for index, (name, like) in enumerate(model.state_dict().items()):
        values = torch.empty_like(like, device="cpu").normal_(0, 0.02, generator=generator)
        save_file({name: values}, wide / f"model-{index}.safetensors")
    yield "cat", _copy(wide)
    yield "folder to GGUF", _convert(wide, gguf)
    gguf.unlink()
    yield "the same with --quantize", _convert(wide, gguf, "--quantize")


def _begin(folder: Path, config: Any) -> None:
    write_small_gpt_oss(folder)  # for its tokenizer
    for path in folder.glob("model*"):
        path.unlink()
    config.save_pretrained(folder)


def _copy(folder: Path) -> dict[str, Any]:
    copy = folder.with_name("copy")
    row = _time(["sh", "-c", 'cat "$0"/model* > "$1"', folder, copy], folder, copy)
    copy.unlink()
    return row


def _convert(source: Path, target: Path, *flags: str) -> dict[str, Any]:
    return _time([find_program(), "convert", source, "--outfile", target, *flags], source, target)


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
