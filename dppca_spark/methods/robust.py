"""Robust directions with half of g-DPPCA's noise: the signs of the rows about a center, without the far rows.

The center is a mean of offsets that are clipped at the median distance, repeated a few times. Far rows fade out of
it, and out of the matrix.
"""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np

from dppca_spark.core.batch import Ellipsoid
from dppca_spark.core.queries import Count, Histogram, OuterSum, VectorSum
from dppca_spark.core.sign_terms import Distance, Pull, SpatialSign
from dppca_spark.core.table import Noisy, PrivateTable
from dppca_spark.errors import Finding
from dppca_spark.methods import classical, frame, kendall, schedule
from dppca_spark.methods.estimate import Estimate, Start
from dppca_spark.options import Options

_ANY_DISTANCE, _NEAR_DISTANCE = np.exp2(np.arange(-330.0, 331)), np.exp2(np.arange(-7, 4) / 4)
"""The edges for a first, typical distance, and then for the quartiles, in such distances."""
_GAINS = (1.2, 1.0, 0.6)
"""Clipping shortens the first move, so it is stretched. The short last one averages the noise of the last two."""
_CUTS, _PULL_CUT = (2.0, 8.0), 3.0
"""In median distances: the range of the cut, from which rows fade out of the matrix, and its most for the center."""
_CUT_WITHOUT_TAILS, _CUT_GROWTH = 1.2, 2.5
"""The cut grows by this power of the median over the lower quartile, as tails do. Fitted to t distributions."""
_COLLAPSED = 0.4
"""A median below this part of the typical distance means that most rows are equal, so it says nothing."""
_MOVED = 0.35
"""In deviations, the pull of rows whose center has moved by half a deviation."""
_MANY_FADED = 0.3
"""With a larger share of far rows, they are no outliers any more."""


class Clipping(NamedTuple):
    """What `start_from` reuses: the median distance, the cut, a person's bound, and the share of far rows."""

    radius: float
    cut: float
    bound: float = 1.0
    faded: float = 0.0


def least_rows(width: int, mu: float) -> float:
    return schedule.least_rows(width, mu)


def steps(options: Options, rows: float, width: int, mu: float, started: bool) -> dict[str, float]:
    """The usual shares of the steps before the matrix."""
    shares = _shares(min(rows, 2 * schedule.sample_size(width, mu)) * mu, width)
    gaps = {"missing cells": kendall.GAPS} if options.on_invalid == "fill" else {}
    if started:
        return gaps | {"drift": shares["pull"]}
    survey = schedule.survey_shares(rows, width, mu)
    located = survey if options.standardize else {name: survey[name] for name in ("locate", "zoom")}
    return located | gaps | shares | {"pull": shares["pull"] * len(_GAINS)}


def _shares(signal: float, width: int) -> dict[str, float]:
    """`signal` is the sample's people times mu. A center that is off adds its error's square to the matrix."""
    wanted = {
        "distance": ((45 / signal) ** 2, 0.1),
        "quartiles": ((80 / signal) ** 2, 0.06),
        "pull": (0.5 * (math.sqrt(width) / signal) ** (2 / 3), 0.08),
    }
    return {name: min(max(share, 0.001), most) for name, (share, most) in wanted.items()}


def read_first(table: PrivateTable, options: Options, start: Start | None) -> None:
    """Read what can be read before the count has noise. With `start_from` that is the only pass."""
    size = schedule.sample_size(len(table.columns), table.mu)
    if clipping := _reused(table, start):
        around = _around(kendall.place(table, options, start, None), clipping.radius)
        table.prefetch([OuterSum(SpatialSign(around, clipping.cut), bound=clipping.bound)], sample=size)
    else:
        table.read_sample(size)


def estimate(table: PrivateTable, options: Options, start: Start | None, keep: float) -> Estimate:
    """Spend all of the table's budget but the share to `keep`."""
    sample, earlier, width = frame.Sampled(table), _reused(table, start), len(table.columns)
    placed = kendall.place(table, options, start, None)
    both = kendall.shares_present(sample) if options.on_invalid == "fill" else np.ones((width, width))
    if earlier:
        clipping, pull = earlier, _pull(sample, "drift", _around(placed, earlier.radius), earlier)
    else:
        placed, clipping = _centered(sample, placed, np.diag(both), keep)
    query = OuterSum(SpatialSign(_around(placed, clipping.radius), clipping.cut), bound=clipping.bound)
    sums, sigma = table.measure("directions", query, table.left - keep)
    # With its last coordinate a sign has the length 1, so the trace is the rows' total weight.
    weight = max(float(np.trace(sums)), sigma * math.sqrt(width))
    matrix, sigma, faded = sums[:-1, :-1] / weight / both, sigma / weight, max(sums[-1, -1] / weight, 0.0)
    noise = math.sqrt(sigma) / np.diag(both)
    findings = kendall.about_columns(kendall.signs_of(table, placed, matrix, noise), placed)
    if earlier:
        findings += _about_drift(table, pull, np.diag(matrix), faded - 4 * sigma > 1.5 * earlier.faded + 0.01)
    elif faded - 3 * sigma > _MANY_FADED:
        text = (
            f"About {min(faded, 1):.0%} of the rows lie so far from the others that they count for nothing."
        )
        findings += (Finding("not_ordinary", f'{text} For ordinary PCA, use `estimator="classical"`.'),)
    evened = _evened(np.diag(matrix), sigma, placed.standardized & (placed.scale > 0))
    placed = placed._replace(scale=placed.scale * evened)
    signs = kendall.signs_of(table, placed, matrix / np.outer(evened, evened), noise / evened)
    found = kendall.principal(signs, options.k, "robust", spherical=True)
    stated = {"clipping": clipping._replace(faded=faded)._asdict(), "clipped_rows": min(faded, 1) * table.n}
    return replace(found, diagnostics=found.diagnostics | stated, findings=findings + found.findings)


