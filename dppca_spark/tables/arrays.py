"""Columns of arrays and of ML vectors, and the sparse rows of wide tables and of long form."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dppca_spark.errors import InputError
from dppca_spark.tables.cells import Batches, numbers
from dppca_spark.tables.keys import some_people

_MOST_VOTERS = 100
"""People are counted up to this number for each length, so that their keys need no shuffle."""


def voted_length(backend: Any, unit: str | None, name: str) -> int:
    """The commonest length in a column, if it leads by two votes. Each row has a vote, or each person.

    One person's votes move each length's count by at most one, so they cannot turn one outcome into another.
    """

    def scan(batches: Batches, _: int) -> Iterator[dict[str, Any]]:
        for batch in batches:
            found = lengths(batch[name])
            for length in np.unique(found[found > 0]):
                votes = found == length
                people = unit and some_people(batch[unit].filter(pa.array(votes)), unit, _MOST_VOTERS)
                yield {str(length): people if unit else int(votes.sum())}

    counts = backend.fold(scan, [name, unit] if unit else [name])
    if unit:
        counts = {length: min(len(set(people)), _MOST_VOTERS) for length, people in counts.items()}
    most, second, *_ = sorted([*counts.values(), 0, 0], reverse=True)
    if most - second < 2:
        raise InputError(f'The arrays in column "{name}" have no common length. Pad them, or use `exclude`.')
    return int(max(counts, key=counts.get))


def lengths(column: pa.Array) -> np.ndarray:
    """The length of each array or ML vector, and -1 for a null."""
    if not pa.types.is_struct(column.type):
        return _integers(pc.list_value_length(column))
    kind, size, _, values = column.flatten()
    return np.where(_integers(kind) == 0, _integers(size), lengths(values))


def dense(column: pa.Array, width: int) -> np.ndarray:
    """Rows by `width`. An array that is null or of another length is a row of NaN."""
    right, is_vector = lengths(column) == width, pa.types.is_struct(column.type)
    if right.all() and not (is_vector and (_integers(column.field("type")) == 0).any()):
        return numbers((column.field("values") if is_vector else column).flatten()).reshape(-1, width)
    owners, places, values = entries(column, width)
    rows = np.bincount(owners * width + places, values, len(column) * width)  # A repeated index is summed.
    return np.where(right[:, None], rows.reshape(-1, width), np.nan)


def entries(column: pa.Array, width: int) -> tuple[np.ndarray, ...]:
    """The row, place and value of each cell that is not 0. A wrong length or index gives its row a NaN."""
    if not column.type.num_fields:
        values = numbers(column)
        owners = np.flatnonzero(values)
        return owners, np.zeros_like(owners), values[owners]
    right, is_sparse = lengths(column) == width, np.zeros(len(column), bool)
    parts = []
    if pa.types.is_struct(column.type):
        kind, _, indices, column = column.flatten()
        is_sparse, counts = _integers(kind) == 0, lengths(column)
        right &= ~is_sparse | ((lengths(indices) == counts) & (counts >= 0))
        wanted = right & is_sparse
        places, values = _integers(_flat(indices, wanted)), numbers(_flat(column, wanted))
        inside = (places >= 0) & (places < width)
        owners = np.repeat(np.flatnonzero(wanted), counts[wanted])
        parts.append((owners, places * inside, np.where(inside, values, np.nan)))
    values, wrong = numbers(_flat(column, right & ~is_sparse)), np.flatnonzero(~right)
    filled = np.flatnonzero(values)
    parts.append((np.flatnonzero(right & ~is_sparse)[filled // width], filled % width, values[filled]))
    parts.append((wrong, np.zeros_like(wrong), np.full(len(wrong), np.nan)))
    return tuple(map(np.concatenate, zip(*parts, strict=True)))


def sparse_rows(layout: Any, batch: pa.RecordBatch) -> Any:
    """A layout's rows as scipy's compressed rows. An invalid cell is 0, or NaN if its row is to be skipped."""
    from scipy.sparse import csr_array

    parts, read, starts = [], layout.selection, accumulate(layout.widths, initial=0)
    for name, width, start in zip(layout.sources, layout.widths, starts, strict=False):
        if name in read.categories:
            places = layout.matchers[name].places(batch[name])
            owners = np.flatnonzero(places >= 0)
            places, values = places[owners], np.ones(len(owners))
            if read.value_column:
                values = read.uncoded(read.value_column, numbers(batch[read.value_column]))
                if read.strict and layout.unlisted and not np.isfinite(values).all():
                    raise layout.invalid(-1)  # Any item may yet be found, and by then the ledger is charged.
                values = values[owners]
        else:
            owners, places, values = entries(batch[name], width)
            values = read.uncoded(name, values)
        parts.append((owners, places + start, values.astype(np.float64, copy=False)))
    owners, places, values = map(np.concatenate, zip(*parts, strict=True))
    rows = csr_array((values, (owners, places)), (len(batch), sum(layout.widths)))
    invalid = ~np.isfinite(rows.data)
    if read.strict and invalid.any():
        raise layout.invalid(rows.indices[invalid].min())
    rows.data[invalid] = np.nan if layout.skips and not read.item_column else 0
    rows.eliminate_zeros()
    return rows


def _flat(arrays: pa.Array, wanted: np.ndarray) -> pa.Array:
    return (arrays if wanted.all() else arrays.filter(pa.array(wanted))).flatten()


def _integers(column: pa.Array) -> np.ndarray:
    return column.cast(pa.int64()).fill_null(-1).to_numpy()
