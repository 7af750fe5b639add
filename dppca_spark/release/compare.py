"""`compare`: what changed between two releases. A difference must pass both chance and a size that matters."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dppca_spark.errors import Finding, OptionError, printable
from dppca_spark.methods.directions import angle_errors, decompose
from dppca_spark.methods.moments import Moments
from dppca_spark.release.loadings import moments_of, redrawn, standard_errors_for
from dppca_spark.release.model import ReleaseData
from dppca_spark.release.regress import Answer, aligned, places_by_source, quoted

# The sizes that matter. A mean's is in deviations, and moves a typical row by 8 percentiles. A deviation's is a factor.
_MEAN, _DEVIATION, _CORRELATION, _SHARE, _DEGREES = 0.2, 1.25, 0.1, 0.05, 10.0
_FALSE_ALARMS = 0.01  # The chance that any difference passes for a change when nothing has changed.
_TAILS = 3.0  # Without a clipping bound to go by, allow three times a Gaussian's fourth moments.
_MOST_SHOWN = 20
_NOUNS = {
    "means": "mean",
    "deviations": "deviation",
    "missing": "missing share",
    "other_labels": "other labels' share",
    "correlations": "correlation",
}


class Differences(NamedTuple):
    """One kind of figure for the columns with these names, or for each pair of them."""

    names: list[str]
    before: np.ndarray
    after: np.ndarray
    multiples: np.ndarray
    """Each difference over what it must pass: both chance, and the size that matters."""

    def changes(self) -> list[tuple[int, ...]]:
        """Their places, the largest first. A pair of columns comes once."""
        sizes = np.abs(self.multiples if self.multiples.ndim == 1 else np.triu(self.multiples))
        return list(map(tuple, np.argwhere(sizes > 1)[np.argsort(-sizes[sizes > 1], kind="stable")].tolist()))

    def entry(self, place: Any) -> dict[str, Any]:
        before, after, multiple = (float(values[place]) for values in self[1:])
        return {"before": before, "after": after, "changed": abs(multiple) > 1}


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Answer):
    """The result of `compare`. It is as private as its two releases, and prints as a short report.

    >>> dp.compare(release, release).changed_columns
    []
    """

    columns: list[str]
    """Those that were compared."""
    changed_columns: list[str]
    """The columns that take part in a change, the most changed first."""
    _kinds: dict[str, Differences]
    _subspace: dict[str, Any]

    @property
    def changed(self) -> bool:
        """Whether any difference is both beyond chance and large enough to matter."""
        return bool(self.changed_columns)

    def to_dict(self) -> dict[str, Any]:
        """The verdict, each column's figures and the correlations that changed, as plain values for JSON.

        >>> dp.compare(release, release).to_dict()["means"]["a"]["changed"]
        False
        """
        content = {name: getattr(self, name) for name in ("changed", "changed_columns", "columns")}
        for kind, found in self._kinds.items():
            content[kind] = (
                [
                    {"columns": [found.names[at] for at in pair], **found.entry(pair)}
                    for pair in found.changes()
                ]
                if kind == "correlations"
                else {name: found.entry(place) for place, name in enumerate(found.names)}
            )
        return {**content, "subspace": dict(self._subspace), **self._notes()}

    def plot(self, ax: Any = None) -> Any:
        """Draw each column's differences against what they must pass, in `ax` if given. Returns the figure.

        >>> dp.compare(release, release).plot().savefig("change.png")
        """
        from matplotlib.figure import Figure

        shown = list(dict.fromkeys(self.changed_columns + self.columns))[:_MOST_SHOWN]
        ax = ax or Figure((7, 2 + 0.25 * len(shown)), layout="constrained").subplots()
        ax.axvspan(0, 1, color="0.92")
        for (kind, found), marker in zip(self._kinds.items(), "osv^D", strict=True):
            if places := [at for at, name in enumerate(found.names) if name in shown]:
                sizes = [np.abs(found.multiples[at]).max().clip(0, 100) for at in places]
                rows = [shown.index(found.names[at]) for at in places]
                ax.scatter(sizes, rows, marker=marker, alpha=0.8, label=_NOUNS[kind], clip_on=False)
        ax.set_yticks(range(len(shown)), [printable(name)[:30] for name in shown], parse_math=False)
        ax.set_xscale("symlog", linthresh=1)
        ax.set(xlim=(0, 100), ylim=(len(shown) - 0.5, -0.5), title=(self.caveat or "").partition(":")[0])
        ax.set_xlabel("Difference, as a multiple of what it must pass. Within the grey, it does not count.")
        ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        return ax.figure

    def _lines(self) -> list[str]:
        rows, turn = [["", "first", "second"]], self._subspace
        for kind, found in self._kinds.items():
            for place in found.changes()[:_MOST_SHOWN]:
                name = f"{_NOUNS[kind]} of " + " and ".join(found.names[at] for at in place)
                rows.append([name, f"{found.before[place]:.6g}", f"{found.after[place]:.6g}"])
        verdict = f"Changed: {quoted(self.changed_columns)}." if self.changed else "No change shows."
        return [
            f"{verdict} Columns compared: {len(self.columns):,}.",
            *(["", *aligned(rows)] if rows[1:] else []),
            "",
            f"The span of the leading directions turned by {turn['degrees']:.1f} degrees. "
            f"Chance explains up to {turn['chance_degrees']:.1f}.",
        ]


def compare(before: ReleaseData, after: ReleaseData) -> Comparison:
    """The differences on the columns that the releases share, by name."""
    shared = [name for name in before.columns if name in set(after.columns)]
    if not shared:
        raise OptionError(
            f"The releases have no column in common. The first has {quoted(before.columns)}, "
            f"and the second {quoted(after.columns)}."
        )
    pair = [moments_of(release, "A comparison").taken(shared) for release in (before, after)]
    margin = standard_errors_for(1 - _FALSE_ALARMS / (len(shared) * (len(shared) + 5) / 2))
    kinds, faint = _differences(pair, margin)
    kinds |= _shares(before, after, pair, margin)
    subspace, parts = _turn(pair, min(before.k, after.k), before.scale is not None or after.scale is not None)
    # A correlation counts for both of its columns, so what moved by less decides between the two.
    weights: dict[str, float] = {}
    for found in kinds.values():
        for name, sizes in zip(found.names, np.abs(found.multiples).clip(0, 1e100), strict=True):
            if sizes.max() > 1:
                weights[name] = weights.get(name, 0.0) + float((sizes**2).sum())
    if subspace["changed"] and not weights:
        weights = {name: part for name, part in parts.items() if part >= max(parts.values()) / 2}
    findings, changed = (
        list(_findings(before, after, shared, faint)),
        sorted(weights, key=lambda name: -weights[name]),
    )
    return Comparison(findings, before.caveat() or after.caveat(), shared, changed, kinds, subspace)


def _differences(pair: list[Moments], margin: float) -> tuple[dict[str, Differences], list[str]]:
    """Of the means, deviations and correlations. Also the columns in which only a large change could show."""
    first, second = pair
    names, known = list(first.columns), (first.present > 0) & (second.present > 0)
    # Noise alone can make a rare column look constant, so it is compared in the units of the release that saw it vary.
    unit = np.hypot(first.deviations, second.deviations) / math.sqrt(2)
    still, unit = unit == 0, np.where(unit > 0, unit, np.maximum(first.unit, second.unit))
    errors = [_errors(one, other, unit, seed) for seed, (one, other) in enumerate([pair, pair[::-1]])]
    means, variances, correlations = (margin * np.hypot(*both) for both in zip(*errors, strict=True))
    rounding = 1e-9 * np.abs(first.means) / unit
    needed = {
        "means": np.maximum(means, np.where(still, rounding + 1e-9, _MEAN)),
        "deviations": np.maximum(variances, 2 * (_DEVIATION**2 - 1) / (_DEVIATION**2 + 1)),
        "correlations": np.maximum(correlations, _CORRELATION),
    }
    varies = (first.deviations > 0) & (second.deviations > 0)
    moved = {
        "means": (second.means - first.means) / unit * known,
        "deviations": ((second.deviations / unit) ** 2 - (first.deviations / unit) ** 2) * known,
        "correlations": (second.correlations - first.correlations) * np.outer(varies, varies),
    }
    kinds = {
        kind: Differences(names, getattr(first, kind), getattr(second, kind), moved[kind] / needed[kind])
        for kind in needed
    }
    return kinds, [names[at] for at in np.flatnonzero(known & ~still & ((means > 0.5) | (variances > 1.2)))]


def _errors(one: Moments, other: Moments, unit: np.ndarray, seed: int) -> list[np.ndarray]:
    """The standard errors of the means and variances in `unit`s, and of the correlations, the rows' luck included."""

    def figures(some: Moments) -> list[np.ndarray]:
        return [(some.means - one.means) / unit, (some.deviations / unit) ** 2, some.correlations]

    own, squares, count = figures(one), [np.zeros(1)] * 3, 0
    for count, drawn in enumerate(redrawn(one, seed), 1):  # noqa: B007
        squares = [
            total + (new - old) ** 2 for total, new, old in zip(squares, figures(drawn), own, strict=True)
        ]
    reach = np.where(one.deviations > 0, one.unit, np.minimum(one.unit, other.unit)) / unit
    noise, people = one.correlation_noise, np.maximum(one.people * one.present, 1.0)
    least = [one.mean_noise * reach, (one.noise * reach) ** 2, np.outer(noise, noise) / math.sqrt(2)]
    # Clipping bounds the fourth moments, and with them how much the luck of the rows can do.
    fourth = own[1] * np.maximum(3 * _TAILS * own[1], reach**2 * one.noise.any())
    luck = [
        own[1] / people,
        fourth / people,
        (1 - own[2] ** 2) ** 2 * _TAILS / np.minimum.outer(people, people),
    ]
    return [np.sqrt(np.maximum(s / count, n**2) + r) for s, n, r in zip(squares, least, luck, strict=True)]


