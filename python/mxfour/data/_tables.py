"""The rows of a data file, each with its place in it. Values stay as typed: "007" is not 7."""

import csv
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from mxfour.data._json import DECODER, plain_name

MAX_FILE_BYTES = 2**31
COLUMNS = ("messages", "conversations", "prompt", "completion", "instruction", "output", "text")

Source = Any  # the name of a file, a folder or a data set, or the records themselves
Row = tuple[str, Any]  # such as ("a.csv, line 3", {"text": "..."})

_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")  # joined files keep each one's byte-order mark
_DATA_SET = re.compile(r"\w[\w.-]*/\w[\w.-]*(:.+)?")
_SPLIT = re.compile(r"(^|[-._ /])(train(ing)?|test|valid(ation)?|val|dev|eval)[-._ /0-9]")
_HEADER_WITHIN = 20  # lines


def sources_of(data: Source) -> list[Source]:
    """A list of names or of data sets is several sources. Any that is absent is refused."""
    if isinstance(data, Iterator):
        data = list(data)  # it is read more than once
    are_sources = isinstance(data, list | tuple) and not any(isinstance(e, Mapping) for e in data)
    sources = list(data) if are_sources and data else [data]
    for source in sources:
        read_rows(source)
    return sources


def name_of(source: Source) -> str:
    return str(source) if isinstance(source, str | os.PathLike) else "the data"


def read_rows(source: Source) -> Iterator[Row]:
    """Rows are read as they are asked for, but a source that is absent is refused at once."""
    if not isinstance(source, str | os.PathLike):
        return _given(source)
    path = Path(source).expanduser()
    if path.is_dir() and (files := _plain_files(path)) is not None:
        return chain.from_iterable([read_rows(file) for file in files])
    suffix = _suffix(path)
    readers = dict.fromkeys((".jsonl", ".ndjson", ".json"), _json)
    readers |= dict.fromkeys((".csv", ".tsv"), _csv) | dict.fromkeys((".txt", ".md"), _paragraphs)
    is_parquet = path.suffix.lower() in (".parquet", ".pq")
    if not path.is_file():
        is_named = _DATA_SET.fullmatch(str(source)) and suffix not in readers and not is_parquet
        if not is_named and not Path(str(path).partition(":")[0]).is_dir():
            raise FileNotFoundError(f"{source} is not a file")
        from mxfour.data._arrow import dataset_rows

        return dataset_rows(str(path))
    if is_parquet:
        from mxfour.data._arrow import parquet_rows

        return parquet_rows(path)
    if suffix not in readers:
        raise ValueError(
            f"{path} must end in {', '.join(readers)}, with or without .gz, or in .parquet"
        )
    return readers[suffix](path)


def _given(rows: Any) -> Iterator[Row]:
    if isinstance(rows, Mapping):
        raise ValueError('the data must be a list of records or one split, such as data["train"]')
    if hasattr(rows, "with_format"):
        from mxfour.data._arrow import rows_of

        return rows_of(name_of(rows), rows)
    return ((f"record {number}", row) for number, row in enumerate(rows, 1))


def _plain_files(folder: Path) -> list[Path] | None:
    """None if it is a data set with splits, which must not be mixed."""
    files = sorted(
        path
        for path in folder.rglob("*")
        if path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
        and not path.name.upper().startswith(("README", "LICENSE"))
    )
    if not files:
        raise FileNotFoundError(f"{folder} holds no data files")
    has_splits = any(_SPLIT.search(str(path.relative_to(folder))) for path in files)
    return None if has_splits else files


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _read_text(path: Path) -> str:
    raw = b""
    if path.stat().st_size <= MAX_FILE_BYTES:
        try:
            with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
                raw = file.read(MAX_FILE_BYTES + 1)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path} cannot be unpacked: {error}") from None
    if max(len(raw), path.stat().st_size) > MAX_FILE_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 30} GiB")
    try:
        text = raw.decode(json.detect_encoding(raw))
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


def _json(path: Path) -> Iterator[Row]:
    """Values one after another, or the items of an array. Either may span lines."""
    text = _read_text(path)
    at, counted, line, in_array = 0, 0, 1, False
    while (gap := _BETWEEN_VALUES.match(text, at)) and (at := gap.end()) < len(text):
        if text[at] == "[]"[in_array]:
            at, in_array = at + 1, not in_array
            continue
        line, counted = line + text.count("\n", counted, at), at
        try:
            value, at = DECODER.raw_decode(text, at)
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


def _csv(path: Path) -> Iterator[Row]:
    text = _read_text(path)
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    lines = list(io.StringIO(text))
    start, delimiter, names = _find_header(path, lines)
    is_spaced = f"{delimiter} " in lines[start]  # then the spaces after delimiters are not text
    reader = csv.reader(
        lines[start + 1 :], delimiter=delimiter, skipinitialspace=is_spaced, strict=True
    )
    empty: list[Row] = []  # which count only if a row follows
    while True:
        first = start + 1 + reader.line_num
        place = f"{path}, line {first + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise ValueError(f"{place}: not valid CSV ({error})") from None
        if cells is None:
            return
        if not "".join(cells).strip():
            if lines[first].strip(" \n") or len(names) == 1:
                empty.append((place, dict.fromkeys(names, "")))
            continue
        if len(names) > 1 and list(map(plain_name, cells)) == names:
            continue
        if len(names) == 1 and lines[first].strip("\ufeff\n") == lines[start].strip("\n"):
            raise ValueError(
                f"{place}: this may be a second header; remove it, or put it in double quotes"
            )
        if delimiter == "\t" and _are_rows(lines[first : start + 1 + reader.line_num], len(names)):
            raise ValueError(
                f"{place}: a quote that opens here takes in lines that look like rows; put the "
                "cell in double quotes, and double those within it"
            )
        if "".join(cells[len(names) :]).strip():
            raise ValueError(
                f"{place}: {len(cells)} fields under {len(names)} columns; "
                f"put text that holds {delimiter!r} in double quotes"
            )
        yield from empty
        empty.clear()
        yield place, dict(zip(names, cells, strict=False))


def _are_rows(lines: list[str], columns: int) -> bool:
    """Most programs that write tabs quote nothing, and then a cell may begin with a quote."""
    return min(len(lines), columns) > 1 and all(
        line.count("\t") == columns - 1 and line[0] != "\t" for line in lines
    )


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """The first line that names a known column, under whichever delimiter finds the most.

    Lines above it are titles, unless one has as many fields: that is a header with other names.
    """

    def names(line: str, delimiter: str) -> list[str]:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        return list(map(plain_name, cells))

    delimiters = "\t,;|" if _suffix(path) == ".tsv" else ",;\t|"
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


def _paragraphs(path: Path) -> Iterator[Row]:
    held: list[str] = []
    for number, line in enumerate([*_read_text(path).split("\n"), ""], 1):
        if line.strip():
            held.append(line)
        elif held:
            yield f"{path}, line {number - len(held)}", {"text": "\n".join(held)}
            held = []
