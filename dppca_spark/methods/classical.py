"""Ordinary PCA from one private covariance, measured in standardized coordinates whatever the user asked for.

The sample gives a frame: a center, divisors and a clipping norm. One pass over the table then sums the outer
products of (clipped row, flags for its missing cells, a constant). Raw and standardized PCA both follow from that.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dppca_spark.core.batch import Ellipsoid
from dppca_spark.core.queries import Count, Histogram, Norms, OuterSum, Query
from dppca_spark.core.table import Noisy, PrivateTable
from dppca_spark.core.terms import ClippedRow, Strays
from dppca_spark.errors import Finding
from dppca_spark.methods import frame as frames
from dppca_spark.methods import margins, schedule
from dppca_spark.methods.directions import about_columns, principal
from dppca_spark.methods.estimate import Estimate, Start
from dppca_spark.methods.frame import CLEAR, TINY, Frame, Sampled, blend, by_name
from dppca_spark.methods.moments import Moments
from dppca_spark.options import Options

_ROWS_CLIPPED, _ROWS_CLIPPED_IF_WIDE, _PEOPLE_CAPPED = (24, 0.33), (150, 0.65), (8, 0.5)
"""How many to clip, as a multiple of the noise's largest eigenvalue, and at most as a share of all.

There one more saves as much noise as it adds bias. A wide table's rows differ little in length, so clipping them
mostly rescales the matrix, which is undone.
"""
_LENGTHS = 2 ** (np.array([-2, -1, 0, 1, 2, 3, 4, 6, 8, 10, 12, 16, 20]) / 4)
"""The bins of the rows' lengths end at these multiples of the usual length."""
_MOST_LOST = 1.5
"""What one clipped row is taken to have lost at most, in usual squared lengths."""
_NORMS = 2 ** (np.arange(-6, 45) / 2)
"""The edges for people's norms, as the number of usual rows that would give that norm."""
_STRAYS = np.array([1.5, 3, 6, 12, 24, 48, 128, 2**10])
"""The edges for far cells, in clipping norms."""
_BY_CLIPPING, _BY_CAPPING, _BY_GAPS, _BY_UNLIKE_GAPS = 0.04, 0.1, 0.01, 0.05
"""The error of a correlation for each unit of these causes. They are set so that the errors hold on real tables."""
_DRIFT = 0.5
"""A start is stale once a mean has moved by so many deviations, or far cells add this share to a variance."""
_NEW_LABELS = 0.05
"""So it is once this share of the rows has moved to labels that it did not find. Clipping moves fewer."""
_MOST_FLAGS = 256
"""Each flag adds a row to the matrix, so a wide table has them only for its emptiest columns."""
_FEW_PRESENT = 0.1


class Weighting(NamedTuple):
    """A person whose outer products sum to S counts with the weight min(1, bound / |S|)."""

    bound: float
    steady: float
    """The share of the people that would be as steady with equal weights (Kish's effective sample size)."""
    capped: float
    """The share of the rows' weight that is lost."""
    clipped: float
    """The share of the people whose weight is below 1."""


def steps(options: Options, rows: float, width: int, mu: float, started: bool) -> dict[str, float]:
    """The usual shares of the steps between the count and the matrix."""
    weight, signal = schedule.survey_weight(options, rows, width, mu), rows * mu
    shares = {name: weight * one for name, one in schedule.survey_shares(rows, width, mu).items()}
    last = "person bound" if options.per_unit == "rows" else "radius"
    shares = {} if started else shares | {last: schedule.share_of(last, 1, signal)}
    if started or rows > 2 * schedule.sample_size(width, mu):
        shares["strays"] = schedule.STEPS["strays"].most
    return shares | ({"margins": margins.SHARE} if width < schedule.WIDE else {})


def read_first(table: PrivateTable, options: Options, start: Start | None) -> None:
    """The first reading, which draws no noise. With a start it is the only one, unless the rows no longer fit."""
    people = schedule.sample_size(len(table.columns), table.mu)
    if start and start.moments and not table.unlisted:
        table.prefetch(_queries(_lent(start.moments, table)), sample=people)
    else:
        table.read_sample(people)


