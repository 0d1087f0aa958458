"""How much memory a device has left."""

from pathlib import Path

import psutil
import torch


def is_in_host_memory(device: torch.device) -> bool:
    """As a CPU is, and the GPU of a DGX Spark or a Jetson."""
    return device.type != "cuda" or bool(torch.cuda.get_device_properties(device).is_integrated)


def free_bytes(device: torch.device, gpu_slack: int) -> int:
    """`gpu_slack` is left for kernels' code, the allocator's gaps and CUDA graphs."""
    if device.type != "cuda":
        return _free_on_host()
    # CUDA counts the cache of files as used, and loading a model has just filled that.
    free = _free_on_host() if is_in_host_memory(device) else torch.cuda.mem_get_info(device)[0]
    return (
        free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device) - gpu_slack
    )


def _free_on_host() -> int:
    free = psutil.virtual_memory().available
    for name in ("memory.max", "memory/memory.limit_in_bytes"):  # a container's own limit
        path = Path("/sys/fs/cgroup", name)
        if path.exists() and (limit := path.read_text().strip()).isdigit():
            free = min(free, int(limit) - psutil.Process().memory_info().rss)
    return free
