"""The rows of a data file, each with its place in it. Values stay as typed: "007" is not 7."""

import codecs
import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MAX_FILE_BYTES = 2**31
COLUMNS = ("messages", "prompt", "completion", "text")

Row = tuple[str, Any]  # such as ("a.csv, line 3", {"text": "..."})

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")  # joined files keep each one's byte-order mark
_HEADER_WITHIN = 20  # lines


def read_rows(path: Path) -> Iterator[Row]:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file")
    suffix = path.suffix.lower()
    if suffix in (".parquet", ".pq"):
        return _parquet(path)
    readers = dict.fromkeys((".jsonl", ".ndjson", ".json"), _json)
    readers |= dict.fromkeys((".csv", ".tsv"), _csv) | dict.fromkeys((".txt", ".md"), _paragraphs)
    if suffix not in readers:
        raise ValueError(f"{path} must end in {', '.join(readers)} or .parquet")
    return readers[suffix](path, _read_text(path))


def column_name(name: str) -> str:
    return name.strip().lower()


def parse_json(text: str) -> Any:
    return _DECODER.decode(text)


def _read_text(path: Path) -> str:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 30} GiB")
    raw = path.read_bytes()
    encoding = next((name for mark, name in _MARKS.items() if raw.startswith(mark)), "utf-8-sig")
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path}, line {line}: this is not UTF-8; save the file as UTF-8"
        ) from None
    text = re.sub(r"\r+\n|\r", "\n", text).removesuffix("\x1a")
    if (at := text.find("\0")) >= 0:
        line = text.count("\n", 0, at) + 1
        raise ValueError(f"{path}, line {line}: a zero byte; save the file as UTF-8 text")
    return text


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    names = [name for name, _ in pairs]
    if len(set(names)) < len(names):
        raise ValueError(f"{next(n for n in names if names.count(n) > 1)!r} appears twice")
    return dict(pairs)


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def _json(path: Path, text: str) -> Iterator[Row]:
    """Values one after another, or the items of an array. Either may span lines."""
    at, counted, line, in_array = 0, 0, 1, False
    while (gap := _BETWEEN_VALUES.match(text, at)) and (at := gap.end()) < len(text):
        if text[at] == "[]"[in_array]:
            at, in_array = at + 1, not in_array
            continue
        line, counted = line + text.count("\n", counted, at), at
        try:
            value, at = _DECODER.raw_decode(text, at)
        except json.JSONDecodeError as error:
            where = f"line {error.lineno}, column {error.colno}"
            raise ValueError(
                f"{path}, line {line}: not valid JSON ({error.msg}; {where})"
            ) from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path}, line {line}: not valid JSON ({error})") from None
        yield f"{path}, line {line}", value
    if in_array:
        raise ValueError(f"{path}, line {line}: the file ends before its array does")


def _csv(path: Path, text: str) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    lines = list(io.StringIO(text))
    start, delimiter, names = _find_header(path, lines)
    is_spaced = f"{delimiter} " in lines[start]  # then the spaces after delimiters are not text
    reader = csv.reader(
        lines[start + 1 :], delimiter=delimiter, skipinitialspace=is_spaced, strict=True
    )
    while True:
        place = f"{path}, line {start + 2 + reader.line_num}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise ValueError(f"{place}: not valid CSV ({error})") from None
        if cells is None:
            return
        if not "".join(cells).strip() or list(map(column_name, cells)) == names:
            continue
        if "".join(cells[len(names) :]).strip():
            raise ValueError(
                f"{place}: {len(cells)} fields under {len(names)} columns; "
                f"put text that holds {delimiter!r} in double quotes"
            )
        yield place, dict(zip(names, cells, strict=False))


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """The first line that names a known column, under whichever delimiter finds the most.

    Lines above it are titles, unless one has as many fields: that is a header with other names.
    """

    def names(line: str, delimiter: str) -> list[str]:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        return list(map(column_name, cells))

    delimiters = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    for index, line in enumerate(lines[:_HEADER_WITHIN]):
        known = {d: [name for name in names(line, d) if name in COLUMNS] for d in delimiters}
        delimiter = max(known, key=lambda d: len(known[d]))
        if not (found := known[delimiter]):
            continue
        if len(set(found)) < len(found):
            raise ValueError(f"{path}, line {index + 1}: two columns have the same name")
        header = names(line, delimiter)
        if any(
            sum(map(bool, names(above, delimiter))) >= max(2, len(header))
            for above in lines[:index]
        ):
            break
        return index, delimiter, header
    raise ValueError(
        f"{path}, line 1: expected a header with messages, prompt and completion, or text"
    )


def _paragraphs(path: Path, text: str) -> Iterator[Row]:
    held: list[str] = []
    for number, line in enumerate([*text.split("\n"), ""], 1):
        if line.strip():
            held.append(line)
        elif held:
            yield f"{path}, line {number - len(held)}", {"text": "\n".join(held)}
            held = []


def _parquet(path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(1024) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield f"{path}, row {number}", row
    except pyarrow.ArrowException as error:
        raise ValueError(f"{path} cannot be read as Parquet: {error}") from None
