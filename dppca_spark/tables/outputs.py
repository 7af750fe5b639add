"""A function of each row, added to any kind of table, and such a table written to files or a catalog.

Nothing here is private, and no guarantee rests on it. An output is written whole or not at all, and never over an
input or a ledger.
"""

from __future__ import annotations

import json
import os
import re
import secrets
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import chain, compress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from dppca_spark import files
from dppca_spark.errors import InputError, OptionError, warn
from dppca_spark.options import Reading
from dppca_spark.tables import cells, listing, memory, parquet
from dppca_spark.tables.cells import Batches, Stream
from dppca_spark.tables.layout import PACKED, Layout, Selection, require_columns, require_unique
from dppca_spark.tables.listing import Source, is_input
from dppca_spark.tables.opening import open_rows, spark

_SPARK_PART = re.compile(r"\.?(part-.*\.parquet|_SUCCESS|_(started|committed)_\w+)(\.crc)?|\.DS_Store")
_FORMULA = r"^([\t\r]|\s*[-+=@＝＋－＠])"
_SIGNED_NUMBER = r"^ *[-+]([$€£]?[\d.,][\d.,' \x{a0}\x{202f}]*([eE][-+]?\d+)?[%€]?)? *$"


@dataclass(frozen=True)
class Scorer:
    """Reads a batch's rows, puts their columns where the function expects them, and applies it."""

    layout: Layout
    function: Callable[[Any], np.ndarray]
    """It gets the release's columns, with NaN for a missing cell. If they were chosen from a wide table, it gets
    sparse rows, in which the table's other columns follow."""
    names: Sequence[str]
    needs: Collection[str] | None = None
    """The columns that the function uses, if not all."""
    as_vector: int = 0
    """On Spark, the length of one ML vector that holds the results."""
    targets: Any = None
    """For each column that is read, its place among the function's."""
    width: int = 0
    """Of the function's rows. Those of its columns that are not read are 0."""

    def reading(self, layout: Layout) -> Scorer:
        """For a table of this layout, of which only the sources that are needed are read."""
        columns, count = layout.chosen or layout.columns, sum(layout.widths)
        own = np.array(layout.choice["places"]) if layout.choice and not layout.unit else np.arange(count)
        targets = np.argsort(np.concatenate([own, np.delete(np.arange(count), own)]))
        holders = np.repeat(np.arange(len(layout.sources)), layout.widths)
        needed = holders if self.needs is None else holders[own[np.isin(columns, list(self.needs))]]
        kept = np.isin(np.arange(len(layout.sources)), needed)
        sources = dict(compress(layout.sources.items(), kept))
        labels = {name: one for name, one in layout.selection.categories.items() if name in sources}
        read = replace(layout, sources=sources, selection=replace(layout.selection, categories=labels))
        return replace(self, layout=read, targets=targets[kept[holders]], width=count)

    def __call__(self, batch: pa.RecordBatch) -> np.ndarray:
        step = max(1, cells.BATCH_CELLS // (1 if self.layout.wide else self.width))
        parts = [self.of_rows(self.layout.rows(batch.slice(at, step))) for at in range(0, len(batch), step)]
        return np.concatenate([np.zeros((0, len(self.names))), *parts])

    def of_rows(self, rows: Any) -> np.ndarray:
        skipped = np.isnan(rows @ np.zeros(rows.shape[1])) if self.layout.skips else slice(0)
        shape = (rows.shape[0], self.width)
        if not isinstance(rows, np.ndarray):
            rows = type(rows)((rows.data, self.targets[rows.indices], rows.indptr), shape)
            rows = rows if self.layout.wide else rows.toarray()
        elif rows.shape != shape:
            rows, read = np.zeros(shape), rows
            rows[:, self.targets] = read
        results = np.array(self.function(rows), np.float64)
        results[skipped] = np.nan
        return results

    def added(self, kept: Sequence[str], piece: cells.Piece) -> Batches:
        """The piece's `kept` columns, and the function's."""
        for batch in piece(kept or self.layout.reads):
            yield pa.record_batch([*map(batch.column, kept), *_nullable(self(batch))], [*kept, *self.names])

    def by_unit(self, batches: Batches, warns: bool = False) -> Batches:
        """Long form: one row for each unit, all of whose records are in the batches, in the order of the IDs."""
        from scipy import sparse

        layout, unit = self.layout, str(self.layout.unit)
        parts = [(layout.ids(one), layout.rows(one), one[unit]) for one in batches if len(one)]
        if not parts:
            return
        found, read, written = zip(*parts, strict=True)
        people, records = np.concatenate(found), sparse.vstack(read).tocoo()
        whole = pa.Array.from_buffers(pa.binary(16), len(people), [None, pa.py_buffer(people)])
        owners = cells.distinct(whole)[1]
        ids = pa.chunked_array([pc.take(*cells.distinct(some)) for some in written])  # Without dictionaries.
        ids = ids.take(np.unique(owners, return_index=True)[1]).combine_chunks()
        rows = sparse.csr_array((records.data, (owners[records.row], records.col)), (len(ids), self.width))
        rows = rows.sign() if layout.per_unit == "any" else rows
        if warns and not rows.nnz:
            warn(f'No record has an item of the release. Check their spelling against "{layout.columns[0]}".')
        order, ids = pc.sort_indices(ids).to_numpy(), ids.cast(cells.stored_type(ids.type))
        for some in np.array_split(order, len(order) * self.width // (8 * cells.BATCH_CELLS) + 1):
            yield pa.record_batch([ids.take(some), *_nullable(self.of_rows(rows[some]))], [unit, *self.names])


def with_columns(source: Any, scorer: Scorer, shape: str, reading: Any = None, engine: Any = None) -> Any:
    """The table with the columns that the scorer computes from its rows. Long form gives a row a unit.

    The `shape` is "added" (the table with more columns), "lazy" (the same, but a Stream in place of an Arrow table),
    "series" (one number a row) or "replaced" (without the columns that were read). An array always gives an array.
    """
    kind = "arrow" if is_input(source) else memory.table_kind(source)
    reading, names = reading or Reading(), scorer.names
    if kind == "array":
        scorer, source = _by_position(scorer, memory.as_matrix(source))
    else:
        scorer = _by_name(scorer, memory.declared_names(source))
    layout, unit = scorer.layout, scorer.layout.unit
    features = [name for name in layout.reads if name not in layout.selection.roles]
    selection = replace(layout.selection, columns=tuple(features))
    table, on_spark = open_rows(source, reading, selection, engine)
    adds = kind != "array" and (shape in ("added", "lazy") or (shape == "series" and on_spark))
    kept = [unit] if unit else table.schema.names if adds else []
    _check(table, scorer, features, kept)
    if on_spark and isinstance(table, Stream):
        columns = layout.reads if unit else table.schema.names
        table = spark().of_stream(table, reading.where, selection, columns)
    if on_spark and unit:
        return spark().by_unit(table, layout.reads, unit, names, layout.ids, scorer.by_unit)
    if on_spark:
        return spark().with_columns(table, layout.reads, names, scorer, shape == "replaced", scorer.as_vector)
    # A pandas frame keeps its own columns, which need not pass through Arrow.
    scored = _scored(table, scorer, kept if unit or kind == "arrow" else [])
    if shape == "lazy":
        return scored
    result = pa.Table.from_batches(scored.batches(()), scored.schema)
    table.check_unchanged()
    return _like(source, kind, shape, result, unit)


def _scored(table: Stream, scorer: Scorer, kept: Sequence[str]) -> Stream:
    """The `kept` columns and the new ones. Its pieces give them all, whichever are asked for."""
    require_unique(kept)
    fields = [*map(table.schema.field, kept), *(pa.field(name, pa.float64()) for name in scorer.names)]
    if not scorer.layout.unit:
        return table.mapped(lambda piece, _: scorer.added(kept, piece), schema=pa.schema(fields))
    fields[0] = fields[0].with_type(cells.stored_type(fields[0].type))
    pieces = [lambda _: scorer.by_unit(table.batches(scorer.layout.reads), warns=True)]
    return replace(table, schema=pa.schema(fields), pieces=pieces)


def _like(source: Any, kind: str, shape: str, result: pa.Table, unit: str | None) -> Any:
    """The result in the kind of table that was given."""
    if kind == "pandas":
        frame = result.to_pandas() if unit else result.to_pandas().set_axis(source.index)
        if shape == "series":
            return (frame.set_index(unit) if unit else frame).iloc[:, 0]
        return source.assign(**frame) if shape == "added" and not unit else frame
    if shape == "series" or kind == "array":
        values = np.column_stack([column.to_numpy() for column in result.columns[bool(unit) :]])
        return values[:, 0] if shape == "series" else values
    if isinstance(source, pa.RecordBatch):
        return pa.record_batch([column.combine_chunks() for column in result.columns], schema=result.schema)
    return type(source)(result) if type(source).__module__.startswith("polars.dataframe") else result


def _chosen_alone(layout: Layout) -> Layout:
    """For a table of just the release's columns, such as synthetic rows, or long form that was pivoted."""
    plain = replace(layout.selection, categories={}, unit=None, item_column=None, value_column=None)
    return Layout(dict.fromkeys(layout.chosen), plain)


def _by_name(scorer: Scorer, present: Collection[str]) -> Scorer:
    layout, whole = scorer.layout, scorer.reading(scorer.layout)
    if layout.choice and not layout.unit and not whole.layout.sources.keys() <= set(present):
        alone = scorer.reading(_chosen_alone(layout))
        return alone if alone.layout.sources.keys() <= set(present) else whole
    return whole


def _by_position(scorer: Scorer, values: Any) -> tuple[Scorer, Stream]:
    """A matrix has a column for each number, each entry of an array and each category, or for those needed.

    For long form or a wide table, it has the release's columns, or all that they were chosen from.
    """
    layout, width, choice = scorer.layout, values.shape[1], scorer.layout.choice
    if choice and width - choice["width"] in (0, len(choice["unused"])):
        if width > choice["width"]:
            values = values[:, np.delete(np.arange(width), choice["unused"])]
        if isinstance(layout.selection.missing_values, dict):
            raise InputError("The release has `missing_values` by column. Pass a table with their names.")
        whole = replace(layout, sources={PACKED: choice["width"]}, selection=_chosen_alone(layout).selection)
        return scorer.reading(whole), memory.stream_of([(PACKED, values)])
    layout = _chosen_alone(layout) if layout.chosen else layout
    scorer = scorer.reading(layout)
    behind = [name for name, size in layout.sources.items() for _ in range(size or 1)]
    read, used = scorer.layout, [place for place, name in enumerate(behind) if name in scorer.layout.sources]
    if width not in (len(behind), len(used)):
        raise InputError(f"The array has {width:,} columns, and the release needs {len(behind):,}.")
    values, parts, start = values if width == len(used) else values[:, used], [], 0
    if not read.selection.categories and not isinstance(read.selection.missing_values, dict):
        read = Layout({PACKED: len(used)}, read.selection, array_names={PACKED: read.columns}, unused=())
    for name, size in read.sources.items():
        parts.append((name, values[:, start : start + size] if size else memory.column_of(values, start)))
        start += size or 1
    return replace(scorer, layout=read), memory.stream_of(parts)


def _check(table: Any, scorer: Scorer, features: Sequence[str], kept: Sequence[str]) -> None:
    """Refuse a table that lacks the fit's columns, or that has one to be `kept` with the name of a new one."""
    require_columns(table.schema, scorer.layout.reads, features)
    for name, size in scorer.layout.sources.items():
        if bool(table.schema.field(name).type.num_fields) != bool(size):
            raise InputError(f'Column "{name}" must hold {"arrays" if size else "no arrays"}, as in the fit.')
        declared = list(table.vector_names.get(name, ()))
        fitted = list(scorer.layout.array_names.get(name, ()))
        if declared and fitted and declared != fitted and declared[0] != f"{name}[0]":
            raise InputError(f'The vectors in "{name}" have other entries than in the fit, or another order.')
    added = {name.lower() for name in scorer.names}
    for name in (name for name in kept if name.lower() in added):
        raise InputError(f'The table already has a column "{name}". Rename or drop it first.')


def _nullable(results: np.ndarray) -> list[pa.Array]:
    return [pa.array(column, mask=np.isnan(column)) for column in np.ascontiguousarray(results.T)]


def check_table_output(output: str, overwrite: bool, engine: str | None, source: Any) -> str | None:
    """Refuse, before the run, an output that cannot be written. Returns the engine that can write it."""
    place = Source.of(output)
    if is_input(source) and _overlaps(place, Source.of(source)):
        raise InputError(f"The output {place} is the input, holds it or lies in it. Choose another place.")
    if not (place.denial or place.format):
        _check_path(output, overwrite)
        return engine
    if place.kind == "jdbc" or _is_csv(place) or engine == "local":
        raise OptionError(f'Cannot write to {place}. With `engine="spark"`, Parquet or a table: may do.')
    return "spark"  # It checks the place when it writes.


def write_table(table: Any, output: str, overwrite: bool) -> None:
    """A Stream or a DataFrame as CSV to a .csv path, to a catalog as table:name, and as Parquet otherwise."""
    place = Source.of(output)
    if isinstance(table, Stream):
        _write_file(table, table.schema.names, place, overwrite)
    elif _is_csv(place):
        with _draft_folder(place) as draft:  # The driver joins Spark's parts into one file.
            numbered = table.toDF(*(f"c{number}" for number in range(len(table.columns))))
            spark().write_parts(numbered, place.beside(draft))
            parts = listing.list_files(place.beside(draft))
            parts.files.sort(key=lambda file: len(file.path))  # part-100000 follows part-99999.
            joined = parquet.open_parquet(parts, Selection(), None, False)
            _write_file(joined, table.columns, place, overwrite)
    elif place.scheme == "file" and not place.format:
        with _draft_folder(place) as draft:
            spark().write_parts(table, place.beside(draft))
            _check_path(output, overwrite)
            _replace(files.canonical(output).rstrip("/"), draft)
    else:
        spark().write_in_place(table, place, overwrite)


def _is_csv(output: Source) -> bool:
    return output.kind == "path" and output.format is None and output.name.lower().endswith(".csv")


def _check_path(output: str, overwrite: bool) -> None:
    filesystem, path = files.locate(output)
    path = os.path.realpath(path) if filesystem.type_name == "local" else path
    if any(listing.is_log(filesystem, f"{one}/dppca_ledger=accounts") for one in listing.parents(f"{path}/")):
        raise InputError(f"The output {output} is a ledger or part of one. Choose another place.")
    if (names := files.names_in(output)) is None:
        files.check_writable(output.rstrip("/"), overwrite)
    elif not overwrite or not all(map(_SPARK_PART.fullmatch, names)):
        raise InputError(f"The folder {output} exists. `overwrite=True` replaces only one of Spark's parts.")


def _overlaps(output: Source, source: Source) -> bool:
    """Whether one is the other or lies in it. A glob stands for all that it could match."""
    if {output.kind, source.kind} != {"path"}:
        return len({str(one).replace("`", "").lower().partition("@")[0] for one in (output, source)}) == 1
    target, origin = files.canonical(output.name), files.canonical(source.name.partition("**")[0] or ".")
    steps = zip(target.split("/")[:-1], origin.split("/")[:-1], strict=False)
    return all(name == pattern or fnmatchcase(name, pattern) for name, pattern in steps)


@contextmanager
def _draft_folder(output: Source) -> Iterator[str]:
    """A path in a new folder beside the output, which only this user may enter. It is removed afterwards."""
    filesystem, path = files.locate(output.name)
    is_local = output.scheme == "file"
    folder = f"{os.path.dirname(os.path.realpath(path) if is_local else path)}/.dppca-{secrets.token_hex(8)}"
    with files.refusing("write", output.name):
        if is_local:
            os.mkdir(folder, 0o700)
        try:
            yield f"{folder}/draft"
        finally:
            with suppress(OSError):
                filesystem.delete_dir(folder)


def _replace(path: str, draft: str) -> None:
    """A folder cannot be replaced in one step. So the old one steps aside, and comes back if need be."""
    try:
        with suppress(FileNotFoundError):
            os.rename(path, f"{draft}.old")
        os.rename(draft, path)
    finally:
        if os.path.exists(f"{draft}.old") and not os.path.exists(path):
            os.rename(f"{draft}.old", path)


def _write_file(table: Stream, names: Sequence[str], output: Source, overwrite: bool) -> None:
    with files.draft(output.name.rstrip("/"), overwrite) as file:
        batches = table.batches(table.schema.names)
        if _is_csv(output):
            header = pa.record_batch([pa.array([name]) for name in names], list(names))
            for batch in chain([header], batches):
                plain = pa.record_batch(list(map(_for_csv, batch.columns)), list(names))
                pyarrow.csv.write_csv(plain, file, pyarrow.csv.WriteOptions(include_header=False))
        else:
            with pq.ParquetWriter(file, table.schema) as writer:
                for batch in batches:
                    writer.write_batch(pa.record_batch(batch.columns, schema=table.schema))
        table.check_unchanged()


def _for_csv(column: pa.Array) -> pa.Array:
    """Arrays as JSON, bytes as hexadecimal, and an apostrophe before text that a spreadsheet would run."""
    column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
    if (kind := cells.type_name(column.type)) in (*cells.NUMERIC, "date", "timestamp"):
        return column.cast(pa.float32()) if pa.types.is_float16(column.type) else column
    text = column if kind == "text" else pa.array(map(_spelled, column.to_pylist()), pa.string())
    text = text.cast(pa.string())
    runs = cells.matches(text, _FORMULA) & ~cells.matches(text, _SIGNED_NUMBER)
    return pc.if_else(pa.array(runs), pc.binary_join_element_wise("'", text, ""), text)


def _spelled(value: Any) -> str | None:
    if isinstance(value, dict) and list(value) == cells.VECTOR_FIELDS:
        stored = dict(zip(value["indices"] or (), value["values"], strict=False))
        value = value["values"] if value["type"] else [stored.get(at, 0.0) for at in range(value["size"])]
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=_spelled)
    return None if value is None else value.hex() if isinstance(value, bytes) else str(value)
