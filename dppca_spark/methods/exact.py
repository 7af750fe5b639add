"""The methods that are not private: the sample covariance, and Kendall's matrix without noise."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from dppca_spark.core.fold import Output
from dppca_spark.core.pairs import pair_factor, pair_sum
from dppca_spark.core.passes import Passes
from dppca_spark.core.people import People
from dppca_spark.core.queries import Histogram, PairSum
from dppca_spark.core.sums import Summation
from dppca_spark.errors import InputError, OptionError, quoted
from dppca_spark.methods import directions, frame, kendall, scores
from dppca_spark.methods.estimate import Estimate
from dppca_spark.methods.moments import Moments
from dppca_spark.options import Options

_LARGEST_SPREAD = 1e150  # The square of a larger deviation nears the end of the floats.


def exact(passes: Passes, options: Options) -> Estimate:
    """The exact PCA that `options.method` names."""
    columns = passes.cells.columns
    if options.k > len(columns):
        raise OptionError(f"`k` is {options.k}, but the number of columns is {len(columns)}. Lower `k`.")
    if options.histogram and len(columns) < 2:
        raise OptionError("The `histogram` is of two scores, so it needs two columns.")
    kendall.check_pairs(options, passes.people if options.method == "kendall" else 0)
    origin, unit = _means(passes)
    scale = frame.public_scale(options, columns)
    if options.method == "covariance":
        moments = _moments(passes, origin, unit, options.standardize)
        found = directions.principal(moments, options.k, options.standardize, scale)
    else:
        found = _kendall(passes, options, origin, unit, scale)
    if not options.histogram:
        return found
    found = scores.with_two_directions(found)
    cells = scores.grid(found, options, passes.people, len(columns))
    summation = Summation([Histogram(cells)], len(columns), wide=False)

    def count(people: Iterator[People], _: np.random.Generator) -> Output:
        return ({"sums": summation.parts(some)} for some in people)

    (counts,) = summation.finished(passes.fold(count, groups=cells.uses_groups)["sums"])
    return replace(found, histogram=scores.described(cells, counts, options))


def _kendall(passes: Passes, options: Options, means: Any, unit: Any, scale: np.ndarray) -> Estimate:
    """A missing cell takes its column's mean."""
    n, sign, scree = passes.people, options.spatial_sign, options.scree or options.histogram
    moments = _moments(passes, means, unit, False) if options.standardize or scree else None
    scale = np.where(np.isnan(scale), moments.deviations if moments and options.standardize else 1.0, scale)
    design, divisors = kendall.pair_design(options, n, len(means)), kendall.divisors(scale)
    query = PairSum(means, divisors, design.get("group_size", 0))
    matrix = pair_sum(passes, query, sign, n) * pair_factor(query, sign, n)
    kept = None if (scale == 1).all() else scale
    signs = kendall.Signs(tuple(passes.cells.columns), matrix, 0 * scale, n, means, kept)
    found = kendall.principal(signs, options.k, None, sign.name == "spherical")
    if moments and scree:
        spreads = moments.deviations / divisors
        if spreads.max() > _LARGEST_SPREAD:
            raise InputError("The variances lie beyond the range of floats. Pass `standardize=True`.")
        covariance = moments.correlations * np.outer(spreads, spreads)
        along = (found.directions * (covariance @ found.directions)).sum(axis=0)
        found = scores.with_scree(found, np.maximum(np.r_[along, covariance.trace() - along.sum()], 0))
    return kendall.noted(found, pairs=design)


def _means(passes: Passes) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean, and a power of two near its usual size. In that unit no square overflows."""
    n = max(passes.records, 1)

    def add_up(people: Iterator[People], _: np.random.Generator) -> Output:
        for some in people:
            present = ~np.isnan(some.rows)
            cells = np.where(present, some.rows, 0.0) / n
            yield {"sums": np.array([cells.sum(axis=0), np.abs(cells).sum(axis=0), present.sum(axis=0)])}

    totals = passes.fold(add_up)
    if passes.people < 2 or "sums" not in totals:
        raise InputError("The table has under two usable rows or people. Check the input and any filter.")
    sums, sizes, counts = totals["sums"]
    if hollow := [name for name, count in zip(passes.cells.columns, counts, strict=True) if count < 2]:
        raise InputError(f"Under two cells are valid in {quoted(hollow)}. Leave them out with `exclude`.")
    return sums * (n / counts), np.ldexp(0.5, np.frexp(sizes * (n / counts))[1])


def _moments(passes: Passes, origin: np.ndarray, unit: np.ndarray, correlations: bool) -> Moments:
    """Sums about a first mean, so that no offset cancels. Each entry comes from the rows that have both cells.

    That is what pandas' `cov` gives. With `correlations` it is pandas' `corr`, which also takes the two deviations
    from those rows.
    """

    def add_up(people: Iterator[People], _: np.random.Generator) -> Output:
        for some in people:
            offsets, missing = some.rows / unit - origin / unit, np.isnan(some.rows)
            offsets[missing] = 0.0
            powers = [1.0 - missing, offsets, offsets**2]
            yield {"rows": len(offsets), "products": offsets.T @ offsets, "sums": np.sum(powers, axis=1)}
            if missing.any():  # Entry i, j is what column i's sum has of rows that lack j.
                yield {"lacking": np.array([power.T @ missing for power in powers])}

    totals = passes.fold(add_up)
    lacking = totals.get("lacking", np.zeros((3, 1, len(unit))))
    counts, sums, squares = totals["sums"][:, :, None] - lacking
    both = np.maximum(counts, 2)
    matrix = (totals["products"] - sums * sums.T / both) / (both - 1) * (counts > 1)
    if correlations:
        spreads = np.sqrt(np.maximum(squares - sums**2 / both, 0) / (both - 1))
        factors = np.diag(spreads)[:, None] / np.where(spreads > 0, spreads, np.inf)
        matrix *= factors * factors.T
    means, present = origin + unit * np.diag(sums) / np.diag(counts), np.diag(counts) / totals["rows"]
    return Moments.of(passes.cells.columns, totals["rows"], means, matrix, unit=unit, present=present)
