"""The exact sums behind a private table: over the whole table, or over a sample that needs no further pass."""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from dppca_spark.core.fold import Output, Totals, add
from dppca_spark.core.passes import Passes
from dppca_spark.core.people import People
from dppca_spark.core.queries import EXACT_TERMS, Histogram, Norms, OuterSum
from dppca_spark.core.sums import Summation
from dppca_spark.errors import RunError
from dppca_spark.progress import silently

_WHOLE = 2
"""A table of up to so many times the wanted people is taken whole."""
_CELLS, _FEWEST_ROWS = 2**23, 8
"""The people share about 64 MB, but each may keep a few rows, which show how alike theirs are."""
_SPARE = 1.25
"""A sample that is read before the count has noise allows for a count that is so many times too low."""


class Design(NamedTuple):
    """Each person is in the sample if their own draw is below `rate`, with `most` of their rows at most."""

    rate: float
    most: int


class ExactSums:
    """Makes sums and keeps them, each under its own query, so that none is released with another's sensitivity.

    A sample may be read before there is a noisy count, at a rate that depends on the exact one. That never shows:
    `draw` thins it to a rate that follows from the noisy count, or else reads the table again, and either way each
    person is in it by their own draw.
    """

    def __init__(self, passes: Passes) -> None:
        self._passes, self._width, self._wide = passes, len(passes.cells.columns), passes.cells.wide
        self._sums: dict[bytes, np.ndarray] = {}
        self._people: People | None = None
        self._held = Design(0.0, 0)
        self._drawn: Design | None = None

    def read_sample(self, wanted: float) -> None:
        """Read a little more than `draw` will need for so many people."""
        if design := self._early(wanted):
            self._read(design)

    def draw(self, wanted: float, n: float, lazily: bool) -> float:
        """Make the sample of about `wanted` of `n` people, and return its rate. `lazily`, no row is read."""
        design = self._design(wanted, n)
        self._drawn = design = design._replace(most=min(design.most, (self._drawn or design).most))
        if not (self._wide or lazily):
            if self._held.rate < design.rate or self._held.most < design.most:
                with silently():  # The exact count decides whether this reading happens.
                    self._read(design)
            assert self._people
            self._people, self._held = self._people.within(*design), design
        return design.rate

    def prefetch(self, queries: Sequence[Any], sample: float | None = None) -> None:
        """Sum the queries on the table in one pass, which also reads a `sample`. Sum the others on the sample."""
        for on in ("table", "sample"):
            wanted = {pickle.dumps(query): query for query in queries if query.on == on}
            wanted = {key: query for key, query in wanted.items() if key not in self._sums}
            if wanted:
                summation = Summation(list(wanted.values()), self._width, self._wide)
                parts = self._of_table(summation, sample) if on == "table" else self._of_sample(summation)
                self._sums.update(zip(wanted, summation.finished(parts), strict=True))

    def take(self, query: Any) -> np.ndarray:
        key = pickle.dumps(query)
        self.prefetch([query])
        return self._sums.pop(key)

    def _design(self, wanted: float, n: float) -> Design:
        """Fewer people give no lower a rate, and no fewer rows."""
        wanted, n = max(float(wanted), 1.0), max(n, 1.0)
        most = np.clip(_CELLS / self._width / min(n, _WHOLE * wanted), _FEWEST_ROWS, EXACT_TERMS)
        by_person = self._passes.cells.per_unit == "rows"
        return Design(1.0 if n <= _WHOLE * wanted else wanted / n, int(most) if by_person else 1)

    def _early(self, wanted: float | None) -> Design | None:
        """Sparse rows may be of any size, so their sample is never held."""
        if wanted is None or self._wide or self._drawn:
            return None
        return self._design(wanted, self._passes.people / _SPARE)

    def _read(self, design: Design) -> None:
        # Where a cell can be refused, all rows are read, so that this happens before the charge.
        cells = self._passes.cells
        self._pass(None, 1.0 if cells.strict and cells.unit is None else design.rate, design)

    def _of_table(self, summation: Summation, sample: float | None) -> np.ndarray | None:
        if summation.uses_groups:
            return self._pass(summation, 1.0, None)
        if self._people and self._held.rate == 1 and np.all(self._people.sizes == self._people.counts):
            return _of_held(summation, self._people)  # The sample has every row.
        return self._pass(summation, 1.0, self._early(sample))

    def _of_sample(self, summation: Summation) -> np.ndarray | None:
        if self._drawn is None or summation.uses_groups:
            raise RunError("There is no sample for this query. Please report this.")
        if self._people is None:
            return self._pass(summation, self._drawn.rate, None)
        rows, sizes, *_ = self._people
        if sizes is not None and all(map(_weighs_people_alike, summation.queries)):
            return _of_held(summation, People(rows[np.cumsum(sizes) - sizes]))
        return _of_held(summation, self._people)

    def _pass(self, summation: Summation | None, rate: float, design: Design | None) -> np.ndarray | None:
        """One pass over the people whose draws are below `rate`. It holds those of the `design`, and sums all."""

        def task(people: Iterator[People], random: np.random.Generator) -> Output:
            totals: Totals = {}
            for some in people:
                if design:
                    # If a backend has drawn these rows, their draws are uniform below its rate.
                    draws = random.random(some.number) * rate if some.draws is None else some.draws
                    add(totals, {"sample": [tuple(some._replace(draws=draws).within(*design))]})
                if summation:
                    totals["sums"] = summation.parts(some, totals.get("sums"))
            yield totals

        most = design.most if design and not summation else None
        totals = self._passes.fold(
            task, rate=rate, most=most, groups=bool(summation and summation.uses_groups)
        )
        if design:
            parts = totals.get("sample") or [People(np.zeros((0, self._width)), draws=np.zeros(0))]
            fields: Any = [
                None if one[0] is None else np.concatenate(one) for one in zip(*parts, strict=True)
            ]
            self._people, self._held = People(*fields), design
        return totals.get("sums")


def _of_held(summation: Summation, people: People) -> np.ndarray | None:
    """Sums are exact, so each half of the people can have a thread."""
    with ThreadPoolExecutor(2) as pool:
        halves = list(pool.map(summation.parts, people.slices(len(people.rows) // 2 + 1)))
    return np.sum(halves, axis=0) if halves else None


def _weighs_people_alike(query: Any) -> bool:
    """Whether one random row can stand for each person."""
    of_norms = isinstance(query, Histogram) and isinstance(query.function, Norms)
    return query.bound <= 1 and not of_norms and not isinstance(query, OuterSum)
