"""g-DPPCA (Kim and Jung 2025): the mean outer product of the signs of the differences between rows.

`robust` also releases a matrix of signs, so it shares what is here: how the columns are placed before the matrix, and
how directions, shares and errors follow from it.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple, Self

import numpy as np

from dppca_spark.core.more_terms import Missing
from dppca_spark.core.pairs import pair_seconds
from dppca_spark.core.queries import OuterSum, PairSum, VectorSum
from dppca_spark.core.table import PrivateTable
from dppca_spark.errors import Finding, OptionError, quoted
from dppca_spark.methods import directions, frame, schedule
from dppca_spark.methods.estimate import Estimate, Start
from dppca_spark.options import Options

LIKELY, CLEAR, SURE = 3, 4, 5  # Noise passes so many deviations once in 700, in 30,000 and in 3 million.
RARE = 0.01  # Sizes that fewer of the rows have set no scale.
GAPS = 0.015  # The share for counting missing cells.
_MOST_MISSING = 0.75  # An emptier column is not scaled up further, or its noise would lead.
_FOR_FILLING = 0.5  # A center that only fills missing cells may be rough, so it gets this part of its share.
_FINER = 4.0  # The weight of a second look at the scales, whose errors would outweigh the matrix's noise.
_AUTO_SECONDS, _AUTO_EXACT_ROWS, _MOST_ALL_PAIRS = 2.0, 100_000, 10**7
"""Noise hides what all pairs gain over groups, so a private fit takes them only while they are this cheap."""
_SCALE_ERRORS = 0.03, 0.12
"""The least and most relative error of a measured scale. It grows with the variance that a long tail may hide.

With these, the angle errors of standardized fits hold 19 times in 20 on real, skewed tables.
"""
_UNDERWEIGHT = 0.4
"""In elliptical data a column's weight in the signs is always well above this part of its share of the variance."""
_X, _MOST_ITERATIONS = np.exp(np.arange(-30, 80, 0.5)), 200
"""For `variance_shares`. The trapezoid rule in log x converges geometrically. It serves shares down to 1e-16."""
FOR_ORDINARY = 'For ordinary PCA, use `estimator="classical"`.'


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
    def stored(cls, release: Any) -> Self:
        """Of a release. Older ones state the noise only for each eigenvalue."""
        stated, ones = release.diagnostics, np.ones(len(release.columns))
        noise = ones * stated.get("column_noise", math.sqrt(np.max(stated.get("noise") or 0.0)))
        errors, columns = ones * (stated.get("scale_errors") or 0.0), tuple(release.columns)
        return cls(columns, release.matrix, noise, release.n, release.center, release.scale, errors)


class Placed(NamedTuple):
    """Where the columns lie."""

    center: np.ndarray
    """NaN where it is not known."""
    scale: np.ndarray
    """0 leaves a column out."""
    standardized: np.ndarray
    """Marks the columns whose scale this fit measures."""
    present: np.ndarray
    """For each two columns, the share of the rows that have both cells. Filling shrinks their entry by about that."""
    deviations: Any = 0.0
    scale_errors: Any = 0.0


def read_first(table: PrivateTable, options: Options, start: Start | None) -> None:
    """Read what can be read before the count has noise."""
    check_pairs(options, 0 if table.private_count else table.n)
    if _survey_part(options, can_fill=True) or table.cells.skips:
        table.read_sample(schedule.sample_size(len(table.columns), table.mu))


def steps(options: Options, rows: float, width: int, mu: float, started: bool) -> dict[str, float]:
    """The usual shares of the steps before the matrix."""
    part = _survey_part(options, rows >= schedule.least_rows(width, mu))
    survey = {name: share * part for name, share in schedule.survey_shares(rows, width, mu).items()}
    survey |= {name: survey[name] * (1 + _FINER) for name in ("center", "scale") if options.standardize}
    gaps = {"missing cells": GAPS} if part and options.on_invalid == "fill" else {}
    return survey | gaps if part and not started else gaps


def estimate(table: PrivateTable, options: Options, start: Start | None, keep: float) -> Estimate:
    """Spend all of the table's budget but the share to `keep`. It runs on a table of any size.

    Without a center, the pairs of a row with a missing cell add nothing.
    """
    width, placed, usable = len(table.columns), lent(table, options, start), {}
    enough = table.n >= schedule.least_rows(width, table.mu)
    part = _survey_part(options, enough)
    if part or placed.standardized.any() or table.cells.skips:
        sample = frame.Sampled(table, schedule.survey_weight(options, table.n, width, table.mu) * (part or 1))
        placed, usable = surveyed(sample, placed, options, centers=part > 0), usable_rows(sample)
        if part and enough and options.on_invalid == "fill":
            placed = placed._replace(present=shares_present(sample))
    design, spherical = pair_design(options, table.n, width), options.spatial_sign.name == "spherical"
    query = PairSum(placed.center, divisors(placed.scale), design.get("group_size", 0))
    signs = signs_of(table, placed, *table.measure("directions", query, for_matrix(table, keep)))
    findings = about_columns(signs, placed, spherical)
    if part and not enough and not start:
        text = "The rows are too few to find a center and scales. Ask for neither, or give a public `scale`."
        findings.append(Finding("weak_columns", text))
    return noted(principal(signs, options.k, "kendall", spherical), findings, pairs=design, **usable)


