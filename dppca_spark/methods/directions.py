"""Principal directions of a released matrix, with their errors. All of it is free post-processing."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import compress

import numpy as np

from dppca_spark.errors import Finding, quoted
from dppca_spark.methods.estimate import Estimate
from dppca_spark.methods.moments import Moments

Array = np.ndarray

LEVEL = 0.9
"""A stated error holds in this share of the draws. On real tables it holds about three times in four."""
_MOST_DRAWS, _FEWEST_DRAWS, _COLUMNS_DRAWN = 200, 6, 10_000
_MOST_REDONE = 128
"""Up to this width each draw is decomposed anew. Beyond it, the directions' tilts are taken to first order."""
_WIDEST_UNIT = 1e150
"""The square of a larger deviation, or of one below its inverse, would leave the range of floats."""
_WIDENING = (5.0, 10.0), (1.0, 1.8)
"""Between these angles, a factor on the draws' errors grows from 1 to 1.8. Real tables need that much."""
_TIED_SIGMAS, _TIED_SHARE = 4, 0.015
"""Eigenvalues are tied if their gap is within so many deviations of its noise, and this share of their size."""
_FAR_CELLS = "A few far cells may hold most of the variance of {}, so a direction may be missing. "
_FAR_CELLS += "List any codes in `missing_values`, take logarithms, or pass `standardize=True`."


