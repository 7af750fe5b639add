"""Each column's own distribution, from noisy histograms of the sample.

Three steps find it: how finely the cells are rounded, a rough histogram around the center, and a second one whose
edges are the first one's quantiles. A fit with `start_from` keeps the earlier edges, so that merging adds up the
counts, and their noise averages out.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dppca_spark.core.margin_terms import TICKS, Binned, Precision
from dppca_spark.core.queries import Histogram
from dppca_spark.core.table import PrivateTable

SHARE = 0.05
"""Of mu². It adds 2.6% to the matrix's noise."""
_PRECISION, _ROUGH = 0.2, 0.25  # The first two steps' parts of that.
_FEWEST_PEOPLE, _ENOUGH_PEOPLE = 10, 200  # In deviations of a count's noise, if one step had the whole share.
_SMALLEST_SAMPLE = 30_000  # Its luck moves a quantile by less than half a percentile.
_CLEAR, _SURE = 2.5, 4.0  # Noise passes these many deviations once in 160, and once in 30,000.
_PER_BIN, _MOST_BINS = 6, 24  # A bin should hold so many deviations of its noise.
_HEAPS_FROM = 100  # With so many deviations in all, each edge also gets a bin for its own exact value.
_AROUND_CENTER = np.array([-16, -8, -4, -2, -1, -0.5, 0, 0.5, 1, 2, 4, 8, 16])  # In deviations.
_NEAR_ZERO = 4.0 ** -np.arange(1, 5)  # Most of a skewed column lies far closer to 0 than its deviation.
_LARGEST = 1e300  # Edges stay within this, so that their differences are finite.
_MOST_POOLED = 100  # Quantiles that keep their bins in a merge, however many parts it has.
LEVELS = (np.arange(4000) + 0.5) / 4000
"""The quantiles at these levels stand for a whole distribution."""


@dataclass(frozen=True, eq=False)
class Margin:
    """One column's noisy histogram. A bin includes its lower edge, and the first and last are open."""

    edges: np.ndarray
    counts: np.ndarray
    """Of the table's rows."""
    sigma: float
    ticks: int
    """The cells are multiples of 1 / ticks, so 1 means whole numbers. 0 if they are not rounded."""

    @cached_property
    def shares(self) -> np.ndarray:
        """Each bin's share of the cells. The range ends with the outermost bins that stand out from the noise."""
        counts, negative = self.counts, np.r_[True, self.edges < 0]
        clear = counts > _CLEAR * self.sigma
        evidence = max(counts[negative].max(), counts[negative].sum() / math.sqrt(negative.sum()))
        if evidence < _SURE * self.sigma:  # A negative count of visits is worse than a missed tail.
            clear &= ~negative
        clear[counts.argmax()] = True
        first, last = np.flatnonzero(clear)[[0, -1]]
        shares = np.zeros(len(counts))
        shares[first : last + 1] = _without_negatives(counts[first : last + 1])
        return shares

    def quantiles(self, levels: np.ndarray) -> np.ndarray:
        """The cells at these levels from 0 to 1, taking a bin to be evenly filled."""
        used, edges = np.flatnonzero(self.shares), self.edges
        ends = np.r_[edges[0] - (edges[1] - edges[0]), edges, edges[-1] + (edges[-1] - edges[-2])]
        if self.ticks:  # An earlier release's edges may lie between this one's ticks.
            ends = np.ceil(ends * self.ticks - 1e-6) / self.ticks
        low, high, shares = ends[used], ends[used + 1], self.shares[used]
        starts = np.cumsum(shares) - shares
        at = np.searchsorted(starts[1:], levels, side="right")
        values = low[at] + (levels - starts[at]) / shares[at] * (high - low)[at]
        if self.ticks:
            values = np.floor(values * self.ticks) / self.ticks
            return np.maximum(np.minimum(values, _rounded(high - 1 / self.ticks, self.ticks)[at]), low[at])
        return np.minimum(values, np.nextafter(high, low)[at])


Margins = dict[str, Margin]
"""By column. A label's 0/1 column has none, as its mean says all."""


