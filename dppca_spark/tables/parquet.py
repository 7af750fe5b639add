"""Parquet and Feather files as one table, in pieces that a thread or an executor reads by itself.

The schema comes from the footers alone. Only the columns that the run uses must agree between the files.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import types

from dppca_spark.errors import InputError
from dppca_spark.files import refusing
from dppca_spark.tables import cells
from dppca_spark.tables.layout import Selection, mentions
from dppca_spark.tables.listing import REQUESTS_AT_ONCE, File, Listing

_PIECE_BYTES = 48 << 20
"""Each piece parses the footer again and costs a few requests, so a large file's small row groups go together."""
_MOST_AHEAD = 256 << 20
"""Bytes of a remote file that a task may fetch at once. It has under 1 GB in all."""
_MOST_ROWS = 1 << 19
"""Of a batch, whose text can be of any length."""


def open_parquet(listing: Listing, selection: Selection, where: str | None, encoded: bool) -> cells.Stream:
    """With `encoded`, text columns of labels may come as dictionaries, which is how they are stored."""
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        footers = list(pool.map(_footer, listing.files))
    schemas = [schema for schema, _ in footers] or [_spare_schema(listing)]
    indexes = {name for schema in schemas for name in cells.pandas_indexes(schema)}
    for name in indexes - selection.named if selection.private and selection.columns is None else ():
        if any(name in one.names and name not in cells.pandas_indexes(one) for one in schemas):
            raise InputError(
                f'Column "{name}" is the index of only some files. Exclude it, or use `columns`.'
            )
    stored: dict[str, dict[int, pa.DataType]] = {}
    for number, schema in enumerate(schemas):
        for field in schema:
            stored.setdefault(field.name, {})[number] = _plain_type(field)
    folders = [key for key in (listing.files or listing.others)[0].folders if key not in stored]
    features, kinds = set(selection.candidates([*stored, *folders], {*indexes, *folders})), {}
    for name, found in stored.items():
        is_feature = name in features and (selection.columns or any(map(cells.is_feature, found.values())))
        kind = _common(found.values())
        if is_feature or name in selection.roles or mentions(where, name):
            _require_alike(name, found, listing.files, selection)
        kinds[name] = pa.float64() if is_feature and kind == pa.null() else kind
    kinds |= {key: pa.float64() if key in features else pa.string() for key in folders}
    if lacking := selection.named - kinds.keys():
        kinds |= {field.name: _plain_type(field) for field in _spare_schema(listing) if field.name in lacking}
    # Spark's own schema, in the metadata, says which columns are ML vectors.
    schema = pa.schema(kinds, {k: v for k, v in (schemas[0].metadata or {}).items() if b"spark" in k})

    labels = {name for name in selection.categories if encoded and kinds.get(name) == pa.string()}
    pieces, count = [], sum(sum(groups) for _, groups in footers)
    for file, (_, groups) in zip(listing.files, footers, strict=True):
        least = 8 if file.filesystem.type_name == "local" else 1
        runs = np.array_split(np.flatnonzero(groups), file.size // _PIECE_BYTES + least)
        pieces += [partial(_read, file, run.tolist(), schema, labels) for run in runs if len(run)]
    uneven = {n for n in stored if len(stored[n]) < len(schemas) or n.startswith("__index_level_")}
    return cells.Stream(schema, pieces, count, listing.size, indexes=indexes, unnamed=uneven)


def _spare_schema(listing: Listing) -> pa.Schema:
    """That of the last sound file of another partition. An empty partition, or an older one, lacks columns."""
    for file in reversed(listing.others):
        with suppress(InputError):
            return _footer(file)[0]
    return pa.schema([])


def _footer(file: File) -> tuple[pa.Schema, list[int]]:
    """The schema, and the rows of each row group, or of each batch of a Feather file."""
    with _opened(file) as (stream, feather):
        if feather is not None:
            return feather.schema, [len(feather.get_batch(one)) for one in range(feather.num_record_batches)]
        reader = pq.ParquetFile(stream, coerce_int96_timestamp_unit="us")
        groups = map(reader.metadata.row_group, range(reader.num_row_groups))
        return reader.schema_arrow, [group.num_rows for group in groups]


def _period_unit(field: pa.Field) -> str | None:
    """pandas stores a period as a count since 1970. Its type is known here only if pandas has registered it."""
    if getattr(field.type, "extension_name", "") == "pandas.period":
        return str(field.type.freq)
    marks = field.metadata or {}
    is_period = marks.get(b"ARROW:extension:name") == b"pandas.period"
    return json.loads(marks[b"ARROW:extension:metadata"])["freq"] if is_period else None


def _plain_type(field: pa.Field) -> pa.DataType:
    stored = cells.stored_type(getattr(field.type, "storage_type", field.type))
    return pa.string() if _period_unit(field) else stored


def _common(kinds: Collection[pa.DataType]) -> pa.DataType:
    """A type that holds the values of all these, or else text."""
    # Arrow would put unsigned and signed 64-bit integers into the signed type.
    wide = {pa.uint64(): pa.decimal128(20)} if len(set(kinds)) > 1 else {}
    schemas = [pa.schema({"": wide.get(kind, kind)}) for kind in set(kinds)]
    with suppress(pa.ArrowException):
        return pa.unify_schemas(schemas, promote_options="permissive")[0].type
    return pa.string()


def _require_alike(name: str, found: dict[int, pa.DataType], files: list[File], selection: Selection) -> None:
    """`found` has a used column's type in each file that holds it, by that file's place among `files`."""
    kind, kinds = _common(found.values()), {one: number for number, one in found.items() if one != pa.null()}
    # As floats, two IDs could become one, and a label would be spelled otherwise in a wider float.
    rounds = name == selection.unit or (name in selection.categories and pa.float32() in kinds)
    if len(kinds) > 1 and (kind == pa.string() or (rounds and types.is_floating(kind))):
        where = " and ".join(f"{one} in {files[number]}" for one, number in kinds.items())
        raise InputError(f'Column "{name}" is {where}. Leave it out, or pick files by a glob.')
    # Otherwise one file, perhaps of one row, would bring a column into the release.
    is_feature = selection.private and name not in selection.roles
    lacking = [n for n in range(len(files)) if n not in found or (is_feature and found[n] == pa.null())]
    if selection.columns is None and lacking:
        advice = "Exclude it, or name the features in `columns`."
        raise InputError(f'Column "{name}" is not in {files[lacking[0]]}, or has no type there. {advice}')


@contextmanager
def _opened(file: File) -> Iterator[tuple[pa.NativeFile, Any]]:
    """The open file, and its reader if it is Feather."""
    with refusing("read", str(file)):
        stream = file.filesystem.open_input_file(file.path)
    causes = "It may be damaged, encrypted or of another kind, or repeat a column's name"
    with stream, cells.without_cells(f"{file} cannot be read as Parquet or Feather. {causes}."):
        is_feather = not file.path.endswith(".parquet") and stream.read_at(6, 0) == b"ARROW1"
        yield stream, pa.ipc.open_file(stream) if is_feather else None


def _read(file: File, groups: list[int], schema: pa.Schema, labels: set[str], names: Any) -> cells.Batches:
    """Some row groups of a Parquet file, or some batches of a Feather file. The `labels` may stay dictionaries."""
    wanted = pa.schema([schema.field(name) for name in names or schema.names[:1]])
    with _opened(file) as (stream, feather):
        if feather is None:
            batches = _row_groups(stream, groups, wanted, labels, file.filesystem.type_name != "local")
        else:
            whole, rows = map(feather.get_batch, groups), _batch_rows(len(wanted))
            batches = (one.slice(start, rows) for one in whole for start in range(0, len(one), rows))
        for batch in batches:
            yield pa.record_batch([_column(batch, f, file, f.name in labels) for f in wanted], wanted.names)


def _row_groups(stream: Any, groups: list[int], wanted: pa.Schema, labels: set[str], is_remote: bool) -> Any:
    facts, width = pq.read_metadata(stream), len(wanted)
    # Arrays widen a row. But to ask Arrow about an encrypted column would abort the process, and only a file
    # with one has a signature after its footer.
    has_arrays, group = any(kind.num_fields for kind in wanted.types), facts.row_group(groups[0])
    if has_arrays and facts.serialized_size >= int.from_bytes(stream.read_at(4, stream.size() - 8), "little"):
        width += sum(group.column(place).num_values for place in range(group.num_columns)) // group.num_rows
    ahead = is_remote and sum(facts.row_group(number).total_byte_size for number in groups) <= _MOST_AHEAD
    buffer = 0 if ahead else max(1 << 15, min(1 << 20, (32 << 20) // len(wanted)))
    how = {"pre_buffer": ahead, "buffer_size": buffer, "coerce_int96_timestamp_unit": "us"}
    reader = pq.ParquetFile(stream, metadata=facts, read_dictionary=labels & set(facts.schema.names), **how)
    return reader.iter_batches(_batch_rows(width), groups, wanted.names, use_threads=False)


def _batch_rows(width: int) -> int:
    return max(64, min(_MOST_ROWS, cells.BATCH_CELLS // width))


def _column(batch: pa.RecordBatch, field: pa.Field, file: File, encoded: bool) -> pa.Array:
    """A column in the table's type: as it is stored, from the file's folder, or missing."""
    if not batch.schema.get_all_field_indices(field.name):
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            return file.column(field.name, len(batch)).cast(field.type)
        return pa.nulls(len(batch), field.type)
    column = getattr(batch[field.name], "storage", batch[field.name])
    if unit := _period_unit(batch.schema.field(field.name)):
        # A year, a month or a day is known by its date, and any other period by its number.
        dated = {"Y-DEC": "M8[Y]", "A-DEC": "M8[Y]", "M": "M8[M]", "D": "M8[D]"}.get(unit, "i8")
        text = pa.array(column.fill_null(0).to_numpy().astype(dated).astype(str), pa.string())
        return pc.if_else(column.is_valid(), text, None)
    return column if encoded and types.is_dictionary(column.type) else column.cast(field.type, safe=False)
