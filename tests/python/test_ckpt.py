"""mxfour-ckpt, against the reference conversions and the `gguf` and `safetensors` packages."""

import json
import lzma
import math
import os
import resource
import shutil
import struct
import subprocess
import sys

import numpy as np
import pytest
import torch
from checkpoints import edit_config, edit_tensors, expand_experts, tensors_of
from ggufs import decoded, gguf, keys_of, stored

EXPERTS = "model.layers.1.mlp.experts"
Q_PROJ = "model.layers.0.self_attn.q_proj.weight"


@pytest.mark.parametrize(
    ("source", "outtype"), [("hf", "bf16"), ("hf", "q8_0"), ("split-shards", "bf16")]
)
def test_equals_the_reference_conversions(ckpt, data, out, source, outtype):
    folder = data / "tiny-gpt-oss"
    ckpt("convert", folder / source, "--outfile", out.parent / "{ftype}.gguf", "--outtype", outtype)
    ours, theirs = out.parent / f"{outtype}.gguf", folder / f"{source}-{outtype}.gguf"
    assert stored(ours) == stored(theirs)
    first, second = (
        {n: v for n, v in keys_of(path).items() if n == "general.file_type" or "general." not in n}
        for path in (ours, theirs)
    )
    assert first.pop("gpt-oss.rope.scaling.yarn_truncate")[1] is False
    assert first == second
    ckpt("diff", folder / source, theirs, status=0 if outtype == "bf16" else 1)


