"""The accuracy study's pictures: one panel a table, one line a method."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from io import BytesIO
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator
from PIL import Image

_COLOURS = {
    "no noise": "#999999",
    "default": "#111111",
    "paper": "#56b4e9",
    "winsor": "#0072b2",
    "clipped covariance": "#d55e00",
    "diffprivlib": "#009e73",
    "OpenDP": "#cc79a7",
}


def draw(
    errors: Mapping[str, Mapping[str, Sequence[float]]], steps: Sequence[float], label: str, path: Path
) -> None:
    """`errors[table][method]` holds one value a step, and NaN where the method ran out of time."""
    figure = Figure(figsize=(10, 6.6), layout="constrained")
    panels = figure.subplots(2, 3, sharex=True, sharey=True)
    for axes, (table, methods) in zip(panels.flat, errors.items(), strict=True):
        for method, values in methods.items():
            first = method == "default"
            axes.loglog(
                steps,
                values,
                "o--" if method.endswith("true bound") else "o-",
                color=_COLOURS[method.split(", ")[0]],
                linewidth=2.4 if first else 1.2,
                markersize=3,
                zorder=3 if first else 2,
                label=method,
            )
        axes.set_title(table, loc="left", fontweight="bold", fontsize=11)
        axes.set_xticks(steps, [f"{step:,g}" for step in steps])
        axes.yaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_locator(NullLocator())
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#e8e8e8")
    figure.supxlabel(label, fontsize=11)
    figure.supylabel("median subspace error (sine of the largest angle)", fontsize=11)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(picture := BytesIO(), dpi=100)
    Image.open(picture).convert("RGB").quantize(128, Image.Quantize.FASTOCTREE).save(path, optimize=True)
