"""Where each column lies and how far it spreads, found without bounds, from the sample alone.

Noise is drawn for every bin, empty or not. So a histogram has fine bins only for everyday sizes, and looks further
for a column whose cells turn out to lie outside them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dppca_spark.core.batch import Ellipsoid
from dppca_spark.core.queries import Count, Histogram, VectorSum
from dppca_spark.core.table import Noisy, PrivateTable
from dppca_spark.core.terms import Octaves, Offsets, Places
from dppca_spark.errors import OptionError, suggestion
from dppca_spark.methods import schedule

ROUNDING = 2.0**-48
"""A column that varies by less than this share of its size is constant: that is 16 steps of a float."""
TINY, HUGE = 1e-300, 1e303
"""Scales stay within these, so that they can be divided by, and multiplied by a clipping norm."""

_LOWEST, _OCTAVES, _COARSE = -16, 48, 32
"""The fine bins are so many octaves, from 2^-16 units on. A coarse bin has 32, so it fits among them."""
_SIZES = 2.0 ** (_LOWEST + np.arange(_OCTAVES))
_BELOW, _ABOVE, _CENTER, _MISSING = range(4)
"""The bins that come before the octaves."""
_SURE, _CLEAR, _LIKELY = 6.0, 4.2, 2.2
"""In deviations of the noise: a count that is surely real, one that stands out, and one beside such a bin.

A bin that is wrongly taken for real, far from a column's cells, would ruin that column. So those must be sure.
"""
_WILD = 16  # Rare cells are outliers if they are so many times as far as all others.
_ZOOM_BINS, _MOST_ZOOMS, _CROWDED = 32, 16, 0.7


@dataclass(frozen=True)
class Frame:
    """How `classical` centers, scales and clips the rows. The arrays are in the columns' own units."""

    center: np.ndarray
    scale: np.ndarray
    """The rough deviations, or 0 where nothing stood out."""
    divisors: np.ndarray
    missing: np.ndarray
    """Each column's share of missing cells, or 0 if none stood out."""
    unseen: np.ndarray
    """As in `Survey`."""
    radius: float
    """The clipping norm of (row - center) / divisors."""
    missing_noise: float
    constant: float = 0.0
    """The coordinate that is added to each row, as a share of the whole length."""
    lost: float = 0.0
    """The squared length that clipping takes from the average row."""
    clipped: float = 0.0
    """The share of the people who are clipped."""
    bound: float = 1.0
    steady: float = 1.0
    capped: float = 0.0
    """For people with many rows, as in `classical.Weighting`."""

    @property
    def variances(self) -> np.ndarray:
        """The rough variances, in squared divisors."""
        return (self.scale / self.divisors) ** 2


class Survey(NamedTuple):
    """Each column's rough mean and deviation."""

    center: np.ndarray
    scale: np.ndarray
    """Above 0 even where a column does not seem to vary: it is then that of a rare 0/1 flag."""
    present: np.ndarray
    varies: np.ndarray
    limits: np.ndarray
    """The largest distance from the center that enough cells have to be seen."""
    unseen: np.ndarray
    """The variance that cells beyond that may add, too few to be seen, as a share of what is seen."""
    present_noise: float


class Sampled:
    """Measures the table's sample, with the shares of the schedule times `weight`."""

    def __init__(self, table: PrivateTable, weight: float = 1.0, counted: bool = False) -> None:
        self.table, self.weight, self.width = table, weight, len(table.columns)
        self.rate = table.draw_sample(schedule.sample_size(self.width, table.mu))
        self.people = table.n * self.rate
        self.clear = math.sqrt(
            _CLEAR**2 + 2 * math.log1p(self.width / 10)
        )  # More columns have more empty bins.
        if table.cells.skips and not counted:
            usable = table.measure("usable rows", Count("sample"), schedule.within(table, schedule.COUNT))
            self.people = float(np.clip(usable.values[0], min(usable.sigma, self.people), self.people))

    def measure(self, name: str, query: Any, width: float, part: float = 1.0) -> Noisy:
        """`part` is for a step that is repeated for only that part of the columns."""
        share = schedule.share_of(name, width, self.people / self.table.sigma(query, 1.0))
        share = min(share, part * schedule.STEPS[name].most) * self.weight
        return self.table.measure(name, query, schedule.within(self.table, share))

    def counts(self, name: str, function: Any, filled: float | None = None) -> Noisy:
        """A histogram for each of a function's columns, in people. A row has `filled` cells with a bin, or all."""
        slots = len(function.columns)
        counts, sigma = self.measure(name, Histogram(function, "sample"), slots, max(slots / self.width, 0.1))
        factor = math.sqrt(filled or slots)
        return Noisy(counts.reshape(slots, -1) * factor, sigma * factor)


