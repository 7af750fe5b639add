"""Folds over people. The core writes every task here, so grouping and sampling are the same on each backend.

All that a pass returns is exact. A private fit reaches it only through `PrivateTable`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dppca_spark.core import noise
from dppca_spark.core.batch import is_dense
from dppca_spark.core.fold import Backend, Output, Totals
from dppca_spark.core.people import Cells, People, combined, complete, draws_of, grouped, keys_of
from dppca_spark.core.queries import EXACT_TERMS
from dppca_spark.core.shuffle import Exchange, Records, bucket_count, taken
from dppca_spark.errors import InputError
from dppca_spark.progress import waiting

MOST_CELLS = 2**22
"""The most cells that are held of one person, or made dense at a time: 32 MB."""
_USUAL_CELLS = 256
"""What a sparse vector is taken to hold, to size the buckets."""

Batches = Iterator[pa.RecordBatch]
Use = Callable[[Iterator[People], np.random.Generator], Output]
"""Takes the people of one task, and a generator for that task's random choices."""
Read = Callable[[pa.RecordBatch], tuple[np.ndarray | None, Any]]
"""Gives a batch's rows, after the record that each comes from. None stands for one row from each."""


class Passes:
    """Reads the table of `backend`, whose records `cells` turns into rows."""

    def __init__(self, backend: Backend, cells: Cells) -> None:
        self.backend, self.cells = backend, cells
        self._secret = np.random.default_rng(noise.seed()).integers(2**64, size=2, dtype=np.uint64)
        self._counts: dict[str, int] = {}
        self.checked = False
        """Whether a pass has turned the records into rows, and so refused what cannot be read."""

    @property
    def records(self) -> int:
        """The exact number of records."""
        if "records" not in self._counts:
            self._counts["records"] = self.backend.count()
        return self._counts["records"]

    @property
    def people(self) -> int:
        """The exact number of people, with those whose rows are all skipped. It checks every ID."""
        if self.cells.unit is None:
            return self.records
        if "people" not in self._counts:
            self.by_person(lambda batch: (None, np.zeros((len(batch), 0))), None, [self.cells.unit], size=0)
        return self._counts["people"]

    def check(self) -> None:
        """Refuse what cannot be read, if no pass has done so."""
        if not self.checked:
            self.fold(lambda people, _: ({} for _ in people))

    def fold(
        self,
        use: Use,
        then: Sequence[Exchange] = (),
        rate: float = 1.0,
        most: int | None = None,
        groups: bool = False,
    ) -> Totals:
        """The totals of `use` over all people, and of the exchanges that it sends to. Skipped rows are left out.

        Args:
            use: Gets float64 rows, which are dense unless the table is wide.
            then: The exchanges that follow.
            rate: Each person is used with this probability, by a draw of their own.
            most: Of a person who keeps their rows, at most so many are held.
            groups: Whether the flags of the histogram's groups follow each row's own cells.
        """
        cells = self.cells

        def read(batch: pa.RecordBatch) -> tuple[np.ndarray | None, Any]:
            rows = cells.rows(batch)
            if groups:
                rows = np.column_stack([rows if is_dense(rows) else rows.toarray(), cells.groups(batch)])
            kept = np.flatnonzero(complete(rows)) if cells.skips else None
            return kept, rows if kept is None else taken(rows, kept)

        def used(people: Iterator[People], random: np.random.Generator) -> Output:
            ready = (_as_floats(combined(some, cells.per_unit), cells.wide) for some in people)
            return use((some for parts in ready for some in parts), random)

        if cells.unit is None:
            return self.scan(
                lambda batches, random: used((People(read(batch)[1]) for batch in batches), random),
                cells.reads,
                then,
                rate,
            )
        size = self._row_size
        most = min(most or EXACT_TERMS, EXACT_TERMS) if cells.per_unit == "rows" else MOST_CELLS // size
        return self.by_person(read, used, cells.reads, size, most, then, rate, counts=not cells.skips)

    def by_person(
        self,
        read: Read,
        use: Use | None,
        columns: Sequence[str],
        size: int,
        most: int = 1,
        then: Sequence[Exchange] = (),
        rate: float = 1.0,
        counts: bool = True,
    ) -> Totals:
        """Brings each person's rows together in one shuffle. A record has about `size` cells.

        If it `counts`, `read` leaves out no record, so that a pass over everyone also gives their number.
        """
        ids, secret, seed, strict = self.cells.ids, self._secret, noise.seed(), self.cells.strict
        # A backend that can sample people saves reading the others. Their draws then lie below its rate.
        drawn = rate if self.backend.samples_by == self.cells.unit and not strict else 1.0

        def records(batch: pa.RecordBatch) -> Records:
            keys = keys_of(ids(batch), secret)
            if rate < drawn:
                if strict:
                    read(batch)  # Only to refuse a cell, sampled or not.
                kept = np.flatnonzero(draws_of(keys) < rate)
                batch, keys = batch.take(kept), keys[kept]
            places, rows = read(batch)
            return Records(keys if places is None else keys[places], rows)

        def gather(parts: Iterator[Records], bucket: int) -> Output:
            random, numbers = np.random.default_rng([bucket, seed]), []

            def people() -> Iterator[People]:
                for some in grouped(parts, most, random):
                    numbers.append(some.number)
                    yield some._replace(draws=drawn * np.asarray(some.draws))

            yield from _quietly(use(people(), random) if use else ({} for _ in people()))
            yield {"people": sum(numbers)}

        buckets = bucket_count(self.records * rate * (8 * size + 48), self.backend.cores)
        exchange = Exchange("people", buckets, gather)

        def send(batches: Batches, _: np.random.Generator) -> Output:
            return exchange.send(map(records, batches))

        totals = self.scan(send, columns, [exchange, *then], drawn)
        if counts and rate == 1:
            self._confirm("people", totals)
        return totals

    def scan(
        self,
        use: Callable[[Batches, np.random.Generator], Output],
        columns: Sequence[str],
        then: Sequence[Exchange] = (),
        rate: float = 1.0,
    ) -> Totals:
        """The totals of `use` over the records, if each counted once."""
        # Labels can make a row far longer than its record, so batches are cut to the rows' size.
        seed, step = noise.seed(), max(MOST_CELLS // self._row_size // 2, 1)

        def task(batches: Batches, number: int) -> Output:
            sizes = []

            def counted() -> Batches:
                for batch in batches:
                    sizes.append(len(batch))
                    yield from (batch.slice(start, step) for start in range(0, len(batch), step))

            # Seeded by the task, so that an ordinary retry draws alike.
            yield from _quietly(use(counted(), np.random.default_rng([number, seed])))
            yield {"records": sum(sizes)}

        self.backend.large_totals = len(self.cells.columns) > _USUAL_CELLS
        with waiting("Reading the table"):
            totals = self.backend.fold(task, columns, [exchange.shuffle for exchange in then], rate)
        for exchange in then:
            exchange.verify(totals)
        if rate == 1:
            self._confirm("records", totals)
        self.checked |= columns == self.cells.reads and (rate == 1 or not self.cells.strict)
        return totals

    @property
    def _row_size(self) -> int:
        """About the cells that are stored of a record's row."""
        if self.cells.per_unit in ("sum", "any"):
            return 1
        return max(1, min(len(self.cells.columns), _USUAL_CELLS if self.cells.wide else MOST_CELLS))

    def _confirm(self, name: str, totals: Totals) -> None:
        if self._counts.setdefault(name, totals.get(name, 0)) != totals.get(name, 0):
            raise InputError(
                "The table changed while it was being read. Fit a copy, or a table that is at rest."
            )


def _quietly(output: Output) -> Output:
    """The same output, made with numpy's warnings off: one would tell of a cell."""
    while True:
        with np.errstate(all="ignore"):
            item = next(output, None)
        if item is None:
            return
        yield item


def _as_floats(people: People, wide: bool) -> Iterator[People]:
    """The people with float64 rows, which are dense unless the table is wide."""
    if wide or is_dense(people.rows):
        yield people._replace(rows=people.rows.astype(float, copy=False))
        return
    done = 0
    for some in people.slices(max(1, MOST_CELLS // people.rows.shape[1])):
        draws = None if people.draws is None else people.draws[done : done + some.number]
        done += some.number
        yield some._replace(rows=some.rows.toarray().astype(float, copy=False), draws=draws)
