"""Where each column lies and how far it spreads, found without bounds, from the sample alone.

`locate` finds a point in each column's bulk. `spread` counts the cells by the octave of their distance from it, which
gives a deviation that is right within a factor of about 1.3. `refined` corrects both with clipped means.

Noise is drawn for every bin, empty or not. So a histogram has fine bins only for everyday sizes, and looks further
for a column whose cells turn out to lie outside them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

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
SURE, CLEAR, LIKELY = 6.0, 4.5, 2.2
"""In deviations of the noise: a count that is surely real, one that stands out, and one that may stand beside it.

Noise passes them once in a billion, in 300,000 and in 70. A bin far from a column's cells would ruin that column if
it were wrongly believed, so it must be sure.
"""

_LOWEST, _OCTAVES, _COARSE = -16, 48, 32
"""The fine bins are so many octaves, from 2^-16 units on. A coarse bin has 32, so it fits among them."""
_SIZES = 2.0 ** (_LOWEST + np.arange(_OCTAVES))
"""The size in the middle of each octave."""
_CENTER, _MISSING, _BELOW, _ABOVE, _FIRST = range(5)
"""The bins for cells on the center, missing, too near and too far. Then come the octaves."""
_EXPONENTS, _NEGATIVE = np.arange(4096) % 2048 - 1023, np.arange(4096) >= 2048
"""What each value of a float's first 12 bits stands for."""
_ZOOM_BINS, _MOST_ZOOMS, _CROWDED = 32, 16, 0.7
"""A zoom follows while a few bins hold 70% of the cells. Each gains 3 bits or more, and a float has 48 to give."""
_WILD = 16
"""Rare cells are outliers if they are so many times as far as all others."""
_GUESS_ERROR = 0.3
"""How far the octaves' center may be off, in deviations, and their variance, as a share."""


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
    constant: float = 0.2
    """The coordinate added to each row, as a share of its length. It costs 4% more noise, and gives the means."""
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
        if table.cells.skips and not counted:
            usable = table.measure("usable rows", Count("sample"), schedule.within(table, schedule.COUNT))
            self.people = min(max(usable.values[0], usable.sigma), self.people)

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

    The point is the middle of the median's octave, or 0 if nothing stands out. Where two octaves hold most of the
    cells, as with years or a large offset, that may be many deviations off, so zooms follow.
    """
    center, windows = np.zeros(sample.width), {}
    (counts, sigma), unit = _octaves(sample, "locate", center, np.ones(sample.width), center)
    positive, negative = np.hsplit(counts[:, _FIRST:], 2)
    masses = believed(np.c_[negative[:, ::-1], counts[:, _CENTER], positive], sigma, CLEAR)
    starts = np.r_[_SIZES, 2 * _SIZES[-1]] / math.sqrt(2)
    for column in np.flatnonzero(masses.any(axis=1)):
        mass, edges = masses[column], np.r_[-starts[::-1], starts] * unit[column]
        median = np.searchsorted(mass.cumsum(), mass.sum() / 2)
        center[column] = edges[median] / 2 + edges[median + 1] / 2
        pairs = mass[:-1] + mass[1:]
        if center[column] != 0 and pairs.max() > _CROWDED * mass.sum():
            windows[column] = edges[pairs.argmax() + np.array([0, 2])]
    for _ in range(_MOST_ZOOMS):
        windows = windows and _zoomed(sample, windows, center, unit)
    return center, unit


def _zoomed(sample: Sampled, windows: dict[Any, Any], center: np.ndarray, unit: np.ndarray) -> dict[Any, Any]:
    """Look closer at the windows that hold some columns' cells. Updates `center` and `unit`, and gives the next.

    If most cells equal the window's roundest number, that is the center, so a constant column is found at once.
    """
    columns, closer = np.array(list(windows)), {}
    low, high = np.array(list(windows.values())).T
    steps, guesses = (high - low) / _ZOOM_BINS, np.array(list(map(_roundest, low, high)))
    counts, sigma = sample.counts("zoom", Places(columns, low, steps, guesses, _ZOOM_BINS + 2))
    for column, start, step, guess, row in zip(columns, low, steps, guesses, counts, strict=True):
        equal, inside = row[-2], max(sample.people - row[-1], CLEAR * sigma)
        first, run = _crowded_run(row[:-2], sigma, inside)
        center[column] = start + step * (first + run / 2)
        if equal > max(CLEAR * sigma, inside / 2):
            center[column] = guess
        elif run > _ZOOM_BINS / 8:
            unit[column] = step
        elif step > ROUNDING * abs(start):
            closer[column] = start + step * np.array([first, first + run])
    return closer


def _crowded_run(counts: np.ndarray, sigma: float, total: float) -> tuple[int, int]:
    """The first bin and the length of the shortest run that holds most of the `total`. The longest is all bins."""
    for run in (2, 4, 8, 16):
        sums, noise = np.convolve(counts, np.ones(run), "valid"), sigma * math.sqrt(run)
        if sums.max() > max(_CROWDED * total - noise, 3 * noise):
            return int(sums.argmax()), run
    return 0, len(counts)


def _roundest(low: float, high: float) -> float:
    """The number with the fewest digits between these. A common value tends to be one."""
    numbers = (float(f"{low / 2 + high / 2:.{digits}e}") for digits in range(17))
    return next((number for number in numbers if low <= number < high), low)


def spread(sample: Sampled, center: np.ndarray, unit: np.ndarray, rare: float = 0.0) -> Survey:
    """The root mean square of the distances from `center`, from their octaves.

    A second histogram has only the cells beyond those that stood out. A row has few of them, so each weighs more,
    and rare flags and long tails show. An octave needs less evidence where cells are expected: near the fullest
    one, just beyond the last one, or at 1, as in a flag.
    """
    floor, people = ROUNDING * np.abs(center), sample.people
    (counts, sigma), unit = _octaves(sample, "spread", center, unit, floor, rare)
    missing = counts[:, _MISSING] * (counts[:, _MISSING] > 3 * sigma)
    present = np.clip(1 - missing / people, min(sigma / people, 0.5), 1)
    has_bulk = people - counts[:, _CENTER] - missing > max(CLEAR * sigma, people / 4)
    expected = np.where(has_bulk, _SIZES[_with_neighbors(counts[:, _FIRST:]).argmax(axis=1)], 1.0)
    near = believed(counts[:, _FIRST:], sigma, _evidence(expected[:, None], least=3.6, per_octave=0.4))

    top = ((near > 0) * _SIZES).max(axis=1) * unit
    floor = np.maximum(math.sqrt(2) * top, floor)
    (counts, noise), far_unit = _octaves(sample, "far cells", center, np.where(top > 0, top, 1.0), floor)
    beyond = counts[:, _FIRST:] * (np.outer(far_unit, _SIZES) > floor[:, None])
    far = believed(beyond, noise, _evidence(1.0, least=3.0, per_octave=0.6))

    sizes = np.c_[np.outer(unit, _SIZES), np.outer(far_unit, _SIZES)]
    masses = _without_outliers(np.c_[near, far], sizes, rare * people)
    sizes, varies = np.clip(sizes, TINY, HUGE) * (masses > 0), masses.sum(axis=1) > 0
    # A column that shows nothing is taken for a flag that is too rare to show. In a wide table the others are a
    # better guess.
    alike = np.median(sizes.max(axis=1)) if sample.width >= schedule.WIDE else 0.0
    limits = np.where(varies, sizes.max(axis=1), alike or flag_size(center))
    masses[~varies, 0], sizes[~varies, 0] = sigma if alike else 2 * noise, limits[~varies]
    shares, sizes = masses / (people * present[:, None]), sizes / limits[:, None]
    scale = limits * np.sqrt(np.clip((shares * sizes**2).sum(axis=1), 1e-12, 1))
    # Should the matrix show that such a column varies after all, its cells may be of any size.
    unseen = np.where(varies, _unseen(shares, sizes, 5 * noise / (people * present)), 0.0 if alike else 1.5)
    return Survey(center, scale, present, varies, limits * math.sqrt(2), unseen, sigma / people)


def _without_outliers(masses: np.ndarray, sizes: np.ndarray, few: float) -> np.ndarray:
    """Empty the last octaves of each column, as far as they hold under `few` cells and lie wildly far out."""
    nearer = masses.cumsum(axis=1) - masses
    common = (masses > 0) & ((masses.sum(axis=1, keepdims=True) - nearer >= few) | (nearer == 0))
    return masses * (sizes / _WILD <= np.where(common, sizes, 0).max(axis=1, keepdims=True))


def _unseen(shares: np.ndarray, sizes: np.ndarray, hidden: np.ndarray) -> np.ndarray:
    """What a tail may add to a variance, as a share of it. The last octave has the size 1.

    Where that octave barely stands out, the tail has faded into the noise rather than ended. It then goes on for the
    share of cells that can stay `hidden`, and the further, the longer it is: a kurtosis up to 2 means no tail.
    """
    variances = (shares * sizes**2).sum(axis=1)
    kurtosis = (shares * sizes**4).sum(axis=1) / variances**2
    faded = hidden / np.maximum((shares * (sizes == 1)).sum(axis=1), hidden)
    return faded * hidden / variances * np.clip((kurtosis - 2) / 10, 0, 1.5)


def refined(sample: Sampled, found: Survey) -> Survey:
    """A clipped mean corrects the centers. A clipped mean of squares corrects any scale that is far off."""
    people, norm = sample.people * found.present, 1.5 * math.sqrt(sample.width) + 1
    offsets = Offsets(Ellipsoid(found.center, found.scale * norm))
    sums, sigma = sample.measure("center", VectorSum(offsets, "sample"), norm**2)
    shift = blend(0.0, _GUESS_ERROR, sums * norm / people, sigma * norm / people).clip(-1, 1) * found.varies
    center, scale = found.center + shift * found.scale, found.scale * np.sqrt(np.maximum(1 - shift**2, 0.1))

    norm = schedule.squares_norm(sample.width)
    squares = Offsets(Ellipsoid(center, scale * math.sqrt(norm)), squared=True)
    sums, sigma = sample.measure("scale", VectorSum(squares, "sample", nonnegative=True), norm**2)
    noise = sigma * norm / people
    # Clipping takes the squares of a column's far cells, so there a low mean proves nothing.
    least = np.where(found.limits / scale > 2.5 * math.sqrt(norm), 1.0, noise.clip(0.05, 1))
    factors = np.maximum(blend(1.0, _GUESS_ERROR, sums * norm / people, noise), least)
    return found._replace(center=center, scale=scale * np.sqrt(factors))


def _octaves(
    sample: Sampled, name: str, center: np.ndarray, unit: np.ndarray, floor: np.ndarray, rare: float = 0.0
) -> tuple[Noisy, np.ndarray]:
    """Each column's counts, and the unit in which they were taken in the end.

    To "locate", the octaves below the center follow those above it. "far cells" are only those beyond the floor.
    A column whose cells lie outside the octaves gets a new unit from a coarse histogram, and is counted again.
    """
    signed, far, unit = name == "locate", name == "far cells", unit.copy()

    def count(columns: np.ndarray, bins: np.ndarray) -> Noisy:
        special = [-1, -1] if far else [_CENTER, _MISSING]
        lookup = np.select([_EXPONENTS == -1023, _EXPONENTS == 1024], special, bins)
        units = unit[columns] / math.sqrt(2)  # So that whole powers of two lie in the middle of their bins.
        function = Octaves(columns, center[columns], units, floor[columns], lookup, lookup.max() + 1)
        return sample.counts(name, function, 1.4 if far else None)

    octave = _EXPONENTS - _LOWEST
    fine = _FIRST + octave + _OCTAVES * (_NEGATIVE & signed)
    fine[octave < 0], fine[octave >= _OCTAVES] = _BELOW, _ABOVE
    counts, sigma = count(np.arange(sample.width), fine)
    fullest = counts[:, _FIRST:].max(axis=1)
    # For a center the bulk matters, and for a spread the largest cells do.
    above = counts[:, _ABOVE] > np.maximum(SURE * sigma, fullest if signed else rare * sample.people)
    below = counts[:, _BELOW] > np.maximum(CLEAR * sigma, fullest)
    if len(outside := np.flatnonzero(above | below)):
        unit[outside] = 1.0
        coarse, noise = count(outside, _FIRST + (_EXPONENTS + 1024) // _COARSE)
        coarse = coarse[:, _FIRST:]
        last = 0 if signed else ((coarse > SURE * noise) * np.arange(coarse.shape[1])).max(axis=1)
        lowest = np.maximum(last, coarse.argmax(axis=1)) * _COARSE - 1024 - (_OCTAVES - _COARSE) // 2
        unit[outside] = np.ldexp(1.0, np.clip(lowest - _LOWEST, -990, 1022 - _LOWEST - _OCTAVES))
        again, noise = count(outside, fine)
        counts[outside] = again * (again > LIKELY * noise)  # They may be noisier than `sigma` says.
    return Noisy(counts, sigma), unit


def _evidence(expected: Any, least: float, per_octave: float) -> np.ndarray:
    """The deviations that each octave's count needs: more, the further it lies from the expected size."""
    return np.minimum(least + per_octave * np.abs(np.log2(_SIZES / expected)), SURE)


def believed(counts: np.ndarray, sigma: float, needed: Any, beside: float = LIKELY) -> np.ndarray:
    """The counts that stand out from the noise, alone or with their neighbors, and 0 for the others.

    Cells come in runs of bins, so a bin next to one that is believed needs only `beside` deviations.
    """
    strongest = np.maximum(counts, _with_neighbors(counts) / math.sqrt(3))
    found = (strongest > needed * sigma) & (counts > LIKELY * sigma)
    for _ in range(12):
        found = _with_neighbors(found) & (counts > beside * sigma)
    return counts * found


def _with_neighbors(counts: np.ndarray) -> np.ndarray:
    """Each bin plus the two beside it."""
    edge = np.zeros_like(counts[..., :1])
    return np.hstack([edge, counts[..., :-1]]) + counts + np.hstack([counts[..., 1:], edge])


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
    for name in sorted(name for name in given.keys() - columns if not name.startswith(labels)):
        raise OptionError(f'`scale` names "{name}", which is no column.{suggestion(name, columns)}')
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
