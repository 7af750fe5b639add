"""The exact sums of several queries, and the copy that makes a query safe to run on rows."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from dppca_spark.core.batch import Batch
from dppca_spark.core.people import People
from dppca_spark.core.queries import EXACT_TERMS, STEPS, RowQuery

MOST_PEOPLE = 10**11
ROUNDING = 1e-4
"""Added to a sensitivity. Four roundings of a finished sum, on each of two tables, are 8 * 2^-53 * MOST_PEOPLE."""
_LOW_BITS = 26
"""A sum is kept as a high and a low whole number, so that neither passes 2^63 with MOST_PEOPLE terms."""
_CACHED_CELLS, _CELLS_A_SUM, _MOST_CELLS = 2**16, 16, 2**22
"""A batch fits the processor's cache, unless it has so many sums that adding them up would cost more."""
_SPARSE_ROWS = 2**16
_TRIAL_CELLS = np.array([[0.0], [1.0], [1e300], [np.nan]])
"""They take each branch of the row functions."""
_OUR_MODULES = re.compile(r"dppca_spark\.core\.(queries|batch|\w*terms)")


def plain_copy(value: Any) -> Any:
    """A query, rebuilt from plain numbers and the core's own classes. Raises TypeError for anything else.

    It comes from code that is not trusted. A subclass of a row function or of an array would get to see the rows.
    Neither survives the copy, and nor can the caller change the copy later.
    """
    kind = type(value)
    if value is None or kind is bool or (kind is str and value in ("table", "sample")):
        return value
    if isinstance(value, Real | np.bool_):
        return int(value) if isinstance(value, Integral | np.bool_) else float(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.ndim <= 2:
        return np.array(value, dtype={"b": bool, "f": float}.get(value.dtype.kind, np.int64), order="C")
    module = sys.modules[kind.__module__] if _OUR_MODULES.fullmatch(kind.__module__) else None
    if is_dataclass(kind) and getattr(module, kind.__name__, None) is kind:
        return kind(*(plain_copy(getattr(value, field.name)) for field in fields(kind)))
    raise TypeError("A query must be built from numbers and the core's own classes.")


class Summation:
    """Sums some queries together, over rows of this `width` that are followed by the flags of any groups.

    The queries are first tried on made-up rows, in batches of two sizes. That gives the sizes of their sums, and
    lets parameters of a wrong shape fail whatever the table holds: an array with a line for each row could treat
    rows by their place.
    """

    def __init__(self, queries: Sequence[RowQuery], width: int, wide: bool) -> None:
        self.queries, self._width = queries, width
        functions = [getattr(query, "function", None) for query in queries]
        self.uses_groups = any(getattr(function, "uses_groups", False) for function in functions)
        trial: Any = np.tile(_TRIAL_CELLS, width)
        if wide:
            from scipy import sparse

            trial = sparse.csr_array(trial)
        with np.errstate(all="ignore"):
            for rows in (trial[:3], trial):
                batch = Batch(rows, np.zeros(rows.shape[0], np.int64))
                self._sizes = [len(query.total(batch)) for query in queries]
        self.size = sum(self._sizes)
        cells = min(max(_CACHED_CELLS, _CELLS_A_SUM * self.size), _MOST_CELLS)
        self._step = _SPARSE_ROWS if wide else max(1, min(EXACT_TERMS, cells // width))

    def parts(self, people: People, parts: np.ndarray | None = None) -> np.ndarray:
        """The sums side by side, as high and low whole numbers. They are added to `parts`, if those are given."""
        parts = np.zeros((2, self.size), np.int64) if parts is None else parts
        for rows, sizes, counts, _ in people.slices(self._step):
            groups = None
            if self.uses_groups:
                # A mean row is in a group if all of its person's rows are.
                rows, flags = np.ascontiguousarray(rows[:, : self._width]), rows[:, self._width :] == 1
                groups = np.where(flags.any(axis=1), flags.argmax(axis=1), -1)
            batch = Batch(rows, groups, sizes, counts)
            with np.errstate(all="ignore"):  # A warning would tell of a cell.
                steps = np.concatenate([query.total(batch) for query in self.queries])
            parts[0] += steps >> _LOW_BITS
            parts[1] += steps & (2**_LOW_BITS - 1)
        return parts

    def finished(self, parts: np.ndarray | None) -> list[np.ndarray]:
        """Each query's sums from their parts. A table without rows may have none."""
        high, low = np.zeros((2, self.size)) if parts is None else parts
        carry, low = np.divmod(low, 2**_LOW_BITS)
        sums = (high + carry + low / 2**_LOW_BITS) * (2**_LOW_BITS / STEPS)
        return np.split(sums, np.cumsum(self._sizes)[:-1])
