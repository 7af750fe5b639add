"""One release from several, as if their tables were stacked. It reads no rows and spends nothing.

Parts are taken one at a time, so a year of nights takes the room of two releases.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from dppca_spark.errors import Finding, OptionError, quoted
from dppca_spark.methods import frame, kendall, margins
from dppca_spark.methods.estimate import Estimate
from dppca_spark.methods.moments import Moments, pooled
from dppca_spark.options import MAX_WIDTH, Options
from dppca_spark.release import cost, loadings, score, write_up
from dppca_spark.release.model import ReleaseData
from dppca_spark.release.records import EarlierRecord
from dppca_spark.tables.keys import key_of, span
from dppca_spark.tables.layout import Layout

_LEAST_EPSILON = 1e-6  # No budget is smaller.
_OTHER_UNIT = 300  # Dollars and thousands of dollars are 1,000 apart. This leaves room for sites that differ.
_CLEAR_SIGMAS = 5  # Noise passes so many deviations less than once in a year of nights, over all columns.
_CENTER_SPREAD = 0.3  # Of a column's own spread. Two halves that are one deviation apart give 0.5.
_PROTECTED = ("privacy_unit", "per_unit", "neighbors")
_BIASES = ["rare_variance", "stale_start", "weak_columns", "not_ordinary", "skipped_rows"]
_OLDER_BIASES = ["uneven_columns", "far_rows", "many_clipped", "clipped_variance", "heavy_units"]
_REPEATED = dict.fromkeys(_BIASES + _OLDER_BIASES, 0.1) | {"mostly_missing": 0.9}
"""Pooling lessens noise, but not a bias. A merge repeats these warnings if their parts hold this share of the rows."""
_REPEATED |= {"public_only": 0, "upstream_step": 0, "fitted_step": 0}  # They limit or void the promise.


class _Part(NamedTuple):
    """What is kept of a part once it is pooled."""

    name: str
    release: ReleaseData
    """Without its matrices and its list of earlier releases."""
    spreads: np.ndarray
    """Each column's deviation where that stands out from the noise, and else 0."""


class _Pool(NamedTuple):
    """What one part measured, or several together. In `Moments`, NaN marks two columns that no part had both of."""

    sums: Any
    layout: Layout
    margins: margins.Margins


