"""The five queries. In each, a person has one term that is no longer than 1, so Delta follows from the query's type.

Terms are cut towards 0 to whole steps of 2^-40, and added as whole numbers. A sum is then exact in any order, and
one person cannot change how the others are rounded. `total` gives a batch's sums in such steps.

`on` is "table" or "sample". `bound` matters only where people have several rows. Up to it their rows count in
full, and beyond it they are scaled down.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dppca_spark.core.batch import Batch, Rows, Vectors, bins_between, is_dense, lengths, owners, with_cells

GRID = 2.0**20
"""A vector's entries are cut to multiples of 1 / GRID, so an outer product's are multiples of 1 / STEPS."""
STEPS = GRID**2
EXACT_TERMS = 4096
"""2^12 terms of up to 2^40 steps each fit the 53 bits of a float, so BLAS adds them without rounding."""
_LEVELS = 2.0**14
"""The squares of whole numbers up to this add up exactly over a matrix of 4,096 by 4,096."""
_MOST_PAIRED = 192
"""A sparse row with more cells is multiplied out by BLAS, which is then quicker than listing its pairs."""


class Sensitivity(NamedTuple):
    """The most that a sum moves, in Euclidean length, if a person is replaced, or added.

    `added` is never the larger, so `replaced` also covers a replacement that is skipped or filtered out.
    """

    replaced: float
    added: float


COUNTS = Sensitivity(1.0, 1.0)
"""A person counts from 0 to 1."""
VECTORS = Sensitivity(2.0, 1.0)
"""A replaced person's term may point the opposite way."""
NONNEGATIVE = Sensitivity(math.sqrt(2), 1.0)
"""Non-negative vectors, and positive semidefinite matrices, are never more than a right angle apart."""
PAIRS = Sensitivity(math.sqrt(8), math.sqrt(5))
"""A group of m rows adds m times the mean outer product of its pairs' signs.

A replaced row changes that by 2(A - B), and an added row by 2A - B, where A and B are positive semidefinite with a
trace of at most 1.
"""


@dataclass(frozen=True)
class Count:
    """The rows that are not skipped. A person with m of them adds m / max(m, `bound`)."""

    on: str = "table"
    bound: float = 1.0
    sensitivity = COUNTS

    def total(self, batch: Batch) -> np.ndarray:
        whole = np.full(batch.cells.shape[0], STEPS)
        return _shared(whole, batch, self.bound).astype(np.int64).sum(keepdims=True)


@dataclass(frozen=True)
class Histogram:
    """Counts by slot and bin, slot after slot. A row that fills m slots adds 1 / sqrt(m) to one bin of each.

    A bin out of range is not counted. A person's rows share a weight of 1, as in `Count`.
    """

    function: Any
    on: str = "table"
    bound: float = 1.0
    sensitivity = NONNEGATIVE

    def total(self, batch: Batch) -> np.ndarray:
        bins, size = self.function(batch), self.function.bins
        counted, slots = (bins >= 0) & (bins < size), bins.shape[1]
        filled = np.count_nonzero(counted, axis=1)
        weights = np.floor(GRID / np.sqrt(np.maximum(filled, 1))) * GRID
        if not isinstance(self.function, Norms):
            weights = _shared(weights, batch, self.bound)
        places = (bins + np.arange(slots) * size)[counted]
        return np.bincount(places, np.repeat(weights, filled), slots * size).astype(np.int64)


@dataclass(frozen=True)
class VectorSum:
    """The sum of vectors, each clipped to length 1, and clamped at 0 if `nonnegative`. `last` is not summed.

    A person's rows share a weight of 1, as in `Count`.
    """

    function: Any
    on: str = "table"
    nonnegative: bool = False
    bound: float = 1.0

    @property
    def sensitivity(self) -> Sensitivity:
        return NONNEGATIVE if self.nonnegative else VECTORS

    def total(self, batch: Batch) -> np.ndarray:
        steps, _ = clipped(self.function(batch))
        if self.nonnegative:
            cells = steps if is_dense(steps) else steps.data
            np.maximum(cells, 0, out=cells)
        return (_shared(np.full(steps.shape[0], GRID), batch, self.bound) @ steps).astype(np.int64)


@dataclass(frozen=True)
class OuterSum:
    """The sum of z z', for vectors z that are clipped to length 1 with their `last` coordinate.

    A person whose rows sum to S adds S / max(|S|, `bound`), in Frobenius's norm.
    """

    function: Any
    on: str = "table"
    bound: float = 1.0
    sensitivity = NONNEGATIVE

    def total(self, batch: Batch) -> np.ndarray:
        """The lower triangle, row by row. Its last row is that of the `last` coordinates."""
        steps, last = clipped(self.function(batch))
        if batch.sizes is not None:
            return triangle(_products(self._capped(np.column_stack([steps, last]), batch)))
        whole = last.astype(np.int64)
        with_last = last @ steps if is_dense(steps) else whole @ steps.astype(np.int64)
        return np.concatenate([triangle(_products(steps)), with_last.astype(np.int64), [whole @ whole]])

    def _capped(self, steps: np.ndarray, batch: Batch) -> np.ndarray:
        """Scales each person's vectors Z and not their S, so that one product sums all people.

        The root of |S| is a norm of Z: Schatten's 4-norm. Cutting Z to the grid moves it by less than the root of
        its number of entries, in steps, so that much is left free, and one step more for rounding.
        """
        assert batch.sizes is not None
        bounds = np.fmax(self.bound * batch.sizes / batch.counts, 1 / STEPS)
        room = GRID - np.sqrt(batch.sizes * steps.shape[1]) - 1
        factors = room / GRID / np.sqrt(np.maximum(_norms(steps, batch.sizes), bounds))
        steps *= np.repeat(factors, batch.sizes)[:, None]
        return np.trunc(steps, out=steps)