def _shares(
    before: ReleaseData, after: ReleaseData, pair: list[Moments], margin: float
) -> dict[str, Differences]:
    """Of the cells that are missing, and of the rows that have none of the labels which the releases share."""
    places, sources = {name: at for at, name in enumerate(pair[0].columns)}, places_by_source(before)
    labels = {
        name: [places[before.columns[at]] for at in sources[name] if before.columns[at] in places]
        for name in before.categories or ()
        if name in (after.categories or ())
    }
    numbers = sorted(set(places.values()).difference(*labels.values()))
    luck = sum(0.25 / one.people for one in pair)

    def between(names: list[str], shares: list[Any], variances: Any) -> Differences:
        first, second = np.clip(shares, 0, 1)
        return Differences(
            names, first, second, (second - first) / np.maximum(margin * np.sqrt(variances + luck), _SHARE)
        )

    noise = sum((one.mean_noise * one.unit) ** 2 * (one.deviations < 1) for one in pair)
    others = [[1 - one.means[at].sum() for at in labels.values()] for one in pair]
    return {
        "missing": between(
            [pair[0].columns[at] for at in numbers],
            [1 - one.present[numbers] for one in pair],
            sum((one.mean_noise.max() * 5) ** 2 for one in pair),
        ),
        "other_labels": between(list(labels), others, np.array([noise[at].sum() for at in labels.values()])),
    }


