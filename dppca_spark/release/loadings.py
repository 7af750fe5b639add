"""Reading a release's matrix and directions: the covariance, intervals for the loadings, and a simpler rotation."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from numbers import Integral, Real
from statistics import NormalDist
from typing import Any

import numpy as np

from dppca_spark.errors import InputError, OptionError, warn
from dppca_spark.methods.directions import decompose, draws_for, score_variances
from dppca_spark.methods.moments import Moments
from dppca_spark.release.model import ReleaseData

_WIDE = 256  # From this many columns on, a fit does not scale them, so the noise can swamp the narrow ones.
_SWAMPING = 0.25  # With so much noise, the interval of a correlation spans most of what is possible.
_CLEAR = 4.5  # Noise passes this many deviations too rarely to matter, even between two equal eigenvalues.
_FEWEST_DRAWS = 16
_STARTS, _ROTATION_STEPS, _ROTATION_TOLERANCE = 4, 5000, 1e-10


def moments_of(release: ReleaseData, purpose: str) -> Moments:
    """The released means and covariance. If there are none, the error says that `purpose` needs them."""
    moments = release.to_moments()
    if moments is None or release.estimator == "robust":
        raise OptionError(
            f"{purpose} needs a covariance, and a {release.estimator or release.method} release has none. "
            'Fit with `estimator="classical"`.'
        )
    return moments


def draw_count(width: int) -> int:
    """An interval for one value needs more draws than an angle, which averages over many."""
    return max(draws_for(width), _FEWEST_DRAWS)


def redrawn(moments: Moments, seed: int = 0) -> Iterator[Moments]:
    """The bootstrap's draws, as many as an interval needs."""
    return moments.draws(draw_count(len(moments.columns)), seed)


def even_units(noise: np.ndarray) -> np.ndarray:
    """The deviations that would give every entry of a matrix of correlations with this noise a noise of 1."""
    return 1 / np.where(noise > 0, noise, noise.max(initial=0) or 1.0)


def valid_correlations(moments: Moments) -> np.ndarray:
    """The correlations as a positive semidefinite matrix, which noise and missing cells keep them from being.

    Each eigenvalue loses what the noise added to it. That is done in units that give every entry the same noise,
    so the entries that are least sure move most.
    """
    noise = moments.correlation_noise
    units = even_units(noise)
    values, vectors = decompose(moments.correlations * np.outer(units, units))
    vectors *= np.sqrt(score_variances(values, np.full(len(values), float(noise.any()))))
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1), units)[:, None]
    varies = moments.deviations > 0
    correlations = np.clip(vectors @ vectors.T, -1, 1) * np.outer(varies, varies)
    np.fill_diagonal(correlations, 1.0)
    return correlations


def covariance(release: ReleaseData) -> Any:
    moments = moments_of(release, "`covariance()`")
    with np.errstate(all="ignore"):
        matrix = valid_correlations(moments) * np.outer(moments.deviations, moments.deviations)
    if not np.isfinite(matrix).all():
        raise InputError("The variances are too large for a float. Use `correlation()` and `describe()`.")
    return _known_entries(release, moments, matrix)


def correlation(release: ReleaseData) -> Any:
    moments = moments_of(release, "`correlation()`")
    return _known_entries(release, moments, valid_correlations(moments))


def _known_entries(release: ReleaseData, moments: Moments, matrix: np.ndarray) -> Any:
    """A DataFrame with NaN for a column without cells, and in a wide table for what the noise swamps."""
    unknown = ~np.outer(moments.present > 0, moments.present > 0)
    if release.column_choice or len(matrix) >= _WIDE:
        noisy = np.outer(moments.correlation_noise, moments.correlation_noise) / math.sqrt(2) > _SWAMPING
        swamped = noisy & (np.abs(moments.matrix) < _CLEAR * np.outer(moments.noise, moments.noise))
        unknown |= swamped
        if swamped.any():
            warn(
                f"The noise swamps {swamped.sum():,} of the {swamped.size:,} entries. They are given as NaN."
            )
    return frame(np.where(unknown, np.nan, matrix), release.columns, release.columns)


def loading_intervals(release: ReleaseData, level: float = 0.9) -> tuple[Any, Any]:
    low, high = interval_arrays(release, level)
    return _as_loadings(release, low), _as_loadings(release, high)


