"""Runs our code on executors that have neither this package nor the driver's version of numpy."""

from __future__ import annotations

import io
import operator
import pickle
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow.fs import LocalFileSystem
from pyspark import cloudpickle

from dppca_spark.backends.failures import TAG
from dppca_spark.errors import DPPCAError

Batches = Iterator[pa.RecordBatch]
_PATIENCE_SECONDS = 1.0
_READ_AHEAD_BYTES = 64 << 20
"""Twice Linux's largest default receive buffer."""
_REGISTRY = threading.Lock()


def map_arrow(frame: Any, function: Callable[[Batches], Batches], schema: Any) -> Any:
    """`frame.mapInArrow(function, schema)`, with the function's code sent along and our errors marked."""

    def task(batches: Batches) -> Batches:
        try:
            yield from _with_read_ahead(function, batches)
        except DPPCAError as error:
            raise RuntimeError(f"{TAG}{type(error).__name__}{TAG}{error}{TAG}") from None

    code = by_value(task)
    return frame.mapInArrow(lambda batches: pickle.loads(code)(batches), schema)


def by_value(value: Any) -> bytes:
    """A pickle that holds the code of our modules. Such code must import at module level, and by name."""
    package = sys.modules[__name__.partition(".")[0]]
    with _REGISTRY:
        cloudpickle.register_pickle_by_value(package)
        try:
            return dumps(value)
        finally:
            cloudpickle.unregister_pickle_by_value(package)


def dumps(value: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file, protocol=5).dump(value)
    return file.getvalue()


class _Pickler(cloudpickle.CloudPickler):
    def reducer_override(self, value: Any) -> Any:
        """numpy's and Arrow's own pickles call private functions, which differ between their versions."""
        if type(value) is np.ndarray and value.dtype.kind in "biuf":
            cells = pickle.PickleBuffer(np.require(value, requirements=["C", "W"]).data)
            return np.ndarray, (value.shape, value.dtype.str, cells)
        if isinstance(value, np.number | np.bool_):
            return operator.getitem, (np.asarray(value), ())
        if isinstance(value, np.ufunc) and value == getattr(np, value.__name__, None):
            return getattr, (np, value.__name__)
        if type(value) is cached_property:  # Before Python 3.12, it holds a lock.
            return cached_property, (value.func,), {"attrname": value.attrname}
        if type(value) is ContextVar:  # Only the driver's code reads one.
            return ContextVar, (value.name,)
        if type(value) is LocalFileSystem:
            return LocalFileSystem, ()
        return cloudpickle.CloudPickler.reducer_override(self, value)


def _with_read_ahead(function: Callable[[Batches], Batches], batches: Batches) -> Batches:
    """`function(batches)`, with a thread that reads input while the output is stuck.

    A worker writes to the JVM over the TCP socket on which more input is waiting. Once that input overfills the
    receive buffer, Linux can discard the JVM's acknowledgements too, and the write never ends. Reading frees it.
    """
    ahead: deque[pa.RecordBatch | Exception | None] = deque()
    reading, done = threading.Lock(), threading.Event()
    writing_since = float("inf")

    def source() -> Batches:
        while True:
            with reading:
                item = ahead.popleft() if ahead else next(batches, None)
            if item is None:
                return
            if isinstance(item, Exception):
                raise item
            yield item

    def watch() -> None:
        while not done.wait(_PATIENCE_SECONDS / 4):
            while time.monotonic() - writing_since > _PATIENCE_SECONDS and not done.is_set():
                with reading:
                    if sum(getattr(item, "nbytes", 0) for item in ahead) > _READ_AHEAD_BYTES:
                        break
                    try:
                        ahead.append(next(batches, None))
                    except Exception as error:
                        ahead.append(error)
                    if not isinstance(ahead[-1], pa.RecordBatch):
                        return

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        for batch in function(source()):
            writing_since = time.monotonic()
            yield batch
            writing_since = float("inf")
    finally:
        # Spark reads the socket next, and may hand it to another task.
        done.set()
        watcher.join()
