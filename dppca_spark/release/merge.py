"""One release from several, as if their tables were stacked. It reads no rows and spends nothing.

Parts are taken one at a time, so a year of nights takes the room of two releases.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

import numpy as np

from dppca_spark.errors import Finding, OptionError
from dppca_spark.methods import kendall, margins
from dppca_spark.methods.estimate import Estimate
from dppca_spark.methods.frame import by_name
from dppca_spark.methods.moments import Moments, pooled
from dppca_spark.options import MAX_WIDTH, Options
from dppca_spark.release import checks, cost, write_up
from dppca_spark.release.model import ReleaseData
from dppca_spark.release.records import EarlierRecord
from dppca_spark.tables.layout import Layout

_EMPTY_SIGMAS = 3.5  # An empty table's noisy count passes this many deviations once in 4,000 nights.
_LEAST_EPSILON = 1e-6  # No budget is smaller.
_MOST_SOURCES = 3  # Each part's own is kept in its entry.
_OTHER_UNIT = 300  # Dollars and thousands of dollars are 1,000 apart. This leaves room for sites that differ.
_CLEAR_SIGMAS = 3
_CENTER_SPREAD = 0.3  # Of a column's own spread. Two halves that are one deviation apart give 0.5.
_OF_PARTS = "From the merged parts: "
# Pooling lessens noise, but not a bias. So a merge repeats these warnings, if the parts that have them hold over this
# share of its rows. The last line has the codes of older releases, and of those the last two void or limit the promise.
_REPEATED = {
    **dict.fromkeys(("rare_variance", "stale_start", "weak_columns", "skipped_rows"), 0.1),
    "mostly_missing": 0.9,
    **dict.fromkeys(("uneven_columns", "far_rows", "many_clipped", "clipped_variance", "heavy_units"), 0.1),
    **dict.fromkeys(("upstream_step", "fitted_step"), -1.0),
}


@dataclass(frozen=True)
class _Part:
    """What a merge keeps of each release that it was given."""

    name: str
    n: int
    privacy: Mapping[str, Any]
    provenance: Mapping[str, Any]
    findings: list[Finding]

    @property
    def empty(self) -> bool:
        """Whether its count is no more than the noise can make."""
        return bool(self.n < _EMPTY_SIGMAS * (self.privacy["n_sigma"] or 0.0))

    @property
    def found_nothing(self) -> bool:
        """Older versions released an empty night as noise of another estimator. It is paid for, but not pooled."""
        return self.empty and any(one.code in ("fallback", "unscaled") for one in self.findings)


def merge(
    parts: Iterable[ReleaseData | tuple[str, ReleaseData]],
    title: str | None = None,
    disjoint: bool = False,
    force: bool = False,
) -> ReleaseData:
    """The release of all the parts' rows together.

    Args:
        parts: Private releases, each alone or after the name that messages are to call it.
        title: What the merged data is. By default, the first part's.
        disjoint: Declares that no person is in two of them, so that the dearest part's cost is the whole's.
        force: Merge even though a column's scale differs between them as if its unit did.
    """
    title = Options.of({"title": title, "method": "covariance"}).title
    if not all(isinstance(flag, bool | np.bool_) for flag in (disjoint, force)):
        raise OptionError("`disjoint` and `force` must each be True or False.")
    seen: list[_Part] = []
    records: dict[str, EarlierRecord] = {}
    holders: dict[str, _Part] = {}
    pool = None
    for number, given in enumerate(parts, 1):
        name, release = given if isinstance(given, tuple) else (f"Release {number}", given)
        if release.privacy is None:
            raise OptionError(
                f"{name} is not private, and its exact values would show through. Leave it out."
            )
        part = _Part(
            name, release.n, release.privacy, {**release.provenance, "earlier": []}, release.coded_warnings
        )
        seen.append(part)
        for key in ("privacy_unit", "per_unit", "neighbors"):
            _require_same(f"`{key}`", (seen[0].name, name), seen[0].privacy[key], part.privacy[key])
        _enter(release, part, records, holders)
        if not part.found_nothing:
            pool = pool or _Pool(name, release, force)
            pool.add(name, release)
    if pool is None:
        raise OptionError("There is no release with rows to merge. Name at least one.")

    if disjoint and len(seen) > 1:
        _declare_disjoint(records, holders)
    earlier, (estimate, facts) = write_up.distinct(records.values()), pool.result()
    provenance = _provenance(seen, title) | {"earlier": earlier}
    merged = write_up.release_of(estimate, facts, _privacy(seen, earlier), provenance)
    overlaps = checks.about_overlap(
        [records[fit] for fit in holders], {fit: holders[fit].name for fit in holders}
    )
    findings = [*estimate.findings, *overlaps, *pool.about_centers(estimate), *_repeated(seen)]
    return checks.with_warnings(write_up.with_signs_of(merged, pool.first), findings)


def _enter(
    release: ReleaseData, part: _Part, records: dict[str, EarlierRecord], holders: dict[str, _Part]
) -> None:
    """Adds a part's entries to `records`. `holders` tells, by ID, which part brought each fit that is pooled."""
    own, *older = write_up.lineage(release, "part")
    about: Any = {key: part.provenance[key] for key in ("title", "source", "time")}
    for record in (own | about | {"n": part.n, "empty": part.empty}, *older):
        if record["role"] != "part":
            records.setdefault(record["id"], record)
        elif record["id"] in holders:
            raise OptionError(
                f"The same release is given twice, by itself or inside a merged one: see {holders[record['id']].name} "
                f"and {part.name}. Give each once."
            )
        else:
            records[record["id"]] = record
            if not record.get("merged"):
                holders[record["id"]] = part


