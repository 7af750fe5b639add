"""Generalized spatial signs g(t) = xi(r) t / r, with r = |t| (Raymaekers and Rousseeuw 2019)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar

import numpy as np

from dppca_spark.errors import OptionError

SIGNS = ("spherical", "winsor", "quad", "ball", "shell", "redescending")

# A distance from the matrix product is good to 1e-10 or better, so this band holds every doubtful pair.
_BAND = 1e-8


@dataclass(frozen=True)
class Sign:
    """A built-in sign. Its radii are public inputs."""

    name: str = "spherical"
    radius: float = 1.0
    inner_radius: float = 0.0

    @property
    def bound(self) -> float:
        """b, the largest value of xi."""
        outer, inner = self.radius, self.inner_radius
        if self.name == "redescending":
            return inner if 2 * inner >= outer else outer / (4 * (outer - inner)) * outer
        return 1.0 if self.name == "spherical" else outer

    def length(self, r: np.ndarray) -> np.ndarray:
        """xi(r) / b, in [0, 1], for r from 0 to infinity."""
        outer, inner = self.radius, self.inner_radius
        if self.name == "spherical":
            return np.ones_like(r)
        xi = np.minimum(r, outer)
        if self.name == "quad":
            xi *= outer / np.maximum(r, outer)
        elif self.name == "redescending":
            xi *= np.minimum((outer - xi) / (outer - inner), 1.0)
        elif self.name != "winsor":
            xi *= (r >= inner) & (r <= outer)
        return np.minimum(xi / self.bound, 1.0)

    def delicate(self, r: np.ndarray) -> np.ndarray:
        """Where xi jumps or is steep, so that r must come from the two rows themselves."""
        outer, inner = self.radius, self.inner_radius
        bands = {"ball": [(outer, outer)], "shell": [(inner, inner), (outer, outer)]}.get(self.name, [])
        if self.name == "redescending" and 2 * inner > outer:
            bands = [(inner, outer)]
        found = np.zeros(r.shape, dtype=bool)
        for low, high in bands:
            found |= (r >= low * (1 - _BAND)) & (r <= high * (1 + _BAND))
        return found


@dataclass(frozen=True)
class CustomSign:
    """Your own sign: `xi` maps an array of distances r to lengths, elementwise.

    Lengths are clipped to [0, bound], and a non-finite one counts as 0. The guarantee needs each length to
    depend on its own r alone, and `xi` to hold nothing that was read off the data.
    """

    xi: Callable[[np.ndarray], Any]
    bound: float
    name: ClassVar[str] = "custom"

    def __post_init__(self) -> None:
        if isinstance(self.bound, Real):
            object.__setattr__(self, "bound", float(self.bound))
        if isinstance(self.xi, np.vectorize):
            # Left alone it takes its type from the first result, so one pair could round all the others.
            object.__setattr__(self, "xi", np.vectorize(self.xi.pyfunc, otypes=[float]))

    def length(self, r: np.ndarray) -> np.ndarray:
        """The sign's length at each distance, as a share of `bound`: from 0 to 1, whatever `xi` returns."""
        try:
            xi = np.broadcast_to(np.asarray(self.xi(r), dtype=np.float64), r.shape)
        except Exception as error:
            # Only its type is passed on, as its message may quote a distance.
            way = "It must map an array of distances to one of lengths, as numpy.vectorize(f) does."
            raise OptionError(f"The sign's xi raised {type(error).__name__}. {way}") from None
        return np.where(np.isfinite(xi), np.clip(xi, 0.0, self.bound), 0.0) / self.bound


AnySign = Sign | CustomSign
