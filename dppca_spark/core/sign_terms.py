"""The row functions of `robust` and g-DPPCA, and those of the rows' scores. They keep the two rules of `core.batch`."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dppca_spark.core.batch import Batch, Ellipsoid, Vectors, bins_between, is_dense, lengths

_INNER = 0.3
"""Nearer than this many radii, a row's direction is mostly the center's error, so its sign shrinks towards 0."""
_ROUNDING = 1e-12
"""A smaller part of a squared length is only what subtracting the scores left behind."""


@dataclass(frozen=True)
class Present:
    """A flag for each of these `columns` whose cell is not missing, and a last one that counts the row."""

    columns: np.ndarray

    def __call__(self, batch: Batch) -> Vectors:
        flags, size = ~np.isnan(batch.cells[:, self.columns]), (len(self.columns) + 1) ** -0.5
        return Vectors(flags.astype(float), size, np.full(len(flags), size))


@dataclass(frozen=True)
class Distance:
    """The bin, between `edges`, of a row's distance in radii."""

    around: Ellipsoid
    edges: np.ndarray

    @property
    def bins(self) -> int:
        return len(self.edges) + 1

    def __call__(self, batch: Batch) -> np.ndarray:
        return bins_between(self.edges, batch.offsets(self.around)[1])[:, None]


@dataclass(frozen=True)
class Pull:
    """A row's offset, clipped to one radius. From `cut` radii on it fades out, so that outliers do not pull."""

    around: Ellipsoid
    cut: float

    def __call__(self, batch: Batch) -> Vectors:
        offsets, distances = batch.offsets(self.around)
        return Vectors(offsets, _fading(distances, self.cut) / np.maximum(distances, 1))


@dataclass(frozen=True)
class SpatialSign:
    """A row's direction from the center. From `cut` radii on it fades out, and the last coordinate takes over."""

    around: Ellipsoid
    cut: float

    def __call__(self, batch: Batch) -> Vectors:
        offsets, distances = batch.offsets(self.around)
        kept = _fading(distances, self.cut)
        return Vectors(offsets, kept / np.maximum(distances, _INNER), np.sqrt(1 - kept**2))


def _fading(distances: np.ndarray, cut: float) -> np.ndarray:
    """1 up to the cut, falling to 0 at one and a half times the cut."""
    return np.clip(3 - 2 * distances / cut, 0.0, 1.0)


@dataclass(frozen=True)
class Scores:
    """A row's scores, for the functions below. `directions` has a row for each of the table's columns."""

    around: Ellipsoid
    directions: np.ndarray

    def __call__(self, batch: Batch) -> np.ndarray:
        if is_dense(batch.cells):
            return np.einsum("ij,kj->ik", batch.offsets(self.around)[0], self.directions.T.copy())
        weights = self.directions / self.around.semi_axes[:, None]
        return batch.cells @ weights - self.around.center @ weights  # scipy multiplies row by row.

    def sizes(self, batch: Batch) -> np.ndarray:
        """The size of each score of a dense row, and last the length of what the scores miss."""
        scores, squares = self(batch), batch.offsets(self.around)[1] ** 2
        rest = squares - lengths(scores) ** 2
        return np.column_stack([np.abs(scores), np.sqrt(np.where(rest > _ROUNDING * squares, rest, 0.0))])


@dataclass(frozen=True)
class ScoreSizes:
    """For each of a row's `Scores.sizes`, its bin between `edges`."""

    scores: Scores
    edges: np.ndarray

    @property
    def bins(self) -> int:
        return len(self.edges) + 1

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

    With `groups` there is a grid for each, and a row of no group is in no cell.
    """

    scores: Scores
    edges: np.ndarray
    groups: int

    @property
    def uses_groups(self) -> bool:
        return self.groups > 0

    @property
    def bins(self) -> int:
        return max(self.groups, 1) * (self.edges.shape[1] - 1) ** 2

    def __call__(self, batch: Batch) -> np.ndarray:
        scores, side = self.scores(batch), self.edges.shape[1] - 1
        x, y = (bins_between(self.edges[axis, 1:-1], scores[:, axis]).astype(np.int64) for axis in (0, 1))
        group = batch.groups.astype(np.int64) if self.groups and batch.groups is not None else 0
        return ((group * side + x) * side + y)[:, None]
