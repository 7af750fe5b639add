"""What a release and all the releases behind it cost together.

A release lists every earlier one that shaped it, each once, in `provenance["earlier"]`. Its whole cost is the
ledger's formula over that list and itself.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from dppca_spark.core.promise import composed, epsilon_of, in_every_partition, part_of_a_unit
from dppca_spark.release.records import EarlierRecord
from dppca_spark.tables.keys import key_of, overlap

_ROUNDING = 1e-6  # More than rounding can add to an epsilon that is worked out again from mu.
_LARGEST_MU = 1e9  # No chain of budgets comes near it, and the search for epsilon holds well beyond.


def steps_fit(privacy: Mapping[str, Any]) -> bool:
    """Whether the steps' noise keeps the stated mu, and that mu every stated epsilon at its delta."""
    spent = math.hypot(*(step["sensitivity"] / step["sigma"] for step in privacy["steps"]))
    delta, whole = privacy["delta"] - privacy["threshold_delta"], math.sqrt(2 * privacy["rho_with_earlier"])
    if not (delta > 0 and privacy["delta_with_earlier"] < 1 and whole < _LARGEST_MU):
        return False
    bounds = (
        (spent, privacy["mu"]),
        (privacy["mu"], whole),
        (epsilon_of(min(privacy["mu"], whole), delta), privacy["epsilon"]),
        (epsilon_of(whole, privacy["delta_with_earlier"]), privacy["epsilon_with_earlier"]),
    )
    return all(value <= bound * (1 + _ROUNDING) for value, bound in bounds)


def record_of(privacy: Mapping[str, Any], provenance: Mapping[str, Any], role: str) -> EarlierRecord:
    """A release's entry in the list of a later one."""
    keys = ("epsilon", "delta", "threshold_delta", "mu", "privacy_unit", "neighbors")
    record: Any = {"role": role, "id": provenance["id"], "partition": provenance["partition"]}
    record |= {key: privacy[key] for key in keys}
    if "parts" in privacy:
        record["merged"] = True
    if provenance.get("unnamed_earlier"):
        record["unnamed_earlier"] = True
    if ledger := provenance["ledger"]:
        record["ledger"] = ledger["id"]
        record["unit_spans_partitions"] = ledger.get("unit_spans_partitions", False)
    return record


def behind(privacy: Mapping[str, Any], provenance: Mapping[str, Any]) -> list[EarlierRecord]:
    """The entries of a release itself and of all that shaped it."""
    return [record_of(privacy, provenance, "own"), *provenance["earlier"]]


def counted(records: Sequence[EarlierRecord]) -> list[EarlierRecord]:
    """The entries that add to the cost: no merge, and of format 3's folds either the fold or all its members."""
    records = [record for record in records if not record.get("in_fold")]
    listed = {record["id"] for record in records}
    needless = [one["id"] for one in records if "folded" in one and listed.issuperset(one["folded"]["ids"])]
    return [record for record in records if not record.get("merged") and record["id"] not in needless]


def releases_in(records: Sequence[EarlierRecord]) -> int:
    """How many fits these entries stand for."""
    return sum(record["folded"]["releases"] if "folded" in record else 1 for record in counted(records))


def spans_partitions(records: Sequence[EarlierRecord]) -> bool:
    """Whether a ledger of these releases holds a person to one total over all partitions."""
    return any(record.get("unit_spans_partitions") and record["privacy_unit"] for record in records)


def protect_different_things(records: Sequence[EarlierRecord]) -> bool:
    """Whether they differ in unit or neighbours. Then the sum of their costs bounds nothing, unless some are public."""
    return len({(record["privacy_unit"], record["neighbors"]) for record in records}) > 1


def partition_column(records: Iterable[EarlierRecord]) -> str | None:
    """The column by which the first of these releases that read one partition chose it."""
    return next((record["partition"]["column"] for record in records if record["partition"]), None)


