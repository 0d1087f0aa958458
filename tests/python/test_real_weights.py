"""A trained model's experts and the activations that reach them, against FP64.

For a machine without the Hub, `python tests/python/test_real_weights.py DIR` records the layers
elsewhere, and MXFOUR_RECORDED_LAYERS names that folder.
"""

import os
import sys
from pathlib import Path
from pydoc_data.topics import topics

import mxfour
import pytest
from mxfour._hub import locate
from mxfour.generated import ExpertWeights
from mxfour.models._peft_layers import adopt_linears
from safetensors.torch import load_file, save_file
from support import TOLERANCE, on, relative_error, with_gradients
from transformers import AutoTokenizer

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
LAYERS = (0, 6, 12, 23)


def record(source, folder):
    """Each layer's weights, inputs and output gradient on 192 tokens of Python's manual."""
    model = mxfour.load(source, "cpu", quantize=True)
    ids = AutoTokenizer.from_pretrained(source)(
        topics["exceptions"], return_tensors="pt"
    ).input_ids[:, :192]
    calls = {}

    def keep(module, inputs, out):
        out.retain_grad()
        calls[module] = (*inputs, out)

    blocks = {layer: model.model.layers[layer].block_sparse_moe.experts for layer in LAYERS}
    for block in blocks.values():
        block.register_forward_hook(keep)
    adopt_linears(model.requires_grad_(False))  # or the backward pass takes minutes on some CPUs
    model.enable_input_require_grads()
    model(ids, labels=ids).loss.backward()
    for layer, block in blocks.items():
        (x, chosen, weights, out), (gate_up, down) = calls[block], block.packed()
        tensors = {"x": x, "ids": chosen, "weights": weights, "grad": out.grad}
        tensors |= {
            "gate_up": gate_up.codes,
            "gate_up_scales": gate_up.scales,
            "down": down.codes,
            "down_scales": down.scales,
        }
        save_file(
            {name: tensor.detach().contiguous() for name, tensor in tensors.items()},
            folder / f"layer-{layer}.safetensors",
        )


@pytest.fixture(scope="module")
def layers(tmp_path_factory):
    if not (folder := os.environ.get("MXFOUR_RECORDED_LAYERS")):
        try:
            source = locate(MODEL)
        except FileNotFoundError:
            pytest.skip(f"needs {MODEL} from the Hub")
        record(source, folder := tmp_path_factory.mktemp("layers"))
    solved = {}
    for file in sorted(Path(folder).glob("layer-*.safetensors")):
        t = load_file(file)
        gate_up = mxfour.Packed(t["gate_up"], t["gate_up_scales"])
        block = ExpertWeights(
            gate_up[:, 0::2], gate_up[:, 1::2], mxfour.Packed(t["down"], t["down_scales"]), "silu"
        )
        expected = with_gradients(
            block.reference, t["x"].double(), t["ids"], t["weights"].double(), t["grad"]
        )
        solved[file.stem] = block, (t["x"], t["ids"], t["weights"], t["grad"]), expected
    assert solved, f"{folder} holds no recorded layer"
    return solved


def test_real_layers_match_fp64(path, layers):
    for name, (block, inputs, expected) in layers.items():
        actual = with_gradients(block.module(path), *on(path, inputs))
        errors = [relative_error(a, e) for a, e in zip(actual, expected, strict=True)]
        print(name, "output, grad x, grad weights:", *(f"{error:.1e}" for error in errors))
        assert all(error <= TOLERANCE for error in errors), name


if __name__ == "__main__":
    record(locate(MODEL), Path(sys.argv[1]))
