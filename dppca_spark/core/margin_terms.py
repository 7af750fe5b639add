"""The row functions behind each column's histogram. They keep the rules in `batch`.

Every cell of the `columns` gets a bin, and a missing one gets the last. So all rows weigh the same in `Histogram`.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dppca_spark.core.batch import Batch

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