def survey(sample: Sampled, rare: float = 0.0) -> Survey:
    """Find the columns, for about `schedule.survey_shares`. A scale ignores outliers, up to the share `rare`."""
    return refined(sample, spread(sample, *locate(sample), rare))


def locate(sample: Sampled) -> tuple[np.ndarray, np.ndarray]:
    """A point in the bulk of each column, and a unit in which its spread is an everyday size.

    The point is a common value where there is one. It is 0 unless the cells show a better one.
    """
    zeros = np.zeros(sample.width)
    (counts, sigma), unit = _octaves(sample, "locate", zeros, zeros + 1, zeros)
    # In the order of the number line, with the cells that are 0 in the middle.
    counts = np.c_[counts[:, : -_OCTAVES - 1 : -1], counts[:, _CENTER], counts[:, -2 * _OCTAVES : -_OCTAVES]]
    tops = np.r_[_SIZES, 2 * _SIZES[-1]] / math.sqrt(2)
    edges, masses = np.r_[-tops[::-1], tops], counts * standing_out(counts, sigma, sample.clear)
    center, windows = zeros.copy(), {}
    for column in np.flatnonzero(masses.any(axis=1)):
        mass = masses[column]
        median, pair = (
            int(np.searchsorted(mass.cumsum(), mass.sum() / 2)),
            np.convolve(counts[column], [1, 1], "valid").argmax(),
        )
        center[column] = (edges[median] + edges[median + 1]) / 2 * unit[column]
        if median != _OCTAVES and mass[pair : pair + 2].sum() > _CROWDED * mass.sum():
            windows[column] = edges[[pair, pair + 2]] * unit[column]
    for _ in range(_MOST_ZOOMS):
        if windows:
            windows = _zoomed(sample, windows, center, unit)
    return center, unit


def _zoomed(sample: Sampled, windows: dict[Any, Any], center: np.ndarray, unit: np.ndarray) -> dict[Any, Any]:
    """Look closer at the windows that hold some columns' cells. Updates `center` and `unit`, and gives the next."""
    low, high = np.array(list(windows.values())).T
    steps, guesses = (high - low) / _ZOOM_BINS, np.array(list(map(_roundest, low, high)))
    columns, closer = np.array(list(windows)), {}
    counts, sigma = sample.counts("zoom", Places(columns, low, steps, guesses, _ZOOM_BINS + 2))
    for column, start, step, guess, row in zip(columns, low, steps, guesses, counts, strict=True):
        row, equal, inside = row[:-2], row[-2], max(sample.people - row[-1], _CLEAR * sigma)
        # The shortest run of bins that holds most of the cells. The longest is the whole window.
        for run in (2, 4, 8, 16, _ZOOM_BINS):
            sums, noise = np.convolve(row, np.ones(run), "valid"), sigma * math.sqrt(run)
            if sums.max() > max(_CROWDED * inside - noise, 3 * noise):
                break
        ends = start + step * (sums.argmax() + np.array([0, run]))
        if equal > max(_CLEAR * sigma, inside / 2):
            center[column] = guess
        elif run <= 4 and step > ROUNDING * abs(start):
            center[column], closer[column] = ends[0] / 2 + ends[1] / 2, ends
        else:
            center[column], unit[column] = ends[0] / 2 + ends[1] / 2, step if run > 4 else 1.0
    return closer


