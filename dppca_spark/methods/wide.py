"""Ordinary PCA of a wide table: choose columns privately, and sum the outer products of the rows' cells in them.

Rows are clipped about 0 and are not centered, so they stay sparse. Nor are the columns scaled, so the noise is the
same on every entry, and swamps those between rare columns. Such entries are shrunk towards 0.
"""

from __future__ import annotations

import math
from dataclasses import replace
from statistics import NormalDist
from typing import Any

import numpy as np

from dppca_spark.core.queries import Histogram, OuterSum, VectorSum
from dppca_spark.core.sparse_terms import CONSTANT, ChosenCells, ChosenLength, ColumnWeights, SquaresInAndOut
from dppca_spark.core.table import Noisy, PrivateTable
from dppca_spark.errors import Finding, OptionError
from dppca_spark.methods import directions, frame, kendall
from dppca_spark.methods.estimate import Estimate, Start
from dppca_spark.methods.labels import FEWEST_CLEAR, USUAL_COLUMNS, crowded
from dppca_spark.methods.moments import Moments
from dppca_spark.options import Options

_ROW_LENGTH = math.sqrt(1 - CONSTANT**2)
_SAMPLE = 50_000
"""Enough people to show the clipping norm to a few percent."""
_EMPTY_LET_THROUGH = 100
"""The threshold lets about so many empty columns pass. They cost little, and a higher one would lose real columns."""
_CLIPPED_A_SIGMA, _MOST_CLIPPED = 110, 0.15
"""Times the noise's largest eigenvalue: so many rows are clipped, up to that share. It mostly rescales sparse rows."""
_EDGES = np.exp2(np.arange(-1600, 1601) / 4)
_SHARE_RADII = 4
"""To measure what clipping took, whole rows are clipped again at so many clipping norms."""
_FAR_EDGES, _FAR_LENGTHS = np.array([4.0, 16.0, 64.0]), np.array([6.0, 24.0, 64.0])
"""In clipping norms: the bins in which rows beyond that are counted, and a length to stand for each."""
_FIRST_BLOCK, _CLEAR_SQUARED = 8, 9
"""Ranks are put in blocks that double from the first size on. An entry of three deviations is real in any block."""
_STALE = 0.7
"""The columns of a start are stale once they hold less than this part of the share that they held then."""
_WEIGHTS = VectorSum(ColumnWeights(), nonnegative=True)


def least_rows(mu: float) -> float:
    """With fewer people, the noise hides how long the rows are."""
    return 100 / mu


def steps(options: Options, rows: float, width: int, mu: float, started: bool) -> dict[str, float]:
    """The usual shares of the steps before the matrix."""
    shares = {"far rows": 0.005, "share": float(np.clip((1500 / rows / mu) ** 2, 0.005, 0.05))}
    lengths = {"radius": float(np.clip((200 / min(rows, _SAMPLE) / mu) ** 2, 0.005, 0.1))}
    # Items that are found have been weighed already.
    weights = {} if options.item_column and not options.items else {"weights": 0.1}
    return shares if started else weights | lengths | shares


def threshold(width: int) -> float:
    """In deviations of the noise: a column with a greater weight stands out."""
    return -NormalDist().inv_cdf(min(_EMPTY_LET_THROUGH / width, 0.5))


def read_first(table: PrivateTable, options: Options, start: Start | None) -> None:
    """The first pass, which needs no noisy value. With `start_from` it is the only one."""
    if options.bars_choice:
        raise OptionError(f"This fit has to choose its columns, but {options.bars_choice}.")
    if options.k > (most := options.max_columns or USUAL_COLUMNS):
        raise OptionError(f"`k` is above {most:,}, the most columns that are chosen. Raise `max_columns`.")
    if start:
        table.prefetch(_last_queries(*_reused(table, options, start)))
    elif not table.unlisted:
        table.prefetch([_WEIGHTS])


