"""Where each column lies and how far it spreads, found without bounds, from the sample alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

ROUNDING = 2.0**-48
"""A column that varies by less than this share of its size is constant: that is 16 steps of a float."""
TINY = 1e-300


@dataclass(frozen=True)
class Frame:
    """How `classical` centers, scales and clips the rows. The arrays are in the columns' own units."""

    center: np.ndarray
    scale: np.ndarray
    divisors: np.ndarray
    limits: np.ndarray
    present: np.ndarray
    radius: float
    bound: float


def by_name(known: Sequence[str], wanted: Sequence[str]) -> np.ndarray:
    """Each wanted column's place among the known ones, or -1."""
    places = {name: place for place, name in enumerate(known)}
    return np.array([places.get(name, -1) for name in wanted], dtype=int)


def blend(guess: np.ndarray, doubt: np.ndarray, measured: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """A guess and a measurement, weighed by their deviations. The further they disagree, the less the guess counts."""
    doubt = np.maximum(doubt**2, (measured - guess) ** 2 - 4 * noise**2)
    return measured + (guess - measured) * noise**2 / np.maximum(doubt + noise**2, TINY)
