"""What a conversion carries along, and that it loses no file."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import mxfour
import numpy as np
import psutil
import pytest
import torch
from checkpoints import edit_config, logits_of, some_ids, tensors_of
from ggufs import decoded, gguf, keys_of, stored
from mxfour._ckpt import find_program
from mxfour.models.generated import write_gpt_oss_weights
from transformers import AutoTokenizer


def enlarge(folder):
    edit_config(folder, hidden_size=1024, intermediate_size=2048)
    write_gpt_oss_weights(folder, torch.Generator().manual_seed(0))


def wait_for(condition):
    for _ in range(60_000):
        if found := condition():
            return found
        time.sleep(0.001)
    pytest.fail("it never happened")


def hold(pid):
    """Stops a conversion once it has checked its output, and has begun to write."""
    wait_for(lambda: psutil.Process(pid).num_threads() > 1)
    os.kill(pid, signal.SIGSTOP)


def test_only_a_gguf_is_replaced_and_keeps_its_mode(ckpt, small_gpt_oss, out):
    (other := out.with_name("model.safetensors")).write_text("weights")
    assert "exists and is not a GGUF" in ckpt(
        "convert", small_gpt_oss, "--outfile", other, status=1
    )
    assert other.read_text() == "weights"
    out.touch(0o600)
    ckpt("convert", small_gpt_oss, "--outfile", out)
    assert out.stat().st_mode & 0o777 == 0o600


def test_of_two_conversions_into_one_folder_the_later_is_refused(
    ckpt, scratch_gpt_oss, small_gpt_oss, tmp_path
):
    enlarge(scratch_gpt_oss)
    words = [
        find_program(),
        "convert",
        scratch_gpt_oss,
        "--outfile",
        tmp_path / "new",
        "--experts=bf16",
    ]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as slow:
        hold(slow.pid)
        ckpt("convert", small_gpt_oss, "--outfile", tmp_path / "new")
        slow.send_signal(signal.SIGCONT)
        assert "exists, and is not an empty folder" in slow.communicate()[1]
    ckpt("diff", small_gpt_oss, tmp_path / "new")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_program_ends_with_the_command(scratch_gpt_oss, out, number):
    enlarge(scratch_gpt_oss)
    words = [
        sys.executable,
        "-m",
        "mxfour",
        "convert",
        scratch_gpt_oss,
        "--outfile",
        out,
        "--experts=bf16",
    ]
    with subprocess.Popen(words) as command:
        (child,) = wait_for(
            lambda: [own for own in psutil.Process(command.pid).children() if is_writing(own)]
        )
        command.send_signal(number)
    wait_for(lambda: not is_writing(child))
    assert not list(out.parent.iterdir())


def is_writing(process):
    try:
        return process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False


def test_a_signal_leaves_no_copy_of_a_gguf(ckpt, small_gpt_oss, out, tmp_path):
    ckpt("convert", small_gpt_oss, "--outfile", out)
    (scratch := tmp_path / "scratch").mkdir()
    program = """if 1:
        import os, sys, mxfour._ckpt
        with mxfour._ckpt.opened(sys.argv[1]) as folder:
            assert (folder / "model.safetensors").exists()
            os.killpg(0, 15)"""
    environment = os.environ | {"TMPDIR": str(scratch)}
    done = subprocess.run(
        [sys.executable, "-c", program, out], env=environment, start_new_session=True, check=False
    )
    assert done.returncode == -signal.SIGTERM
    wait_for(lambda: not list(scratch.iterdir()))


def test_output_that_is_not_written_is_a_failure(small_gpt_oss):
    with Path("/dev/full").open("w") as full:
        done = subprocess.run(
            [find_program(), "inspect", "--json", small_gpt_oss], stdout=full, check=False
        )
    assert done.returncode == 1


def test_templates_and_licences_come_along(ckpt, scratch_gpt_oss, out, tmp_path):
    folder, settings = scratch_gpt_oss, scratch_gpt_oss / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"chat_template": "stale"}))
    (folder / "additional_chat_templates").mkdir()
    for name in ("additional_chat_templates/tool_use.jinja", "LICENSE", "USAGE_POLICY"):
        (folder / name).write_text(name)
    expected = AutoTokenizer.from_pretrained(folder).chat_template
    assert expected["default"] != "stale"
    ckpt("convert", folder, "--outfile", out)
    assert keys_of(out)["tokenizer.chat_template"][1] == expected["default"]
    for source, copy in ((out, tmp_path / "back"), (folder, tmp_path / "copy")):
        ckpt("convert", source, "--outfile", copy)
        assert AutoTokenizer.from_pretrained(copy).chat_template == expected
    assert [(copy / name).read_text() for name in ("LICENSE", "USAGE_POLICY")] == [
        "LICENSE",
        "USAGE_POLICY",
    ]


@pytest.mark.parametrize("truncates", [True, False])
def test_yarns_truncation_goes_there_and_back(ckpt, scratch_gpt_oss, out, tmp_path, truncates):
    rope = json.loads((scratch_gpt_oss / "config.json").read_text())["rope_parameters"]
    edit_config(scratch_gpt_oss, rope_parameters=rope | {"truncate": truncates})
    ckpt("convert", scratch_gpt_oss, "--outfile", out)
    assert mxfour.load(out, "cpu").config.rope_parameters["truncate"] is truncates


def test_shards_without_an_index_load(scratch_gpt_oss, small_gpt_oss):
    (scratch_gpt_oss / "model.safetensors.index.json").unlink()
    first, second = (
        logits_of(mxfour.load(own, "cpu"), some_ids()) for own in (scratch_gpt_oss, small_gpt_oss)
    )
    assert first.equal(second)


@pytest.mark.parametrize(
    "name", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
)
def test_ggmls_quantised_types_are_read(ckpt, scratch_gpt_oss, out, tmp_path, name):
    """Random blocks in place of the embedding and the head, against the format's own decoder."""
    edit_config(scratch_gpt_oss, hidden_size=256)
    write_gpt_oss_weights(scratch_gpt_oss, torch.Generator().manual_seed(0))
    ckpt("convert", scratch_gpt_oss, "--outfile", out)
    kind, reader = gguf.GGMLQuantizationType[name], gguf.GGUFReader(out)
    writer = gguf.GGUFWriter(quantised := tmp_path / "quantised.gguf", "gpt-oss")
    for key, (types, value) in keys_of(out).items():
        if key != "general.architecture":
            writer.add_key_value(
                key, value or ["a b"] if isinstance(value, list) else value, *types
            )
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(256, size=(4000, size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        blocks = blocks[np.abs(gguf.dequantize(blocks, kind)).max(1) < 1e6][
            : 259 * 256 // values
        ].reshape(259, -1)
    for tensor in reader.tensors:
        is_table = tensor.name in ("token_embd.weight", "output.weight")
        writer.add_tensor(
            tensor.name,
            blocks if is_table else tensor.data,
            raw_dtype=kind if is_table else tensor.tensor_type,
        )
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()

    ckpt("convert", quantised, "--outfile", tmp_path / "back", "--outtype=f32")
    assert tensors_of(tmp_path / "back")["lm_head.weight"].equal(
        decoded(quantised)["output.weight"]
    )
    ckpt("convert", quantised, "--outfile", out)
    assert stored(out) == stored(quantised)


def test_a_build_without_its_json_library_stops_with_the_command(tmp_path):
    cmake = shutil.which("cmake", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    words = [cmake, "-S", Path(__file__).parents[2], "-B", tmp_path, "-DMXFOUR_CUDA=OFF"]
    words.append("-DCMAKE_DISABLE_FIND_PACKAGE_nlohmann_json=ON")
    words.append("-DCMAKE_FIND_USE_CMAKE_SYSTEM_PATH=OFF")
    with socket.socket() as closed:  # as a proxy, so that the download fails
        closed.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{closed.getsockname()[1]}"
        offline = os.environ | {"https_proxy": proxy, "no_proxy": "none"}
        done = subprocess.run(words, env=offline, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert "apt-get install nlohmann-json3-dev" in " ".join(done.stderr.split())
