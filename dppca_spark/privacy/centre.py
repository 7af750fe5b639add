"""A centre for each column without bounds, read from noised counts of its digits on a grid."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dppca_spark.kernel.bounded import DIGITS, LEVEL_BITS, LEVELS, clipped_offsets
from dppca_spark.kernel.rows import LARGEST
from dppca_spark.privacy.noise import Noised
from dppca_spark.privacy.spread import Caps

PEAK_SIGMAS = 5


@dataclass(frozen=True)
class Place:
    """A rough centre, and how far from it each column is clipped."""

    guesses: np.ndarray
    widths: np.ndarray
    placed: np.ndarray
    borrowed: np.ndarray

    def offsets(self) -> Callable[[np.ndarray, np.ndarray | None], np.ndarray]:
        guesses, widths = self.guesses, self.widths
        return lambda rows, _: clipped_offsets(rows, guesses, widths)

    def centre(self, mean_offsets: np.ndarray, sigma: float) -> tuple[np.ndarray, np.ndarray]:
        """The centre (0 where it is unknown), and where it is known. A borrowed width can drown it in noise."""
        with np.errstate(over="ignore"):
            centre = np.clip(self.guesses + self.widths * np.clip(mean_offsets, -1, 1), -LARGEST, LARGEST)
            known = self.placed & ~(self.borrowed & (np.abs(centre) < PEAK_SIGMAS * sigma * self.widths))
        return np.where(known, centre, 0.0), known


def clip_widths(caps: Caps, scale: np.ndarray | None) -> np.ndarray:
    """Twice the caps. A column without one is about constant, and borrows the widest of the others."""
    units = np.ones(len(caps.values)) if scale is None else scale
    with np.errstate(all="ignore"):
        borrowed = units * (caps.values / units)[caps.found].max() if caps.found.any() else 1.0
        return np.clip(2 * np.where(caps.found, caps.values, borrowed), 1e-323, 2.0**1023)


def read_guesses(counts: Noised, grid: np.ndarray, rows: float) -> tuple[np.ndarray, np.ndarray]:
    """Roughly where each column lies (0 if no grid point stands out), and for which that is known."""
    guesses, placed = np.zeros(len(grid)), np.zeros(len(grid), dtype=bool)
    for column in range(len(grid)):
        if (peak := _decode(counts, column, rows)) is not None:
            # The peak alone can lie at one end of a column with two values, and the other end would be clipped.
            near = np.arange(-3, 4)
            seen = counts[0, column, (peak % DIGITS + near) % DIGITS]
            guesses[column] = peak + np.average(near, weights=seen * (seen > 4 * counts.sigma))
            placed[column] = True
    with np.errstate(over="ignore"):
        return np.clip(guesses * grid, -LARGEST, LARGEST), placed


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
