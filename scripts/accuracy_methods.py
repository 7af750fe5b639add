"""The accuracy study's methods, all private against replacing one row."""

from __future__ import annotations

import json
import math
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import dppca_spark as dp
from dppca_spark.privacy.budget import Budget

DELTA = 1e-5
RIVALS = ("clipped covariance", "diffprivlib", "OpenDP")
# Quantiles of the rows' distances from the true centre. No method is charged for knowing them.
RADII = {"true bound": 1.0, "median radius": 0.5}
OURS = ("no noise", "default", "paper", "winsor")
METHODS = (*OURS, *(f"{rival}, {radius}" for radius in RADII for rival in RIVALS))


class Peers:
    """The worker in the peers' environment. It runs only while this process waits for it."""

    def __init__(self, python: str, seconds: float) -> None:
        worker = Path(__file__).with_name("accuracy_peers.py")
        self._worker = subprocess.Popen(
            [python, str(worker)], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.seconds, self.cpu = seconds, 0.0

    def ask(self, **request: Any) -> Any:
        assert self._worker.stdin and self._worker.stdout
        print(json.dumps(request), file=self._worker.stdin, flush=True)
        line = self._worker.stdout.readline()
        if not line:
            raise SystemExit("The peers' worker stopped. Its error is above.")
        reply = json.loads(line)
        self.cpu = reply["cpu"]
        return reply["answer"]

    def fits(self, samples: np.ndarray, **request: Any) -> list[np.ndarray]:
        with tempfile.TemporaryDirectory() as folder:
            np.save(path := f"{folder}/samples.npy", samples)
            found = self.ask(task="fits", samples=path, seconds=self.seconds, **request)
        return [np.array(directions) for directions in found]

    def close(self) -> None:
        self._worker.terminate()
        self._worker.communicate()


def radius_of(rows: np.ndarray, name: str) -> float:
    return float(np.quantile(np.linalg.norm(rows, axis=1), RADII[name]))


def ours(method: str, rows: np.ndarray, k: int, epsilon: float) -> np.ndarray:
    if method == "no noise":
        return dp.fit(rows, k, method="kendall").directions
    options: dict[str, Any] = {"calibration": "paper"} if method == "paper" else {}
    if method == "winsor":
        options = {"sign": "winsor", "radius": radius_of(rows, "median radius")}
    return dp.fit(rows, k, epsilon=epsilon, delta=DELTA, **options).directions


def clipped_covariance(rows: np.ndarray, k: int, epsilon: float, radius: float) -> np.ndarray:
    """Analytically calibrated Gaussian noise. A replaced row moves the sum by up to sqrt(2) radius^2."""
    clipped = rows * (radius / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), radius))
    sigma = math.sqrt(2) * radius**2 / Budget(epsilon, DELTA).mu
    noise = np.random.default_rng().normal(0, sigma, (rows.shape[1],) * 2)
    return np.linalg.eigh(clipped.T @ clipped + (noise + noise.T) / 2)[1][:, ::-1][:, :k]


def estimates(method: str, samples: np.ndarray, k: int, epsilon: float, peers: Peers) -> list[np.ndarray]:
    """Directions for each sample. A peer that runs out of time gives fewer."""
    if method in OURS:
        return [ours(method, rows, k, epsilon) for rows in samples]
    rival, radius = method.split(", ")
    radii = [radius_of(rows, radius) for rows in samples]
    if rival == "clipped covariance":
        return [clipped_covariance(rows, k, epsilon, one) for rows, one in zip(samples, radii, strict=True)]
    return peers.fits(samples, peer=rival, k=k, epsilon=epsilon, radii=radii)
