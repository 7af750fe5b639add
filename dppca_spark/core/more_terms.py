"""The row functions of `robust` and g-DPPCA, of the rows' scores, and of wide tables. `batch.py` states their rules."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from dppca_spark.core.batch import FAR, Batch, Ellipsoid, Vectors, bins_between, lengths, owners, with_cells

CONSTANT = 0.18
"""The last coordinate of a clipped wide row. It brings the rows' sum into their matrix, for 3% of its size."""
ROW_LENGTH = math.sqrt(1 - CONSTANT**2)
"""What that leaves for the row."""
_ROUNDING = 1e-12
"""A smaller part of a squared length is only what subtracting the scores left behind."""


@dataclass(frozen=True)
class _Between:
    """What the functions share that give the bin of a size, between `edges`."""

    edges: np.ndarray

    @property
    def bins(self) -> int:
        return len(self.edges) + 1


# Signs.


@dataclass(frozen=True)
class Missing:
    """A flag for each of these `columns` whose cell is missing, and a last one that counts the row."""

    columns: np.ndarray

    def __call__(self, batch: Batch) -> Vectors:
        flags, size = np.isnan(batch.cells[:, self.columns]), (len(self.columns) + 1) ** -0.5
        return Vectors(flags.astype(float), size, np.full(len(flags), size))


@dataclass(frozen=True)
class Distance(_Between):
    """The bin of a row's distance, in radii."""

    around: Ellipsoid

    def __call__(self, batch: Batch) -> np.ndarray:
        return bins_between(self.edges, batch.offsets(self.around)[1])[:, None]


@dataclass(frozen=True)
class SpatialSign:
    """A row's direction from the center. Within `inner` radii it shrinks towards 0, as it is mostly the center's error.

    From `cut` radii to one and a half times that it fades out, and the last coordinate takes over.
    """

    around: Ellipsoid
    cut: float
    inner: float = 0.3

    def __call__(self, batch: Batch) -> Vectors:
        offsets, distances = batch.offsets(self.around)
        kept = np.clip(3 - 2 * distances / self.cut, 0.0, 1.0)
        return Vectors(offsets, kept / np.maximum(distances, self.inner), np.sqrt(1 - kept**2))


# Scores.


@dataclass(frozen=True)
class Scores:
    """A row's scores, for the functions below. `directions` has a row for each of the table's columns."""

    around: Ellipsoid
    directions: np.ndarray

    def __call__(self, batch: Batch) -> np.ndarray:
        if isinstance(batch.cells, np.ndarray):
            return np.einsum("ij,kj->ik", batch.offsets(self.around)[0], self.directions.T.copy())
        weights = self.directions / self.around.semi_axes[:, None]
        return batch.cells @ weights - self.around.center @ weights  # scipy multiplies row by row.

    def sizes(self, batch: Batch) -> np.ndarray:
        """The size of each score of a dense row, and last the length of what the scores miss."""
        scores, squares = self(batch), batch.offsets(self.around)[1] ** 2
        rest = squares - lengths(scores) ** 2
        return np.column_stack([np.abs(scores), np.sqrt(np.where(rest > _ROUNDING * squares, rest, 0.0))])


@dataclass(frozen=True)
class ScoreSizes(_Between):
    """The bin of each of a row's `Scores.sizes`."""

    scores: Scores

    def __call__(self, batch: Batch) -> np.ndarray:
        return np.searchsorted(np.sort(self.edges), self.scores.sizes(batch))


@dataclass(frozen=True)
class ScoreSquares:
    """The square of each of those sizes over its own clipping bound, up to 1."""

    scores: Scores
    bounds: np.ndarray

    def __call__(self, batch: Batch) -> Vectors:
        return Vectors(np.minimum(self.scores.sizes(batch) / self.bounds, 1.0) ** 2)


@dataclass(frozen=True)
class ScoreCell:
    """A row's cell in a grid over its two scores. `edges` has a row for each score, and the border cells are open.

    If it `uses_groups`, there is a grid for each, and a row of no group is in no cell.
    """

    scores: Scores
    edges: np.ndarray
    bins: int
    uses_groups: bool

    def __call__(self, batch: Batch) -> np.ndarray:
        scores, side = self.scores(batch), self.edges.shape[1] - 1
        x, y = (bins_between(self.edges[axis, 1:-1], scores[:, axis]).astype(np.int64) for axis in (0, 1))
        group = batch.groups.astype(np.int64) if self.uses_groups and batch.groups is not None else 0
        return ((group * side + x) * side + y)[:, None]


# Wide tables. Their rows are not centered, so they stay sparse. `columns` are the places of the chosen columns, and
# `radius` is the length to which a row is clipped.


@dataclass(frozen=True)
class ColumnWeights:
    """The squares of a row's cells, scaled to the length 1. Summed, they show which columns matter."""

    def __call__(self, batch: Batch) -> Vectors:
        rows = batch.cells
        squares = with_cells(rows, (rows.data / lengths(rows)[owners(rows)]) ** 2)
        return Vectors(squares, 1 / lengths(squares))


@dataclass(frozen=True)
class ChosenLength(_Between):
    """The bin of a row's length in the chosen columns."""

    columns: np.ndarray

    def __call__(self, batch: Batch) -> np.ndarray:
        return bins_between(self.edges, lengths(_chosen(batch.cells, self.columns)))[:, None]


@dataclass(frozen=True)
class ChosenCells:
    """A row's chosen cells, clipped, and then a constant. The outer products give the covariance."""

    columns: np.ndarray
    radius: float

    def __call__(self, batch: Batch) -> Vectors:
        rows = _in_radii(_chosen(batch.cells, self.columns), self.radius)
        return Vectors(rows, ROW_LENGTH / np.maximum(lengths(rows), 1), np.full(rows.shape[0], CONSTANT))


@dataclass(frozen=True)
class SquaresInAndOut:
    """A row's squared length in the chosen columns, and in the others. The whole row is clipped."""

    columns: np.ndarray
    radius: float

    def __call__(self, batch: Batch) -> Vectors:
        rows = _in_radii(batch.cells, self.radius)
        inside, whole = lengths(_chosen(rows, self.columns)) ** 2, lengths(rows) ** 2
        return Vectors(np.column_stack([inside, whole - inside]) / np.maximum(whole, 1)[:, None])


def _chosen(rows: Any, columns: np.ndarray) -> Any:
    return rows[:, np.unique(columns.astype(np.int64) % rows.shape[1])]


def _in_radii(rows: Any, radius: float) -> Any:
    return with_cells(rows, np.clip(rows.data / radius, -FAR, FAR))
