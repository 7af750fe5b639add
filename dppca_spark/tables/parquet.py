"""Parquet and Feather files as one table, in pieces that a thread or an executor reads by itself.

The schema comes from the footers alone. Only the columns that the run uses must agree between the files.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs, types

from dppca_spark.errors import InputError
from dppca_spark.files import refusing
from dppca_spark.tables import cells
from dppca_spark.tables.layout import Selection, mentions
from dppca_spark.tables.listing import REQUESTS_AT_ONCE, File, Listing

_PIECE_BYTES = 16 << 20
"""Each piece parses the footer again, so a large file's small row groups go together."""
_MOST_AHEAD = 256 << 20
"""Bytes of a remote file that a task may fetch at once. It has under 1 GB in all."""
_MOST_ROWS = 1 << 19
"""Of a batch, whose text can be of any length."""


class Footer(NamedTuple):
    schema: pa.Schema
    groups: list[int] | None
    """The rows of each row group. A Feather file does not say."""
    elements: int = 0
    """About how many values a row has in its arrays."""


def open_parquet(listing: Listing, selection: Selection, where: str | None, encoded: bool) -> cells.Stream:
    """With `encoded`, text columns of labels may come as dictionaries, which is how they are stored."""
    read_footer = partial(_footer, listing.filesystem)
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        footers = list(pool.map(read_footer, listing.files))
    # An empty partition has the columns of another, and a named column may be in other partitions alone.
    others = (read_footer(file, quietly=True).schema for file in reversed(listing.others))
    schemas = [footer.schema for footer in footers] or [next(filter(None, others), pa.schema([]))]
    indexes = {name for schema in schemas for name in cells.pandas_indexes(schema)}
    stored: dict[str, dict[int, pa.DataType]] = {}
    for number, schema in enumerate(schemas):
        for field in schema:
            stored.setdefault(field.name, {})[number] = _plain_type(field)
    kinds = {name: reduce(_common, dict.fromkeys(found.values())) for name, found in stored.items()}
    for name in selection.candidates(list(stored), indexes):
        if selection.columns or any(map(cells.is_feature, stored[name].values())):
            _check_alike(name, kinds[name], stored[name], listing.files, selection)
            kinds[name] = pa.float64() if kinds[name] == pa.null() else kinds[name]
    for name in (name for name in stored if name in selection.roles or mentions(where, name)):
        _check_alike(name, kinds[name], stored[name], listing.files, selection)
    features = selection.candidates(listing.keys, listing.keys)
    kinds = kinds | {
        k: pa.float64() if k in features else pa.string() for k in listing.keys if k not in kinds
    }
    while selection.named - kinds.keys() and (other := next(others, None)) is not None:
        kinds |= {one.name: _plain_type(one) for one in other if one.name in selection.named - kinds.keys()}
    # Spark's own schema, in the metadata, says which columns are ML vectors.
    sparks = {key: text for key, text in (schemas[0].metadata or {}).items() if key.startswith(b"org.apache")}
    schema = pa.schema({name: pa.string() if kind is None else kind for name, kind in kinds.items()}, sparks)

    labels = [name for name in selection.categories if encoded and kinds.get(name) == pa.string()]
    pieces: list[cells.Piece] = []
    for file, footer in zip(listing.files, footers, strict=True):
        read = partial(_read, listing.filesystem, file, schema, labels, footer.elements)
        # On an object store each piece also costs a few requests, in every pass.
        runs = (
            max(8, file.size // _PIECE_BYTES)
            if listing.filesystem.type_name == "local"
            else file.size // (3 * _PIECE_BYTES) + 1
        )
        split = [
            run.tolist() for run in np.array_split(np.flatnonzero(footer.groups or []), runs) if len(run)
        ]
        pieces += [partial(read, None)] if footer.groups is None else [partial(read, run) for run in split]
    known = all(footer.groups is not None for footer in footers)
    return cells.Stream(
        schema,
        pieces,
        count=sum(sum(footer.groups or ()) for footer in footers) if known else None,
        indexes=indexes,
        unnamed={
            name for name in stored if len(stored[name]) < len(schemas) or name.startswith("__index_level_")
        },
    )


def _footer(filesystem: fs.FileSystem, file: File, quietly: bool = False) -> Footer:
    with suppress(*[InputError] * quietly), _opened(filesystem, file) as stream:
        ending = stream.read_at(8, stream.size() - 8)
        if ending.endswith(b"ARROW1"):
            return Footer(pa.ipc.open_file(stream).schema, None)
        reader = pq.ParquetFile(stream, coerce_int96_timestamp_unit="us")
        facts, schema = reader.metadata, reader.schema_arrow
        groups = [facts.row_group(number) for number in range(facts.num_row_groups)]
        # Only a file with encrypted columns has a signature after its footer. To ask Arrow about such a column
        # would abort the process.
        plain = facts.serialized_size >= int.from_bytes(ending[:4], "little")
        nested = groups[:1] if plain and any(kind.num_fields for kind in schema.types) else []
        values = sum(group.column(place).num_values for group in nested for place in range(group.num_columns))
        rows = [group.num_rows for group in groups]
        return Footer(schema, rows, values // max(1, sum(rows[:1])))
    return Footer(pa.schema([]), [])


def _period_unit(field: pa.Field) -> str | None:
    """pandas stores a period as a count since 1970. Its type is known here only if pandas has registered it."""
    if getattr(field.type, "extension_name", "") == "pandas.period":
        return str(field.type.freq)
    marks = field.metadata or {}
    is_period = marks.get(b"ARROW:extension:name") == b"pandas.period"
    return json.loads(marks[b"ARROW:extension:metadata"])["freq"] if is_period else None


def _plain_type(field: pa.Field) -> pa.DataType:
    return (
        pa.string()
        if _period_unit(field)
        else cells.stored_type(getattr(field.type, "storage_type", field.type))
    )


def _common(one: pa.DataType | None, other: pa.DataType | None) -> pa.DataType | None:
    """A type that holds the values of both, if there is one."""
    both = (one, other)
    if one is None or other is None:
        return None
    if pa.null() in both:
        return other if one == pa.null() else one
    if all(map(types.is_integer, both)):
        return one if one == other else pa.decimal128(20) if pa.uint64() in both else pa.int64()
    if all(map(types.is_decimal, both)):
        return pa.decimal128(38, max(one.scale, other.scale))
    if all(cells.type_name(kind) in cells.NUMERIC for kind in both):
        return one if one == other else pa.float64()
    if all(map(types.is_timestamp, both)) and bool(one.tz) == bool(other.tz):
        return pa.timestamp("us", one.tz)
    if all(hasattr(kind, "value_field") and cells.is_feature(kind) for kind in both):
        return pa.list_(pa.float64())
    return one if one == other else None


def _check_alike(
    name: str,
    kind: pa.DataType | None,
    found: dict[int, pa.DataType],
    files: Sequence[File],
    selection: Selection,
) -> None:
    """`found` has the column's type in each file that holds it, by that file's place among `files`."""
    kinds = {one: number for number, one in found.items() if one != pa.null()}
    # As floats, two IDs could become one.
    if kind is None or (name == selection.unit and len(kinds) > 1 and types.is_floating(kind)):
        where = " and ".join(f"{one} in {files[number]}" for one, number in kinds.items())
        raise InputError(
            f'The files differ in their columns: "{name}" is {where}. Leave it out, or pick files with the same '
            "columns by a glob."
        )
    # Otherwise one file, perhaps of one row, would bring a column into the release.
    without = [file for number, file in enumerate(files) if number not in found]
    if without and selection.columns is None:
        raise InputError(
            f'The files differ in their columns: "{name}" is not in {without[0]}. Leave it out with '
            f'`exclude=["{name}"]`, or name the features with `columns` to take those cells as missing.'
        )


@contextmanager
def _opened(filesystem: fs.FileSystem, file: File) -> Iterator[pa.NativeFile]:
    with refusing("read", str(file)):
        stream = filesystem.open_input_file(file.path)
    with (
        stream,
        cells.without_cells(
            f"{file} cannot be read as Parquet or Feather. It may be damaged, or repeat a column's name. If "
            "it is encrypted, choose plain columns with `columns`, or pass a DataFrame from a Spark that has the keys."
        ),
    ):
        yield stream


def _read(
    filesystem: fs.FileSystem,
    file: File,
    schema: pa.Schema,
    encoded: Collection[str],
    elements: int,
    groups: list[int] | None,
    names: Sequence[str],
) -> cells.Batches:
    """Some row groups of a Parquet file, or a whole Feather file."""
    fields = [schema.field(name) for name in names or schema.names[:1]]
    width = len(fields) + elements * any(field.type.num_fields for field in fields)
    rows = max(64, min(_MOST_ROWS, cells.BATCH_CELLS // width))
    with _opened(filesystem, file) as stream:
        if groups is None:
            feather = pa.ipc.open_file(stream)
            stored, whole = feather.schema, map(feather.get_batch, range(feather.num_record_batches))
            batches = (one.slice(start, rows) for one in whole for start in range(0, one.num_rows, rows))
        else:
            facts = pq.read_metadata(stream)
            size = sum(facts.row_group(number).total_byte_size for number in groups)
            ahead = filesystem.type_name != "local" and size <= _MOST_AHEAD
            reader = pq.ParquetFile(
                stream,
                metadata=facts,
                read_dictionary=set(encoded) & set(facts.schema.names),
                coerce_int96_timestamp_unit="us",
                buffer_size=0 if ahead else max(1 << 15, min(1 << 20, (32 << 20) // len(fields))),
                pre_buffer=ahead,
            )
            stored = reader.schema_arrow
            present = [field.name for field in fields if stored.get_all_field_indices(field.name)]
            batches = reader.iter_batches(rows, groups, present, use_threads=False)
        for batch in batches:
            columns = [_column(batch, stored, field, file, field.name in encoded) for field in fields]
            yield pa.record_batch(columns, [field.name for field in fields])


def _column(batch: pa.RecordBatch, stored: pa.Schema, field: pa.Field, file: File, encoded: bool) -> pa.Array:
    """A column in the table's type: as it is stored, from the file's folder, or missing."""
    if not stored.get_all_field_indices(field.name):
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            text = pa.array([file.folders.get(field.name)], pa.string())
            return pa.repeat(text.cast(field.type)[0], batch.num_rows)
        return pa.nulls(batch.num_rows, field.type)
    column = batch.column(field.name)
    column = getattr(column, "storage", column)
    if unit := _period_unit(stored.field(field.name)):
        counts = column.fill_null(0).to_numpy()
        dated = {"Y-DEC": "M8[Y]", "A-DEC": "M8[Y]", "M": "M8[M]", "D": "M8[D]"}.get(unit, np.int64)
        quarters = [f"{1970 + count // 4}Q{count % 4 + 1}" for count in counts] if unit == "Q-DEC" else None
        text = quarters or counts.astype(dated).astype(str)
        return pa.array(text, pa.string(), mask=column.is_null().to_numpy(zero_copy_only=False))
    return (
        column
        if column.type == field.type or (encoded and types.is_dictionary(column.type))
        else column.cast(field.type, safe=False)
    )
