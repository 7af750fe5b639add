"""Tables that are already in memory: pandas, Arrow and whatever speaks it, and 2-D arrays, dense or sparse.

They are cut into pieces, and a piece is converted only when it is read, so nothing large is copied or made dense.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from decimal import Decimal
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np
import pyarrow as pa

from dppca_spark.errors import InputError, OptionError
from dppca_spark.tables import cells, keys
from dppca_spark.tables.cells import Stream
from dppca_spark.tables.layout import (
    MAX_WIDTH,
    PACKED,
    Layout,
    Selection,
    mentions,
    require_codes,
    require_width,
)

_NO_TABLE = (
    "The table must be a path, a Spark, pandas or polars DataFrame, an Arrow table or stream, or a 2-D array of "
    "numbers, dense or sparse."
)
_LEAST_ROWS = 512
"""Of a piece. Each column has a fixed cost in each piece."""


def table_kind(table: Any) -> str:
    """spark, pandas, arrow or array. It is told by the type's name, so that neither library is imported."""
    homes = {kind.__module__ for kind in type(table).__mro__ if kind.__name__ == "DataFrame"}
    if any(home.startswith("pyspark.sql") for home in homes):
        return "spark"
    if any(home.partition(".")[0] == "pandas" for home in homes):
        return "pandas"
    if hasattr(type(table), "__arrow_c_stream__") and not any(home.startswith("pyspark") for home in homes):
        return "arrow"
    if homes:
        raise InputError("This kind of DataFrame is not supported. Convert it with to_spark() or to_arrow().")
    return "array"


def column_names(frame: Any) -> list[str]:
    """Those of a pandas frame, as text. Of two levels, ("person", "") is "person"."""
    return [str(n[0] if isinstance(n, tuple) and not any(map(str, n[1:])) else n) for n in frame.columns]


def as_stream(table: Any, selection: Selection, where: str | None = None) -> Stream:
    """The table with all its columns. The selection says which of them might become features unasked."""
    kind = table_kind(table)
    with cells.without_cells(_NO_TABLE):
        if kind == "pandas":
            return _from_pandas(table, selection, where)
        if kind == "array":
            values = as_matrix(table, selection.unit)
            require_width(values.shape[1], Selection())
            values = values.tocsc() if hasattr(values, "tocsc") else values
            return stream_of([(f"x{p + 1}", column_of(values, p)) for p in range(values.shape[1])])
        # An Arrow stream may give its rows only once, so it is read whole.
        table = pa.table(table)
        stream = stream_of(list(zip(table.column_names, table.columns, strict=True)))
        return replace(stream, indexes=cells.pandas_indexes(table.schema))


def as_matrix(table: Any, unit: str | None = None) -> Any:
    """A 2-D array of numbers, perhaps masked, or scipy's compressed rows. `unit` names its column of IDs."""
    with cells.without_cells(_NO_TABLE):
        values = table.tocsr() if hasattr(table, "tocsr") else table
        values = values if hasattr(values, "tocsr") or np.ma.isMaskedArray(values) else np.asarray(values)
        if values.ndim != 2 or values.dtype.kind not in "biufO":
            raise InputError(_NO_TABLE)
        if unit is not None and (values.dtype == object or isinstance(table, list | tuple)):
            # Once an ID has been widened to float64, it no longer shows that its own type may have rounded it.
            for cell in (row[_place(unit, values.shape[1])] for row in table):
                if isinstance(cell, np.floating):
                    keys.require_exact(np.array(cell), unit)
        return values.astype(np.float64) if values.dtype == object else values


def column_of(values: Any, place: int) -> Any:
    """One column of a matrix. That of a sparse one becomes dense piece by piece."""
    return _SparseColumn(values[:, [place]]) if hasattr(values, "tocsr") else values[:, place]


class _SparseColumn:
    def __init__(self, column: Any) -> None:
        self._column, self.shape = column, column.shape[:1]

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self._column[rows].toarray().ravel()