def _declare_disjoint(records: dict[str, EarlierRecord], holders: Mapping[str, _Part]) -> None:
    """Puts each fit on the side of the part that brought it. What a part only started from may hold anyone."""
    sides = {fit: part.provenance["id"] for fit, part in holders.items()}
    declaration = hashlib.sha256(" ".join(sorted(set(sides.values()))).encode()).hexdigest()[:32]
    for fit, side in sides.items():
        records[fit] = {**records[fit], "sides": [[declaration, side], *records[fit].get("sides", [])]}


def _privacy(parts: Sequence[_Part], records: Sequence[EarlierRecord]) -> dict[str, Any]:
    """The cost of the parts and of all that they built on, each counted once, stated as one step."""
    total = cost.together(records, min(part.privacy["delta"] for part in parts))
    mu = math.sqrt(2 * total["rho_with_earlier"])
    return {
        "epsilon": max(total["epsilon_with_earlier"], _LEAST_EPSILON),
        "delta": total["delta_with_earlier"],
        "threshold_delta": cost.threshold_delta(records),
        "mu": mu,
        "rho": total["rho_with_earlier"],
        **{key: parts[0].privacy[key] for key in ("calibration", "privacy_unit", "per_unit", "neighbors")},
        "n_sigma": math.hypot(*(part.privacy["n_sigma"] or 0.0 for part in parts)) or None,
        "parts": sum(record["role"] == "part" for record in cost.counted(records)),
        "steps": [{"name": "directions", "sensitivity": mu, "sigma": 1.0, "share": 1.0}],
    }


def _provenance(parts: Sequence[_Part], title: str | None) -> dict[str, Any]:
    """The title, the sources and filters, and the latest standing of the ledger if all parts share one."""

    def values(key: str) -> list[Any]:
        return [part.provenance[key] for part in parts]

    ledgers, filters = values("ledger"), list(dict.fromkeys(values("filter")))
    sources = list(dict.fromkeys(filter(None, values("source"))))
    more = f" and {len(sources) - _MOST_SOURCES:,} more" if len(sources) > _MOST_SOURCES else ""
    one_ledger = all(ledger and ledger["id"] == ledgers[0]["id"] for ledger in ledgers)
    return {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "title": values("title")[0] if title is None else title,
        "source": ", ".join(sources[:_MOST_SOURCES]) + more or None,
        "ledger": max(ledgers, key=lambda ledger: ledger["spent_epsilon"]) if one_ledger else None,
        "filter": filters[0] if len(filters) == 1 else "; ".join(one or "none" for one in filters),
        "public_steps": any(values("public_steps")),
    }


def _repeated(parts: Sequence[_Part]) -> Iterator[Finding]:
    """The parts' warnings that hold for the whole too, in the words of the largest part that has each."""
    for code, least in _REPEATED.items():
        warned = [(part.n, one) for part in parts for one in part.findings if one.code == code]
        rows = sum(part.n for part in parts if any(one.code == code for one in part.findings))
        if warned and rows > least * sum(part.n for part in parts):
            finding = max(warned)[1]
            yield finding._replace(text=_OF_PARTS + finding.text.removeprefix(_OF_PARTS))