def estimate(table: PrivateTable, options: Options, start: Start | None, keep: float) -> Estimate:
    """Spend all but the share `keep`. A start lends its frame, which is found anew if the rows do not fit it."""
    width, standardize = len(table.columns), options.standardize or bool(start and start.standardize)
    scale, afresh = frames.public_scale(options, table.columns, start), True
    if start and start.moments:
        frame = _lent(start.moments, table)
        gaps, woken, far = _strays(table, frame)
        burst = far > _DRIFT * frame.variances
        changed = np.any([gaps, woken, burst]) or not set(table.columns) <= set(start.columns)
        afresh = changed and table.n > schedule.least_rows(width, table.mu, table.replaces)
    if afresh:
        sample = Sampled(table, schedule.survey_weight(options, table.n, width, table.mu))
        frame = _found(sample, None if standardize else np.nan_to_num(scale, nan=1.0), keep)
        table.prefetch(_queries(frame))
        gaps, _, far = _strays(table, frame) if sample.rate < 1 else np.zeros((3, width))
    rows, skips = table.n, table.cells.skips and not table.by_person
    if skips:
        usable = table.measure("usable rows", Count(), schedule.within(table, schedule.COUNT))
        rows = float(np.clip(usable.values[0], 2, rows))
    described = _margins(table, options, frame, start) if width < schedule.WIDE else None
    moments = _measured(table, frame, rows, gaps, far, table.left - min(keep, table.left / 2))
    moments = moments.without_constants() if afresh else moments

    text = "There are too few cells in {}. Leave them out with `exclude`."
    findings = about_columns("mostly_missing", text, moments, moments.present < _FEW_PRESENT)
    center, shown = moments.means, scale
    if start and start.moments:
        before, places = start.moments.taken(table.columns), by_name(start.columns, table.columns)
        findings += (stale := _about_drift(before, moments, burst, options.categories or {}))
        # Two nights' scores can be compared if they have one center and scale.
        kept = (before.deviations > 0) & (not stale)
        center = center if start.center is None else np.where(kept, start.center[places], center)
        shown = scale if start.scale is None else np.where(kept & np.isnan(scale), start.scale[places], scale)
    found = principal(moments, options.k, standardize, shown)
    diagnostics = found.diagnostics | {
        "standardize": standardize,
        "public_scale": [None if math.isnan(one) else one for one in scale.tolist()],
        "clipped_units" if table.by_person else "clipped_rows": round(frame.clipped * table.n),
        "usable_rows": round(rows) if skips else None,
    }
    found = replace(found, center=center, diagnostics=diagnostics, findings=findings + found.findings)
    return replace(found, margins=described and margins.with_moments(described, moments))


# The frame.


def _found(sample: Sampled, raw_units: np.ndarray | None, keep: float) -> Frame:
    """A frame from the sample. `raw_units` are the public divisors of a PCA that is not standardized."""
    table, width, rows = sample.table, sample.width, sample.people / sample.rate
    found = frames.survey(sample)
    share = max(table.left - keep - margins.SHARE, table.left / 4)  # About what the matrix will get.
    # A sample can miss rare cells. They get as much room as adds no more noise than the luck of the rows.
    room = math.sqrt(math.sqrt(rows) / table.sigma(OuterSum, share)) if sample.rate < 1 else 0.0
    divisors = _divisors(found, rows * table.mu, room, raw_units)
    missing, scale = 1 - found.present, found.scale * found.varies
    missing[np.argsort(-missing)[_MOST_FLAGS:]] = 0.0
    usual = max(float(np.linalg.norm(scale / divisors)), 0.1)
    # The pass over a sampled table has room for more of a tail than the sample showed, and so has a person's sum.
    unseen = found.unseen * math.sqrt(sample.rate) * (0.2 if table.by_person else 1.0)
    frame = Frame(found.center, scale, divisors, missing, unseen, _LENGTHS[-1] * usual, found.present_noise)
    if table.by_person:
        frame = _for_people(frame, usual)
        weighting = person_bound(table, _row(frame), width, share, (usual / frame.radius) ** 2)
        return replace(frame, **weighting._asdict())
    rule = _ROWS_CLIPPED if width < schedule.WIDE else _ROWS_CLIPPED_IF_WIDE
    return _with_radius(sample, frame, _to_clip(table, rule, width, share, rows), room)


def _divisors(found: frames.Survey, signal: float, room: float, raw_units: np.ndarray | None) -> np.ndarray:
    """The deviations, or more for a rare or long-tailed column: noise can be stated, and clipping's bias hardly.

    Such a column is shrunk until its far cells lie 4 beyond a usual row, or its variance has about 20% noise.
    `signal` is the rows times mu. In a wide table each row has far cells, so all are brought within 8. And there a
    raw PCA treats all but the widest fifth of the columns alike, which leaves more of a row's length to that fifth.
    """
    width = len(found.scale)
    most = max(math.sqrt(signal / width / 40), 1) * found.scale
    divisors = np.clip(found.limits / max(math.sqrt(width) + 4, room), found.scale, most)
    if width < schedule.WIDE:
        return divisors
    if raw_units is not None:
        divisors = np.maximum(divisors, raw_units * np.quantile(found.scale * found.varies / raw_units, 0.8))
    return np.maximum(divisors, found.limits / 8)


