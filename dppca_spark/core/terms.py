"""The row functions that find where the columns lie, and those of `classical`. `batch.py` states their rules."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from dppca_spark.core.batch import Batch, Ellipsoid, Vectors, bins_between, lengths

_FRACTION_BITS = np.uint64(52)
"""Above these, a float has 12 bits: its sign, and its exponent plus 1023."""


@dataclass(frozen=True)
class Octaves:
    """Bins the cells of some `columns` by the sign and the exponent of (cell - center) / unit.

    `lookup` has a bin for each value of those 12 bits. A cell no further than its `floor` counts as on the center.
    """

    columns: np.ndarray
    center: np.ndarray
    unit: np.ndarray
    floor: np.ndarray
    lookup: np.ndarray
    bins: int

    def __call__(self, batch: Batch) -> np.ndarray:
        offsets = batch.cells.take(self.columns, axis=1) - self.center
        offsets *= np.abs(offsets) > self.floor
        offsets /= self.unit
        return self.lookup.take((offsets.view(np.uint64) >> _FRACTION_BITS).view(np.int64), mode="clip")


@dataclass(frozen=True)
class Places:
    """Bins the cells of some `columns` evenly, by `step` from `low` on.

    The last bin but one is for a cell that equals its `guess`, and the last for all cells outside.
    """

    columns: np.ndarray
    low: np.ndarray
    step: np.ndarray
    guess: np.ndarray
    bins: int

    def __call__(self, batch: Batch) -> np.ndarray:
        cells = batch.cells.take(self.columns, axis=1)
        places = (cells - self.low) / self.step
        places = np.where((places >= 0) & (places < self.bins - 2), places, self.bins - 1).astype(np.int64)
        return np.where(cells == self.guess, self.bins - 2, places)


@dataclass(frozen=True)
class Offsets:
    """A row's offsets from the center, in semi-axes, or their squares."""

    around: Ellipsoid
    squared: bool = False

    def __call__(self, batch: Batch) -> Vectors:
        offsets = np.clip(batch.offsets(self.around)[0], -1, 1)
        return Vectors(offsets**2 if self.squared else offsets)


@dataclass(frozen=True)
class ClippedRow:
    """A row's offsets and flags for its missing cells, clipped to the ellipsoid, and then a `constant` below 1.

    The constant's products give the rows' sum and their number. The cells of the `flagged` columns have a flag,
    which is `flag` times (1 if the cell is missing, less its column's `missing` share).
    """

    around: Ellipsoid
    flagged: np.ndarray
    missing: np.ndarray
    flag: float
    constant: float

    def __call__(self, batch: Batch) -> Vectors:
        vectors, distances = batch.offsets(self.around)
        if (distances > 1).any():  # Cells are clipped first, so that one far cell does not wipe out its row.
            vectors = np.clip(vectors, -1, 1)
            distances = lengths(vectors)
        if len(self.flagged):
            flags = (np.isnan(batch.cells.take(self.flagged, axis=1)) - self.missing) * self.flag
            vectors = np.concatenate([vectors, flags], axis=1)
            distances = lengths(vectors)
        room = math.sqrt(abs(1 - self.constant**2))
        return Vectors(vectors, room / np.maximum(distances, 1), np.full(len(vectors), self.constant))


@dataclass(frozen=True)
class Strays:
    """Bins the few rows that do not fit the ellipsoid, by the column that is most at fault.

    A column's first bin is for a missing cell, if it is `watched`. Its second is for a cell that is more than its
    `floor` off the center. Then come the cells beyond each of the `edges`, in semi-axes.
    """

    around: Ellipsoid
    watched: np.ndarray
    floors: np.ndarray
    edges: np.ndarray

    @property
    def bins(self) -> int:
        return len(self.watched) * (2 + len(self.edges))

    def __call__(self, batch: Batch) -> np.ndarray:
        cells, step = batch.cells, 2 + len(self.edges)
        bins = np.full(len(cells), -1)
        rows, columns = np.divmod(np.flatnonzero(np.isnan(cells) & self.watched), cells.shape[1])
        np.maximum.at(bins, rows, columns * step)
        still = np.flatnonzero(self.floors < np.inf)
        rows, places = np.nonzero(np.abs(cells[:, still] - self.around.center[still]) > self.floors[still])
        np.maximum.at(bins, rows, still[places] * step + 1)

        offsets, distances = batch.offsets(self.around)
        rows = np.flatnonzero(distances >= self.edges.min())
        sizes = np.abs(offsets[rows])
        reached = bins_between(self.edges, sizes.max(axis=1))
        bins[rows] = np.where(reached > 0, sizes.argmax(axis=1) * step + 1 + reached, bins[rows])
        return bins[:, None]


# Each column's histogram. A missing cell gets the last bin, so all rows weigh the same in `Histogram`.

TICKS = (1, 2, 10, 100)
"""Whole numbers, halves, tenths and hundredths, as ticks a unit. Each kind includes those before it."""


@dataclass(frozen=True)
class Precision:
    """For each cell, the place of the first of `TICKS` that it lies on, or one more if it lies on none."""

    columns: np.ndarray
    bins = len(TICKS) + 2

    def __call__(self, batch: Batch) -> np.ndarray:
        cells = batch.cells.take(self.columns, axis=1)
        bins, off = np.isnan(cells).astype(np.int8), np.ones(cells.shape, bool)
        for ticks in TICKS:
            off &= np.rint(cells * ticks) / ticks != cells
            bins += off
        return bins


@dataclass(frozen=True)
class Binned:
    """For each cell, how many of its column's `edges` it has reached. They have a row for each column.

    NaN pads a column that has fewer edges than another.
    """

    columns: np.ndarray
    edges: np.ndarray

    @property
    def bins(self) -> int:
        return self.edges.shape[1] + 2

    def __call__(self, batch: Batch) -> np.ndarray:
        cells = batch.cells.take(self.columns, axis=1)
        bins = np.isnan(cells) * np.int16(self.bins - 1)
        for edge in self.edges.T:
            bins += cells >= edge
        return bins