@dataclass(frozen=True)
class PairSum:
    """Kendall's matrix: the mean outer product of the signs of the differences between rows.

    A missing cell takes the value in `center`, and if that is NaN its row is skipped. Columns are divided by
    `divisors`; infinity leaves one out. Pairs are formed within random groups of about `group_size` rows, or among
    all rows if that is below 2. The sign is the table's.
    """

    center: np.ndarray
    divisors: np.ndarray
    group_size: int
    on = "table"
    sensitivity = PAIRS


RowQuery = Count | Histogram | VectorSum | OuterSum
Query = RowQuery | PairSum


@dataclass(frozen=True)
class Norms:
    """For a histogram of people: the bin, between `edges`, of log2 of the |S| that `OuterSum` would cap."""

    function: Any
    edges: np.ndarray

    @property
    def bins(self) -> int:
        return len(self.edges) + 1

    def __call__(self, batch: Batch) -> np.ndarray:
        steps = np.column_stack(clipped(self.function(batch)))
        if batch.sizes is None:
            norms = lengths(steps) ** 2 / STEPS
        else:
            norms = _norms(steps, batch.sizes) * (batch.counts / batch.sizes)
        return bins_between(np.exp2(self.edges), norms)[:, None]


def clipped(terms: Vectors) -> tuple[Rows, np.ndarray]:
    """The terms, no longer than 1, in whole steps of 1 / GRID: their vectors, and their last coordinates.

    A term that is not finite becomes 0. Cutting towards 0 never lengthens one. Weights are limited to GRID, so that
    a vector whose squares underflow, and whose length therefore seems to be 0, cannot be blown up.
    """
    vectors, weights, last = terms
    weights = np.minimum(np.abs(weights), GRID)
    last = np.zeros(vectors.shape[0]) if last is None else last
    if not is_dense(vectors):
        vectors.sum_duplicates()  # A column that is stored twice would be longer than it seems.
    length = np.sqrt((lengths(vectors) * weights) ** 2 + last**2)
    factors, broken = GRID / np.maximum(length, 1), ~np.isfinite(length)
    last = np.trunc(np.where(broken, 0.0, last * factors))
    if is_dense(vectors):
        steps = vectors * (weights * factors)[:, None]
        steps[broken] = 0.0
        return np.trunc(steps, out=steps), last
    rows = owners(vectors)
    cells = np.where(broken[rows], 0.0, vectors.data * (weights * factors)[rows])
    return with_cells(vectors, np.trunc(cells)), last


def triangle(matrix: np.ndarray) -> np.ndarray:
    """A symmetric matrix's lower triangle, row by row."""
    return matrix[np.tri(len(matrix), dtype=bool)]


def from_triangle(values: np.ndarray) -> np.ndarray:
    """The symmetric matrix with this lower triangle."""
    lower = np.tri(math.isqrt(2 * len(values)), dtype=bool)
    matrix = np.zeros(lower.shape)
    matrix[lower] = matrix.T[lower] = values
    return matrix


def _shared(weights: np.ndarray, batch: Batch, bound: float) -> np.ndarray:
    """Whole weights for the rows, scaled down so that the factors of one person's rows add up to at most 1."""
    if batch.sizes is None or batch.counts is None:
        return weights
    factors = batch.counts / np.fmax(batch.counts, bound) / batch.sizes
    return np.floor(weights * np.repeat(factors, batch.sizes))


def _products(steps: Rows) -> np.ndarray:
    """The sum of the rows' outer products, exactly. Dense rows are those of at most EXACT_TERMS people."""
    if is_dense(steps):
        return (steps.T @ steps).astype(np.int64)
    full = np.diff(steps.indptr) > _MOST_PAIRED
    light, heavy = steps[~full].astype(np.int64), steps[full]
    total = (light.T @ light).toarray()
    for start in range(0, heavy.shape[0], EXACT_TERMS):
        total += _products(heavy[start : start + EXACT_TERMS].toarray())
    return total


def _norms(steps: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Each person's |S|, rounded up. It is that of Z'Z and also of ZZ', so the smaller of the two is formed.

    Both are exact. Their entries are rounded up to whole levels of the largest, so the squares add up exactly too.
    People are padded with rows of zeros to a power of two, so that few products serve them all.
    """
    norms, starts, padded = np.zeros(len(sizes)), np.cumsum(sizes) - sizes, 2 ** np.frexp(sizes - 1)[1]
    steps = np.vstack([steps, np.zeros(steps.shape[1])])
    for size in np.unique(padded):
        people, places = np.flatnonzero(padded == size), np.arange(size)
        z = steps.take(np.where(places < sizes[people, None], starts[people, None] + places, -1), axis=0)
        gram = z @ z.swapaxes(1, 2) if size < steps.shape[1] else z.swapaxes(1, 2) @ z
        gram = np.abs(gram, out=gram).reshape(len(people), -1)
        level = np.maximum(gram.max(axis=1), 1) / _LEVELS
        levels = np.ceil(np.divide(gram, level[:, None], out=gram), out=gram)
        norms[people] = level * np.sqrt(np.einsum("ij,ij->i", levels, levels)) / STEPS
    return norms
