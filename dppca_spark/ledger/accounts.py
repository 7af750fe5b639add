"""The ledger: a dataset's total budget, and every release charged to it.

Three rules make it safe under crashes and races. A charge is appended by a compare-and-swap, before any noise is
used. Only the run that made a charge lowers it, once it has stopped at its noisy count. A release is written
once, and a run hands out what was written.
"""

import math
import os
import random
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from decimal import ROUND_FLOOR
from typing import Any, NamedTuple, Self, TypeVar

from pydantic import ValidationError

from dppca_spark import files
from dppca_spark.core.promise import Budget
from dppca_spark.errors import DPPCAError, InputError, LedgerError, OptionError, RunError, printable, warn
from dppca_spark.ledger import book as books
from dppca_spark.ledger.book import MAX_BYTES, Book, Count, Entry, Json, Request, Stop, quoted, shown, token
from dppca_spark.ledger.delta import DeltaStore
from dppca_spark.ledger.stores import BOOK, DiskStore, ObjectStore, Store, unsafe
from dppca_spark.options import DEFAULT_DELTA
from dppca_spark.progress import waiting

BUSY_SECONDS = 120.0  # How long to keep trying while the store is down.
BUSY_TRIES = 250  # While other runs write. With the pauses, that is over two minutes.
FIRST_PAUSE, LONGEST_PAUSE = 0.01, 1.3  # Seconds between tries, from a local write's time on.
DEFAULT_TERMS = {"delta": DEFAULT_DELTA, "privacy_unit": None, "neighbors": "add-remove"}

T = TypeVar("T")


class Charge(NamedTuple):
    """Permission to draw noise. If `release` or `paid` is set, an earlier run has drawn it, and nothing was spent."""

    entry: Entry
    standing: Json
    """The ledger just after this charge, for the release's provenance."""
    counts: Sequence[Json]
    """The steps of earlier attempts that were not ready. They are part of this release's budget."""
    release: bytes | None = None
    paid: bytes | None = None