def interval_arrays(release: ReleaseData, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
    """The ends between which each loading's true value lies, as often as `level` says.

    A change of the matrix tilts a direction towards each other eigenvector, by the change between them over their gap.
    """
    width, directions = standard_errors_for(level), release.directions
    if release.privacy is None:
        return directions.copy(), directions.copy()
    matrices = _redrawn_matrices(release)
    matrix = next(matrices)
    values, vectors = decompose(matrix)
    gaps = values[: release.k] - values[:, None]
    gaps = np.where(np.abs(gaps) > 1e-12, gaps, 1e-12)
    np.fill_diagonal(gaps, np.inf)
    tilts = np.array([vectors @ (vectors.T @ ((drawn - matrix) @ directions) / gaps) for drawn in matrices])
    # A tilt is taken to be as likely as its opposite.
    tilted = directions + np.concatenate([tilts, -tilts])
    tilted /= np.linalg.norm(tilted, axis=1, keepdims=True)
    middle, half = tilted.mean(axis=0), width * tilted.std(axis=0)
    return np.clip(middle - half, -1, directions), np.clip(middle + half, directions, 1)


def _redrawn_matrices(release: ReleaseData) -> Iterator[np.ndarray]:
    """The matrix behind the directions, at a size of about 1, and then what it may be without its errors."""
    if release.estimator == "classical":
        moments = moments_of(release, "An interval")
        spreads = scaled_deviations(release, moments)
        for one in itertools.chain([moments], redrawn(moments)):
            drift = np.divide(one.spreads, moments.spreads, out=np.ones(len(spreads)), where=spreads > 0)
            drawn = spreads * np.where(release.scale == moments.deviations, 1.0, drift)
            yield one.correlations * np.outer(drawn, drawn)
        return
    size, random = np.abs(release.matrix).max() or 1.0, np.random.default_rng(0)
    used = np.ones(len(release.columns)) if release.scale is None else release.scale > 0
    yield release.matrix / size
    for _ in range(draw_count(len(used))):
        noise = random.normal(0, (release.sigma or 0) / 2, release.matrix.shape)
        factors = random.normal(used, _scale_errors(release) * used)
        yield (release.matrix + noise + noise.T) * np.outer(factors, factors) / size


def scaled_deviations(release: ReleaseData, moments: Moments) -> np.ndarray:
    """The columns' deviations as the release's PCA saw them, relative to the largest."""
    scale = 1.0 if release.scale is None else np.where(release.scale > 0, release.scale, np.inf)
    deviations = moments.deviations / scale
    return deviations / (deviations.max() or 1.0)


def reliable_k(release: ReleaseData) -> int:
    """The most leading directions, up to k, whose span a clear gap parts from the rest.

    An eigenvalue's error has three parts: the matrix's noise, the scales' noise, and the luck of the rows.
    """
    values = release.eigenvalues / (np.abs(release.eigenvalues).max() or 1.0)
    noise = 0.0 if release.noise is None else release.noise / (np.abs(release.eigenvalues).max() or 1.0)
    people = release.moments["people"] if release.moments else release.n
    from_scales = 2 * np.sqrt(_scale_errors(release) ** 2 @ release.directions**4).max()
    errors = np.hypot(noise, math.hypot(from_scales, math.sqrt(2 / max(people, 2))) * values)
    gaps = values - np.maximum(np.r_[values[1:], 0.0], 0.0)
    for last in reversed(range(release.k)):
        # The largest eigenvalue of the errors alone, as this direction meets them: Wigner's edge, if they are even.
        edge = math.sqrt(2 * errors[last] * np.minimum(errors, errors[last:].max()).sum())
        if gaps[last] > max(edge, _CLEAR * math.sqrt(np.mean(errors[last : last + 2] ** 2)), 1e-12):
            return last + 1
    return 0


def _scale_errors(release: ReleaseData) -> np.ndarray:
    """The relative errors of scales that were measured apart from the matrix."""
    errors = None if release.estimator == "classical" else release.diagnostics["scale_errors"]
    return np.array(errors or np.zeros(len(release.columns)))


def varimax(release: ReleaseData) -> Any:
    """The directions, turned within their span so that each has a few large loadings (Kaiser 1958).

    They are ordered by variance, and each one's largest loading is positive. The search has several starts, as
    groups of columns that are equally strong put the principal directions on a point where it cannot move.
    """
    k, directions, random = release.k, release.directions, np.random.default_rng(0)
    starts = [np.eye(k), *(np.linalg.qr(random.normal(size=(k, k)))[0] for _ in range(_STARTS - 1))]
    ends = [_climbed(directions, start) for start in starts]
    rotation = max(ends, key=lambda end: round(((directions @ end) ** 4).sum(), 9))
    rotated = (directions @ rotation)[:, np.argsort(-release.eigenvalues[:k] @ rotation**2, kind="stable")]
    return _as_loadings(release, rotated * np.sign(rotated[np.abs(rotated).argmax(axis=0), np.arange(k)]))


def _climbed(directions: np.ndarray, rotation: np.ndarray) -> np.ndarray:
    """The criterion, a sum of fourth powers, is convex. So the rotation nearest to its gradient is never worse."""
    for _ in range(_ROTATION_STEPS):
        left, _, right = np.linalg.svd(directions.T @ (directions @ rotation) ** 3)
        previous, rotation = rotation, left @ right
        if np.abs(rotation - previous).max() < _ROTATION_TOLERANCE:
            break
    return rotation


def standard_errors_for(level: float) -> float:
    """The half-width, in standard errors, of an interval that holds this share of a Gaussian."""
    if not isinstance(level, Real) or not 0 < level < 1:
        raise OptionError(f"`level` must lie between 0 and 1, as 0.9 does, and is {level!r}.")
    return -NormalDist().inv_cdf((1 - level) / 2)


def whole_number(name: str, value: Any, least: int = 0, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        limit = "up" if most == math.inf else f"to {most}"
        raise OptionError(f"`{name}` must be a whole number from {least} {limit}, not {value!r}.")
    return int(value)


def frame(values: Any, index: Sequence[str], columns: Sequence[str]) -> Any:
    import pandas as pd

    return pd.DataFrame(values, list(index), list(columns))


def _as_loadings(release: ReleaseData, values: np.ndarray) -> Any:
    return frame(values, release.columns, [f"pc{number + 1}" for number in range(release.k)])
