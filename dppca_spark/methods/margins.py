"""Each column's own distribution, from noisy histograms of the sample.

Three steps find it: how finely the cells are rounded, a rough histogram around the center, and a second one whose
edges are the first one's quantiles. A fit with `start_from` keeps the earlier edges, so that merging adds up the
counts, and their noise averages out.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import compress
from typing import Any

import numpy as np
from scipy.special import ndtri

from dppca_spark.core.queries import Count, Histogram
from dppca_spark.core.table import PrivateTable
from dppca_spark.core.terms import TICKS, Binned, Precision
from dppca_spark.methods.frame import TINY, Sampled, blend
from dppca_spark.methods.moments import Moments

SHARE = 0.05
"""Of mu². It adds 2.6% to the matrix's noise."""
LEVELS = (np.arange(4000) + 0.5) / 4000
"""The quantiles at these levels stand for a whole distribution."""

_ROWS, _PRECISION, _ROUGH = 0.1, 0.2, 0.25  # The first steps' parts of the share.
_USUAL_ROWS = 2.0  # A person counts in full with up to so many times the mean number of rows.
_FEWEST_PEOPLE = 10  # In deviations of a count's noise, if one step had the whole share.
_SURE = 4.0  # Noise passes so many deviations once in 30,000.
_PER_BIN, _FEWEST_BINS, _MOST_BINS = 4, 3, 24  # A bin should hold so many deviations of its noise.
_AROUND_CENTER = np.array([-16, -8, -4, -2, -1, -0.5, 0, 0.5, 1, 2, 4, 8, 16])  # In deviations.
_NEAR_ZERO = 4.0 ** -np.arange(1, 5)  # Most of a skewed column lies far closer to 0 than its deviation.
_ROUND_STEPS = np.array([1000, 500, 100, 50, 10, 5, 1])
_WITHIN_BIN = np.arange(32) / 32
_LARGEST = 1e300  # Edges stay within this, so that their differences are finite.
_DOUBT = 0.5  # The relative error of the curve's weight in a bin.
_BLURRED = 0.02  # Where a bin's noise is a larger share of the rows, the curve's range gets more credit.
_MOST_SKEW = 30  # The curve's deviation is at most so many times its mean.
_LONG_TAILED = 1.1  # The deviation over the interquartile range. A normal column has 0.74.
_SHORTEST_TAIL, _LONGEST_TAIL = 5, 200  # Of the levels. Fewer would seldom be drawn, and more bend the shape.
_POOLED_BINS = 100  # Of parts with different edges.


