"""A centre for each column without bounds, read from noised counts of its digits on a grid."""

from __future__ import annotations

import numpy as np

from dppca_spark.kernel.bounded import DIGITS, LEVEL_BITS, LEVELS
from dppca_spark.kernel.rows import LARGEST
from dppca_spark.privacy.noise import Noised
from dppca_spark.privacy.spread import Caps

PEAK_SIGMAS = 5


def grid_widths(caps: Caps, scale: np.ndarray | None) -> np.ndarray:
    """Twice the caps. A column without one is about constant, and borrows the widest of the others."""
    units = np.ones(len(caps.values)) if scale is None else scale
    with np.errstate(all="ignore"):
        borrowed = units * (caps.values / units)[caps.found].max() if caps.found.any() else 1.0
        return np.clip(2 * np.where(caps.found, caps.values, borrowed), 5e-324, 2.0**1023)


def read_guesses(counts: Noised, widths: np.ndarray, rows: float) -> tuple[np.ndarray, np.ndarray]:
    """The fullest grid point of each column (0 if none stands out), and where one does."""
    points = [_decode(counts, column, rows) for column in range(len(widths))]
    with np.errstate(over="ignore"):
        guesses = np.array([float(point or 0) for point in points]) * widths
    return np.clip(guesses, -LARGEST, LARGEST), np.array([point is not None for point in points])


def _decode(counts: Noised, column: int, rows: float) -> int | None:
    """From coarse to fine: each level's peak is the one within 512 of what the level above predicts."""
    point = 0
    for level in reversed(range(LEVELS)):
        # A bin that holds a third of the rows is as good as the fullest, and is most often near the prediction.
        for reach, enough in ((4, rows / 3), (DIGITS // 2, 0.0)):
            candidates = (point << LEVEL_BITS) + np.arange(-reach, reach, dtype=object)
            seen = counts[level, column, (candidates % DIGITS).astype(np.int64)]
            if seen.max() > max(enough, PEAK_SIGMAS * counts.sigma):
                point = int(candidates[seen.argmax()])
                break
        else:
            return None
    return point