def merge(parts: Iterable[Any], title: str | None, disjoint: bool, force: bool) -> ReleaseData:
    """The release of all the parts' rows together.

    Args:
        parts: Private releases, each alone or in a pair, after the name that messages are to call it.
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
    pool: _Pool | None = None
    for number, given in enumerate(parts, 1):
        name, release = given if isinstance(given, tuple) else (f"Release {number}", given)
        part, own = _taken_apart(name, release)
        seen.append(part)
        _enter(part, cost.lineage(release.privacy, release.provenance, "part"), records, holders)
        for trait, value in _traits(release).items():
            _require_same(trait, [seen[0].name, name], _traits(seen[0].release)[trait], value)
        pool = own if pool is None else _pooled([seen[0].name, name], pool, own)
    if pool is None:
        raise OptionError("There is no release to merge. Name at least one.")
    if not force:
        _require_one_unit(seen)

    if disjoint and len(seen) > 1:  # What a part only started from may hold anyone, and so has no side.
        fits = [records[fit] for fit in holders]
        if fits[0]["neighbors"] == "replace" and len({fit.get("filter") for fit in fits}) > 1:
            raise OptionError(
                "A replaced person can leave one filter and enter another. Leave out `disjoint`."
            )
        sides = {fit: write_up.identity(part.release) for fit, part in holders.items()}
        declaration = hashlib.sha256(" ".join(sorted(sides.values())).encode()).hexdigest()[:32]
        for fit, side in sides.items():
            records[fit]["sides"] = [[declaration, side], *records[fit].get("sides", [])]
    releases, earlier = [part.release for part in seen], cost.distinct(records.values())
    estimate, facts = _analysed(releases, pool)
    provenance = _provenance(releases, title) | {"earlier": earlier}
    findings = [*_about_overlap(earlier, holders), *_about_sums(releases, estimate), *_repeated(releases)]
    merged = write_up.release_of(estimate, facts, _privacy(releases, earlier), provenance, findings)
    return write_up.with_signs_of(merged, releases[0])


def _taken_apart(name: str, release: ReleaseData) -> tuple[_Part, _Pool]:
    if release.privacy is None:
        raise OptionError(f"{name} is not private, and its values would show through. Leave it out.")
    sums = write_up.sums_of(release)
    spreads = np.zeros(len(release.columns)) if release.scale is None else release.scale
    if isinstance(sums, Moments):
        spreads = sums.deviations * (np.diag(sums.matrix) > _CLEAR_SIGMAS * sums.noise**2)
        sums.matrix.put(release.diagnostics.get("unshared_pairs", []), np.nan)
    without_list: Any = release.provenance | {"earlier": []}
    small = replace(release, matrix=np.empty(0), moments=None, margins=None, provenance=without_list)
    layout = replace(release.layout(), types=release.types)
    return _Part(name, small, spreads), _Pool(sums, layout, margins.from_dict(release.margins))


def _enter(part: _Part, entries: Any, records: dict[str, EarlierRecord], holders: dict[str, _Part]) -> None:
    """Add a part's entries to `records`, and make it the holder of each fit that it pools."""
    known: Any = part.release.provenance
    entries[0] |= {"n": part.release.n} | {key: known[key] for key in ("title", "source", "filter", "time")}
    for entry in entries:
        if entry["role"] == "part" or entry["id"] not in records:
            records[entry["id"]] = entry
        if entry["role"] == "part" and not entry.get("merged"):
            holder = holders.setdefault(entry["id"], part)
            if holder is not part:
                raise OptionError(f"{holder.name} and {part.name} hold one release twice. Give it once.")


def _traits(release: Any) -> dict[str, Any]:
    """What parts must agree on. The matrices of g-DPPCA and `robust` are of signs, and can only be averaged."""
    traits = {f"`{key}`": release.privacy[key] for key in _PROTECTED}
    choice = release.column_choice
    wide = choice and (choice["sources"], choice["categories"], choice["unused"])
    traits |= {"estimator": release.estimator, "sign": release.sign, "form": (release.long_form, wide)}
    if release.estimator != "classical":
        traits |= {"columns": set(release.columns), "scaling": release.scale is None}
    return traits


def _require_same(trait: str, names: Sequence[str], first: object, other: object) -> None:
    if first != other:
        detail = f": {first!r} and {other!r}" if isinstance(first or other, str) else ""
        way = 'Fit all with `neighbors="replace"`' if trait == "`neighbors`" else "Merge only like parts"
        raise OptionError(f"{' and '.join(names)} differ in their {trait}{detail}. {way}.")


def _require_one_unit(parts: Sequence[_Part]) -> None:
    """Only spreads that stand out from the noise are compared, so a column may be constant or empty in a part."""
    by_column = defaultdict(list)
    for name, release, spreads in parts:
        for place in np.flatnonzero(spreads):
            by_column[release.columns[place]].append((float(spreads[place]), name))
    for column, found in by_column.items():
        (least, narrow), (most, wide) = min(found), max(found)
        if most > _OTHER_UNIT * least:
            cause = f'"{column}" varies about {most / least:,.0f} times as much in {wide} as in {narrow}.'
            raise OptionError(f"{cause} Convert it to one unit, or if it has one, pass `force=True`.")