def test_the_published_tokenizer(ckpt, data, out, tmp_path):
    folder = tmp_path / "source"
    folder.mkdir()
    for name in ("config.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copyfile(data / "gpt-oss-20b" / name, folder / name)
    packed = (data / "gpt-oss-20b" / "tokenizer.json.xz").read_bytes()
    (folder / "tokenizer.json").write_bytes(lzma.decompress(packed))
    ckpt("convert", folder, "--outfile", out, "--vocab-only")
    keys = json.loads(ckpt("inspect", out, "--json"))["keys"]
    assert keys["tokenizer.ggml.tokens"] == "(201088 items)"
    assert keys["tokenizer.ggml.merges"] == "(446189 items)"
    assert keys["tokenizer.ggml.pre"] == "gpt-4o"
    ids = [keys[f"tokenizer.ggml.{name}_token_id"] for name in ("bos", "eos", "padding")]
    assert ids == [199998, 200002, 199999]


def test_gate_and_up_come_apart_in_ggmls_blocks(ckpt, scratch_gpt_oss, out):
    def plant(tensors):
        codes = torch.cat([torch.arange(16), torch.arange(16).flip(0)])
        tensors[f"{EXPERTS}.gate_up_proj_blocks"][0, 1, 0] = codes[0::2] | codes[1::2] << 4
        tensors[f"{EXPERTS}.gate_up_proj_scales"][0, 1, 0] = 127

    edit_tensors(scratch_gpt_oss, plant)
    ckpt("convert", scratch_gpt_oss, "--outfile", out)
    assert stored(out)["blk.1.ffn_up_exps.weight"][2].startswith(bytes.fromhex("7FF0E1D2"))
    expand_experts(source := tensors_of(scratch_gpt_oss))
    values = decoded(out)
    for side, name in enumerate(("gate", "up")):
        weight, bias = (
            source[f"{EXPERTS}.gate_up_proj{part}"][..., side::2] for part in ("", "_bias")
        )
        assert torch.equal(values[f"blk.1.ffn_{name}_exps.weight"], weight.mT.float())
        assert torch.equal(values[f"blk.1.ffn_{name}_exps.bias"], bias.float())


@pytest.mark.parametrize("outtype", ["f32", "f16", "bf16", "q8_0"])
def test_each_type_rounds_as_the_gguf_package_does(ckpt, scratch_gpt_oss, out, outtype):
    generator = torch.Generator().manual_seed(0)
    values = torch.randn((128, 128), generator=generator) * torch.logspace(-9, 4, 128)[:, None]
    edit_tensors(scratch_gpt_oss, lambda tensors: tensors.update({Q_PROJ: values}))
    ckpt("convert", scratch_gpt_oss, "--outfile", out, "--outtype", outtype)
    kind = gguf.GGMLQuantizationType[outtype.upper()]
    expected = (kind.name, [128, 128], gguf.quantize(values.numpy(), kind).tobytes())
    assert stored(out)["blk.0.attn_q.weight"] == expected


def test_unpacked_experts_follow_the_type_or_are_packed(ckpt, small_gpt_oss, scratch_gpt_oss, out):
    edit_tensors(scratch_gpt_oss, expand_experts)  # its config still says mxfp4
    for flags, kind, file_type in (((), "BF16", 32), (("--experts", "mxfp4"), "MXFP4", 38)):
        said = ckpt("convert", scratch_gpt_oss, "--outfile", out, *flags)
        assert ("--experts mxfp4 packs them" in said) == (not flags)
        assert stored(out)["blk.0.ffn_gate_exps.weight"][0] == kind
        assert keys_of(out)["general.file_type"][1] == file_type
        assert "0 differences" in ckpt("diff", small_gpt_oss, out)


def test_tensors_of_several_pieces(ckpt, tmp_path, small_gpt_oss, out):
    from mxfour.models.generated import write_gpt_oss_weights

    folder = shutil.copytree(
        small_gpt_oss, tmp_path / "wide", ignore=shutil.ignore_patterns("model*")
    )
    sizes = {"hidden_size": 1504, "intermediate_size": 1440, "num_local_experts": 2}
    edit_config(folder, **sizes, num_experts_per_tok=1, num_hidden_layers=1, layer_types=None)
    write_gpt_oss_weights(folder, torch.Generator().manual_seed(0))
    ckpt("convert", folder, "--outfile", out)
    edit_tensors(folder, expand_experts)
    up = tensors_of(folder)["model.layers.0.mlp.experts.gate_up_proj"][..., 1::2].mT
    assert torch.equal(decoded(out)["blk.0.ffn_up_exps.weight"], up.float())
    assert "0 differences" in ckpt("diff", folder, out)


def test_shards_names_and_a_dry_run(ckpt, small_gpt_oss, out, tmp_path):
    assert "Would write" in ckpt("convert", small_gpt_oss, "--outfile", out, "--dry-run")
    assert not list(out.parent.iterdir())
    (tmp_path / "about.json").write_text(
        '{"general.name": "Né", "general.tags": ["a", "b"]}', encoding="utf-16"
    )
    ckpt("convert", small_gpt_oss, "--outfile", out, "--metadata", tmp_path / "about.json")
    assert [keys_of(out)[f"general.{name}"][1] for name in ("name", "tags")] == ["Né", ["a", "b"]]

    ckpt(
        "convert",
        small_gpt_oss,
        "--outfile",
        out,
        "--split-max-tensors=20",
        "--split-max-size=500K",
    )
    shards = sorted(out.parent.glob("a-*-of-*.gguf"))
    assert len(shards) >= 3
    assert stored(*shards) == stored(out)
    assert [keys_of(shard)["split.no"][1] for shard in shards] == list(range(len(shards)))
    ckpt("diff", shards[0], out)
    assert "name the first" in ckpt("inspect", shards[1], status=1)


def test_settings_as_editors_save_them(ckpt, scratch_gpt_oss, out):
    (scratch_gpt_oss / "chat_template.jinja").write_text("a\n\U0001f642\n", encoding="utf-8")
    ckpt("convert", scratch_gpt_oss, "--outfile", out)
    clean = out.read_bytes()
    for index, path in enumerate(
        [*scratch_gpt_oss.glob("*.json"), *scratch_gpt_oss.glob("*.jinja")]
    ):
        encoding = "utf-16" if index % 2 or path.suffix == ".jinja" else "utf-8-sig"
        path.write_text(path.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    ckpt("convert", scratch_gpt_oss, "--outfile", out)
    assert out.read_bytes() == clean


def in_tensors(edit):
    return lambda folder: edit_tensors(folder, edit)


def in_shard(edit):
    def apply(folder):
        path = folder / "model-00001.safetensors"
        path.write_bytes(edit(path.read_bytes()))

    return apply


def in_header(edit):
    def apply(raw):
        (length,) = struct.unpack_from("<Q", raw)
        header = json.loads(raw[8 : 8 + length])
        text = (edit(header) or json.dumps(header)).encode()
        return struct.pack("<Q", len(text)) + text + raw[8 + length :]

    return in_shard(apply)


def in_index(**changes):
    def apply(folder):
        path = folder / "model.safetensors.index.json"
        path.write_text(
            json.dumps({"weight_map": json.loads(path.read_text())["weight_map"] | changes})
        )

    return apply


def copy_shard(folder):
    shutil.copyfile(folder / "model-00001.safetensors", folder / "twin.safetensors")
    in_index(**{f"{EXPERTS}.down_proj_bias": "twin.safetensors"})(folder)


def at_offsets(*offsets):
    return in_header(
        lambda header: header[f"{EXPERTS}.down_proj_bias"].update(data_offsets=offsets)
    )


FAULTS = {
    "down_proj_scales is missing": in_tensors(lambda t: t.pop(f"{EXPERTS}.down_proj_scales")),
    "model.safetensors: extra: is unknown": in_tensors(lambda t: t.update(extra=torch.ones(1))),
    "twin.safetensors: model.layers.1.mlp.experts.down_proj_bias: appears twice": copy_shard,
    "gate_up_proj_scales: has scale byte 255 (NaN) in row 1351, block 2": in_tensors(
        lambda t: t[f"{EXPERTS}.gate_up_proj_scales"][7, 7, 2].fill_(255)
    ),
    "q_proj.weight: holds 99840, which overflows F16": in_tensors(
        lambda t: t[Q_PROJ][9].fill_(1e5)
    ),
    "has shape [259, 128], and the config implies [259, 96]": lambda f: edit_config(
        f, hidden_size=96
    ),
    "swiglu_limit is 5": lambda f: edit_config(f, swiglu_limit=5),
    "layer_types is": lambda f: edit_config(f, layer_types=["full_attention"] * 2),
    'quantised with "awq"': lambda f: edit_config(f, quantization_config={"quant_method": "awq"}),
    "head_dim must be an integer": lambda f: edit_config(f, head_dim="32"),
    "may be truncated": in_shard(lambda raw: raw[:-1]),
    "00001.safetensors: is a Git LFS pointer": in_shard(
        lambda _: b"version https://git-lfs.github.com"
    ),
    "header is beyond the limit": in_shard(lambda raw: struct.pack("<Q", 2**40) + raw[8:]),
    "nested more than 64 deep": in_header(lambda _: '{"a":' + "[" * 10**5),
    "overlaps": at_offsets(1, 2049),
    "its last offset must be an integer": at_offsets(0, 2**64 - 1),
    "outside the index's folder": in_index(extra="../other.safetensors"),
    "tokenizer.json: is missing; --tokenizer": lambda f: (f / "tokenizer.json").unlink(),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named_and_the_earlier_output_stays(ckpt, scratch_gpt_oss, out, message):
    FAULTS[message](scratch_gpt_oss)
    out.write_text("GGUF, earlier")
    assert message in ckpt("convert", scratch_gpt_oss, "--outfile", out, "--outtype=f16", status=1)
    assert [path.read_text() for path in out.parent.iterdir()] == ["GGUF, earlier"]


def test_outputs_that_cannot_be_written(ckpt, scratch_gpt_oss, out):
    out.symlink_to(scratch_gpt_oss / "model-00000.safetensors")
    assert "is also an input" in ckpt("convert", scratch_gpt_oss, "--outfile", out, status=1)
    out.unlink()
    out.write_text("GGUF, earlier")
    limit = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9999, 9999))}
    assert "cannot write it" in ckpt(
        "convert", scratch_gpt_oss, "--outfile", out, status=1, **limit
    )
    assert [path.read_text() for path in out.parent.iterdir()] == ["GGUF, earlier"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--outtyp3"], "--outtyp3 is not an option"),
        (["--outf=a.gguf"], "--outf is not an option"),
        (["-outfile", "a.gguf"], "-outfile is not an option"),
        (["--outfile"], "--outfile needs a value"),
        (["--outfile", "--dry-run"], "--outfile needs a value"),
        (["--outfile", ""], "--outfile needs a value"),
        (["--outfile="], "--outfile needs a value"),
        (["--dry-run=no"], "--dry-run takes no value"),
        (["--", "--dry-run"], "convert takes one path"),
    ],
)
def test_a_wrong_flag_writes_nothing(ckpt, scratch_gpt_oss, words, message):
    before = set(scratch_gpt_oss.iterdir())
    assert message in ckpt("convert", ".", *words, status=2, cwd=scratch_gpt_oss)
    assert set(scratch_gpt_oss.iterdir()) == before


