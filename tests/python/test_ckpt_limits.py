"""Files that are built to be costly end in a refusal, within 512 MB."""

import resource
import signal
import struct
import subprocess
import time
from pathlib import Path

import pytest
import torch
from checkpoints import edit_config
from mxfour._ckpt import find_program
from mxfour.models.generated import write_gpt_oss_weights

ROOM = 63 * 2**20


def filled(before, item, after):
    return before + item * (ROOM // len(item)) + after


def numbered(pattern):
    return ",".join(pattern % index for index in range(ROOM // len(pattern % 10**6 + ",")))


def safetensors(header):
    return struct.pack("<Q", len(header)) + header.encode()


def gguf(tensors, keys, rest):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + rest


ENTRY = '{"dtype":"U8","shape":[0,0,0,0,0,0,0,0],"data_offsets":[0,0]}'
FILES = {
    "one string": ("config.json", lambda: filled('{"a":"', "x", '"}')),
    "line breaks": ("config.json", lambda: filled("{", "\n", "?")),
    "objects": ("config.json", lambda: filled('{"a":[', '{"":""},', "0]}")),
    "long keys": ("config.json", lambda: "{" + numbered('"%060d":"' + "v" * 60 + '"') + "}"),
    "merges": ("tokenizer.json", lambda: filled('{"model":{"merges":[', '"",', '""]}}')),
    "an index": (
        "model.safetensors.index.json",
        lambda: '{"weight_map":{' + numbered('"%d":"f"') + "}}",
    ),
    "tensors": ("model.safetensors", lambda: safetensors("{" + numbered('"%d":' + ENTRY) + "}")),
    "names": ("model.safetensors", lambda: safetensors("{" + numbered('"%0120d":' + ENTRY) + "}")),
    "a count": ("a.gguf", lambda: gguf(2**60, 0, b"")),
    "a list": ("a.gguf", lambda: gguf(0, 1, struct.pack("<QIIQ", 0, 9, 8, 2**50) + bytes(ROOM))),
    "records": (
        "a.gguf",
        lambda: gguf(400_000, 0, (struct.pack("<Q", 120) + bytes(136)) * 400_000),
    ),
}


def within_512_mb():
    resource.setrlimit(resource.RLIMIT_AS, (512 * 10**6,) * 2)


@pytest.mark.parametrize("case", FILES)
def test_refused_within_the_bound(ckpt, scratch_gpt_oss, out, case):
    name, make = FILES[case]
    path, content = scratch_gpt_oss / name, make()
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    source = path if name == "a.gguf" else scratch_gpt_oss
    said = ckpt("convert", source, "--outfile", out, status=1, preexec_fn=within_512_mb)
    assert said.startswith(f"mxfour-ckpt: {scratch_gpt_oss}")  # and not for want of memory
    path.unlink()


def test_a_kill_leaves_the_earlier_output_and_nothing_else(ckpt, scratch_gpt_oss, out):
    edit_config(scratch_gpt_oss, hidden_size=1024, intermediate_size=2048)
    write_gpt_oss_weights(scratch_gpt_oss, torch.Generator().manual_seed(0))
    out.write_text("GGUF, earlier")
    words = [find_program(), "convert", scratch_gpt_oss, "--outfile", out, "--experts=bf16"]
    with subprocess.Popen(words) as process:
        status = Path(f"/proc/{process.pid}/status")
        while "Threads:\t1\n" in status.read_text() and process.poll() is None:
            time.sleep(0.001)  # the threads start once the header is written
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert [path.read_text() for path in out.parent.iterdir()] == ["GGUF, earlier"]