def _pooled(names: Sequence[str], pool: _Pool, new: _Pool) -> _Pool:
    """`classical` parts are pooled in the columns' own units, over all their columns."""
    if not isinstance(pool.sums, Moments):
        return pool._replace(sums=kendall.pooled(pool.sums, new.sums))
    layout, columns = pool.layout, list(dict.fromkeys([*pool.sums.columns, *new.sums.columns]))
    if len(columns) > MAX_WIDTH:
        raise OptionError(f"{names[1]} makes over {MAX_WIDTH:,} columns. Fit all with one `start_from`.")
    if not layout.choice:
        layout = _joined(names, layout, new.layout)
        columns = layout.columns
    both = [pool.sums.taken(columns), new.sums.taken(columns)]
    if not (layout.choice or layout.selection.item_column):
        both = [_with_ruled_out_labels(one, other, layout) for one, other in (both, both[::-1])]
    known = np.zeros((len(columns), len(columns)), bool)
    for one, other in (both, both[::-1]):
        gaps = np.isnan(one.matrix)
        known |= np.outer(one.present > 0, one.present > 0) & ~gaps
        if gaps.any():  # As 0, they would dilute what the other side measured.
            one.matrix[gaps] = np.nan_to_num(other.correlations * np.outer(one.spreads, one.spreads))[gaps]
    sums = pooled(both)
    sums.matrix[~known & np.outer(sums.present > 0, sums.present > 0)] = np.nan
    return _Pool(sums, layout, margins.pooled([pool.margins, new.margins]))


def _joined(names: Sequence[str], layout: Layout, other: Layout) -> Layout:
    """The layout that reads the columns and labels of both."""
    mine, theirs = layout.selection.categories, other.selection.categories
    if layout.sources.keys().isdisjoint(other.sources):
        raise OptionError(f"{names[1]} shares no column with the releases before it. Leave it out.")
    for source in layout.sources.keys() & other.sources.keys():
        if not (source in mine and source in theirs):
            _require_same(f'column "{source}"', names, layout.columns_of(source), other.columns_of(source))
    labels = {**mine, **theirs}
    for source in mine.keys() & theirs.keys():
        labels[source] = tuple(dict.fromkeys([*(mine[source] or ()), *(theirs[source] or ())]))
    found = tuple(dict.fromkeys([*layout.selection.found, *other.selection.found]))
    sources, arrays = {**layout.sources, **other.sources}, {**layout.array_names, **other.array_names}
    selection = replace(layout.selection, categories=labels, found=found)
    return Layout(sources, selection, array_names=arrays, types={**other.types, **layout.types})


def _with_ruled_out_labels(part: Moments, other: Moments, layout: Layout) -> Moments:
    """A label that a part lacks is unknown there, unless its own labels leave no room for it.

    A site whose rows are all "north" has none of the "south" that fills the other site. To take that as unknown would
    give each label the whole table.
    """
    present = part.present.copy()
    for source in layout.selection.categories:
        places = frame.by_name(part.columns, layout.columns_of(source))
        own = places[part.present[places] > 0]
        noise = np.linalg.norm((part.mean_noise * part.unit)[own])
        room = max(1 - part.means[own].sum(), 0.0) + _CLEAR_SIGMAS * noise
        ruled_out = places[(present[places] == 0) & (other.means[places] > 2 * room)]
        present[ruled_out] = present[own].max(initial=0)
    return replace(part, present=present)


def _analysed(parts: Sequence[ReleaseData], pool: _Pool) -> tuple[Estimate, dict[str, Any]]:
    """The estimate, and the public keys of its release. The first part gives k, the scaling and how a table is read."""
    first, sums, share = parts[0], pool.sums, None
    facts = vars(first) | pool.layout.facts() | {"ignored_columns": first.ignored_columns}
    facts["missing_values"] = _united_codes(parts)
    if first.column_choice:
        columns, choice = _chosen(parts)
        sums, share, facts["column_choice"] = sums.taken(columns), choice["variance_share"], choice
    kept = {key: value for key, value in first.diagnostics.items() if key in ("standardize", "clipping")}
    if np.isnan(sums.matrix).any():
        sums, kept["unshared_pairs"] = _completed(sums)
    for key in ("clipped_rows", "usable_rows"):
        counts: list[Any] = [part.diagnostics.get(key) for part in parts]
        kept[key] = None if None in counts else sum(counts)
    kept["public_scale"] = [one if one > 0 else None for one in write_up.public_scale(first, sums.columns)]
    estimate = write_up.analysed(first, sums, first.k, share)
    estimate = replace(estimate, scree=None, margins=pool.margins, diagnostics=estimate.diagnostics | kept)
    return estimate, facts | {"n": sum(part.n for part in parts)}


