"""How much memory a device has left."""

from pathlib import Path

import psutil
import torch


def free_bytes(device: torch.device, gpu_slack: int) -> int:
    """`gpu_slack` is left for kernels' code, the allocator's gaps and CUDA graphs."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached - gpu_slack
    free = psutil.virtual_memory().available
    for name in ("memory.max", "memory/memory.limit_in_bytes"):  # a container's own limit
        path = Path("/sys/fs/cgroup", name)
        if path.exists() and (limit := path.read_text().strip()).isdigit():
            free = min(free, int(limit) - psutil.Process().memory_info().rss)
    return free
