"""Parquet, and the Arrow files in which Hugging Face data sets are kept."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from trainwright.backend.data.rows import MOST_ROW_CHARACTERS, DataError, Row, Source, too_long

_BATCH_ROWS = 128
_DAMAGE = (OSError, ValueError, OverflowError)


def read_parquet(source: Source) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        # A buffer, or each column of a row group would be loaded whole.
        file = pyarrow.parquet.ParquetFile(source.seekable(), buffer_size=1 << 20, pre_buffer=False)
        source.stated_rows = file.metadata.num_rows
        yield from _rows(source, file.schema_arrow, file.iter_batches(_BATCH_ROWS, use_threads=False))
    except DataError:
        raise
    except (pyarrow.ArrowException, *_DAMAGE) as error:
        raise _damaged(source, "Parquet", error) from None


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
        return {name: kind["names"] for name, kind in features.items() if isinstance(kind, dict) and "names" in kind}
    except (KeyError, ValueError, TypeError, AttributeError):
        return {}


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
    names, number = _label_names(schema), 0
    nested = [field for field in schema if field.type.num_fields or hasattr(field.type, "extension_name")]
    for batch in batches:
        for start in range(0, len(batch), _BATCH_ROWS):
            part = batch.slice(start, _BATCH_ROWS)
            for value in part.to_pylist():
                number += 1
                if any(isinstance(item, str) and len(item) > MOST_ROW_CHARACTERS for item in value.values()):
                    raise too_long(source.file, number)
                value |= {field.name: _as_written(value[field.name], field.type) for field in nested}
                for column, labels in names.items():
                    if isinstance(label := value.get(column), int):  # Hidden labels are stored as -1.
                        value[column] = labels[label] if 0 <= label < len(labels) else None
                yield Row(number, value)
