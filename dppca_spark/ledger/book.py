"""The ledger's file, or "book", and its arithmetic: what it has spent, and what it still admits.

The file is strict JSON that is checked whenever it is read.

A run is admitted while the mu^2 of all the releases that one unit can be in stays within the mu^2 of the total.
The total is fixed beforehand, so it holds even when releases are chosen after seeing others (Smith and
Thakurta 2022). By the same result, a run that stops after its noisy count owes only that count.

A run that finds labels also has a small chance of showing one person's. Those chances add up, and come off the
total's delta before its mu is computed.
"""

import json
import math
import secrets
from collections import defaultdict
from collections.abc import Iterable, Sequence
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, model_validator

from dppca_spark.core.promise import SAFETY, Budget, epsilon_of
from dppca_spark.errors import InputError, LedgerError, OptionError, printable
from dppca_spark.tables.keys import key_of, span

TOLERANCE = SAFETY / 5  # Lets an exact fit survive rounding. Budget.mu leaves ten times as much unused.
SMALLEST_EPSILON = 1e-6  # No Budget is smaller, so less room than this is none.
LABELS_SHARE = 0.25  # The most of a ledger's delta that finding labels may take: 25 fits at the least.
LEAST_REMAINDER = 0.25  # Of a run's mu^2. With less, its noise would be over twice what was asked for.
LOST_CHARGE = "A run of this `release_id` failed or is still going, and its charge stays spent."
FORMAT = 4
MAX_BYTES = 64 << 20  # Some 40,000 charges.
# Formats 1 to 3 held only the options that differed from these.
OLD_DEFAULTS = {"k": 2, "group_size": 64, "method": "private", "on_invalid": "error", "per_unit": "mean"}
OLD_DEFAULTS |= {"estimator": "kendall", "calibration": "analytic", "sign": "spherical", "pairs": "auto"}
OLD_DEFAULTS |= dict.fromkeys(("standardize", "center", "scree", "histogram", "public_steps"), False)

Json = dict[str, Any]
Name = Annotated[str, Field(min_length=1)]
Positive = Annotated[float, Field(gt=0, lt=1e20)]  # Far above any budget's, and safe to add up.


def token() -> str:
    return secrets.token_hex(16)


class _Model(BaseModel):
    # A wrong path may lead to a table, whose cells must not be shown.
    model_config = ConfigDict(strict=True, allow_inf_nan=False, hide_input_in_errors=True, defer_build=True)


class Count(_Model):
    """A noisy sum that a run drew before it stopped. Its value is not kept."""

    name: str
    sensitivity: Positive
    sigma: Positive
    mu_squared: Positive


class Stop(_Model):
    """A run that was not ready: the mu^2 that it left, and its counts after those of the attempts before it."""

    remainder: Positive
    counts: list[Count] = Field(min_length=1)


class Request(_Model):
    """What a run asks for. Nothing in it is computed from the rows."""

    time: str
    """When the run began. The time of the charge would show how long the rows took to read."""
    release_id: Name | None
    epsilon: Positive
    delta: Positive
    mu_squared: Positive
    threshold_delta: float = Field(default=0.0, ge=0, lt=1)
    """The chance that a label of one person shows. It lies outside mu, and adds up by itself."""
    privacy_unit: Name | None
    neighbors: str
    partition: str | None = None
    """A key from `tables.keys.key_of`. None is the whole table."""
    input: str | None = None
    options: dict[str, JsonValue]


class Entry(Request):
    """A charge. Its `mu_squared` is what it costs, without the counts that earlier attempts paid for."""

    id: str
    file: str = Field(pattern=r"^[0-9a-f]{32}\.json$")
    """Where its release is kept. Charges of one release ID share it, so the first release stored is everyone's."""
    not_ready: Stop | None = None
    continues: str | None = None
    """The charge whose remainder this one took over."""

    @property
    def paid_file(self) -> str:
        """Where its noisy answers are kept, until the release is."""
        return f"{self.id}.paid"

    @property
    def counts(self) -> list[Count]:
        """If its run was not ready: all that it and the attempts before it drew."""
        return self.not_ready.counts if self.not_ready else []


