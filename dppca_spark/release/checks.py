"""The warnings that follow from a release itself: its directions, its budget and the releases behind it."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import TypeVar

import numpy as np

from dppca_spark.core.promise import epsilon_of
from dppca_spark.errors import Finding
from dppca_spark.release import cost
from dppca_spark.release.model import ReleaseData
from dppca_spark.release.records import TOPICS, EarlierRecord
from dppca_spark.tables.partition import key_of

R = TypeVar("R", bound=ReleaseData)

OF_DIRECTIONS = ("small_gap", "one_column", "beyond_floats")
"""The codes that depend on k and on the scaling."""

_ONE_COLUMN = 0.9  # A squared loading from which a direction is little but that column.
_MOST_NAMED = 10  # More names would bury the advice that follows them.
_LARGE_EPSILON = 20  # Beyond it, a result may be 500 million times as likely with a person as without.


def with_warnings(release: R, findings: Iterable[Finding], outside_ledger: bool = False) -> R:
    """A new release with what its estimator found, and what follows from the release itself."""
    if release.privacy:
        findings = [
            *findings,
            *about_directions(release),
            *_about_budget(release),
            *_about_earlier(release, outside_ledger),
        ]
    return with_findings(release, findings)


def with_findings(release: R, findings: Iterable[Finding]) -> R:
    """The same release with these warnings in place of its own."""
    findings = list(dict.fromkeys(findings))
    topics = dict(zip(release.codes, release.diagnostics["topics"], strict=True)) | TOPICS
    diagnostics = release.diagnostics.copy()
    diagnostics["codes"] = [one.code for one in findings]
    diagnostics["topics"] = [topics.get(one.code, "directions") for one in findings]
    diagnostics["warning_columns"] = [list(one.columns) for one in findings]
    return replace(release, warnings=[one.text for one in findings], diagnostics=diagnostics)


def about_directions(release: ReleaseData) -> Iterator[Finding]:
    """A direction that is one column alone, because that column dwarfs all that come after it.

    A standardized column that correlates with nothing also has a direction to itself, but with no more than its even
    part of the whole, and that is no fault.
    """
    shares, scaled = release.variance_shares, release.scale is not None
    weights = np.maximum(release.eigenvalues, 0) if shares is None else shares
    totals = np.full(len(weights), weights.sum()) if scaled else np.cumsum(weights[::-1])[::-1]
    alone = {
        f"pc{place + 1}": release.columns[int(np.abs(direction).argmax())]
        for place, direction in enumerate(release.directions.T[: np.count_nonzero(weights) - 1])
        if (direction**2).max() > _ONE_COLUMN and weights[place] > _ONE_COLUMN * totals[place]
    }
    if alone and release.privacy:
        listed = ", ".join(f'{pc} ("{name}")' for pc, name in list(alone.items())[:_MOST_NAMED])
        text = f"One column makes up nearly all of {listed}. If it is an ID, leave it out with `exclude`."
        if not scaled and release.column_choice is None:
            text += " If it is only in larger units than the others, use `standardize=True`."
            text += " `release.with_standardize()` does that for free." * (release.estimator == "classical")
        yield Finding("one_column", text, tuple(alone.values()))


def _about_budget(release: ReleaseData) -> Iterator[Finding]:
    """An epsilon or a delta so large that the promise means little."""
    assert release.privacy
    epsilon, delta = release.privacy["epsilon_with_earlier"], release.privacy["delta_with_earlier"]
    if epsilon > _LARGE_EPSILON:
        text = f"An epsilon of {epsilon:g} promises next to nothing. Guard this release as you do the table."
        yield Finding("weak_budget", text)
    elif delta * release.n >= 1:
        safe = 0.1 / release.n
        at_safe = epsilon_of(math.sqrt(2 * release.privacy["rho_with_earlier"]), safe)
        text = (
            f"delta ({delta:g}) is not below 1/n, so it makes a weak promise. Use a smaller one. The same noise gives "
            f"epsilon {at_safe:.3g} at delta = 1/(10n) = {safe:.3g}."
        )
        yield Finding("weak_budget", text)


def _about_earlier(release: ReleaseData, outside_ledger: bool) -> Iterator[Finding]:
    """The stated cost counts every earlier release that is named and protects the same thing. These are the others."""
    assert release.privacy
    records = cost.behind(release.privacy, release.provenance)
    causes = {
        "has another privacy unit or other neighbours. What that reveals is not bounded, so the whole stated "
        "guarantee": cost.protect_different_things(records),
        "was not recorded, and its cost comes on top. The stated guarantee": any(
            record.get("unnamed_earlier") for record in records
        ),
        "is not in this release's ledger. The ledger's total": outside_ledger,
    }
    if cause := next((text for text, holds in causes.items() if holds), None):
        text = f"This release builds on one that {cause} holds only if that release is already public."
        yield Finding("public_only", text)


def about_overlap(fits: Sequence[EarlierRecord], names: Mapping[str, str]) -> Iterator[Finding]:
    """The first two merged fits that may hold the same rows. `names` tells, by ID, which part brought each."""
    keys = {fit["id"]: key_of(fit["partition"]["value"]) for fit in fits if fit["partition"]}
    for one, other in combinations([fit for fit in fits if not fit.get("empty")], 2):
        if cause := _why_they_overlap(one, other, keys):
            where = " and ".join(dict.fromkeys([names[one["id"]], names[other["id"]]]))
            text = (
                f"Some parts may overlap: in {where}, {cause}. Rows that are in both count more than once. "
                "If there are such rows, leave one of the parts out."
            )
            yield Finding("overlap", text)
            return


def _why_they_overlap(one: EarlierRecord, other: EarlierRecord, keys: Mapping[str, str]) -> str | None:
    """Without a ledger, nothing says that two fits read one table. Nor do two ledgers that were declared disjoint."""
    one_ledger = "ledger" in one and one["ledger"] == other.get("ledger")
    if one.get("sides") != other.get("sides") and not one_ledger:
        return None
    if one["partition"] and other["partition"]:
        if one["partition"]["column"] != other["partition"]["column"]:
            return "the table is partitioned by different columns"
        return (
            "two fits read the same partition"
            if cost.share_rows(keys[one["id"]], keys[other["id"]])
            else None
        )
    if not (one["partition"] or other["partition"]):
        return "two fits read the whole table of one ledger" if one_ledger else None
    whole, key = (other, keys[one["id"]]) if one["partition"] else (one, keys[other["id"]])
    # A date that was not yet past when the whole table was read has rows that came later.
    day = (whole.get("time") or "9999")[: len("2026-01-31")]
    came_later = re.match(r"\d{4}-\d\d", key) and key >= day
    return None if came_later else f'one fit read the whole table and one its partition "{key}"'
