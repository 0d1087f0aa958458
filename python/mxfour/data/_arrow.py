"""The rows of a Parquet file or of a data set on the Hub, as JSON would hold them."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from mxfour.data._json import DECODER, without_repeats

_BATCH_ROWS = 1024


def parquet_rows(path: Path) -> Iterator[tuple[str, Any]]:
    try:
        with pyarrow.parquet.ParquetFile(path, arrow_extensions_enabled=True) as file:
            yield from _rows(str(path), file.iter_batches(_BATCH_ROWS))
    except pyarrow.ArrowException as error:
        raise ValueError(f"{path} cannot be read as Parquet: {error}") from None


def dataset_rows(source: str) -> Iterator[tuple[str, Any]]:
    """`source` is NAME, NAME:SPLIT or NAME:CONFIG:SPLIT."""
    try:
        import datasets
    except ImportError:
        raise FileNotFoundError(
            f"{source} is not a file, and a data set on the Hub needs mxfour[datasets]"
        ) from None
    name, *rest = source.split(":", 2)
    config, split = rest[0] if rest[1:] else None, rest[-1] if rest else "train"
    try:
        found = datasets.load_dataset(name, config, split=split)
    except Exception as error:  # it passes on whatever its HTTP library and its readers raise
        raise FileNotFoundError(
            f"{source} is not a file, nor a data set that loads: {error.__cause__ or error}"
        ) from error
    yield from rows_of(source, found)


def rows_of(name: str, data_set: Any) -> Iterator[tuple[str, Any]]:
    """Of an object of the `datasets` library."""
    return _rows(name, data_set.with_format("arrow").iter(_BATCH_ROWS))


def _rows(source: str, batches: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    number = 0
    for batch in batches:
        kind = pyarrow.struct(batch.schema)
        for row in batch.to_pylist():
            place = f"{source}, row {(number := number + 1)}"
            try:
                yield place, _plain(row, kind)
            except (ValueError, RecursionError) as error:
                raise ValueError(f"{place}: not valid JSON ({error})") from None


def _plain(value: Any, kind: Any) -> Any:
    """A struct has a null for each field that only other rows have. Any other null is a value."""
    if value is None:
        return None
    if pyarrow.types.is_struct(kind):
        given = (each for each in kind if value[each.name] is not None)
        return {each.name: _plain(value[each.name], each.type) for each in given}
    if pyarrow.types.is_map(kind):
        return without_repeats([(key, _plain(item, kind.item_type)) for key, item in value])
    if isinstance(value, list):
        return [_plain(item, kind.value_type) for item in value]
    return DECODER.decode(value) if isinstance(kind, pyarrow.JsonType) else value