def _survey_part(options: Options, can_fill: bool) -> float:
    """The part of their usual shares that the center and the scales get.

    The paper's mechanism spends everything on the matrix, so it buys no center just to fill cells.
    """
    if options.standardize or options.center or options.scree or options.histogram:
        return 1.0
    return _FOR_FILLING if can_fill and options.on_invalid == "fill" and options.calibration != "paper" else 0


def pair_design(options: Options, rows: float, width: int) -> dict[str, Any]:
    """Which pairs are compared, for a public or noisy number of rows."""
    cheap = math.sqrt(2 * _AUTO_SECONDS / pair_seconds(width)) if options.private else _AUTO_EXACT_ROWS
    most = {"all": _MOST_ALL_PAIRS, "auto": cheap, "groups": 0}[options.pairs]
    return {"design": "all"} if rows <= most else {"design": "groups", "group_size": options.group_size}


def check_pairs(options: Options, rows: float) -> None:
    """For a public count. A secret one may cause no refusal, so there groups take the place of too many pairs."""
    if options.pairs == "all" and rows > _MOST_ALL_PAIRS:
        raise OptionError(f'All pairs of over {_MOST_ALL_PAIRS:,} rows take too long. Use `pairs="groups"`.')


def for_matrix(table: PrivateTable, keep: float) -> float:
    """All that is left but the share to keep. If the earlier steps took much, the later ones give way too."""
    return max(table.left - keep, table.left * (1 - keep) / 2)


# Placing the columns.


def lent(table: PrivateTable, options: Options, start: Start | None) -> Placed:
    """What is known for free: the earlier release's centers and scales, and the public scales."""
    scale, center = frame.public_scale(options, table.columns, start), np.full(len(table.columns), np.nan)
    if start:
        places = frame.by_name(start.columns, table.columns)
        center = center if start.center is None else np.where(places < 0, center, start.center[places])
        scale = np.where(places < 0, scale, 1.0 if start.scale is None else start.scale[places])
    standardized = np.isnan(scale) & (options.standardize or bool(start and start.standardize))
    return Placed(center, np.nan_to_num(scale, nan=1.0), standardized, np.ones((len(scale), len(scale))))


def surveyed(sample: frame.Sampled, placed: Placed, options: Options, centers: bool) -> Placed:
    """With the scales that were not lent, and any `centers` that were not."""
    own, unknown = placed.standardized, np.isnan(placed.center)
    if not (own.any() or (centers and unknown.any())):
        return placed
    found = frame.survey(sample, RARE)
    if own.any() and options.estimator == "kendall":  # The matrix of `robust` corrects its own scales.
        found = frame.refined(frame.Sampled(sample.table, _FINER, counted=True), found)
    center, deviations = np.where(unknown, found.center, placed.center), found.scale * found.varies
    scale = np.where(own & found.varies.any(), deviations, placed.scale)
    errors = own * np.clip(_SCALE_ERRORS[0] + found.unseen * found.varies, *_SCALE_ERRORS)
    return placed._replace(center=center, scale=scale, deviations=deviations, scale_errors=errors)


def shares_present(sample: frame.Sampled) -> np.ndarray:
    """`Placed.present`. Cells are often missing together, so the columns with gaps are also counted in pairs."""
    table, query = sample.table, VectorSum(Missing(np.arange(sample.width)), "sample", nonnegative=True)
    counts, sigma = table.measure("missing cells", query, schedule.within(table, GAPS))
    missing = np.minimum(counts * math.sqrt(sample.width + 1) / sample.people, _MOST_MISSING)
    missing[counts < CLEAR * sigma] = 0.0
    together, gaps = np.outer(missing, missing), np.flatnonzero(missing)
    if len(gaps) > 1:
        in_pairs, block = OuterSum(Missing(gaps), "sample"), np.ix_(gaps, gaps)
        pairs, sigma = table.measure("missing pairs", in_pairs, schedule.within(table, GAPS))
        most = np.minimum.outer(missing, missing)[block]
        together[block] = np.clip(pairs[:-1, :-1] / max(pairs[-1, -1], sigma), together[block], most)
    np.fill_diagonal(together, missing)
    return 1 - missing - missing[:, None] + together