def _with_radius(sample: Sampled, frame: Frame, clipped: float, least: float) -> Frame:
    """Lower the radius until the share `clipped` of the rows is longer, and note what that takes from them."""
    ends = _LENGTHS / _LENGTHS[-1]
    norms = Norms(_row(replace(frame, constant=0.0)), 2 * np.log2(ends[:-1]))
    counts, sigma = sample.measure("radius", Histogram(norms, "sample"), 1)
    shares, ends = frames.believed(counts, sigma, CLEAR, beside=1.5) / sample.people, ends * frame.radius
    radius = max(_exceeded_by(clipped, ends[:-1], shares), least)
    lows, highs = np.r_[0, ends[:-1]] ** 2, ends**2
    beyond = shares * np.clip((highs - radius**2) / (highs - lows), 0, 1)
    squares = np.maximum(lows, radius**2) ** 0.6 * highs**0.4  # In a tail, rows lie nearer their bin's start.
    # A far bin that barely stands out would count for much. In its place stands what even a Gaussian tail loses.
    # A very long row owes its length to a few cells, so the other columns lose no more than a usual row holds.
    most = _MOST_LOST * frame.variances.sum()
    lost = (beyond * (counts > 3 * sigma)) @ np.minimum(squares - radius**2, most)
    lost = max(lost, min(beyond.sum(), 0.15) * min(radius**2 / 3, most))
    return replace(frame, radius=radius, lost=lost, clipped=beyond.sum())


def _for_people(frame: Frame, usual: float) -> Frame:
    """A person's sum is capped, so a row is clipped only so far that it does not use up the whole bound.

    The constant's square is about 0.4 of the norm of a person's mean outer product. The survey saw one row of each
    person, so its shares of missing cells are only a hint.
    """
    radius = 4 * (usual + 1)
    return replace(frame, radius=radius, constant=math.sqrt(0.4 * usual) / radius, missing_noise=0.1)


def person_bound(table: PrivateTable, row: Any, width: int, share: float, typical: float = 1.0) -> Weighting:
    """The bound for an `OuterSum` of `row` that will get `share`. `typical` is one row's squared length."""
    sample, edges = Sampled(table, counted=True), _NORMS * typical
    counts, sigma = sample.measure("person bound", Histogram(Norms(row, np.log2(edges)), "sample"), 1)
    shares = frames.believed(counts, sigma, CLEAR, beside=1.0) / sample.people + 1e-30
    clipped = _to_clip(table, _PEOPLE_CAPPED, width, share, table.n)
    bound, norms = _exceeded_by(clipped, edges, shares), np.r_[edges / 2**0.25, edges[-1]]
    weights = np.minimum(norms, bound)
    steady = (shares @ weights) ** 2 / (shares @ weights**2) / shares.sum()
    return Weighting(bound, steady, 1 - shares @ weights / (shares @ norms), clipped)


def _to_clip(table: PrivateTable, rule: tuple[int, float], width: int, share: float, people: float) -> float:
    multiple, most = rule
    return min(multiple * math.sqrt(2 * width) * table.sigma(OuterSum, share) / people, most)


def _exceeded_by(wanted: float, edges: np.ndarray, shares: np.ndarray) -> float:
    """The value that about the `wanted` share lies above, by a histogram of shares that are not negative."""
    above = shares[::-1].cumsum()[::-1][1:] + np.linspace(1e-12, 0, len(edges))
    return float(np.exp(np.interp(-wanted, -above, np.log(edges))))


def _lent(earlier: Moments, table: PrivateTable) -> Frame:
    """An earlier release's frame, for this table's columns. A merged or older release has only its moments."""
    moments, usual = earlier.without_constants().taken(table.columns), math.sqrt(len(table.columns))
    scale, missing = moments.deviations.clip(0, frames.HUGE), (1 - moments.present) * (moments.present > 0)
    frame = Frame(moments.means, scale, scale, missing, 0 * scale, radius=usual + 3, missing_noise=0.03)
    if (old := earlier.frame) and (old.bound != 1) == table.by_person:
        places = by_name(earlier.columns, table.columns)
        frame = replace(old, center=frame.center, scale=scale, missing=missing, missing_noise=0.03)
        frame = replace(frame, divisors=old.divisors[places], unseen=old.unseen[places] * (scale > 0))
    elif table.by_person:
        frame = _for_people(frame, usual)
        frame = replace(frame, bound=2 * moments.count / moments.people * usual / frame.radius**2)
    # A column that was constant gets room to become a 0/1 flag.
    room = frames.flag_size(moments.means) / (usual / 2 + 1)
    return replace(frame, divisors=np.where(scale > 0, frame.divisors, room))


