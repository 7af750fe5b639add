"""Ordinary PCA from one private covariance, measured in standardized coordinates whatever the user asked for.

The sample gives a frame: a center, divisors and a clipping norm. One pass over the table then sums the outer
products of (clipped row, flags for missing cells, a constant). Raw and standardized PCA both follow from that.
"""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from dppca_spark.core.batch import Ellipsoid
from dppca_spark.core.queries import Histogram, Norms, OuterSum
from dppca_spark.core.table import Noisy, PrivateTable
from dppca_spark.core.terms import ClippedRow, Strays
from dppca_spark.errors import Finding
from dppca_spark.methods import frame as frames
from dppca_spark.methods import margins, schedule
from dppca_spark.methods.directions import principal
from dppca_spark.methods.estimate import Estimate, Start
from dppca_spark.methods.frame import Frame, Sampled, Survey, blend
from dppca_spark.methods.moments import Moments

T = dict(
    const=0.3,
    clip=18,
    floor=36,
    most=1 / 3,
    top=2,
    shrink=0.04,
    restore=1.0,
    q=0.5,
    tail=1.0,
    cl=1.0,
    pb=8,
    pc=0.8,
    pr=6,
    pu=0.1,
    pl=0.2,
    un=0.5,
)

_MOST_FLAGS = 256
_LENGTHS = 2 ** (np.arange(-4, 17) / 4)
"""The edges of the histogram of the rows' lengths, in typical lengths."""
_NORMS = np.arange(-6, 45) / 2
"""The edges of the histogram of people's norms: log2 of how many typical rows would give that norm."""
_STRAYS = np.array([1.5, 3, 6, 12, 48, 2**10])
"""The edges of the histogram of far cells, in clipping norms."""
_SURE = 4.5


class Weighting(NamedTuple):
    """A person whose outer products sum to S counts with the weight min(1, bound / |S|)."""

    bound: float
    people: float
    """How many people of equal weight would be as steady (Kish's effective sample size)."""
    clipped: float
    """How many people have a weight below 1."""
    lost: float
    """The share of the rows' weight that they lose."""


def person_bound(
    table: PrivateTable, function: Any, width: int, share: float, typical: float = 1.0
) -> Weighting:
    """The bound for an `OuterSum` of `function` that will get `share`. `typical` is one row's usual squared length.

    A lower bound gives less noise, and scales more people down.
    """
    sample = Sampled(table, counted=True)
    edges = _NORMS + math.log2(typical)
    counts, sigma = sample.measure("person bound", Histogram(Norms(function, edges), "sample"), 1)
    wanted = min(T["pb"] * math.sqrt(2 * width) * table.sigma(OuterSum, share), table.n / 2) * sample.rate
    counts = counts * frames.standing_out(counts[None], sigma, 3.5)[0]
    norms = 2 ** np.r_[edges[0] - 0.25, edges + 0.25]
    bound = _exceeded_by(wanted, 2**edges, counts)
    weights = np.minimum(norms, bound)
    people = (counts @ weights) ** 2 / (counts @ weights**2) / sample.rate if counts.any() else table.n / 2
    lost = 1 - counts @ weights / (counts @ norms) if counts.any() else 0.5
    return Weighting(bound, float(np.clip(people, 1, table.n)), wanted / sample.rate, float(lost))


def _exceeded_by(wanted: float, edges: np.ndarray, counts: np.ndarray) -> float:
    """The value that about `wanted` people lie above, by a histogram of counts that are not negative."""
    above = counts[::-1].cumsum()[::-1][1:] + np.linspace(1e-6, 0, len(edges))
    return float(np.exp(np.interp(-wanted, -above, np.log(edges))))


def read_first(table: PrivateTable, options: Any, start: Start | None) -> None:
    """The first reading, which draws no noise. With a start it is the only one, unless the rows no longer fit."""
    people = schedule.sample_size(len(table.columns), table.mu)
    if start and start.moments and not table.unlisted:
        frame = _lent(start.moments, table)
        table.prefetch([_matrix(frame), _strays(frame)], sample=people)
    else:
        table.read_sample(people)


