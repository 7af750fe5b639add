"""Folds on this process's threads. It needs no Java, and its memory is bounded whatever the table's size.

A piece is a picklable callable that gives some of a table's records, with at least the columns that it is asked for.
"""

from __future__ import annotations

import functools
import os
import pickle
import tempfile
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import ExitStack
from itertools import combinations_with_replacement
from typing import IO, Any, TypeVar

import numpy as np
import pyarrow as pa
from threadpoolctl import ThreadpoolController

from dppca_spark.core import noise
from dppca_spark.core.fold import Output, Packet, Scan, Shuffle, Totals, add
from dppca_spark.errors import RunError

T = TypeVar("T")
Batches = Iterator[pa.RecordBatch]
Piece = Callable[[Sequence[str]], Batches]

HELD_BYTES = 256 << 20
"""A shuffle stays in memory up to this size. A larger one goes to a temporary file."""

_thread_pools = functools.cache(ThreadpoolController)
# The limit on BLAS holds for the whole process, so overlapping fits take turns. Each uses every core anyway.
_turn = threading.Lock()


def read_pieces(pieces: Iterable[Piece], columns: Sequence[str], rate: float, seed: Sequence[int]) -> Batches:
    """The pieces' records, each kept with probability `rate` whatever its cells and the other records."""
    random = np.random.default_rng(seed)
    for piece in pieces:
        for batch in piece(columns):
            yield batch if rate >= 1 else batch.take(np.flatnonzero(random.random(batch.num_rows) < rate))


def count_records(batches: Batches, task: int) -> Output:
    yield {"records": sum(batch.num_rows for batch in batches)}


class LocalBackend:
    """The records of some pieces. `count` is their number, where that is known without reading them.

    `check` raises if the table's files have changed. It follows each pass, even one that failed.
    """

    large_totals = False
    samples_by: str | None = None

    def __init__(self, pieces: Sequence[Piece], count: int | None = None, check: Any = None) -> None:
        self.cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._pieces, self._count, self._check = list(pieces), count, check

    def count(self) -> int:
        if self._count is None:
            self._count = self.fold(count_records, [])["records"]
        return self._count

    def fold(
        self, scan: Scan, columns: Sequence[str], shuffles: Sequence[Shuffle] = (), rate: float = 1.0
    ) -> Totals:
        scanners, seed = max(1, min(self.cores, len(self._pieces))), noise.seed()

        def scanning(number: int) -> Output:
            batches = read_pieces(self._pieces[number::scanners], columns, rate, (seed, number))
            return scan(workers.until_stopped(batches), number)

        def receiving(shuffle: Shuffle, packets: _Packets, key: Any) -> Output:
            buckets = sorted(set(key)) if shuffle.crossed else [key]
            return shuffle.task(workers.until_stopped(packets.read(buckets)), key)

        with _turn, _thread_pools().limit(limits=1, user_api="blas"), ExitStack() as stack:
            if self._check:
                stack.callback(self._check)
            workers = _Workers(self.cores)
            stack.callback(workers.stop)
            tasks = [functools.partial(scanning, number) for number in range(scanners)]
            for shuffle in shuffles:
                packets = _Packets(stack.enter_context(tempfile.SpooledTemporaryFile(HELD_BYTES)))
                workers.run(tasks, packets)
                buckets = sorted(packets.places)
                keys = combinations_with_replacement(buckets, 2) if shuffle.crossed else buckets
                tasks = [functools.partial(receiving, shuffle, packets, key) for key in keys]
            workers.run(tasks, None)
        return workers.totals


class _Packets:
    """One shuffle's packets. A temporary file has no name and is its owner's alone, so no row is left behind."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._lock = file, threading.Lock()
        self.places: dict[int, list[tuple[int, int, int]]] = defaultdict(list)
        """By bucket: each packet's task, offset and size."""

    def write(self, packet: Packet, task: int) -> None:
        data = pickle.dumps(packet.data, protocol=5)
        with self._lock:
            try:
                self.places[int(packet.bucket)].append((task, self._file.tell(), len(data)))
                self._file.write(data)
            except OSError as error:
                way = "Point TMPDIR at a disk with room for the table."
                raise RunError(f"Cannot write a temporary file: {error.strerror}. {way}") from None

    def read(self, buckets: Iterable[int]) -> Iterator[Packet]:
        for bucket in buckets:
            for _, offset, size in sorted(self.places[bucket]):
                with self._lock:
                    self._file.seek(offset)
                    data = self._file.read(size)
                yield Packet(bucket, pickle.loads(data))


class _Workers:
    """Threads that run tasks and add up their totals. One task's failure, or an interrupt, stops them all."""

    def __init__(self, threads: int) -> None:
        self.totals: Totals = {}
        self._pool, self._threads = ThreadPoolExecutor(threads), threads
        self._failures: list[BaseException] = []

    def run(self, tasks: Sequence[Callable[[], Output]], onward: _Packets | None) -> None:
        """Totals are added in the tasks' order, so that a run can be repeated. Few of them wait in memory."""
        running: deque[Future[Totals]] = deque()
        for number, task in enumerate(tasks):
            running.append(self._pool.submit(self._run_one, task, number, onward))
            if len(running) >= 2 * self._threads:
                add(self.totals, running.popleft().result())
        while running:
            add(self.totals, running.popleft().result())

    def until_stopped(self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            if self._failures:
                raise self._failures[0]
            yield item

    def stop(self) -> None:
        self._failures.append(CancelledError())
        self._pool.shutdown(cancel_futures=True)

    def _run_one(self, task: Callable[[], Output], number: int, onward: _Packets | None) -> Totals:
        totals: Totals = {}
        try:
            for item in self.until_stopped(task()):
                if isinstance(item, Packet):
                    assert onward is not None, "The last stage has nowhere to send a packet."
                    onward.write(item, number)
                else:
                    add(totals, item)
        except Exception as error:
            self._failures.append(error)
            raise
        return totals