# The pass over the table.


def _row(frame: Frame) -> ClippedRow:
    around, flagged = Ellipsoid(frame.center, frame.divisors * frame.radius), np.flatnonzero(frame.missing)
    return ClippedRow(around, flagged, frame.missing[flagged], 1 / frame.radius, frame.constant)


def _queries(frame: Frame) -> list[Query]:
    """The matrix, the rows that do not fit the frame, and the rows that are not skipped."""
    floors = np.where(frame.scale > 0, np.inf, frames.ROUNDING * np.abs(frame.center))
    strays = Strays(_row(frame).around, frame.missing == 0, floors, _STRAYS)
    return [OuterSum(_row(frame), "table", frame.bound), Histogram(strays), Count()]


def _strays(table: PrivateTable, frame: Frame) -> np.ndarray:
    """What the frame did not foresee in each column, as far as it stands out from the noise.

    That is: the share of missing cells where it has no flag, the share of cells off the center where it saw a
    constant, and the variance that clipping took from far cells, in squared divisors.
    """
    share = schedule.within(table, schedule.STEPS["strays"].most)
    counts, sigma = table.measure("strays", _queries(frame)[1], share)
    counts = counts.reshape(len(frame.center), -1)
    needed = CLEAR + np.r_[0, 0, np.arange(len(_STRAYS)) / 3]  # A farther bin would do more harm.
    gaps, woken, *far = (counts * (counts > needed * sigma) / table.n).T
    squares = _STRAYS * np.r_[_STRAYS[1:], _STRAYS[-1]]
    return np.array([gaps, woken, (squares - 1) @ far * frame.radius**2])


def _margins(table: PrivateTable, options: Options, frame: Frame, start: Start | None) -> margins.Margins:
    scale = np.where(frame.scale > 0, frame.scale, frame.divisors)
    rows_each = max(frame.bound * frame.radius**2 / math.sqrt(len(scale)), 1.0) if table.by_person else 1.0
    share, earlier = schedule.within(table, margins.SHARE), start.margins if start else None
    return margins.measure(table, frame.center, scale, share, rows_each, options.categories or (), earlier)


def _measured(table: PrivateTable, frame: Frame, rows: float, gaps: Any, far: Any, share: float) -> Moments:
    """The moments, in units of the divisors, with what clipping took given back as far as it is known.

    A long row tends to lie along the leading directions. So half of what such rows lost goes back by the eigenvalues,
    and half by their squares, as fits Gaussian rows. What `far` cells lost goes to their columns' variances.
    """
    sums, sigma = table.measure("directions", _queries(frame)[0], share)
    if table.by_person:  # Only the constant's square tells the rows' total weight.
        rows = max(sums[-1, -1], 2 * sigma) * frame.bound / frame.constant**2
    length = frame.radius / math.sqrt(1 - frame.constant**2)
    to_squares, to_means = frame.bound * length**2 / rows, frame.bound * length / frame.constant / rows
    mean = Noisy(sums[-1, :-1] * to_means, sigma * to_means / math.sqrt(2))
    matrix = Noisy(sums[:-1, :-1] * to_squares, sigma * to_squares)

    # A missing cell was 0, so the sums are right already, and only the number of rows differs.
    width, missing, rough = len(gaps), frame.missing + gaps, frame.variances
    missing[frame.missing > 0] += blend(0.0, frame.missing_noise, mean.values[width:], mean.sigma)
    present = np.clip(1 - missing, 0, 1)
    present[(missing > 0) & (present < min(3 * frame.missing_noise, 3 * mean.sigma, 0.3))] = 0.0
    filled = np.where(present > 0, present, np.inf)
    covariance, uneven = _by_pairs(frame, matrix, mean, filled)

    lost = min(frame.lost / max(np.maximum(np.diag(covariance), rough / 4) @ (rough > 0), TINY), 1)
    squared = covariance @ covariance
    covariance += lost / 2 * (covariance + squared * abs(np.trace(covariance)) / max(np.trace(squared), TINY))
    variances = np.diag(covariance) + far / filled
    np.fill_diagonal(covariance, variances)
    seen = np.where(rough > 0, rough, variances * (variances > 4 * matrix.sigma))
    capping = _BY_CAPPING * (frame.capped + frame.clipped) * table.by_person
    return Moments(
        columns=tuple(table.columns),
        count=rows,
        people=max(min(frame.steady * table.n, rows), 1.0),
        means=frame.center + mean.values[:width] / filled * frame.divisors,
        unit=frame.divisors,
        matrix=covariance,
        present=present,
        # Moments without any noise would pass for exact ones.
        noise=np.sqrt(matrix.sigma * (1 + lost) / (filled if present.any() else np.ones(width))),
        mean_noise=mean.sigma / filled,
        rough=rough,
        clipped=(frame.unseen + 2 * capping) * seen + 2 * far / filled,
        uneven=np.hypot(uneven, math.hypot(_BY_CLIPPING * lost, capping)),
        frame=frame,
    )