def packed(table: Any, selection: Selection) -> tuple[Stream, Layout] | None:
    """A matrix or a sparse frame, with all its features in one array column. None for any other table."""
    kind, roles = table_kind(table), selection.roles
    if selection.categories or kind not in ("array", "pandas") or PACKED in roles:
        return None
    if kind == "array":
        values = as_matrix(table, selection.unit)
        width, roles = (
            values.shape[1],
            roles - ({selection.partition_by} if not selection.partition else set()),
        )
        barred = {_place(name, width) for name in (*selection.exclude, *selection.roles & (roles | {"x"}))}
        require_width(len(selection.columns or ()) or width - len(barred), selection)
        listed = [_place(name, width) for name in selection.columns or ()]
        used = [
            p for p in listed or range(width) if p not in barred and f"x{p + 1}" != selection.partition_by
        ]
        used = sorted(used) if selection.chooses or len(used) > MAX_WIDTH else used
        names, unused = [f"x{place + 1}" for place in used], sorted(set(range(width)) - set(used))
        beside = [(name, column_of(values, _place(name, width))) for name in roles]
        features, types = values if used == list(range(width)) else values[:, used], {}
    else:
        everything = column_names(table)
        series, names = dict(zip(everything, table.dtypes, strict=True)), selection.candidates(everything)
        zeros = all(getattr(series[name], "fill_value", None) == 0 for name in names)
        if not zeros or selection.named - series.keys() or len(series) < len(everything) or not names:
            return None
        names = [name for name in selection.columns or names if name not in {*selection.exclude, *roles}]
        require_width(len(names), selection)
        table = table.set_axis(everything, axis=1)
        features, unused, types = table[names].sparse.to_coo().tocsr(), [], dict.fromkeys(names, "float")
        beside = [(name, _pandas_column(table[name], name, selection, None)) for name in roles]
    if not names or any(column is None for _, column in beside):
        return None
    require_codes(selection, names)
    if len(names) <= MAX_WIDTH and not selection.chooses:
        kinds = {"b": "boolean", "i": "integer", "u": "integer"}
        types = dict.fromkeys(names, kinds.get(features.dtype.kind, "float"))
    layout = Layout({PACKED: len(names)}, selection, (), {PACKED: names}, types, unused)
    return stream_of([(PACKED, features), *beside]), layout


