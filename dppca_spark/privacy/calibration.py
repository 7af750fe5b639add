"""Every step's sensitivity and noise, from the options and the table's public shape alone."""

from __future__ import annotations

import math
from dataclasses import dataclass

from dppca_spark.errors import OptionError
from dppca_spark.kernel.bounded import LEVELS
from dppca_spark.kernel.frame import KERNEL_ERROR
from dppca_spark.options import SHARES, Options

_ROUND_UP = 1 + 1e-13


@dataclass(frozen=True)
class Step:
    name: str
    sensitivity: float
    sigma: float
    share: float
    """Of the budget's mu^2."""


def matrix_sensitivity(rows: int, bound: float) -> float:
    """Largest Frobenius change of Kendall's matrix when one row is replaced.

    The row is in 2/rows of the pairs by weight, and two outer products of vectors no longer than b differ by
    at most sqrt(2) b^2. Each of the two matrices may also be off by the kernel's error.
    """
    return (2 * math.sqrt(2) / rows + 2 * KERNEL_ERROR) * bound**2


def total_mu(options: Options, rows: int = 0) -> float:
    """The mu of the whole fit. Without the rows, the least that it can be."""
    budget = options.budget
    if options.calibration == "analytic":
        return budget.mu
    # The published sigma is 4 b^2 sqrt(2 ln(1.25 / delta)) / (rows epsilon).
    scaled_sensitivity = rows * matrix_sensitivity(rows, 1.0) if rows else 2 * math.sqrt(2)
    mu = scaled_sensitivity * budget.epsilon / (4 * math.sqrt(2 * math.log(1.25 / budget.delta)))
    if mu > budget.mu:
        raise OptionError(
            f"The paper's noise is too small for epsilon {budget.epsilon:g} and delta {budget.delta:g}: the "
            "guarantee would not hold. Use --calibration analytic."
        )
    return mu


def calibrate(options: Options, rows: int, width: int) -> dict[str, Step]:
    """The steps in their order. Their (sensitivity / sigma)^2 add up to the fit's mu^2, rounded down."""
    k, count = options.k, int(options.on_invalid == "skip")
    sensitivities = {
        # A row is in one couple, which leaves one bin and enters another in each column.
        "magnitudes": math.sqrt(2 * width),
        # That couple's term lies in [0, 1] in each column, as does its share of the count.
        "scale": math.sqrt(width + count),
        # A row leaves one bin and enters another at each level of each column.
        "center_digits": math.sqrt(2 * LEVELS * width),
        # A row's term lies in [-1, 1] in each column.
        "center": math.sqrt(4 * width + count),
        "directions": matrix_sensitivity(rows, options.spatial_sign.bound),
        # As for the scale, with k scores for columns.
        "scree_magnitudes": math.sqrt(2 * k),
        "scree": math.sqrt(k + count),
        # A row leaves one cell and enters another.
        "histogram": math.sqrt(2),
    }
    shares, mu = _shares(options), total_mu(options, rows)
    return {
        name: Step(name, sensitivity, sensitivity / (mu * math.sqrt(shares[name])) * _ROUND_UP, shares[name])
        for name, sensitivity in sensitivities.items()
        if name in shares
    }


def _shares(options: Options) -> dict[str, float]:
    splits = {
        "scale": {"magnitudes": 1 / 2, "scale": 1 / 2},
        "directions": {"directions": 1.0},
        "center": {"center_digits": 2 / 3, "center": 1 / 3},
        "scree": {"scree_magnitudes": 1 / 2, "scree": 1 / 2},
        "histogram": {"histogram": 1.0},
    }
    weights = dict(SHARES)
    if not options.standardize:
        # The centre's grid comes from the magnitudes, which it then pays for itself.
        weights["center"] += weights["scale"] / 2
        splits["center"] = {"magnitudes": 2 / 3, "center_digits": 2 / 9, "center": 1 / 9}
    weights.update(options.shares or {})
    total = sum(weights[part] for part in options.parts)
    return {
        step: weights[part] / total * split for part in options.parts for step, split in splits[part].items()
    }
