"""Robust directions with half of g-DPPCA's noise: the signs of the rows about a center, without the far rows.

The center is a mean of offsets that are clipped at the median distance, repeated a few times. Far rows fade out of
it, and out of the matrix.
"""

from __future__ import annotations

import math
from itertools import compress
from typing import NamedTuple

import numpy as np

from dppca_spark.core.batch import Ellipsoid
from dppca_spark.core.queries import Count, Histogram, OuterSum, Query, VectorSum
from dppca_spark.core.sign_terms import Distance, Pull, SpatialSign
from dppca_spark.core.table import Noisy, PrivateTable
from dppca_spark.errors import Finding
from dppca_spark.methods import classical, kendall, schedule
from dppca_spark.methods.estimate import Estimate, Start
from dppca_spark.methods.frame import Sampled, locate
from dppca_spark.methods.kendall import Placed
from dppca_spark.options import Options

_ANY_DISTANCE, _NEAR_DISTANCE = np.exp2(np.arange(-500.0, 331)), np.exp2(np.arange(-7, 4) / 4)
"""The edges for a first, typical distance, and then for the quartiles, in such distances."""
_FIRST_UNIT = 2.0**100
"""In this unit, the first edges span the distances from 1e-120 to 1e129."""
_GAINS = (1.2, 1.0, 0.6)
"""Clipping shortens the first move, so it is stretched. The short last one averages the noise of the last two."""
_USUAL_STEPS = {"distance": 2, "quartiles": 1, "pull": len(_GAINS)}
_AMPLE = 5
"""With so many times the fewest rows, locating each column alone is cheap and sure."""
_HALVINGS = 0.5 ** np.arange(-1, 6)
_CUTS, _PULL_CUT = (2.0, 8.0), 3.0
"""In median distances: the range of the cut, from which rows fade out of the matrix, and its most for the center."""
_CUT_WITHOUT_TAILS, _CUT_GROWTH = 1.2, 2.5
"""The cut grows by this power of the median over the lower quartile, as tails do. Fitted to t distributions."""
_MOSTLY_EQUAL = 0.4
"""A point on which this share of the rows lie is the center. The distances are then those of the other rows."""
_MOVED = 0.5
"""In deviations, the pull of rows whose center has moved by three quarters of a deviation."""
_MANY_FADED = 0.3
"""With a larger share of far rows, they are no outliers any more."""


class Clipping(NamedTuple):
    """What `start_from` reuses: the median distance, the cut, a person's bound, and the share of far rows."""

    radius: float
    cut: float
    bound: float = 1.0
    faded: float = 0.0


least_rows = schedule.least_rows


def steps(options: Options, rows: float, width: int, mu: float, started: bool) -> dict[str, float]:
    """The usual shares of the steps before the matrix."""
    usual = _shares(min(rows, 2 * schedule.sample_size(width, mu)) * mu, width)
    shares = {"missing cells": kendall.GAPS} if options.on_invalid == "fill" else {}
    if started:
        return shares | {"drift": usual["drift"]}
    shares |= schedule.survey_shares(rows, width, mu) if options.standardize else {}
    return shares | {name: usual[name] * times for name, times in _USUAL_STEPS.items()}


def _shares(signal: float, width: int) -> dict[str, float]:
    """`signal` is the sample's people over the noise that the whole budget would leave."""
    wanted = {
        "distance": (25 / signal) ** 2,
        "halving": width * (2.5 / signal) ** 2,
        "quartiles": (80 / signal) ** 2,
        "pull": 0.5 * (width / signal**2) ** (1 / 3),  # A center's error adds its square to the matrix.
        "weight": (40 / signal) ** 2,
        "drift": width * (20 / signal) ** 2,
    }
    return {name: min(max(share, 0.0005), 0.06) for name, share in wanted.items()}


def read_first(table: PrivateTable, options: Options, start: Start | None) -> None:
    """Read what can be read before the count has noise. With `start_from` that is the only pass."""
    size = schedule.sample_size(len(table.columns), table.mu)
    if clipping := _reused(table, start):
        around = _around(kendall.place(table, options, start, None, centers=False), clipping.radius)
        table.prefetch([OuterSum(SpatialSign(around, clipping.cut), bound=clipping.bound)], sample=size)
    else:
        table.read_sample(size)


