"""A release as plain text, and the tables that the page shares with it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dppca_spark.errors import printable
from dppca_spark.release.model import ReleaseData
from dppca_spark.report import words

MOST_COLUMNS, MOST_DIRECTIONS = 25, 8  # What a terminal shows without scrolling far.
_MOST_LETTERS = 200


def summary(release: ReleaseData, verbose: bool = False, warnings: bool = True) -> str:
    """The result, the promise and the warnings. `verbose` adds the fit's settings, and the noise of each step."""
    table = aligned([*loading_rows(release, MOST_COLUMNS), *fact_rows(release)])
    found = [release.provenance["title"], words.headline(release), *words.scope(release)]
    results = [*table, *notes(release, MOST_COLUMNS), *words.about_directions(release)]
    promise = [words.guarantee(release), *words.about_cost(release), *words.rows_used(release)]
    blocks: list[Sequence[str | None]] = [
        found,
        [*results, *words.about_columns(release)],
        [*promise, words.spending(release)],
    ]
    if verbose:
        steps = aligned(step_rows(release.privacy["steps"])) if release.privacy else []
        blocks.append([f"Settings: {settings(release)}", *steps])
    if warnings and release.warnings:
        blocks.append([f"Warning: {text}" for text in release.warnings])
    return "\n\n".join("\n".join(printable(line) for line in block if line) for block in blocks)


def settings(release: ReleaseData) -> str:
    """The choices that only a specialist needs."""
    found = [f"{release.estimator} estimator" if release.estimator else f"{release.method} method"]
    if release.sign:
        found.append(f"{release.sign['name']} sign")
    if pairs := release.pairs:
        found.append("all pairs" if pairs["design"] == "all" else f"groups of {pairs['group_size']}")
    return ", ".join([*found, f"{release.privacy['calibration']} calibration"] if release.privacy else found)


def heaviest(release: ReleaseData, most: int) -> np.ndarray:
    """The places of the columns with the largest loadings, in the table's order."""
    return np.sort(np.argsort(-np.abs(release.directions).max(axis=1), kind="stable")[:most])


def loading_rows(release: ReleaseData, most: int) -> list[list[str]]:
    """A header, then the heaviest columns' first loadings, with the centre and scale if there are any."""
    loadings, given = (
        release.directions[:, :MOST_DIRECTIONS],
        {"center": release.center, "scale": release.scale},
    )
    extras = {name: values for name, values in given.items() if values is not None}
    return [["loadings", *(f"pc{index + 1}" for index in range(loadings.shape[1])), *extras]] + [
        [
            words.shortened(release.columns[place], _MOST_LETTERS),
            *(f"{value:z.3f}" for value in loadings[place]),
            *(f"{values[place]:.6g}" for values in extras.values()),
        ]
        for place in heaviest(release, most)
    ]


def fact_rows(release: ReleaseData) -> list[list[str]]:
    """What the release says of each direction: one row a fact, which its first cell names."""
    facts = {}
    if release.variance_shares is not None:
        shares = enumerate(release.variance_shares[:MOST_DIRECTIONS])
        facts["variance share"] = [
            f"{one:.1%}{'*' * (index >= release.measured_shares)}" for index, one in shares
        ]
    if release.scree:
        facts["variance"] = [f"{variance:.4g}" for variance in release.scree["variances"]]
    if release.angle_errors is not None:
        facts["angle error (degrees)"] = [f"{angle:.2g}" for angle in release.angle_errors]
        facts["reading"] = words.readings(release)
    return [[name, *cells[: min(release.k, MOST_DIRECTIONS)]] for name, cells in facts.items()]


def notes(release: ReleaseData, most: int) -> list[str]:
    """What must be read with the table of at most this many columns."""
    width = len(release.columns)
    modelled = release.variance_shares is not None and release.measured_shares < release.k
    older = "upgraded_from" in release.diagnostics
    error = "covers the noise only" if older else "is a bound that holds nine times in ten"
    lines = {
        f"Shown: the {most} heaviest of {width:,} columns.": width > most,
        f"Shown: the first {MOST_DIRECTIONS} of {release.k} directions.": release.k > MOST_DIRECTIONS,
        "A share marked * is a model's. It can be far off unless the data is roughly bell-shaped.": modelled,
        f"The angle error {error}.": release.angle_errors is not None,
    }
    return [line for line, applies in lines.items() if applies]


def step_rows(steps: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    """A header, then a row for each kind of step: its whole share, and the span of its sensitivity and sigma."""
    rows = [["noise by step", "share", "sensitivity", "sigma"]]
    for name in dict.fromkeys(step["name"] for step in steps):
        shares, *figures = (
            [step[key] for step in steps if step["name"] == name] for key in ("share", "sensitivity", "sigma")
        )
        spans = (" to ".join(dict.fromkeys([f"{min(one):.4g}", f"{max(one):.4g}"])) for one in figures)
        rows.append([name, f"{sum(shares):.1%}" if sum(shares) >= 0.0005 else "<0.1%", *spans])
    return rows


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(len(row[place]) for row in rows if place < len(row)) for place in range(len(rows[0]))]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
