"""People: who a record belongs to, and what becomes of one person's records.

All that is made of a person here follows from that person's own records and own random draws. So a bound on one
person's term is a bound on all that they can do to a sum.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from dppca_spark.core.batch import Rows, is_dense, owners, with_cells
from dppca_spark.core.shuffle import HELD_BYTES, Records, joined, mixed, taken

_SLICE_BYTES = 2**25
"""People are handed on in slices of about this size, so that a bucket is not held twice."""
_DRAW_BITS = 32


class Cells(Protocol):
    """Turns records into rows. Every result for a record follows from that record alone."""

    @property
    def columns(self) -> list[str]:
        """The names of the rows' columns."""

    @property
    def reads(self) -> list[str]:
        """The source's columns that the methods below need."""

    @property
    def unit(self) -> str | None:
        """The ID column."""

    @property
    def per_unit(self) -> str | None:
        """What a person's rows become: "rows", their "mean" or "sum", or 1 where "any" has a cell."""

    @property
    def skips(self) -> bool:
        """Whether a row that holds a NaN is left out."""

    @property
    def strict(self) -> bool:
        """Whether `rows` refuses an invalid cell."""

    @property
    def wide(self) -> bool:
        """Whether sparse rows stay sparse."""

    @property
    def unlisted(self) -> list[str]:
        """The source's columns whose labels are still to be found."""

    def rows(self, batch: pa.RecordBatch) -> Rows:
        """A row for each record. NaN marks a cell that is missing or invalid."""

    def ids(self, batch: pa.RecordBatch) -> np.ndarray:
        """Two 64-bit words for each record, which are equal for the records of one person. Needs only `unit`."""

    def groups(self, batch: pa.RecordBatch) -> np.ndarray:
        """For each record, a flag for each of the histogram's groups."""

    def labels(self, batch: pa.RecordBatch) -> list[pa.Array]:
        """For each unlisted column, its cells' labels, in one spelling."""

    def with_labels(self, found: Mapping[str, Sequence[str]]) -> Cells:
        """The same, with a column for each of these labels."""


class People(NamedTuple):
    """Some people. The rows of each are adjacent, and in a random order."""

    rows: Any
    sizes: np.ndarray | None = None
    """How many rows of each person are here. None if each row is a person."""
    counts: np.ndarray | None = None
    """How many rows each has. Where those are too many, the ones here are a random choice that stands for all."""
    draws: np.ndarray | None = None
    """A uniform number below 1 for each person. They are in any sample whose rate is above it."""

    @property
    def number(self) -> int:
        return self.rows.shape[0] if self.sizes is None else len(self.sizes)

    def within(self, rate: float, most: int) -> People:
        """The people whose draws are below the rate, and at most so many rows of each."""
        assert self.draws is not None
        kept = self.draws < rate
        draws = self.draws[kept]
        if self.sizes is None or self.counts is None:
            return People(self.rows[kept], draws=draws)
        rows = np.repeat(kept, self.sizes) & (ranks(self.sizes) < most)
        return People(self.rows[rows], np.minimum(self.sizes[kept], most), self.counts[kept], draws)

    def slices(self, rows: int) -> Iterator[People]:
        """Whole people, in parts that start within so many rows of each other."""
        if self.sizes is None or self.counts is None:
            yield from (People(self.rows[start : start + rows]) for start in range(0, self.number, rows))
            return
        for people, places in _runs(self.sizes, rows):
            yield People(self.rows[places], self.sizes[people], self.counts[people])


def keys_of(ids: np.ndarray, secret: np.ndarray) -> np.ndarray:
    """Random-looking keys for the IDs. The map is one to one, so no two people are ever joined."""
    first = mixed(ids[:, 0] + mixed(ids[:, 1] + secret[0]))
    return np.column_stack([first, mixed(ids[:, 1] + first + secret[1])])


def draws_of(keys: np.ndarray) -> np.ndarray:
    return (keys[:, 0] >> np.uint64(11)) * 2.0**-53


def ranks(sizes: np.ndarray) -> np.ndarray:
    """Each row's place among those of its person."""
    return np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)


