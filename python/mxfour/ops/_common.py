"""What every op does with its input and its `out=`."""

import torch
from torch import Tensor


def as_bf16(op: str, x: Tensor) -> Tensor:
    """The kernels read BF16. Like PyTorch's own products, they cast only under autocast."""
    if x.dtype == torch.bfloat16:
        return x
    if x.is_floating_point() and torch.is_autocast_enabled(x.device.type):
        return x.to(torch.bfloat16)
    raise TypeError(f"{op}: x must be bfloat16 (or run under autocast), got {x.dtype}")


def wants_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def is_recording() -> bool:
    """Neither a tracer nor a CUDA graph can follow work that is planned on the host."""
    return (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()  # type: ignore[attr-defined]
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


def check_out(
    op: str, out: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> None:
    if out.shape != shape or out.dtype != dtype or out.device != device:
        raise ValueError(
            f"{op}: out must be {dtype} with shape {list(shape)} on {device}, "
            f"got {out.dtype} with shape {list(out.shape)} on {out.device}"
        )
    if any(size > 1 and stride == 0 for size, stride in zip(shape, out.stride(), strict=True)):
        raise ValueError(f"{op}: out must not overlap itself, got strides {list(out.stride())}")


def check_device(op: str, device: torch.device, **tensors: Tensor) -> None:
    """The library checks too, but a call with a meta tensor would never reach it."""
    for name, tensor in tensors.items():
        if tensor.device != device:
            raise ValueError(f"{op}: {name} must be on {device}, got {tensor.device}")


def written(out: Tensor) -> Tensor:
    """Tells autograd that a kernel has overwritten `out`, in case it had saved the old values."""
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(out)
    return out


def deliver(result: Tensor, out: Tensor | None) -> Tensor:
    """Puts a result that could not be written in place into `out`, with its autograd history."""
    return result if out is None else out.copy_(result)


def check_floats(
    op: str, name: str, tensor: Tensor, shape: tuple[int, ...], device: torch.device
) -> None:
    if not tensor.is_floating_point():
        raise TypeError(f"{op}: {name} must be floating-point, got {tensor.dtype}")
    if tensor.shape != shape:
        raise ValueError(f"{op}: {name} must have shape {list(shape)}, got {list(tensor.shape)}")
    if tensor.device != device:
        check_device(op, device, **{name: tensor})


def as_floats(
    op: str, name: str, tensor: Tensor, shape: tuple[int, ...], device: torch.device
) -> Tensor:
    check_floats(op, name, tensor, shape, device)
    return tensor.float().contiguous()


def check_rows(op: str, name: str, tensor: Tensor, axes: str) -> None:
    """For the ops that take BF16 or FP32. `axes` is such as "..., n, H"."""
    if tensor.dtype not in (torch.bfloat16, torch.float32):
        raise TypeError(f"{op}: {name} must be bfloat16 or float32, got {tensor.dtype}")
    shape, least = tensor.shape, axes.count(",")
    if len(shape) < least or (0 in shape and 0 in shape[-least:]):
        raise ValueError(f"{op}: {name} must have shape [{axes}], got {list(tensor.shape)}")


def check_integers(op: str, name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{op}: {name} must be int32 or int64, got {tensor.dtype}")
    check_device(op, device, **{name: tensor})
