"""The running sums of a merge, and how the merged columns are read from a table."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dppca_spark.errors import Finding, OptionError
from dppca_spark.methods import margins
from dppca_spark.methods.directions import principal
from dppca_spark.methods.estimate import Estimate
from dppca_spark.methods.frame import by_name
from dppca_spark.methods.moments import Moments, pooled
from dppca_spark.options import MAX_WIDTH
from dppca_spark.release import write_up
from dppca_spark.release.model import ReleaseData
from dppca_spark.tables.layout import Layout

# Dollars and thousands of dollars are 1,000 apart. This leaves room for noise, and for sites that differ.
_OTHER_UNIT = 300
_CLEAR_SIGMAS = 3
# Robust parts' centers may spread by this share of a column's spread. Two halves one deviation apart give 0.5.
_CENTER_SPREAD = 0.3


def require_same(trait: str, names: Sequence[str], first: object, other: object) -> None:
    """Refuses two named parts whose values differ in this trait."""
    if first != other:
        detail = (
            f": {first!r} and {other!r}"
            if isinstance(first, str | None) and isinstance(other, str | None)
            else ""
        )
        raise OptionError(
            f"{names[0]} and {names[1]} differ in their {trait}{detail}. Merge only releases that agree."
        )


class Pool:
    """Parts of one estimator. The first gives k, the scaling and the order of the columns that it has.

    `classical` parts are pooled in the columns' own units, over all their columns. The matrices of g-DPPCA and `robust`
    are of signs, and can only be averaged.
    """

    def __init__(self, name: str, first: ReleaseData, force: bool) -> None:
        self.name, self.first, self.force, self.layout = name, first, force, first.layout()
        self.counts: list[int] = []
        self.diagnostics: list[dict[str, Any]] = []
        self.moments: Moments | None = None
        self.margins: margins.Margins = {}
        self.signs: Any = 0.0
        self.sigmas: list[float] = []
        self.centers: list[np.ndarray | None] = []
        self.scales: list[np.ndarray | None] = []
        self.spreads: dict[str, list[tuple[float, str]]] = {}
        """Each column's least and greatest deviation, with the part that has it."""
        self.places: dict[str, int] = {}
        self.unchosen: list[float] = []
        """For parts of a wide table, the variance of the columns that were not chosen."""

    def add(self, name: str, release: ReleaseData) -> None:
        names, first = (self.name, name), self.first
        require_same("estimator", names, first.estimator, release.estimator)
        require_same("sign", names, first.sign, release.sign)
        require_same("form of table", names, _form(first), _form(release))
        layout, moments = release.layout(), release.to_moments()
        if not self.force:
            self._require_one_unit(name, release, moments)
        if moments is None:
            self._add_signs(names, release)
        else:
            self._add_moments(names, release, layout, moments)
        self.counts.append(release.n)
        self.diagnostics.append(
            {key: release.diagnostics.get(key) for key in ("clipped_rows", "usable_rows", "radius")}
        )

    def estimate(self) -> Estimate:
        """The first part's post-processing, of the pooled sums."""
        first, totals = self.first, dict[str, Any]()
        for key in self.diagnostics[0]:
            if None not in (values := [one[key] for one in self.diagnostics]):
                totals[key] = float(self._mean(values)) if key == "radius" else sum(values)
        lent = {key: value for key, value in first.diagnostics.items() if key in ("standardize", "bound")}
        if self.moments is None:
            estimate = self._of_signs(totals.get("radius"))
        else:
            columns = self._columns()
            scale = write_up.public_scale(first, columns)
            estimate = principal(self.moments.taken(columns), first.k, write_up.is_standardized(first), scale)
            lent["public_scale"] = [one if one > 0 else None for one in scale.tolist()]
            if first.column_choice and estimate.variance_shares is not None:
                estimate = replace(estimate, variance_shares=estimate.variance_shares * self._chosen_share())
        return replace(
            estimate, scree=None, margins=self.margins, diagnostics=estimate.diagnostics | lent | totals
        )

    def facts(self) -> dict[str, Any]:
        """The public keys of the merged release. It scores a table as the first part does."""
        keys = ("method", "sign", "pairs", "on_invalid", "missing_values", "ignored_columns", "long_form")
        facts = (
            self.layout.facts() | {key: getattr(self.first, key) for key in keys} | {"n": sum(self.counts)}
        )
        if choice := self.first.column_choice:
            places = [self.places[name] for name in self._columns()]
            if len(set(places)) < len(places):  # Each part numbered the items that it found in its own way.
                places = list(range(len(places)))
            width, share = max(choice["width"], max(places) + 1), self._chosen_share()
            facts["column_choice"] = {**choice, "places": places, "width": width, "variance_share": share}
        return facts

    def _columns(self) -> list[str]:
        if self.first.column_choice:
            return sorted(self.places, key=lambda name: self.places[name])
        return self.layout.columns

    def _add_moments(
        self, names: Sequence[str], release: ReleaseData, layout: Layout, moments: Moments
    ) -> None:
        own_margins = margins.from_dict(release.margins)
        if choice := release.column_choice:
            self.places = dict(zip(release.columns, choice["places"], strict=True)) | self.places
            self.unchosen.append(float((moments.deviations**2).sum()) * (1 / choice["variance_share"] - 1))
        if self.moments is None:
            self.moments, self.margins, self.layout = (
                moments,
                own_margins,
                replace(layout, types=release.types),
            )
            return
        both = [self.moments, moments]
        if not choice:
            self.layout = _joined(names, self.layout, replace(layout, types=release.types))
            both = both if release.long_form else _with_ruled_out_labels(both, self.layout)
        if set(both[0].columns).isdisjoint(both[1].columns) and not self.layout.selection.categories:
            raise OptionError(f"{names[1]} shares no column with the releases before it. Leave it out.")
        if len({*both[0].columns, *both[1].columns}) > MAX_WIDTH:
            raise OptionError(
                f"With {names[1]}, the parts have over {MAX_WIDTH:,} columns in all. Fit them with one `start_from`."
            )
        self.moments, self.margins = pooled(both), margins.pooled([self.margins, own_margins])

    def _chosen_share(self) -> float:
        assert self.moments
        chosen = float((self.moments.deviations**2).sum())
        return chosen / (chosen + float(self._mean(self.unchosen))) if chosen else 1.0

    def _add_signs(self, names: Sequence[str], release: ReleaseData) -> None:
        if unshared := set(release.columns) ^ set(self.first.columns):
            raise OptionError(
                f'Column "{min(unshared)}" is in only one of {names[0]} and {names[1]}, so they cannot be merged. '
                'Only releases of `estimator="classical"` may differ in their columns.'
            )
        require_same("scaling", names, self.first.scale is None, release.scale is None)
        places = by_name(release.columns, self.first.columns)
        self.signs = self.signs + max(release.n, 1) * release.matrix[np.ix_(places, places)]
        self.sigmas.append(max(release.n, 1) * (release.sigma or 0.0))
        self.centers.append(None if release.center is None else release.center[places])
        self.scales.append(None if release.scale is None else release.scale[places])

    def _of_signs(self, radius: float | None) -> Estimate:
        """The mean over the parts. What differs only between them does not show in it."""
        rows, center, scale = (
            np.maximum(self.counts, 1).sum(),
            self._mean(self.centers),
            self._mean(self.scales),
        )
        scale = None if scale is None else scale * np.all(np.array(self.scales) > 0, axis=0)
        sigma = float(np.hypot.reduce(self.sigmas)) / rows
        estimate = write_up.of_signs(
            replace(self.first, center=center, scale=scale), self.signs / rows, sigma, self.first.k
        )
        if self.first.estimator != "robust" or radius is None:
            return estimate
        shifts = (np.array(self.centers) - center) / (
            1.0 if scale is None else np.where(scale > 0, scale, np.inf)
        )
        # A far narrower column than the others hardly counts, and its center is mostly noise.
        within = np.maximum(np.diag(estimate.matrix), np.diag(estimate.matrix).mean() / 4)
        if (self._mean((shifts / radius) ** 2) <= _CENTER_SPREAD**2 * within).all():
            return estimate
        text = (
            "The parts' centres differ, and each robust part measures its rows about its own. So the merged directions "
            'miss what differs between the parts. Fit all with one `start_from`, or use `estimator="classical"`.'
        )
        return replace(estimate, findings=(*estimate.findings, Finding("stale_start", text)))

    def _mean(self, values: Any) -> Any:
        """Over the parts that have a value, weighted by their counts. A value that all share stays as it is."""
        held = [
            (one, max(count, 1)) for one, count in zip(values, self.counts, strict=True) if one is not None
        ]
        if not held:
            return None
        stacked, weights = map(np.array, zip(*held, strict=True))
        return stacked[0] + np.average(stacked - stacked[0], axis=0, weights=weights)

    def _require_one_unit(self, name: str, release: ReleaseData, moments: Moments | None) -> None:
        """Only spreads that stand out from the noise are compared, so a column may be constant or empty in a part."""
        spreads = np.zeros(len(release.columns)) if release.scale is None else release.scale
        if moments is not None:
            spreads = moments.deviations * (np.diag(moments.matrix) > _CLEAR_SIGMAS * moments.noise**2)
        for place in np.flatnonzero(spreads).tolist():
            column = release.columns[place]
            known = [*self.spreads.get(column, []), (float(spreads[place]), name)]
            (least, narrow), (most, wide) = self.spreads[column] = [min(known), max(known)]
            if most > _OTHER_UNIT * least:
                raise OptionError(
                    f'Column "{column}" varies about {most / least:,.0f} times as much in {wide} as in {narrow}, as if '
                    "its unit differed. Convert it and fit again, or if the two do differ so, pass `force=True`."
                )


