"""Reading GGUFs with the `gguf` package alone."""

import subprocess

import numpy as np
import pytest
import torch

gguf = pytest.importorskip("gguf")


PROMPT = "Past the sliding window of 128 tokens, here of one byte each. " * 3


def llama_logits(model, *flags):
    """llama.cpp's, for the prompt's last token."""
    words = ["llama-debug", "-m", model, "-p", PROMPT, "-c", "512", "-fa", "off", *flags]
    words += ["--save-logits", "--logits-output-dir", model.parent]
    subprocess.run(words, check=True, capture_output=True)
    return torch.from_numpy(np.fromfile(model.parent / f"llamacpp-{model.stem}.bin", np.float32))


def distance(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def keys_of(path):
    fields = gguf.GGUFReader(path).fields
    return {
        name: (f.types, f.contents()) for name, f in fields.items() if not name.startswith("GGUF.")
    }


def stored(*paths):
    tensors = [tensor for path in paths for tensor in gguf.GGUFReader(path).tensors]
    return {t.name: (t.tensor_type.name, t.shape.tolist(), t.data.tobytes()) for t in tensors}


def decoded(path):
    def values(tensor):
        is_integer = tensor.tensor_type.name == "I32"
        return tensor.data if is_integer else gguf.dequantize(tensor.data, tensor.tensor_type)

    return {t.name: torch.from_numpy(values(t).copy()) for t in gguf.GGUFReader(path).tensors}
