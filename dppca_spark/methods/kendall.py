"""g-DPPCA (Kim and Jung 2025): the mean outer product of the signs of the differences between rows.

`robust` also releases a matrix of signs, so it shares what is here: how the columns are placed before the matrix, and
how directions, shares and errors follow from it.
"""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from dppca_spark.core.pairs import pair_seconds
from dppca_spark.core.queries import OuterSum, PairSum, VectorSum
from dppca_spark.core.sign_terms import Present
from dppca_spark.core.table import PrivateTable
from dppca_spark.errors import Finding, OptionError, printable
from dppca_spark.methods import directions, frame, schedule
from dppca_spark.methods.estimate import Estimate, Start
from dppca_spark.options import Options

_AUTO_SECONDS, _AUTO_EXACT_ROWS, MOST_ALL_PAIRS = 2.0, 100_000, 10**7
"""Noise hides what all pairs gain over groups, so a private fit takes them only while they are this cheap."""
_FOR_FILLING = 0.5
"""A center that only fills missing cells may be rough, so its steps get this part of their usual shares."""
GAPS, _LEAST_PRESENT = 0.015, 0.25
"""The share for counting missing cells. An emptier column is not scaled up further, or its noise would lead."""
_UNDERWEIGHT = 0.4
"""In elliptical data a column's weight in the signs is always well above this part of its share of the variance."""
_X = np.exp(np.arange(-30, 80, 0.5))
"""The trapezoid rule in log x converges geometrically. This range serves shares down to 1e-16."""


class Signs(NamedTuple):
    """A released matrix of signs. The noise on entry i, j has the deviation noise[i] * noise[j] / sqrt(2)."""

    columns: tuple[str, ...]
    matrix: np.ndarray
    noise: np.ndarray
    count: float
    center: np.ndarray | None
    scale: np.ndarray | None

    @classmethod
    def stored(cls, release: Any) -> Signs:
        """Of a release. Older ones state the noise only for each eigenvalue."""
        stated = release.diagnostics
        even = np.full(len(release.columns), math.sqrt(np.max(stated.get("noise") or 0.0)))
        noise = np.array(stated.get("column_noise", even))
        return cls(tuple(release.columns), release.matrix, noise, release.n, release.center, release.scale)


class Placed(NamedTuple):
    """Where the columns lie. A scale of 0 leaves a column out."""

    center: np.ndarray | None
    scale: np.ndarray
    standardized: np.ndarray
    """Marks the columns whose scale this fit has measured."""
    deviations: np.ndarray | None = None

    @property
    def divisors(self) -> np.ndarray:
        return np.where(self.scale > 0, self.scale, np.inf)


def read_first(table: PrivateTable, options: Options, start: Start | None) -> None:
    """Read what can be read before the count has noise."""
    if _asks_for_frame(options) or _fills(options):
        table.read_sample(schedule.sample_size(len(table.columns), table.mu))


def steps(options: Options, rows: float, width: int, mu: float, started: bool) -> dict[str, float]:
    """The usual shares of the steps before the matrix."""
    fills = _fills(options) and rows >= schedule.least_rows(width, mu)
    weight = 0.0 if started else 1.0 if _asks_for_frame(options) else _FOR_FILLING * fills
    survey = {name: share * weight for name, share in schedule.survey_shares(rows, width, mu).items()}
    return (survey if weight else {}) | ({"missing cells": GAPS} if fills else {})


def estimate(table: PrivateTable, options: Options, start: Start | None, keep: float) -> Estimate:
    """Spend all of the table's budget but the share to `keep`. It runs on a table of any size.

    Without a center, the pairs of a row with a missing cell add nothing.
    """
    width = len(table.columns)
    enough = table.n >= schedule.least_rows(width, table.mu)
    asked, fills = _asks_for_frame(options), _fills(options) and enough
    sample = frame.Sampled(table, 1.0 if asked else _FOR_FILLING) if asked or fills else None
    placed = place(table, options, start, sample)
    both = shares_present(sample) if sample and fills else np.ones((width, width))
    design = pair_design(options, table.n, width)
    center = np.full(width, np.nan) if placed.center is None else placed.center
    query = PairSum(center, placed.divisors, design.get("group_size", 0))
    matrix, sigma = table.measure("directions", query, table.left - keep)
    signs = signs_of(table, placed, matrix / both, math.sqrt(sigma) / np.diag(both))
    spherical = options.spatial_sign.name == "spherical"
    found = principal(signs, options.k, "kendall", spherical)
    findings = about_columns(signs, placed, spherical)
    if asked and not enough and not start:
        text = "The table has too few rows to find its center and scales, so they may be far off."
        findings += (Finding("weak_columns", f"{text} Ask only for the directions, with a public `scale`."),)
    return replace(
        found, diagnostics=found.diagnostics | {"pairs": design}, findings=findings + found.findings
    )