def estimate(table: PrivateTable, options: Options, start: Start | None, keep: float) -> Estimate:
    """Spend all of the table's budget but the share to `keep`."""
    planned = steps(options, table.n, len(table.columns), table.mu, bool(start))
    shares, weights = {name: share * table.left for name, share in planned.items()}, None
    if start:
        chosen, radius = _reused(table, options, start)
    else:
        weights = table.measure("weights", _WEIGHTS, shares["weights"]) if "weights" in shares else None
        chosen = _heaviest(weights, options) if weights else np.arange(len(table.columns))
        radius = _radius(table, chosen, shares["radius"], kendall.for_matrix(table, keep))
    of_lengths, of_squares, of_cells = queries = _last_queries(chosen, radius)
    table.prefetch(queries)
    lengths = table.measure("far rows", of_lengths, shares["far rows"])
    squares = table.measure("share", of_squares, shares["share"])
    sums = table.measure("directions", of_cells, kendall.for_matrix(table, keep))
    rows = max(float(lengths.values.sum()), lengths.sigma) if table.cells.skips else table.n
    moments, restored = _moments([table.columns[place] for place in chosen], sums, squares, rows, radius)
    # The other columns are too rare to have a mean.
    variance = max(float(np.trace(moments.matrix)), float(moments.noise[0]) ** 2)
    in_means = float(((moments.means / radius) ** 2 - moments.mean_noise**2).sum().clip(0))
    inside = max(squares.values[0], squares.sigma) * variance / (variance + in_means)
    share = float(inside / (inside + max(squares.values[1], 0.0)))
    found = principal(moments, options.k, share)
    findings = _about_choice(weights, len(chosen), share, in_means / (variance + in_means), options.k)
    if start and (restored > 2 or share < _STALE * start.diagnostics.get("variance_share", 0)):
        findings += [kendall.drifted("the rows no longer fit the chosen columns or the clipping norm")]
    far = np.where(lengths.values > 4 * lengths.sigma, lengths.values, 0.0)[1:]
    lost = far @ (_FAR_LENGTHS**2 - _SHARE_RADII**2) / rows * radius**2
    if restored > 2 or lost > found.eigenvalues[found.directions.shape[1] - 1] / 2:
        text = "Clipping a few very long rows cut off much of the variance, and may have lost a direction."
        findings += [Finding("rare_variance", f"{text} Take the logarithms of skewed values first.")]
    usable = {"usable_rows": min(rows, table.n)} if table.cells.skips else {}
    return kendall.noted(replace(found, chosen=chosen), findings, clipping={"radius": radius}, **usable)


