"""Tables that are already in memory: pandas, Arrow and whatever speaks it, and 2-D arrays, dense or sparse.

They are cut into pieces, and a piece is converted only when it is read, so nothing large is copied or made dense.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from decimal import Decimal
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dppca_spark.errors import InputError, OptionError
from dppca_spark.tables import cells, keys
from dppca_spark.tables.cells import Stream
from dppca_spark.tables.layout import MAX_WIDTH, PACKED, Layout, Selection, mentions, require_width

_NO_TABLE = "The table must be a path, a DataFrame, an Arrow table or stream, or a 2-D array of numbers."
_CONVERSION_ERRORS = (pa.ArrowException, ArithmeticError, OSError, TypeError, ValueError)
_LEAST_ROWS = 512
"""Of a piece. Each column has a fixed cost in each piece."""


def table_kind(table: Any) -> str:
    """spark, pandas, arrow or array. It is told by the type's name, so that neither library is imported."""
    homes = " ".join(kind.__module__ for kind in type(table).__mro__ if kind.__name__ == "DataFrame")
    if re.search(r"(^| )(pyspark\.sql|pandas)", homes):
        return "spark" if "pyspark" in homes else "pandas"
    if "pyspark" in homes or (homes and not hasattr(table, "__arrow_c_stream__")):
        raise InputError("This kind of DataFrame is not supported. Convert it with to_spark() or to_arrow().")
    return "arrow" if hasattr(type(table), "__arrow_c_stream__") else "array"


def declared_names(table: Any) -> list[str]:
    """A DataFrame's or an Arrow table's columns, as text. Of pandas' two levels, ("person", "") is "person"."""
    names = table.column_names if hasattr(type(table), "column_names") else getattr(table, "columns", ())
    return [str(n[0] if isinstance(n, tuple) and not any(map(str, n[1:])) else n) for n in names]


def as_stream(table: Any, selection: Selection, where: str | None) -> Stream:
    """The table with all its columns. The selection says which of them might become features unasked."""
    with cells.without_cells(_NO_TABLE):
        if table_kind(table) == "pandas":
            return _from_pandas(table, selection, where)
        if table_kind(table) == "arrow":
            table = pa.table(table)  # An Arrow stream may give its rows only once, so it is read whole.
            stream = stream_of(list(zip(table.column_names, table.columns, strict=True)))
            return replace(stream, indexes=cells.pandas_indexes(table.schema))
        values = as_matrix(table, selection.unit)
        if hasattr(values, "tocsr") and values.shape[1] > _LEAST_ROWS:
            raise OptionError("A sparse matrix takes no `categories`, `where` or codes by column.")
        return stream_of([(f"x{place + 1}", column_of(values, place)) for place in range(values.shape[1])])


def as_matrix(table: Any, unit: str | None = None) -> Any:
    """A 2-D array of numbers, perhaps masked, or scipy's compressed rows. `unit` names its column of IDs."""
    with cells.without_cells(_NO_TABLE):
        values = table.tocsr() if hasattr(table, "tocsr") else table
        values = values if hasattr(values, "tocsr") or np.ma.isMaskedArray(values) else np.asarray(values)
        if values.ndim != 2 or values.dtype.kind not in "biufO":
            raise InputError(_NO_TABLE)
        # Once an ID has been widened to float64, it no longer shows that its own type may have rounded it.
        if unit and (values.dtype == object or isinstance(table, list | tuple)):
            raise InputError("IDs need a stored type. Pass a DataFrame or an array of numbers, not objects.")
        return values.astype(np.float64) if values.dtype == object else values


def column_of(values: Any, place: int) -> Any:
    return values[:, [place]].toarray().ravel() if hasattr(values, "tocsr") else values[:, place]


def packed(table: Any, selection: Selection) -> tuple[Stream, Layout] | None:
    """A matrix or a sparse frame, with all its features in one array column. None for any other table."""
    kind, unread = table_kind(table), None if selection.partition else selection.partition_by
    roles = selection.roles - {unread}
    by_column = selection.categories or isinstance(selection.missing_values, dict)
    if by_column or kind not in ("array", "pandas") or PACKED in roles:
        return None
    values = as_matrix(table, selection.unit) if kind == "array" else table
    everything = [f"x{p + 1}" for p in range(values.shape[1])] if kind == "array" else declared_names(table)
    places, names = {name: place for place, name in enumerate(everything)}, selection.candidates(everything)
    if selection.columns and not selection.chooses and len(names) <= MAX_WIDTH:
        names.sort(key=selection.columns.index)
    used, named = [places[name] for name in names], {*selection.exclude, *(selection.columns or ()), *roles}
    if not used or named - places.keys() or len(places) < len(everything):
        return None  # It is refused as any other table would be.
    if kind == "array":
        features = values if used == list(range(len(everything))) else values[:, used]
        beside = [(name, column_of(values, places[name])) for name in roles]
    elif all(getattr(dtype, "fill_value", None) == 0 for dtype in table.dtypes.iloc[used]):
        features = table.iloc[:, used].sparse.to_coo().tocsr()
        beside = [(n, _pandas_column(table.iloc[:, places[n]], n, selection, True)) for n in roles]
    else:
        return None
    require_width(len(names), selection)
    is_numbered = kind == "array" and (len(names) > MAX_WIDTH or selection.chooses)
    types, unused = (
        {} if is_numbered else dict.fromkeys(names, "number"),
        sorted({*places.values()} - {*used}),
    )
    read = Layout({PACKED: len(names)}, selection, (), {PACKED: names}, types, unused)
    return stream_of([(PACKED, features), *beside]), read


