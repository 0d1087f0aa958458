"""`mxfour doctor`: what is installed, and which kernels will run."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

import mxfour
from mxfour._ckpt import find_program
from mxfour._native import native

_PACKAGES = ("torch", "transformers", "peft", "accelerate", "safetensors")


def doctor() -> None:
    for name, value in _findings():
        print(f"{name:<14}{value}")


def _findings() -> Iterator[tuple[str, str]]:
    yield "mxfour", mxfour.__version__
    yield "Python", f"{platform.python_version()} on {platform.system()}"
    for package in _PACKAGES:
        try:
            yield package, version(package)
        except PackageNotFoundError:
            yield package, "is missing; install mxfour again with its dependencies"
    try:
        yield "converter", find_program()
    except FileNotFoundError as error:
        yield "converter", str(error)

    yield "CPU", f"{_processor()}, {torch.get_num_threads()} threads"
    yield "  kernels", _choice(mxfour.available_kernels("cpu"))
    if driver := _driver():
        needed = max(native.cuda_major(), int((torch.version.cuda or "0").partition(".")[0]))
        found = f"for CUDA {driver // 1000}.{driver % 1000 // 10}"
        if driver // 1000 < needed:
            advice = f"update it, or install PyTorch and mxfour with CUDA {driver // 1000}"
            yield "driver", f"{found}, which is too old for CUDA {needed}; {advice}"
            return
        yield "driver", found
    if not torch.cuda.is_available():
        yield "GPU", "PyTorch sees none" if torch.version.cuda else "this PyTorch has no CUDA"
        return
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        sizes = f"SM{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB"
        yield f"cuda:{index}", f"{card.name}, {sizes}, CUDA {torch.version.cuda}"
        why = "they need SM80 or later" if card.major < 8 else "install again with nvcc on the PATH"
        yield "  kernels", _choice(mxfour.available_kernels(f"cuda:{index}")) or f"none: {why}"


def _driver() -> int:
    """The newest CUDA that it runs, such as 12080 for 12.8. Without a driver, 0."""
    version = ctypes.c_int()
    with suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value


def _choice(kernels: list[str]) -> str:
    return "".join(kernels[:1]) + (f" (also {', '.join(kernels[1:])})" if kernels[1:] else "")


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return ", ".join(filter(None, (next(names, ""), platform.machine())))