def _united_codes(parts: Sequence[ReleaseData]) -> Any:
    """A number that stood for a missing cell in any part does so in the whole. One list serves if all gave one."""
    if not any(isinstance(part.missing_values, dict) for part in parts):
        return sorted({code for part in parts for code in part.missing_values or ()}) or None
    united: dict[str, list[float]] = {}
    for part in parts:
        given = part.missing_values or {}
        by_name = given if isinstance(given, dict) else dict.fromkeys(part.layout().reads, given)
        united |= {name: sorted({*united.get(name, ()), *codes}) for name, codes in by_name.items()}
    return united


def _chosen(parts: Sequence[Any]) -> tuple[list[str], dict[str, Any]]:
    """All the columns that the parts chose from a wide table, in its order, and the `column_choice` of the whole."""
    known: dict[str, int] = {}
    for part in reversed(parts):
        known |= zip(part.columns, part.column_choice["places"], strict=True)
    choice, places = parts[0].column_choice, sorted(known.values())
    if len(set(places)) < len(places):  # Each part numbered the items that it found in its own way.
        places = list(range(len(places)))
    shares = [part.column_choice["variance_share"] for part in parts]
    share = min(np.average(shares, weights=[max(part.n, 1) for part in parts]), 1.0)
    whole = {"places": places, "variance_share": share, "width": max(choice["width"], places[-1] + 1)}
    return sorted(known, key=known.__getitem__), choice | whole


def _completed(moments: Moments) -> tuple[Moments, list[int]]:
    """Moments without NaN, and the places in their matrix that were inferred.

    Two columns that no part had together are taken to be related only through the columns that were measured with all
    others. That assumes the least, where 0 could contradict what was measured.
    """
    gaps, sizes = np.isnan(moments.matrix), np.outer(moments.spreads, moments.spreads)
    shared = ~gaps.any(axis=0)
    across = moments.correlations[shared]
    inverse, _ = loadings.stable_inverse(across[:, shared], moments.correlation_noise[shared])
    matrix = np.where(gaps, across.T @ inverse @ across * sizes, moments.matrix)
    return replace(moments, matrix=matrix), np.flatnonzero(gaps & (sizes > 0)).tolist()


def _privacy(parts: Sequence[ReleaseData], records: Sequence[EarlierRecord]) -> dict[str, Any]:
    """The cost of the parts and of all that they built on, each counted once, stated as one step."""
    promises: list[Any] = [part.privacy for part in parts]
    total = cost.together(records, min(promise["delta"] for promise in promises))
    mu = math.sqrt(2 * total["rho_with_earlier"])
    privacy = {key: promises[0][key] for key in ("calibration", *_PROTECTED)}
    privacy |= {"epsilon": max(total["epsilon_with_earlier"], _LEAST_EPSILON), "mu": mu}
    privacy |= {"delta": total["delta_with_earlier"], "rho": total["rho_with_earlier"]}
    privacy["threshold_delta"] = cost.threshold_delta(records)
    privacy["n_sigma"] = math.hypot(*(promise["n_sigma"] or 0.0 for promise in promises)) or None
    privacy["parts"] = sum(record["role"] == "part" for record in cost.counted(records))
    return privacy | {"steps": [{"name": "directions", "sensitivity": mu, "sigma": 1.0, "share": 1.0}]}


def _provenance(parts: Sequence[ReleaseData], title: str | None) -> dict[str, Any]:
    """The title, the sources and filters, and the latest standing of the ledger if all parts share one."""
    known: list[Any] = [part.provenance for part in parts]
    ledgers, filters = [one["ledger"] for one in known], list(dict.fromkeys(one["filter"] for one in known))
    sources = list(dict.fromkeys(one["source"] for one in known if one["source"]))
    one_ledger = all(ledger and ledger["id"] == ledgers[0]["id"] for ledger in ledgers)
    return {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "title": known[0]["title"] if title is None else title,
        "source": quoted(sources, 3) if len(sources) > 1 else "".join(sources) or None,
        "ledger": max(ledgers, key=lambda ledger: ledger["spent_epsilon"]) if one_ledger else None,
        "filter": filters[0] if len(filters) == 1 else "; ".join(one or "none" for one in filters),
        "public_steps": any(one["public_steps"] for one in known),
    }


