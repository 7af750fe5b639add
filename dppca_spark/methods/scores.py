"""What comes after the directions: the variances of the scores, their histogram, and points drawn from it."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from dppca_spark.core.batch import Ellipsoid
from dppca_spark.core.more_terms import ScoreCell, Scores, ScoreSizes, ScoreSquares
from dppca_spark.core.queries import Histogram, VectorSum
from dppca_spark.core.table import PrivateTable
from dppca_spark.errors import OptionError, quoted, whole_number
from dppca_spark.methods import directions, frame, kendall, wide
from dppca_spark.methods.estimate import Estimate
from dppca_spark.options import MAX_CELLS, Options

_WEIGHTS = {"scale": 0.4, "directions": 0.3, "center": 0.1, "scree": 0.1, "histogram": 0.1}
"""For the parts that the option `shares` does not name."""
_SIZES = np.exp2(np.arange(-330.0, 331))  # The edges for the scores' sizes.
_ROOM = 1.2
"""A clipping bound lies so far above the last full bin, or an octave if the next one has rows too."""
_FEWEST_BINS, _MOST_BINS = 4, 100  # Fewer show no shape, and more are too small to see on a page.
_BINS_A_ROOT = 1.5  # Times the signal's cube root, the bins at which coarseness and noise harm about equally.
_FRAME = 3  # Deviations either side of the center, which hold nearly all of a Gaussian score.


def steps(options: Options) -> dict[str, float]:
    """The shares of the steps after the matrix. A covariance has its scree already."""
    parts = ["scree"] if (options.scree or options.histogram) and options.estimator != "classical" else []
    parts += ["histogram"] if options.histogram else []
    weights = _WEIGHTS | (options.shares or {})
    others = weights["directions"] + weights["center"] + weights["scale"] * options.standardize
    total = others + sum(weights[part] for part in parts) if options.shares else 1.0
    return {part: weights[part] / total for part in parts}


def share(options: Options) -> float:
    """What an estimator has to leave of the budget for `add`."""
    return sum(steps(options).values())


def add(table: PrivateTable, options: Options, found: Estimate) -> Estimate:
    """The estimate with the scree and the histogram that were asked for. It spends what is left."""
    if for_scree := steps(options).get("scree"):
        found = with_scree(found, _variances(table, found, for_scree / share(options)))
    if not options.histogram or len(found.columns) < 2:
        return found
    found = with_two_directions(found)
    cells = grid(found, options, table.n / table.sigma(Histogram, table.left), len(table.columns))
    bound = 1.0
    if table.by_person:  # Up to twice the usual number of rows count in full.
        usual = found.moments.count / table.n if found.moments else found.diagnostics["clipping"]["bound"]
        bound = max(2 * usual, 1.0)
    counts, sigma = table.measure("histogram", Histogram(cells, bound=bound), table.left)
    total, doubt = float(counts.sum()), sigma * math.sqrt(len(counts))
    if table.by_person:  # The people's weights are scaled to add up to their number.
        factor = table.n / max(total, doubt)
        counts, sigma, total = counts * factor, sigma * factor, table.n
    # Where the total is clearly lower, rows fell in no cell, and filling that gap would invent points.
    total = max(total, 1.0) if total < table.n - kendall.CLEAR * doubt else round(table.n)
    tidy = wide.without_negatives(counts, total) * (1 if options.groups else round(table.n) / total)
    # Tidying inflates a small group, so each group's plain total is kept too.
    names = options.groups or [""]
    totals = dict(zip(names, counts.reshape(len(names), -1).sum(axis=1).tolist(), strict=True))
    return replace(found, histogram=described(cells, tidy, options) | {"sigma": sigma, "totals": totals})


def _scores(found: Estimate, width: int, k: int | None = None) -> Scores:
    """The scores of the table's rows. A column that was not chosen has no weight."""
    places = np.arange(width) if found.chosen is None else found.chosen
    chosen = found.directions[:, :k]
    center, divisors, loadings = np.zeros(width), np.ones(width), np.zeros((width, chosen.shape[1]))
    center[places], loadings[places] = found.center, chosen
    divisors[places] = 1.0 if found.scale is None else kendall.divisors(found.scale)
    return Scores(Ellipsoid(center, divisors), loadings)