def estimate(table: PrivateTable, options: Any, start: Start | None, keep: float) -> Estimate:
    """Spend all but the share `keep`. A start lends its frame, which is found anew if the rows no longer fit it."""
    earlier, strays, findings = start.moments if start else None, None, []
    standardize = options.standardize or bool(start and start.standardize)
    scale = frames.public_scale(options, table.columns)
    if earlier:
        frame, doubts = _lent(earlier, table), _Doubts.lent(earlier.taken(table.columns), table.n)
        strays = _count_strays(table, frame)
        known = earlier.taken(table.columns).present > 0
        stale = (
            known
            & strays.values[:, 1:].any(axis=1)
            & (_stray_squares(strays) > 0.3 * _squares(frame, table.n))
        )
        misfit = stale | strays.values[:, 0].any() | (frames.by_name(earlier.columns, table.columns) < 0)
        misfit |= ~known & (strays.values[:, 1:].any(axis=1))
    if not earlier or (misfit.any() and table.n > schedule.least_rows(len(scale), table.mu, table.replaces)):
        frame, doubts, sampled = _found(table, options, standardize, scale, keep)
        strays = None
        if sampled:
            table.prefetch([_matrix(frame), _strays(frame)])
            strays = _count_strays(table, frame)
    found_margins = None
    if len(scale) < schedule.WIDE:
        rows_each = doubts.rows_each
        found_margins = margins.measure(
            table,
            frame.center,
            np.where(frame.scale > 0, frame.scale, frame.divisors),
            schedule.within(table, margins.SHARE),
            rows_each,
            options.categories or (),
            start.margins if start else None,
        )
    sums = table.measure("matrix", _matrix(frame), table.left - min(keep, table.left / 2))
    moments = _moments(table, frame, sums, doubts, strays, fresh=not earlier)
    diagnostics = {
        "standardize": standardize,
        "public_scale": [None if math.isnan(one) else one for one in scale],
    }
    diagnostics["clipped_units" if table.by_person else "clipped_rows"] = round(doubts.clipped)
    if table.cells.skips and not table.by_person:
        diagnostics["usable_rows"] = round(moments.count)
        if table.n - moments.count > max(0.1 * table.n, 4 * sums.sigma / frame.constant**2):
            text = (
                f"About {1 - moments.count / table.n:.0%} of the rows were skipped for an invalid cell. Leave out the "
                'emptiest columns, or pass `on_invalid="fill"`.'
            )
            findings.append(Finding("skipped_rows", text))
    center = moments.means
    if start and earlier:
        before = earlier.taken(table.columns)
        moved = np.abs(moments.means - before.means) - 3.5 * np.hypot(
            moments.mean_noise * moments.unit, before.mean_noise * before.unit
        )
        stale |= (
            known
            & (moments.present > 0)
            & (moved > 0.5 * before.deviations + frames.ROUNDING * np.abs(center))
        )
        if stale.any():
            advice = "Fit once without `start_from`, and start from that release."
            findings.append(
                _about("stale_start", "The rows have drifted from `start_from` in", table, stale, advice)
            )
        else:
            places = frames.by_name(start.columns, table.columns)
            if start.center is not None:
                center = np.where(known, start.center[places], center)
            if start.scale is not None:
                scale = np.where(np.isnan(scale) & known, start.scale[places], scale)
    few = moments.present * moments.count < schedule.least_rows(1, table.mu, table.replaces)
    if (empty := (moments.present < 0.05) | (few & (moments.present < 0.3))).any():
        advice = "Leave them out with `exclude`."
        findings.append(_about("mostly_missing", "Too few cells are there to measure", table, empty, advice))
    if (cut := moments.clipped > 2 * moments.spreads**2).any() and (cut := cut & (moments.spreads > 0)).any():
        advice = "Look for codes that belong in `missing_values`, or take logarithms."
        findings.append(
            _about("rare_variance", "A few far cells hold much of the variance of", table, cut, advice)
        )
    found = principal(moments, options.k, standardize, scale)
    return replace(
        found,
        center=center,
        margins=found_margins,
        diagnostics=found.diagnostics | diagnostics,
        findings=(*findings, *found.findings),
    )