def stream_of(columns: Sequence[tuple[str, Any]]) -> Stream:
    """From named columns that can be sliced: Arrow's, numpy's or pandas', or a matrix as a column of arrays."""
    schema = pa.schema([(name, _arrow(column[:0]).type) for name, column in columns])
    lengths = [
        len(column) if isinstance(column, pa.Array | pa.ChunkedArray) else column.shape[0]
        for _, column in columns
    ]
    count, by_name = max(lengths, default=0), dict(columns)
    size = sum(_cells_in(column, count) for _, column in columns)
    step = max(_LEAST_ROWS, cells.BATCH_CELLS * count // max(1, size))
    pieces = [partial(_piece, by_name, slice(start, start + step)) for start in range(0, count, step)]
    return Stream(schema, pieces, count, in_memory=True)


def _cells_in(column: Any, count: int) -> int:
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return max(count, column.nbytes // 8) if column.type.num_fields else count
    return count + column.nnz if hasattr(column, "nnz") else int(np.prod(column.shape))


def _piece(columns: Mapping[str, Any], rows: slice, names: Sequence[str]) -> cells.Batches:
    names = list(names) or list(columns)[:1]  # A batch without columns would have no length.
    yield pa.record_batch([_arrow(columns[name][rows]) for name in names], names)


def _arrow(part: Any) -> pa.Array:
    if isinstance(part, pa.ChunkedArray):
        part = part.chunk(0) if part.num_chunks == 1 else part.combine_chunks()
    if isinstance(part, pa.Array):
        return cells.without_views(part)
    if hasattr(part, "indptr"):
        count, offsets = part.shape[0], pa.array(part.indptr, pa.int32())
        stored = [pa.ListArray.from_arrays(offsets, _arrow(one)) for one in (part.indices, part.data)]
        sizes = [pa.array(np.zeros(count, np.int8)), pa.array(np.full(count, part.shape[1], np.int32))]
        return pa.StructArray.from_arrays([*sizes, *stored], cells.VECTOR_FIELDS)
    if part.ndim == 2:
        return pa.FixedSizeListArray.from_arrays(_arrow(part.reshape(-1)), part.shape[1])
    mask, values = np.ma.getmaskarray(part) if np.ma.isMaskedArray(part) else None, np.asarray(part)
    with np.errstate(all="ignore"):  # A warning would tell of a cell. Arrow has no long double.
        values = values.astype(float if values.itemsize > 8 else values.dtype.newbyteorder("="), copy=False)
    return pa.array(np.ascontiguousarray(values), mask=mask)


def _place(name: str, width: int) -> int:
    if not (re.fullmatch("x[1-9][0-9]{0,17}", name) and int(name[1:]) <= width):
        raise OptionError(
            f'The table has no column "{name}". A matrix\'s columns are x1 to x{width}. For names in the release, '
            "pass a DataFrame, or long form with `item_column`."
        )
    return int(name[1:]) - 1


def _from_pandas(frame: Any, selection: Selection, where: str | None) -> Stream:
    """A column that mixes types is refused if the run could use it, and else holds nulls."""
    names, columns = column_names(frame), []
    features, roles = set(selection.candidates(names)), selection.roles
    series = [column for _, column in frame.items()]
    unit = selection.unit if selection.unit in names else None
    ids: Any = None if unit is None else _pandas_column(series[names.index(unit)], unit, selection, None)
    for name, one in zip(names, series, strict=True):
        column = ids if name == unit else _pandas_column(one, name, selection, name in features)
        if column is None and (name in features or name in roles or mentions(where, name)):
            raise InputError(
                f'Column "{name}" mixes values of several types. Cast it to one, or leave it out.'
            )
        if one.dtype == object and column is not None and name != unit:
            unasked = name in features and selection.columns is None and cells.is_feature(column.type)
            if unasked or name in selection.categories:
                _require_two_people(column, name, ids, selection)
        columns.append((name, pa.nulls(len(frame)) if column is None else column))
    return replace(stream_of(columns), count=len(frame))


def _require_two_people(column: pa.Array, name: str, ids: Any, selection: Selection) -> None:
    """Without one person's cells the column would be empty, and have another type. So they cannot be all it has."""
    filled = np.flatnonzero(column.is_valid().to_numpy(zero_copy_only=False))
    witnesses = filled if ids is None else keys.two_people(_arrow(ids[:]).take(filled), str(selection.unit))
    if len(filled) and len(witnesses) < 2 and (selection.private or name not in selection.categories):
        raise InputError(
            f'Column "{name}" has no stored type, and too few values to tell one. Cast it with astype(), or leave '
            f'it out with `exclude=["{name}"]`.'
        )


def _pandas_column(series: Any, name: str, selection: Selection, feature: bool | None) -> Any:
    """A column that `stream_of` takes, or None if it mixes types."""
    kind = getattr(series.dtype, "subtype", series.dtype) if hasattr(series, "sparse") else series.dtype
    if isinstance(kind, np.dtype) and kind.kind in "biuf":
        return series.array if hasattr(series, "sparse") else series.to_numpy()
    with (
        suppress(pa.ArrowException, ArithmeticError, OSError, TypeError, ValueError),
        np.errstate(all="ignore"),
    ):
        if str(getattr(kind, "categories", series).dtype).startswith(("period", "interval")):
            # A month or an age band is a label, known by its text.
            places, values = series.factorize()
            return pa.DictionaryArray.from_arrays(places, pa.array(map(str, values), pa.string()), places < 0)
        if kind != np.dtype(object):
            return pa.array(
                series.sparse.to_dense() if hasattr(series, "sparse") else series, from_pandas=True
            )
        objects: Any = np.where(series.isna().to_numpy(), None, series.to_numpy())
        return _from_objects(objects, name, selection, bool(feature) and selection.columns is not None)
    return None


def _from_objects(objects: np.ndarray, name: str, selection: Selection, named: bool) -> pa.Array | None:
    """A column with no stored type, or None if it mixes types. No cell changes how another is read.

    Arrow would guess a type from some cells and force the others into it, so it gets only cells of one type.
    """
    kinds = set(map(type, objects)) - {type(None)}
    numbers = {k for k in kinds if issubclass(k, Real | Decimal | np.bool_) and k is not np.timedelta64}
    arrays = {k for k in kinds if issubclass(k, list | tuple | np.ndarray) or hasattr(k, "toArray")}
    if name not in selection.roles:
        if kinds and kinds == arrays:
            column = pa.array([None if cell is None else _listed(cell) for cell in objects], from_pandas=True)
            return column
        # Stray text passes for invalid cells in a named column, but a whole column of it does not.
        stray = selection.lenient and (len(kinds) > 1 or sum(cell is not None for cell in objects) < 2)
        tolerated = named and not arrays and not selection.strict and (numbers or stray)
        if tolerated or (kinds == numbers and (kinds or named)):
            return pa.array(
                [float(cell) if type(cell) in numbers else None for cell in objects], pa.float64()
            )
    if any(issubclass(kind, datetime) for kind in kinds):
        zoned = {cell.tzinfo is None for cell in objects if isinstance(cell, datetime)}
        return pa.array(objects) if len(zoned) == len(kinds) == 1 else None
    if kinds & {bool, np.bool_}:
        return pa.array(objects, pa.bool_()) if kinds <= {bool, np.bool_} else None
    if kinds and all(issubclass(kind, Integral) for kind in kinds):
        return pa.array([None if cell is None else int(cell) for cell in objects])
    return pa.array(objects) if len(kinds) < 2 or all(issubclass(kind, str) for kind in kinds) else None


def _listed(cell: Any) -> Any:
    """An array of numbers as float64, whatever the other rows hold."""
    values = np.asarray(cell.toArray() if hasattr(cell, "toArray") else cell)
    if values.ndim == 1 and values.size and values.dtype.kind in "biuf":
        return values.astype(np.float64, copy=False)
    return [float(value) if isinstance(value, Real | Decimal) else value for value in values.tolist()]
