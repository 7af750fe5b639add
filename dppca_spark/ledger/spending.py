"""What a ledger has spent, and what it still admits.

A run is admitted while the mu^2 of all the releases that one unit can be in stays within the mu^2 of the total.
The total is fixed beforehand, so it holds even when releases are chosen after seeing others (Smith and
Thakurta 2022). By the same result, a run that stops after its noisy count owes only that count.

A run that finds labels also has a small chance of showing one person's. Those chances add up, and come off the
total's delta before its mu is computed.
"""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from operator import itemgetter
from typing import NamedTuple

from dppca_spark.core.promise import SAFETY, Budget, epsilon_of
from dppca_spark.errors import LedgerError, printable
from dppca_spark.ledger.book import Book, Entry, Json, Request, token
from dppca_spark.tables.partition import span

TOLERANCE = SAFETY / 5  # Lets an exact fit survive rounding. Budget.mu leaves ten times as much unused.
SMALLEST_EPSILON = 1e-6  # No Budget is smaller, so less room than this is none.
LABELS_SHARE = 0.25  # The most of a ledger's delta that finding labels may take: 25 fits at the least.
LEAST_REMAINDER = 0.25  # Of a run's mu^2. With less, its noise would be over twice what was asked for.


class Load(NamedTuple):
    """What some releases cost a unit that is in all of them."""

    mu_squared: float
    threshold_delta: float


def loads(entries: Iterable[Request], all_add_up: bool, partition: str | None = None) -> set[Load]:
    """What these releases cost each kind of unit that `partition` can hold. None is the whole table.

    A row is in the releases on its own key and on the keys that contain it: its day, its month, the whole table.
    """
    by_key = defaultdict(list)
    for entry in entries:
        by_key[_path(None if all_add_up else entry.partition)].append(entry)
    asked, found = _path(partition), set()
    for path in {asked, *(path for path in by_key if path[: len(asked)] == asked)}:
        met = [entry for depth in range(len(path) + 1) for entry in by_key.get(path[:depth], ())]
        found.add(Load(*(math.fsum(getattr(entry, name) for entry in met) for name in Load._fields)))
    return found


def _path(key: str | None) -> tuple[str, ...]:
    """A key as its month, day and moment, as far as it names them. Two overlap if one path begins the other."""
    if key is None or (times := span(key)) is None:
        return () if key is None else (key,)
    return (f"{times[0]:%Y-%m}", key[:10], key)[: 1 + (key.count("-") > 1) + (" " in key)]


def left(book: Book, load: Load) -> float:
    """The mu^2 that a unit with this load has left. It is negative if the load is too high."""
    if load.threshold_delta > LABELS_SHARE * book.delta * (1 + TOLERANCE):
        return -math.inf
    return Budget(book.total_epsilon, book.delta - load.threshold_delta).mu ** 2 - load.mu_squared


def fits(book: Book, found: Iterable[Load]) -> bool:
    return all(left(book, load) >= -TOLERANCE * load.mu_squared for load in found)


def epsilon(book: Book, found: set[Load]) -> float:
    """What the highest of these loads is, at the ledger's delta."""
    # Undo the rounding of Budget.mu, so that a ledger with the total reported here holds these releases.
    pairs = ((math.sqrt(cost) / (1 - SAFETY), book.delta - labels) for cost, labels in found)
    spent = max(epsilon_of(mu, delta) if delta > 0 else math.inf for mu, delta in pairs)
    return min(spent, book.total_epsilon) if fits(book, found) else spent


def room(book: Book, found: set[Load], delta: float) -> float:
    """The epsilon, at `delta`, of the largest release that fits beside each of these loads."""
    if found == {(0, 0)} and delta == book.delta:
        return book.total_epsilon
    largest = epsilon_of(math.sqrt(max(min(left(book, load) for load in found), 0)), delta)
    return largest if largest >= SMALLEST_EPSILON else 0.0


