"""Variants of the package that are broken on purpose. The audit and the replay must catch each."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import numpy as np

from dppca_spark.core import labels, noise, pairs, queries, table

Variant = AbstractContextManager[Any]


def quarter_noise() -> Variant:
    real = noise.draw
    return patch.object(noise, "draw", lambda scale, size: real(scale / 4, size))


def unguarded_kernel() -> Variant:
    """The kernel's identity alone, which cancels where one row lies far out."""

    def identity_alone(rows: np.ndarray, _: object) -> np.ndarray:
        y = rows - rows.mean(axis=0)
        lengths = (y * y).sum(axis=1)
        squares = lengths[:, None] + lengths - 2 * y @ y.T
        weights = np.divide(1, squares, out=np.zeros_like(squares), where=squares > 0)
        np.fill_diagonal(weights, 0)
        return (y.T * weights.sum(axis=1)) @ y - y.T @ weights @ y

    return patch.object(pairs, "sum_within", identity_alone)


def only_rows_clipped() -> Variant:
    """Each row is clipped, but not a person's sum."""
    return patch.object(queries, "_norms", lambda steps, sizes: np.zeros(len(sizes)))


def exact_count() -> Variant:
    """Means are divided by the exact number of people."""
    return patch.object(table.PrivateTable, "n", property(lambda self: float(self._passes.people)))


def exact_center() -> Variant:
    """The rows are centred on the exact mean of each batch before a query sees them."""
    real = queries.OuterSum.total

    def centered(query: queries.OuterSum, batch: Any) -> np.ndarray:
        return real(
            query, type(batch)(batch.cells - np.nanmean(batch.cells, axis=0), None, batch.sizes, batch.counts)
        )

    return patch.object(queries.OuterSum, "total", centered)


def labels_by_row() -> Variant:
    """A person counts for a label once for each of their rows."""

    def every_row(people: Any, most: int) -> Any:
        found = people.rows["name"].combine_chunks().dictionary_encode()
        return np.arange(len(found)), found.indices.to_numpy(), found.dictionary

    return patch.object(labels, "_distinct", every_row)


def no_threshold() -> Variant:
    """Any label that reaches the floor is shown if its noise is positive."""
    return patch.object(table, "ndtri_exp", lambda chance: 0.0)