def _reused(table: PrivateTable, start: Start | None) -> Clipping | None:
    """A new column changes every distance, so they are then measured anew."""
    fits = start and "clipping" in start.diagnostics and set(table.columns) <= set(start.columns)
    return Clipping(**start.diagnostics["clipping"]) if start and fits else None


def _around(placed: kendall.Placed, radius: float) -> Ellipsoid:
    assert placed.center is not None
    return Ellipsoid(placed.center, placed.divisors * radius)


def _centered(
    sample: frame.Sampled, placed: kendall.Placed, present: np.ndarray, keep: float
) -> tuple[kendall.Placed, Clipping]:
    """The columns with a center that far rows do not pull on, and how the rows lie around it."""
    table, used = sample.table, placed.scale > 0

    def moved(clipping: Clipping, gain: float) -> kendall.Placed:
        around = _around(placed, clipping.radius)
        pull = _pull(sample, "pull", around, clipping).values
        return placed._replace(
            center=around.center + gain * pull / present * clipping.radius * placed.scale * used
        )

    if placed.center is None:
        placed = placed._replace(center=frame.locate(sample)[0])
    counts = _measure(sample, "distance", Histogram(Distance(_around(placed, 1.0), _ANY_DISTANCE), "sample"))
    counts[0] = 0.0  # Rows on the center have no distance.
    fullest = np.convolve(counts, [1, 2, 1], "same").argmax()
    near = np.arange(max(fullest - 1, 1), min(fullest + 2, len(_ANY_DISTANCE)))
    typical = math.exp(
        np.average(np.log(_ANY_DISTANCE[near]), weights=np.maximum(counts[near], 1))
    ) / math.sqrt(2)
    placed = moved(Clipping(typical, _PULL_CUT), _GAINS[0])
    clipping = _quartiles(sample, _around(placed, typical), typical)
    for gain in _GAINS[1:]:
        placed = moved(clipping, gain)
    if table.by_person:  # So far each person has weighed the same. Those with many rows may lie elsewhere.
        sign = SpatialSign(_around(placed, clipping.radius), clipping.cut)
        weighting = classical.person_bound(table, sign, sample.width, table.left - keep)
        clipping = clipping._replace(bound=weighting.bound)
        placed = moved(clipping, 1.0)
    return placed, clipping


def _quartiles(sample: frame.Sampled, around: Ellipsoid, typical: float) -> Clipping:
    """The median distance, and a cut that lies farther out for heavier tails."""
    counts = _measure(sample, "quartiles", Histogram(Distance(around, _NEAR_DISTANCE), "sample"))
    below = np.cumsum(counts + (sample.people - counts.sum()) / len(counts))[:-1] / sample.people
    rising = (np.maximum.accumulate(below) + np.minimum.accumulate(below[::-1])[::-1]) / 2
    lower, median = np.interp([0.25, 0.5], rising + 1e-9 * np.arange(len(rising)), _NEAR_DISTANCE)
    if median < _COLLAPSED:
        return Clipping(typical, _PULL_CUT)
    return Clipping(
        typical * median, float(np.clip(_CUT_WITHOUT_TAILS * (median / lower) ** _CUT_GROWTH, *_CUTS))
    )


def _measure(sample: frame.Sampled, name: str, query: Histogram) -> np.ndarray:
    return sample.table.measure(name, query, _share(sample, name)).values


def _share(sample: frame.Sampled, name: str) -> float:
    signal = sample.people / sample.table.sigma(Histogram, 1.0)
    return schedule.within(sample.table, _shares(signal, sample.width)[name] * sample.weight)


def _pull(sample: frame.Sampled, name: str, around: Ellipsoid, clipping: Clipping) -> Noisy:
    """The mean of the rows' clipped offsets, in radii, with people weighed about as the matrix weighs them."""
    table, weight, share = sample.table, sample.people, _share(sample, "pull")
    # Signs that sum to the norm b come from b to b sqrt(width) rows, and from b^2 at most.
    rows = max(clipping.bound * min(clipping.bound, sample.width**0.25), 1.0)
    if rows > 1:
        total, sigma = table.measure("weight", Count("sample", rows), share / 4)
        weight = max(float(total[0]), 3 * sigma)
    query = VectorSum(Pull(around, min(clipping.cut, _PULL_CUT)), "sample", bound=rows)
    sums, sigma = table.measure(name, query, share)
    return Noisy(sums / weight, math.hypot(sigma, math.sqrt(weight / sample.width)) / weight)


def _evened(weights: np.ndarray, sigma: float, own: np.ndarray) -> np.ndarray:
    """The factors on the `own` columns' rough scales that give each the same weight. They may halve one at most."""
    usual = max(weights[own].sum() / max(own.sum(), 1), 3 * sigma)
    return np.where(own, np.sqrt(np.maximum(weights, max(3 * sigma, usual / 4)) / usual), 1.0)


def _about_drift(table: PrivateTable, pull: Noisy, weights: np.ndarray, fading: bool) -> tuple[Finding, ...]:
    """Signs cannot show a shift, but the rows' pull on the center can."""
    deviations = np.sqrt(np.maximum(weights, 0))
    moved = np.abs(pull.values) > np.maximum(_MOVED * deviations, 4 * pull.sigma + 0.1 * deviations)
    if not (moved.any() or fading):
        return ()
    names = tuple(compress(table.columns, moved))
    how = f"the center of {kendall.listed(names)} has moved" if names else "more rows lie far out"
    text = f"The data has drifted: {how}, so the directions may be wrong."
    return (Finding("stale_start", f"{text} Fit once without `start_from`, and start from that release."),)