def sample_size(table: PrivateTable, share: float) -> float:
    """How many people the histograms need."""
    return max(_SMALLEST_SAMPLE, _ENOUGH_PEOPLE * _noise(table, share))


def measure(
    table: PrivateTable,
    center: np.ndarray,
    scale: np.ndarray,
    share: float = SHARE,
    bound: float = 1.0,
    categories: Iterable[str] = (),
    earlier: Margins | None = None,
) -> Margins:
    """Spend `share` on the margins, given each column's rough mean and deviation. It thins the table's sample.

    A table so small that they would be mostly noise gets none, and nothing is spent.
    """
    labels = tuple(f"{source}=" for source in categories)
    places = {name: at for at, name in enumerate(table.columns) if not name.startswith(labels)}
    reused = earlier if earlier and places.keys() <= earlier.keys() else None
    if not places or (not reused and table.n < _FEWEST_PEOPLE * _noise(table, share)):
        return {}
    rate, chosen = table.draw_sample(sample_size(table, share)), np.array(list(places.values()))

    def count(step: str, function: Any, part: float) -> tuple[np.ndarray, float]:
        counts, sigma = table.measure(step, Histogram(function, "sample", bound), part * share)
        to_rows = math.sqrt(len(chosen)) * bound / rate
        return np.reshape(counts, (len(chosen), -1))[:, :-1] * to_rows, sigma * to_rows

    def histograms(step: str, edges: list[np.ndarray], part: float) -> list[Margin]:
        longest = max(map(len, edges))
        padded = np.array([np.r_[one, np.full(longest - len(one), np.nan)] for one in edges])
        counts, sigma = count(step, Binned(chosen, padded), part)
        return [
            Margin(e, row[: len(e) + 1], sigma, t) for e, row, t in zip(edges, counts, ticks, strict=True)
        ]

    kinds, sigma = count("precision", Precision(chosen), _PRECISION)
    ticks = [(*TICKS, 0)[np.flatnonzero((row > _SURE * sigma) | (row == row.max()))[-1]] for row in kinds]
    if reused:
        found = histograms("margins", [reused[name].edges for name in places], 1 - _PRECISION)
    else:
        edges = list(map(_rough_edges, center[chosen], scale[chosen], ticks))
        edges = list(map(_finer_edges, histograms("rough margins", edges, _ROUGH)))
        found = histograms("margins", edges, 1 - _PRECISION - _ROUGH)
    return dict(zip(places, found, strict=True))


def pooled(parts: Sequence[Margins | None]) -> Margins:
    """The margins of the parts' rows together, over the union of their columns. Empty if a part has none."""
    known = [part for part in parts if part]
    names = dict.fromkeys(name for part in known for name in part) if len(known) == len(parts) else {}
    return {name: _pooled([part[name] for part in known if name in part]) for name in names}


def to_dict(margins: Margins) -> dict[str, Any]:
    return {
        name: {"edges": m.edges.tolist(), "counts": m.counts.tolist(), "sigma": m.sigma, "ticks": m.ticks}
        for name, m in margins.items()
    }


def from_dict(stored: Mapping[str, Any] | None) -> Margins:
    """Raises ValueError, KeyError or TypeError for what `to_dict` cannot have given."""
    margins = {}
    for name, one in (stored or {}).items():
        edges, counts = np.array(one["edges"], float), np.array(one["counts"], float)
        shaped = edges.ndim == 1 and len(edges) > 1 and counts.shape == (len(edges) + 1,)
        finite = shaped and np.isfinite(np.r_[edges, counts, one["sigma"]]).all()
        if not finite or (np.diff(edges) <= 0).any() or one["ticks"] not in (*TICKS, 0):
            raise ValueError("a margin is not a histogram")
        margins[name] = Margin(edges, counts, float(one["sigma"]), int(one["ticks"]))
    return margins


def _noise(table: PrivateTable, share: float) -> float:
    """On a count of people, since each person is spread over all columns."""
    return table.sigma(Histogram, share) * math.sqrt(len(table.columns))


