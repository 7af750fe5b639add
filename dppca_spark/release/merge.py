"""One release from several, as if their tables were stacked. It reads no rows and spends nothing.

Parts are taken one at a time, so a year of nights takes the room of two releases.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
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
_CLEAR_SIGMAS = 5  # Noise passes so many deviations less than once in a year of nights, over all columns.
_CENTER_SPREAD = 0.3  # Of a column's own spread. Two halves that are one deviation apart give 0.5.
_PROTECTED = ("privacy_unit", "per_unit", "neighbors")
_OF_PARTS = "From the merged parts: "
# Pooling lessens noise, but not a bias. So a merge repeats these warnings, if the parts that have them hold over this
# share of its rows. The last line has the codes of older releases, and of those the last two void or limit the promise.
_REPEATED = {
    **dict.fromkeys(("rare_variance", "stale_start", "weak_columns", "not_ordinary", "skipped_rows"), 0.1),
    "mostly_missing": 0.9,
    **dict.fromkeys(("uneven_columns", "far_rows", "many_clipped", "clipped_variance", "heavy_units"), 0.1),
    **dict.fromkeys(("upstream_step", "fitted_step"), -1.0),
}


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
    seen: list[ReleaseData] = []
    records: dict[str, EarlierRecord] = {}
    holders: dict[str, str] = {}
    pool, sides = _Pool(force), dict[str, str]()
    for number, given in enumerate(parts, 1):
        name, part = given if isinstance(given, tuple) else (f"Release {number}", given)
        if part.privacy is None:
            raise OptionError(f"{name} is not private, and its values would show through. Leave it out.")
        sides |= dict.fromkeys(_enter(name, part, records, holders), write_up.identity(part))
        pool.add(name, part)
        without_list: Any = part.provenance | {"earlier": []}
        seen.append(replace(part, matrix=np.empty(0), moments=None, margins=None, provenance=without_list))
    if pool.sums is None:
        raise OptionError("There is no release with rows to merge. Name at least one.")

    if disjoint and len(seen) > 1:  # What a part only started from may hold anyone, and so has no side.
        declaration = hashlib.sha256(" ".join(sorted(sides.values())).encode()).hexdigest()[:32]
        for fit, side in sides.items():
            records[fit]["sides"] = [[declaration, side], *records[fit].get("sides", [])]
    earlier, (estimate, facts) = write_up.distinct(records.values()), pool.result()
    provenance = _provenance(seen, title) | {"earlier": earlier}
    merged = write_up.release_of(estimate, facts, _privacy(seen, earlier), provenance)
    findings = [*checks.about_overlap(earlier, holders), *pool.about_centers(estimate), *_repeated(seen)]
    return checks.with_warnings(write_up.with_signs_of(merged, pool.first), [*estimate.findings, *findings])


def _enter(
    name: str, part: ReleaseData, records: dict[str, EarlierRecord], holders: dict[str, str]
) -> list[str]:
    """Adds a part's entries to `records`, and gives the IDs of the fits in it. `holders` has its name for each."""
    entries = write_up.lineage(part, "part")
    entries[0].update({"n": part.n, "title": part.provenance["title"]})
    entries[0].update({"source": part.provenance["source"], "time": part.provenance["time"]})
    for record in entries:
        if record["role"] == "part" or record["id"] not in records:
            records[record["id"]] = record
    fits = [record["id"] for record in entries if record["role"] == "part" and not record.get("merged")]
    for fit in holders.keys() & fits:
        raise OptionError(
            f"{holders[fit]} and {name} hold the same release, which would count twice. Give it once."
        )
    holders |= dict.fromkeys(fits, name)
    return fits


def _privacy(parts: Sequence[ReleaseData], records: Sequence[EarlierRecord]) -> dict[str, Any]:
    """The cost of the parts and of all that they built on, each counted once, stated as one step."""
    promises: list[Any] = [part.privacy for part in parts]
    total = cost.together(records, min(promise["delta"] for promise in promises))
    mu = math.sqrt(2 * total["rho_with_earlier"])
    return {
        "epsilon": max(total["epsilon_with_earlier"], _LEAST_EPSILON),
        "delta": total["delta_with_earlier"],
        "threshold_delta": cost.threshold_delta(records),
        "mu": mu,
        "rho": total["rho_with_earlier"],
        **{key: promises[0][key] for key in ("calibration", *_PROTECTED)},
        "n_sigma": math.hypot(*(promise["n_sigma"] or 0.0 for promise in promises)) or None,
        "parts": sum(record["role"] == "part" for record in cost.counted(records)),
        "steps": [{"name": "directions", "sensitivity": mu, "sigma": 1.0, "share": 1.0}],
    }


def _provenance(parts: Sequence[ReleaseData], title: str | None) -> dict[str, Any]:
    """The title, the sources and filters, and the latest standing of the ledger if all parts share one."""
    known: list[Any] = [part.provenance for part in parts]
    ledgers, filters = [one["ledger"] for one in known], list(dict.fromkeys(one["filter"] for one in known))
    sources = list(dict.fromkeys(one["source"] for one in known if one["source"]))
    more = f" and {len(sources) - _MOST_SOURCES:,} more" if len(sources) > _MOST_SOURCES else ""
    one_ledger = all(ledger and ledger["id"] == ledgers[0]["id"] for ledger in ledgers)
    return {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "title": known[0]["title"] if title is None else title,
        "source": ", ".join(sources[:_MOST_SOURCES]) + more or None,
        "ledger": max(ledgers, key=lambda ledger: ledger["spent_epsilon"]) if one_ledger else None,
        "filter": filters[0] if len(filters) == 1 else "; ".join(one or "none" for one in filters),
        "public_steps": any(one["public_steps"] for one in known),
    }


