"""Parquet, and the Arrow files in which Hugging Face data sets are kept."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from trainwright.backend.data.rows import (
    MOST_COLUMNS,
    MOST_ROW_CHARACTERS,
    DataError,
    Row,
    Source,
    place,
    too_long,
    too_wide,
)

_BATCH_ROWS = 128
_BATCH_BYTES = 8 << 20
_DAMAGE = (OSError, ValueError, OverflowError)


def read_parquet(source: Source) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        # A buffer, or each column of a row group would be loaded whole.
        file = pyarrow.parquet.ParquetFile(source.seekable(), buffer_size=1 << 20, pre_buffer=False)
        source.stated_rows = file.metadata.num_rows
        _refuse_huge_texts(source, file.metadata)
        groups = map(file.metadata.row_group, range(file.metadata.num_row_groups))
        rows = min((_batch_rows(group.total_byte_size, group.num_rows) for group in groups), default=1)
        yield from _rows(source, file.schema_arrow, file.iter_batches(rows, use_threads=False))
    except DataError:
        raise
    except (pyarrow.ArrowException, *_DAMAGE) as error:
        raise _damaged(source, "Parquet", error) from None


def _batch_rows(size: int, rows: int) -> int:
    """Fewer where they are large, as those that hold images are."""
    return max(1, min(_BATCH_ROWS, _BATCH_BYTES * max(1, rows) // max(1, size)))


def _refuse_huge_texts(source: Source, metadata: Any) -> None:
    """Before they are unpacked. Only a whole group of rows has its size stated, so this goes by the average."""
    first = 1
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        most_bytes = 4 * MOST_ROW_CHARACTERS * max(1, group.num_rows)
        for index in range(group.num_columns if group.total_byte_size > most_bytes else 0):
            is_text = metadata.schema.column(index).logical_type.type == "STRING"
            if is_text and group.column(index).total_uncompressed_size > most_bytes:
                raise DataError(
                    f"{place(source.file, first)}: this row or a later one is over the limit of "
                    f"{MOST_ROW_CHARACTERS:,} characters. Split it."
                )
        first += group.num_rows


def read_arrow(source: Source) -> Iterator[Row]:
    import pyarrow

    try:
        if source.binary().read(6) == b"ARROW1":
            reader = pyarrow.ipc.open_file(source.seekable())
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader = pyarrow.ipc.open_stream(source.binary())
        yield from _rows(source, reader.schema, batches)
    except DataError:
        raise
    except (pyarrow.ArrowException, *_DAMAGE) as error:
        raise _damaged(source, "Arrow", error) from None


def _damaged(source: Source, kind: str, error: Exception) -> DataError:
    cause = " ".join(str(error).split()).rstrip(".")
    return DataError(f"{source.file.name} is not a whole {kind} file ({cause:.200}). Copy or export it again.")


def _label_names(schema: Any) -> dict[str, list[str]]:
    """A Hugging Face `ClassLabel` column holds numbers, and its names are in the schema."""
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        # A list of them is written in either of two ways.
        kinds = {
            name: kind[0] if isinstance(kind, list) else kind.get("feature", kind) for name, kind in features.items()
        }
        return {
            name: kind["names"]
            for name, kind in kinds.items()
            if isinstance(kind, dict) and isinstance(kind.get("names"), list)
        }
    except (LookupError, ValueError, TypeError, AttributeError):
        return {}


def _named(label: Any, names: list[str]) -> Any:
    if isinstance(label, list):
        return [_named(each, names) for each in label]
    if not isinstance(label, int):
        return label
    return names[label] if 0 <= label < len(names) else None  # Hidden labels are stored as -1.


def _as_written(value: Any, kind: Any) -> Any:
    """Arrow gives every object of a column the keys of all of them, as nulls. Those are taken away again."""
    import pyarrow

    if value is None:
        return None
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if pyarrow.types.is_struct(kind):
        return {name: _as_written(item, kind.field(name).type) for name, item in value.items() if item is not None}
    if pyarrow.types.is_map(kind):
        return {name: _as_written(item, kind.item_type) for name, item in value}
    if isinstance(value, list) and value and not isinstance(value[0], int | float):
        return [_as_written(item, kind.value_type) for item in value]
    return value


def _rows(source: Source, schema: Any, batches: Iterable[Any]) -> Iterator[Row]:
    if len(schema) > MOST_COLUMNS:
        raise too_wide(source.file, 1)
    names, number = _label_names(schema), 0
    nested = [field for field in schema if field.type.num_fields or hasattr(field.type, "extension_name")]
    for batch in batches:
        for start in range(0, len(batch), step := _batch_rows(batch.nbytes, len(batch))):
            part = batch.slice(start, step)
            for value in part.to_pylist():
                number += 1
                if any(isinstance(item, str) and len(item) > MOST_ROW_CHARACTERS for item in value.values()):
                    raise too_long(source.file, number)
                value |= {field.name: _as_written(value[field.name], field.type) for field in nested}
                value |= {column: _named(value[column], labels) for column, labels in names.items() if column in value}
                yield Row(number, value)
