"""Tables as Arrow batches, and their cells as numbers. Every engine and format goes through this one conversion."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from dppca_spark.errors import DPPCAError, InputError

Batches = Iterator[pa.RecordBatch]
Piece = Callable[[Sequence[str]], Batches]
"""Reads the named columns of a part of a table. It travels to executors."""
Entries = tuple[np.ndarray, np.ndarray, np.ndarray]
"""The row, the column and the value of some cells. NaN marks an invalid one."""

BATCH_CELLS = 1 << 21
"""16 MB of numbers, however wide the table is."""
VECTOR_FIELDS = ["type", "size", "indices", "values"]
"""How Spark stores an ML vector."""
MISSING_LABEL = "<NA>"
"""The label that stands for a missing cell, where the user lists one."""
NUMERIC = ("integer", "float", "boolean")
_TILE_CELLS, _TILE_COLUMNS = 1 << 16, 32
"""Columns are turned into rows in tiles that stay in the processor's cache."""


@dataclass(frozen=True)
class Stream:
    """An opened table: its schema, and the pieces in which tasks read it."""

    schema: pa.Schema
    pieces: Sequence[Piece]
    count: int | None = None
    """The number of records, where it is known without reading them."""
    size: int = 0
    """The files' bytes."""
    in_memory: bool = False
    typed: bool = True
    """Whether the types are stored with the table, and not what its cells voted for."""
    check_unchanged: Callable[[], None] = lambda: None
    """Raises a RunError if the files are no longer those that were listed."""
    indexes: Collection[str] = ()
    """The columns that hold a saved row index."""
    unnamed: Collection[str] = ()
    """Columns that one row may have brought into being. A release does not list them as ignored."""
    vector_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The names that an array column declares for its entries."""

    def batches(self, columns: Sequence[str]) -> Batches:
        return (batch for piece in self.pieces for batch in piece(columns))

    def mapped(self, function: Callable[[Piece, Sequence[str]], Batches], **changes: Any) -> Stream:
        """The table whose pieces are `function` of this one's pieces and of the columns that are asked for."""
        return replace(self, pieces=[partial(function, piece) for piece in self.pieces], **changes)


@contextmanager
def without_cells(problem: str) -> Iterator[None]:
    """Goes around a parser, whose errors may quote cells. Ours pass, and any other becomes `problem`.

    Neither keeps the error behind it, so no traceback or error tracker can show a cell.
    """
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        shown = error if isinstance(error, DPPCAError) else InputError(problem)
        try:
            raise shown from None
        finally:
            shown.__context__ = None


def stored_type(kind: pa.DataType) -> pa.DataType:
    """A type without the writer's choices of layout."""
    if types.is_dictionary(kind):
        return stored_type(kind.value_type)
    return pa.string() if str(kind) in ("large_string", "string_view") else kind


def without_views(column: pa.Array) -> pa.Array:
    """polars gives text and bytes as views, for which Arrow has few functions."""
    plain = {"string_view": pa.large_string(), "binary_view": pa.large_binary()}.get(str(column.type))
    return column if plain is None else column.cast(plain)


def type_name(kind: pa.DataType) -> str:
    """integer, float, boolean, text, date, timestamp, array (of numbers), nested or other."""
    kind = stored_type(kind)
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        return "array" if type_name(kind.value_type) in NUMERIC else "nested"
    if types.is_nested(kind):
        return "array" if types.is_struct(kind) and [one.name for one in kind] == VECTOR_FIELDS else "nested"
    for name in ("integer", "floating", "decimal", "boolean", "string", "date", "timestamp"):
        if getattr(types, f"is_{name}")(kind):
            return {"floating": "float", "decimal": "float", "string": "text"}.get(name, name)
    return "other"


def is_feature(kind: pa.DataType) -> bool:
    """Whether it holds numbers or arrays of them. A categorical column holds labels, even if they are numbers."""
    return not types.is_dictionary(kind) and type_name(kind) in (*NUMERIC, "array")


def pandas_indexes(schema: pa.Schema) -> list[str]:
    """The columns in which pandas or Dask saved the row index."""
    with suppress(ValueError, KeyError, TypeError):
        saved = json.loads((schema.metadata or {})[b"pandas"])["index_columns"]
        return [name for name in saved if isinstance(name, str)]
    return []


