"""A release's plots, and the one HTML page that shows them. They follow from the release alone, so they cost nothing.

Each plot draws in one matplotlib axes. The page needs no script and no network; its words and layout are in page.html.
"""

import re
import warnings
from functools import partial
from importlib import resources
from io import BytesIO
from typing import Any

import numpy as np

from dppca_spark.errors import OptionError, plot_extra, printable, shortened
from dppca_spark.release import loadings, records, synthetic
from dppca_spark.release.model import ReleaseData
from dppca_spark.report import summary

_MOST_BARS = 3  # With more directions than this, the loadings are a heat map.
_MOST_DIRECTIONS, _MOST_COLUMNS, _MOST_ARROWS = 60, 20, 10
_name = partial(shortened, most=22)  # A longer label would squeeze its plot.
_INK, _FAINT = "#1c2430", "#c9d0da"
# The first six are Okabe and Ito's, which most colour-blind readers can tell apart.
_COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#5e3c99", "#8c510a", "#7f9a00"]
# In standard deviations of a cell's noise: a count shows from the first, and full colour takes at least the second.
_LEAST_SHOWN, _LEAST_FULL = 2, 10
# Users' names are never read as formulas, and stay text in a page.
_STYLE = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none", "font.size": 9}
_STYLE |= {"axes.spines.top": False, "axes.spines.right": False, "axes.formatter.use_mathtext": False}


def render(release: ReleaseData) -> str:
    """The page's HTML. It needs the `plot` extra.

    >>> from dppca_spark.report.page import render
    >>> render(release).startswith("<!DOCTYPE html>")
    True
    """
    # All text is escaped, and loses its control characters. Markup, which is a subclass of str, is our own.
    environment = plot_extra("jinja2").Environment(autoescape=True, trim_blocks=True)
    environment.finalize = lambda value: printable(value) if type(value) is str else value
    environment.globals.update(summary=summary, shortened=shortened, svg=partial(_svg, release))
    environment.globals.update(ABOUT_PRIVACY=records.ABOUT_PRIVACY, MOST_BARS=_MOST_BARS)
    folder = resources.files("dppca_spark.report")
    template, style = ((folder / name).read_text("utf-8") for name in ("page.html", "page.css"))
    pictures = list(synthetic.pictures(release))
    return environment.from_string(template).render(release=release, style=style, pictures=pictures).lstrip()


def plot(release: ReleaseData, kind: str, ax: Any = None) -> Any:
    """Draw in `ax`, or else in a new figure that pyplot does not hold. Returns the figure."""
    if kind not in tuple(_KINDS):
        raise OptionError(f"kind must be one of {', '.join(_KINDS)}, not {kind!r}.")
    with _styled():
        if ax is None:
            figure = plot_extra("matplotlib.figure").Figure((5.4, 4.4), dpi=130, layout="compressed")
            # Jupyter learns to show a plain figure only once pyplot has drawn one.
            figure._repr_png_, ax = partial(_saved, figure, format="png"), figure.add_subplot()
        _KINDS[kind](release, ax)
    return ax.figure


def _saved(figure: Any, **settings: Any) -> bytes:
    with _styled(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Glyph \d+|Matplotlib currently")  # A browser has its own fonts.
        figure.savefig(picture := BytesIO(), bbox_inches="tight", **settings)
    return picture.getvalue()


def _svg(release: ReleaseData, kind: str) -> str:
    """A plot as an element, with its labels as real text. Its groups lose their IDs, which every plot repeats."""
    unsigned = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    text = _saved(plot(release, kind), format="svg", metadata=unsigned).decode()
    return re.sub(r'<g id="[^"]*"', "<g", text[text.index("<svg") :])


def _scree(release: ReleaseData, ax: Any) -> None:
    """Each direction's share of the variance. A model's shares are hollow."""
    shares, measured = release.variance_shares, release.diagnostics["measured_shares"]
    # Beside measured shares a model's are left out: on skewed columns they can tower over them.
    values = release.eigenvalues if shares is None else 100 * shares[: measured or None]
    values = values[: min(max(20, release.k + 5), _MOST_DIRECTIONS)]
    colors = [_COLORS[0] if index < release.k else _FAINT for index in range(len(values))]
    hollow = shares is not None and not measured
    ax.bar(np.arange(len(values)) + 1, values, 0.7, color="white" if hollow else colors, edgecolor=colors)
    label = "eigenvalue" if shares is None else f"share of the variance (%){', by a model' * hollow}"
    ax.set(xlabel=f"direction (of {len(release.columns):,})", ylabel=label)
    ax.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)


