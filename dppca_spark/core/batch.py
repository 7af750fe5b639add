"""What row functions take and return.

A query bounds whatever its row function returns, but that cannot make a function safe that mixes rows. So the
functions are a closed set, in the modules named `*terms.py`, and each keeps two rules whatever its parameters:

1. A row's result depends on that row alone, to the last bit. Lengths therefore come from einsum and not from BLAS,
   whose rounding depends on a row's place, and edges are sorted before they are searched.
2. No cell makes it raise. It may return anything else, even NaN.

A function is a frozen dataclass. Its fields are numbers, flags, arrays of numbers, an `Ellipsoid`, or other such
functions. For a histogram it has `bins`, and gives each row one bin or -1 in each slot. The others give `Vectors`.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

LARGEST = float(np.finfo(np.float64).max)
FAR = 1e100
"""Offsets are cut off here, so that their squares add up to a finite number."""
_SMALLEST = 5e-324
_FEW_EDGES = 16

Rows = Any
"""A numpy array, or scipy's csr_array. Dense or sparse is only how the rows are stored."""


class Vectors(NamedTuple):
    """A term for each row: its vector times its weight, followed by its `last` coordinate, which is 0 if None."""

    vectors: Rows
    weights: np.ndarray | float = 1.0
    last: np.ndarray | None = None


@dataclass(frozen=True)
class Ellipsoid:
    """The rows x for which (x - center) / semi_axes is no longer than 1. An axis of infinity leaves its column out."""

    center: np.ndarray
    semi_axes: np.ndarray


@dataclass(frozen=True)
class Batch:
    """Some people's rows, as float64. NaN marks a missing cell. A row function must not change them."""

    cells: Rows
    groups: np.ndarray | None = None
    """Each row's place in the histogram's list of groups, or -1. Only a function with `uses_groups` gets them."""
    sizes: np.ndarray | None = None
    counts: np.ndarray | None = None
    """As in `People`, and for the queries alone. None if each row is a person."""
    _offsets: dict[bytes, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)

    def offsets(self, around: Ellipsoid) -> tuple[np.ndarray, np.ndarray]:
        """Each dense row's offset from the center, in semi-axes, and its length. A missing cell lies on the center.

        The queries of one pass share the result, so none may change it.
        """
        key = around.center.tobytes() + b"/" + around.semi_axes.tobytes()
        if key not in self._offsets:
            offsets = np.subtract(self.cells, around.center, order="C")
            offsets /= np.maximum(around.semi_axes, _SMALLEST)
            distances = lengths(offsets)
            odd = ~(distances < FAR)
            if odd.any():
                offsets[odd] = np.clip(np.nan_to_num(offsets[odd]), -FAR, FAR)
                distances[odd] = lengths(offsets[odd])
            self._offsets[key] = offsets, distances
        return self._offsets[key]


def is_dense(rows: Rows) -> bool:
    return isinstance(rows, np.ndarray)


def owners(rows: Rows) -> np.ndarray:
    """For each stored cell of sparse rows, its row."""
    return np.repeat(np.arange(rows.shape[0]), np.diff(rows.indptr))


def with_cells(rows: Rows, cells: np.ndarray) -> Rows:
    """Sparse rows with other values in their stored cells."""
    return type(rows)((cells, rows.indices, rows.indptr), shape=rows.shape)


def lengths(vectors: Rows) -> np.ndarray:
    """The Euclidean length of each row."""
    if not is_dense(vectors):
        return np.sqrt(np.bincount(owners(vectors), vectors.data**2, vectors.shape[0]))
    vectors = np.ascontiguousarray(vectors)
    return np.sqrt(np.einsum("ij,ij->i", vectors, vectors))


def bins_between(edges: np.ndarray, values: np.ndarray) -> np.ndarray:
    """How many of the edges each value has reached. n edges make n + 1 bins."""
    if len(edges) <= _FEW_EDGES:  # Comparing is then several times faster than searching.
        return (values >= edges[:, None]).sum(axis=0, dtype=np.int8)
    return np.searchsorted(np.sort(edges), values, side="right")
