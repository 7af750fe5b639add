"""A released histogram as coloured layers, one a group, and as pictures of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dppca_spark.report.sheet import ACCENT

# The first six are Okabe and Ito's, which most colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#5e3c99", "#8c510a", "#7f9a00")
_REST = "#6b7280"


@dataclass(frozen=True)
class Layer:
    label: str
    counts: np.ndarray
    colour: str


def layers_of(histogram: Mapping[str, Any]) -> list[Layer]:
    """Beyond ten groups, the nine largest keep a colour and the rest share one."""
    groups = {label: np.array(counts, float) for label, counts in histogram.get("groups", {}).items()}
    if not groups:
        return [Layer("", np.array(histogram["counts"], float), ACCENT)]
    if len(groups) > len(_COLOURS) + 1:
        labels = sorted(groups, key=lambda label: -groups[label].sum())
        named, rest = labels[: len(_COLOURS)], labels[len(_COLOURS) :]
        pooled = [Layer(f"{len(rest)} others", np.sum([groups[label] for label in rest], axis=0), _REST)]
    else:
        named, pooled = list(groups), []
    colours = (*_COLOURS, _REST)
    return [Layer(label, groups[label], colours[place]) for place, label in enumerate(named)] + pooled


def full_count(layers: Sequence[Layer]) -> float:
    """The count from which a cell has its full colour.

    Such cells hold three tenths of the rows. At the largest count, one tight cluster would bleach the others.
    """
    cells = np.sort(np.sum([layer.counts for layer in layers], axis=0), axis=None)
    running = np.cumsum(cells)
    return float(cells[np.searchsorted(running, 0.7 * running[-1])])


def picture(layers: Sequence[Layer], strength: float = 1.0) -> np.ndarray:
    """RGB pixels by y, then x. A cell leans to its largest group's colour, and darkens with its count."""
    counts = np.array([layer.counts.T for layer in layers])
    counts = counts / (full_count(layers) or 1.0)
    colours = np.array([list(bytes.fromhex(layer.colour[1:])) for layer in layers]) / 255
    weights, total = counts**2, counts.sum(axis=0)
    hue = np.einsum("gyx,gc->yxc", weights, colours) / np.maximum(weights.sum(axis=0), 1e-300)[..., None]
    depth = strength * np.minimum(total, 1)[..., None] ** 0.85
    return np.clip(1 - depth * (1 - hue), 0, 1)
