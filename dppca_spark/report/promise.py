"""A private release's guarantee and budget in plain words, for the page."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from dppca_spark.report.summary import step_figures

_PURPOSES = {
    "magnitudes": "rough size of each column",
    "scale": "spread of each column",
    "center_digits": "rough centre of each column",
    "center": "centre of each column",
    "directions": "the matrix behind the directions",
    "scree_magnitudes": "rough size of each score",
    "scree": "variance of each score",
    "histogram": "counts of the histogram",
}


def best_guess(privacy: Mapping[str, Any]) -> float:
    """How often, at most, any test tells two equally likely neighbours apart. In percent, rounded up.

    The steps together are one Gaussian mechanism, so that is telling N(0, 1) from N(mu, 1): Phi(mu / 2).
    """
    mu = math.hypot(*(step["sensitivity"] / step["sigma"] for step in privacy["steps"]))
    return math.ceil(500 * (1 + math.erf(mu / 2 / math.sqrt(2)))) / 10


def paragraphs(privacy: Mapping[str, Any], n: int) -> dict[str, str]:
    """Plain text under its headings."""
    if (unit := privacy["privacy_unit"]) is None:
        one, others, counted = "one row", "row", f"The number of rows ({n:,})"
        reach = "A person with several rows is protected less, unless the fit names a privacy unit."
    else:
        one, others, counted = f'all rows of one "{unit}"', "unit", f"The number of units ({n:,})"
        reach = "The number of rows is not released. A person behind several units is protected less."
    return {
        "What is protected": (
            f"Two tables are neighbours if they differ by replacing {one}, with any values at all. No outcome "
            f"is more than e^ε times as likely from one as from the other, plus δ, with ε = "
            f"{privacy['epsilon']:g} and δ = {privacy['delta']:g} for everything on this page together. {reach}"
        ),
        "What that means": (
            f"Suppose someone knows every other {others}, and that the last is one of two equally likely "
            f"candidates. With this release they pick the right one at most {best_guess(privacy):g}% of the "
            "time; without it, 50%. What holds for the population as a whole is not hidden."
        ),
        "What is public": (
            f"{counted}, the columns' names and types, and the options of the fit, including any group labels, "
            "radii and given scale. They carry no noise, so the options must not have been read off the data."
        ),
        "What is outside the guarantee": (
            "The scores of single rows, which are as sensitive as the rows. The operator and the cluster, who "
            "see the table. Run time, the Spark UI, and the fact that a run was refused. Other releases from "
            "the same data: each spends a budget of its own, and a ledger adds them up."
        ),
    }


def step_rows(privacy: Mapping[str, Any]) -> list[list[str]]:
    return [["step", "what it measures", "share", "sensitivity", "noise σ"]] + [
        [step["name"], _PURPOSES.get(step["name"], ""), *step_figures(step)] for step in privacy["steps"]
    ]
