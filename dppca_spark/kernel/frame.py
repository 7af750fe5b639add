"""Rows centred and rescaled so that one matrix product gives their squared distances, and the guards on it."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from dppca_spark.kernel.signs import Sign

KERNEL_ERROR = 1e-10
"""Bound on the Frobenius error of the mean over pairs, in units of b^2. The sensitivity includes it twice."""

# Below this, a squared distance may have lost digits to underflow.
_FLOOR = 2.0**-1000


@dataclass(frozen=True)
class Frame:
    """One column for each row y. `left.T @ right` holds the squared distances."""

    left: np.ndarray  # y, 1, |y|^2
    right: np.ndarray  # -2y, |y|^2, 1
    limit: np.ndarray  # a squared distance from this row below its limit cannot be trusted
    unit: float  # r = unit * sqrt(squared distance)


def robust_centre(rows: np.ndarray) -> np.ndarray:
    """The columns' medians over a few rows. Any point is safe; a central one leaves few close pairs."""
    some = rows[:: len(rows) // 31 + 1]
    return np.sort(some, axis=0)[len(some) // 2]


def make_frame(rows: np.ndarray, centre: np.ndarray, sign: Sign) -> Frame:
    count, width = rows.shape
    left, right = aligned(width + 2, count), aligned(width + 2, count)
    y = left[:width]
    y[...] = rows.T
    y -= centre[:, None]
    span, halved = max(y.max(), -y.min()), 0
    if span == np.inf:
        y[...] = (rows / 2 - centre / 2).T
        span, halved = max(y.max(), -y.min()), 1
    # The largest value goes high, so that rows 1e300 times smaller still have squares. Signs that give tiny
    # weights need some of that room for those.
    shift = min((500 if sign.name == "spherical" else 250) - math.frexp(span)[1], 1000)
    y *= 2.0**shift
    np.multiply(y, -2.0, out=right[:width])
    left[width + 1] = right[width] = np.einsum("ij,ij->j", y, y)
    left[width] = right[width + 1] = 1.0
    # Rounding costs a pair about width * 1e-16 * |y|^2 / distance^2, so the limit caps that last ratio.
    limit = right[width] * max(2.0**-8, width * 2.0**-15) + _FLOOR
    return Frame(left, right, limit, math.ldexp(math.sqrt(0.5), halved - shift))


def to_weights(squares: np.ndarray, unit: float, sign: Sign) -> np.ndarray | None:
    """Turn squared distances into the weights (xi/b)^2 / distance^2, in place. Infinity becomes 0.

    Returns the pairs at a delicate distance, if there are any. They get no weight here.
    """
    if sign.name == "spherical":
        np.divide(1.0, squares, out=squares)
        return None
    r = np.sqrt(squares)
    r *= unit
    delicate = sign.delicate(r)
    length = sign.length(r)
    length[delicate] = 0.0
    np.divide(length * length, squares, out=squares)
    return delicate if delicate.any() else None


def aligned(*shape: int) -> np.ndarray:
    """An empty array that starts on a cache line, which vector stores need for their full speed."""
    size = math.prod(shape)
    room = np.empty(size + 8)
    start = -room.__array_interface__["data"][0] % 64 // 8
    return room[start : start + size].reshape(shape)
