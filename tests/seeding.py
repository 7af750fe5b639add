"""Seeded noise and sampling for tests. The package has no seed, so this replaces its two sources of randomness.

It does not reach a process that a test starts.
"""

import threading
import zlib

import numpy as np

from dppca_spark.core import noise

_REAL = noise.draw, noise.seed


def seed(*words):
    """From now on, the draws follow from these words."""
    entropy = [zlib.crc32(str(word).encode()) for word in words]
    for_noise, for_seeds = np.random.default_rng([0, *entropy]), np.random.default_rng([1, *entropy])
    turn = threading.Lock()

    def draw(scale, size):
        with turn:
            return np.rint(for_noise.normal(0, scale, size))

    def next_seed():
        with turn:
            return int.from_bytes(for_seeds.bytes(16), "little")

    noise.draw, noise.seed = draw, next_seed


def unseed():
    noise.draw, noise.seed = _REAL