@dataclass(frozen=True, eq=False)
class Margin:
    """One column's noisy histogram. A bin includes its lower edge, and the first and last are open."""

    edges: np.ndarray
    counts: np.ndarray
    """Of the table's rows."""
    sigma: float
    ticks: int
    """The cells are multiples of 1 / ticks, so 1 means whole numbers. 0 if they are not rounded."""
    mean: float
    deviation: float
    """With the mean, it gives a smooth curve that stands in for what the counts cannot tell."""

    def quantiles(self) -> np.ndarray:
        """The cells at `LEVELS`: those of the curve, with each bin's weight moved towards its count.

        A few evenly spread cells join them, so that no bin is empty.
        """
        if not self.deviation:
            return np.full(len(LEVELS), self.mean)
        even = self.edges[:-1, None] + np.outer(np.diff(self.edges), _WITHIN_BIN)
        cells = _rounded(np.r_[self._curve(), even.ravel()], self.ticks)
        weights = np.r_[np.ones(len(LEVELS)), np.full(even.size, 1 / len(_WITHIN_BIN))]
        weights *= (cells >= 0) | self._signed()
        bins = np.searchsorted(self.edges, cells, side="right")
        curve = np.bincount(bins, weights, len(self.counts))
        return _quantiles(cells, weights * (self._believed(curve) / np.maximum(curve, TINY))[bins], LEVELS)

    def with_tail(self) -> np.ndarray:
        """The quantiles, with a long tail moved out or in so that they have the deviation and about the mean.

        The counts cannot see a tail of a few rows, but the moments can. The deviation says how far so many cells must
        move, and the mean says how many. A column with no sign of a long tail keeps its range.
        """
        cells = self.quantiles()
        if self.deviation <= max(abs(self.mean), _LONG_TAILED * np.ptp(np.quantile(cells, [0.25, 0.75]))):
            return cells
        offsets = (cells - self.mean) / self.deviation
        sides = np.sign(offsets) if cells[0] < 0 else np.ones(len(cells))
        tail = np.argsort(-sides * offsets)[:_LONGEST_TAIL]
        shape = sides[tail] * np.maximum(sides * offsets, 1.0)[tail]  # A cell at the center can move too.
        room = np.maximum(len(cells) - offsets @ offsets + np.cumsum(offsets[tail] ** 2), 0.0)
        factors = np.sqrt(room / np.maximum(np.cumsum(shape**2), TINY))
        misses = np.abs(offsets.sum() - np.cumsum(offsets[tail]) + factors * np.cumsum(shape))
        moved = _SHORTEST_TAIL + misses[_SHORTEST_TAIL - 1 :].argmin()
        cells[tail[:moved]] = self.mean + self.deviation * factors[moved - 1] * shape[:moved]
        return np.sort(_rounded(cells, self.ticks))

    def _signed(self) -> bool:
        """Whether some cells are surely negative. A negative count of visits is worse than a missed tail."""
        below = self.counts[np.r_[True, self.edges < 0]]
        evidence = max(below.max(), below.sum() / math.sqrt(len(below)))
        return bool(evidence > _SURE * self.sigma or self.mean < -self.deviation / _SURE)

    def _curve(self) -> np.ndarray:
        """Normal quantiles with the mean and deviation, or lognormal ones if no cell is negative."""
        deviation = min(self.deviation, _LARGEST)
        if self._signed():
            return self.mean + deviation * ndtri(LEVELS)
        mean = max(self.mean, deviation / _MOST_SKEW, TINY)
        spread = math.sqrt(math.log1p((deviation / mean) ** 2))
        return mean * np.exp(spread * ndtri(LEVELS) - spread**2 / 2)

    def _believed(self, curve: np.ndarray) -> np.ndarray:
        """The counts, leaning on the curve. They end at the outermost bins that are likelier filled than empty."""
        counts, sigma = self.counts * (curve > 0), self.sigma
        expected = curve / curve.sum() * max(counts.sum(), counts.max(), 1.0)
        evidence = min(2 * sigma, _BLURRED * expected.sum()) ** 2
        filled = (counts > _SURE * sigma) | (expected * (counts - expected / 2) > evidence)
        within = np.maximum.accumulate(filled) & np.maximum.accumulate(filled[::-1])[::-1]
        believed = np.maximum(blend(expected, _DOUBT * expected, counts, np.array(sigma)), 0.0) * within
        return believed if believed.any() else expected


Margins = dict[str, Margin]
"""By column. A label's 0/1 column has none, as its mean says all."""


