"""The sample, on which a fit's many small steps need no pass over the table."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dppca_spark.core.fold import Output, Totals
from dppca_spark.core.passes import Passes
from dppca_spark.core.people import People
from dppca_spark.core.queries import EXACT_TERMS

_WHOLE = 2
"""A table of up to so many times the wanted people is taken whole."""
_CELLS, _FEWEST_ROWS = 2**23, 8
"""The people share about 64 MB, but each may keep a few rows, which show how alike theirs are."""


@dataclass(frozen=True)
class Design:
    """Each person is in the sample if their own draw is below `rate`, with `most` of their rows at most."""

    rate: float
    most: int

    @classmethod
    def of(cls, wanted: float, n: float, width: int) -> Design:
        """For about `wanted` of `n` people. Fewer people give no lower a rate, and no fewer rows."""
        wanted, n = max(wanted, 1.0), max(n, 1.0)
        most = _CELLS / width / min(n, _WHOLE * wanted)
        return cls(
            1.0 if n <= _WHOLE * wanted else wanted / n, int(min(max(most, _FEWEST_ROWS), EXACT_TERMS))
        )

    def covers(self, other: Design) -> bool:
        return self.rate >= other.rate and self.most >= other.most

    def pick(self, people: People, random: np.random.Generator, rate: float = 1.0) -> Totals:
        """What these people add to the sample. If a backend drew them at some `rate`, their draws lie below that."""
        if people.draws is None:
            people = people._replace(draws=random.random(people.number) * rate)
        return {"sample": [tuple(people.within(self.rate, self.most))]}


@dataclass(frozen=True)
class Sample:
    design: Design
    people: People

    @classmethod
    def read(cls, passes: Passes, design: Design) -> Sample:
        """In a pass of its own, over a table that is not wide."""

        # Where a cell can be refused, all rows are read, so that this happens before the charge.
        rate = 1.0 if passes.cells.strict and passes.cells.unit is None else design.rate

        def keep(people: Iterator[People], random: np.random.Generator) -> Output:
            return (design.pick(some, random, rate) for some in people)

        totals = passes.fold(keep, rate=rate, most=design.most)
        return cls.of(totals, design, len(passes.cells.columns))

    @classmethod
    def of(cls, totals: Totals, design: Design, width: int) -> Sample:
        """From what the tasks of a pass have picked."""
        parts = totals.get("sample") or [People(np.zeros((0, width)), draws=np.zeros(0))]
        fields: list[Any] = [
            None if one[0] is None else np.concatenate(one) for one in zip(*parts, strict=True)
        ]
        return cls(design, People(*fields))

    def thinned(self, design: Design) -> Sample:
        """The sample that reading the table with a design that this one covers would have given."""
        return Sample(design, self.people.within(design.rate, design.most))

    @property
    def whole(self) -> bool:
        """Whether it has every row, so that its sums are the table's."""
        return self.design.rate == 1 and bool(np.all(self.people.sizes == self.people.counts))

    @property
    def one_row_each(self) -> People:
        """A random row of each person."""
        rows, sizes, *_ = self.people
        return self.people if sizes is None else People(rows[np.cumsum(sizes) - sizes])
