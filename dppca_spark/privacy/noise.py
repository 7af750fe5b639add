"""The one Gaussian mechanism. Exact sums go in, and nothing but noised values comes out.

The sampler is OpenDP's: exact on its default lattice, fed by the operating system, and without a seed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from opendp.domains import atom_domain, vector_domain
from opendp.measurements import make_gaussian
from opendp.metrics import l2_distance
from opendp.mod import enable_features

from dppca_spark.errors import RunError
from dppca_spark.privacy.calibration import Step


class Noised:
    """An array of sums plus independent noise, indexed as numpy does.

    A value's noise is drawn when it is first read, and kept. That is the same as noising them all, and spares
    drawing for the thousands of empty bins that are never looked at.
    """

    def __init__(self, sums: np.ndarray, sigma: float) -> None:
        # OpenDP would turn NaN into ordinary noise without a word.
        if not (np.isfinite(sums).all() and 0 < sigma < math.inf):
            raise RunError(
                "A sum or its noise scale is not finite, so nothing was released. Please report this."
            )
        enable_features("contrib")
        self.sigma, self.shape = sigma, sums.shape
        self._measure = make_gaussian(
            vector_domain(atom_domain(T=float, nan=False)), l2_distance(T=float), sigma
        )
        self._sums, self._values = sums, np.full(sums.shape, np.nan)

    def __getitem__(self, index: Any) -> np.ndarray:
        values = np.array(self._values[index])
        fresh = np.isnan(values)
        if fresh.any():
            values[fresh] = self._measure(np.asarray(self._sums[index])[fresh].tolist())
            self._values[index] = values
        return values


class Mechanism:
    """Noises each calibrated step once, and charges the budget before the first."""

    def __init__(self, steps: Mapping[str, Step], charge: Callable[[], None]) -> None:
        self._unused, self._charge, self._charged = dict(steps), charge, False

    def release(self, name: str, sums: np.ndarray) -> Noised:
        noised = Noised(np.array(sums, dtype=np.float64), self._unused.pop(name).sigma)
        if not self._charged:
            self._charge()
            self._charged = True
        return noised

    def release_matrix(self, name: str, matrix: np.ndarray) -> np.ndarray:
        """A symmetric matrix, as the vector whose length is its Frobenius norm."""
        upper = np.triu_indices(len(matrix))
        weights = np.where(upper[0] == upper[1], 1.0, math.sqrt(2))
        noised = np.empty_like(matrix)
        noised[upper] = noised.T[upper] = self.release(name, matrix[upper] * weights)[:] / weights
        return noised