def test_free_space_is_checked_first(ckpt, scratch_gpt_oss, out):
    """The source is a sparse file, whose experts outgrow the disk."""
    tensors, inner = tensors_of(scratch_gpt_oss), 2**20
    hidden = tensors[Q_PROJ].shape[1]
    experts = shutil.disk_usage(out.parent).free // (3 * inner * hidden) + 8
    edit_config(scratch_gpt_oss, num_local_experts=experts, intermediate_size=inner)
    header, end = {}, 0
    for name, tensor in tensors.items():
        shape = list(tensor.shape)
        if ".mlp." in name:
            shape[0] = experts
        if "gate_up_proj" in name:
            shape[1] = 2 * inner
        if name.endswith(("down_proj_blocks", "down_proj_scales")):
            shape[2] = inner // 32
        begin, end = end, end + math.prod(shape) * tensor.element_size()
        dtype = {1: "U8", 2: "BF16", 4: "F32"}[tensor.element_size()]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    source = scratch_gpt_oss / "model.safetensors"
    source.write_bytes(struct.pack("<Q", len(text)) + text)
    try:
        os.truncate(source, 8 + len(text) + end)
    except OSError as error:
        pytest.skip(f"this file system holds no such sparse file: {error}")
    limit = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9999, 9999))}
    said = ckpt("convert", scratch_gpt_oss, "--outfile", out, status=1, **limit)
    source.unlink()
    assert "and this disk has" in said
    assert not list(out.parent.iterdir())


