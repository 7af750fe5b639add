"""Folds on Spark: a scan, the core's shuffles of packed rows, and the totals brought to the driver in slices.

It uses the DataFrame API alone and changes nothing in the session, so it also runs over Spark Connect.
"""

from __future__ import annotations

import itertools
import math
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial, reduce
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import functions as F

from dppca_spark import errors
from dppca_spark.backends.executors import by_value, dumps, map_arrow
from dppca_spark.backends.failures import guarded
from dppca_spark.backends.local import Batches, Piece, count_records, read_pieces
from dppca_spark.core import noise
from dppca_spark.core.fold import Output, Packet, Scan, Shuffle, Totals, add
from dppca_spark.errors import DPPCAError

Input = tuple[Any, Callable[[Batches], Batches], int]
"""A frame, the function that makes the table's batches of its batches, and the most tasks that it has."""

_RECORDS = "key long, packet long, part int, data binary"
"""A packet travels in parts. Its key is its bucket, or below 0 for a slice of totals."""
_PART_BYTES = 8 << 10
"""Spark 3.5 puts 10,000 records in an Arrow batch whatever their size, so a record must be short."""
_SLICE_VALUES = 2**19
"""Totals travel in slices of so many values, so that the driver's JVM never holds them whole."""
_SLICES = 16
"""A list travels in so many slices, and at most so many tasks add slices up."""
_MOST_TO_DRIVER = 6
"""With more tasks, executors add up the slices first. Six of the largest matrix fit Spark's 1 GB for results."""
_BUCKETS_A_TASK = 24
"""A task costs as much to start as a small bucket to sum, so it takes several, one after another."""
_TASK_BYTES = 512 << 20
"""The most of a table's files that one task reads, so that little is lost with it."""


class SparkBackend:
    """What the two ways of reading share. `check` raises if the table's files have changed."""

    large_totals = False
    samples_by: str | None = None

    def __init__(self, session: Any, count: int | None = None, check: Any = None) -> None:
        self._session, self._count, self._check_unchanged = session, count, check

    @cached_property
    def cores(self) -> int:
        """The session's default parallelism, which is how many partitions it gives a range."""
        return 1 + guarded(lambda: self._session.range(2**14).select(F.spark_partition_id()).tail(1))[0][0]

    def count(self) -> int:
        if self._count is None:
            self._count = self.fold(count_records, []).get("records", 0)
        return self._count

    def fold(
        self, scan: Scan, columns: Sequence[str], shuffles: Sequence[Shuffle] = (), rate: float = 1.0
    ) -> Totals:
        def run() -> Totals:
            frame, read, tasks = self._input(columns, rate, noise.seed())
            records = map_arrow(frame, partial(_scan_task, scan, read), _RECORDS)
            for shuffle in shuffles:
                records, tasks = _shuffled(records, shuffle, self.cores)
            if tasks > _MOST_TO_DRIVER:
                adding = Shuffle(_SLICES, lambda *_: iter(()))
                return _collected(_shuffled(records, adding, self.cores)[0])
            if self.large_totals:  # Adaptive execution cuts them into several results.
                records = records.repartition("key").sortWithinPartitions("key", "packet", "part")
            return _collected(records)

        totals = guarded(run)
        if "refusals" in totals:
            kind, text = min(totals["refusals"])
            raise getattr(errors, kind, errors.InputError)(text)
        if self._check_unchanged:
            self._check_unchanged()
        return totals

    def _input(self, columns: Sequence[str], rate: float, seed: int) -> Input:
        raise NotImplementedError


class FilesBackend(SparkBackend):
    """Each task reads some pieces with Arrow, so no cell passes through the JVM. `size` is their bytes."""

    def __init__(self, session: Any, pieces: Sequence[Piece], size: int, **known: Any) -> None:
        super().__init__(session, **known)
        waves = max(1, math.ceil(size / (_TASK_BYTES * self.cores)))
        self._tasks = max(1, min(len(pieces), waves * self.cores))
        self._pickled = by_value(list(pieces))

    def _input(self, columns: Sequence[str], rate: float, seed: int) -> Input:
        pickled, tasks = self._pickled, self._tasks

        def read(numbers: Batches) -> Batches:
            for number in [number for batch in numbers for number in batch.column(0).to_pylist()]:
                yield from read_pieces(pickle.loads(pickled)[number::tasks], columns, rate, (seed, number))

        return self._session.range(0, tasks, 1, tasks), read, tasks


def _shuffled(records: Any, shuffle: Shuffle, cores: int) -> tuple[Any, int]:
    """The records of the stage after a shuffle, and its number of tasks."""
    calls = shuffle.buckets
    if shuffle.crossed:
        # All pairs of buckets, by a cross join: a bucket's records go to each pair that it is in.
        others = records.sparkSession.range(0, calls, 1, 1).toDF("other").hint("broadcast")
        low, high = "least(key, other)", "greatest(key, other)"
        pair = f"if(key < 0, key, {high} * ({high} + 1) div 2 + {low}) as key"
        records = records.crossJoin(others).where("key >= 0 or other = 0")
        records, calls = records.selectExpr(pair, "packet", "part", "data"), calls * (calls + 1) // 2
    tasks = max(1, min(calls, cores * math.ceil(calls / (_BUCKETS_A_TASK * cores))))
    route = f"array({', '.join(map(str, _spread_keys(tasks)))})[cast(pmod(key, {tasks}) as int)]"
    # An explicit count, or adaptive execution would merge tasks that have few bytes and much work.
    records = records.repartition(tasks, F.expr(route)).sortWithinPartitions("key", "packet", "part")
    return map_arrow(records, partial(_bucket_task, shuffle), _RECORDS), tasks


