"""Robust directions with half of g-DPPCA's noise: the signs of the rows about a center, without the far rows.

The center is a mean of offsets that are clipped at the median distance, repeated a few times. Far rows fade out of
it, and out of the matrix.
"""

import math
from itertools import compress
from typing import NamedTuple

import numpy as np

from dppca_spark.core.batch import Ellipsoid
from dppca_spark.core.more_terms import Distance, SpatialSign
from dppca_spark.core.queries import Count, Histogram, OuterSum, Query, VectorSum
from dppca_spark.core.table import Noisy, PrivateTable
from dppca_spark.errors import Finding, quoted
from dppca_spark.methods import classical, kendall, schedule
from dppca_spark.methods.estimate import Estimate, Start
from dppca_spark.methods.frame import Sampled, locate
from dppca_spark.methods.kendall import CLEAR, LIKELY, Placed, Signs
from dppca_spark.options import Options

_ANY_DISTANCE, _FIRST_UNIT = np.exp2(np.arange(-500.0, 331)), 2.0**100
"""The edges for a first, typical distance. In that unit they span 1e-120 to 1e129."""
_NEAR_DISTANCE = np.exp2(np.arange(-7, 4) / 4)  # The edges for the quartiles, in typical distances.
_GAINS = (1.2, 1.0, 0.6)
"""Clipping shortens the first move, so it is stretched. The short last one averages the noise of the last two."""
_SIGNALS = {"distance": 25, "quartiles": 80, "weight": 40, "halving": 2.5, "drift": 20}
"""The people that each step needs, in deviations of its noise. The last two need that for each column."""
_SHARE_LIMITS = 0.0005, 0.06
_AMPLE = 5  # With so many times the fewest rows, locating each column alone is cheap and sure.
_HALVINGS, _LEFT_TO_HALVE = 0.5 ** np.arange(-1, 6), 0.3
"""The radii within which a far center is approached, and the share that must be left for that."""
_CUTS, _PULL_CUT = (2.0, 8.0), 3.0
"""In median distances: the range of the cut, from which rows fade out of the matrix, and its most for the center."""
_CUT_WITHOUT_TAILS, _CUT_GROWTH = 1.2, 2.5
"""The cut grows by this power of the median over the lower quartile, as tails do. Fitted to t distributions."""
_MOSTLY_EQUAL = 0.4
"""A point on which this share of the rows lie is the center. The distances are then those of the other rows."""
_MOVED, _USUAL_PULL = 0.5, 0.1
"""In deviations: the pull of rows whose center has moved by three quarters of one, and of rows that have not."""
_MANY_FADED = 0.3  # With a larger share of far rows, they are no outliers any more.
_FADING_GROWTH, _FADING_SLACK = 1.5, 0.05  # A start is stale once its share of far rows has grown by both.


class Clipping(NamedTuple):
    """What `start_from` reuses: the median distance, the cut, a person's bound, and the share of far rows."""

    radius: float
    cut: float
    bound: float = 1.0
    faded: float = 0.0


def steps(options: Options, rows: float, width: int, mu: float, started: bool) -> dict[str, float]:
    """The usual shares of the steps before the matrix."""
    signal = min(rows, 2 * schedule.sample_size(width, mu)) * mu
    shares = {"missing cells": kendall.GAPS} if options.on_invalid == "fill" else {}
    shares |= schedule.survey_shares(rows, width, mu) if options.standardize and not started else {}
    repeats = {"drift": 1} if started else {"distance": 2, "quartiles": 1, "pull": len(_GAINS)}
    return shares | {name: _share(name, signal, width) * times for name, times in repeats.items()}


def read_first(table: PrivateTable, options: Options, start: Start | None) -> None:
    """Read what can be read before the count has noise. With `start_from` that is the only pass."""
    size = schedule.sample_size(len(table.columns), table.mu)
    if clipping := _reused(table, start):
        table.prefetch([_matrix(kendall.lent(table, options, start), clipping)], sample=size)
    else:
        table.read_sample(size)


