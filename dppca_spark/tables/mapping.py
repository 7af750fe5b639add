"""A function of each row, applied to any kind of table. The result comes back in the same kind of table."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dppca_spark.errors import InputError, OptionError, warn
from dppca_spark.tables import cells, keys, memory
from dppca_spark.tables.cells import Batches, Stream
from dppca_spark.tables.layout import PACKED, Layout, require_columns
from dppca_spark.tables.listing import is_input
from dppca_spark.tables.opening import open_rows, spark


@dataclass(frozen=True)
class Scorer:
    """Reads a batch's rows, puts their columns where the function expects them, and applies it."""

    layout: Layout
    function: Callable[[Any], np.ndarray]
    names: Sequence[str]
    targets: np.ndarray
    """For each column that is read, its place among the function's."""
    width: int
    """Of the function's rows. Those of its columns that are not read are 0."""

    def __call__(self, batch: pa.RecordBatch) -> np.ndarray:
        step = max(1, cells.BATCH_CELLS // (1 if self.layout.wide else self.width))
        parts = [self.of_rows(self.layout.rows(batch.slice(at, step))) for at in range(0, len(batch), step)]
        return np.concatenate([np.zeros((0, len(self.names))), *parts])

    def of_rows(self, rows: Any) -> np.ndarray:
        skipped = np.isnan(rows @ np.zeros(rows.shape[1])) if self.layout.skips else slice(0)
        if not isinstance(rows, np.ndarray):
            rows = type(rows)(
                (rows.data, self.targets[rows.indices], rows.indptr), (rows.shape[0], self.width)
            )
            rows = rows if self.layout.wide else rows.toarray()
        elif rows.shape[1] < self.width:
            rows, read = np.zeros((len(rows), self.width)), rows
            rows[:, self.targets] = read
        with np.errstate(all="ignore"):
            results = np.array(self.function(rows), np.float64)
        results[skipped] = np.nan
        return results

    def by_unit(self, batches: Batches, warns: bool = False) -> Batches:
        """Long form: one row for each unit, all of whose records are in the batches, in the order of the IDs."""
        from scipy import sparse

        layout, unit = self.layout, str(self.layout.unit)
        found, read, written = [], [], []
        for batch in filter(len, batches):
            found.append(layout.ids(batch))
            read.append(layout.rows(batch))
            written.append(pc.take(*keys.distinct(batch.column(unit), unit)))
        if not found:
            return
        people, records = np.concatenate(found), sparse.vstack(read).tocoo()
        whole = pa.FixedSizeBinaryArray.from_buffers(pa.binary(16), len(people), [None, pa.py_buffer(people)])
        distinct, owners = keys.distinct(whole, unit)
        firsts = np.empty(len(distinct), np.int64)
        firsts[owners[::-1]] = np.arange(len(owners))[::-1]
        ids = pa.chunked_array(written).take(firsts).combine_chunks()
        ids = ids.cast(cells.stored_type(ids.type))
        rows = sparse.csr_array(
            (records.data, (owners[records.row], records.col)), (len(distinct), self.width)
        )
        rows = rows.sign() if layout.per_unit == "any" else rows
        if warns and not rows.nnz:
            warn(
                f'No record has one of the release\'s items, so every "{unit}" gets the same result. Check that the '
                f'items are spelled as in the fit, such as "{layout.columns[0]}".'
            )
        order = pc.sort_indices(ids).to_numpy()
        for some in np.array_split(order, len(order) * self.width // (8 * cells.BATCH_CELLS) + 1):
            yield pa.record_batch([ids.take(some), *_nullable(self.of_rows(rows[some]))], [unit, *self.names])


def with_columns(
    source: Any,
    reading: Any,
    engine: str | None,
    layout: Layout,
    names: Sequence[str],
    function: Callable[[Any], np.ndarray],
    *,
    needs: Collection[str] | None = None,
    shape: str = "added",
    as_vector: bool = False,
    lazy: bool = False,
) -> Any:
    """The table with the columns `names`, which `function` computes from its rows. Long form gives a row a unit.

    The function gets the release's columns, with NaN for a missing cell. If they were chosen from a wide table,
    it gets sparse rows, in which the table's other columns follow. It may say which columns it `needs`.

    The `shape` is "added" (the table with more columns), "series" (one number a row) or "replaced" (without the
    columns that were read). An array always gives an array. `lazy` gives a Stream in place of an Arrow table.
    """
    kind = "arrow" if is_input(source) else memory.table_kind(source)
    if kind == "array":
        scorer, source = _by_position(layout, memory.as_matrix(source), needs, names, function)
    else:
        present = memory.column_names(source) if kind == "pandas" else getattr(source, "column_names", None)
        scorer = _by_name(layout, present if kind != "spark" else source.columns, needs, names, function)
    read, long = scorer.layout, scorer.layout.selection.item_column is not None
    features = [name for name in read.reads if name not in read.selection.roles]
    selection = replace(read.selection, columns=tuple(features))
    table, on_spark = open_rows(source, reading, selection, engine)
    adds = kind != "array" and not long and (shape == "added" or (shape == "series" and on_spark))
    _check(table, read, features, names if adds else names if long and read.unit in names else ())
    if on_spark:
        if isinstance(table, Stream):
            table = spark().of_stream(
                table, reading.where, selection, read.reads if long else table.schema.names
            )
        if long:
            return spark().by_unit(table, read.reads, read.unit, names, read.ids, scorer.by_unit)
        return spark().with_columns(table, read.reads, names, scorer, shape == "replaced", as_vector)
    added = [pa.field(name, pa.float64()) for name in names]
    if long:
        units = partial(_selected, lambda: scorer.by_unit(table.batches(read.reads), warns=True))
        scored = Stream(
            pa.schema([(read.unit, cells.stored_type(table.schema.field(read.unit).type)), *added]), [units]
        )
    elif kind == "arrow" and shape == "added":
        pieces = [
            partial(_selected, partial(_scored, piece, table.schema.names, scorer)) for piece in table.pieces
        ]
        scored = replace(table, schema=pa.schema([*table.schema, *added]), pieces=pieces)
    else:
        values = np.concatenate([np.zeros((0, len(names))), *map(scorer, table.batches(read.reads))])
        table.check_unchanged()
        return _shaped(source, kind, shape, names, values)
    if lazy:
        return scored
    result = pa.Table.from_batches(scored.batches(scored.schema.names), scored.schema)
    table.check_unchanged()
    if shape == "series":
        return (
            result.to_pandas().set_index(read.unit).iloc[:, 0] if kind == "pandas" else result[-1].to_numpy()
        )
    return result.to_pandas() if kind == "pandas" else _like(source, result)


def _scorer(layout: Layout, places: np.ndarray, count: int, names: Sequence[str], function: Any) -> Scorer:
    """`places` has, for each column that the layout reads, its place among the release's `count`, or -1."""
    others = np.flatnonzero(places < 0)
    places[others] = count + np.arange(len(others))
    return Scorer(layout, function, names, places, count + len(others))


def _restricted(
    layout: Layout, needs: Collection[str] | None, present: Any
) -> tuple[Layout, np.ndarray, int]:
    """The layout of the sources that are needed, its columns' places in the release, and the release's width."""
    columns = layout.chosen or layout.columns
    places = np.full(sum(layout.widths), -1)
    places[slice(None) if layout.choice is None else layout.choice["places"]] = np.arange(len(columns))
    wanted = np.append(np.isin(columns, list(columns if needs is None else needs)), False)[places]
    holders = np.repeat(np.arange(len(layout.sources)), layout.widths)
    kept = np.isin(np.arange(len(layout.sources)), holders[wanted])
    if needs is None and layout.choice:
        kept |= np.array([present is None or name in present for name in layout.sources])
    sources = {name: size for (name, size), keep in zip(layout.sources.items(), kept, strict=True) if keep}
    labels = {name: one for name, one in layout.selection.categories.items() if name in sources}
    read = replace(layout, sources=sources, selection=replace(layout.selection, categories=labels))
    return read, places[kept[holders]], len(columns)


def _by_name(layout: Layout, present: Any, needs: Any, names: Sequence[str], function: Any) -> Scorer:
    """`present` has the table's columns, if they are known before it is opened."""
    if layout.selection.item_column is not None:
        return _scorer(layout, np.arange(sum(layout.widths)), sum(layout.widths), names, function)
    present = None if present is None else set(present)
    read, places, count = _restricted(layout, needs, present)
    if (
        layout.choice
        and present
        and not read.sources.keys() <= present
        and set(needs or layout.chosen) <= present
    ):
        # A table of the chosen columns alone, as synthetic rows are.
        alone = Layout(dict.fromkeys(layout.chosen), replace(layout.selection, categories={}))
        read, places, count = _restricted(alone, needs, present)
    return _scorer(read, places, count, names, function)


def _by_position(
    layout: Layout, values: Any, needs: Any, names: Sequence[str], function: Any
) -> tuple[Scorer, Stream]:
    """A matrix has a column for each number, each entry of an array and each category.

    For long form or a wide table, it has the release's columns, or all that they were chosen from.
    """
    width, choice, columns = values.shape[1], layout.choice, layout.chosen or layout.columns
    plain = replace(layout.selection, categories={}, unit=None, item_column=None, value_column=None)
    if choice and width in (choice["width"], choice["width"] + len(choice["unused"])):
        values = (
            values if width == choice["width"] else values[:, np.delete(np.arange(width), choice["unused"])]
        )
        whole = Layout({PACKED: choice["width"]}, plain, choice=choice, chosen=columns)
        return _scorer(*_restricted(whole, None, None), names, function), memory.stream_of([(PACKED, values)])
    if choice or layout.selection.item_column:
        layout = Layout(dict.fromkeys(columns), plain)
    read, places, count = _restricted(layout, needs, None)
    behind = [name for name, size in layout.sources.items() for _ in range(size or 1)]
    used = [place for place, name in enumerate(behind) if name in read.sources]
    if width not in (len(behind), len(used)):
        raise InputError(f"The array has {width:,} columns, and the release needs {len(behind):,}.")
    values, parts, start = values if width == len(used) else values[:, used], [], 0
    if not read.selection.categories and not isinstance(plain.missing_values, dict):
        read = Layout({PACKED: len(used)}, read.selection, array_names={PACKED: read.columns}, unused=())
    for name, size in read.sources.items():
        parts.append((name, values[:, start : start + size] if size else memory.column_of(values, start)))
        start += size or 1
    return _scorer(read, places, count, names, function), memory.stream_of(parts)


def _check(table: Any, layout: Layout, features: Sequence[str], added: Sequence[str]) -> None:
    """Refuse a table that lacks the fit's columns, or already has one that is to be added."""
    try:
        require_columns(table.schema, layout.reads, features)
    except OptionError as error:
        if layout.selection.item_column is None:
            raise
        raise OptionError(
            f"{error} The release is of long form. Pass a pivoted table as a matrix: table[release.columns].to_numpy()."
        ) from None
    for name, size in layout.sources.items():
        if bool(table.schema.field(name).type.num_fields) != bool(size):
            was = f"arrays of {size}" if size else "single values"
            raise InputError(f'Column "{name}" held {was} in the fit, and must do so here too.')
        declared, fitted = table.vector_names.get(name), layout.array_names.get(name)
        if (
            declared
            and fitted
            and list(declared) not in (list(fitted), [f"{name}[{i}]" for i in range(len(declared))])
        ):
            raise InputError(
                f'The vectors in "{name}" have other entries than in the fit, or another order. Assemble them from '
                "the release's columns, in that order."
            )
    for name in (name for name in table.schema.names if name.lower() in {new.lower() for new in added}):
        raise InputError(f'The table already has a column "{name}". Rename or drop it first.')


def _scored(piece: cells.Piece, columns: Sequence[str], scorer: Scorer) -> Batches:
    for batch in piece(columns):
        yield pa.record_batch([*batch.columns, *_nullable(scorer(batch))], [*columns, *scorer.names])


def _selected(batches: Callable[[], Batches], names: Sequence[str]) -> Batches:
    return (batch.select(list(names)) for batch in batches())


def _nullable(results: np.ndarray) -> list[pa.Array]:
    return [pa.array(column, mask=np.isnan(column)) for column in np.ascontiguousarray(results.T)]


def _shaped(source: Any, kind: str, shape: str, names: Sequence[str], values: np.ndarray) -> Any:
    """The results for a table's rows, in that kind of table."""
    if kind != "pandas":
        if shape == "series" or kind == "array":
            return values[:, 0] if shape == "series" else values
        return _like(source, pa.table(_nullable(values), list(names)))
    if shape == "added":
        return source.assign(**dict(zip(names, values.T, strict=True)))
    results = type(source)(values, source.index, list(names))
    return results.iloc[:, 0] if shape == "series" else results


def _like(given: Any, table: pa.Table) -> Any:
    """An Arrow table, unless a batch or a polars frame was given."""
    if isinstance(given, pa.RecordBatch):
        return pa.record_batch([column.combine_chunks() for column in table.columns], schema=table.schema)
    return type(given)(table) if type(given).__module__.startswith("polars.dataframe") else table
