"""Choosing columns privately: among labels and items that nobody listed, and among those of a wide table.

A wide table's PCA sums the outer products of the rows' cells in the chosen columns. Rows are clipped about 0 and are
not centered, so they stay sparse. Nor are the columns scaled, so the noise is the same on every entry, and swamps
those between rare columns. Such entries are shrunk towards 0.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import ndtri

from dppca_spark.core import more_terms as terms
from dppca_spark.core.queries import Histogram, OuterSum, VectorSum
from dppca_spark.core.table import Noisy, PrivateTable
from dppca_spark.errors import Finding, NotReady, OptionError, quoted
from dppca_spark.methods import directions, frame, kendall
from dppca_spark.methods.estimate import Estimate, Start
from dppca_spark.methods.moments import Moments
from dppca_spark.options import MAX_WIDTH, Options

MOST_LABELS, USUAL_COLUMNS = 100, 1024
"""Of one column, and of a wide table. Each further column adds noise to all, and a release grows as their square."""
SURE_SIGMAS = 9  # A label's total of so many deviations of the noise passes the threshold 49 times in 50.
_RAREST_LABEL, _RAREST_ITEM = 1 / 100, 1 / 1000 / math.sqrt(25)
"""The weight a person that should be found: a label of one in 100, or an item of one in 1,000, who each have 25."""
_NEEDS = {"labels": (SURE_SIGMAS, 0.02, 0.15), "share": (1500, 0.005, 0.05), "radius": (200, 0.005, 0.1)}
"""For each step: the weight that it needs, in deviations of its noise, and its least and most share of mu²."""
_FOR_WEIGHTS, _FOR_FAR_ROWS = 0.1, 0.005
_LEAST_SIGNAL, _SAMPLE = 100, 50_000
"""With fewer people times mu the noise hides the rows' lengths. A sample of that size shows them to a few percent."""
_EMPTY_LET_THROUGH = 100
"""The threshold lets about so many empty columns pass. They cost little, and a higher one would lose real columns."""
_FEWEST_CLEAR, _LEAST_HELD, _NEARLY_ALL, _MOSTLY_MEANS = 20, 0.92, 0.9, 2 / 3
"""The limits of `_about_choice` and `_crowded`. Beyond them, made-up tables lost much of their variance."""
_BEYOND_NOISE = 1.4  # A clear weight lies so many deviations above the largest that noise is likely to give.
_CLIPPED_A_SIGMA, _MOST_CLIPPED = 110, 0.15
"""Times the noise's largest eigenvalue: so many rows are clipped, up to that share. It mostly rescales sparse rows."""
_EDGES, _OCTAVE, _EVERYDAY = np.exp2(np.arange(-1600, 1601) / 4), np.ones(5), 10
"""The edges for the rows' lengths, the bins that span an octave, and the octaves either side of 1 that are usual."""
_SHARE_RADII = 4  # To measure what clipping took, whole rows are clipped again at so many clipping norms.
_FAR_EDGES, _FAR_LENGTHS = np.array([4.0, 16.0, 64.0]), np.array([6.0, 24.0, 64.0])
"""In clipping norms: the bins in which rows beyond that are counted, and a length to stand for each."""
_ALONG_MEAN = 3
"""Long rows have more of everything, so what clipping took lies along the mean, about so strongly."""
_FIRST_BLOCK = 8  # `_shrunk` puts ranks in blocks that double from this size on.
_STALE = 0.7
"""The columns of a start are stale once they hold less than this part of the share that they held."""
_WEIGHTS = VectorSum(terms.ColumnWeights(), nonnegative=True)


def _share(name: str, signal: float) -> float:
    needed, least, most = _NEEDS[name]
    return float(np.clip((needed / signal) ** 2, least, most))


# Labels and items. The core finds those that enough people have, and this picks among them.


def share_for_labels(rows: float, mu: float, columns: int, items: bool) -> float:
    return _share("labels", rows * mu * (_RAREST_ITEM if items else _RAREST_LABEL / math.sqrt(columns)))