def estimate(table: PrivateTable, options: Options, start: Start | None, keep: float) -> Estimate:
    """Spend all of the table's budget but the share to `keep`."""
    earlier, width = _reused(table, start), len(table.columns)
    sample = Sampled(table, schedule.survey_weight(options, table.n, width, table.mu))
    placed = kendall.place(table, options, start, sample, centers=False)
    both = kendall.shares_present(sample) if options.on_invalid == "fill" else np.ones((width, width))
    if earlier:
        clipping, pull = earlier, _pull(sample, "drift", _around(placed, earlier.radius), earlier)
    else:
        placed, clipping = _centered(sample, placed, np.diag(both), keep)
    query = OuterSum(SpatialSign(_around(placed, clipping.radius), clipping.cut), bound=clipping.bound)
    sums, sigma = table.measure("directions", query, kendall.for_matrix(table, keep))
    # With its last coordinate a sign has the length 1, so the trace is the rows' total weight.
    weight = max(float(np.trace(sums)), sigma * math.sqrt(width))
    matrix, sigma, faded = sums[:-1, :-1] / weight / both, sigma / weight, max(sums[-1, -1] / weight, 0.0)
    noise = math.sqrt(sigma) / np.diag(both)
    findings = kendall.about_columns(kendall.signs_of(table, placed, matrix, noise), placed)
    if earlier:
        findings += _about_drift(table, pull, np.diag(matrix), faded - 4 * sigma > 1.5 * earlier.faded + 0.05)
    elif faded - 3 * sigma > _MANY_FADED:
        text = f"About {min(faded, 1):.0%} of the rows lie so far out that they count for nothing."
        findings += [Finding("not_ordinary", f"{text} {kendall.FOR_ORDINARY}")]
    evened = _evened(np.diag(matrix), sigma, placed.standardized & (placed.scale > 0))
    placed = placed._replace(scale=placed.scale * evened)
    signs = kendall.signs_of(table, placed, matrix / np.outer(evened, evened), noise / evened)
    found = kendall.principal(signs, options.k, "robust", spherical=True)
    found, lent = kendall.noted(found, **kendall.usable(sample)), clipping._replace(faded=faded)._asdict()
    return kendall.noted(found, findings, clipping=lent, clipped_rows=min(faded, 1) * table.n)


def _reused(table: PrivateTable, start: Start | None) -> Clipping | None:
    """A new column changes every distance, so they are then measured anew."""
    fits = start and "clipping" in start.diagnostics and set(table.columns) <= set(start.columns)
    return Clipping(**start.diagnostics["clipping"]) if start and fits else None


def _around(placed: Placed, radius: float) -> Ellipsoid:
    assert placed.center is not None
    return Ellipsoid(placed.center, placed.divisors * radius)


def _centered(sample: Sampled, placed: Placed, present: np.ndarray, keep: float) -> tuple[Placed, Clipping]:
    """The columns with a center that far rows do not pull on, and how the rows lie around it."""
    table = sample.table

    def move(name: str, clipping: Clipping, gain: float = 1.0) -> None:
        nonlocal placed
        pull = _pull(sample, name, _around(placed, clipping.radius), clipping).values
        shift = gain * pull / present * clipping.radius * placed.scale
        placed = placed._replace(center=placed.center + shift)

    if placed.center is None:
        # Locating each column alone misleads in a small table, but nothing else finds a mostly missing one.
        alone = present.min() < 1 or sample.people > _AMPLE * least_rows(sample.width, table.mu)
        placed = placed._replace(center=locate(sample)[0] if alone else np.zeros(sample.width))
    typical, on_center = _typical_distance(sample, placed)
    clipping = Clipping(typical, _PULL_CUT)
    if on_center < _MOSTLY_EQUAL:
        move("pull", clipping, _GAINS[0])
        # While the rows keep coming nearer, the center was far away. Approach it within ever smaller radii, at little
        # cost (CoinPress: Biswas, Dong, Kamath and Ullman 2020).
        while (nearer := _typical_distance(sample, placed)[0]) < typical / 2 and table.left > keep + 0.3:
            typical = nearer
            for radius in typical * _HALVINGS:
                move("halving", Clipping(radius, math.inf))
        clipping = _quartiles(sample, placed, nearer)
        for gain in _GAINS[1:]:
            move("pull", clipping, gain)
    if table.by_person:  # So far each person has weighed the same. Those with many rows may lie elsewhere.
        sign = SpatialSign(_around(placed, clipping.radius), clipping.cut)
        weighting = classical.person_bound(table, sign, sample.width, kendall.for_matrix(table, keep))
        clipping = clipping._replace(bound=weighting.bound)
        move("pull", clipping)
    return placed, clipping


