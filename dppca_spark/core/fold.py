"""The one operation of a backend: scan the table in tasks, regroup what they send, and add up their totals.

The core writes the tasks, so a backend knows nothing of people, samples or privacy.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

Totals = dict[str, Any]
"""What tasks found, by name. Numbers and arrays add up, and lists are joined."""


class Packet(NamedTuple):
    """Some records on their way to one bucket of the next shuffle. `data` can be pickled."""

    bucket: int
    data: Any


Output = Iterator[Packet | Totals]
Scan = Callable[[Iterator[pa.RecordBatch], int], Output]
"""Takes one task's batches, and the task's number."""


class Shuffle(NamedTuple):
    """Brings each bucket's packets to one call of `task`, which also gets the bucket's number.

    If `crossed`, there is one call for each pair of buckets (i, j) with i <= j, with the packets of both.
    A call that would get no packet may be left out.
    """

    buckets: int
    task: Callable[[Iterator[Packet], Any], Output]
    crossed: bool = False


class Backend(Protocol):
    """Runs folds over one table. All that it returns is exact, and stays inside the core."""

    large_totals: bool
    """The core sets this where one task's totals may be too large to reach the driver in one piece."""
    samples_by: str | None
    """An ID column whose equal cells share their draw under a fold's `rate`. Without one, each record has its own."""

    @property
    def cores(self) -> int:
        """How many tasks run at once."""

    def count(self) -> int:
        """The number of records."""

    def fold(
        self, scan: Scan, columns: Sequence[str], shuffles: Sequence[Shuffle] = (), rate: float = 1.0
    ) -> Totals:
        """The totals of all tasks of all stages. Each record is scanned once, with the probability `rate`."""


def add(totals: Totals, more: Totals) -> Totals:
    """Add `more` to `totals`, and return those. No array or list is changed in place."""
    for name, value in more.items():
        totals[name] = totals[name] + value if name in totals else value
    return totals
