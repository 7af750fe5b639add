"""The bounded sums behind scale, centre, scree and histogram. `privacy.calibration` has their sensitivities.

Every term is a whole multiple of 2^-16, so the sums are exact in float64 up to 10^11 rows. Two of them end
in a count of their terms, which is released with them when rows may be skipped.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from dppca_spark.kernel.rows import valid, without_skipped

LOWEST_EXPONENT, MAGNITUDES = -1074, 2098
LEVELS, LEVEL_BITS, DIGITS = 7, 9, 1024


def over_couples(
    summand: Callable[[np.ndarray], np.ndarray], view: Callable[[np.ndarray], np.ndarray] | None = None
) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """Sum over a bucket's disjoint pairs of rows, from d = |view(x/2 - y/2)|. A row is in one pair at most."""

    def over_bucket(rows: np.ndarray, order: np.ndarray) -> np.ndarray:
        couples = order[: len(order) // 2 * 2].reshape(-1, 2)
        step, total = max(4096, 2**19 // rows.shape[1]), np.zeros(())
        for start in range(0, len(couples), step):
            i, j = couples[start : start + step].T
            with np.errstate(over="ignore", under="ignore"):
                halves = without_skipped(rows.take(i, axis=0) / 2 - rows.take(j, axis=0) / 2)
                total = total + summand(np.abs(halves if view is None else view(halves)))
        return total

    return over_bucket


def magnitude_counts(d: np.ndarray) -> np.ndarray:
    """For each column, counts of ceil(log2 d) from the lowest exponent up, and of d = 0 in the last bin."""
    fraction, exponent = np.frexp(d)
    bins = np.minimum(exponent - (fraction == 0.5) - LOWEST_EXPONENT, MAGNITUDES - 1)
    return _count(np.where(d == 0, MAGNITUDES, bins), MAGNITUDES + 1)


def clipped_squares(d: np.ndarray, caps: np.ndarray) -> np.ndarray:
    """For each column, the sum of min(d / cap, 1)^2, where pairs beyond 32 caps add nothing."""
    ratio = d / caps
    return _sum_and_count(np.where(ratio <= 32, np.minimum(ratio, 1.0) ** 2, 0.0))


def digit_counts(rows: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """For each level l and column, counts of round(q / 512^l) mod 1024, where q = round(x / width)."""
    with np.errstate(over="ignore", under="ignore"):
        q = np.rint(np.clip(without_skipped(rows) / widths, -(2.0**62), 2.0**62)).astype(np.int64)
    shifts = range(0, LEVELS * LEVEL_BITS, LEVEL_BITS)
    return np.stack([_count(((q + (1 << shift >> 1)) >> shift) & (DIGITS - 1), DIGITS) for shift in shifts])


def clipped_offsets(rows: np.ndarray, guesses: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """For each column, the sum of (x - guess) / width, clipped to [-1, 1]."""
    with np.errstate(over="ignore", under="ignore"):
        offsets = without_skipped(rows) - guesses
        offsets /= widths
    return _sum_and_count(np.clip(offsets, -1.0, 1.0, out=offsets))


def cell_counts(scores: np.ndarray, labels: np.ndarray | None, edges: np.ndarray, groups: int) -> np.ndarray:
    """Counts by label, x and y. Outside rows go to the edge cells; a row without a listed label goes nowhere."""
    bins = edges.shape[1] - 1
    labels = np.zeros(len(scores), dtype=np.int64) if labels is None else labels
    x, y = (np.searchsorted(edges[axis, 1:-1], scores[:, axis], side="right") for axis in (0, 1))
    cells = ((labels * bins + x) * bins + y)[valid(scores) & (labels >= 0)]
    return np.bincount(cells, minlength=groups * bins * bins).reshape(groups, bins, bins).astype(np.float64)


def _count(bins: np.ndarray, size: int) -> np.ndarray:
    width = bins.shape[1]
    counts = np.bincount((bins + np.arange(width) * size).ravel(), minlength=width * size)
    return counts.reshape(width, size).astype(np.float64)


def _sum_and_count(terms: np.ndarray) -> np.ndarray:
    terms *= 2.0**16
    return np.append(np.einsum("ij->j", np.rint(terms, out=terms)) / 2.0**16, len(terms))
