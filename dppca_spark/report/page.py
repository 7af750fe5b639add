"""A release as one HTML page that needs no script and no network. Its words and layout are in page.html."""

from __future__ import annotations

import re
from importlib import resources

from dppca_spark.errors import printable
from dppca_spark.release import synthetic
from dppca_spark.release.model import ReleaseData
from dppca_spark.report import plots, summary, words


def render(release: ReleaseData) -> str:
    """The page's HTML. It needs the `plot` extra.

    >>> from dppca_spark.report.page import render
    >>> render(release).startswith("<!DOCTYPE html>")
    True
    """
    jinja2 = plots.plot_extra("jinja2")
    # All text is escaped, and loses its control characters. Markup, which is a subclass of str, is our own.
    environment = jinja2.Environment(
        autoescape=True,
        trim_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    return (
        environment.from_string(_read("page.html"))
        .render(
            release=release,
            style=_read("page.css"),
            svg=lambda kind: _svg(release, kind),
            pictures=synthetic.pictures(release),
            plots=plots,
            summary=summary,
            words=words,
        )
        .lstrip()
    )


def _svg(release: ReleaseData, kind: str) -> str:
    """A plot as an element, with its labels as real text. Its groups lose their IDs, which every plot repeats."""
    unsigned = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    text = plots.saved(plots.plot(release, kind), format="svg", metadata=unsigned).decode()
    return re.sub(r'<g id="[^"]*"', "<g", text[text.index("<svg") :])


def _read(name: str) -> str:
    return resources.files("dppca_spark.report").joinpath(name).read_text("utf-8")
