"""The op reference's snippets run, in order, as one program."""

import re
from pathlib import Path


def test_the_snippets_in_ops_md():
    text = (Path(__file__).parents[2] / "docs" / "ops.md").read_text()
    names = {}
    for snippet in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(snippet, names)
    assert names["y"].shape == (5, 96)
    assert names["adapted"].down.b.grad.any()
    assert names["x"].grad.any()