def find_labels(table: PrivateTable, options: Options) -> tuple[dict[str, Any], list[Finding]]:
    """Give the table a column for each of the commonest labels. Returns the release's diagnostics and warnings.

    For items, that chooses the columns too. The other items are never read, so all shares are of those found.
    """
    items, sources = options.item_column is not None, list(table.unlisted)
    found = table.find_labels(share_for_labels(table.n, table.mu, len(sources), items) * table.left)
    most = min(MOST_LABELS, (MAX_WIDTH - len(table.columns)) // len(sources))
    if items and table.wide:
        most = options.max_columns or USUAL_COLUMNS
    spread = math.sqrt(len(sources))  # A row adds 1 / sqrt(m) to each of its m labels.
    fewest, used, others, findings = found.threshold * spread, {}, {}, []
    for source, weights in found.weights.items():
        used[source] = sorted(sorted(weights, key=weights.__getitem__, reverse=True)[:most])
        others[source] = max(1 - sum(weights[label] for label in used[source]) * spread / table.n, 0.0)
        totals = np.array(list(weights.values()))
        # A few items that reach down to the threshold are likely to have many below it.
        faint = 0 < len(totals) < _FEWEST_CLEAR and totals.min() < 2 * fewest
        if not weights:
            findings.append(_none_found(source, fewest, items))
        elif items and (_crowded(totals, most) or faint):
            text = "Many items that were left out may matter as much. Group the items by a public rule."
            findings.append(Finding("weak_columns", text))
    table.use_labels(used)
    if not table.columns:
        raise NotReady(f"{findings[0].text} Nothing was released, but the search for them was paid for.")
    # How many labels a person has is not known, so their totals give no share.
    return {"label_threshold": fewest} | ({} if options.privacy_unit else {"other_labels": others}), findings


def _none_found(source: str, fewest: float, items: bool) -> Finding:
    kind, option = ("item", "items") if items else ("label", "categories")
    cause = f"No {kind} of {quoted([source])} was found: each needs about {fewest:,.0f} people or more."
    advice = f"Leave out IDs and free text. Group other {kind}s by a public rule, or list them in `{option}`."
    return Finding("unseen_label", f"{cause} {advice}", (source,))


def _crowded(weights: np.ndarray, chosen: int) -> bool:
    """Whether many columns that are left out weigh about as much as those chosen. In cubes, light ones count little."""
    cubes = np.sort(weights)[::-1] ** 3
    return len(cubes) > chosen and cubes[: chosen // 2 + 1].sum() < _LEAST_HELD * cubes.sum()


# Wide tables.


def least_rows(mu: float) -> float:
    return _LEAST_SIGNAL / mu


def steps(options: Options, rows: float, width: int, mu: float, started: bool) -> dict[str, float]:
    """The usual shares of the steps before the matrix. Items that are found have been weighed already."""
    shares = {} if started or (options.item_column and not options.items) else {"weights": _FOR_WEIGHTS}
    shares |= {} if started else {"radius": _share("radius", min(rows, _SAMPLE) * mu)}
    return shares | {"far rows": _FOR_FAR_ROWS, "share": _share("share", rows * mu)}


def threshold(width: int) -> float:
    """In deviations of the noise: a column with a greater weight stands out."""
    return -float(ndtri(min(_EMPTY_LET_THROUGH / width, 0.5)))


def read_first(table: PrivateTable, options: Options, start: Start | None) -> None:
    """The first pass, which needs no noisy value. With `start_from` it is the only one."""
    if options.bars_choice:
        raise OptionError(f"This fit has to choose its columns, but {options.bars_choice}.")
    if options.k > (most := options.max_columns or USUAL_COLUMNS):
        raise OptionError(f"`k` is above {most:,}, the most columns that are chosen. Raise `max_columns`.")
    if start or not table.unlisted:
        table.prefetch(_last_queries(*_reused(table, options, start)) if start else [_WEIGHTS])


def estimate(table: PrivateTable, options: Options, start: Start | None, keep: float) -> Estimate:
    """Spend all of the table's budget but the share to `keep`."""
    planned = steps(options, table.n, len(table.columns), table.mu, bool(start))
    shares = {name: share * table.left for name, share in planned.items()}
    weights = table.measure("weights", _WEIGHTS, shares["weights"]) if "weights" in shares else None
    if start:
        chosen, radius = _reused(table, options, start)
    else:
        chosen = _heaviest(weights, options) if weights else np.arange(len(table.columns))
        radius = _radius(table, chosen, shares["radius"], kendall.for_matrix(table, keep))
    of_lengths, of_squares, of_cells = queries = _last_queries(chosen, radius)
    table.prefetch(queries)
    lengths = table.measure("far rows", of_lengths, shares["far rows"])
    squares = table.measure("share", of_squares, shares["share"])
    sums = table.measure("directions", of_cells, kendall.for_matrix(table, keep))
    rows = max(float(lengths.values.sum()), lengths.sigma) if table.cells.skips else table.n
    moments, restored = _moments([table.columns[place] for place in chosen], sums, squares, rows, radius)

    # The squares of the chosen columns hold their means too. The other columns are too rare to have one.
    variance = max(float(np.trace(moments.matrix)), float(moments.noise[0]) ** 2)
    in_means = float(((moments.means / radius) ** 2 - moments.mean_noise**2).sum().clip(0))
    varying = variance / (variance + in_means)
    inside = max(squares.values[0], squares.sigma) * varying
    share = float(inside / (inside + max(squares.values[1], 0.0)))
    found = principal(moments, options.k, share)

    findings = _about_choice(weights, len(chosen), share, 1 - varying, options.k)
    halved = restored > 2  # Clipping took over half of the variance.
    if start and (halved or share < _STALE * start.diagnostics.get("variance_share", 0)):
        findings.append(kendall.drifted("the rows no longer fit the chosen columns or the clipping norm"))
    far = np.where(lengths.values > kendall.CLEAR * lengths.sigma, lengths.values, 0.0)[1:]
    lost = far @ (_FAR_LENGTHS**2 - _SHARE_RADII**2) / rows * radius**2
    if halved or lost > found.eigenvalues[found.directions.shape[1] - 1] / 2:
        text = "Clipping a few very long rows cut off much of the variance, and may have lost a direction."
        findings.append(Finding("rare_variance", f"{text} Take the logarithms of skewed values first."))
    usable = {"usable_rows": min(rows, table.n)} if table.cells.skips else {}
    return kendall.noted(replace(found, chosen=chosen), findings, clipping={"radius": radius}, **usable)


def principal(moments: Moments, k: int | float, chosen_share: float) -> Estimate:
    """The PCA of the chosen columns, which hold this share of the variance of all that were read. It is free.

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
    found = kendall.noted(found, variance_share=chosen_share, measured_shares=len(values))
    lighter = np.argsort(np.diag(matrix))[: (len(values) + 1) // 2]
    left_out = (1 / chosen_share - 1) / max(kendall.proportions(np.diag(matrix))[lighter].sum(), frame.TINY)
    missed = min(left_out, 2) * (found.directions[lighter] ** 2).sum(axis=0)
    lost = moments.clipped.sum() / np.maximum(np.diag(moments.matrix), moments.noise**2).sum()
    drawn = kendall.draws(matrix + _ALONG_MEAN * lost * np.outer(moments.means, moments.means), noise)
    return kendall.with_errors(found, vectors, noise, drawn, missed)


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
    count = min(max(standing_out, 2 * int(options.k) + _FEWEST_CLEAR), options.max_columns or USUAL_COLUMNS)
    return np.sort(np.argsort(-weights.values, kind="stable")[:count])


def _radius(table: PrivateTable, chosen: np.ndarray, share: float, for_matrix: float) -> float:
    """The length that as many rows exceed as is worth the noise that it saves."""
    rate = table.draw_sample(_SAMPLE)
    counts, sigma = table.measure("radius", Histogram(terms.ChosenLength(_EDGES, chosen), "sample"), share)
    counts = counts[1:]  # Rows without a chosen cell have no length.
    # A whole octave stands out sooner than one of its bins does.
    octaves = np.convolve(counts, _OCTAVE, "same") / math.sqrt(len(_OCTAVE))
    if not (real := np.maximum(counts, octaves) > kendall.SURE * sigma).any():
        return float(_EDGES[np.where(np.abs(np.log2(_EDGES)) < _EVERYDAY, octaves, -np.inf).argmax()])
    beyond = np.cumsum((np.maximum(counts, 0) * real)[::-1])[::-1]
    wanted = _CLIPPED_A_SIGMA * math.sqrt(2 * len(chosen)) * table.sigma(OuterSum, for_matrix) * rate
    edges = np.flatnonzero(real | np.roll(real, 1))[::-1]
    return float(np.interp(min(wanted, _MOST_CLIPPED * beyond[0]), beyond[edges], _EDGES[edges]))


def _last_queries(chosen: np.ndarray, radius: float) -> tuple[Histogram, VectorSum, OuterSum]:
    lengths = Histogram(terms.ChosenLength(_FAR_EDGES * radius, chosen))
    squares = VectorSum(terms.SquaresInAndOut(chosen, _SHARE_RADII * radius), nonnegative=True)
    return lengths, squares, OuterSum(terms.ChosenCells(chosen, radius))


def _moments(columns: Any, sums: Noisy, squares: Noisy, rows: float, radius: float) -> tuple[Moments, float]:
    """The moments, and the factor that gave back what clipping took, as if from all rows alike.

    That factor is taken two deviations of its noise too low, so that noise alone gives nothing back.
    """
    (matrix, sigma), ones = sums, np.ones(len(columns))
    trace = (np.trace(matrix[:-1, :-1]) + 2 * sigma * math.sqrt(len(columns))) / terms.ROW_LENGTH**2
    restored = max((squares.values[0] - 2 * squares.sigma) * _SHARE_RADII**2 / max(trace, sigma), 1.0)
    to_second = restored / terms.ROW_LENGTH**2 / rows
    to_mean = math.sqrt(restored) / (terms.ROW_LENGTH * terms.CONSTANT * rows)
    means = matrix[-1, :-1] * to_mean
    covariance = matrix[:-1, :-1] * to_second - np.outer(means, means)
    noise, mean_noise = math.sqrt(sigma * to_second) * ones, sigma * to_mean / math.sqrt(2) * ones
    rough = np.maximum(np.diag(covariance), noise**2)
    errors = {"noise": noise, "mean_noise": mean_noise, "rough": rough, "clipped": rough * (1 - 1 / restored)}
    return Moments.of(columns, rows, means * radius, covariance, unit=radius * ones, **errors), restored


def _shrunk(matrix: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """The matrix with each entry off the diagonal moved towards 0, by the part of it that is probably noise.

    Rare columns seldom occur together, so between them nearly all is noise. That part is estimated for each two
    blocks of columns, ranked by variance, from how far their entries' mean square exceeds the noise's. An entry that
    stands out by itself is real in any block.
    """
    ranks = np.argsort(np.argsort(-np.diag(matrix), kind="stable"))
    blocks = np.log2(np.maximum(ranks, _FIRST_BLOCK) / _FIRST_BLOCK).astype(int)
    members, sizes = np.eye(blocks.max() + 1)[blocks], np.bincount(blocks)
    squares = 2 * (matrix / noise / noise[:, None]) ** 2
    np.fill_diagonal(squares, 0.0)
    sums = members.T @ np.minimum(squares, kendall.LIKELY**2) @ members
    usual = np.maximum(sums / np.maximum(np.outer(sizes, sizes) - np.diag(sizes), 1), 1)
    kept = 1 - 1 / np.maximum(usual[np.ix_(blocks, blocks)], squares / kendall.LIKELY**2)
    np.fill_diagonal(kept, 1.0)
    return matrix * kept


def _about_choice(weights: Noisy | None, width: int, share: float, means: float, k: float) -> list[Finding]:
    """Whether the chosen columns can be expected to give the table's PCA.

    `means` is the part of their second moment that lies in their means.
    """
    cause = f"They hold about {share:.0%} of its variance. Ask for a smaller `k`." if share < k < 1 else None
    if weights and width < len(weights.values):
        values, sigma = weights
        clear = values[values > (math.sqrt(2 * math.log(len(values))) + _BEYOND_NOISE) * sigma]
        if means > _MOSTLY_MEANS:
            cause = "They were chosen for their means. Subtract a public typical value from each dense one."
        elif not len(clear) or (len(clear) < min(_FEWEST_CLEAR, width / 2) and share < _NEARLY_ALL):
            cause = "Few stand out from the noise. Group rare columns by a public rule, or raise `epsilon`."
        elif _crowded(clear, width):
            cause = "Many others weigh about as much. Group them by a public rule, or raise `max_columns`."
    text = f"The chosen columns may not give the whole table's PCA. {cause}"
    return [Finding("weak_columns", text)] if cause else []
