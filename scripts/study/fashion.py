"""The variance that 50 directions of Fashion-MNIST keep, from Debian's dataset-fashion-mnist."""

import gzip
from pathlib import Path

import numpy as np
from common import BUDGET, arguments, heading, leading, row

import dppca_spark as dp

FOLDER, HEADER_BYTES, PIXELS, K = Path("/usr/share/datasets/fashion-mnist"), 16, 784, 50


def main() -> None:
    given = arguments(__doc__, fits=3)
    files = (gzip.decompress(file.read_bytes())[HEADER_BYTES:] for file in sorted(FOLDER.glob("*images*.gz")))
    images = np.frombuffer(b"".join(files), np.uint8).reshape(-1, PIXELS)
    covariance = np.cov(images.T)

    def variance(directions: np.ndarray) -> float:
        return np.trace(directions.T @ covariance @ directions)

    heading("estimator", "variance kept")
    for estimator in ("classical", "robust"):
        kept = [
            variance(dp.fit(images, K, estimator=estimator, **BUDGET).directions) for _ in range(given.fits)
        ]
        row(estimator, f"{np.median(kept) / variance(leading(covariance, K)):.3f}")


if __name__ == "__main__":
    main()