def spread(sample: Sampled, center: np.ndarray, unit: np.ndarray, rare: float = 0.0) -> Survey:
    """The root mean square of the distances from `center`, from their octaves.

    A second histogram has only the cells beyond those that stood out. A row has few of them, so each weighs more,
    and rare flags and long tails show.
    """
    floor, people = ROUNDING * np.abs(center), sample.people
    (counts, sigma), unit = _octaves(sample, "spread", center, unit, floor, rare)
    missing = counts[:, _MISSING] / people * (counts[:, _MISSING] > 3 * sigma)
    present = np.clip(1 - missing, min(sigma / people, 0.5), 1)
    near, off_center = counts[:, -_OCTAVES:], people - counts[:, _CENTER] - counts[:, _MISSING]
    fullest = (near + np.roll(near, 1, axis=1) + np.roll(near, -1, axis=1)).argmax(axis=1)
    expected = np.where(off_center > max(_CLEAR * sigma, people / 4), _SIZES[fullest], 1.0)
    near *= standing_out(near, sigma, _evidence(expected, sample.clear - 0.8, 0.4))
    top = ((near > 0) * _SIZES).max(axis=1) * unit

    floor = np.maximum(math.sqrt(2) * top, floor)
    (far, noise), far_unit = _octaves(sample, "far cells", center, np.where(top > 0, top, 1.0), floor)
    far = far[:, -_OCTAVES:] * (_SIZES * far_unit[:, None] > floor[:, None])
    # A tail goes on from the top, and a rare flag is 1. Other sizes need more evidence.
    far *= standing_out(far, noise, _evidence(1.0 + (top > 0), sample.clear - 1.4, 0.6))

    masses, sizes = np.c_[near, far], np.c_[_SIZES * unit[:, None], _SIZES * far_unit[:, None]]
    nearer = masses.cumsum(axis=1) - masses
    few = (masses.sum(axis=1)[:, None] - nearer < rare * people) & (nearer > 0)
    masses[sizes / _WILD > np.where((masses > 0) & ~few, sizes, 0).max(axis=1, keepdims=True)] = 0.0
    sizes, varies = np.clip(sizes, TINY, HUGE) * (masses > 0), masses.any(axis=1)
    # The columns of a wide table tend to be alike, so there the others are a better guess than a flag.
    alike = np.median(sizes.max(axis=1)) if sample.width >= schedule.WIDE else 0.0
    limits = np.where(varies, sizes.max(axis=1), alike or flag_size(center))
    squares = np.where(
        varies, (masses * (sizes / limits[:, None]) ** 2).sum(axis=1), sigma if alike else 2 * noise
    )
    scale = limits * np.sqrt(np.clip(squares / (people * present), 1e-12, 1))
    # Where the last octave barely stands out, a tail has faded into the noise rather than ended. It then goes on
    # for as many cells as can hide, and the longer it is, the further.
    hidden = 5 * noise
    last = np.maximum((masses * (sizes == limits[:, None])).sum(axis=1), hidden)
    kurtosis = (masses * (sizes / scale[:, None]) ** 4).sum(axis=1) / (people * present)
    unseen = hidden / last * hidden / squares * np.clip(kurtosis / 10 - 0.2, 0, 1.5)
    # Should the matrix show that a column varies after all, the size of its cells is unknown.
    unseen[~varies] = 0.0 if alike else 1.5
    return Survey(center, scale, present, varies, limits * math.sqrt(2), unseen, sigma / people)


def refined(sample: Sampled, found: Survey) -> Survey:
    """A clipped mean corrects the centers. A clipped mean of squares corrects any scale that is far off."""

    def mean(name: str, center: np.ndarray, scale: np.ndarray, norm: float, power: int) -> Noisy:
        terms = Offsets(Ellipsoid(center, scale * norm ** (1 / power)), squared=power == 2)
        sums, sigma = sample.measure(name, VectorSum(terms, "sample", nonnegative=power == 2), norm**2)
        factor = norm / (sample.people * found.present)
        return Noisy(sums * factor, sigma * factor)

    shift, noise = mean("center", found.center, found.scale, 1.5 * math.sqrt(sample.width) + 1, 1)
    shift = np.clip(blend(0 * shift, 0.3, shift, noise), -1, 1) * found.varies
    center, scale = found.center + shift * found.scale, found.scale * np.sqrt(np.maximum(1 - shift**2, 0.1))
    norm = schedule.squares_norm(sample.width)
    squares, noise = mean("scale", center, scale, norm, 2)
    # Clipping takes the squares of a column's far cells, so there a low mean proves nothing.
    low = np.where(found.limits / scale > 2.5 * math.sqrt(norm), 1.0, np.maximum(noise, 0.05))
    factors = np.maximum(blend(np.ones(sample.width), 0.3, squares, noise), np.minimum(low, 1))
    varies = found.varies | (squares > sample.clear * noise)
    return found._replace(center=center, scale=scale * np.sqrt(factors), varies=varies)


