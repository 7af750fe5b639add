"""`compare`: what changed between two releases. A difference must pass both chance and a size that matters."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import subspace_angles
from scipy.special import stdtrit

from dppca_spark.errors import Finding, OptionError, aligned, plot_extra, quoted, shortened
from dppca_spark.methods.directions import principal
from dppca_spark.methods.frame import ROUNDING, TINY
from dppca_spark.methods.moments import Moments
from dppca_spark.release.loadings import draw_count, moments_of, redrawn
from dppca_spark.release.model import ReleaseData
from dppca_spark.release.regress import Answer, averaged_over, categories_of

_KINDS = {
    "means": ("mean", 0.2),  # In deviations. It moves a typical row by 8 percentiles.
    "deviations": ("deviation", 0.44),  # Of the mean variance: a factor of 1.25 between the deviations.
    "missing": ("missing share", 0.05),
    "other_labels": ("other labels' share", 0.05),
    "correlations": ("correlation", 0.1),
}
"""What is compared: its name in a report, and the size of a difference that matters."""
_DEGREES = 10.0  # A turn that matters. It moves a loading by up to 0.17.
_FALSE_ALARMS = 0.01  # The chance that any difference passes for a change when nothing has changed.
_TO_RARE = 2.0  # Chance passes twice an angle's 90% bound about once in 1,000.
_TAILS = 3.0  # Real columns' products vary more than Gaussian ones.
_GAP_NOISE = 5  # A missing share can be so much noisier than a mean, as a fit takes a small one to be 0.
_FAINT, _FAINT_VARIANCE = 0.5, 1.2  # A mean moves by half a deviation, or a deviation doubles.
_MOST_SHOWN = 20
_REPEATED = ("upstream_step", "unshared_columns")  # The releases' own warnings that bear on a comparison.
_TURNED = "The directions turned by {degrees:.1f} degrees. Chance explains up to {chance_degrees:.1f}."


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


_ByKind = dict[str, Differences]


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
    _kinds: _ByKind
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
        *by_column, (_, pairs) = self._kinds.items()
        for kind, found in by_column:
            content[kind] = {name: found.entry(place) for place, name in enumerate(found.names)}
        named = {(pairs.names[row], pairs.names[at]): pairs.entry((row, at)) for row, at in pairs.changes()}
        content["correlations"] = [{"columns": list(names), **entry} for names, entry in named.items()]
        return {**content, "subspace": dict(self._subspace), **self._notes()}

    def plot(self, ax: Any = None) -> Any:
        """Draw each column's differences against what they must pass, in `ax` if given. Returns the figure.

        >>> dp.compare(release, release).plot().savefig("change.png")
        """
        shown = list(dict.fromkeys(self.changed_columns + self.columns))[:_MOST_SHOWN]
        ax = ax or plot_extra("matplotlib.figure").Figure((7, 2 + len(shown) / 4), layout="tight").subplots()
        ax.axvspan(0, 1, color="0.92")
        for (kind, found), marker in zip(self._kinds.items(), "osv^D", strict=True):
            if places := [at for at, name in enumerate(found.names) if name in shown]:
                sizes = [np.abs(found.multiples[at]).max().clip(0, 100) for at in places]
                rows = [shown.index(found.names[at]) for at in places]
                ax.scatter(sizes, rows, marker=marker, alpha=0.8, label=_KINDS[kind][0], clip_on=False)
        ax.set_yticks(range(len(shown)), [shortened(name, 30) for name in shown], parse_math=False)
        ax.set_xscale("symlog", linthresh=1)
        ax.set(xlim=(0, 100), ylim=(len(shown) - 0.5, -0.5), title=(self.caveat or "").partition(":")[0])
        ax.set_xlabel("Difference, as a multiple of what it must pass. Within the grey, it does not count.")
        ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        return ax.figure

    def _lines(self) -> list[str]:
        rows = [["", "first", "second"]]
        for kind, found in self._kinds.items():
            for place in found.changes()[:_MOST_SHOWN]:
                name = f"{_KINDS[kind][0]} of " + " and ".join(found.names[at] for at in place)
                rows.append([name, f"{found.before[place]:.6g}", f"{found.after[place]:.6g}"])
        verdict = f"Changed: {quoted(self.changed_columns)}." if self.changed else "No change shows."
        verdict += f" Columns compared: {len(self.columns):,}."
        return [verdict, *(["", *aligned(rows)] if rows[1:] else []), "", _TURNED.format(**self._subspace)]


def compare(before: ReleaseData, after: ReleaseData) -> Comparison:
    """The differences on the columns that the releases share, by name."""
    if not (shared := [name for name in before.columns if name in after.columns]):
        raise OptionError(f"The releases have no column in common. The first has {quoted(before.columns)}.")
    first, second = (moments_of(release, "A comparison").taken(shared) for release in (before, after))
    names = np.array(before.columns, object)
    labels = {name: np.isin(shared, names[at]) for name, at in categories_of(before).items()}
    kinds, faint = _differences(first, second, labels)
    standardized = before.scale is not None or after.scale is not None
    subspace, turned = _turn(first, second, min(before.k, after.k), standardized)
    # A correlation counts for both of its columns. The one whose other figures moved more goes first.
    weights: Counter[str] = Counter()
    for found in kinds.values():
        sizes = zip(found.names, np.abs(found.multiples).clip(0, 1e100), strict=True)
        weights.update({name: (size**2).sum() for name, size in sizes if size.max() > 1})
    changed = [name for name, _ in weights.most_common()] or turned
    findings = list(_findings([before, after], shared, faint))
    return Comparison(findings, before.caveat() or after.caveat(), shared, changed, kinds, subspace)


def _differences(first: Moments, second: Moments, labels: dict[str, Any]) -> tuple[_ByKind, list[str]]:
    """Each kind of figure, and the columns in which only a large change could show.

    `labels` marks each category's columns. Rows that leave those labels show in the share of the others.
    """
    names, common = list(first.columns), np.hypot(first.deviations, second.deviations) / math.sqrt(2)
    known, varies = (first.present > 0) & (second.present > 0), (first.spreads > 0) & (second.spreads > 0)
    # A column that looks constant may only be rare. The narrower of the two frames says how rare.
    narrower = np.minimum(first.unit, second.unit)
    least = (first.mean_noise + second.mean_noise) * narrower + ROUNDING * np.abs(first.means) + TINY
    unit = np.where(known, np.where(common > 0, common, least), np.inf)
    numbers = sum(labels.values(), np.zeros(len(names))) == 0

    def figures(one: Moments) -> dict[str, np.ndarray]:
        """With means and variances in the two releases' common deviation."""
        return {
            "means": (one.means - first.means) / unit,
            "deviations": np.diag(one.matrix) * (one.unit / np.where(common > 0, unit, np.inf)) ** 2,
            "missing": (1 - one.present) * numbers,
            "other_labels": np.array([1 - one.means[among].sum() for among in labels.values()]),
            "correlations": one.correlations * np.outer(varies, varies),
        }

    pair = [replace(one, unit=np.where(one.spreads > 0, one.unit, narrower)) for one in (first, second)]
    old, new = map(figures, pair)
    errors: dict[str, Any] = dict.fromkeys(_KINDS, 0.0)
    for seed, (one, own) in enumerate(zip(pair, (old, new), strict=True)):
        for drawn in map(figures, redrawn(_with_luck(one), seed)):
            errors = {kind: errors[kind] + (drawn[kind] - own[kind]) ** 2 for kind in errors}
    draws, tests = draw_count(len(names)), len(names) * (len(names) + 5) / 2
    # Student's t, as few draws leave the errors themselves in doubt.
    margin = -stdtrit(draws, _FALSE_ALARMS / 2 / tests)
    errors["missing"] = draws * sum((_GAP_NOISE * one.mean_noise.max()) ** 2 + 1 / one.people for one in pair)
    kinds, chance = {}, {kind: margin * np.sqrt(squares / draws) for kind, squares in errors.items()}
    for kind, (_, size) in _KINDS.items():
        shown = getattr(first, kind, old[kind]), getattr(second, kind, new[kind])
        multiples = (new[kind] - old[kind]) / np.maximum(chance[kind], size)
        kinds[kind] = Differences(list(labels) if kind == "other_labels" else names, *shown, multiples)
    faint = (chance["means"] > _FAINT) | (chance["deviations"] > _FAINT_VARIANCE)
    return kinds, list(compress(names, faint & (common > 0)))


