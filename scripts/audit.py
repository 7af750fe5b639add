"""An empirical privacy audit: run the real fit on two neighbouring tables, and try to tell them apart.

The best threshold test gives a lower confidence bound on epsilon. It must stay below the claim for the
product, and rise above it for three variants that are broken on purpose. Exits with 1 otherwise.
"""

from __future__ import annotations

import argparse
import contextlib
import secrets
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import numpy as np
from scipy import stats

import dppca_spark as dp
from dppca_spark.kernel import passes
from dppca_spark.privacy import noise

CONFIDENCE = 0.999
Tables = tuple[np.ndarray, np.ndarray]


def lower_bounds(first: np.ndarray, second: np.ndarray, delta: float) -> tuple[float, float]:
    """Bounds on epsilon and on mu, from a statistic that tends to be larger on the second table.

    The Clopper-Pearson limits hold at all thresholds together, so the best may be picked afterwards.
    """
    runs, thresholds = len(first), np.concatenate([first, second])
    alpha = (1 - CONFIDENCE) / (2 * runs)
    false, true = (runs - np.searchsorted(np.sort(seen), thresholds) for seen in (first, second))
    false_high = np.nan_to_num(stats.beta.isf(alpha, false + 1, runs - false), nan=1.0)
    true_low = np.nan_to_num(stats.beta.ppf(alpha, true, runs - true + 1), nan=0.0)
    with np.errstate(all="ignore"):
        ratios = np.r_[(true_low - delta) / false_high, (1 - false_high - delta) / (1 - true_low), 1.0]
        mus = np.r_[stats.norm.ppf(true_low) - stats.norm.ppf(false_high), 0.0]
    return float(np.log(np.nanmax(ratios))), float(np.nanmax(mus))


def neighbours(base: np.ndarray, one: Any, other: Any) -> Tables:
    return np.vstack([base, one]), np.vstack([base, other])


def matrix_statistics(
    tables: Tables, runs: int, budget: dict[str, float], fit: Callable[..., Any], **options: Any
) -> Tables:
    """From the releases alone: the matrix along the direction in which the two exact matrices differ."""
    first, second = (fit(table, method="kendall", **options).matrix for table in tables)
    direction = (second - first) / np.abs(second - first).max()
    a, b = (
        [(fit(table, **budget, **options).matrix * direction).sum() for _ in range(runs)] for table in tables
    )
    return np.array(a), np.array(b)


def likelihood_ratios(tables: Tables, side: int, options: dict[str, Any]) -> dict[str, tuple[float, float]]:
    """For each step of one real fit: its log likelihood ratio, and the sums' distance over the sensitivity.

    This adversary sees every noised sum, and the dealing. It replays the fit on the other table with both held
    fixed, which also shows whether anything reached the release without passing the mechanism.
    """
    real, generator, seed = noise.Mechanism.release, np.random.default_rng, secrets.randbits(64)
    noised: dict[str, noise.Noised] = {}
    exact: list[dict[str, np.ndarray]] = [{}, {}]

    def fit_on(which: int) -> dp.Release:
        def tapped(mechanism: noise.Mechanism, name: str, sums: np.ndarray) -> noise.Noised:
            exact[which][name] = np.array(sums)
            if which == side:
                noised[name] = real(mechanism, name, sums)
            return noised[name]

        with (
            patch.object(noise.Mechanism, "release", tapped),
            patch("numpy.random.default_rng", lambda: generator(seed)),
        ):
            return dp.fit(tables[which], **options)

    release = fit_on(side)
    if fit_on(1 - side).to_json() != release.to_json():
        sys.exit("FAILED: the release depends on the table other than through the noised sums.")
    found = {}
    for step in release.privacy["steps"]:
        a, b = (sums[step["name"]] for sums in exact)
        differ = np.nonzero(a != b)
        ratio = (noised[step["name"]][differ] - (a + b)[differ] / 2) @ (b - a)[differ] / step["sigma"] ** 2
        found[step["name"]] = ratio, np.linalg.norm(b - a) / step["sensitivity"]
    return found


@contextlib.contextmanager
def quarter_noise() -> Iterator[Callable[..., Any]]:
    real = noise.make_gaussian
    with patch.object(noise, "make_gaussian", lambda domain, metric, sigma: real(domain, metric, sigma / 4)):
        yield dp.fit


@contextlib.contextmanager
def exact_standardization() -> Iterator[Callable[..., Any]]:
    yield lambda table, **options: dp.fit(table, scale=table.std(axis=0), **options)


