"""A spread for each column without bounds, read from noised sums: find its magnitude, then clip there."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dppca_spark.kernel.bounded import LOWEST_EXPONENT, MAGNITUDES
from dppca_spark.privacy.noise import Noised

ANCHOR_SIGMAS = 6
_REACH = 5


@dataclass(frozen=True)
class Caps:
    values: np.ndarray
    """The power of two at which each column's differences are clipped; 1 where none was found."""
    found: np.ndarray
    rough_sums: np.ndarray
    """What the counts say that the clipped squares add up to."""


def read_caps(counts: Noised, couples: int, ceiling: float | None = None) -> Caps:
    width = counts.shape[0]
    top = MAGNITUDES if ceiling is None else int(np.ceil(np.log2(ceiling))) - LOWEST_EXPONENT + 1
    caps = Caps(np.ones(width), np.zeros(width, dtype=bool), np.zeros(width))
    for column in range(width):
        unequal = couples - float(counts[column, MAGNITUDES])
        # Without the second floor, a few wild values would set the scale of a large table.
        floor = max(ANCHOR_SIGMAS * counts.sigma, min(0.01 * couples, 0.1 * unequal))
        anchor = _highest_above(counts, column, top, floor)
        if anchor is None:
            continue
        bins = np.arange(max(anchor - _REACH, 0), min(anchor + _REACH + 1, top))
        near = counts[column, bins]
        # A bin that is only noise costs more the higher it lies, so the far ones must be clearer.
        clear = near > np.where(bins > anchor + 1, 4.7, 4.0) * counts.sigma
        bins, near = bins[clear], near[clear]
        caps.values[column], caps.found[column] = np.ldexp(1.0, bins[-1] + LOWEST_EXPONENT), True
        caps.rough_sums[column] = near @ np.ldexp(0.75, bins - bins[-1]) ** 2
    return caps


def _highest_above(counts: Noised, column: int, top: int, floor: float) -> int | None:
    for end in range(top, 0, -64):
        start = max(end - 64, 0)
        above = np.flatnonzero(counts[column, start:end] > floor)
        if len(above):
            return start + int(above[-1])
    return None


def read_spreads(sums: np.ndarray, sigma: float, couples: float, caps: Caps) -> tuple[np.ndarray, np.ndarray]:
    """Winsorized standard deviations (0 without a cap), and which of them come from the counts alone."""
    rough = caps.found & (sums < 2 * sigma)
    means = np.clip(np.where(rough, caps.rough_sums, sums) / couples, 0.0, 1.0)
    return np.where(caps.found, caps.values * np.sqrt(2 * means), 0.0), rough
