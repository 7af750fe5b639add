"""One fit, from table to release: what is checked, charged, measured and stored, and in which order."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import Any

import numpy as np

from dppca_spark.backends.failures import process_failures
from dppca_spark.core.accountant import Payment
from dppca_spark.core.passes import Passes
from dppca_spark.core.promise import Promise
from dppca_spark.core.table import PrivateTable
from dppca_spark.errors import DPPCAError, NotReady, OptionError, RunError, warn
from dppca_spark.ledger.accounts import Charge, Ledger, Request
from dppca_spark.methods import exact
from dppca_spark.methods import fit as methods
from dppca_spark.options import Options
from dppca_spark.progress import log
from dppca_spark.release.write_up import check_columns, check_earlier, identity, read_as, start_of, write_up
from dppca_spark.result import Release
from dppca_spark.tables.keys import key_of
from dppca_spark.tables.layout import Selection
from dppca_spark.tables.opening import describe_input, named_version, open_table
from dppca_spark.upstream import check_frame

_STORED = "The ledger's stored release"
_RERUN = 'Release "%s" is already in the ledger. Nothing was spent or read, so changed rows need a new ID.'


def fit(source: Any, options: Options, engine: Any = None, upstream: Sequence[Release] = ()) -> Release:
    """The release of the table `source`, with its warnings issued.

    `upstream` has the private PCAs that the table went through.
    """
    # Ignoring underflow is numpy's default. Under a caller's own setting, a tiny cell could raise an error.
    with process_failures(), np.errstate(under="ignore"):
        release = _Run(source, options, upstream).release(engine)
    return warned_of(release)


def warned_of(release: Release) -> Release:
    """The release, after each of its warnings has been issued."""
    for text in release.warnings:
        warn(text)
    return release


def loaded(release: Any) -> Release:
    """The release itself, or the one at this path."""
    if isinstance(release, str | os.PathLike):
        return Release.load(release)
    if not isinstance(release, Release):
        raise OptionError(f"Expected a release or its path, not {type(release).__name__}.")
    return release


class _AlreadyReleased(Exception):
    """Another run with this release ID has stored its release, which is the argument."""


class _Run:
    """Settles the options against the ledger and the earlier releases. Making one reads no row."""

    def __init__(self, source: Any, options: Options, upstream: Sequence[Release]) -> None:
        # The time of the start, since that of the end would show how long some person's rows took.
        self._time = datetime.now(UTC).isoformat(timespec="seconds")
        self._source, self._ledger = source, None if options.ledger is None else Ledger(options.ledger)
        self._charge: Charge | None = None
        given = {"start_from": options.start_from, "align_to": options.align_to}
        named = {role: loaded(release) for role, release in given.items() if release is not None}
        self._earlier = [*named.items(), *(("upstream", one) for one in upstream)]
        self._start = start = named.get("start_from")
        terms = self._ledger.terms() if self._ledger else None
        lent: dict[str, Any] = {"neighbors": terms.neighbors, "delta": terms.delta} if terms else {}
        if start and start.privacy:
            lent |= {"estimator": start.estimator, "per_unit": start.privacy["per_unit"]}
        self._asked, self._partition_by = options.resolved(**lent), terms.partition_by if terms else None
        self._options = read_as(start, self._asked, self._partition_by) if start else self._asked
        self._partition = None if options.partition is None else key_of(options.partition)

    def release(self, engine: str | None) -> Release:
        """Check all that needs no row, and then fit."""
        options, ledger, selection = self._options, self._ledger, self._selection()
        if not options.private:
            backend, layout = self._open(selection, engine)
            passes = Passes(backend, layout)
            return self._written_up(exact.exact(passes, options), layout, None, passes.people, set())
        budget, filtered = (float(options.epsilon or 0), float(options.delta or 0)), options.where is not None
        promise = Promise(*budget, options.privacy_unit, str(options.neighbors), filtered=filtered)
        finds_labels = None in selection.categories.values()
        promise = replace(promise, calibration=options.calibration, finds_labels=finds_labels)
        try:
            if ledger:
                request = self._request(promise, promise.mu())
                if stored := ledger.stored(request):
                    raise _AlreadyReleased(stored)
                ledger.check(request)
            return self._private(promise, replace(selection, private_count=promise.private_count), engine)
        except _AlreadyReleased as done:
            log.warning(_RERUN, options.release_id)
            return Release.from_json(done.args[0], _STORED)

    def _private(self, promise: Promise, selection: Selection, engine: str | None) -> Release:
        """Measure and store. The table reads and checks the rows, and then has the ledger charged by `_pay`."""
        options, ledger = self._options, self._ledger
        backend, layout = self._open(selection, engine)
        held = {identity(one) for _, one in self._earlier if ledger and ledger.holds(one.provenance or {})}
        pay = partial(self._pay, layout.columns)
        table = PrivateTable(backend, layout, promise, pay, options.spatial_sign)
        with self._once_charged(table):
            found = methods.fit(table, options, start_of(self._start) if self._start else None)
            release = self._written_up(found, table.cells, table.receipt(), round(table.n), held)
        if ledger and self._charge:
            ours = release.to_bytes()
            stored = ledger.store(self._charge, ours)
            return release if stored == ours else Release.from_json(stored, _STORED)
        return release

    def _selection(self) -> Selection:
        """What is to be read. A fit keeps to the labels and columns that its start has found or chosen."""
        options, start, column = self._options, self._start, self._partition_by
        if column in {*(options.columns or ()), *(options.categories or ())}:
            raise OptionError(f'The ledger is partitioned by "{column}", so that cannot be a feature.')
        if options.partition and options.partition.startswith(f"{column}="):
            raise OptionError(f'`partition` takes the value alone. Leave out "{column}=".')
        selection = Selection.of(options, column, known=start and vars(start))
        chooses = selection.chooses or bool(start and start.column_choice)
        lent = frozenset(_described(options) - _described(self._asked))
        return replace(selection, partition=self._partition, chooses=chooses, lent=lent)

    def _open(self, selection: Selection, engine: str | None) -> Any:
        for role, release in self._earlier:
            check_earlier(release, role, self._options)
        table = open_table(self._source, self._options, selection, engine)
        for role, release in self._earlier:
            check_columns(release, role, table.layout)
        if hasattr(type(self._source), "mapInArrow"):  # A Spark DataFrame.
            check_frame(self._source, self._options)
        return table

    def _request(self, promise: Promise, mu: float) -> Request:
        """What the ledger records: the promise and the options, and nothing of the data."""
        asked = self._asked
        entry = {key: getattr(promise, key) for key in ("epsilon", "delta", "threshold_delta", "neighbors")}
        entry |= {"mu_squared": mu**2, "privacy_unit": promise.unit, "partition": self._partition}
        entry |= {"input": describe_input(self._source, asked), "options": asked.recorded()}
        return Request(time=self._time, release_id=asked.release_id, **entry)

    def _pay(self, columns: list[str], promise: Promise, mu: float) -> Payment:
        if self._ledger is None:
            return Payment()
        charge = self._ledger.charge(self._request(promise, mu))
        if charge.release is not None:
            raise _AlreadyReleased(charge.release)
        self._charge = charge
        earlier = [(step["name"], step["sensitivity"], step["sigma"]) for step in charge.counts]
        keep = partial(self._ledger.keep_paid, charge) if self._options.release_id else None
        basis = repr([columns, *(identity(one) for _, one in self._earlier)])
        return Payment(earlier, charge.paid, keep, hashlib.sha256(basis.encode()).hexdigest())

    @contextmanager
    def _once_charged(self, table: PrivateTable) -> Iterator[None]:
        """A run that stops at its count gets the rest back. After any other fault, the user must know the cost."""
        try:
            with process_failures():
                yield
        except NotReady:
            if self._ledger and self._charge:
                drawn = table.receipt()["steps"][len(self._charge.counts) :]
                self._ledger.not_ready(self._charge, list(map(_cost, drawn)))
            raise
        except BaseException as error:
            if self._charge is None:
                raise
            kept = self._options.release_id and table.spent
            retry = "A rerun with this `release_id` finishes for free." if kept else "A retry pays again."
            advice = f"The ledger's charge stays spent. {retry}"
            if isinstance(error, DPPCAError):
                raise RunError(f"{error} {advice}") from None
            log.warning(advice)  # An interrupt, or a fault of our own.
            raise

    def _written_up(self, found: Any, layout: Any, privacy: Any, n: int, held: set[str]) -> Release:
        options, column, value = self._options, self._partition_by, self._partition
        source = describe_input(self._source, options) if isinstance(self._source, str | os.PathLike) else ""
        provenance = {
            "title": options.title,
            "time": self._time,
            # Without its folders, as a release is published.
            "source": os.path.basename(source) if os.path.isabs(source) else source or None,
            "release_id": options.release_id,
            "ledger": self._charge and self._charge.standing,
            "filter": options.where,
            "snapshot": named_version(self._source, options),
            "partition": None if value is None else {"column": column, "value": value},
            "public_steps": options.public_steps,
        }
        return Release.of(write_up(found, layout, options, privacy, provenance, self._earlier, held, n))


def _described(options: Options) -> set[str]:
    """The columns that have labels or missing-value codes of their own."""
    codes = options.missing_values
    return {*(options.categories or ()), *(codes if isinstance(codes, dict) else ())}


def _cost(step: dict[str, Any]) -> dict[str, Any]:
    """A step as the ledger keeps it."""
    kept = {key: step[key] for key in ("name", "sensitivity", "sigma")}
    return kept | {"mu_squared": (step["sensitivity"] / step["sigma"]) ** 2}