def _repeated(parts: Sequence[ReleaseData]) -> Iterator[Finding]:
    """The parts' warnings that hold for the whole too, in the words of the largest part that has each."""
    for code, least in _REPEATED.items():
        warned = [(part.n, one) for part in parts for one in part.coded_warnings if one.code == code]
        if (
            sum(part.n for part in parts if code in part.codes) > least * sum(part.n for part in parts)
            and warned
        ):
            finding = max(warned)[1]
            yield finding._replace(text=_OF_PARTS + finding.text.removeprefix(_OF_PARTS))


class _Pool:
    """The running sums of parts of one estimator. The first gives k, the scaling and the order of its columns.

    `classical` parts are pooled in the columns' own units, over all their columns. The matrices of g-DPPCA and `robust`
    are of signs, and can only be averaged.
    """

    name: str
    first: ReleaseData
    layout: Layout
    margins: margins.Margins

    def __init__(self, force: bool) -> None:
        self.force, self.protected = force, dict[str, tuple[str, Any]]()
        self.sums: Any = None
        self.totals: dict[str, Any] = dict.fromkeys(("n", "clipped_rows", "usable_rows", "chosen"), 0)
        self.centers: list[np.ndarray] = []
        """Those of `robust` parts."""
        self.spreads: dict[str, list[tuple[float, str]]] = {}
        """Each column's least and greatest deviation, with the part that has it."""
        self.places: dict[str, int] = {}
        """Where chosen columns stand in their wide table."""

    def add(self, name: str, release: ReleaseData) -> None:
        privacy: Any = release.privacy
        for key in _PROTECTED:
            first_name, value = self.protected.setdefault(key, (name, privacy[key]))
            _require_same(f"`{key}`", (first_name, name), value, privacy[key])
        # Older versions released an empty night as noise of another estimator. It is paid for, but not pooled.
        if release.n < _EMPTY_SIGMAS * (privacy["n_sigma"] or 0) and {"fallback", "unscaled"} & {
            *release.codes
        }:
            return
        sums, choice = write_up.sums_of(release), release.column_choice
        layout = replace(release.layout(), types=release.types)
        if self.sums is None:
            self.name, self.first, self.layout = name, release, layout
            self.sums, self.margins = sums, margins.from_dict(release.margins)
        else:
            self._pool((self.name, name), release, layout, sums)
        if not self.force:
            self._require_one_unit(name, release, sums)
        if release.estimator == "robust" and release.center is not None:
            self.centers.append(release.center[by_name(release.columns, self.first.columns)])
        if choice:
            self.places = dict(zip(release.columns, choice["places"], strict=True)) | self.places
        own: Any = {**release.diagnostics, "n": release.n}
        own["chosen"] = choice and release.n * choice["variance_share"]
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
        given = write_up.public_scale(first, estimate.columns)
        kept["public_scale"] = [one if one > 0 else None for one in given]
        diagnostics = estimate.diagnostics | kept
        return replace(estimate, scree=None, margins=self.margins, diagnostics=diagnostics), facts

    def about_centers(self, estimate: Estimate) -> Iterator[Finding]:
        """Each `robust` part measures its rows about its own center, so what differs between them does not show."""
        if len(self.centers) > 1:
            scale = 1.0 if estimate.scale is None else np.where(estimate.scale > 0, estimate.scale, np.inf)
            between = np.var(
                np.array(self.centers) / scale / self.first.diagnostics["clipping"]["radius"], axis=0
            )
            # A far narrower column than the others hardly counts, and its center is mostly noise.
            within = np.maximum(np.diag(estimate.matrix), np.diag(estimate.matrix).mean() / 4)
            if (between > _CENTER_SPREAD**2 * within).any():
                text = "The parts' centres differ, and merged robust directions miss that. Fit all parts with one "
                yield Finding("stale_start", text + '`start_from`, or use `estimator="classical"`.')

    def _pool(self, names: Sequence[str], release: ReleaseData, layout: Layout, sums: Any) -> None:
        _require_same("estimator", names, self.first.estimator, release.estimator)
        _require_same("sign", names, self.first.sign, release.sign)
        _require_same("form of table", names, _form(self.first), _form(release))
        if not isinstance(sums, Moments):
            _require_same("columns", names, set(self.first.columns), set(release.columns))
            _require_same("scaling", names, self.first.scale is None, release.scale is None)
            self.sums = kendall.pooled(self.sums, sums)
            return
        both = [self.sums, sums]
        if len({*self.sums.columns, *sums.columns}) > MAX_WIDTH:
            raise OptionError(f"{names[1]} makes over {MAX_WIDTH:,} columns. Fit all with one `start_from`.")
        if not release.column_choice:
            self.layout = _joined(names, self.layout, layout)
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
            _require_same(f'column "{source}"', names, layout.columns_of(source), other.columns_of(source))
    labels = {source: [*(mine.get(source) or ()), *(theirs.get(source) or ())] for source in (*mine, *theirs)}
    labels = {source: list(dict.fromkeys(listed)) for source, listed in labels.items()}
    floats = {source: kind for source, kind in other.types.items() if kind == "float"}
    found = tuple(dict.fromkeys([*layout.selection.found, *other.selection.found]))
    return replace(
        layout,
        sources={**layout.sources, **other.sources},
        selection=replace(layout.selection, categories=labels, found=found),
        array_names={**layout.array_names, **other.array_names},
        types={**other.types, **layout.types, **floats},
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
        raise OptionError(f"{' and '.join(names)} differ in their {trait}{detail}. Merge only like parts.")