def principal(moments: Moments, k: int | float, chosen_share: float) -> Estimate:
    """The PCA of the chosen columns, which hold this share of the table's variance. It is free post-processing.

    The errors go by the noise before shrinking, and allow for clipping and for the columns that were left out. Those
    are taken to load as the lighter half of the chosen ones do, up to twice that half's variance.
    """
    noise = moments.noise * moments.unit
    matrix = _shrunk(moments.matrix * np.outer(moments.unit, moments.unit), noise)
    values, vectors = directions.decompose(matrix)
    variances = without_negatives(values, max(values.sum(), noise.max() ** 2))
    shares = kendall.proportions(variances) * chosen_share
    k = directions.how_many(k, shares)
    found = Estimate("classical", moments.columns, matrix, values, vectors[:, :k].copy(), shares)
    found = replace(found, center=moments.means, scree=variances[:k], moments=moments)
    stated = {"measured_shares": len(values), "noise": (noise**2 @ vectors**2).tolist()}
    found = kendall.noted(found, variance_share=chosen_share, **stated)
    lighter = np.argsort(np.diag(matrix))[: (len(values) + 1) // 2]
    left_out = (1 / chosen_share - 1) / max(kendall.proportions(np.diag(matrix))[lighter].sum(), 1e-9)
    missed = min(left_out, 2) * (found.directions[lighter] ** 2).sum(axis=0)
    # Long rows have more of everything, so what clipping took lies along the mean.
    lost = moments.clipped.sum() / np.maximum(np.diag(moments.matrix), moments.noise**2).sum()
    drawn = kendall.draws(matrix + 3 * lost * np.outer(moments.means, moments.means), noise)
    return kendall.with_errors(found, vectors, drawn, missed)


def without_negatives(values: np.ndarray, total: float) -> np.ndarray:
    """The nearest values that are not negative and add up to the total: less one constant, and cut at 0."""
    ordered = np.sort(values, axis=None)[::-1]
    return np.maximum(values - ((np.cumsum(ordered) - total) / np.arange(1, values.size + 1)).max(), 0.0)


def _reused(table: PrivateTable, options: Options, start: Start) -> tuple[np.ndarray, float]:
    places = frame.by_name(table.columns, start.columns)
    if "clipping" not in start.diagnostics or (places < 0).all():
        raise OptionError("`start_from` did not choose among these columns. Start from a release that did.")
    if (options.max_columns or len(places)) < len(places):
        raise OptionError(f"All {len(places):,} columns of `start_from` are reused. Drop `max_columns`.")
    return np.sort(places[places >= 0]), start.diagnostics["clipping"]["radius"]


def _heaviest(weights: Noisy, options: Options) -> np.ndarray:
    """The places of the columns that stand out, and of enough that the directions are more than single columns."""
    standing_out = int((weights.values > threshold(len(weights.values)) * weights.sigma).sum())
    count = min(max(standing_out, 2 * int(options.k) + 20), options.max_columns or USUAL_COLUMNS)
    return np.sort(np.argsort(-weights.values, kind="stable")[:count])


def _radius(table: PrivateTable, chosen: np.ndarray, share: float, for_matrix: float) -> float:
    """The length that as many rows exceed as is worth the noise that it saves."""
    rate = table.draw_sample(_SAMPLE)
    counts, sigma = table.measure("radius", Histogram(ChosenLength(chosen, _EDGES), "sample"), share)
    counts = counts[1:]  # Rows without a chosen cell have no length.
    # A whole octave stands out sooner than one of its bins does.
    octaves = np.convolve(counts, np.ones(5), "same") / math.sqrt(5)
    real = np.maximum(counts, octaves) > 5 * sigma
    if not real.any():
        everyday = np.abs(np.log2(_EDGES)) < 10
        return float(_EDGES[np.where(everyday, octaves, -np.inf).argmax()])
    beyond = np.cumsum((np.maximum(counts, 0) * real)[::-1])[::-1]
    wanted = _CLIPPED_A_SIGMA * math.sqrt(2 * len(chosen)) * table.sigma(OuterSum, for_matrix) * rate
    edges = np.flatnonzero(real | np.roll(real, 1))[::-1]
    return float(np.interp(min(wanted, _MOST_CLIPPED * beyond[0]), beyond[edges], _EDGES[edges]))


def _last_queries(chosen: np.ndarray, radius: float) -> tuple[Histogram, VectorSum, OuterSum]:
    lengths = Histogram(ChosenLength(chosen, _FAR_EDGES * radius))
    squares = VectorSum(SquaresInAndOut(chosen, _SHARE_RADII * radius), nonnegative=True)
    return lengths, squares, OuterSum(ChosenCells(chosen, radius))


def _moments(columns: Any, sums: Noisy, squares: Noisy, rows: float, radius: float) -> tuple[Moments, float]:
    """The moments, and the factor that gave back what clipping took, as if from all rows alike."""
    (matrix, sigma), ones = sums, np.ones(len(columns))
    trace = (np.trace(matrix[:-1, :-1]) + 2 * sigma * math.sqrt(len(columns))) / _ROW_LENGTH**2
    restored = max((squares.values[0] - 2 * squares.sigma) * _SHARE_RADII**2 / max(trace, sigma), 1.0)
    to_second = restored / _ROW_LENGTH**2 / rows
    to_mean = math.sqrt(restored) / (_ROW_LENGTH * CONSTANT * rows)
    means = matrix[-1, :-1] * to_mean
    covariance = matrix[:-1, :-1] * to_second - np.outer(means, means)
    noise, mean_noise = math.sqrt(sigma * to_second) * ones, sigma * to_mean / math.sqrt(2) * ones
    rough = np.maximum(np.diag(covariance), noise**2)
    errors = {"noise": noise, "mean_noise": mean_noise, "rough": rough, "clipped": rough * (1 - 1 / restored)}
    return Moments.of(columns, rows, means * radius, covariance, unit=radius * ones, **errors), restored


def _shrunk(matrix: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """The matrix with each entry off the diagonal moved towards 0, by the part of it that is probably noise.

    Rare columns seldom occur together, so between them nearly all is noise. That part is estimated for each two
    blocks of columns, ranked by variance, from how far their entries' mean square exceeds the noise's.
    """
    ranks = np.argsort(np.argsort(-np.diag(matrix), kind="stable"))
    blocks = np.log2(np.maximum(ranks, _FIRST_BLOCK) / _FIRST_BLOCK).astype(int)
    members, sizes = np.eye(blocks.max() + 1)[blocks], np.bincount(blocks)
    squares = 2 * (matrix / noise / noise[:, None]) ** 2
    np.fill_diagonal(squares, 0.0)
    sums = members.T @ np.minimum(squares, _CLEAR_SQUARED) @ members
    usual = np.maximum(sums / np.maximum(np.outer(sizes, sizes) - np.diag(sizes), 1), 1)
    kept = 1 - 1 / np.maximum(usual[np.ix_(blocks, blocks)], squares / _CLEAR_SQUARED)
    np.fill_diagonal(kept, 1.0)
    return matrix * kept


def _about_choice(weights: Noisy | None, width: int, share: float, means: float, k: float) -> list[Finding]:
    """Whether the chosen columns can be expected to give the table's PCA. The limits come from made-up tables.

    `means` is the part of their second moment that lies in their means.
    """
    cause = f"They hold about {share:.0%} of its variance. Ask for a smaller `k`." if share < k < 1 else None
    if weights and width < len(weights.values):
        values, sigma = weights
        clear = values[values > (math.sqrt(2 * math.log(len(values))) + 1.4) * sigma]
        if means > 2 / 3:
            cause = "They were chosen for their means. Subtract a public typical value from each dense one."
        elif not len(clear) or (len(clear) < min(FEWEST_CLEAR, width / 2) and share < 0.9):
            cause = "Few stand out from the noise. Group rare columns by a public rule, or raise `epsilon`."
        elif crowded(clear, width):
            cause = "Many others weigh about as much. Group them by a public rule, or raise `max_columns`."
    text = f"The chosen columns may not give the whole table's PCA. {cause}"
    return [Finding("weak_columns", text)] if cause else []