def measure(
    table: PrivateTable, center: Any, scale: Any, share: float, bound: float, categories: Any, earlier: Any
) -> Margins:
    """Spend `share` on the margins, given each column's rough mean and deviation. It uses the fit's own sample.

    A smaller sample would keep more rows of each person, and so cost another reading of the table. No person counts
    for more than `bound` rows. A table so small that the margins would be mostly noise gets none, and spends nothing.
    """
    labels = tuple(f"{source}=" for source in categories)
    places = np.flatnonzero([not name.startswith(labels) for name in table.columns])
    names = [table.columns[at] for at in places]
    edges = [earlier[name].edges for name in names] if earlier and earlier.keys() >= set(names) else []
    # A person is spread over all columns.
    noise = table.sigma(Histogram, share) * math.sqrt(len(table.columns))
    if not names or (not edges and table.n < _FEWEST_PEOPLE * noise):
        return {}
    rate = Sampled(table, counted=True).rate
    if bound > _USUAL_ROWS:  # The matrix's bound allows for far rows too. Here every row weighs the same.
        rows = table.measure("rows a person", Count("sample", bound), _ROWS * share).values[0] * bound / rate
        bound, share = float(np.clip(_USUAL_ROWS * rows / table.n, _USUAL_ROWS, bound)), (1 - _ROWS) * share
    to_rows = math.sqrt(len(places)) * bound / rate

    def count(step: str, function: Any, part: float) -> tuple[np.ndarray, float]:
        counts, sigma = table.measure(step, Histogram(function, "sample", bound), part * share)
        return counts.reshape(len(places), -1)[:, :-1] * to_rows, sigma * to_rows

    def histograms(step: str, edges: list[np.ndarray], part: float) -> Iterable[Margin]:
        padded = [np.r_[one, np.full(max(map(len, edges)) - len(one), np.nan)] for one in edges]
        counts, sigma = count(step, Binned(places, np.array(padded)), part)
        for at, own, row, tick in zip(places, edges, counts, ticks, strict=True):
            yield Margin(own, row[: len(own) + 1], sigma, tick, float(center[at]), float(scale[at]))

    kinds, sigma = count("precision", Precision(places), _PRECISION)
    ticks = [(*TICKS, 0)[np.flatnonzero((row > _SURE * sigma) | (row == row.max()))[-1]] for row in kinds]
    left = 1 - _PRECISION - (0 if edges else _ROUGH)
    if not edges:
        rough = list(map(_rough_edges, center[places], scale[places], ticks))
        heaped = kinds[:, :-1].max(axis=1) > _SURE * sigma
        edges = list(map(_finer_edges, histograms("rough margins", rough, _ROUGH), heaped))
    return dict(zip(names, histograms("margins", edges, left), strict=True))


def with_moments(margins: Margins, moments: Moments) -> Margins:
    """The same counts, with curves from these means and deviations. A column without cells has no margin."""
    known = zip(moments.columns, moments.means.tolist(), moments.deviations.tolist(), strict=True)
    kept = [one for one in compress(known, moments.present) if one[0] in margins]
    return {name: replace(margins[name], mean=mean, deviation=deviation) for name, mean, deviation in kept}


def pooled(parts: Sequence[Margins | None]) -> Margins:
    """The margins of the parts' rows together, over the union of their columns. Empty if a part has none."""
    known = [part for part in parts if part]
    names = dict.fromkeys(name for part in known for name in part) if len(known) == len(parts) else {}
    return {name: _pooled([part[name] for part in known if name in part]) for name in names}


def to_dict(margins: Margins) -> dict[str, Any]:
    return {name: asdict(margin) for name, margin in margins.items()}


def from_dict(stored: Mapping[str, Any] | None) -> Margins:
    """Raises ValueError or TypeError for what `to_dict` cannot have given."""
    return {name: _checked(**content) for name, content in (stored or {}).items()}


def _checked(edges: Any, counts: Any, sigma: float, ticks: int, mean: float, deviation: float) -> Margin:
    sized, sizes = len(edges) + 1 == len(counts) and ticks in (*TICKS, 0), [sigma, deviation, *np.diff(edges)]
    if not sized or min(sizes) < 0 or not np.isfinite([*edges, *counts, sigma, mean, deviation]).all():
        raise ValueError("a margin is not a histogram")
    return Margin(np.array(edges, float), np.array(counts, float), sigma, ticks, mean, deviation)


def _rough_edges(center: float, scale: float, ticks: int) -> np.ndarray:
    scale = min(scale, _LARGEST)
    skewed = math.copysign(scale, center) * _NEAR_ZERO if abs(center) < 2 * scale else center
    return _edges(_round_numbers(np.r_[center + scale * _AROUND_CENTER, skewed]), [center], ticks)


