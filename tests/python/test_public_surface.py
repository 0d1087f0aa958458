"""What programs may rely on. Once released, a line of public_surface.txt may only grow at its end.

`python tests/python/test_public_surface.py` writes that file anew.
"""

import argparse
import inspect
import re
from pathlib import Path

import mxfour
from mxfour import cli

PINNED = Path(__file__).with_name("public_surface.txt")
MODULES = (mxfour, mxfour.nn, mxfour.ops, mxfour.reference)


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


def flags():
    (commands,) = (a for a in cli._parser()._actions if isinstance(a, argparse._SubParsersAction))
    for command, parser in commands.choices.items():
        for action in parser._actions:
            for flag in action.option_strings if action.dest != "help" else ():
                yield command, flag, action.default


def surface():
    return sorted([*python_lines(), *(f"mxfour {c} {flag} = {d}" for c, flag, d in flags())])


def test_it_is_as_pinned():
    assert surface() == PINNED.read_text().splitlines()


def test_every_name_and_flag_is_documented():
    root = Path(__file__).parents[2]
    text = "".join(path.read_text() for path in (root / "docs").glob("*.md"))
    names = {line.partition("(")[0].rpartition(".")[2] for line in python_lines()} - {"forward"}
    assert not {name for name in names if not re.search(rf"[`.]{name}\b", text)}
    spelled = {flag.replace("--no-", "--") for _, flag, _ in flags()}
    assert not spelled - set(re.findall(r"--[\w-]+", text.replace("--no-", "--")))


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in surface()))
