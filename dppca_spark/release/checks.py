"""The warnings that follow from a release itself: its directions, its budget and the releases behind it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import combinations
from typing import TypeVar

import numpy as np

from dppca_spark.errors import Finding
from dppca_spark.release import cost
from dppca_spark.release.model import ReleaseData
from dppca_spark.release.records import TOPICS, EarlierRecord
from dppca_spark.tables.keys import key_of

R = TypeVar("R", bound=ReleaseData)

OF_DIRECTIONS = ("small_gap", "one_column", "beyond_floats")
"""The codes that depend on k and on the scaling."""

_ONE_COLUMN = 0.9  # A squared loading from which a direction is little but that column.
_MOST_NAMED = 10  # More names would bury the advice that follows them.
_LARGE_EPSILON = 20  # Beyond it, a result may be 500 million times as likely with a person as without.


def with_warnings(release: R, findings: Iterable[Finding], outside_ledger: bool = False) -> R:
    """A new release with what its estimator found, and what follows from the release itself."""
    if release.privacy:
        findings = [*findings, *about_directions(release), *_about_promise(release, outside_ledger)]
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
            text += " That is free with release.with_standardize()." if release.moments else ""
        yield Finding("one_column", text, tuple(alone.values()))


def _about_promise(release: ReleaseData, outside_ledger: bool) -> Iterator[Finding]:
    """A budget so large that it means little, and earlier releases that the stated cost or the ledger leaves out."""
    assert release.privacy
    epsilon, delta = release.privacy["epsilon_with_earlier"], release.privacy["delta_with_earlier"]
    if epsilon > _LARGE_EPSILON:
        text = f"An epsilon of {epsilon:g} promises next to nothing. Guard this release as you do the table."
        yield Finding("weak_budget", text)
    elif delta * release.n >= 1:
        text = f"A delta of {delta:g} is a weak promise for so large a table. Use one well below 1/n."
        yield Finding("weak_budget", text)
    records = cost.behind(release.privacy, release.provenance)
    if cost.protect_different_things(records):
        cause = "has another privacy unit or other neighbours. The whole stated guarantee"
    elif any(record.get("unnamed_earlier") for record in records):
        cause = "was not recorded, and its cost comes on top. The stated guarantee"
    elif outside_ledger:
        cause = "is not in this release's ledger. The ledger's total"
    else:
        return
    text = f"This release builds on one that {cause} holds only if that release is already public."
    yield Finding("public_only", text)


def about_overlap(records: Iterable[EarlierRecord], names: Mapping[str, str]) -> Iterator[Finding]:
    """The first two merged fits that may hold the same rows. `names` tells, by ID, which part brought each."""
    fits = [record for record in records if record["id"] in names]
    keys = {fit["id"]: key_of(fit["partition"]["value"]) for fit in fits if fit["partition"]}
    for one, other in combinations(fits, 2):
        if cause := _why_they_overlap(one, other, keys):
            where = " and ".join(dict.fromkeys([names[one["id"]], names[other["id"]]]))
            text = f"Some parts may overlap: in {where}, {cause}. Rows in both count more than once."
            yield Finding("overlap", f"{text} If there are such rows, leave one of the parts out.")
            return


def _why_they_overlap(one: EarlierRecord, other: EarlierRecord, keys: Mapping[str, str]) -> str | None:
    """Without a ledger, nothing says that two fits read one table. Nor do two ledgers that were declared disjoint."""
    one_ledger = "ledger" in one and one["ledger"] == other.get("ledger")
    if one.get("sides") != other.get("sides") and not one_ledger:
        return None
    if one["partition"] and other["partition"]:
        if one["partition"]["column"] != other["partition"]["column"]:
            return "the table is partitioned by different columns"
        shared = cost.share_rows(keys[one["id"]], keys[other["id"]])
        return "two fits read the same partition" if shared else None
    if not (one["partition"] or other["partition"]):
        return "two fits read the whole table of one ledger" if one_ledger else None
    whole, key = (other, keys[one["id"]]) if one["partition"] else (one, keys[other["id"]])
    # A date that was not yet past when the whole table was read has rows that came later.
    day = (whole.get("time") or "9999")[: len("2026-01-31")]
    came_later = re.match(r"\d{4}-\d\d", key) and key >= day
    return None if came_later else f'one fit read the whole table and one its partition "{key}"'