def _rough_edges(center: float, scale: float, ticks: int) -> np.ndarray:
    points = center + scale * _AROUND_CENTER
    if abs(center) < 2 * scale:
        points = np.r_[points, math.copysign(scale, center) * _NEAR_ZERO]
    return _edges(_round_numbers(points), np.array([center]), ticks)


def _finer_edges(rough: Margin) -> np.ndarray:
    """Edges that split the cells evenly, and beyond them the rough ones, up to two past the range."""
    strength = rough.counts[rough.shares > 0].sum() / rough.sigma
    bins = int(np.clip(strength / _PER_BIN * 1.5, 3, _MOST_BINS))
    inner = rough.quantiles(np.arange(1, bins) / bins)
    first, last = np.flatnonzero(rough.shares)[[0, -1]]
    outer = rough.edges[max(first - 2, 0) : last + 2]
    outer = outer[(outer <= inner[0]) | (outer > inner[-1])]
    points = _round_numbers(np.r_[inner, outer])
    common = np.r_[np.intersect1d(inner, rough.edges), points if strength > _HEAPS_FROM else []]
    return _edges(points, common, rough.ticks)


def _round_numbers(points: np.ndarray) -> np.ndarray:
    """Each point moved by less than half the way to the next, since round numbers are where cells heap up."""
    points = np.unique(np.clip(points, -_LARGEST, _LARGEST))
    gaps = np.fmin(np.r_[np.nan, np.diff(points)], np.r_[np.diff(points), np.nan])
    gaps = np.fmax(gaps, np.maximum(1e-15 * np.abs(points), 1 / _LARGEST))
    steps = 10.0 ** np.floor(np.log10(gaps))
    steps *= np.where(gaps >= 5 * steps, 5, 1)
    return np.rint(points / steps) * steps


def _edges(points: np.ndarray, common: np.ndarray, ticks: int) -> np.ndarray:
    """Edges at the points, and a bin of its own for 0 and for each common value."""
    single = _rounded(np.r_[np.clip(common, -_LARGEST, _LARGEST), 0.0], ticks)
    after = _rounded(single + 1 / ticks, ticks) if ticks else np.nextafter(single, np.inf)
    return np.unique(np.r_[_rounded(points, ticks), single, after]) + 0.0


def _rounded(values: np.ndarray, ticks: int) -> np.ndarray:
    return np.rint(values * ticks) / ticks if ticks else values


def _without_negatives(counts: np.ndarray) -> np.ndarray:
    """The nearest shares to noisy counts: all are lowered alike, and cut at 0, so that the total stays."""
    total = max(counts.sum(), counts.max(), 1.0)
    lowered = ((np.cumsum(np.sort(counts)[::-1]) - total) / np.arange(1, len(counts) + 1)).max()
    return np.maximum(counts - lowered, 0.0) / total


def _pooled(parts: list[Margin]) -> Margin:
    """Counts between the same edges add up. Others are counted anew, from each part's quantiles."""
    edges, all_ticks = parts[0].edges, [part.ticks for part in parts]
    ticks = max(all_ticks) if all(all_ticks) else 0
    if all(np.array_equal(part.edges, edges) for part in parts):
        counts = np.sum([part.counts for part in parts], axis=0)
        return Margin(edges, counts, math.hypot(*(part.sigma for part in parts)), ticks)
    values = np.concatenate([part.quantiles(LEVELS) for part in parts])
    totals = [max(part.counts[part.shares > 0].sum(), 1.0) for part in parts]
    order, edges = np.argsort(values), np.unique(np.concatenate([part.edges for part in parts]))
    values, weights = values[order], np.repeat(totals, len(LEVELS))[order] / len(LEVELS)
    marks = np.interp(np.linspace(0, weights.sum(), _MOST_POOLED), np.cumsum(weights), values)
    above = np.searchsorted(edges, marks, side="right")
    edges = edges[np.unique(np.r_[0, above - 1, above, len(edges) - 1].clip(0, len(edges) - 1))]
    counts = np.bincount(np.searchsorted(edges, values, side="right"), weights, len(edges) + 1)
    return Margin(edges, counts, 0.0, ticks)