def _by_pairs(frame: Frame, matrix: Noisy, mean: Noisy, filled: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each covariance from the rows that have both of its cells, as pandas takes it, and each column's `uneven`.

    `filled` is the share of each column's cells that are present, or infinity for none. The blocks below have a row
    for each column, and a column for each flag. What they measure leans on a guess, as it is noisy.
    """
    width, flagged, noise = len(filled), np.flatnonzero(frame.missing), matrix.sigma / math.sqrt(2)
    shift, missing = mean.values[:width] / filled, 1 - np.nan_to_num(filled, posinf=0.0)
    variances = np.diag(matrix.values)[:width] / filled - shift**2
    covariance = matrix.values[:width, :width] / np.outer(filled, filled) - np.outer(shift, shift)
    with_flags, gaps = matrix.values[:, width:] - np.outer(mean.values, mean.values[width:]), missing[flagged]

    # Two flags' covariance tells the share of rows that have `both` cells. Gaps tend to come together.
    least = -np.outer(gaps, gaps)
    most = np.minimum.outer(gaps, gaps) + least
    both = np.outer(filled, filled[flagged])
    together = blend(most / 3, most / 2, with_flags[width:], noise).clip(least, most)
    both[flagged] = np.maximum(both[flagged] + together, both[flagged] / 5)
    # A cell's covariance with a flag tells how far its mean in those rows lies `apart` from its mean in all.
    apart = -blend(0.0, 0.15 * np.sqrt(gaps * (1 - gaps)), with_flags[:width], noise) / both
    apart[flagged, np.arange(len(gaps))] = 0.0
    across = np.zeros_like(apart)
    across[flagged] = apart[flagged].T
    pairs = matrix.values[:width, flagged] / both - (shift[:, None] + apart) * (shift[flagged] + across)
    # Those rows also vary less than all rows do, by the share of the variance that lies `between` them and the others.
    sizes = np.maximum(variances, np.maximum(matrix.sigma, frame.variances / 2))
    between = np.minimum(apart**2 / sizes[:, None] * (1 - gaps) / np.maximum(gaps, 0.02), 0.8)
    pairs /= np.sqrt(1 - between)
    pairs[flagged] /= np.sqrt(1 - between[flagged].T)

    covariance[:, flagged], covariance[flagged] = pairs, pairs.T
    np.fill_diagonal(covariance, variances)
    uneven = _BY_GAPS * missing
    uneven[flagged] += _BY_UNLIKE_GAPS * np.sqrt(between.mean(axis=0) * gaps)
    return covariance, uneven


def _about_drift(before: Moments, now: Moments, burst: np.ndarray, categories: Any) -> tuple[Finding, ...]:
    """A warning for the columns whose mean has moved, that have begun to vary, or that have a `burst` of far cells.

    It also names found labels that have lost rows to some new label, which only a fresh fit can find.
    """
    noise = np.hypot(before.mean_noise * before.unit, now.mean_noise * now.unit)
    allowed = _DRIFT * before.deviations + CLEAR * noise + frames.ROUNDING * np.abs(before.means)
    woken = (before.deviations == 0) & (now.deviations > 0)
    stale = burst | woken | (np.abs(now.means - before.means) > allowed)
    for source in (source for source, listed in categories.items() if listed is None):
        own = np.char.startswith(now.columns, f"{source}=")
        lost = (before.means - now.means)[own].sum()
        stale |= own & (lost > _NEW_LABELS + CLEAR * np.linalg.norm(noise[own]))
    text = "The rows have drifted from `start_from` in {}. Fit once without it, and start from that release."
    return about_columns("stale_start", text, now, stale & (before.present > 0) & (now.present > 0))