def numbers(column: pa.Array) -> np.ndarray:
    """In the column's own type where numpy has it, so mostly without a copy. A null becomes NaN."""
    if not isinstance(column, pa.FloatingPointArray | pa.IntegerArray):
        # Decimals go through text, because Arrow's own cast does not always give the nearest float.
        column = (column.cast(pa.string()) if types.is_decimal(column.type) else column).cast(pa.float64())
    return column.to_numpy(zero_copy_only=False)


def lengths(column: pa.Array) -> np.ndarray:
    """The length of each array or ML vector, and -1 for a null."""
    if not types.is_struct(column.type):
        return _integers(pc.list_value_length(column))
    kind, size, _, values = column.flatten()
    return np.where(_integers(kind) == 0, _integers(size), lengths(values))


def dense(column: pa.Array, width: int) -> np.ndarray:
    """Rows by `width`. An array that is null or of another length is a row of NaN."""
    if not column.type.num_fields:
        return numbers(column)[:, None]
    right = lengths(column) == width
    if right.all() and not types.is_struct(column.type):
        return numbers(column.flatten()).reshape(-1, width)
    if right.all() and (_integers(column.flatten()[0]) == 1).all():
        return dense(column.flatten()[3], width)
    owners, places, values = entries(column, width)
    # A repeated index is summed, as in sparse rows.
    rows = np.bincount(owners * width + places, values, len(column) * width)
    return np.where(right[:, None], rows.reshape(-1, width), np.nan)


def entries(column: pa.Array, width: int) -> Entries:
    """The cells that are not 0. An array of another length, or with an index outside it, has a NaN."""
    if not column.type.num_fields:
        values = numbers(column)
        owners = np.flatnonzero(values)
        return owners, np.zeros_like(owners), values[owners]
    right, arrays, parts = lengths(column) == width, column, []
    listed = np.zeros(len(column), bool)
    if types.is_struct(column.type):
        kind, _, indices, arrays = column.flatten()
        listed, counts = _integers(kind) == 0, lengths(arrays)
        right &= ~listed | ((lengths(indices) == counts) & (counts >= 0))
        listed &= right
        places, values = _integers(_flat(indices, listed)), numbers(_flat(arrays, listed))
        inside = (places >= 0) & (places < width)
        owners = np.repeat(np.flatnonzero(listed), counts[listed])
        parts.append((owners, places * inside, np.where(inside, values, np.nan)))
    values, wrong = numbers(_flat(arrays, right & ~listed)), np.flatnonzero(~right)
    cells = np.flatnonzero(values)
    parts.append((np.flatnonzero(right & ~listed)[cells // width], cells % width, values[cells]))
    parts.append((wrong, np.zeros_like(wrong), np.full(len(wrong), np.nan)))
    owners, places, values = map(np.concatenate, zip(*parts, strict=True))
    return owners, places, values


def side_by_side(parts: Sequence[np.ndarray], count: int) -> np.ndarray:
    """Blocks of columns as one float64 matrix in C order. One that is so already is not copied."""
    if len(parts) == 1:
        return np.ascontiguousarray(parts[0], np.float64)
    rows = np.empty((count, sum(part.shape[1] for part in parts)))
    if any(part.shape[1] != 1 for part in parts):
        return np.concatenate(parts, axis=1, out=rows)
    for first in range(0, len(parts), _TILE_COLUMNS):
        columns = [part[:, 0] for part in parts[first : first + _TILE_COLUMNS]]
        step = _TILE_CELLS // len(columns)
        for start in range(0, count, step):
            tile = np.array([column[start : start + step] for column in columns], np.float64)
            rows[start : start + step, first : first + len(columns)] = tile.T
    return rows


def _flat(arrays: pa.Array, wanted: np.ndarray) -> pa.Array:
    return (arrays if wanted.all() else arrays.filter(pa.array(wanted))).flatten()


def _integers(column: pa.Array) -> np.ndarray:
    return column.cast(pa.int64()).fill_null(-1).to_numpy()