class Ledger:
    """A dataset's total budget, and every release that is charged to it.

    Start one with `Ledger.init`, and pass its path to `fit` as `ledger`. A fit that would overspend is refused
    before it reads a row. A ledger shows its spending when it is printed.

    Args:
        path: where the ledger is: a path, an s3://, az://, abfss:// or gs:// URI, or table:catalog.schema.name.

    >>> ledger = dp.Ledger.init("visits.json", epsilon=2, delta=1e-6)
    >>> first = dp.fit(table, epsilon=1, ledger="visits.json", release_id="week-1")
    >>> round(ledger.summary()["remaining_epsilon"], 2)
    1.67
    """

    def __init__(self, path: files.Location) -> None:
        self._store = _store_at(path)
        self.path = os.fspath(path)
        self._name = printable(self.path)
        self._reached = False

    def __repr__(self) -> str:
        try:
            return self.describe()
        except DPPCAError as error:
            return f"Ledger({self.path!r}): {error}"

    @classmethod
    def init(
        cls,
        path: files.Location,
        epsilon: float,
        delta: float | None = None,
        privacy_unit: str | None = None,
        *,
        neighbors: str | None = None,
        partition_by: str | None = None,
        unit_spans_partitions: bool | None = None,
        exist_ok: bool = False,
    ) -> Self:
        """Start a ledger. Its total and its terms can never be changed.

        Args:
            path: where to keep it, as for `Ledger`.
            epsilon, delta: the total that all releases together may spend. Delta is 1e-9 unless given.
            privacy_unit: the ID column that every release must protect. If None, the first release sets it.
            neighbors: "add-remove", unless it is given as "replace".
            partition_by: a column, such as the day, whose values are released one at a time. A row is in one
                partition, so without a privacy unit, releases on different ones do not add up.
            unit_spans_partitions: False declares that each person lies in one partition. Otherwise all releases
                add up for a person.
            exist_ok: accept a ledger that is already there, if it agrees with all that is given here.

        >>> year = dp.Ledger.init("2026.json", 1, privacy_unit="patient", partition_by="month", exist_ok=True)
        >>> year.summary()["remaining_epsilon"]
        1.0
        """
        Budget(epsilon, DEFAULT_DELTA if delta is None else delta)
        if unit_spans_partitions and not (privacy_unit and partition_by):
            raise OptionError("`unit_spans_partitions` needs `privacy_unit` and `partition_by`.")
        named = {"total_epsilon": float(epsilon), "delta": delta and float(delta), "neighbors": neighbors}
        named |= {"privacy_unit": privacy_unit, "unit_spans_partitions": unit_spans_partitions}
        given = {key: one for key, one in named.items() if one is not None} | {"partition_by": partition_by}
        terms: Json = DEFAULT_TERMS | {"unit_spans_partitions": bool(partition_by)} | given
        try:
            data = Book(**terms, id=token(), releases=[]).to_bytes()
        except ValidationError as error:
            faults = (f"`{one['loc'][0]}`: {one['msg']}." for one in error.errors())
            raise OptionError(" ".join(faults)) from None
        ledger = cls(path)
        for _ in ledger._attempts():
            kept, found = ledger._ask(ledger._store.names), ledger._ask(ledger._store.get, BOOK)
            if found is None:
                ledger._check_known(kept, [])
                ledger._ask(ledger._store.probe, True)
            elif found[0] != data:  # The same bytes are our own write, whose reply was lost.
                ledger._accept(found[0], given, exist_ok)
            if found or ledger._swap(data, None):
                break
        return ledger

    def summary(self) -> Json:
        """The total, what is spent, the largest single release that still fits, and the charges.

        >>> dp.Ledger.init("fresh.json", epsilon=2).summary()["spent_epsilon"]
        0.0
        """
        return books.summary(self.terms(), self._ask(self._store.names))

    def describe(self) -> str:
        """The summary as text, as `dppca-spark ledger show` prints it."""
        found = self.summary()
        unit, column = found["privacy_unit"], found["partition_by"]
        fresh, every = found["remaining_epsilon_new_partition"], found["epsilon_every_partition"]
        protected = f"each {quoted(unit) if unit else 'row'}" if unit or found["releases"] else "not yet set"
        if unit and column and not found["unit_spans_partitions"]:
            protected += f" whose rows lie in one partition. One who is in all has spent {shown(every)}"
        lines = {
            "Ledger": self.path,
            "Total": f"epsilon {found['total_epsilon']:.10g} (delta {found['delta']:g})",
            "Spent": f"epsilon {shown(found['spent_epsilon'])}",
            "Room": f"one release of epsilon {shown(found['remaining_epsilon'], ROUND_FLOOR)}",
            "New partition": column and f"room for epsilon {shown(fresh, ROUND_FLOOR)}",
            "Held": ", ".join(f"for {quoted(name)}, which was not ready" for name in found["not_ready"]),
            "Partitions": column and f"by {quoted(column)}, {found['partitions']} charged",
            "Neighbours": found["neighbors"],
            "Privacy unit": protected + (", across all partitions" if found["unit_spans_partitions"] else ""),
            "Releases": str(sum("not_ready" not in entry for entry in found["releases"])),
        }
        head = [f"{label:14}{text}" for label, text in lines.items() if text]
        return "\n".join(map(printable, [*head, *map(_line_of, found["releases"])]))

    def terms(self) -> Book:
        """The ledger as it stands, with its `neighbors`, `delta`, `privacy_unit` and `partition_by`."""
        return self._read()[0]

    def stored(self, request: Request) -> bytes | None:
        """The release stored under the request's ID, if there is one. Writes nothing."""
        earlier = books.same_id(self.terms(), request)
        return self._get(earlier[0].file) if earlier else None

    def check(self, request: Request) -> None:
        """Refuse, before any data is read, a run that `charge` would refuse."""
        kept = self._ask(self._store.names)
        book, data, version = self._read()
        self._check_known(kept, book.releases)
        earlier = books.same_id(book, request)
        if not any({entry.file, entry.paid_file} & kept for entry in earlier):
            books.admit(book, request, earlier)
            self._ask(self._store.probe, False)
            # The same bytes again: only a real write shows that one works. Losing to another run is fine.
            self._swap(data, version)

    def charge(self, request: Request) -> Charge:
        """Record the spending in one atomic step, unless an earlier run of this release ID has paid."""
        tried: set[str] = set()
        for _ in self._attempts():
            book, _data, version = self._read()
            if ours := [entry for entry in book.releases if entry.id in tried]:
                return self._permission(book, ours[0])  # A write went through, and its reply was lost.
            earlier = books.same_id(book, request)
            for entry in (entry for entry in earlier if not entry.not_ready):
                # In this order, since the paid answers are removed once the release is stored.
                paid, release = self._get(entry.paid_file), self._get(entry.file)
                if paid or release:
                    return self._permission(book, entry)._replace(release=release, paid=paid)
            entry = books.admit(book, request, earlier)
            if earlier and not earlier[-1].not_ready and not tried:
                warn(f"{books.LOST_CHARGE} This run is charged as well.")
            tried.add(entry.id)
            book.privacy_unit = entry.privacy_unit
            book.releases.append(entry)
            if self._swap(book.to_bytes(), version):
                break
        return self._permission(book, entry)

    def not_ready(self, charge: Charge, steps: Sequence[Mapping[str, Any]]) -> None:
        """Lower a charge to the cost of `steps`, which are all that its run drew, and keep the rest for a retry."""
        used = math.fsum(step["mu_squared"] for step in steps)
        if charge.paid or not 0 < used < charge.entry.mu_squared:  # Replayed answers were all drawn before.
            return
        counts = [Count.model_validate(dict(step)) for step in (*charge.counts, *steps)]
        try:
            for _ in self._attempts():
                book, _data, version = self._read()
                ours = next((entry for entry in book.releases if entry.id == charge.entry.id), None)
                if ours is None or ours.not_ready:  # A write went through, and its reply was lost.
                    return
                ours.not_ready, ours.mu_squared = Stop(remainder=ours.mu_squared - used, counts=counts), used
                if all("count" in step["name"] for step in steps):  # No label was looked for.
                    ours.threshold_delta = 0.0
                if self._swap(book.to_bytes(), version):
                    return
        except DPPCAError as error:
            raise RunError(f"{error} The table was not ready, and the whole charge may stay spent.") from None

    def keep_paid(self, charge: Charge, answers: bytes) -> None:
        """Keep a run's noisy answers, so that a rerun of its release ID can finish without a new charge."""
        if charge.entry.release_id is not None and charge.paid is None:
            self._keep(charge.entry.paid_file, answers)

    def store(self, charge: Charge, release: bytes) -> bytes:
        """Keep a charge's release, and return the one to hand out: the first that was stored for it."""
        kept = self._keep(charge.entry.file, release)
        if kept and charge.entry.release_id is not None:
            self._store.remove(charge.entry.paid_file)
        # This run paid for its own noise, so its release is covered whatever other runs hand out.
        return kept or release

    def holds(self, provenance: Mapping[str, Any]) -> bool:
        """Whether the release with this provenance was charged to this ledger. A charge's file has a random name."""
        file = (provenance.get("ledger") or {}).get("file")
        return any(entry.file == file for entry in self.terms().releases)

    def _permission(self, book: Book, entry: Entry) -> Charge:
        until = book.releases[: book.releases.index(entry) + 1]
        counts = [count.model_dump() for one in until if one.id == entry.continues for count in one.counts]
        standing = book.model_dump(include={"total_epsilon", "delta"})
        standing |= {"path": self.path, "id": book.id or self.path, "file": entry.file}
        standing["spent_epsilon"] = books.epsilon(book, books.loads(until, book.all_add_up))
        standing["unit_spans_partitions"] = bool(book.partition_by and book.all_add_up)
        return Charge(entry, standing, counts)

    def _accept(self, data: bytes, given: Json, exist_ok: bool) -> None:
        """Refuse what `init` has found in its place, unless that was allowed and it is the wanted ledger."""
        if not exist_ok:
            raise InputError(f'"{self._name}" already exists. If it is this ledger, pass `exist_ok=True`.')
        old = books.load(data, self._name).model_dump(include=set(given))
        if changes := ", ".join(f"`{key}` is {quoted(old[key])}" for key in old if old[key] != given[key]):
            raise LedgerError(f'"{self._name}" exists, and its terms cannot be changed: {changes}. Use them.')

    def _check_known(self, kept: set[str], entries: Sequence[Entry]) -> None:
        """Refuse a ledger that was deleted or set back. List `kept` first: a charge is older than its release."""
        known = {name for entry in entries for name in (entry.file, entry.paid_file)}
        if lost := [name for name in kept - known if re.fullmatch(r"[0-9a-f]{32}\.(json|paid)", name)]:
            fault = f'"{self._name}.releases" holds {min(lost)}, which the ledger does not know.'
            raise LedgerError(f"{fault} Restore its latest copy: another would forget what was spent.")

    def _read(self) -> tuple[Book, bytes, Any]:
        if (found := self._ask(self._store.get, BOOK)) is None:
            raise InputError(f'There is no ledger at "{self._name}". Check the path, or run "ledger init".')
        return books.load(found[0], self._name), *found

    def _get(self, name: str) -> bytes | None:
        found = self._ask(self._store.get, name)
        return found[0] if found else None

    def _keep(self, name: str, data: bytes) -> bytes | None:
        """What is stored under that name once this write is tried. What is paid for is not lost to a failure."""
        try:
            for _ in self._attempts():
                if kept := data if self._ask(self._store.put, name, data) else self._get(name):
                    return kept
        except DPPCAError as error:
            warn(f"{error} The ledger has no copy of what this run paid for. Keep its release.")
        return None

    def _swap(self, data: bytes, version: Any) -> bool:
        if len(data) > MAX_BYTES:
            raise LedgerError(f"This ledger is at its limit of {MAX_BYTES >> 20} MiB. Start another.")
        return self._ask(self._store.put, BOOK, data, version)

    @waiting("Waiting for the ledger")
    def _ask(self, call: Callable[..., T], *arguments: Any) -> T:
        """Call the store, and outwait its outages. One that has never answered is more likely misnamed."""
        end = time.monotonic() + BUSY_SECONDS
        for _ in self._attempts():
            try:
                with files.refusing("use the ledger", self._name):
                    answer, self._reached = call(*arguments), True
                break
            except files.Outage:
                if not self._reached or time.monotonic() > end:
                    raise
        return answer

    def _attempts(self) -> Iterator[int]:
        """Tries with a random, growing pause, so that runs which collided do not collide again.

        It ends only by raising, so a loop over it cannot fall through.
        """
        for attempt in range(BUSY_TRIES):
            yield attempt
            time.sleep(random.uniform(0, min(FIRST_PAUSE * 2**attempt, LONGEST_PAUSE)))
        raise RunError(f'The ledger "{self._name}" stayed busy for minutes. Try again later.')


def _line_of(entry: Json) -> str:
    name = "no ID" if entry["release_id"] is None else quoted(entry["release_id"])
    name += "" if entry["partition"] is None else f"  partition {quoted(entry['partition'])}"
    if "not_ready" in entry:
        return f"  {entry['time']}  {name}  not ready: paid only for what it measured"
    result = entry["file"] if entry["stored"] else "no stored result"
    return f"  {entry['time']}  epsilon {entry['epsilon']:g} (delta {entry['delta']:g})  {name}  {result}"


def _store_at(path: files.Location) -> Store:
    scheme, text = files.scheme_of(path), os.fspath(path)
    if text.startswith("table:"):
        return DeltaStore(text)
    if scheme not in (*files.AZURE, "gs", "s3", "file"):
        raise unsafe(printable(text), f"{scheme}: paths have no atomic update")
    with files.refusing("use the ledger", printable(text)):
        return DiskStore(text) if scheme == "file" else ObjectStore(text)