def _octaves(
    sample: Sampled,
    name: str,
    center: np.ndarray,
    unit: np.ndarray,
    floor: np.ndarray,
    rare: float = 0.0,
) -> tuple[Noisy, np.ndarray]:
    """Each column's counts, and the unit in which they were taken in the end. Octave i has the sizes near _SIZES[i].

    To "locate", the octaves below the center follow those above it. "far cells" are only those beyond the floor.
    """
    signed, far = name == "locate", name == "far cells"
    exponents, negative = np.arange(4096) % 2048 - 1023, np.arange(4096) >= 2048

    def count(columns: np.ndarray, bins: np.ndarray) -> Noisy:
        lookup = np.select([exponents == -1023, exponents == 1024], [_CENTER, _MISSING], bins)
        lookup[far & np.isin(lookup, (_CENTER, _MISSING))] = -1
        units = unit[columns] / math.sqrt(2)  # So that whole powers of two lie in the middle of their bins.
        function = Octaves(columns, center[columns], units, floor[columns], lookup, lookup.max() + 1)
        return sample.counts(name, function, 1.4 if far else None)

    octave = exponents - _LOWEST
    fine = np.select(
        [octave < 0, octave >= _OCTAVES], [_BELOW, _ABOVE], 4 + octave + _OCTAVES * negative * signed
    )
    counts, sigma = count(np.arange(sample.width), fine)
    inside = counts[:, 4:].max(axis=1)
    # For a center the bulk matters, and for a spread the largest cells do.
    above = counts[:, _ABOVE] > np.maximum(max(_SURE * sigma, rare * sample.people), inside * signed)
    below = counts[:, _BELOW] > np.maximum(_CLEAR * sigma, inside)
    if len(outside := np.flatnonzero(above | below)):
        unit = unit.copy()
        unit[outside] = 1.0
        coarse, noise = count(outside, 4 + (exponents + 1024) // _COARSE)
        coarse = coarse[:, 4:]
        highest = ((coarse > _SURE * noise) * np.arange(coarse.shape[1])).max(axis=1) * (not signed)
        lowest = np.maximum(highest, coarse.argmax(axis=1)) * _COARSE - 1024 - (_OCTAVES - _COARSE) // 2
        unit[outside] = np.ldexp(1.0, np.clip(lowest - _LOWEST, -990, 1022 - _LOWEST - _OCTAVES))
        again, noise = count(outside, fine)
        counts[outside] = again * (again > _LIKELY * noise)
    return Noisy(counts, sigma), unit


def _evidence(expected: np.ndarray, least: float, per_octave: float) -> np.ndarray:
    """The deviations that each octave's count needs: more, the further it lies from its column's expected size."""
    return np.minimum(least + per_octave * np.abs(np.log2(_SIZES / expected[:, None])), _SURE)


def standing_out(counts: np.ndarray, sigma: float, needed: Any, beside: float = _LIKELY) -> np.ndarray:
    """Marks the bins that stand out from the noise, alone or with neighbours, and those beside them that nearly do."""
    found = np.zeros(counts.shape, bool)
    for run in (1, 2, 4):
        sums = sliding_window_view(np.pad(counts, ((0, 0), (run // 2, (run - 1) // 2))), run, axis=1).sum(
            axis=2
        )
        found |= (sums / math.sqrt(run) > (needed + 0.1 * (run - 1)) * sigma) & (counts > _LIKELY * sigma)
    for _ in range(12):
        padded = np.pad(found, ((0, 0), (1, 1)))
        found |= (padded[:, :-2] | padded[:, 2:]) & (counts > beside * sigma)
    return found


def _roundest(low: float, high: float) -> float:
    """The number with the fewest digits between these. A common value tends to be one."""
    numbers = (float(f"{low / 2 + high / 2:.{digits}e}") for digits in range(17))
    return next((number for number in numbers if low <= number < high), low)


def flag_size(center: np.ndarray) -> np.ndarray:
    """What a column that seems constant is given room for: a 0/1 flag, unless that would be lost in its rounding."""
    return np.maximum(1.0, 2**6 * ROUNDING * np.abs(center))


def public_scale(options: Any, columns: Sequence[str], start: Any = None) -> np.ndarray:
    """The option `scale`, or else that of the start, as a divisor for each column. NaN where there is none."""
    given = options.scale or {}
    if not isinstance(given, dict):
        if len(given) != len(columns) or None in (options.categories or {}).values():
            raise OptionError("`scale` needs a number for each column. Or give its numbers by name.")
        given = dict(zip(columns, given, strict=True))
    # A label that is still to be found, or was not, has no column.
    labels = tuple(f"{source}=" for source, listed in (options.categories or {}).items() if listed is None)
    if unknown := [name for name in given.keys() - columns if not name.startswith(labels)]:
        raise OptionError(
            f'`scale` names "{min(unknown)}", which is no column.{suggestion(min(unknown), columns)}'
        )
    lent = zip(start.columns, start.diagnostics.get("public_scale") or (), strict=False) if start else ()
    return np.array(list(map((dict(lent) | given).get, columns)), dtype=float)


def by_name(known: Sequence[str], wanted: Sequence[str]) -> np.ndarray:
    """Each wanted column's place among the known ones, or -1."""
    places = {name: place for place, name in enumerate(known)}
    return np.array([places.get(name, -1) for name in wanted], dtype=int)


def blend(guess: Any, doubt: Any, measured: Any, noise: Any) -> np.ndarray:
    """A guess and a measurement, weighed by their deviations. The further they disagree, the less the guess counts."""
    doubt = np.maximum(doubt**2, (measured - guess) ** 2 - 4 * noise**2)
    return measured + (guess - measured) * (noise**2 / np.maximum(doubt + noise**2, TINY))