def _finer_edges(rough: Margin, heaped: bool) -> np.ndarray:
    """Edges that split the cells evenly, and beyond them the rough ones, up to two past the range.

    If some cells are round numbers, and the counts allow the most bins, each edge also gets a bin for its own value.
    """
    cells = rough.quantiles()
    bins = int(np.clip(rough.counts.sum() / rough.sigma / _PER_BIN, _FEWEST_BINS, _MOST_BINS))
    inner = cells[np.arange(1, bins) * len(cells) // bins]
    first, last = np.searchsorted(rough.edges, cells[[0, -1]], side="right")
    outer = rough.edges[max(first - 2, 0) : last + 2]
    points = _round_numbers(np.r_[inner, outer[(outer <= inner[0]) | (outer > inner[-1])]])
    common = np.r_[np.intersect1d(inner, rough.edges), points if heaped and bins == _MOST_BINS else []]
    return _edges(points, common, rough.ticks)


def _round_numbers(points: np.ndarray) -> np.ndarray:
    """For each point, the roundest number that is nearer to it than to the others. Cells heap up on such numbers."""
    points = np.unique(_rounded(points, 0))
    ends = np.r_[points[0], points[:-1] / 2 + points[1:] / 2, points[-1]]
    low, high = ends[:-1, None], ends[1:, None]
    steps = 10.0 ** np.floor(np.log10(high - low + 1e-15 * abs(low) + TINY)) * _ROUND_STEPS
    found = np.ceil(low / steps) * steps
    return found[np.arange(len(points)), (found <= np.maximum(high, found[:, -1:])).argmax(axis=1)]


def _edges(points: np.ndarray, common: Any, ticks: int) -> np.ndarray:
    """Edges at the points, and a bin of its own for 0 and for each common value."""
    single = np.r_[common, 0.0]
    after = _rounded(single, ticks) + 1 / ticks if ticks else np.nextafter(single, np.inf)
    return np.unique(_rounded(np.r_[points, single, after], ticks))


def _rounded(values: np.ndarray, ticks: int) -> np.ndarray:
    values = np.clip(values, -_LARGEST, _LARGEST)
    return (np.rint(values * ticks) / ticks if ticks else values) + 0.0  # That turns -0 into 0.


def _quantiles(cells: np.ndarray, weights: np.ndarray, levels: np.ndarray) -> np.ndarray:
    order = np.argsort(cells)
    return cells[order][np.searchsorted(np.cumsum(weights[order]), levels * weights.sum())]


def _pooled(parts: list[Margin]) -> Margin:
    """Counts between the same edges add up. Others are counted anew, from each part's quantiles."""
    first, all_ticks = parts[0], [part.ticks for part in parts]
    ticks = max(all_ticks) if all(all_ticks) else 0
    spread = max(max(part.deviation, abs(part.mean - first.mean)) for part in parts)  # Roughly.
    pooled = replace(first, ticks=ticks, deviation=spread)
    if all(np.array_equal(part.edges, first.edges) for part in parts):
        counts = np.sum([part.counts for part in parts], axis=0)
        return replace(pooled, counts=counts, sigma=math.hypot(*(part.sigma for part in parts)))
    cells = np.concatenate([part.quantiles() for part in parts])
    weights = np.repeat([max(part.counts.sum(), 1.0) / len(LEVELS) for part in parts], len(LEVELS))
    marks = _quantiles(cells, weights, LEVELS[:: len(LEVELS) // _POOLED_BINS])
    edges = _edges(marks, np.r_[marks[1:][np.diff(marks) == 0], cells.max()], ticks)
    counts = np.bincount(np.searchsorted(edges, cells, side="right"), weights, len(edges) + 1)
    return replace(pooled, edges=edges, counts=counts, sigma=0.0)
