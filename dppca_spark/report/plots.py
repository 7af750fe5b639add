"""Plots from a release alone, so they cost no budget. Each draws in one matplotlib axes."""

from __future__ import annotations

import warnings
from functools import partial
from importlib import import_module
from io import BytesIO
from typing import Any

import numpy as np

from dppca_spark.errors import DPPCAError, OptionError
from dppca_spark.release import loadings
from dppca_spark.release.model import ReleaseData
from dppca_spark.report import words
from dppca_spark.report.summary import heaviest

MOST_BARS = 3  # With more directions than this, the loadings are a heat map.
_MOST_DIRECTIONS, _MOST_COLUMNS, _MOST_ARROWS, _MOST_LETTERS = 60, 20, 10, 22
_INK, _FAINT = "#1c2430", "#c9d0da"
# The first six are Okabe and Ito's, which most colour-blind readers can tell apart.
_COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#5e3c99", "#8c510a", "#7f9a00"]
# In standard deviations of a cell's noise: a count shows from the first, and full colour takes at least the second.
_LEAST_SHOWN, _LEAST_FULL = 2, 10
# Users' names are never read as formulas, and stay text in a page.
_STYLE = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none", "font.size": 9}
_STYLE |= {"axes.spines.top": False, "axes.spines.right": False, "axes.formatter.use_mathtext": False}


def plot(release: ReleaseData, kind: str, ax: Any = None) -> Any:
    """Draw in `ax`, or else in a new figure that pyplot does not hold. Returns the figure."""
    if kind not in tuple(KINDS):
        raise OptionError(f"kind must be one of {', '.join(KINDS)}, not {kind!r}.")
    with _styled():
        if ax is None:
            figure = plot_extra("matplotlib.figure").Figure((5.4, 4.4), dpi=130, layout="compressed")
            # Jupyter learns to show a plain figure only once pyplot has drawn one.
            figure._repr_png_, ax = partial(saved, figure, format="png"), figure.add_subplot()
        KINDS[kind](release, ax)
    return ax.figure


def saved(figure: Any, **settings: Any) -> bytes:
    with _styled(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Glyph \d+|Matplotlib currently")  # A browser has its own fonts.
        figure.savefig(picture := BytesIO(), bbox_inches="tight", **settings)
    return picture.getvalue()


def plot_extra(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise DPPCAError("Plots and the report need the plot extra: pip install matplotlib jinja2") from None


def group_sizes(release: ReleaseData) -> dict[str, str]:
    """How many rows each group of the histogram holds: a range, if the counts are noisy."""
    groups, sigma = _groups(release)
    totals = release.histogram.get("totals", {}) if release.histogram else {}
    # Without totals, negative counts were set to zero, which adds up to 0.4 sigma a cell.
    bias = 0 if totals else 0.4 / words.MARGIN
    return {
        label: words.count_range(
            totals.get(label, cells.sum()), sigma * (cells.size**0.5 + bias * cells.size)
        )
        for label, cells in groups.items()
    }


def _scree(release: ReleaseData, ax: Any) -> None:
    """Each direction's share of the variance. A model's shares are hollow."""
    shares, measured = release.variance_shares, release.measured_shares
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
    places, k = heaviest(release, _MOST_COLUMNS), min(release.k, _MOST_DIRECTIONS)
    values, rows = release.directions[places, :k], np.arange(len(places))
    if k > MOST_BARS:
        largest, extent = np.abs(values).max(), (0.5, k + 0.5, len(rows) - 0.5, -0.5)
        image = ax.imshow(values, "PuOr", vmin=-largest, vmax=largest, extent=extent, aspect="auto")
        ax.figure.colorbar(image, ax=ax, label="loading")
        ax.xaxis.get_major_locator().set_params(integer=True)
    else:
        low, high = loadings.interval_arrays(release, 0.9) if release.privacy else (None, None)
        for index in range(k):
            heights = rows + 0.8 * ((index + 0.5) / k - 0.5)
            ax.barh(heights, values[:, index], 0.8 / k, color=_COLORS[index], label=f"pc{index + 1}")
            if low is not None and high is not None:
                ax.hlines(heights, low[places, index], high[places, index], color=_INK, linewidth=1)
        ax.axvline(0, color=_INK, linewidth=0.6)
        ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=k, frameon=False)
    ax.set(xlabel="direction" if k > MOST_BARS else "loading", ylim=(len(rows) - 0.5, -0.5))
    ax.set_yticks(rows, [_name(release.columns[place]) for place in places], parse_math=False)


def _histogram(release: ReleaseData, ax: Any) -> None:
    """The counts over the first two scores. A cell leans to its largest group's colour, and darkens with its count."""
    if release.histogram is None:
        raise OptionError("This release has no histogram to plot. Fit with `histogram=True`.")
    groups, sigma = _groups(release)
    labels = sorted(groups, key=lambda label: -groups[label].sum())
    colors = [*_COLORS, *["#6b7280"] * len(labels)][: len(labels)]
    counts = np.array(
        [np.where(groups[label] > _LEAST_SHOWN * sigma, groups[label], 0).T for label in labels]
    )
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
    ax.spines[["left", "bottom"]].set(position="zero", color=_FAINT)
    ax.set_title("loadings on pc1 (across) and pc2 (up)", fontsize=9)


def _groups(release: ReleaseData) -> tuple[dict[str, np.ndarray], float]:
    """Each group's counts, and the noise on one cell. The first version wrote that only among the steps."""
    assert release.histogram
    steps = release.privacy["steps"] if release.privacy else []
    sigma = max((step["sigma"] for step in steps if step["name"] == "histogram"), default=0.0)
    groups = release.histogram.get("groups") or {"": release.histogram["counts"]}
    return {label: np.array(cells) for label, cells in groups.items()}, release.histogram.get("sigma", sigma)


def _name(text: str) -> str:
    return words.shortened(text, _MOST_LETTERS)


def _styled() -> Any:
    return plot_extra("matplotlib").rc_context(_STYLE)


KINDS = {"loadings": _loadings, "scree": _scree, "histogram": _histogram, "biplot": _biplot}