def test_a_progress_bar_on_a_terminal_alone(ckpt, small_gpt_oss, out):
    assert "%" not in ckpt("convert", small_gpt_oss, "--outfile", out)
    screen, terminal = os.openpty()
    with os.fdopen(screen, "rb", 0) as shown, os.fdopen(terminal, "wb"):
        options = {"preexec_fn": lambda: os.dup2(terminal, 2)}
        ckpt("convert", small_gpt_oss, "--outfile", out, **options)
        os.write(terminal, b"\nend\n")
        assert any(b"#] 100%\r\033[K" in line for line in iter(shown.readline, b"end\r\n"))


def test_inspect_and_diff_find_a_changed_value(ckpt, small_gpt_oss, scratch_gpt_oss):
    report = json.loads(ckpt("inspect", small_gpt_oss, "--json"))
    assert report["valid"]
    assert sum(t["bytes"] for t in report["tensors"]) == sum(
        t.nbytes for t in tensors_of(small_gpt_oss).values()
    )
    edit_tensors(scratch_gpt_oss, lambda tensors: tensors[Q_PROJ][3, 4].fill_(torch.nan))
    assert "q_proj.weight: holds a value that is not finite" in ckpt(
        "inspect", scratch_gpt_oss, status=1
    )
    assert "attn_q.weight: 1 of 16384 values differ" in ckpt(
        "diff", small_gpt_oss, scratch_gpt_oss, status=1
    )
    ckpt("diff", scratch_gpt_oss, scratch_gpt_oss)


def test_ggufs_that_the_package_wrote(ckpt, out):
    writer = gguf.GGUFWriter(out, "other")
    writer.add_custom_alignment(64)
    writer.add_tensor("t", np.arange(64, dtype=np.float16).reshape(2, 32))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    (tensor,) = json.loads(ckpt("inspect", out, "--json"))["tensors"]
    assert tensor == {"name": "t", "type": "F16", "shape": [2, 32], "bytes": 128, "checked": True}
    record = struct.pack("<QQ", 32, 2)
    out.write_bytes(out.read_bytes().replace(record + b"\x01", record + b"\x04"))
    assert "t: has the retired tensor type 4" in ckpt("inspect", out, status=1)


def test_the_mxfour_command_hands_over_without_pytorch(ckpt, small_gpt_oss, out):
    code = "import sys; from mxfour.cli import main; sys.exit(main() or 'torch' in sys.modules)"
    subprocess.run(
        [sys.executable, "-c", code, "convert", small_gpt_oss, "--outfile", out], check=True
    )
    assert len(stored(out)) == 41