def _turn(pair: list[Moments], k: int, standardized: bool) -> tuple[dict[str, Any], dict[str, float]]:
    """The largest angle between the spans of the k leading directions, and each column's part in it."""
    varies = np.flatnonzero((pair[0].deviations > 0) & (pair[1].deviations > 0))
    names, k = [pair[0].columns[at] for at in varies], min(k, len(varies))
    if k == len(names):
        return {"k": k, "degrees": 0.0, "chance_degrees": 0.0, "changed": False}, {}
    (first, first_chance), (second, second_chance) = (
        _span(one.taken(names), k, standardized) for one in pair
    )
    degrees = math.degrees(math.asin(min(float(np.linalg.norm(second - first @ (first.T @ second), 2)), 1.0)))
    chance = min(2.5 * math.hypot(first_chance, second_chance), 90.0)
    parts = np.linalg.norm(second @ second.T - first @ first.T, axis=1)
    found = {"k": k, "degrees": degrees, "chance_degrees": chance, "changed": degrees > max(chance, _DEGREES)}
    return found, dict(zip(names, parts.tolist(), strict=True))


def _span(moments: Moments, k: int, standardized: bool) -> tuple[np.ndarray, float]:
    """The k leading directions, and the degrees that their span stays within nine times in ten, with other rows."""

    def matrix(one: Moments) -> np.ndarray:
        units = np.ones(len(one.means)) if standardized else one.deviations / moments.deviations.max()
        return one.correlations * np.outer(units, units)

    def with_other_rows(one: Moments) -> np.ndarray:
        luck = root @ random.standard_normal(root.shape) @ root.T
        return matrix(one) + (luck + luck.T) * math.sqrt(_TAILS / 2 / moments.people)

    (values, vectors), random = decompose(matrix(moments)), np.random.default_rng(0)
    root = vectors * np.sqrt(np.maximum(values, 0.0))
    return vectors[:, :k], float(
        angle_errors(values, vectors, k, map(with_other_rows, redrawn(moments)))[1][-1]
    )


def _findings(
    before: ReleaseData, after: ReleaseData, shared: list[str], faint: list[str]
) -> Iterator[Finding]:
    if others := sorted({*before.columns, *after.columns}.difference(shared)):
        yield Finding("unshared_columns", f"Not compared, as one release lacks them: {quoted(others)}.")
    if _subject(before) != _subject(after):
        text = "The releases do not describe the same thing: rows, people's mean rows, or a `value_column`."
        yield Finding("other_units", text)
    if faint:
        text = f"Only a large change could show in {quoted(faint)}. Merged releases or a larger epsilon would help."
        yield Finding("swamped", text)
    yield from {one for one in before.coded_warnings + after.coded_warnings if one.code == "upstream_step"}


def _subject(release: ReleaseData) -> tuple[str | None, str | None]:
    """The privacy unit whose mean rows the release describes, if any, and what the cells of long form hold."""
    privacy, form = release.privacy, release.long_form
    unit = privacy["privacy_unit"] if privacy and privacy["per_unit"] != "rows" else None
    return unit, form["value_column"] if form else None
