"""What a dry run shows on standard output: a few examples, and how long they all are."""

from collections import Counter
from itertools import groupby
from typing import Any

from mxfour._ranks import Ranks
from mxfour._terminal import printable
from mxfour.train._data import Data
from mxfour.train._examples import Example

_MOST_CHARACTERS = 1000  # of a stretch that is trained, or is not
_BAR = 40


def show(data: Data) -> None:
    if Ranks().rank > 0:
        return
    examples = data.examples
    longest = max(examples, key=lambda example: len(example.tokens))
    print("Trained tokens stand between ⟦ and ⟧.")
    for example in dict.fromkeys([*examples[:2], longest]):
        counts = f"{len(example.tokens):,} tokens, {int(example.trained.sum()):,} trained"
        print(printable(f"\n== {example.where}: {counts}\n{_marked(data.tokenizer, example)}"))
    print(f"\n== Lengths in tokens; a sequence holds {data.length:,}")
    sizes = Counter((len(example.tokens) - 1).bit_length() for example in examples)
    for size in range(min(sizes), max(sizes) + 1):
        bar = "#" * -(-_BAR * sizes[size] // max(sizes.values()))
        print(f"{2**size // 2 + 1:>7,} to {2**size:<7,} {sizes[size]:>9,} {bar}", flush=True)


def _marked(tokenizer: Any, example: Example) -> str:
    parts = []
    for is_trained, pairs in groupby(
        zip(example.trained, example.tokens.tolist(), strict=True), lambda pair: pair[0]
    ):
        text = tokenizer.backend_tokenizer.decode([token for _, token in pairs], False)
        if len(text) > _MOST_CHARACTERS:
            text = f"{text[: _MOST_CHARACTERS // 2]} […] {text[-_MOST_CHARACTERS // 2 :]}"
        parts.append(f"⟦{text}⟧" if is_trained else text)
    return "".join(parts)