def estimate(table: PrivateTable, options: Options, start: Start | None, keep: float) -> Estimate:
    """Spend all of the table's budget but the share to `keep`."""
    earlier, width = _reused(table, start), len(table.columns)
    sample = Sampled(table, schedule.survey_weight(options, table.n, width, table.mu))
    placed = kendall.surveyed(sample, kendall.lent(table, options, start), options, centers=False)
    if options.on_invalid == "fill":
        placed = placed._replace(present=kendall.shares_present(sample))
    if earlier:
        clipping, pull = earlier, _pull(sample, "drift", placed, earlier)
    else:
        placed, clipping = _centered(sample, placed, keep)
    sums, sigma = table.measure("directions", _matrix(placed, clipping), kendall.for_matrix(table, keep))
    # With its last coordinate a sign has the length 1, so the trace is the rows' total weight.
    weight = max(float(np.trace(sums)), sigma * math.sqrt(width))
    sigma, faded = sigma / weight, float(np.clip(sums[-1, -1] / weight, 0, 1))
    signs = kendall.signs_of(table, placed, sums[:-1, :-1] / weight, sigma)
    findings = kendall.about_columns(signs, placed)
    if earlier:
        fading = faded - CLEAR * sigma > _FADING_GROWTH * earlier.faded + _FADING_SLACK
        findings += _about_drift(signs, pull, fading)
    elif faded - LIKELY * sigma > _MANY_FADED:
        text = f"About {faded:.0%} of the rows lie so far out that they count for nothing."
        findings.append(Finding("not_ordinary", f"{text} {kendall.FOR_ORDINARY}"))
    found = kendall.principal(_evened(signs, sigma), options.k, "robust", spherical=True)
    stated = {"clipping": clipping._replace(faded=faded)._asdict(), "clipped_rows": faded * table.n}
    return kendall.noted(found, findings, **stated, **kendall.usable_rows(sample))


def _reused(table: PrivateTable, start: Start | None) -> Clipping | None:
    """A new column changes every distance, so they are then measured anew."""
    fits = start and "clipping" in start.diagnostics and set(table.columns) <= set(start.columns)
    return Clipping(**start.diagnostics["clipping"]) if start and fits else None


def _around(placed: Placed, radius: float) -> Ellipsoid:
    return Ellipsoid(placed.center, kendall.divisors(placed.scale) * radius)


def _matrix(placed: Placed, clipping: Clipping) -> OuterSum:
    return OuterSum(SpatialSign(_around(placed, clipping.radius), clipping.cut), bound=clipping.bound)


def _share(name: str, signal: float, width: int) -> float:
    """`signal` is the sample's people over the noise that the whole budget would leave."""
    if name == "pull":
        # A center's error adds its square to the matrix. This balances it with the matrix's noise.
        wanted = (width / signal**2) ** (1 / 3) / 2
    else:
        wanted = (_SIGNALS[name] / signal) ** 2 * (width if name in ("halving", "drift") else 1)
    return float(np.clip(wanted, *_SHARE_LIMITS))


def _measure(sample: Sampled, name: str, query: Query) -> Noisy:
    share = _share(name, sample.people / sample.table.sigma(query, 1.0), sample.width)
    return sample.table.measure(name, query, schedule.within(sample.table, share))


def _centered(sample: Sampled, placed: Placed, keep: float) -> tuple[Placed, Clipping]:
    """The columns with a center that far rows do not pull on, and how the rows lie around it."""
    table = sample.table
    if np.isnan(placed.center).any():
        # Locating each column alone misleads in a small table, but nothing else finds a mostly missing one.
        ample = sample.people > _AMPLE * schedule.least_rows(sample.width, table.mu)
        center = locate(sample)[0] if ample or placed.present.min() < 1 else np.zeros(sample.width)
        placed = placed._replace(center=center)
    typical, on_center = _typical_distance(sample, placed)
    clipping = Clipping(typical, _PULL_CUT)
    if on_center < _MOSTLY_EQUAL:
        placed = _moved(sample, "pull", placed, clipping, _GAINS[0])
        # While the rows keep coming nearer, the center was far away. Approach it within ever smaller radii, at little
        # cost (CoinPress: Biswas, Dong, Kamath and Ullman 2020).
        nearer = _typical_distance(sample, placed)[0]
        while nearer < typical / 2 and table.left > keep + _LEFT_TO_HALVE:
            for radius in nearer * _HALVINGS:
                placed = _moved(sample, "halving", placed, Clipping(radius, math.inf))
            typical, nearer = nearer, _typical_distance(sample, placed)[0]
        clipping = _quartiles(sample, placed, nearer)
        for gain in _GAINS[1:]:
            placed = _moved(sample, "pull", placed, clipping, gain)
    if table.by_person:  # So far each person has weighed the same. Those with many rows may lie elsewhere.
        sign = _matrix(placed, clipping).function
        weighting = classical.person_bound(table, sign, sample.width, kendall.for_matrix(table, keep))
        clipping = clipping._replace(bound=weighting.bound)
        placed = _moved(sample, "pull", placed, clipping)
    return placed, clipping


