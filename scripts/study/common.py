"""What the studies share: their arguments, the budget, and how a result is judged."""

from __future__ import annotations

import argparse
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np

import dppca_spark as dp

BUDGET: dict[str, Any] = {"epsilon": 1.0, "delta": 1e-6}


def arguments(description: str | None, fits: int, **more: dict[str, Any]) -> argparse.Namespace:
    """Parse the command line. `more` has the settings of a study's own arguments, by name."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--fits", type=int, default=fits, help="how many fits each figure rests on")
    parser.add_argument("--seed", type=int, help="use numpy's noise with this seed: faster, and repeatable")
    for name, settings in more.items():
        parser.add_argument(name, **settings)
    given = parser.parse_args()
    warnings.simplefilter("ignore", dp.DPPCAWarning)
    if given.seed is not None:
        sys.path.append(str(Path(__file__).parents[2] / "tests"))
        import seeding

        seeding.seed(given.seed)
    return given


def row(*cells: Any) -> None:
    """Print a line of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(*cells: str) -> None:
    print()
    row(*cells)
    print("|---" * len(cells) + "|")


def leading(matrix: Any, k: int) -> np.ndarray:
    """A symmetric matrix's first k eigenvectors."""
    return np.linalg.eigh(matrix)[1][:, ::-1][:, :k]


def angle(found: np.ndarray, truth: np.ndarray) -> float:
    """The largest angle between two spans, in degrees."""
    return float(np.degrees(np.arcsin(min(np.linalg.norm(found - truth @ (truth.T @ found), 2), 1.0))))