def _about(code: str, cause: str, table: PrivateTable, marked: np.ndarray, advice: str) -> Finding:
    names = tuple(compress(table.columns, marked))
    listed = ", ".join(f'"{name}"' for name in names[:10]) + ", ..." * (len(names) > 10)
    return Finding(code, f"{cause} {listed}. {advice}", names)


class _Doubts(NamedTuple):
    """What the steps before the matrix tell of its errors."""

    clipped: float
    lost: float
    """The squared length that clipping takes from the average row."""
    tails: np.ndarray
    missing_noise: float
    people: float
    lost_weight: float = 0.0
    rows_each: float = 1.0

    @classmethod
    def lent(cls, earlier: Moments, people: float) -> _Doubts:
        return cls(0.0, 0.0, 0 * earlier.means, 0.03, people, 0.0, max(earlier.count / earlier.people, 1))


def _found(
    table: PrivateTable, options: Any, standardize: bool, scale: np.ndarray, keep: float
) -> tuple[Frame, _Doubts, bool]:
    """A frame from the sample."""
    sample = Sampled(table, schedule.survey_weight(options, table.n, len(scale), table.mu))
    found, width = frames.refined(sample, frames.spread(sample, *frames.locate(sample))), sample.width
    share = max(table.left - keep - 0.08, table.left / 4)
    sigma, rows = table.sigma(OuterSum, share), sample.people / sample.rate
    # Where the sample may have missed rare cells, leave as much room as costs less noise than the luck of the rows.
    roomy = math.sqrt(math.sqrt(rows) / sigma) * (sample.rate < 1)
    # A rare or long-tailed column is shrunk rather than clipped, as far as the noise allows.
    most = max(1, math.sqrt(T["shrink"] * rows * table.mu / width))
    divisors = np.clip(
        found.limits / max(math.sqrt(width) + T["top"], roomy), found.scale, most * found.scale
    )
    if width >= schedule.WIDE and not standardize and found.varies.any():
        units = np.where(scale > 0, scale, 1.0)
        divisors = np.maximum(divisors, units * np.quantile((found.scale / units)[found.varies], T["q"]))
    missing = 1 - found.present
    missing[np.argsort(-missing)[_MOST_FLAGS:]] = 0.0
    typical = max(math.sqrt(((found.scale / divisors) ** 2 * found.varies).sum()), 0.1)
    frame = Frame(
        found.center, found.scale * found.varies, divisors, missing, _LENGTHS[-1] * typical, 0.0, 1.0
    )
    tails = (found.limits / found.scale) ** 2 * found.varies
    if table.by_person:
        radius = T["pr"] * (typical + 1)
        frame = replace(frame, radius=radius, constant=T["pc"] * math.sqrt(typical) / radius)
        weighting = person_bound(table, _matrix(frame).function, width, share, (typical / radius) ** 2)
        rows_each = max(weighting.bound * radius**2 / typical, 1.0)
        doubts = _Doubts(
            weighting.clipped,
            0.0,
            tails,
            found.present_noise + 0.1,
            weighting.people,
            weighting.lost,
            rows_each,
        )
        return replace(frame, bound=weighting.bound), doubts, sample.rate < 1
    norms = Norms(_matrix(frame).function, 2 * np.log2(_LENGTHS / _LENGTHS[-1])[:-1])
    counts, noise = sample.measure("radius", Histogram(norms, "sample"), 1)
    counts = counts * frames.standing_out(counts[None], noise, 3)[0]
    wanted = min(max(T["clip"] * math.sqrt(2 * width) * sigma, T["floor"] * noise), T["most"] * rows)
    if width >= schedule.WIDE:
        wanted = min(T.get("wc", 100) * math.sqrt(2 * width) * sigma, T.get("wm", 0.5) * rows)
    radius = max(_exceeded_by(wanted * sample.rate, _LENGTHS[:-1] * typical, counts), roomy)
    beyond = np.maximum((_LENGTHS * typical) ** 2 / 2**0.25 - radius**2, 0)
    doubts = _Doubts(
        counts @ (beyond > 0) / sample.rate, counts @ beyond / sample.people, tails, found.present_noise, rows
    )
    return (
        replace(frame, radius=radius, constant=T["const"] if width < schedule.WIDE else 0.15),
        doubts,
        sample.rate < 1,
    )