def _loadings(release: ReleaseData, ax: Any) -> None:
    """The heaviest columns' loadings: bars with 90% intervals for a few directions, else a heat map."""
    places, k = summary.heaviest(release, _MOST_COLUMNS), min(release.k, _MOST_DIRECTIONS)
    values, rows = release.directions[places, :k], np.arange(len(places))
    if k > _MOST_BARS:
        largest, extent = np.abs(values).max(), (0.5, k + 0.5, len(rows) - 0.5, -0.5)
        image = ax.imshow(values, "PuOr", vmin=-largest, vmax=largest, extent=extent, aspect="auto")
        ax.figure.colorbar(image, ax=ax, label="loading")
        ax.xaxis.get_major_locator().set_params(integer=True)
    else:
        low, high = loadings.intervals(release, 0.9)
        for index in range(k):
            heights = rows + 0.8 * ((index + 0.5) / k - 0.5)
            ax.barh(heights, values[:, index], 0.8 / k, color=_COLORS[index], label=f"pc{index + 1}")
            ax.hlines(heights, low[places, index], high[places, index], color=_INK, linewidth=1)
        ax.axvline(0, color=_INK, linewidth=0.6)
        ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=k, frameon=False)
    ax.set(xlabel="direction" if k > _MOST_BARS else "loading", ylim=(len(rows) - 0.5, -0.5))
    ax.set_yticks(rows, [_name(release.columns[place]) for place in places], parse_math=False)


def _histogram(release: ReleaseData, ax: Any) -> None:
    """The counts over the first two scores. A cell leans to its largest group's colour, and darkens with its count."""
    if release.histogram is None:
        raise OptionError("This release has no histogram to plot. Fit with `histogram=True`.")
    # The first version states the noise on a cell only among its steps.
    steps = release.privacy["steps"] if release.privacy else []
    sigma = max((step["sigma"] for step in steps if step["name"] == "histogram"), default=0.0)
    sigma = release.histogram.get("sigma", sigma)
    groups = release.histogram.get("groups") or {"": release.histogram["counts"]}
    labels = sorted(groups, key=lambda label: -np.sum(groups[label]))
    colors = [*_COLORS, *["#6b7280"] * len(labels)][: len(labels)]
    counts = np.array([np.transpose(groups[label]) for label in labels])
    counts[counts <= _LEAST_SHOWN * sigma] = 0
    rgb = np.array([list(bytes.fromhex(color[1:])) for color in colors]) / 255
    hue = np.einsum("gyx,gc->yxc", counts**2, rgb) / np.maximum((counts**2).sum(axis=0), 1e-300)[..., None]
    # Cells of full colour hold three tenths of the rows. At the largest count, one cluster would bleach the others.
    cells = np.sort(counts.sum(axis=0), axis=None)
    full = max(cells[np.searchsorted(cells.cumsum(), 0.7 * cells.sum())], _LEAST_FULL * sigma, 1)
    picture = np.clip(1 - np.minimum(counts.sum(axis=0) / full, 1)[..., None] * (1 - hue), 0, 1)
    x, y = release.histogram["x_edges"], release.histogram["y_edges"]
    ax.imshow(picture, extent=(x[0], x[-1], y[0], y[-1]), origin="lower", aspect="auto", interpolation="none")
    ax.set(xlabel="score on pc1", ylabel="score on pc2")
    if release.histogram.get("groups"):
        marks = [ax.plot([], [], "s", color=color)[0] for color in colors[: len(_COLORS) + 1]]
        # The space keeps matplotlib from hiding a label that starts with an underscore.
        names = [f" {_name(label)}" for label in labels[: len(_COLORS)]] + ["others"]
        ax.legend(marks, names[: len(marks)], loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def _biplot(release: ReleaseData, ax: Any) -> None:
    """Each column's loadings on the first two directions. The longest are arrows, named in the margins."""
    plane = np.pad(release.directions[:, :2], ((0, 0), (0, int(release.k == 1))))
    order, reach = np.argsort(-np.hypot(*plane.T), kind="stable"), 1.1 * (np.abs(plane).max() or 1.0)
    ax.plot(*plane[order[_MOST_ARROWS:]].T, ".", color=_FAINT)
    for side in (-1, 1):
        places = [place for place in order[:_MOST_ARROWS] if (plane[place, 0] < 0) == (side < 0)]
        height = reach
        for place in sorted(places, key=lambda place: -plane[place, 1]):
            height = min(plane[place, 1], height - 0.1 * reach)  # Level with its arrow, or a line lower.
            tip, align = tuple(plane[place]), "left" if side > 0 else "right"
            ax.annotate("", tip, (0, 0), arrowprops={"arrowstyle": "-|>", "color": _COLORS[0], "shrinkA": 0})
            ax.plot([tip[0], side * reach], [tip[1], height], ":", color="grey", linewidth=0.7)
            ax.text(1.02 * side * reach, height, _name(release.columns[place]), ha=align, va="center")
    ax.set(xlim=(-reach, reach), ylim=(-reach, reach), aspect="equal", xticks=[], yticks=[])
    ax.spines[["left", "bottom"]].set_position("zero")
    ax.set_title("loadings on pc1 (across) and pc2 (up)", fontsize=9)


def _styled() -> Any:
    return plot_extra("matplotlib").rc_context(_STYLE)


_KINDS = {"loadings": _loadings, "scree": _scree, "histogram": _histogram, "biplot": _biplot}
