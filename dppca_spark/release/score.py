"""A release applied to a table's rows.

Scores, predictions and rebuilt rows are all `(rows - center) @ weights + offset`.
The results are NOT private: each is as sensitive as its row.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dppca_spark.errors import OptionError, warn
from dppca_spark.release.model import ReleaseData
from dppca_spark.tables.layout import Layout
from dppca_spark.tables.outputs import Scorer, with_columns


@dataclass(frozen=True)
class Linear:
    """A linear map of rows. It holds a few arrays, so that the whole release need not travel to executors."""

    center: np.ndarray
    weights: np.ndarray
    offset: np.ndarray | float = 0.0

    def __call__(self, rows: Any) -> np.ndarray:
        """Dense rows are centered first, for precision. Sparse ones stay sparse, and may have further columns."""
        with np.errstate(all="ignore"):
            if isinstance(rows, np.ndarray):
                product = self.centered(rows) @ self.weights
            else:
                product = rows[:, : len(self.center)] @ self.weights - self.center @ self.weights
            return np.nan_to_num(product + self.offset)

    def centered(self, rows: np.ndarray) -> np.ndarray:
        """Dense rows less the center, which is also where a missing cell is put."""
        centered = rows - self.center
        centered[np.isnan(centered)] = 0.0
        return centered


def _missed(scorer: Linear, directions: np.ndarray, factors: np.ndarray, rows: Any) -> np.ndarray:
    """Each row's squared distance from the directions' span, in scaled units."""
    scores, center = scorer(rows), scorer.center
    with np.errstate(all="ignore"):
        if isinstance(rows, np.ndarray):
            squares = ((scorer.centered(rows) * factors - scores @ directions.T) ** 2).sum(axis=1)
        else:  # By Pythagoras. A wide table is not scaled, and the directions miss all of its other columns.
            lengths = rows.astype(float).power(2).sum(axis=1) - 2 * (rows[:, : len(center)] @ center)
            squares = np.maximum(lengths + center @ center - (scores**2).sum(axis=1), 0.0)
    return np.nan_to_num(squares, nan=np.inf, posinf=np.inf)[:, None]


def score_names(release: ReleaseData) -> list[str]:
    """pc1, pc2 and so on."""
    return [f"pc{number}" for number in range(1, release.k + 1)]


def scorer(release: ReleaseData) -> Linear:
    """The map from the release's columns to its scores."""
    if release.center is None:
        warn(_without_center("all scores share a constant offset"))
    return Linear(_center(release), release.directions * factors(release)[:, None])


def scoring_layout(release: ReleaseData, on_invalid: str | None) -> Layout:
    """How a table is read for scoring: as in the fit, but for `on_invalid` if that is given."""
    if on_invalid not in (None, "error", "skip", "fill"):
        raise OptionError(f'`on_invalid` must be "error", "skip" or "fill", not {on_invalid!r}.')
    if release.center is None and on_invalid == "fill":
        raise OptionError(_without_center("a missing cell cannot be put there"))
    cannot_fill = release.center is None and release.on_invalid == "fill"
    return release.layout(on_invalid or ("error" if cannot_fill else None))


def transform(release: Any, table: Any, on_invalid: Any, engine: Any, reading: Any, shape: str) -> Any:
    """The table with its scores. The `shape` "lazy" gives a stream or DataFrame for `tables.outputs`, of any size."""
    layout, scores, names = scoring_layout(release, on_invalid), scorer(release), score_names(release)
    return with_columns(table, Scorer(layout, scores, names, release.columns), shape, reading, engine)


def residual(release: ReleaseData) -> partial[np.ndarray]:
    """The map from the release's columns to what the directions miss of them."""
    if release.center is None:
        raise OptionError(_without_center("no distance from it can be measured"))
    return partial(_missed, scorer(release), release.directions, factors(release))


def rebuilder(release: ReleaseData) -> Linear:
    """The map from scores to the release's columns. A constant column has a scale of 0, and so gets the center."""
    if release.center is None and release.k < len(release.columns):
        warn(_without_center("rebuilt rows can be far off"))
    weights = release.directions.T * (1.0 if release.scale is None else release.scale)
    return Linear(np.zeros(release.k), weights, _center(release))


def factors(release: Any) -> np.ndarray:
    """What each column is multiplied by. One of scale 0 is constant, and counts for nothing."""
    scale = np.ones(len(release.columns)) if release.scale is None else release.scale
    return 1 / np.where(scale > 0, scale, np.inf)


def at_full_width(release: ReleaseData, values: Any) -> Any:
    """Values for each of the release's columns, spread over the wide table's with 0 for those that were not chosen."""
    if release.column_choice is None:
        return values
    full = np.zeros((release.column_choice["width"], *values.shape[1:]))
    full[release.column_choice["places"]] = values
    return full


def _center(release: ReleaseData) -> np.ndarray:
    return np.zeros(len(release.columns)) if release.center is None else release.center


def _without_center(effect: str) -> str:
    return f"The release has no centre, so {effect}. Fit with `center=True`."