class Book(_Model):
    """The total, the terms that every release shares, and the charges."""

    format_version: Literal[4] = 4
    id: str | None
    total_epsilon: float
    delta: float
    privacy_unit: Name | None
    """The first charge sets one that was left open."""
    neighbors: Literal["add-remove", "replace"]
    partition_by: Name | None
    unit_spans_partitions: bool
    releases: list[Entry]

    @model_validator(mode="after")
    def _is_sound(self) -> Self:
        Budget(self.total_epsilon, self.delta)
        if self.partition_by and self.neighbors != "add-remove":
            # A replaced row could leave one partition and enter another.
            raise OptionError('`partition_by` needs `neighbors="add-remove"`. Drop one of them.')
        return self

    @property
    def all_add_up(self) -> bool:
        """Whether one protected unit can be in every release. A row lies in one partition."""
        return not self.partition_by or (self.unit_spans_partitions and self.privacy_unit is not None)

    def to_bytes(self) -> bytes:
        entries = [entry.model_dump(exclude_defaults=True) for entry in self.releases]
        content = self.model_dump(exclude={"releases"}) | {"releases": entries}
        # An argument that could not be decoded becomes a JSON escape.
        return (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode(errors="backslashreplace")


def load(data: bytes, path: str) -> Book:
    try:
        # A table in JSON would take seconds and gigabytes to parse. The zeros are UTF-16's.
        if len(data) > 1 << 20 and b'"total_epsilon"' not in data[:4096].replace(b"\0", b""):
            raise ValueError
        content = json.loads(data, object_pairs_hook=_unique)
        if content["format_version"] > FORMAT:
            raise InputError(f'"{path}" is a ledger of a newer format. Upgrade dppca-spark.')
        return Book.model_validate(upgrade(content))
    except (KeyError, TypeError, ValueError, OptionError, RecursionError):
        raise InputError(f'"{path}" is damaged or no ledger. Check the path, or restore a copy.') from None


def upgrade(content: Json) -> Json:
    """A ledger of format 1, 2 or 3 in today's. It keeps the terms and the defaults that it was written under."""
    if content["format_version"] not in (1, 2, 3):
        return content
    terms = {"id": None, "neighbors": "replace", "partition_by": None, "unit_spans_partitions": False}
    book: Json = terms | content | {"format_version": FORMAT}
    for entry in book["releases"]:
        entry |= {"options": OLD_DEFAULTS | entry["options"], "neighbors": book["neighbors"]}
        if "partition" in entry:  # Earlier versions had several keys for one moment.
            entry["partition"] = key_of(entry["partition"])
    return book


def _unique(pairs: list[tuple[str, Any]]) -> Json:
    if len(dict(pairs)) < len(pairs):
        raise ValueError("A repeated key could hide charges.")
    return dict(pairs)


class Load(NamedTuple):
    """What some releases cost a unit that is in all of them."""

    mu_squared: float
    threshold_delta: float


Loads = dict[tuple[str, ...], Load]
"""A load for each kind of unit, by the path of the narrowest key that holds it."""


def loads(entries: Iterable[Request], all_add_up: bool, partition: str | None = None) -> Loads:
    """What these releases cost each kind of unit that `partition` can hold. None is the whole table.

    A row is in the releases on its own key and on the keys that contain it: its day, its month, the whole table.
    """
    by_key = defaultdict(list)
    for entry in entries:
        by_key[_path(None if all_add_up else entry.partition)].append(entry)
    asked, found = _path(partition), {}
    for path in {asked, *(path for path in by_key if path[: len(asked)] == asked)}:
        met = [entry for depth in range(len(path) + 1) for entry in by_key.get(path[:depth], ())]
        found[path] = Load(*(math.fsum(getattr(entry, name) for entry in met) for name in Load._fields))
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


def fits(book: Book, found: Loads) -> bool:
    return all(left(book, load) >= -TOLERANCE * load.mu_squared for load in set(found.values()))


def epsilon(book: Book, found: Loads) -> float:
    """What the highest of these loads is, at the ledger's delta."""
    # Undo the rounding of Budget.mu, so that a ledger with the total reported here holds these releases.
    pairs = ((math.sqrt(cost) / (1 - SAFETY), book.delta - labels) for cost, labels in set(found.values()))
    spent = max(epsilon_of(mu, delta) if delta > 0 else math.inf for mu, delta in pairs)
    return min(spent, book.total_epsilon) if fits(book, found) else spent


def room(book: Book, found: Loads, delta: float) -> float:
    """The epsilon, at `delta`, of the largest release that fits beside each of these loads."""
    if set(found.values()) == {(0, 0)} and delta == book.delta:
        return book.total_epsilon
    largest = epsilon_of(math.sqrt(max(min(left(book, load) for load in set(found.values())), 0)), delta)
    return largest if largest >= SMALLEST_EPSILON else 0.0


def same_id(book: Book, request: Request) -> list[Entry]:
    """The earlier charges of this release ID. Those that went beyond their count must have asked for the same."""
    name = request.release_id
    earlier = [entry for entry in book.releases if name is not None and entry.release_id == name]
    for entry in earlier:
        old, new = _asked(entry), _asked(request)
        keys = ["partition"] if entry.not_ready else sorted(old | new)
        changed = [key for key in keys if old.get(key) != new.get(key) and (key != "input" or entry.input)]
        if terms := ", ".join(f"`{key}={quoted(old.get(key))}`" for key in changed):
            raise LedgerError(f"Release {quoted(name)} had {terms}. Repeat that, or use a new `release_id`.")
    return earlier


def remainders(book: Book) -> list[Entry]:
    """The runs that were not ready and have not been continued, each with the mu^2 that it left as its cost."""
    last = {entry.release_id or entry.id: entry for entry in book.releases}
    continued = {entry.continues for entry in book.releases}
    found = []
    for entry in last.values():
        rest = entry.not_ready.remainder if entry.not_ready and entry.id not in continued else 0
        if rest and rest >= LEAST_REMAINDER * (rest + _counted(entry)):
            found.append(entry.model_copy(update={"mu_squared": rest}))
    return found


def admit(book: Book, request: Request, earlier: Sequence[Entry]) -> Entry:
    """The entry to charge, or an error if the request breaks the ledger's terms or does not fit.

    A retry of a run that was not ready pays for what the earlier counts left of its budget, and its release lists
    them among its steps. A run without an ID may be continued by any run on its partition that needs the room.
    """
    _check_terms(book, request)
    own, stops = token(), remainders(book)
    fresh = Entry(**dict(request), id=own, file=earlier[0].file if earlier else f"{own}.json")
    choices = [fresh]
    for stop in stops:
        remainder = request.mu_squared - _counted(stop)
        ours = stop.release_id in (None, request.release_id) and stop.partition == request.partition
        if ours and remainder >= LEAST_REMAINDER * request.mu_squared:
            retry = fresh.model_copy(update={"mu_squared": remainder, "continues": stop.id})
            choices.insert(0 if stop.release_id else len(choices), retry)
    held = [stop for stop in stops if stop.release_id not in (None, request.release_id)]
    all_add_up = book.model_copy(update={"privacy_unit": request.privacy_unit}).all_add_up
    for entry in choices:
        if fits(book, loads([*book.releases, *held, entry], all_add_up, request.partition)):
            return entry
    most = room(book, loads(book.releases + held, all_add_up, request.partition), request.delta)
    causes = {
        "A person can be in every partition, so all releases add up. ": book.partition_by and all_add_up,
        "Finding labels takes delta too: list them, or use `start_from`. ": request.threshold_delta,
        f"{LOST_CHARGE} ": earlier and not earlier[-1].not_ready,
        'Some is held for runs that were not ready, which "ledger show" lists. ': held,
    }
    needs = f"This release needs epsilon {request.epsilon:.10g} (delta {request.delta:g})"
    has, why = shown(most, ROUND_FLOOR), "".join(filter(causes.get, causes))
    raise LedgerError(f"{needs}, and the ledger has room for {has}. {why}Nothing was spent.")


def summary(book: Book, kept: set[str]) -> Json:
    """The figures of `Ledger.summary`. `kept` names the files that the ledger has for its charges."""
    entries, together = book.releases, book.all_add_up
    held = [stop for stop in remainders(book) if stop.release_id]
    whole = [entry for entry in entries if entry.partition is None]
    parts = [entry for entry in entries if entry.partition is not None]
    paths, costs = {entry.partition: _path(entry.partition) for entry in parts}, loads(parts, False)
    key = max(paths, key=lambda key: costs[paths[key]], default=None)
    dearest = {"value": key, "epsilon": epsilon(book, loads(parts, False, key))}
    # If one partition's rows go, a release on a wider key sees a person leave and another come: twice the mu.
    outer = {(), *(path[:depth] for path in paths.values() for depth in range(len(path)))}
    wider = [entry for entry in entries if _path(entry.partition) in outer]
    anywhere = loads((entry for entry in entries + held if together or entry.partition is None), True)
    people = book.privacy_unit and book.partition_by
    unit = [book.privacy_unit, book.partition_by if people and not together else None]
    listed = [entry.model_dump(exclude=None if entry.not_ready else {"not_ready"}) for entry in entries]
    return book.model_dump(exclude={"format_version", "id", "releases"}) | {
        "spent_epsilon": epsilon(book, loads(entries, together)),
        "remaining_epsilon": room(book, loads(entries + held, together), book.delta),
        "unit_spans_partitions": bool(people and together),
        "unit_columns": [name for name in unit if name],
        "whole_table_epsilon": epsilon(book, loads(whole, True)),
        "partitions": len(paths),
        "most_expensive_partition": dearest if parts else None,
        "remaining_epsilon_new_partition": room(book, anywhere, book.delta) if book.partition_by else None,
        "epsilon_every_partition": epsilon(book, loads(entries, True)) if people else None,
        "epsilon_part_of_an_id": epsilon(book, loads(entries + wider * 3, False)) if people else None,
        "not_ready": [stop.release_id for stop in held],
        "releases": [entry | {"stored": entry["file"] in kept} for entry in listed],
    }


def quoted(value: object) -> str:
    """A user's value as Python writes it, with nothing that could steer a terminal."""
    return printable(str(value) if isinstance(value, bool | None) else json.dumps(value, ensure_ascii=False))


def shown(epsilon: float, rounding: str = ROUND_CEILING) -> str:
    """Four digits, rounded to the safe side once the root finder's last digits are dropped."""
    return f"{float(Context(prec=4, rounding=rounding).create_decimal(f'{epsilon:.9g}')):g}"


def _check_terms(book: Book, request: Request) -> None:
    """One total cannot cover two kinds of neighbours, or two units. The first release may set the unit."""
    terms = {"neighbors": book.neighbors, "partition": request.partition if book.partition_by else None}
    terms["privacy_unit"] = book.privacy_unit if book.privacy_unit or book.releases else request.privacy_unit
    for name, term in terms.items():
        if getattr(request, name) != term:
            raise LedgerError(f"This ledger's terms need `{name}={quoted(term)}`. Pass that, or use another.")


def _counted(entry: Entry) -> float:
    return math.fsum(count.mu_squared for count in entry.counts)


def _asked(request: Request) -> Json:
    """All that two runs of one release ID must agree on. `min_rows` never changes what a run releases."""
    names = {"epsilon", "delta", "privacy_unit", "neighbors", "partition", "input"}
    asked = request.options | request.model_dump(include=names) | {"min_rows": None}
    return {key: value for key, value in asked.items() if value not in (None, [], {})}
