"""Reading a release's matrix and directions: the covariance, intervals for the loadings, and a simpler rotation."""

import math
from collections.abc import Iterator, Sequence
from numbers import Real
from statistics import NormalDist
from typing import Any

import numpy as np

from dppca_spark.errors import InputError, OptionError, warn
from dppca_spark.methods import kendall
from dppca_spark.methods.directions import decompose, draws_for, score_variances
from dppca_spark.methods.moments import Moments
from dppca_spark.methods.schedule import WIDE
from dppca_spark.release import score
from dppca_spark.release.model import ReleaseData

ROUNDING = 1e-10  # In an exact matrix of correlations, a smaller eigenvalue is 0 but for rounding.
_SWAMPING = 0.25  # With so much noise, the interval of a correlation spans most of what is possible.
_CLEAR = 4.5  # Noise passes this many deviations too rarely to matter.
_CHANCE_SIGMAS = 3  # Chance passes a typical tilt by so many deviations about once in 100, at most.
_RELIABLE_DEGREES = 30  # Between two equal eigenvalues, the gap that the errors open gives a larger angle.
_FEWEST_DRAWS = 16
_STARTS, _ROTATION_STEPS, _ROTATION_TOLERANCE = 4, 5000, 1e-10


def moments_of(release: ReleaseData, purpose: str) -> Moments:
    """The released means and covariance. If there are none, the error says that `purpose` needs them."""
    if (moments := release.to_moments()) is None:
        cause = f"{purpose} needs a covariance, and a {release.estimator or release.method} release has none."
        raise OptionError(f'{cause} Fit with `estimator="classical"`.')
    return moments


def draw_count(width: int) -> int:
    """An interval for one value needs more draws than an angle, which averages over many."""
    return max(draws_for(width), _FEWEST_DRAWS)


def redrawn(moments: Moments, seed: int = 0) -> Iterator[Moments]:
    """The bootstrap's draws, as many as an interval needs."""
    return moments.draws(draw_count(len(moments.columns)), seed)


def _even_units(noise: np.ndarray) -> np.ndarray:
    """The deviations that would give every entry of a matrix of correlations with this noise a noise of 1."""
    return 1 / np.where(noise > 0, noise, noise.max(initial=0) or 1.0)


def stable_inverse(correlations: Any, noise: Any, units: Any = None, k: int | None = None) -> tuple[Any, Any]:
    """An inverse that never magnifies the noise, and the combinations that vary less than the noise can show.

    With `k`, it is the inverse on the k leading principal directions of columns with the deviations `units`.
    """
    units = _even_units(noise) if units is None else units
    values, vectors = np.linalg.eigh(correlations * np.outer(units, units))
    values, vectors = np.maximum(values[::-1][:k], 0.0), vectors[:, ::-1][:, :k] * units[:, None]
    # Noise alone gives eigenvalues up to about this size. Below it, the weight falls back from 1 / value to 0.
    floors = np.maximum(math.sqrt(len(units)) * noise**2 @ vectors**2, ROUNDING * values.max(initial=0))
    hidden = (vectors / np.sqrt(floors))[:, values <= floors]
    return (vectors * (values / np.maximum(values, floors) ** 2)) @ vectors.T, hidden


def valid_correlations(moments: Moments) -> np.ndarray:
    """The correlations as a positive semidefinite matrix, which noise and missing cells keep them from being.

    Each eigenvalue loses what the noise added to it. That is done in units that give every entry the same noise,
    so the entries that are least sure move most.
    """
    noise = moments.correlation_noise
    units = _even_units(noise)
    values, vectors = decompose(moments.correlations * np.outer(units, units))
    vectors *= np.sqrt(score_variances(values, np.full(len(values), float(noise.any()))))
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1), units)[:, None]
    varies = moments.deviations > 0
    correlations = np.clip(vectors @ vectors.T, -1, 1) * np.outer(varies, varies)
    np.fill_diagonal(correlations, 1.0)
    return correlations


def covariance(release: ReleaseData, standardized: bool) -> Any:
    """A DataFrame with NaN for two columns that were never seen together, and for what noise swamps in a wide table."""
    moments = moments_of(release, "`correlation()`" if standardized else "`covariance()`")
    units = np.ones(len(release.columns)) if standardized else moments.deviations
    with np.errstate(all="ignore"):
        matrix = valid_correlations(moments) * np.outer(units, units)
    if not np.isfinite(matrix).all():
        raise InputError("The variances are too large for a float. Use `correlation()` and `describe()`.")
    unknown = ~np.outer(moments.present > 0, moments.present > 0)
    unknown.put(release.diagnostics.get("unshared_pairs", []), True)
    if release.column_choice or len(matrix) >= WIDE:  # Such columns are not scaled, so the narrow ones drown.
        noisy = np.outer(moments.correlation_noise, moments.correlation_noise) / math.sqrt(2) > _SWAMPING
        swamped = noisy & (np.abs(moments.matrix) < _CLEAR * np.outer(moments.noise, moments.noise))
        unknown |= swamped
        if swamped.any():
            warn(f"The noise swamps {swamped.sum():,} of the {swamped.size:,} entries, so they are NaN.")
    return frame(np.where(unknown, np.nan, matrix), release.columns, release.columns)