def _repeated(parts: Sequence[ReleaseData]) -> Iterator[Finding]:
    """The parts' warnings that hold for the whole too, in the words of the largest part that has each."""
    rows = sum(part.n for part in parts)
    for code, least in _REPEATED.items():
        warned = [(part.n, one) for part in parts for one in part.coded_warnings if one.code == code]
        if warned and sum(part.n for part in parts if code in part.codes) >= least * rows:
            finding, prefix = max(warned)[1], "From the merged parts: " if least else ""
            yield finding._replace(text=prefix + finding.text.removeprefix(prefix))


def _about_sums(parts: Sequence[Any], estimate: Estimate) -> Iterator[Finding]:
    """What no part measured: a pair of columns, or for `robust` how far the parts' centers lie apart."""
    if pairs := estimate.diagnostics.get("unshared_pairs"):
        names = tuple(estimate.columns[place] for place in np.unique(np.mod(pairs, len(estimate.columns))))
        text = f"Some of {quoted(names)} are in no part together, so their covariance is a guess from the others."
        yield Finding("unshared_columns", f"{text} Fit all parts on the same columns and labels.", names)
    if estimate.estimator == "robust" and len(parts) > 1 and all(one.center is not None for one in parts):
        centers = [part.center[frame.by_name(part.columns, estimate.columns)] for part in parts]
        between = np.var(centers * score.factors(estimate) / estimate.diagnostics["clipping"]["radius"], 0)
        # A far narrower column than the others hardly counts, and its center is mostly noise.
        within = np.maximum(np.diag(estimate.matrix), np.diag(estimate.matrix).mean() / 4)
        if (between > _CENTER_SPREAD**2 * within).any():
            text = "The parts' centres differ, and merged robust directions miss that."
            yield Finding("stale_start", f"{text} Fit all with one `start_from`, or use `classical`.")


def _about_overlap(records: Iterable[Any], holders: dict[str, _Part]) -> list[Finding]:
    """Two merged fits that may hold the same rows. Where they plainly do, they cannot be declared disjoint."""
    fits = sorted((one for one in records if one["id"] in holders), key=lambda one: not one["partition"])
    found: list[Finding] = []
    for one, other in combinations(fits, 2):
        sides = zip(one.get("sides", []), other.get("sides", []), strict=False)
        declared = any(mine[0] == theirs[0] and mine != theirs for mine, theirs in sides)
        if _may_overlap(one, other, declared):
            where = " and ".join(dict.fromkeys([holders[one["id"]].name, holders[other["id"]].name]))
            text = f"By their ledger or partitions, two fits in {where} may hold the same rows."
            if declared and all(one.get(key) == other.get(key) for key in ("source", "filter")):
                raise OptionError(f"{text} No source or filter tells them apart. Leave out `disjoint`.")
            found = found or [Finding("overlap", f"{text} Such rows count twice, so leave one out.")]
    return found


def _may_overlap(one: EarlierRecord, other: EarlierRecord, declared: bool) -> bool:
    """Without a ledger, nothing says that two fits read one table. Nor do two ledgers that were `declared` disjoint.

    If only one of them read a partition, it is the first.
    """
    one_ledger = "ledger" in one and one["ledger"] == other.get("ledger")
    mine, theirs = one["partition"], other["partition"]
    if not mine or (declared and not one_ledger):
        return one_ledger
    if theirs:
        return mine["column"] != theirs["column"] or cost.share_rows(mine["value"], theirs["value"])
    # A date that was not yet past when the whole table was read has rows that came later.
    key, day = key_of(mine["value"]), (other.get("time") or "9999")[: len("2026-01-31")]
    return span(key) is None or key < day
