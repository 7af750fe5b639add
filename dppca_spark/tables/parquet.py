"""Parquet and Feather files as one table, in pieces that a thread or an executor reads by itself.

The schema comes from the footers alone. Only the columns that the run uses must agree between the files.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import fs, types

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


class Footer(NamedTuple):
    schema: pa.Schema
    groups: list[int]
    """The rows of each row group, or of each batch of a Feather file."""
    elements: int | None
    """About how many values a row has, with those in its arrays. None for Feather."""


def open_parquet(listing: Listing, selection: Selection, where: str | None, encoded: bool) -> cells.Stream:
    """With `encoded`, text columns of labels may come as dictionaries, which is how they are stored."""
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        footers = list(pool.map(partial(_footer, listing.filesystem), listing.files))
    # An empty partition has the columns of another, and a named column may be in other partitions alone.
    others = _sound_schemas(listing.filesystem, listing.others[::-1])
    schemas = [footer.schema for footer in footers] or [next(others, pa.schema([]))]
    indexes = {name for schema in schemas for name in cells.pandas_indexes(schema)}
    stored: dict[str, dict[int, pa.DataType]] = {}
    for number, schema in enumerate(schemas):
        for field in schema:
            stored.setdefault(field.name, {})[number] = _plain_type(field)
    folders = [key for key in listing.keys if key not in stored]
    features, kinds = set(selection.candidates([*stored, *folders], {*indexes, *folders})), {}
    for name, found in stored.items():
        is_feature = name in features and (selection.columns or any(map(cells.is_feature, found.values())))
        used = is_feature or name in selection.roles or mentions(where, name)
        kind = _used_type(name, found, listing.files, selection) if used else _common(found.values())
        kind = pa.string() if kind is None else kind
        kinds[name] = pa.float64() if is_feature and kind == pa.null() else kind
    kinds |= {key: pa.float64() if key in features else pa.string() for key in folders}
    while (lacking := selection.named - kinds.keys()) and (other := next(others, None)) is not None:
        kinds |= {field.name: _plain_type(field) for field in other if field.name in lacking}
    # Spark's own schema, in the metadata, says which columns are ML vectors.
    schema = pa.schema(kinds, {k: v for k, v in (schemas[0].metadata or {}).items() if b"spark" in k})

    labels = {name for name in selection.categories if encoded and kinds.get(name) == pa.string()}
    pieces, local = [], listing.filesystem.type_name == "local"
    for file, footer in zip(listing.files, footers, strict=True):
        runs = np.array_split(np.flatnonzero(footer.groups), file.size // _PIECE_BYTES + (8 if local else 1))
        read = partial(_read, listing.filesystem, file, schema, labels, footer.elements)
        pieces += [partial(read, run.tolist()) for run in runs if len(run)]
    count = sum(sum(footer.groups) for footer in footers)
    uneven = {n for n in stored if len(stored[n]) < len(schemas) or n.startswith("__index_level_")}
    return cells.Stream(schema, pieces, count, listing.size, indexes=indexes, unnamed=uneven)


def _sound_schemas(filesystem: fs.FileSystem, files: Sequence[File]) -> Iterator[pa.Schema]:
    for file in files:
        with suppress(InputError):
            yield _footer(filesystem, file).schema


def _footer(filesystem: fs.FileSystem, file: File) -> Footer:
    with _opened(filesystem, file) as stream:
        ending = stream.read_at(8, stream.size() - 8)
        if ending.endswith(b"ARROW1"):
            feather = pa.ipc.open_file(stream)
            sizes = [feather.get_batch(number).num_rows for number in range(feather.num_record_batches)]
            return Footer(feather.schema, sizes, None)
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


def _common(kinds: Collection[pa.DataType]) -> pa.DataType | None:
    """A type that holds the values of all these, if there is one."""
    # Arrow would put unsigned and signed 64-bit integers into the signed type.
    wide = {pa.uint64(): pa.decimal128(20)} if len(set(kinds)) > 1 else {}
    schemas = [pa.schema({"": wide.get(kind, kind)}) for kind in set(kinds)]
    with suppress(pa.ArrowException):
        return pa.unify_schemas(schemas, promote_options="permissive")[0].type
    return None


def _used_type(name: str, found: dict[int, pa.DataType], files: Sequence[File], selection: Selection) -> Any:
    """`found` has the column's type in each file that holds it, by that file's place among `files`."""
    kind, kinds = _common(found.values()), {one: number for number, one in found.items() if one != pa.null()}
    # As floats, two IDs could become one.
    if kind is None or (name == selection.unit and len(kinds) > 1 and types.is_floating(kind)):
        where = " and ".join(f"{one} in {files[number]}" for one, number in kinds.items())
        raise InputError(f'Column "{name}" is {where}. Leave it out, or pick files by a glob.')
    # Otherwise one file, perhaps of one row, would bring a column into the release.
    if selection.columns is None and len(found) < len(files):
        file = next(file for number, file in enumerate(files) if number not in found)
        raise InputError(f'Column "{name}" is not in {file}. Exclude it, or name the features in `columns`.')
    return kind


@contextmanager
def _opened(filesystem: fs.FileSystem, file: File) -> Iterator[pa.NativeFile]:
    with refusing("read", str(file)):
        stream = filesystem.open_input_file(file.path)
    causes = "It may be damaged, encrypted or of another kind, or repeat a column's name"
    with stream, cells.without_cells(f"{file} cannot be read as Parquet or Feather. {causes}."):
        yield stream


def _read(
    filesystem: fs.FileSystem,
    file: File,
    schema: pa.Schema,
    encoded: set[str],
    elements: int | None,
    groups: list[int],
    names: Sequence[str],
) -> cells.Batches:
    """Some row groups of a Parquet file, or some batches of a Feather file."""
    wanted = pa.schema([schema.field(name) for name in names or schema.names[:1]])
    width = len(wanted) + (elements or 0) * any(kind.num_fields for kind in wanted.types)
    rows = max(64, min(_MOST_ROWS, cells.BATCH_CELLS // width))
    with _opened(filesystem, file) as stream:
        if elements is None:
            whole = map(pa.ipc.open_file(stream).get_batch, groups)
            batches = (one.slice(start, rows) for one in whole for start in range(0, len(one), rows))
        else:
            facts = pq.read_metadata(stream)
            size = sum(facts.row_group(number).total_byte_size for number in groups)
            ahead = filesystem.type_name != "local" and size <= _MOST_AHEAD
            buffer = 0 if ahead else max(1 << 15, min(1 << 20, (32 << 20) // len(wanted)))
            how = {"pre_buffer": ahead, "buffer_size": buffer, "coerce_int96_timestamp_unit": "us"}
            dictionaries = encoded.intersection(facts.schema.names)
            reader = pq.ParquetFile(stream, metadata=facts, read_dictionary=dictionaries, **how)
            batches = reader.iter_batches(rows, groups, wanted.names, use_threads=False)
        for batch in batches:
            columns = [_column(batch, field, file, field.name in encoded) for field in wanted]
            yield pa.record_batch(columns, wanted.names)


def _column(batch: pa.RecordBatch, field: pa.Field, file: File, encoded: bool) -> pa.Array:
    """A column in the table's type: as it is stored, from the file's folder, or missing."""
    if not batch.schema.get_all_field_indices(field.name):
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            text = pa.scalar(file.folders.get(field.name), pa.string())
            return pa.repeat(text.cast(field.type), len(batch))
        return pa.nulls(len(batch), field.type)
    column = getattr(batch[field.name], "storage", batch[field.name])
    if unit := _period_unit(batch.schema.field(field.name)):
        # A year, a month or a day is known by its date, and any other period by its number.
        dated = {"Y-DEC": "M8[Y]", "A-DEC": "M8[Y]", "M": "M8[M]", "D": "M8[D]"}.get(unit, "i8")
        text = pa.array(column.fill_null(0).to_numpy().astype(dated).astype(str), pa.string())
        return pc.if_else(column.is_valid(), text, None)
    return column if encoded and types.is_dictionary(column.type) else column.cast(field.type, safe=False)