def _typical_distance(sample: Sampled, placed: Placed) -> tuple[float, float]:
    """The mean distance in the three fullest octaves, and the share of the rows that lie on the center."""
    query = Histogram(Distance(_ANY_DISTANCE, _around(placed, _FIRST_UNIT)), "sample")
    on_center, *counts = _measure(sample, "distance", query).values
    first = np.convolve(counts, [1, 1.5, 1], "valid").argmax()
    octave = np.average([0.5, 1.5, 2.5], weights=np.maximum(counts[first : first + 3], 1))
    return _FIRST_UNIT * _ANY_DISTANCE[first] * 2**octave, on_center / sample.people


def _quartiles(sample: Sampled, placed: Placed, typical: float) -> Clipping:
    """The median distance, and a cut that lies farther out for heavier tails."""
    query = Histogram(Distance(_NEAR_DISTANCE, _around(placed, typical)), "sample")
    counts = _measure(sample, "quartiles", query).values
    below = np.cumsum(counts + (sample.people - counts.sum()) / len(counts))[:-1] / sample.people
    lower, median = np.interp([0.25, 0.5], np.sort(below), _NEAR_DISTANCE)  # Noise can make the shares fall.
    cut = _CUT_WITHOUT_TAILS * (median / lower) ** _CUT_GROWTH
    return Clipping(typical * median, float(np.clip(cut, *_CUTS)))


def _pull(sample: Sampled, name: str, placed: Placed, clipping: Clipping) -> Noisy:
    """The mean of the rows' clipped offsets, in radii, with people weighed about as the matrix weighs them."""
    # Signs that sum to the norm b come from b to b sqrt(width) rows, and from b^2 at most.
    rows, weight = max(clipping.bound * min(clipping.bound, sample.width**0.25), 1.0), sample.people
    if rows > 1:
        (total,), sigma = _measure(sample, "weight", Count("sample", rows))
        weight = max(total, LIKELY * sigma)
    cut = clipping.cut if name == "halving" else min(clipping.cut, _PULL_CUT)
    offsets = SpatialSign(_around(placed, clipping.radius), cut, inner=1.0)
    sums, sigma = _measure(sample, name, VectorSum(offsets, "sample", bound=rows))
    return Noisy(sums / weight, math.hypot(sigma, math.sqrt(weight / sample.width)) / weight)


def _moved(sample: Sampled, name: str, placed: Placed, clipping: Clipping, gain: float = 1.0) -> Placed:
    """With the center moved along the rows' pull."""
    pull = _pull(sample, name, placed, clipping).values / np.diag(placed.present)
    return placed._replace(center=placed.center + gain * pull * clipping.radius * placed.scale)


def _evened(signs: Signs, sigma: float) -> Signs:
    """With the measured scales corrected, so that their columns weigh the same. One is halved at most."""
    weights, own = np.diag(signs.matrix), signs.scale_errors > 0
    if signs.scale is None or not own.any():
        return signs
    usual = max(weights[own].mean(), LIKELY * sigma)
    factors = np.where(own, np.sqrt(np.maximum(weights, max(LIKELY * sigma, usual / 2**2)) / usual), 1.0)
    matrix = signs.matrix / np.outer(factors, factors)
    return signs._replace(matrix=matrix, noise=signs.noise / factors, scale=signs.scale * factors)


def _about_drift(signs: Signs, pull: Noisy, fading: bool) -> list[Finding]:
    """Signs cannot show a shift, but the rows' pull on the center can."""
    deviations = np.sqrt(np.maximum(np.diag(signs.matrix), 0))
    limits = np.maximum(_MOVED * deviations, CLEAR * pull.sigma + _USUAL_PULL * deviations)
    if names := list(compress(signs.columns, np.abs(pull.values) > limits)):
        return [kendall.drifted(f"the center of {quoted(names)} has moved")]
    return [kendall.drifted("more rows lie far out")] if fading else []