def grouped(parts: Iterable[Records], most: int, random: np.random.Generator) -> Iterator[People]:
    """The people of one bucket, with at most so many rows of each.

    Each row draws a number, and a person keeps the rows with the lowest. Those are the same whenever the others are
    dropped, so that can be done as memory fills up, and one person of any size is streamed.
    """
    held: list[Records] = []
    size, limit = 0, 2 * HELD_BYTES
    for keys, rows in parts:
        # Two more words ride with the keys: the row's draw, and the number of rows that it stands for.
        draws = random.integers(2**_DRAW_BITS, size=len(keys), dtype=np.uint64)
        held.append(Records(np.column_stack([keys, draws, np.ones_like(draws)]), rows))
        size += held[-1].nbytes
        if size > limit:
            held = [joined(held)]
            order, sizes, counts = _by_person(held[0].keys, most)
            held = [held[0].take(order)]
            held[0].keys[:, 3] = 0
            held[0].keys[np.cumsum(sizes) - sizes, 3] = counts
            size = held[0].nbytes
            limit = max(limit, size + HELD_BYTES)
    if held:
        held = [joined(held)]
        order, sizes, counts = _by_person(held[0].keys, most)
        draws = draws_of(held[0].keys[order[np.cumsum(sizes) - sizes]])
        for people, places in _runs(sizes, max(1, len(held[0].keys) * _SLICE_BYTES // size)):
            yield People(taken(held[0].rows, order[places]), sizes[people], counts[people], draws[people])


def combined(people: People, per_unit: str | None) -> People:
    """The people as the queries get them: with their rows, or with the one row that `per_unit` makes of them."""
    rows, sizes, counts, draws = people
    if per_unit == "rows" or sizes is None or counts is None:
        return people
    starts = np.cumsum(sizes) - sizes
    factors = 1 / sizes if per_unit == "mean" else counts / sizes
    if is_dense(rows):
        # In long doubles a sum does not overflow, and equal rows keep their value to the last bit.
        present = ~np.isnan(rows)
        sums = np.add.reduceat(np.where(present, rows, 0), starts, dtype=np.longdouble)
        return People((sums / np.add.reduceat(present, starts, dtype=np.int64)).astype(float), draws=draws)
    ends = rows.indptr[np.append(starts, sizes.sum())]
    rows = type(rows)((rows.data.astype(float), rows.indices, ends), shape=(len(sizes), rows.shape[1]))
    rows.sum_duplicates()
    cells = np.sign(rows.data) if per_unit == "any" else rows.data * factors[owners(rows)]
    return People(with_cells(rows, np.nan_to_num(cells)), draws=draws)


def complete(rows: Rows) -> np.ndarray:
    """Marks the rows that hold no NaN."""
    if is_dense(rows):
        return ~np.isnan(rows).any(axis=1)
    return np.bincount(owners(rows), np.isnan(rows.data), rows.shape[0]) == 0


def _by_person(keys: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The places of the rows that stay, by person and then by draw; and each person's size and count."""
    first_words, second_words, draws, weights = keys.T.copy()
    order = np.argsort(first_words)
    begins = _changes(first_words[order])
    if (_changes(second_words[order]) & ~begins).any():  # Two people share their first word.
        order = np.lexsort((second_words, first_words))
        begins = _changes(first_words[order]) | _changes(second_words[order])
    order = order[np.argsort(np.cumsum(begins, dtype=np.uint64) << np.uint64(_DRAW_BITS) | draws[order])]
    starts = np.flatnonzero(begins)
    sizes, counts = np.diff(starts, append=len(order)), np.add.reduceat(weights[order], starts)
    return order[ranks(sizes) < most], np.minimum(sizes, most), counts.astype(np.int64)


def _changes(words: np.ndarray) -> np.ndarray:
    return np.append(True, words[1:] != words[:-1])


def _runs(sizes: np.ndarray, rows: int) -> Iterator[tuple[slice, slice]]:
    """Runs of whole people, whose first rows lie within so many of each other: the people, and their rows."""
    edges = np.append(0, np.cumsum(sizes))
    firsts = np.flatnonzero(np.diff(edges[:-1] // rows, prepend=-1))
    for first, end in zip(firsts, np.append(firsts, len(sizes))[1:], strict=True):
        yield slice(first, end), slice(edges[first], edges[end])