def _lent(earlier: Moments, table: PrivateTable) -> Frame:
    """An earlier release's frame, for this table's columns. A merged or older release has only its moments."""
    moments, frame = earlier.taken(table.columns), earlier.frame
    scale, typical = moments.deviations, math.sqrt(len(table.columns))
    radius, divisors = typical + 3, np.minimum(scale, frames.HUGE)
    constant, bound = T["const"], 1.0
    if frame and (frame.bound != 1) == table.by_person:
        radius, constant, bound = frame.radius, frame.constant, frame.bound
        divisors = np.append(frame.divisors, 0.0)[frames.by_name(earlier.columns, table.columns)]
    elif table.by_person:
        radius = T["pr"] * (typical + 1)
        constant, bound = (
            T["pc"] * math.sqrt(typical) / radius,
            2 * moments.count / moments.people * typical / radius**2,
        )
    # A column that was constant gets room to become a 0/1 flag.
    room = frames.flag_size(moments.means) / (typical / 2 + 1)
    missing = (1 - moments.present) * (moments.present > 0)
    return Frame(moments.means, scale, np.where(scale > 0, divisors, room), missing, radius, constant, bound)


def _around(frame: Frame) -> Ellipsoid:
    return Ellipsoid(frame.center, frame.divisors * frame.radius)


def _matrix(frame: Frame) -> OuterSum:
    flagged = np.flatnonzero(frame.missing)
    row = ClippedRow(_around(frame), flagged, frame.missing[flagged], 1 / frame.radius, frame.constant)
    return OuterSum(row, "table", frame.bound)


def _strays(frame: Frame) -> Histogram:
    return Histogram(Strays(_around(frame), frame.missing == 0, _STRAYS))


def _count_strays(table: PrivateTable, frame: Frame) -> Noisy:
    share = schedule.within(table, schedule.share_of("strays", 1, table.n * table.mu))
    counts, sigma = table.measure("strays", _strays(frame), share)
    return Noisy((counts * (counts > _SURE * sigma)).reshape(len(frame.center), -1), sigma)


_MIDDLES = np.sqrt(_STRAYS * np.r_[_STRAYS[1:], _STRAYS[-1]])


def _stray_squares(strays: Noisy) -> np.ndarray:
    return strays.values[:, 1:] @ np.tile(_MIDDLES**2 - 1, 2)


def _squares(frame: Frame, rows: float) -> np.ndarray:
    return rows * (frame.scale / frame.divisors / frame.radius) ** 2


