"""What several test files share."""

import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest


def needed(present, reason):
    """Skip a test whose outside part is absent, except in CI, where it must be there."""
    if not present:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def xi_of(name, outer=None, inner=None):
    """The length functions as the method's table states them."""
    return {
        "spherical": lambda r: np.ones_like(r),
        "winsor": lambda r: np.minimum(r, outer),
        "quad": lambda r: np.where(r <= outer, r, outer**2 / r),
        "ball": lambda r: np.where(r <= outer, r, 0),
        "shell": lambda r: np.where((r >= inner) & (r <= outer), r, 0),
        "redescending": lambda r: np.where(
            r <= inner, r, np.where(r <= outer, r * (outer - r) / (outer - inner), 0)
        ),
    }[name]


def brute_kendall(rows, xi=np.ones_like):
    """Kendall's matrix by a long-double loop. A row of NaN counts in the divisor only."""
    n, rows = len(rows), rows[~np.isnan(rows).any(axis=1)].astype(np.longdouble)
    total = np.zeros((rows.shape[1],) * 2, dtype=np.longdouble)
    for i in range(len(rows) - 1):
        d = rows[i + 1 :] - rows[i]
        d = d[d.any(axis=1)]
        squares = (d * d).sum(axis=1)
        with np.errstate(all="ignore"):
            # A cut is defined on r in float64.
            r = np.sqrt((squares / 2).astype(float))
            r = np.where((r > 1e-150) & (r < 1e150), r, np.sqrt(squares / 2))
            g = d * (xi(r) / np.sqrt(squares))[:, None]
        total += g.T @ g
    return (total * 2 / (n * (n - 1))).astype(float)


def sine(a, b):
    """Sine of the largest angle between the spans of two sets of orthonormal columns."""
    return float(np.linalg.norm(a - b @ (b.T @ a), 2))


def spiked(n, p, seed=0, freedom=None):
    """Gaussian or t rows whose first two columns are three and two times as wide as the others."""
    random = np.random.default_rng(seed)
    rows = random.normal(size=(n, p)) * np.r_[3.0, 2.0, np.ones(p - 2)]
    return rows if freedom is None else rows / np.sqrt(random.chisquare(freedom, (n, 1)) / freedom)


def parquet_frame(spark, table, folder, files=2):
    """A DataFrame over real files that hold a pandas frame's rows, in order."""
    table = pa.Table.from_pandas(table, preserve_index=False)
    for number, rows in enumerate(np.array_split(np.arange(len(table)), files)):
        pq.write_table(table.take(rows), folder / f"{number}.parquet")
    return spark.read.parquet(str(folder))


def as_vectors(matrix):
    """A sparse matrix's rows as a column of ML vectors, with their cells as they are stored."""
    rows, starts = matrix.shape[0], matrix.indptr.astype(np.int32)
    lists = [
        pa.ListArray.from_arrays(starts, cells) for cells in (matrix.indices.astype(np.int32), matrix.data)
    ]
    kinds, sizes = pa.array(np.zeros(rows, np.int8)), pa.array(np.full(rows, matrix.shape[1], np.int32))
    return pa.StructArray.from_arrays([kinds, sizes, *lists], ["type", "size", "indices", "values"])