def with_earlier(privacy: Mapping[str, Any], provenance: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of `privacy` that state the cost of a release and of all that are behind it."""
    if provenance["earlier"]:
        return together(behind(privacy, provenance), privacy["delta"])
    return {f"{key}_with_earlier": privacy[key] for key in ("epsilon", "delta", "rho")}


def together(records: Sequence[EarlierRecord], delta: float) -> dict[str, Any]:
    """The keys of `privacy` that state what these releases cost together, at about this delta.

    The chances of finding a label of one person add up, and come out of delta. Once they would take over half of it,
    the stated delta grows instead.
    """
    paid, spans = counted(records), spans_partitions(records)
    one_partition, every_partition, part_of_a_person = _totals(paid).tolist()
    costs = {"epsilon_with_earlier": every_partition if spans else one_partition}
    if paid[0]["privacy_unit"] is not None and partition_column(paid) is not None:
        costs["epsilon_every_partition"] = every_partition
        if part_of_a_person > one_partition and not spans:
            costs["epsilon_part_of_an_id"] = part_of_a_person
    delta = max(delta, *(2 * threshold for _, threshold in costs.values()))
    figures: dict[str, Any] = {key: _epsilon(one[0], delta - one[1]) for key, one in costs.items()}
    figures |= {"delta_with_earlier": delta, "rho_with_earlier": costs["epsilon_with_earlier"][0] / 2}
    if any("sides" in record for record in paid):
        figures["disjoint"] = True
    return figures


def threshold_delta(records: Sequence[EarlierRecord]) -> float:
    """The part of `together`'s delta that is the chance of finding a label of one person."""
    return float(_totals(counted(records))[1 if spans_partitions(records) else 0, 1])


def _epsilon(mu_squared: float, delta: float) -> float:
    """The epsilon of this cost. A budget's mu is rounded down, so 1 comes back as 0.9999999999, and is stated as 1."""
    epsilon = epsilon_of(math.sqrt(mu_squared), delta)
    return round(epsilon, 6) if 0 <= round(epsilon, 6) - epsilon < 1e-9 * epsilon else epsilon


def _totals(records: Sequence[EarlierRecord], depth: int = 0) -> np.ndarray:
    """A row for each kind of change (one partition, every partition, part of a person), of mu² and threshold delta.

    A person is on one side at most of a merge that was declared disjoint, so only its dearest side counts.
    """
    common, merges = [], defaultdict[str, dict[str, list[EarlierRecord]]](lambda: defaultdict(list))
    for record in records:
        if len(record.get("sides", [])) > depth:
            merge, side = record["sides"][depth]
            merges[merge][side].append(record)
        else:
            common.append(record)
    by_side = ([_totals(side, depth + 1) for side in sides.values()] for sides in merges.values())
    return sum((np.max(totals, axis=0) for totals in by_side), _composed(common))


def _composed(records: Sequence[EarlierRecord]) -> np.ndarray:
    """`_totals` for releases that may all hold the same person."""
    squares, thresholds, everywhere = [], [], []
    for record, keys in zip(records, _partitions_reached(records), strict=True):
        in_all = (record["folded"]["mu_every_partition"] if "folded" in record else record["mu"]) ** 2
        squares += [(key, in_all if key is None else record["mu"] ** 2) for key in keys]
        thresholds += [(key, record.get("threshold_delta", 0.0)) for key in keys]
        everywhere.append((in_all, record.get("threshold_delta", 0.0)))
    every = [in_every_partition((None, costs[place]) for costs in everywhere) for place in (0, 1)]
    both = (squares, thresholds)
    return np.array([list(map(composed, both)), every, list(map(part_of_a_unit, both))])


def _partitions_reached(records: Sequence[EarlierRecord]) -> list[list[str | None]]:
    """For each entry, the listed partitions whose rows it may have read, or [None] for the whole table.

    A month reaches its days. Partitions of a second column cut across the first one's, and count as the whole table.
    """
    column = partition_column(records)
    read = [record["partition"] for record in records]
    keys = [key_of(one["value"]) if one and one["column"] == column else None for one in read]
    listed = {key: _in_natural_order(key) for key in keys if key is not None}
    reached: list[list[str | None]] = []
    for record, key in zip(records, keys, strict=True):
        if key is None:
            reached.append([None])
        elif "folded" in record:
            last = _in_natural_order(record["folded"]["last_partition"] or key)
            within = [one for one in listed if listed[key] <= listed[one] <= last]
            reached.append([one for one in listed if one in within or share_rows(key, one)])
        else:
            reached.append([key, *(one for one in listed if len(one) > len(key) and overlap(key, one))])
    return reached


def share_rows(key: str, other: str) -> bool:
    """Whether two partitions can. Keys of one length are of one kind, which spares a year of days from being parsed."""
    return key == other if len(key) == len(other) else overlap(key, other)


def _in_natural_order(key: str) -> tuple[str, str]:
    """Sorts as a fold's partitions run: "day 9" before "day 10"."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), key), key
