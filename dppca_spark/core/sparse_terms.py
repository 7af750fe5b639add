"""The row functions of a wide table's sparse rows. They keep the two rules of `core.batch`.

Rows are not centered, so they stay sparse. `columns` are the places of the chosen columns, and `radius` is the
length to which a row is clipped.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from dppca_spark.core.batch import FAR, Batch, Rows, Vectors, bins_between, lengths, owners, with_cells

CONSTANT = 0.18
"""The last coordinate of a clipped row. It brings the rows' sum into their matrix, for 3% of the squared length."""


@dataclass(frozen=True)
class ColumnWeights:
    """The squares of a row's cells, scaled to the length 1. Summed, they show which columns matter."""

    def __call__(self, batch: Batch) -> Vectors:
        rows = batch.cells
        squares = with_cells(rows, (rows.data / lengths(rows)[owners(rows)]) ** 2)
        return Vectors(squares, 1 / lengths(squares))


@dataclass(frozen=True)
class ChosenLength:
    """The bin, between `edges`, of a row's length in the chosen columns."""

    columns: np.ndarray
    edges: np.ndarray

    @property
    def bins(self) -> int:
        return len(self.edges) + 1

    def __call__(self, batch: Batch) -> np.ndarray:
        return bins_between(self.edges, lengths(_chosen(batch.cells, self.columns)))[:, None]


@dataclass(frozen=True)
class ChosenCells:
    """A row's chosen cells, clipped, and then a constant. The outer products give the covariance."""

    columns: np.ndarray
    radius: float

    def __call__(self, batch: Batch) -> Vectors:
        rows = _in_radii(_chosen(batch.cells, self.columns), self.radius)
        weights = math.sqrt(1 - CONSTANT**2) / np.maximum(lengths(rows), 1)
        return Vectors(rows, weights, np.full(rows.shape[0], CONSTANT))


@dataclass(frozen=True)
class SquaresInAndOut:
    """A row's squared length in the chosen columns, and in the others. The whole row is clipped."""

    columns: np.ndarray
    radius: float

    def __call__(self, batch: Batch) -> Vectors:
        rows = _in_radii(batch.cells, self.radius)
        inside, whole = lengths(_chosen(rows, self.columns)) ** 2, lengths(rows) ** 2
        return Vectors(np.column_stack([inside, whole - inside]) / np.maximum(whole, 1)[:, None])


def _chosen(rows: Rows, columns: np.ndarray) -> Rows:
    return rows[:, np.unique(columns.astype(np.int64) % rows.shape[1])]


def _in_radii(rows: Rows, radius: float) -> Rows:
    return with_cells(rows, np.clip(rows.data / radius, -FAR, FAR))
