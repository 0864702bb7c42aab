"""Reads parquet and Arrow files a batch at a time, with the values that JSON would give."""

import itertools
import json
from collections.abc import Iterable, Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from opd_jax.data.reading import rows
from opd_jax.data.reading.row_parser import RowParser
from opd_jax.data.reading.rows import BadRow, Row

_BATCH_ROWS = 256
# A character takes up to four bytes.
_MAX_CELL_BYTES = 4 * rows.MAX_ROW_CHARACTERS
_AS_IN_JSON = pa.string(), pa.large_string(), pa.int64(), pa.float64(), pa.bool_()
_BYTES = pa.binary(), pa.large_binary(), pa.binary_view()
_LISTS = pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType


def read(file: IO[bytes], kind: str, parser: RowParser) -> Iterator[Row]:
    """Reads a `parquet`, `arrow` or `arrow stream` file. Raises OSError if it is damaged."""
    try:
        schema, batches = _parquet(file) if kind == "parquet" else _arrow(file, kind)
        if not parser.has_prompt(schema.names):
            yield 1, BadRow(parser.no_prompt(schema.names))
            return
        described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        names = rows.class_names_in(described.get("info", {}).get("features") or {})
        found = itertools.chain.from_iterable(map(_rows, batches))
        yield from rows.with_class_names(enumerate(found, 1), names)
    except (pa.ArrowException, UnicodeError, json.JSONDecodeError) as error:
        raise OSError(str(error)) from error


def _parquet(file: IO[bytes]) -> tuple[pa.Schema, Iterable[pa.RecordBatch]]:
    # Buffered, or a file with one huge row group would be read whole.
    parquet = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    first = 1
    for group in map(parquet.metadata.row_group, range(parquet.num_row_groups)):
        if group.total_byte_size > _MAX_CELL_BYTES * max(group.num_rows, 1):
            raise rows.UnreadableFile(first, f"{rows.TOO_LARGE}. Shorten it or remove it.", "row")
        first += group.num_rows
    return parquet.schema_arrow, parquet.iter_batches(_BATCH_ROWS, use_threads=False)


def _arrow(file: IO[bytes], kind: str) -> tuple[pa.Schema, Iterable[pa.RecordBatch]]:
    if kind == "arrow":
        reader = pa.ipc.open_file(file)
        stored = map(reader.get_batch, range(reader.num_record_batches))
    else:
        reader = stored = pa.ipc.open_stream(file)
    return reader.schema, (
        batch.slice(start, _BATCH_ROWS)
        for batch in stored
        for start in range(0, len(batch), _BATCH_ROWS)
    )


def _rows(batch: pa.RecordBatch) -> Iterator[dict[str, Any]]:
    columns = {}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if (values := _values(column)) is not None:
            columns[name] = values
    return iter(_zipped(columns, len(batch)))


def _zipped(columns: dict[str, list[Any]], count: int) -> list[dict[str, Any]]:
    cells = zip(*columns.values(), strict=True) if columns else [()] * count
    return list(map(dict, map(zip, itertools.repeat(tuple(columns)), cells)))


def _values(array: Any) -> list[Any] | None:
    """Returns None for binary data, such as images."""
    kind = array.type
    if _is_as_in_json(array):
        return array.to_pylist()
    if isinstance(kind, pa.JsonType):
        return [text and json.loads(text) for text in array.storage.to_pylist()]
    if isinstance(kind, pa.BaseExtensionType):
        return _values(array.storage)
    if pa.types.is_dictionary(kind):
        return _values(array.dictionary_decode())
    if pa.types.is_struct(kind):
        return _where_valid(array, _objects(array))
    if pa.types.is_map(kind):
        pairs = _values(array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field]))))
        key, item = kind.key_field.name, kind.item_field.name
        return _where_valid(
            array, [{p.get(key): p.get(item) for p in r or ()} for r in pairs or ()]
        )
    if isinstance(kind, _LISTS):
        if (items := _values(array.flatten())) is None:
            return None
        lengths = (length or 0 for length in pc.list_value_length(array).to_pylist())
        bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
        return _where_valid(array, [items[start:end] for start, end in bounds])
    return _scalars(array)


def _is_as_in_json(array: Any) -> bool:
    """Tells whether a column needs no change, so that Arrow can convert it faster by itself."""
    kind = array.type
    if isinstance(kind, pa.StructType):
        return all(not field.null_count and _is_as_in_json(field) for field in array.flatten())
    if isinstance(kind, pa.ListType):
        return _is_as_in_json(array.values)
    return kind in _AS_IN_JSON


def _objects(array: Any) -> list[dict[str, Any]]:
    """Leaves out nulls: each struct has the fields of all, and a chat template prints them."""
    fields = zip(array.type.names, array.flatten(), strict=True)
    columns = {name: values for name, field in fields if (values := _values(field)) is not None}
    objects = _zipped(columns, len(array))
    for name, values in columns.items():
        if None in values:
            for found, value in zip(objects, values, strict=True):
                if value is None:
                    del found[name]
    return objects


def _where_valid(array: Any, values: list[Any]) -> list[Any]:
    if not array.null_count:
        return values
    valid = array.is_valid().to_pylist()
    return [value if is_valid else None for value, is_valid in zip(values, valid, strict=True)]


def _scalars(array: Any) -> list[Any] | None:
    kind = array.type
    if kind in _BYTES or pa.types.is_fixed_size_binary(kind):
        try:
            # Some writers do not mark their text as such.
            return array.cast(pa.large_string()).to_pylist()
        except pa.ArrowInvalid:
            return None
    if pa.types.is_float32(kind):
        # By way of text: as a double, 0.1 would become 0.10000000149.
        return array.cast(pa.string()).cast(pa.float64()).to_pylist()
    if pa.types.is_temporal(kind) or pa.types.is_decimal(kind):
        return [None if value is None else str(value) for value in array.to_pylist()]
    return array.to_pylist()