def _variances(table: PrivateTable, found: Estimate, part: float) -> np.ndarray:
    """Of each score, and last of what they miss: a histogram finds a clipping bound for each, and then the squares."""
    people, slots = frame.Sampled(table).people, found.directions.shape[1] + 1
    each, scores = table.left * part / 2, _scores(found, len(table.columns))
    counts, sigma = table.measure("scree sizes", Histogram(ScoreSizes(_SIZES, scores), "sample"), each)
    bounds = np.ones(slots)
    for slot, row in enumerate(counts.reshape(slots, -1)[:, :-1]):
        clear = np.flatnonzero(row > max(kendall.SURE * sigma, kendall.RARE * people / math.sqrt(slots)))
        top = clear[-1] if len(clear) else np.convolve(row, [1, 2, 2, 1], "same").argmax()
        bounds[slot] = _SIZES[top] * (2 if row[top + 1 : top + 2].sum() > sigma else _ROOM)
    squares = VectorSum(ScoreSquares(scores, bounds), "sample", nonnegative=True)
    sums, sigma = table.measure("scree", squares, min(each, table.left))
    return np.maximum(sums, sigma) / people * bounds**2


def with_scree(found: Estimate, variances: np.ndarray) -> Estimate:
    """With the measured variance of each score, and last of the rest, which is divided as for elliptical data."""
    k = len(variances) - 1
    later = variances[k] * kendall.variance_shares(found.eigenvalues[k:]) if k < len(found.columns) else []
    shares = kendall.proportions(np.r_[variances[:k], later])
    return kendall.noted(replace(found, scree=variances[:k], variance_shares=shares), measured_shares=k)


def with_two_directions(found: Estimate) -> Estimate:
    """A histogram needs two, even where one explains the share that `k` asked for."""
    if found.directions.shape[1] > 1:
        return found
    assert found.moments and found.variance_shares is not None
    if found.chosen is None:
        two = directions.principal(found.moments, 2, False, found.scale)
    else:
        two = wide.principal(found.moments, 2, found.diagnostics["variance_share"])
    found = replace(found, directions=two.directions, angle_errors=two.angle_errors, scree=two.scree)
    return kendall.noted(found, span_errors=two.diagnostics.get("span_errors"))


def grid(found: Estimate, options: Options, signal: float, width: int) -> ScoreCell:
    """The histogram's cells. An axis has more as the `signal` grows: the rows over the noise on a count."""
    assert found.scree is not None
    grids, spreads = len(options.groups or [""]), np.sqrt(found.scree[:2])
    most = min(_MOST_BINS, math.isqrt(MAX_CELLS // grids))
    bins = options.bins or int(np.clip(round(_BINS_A_ROOT * signal ** (1 / 3)), _FEWEST_BINS, most))
    spreads = np.where(spreads > 0, spreads, spreads.max() or 1.0)
    edges = np.outer(spreads, np.linspace(-_FRAME, _FRAME, bins + 1))
    return ScoreCell(_scores(found, width, 2), edges, grids * bins**2, bool(options.groups))


def described(cells: ScoreCell, counts: np.ndarray, options: Options) -> dict[str, Any]:
    """The histogram as a release holds it."""
    (x_edges, y_edges), side = cells.edges.tolist(), cells.edges.shape[1] - 1
    counts = counts.reshape(-1, side, side)
    groups = {"groups": dict(zip(options.groups, counts.tolist(), strict=True))} if options.groups else {}
    return {"x_edges": x_edges, "y_edges": y_edges, "counts": counts.sum(axis=0).tolist()} | groups


def draw_points(histogram: Mapping[str, Any], n: int, group: Any, seed: int | None) -> np.ndarray:
    """n points that fall in a cell as often as its count says, and evenly within it."""
    random = np.random.default_rng(None if seed is None else whole_number("seed", seed))
    groups = histogram.get("groups", {})
    if group is not None and str(group) not in groups:
        raise OptionError(f"The histogram has no such `group`, only: {quoted(list(groups)) or 'none'}.")
    counts = np.array(histogram["counts"] if group is None else groups[str(group)], dtype=float)
    if not counts.any():
        raise OptionError("These counts are all zero, so there is nothing to draw from.")
    drawn = random.choice(counts.size, whole_number("n", n), p=counts.ravel() / counts.sum())
    i, j = np.unravel_index(drawn, counts.shape)
    xs, ys = np.array(histogram["x_edges"]), np.array(histogram["y_edges"])
    return np.column_stack([random.uniform(xs[i], xs[i + 1]), random.uniform(ys[j], ys[j + 1])])
