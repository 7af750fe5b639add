"""All randomness. Noise is OpenDP's exact discrete Gaussian, fed by the operating system, and has no seed."""

from __future__ import annotations

import math
import os
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from opendp import mod
from opendp.domains import atom_domain, vector_domain
from opendp.measurements import make_gaussian
from opendp.metrics import l2_distance

from dppca_spark.errors import RunError
from dppca_spark.progress import waiting

_FEATURES = threading.Lock()
_BATCH = 2048
"""Values in one call of the sampler: enough to hide the call's cost, and few enough to share among threads."""
_LATTICE_BITS = 44
"""Sigma spans about 2^44 steps of the lattice. Draws then stay far below 2^53, so they are exact as floats."""


def seed() -> int:
    """128 fresh bits for a random choice other than noise, such as a sample. A seed is never stored or shown."""
    return secrets.randbits(128)


def lattice(sigma: float) -> float:
    """The spacing for noise of about this sigma: a power of two, so fine that the noise is as good as continuous."""
    return math.ldexp(1.0, math.frexp(sigma)[1] - 1 - _LATTICE_BITS)


def noisy(sums: np.ndarray, sigma: float, spacing: float) -> np.ndarray:
    """The `sums`, rounded to a lattice of this `spacing`, plus noise of the deviation `sigma` on that lattice.

    Both are exact floats, so their float sum is a function of their true sum and shows nothing more.
    """
    if not (np.isfinite(sums).all() and 0 < 2**20 * spacing <= sigma <= 2**47 * spacing < math.inf):
        raise RunError("A sum or its noise is out of range, so nothing was released. Please report this.")
    return np.rint(sums / spacing) * spacing + draw(sigma / spacing, len(sums)) * spacing


def draw(scale: float, size: int) -> np.ndarray:
    """So many whole numbers from the discrete Gaussian of this scale, as floats."""
    sampler = _sampler(scale)
    batches = [[0] * min(_BATCH, size - start) for start in range(0, size, _BATCH)]
    steps = []
    with waiting("Drawing noise", len(batches)) as wait, ThreadPoolExecutor(os.cpu_count()) as pool:
        for drawn in (pool.map if len(batches) > 1 else map)(sampler, batches):
            steps.append(np.array(drawn, dtype=np.float64))
            wait.advance()
    return np.concatenate([np.zeros(0), *steps])


def _sampler(scale: float) -> Any:
    """OpenDP wants a feature flag while it builds a sampler. The flags belong to the process, so they are put back."""
    with _FEATURES:
        enabled = "contrib" in mod.GLOBAL_FEATURES
        mod.enable_features("contrib")
        try:
            return make_gaussian(vector_domain(atom_domain(T="i64")), l2_distance(T=float), scale)
        finally:
            if not enabled:
                mod.disable_features("contrib")
