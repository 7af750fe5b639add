"""How a fit divides its budget, mu squared, among its steps. A fit spends these shares, and `plan` prints them.

A step takes just enough to keep its noise at a level that it can bear, within limits. The matrix gets the rest.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from dppca_spark.core.table import PrivateTable

COUNT = 0.008
"""The count then adds less error to a variance than the matrix does."""
WIDE = 256
"""From so many columns on there are no margins, and narrow columns give way to the leading directions."""


class Step(NamedTuple):
    noise: float
    """The noise that it can bear, as a share of the people."""
    most: float
    """The largest share of the budget that it may take."""


STEPS = {
    "locate": Step(0.025, 0.05),
    "zoom": Step(0.04, 0.03),
    "spread": Step(0.01, 0.07),
    "far cells": Step(0.0003, 0.06),
    "center": Step(0.04, 0.015),
    "scale": Step(0.1, 0.04),
    "radius": Step(0.005, 0.02),
    "person bound": Step(0.0003, 0.05),
    "strays": Step(1e-9, 0.04),
}
_WEIGHTS = {"scale": 0.4, "center": 0.1, "directions": 0.3}  # For the parts that `shares` does not name.
_LEAST_SHARE = 0.001
_MOST_OF_REST = 0.25  # However many steps a hostile table needs, the matrix keeps a part.
_LEAST_SIGNAL = 20
"""With fewer people than this times the root of the width, over mu, a column's bulk is lost among the empty bins."""
_SAMPLE_CELLS, _MOST_SAMPLE_CELLS, _SAMPLE_MARGINS = 10**6, 2**24, (3, 20)


def share_of(name: str, width: float, signal: float) -> float:
    """For a step in which each person is spread over `width` sums. `signal` is the people times mu."""
    step = STEPS[name]
    return float(np.clip(width / (step.noise * signal) ** 2, _LEAST_SHARE, step.most))


def within(table: PrivateTable, share: float) -> float:
    """The share, or as much of it as the table can spare."""
    return min(share, _MOST_OF_REST * table.left)


def least_rows(width: int, mu: float, replaces: bool = False) -> float:
    """The fewest people in which the columns can be found without bounds."""
    return _LEAST_SIGNAL * (math.sqrt(width) + 2) * math.sqrt(1 + replaces) / mu


def sample_size(width: int, mu: float) -> float:
    """How many people the steps before the matrix read: about a million cells, or more if the noise needs them."""
    fewest, ample = (margin * least_rows(width, mu) for margin in _SAMPLE_MARGINS)
    width = max(width, 1)  # Before its labels are found, a table may have no column.
    return max(_SAMPLE_CELLS / width, min(ample, _MOST_SAMPLE_CELLS / width), fewest)


def squares_norm(width: int) -> float:
    """The clipping norm for a standardized row's squares. It leaves room for a cell of five deviations."""
    return 4 * math.sqrt(width) + 15


def survey_shares(rows: float, width: int, mu: float) -> dict[str, float]:
    """The usual shares of the steps that find centers and scales. A column with a large offset adds some zooms."""
    signal = min(rows, 2 * sample_size(width, mu)) * mu
    names = ("locate", "zoom", "spread", "far cells", "center")
    shares = {name: share_of(name, width, signal) for name in names}
    return shares | {"scale": share_of("scale", squares_norm(width) ** 2, signal)}


def survey_weight(options: Any, rows: float, width: int, mu: float) -> float:
    """The factor on those shares that gives them what the option `shares` asks for."""
    if not options.shares:
        return 1.0
    weights = _WEIGHTS | options.shares
    survey = weights["scale"] + weights["center"]
    return survey / (survey + weights["directions"]) / sum(survey_shares(rows, width, mu).values())