class _Pool:
    """The running sums of parts of one estimator. The first gives k, the scaling and the order of its columns.

    `classical` parts are pooled in the columns' own units, over all their columns. The matrices of g-DPPCA and `robust`
    are of signs, and can only be averaged.
    """

    def __init__(self, name: str, first: ReleaseData, force: bool) -> None:
        self.name, self.first, self.force = name, first, force
        self.layout = replace(first.layout(), types=first.types)
        self.sums: Any = None
        self.margins = margins.from_dict(first.margins)
        self.totals: dict[str, Any] = dict.fromkeys(("n", "clipped_rows", "usable_rows", "chosen"), 0)
        self.centers: list[np.ndarray] = []
        """Those of `robust` parts."""
        self.spreads: dict[str, list[tuple[float, str]]] = {}
        """Each column's least and greatest deviation, with the part that has it."""
        self.places: dict[str, int] = {}
        """Where chosen columns stand in their wide table."""

    def add(self, name: str, release: ReleaseData) -> None:
        names, sums, choice = (self.name, name), write_up.sums_of(release), release.column_choice
        _require_same("estimator", names, self.first.estimator, release.estimator)
        _require_same("sign", names, self.first.sign, release.sign)
        _require_same("form of table", names, _form(self.first), _form(release))
        if not self.force:
            self._require_one_unit(name, release, sums)
        if self.sums is None:
            self.sums = sums
        elif isinstance(sums, Moments):
            self._add_moments(names, release, sums)
        else:
            _require_same("columns", names, set(self.first.columns), set(release.columns))
            _require_same("scaling", names, self.first.scale is None, release.scale is None)
            self.sums = kendall.pooled(self.sums, sums)
        if release.estimator == "robust" and release.center is not None:
            self.centers.append(release.center[by_name(release.columns, self.first.columns)])
        if choice:
            self.places = dict(zip(release.columns, choice["places"], strict=True)) | self.places
        own = {
            **release.diagnostics,
            "n": release.n,
            "chosen": choice and release.n * choice["variance_share"],
        }
        for key, total in self.totals.items():
            self.totals[key] = None if None in (total, own.get(key)) else total + own[key]

    def result(self) -> tuple[Estimate, dict[str, Any]]:
        """The estimate, and the public keys of its release, which scores a table as the first part does."""
        first, sums, n, share = self.first, self.sums, self.totals["n"], None
        keys = ("method", "sign", "pairs", "on_invalid", "missing_values", "ignored_columns", "long_form")
        facts = self.layout.facts() | {key: getattr(first, key) for key in keys} | {"n": n}
        if choice := first.column_choice:
            columns, places = sorted(self.places, key=self.places.__getitem__), sorted(self.places.values())
            if len(set(places)) < len(places):  # Each part numbered the items that it found in its own way.
                places = list(range(len(places)))
            sums, share = sums.taken(columns), min(self.totals["chosen"] / n, 1.0)
            facts["column_choice"] = {**choice, "places": places, "variance_share": share}
            facts["column_choice"]["width"] = max(choice["width"], places[-1] + 1)
        elif isinstance(sums, Moments):
            sums = sums.taken(self.layout.columns)
        estimate = write_up.analysed(first, sums, first.k, share)
        kept = {key: value for key, value in first.diagnostics.items() if key in ("standardize", "clipping")}
        kept |= {key: self.totals[key] for key in ("clipped_rows", "usable_rows")}
        kept["public_scale"] = [
            one if one > 0 else None for one in write_up.public_scale(first, estimate.columns)
        ]
        estimate = replace(
            estimate, scree=None, margins=self.margins, diagnostics=estimate.diagnostics | kept
        )
        return estimate, facts

    def about_centers(self, estimate: Estimate) -> Iterator[Finding]:
        """Each `robust` part measures its rows about its own center, so what differs between them does not show."""
        if len(self.centers) > 1:
            scale = 1.0 if estimate.scale is None else np.where(estimate.scale > 0, estimate.scale, np.inf)
            between = np.var(self.centers / (scale * self.first.diagnostics["clipping"]["radius"]), axis=0)
            # A far narrower column than the others hardly counts, and its center is mostly noise.
            within = np.maximum(np.diag(estimate.matrix), np.diag(estimate.matrix).mean() / 4)
            if (between > _CENTER_SPREAD**2 * within).any():
                text = "The parts' centres differ, and merged robust directions miss that. Fit all parts with one "
                yield Finding("stale_start", text + '`start_from`, or use `estimator="classical"`.')

    def _add_moments(self, names: Sequence[str], release: ReleaseData, moments: Moments) -> None:
        both, known = [self.sums, moments], {*self.sums.columns, *moments.columns}
        if len(known) > MAX_WIDTH:
            raise OptionError(
                f"With {names[1]} there are over {MAX_WIDTH:,} columns. Fit all with one `start_from`."
            )
        if not release.column_choice:
            self.layout = _joined(names, self.layout, replace(release.layout(), types=release.types))
            both = both if release.long_form else _with_ruled_out_labels(both, self.layout)
        self.sums = pooled(both)
        self.margins = margins.pooled([self.margins, margins.from_dict(release.margins)])

    def _require_one_unit(self, name: str, release: ReleaseData, sums: Any) -> None:
        """Only spreads that stand out from the noise are compared, so a column may be constant or empty in a part."""
        spreads = np.zeros(len(release.columns)) if release.scale is None else release.scale
        if isinstance(sums, Moments):
            spreads = sums.deviations * (np.diag(sums.matrix) > _CLEAR_SIGMAS * sums.noise**2)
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
    if layout.sources.keys().isdisjoint(other.sources):
        raise OptionError(f"{names[1]} shares no column with the releases before it. Leave it out.")
    for source in layout.sources.keys() & other.sources.keys():
        if not (source in mine and source in theirs):
            _require_same(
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
        types={
            **other.types,
            **layout.types,
            **{name: kind for name, kind in other.types.items() if kind == "float"},
        },
    )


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


def _require_same(trait: str, names: Sequence[str], first: object, other: object) -> None:
    if first != other:
        detail = f": {first!r} and {other!r}" if isinstance(first or other, str) else ""
        raise OptionError(
            f"{' and '.join(names)} differ in their {trait}{detail}. Merge only releases that agree."
        )
