"""A release as one HTML page that needs no script and no network."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Sequence
from importlib import resources
from typing import TYPE_CHECKING

import numpy as np

from dppca_spark import __version__
from dppca_spark.report import plots, promise, summary, svg
from dppca_spark.report.markup import grid, loading_rows, text

if TYPE_CHECKING:
    from dppca_spark.release import Release

_MOST_COLUMNS, _MOST_DIRECTIONS, _MOST_LETTERS, _OPEN_ROWS = 50, 8, 200, 10


def render(release: Release) -> str:
    classes: dict[str, str] = {}
    body = "\n".join(
        [
            _header(release),
            _warnings(release),
            f'<div class="pair">{_figures(release, classes)}</div>',
            _directions(release),
            _guarantee(release),
            _numbers(release),
            f"<footer>Made by dppca-spark {__version__} from the release alone, without the table.</footer>",
        ]
    )
    style = resources.files("dppca_spark.report").joinpath("page.css").read_text("utf-8")
    style += "".join(f".{name} {{ {rules} }}\n" for rules, name in classes.items())
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    policy = (
        f"default-src 'none'; style-src 'sha256-{digest}'; img-src data:; base-uri 'none'; form-action 'none'"
    )
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{"Private PCA report" if release.privacy else "NOT PRIVATE: PCA report"}</title>
<link rel="icon" href="data:,">
<style>{style}</style>
</head>
<body><main>
{body}
</main></body>
</html>
"""


def _header(release: Release) -> str:
    title, _, how = summary.headline(release).partition(" columns")
    if privacy := release.privacy:
        mark = f'<p class="badge">Differentially private: ε = {privacy["epsilon"]:g}, δ = {privacy["delta"]:g}</p>'
    else:
        mark = (
            f'<p class="exposed">{text(summary.guarantee(release))} Guard this page as you do the table.</p>'
        )
    details = f"{release.k} direction{'s' * (release.k > 1)}{how}"
    columns = "column" + "s" * (len(release.columns) > 1)
    return f"<header>{mark}<h1>{text(title)} {columns}</h1><p>{text(details)}</p></header>"


def _warnings(release: Release) -> str:
    items = "".join(f"<li>{text(warning)}</li>" for warning in release.warnings)
    return _section("warnings", "Warnings", f"<ul>{items}</ul>") if items else ""


def _figures(release: Release, classes: dict[str, str]) -> str:
    def figure(name: str, title: str, caption: str) -> str:
        drawn = svg.inline(getattr(plots, name)(release), name, title, classes)
        return _section(f"{name}-plot", title, f"<figure>{drawn}<figcaption>{caption}</figcaption></figure>")

    parts = []
    if release.histogram:
        caption = "Noised counts; faint, lone cells may be noise." if release.privacy else "Exact counts."
        caption += " The edge cells also hold what lies beyond them."
        if release.histogram.get("groups"):
            caption += " Below, each group alone with its total."
        parts.append(figure("histogram", "Histogram of the scores", caption))
    if release.k > 1:
        caption = "An arrow shows which way the scores move as its column grows."
        if release.histogram:
            caption += " The histogram lies behind, on a scale of its own."
        parts.append(figure("biplot", "Biplot", caption))
    caption = "Blue bars are the released directions."
    if release.privacy:
        caption += " Noise alone can make an eigenvalue, or a gap between two, as large as the noise floor."
    if release.variance_shares is not None and release.method != "covariance":
        caption += " The shares are worked out from the eigenvalues, and assume elliptical data."
    parts.append(figure("scree", "Scree", caption))
    caption = "Each column's weight in a direction. Flipping all of a direction's signs changes nothing."
    parts.append(figure("loadings", "Loadings", caption))
    return "".join(parts)


def _directions(release: Release) -> str:
    facts, parts = summary.direction_facts(release), []
    if release.angle_errors is not None:
        facts["reading"] = [_reading(angle) for angle in release.angle_errors]
    if facts:
        names = (f"pc{index + 1}" for index in range(release.k))
        rows = list(zip(names, *facts.values(), strict=True))
        parts.append(_table(["direction", *facts], rows[:_OPEN_ROWS]))
        if rest := rows[_OPEN_ROWS:]:
            parts.append(_folded(f"The other {len(rest)}", _table(["direction", *facts], rest)))
    if release.angle_errors is not None:
        parts.append(
            _note(
                "The angle error estimates how far the noise turned a direction, from the released matrix and σ "
                "alone. Below 5 degrees reads as firm, and from 20 as unreliable. It leaves out sampling error "
                "and the noise in a private scale. Two directions may mix while their plane stays firm."
            )
        )
    if release.alignment:
        parts.append(
            "<p>The signs follow an earlier release. The subspace moved "
            f"{release.alignment['degrees']:.1f} degrees from it.</p>"
        )
    title = "How far to trust each direction" if release.angle_errors is not None else "Directions"
    return _section("directions", title, *parts) if parts else ""


def _reading(degrees: float) -> str:
    return "firm" if degrees < 5 else "approximate" if degrees < 20 else "unreliable"


def _guarantee(release: Release) -> str:
    if release.privacy is None:
        return _section(
            "guarantee",
            "No privacy guarantee",
            "<p>No noise was added, so the numbers here can reveal single rows. For a release that may be shared, "
            "fit with <code>--method private</code>, <code>--epsilon</code> and <code>--delta</code>.</p>",
        )
    entries = "".join(
        f"<div><dt>{title}</dt><dd>{text(words).replace('e^ε', 'e<sup>ε</sup>')}</dd></div>"
        for title, words in promise.paragraphs(release.privacy, release.n).items()
    )
    header, *rows = promise.step_rows(release.privacy)
    note = _note(
        "Each step adds Gaussian noise of standard deviation σ to sums that a neighbouring table can move by at "
        "most the sensitivity. The squares of sensitivity / σ add up to the budget, and the shares are of that "
        f"total, not of ε. Calibration: {release.privacy['calibration']}."
    )
    return _section("guarantee", "The guarantee", f"<dl>{entries}</dl>") + _section(
        "budget", "The budget by step", _table(header, rows), note
    )


def _numbers(release: Release) -> str:
    header, *rows = loading_rows(release, _MOST_COLUMNS, _MOST_DIRECTIONS, _MOST_LETTERS)
    omitted = summary.omissions(release, _MOST_COLUMNS, _MOST_DIRECTIONS)
    parts = [_table(header, rows), _note(f"{omitted} The release file holds them all.") if omitted else ""]
    if release.ignored_columns:
        parts.append(_note(f"Not numeric, so not used: {', '.join(release.ignored_columns)}."))
    if release.on_invalid == "skip":
        parts.append(_note("Any row with a missing or invalid cell was skipped. How many is not released."))
    if groups := (release.histogram or {}).get("groups"):
        totals = [[label, f"{np.sum(counts):,.0f}"] for label, counts in groups.items()]
        header = ["group", "noised total" if release.privacy else "total"]
        parts.append(_folded("The histogram's groups", _table(header, totals)))
    return _section("numbers", "Columns", *parts)


def _section(name: str, title: str, *parts: str) -> str:
    return f'<section id="{name}"><h2>{title}</h2>{"".join(parts)}</section>\n'


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return f'<div class="scroll">{grid(header, rows)}</div>'


def _folded(title: str, content: str) -> str:
    return f"<details><summary>{title}</summary>{content}</details>"


def _note(words: str) -> str:
    return f'<p class="note">{text(words)}</p>'