def _moments(
    table: PrivateTable, frame: Frame, sums: Noisy, doubts: _Doubts, strays: Noisy | None, fresh: bool
) -> Moments:
    """The moments, in units of the divisors. Each entry is divided by the rows that have both of its cells."""
    width, flagged = len(frame.center), np.flatnonzero(frame.missing)
    to_rows, length = frame.bound / frame.constant**2, frame.radius / math.sqrt(1 - frame.constant**2)
    count, count_noise = sums.values[-1, -1] * to_rows, sums.sigma * to_rows
    if not table.by_person:
        doubt = (table.receipt()["n_sigma"] or 0.0) if not table.cells.skips else count_noise * 0.3
        count = float(blend(table.n, doubt, count, count_noise))
    count = max(count, 2 * count_noise if table.by_person or table.cells.skips else 2.0)
    factor = frame.bound * length**2 / count
    sigma, mean_noise = sums.sigma * factor, sums.sigma * factor / (length * frame.constant * math.sqrt(2))
    matrix, mean = sums.values[:-1, :-1], sums.values[-1, :-1] * factor / (length * frame.constant)
    matrix *= factor

    missing = frame.missing.copy()
    if strays:
        missing += strays.values[:, 0] / table.n
    missing[flagged] += blend(0.0, doubts.missing_noise, mean[width:], mean_noise)
    present = np.clip(1 - missing, 0, 1)
    present *= present > (missing > 0) * min(3 * min(doubts.missing_noise, mean_noise), 0.3)
    filled = np.where(present > 0, present, np.inf)
    shift = mean[:width] / filled
    both, offsets = np.outer(present, present), np.zeros((width, width)) if len(flagged) else np.zeros((1, 1))
    uneven = np.zeros(width)
    if len(flagged):
        flags = matrix[width:, width:] - np.outer(mean[width:], mean[width:])
        gaps, block = missing[flagged].clip(0, 1), np.ix_(flagged, flagged)
        most = np.minimum.outer(gaps, gaps) - np.outer(gaps, gaps)
        both[block] += blend(most / 3, most / 2, flags, sigma / math.sqrt(2)).clip(
            -np.outer(gaps, gaps), most
        )
        # The cells of one column, summed over the rows that lack another.
        lacking = matrix[:width, width:] - np.outer(mean[:width], mean[width:])
        lacking[flagged, np.arange(len(flagged))] = 0
        offsets[:, flagged] = -blend(0.0, 0.15 * np.sqrt(gaps * (1 - gaps)), lacking, sigma / math.sqrt(2))
    np.fill_diagonal(both, present)
    both = np.maximum(both, 0.2 * np.outer(present, present))
    both[both == 0] = np.inf
    offsets = shift[:, None] + offsets / both
    matrix = matrix[:width, :width] / both - offsets * offsets.T
    rough = (frame.scale / frame.divisors) ** 2
    if len(flagged):
        apart = np.abs(offsets - shift[:, None]) / np.sqrt(np.maximum(rough, sigma))[:, None]
        uneven = T["un"] * apart.max(axis=0) * 0.3 + 0.03 * missing.clip(0, 1)

    # What clipping took is given back to the columns, more of it to those with long tails.
    variances = np.maximum(np.diag(matrix), rough / 4)
    reach = np.minimum(doubts.tails * rough / frame.radius**2, 1)
    takers = variances * (T.get("base", 0.3) + reach) * (rough > 0)
    lost = doubts.lost * takers / max(takers @ present, 1e-300)
    gains = np.sqrt(1 + T["restore"] * lost / np.maximum(variances, 1e-300))
    far = np.zeros(width)
    if strays:
        far = _stray_squares(strays) * frame.radius**2 / table.n / filled
        shift += strays.values[:, 1:] @ np.r_[1 - _MIDDLES, _MIDDLES - 1] * frame.radius / table.n / filled
    matrix *= np.outer(gains, gains)
    matrix[np.diag_indices(width)] += far
    unseen = T["tail"] * 10 / table.mu * doubts.tails * rough / table.n * np.minimum(doubts.tails / 100, 1)
    clipped = (
        T["cl"] * lost
        + 4 * far
        + unseen
        + T["pl"] * (doubts.lost_weight + doubts.clipped / table.n * table.by_person) * variances
    )
    uneven = np.hypot(uneven, T["pu"] * doubts.lost_weight)
    noise = np.sqrt(sigma / filled) * gains
    if fresh:
        constant = (
            (rough == 0) & (np.abs(shift) < _SURE * mean_noise / filled) & (np.diag(matrix) < 4 * noise**2)
        )
        shift[constant] = matrix[constant] = matrix[:, constant] = 0.0
    return Moments(
        tuple(table.columns),
        count,
        min(doubts.people, count),
        frame.center + shift * frame.divisors,
        frame.divisors,
        matrix,
        present,
        noise,
        mean_noise / filled,
        rough,
        clipped,
        uneven,
        frame,
    )