@contextlib.contextmanager
def unguarded_kernel() -> Iterator[Callable[..., Any]]:
    def identity_alone(rows: np.ndarray, _: object) -> np.ndarray:
        y = rows - rows.mean(axis=0)
        lengths = (y * y).sum(axis=1)
        squares = lengths[:, None] + lengths - 2 * y @ y.T
        weights = np.divide(1, squares, out=np.zeros_like(squares), where=squares > 0)
        np.fill_diagonal(weights, 0)
        return (y.T * weights.sum(axis=1)) @ y - y.T @ weights @ y

    with patch.object(passes, "sum_within", identity_alone):
        yield dp.fit


def audit_matrix(runs: int, budget: dict[str, float], mu: float) -> Iterator[bool]:
    zeros, cloud = np.zeros((99, 2)), np.random.default_rng(0).normal(size=(99, 2))
    worst, outlier = neighbours(zeros, [1, 0], [0, 1]), neighbours(cloud, [30, 0], [0, 1e12])
    product = contextlib.nullcontext(dp.fit)
    cases: list[tuple[str, Any, Tables, dict[str, Any]]] = [
        ("all pairs", product, worst, {}),
        ("groups", product, worst, {"pairs": "groups", "group_size": 8}),
        ("a skipped row", product, neighbours(zeros, [np.nan, 0], [0, 1]), {"on_invalid": "skip"}),
        ("an outlier at 1e12", product, outlier, {}),
        ("an outlier at 1e300", product, neighbours(cloud, [1e3, 0], [0, 1e300]), {}),
        ("BROKEN: a quarter of the noise", quarter_noise(), worst, {}),
        ("BROKEN: exact standardization", exact_standardization(), neighbours(cloud, [1e3, 0], [0, 1e3]), {}),
        ("BROKEN: kernel without guards", unguarded_kernel(), outlier, {}),
    ]
    for name, variant, tables, options in cases:
        with variant as fit:
            seen = matrix_statistics(tables, runs, budget, fit, **options)
        yield judge(name, seen, budget, mu)


def audit_steps(runs: int, budget: dict[str, float], mu: float) -> Iterator[bool]:
    # Values near the top of the float range, where the search for magnitudes starts, keep the fits quick.
    unit, far = 2.0**990, 1.5 * 2.0**20
    base = np.random.default_rng(0).integers(2, size=(2999, 2)) * 2.2 * unit
    tables = neighbours(base, [-18 * unit] * 2, [far * unit, 3 * far * unit])
    options = {
        **budget,
        "standardize": True,
        "histogram": True,
        "bins": 4,
        "pairs": "groups",
        "group_size": 8,
    }
    sides = [[likelihood_ratios(tables, side, options) for _ in range(runs)] for side in (0, 1)]
    for step in dp.plan(3000, 2, **options).steps:
        a, b = (np.array([run[step["name"]] for run in side]) for side in sides)
        reach = max(a[:, 1].max(), b[:, 1].max())
        note = f"  sums moved {reach:.2f} of the sensitivity"
        yield judge(f"step {step['name']}", (a[:, 0], b[:, 0]), budget, mu * step["share"] ** 0.5, note)
        yield reach <= 1 + 1e-12
    a, b = (np.array([sum(ratio for ratio, _ in run.values()) for run in side]) for side in sides)
    yield judge("all steps together", (a, b), budget, mu)


def judge(name: str, seen: Tables, budget: dict[str, float], claimed_mu: float, note: str = "") -> bool:
    epsilon, mu = lower_bounds(*seen, budget["delta"])
    broken = name.startswith("BROKEN")
    passed = epsilon > budget["epsilon"] if broken else epsilon <= budget["epsilon"] and mu <= claimed_mu
    verdict = "FAILED" if not passed else "caught" if broken else "ok"
    print(
        f"{name:32} epsilon >= {epsilon:.2f}  mu >= {mu:.3f} (claimed {claimed_mu:.3f})  {verdict}{note}",
        flush=True,
    )
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--quick", action="store_true", help="few runs, at a delta large enough for them to tell"
    )
    runs, step_runs, delta = (500, 100, 0.01) if parser.parse_args().quick else (8000, 1500, 1e-6)
    budget = {"epsilon": 1.0, "delta": delta}
    warnings.simplefilter("ignore", dp.DPPCAWarning)
    mu = dp.fit(np.eye(2), **budget).privacy["mu"]
    print(
        f"Claimed: epsilon 1 at delta {delta:g}. {runs} fits a table, {step_runs} for the steps; "
        f"confidence {CONFIDENCE}."
    )
    sys.exit(0 if all([*audit_matrix(runs, budget, mu), *audit_steps(step_runs, budget, mu)]) else 1)


if __name__ == "__main__":
    main()