def decompose(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues, descending, and their vectors. Each vector's largest loading is positive."""
    values, vectors = np.linalg.eigh(matrix)
    vectors *= np.sign(vectors[np.abs(vectors).argmax(axis=0), np.arange(len(values))])
    return values[::-1].copy(), vectors[:, ::-1]


def how_many(k: int | float, shares: np.ndarray) -> int:
    """k itself, or for a share the fewest directions that explain it."""
    return min(int(k) if k >= 1 else int(np.searchsorted(np.cumsum(shares), k)) + 1, len(shares))


def draws_for(width: int) -> int:
    """How many draws a bootstrap takes. A wide matrix gets few, as they take long, so its errors are rougher."""
    return int(np.clip(_COLUMNS_DRAWN // width, _FEWEST_DRAWS, _MOST_DRAWS))


def angle_errors(values: Array, vectors: Array, k: int, drawn: Iterable[Array]) -> tuple[Array, Array]:
    """The degrees that nine in ten of the `drawn` matrices stay within, from the one with this decomposition.

    Returns them for each of the first k directions, and for the span of the first 1, 2, ... k directions.
    """
    turns, spans = [], []
    for matrix in drawn:
        if len(values) <= _MOST_REDONE:
            overlaps = vectors.T @ np.linalg.eigh(matrix)[1][:, ::-1][:, :k]
        else:
            gaps = values[:k] - values[:, None]
            overlaps = vectors.T @ (matrix @ vectors[:, :k]) / np.where(gaps == 0, 1e-100, gaps)
            np.fill_diagonal(overlaps, 1.0)
            overlaps /= np.linalg.norm(overlaps, axis=0)
        del matrix  # At 4,096 columns it has 134 MB.
        squares = overlaps**2
        turns.append(1 - np.diag(squares))
        # What the first j directions have outside the true span, summed: at least the largest angle's squared sine.
        spans.append(np.arange(1, k + 1) - np.diag(squares[:k].cumsum(axis=0).cumsum(axis=1)))
    degrees = np.degrees(np.arcsin(np.sqrt(np.clip(np.quantile([turns, spans], LEVEL, axis=1), 0, 1))))
    # The draws start from gaps that the errors have widened already. That hardly matters while the angles are small.
    degrees = np.minimum(degrees * np.interp(degrees, *_WIDENING), 90.0)
    return degrees[0], degrees[1]


def score_variances(values: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """The rows' variance along each eigenvector, from the eigenvalues and the deviation of the noise on each.

    The noise that raised an eigenvalue also chose its direction. By Stein's lemma it did so, on average, by the sum
    over the others j of noise_i * noise_j / (value_i - value_j). Small gaps are smoothed over, at two widths whose
    biases cancel. The trace is unbiased, and is kept.
    """
    variances = values.copy()
    for place in np.flatnonzero(noise):
        gaps, products = values[place] - values, noise[place] * noise
        narrow, wide = (products * gaps / (gaps**2 + width * products + 1e-300) for width in (1, 4))
        variances[place] -= (2 * narrow - wide).sum()
    variances = np.maximum(-np.sort(-variances), 0.0)
    return variances * (values.sum() / variances.sum() if values.sum() > 0 else 1.0)


def principal(moments: Moments, k: float, standardize: bool = False, scale: Array | None = None) -> Estimate:
    """The PCA of these moments, with k directions, or with enough for that share of the variance.

    `scale` has a public divisor for each column, or NaN. The others are divided by their deviations, if
    `standardize`. Errors are stated unless the moments are exact.
    """
    given = np.full(len(moments.columns), np.nan) if scale is None else np.asarray(scale, dtype=float)
    own = ~(given > 0) & standardize
    divisors = np.where(given > 0, given, 1.0)

    def spreads(some: Moments) -> np.ndarray:
        return np.where(own, some.deviations > 0, some.deviations / divisors)

    size = float(spreads(moments).max()) or 1.0  # The decomposition works on a matrix of size 1.

    def scaled(some: Moments) -> np.ndarray:
        factors = spreads(some) / size
        correlations = replace(some).correlations  # Of a copy, so that `some` does not keep them in memory.
        return np.einsum("ij,i,j->ij", correlations, factors, factors)

    matrix = scaled(moments)
    values, vectors = decompose(matrix)
    noise = (moments.correlation_noise * spreads(moments) / size) ** 2 @ vectors**2
    variances = score_variances(values, noise)
    shares = variances / variances.sum() if variances.any() else np.full(len(values), 1 / len(values))
    k, square = how_many(k, shares), float(np.clip(size, 1 / _WIDEST_UNIT, _WIDEST_UNIT)) ** 2
    errors, findings, diagnostics = None, [], {"measured_shares": len(values)}
    if moments.noise.any():
        errors, spans = angle_errors(values, vectors, k, map(scaled, moments.draws(draws_for(len(values)))))
        diagnostics |= {"noise": (noise * square).tolist(), "span_errors": spans.tolist()}
        # A tail that the frame showed and the matrix did not was only noise. Where the frame saw nothing, the
        # cells may be of any size.
        seen = moments.spreads**2
        cut = (moments.clipped > 1.2 * seen) & (seen > 0.7 * moments.rough) & ~own
        cut &= (moments.rough == 0) | (np.diag(matrix) > values[k - 1] / 10)
        findings += [*about_gap(values, noise, k), *about_columns("rare_variance", _FAR_CELLS, moments, cut)]
    if not 1 / _WIDEST_UNIT <= size <= _WIDEST_UNIT:
        text = "The variances lie beyond the range of floats, so they are right only up to a common factor."
        findings.append(Finding("beyond_floats", text + " Pass `standardize=True`, or a public `scale`."))
    matrix *= square
    estimator = "classical" if moments.noise.any() else None
    return replace(
        Estimate(estimator, moments.columns, matrix, values * square, vectors[:, :k].copy()),
        variance_shares=shares,
        angle_errors=errors,
        center=moments.means,
        scale=np.where(own, moments.deviations, divisors) if own.any() or (divisors != 1).any() else None,
        scree=np.maximum(variances, noise)[:k] * square,
        moments=moments,
        diagnostics=diagnostics,
        findings=tuple(findings),
    )


def about_gap(values: np.ndarray, noise: np.ndarray, k: int) -> list[Finding]:
    """A warning if k cuts between directions that are equally strong. Where they are only close, the errors say so."""
    if k == len(values) or not noise[k]:
        return []
    gap, blur = values[k - 1] - values[k], _TIED_SIGMAS * np.sqrt(noise[k - 1] * noise[k])
    flat = values[k - 1] - values[noise > 0][-1] < blur * np.sqrt(len(values) - k + 1) / 2
    if gap > blur or not (flat or gap < _TIED_SHARE * values[k - 1]):
        return []
    text = f"pc{k} is about as strong as pc{k + 1}, so they may be mixed. `release.with_k` gives another k for free."
    return [Finding("small_gap", text)]


def about_columns(code: str, text: str, moments: Moments, marked: np.ndarray) -> tuple[Finding, ...]:
    """A warning that names the marked columns, if there are any."""
    names = tuple(compress(moments.columns, marked))
    return (Finding(code, text.format(quoted(names, 10)), names),) if names else ()
