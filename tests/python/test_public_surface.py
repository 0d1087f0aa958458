"""What programs may rely on. Once released, a line of public_surface.txt may only grow at its end.

`python tests/python/test_public_surface.py` writes that file anew.
"""

import argparse
import dataclasses
import inspect
import re
from pathlib import Path

import mxfour
from mxfour import cli
from mxfour.train._finetune import Result
from mxfour.train.settings import Settings

ROOT = Path(__file__).parents[2]
PINNED = Path(__file__).with_name("public_surface.txt")
MODULES = (mxfour, mxfour.nn, mxfour.ops, mxfour.reference)

# The converter's flags, each with values that it must go on taking.
CONVERTING = {
    "--outfile": ["a.gguf"],
    "--to": ["auto", "gguf", "folder"],
    "--outtype": ["auto", "bf16", "f16", "f32", "q8_0"],
    "--experts": ["auto", "mxfp4", "bf16"],
    **{flag: ["a"] for flag in ("--tokenizer", "--chat-template", "--model-name", "--metadata")},
    "--base": ["a"],
    "--for": ["vllm", "sglang"],
    "--revision": ["a"],
    "--any-base": [],
    "--quantize": [],
    "--split-max-size": ["1", "1K", "1M", "1G"],
    "--split-max-tensors": ["1"],
    **{flag: [] for flag in ("--vocab-only", "--no-tensor-first-split", "--dry-run", "--verbose")},
    **{flag: [] for flag in ("--use-temp-file", "--no-lazy", "--no-mtp", "--no-nextn")},
}


def default_of(action):
    """A setting that is left out gets its default later, unless a saved run gives it."""
    return (
        getattr(Settings(), action.dest) if action.default is argparse.SUPPRESS else action.default
    )


def signature(function):
    own = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in own.parameters.values()]
    return str(inspect.Signature([each for each in bare if each.name != "self"]))


def members(kind):
    for base in kind.__mro__:
        for name, member in vars(base).items() if base.__module__.startswith("mxfour") else ():
            if not name.startswith("_") and name != "extra_repr":
                if inspect.isfunction(member):
                    yield f".{name}{signature(member)}"
                elif isinstance(member, property):
                    yield f".{name}"


def python_lines():
    for module in MODULES:
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if not inspect.ismodule(value):
                yield path + signature(value)
            if inspect.isclass(value):
                yield from (path + member for member in members(value))
    yield from (f"mxfour.finetune -> Result.{each.name}" for each in dataclasses.fields(Result))


def cpp_lines():
    """Each declaration of the headers on one line, without comments and private members."""
    for header in (ROOT / "include" / "mxfour").glob("*.h"):
        text = re.sub(r"//.*|#.*|namespace mxfour \{", "", header.read_text())
        text = re.sub(r"private:.*?(?=^\};)", "", text, flags=re.DOTALL | re.MULTILINE)
        held = ""
        for part in text.split(";")[:-1]:
            held += part + ";"
            if held.count("{") == held.count("}"):
                yield f"mxfour/{header.name}: {' '.join(held.split())}"
                held = ""


def arguments():
    (commands,) = (
        a for a in cli.make_parser()._actions if isinstance(a, argparse._SubParsersAction)
    )
    for command, parser in commands.choices.items():
        yield from ((command, action) for action in parser._actions if action.dest != "help")


def command_lines():
    for command, action in arguments():
        choices = f" of {', '.join(action.choices)}" if action.choices else ""
        for name in action.option_strings or [action.dest.upper()]:
            yield f"mxfour {command} {name} = {default_of(action)}{choices}"


def surface():
    return sorted([*python_lines(), *command_lines(), *cpp_lines()])


def test_it_is_as_pinned():
    assert surface() == PINNED.read_text().splitlines()


def test_every_name_and_flag_is_documented():
    text = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    names = {line.partition("(")[0].rpartition(".")[2] for line in python_lines()} - {"forward"}
    assert not {name for name in names if not re.search(rf"[`.]{name}\b", text)}
    flags = [*CONVERTING, *(flag for _, action in arguments() for flag in action.option_strings)]
    spelled = {flag.replace("--no-", "--") for flag in flags}
    assert not spelled - set(re.findall(r"--[\w-]+", text.replace("--no-", "--")))


def test_the_converter_takes_its_flags(ckpt):
    for flag, values in CONVERTING.items():
        for word in [f"{flag}={value}" for value in values] or [flag]:
            assert ckpt("--parse", "convert", word, "a") == f"{word}\0--\0a\0"
    alone = {"--json", "--print-supported-models"}
    assert set(re.findall(r"--[\w-]+", ckpt("--help"))) - CONVERTING.keys() == alone
    assert "GptOssForCausalLM" in ckpt("convert", "--print-supported-models").split()


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in surface()))
