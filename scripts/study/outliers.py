"""The three estimators beside the clipped covariance, on heavy tails and far clusters: median angles from the truth.

The rows have scatter 9 and 4 along two directions and 1 along the rest. Far rows lie 25 out along a third. The
clipped covariance (Dwork and others 2014) is told the true center, and the median or the largest distance from it.
"""

from __future__ import annotations

from functools import partial

import numpy as np
from common import BUDGET, angle, arguments, heading, leading, row

import dppca_spark as dp
from dppca_spark.core.promise import Budget

ROWS, WIDTH = 2000, 20
AXES = np.linalg.qr(np.random.default_rng(WIDTH).normal(size=(WIDTH, WIDTH)))[0]
TABLES = {
    "Gaussian": (0, 0),
    "t3": (3, 0),
    "t1": (1, 0),
    "5% far": (0, 100),
    "10% far": (0, 200),
    "20% far": (0, 400),
}


def table(random: np.random.Generator, freedom: int, far: int) -> np.ndarray:
    rows = random.normal(size=(ROWS, WIDTH)) * np.r_[3.0, 2.0, np.ones(WIDTH - 2)]
    if freedom:
        rows /= np.sqrt(random.chisquare(freedom, (ROWS, 1)) / freedom)
    rows[:far] = random.normal(size=(far, WIDTH)) + 25 * np.eye(WIDTH)[2]
    return rows @ AXES.T


def private(rows: np.ndarray, offset: float = 0.0, **options: str) -> np.ndarray:
    return dp.fit(rows + offset * np.cos(np.arange(WIDTH)), **BUDGET, **options).directions


def clipped(rows: np.ndarray, quantile: float, sensitivity: float) -> np.ndarray:
    lengths = np.linalg.norm(rows, axis=1)
    rows = rows / np.maximum(lengths, np.quantile(lengths, quantile))[:, None]
    noise = np.random.default_rng().normal(0, sensitivity / Budget(**BUDGET).mu, (WIDTH, WIDTH))
    return leading(rows.T @ rows + (noise + noise.T) / 2, 2)


def main() -> None:
    given = arguments(__doc__, fits=31)
    for neighbors, sensitivity in (("add-remove", 1.0), ("replace", 2**0.5)):
        fit = partial(private, neighbors=neighbors)
        methods = {
            "robust": partial(fit, estimator="robust"),
            "robust, moved by 1e9": partial(fit, estimator="robust", offset=1e9),
            "g-DPPCA": partial(fit, estimator="kendall"),
            "g-DPPCA, directions alone": partial(fit, estimator="kendall", on_invalid="error"),
            "g-DPPCA, the paper's noise": partial(fit, calibration="paper"),
            "classical": fit,
            "clipped, told the median distance": partial(clipped, quantile=0.5, sensitivity=sensitivity),
            "clipped, told the largest": partial(clipped, quantile=1.0, sensitivity=sensitivity),
        }
        heading(neighbors, *TABLES)
        for name, method in methods.items():
            random = np.random.default_rng(0)
            angles = [
                [angle(method(table(random, *kind)), AXES[:, :2]) for _ in range(given.fits)]
                for kind in TABLES.values()
            ]
            row(name, *(f"{median:.1f}°" for median in np.median(angles, axis=1)))


if __name__ == "__main__":
    main()