def _form(release: ReleaseData) -> object:
    """What must agree for the parts' columns to mean the same."""
    choice = release.column_choice
    return release.long_form, choice and (choice["sources"], choice["categories"], choice["unused"])


def _joined(names: Sequence[str], layout: Layout, other: Layout) -> Layout:
    """The layout that reads the columns and labels of both."""
    mine, theirs = layout.selection.categories, other.selection.categories
    for source in layout.sources.keys() & other.sources.keys():
        if not (source in mine and source in theirs):
            require_same(
                f'reading of column "{source}"', names, layout.columns_of(source), other.columns_of(source)
            )
    labels = {
        source: tuple(dict.fromkeys([*(mine.get(source) or ()), *(theirs.get(source) or ())]))
        for source in (*mine, *theirs)
    }
    found = tuple(dict.fromkeys([*layout.selection.found, *other.selection.found]))
    return replace(
        layout,
        sources={**layout.sources, **other.sources},
        selection=replace(layout.selection, categories=labels, found=found),
        array_names={**layout.array_names, **other.array_names},
        types={**other.types, **layout.types, **dict.fromkeys(_fractional(layout, other), "float")},
    )


def _fractional(layout: Layout, other: Layout) -> list[str]:
    """The columns that hold whole numbers in one table and floats in the other."""
    return [
        name for name in layout.types if {layout.types[name], other.types.get(name)} == {"integer", "float"}
    ]


def _with_ruled_out_labels(both: Sequence[Moments], layout: Layout) -> list[Moments]:
    """A label that a part lacks is unknown there, unless its own labels leave no room for it.

    A site whose rows are all "north" has none of the "south" that fills the other site. To take that as unknown would
    give each label the whole table.
    """
    if set(both[0].columns) == set(both[1].columns):
        return list(both)
    columns, completed = layout.columns, []
    for part, other in (both, both[::-1]):
        part, elsewhere = part.taken(columns), other.taken(columns).means
        present = part.present.copy()
        for source in layout.selection.categories:
            places = by_name(columns, layout.columns_of(source))
            own = places[part.present[places] > 0]
            if len(own):
                noise = np.linalg.norm((part.mean_noise * part.unit)[own])
                room = max(1 - part.means[own].sum(), 0.0) + _CLEAR_SIGMAS * noise
                present[places[(present[places] == 0) & (elsewhere[places] > 2 * room)]] = present[own].max()
        completed.append(replace(part, present=present))
    return completed