def _with_luck(moments: Moments) -> Moments:
    """The same moments, with the luck of the rows as further noise."""
    luck = moments.spreads**2 / np.sqrt(np.maximum(moments.people * moments.present, 1.0))
    noise = np.sqrt(np.hypot(moments.noise**2, math.sqrt(2 * _TAILS) * luck))
    mean_noise = np.hypot(moments.mean_noise, luck / np.maximum(moments.spreads, TINY))
    return replace(moments, noise=noise, mean_noise=mean_noise)


def _turn(first: Moments, second: Moments, k: int, standardized: bool) -> tuple[dict[str, Any], list[str]]:
    """The largest angle between the spans of the k leading directions. If it is a change, the columns that turned."""
    names = list(compress(first.columns, (first.spreads > 0) & (second.spreads > 0)))
    if k >= len(names):
        return {"k": len(names), "degrees": 0.0, "chance_degrees": 0.0, "changed": False}, []
    both = [principal(_with_luck(one.taken(names)), k, standardized) for one in (first, second)]
    spans, errors = [one.directions for one in both], [one.diagnostics["span_errors"][-1] for one in both]
    degrees, chance = math.degrees(subspace_angles(*spans)[0]), min(_TO_RARE * math.hypot(*errors), 90.0)
    parts = np.linalg.norm(spans[1] @ spans[1].T - spans[0] @ spans[0].T, axis=1)
    found = {"k": k, "degrees": degrees, "chance_degrees": chance, "changed": degrees > max(chance, _DEGREES)}
    turned = [names[at] for at in np.argsort(-parts) if parts[at] >= parts.max() / 2]
    return found, turned if found["changed"] else []


def _findings(pair: list[ReleaseData], shared: list[str], faint: list[str]) -> Iterator[Finding]:
    if others := sorted({*pair[0].columns, *pair[1].columns}.difference(shared)):
        yield Finding("unshared_columns", f"Not compared, as one release lacks them: {quoted(others)}.")
    if len({(averaged_over(one), one.long_form and one.long_form["value_column"]) for one in pair}) > 1:
        yield Finding("other_units", "A row is not the same in both: see `per_unit` and `value_column`.")
    if faint:
        yield Finding("swamped", f"Only a large change could show in {quoted(faint)}. More rows would help.")
    yield from {found for one in pair for found in one.coded_warnings if found.code in _REPEATED}