def same_id(book: Book, request: Request) -> list[Entry]:
    """The earlier charges of this release ID. Those that went beyond their count must have asked for the same."""
    name = request.release_id
    earlier = [entry for entry in book.releases if name is not None and entry.release_id == name]
    for entry in earlier:
        old, new = _asked(entry), _asked(request)
        keys = ["partition"] if entry.not_ready else sorted(old | new)
        changed = [key for key in keys if old.get(key) != new.get(key) and (key != "input" or entry.input)]
        if changed:
            steps = (
                f"pass `{key}={quoted(old[key])}`" if key in old else f"leave out `{key}`" for key in changed
            )
            way = ", ".join(steps).replace("pass `input=", "read `").replace(", pass ", ", ")
            raise LedgerError(
                f"Release {quoted(name)} was already charged, with another input or other options. To repeat "
                f"that run, {way}. For a new release, use a new `release_id`. Nothing was spent."
            )
    return earlier


def stopped(book: Book) -> list[Entry]:
    """The runs that were not ready, whose remainder is worth having and has not been taken over."""
    last = {entry.release_id or entry.id: entry for entry in book.releases}
    taken = {entry.continues for entry in book.releases}
    return [
        entry
        for entry in last.values()
        if entry.not_ready
        and entry.id not in taken
        and entry.not_ready.remainder >= LEAST_REMAINDER * (entry.not_ready.remainder + _counted(entry))
    ]


def with_held(book: Book, but: str | None = None) -> list[Entry]:
    """The charges, and the remainder that is held for each release ID that was not ready."""
    held = [
        entry.model_copy(update={"mu_squared": entry.not_ready.remainder})
        for entry in stopped(book)
        if entry.not_ready and entry.release_id not in (None, but)
    ]
    return book.releases + held


def admit(book: Book, request: Request, earlier: Sequence[Entry]) -> Entry:
    """The entry to charge, or an error if the request breaks the ledger's terms or does not fit.

    A retry of a run that was not ready pays for what the earlier counts left of its budget, and its release lists
    them among its steps. A run without an ID may be continued by any run on its partition that needs the room.
    """
    _check_terms(book, request)
    own = token()
    file = earlier[0].file if earlier else f"{own}.json"
    fresh = Entry(**dict(request), id=own, file=file)
    choices = [fresh]
    for stop in stopped(book):
        remainder = request.mu_squared - _counted(stop)
        ours = stop.release_id in (None, request.release_id) and stop.partition == request.partition
        if ours and remainder >= LEAST_REMAINDER * request.mu_squared:
            retry = fresh.model_copy(update={"mu_squared": remainder, "continues": stop.id})
            choices.insert(0 if stop.release_id else len(choices), retry)
    taken = with_held(book, but=request.release_id)
    all_add_up = book.model_copy(update={"privacy_unit": request.privacy_unit}).all_add_up
    for entry in choices:
        if fits(book, loads([*taken, entry], all_add_up, request.partition)):
            return entry
    found = loads(taken, all_add_up, request.partition)
    where = f" across all partitions of {each(request.privacy_unit)}" if all_add_up else " on these rows"
    message = (
        f"This release needs epsilon {request.epsilon:.10g} (delta {request.delta:g}), and the ledger has room for "
        f"{shown(room(book, found, request.delta), ROUND_FLOOR)}{where if book.partition_by else ''}."
    )
    if request.threshold_delta:
        message += " Finding labels also takes some of its delta: list them, or reuse them with `start_from`."
    if earlier and not earlier[-1].not_ready:
        message += f" {lost_charge(earlier[-1])}"
    if held := taken[len(book.releases) :]:
        message += (
            f" Budget is held for a rerun of release {quoted(held[-1].release_id)}, which was not ready."
        )
    raise LedgerError(f"{message} Nothing was spent.")