def pair_design(options: Options, rows: float, width: int) -> dict[str, Any]:
    """Which pairs are compared, for a public or noisy number of rows."""
    if options.pairs == "all" and rows > MOST_ALL_PAIRS and options.neighbors == "replace":
        raise OptionError(f'All pairs of over {MOST_ALL_PAIRS:,} rows take too long. Use `pairs="groups"`.')
    cheap = (
        rows**2 / 2 * pair_seconds(width) <= _AUTO_SECONDS if options.private else rows <= _AUTO_EXACT_ROWS
    )
    if (options.pairs == "all" and rows <= MOST_ALL_PAIRS) or (options.pairs == "auto" and cheap):
        return {"design": "all"}
    return {"design": "groups", "group_size": options.group_size}


def _asks_for_frame(options: Options) -> bool:
    return options.standardize or options.center or options.scree or options.histogram


def _fills(options: Options) -> bool:
    """The paper's mechanism spends everything on the matrix, so it buys no center just to fill cells."""
    return options.on_invalid == "fill" and (options.calibration != "paper" or _asks_for_frame(options))


def place(table: PrivateTable, options: Options, start: Start | None, sample: frame.Sampled | None) -> Placed:
    """The earlier release's centers and scales. Those that it lacks are measured, if there is a `sample`."""
    scale, center = frame.public_scale(options, table.columns), np.full(len(table.columns), np.nan)
    standardize = options.standardize or bool(start and start.standardize)
    if start:
        places = frame.by_name(start.columns, table.columns)
        center = center if start.center is None else np.append(start.center, np.nan)[places]
        scale = np.where(places < 0, scale, 1.0 if start.scale is None else start.scale[places])
    own, deviations = np.isnan(scale) & standardize, None
    if own.any() or (sample and np.isnan(center).any()):
        sample = sample or frame.Sampled(table)
        found = frame.refined(sample, frame.spread(sample, *frame.locate(sample)))
        center, deviations = np.where(np.isnan(center), found.center, center), found.scale * found.varies
        scale = np.where(own & found.varies.any(), deviations, scale)
    return Placed(None if np.isnan(center).any() else center, np.nan_to_num(scale, nan=1.0), own, deviations)


def shares_present(sample: frame.Sampled) -> np.ndarray:
    """For each two columns, the share of the rows that have both cells. Filling shrinks their entry by about that."""
    table = sample.table
    query = VectorSum(Present(np.arange(sample.width)), "sample", nonnegative=True)
    counts, sigma = table.measure("missing cells", query, schedule.within(table, GAPS))
    rows = max(sample.people / math.sqrt(sample.width + 1), sigma)
    if counts.max() > 0.9 * rows:  # Full columns count the rows better than the rough count does.
        rows = max(float(np.median(counts[counts > counts.max() - 6 * sigma])), sigma)
    gaps = np.flatnonzero(counts < rows - 4 * sigma)
    present = np.ones(sample.width)
    present[gaps] = np.maximum(counts[gaps] / rows, _LEAST_PRESENT)
    both = np.outer(present, present)
    if len(gaps) > 1:  # Cells are often missing together.
        query_pairs = OuterSum(Present(gaps), "sample")
        pairs, sigma = table.measure("missing pairs", query_pairs, schedule.within(table, GAPS))
        block = np.ix_(gaps, gaps)
        most = np.minimum.outer(present, present)[block]
        both[block] = np.clip(pairs[:-1, :-1] / max(pairs[-1, -1], sigma), both[block], most)
    np.fill_diagonal(both, present)
    return both


def signs_of(table: PrivateTable, placed: Placed, matrix: np.ndarray, noise: np.ndarray) -> Signs:
    """What is released of a measured matrix: a column that was left out has neither weight nor noise."""
    used, scale = placed.scale > 0, None if (placed.scale == 1).all() else placed.scale
    return Signs(
        tuple(table.columns), matrix * np.outer(used, used), noise * used, table.n, placed.center, scale
    )