def stream_of(columns: Sequence[tuple[str, Any]]) -> Stream:
    """From named columns that can be sliced: Arrow's, numpy's or pandas', or a matrix as a column of arrays."""
    schema = pa.schema([(name, _arrow(column[:0]).type) for name, column in columns])
    parts, by_name = [column for _, column in columns], dict(columns)
    count = max((part.shape[0] if hasattr(part, "shape") else len(part) for part in parts), default=0)
    size = sum(max(count, part.size if hasattr(part, "size") else part.nbytes // 8) for part in parts)
    step = max(_LEAST_ROWS, cells.BATCH_CELLS * count // max(1, size))

    def piece(start: int, names: Sequence[str]) -> cells.Batches:
        # A batch without columns would have no length.
        names = names or schema.names[:1]
        yield pa.record_batch([_arrow(by_name[name][start : start + step]) for name in names], list(names))

    return Stream(schema, [partial(piece, start) for start in range(0, count, step)], count, in_memory=True)


def _arrow(part: Any) -> pa.Array:
    if isinstance(part, pa.ChunkedArray):
        part = part.chunk(0) if part.num_chunks == 1 else part.combine_chunks()
    if isinstance(part, pa.Array):
        return cells.plain(part)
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


def _from_pandas(frame: Any, selection: Selection, where: str | None) -> Stream:
    names, unit = declared_names(frame), selection.unit
    features = set(selection.candidates(names))
    usable = {*features, *selection.roles, *filter(partial(mentions, where), names)}
    given = list(zip(names, (series for _, series in frame.items()), strict=True))
    columns = [(name, _pandas_column(series, name, selection, name in usable)) for name, series in given]
    # Without one person's cells a column of objects could be empty, and so have another type.
    for (name, column), (_, series) in zip(columns, given, strict=True):
        is_unasked = name in features and selection.columns is None
        shows = name in selection.categories and selection.private
        if series.dtype == object and (shows or (is_unasked and cells.is_feature(column.type))):
            filled: Any = np.flatnonzero(series.notna())
            if column.type.num_fields:  # Arrays of None have no type either.
                filled = np.unique(pc.list_parent_indices(column).filter(column.flatten().is_valid()))
            ids = _arrow(dict(columns)[unit][:]).take(filled) if unit in names and unit else None
            if len(filled) and len(filled if ids is None else keys.some_people(ids, str(unit), 2)) < 2:
                raise InputError(f'Column "{name}" has too few values to tell its type. Cast it to one.')
    return replace(stream_of(columns), count=len(frame))


def _pandas_column(series: Any, name: str, selection: Selection, usable: bool) -> Any:
    """A column that `stream_of` takes. One that mixes types is refused if it is `usable`, and else holds nulls."""
    is_sparse = hasattr(series, "sparse")
    kind, column = series.dtype.subtype if is_sparse else series.dtype, None
    if isinstance(kind, np.dtype) and kind.kind in "biuf":
        return series.array if is_sparse else series.to_numpy()
    with suppress(*_CONVERSION_ERRORS), np.errstate(all="ignore"):
        if str(getattr(kind, "categories", series).dtype).startswith(("period", "interval")):
            places, values = series.factorize()  # A month or an age band is a label, known by its text.
            column = pa.array(map(str, values), pa.string()).take(pa.array(places, mask=places < 0))
        elif kind == np.dtype(object):
            objects = series.to_numpy(object, na_value=None)
            column = _from_objects(objects, name, selection, usable and name in (selection.columns or ()))
        else:
            column = pa.array(series.sparse.to_dense() if is_sparse else series, from_pandas=True)
    if column is None and usable:
        raise InputError(f'Column "{name}" mixes types, or has one that is not read. Cast or exclude it.')
    return pa.nulls(len(series)) if column is None else column


def _from_objects(objects: np.ndarray, name: str, selection: Selection, named: bool) -> pa.Array | None:
    """A column with no stored type, or None if it mixes types. No cell changes how another is read.

    Arrow would guess a type from some cells and force the others into it, so it gets only cells of one type.
    """
    kinds = set(map(type, objects)) - {type(None)}
    numbers = {k for k in kinds if issubclass(k, Real | Decimal | np.bool_) and k is not np.timedelta64}
    arrays = {k for k in kinds if issubclass(k, list | tuple | np.ndarray) or hasattr(k, "toArray")}
    if name not in selection.roles:
        if kinds and kinds == arrays:
            return pa.array([None if one is None else _listed(one) for one in objects], from_pandas=True)
        # Stray text passes for invalid cells in a named column, but a whole column of it does not.
        stray = selection.lenient and (len(kinds) > 1 or sum(cell is not None for cell in objects) < 2)
        tolerated = named and not arrays and not selection.strict and (numbers or stray)
        if tolerated or (kinds == numbers and (kinds or named)):
            return pa.array([float(cell) if type(cell) in numbers else None for cell in objects], "f8")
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
