"""g-DPPCA (Kim and Jung 2025): the mean outer product of the signs of the differences between rows.

`robust` also releases a matrix of signs, so it shares what is here: how the columns are placed before the matrix, and
how directions, shares and errors follow from it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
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

_AUTO_SECONDS, _AUTO_EXACT_ROWS, _MOST_ALL_PAIRS = 2.0, 100_000, 10**7
"""Noise hides what all pairs gain over groups, so a private fit takes them only while they are this cheap."""
_FOR_FILLING = 0.5
"""A center that only fills missing cells may be rough, so its steps get this part of their usual shares."""
_FINER = 4.0
"""The weight of a second look at the scales, whose errors would otherwise outweigh the matrix's noise."""
RARE = 0.01
"""Sizes that fewer of the rows have set no scale."""
GAPS, _LEAST_PRESENT = 0.015, 0.25
"""The share for counting missing cells. An emptier column is not scaled up further, or its noise would lead."""
_SCALE_ERROR = 0.03
"""The usual relative error of a measured scale. That of a long-tailed column is larger."""
_UNDERWEIGHT = 0.4
"""In elliptical data a column's weight in the signs is always well above this part of its share of the variance."""
FOR_ORDINARY = 'For ordinary PCA, use `estimator="classical"`.'
_TOO_FEW = "The rows are too few to find a center and scales. Ask for neither, or give a public `scale`."
_X = np.exp(np.arange(-30, 80, 0.5))
"""The trapezoid rule in log x converges geometrically. This range serves shares down to 1e-16."""

Draws = Iterator[np.ndarray]


class Signs(NamedTuple):
    """A released matrix of signs. The noise on entry i, j has the deviation noise[i] * noise[j] / sqrt(2)."""

    columns: tuple[str, ...]
    matrix: np.ndarray
    noise: np.ndarray
    rows: float
    center: np.ndarray | None
    scale: np.ndarray | None
    scale_errors: Any = 0.0
    """The relative error of each scale that was measured."""

    @classmethod
    def stored(cls, release: Any) -> Signs:
        """Of a release. Older ones state the noise only for each eigenvalue."""
        stated, ones = release.diagnostics, np.ones(len(release.columns))
        noise = ones * stated.get("column_noise", math.sqrt(np.max(stated.get("noise") or 0.0)))
        errors, columns = ones * (stated.get("scale_errors") or 0.0), tuple(release.columns)
        return cls(columns, release.matrix, noise, release.n, release.center, release.scale, errors)


class Placed(NamedTuple):
    """Where the columns lie. A scale of 0 leaves a column out."""

    center: np.ndarray | None
    scale: np.ndarray
    standardized: np.ndarray
    """Marks the columns whose scale this fit has measured."""
    deviations: np.ndarray
    """0 where they were not measured."""

    @property
    def divisors(self) -> np.ndarray:
        return np.where(self.scale > 0, self.scale, np.inf)


def read_first(table: PrivateTable, options: Options, start: Start | None) -> None:
    """Read what can be read before the count has noise."""
    check_pairs(options, 0 if table.private_count else table.n)
    if _asks_for_frame(options) or _fills(options) or table.cells.skips:
        table.read_sample(schedule.sample_size(len(table.columns), table.mu))


def steps(options: Options, rows: float, width: int, mu: float, started: bool) -> dict[str, float]:
    """The usual shares of the steps before the matrix."""
    fills = _fills(options) and rows >= schedule.least_rows(width, mu)
    weight = 0.0 if started else 1.0 if _asks_for_frame(options) else _FOR_FILLING * fills
    survey = {name: share * weight for name, share in schedule.survey_shares(rows, width, mu).items()}
    survey |= {name: survey[name] * (1 + _FINER) for name in ("center", "scale") if options.standardize}
    return (survey if weight else {}) | ({"missing cells": GAPS} if fills else {})


