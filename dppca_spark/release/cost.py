"""What a release and all the releases behind it cost together.

A release lists every earlier one that shaped it, each once, in `provenance["earlier"]`. Its whole cost is the
ledger's formula over that list and itself.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from dppca_spark.core.promise import epsilon_of
from dppca_spark.release.records import EarlierRecord, PromiseRecord
from dppca_spark.tables.keys import key_of, overlap, span

_ROUNDING = 1e-6  # More than rounding can add to an epsilon that is worked out again from mu.
_LARGEST_MU = 1e9  # No chain of budgets comes near it, and the search for epsilon holds well beyond.
_key_of = lru_cache(4096)(key_of)  # A year of days is compared pair by pair.


def steps_fit(privacy: Mapping[str, Any]) -> bool:
    """Whether the steps' noise keeps the stated mu, and that mu every stated epsilon at its delta."""
    spent = math.hypot(*(step["sensitivity"] / step["sigma"] for step in privacy["steps"]))
    delta, whole = privacy["delta"] - privacy["threshold_delta"], math.sqrt(2 * privacy["rho_with_earlier"])
    if not (delta > 0 and privacy["delta_with_earlier"] < 1 and whole < _LARGEST_MU):
        return False
    bounds = [(spent, privacy["mu"]), (privacy["mu"], whole)]
    bounds.append((epsilon_of(min(privacy["mu"], whole), delta), privacy["epsilon"]))
    bounds.append((epsilon_of(whole, privacy["delta_with_earlier"]), privacy["epsilon_with_earlier"]))
    return all(value <= bound * (1 + _ROUNDING) for value, bound in bounds)


def lineage(privacy: Any, provenance: Mapping[str, Any], role: str = "own") -> list[EarlierRecord]:
    """The entry of a private release in this role, and then those of all that shaped it."""
    record: Any = {"role": role, "id": provenance["id"], "partition": provenance["partition"]}
    record |= {key: privacy[key] for key in (*PromiseRecord.__annotations__, "threshold_delta")}
    marks = {"merged": "parts" in privacy, "unnamed_earlier": provenance.get("unnamed_earlier")}
    record |= {mark: True for mark, applies in marks.items() if applies}
    if ledger := provenance["ledger"]:
        record["ledger"] = ledger["id"]
        record["unit_spans_partitions"] = ledger.get("unit_spans_partitions", False)
    records = [record]
    for earlier in provenance["earlier"]:
        if not earlier.get("in_fold"):
            records.append(earlier | {"role": "part" if role == earlier["role"] == "part" else "ancestor"})
    return records


def distinct(records: Iterable[EarlierRecord]) -> list[EarlierRecord]:
    """Each release once, in the first role that it has other than an ancestor's. Ancestors come last."""
    first: dict[str, EarlierRecord] = {}
    for record in sorted(records, key=lambda record: record["role"] == "ancestor"):
        first.setdefault(record["id"], record)
    return list(first.values())


def counted(records: Sequence[EarlierRecord]) -> list[EarlierRecord]:
    """The entries that add to the cost: no merge, and no fold of format 3 whose members are all listed."""
    listed = {record["id"] for record in records}
    needless = [one["id"] for one in records if "folded" in one and listed.issuperset(one["folded"]["ids"])]
    return [record for record in records if not record.get("merged") and record["id"] not in needless]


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
        return together(lineage(privacy, provenance), privacy["delta"])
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
    """`_totals` for releases that may all hold the same person.

    Rows of one partition meet the releases on the whole table and those that reach the partition, at worst the
    dearest. If their person has rows in others too, a release on the whole table, or on the month of that day, sees one
    person removed and another added. That doubles its mu, so it counts four times. Partitions of a second column cut
    across the first one's, and count as the whole table.
    """
    column, (whole, every) = partition_column(records), np.zeros((2, 2))
    keyed = []
    for record in records:
        mu = record["folded"]["mu_every_partition"] if "folded" in record else record["mu"]
        threshold, partition = record.get("threshold_delta", 0.0), record["partition"]
        every += (mu**2, threshold)
        if partition and partition["column"] == column:
            keyed.append((record, _key_of(partition["value"]), (record["mu"] ** 2, threshold)))
        else:
            whole += (mu**2, threshold)
    dearest, partly = np.zeros((2, 2))
    for key in {key for _, key, _ in keyed}:
        met = [(own, costs) for record, own, costs in keyed if _reaches(record, own, key)]
        of_all = np.sum([costs for _, costs in met], axis=0)
        of_longer = np.sum([costs for own, costs in met if len(own) < len(key) and span(key)], axis=0)
        dearest, partly = np.maximum(dearest, of_all), np.maximum(partly, of_all + 3 * of_longer)
    return np.array([whole + dearest, every, 4 * whole + partly])


def _reaches(record: EarlierRecord, own: str, key: str) -> bool:
    """Whether a release of the partition `own` may have read all of `key`, as a month has its days."""
    if "folded" not in record:
        return len(key) >= len(own) and share_rows(own, key)
    last = record["folded"]["last_partition"] or own
    return share_rows(own, key) or _in_natural_order(own) <= _in_natural_order(key) <= _in_natural_order(last)


def share_rows(value: str, other: str) -> bool:
    """Whether two partitions can. Keys of one length are of one kind, which spares a year of days from being parsed."""
    key, other = _key_of(value), _key_of(other)
    return key == other if len(key) == len(other) else overlap(key, other)


def _in_natural_order(key: str) -> tuple[str, str]:
    """Sorts as a fold's partitions run: "day 9" before "day 10"."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), key), key
