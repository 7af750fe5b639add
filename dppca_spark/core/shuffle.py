"""Records on their way through a shuffle, and the proof that each arrived once, and with the rest of its bucket.

A retried task may see other rows, so that some are used twice while the counts still agree. A backend might also
fail to bring a bucket together. Both would void the guarantee, so the core checks for both and trusts no backend.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dppca_spark.core.batch import is_dense
from dppca_spark.core.fold import Output, Packet, Shuffle
from dppca_spark.errors import RunError

HELD_BYTES = 2**26
"""The most records that a task holds before it passes them on. It needs some four times as much memory."""
_BUCKET_BYTES = 2**24
"""What a bucket should hold. A larger one is slower to sort, as it leaves the processor's cache."""
_PACKET_BYTES = 2**17
"""Packets of about this size make the cost of each negligible."""
_MOST_BUCKETS = 2**16
_TRIAL_ROWS = 16


class Records(NamedTuple):
    """Rows, each with two 64-bit keys. The first goes into the checksum, and the second names its bucket.

    The rows are an array, sparse rows or an Arrow table.
    """

    keys: np.ndarray
    rows: Any

    @property
    def nbytes(self) -> int:
        whole = hasattr(self.rows, "nbytes")
        return self.keys.nbytes + (self.rows.nbytes if whole else 2 * self.rows.data.nbytes)

    def take(self, places: np.ndarray) -> Records:
        return Records(self.keys.take(places, axis=0), taken(self.rows, places))


def taken(rows: Any, places: np.ndarray) -> Any:
    """The rows at these places."""
    return (
        rows.take(places, axis=0) if is_dense(rows) else rows.take(places) if _arrow(rows) else rows[places]
    )


def joined(parts: Sequence[Records]) -> Records:
    """The records of all parts, of which there is at least one."""
    if len(parts) == 1:
        return parts[0]
    keys, rows = zip(*parts, strict=True)
    if is_dense(rows[0]) or _arrow(rows[0]):
        return Records(np.concatenate(keys), (pa.concat_tables if _arrow(rows[0]) else np.concatenate)(rows))
    from scipy import sparse

    return Records(np.concatenate(keys), sparse.csr_array(sparse.vstack(rows, format="csr")))


def mixed(words: np.ndarray) -> np.ndarray:
    """A one-to-one scrambling of 64-bit words."""
    for factor in (0xD6E8FEB86659FD93, 0x9E3779B97F4A7C15):
        words = (words ^ (words >> np.uint64(32))) * np.uint64(factor)
    return words ^ (words >> np.uint64(29))


def bucket_count(size: float, cores: int) -> int:
    """Buckets for so many bytes, in whole waves of the cores. No sum depends on their number."""
    if size < _BUCKET_BYTES / 4:
        return 1
    return min(cores * int(-(-size // (_BUCKET_BYTES * cores))), _MOST_BUCKETS)


@dataclass(frozen=True)
class Exchange:
    """One shuffle of records. `use` gets those of a bucket, or if `crossed` of two, and the task's number."""

    name: str
    buckets: int
    use: Callable[[Iterator[Records], Any], Output]
    crossed: bool = False

    @property
    def shuffle(self) -> Shuffle:
        return Shuffle(self.buckets, self._receive, self.crossed)

    def send(self, parts: Iterable[Records]) -> Output:
        """Packets for the shuffle: a few large ones in place of many rows."""
        held: list[Records] = []
        size, checksum = 0, 0
        for keys, rows in parts:
            held.append(records := Records(keys, _narrowed(rows)))
            size, checksum = size + records.nbytes, checksum + int(records.keys[:, 0].sum())
            if size >= min(self.buckets * _PACKET_BYTES, HELD_BYTES):
                yield from self._packed(joined(held))
                held, size = [], 0
        if held:
            yield from self._packed(joined(held))
        yield {f"{self.name} sent": checksum}

    def bucket_of(self, keys: np.ndarray) -> np.ndarray:
        return (keys[:, 1] % np.uint64(self.buckets)).astype(np.uint16)

    def verify(self, totals: dict[str, Any]) -> None:
        """Raise unless what was sent arrived once, and each bucket, or each pair of them, whole in one call."""
        receipts = totals.get(f"{self.name} received", [])
        checksums = {bucket: checksum for _, found in receipts for bucket, checksum in found.items()}
        buckets, calls = sorted(checksums), Counter(task for task, _ in receipts)
        expected = combinations_with_replacement(buckets, 2) if self.crossed else buckets
        whole = all(
            found == {bucket: checksums[bucket] for bucket in np.ravel(task).tolist() if bucket in checksums}
            for task, found in receipts
        )
        lost = (totals.get(f"{self.name} sent", 0) - sum(checksums.values())) % 2**64
        if lost or not whole or max(calls.values(), default=1) > 1 or not calls.keys() >= set(expected):
            raise RunError(
                "Some rows were lost, repeated or split up in a shuffle, so nothing was released. A task was "
                "probably retried on rows that come in another order each time. Save the table, and fit that."
            )

    def _packed(self, records: Records) -> Iterator[Packet]:
        buckets = self.bucket_of(records.keys)
        order, ends = np.argsort(buckets, kind="stable"), np.cumsum(np.bincount(buckets))
        for bucket, places in enumerate(np.split(order, ends[:-1])):
            if len(places):
                yield Packet(bucket, tuple(records.take(places)))

    def _receive(self, packets: Iterator[Packet], task: Any) -> Output:
        found: dict[int, int] = {}

        def arrivals() -> Iterator[Records]:
            for _, (keys, rows) in packets:
                bucket = int(
                    self.bucket_of(keys[:1])[0]
                )  # By the records' own keys, whatever the packet says.
                found[bucket] = (found.get(bucket, 0) + int(keys[:, 0].sum())) % 2**64
                yield Records(keys, rows)

        yield from self.use(arrivals(), task)
        yield {f"{self.name} received": [(task, found)]}


def _narrowed(rows: Any) -> Any:
    """Dense rows as float32 if that loses nothing, as with counts and flags. It halves the shuffle."""

    def fits(some: np.ndarray) -> bool:
        return not (np.abs(some.astype(np.float32) - some) > 0).any()

    return rows.astype(np.float32) if is_dense(rows) and fits(rows[:_TRIAL_ROWS]) and fits(rows) else rows


def _arrow(rows: Any) -> bool:
    return isinstance(rows, pa.Table)