def estimate(table: PrivateTable, options: Options, start: Start | None, keep: float) -> Estimate:
    """Spend all of the table's budget but the share to `keep`. It runs on a table of any size.

    Without a center, the pairs of a row with a missing cell add nothing.
    """
    width = len(table.columns)
    enough = table.n >= schedule.least_rows(width, table.mu)
    asked, fills = _asks_for_frame(options), _fills(options) and enough
    weight = schedule.survey_weight(options, table.n, width, table.mu) * (1.0 if asked else _FOR_FILLING)
    sample = frame.Sampled(table, weight) if asked or fills or table.cells.skips else None
    placed = place(table, options, start, sample, centers=asked or fills)
    both = shares_present(sample) if sample and fills else np.ones((width, width))
    design = pair_design(options, table.n, width)
    center = np.full(width, np.nan) if placed.center is None else placed.center
    query = PairSum(center, placed.divisors, design.get("group_size", 0))
    matrix, sigma = table.measure("directions", query, for_matrix(table, keep))
    signs = signs_of(table, placed, matrix / both, math.sqrt(sigma) / np.diag(both))
    spherical = options.spatial_sign.name == "spherical"
    findings = about_columns(signs, placed, spherical)
    if asked and not enough and not start:
        findings += [Finding("weak_columns", _TOO_FEW)]
    return noted(principal(signs, options.k, "kendall", spherical), findings, pairs=design, **usable(sample))


def for_matrix(table: PrivateTable, keep: float) -> float:
    """All that is left but the share to keep. If the earlier steps took much, the later ones give way too."""
    return max(table.left - keep, table.left * (1 - keep) / 2)


def usable(sample: frame.Sampled | None) -> dict[str, Any]:
    """The diagnostic that says how many rows were not skipped."""
    return {"usable_rows": sample.people / sample.rate} if sample and sample.table.cells.skips else {}


def noted(found: Estimate, findings: Sequence[Finding] = (), **diagnostics: Any) -> Estimate:
    """The estimate with further warnings and diagnostics."""
    return replace(found, findings=(*findings, *found.findings), diagnostics=found.diagnostics | diagnostics)


def pair_design(options: Options, rows: float, width: int) -> dict[str, Any]:
    """Which pairs are compared, for a public or noisy number of rows."""
    most = math.sqrt(2 * _AUTO_SECONDS / pair_seconds(width)) if options.private else _AUTO_EXACT_ROWS
    if rows <= {"all": _MOST_ALL_PAIRS, "auto": most, "groups": 0}[options.pairs]:
        return {"design": "all"}
    return {"design": "groups", "group_size": options.group_size}


def check_pairs(options: Options, rows: float) -> None:
    """For a public count. A secret one may cause no refusal, so there groups take the place of too many pairs."""
    if options.pairs == "all" and rows > _MOST_ALL_PAIRS:
        raise OptionError(f'All pairs of over {_MOST_ALL_PAIRS:,} rows take too long. Use `pairs="groups"`.')


def _asks_for_frame(options: Options) -> bool:
    return options.standardize or options.center or options.scree or options.histogram


def _fills(options: Options) -> bool:
    """The paper's mechanism spends everything on the matrix, so it buys no center just to fill cells."""
    return options.on_invalid == "fill" and (options.calibration != "paper" or _asks_for_frame(options))


def place(table: PrivateTable, options: Options, start: Start | None, sample: Any, centers: bool) -> Placed:
    """The earlier release's centers and scales. The scales that it lacks are measured, and so are any `centers`."""
    scale, center = frame.public_scale(options, table.columns, start), np.full(len(table.columns), np.nan)
    standardize = options.standardize or bool(start and start.standardize)
    if start:
        places = frame.by_name(start.columns, table.columns)
        center = center if start.center is None else np.append(start.center, np.nan)[places]
        scale = np.where(places < 0, scale, 1.0 if start.scale is None else start.scale[places])
    own, deviations = np.isnan(scale) & standardize, np.zeros(len(scale))
    if own.any() or (centers and np.isnan(center).any()):
        found = frame.survey(sample or frame.Sampled(table), RARE)
        if (
            own.any() and options.estimator == "kendall"
        ):  # The other estimators' matrices correct their scales.
            found = frame.refined(frame.Sampled(table, _FINER, counted=True), found)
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
    matrix, errors = matrix * np.outer(used, used), placed.standardized * _SCALE_ERROR
    return Signs(tuple(table.columns), matrix, noise * used, table.n, placed.center, scale, errors)