def divisors(scale: np.ndarray) -> np.ndarray:
    """What the columns are divided by. Infinity leaves out one without a scale."""
    return np.where(scale > 0, scale, np.inf)


def usable_rows(sample: frame.Sampled) -> dict[str, Any]:
    """The diagnostic that says how many rows were not skipped."""
    return {"usable_rows": sample.people / sample.rate} if sample.table.cells.skips else {}


# What follows from the matrix. All of it is free post-processing.


def signs_of(table: PrivateTable, placed: Placed, matrix: np.ndarray, sigma: float) -> Signs:
    """What is released of a measured matrix: a column that was left out has neither weight nor noise."""
    used = placed.scale > 0
    matrix = matrix * np.outer(used, used) / placed.present
    noise = math.sqrt(sigma) * used / np.diag(placed.present)
    center = None if np.isnan(placed.center).any() else placed.center
    scale = None if (placed.scale == 1).all() else placed.scale
    return Signs(tuple(table.columns), matrix, noise, table.n, center, scale, placed.scale_errors * used)


def about_columns(signs: Signs, placed: Placed, spherical: bool = True) -> list[Finding]:
    """Warns of columns that were left out, and of those whose variance lies in too few rows to weigh in the signs."""
    cases = [("weak_columns", placed.scale == 0, "showed no spread, and have no weight")]
    if spherical and (sizes := placed.deviations / divisors(placed.scale)).any():
        expected = proportions((sizes / sizes.max()) ** 2) * np.trace(signs.matrix)
        skewed = np.diag(signs.matrix) + LIKELY * signs.noise**2 < _UNDERWEIGHT * expected
        cases += [("not_ordinary", skewed, "are very skewed, so the directions differ from ordinary PCA's")]
    named = [(code, what, tuple(compress(signs.columns, marked))) for code, marked, what in cases]
    text = "These columns {}: {}. " + FOR_ORDINARY
    return [Finding(code, text.format(what, quoted(names)), names) for code, what, names in named if names]


def drifted(how: str) -> Finding:
    advice = "Fit once without `start_from`, and start from that release."
    return Finding("stale_start", f"The data has drifted: {how}, so the directions may be wrong. {advice}")


def noted(found: Estimate, findings: Sequence[Finding] = (), **diagnostics: Any) -> Estimate:
    """The estimate with further warnings and diagnostics."""
    return replace(found, findings=(*findings, *found.findings), diagnostics=found.diagnostics | diagnostics)


def principal(signs: Signs, k: int | float, estimator: str | None, spherical: bool) -> Estimate:
    """The first k directions. Only spherical signs tell the shares of the variance."""
    values, vectors = directions.decompose(signs.matrix)
    shares = variance_shares(values) if spherical else None
    found = Estimate(estimator, signs.columns, signs.matrix, values, vectors[:, : int(k)].copy(), shares)
    found = replace(found, center=signs.center, scale=signs.scale, diagnostics={"measured_shares": 0})
    if not signs.noise.any():
        return found
    found = noted(found, column_noise=signs.noise.tolist(), scale_errors=signs.scale_errors.tolist())
    return with_errors(found, vectors, signs.noise, draws(signs.matrix, signs.noise, signs.scale_errors))


def with_errors(found: Estimate, vectors: Any, noise: Any, drawn: Iterator[Any], missed: Any = 0) -> Estimate:
    """With the bounds on the angles, from matrices `drawn` as it may truly be. `noise` is as in `Signs`.

    `missed` is the squared length that each true direction may have outside the matrix's columns.
    """
    noise, k = noise**2 @ vectors**2, found.directions.shape[1]
    size = noise.max()  # In this unit no square overflows.
    angles = directions.angle_errors(found.eigenvalues / size, vectors, k, (one / size for one in drawn))
    errors, spans = np.degrees(np.arcsin(np.sqrt(np.minimum(np.sin(np.radians(angles)) ** 2 + missed, 1))))
    findings = directions.about_gap(found.eigenvalues / size, noise / size, k)
    found = noted(found, findings, noise=noise.tolist(), span_errors=spans.tolist())
    return replace(found, angle_errors=errors)


def draws(matrix: np.ndarray, noise: np.ndarray, scale_errors: Any = 0.0) -> Iterator[np.ndarray]:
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
    for _ in range(_MOST_ITERATIONS):
        products = shares[:, None] * _X
        signs = (products / (1 + products)) @ np.exp(-np.log1p(products).sum(axis=0) / 2)
        shares, earlier = proportions(shares * target / np.maximum(signs, frame.TINY)), shares
        if np.allclose(shares, earlier, rtol=1e-8, atol=1e-14):
            break
    return shares
