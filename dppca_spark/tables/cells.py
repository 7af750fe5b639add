"""Tables as Arrow batches, and their cells as numbers. Every engine and format goes through this one conversion."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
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

BATCH_CELLS = 1 << 21
"""16 MB of numbers, however wide the table is."""
VECTOR_FIELDS = ["type", "size", "indices", "values"]
"""How Spark stores an ML vector."""
MISSING_LABEL = "<NA>"
"""The label that stands for a missing cell, where the user lists one."""
NUMERIC = ("integer", "float", "boolean")
_TILE_CELLS = 1 << 16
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


def plain(column: pa.Array) -> pa.Array:
    """The same values in a type that Arrow has functions for. polars, for one, gives text and bytes as views."""
    if types.is_decimal(column.type) and column.type.bit_width < 128:
        return column.cast(pa.decimal128(column.type.precision, column.type.scale))
    kind = {"string_view": pa.large_string(), "binary_view": pa.large_binary()}.get(str(column.type))
    return column if kind is None else column.cast(kind)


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
    return [name for name in (schema.pandas_metadata or {}).get("index_columns", ()) if isinstance(name, str)]


def numbers(column: pa.Array) -> np.ndarray:
    """In the column's own type where numpy has it, so mostly without a copy. A null becomes NaN."""
    if not isinstance(column, pa.FloatingPointArray | pa.IntegerArray):
        # Decimals go through text, because Arrow's own cast does not always give the nearest float.
        column = (column.cast(pa.string()) if types.is_decimal(column.type) else column).cast(pa.float64())
    return column.to_numpy(zero_copy_only=False)


def side_by_side(parts: Sequence[np.ndarray], count: int) -> np.ndarray:
    """Blocks of columns as one float64 matrix in C order. One that is so already is not copied."""
    if len(parts) == 1:
        return np.ascontiguousarray(parts[0], np.float64)
    rows = np.empty((count, sum(part.shape[1] for part in parts)))
    step = max(512, _TILE_CELLS // len(parts))
    for start in range(0, count, step):
        rows[start : start + step] = np.concatenate([part[start : start + step].T for part in parts]).T
    return rows


def distinct(column: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """The values that occur, null among them, and each cell's place among those. An unused category is not one."""
    if types.is_dictionary(column.type):
        used, places = distinct(column.indices)
        return plain(column.dictionary).take(used), places
    encoded = pc.dictionary_encode(plain(getattr(column, "storage", column)), null_encoding="encode")
    return encoded.dictionary, encoded.indices.to_numpy()


def matches(text: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(text, pattern).fill_null(False).to_numpy(zero_copy_only=False)