def about_columns(signs: Signs, placed: Placed, spherical: bool = True) -> list[Finding]:
    """Warns of columns that were left out, and of those whose variance lies in too few rows to weigh in the signs."""
    cases = [("weak_columns", placed.scale == 0, "showed no spread, and have no weight")]
    if spherical and (sizes := placed.deviations / placed.divisors).any():
        expected = proportions((sizes / sizes.max()) ** 2) * np.trace(signs.matrix)
        skewed = np.diag(signs.matrix) + 3 * signs.noise**2 < _UNDERWEIGHT * expected
        cases += [("not_ordinary", skewed, "are very skewed, so the directions differ from ordinary PCA's")]
    return [
        Finding(code, f"These columns {what}: {listed(names)}. {FOR_ORDINARY}", names)
        for code, marked, what in cases
        if (names := tuple(compress(signs.columns, marked)))
    ]


def drifted(how: str) -> Finding:
    advice = "Fit once without `start_from`, and start from that release."
    return Finding("stale_start", f"The data has drifted: {how}, so the directions may be wrong. {advice}")


def listed(names: Sequence[str]) -> str:
    """The first few names, for a message."""
    shown = ", ".join(f'"{printable(name)}"' for name in names[:5])
    return shown + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")


def principal(signs: Signs, k: int | float, estimator: str | None, spherical: bool) -> Estimate:
    """The first k directions. Only spherical signs tell the shares of the variance. It is free post-processing."""
    values, vectors = directions.decompose(signs.matrix)
    found = Estimate(estimator, signs.columns, signs.matrix, values, vectors[:, : int(k)].copy())
    shares = variance_shares(values) if spherical else None
    found = replace(found, variance_shares=shares, center=signs.center, scale=signs.scale)
    found = noted(found, measured_shares=0)
    if not signs.noise.any():
        return found
    found = noted(found, noise=(signs.noise**2 @ vectors**2).tolist(), column_noise=signs.noise.tolist())
    found = noted(found, scale_errors=signs.scale_errors.tolist())
    return with_errors(found, vectors, draws(signs.matrix, signs.noise, signs.scale_errors))


def with_errors(found: Estimate, vectors: np.ndarray, drawn: Draws, missed: Any = 0.0) -> Estimate:
    """The estimate with the bounds on its angles, from what its matrix may truly be. It must state its `noise`.

    `missed` is the squared length that each true direction may have outside the matrix's columns.
    """
    values, noise, k = found.eigenvalues, np.array(found.diagnostics["noise"]), found.directions.shape[1]
    size = noise.max()
    angles = directions.angle_errors(values / size, vectors, k, (one / size for one in drawn))
    errors, spans = np.degrees(np.arcsin(np.sqrt(np.minimum(np.sin(np.radians(angles)) ** 2 + missed, 1))))
    findings = directions.about_gap(values / size, noise / size, k)
    return noted(replace(found, angle_errors=errors), findings, span_errors=spans.tolist())


def draws(matrix: np.ndarray, noise: np.ndarray, scale_errors: Any = 0.0) -> Draws:
    """The matrix with fresh `noise` like that of `Signs`, and with its columns' scales drawn anew."""
    random = np.random.default_rng(0)
    for _ in range(directions.draws_for(len(noise))):
        normal = random.standard_normal(matrix.shape)
        factors = np.exp(random.normal(0, scale_errors, len(noise)))
        yield matrix * np.outer(factors, factors) + (normal + normal.T) * np.outer(noise / 2, noise)


def pooled(first: Signs, other: Signs) -> Signs:
    """The mean of two parts with the same columns, by their rows. What differs only between them does not show."""
    places, count = frame.by_name(other.columns, first.columns), first.rows + other.rows
    weight = other.rows / count

    def mean(ours: np.ndarray | None, theirs: np.ndarray | None) -> np.ndarray | None:
        if ours is None or theirs is None:
            return ours if theirs is None else theirs[places]
        return ours + weight * (theirs[places] - ours)

    matrix = first.matrix + weight * (other.matrix[np.ix_(places, places)] - first.matrix)
    noise = np.sqrt(np.hypot((1 - weight) * first.noise**2, weight * other.noise[places] ** 2))
    center, scale = mean(first.center, other.center), mean(first.scale, other.scale)
    return Signs(first.columns, matrix, noise, count, center, scale, first.scale_errors)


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
