"""A release as a compact table for a notebook, which styles it. It needs no matplotlib."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dppca_spark.report import summary
from dppca_spark.report.markup import grid, loading_rows, text

if TYPE_CHECKING:
    from dppca_spark.release import Release

_MOST_COLUMNS, _MOST_DIRECTIONS, _MOST_LETTERS = 12, 6, 60


def table(release: Release) -> str:
    header, *rows = loading_rows(release, _MOST_COLUMNS, _MOST_DIRECTIONS, _MOST_LETTERS)
    facts = summary.fact_rows(release, _MOST_DIRECTIONS)
    notes = [
        summary.omissions(release, _MOST_COLUMNS, _MOST_DIRECTIONS),
        *(f"Warning: {w}" for w in release.warnings),
    ]
    return "".join(
        [
            '<div class="tex2jax_ignore mathjax_ignore">',
            f"<p><b>{text(summary.headline(release))}</b><br>{text(summary.guarantee(release))}</p>",
            grid(header, rows, (row + [""] * (len(header) - len(row)) for row in facts)),
            *(f"<p>{text(note)}</p>" for note in notes if note),
            "</div>",
        ]
    )
