"""Pieces of HTML that the page and the notebook table share. All text passes through `text`."""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from dppca_spark.report import summary

if TYPE_CHECKING:
    from dppca_spark.release import Release


def text(value: str) -> str:
    """Any text as HTML that shows it. A notebook would typeset `$x$`, but does not look across elements."""
    escaped = html.escape(summary.printable(value))
    return escaped.replace("$", "<span>$</span>").replace("\\", "<span>\\</span>")


def shortened(name: str, most: int) -> str:
    """A printable name of at most this many characters. Its end stays, as that tells `a[1]` from `a[2]`."""
    name, tail = summary.printable(name), most // 3
    return name if len(name) <= most else f"{name[: most - tail - 1]}…{name[len(name) - tail :]}"


def grid(header: Sequence[str], *bodies: Iterable[Sequence[str]]) -> str:
    """A table of plain text, in which the first cell of a row names it."""
    parts = [
        "<table><thead><tr>",
        *(f'<th scope="col">{text(cell)}</th>' for cell in header),
        "</tr></thead>",
    ]
    for body in bodies:
        parts.append("<tbody>")
        for name, *cells in body:
            parts += [
                f'<tr><th scope="row">{text(name)}</th>',
                *(f"<td>{text(c)}</td>" for c in cells),
                "</tr>",
            ]
        parts.append("</tbody>")
    return "".join([*parts, "</table>"])


def loading_rows(release: Release, columns: int, directions: int, letters: int) -> list[list[str]]:
    rows = summary.loading_rows(release, columns, directions)
    return [[shortened(name, letters), *cells] for name, *cells in rows]