def about_columns(signs: Signs, placed: Placed, spherical: bool = True) -> tuple[Finding, ...]:
    """Warns of columns that were left out, and of those whose variance lies in too few rows to weigh in the signs."""
    skewed = np.zeros(len(signs.columns), bool)
    if spherical and placed.deviations is not None and (sizes := placed.deviations / placed.divisors).any():
        shares = proportions((sizes / sizes.max()) ** 2)
        skewed = np.diag(signs.matrix) + 3 * signs.noise**2 < _UNDERWEIGHT * shares * np.trace(signs.matrix)
    ordinary = 'For ordinary PCA, use `estimator="classical"`.'
    cases = (
        (
            "weak_columns",
            placed.scale == 0,
            f"These columns showed no spread, and have no weight: {{}}. {ordinary}",
        ),
        (
            "not_ordinary",
            skewed,
            "These columns are very skewed, or equal in most rows: {}. So the directions differ from ordinary "
            f"PCA's, however many rows there are. {ordinary}",
        ),
    )
    named = ((code, tuple(compress(signs.columns, marked)), text) for code, marked, text in cases)
    return tuple(Finding(code, text.format(listed(names)), names) for code, names, text in named if names)


def listed(names: Any) -> str:
    """The first few names, for a message."""
    shown = ", ".join(f'"{printable(name)}"' for name in names[:5])
    return shown + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")


def principal(signs: Signs, k: int | float, estimator: str | None, spherical: bool) -> Estimate:
    """The first k directions. Only spherical signs tell the shares of the variance. It is free post-processing."""
    values, vectors = directions.decompose(signs.matrix)
    k = min(int(k), len(values))
    found = Estimate(
        estimator,
        signs.columns,
        signs.matrix,
        values,
        vectors[:, :k].copy(),
        variance_shares=variance_shares(values) if spherical else None,
        center=signs.center,
        scale=signs.scale,
        diagnostics={"measured_shares": 0, "column_noise": signs.noise.tolist()},
    )
    return with_errors(found, vectors, signs.noise) if signs.noise.any() else found


def with_errors(found: Estimate, vectors: np.ndarray, noise: np.ndarray) -> Estimate:
    """The estimate with the bounds on its angles, from fresh draws of a `noise` like that of `Signs`."""
    random, size = np.random.default_rng(0), float(noise.max()) ** 2
    normals = (random.standard_normal(vectors.shape) for _ in range(directions.draws_for(len(noise))))
    drawn = ((found.matrix + (one + one.T) * np.outer(noise / 2, noise)) / size for one in normals)
    errors, spans = directions.angle_errors(
        found.eigenvalues / size, vectors, found.directions.shape[1], drawn
    )
    stated = {"noise": (noise**2 @ vectors**2).tolist(), "span_errors": spans.tolist()}
    return replace(found, angle_errors=errors, diagnostics=found.diagnostics | stated)


def pooled(first: Signs, other: Signs) -> Signs:
    """The mean of two parts with the same columns, by their rows. What differs only between them does not show."""
    places, count = frame.by_name(other.columns, first.columns), first.count + other.count
    weight = other.count / count

    def mean(ours: np.ndarray | None, theirs: np.ndarray | None) -> np.ndarray | None:
        if ours is None or theirs is None:
            return ours if theirs is None else theirs[places]
        return ours + weight * (theirs[places] - ours)

    matrix = first.matrix + weight * (other.matrix[np.ix_(places, places)] - first.matrix)
    noise = np.sqrt(np.hypot((1 - weight) * first.noise**2, weight * other.noise[places] ** 2))
    return Signs(
        first.columns, matrix, noise, count, mean(first.center, other.center), mean(first.scale, other.scale)
    )


def proportions(values: np.ndarray) -> np.ndarray:
    """Each value's share of the positive ones. If there are none, all are equal."""
    positive = np.maximum(values, 0.0) if values.max() > 0 else np.ones(len(values))
    return positive / positive.sum()


def variance_shares(eigenvalues: np.ndarray) -> np.ndarray:
    """The shares of the variance, if the rows are elliptical. The signs' own eigenvalues are more even.

    For variances l they are (l_j / 2) times the integral over x > 0 of 1 / ((1 + l_j x) prod_i sqrt(1 + l_i x))
    (Duerre, Tyler and Vogel 2016). A fixed point inverts that.
    """
    shares = target = proportions(eigenvalues)
    for _ in range(200):
        products = shares[:, None] * _X
        signs = (products / (1 + products)) @ np.exp(-np.log1p(products).sum(axis=0) / 2) / 4
        shares, earlier = proportions(shares * target / np.maximum(signs, 1e-300)), shares
        if np.allclose(shares, earlier, rtol=1e-8, atol=1e-14):
            break
    return shares