def _spread_keys(partitions: int) -> list[int]:
    """Integers that Spark's hash sends to different partitions; 0, 1, 2, ... would leave 40% of them empty.

    That hash is 32-bit Murmur3 with seed 42. If it were another, only the balance would suffer.
    """

    def rotated(x: np.ndarray, bits: int) -> np.ndarray:
        return (x << np.uint32(bits)) | (x >> np.uint32(32 - bits))

    h = np.arange(64 * partitions, dtype=np.uint32)
    h = rotated(h * np.uint32(0xCC9E2D51), 15) * np.uint32(0x1B873593)
    h = (rotated(h ^ np.uint32(42), 13) * np.uint32(5) + np.uint32(0xE6546B64)) ^ np.uint32(4)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        h = (h ^ (h >> np.uint32(shift))) * np.uint32(factor)
    return np.unique(h.view(np.int32) % partitions, return_index=True)[1].tolist()


def _collected(records: Any) -> Totals:
    """The totals. As Arrow, each task's result passes straight through the driver's JVM; as rows, it would stay."""
    if hasattr(type(records), "toArrow"):
        batches = records.toArrow().to_batches()
    else:  # Spark 3.5 has it under other names, one for Connect.
        classic = hasattr(type(records), "_collect_as_arrow")
        batches = records._collect_as_arrow() if classic else records._to_table()[0].to_batches()
    slices: dict[Any, Any] = {}
    for _, packet in _packets(_parts(batches)):
        add(slices, packet.data)
    totals = {name: slices.pop(name) for name in list(slices) if isinstance(name, str)}
    while slices:
        (name, shape, start), values = slices.popitem()
        if name not in totals:
            totals[name] = np.empty(shape, values.dtype)
        totals[name].reshape(-1)[start : start + len(values)] = values
    return totals


# What follows runs on the executors.


def _scan_task(scan: Scan, read: Callable[[Batches], Batches], batches: Batches) -> Batches:
    """A refusal travels as a total. Spark 3.5's JVM can crash if a task fails while it is still being fed rows."""

    def output() -> Output:
        try:
            yield from scan(read(batches), _task_number())
        except DPPCAError as error:
            for _ in batches:
                pass
            yield {"refusals": [(type(error).__name__, str(error))]}

    return _records(output())


def _bucket_task(shuffle: Shuffle, batches: Batches) -> Batches:
    """Streams each bucket through the core's task. Slices of earlier totals are added up and passed on."""

    def output() -> Output:
        for key, group in itertools.groupby(_packets(_parts(batches)), itemgetter(0)):
            packets = map(itemgetter(1), group)
            if key < 0:
                yield Packet(key, reduce(add, (packet.data for packet in packets)))
            else:
                high = (math.isqrt(8 * key + 1) - 1) // 2
                yield from shuffle.task(
                    packets, (key - high * (high + 1) // 2, high) if shuffle.crossed else key
                )

    return _records(output())


def _records(output: Output) -> Batches:
    """A task's packets, and then its totals. Packets are numbered, so their order is the same on any retry."""
    for number, packet in enumerate(_then_totals(output), _task_number() << 32):
        data = dumps((int(packet.bucket), packet.data))
        ends = np.append(np.arange(0, len(data), _PART_BYTES), len(data)).astype(np.int32)
        count = len(ends) - 1
        columns = {
            "key": np.full(count, packet.bucket, np.int64),
            "packet": np.full(count, number, np.int64),
            "part": np.arange(count, dtype=np.int32),
            "data": pa.Array.from_buffers(pa.binary(), count, [None, pa.py_buffer(ends), pa.py_buffer(data)]),
        }
        yield pa.RecordBatch.from_pydict(columns)


def _then_totals(output: Output) -> Iterator[Packet]:
    """Slice i holds the i-th part of every total, so lists of one length stay in step with each other."""
    totals: Totals = {}
    for item in output:
        if isinstance(item, Packet):
            yield item
        else:
            add(totals, item)
    slices: dict[int, dict[Any, Any]] = {}
    for name, value in totals.items():
        parts: list[tuple[Any, Any]] = [(name, value)]
        if isinstance(value, np.ndarray) and value.size > _SLICE_VALUES:
            flat, starts = value.reshape(-1), range(0, value.size, _SLICE_VALUES)
            parts = [((name, value.shape, start), flat[start : start + _SLICE_VALUES]) for start in starts]
        elif isinstance(value, list) and value:
            step = math.ceil(len(value) / _SLICES)
            parts = [(name, value[start : start + step]) for start in range(0, len(value), step)]
        for number, (key, part) in enumerate(parts):
            slices.setdefault(number, {})[key] = part
    yield from (Packet(-1 - number, part) for number, part in slices.items())


def _parts(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[tuple[int, int], Any]]:
    """Each packet's key and number, with as much of its bytes as lies in one batch."""
    for batch in filter(len, batches):
        keys, packets, data = batch["key"].to_numpy(), batch["packet"].to_numpy(), batch["data"]
        _, offsets, values = data.buffers()
        offsets = np.frombuffer(offsets, np.int32 if data.type == pa.binary() else np.int64)[data.offset :]
        breaks = np.flatnonzero((np.diff(keys) != 0) | (np.diff(packets) != 0)) + 1
        for start, end in itertools.pairwise([0, *breaks, len(data)]):
            yield (int(keys[start]), int(packets[start])), memoryview(values)[offsets[start] : offsets[end]]


def _packets(parts: Iterable[tuple[tuple[int, int], Any]]) -> Iterator[tuple[int, Packet]]:
    for (key, _), group in itertools.groupby(parts, itemgetter(0)):
        yield key, Packet(*pickle.loads(b"".join(data for _, data in group)))


def _task_number() -> int:
    context = TaskContext.get()
    assert context is not None
    return context.partitionId()
