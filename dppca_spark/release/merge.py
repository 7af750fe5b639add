"""One release from several, as if their tables were stacked. It reads no rows and spends nothing.

Parts are taken one at a time, so a year of nights takes the room of two releases.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import numpy as np

from dppca_spark.errors import Finding, OptionError
from dppca_spark.options import Options
from dppca_spark.release import checks, cost, write_up
from dppca_spark.release.model import ReleaseData
from dppca_spark.release.pool import Pool, require_same
from dppca_spark.release.records import EarlierRecord

_EMPTY_SIGMAS = 3.5  # An empty table's noisy count passes this many deviations once in 4,000 nights.
_LEAST_EPSILON = 1e-6  # No budget is smaller.
_MOST_SOURCES = 3  # Each part's own is kept in its entry.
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
            require_same(f"`{key}`", (seen[0].name, name), seen[0].privacy[key], part.privacy[key])
        _enter(release, part, records, holders)
        if not part.found_nothing:
            pool = pool or Pool(name, release, force)
            pool.add(name, release)
    if pool is None:
        raise OptionError("There is no release with rows to merge. Name at least one.")

    if disjoint and len(seen) > 1:
        _declare_disjoint(records, holders)
    earlier, estimate = write_up.distinct(records.values()), pool.estimate()
    provenance = _provenance(seen, title) | {"earlier": earlier}
    merged = write_up.release_of(estimate, pool.facts(), _privacy(seen, earlier), provenance)
    overlaps = checks.about_overlap(
        [records[fit] for fit in holders], {fit: holders[fit].name for fit in holders}
    )
    findings = [*estimate.findings, *overlaps, *_repeated(seen)]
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