def _typical_distance(sample: Sampled, placed: Placed) -> tuple[float, float]:
    """The mean distance in the three fullest octaves, and the share of the rows that lie on the center."""
    query = Histogram(Distance(_around(placed, _FIRST_UNIT), _ANY_DISTANCE), "sample")
    on_center, *counts = _measure(sample, "distance", query).values
    first = np.convolve(counts, [1, 1.5, 1], "valid").argmax()
    octave = np.average([0.5, 1.5, 2.5], weights=np.maximum(counts[first : first + 3], 1))
    return _FIRST_UNIT * _ANY_DISTANCE[first] * 2**octave, on_center / sample.people


def _quartiles(sample: Sampled, placed: Placed, typical: float) -> Clipping:
    """The median distance, and a cut that lies farther out for heavier tails."""
    query = Histogram(Distance(_around(placed, typical), _NEAR_DISTANCE), "sample")
    counts = _measure(sample, "quartiles", query).values
    below = np.cumsum(counts + (sample.people - counts.sum()) / len(counts))[:-1] / sample.people
    rising = (np.maximum.accumulate(below) + np.minimum.accumulate(below[::-1])[::-1]) / 2
    lower, median = np.interp([0.25, 0.5], rising + 1e-9 * np.arange(len(rising)), _NEAR_DISTANCE)
    cut = _CUT_WITHOUT_TAILS * (median / lower) ** _CUT_GROWTH
    return Clipping(typical * median, float(np.clip(cut, *_CUTS)))


def _measure(sample: Sampled, name: str, query: Query) -> Noisy:
    table = sample.table
    share = _shares(sample.people / table.sigma(query, 1.0), sample.width)[name]
    return table.measure(name, query, schedule.within(table, share))


def _pull(sample: Sampled, name: str, around: Ellipsoid, clipping: Clipping) -> Noisy:
    """The mean of the rows' clipped offsets, in radii, with people weighed about as the matrix weighs them."""
    # Signs that sum to the norm b come from b to b sqrt(width) rows, and from b^2 at most.
    rows, weight = max(clipping.bound * min(clipping.bound, sample.width**0.25), 1.0), sample.people
    if rows > 1:
        (total,), sigma = _measure(sample, "weight", Count("sample", rows))
        weight = max(total, 3 * sigma)
    cut = clipping.cut if name == "halving" else min(clipping.cut, _PULL_CUT)
    sums, sigma = _measure(sample, name, VectorSum(Pull(around, cut), "sample", bound=rows))
    return Noisy(sums / weight, math.hypot(sigma, math.sqrt(weight / sample.width)) / weight)


def _evened(weights: np.ndarray, sigma: float, own: np.ndarray) -> np.ndarray:
    """The factors on the `own` columns' rough scales that give each the same weight. They may halve one at most."""
    usual = max(weights[own].sum() / max(own.sum(), 1), 3 * sigma)
    return np.where(own, np.sqrt(np.maximum(weights, max(3 * sigma, usual / 4)) / usual), 1.0)


def _about_drift(table: PrivateTable, pull: Noisy, weights: np.ndarray, fading: bool) -> list[Finding]:
    """Signs cannot show a shift, but the rows' pull on the center can."""
    deviations = np.sqrt(np.maximum(weights, 0))
    moved = np.abs(pull.values) > np.maximum(_MOVED * deviations, 4 * pull.sigma + 0.1 * deviations)
    if not (moved.any() or fading):
        return []
    names = tuple(compress(table.columns, moved))
    how = f"the center of {kendall.listed(names)} has moved" if names else "more rows lie far out"
    return [kendall.drifted(how)]