def intervals(release: ReleaseData, level: float) -> tuple[np.ndarray, np.ndarray]:
    """The ends between which each loading's true value lies, as often as `level` says.

    A change of the matrix tilts a direction towards each other eigenvector, by the change between them over their gap.
    """
    width, directions = standard_errors_for(level), release.directions
    if release.privacy is None:
        return directions, directions
    matrix, matrices = _redrawn_matrices(release)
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


def _redrawn_matrices(release: ReleaseData) -> tuple[np.ndarray, Iterator[np.ndarray]]:
    """The matrix behind the directions, at a size of about 1, and what it may be without its errors."""
    if (moments := release.to_moments()) is None:
        signs, size = kendall.Signs.stored(release), np.abs(release.matrix).max() or 1.0
        drawn = kendall.draws(signs.matrix, signs.noise, signs.scale_errors)
        return signs.matrix / size, (one / size for one in drawn)
    spreads, standardized = scaled_deviations(release, moments), release.scale == moments.deviations

    def matrix(one: Moments) -> np.ndarray:
        drift = np.divide(one.spreads, moments.spreads, out=np.ones(len(spreads)), where=spreads > 0)
        drawn = spreads * np.where(standardized, 1.0, drift)
        return one.correlations * np.outer(drawn, drawn)

    return matrix(moments), map(matrix, redrawn(moments))


def scaled_deviations(release: ReleaseData, moments: Moments) -> np.ndarray:
    """The columns' deviations as the release's PCA saw them, relative to the largest."""
    deviations = moments.deviations * score.factors(release)
    return deviations / (deviations.max() or 1.0)


def chance_degrees(release: ReleaseData, k: int) -> float:
    """The angle by which the span of the first k directions is rarely off from the population's.

    To first order, an error between two eigenvectors tilts one towards the other by that error over their gap. It has
    three parts: the matrix's noise, the luck of the rows, and the noise of scales that were measured apart from the
    matrix. A last eigenvalue of 0 gives even all the directions together something to stand out from.
    """
    size = np.abs(release.eigenvalues).max() or 1.0
    values = np.append(np.maximum(release.eigenvalues / size, 0), 0.0)
    noise = np.zeros(len(values)) if release.noise is None else np.pad(release.noise / size, (0, 1), "edge")
    people = max(release.moments["people"] if release.moments else release.n, 2)
    top, rest = values[:k], values[k:, None]
    squares = noise[:k] * noise[k:, None] / 2 + top * rest / people + ROUNDING**2
    if (scale_errors := release.diagnostics["scale_errors"]) and not release.moments:
        squares += (np.square(scale_errors) @ release.directions**4).max() * (top + rest) ** 2 / 2
    tilts = np.sqrt(squares) / np.maximum(top - rest, 1e-100)
    return math.degrees(math.atan(np.linalg.norm(tilts) + _CHANCE_SIGMAS * tilts.max()))


def reliable_k(release: ReleaseData) -> int:
    """The most leading directions, up to k, whose span a clear gap parts from the rest."""
    return next((k for k in range(release.k, 0, -1) if chance_degrees(release, k) < _RELIABLE_DEGREES), 0)


def varimax(release: ReleaseData) -> np.ndarray:
    """The directions, turned within their span so that each has a few large loadings (Kaiser 1958).

    They are ordered by variance, and each one's largest loading is positive. The search has several starts, as
    groups of columns that are equally strong put the principal directions on a point where it cannot move.
    """
    k, directions, random = release.k, release.directions, np.random.default_rng(0)
    starts = [np.eye(k), *(np.linalg.qr(random.normal(size=(k, k)))[0] for _ in range(_STARTS - 1))]
    ends = [_climbed(directions, start) for start in starts]
    rotation = max(ends, key=lambda end: round(((directions @ end) ** 4).sum(), 9))
    rotated = (directions @ rotation)[:, np.argsort(-release.eigenvalues[:k] @ rotation**2, kind="stable")]
    return rotated * np.sign(rotated[np.abs(rotated).argmax(axis=0), np.arange(k)])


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


def frame(values: Any, index: Sequence[str], columns: Sequence[str]) -> Any:
    import pandas as pd

    return pd.DataFrame(values, list(index), list(columns), copy=True)