def summary(book: Book, kept: set[str]) -> Json:
    """The figures of `Ledger.summary`. `kept` names the files that the ledger has for its charges."""
    entries, taken, together = book.releases, with_held(book), book.all_add_up
    whole = [entry for entry in entries if entry.partition is None]
    parts: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        if entry.partition is not None:
            parts[entry.partition].append(entry)
    costs = [{"value": key, "epsilon": epsilon(book, loads(part, True))} for key, part in parts.items()]
    anywhere = loads((entry for entry in taken if together or entry.partition is None), True)
    people = book.privacy_unit and book.partition_by
    unit = [book.privacy_unit, book.partition_by if people and not together else None]
    # To a release on the whole table, losing one partition's rows removes a person and adds another: twice the mu.
    partly = loads([*entries, *whole * 3], False)
    return book.model_dump(exclude={"format_version", "id", "releases"}) | {
        "spent_epsilon": epsilon(book, loads(entries, together)),
        "remaining_epsilon": room(book, loads(taken, together), book.delta),
        "unit_spans_partitions": bool(people and together),
        "unit_columns": [name for name in unit if name],
        "whole_table_epsilon": epsilon(book, loads(whole, True)),
        "partitions": len(parts),
        "most_expensive_partition": max(costs, key=itemgetter("epsilon"), default=None),
        "remaining_epsilon_new_partition": room(book, anywhere, book.delta) if book.partition_by else None,
        "epsilon_every_partition": epsilon(book, loads(entries, True)) if people else None,
        "epsilon_part_of_an_id": epsilon(book, partly) if people else None,
        "not_ready": [entry.release_id for entry in taken[len(entries) :]],
        "releases": [
            entry.model_dump(exclude=None if entry.not_ready else {"not_ready"})
            | {"stored": entry.file in kept}
            for entry in entries
        ],
    }


def lost_charge(entry: Entry) -> str:
    return (
        f"Release {quoted(entry.release_id)} was charged by a run of {printable(entry.time)} that has stored no "
        "result. That run failed or is still going, and its charge stays spent."
    )


def quoted(value: object) -> str:
    """A user's value as Python writes it, with nothing that could steer a terminal."""
    return printable(str(value) if isinstance(value, bool | None) else json.dumps(value, ensure_ascii=False))


def each(unit: str | None) -> str:
    return "each row" if unit is None else f"each {quoted(unit)}"


def shown(epsilon: float, rounding: str = ROUND_CEILING) -> str:
    """Four digits, rounded to the safe side once the root finder's last digits are dropped."""
    return f"{float(Context(prec=4, rounding=rounding).create_decimal(f'{epsilon:.9g}')):g}"


def _check_terms(book: Book, request: Request) -> None:
    unit = book.privacy_unit
    if request.neighbors != book.neighbors:
        cause = f'One total cannot cover two kinds of neighbours. Pass `neighbors="{book.neighbors}"`'
    elif request.partition is not None and not book.partition_by:
        cause = "This ledger was started without `partition_by`. Leave out `partition`"
    elif (unit or book.releases) and unit != request.privacy_unit:
        way = f"Pass `privacy_unit={quoted(unit)}`" if unit else "Leave out `privacy_unit`"
        cause = f"This ledger protects {each(unit)}, and this release {each(request.privacy_unit)}. {way}"
    else:
        return
    raise LedgerError(f"{cause}, or use another ledger. Nothing was spent.")


def _counted(entry: Entry) -> float:
    return math.fsum(count.mu_squared for count in entry.not_ready.counts) if entry.not_ready else 0.0


def _asked(request: Request) -> Json:
    """All that two runs of one release ID must agree on. `min_rows` never changes what a run releases."""
    fields = request.model_dump(
        include={"epsilon", "delta", "privacy_unit", "neighbors", "partition", "input"}
    )
    asked = request.options | fields | {"min_rows": None}
    return {key: value for key, value in asked.items() if value not in (None, [], {})}
