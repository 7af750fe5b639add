"""An empirical privacy audit: run the real fit on two neighbouring tables, and try to tell them apart.

The best threshold test gives a lower confidence bound on epsilon. It must stay below the claim for the
product, and rise above it for the variants that are broken on purpose. Exits with 1 otherwise.
"""

from __future__ import annotations

import argparse
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import audit_variants as broken
import numpy as np
import pandas as pd
from audit_replay import replay
from scipy import stats

import dppca_spark as dp

CONFIDENCE = 0.999


class Case(NamedTuple):
    name: str
    tables: tuple[Any, Any]
    options: dict[str, Any]
    statistic: Callable[[Any], float]
    """Of a table. It tends to be larger on the second."""
    variant: Callable[[], Any] = nullcontext
    runs: float = 1.0
    """Its share of the usual number of fits."""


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


def kendall_cases(budget: dict[str, float]) -> Iterator[Case]:
    """From the releases alone: the matrix along the direction in which the two exact matrices differ."""
    zeros, cloud = np.zeros((99, 2)), np.random.default_rng(0).normal(size=(99, 2))

    def case(name: str, base: Any, rows: Any, variant: Any = nullcontext, **more: Any) -> Case:
        tables = tuple(base if row is None else np.vstack([base, row]) for row in rows)
        with variant():
            first, second = (dp.fit(table, method="kendall", on_invalid="skip").matrix for table in tables)
        direction = (second - first) / np.abs(second - first).max()
        options = {**budget, "estimator": "kendall", "neighbors": "replace", "on_invalid": "skip", **more}
        return Case(
            name, tables, options, lambda table: (dp.fit(table, **options).matrix * direction).sum(), variant
        )

    worst, outlier = ([1, 0], [0, 1]), ([30, 0], [0, 1e12])
    yield case("g-DPPCA, all pairs", zeros, worst)
    yield case("g-DPPCA, groups", zeros, worst, pairs="groups", group_size=8)
    yield case("g-DPPCA, an added row", np.zeros((999, 2)), (None, [0, 1]), neighbors="add-remove")
    yield case("g-DPPCA, a skipped row", zeros, ([np.nan, 0], [0, 1]))
    yield case("g-DPPCA, an outlier at 1e12", cloud, outlier)
    yield case("g-DPPCA, an outlier at 1e300", cloud, ([1e3, 0], [0, 1e300]))
    yield case("BROKEN: a quarter of the noise", zeros, worst, broken.quarter_noise, on_invalid="error")
    yield case("BROKEN: kernel without guards", cloud, outlier, broken.unguarded_kernel, on_invalid="error")


def whole_fit_cases(budget: dict[str, float]) -> Iterator[Case]:
    """The best test that there is: the likelihood ratio of all of a fit's noisy answers, from a replay."""
    cloud = pd.DataFrame(np.random.default_rng(0).normal(size=(3000, 2)), columns=["a", "b"])
    people = cloud.assign(id=np.arange(3000) // 3)
    heavy = pd.DataFrame({"a": [9.0, -9.0] * 200, "b": 0.0, "id": -1})

    def case(name: str, tables: tuple[Any, Any], variant: Any = nullcontext, **more: Any) -> Case:
        def log_ratio(table: Any) -> float:
            side = table is tables[1]
            found = replay(table, tables[not side], **budget, **more)
            steps = zip(
                found.first.answers, found.first.exact, found.second.exact, found.first.sigmas, strict=False
            )
            own = sum((((z - b) / s) ** 2 - ((z - a) / s) ** 2).sum() / 2 for z, a, b, s in steps)
            return own if side else -own

        return Case(name, tables, more, log_ratio, variant, runs=0.2)

    far, other = (pd.concat([cloud, pd.DataFrame([row], columns=["a", "b"])]) for row in ([9, 0], [0, 1e12]))
    for estimator in ("classical", "robust"):
        yield case(f"{estimator}, an added row", (cloud, far), estimator=estimator)
        yield case(f"{estimator}, a replaced row", (far, other), estimator=estimator, neighbors="replace")
    tables = people, pd.concat([people, heavy])
    yield case("a person of 400 rows", tables, privacy_unit="id")
    yield case("BROKEN: only rows are clipped", tables, broken.only_rows_clipped, privacy_unit="id")


def label_cases(budget: dict[str, float]) -> Iterator[Case]:
    """Whether a label shows that one person has in many rows and spellings, or that they lift over the floor."""
    people = pd.DataFrame(
        {"a": np.arange(2000) % 7, "b": np.arange(2000) % 5, "kind": "usual", "id": range(2000)}
    )
    person = pd.DataFrame({"a": 1, "b": 1, "kind": ["rare", " rare", "rare "] * 200, "id": -1})
    options = {**budget, "privacy_unit": "id", "categories": ["kind"]}
    floor = int(np.ceil(1 / dp.fit(people, **options).privacy["mu"]))
    few = people.assign(kind=np.where(people["id"] < floor - 1, "rare", "usual"))

    def shows(table: Any) -> float:
        return float("rare" in dp.fit(table, **options).to_json())

    for name, base, variant in (
        ("a label of one person", people, nullcontext),
        ("a label just under the floor", few, nullcontext),
        ("BROKEN: labels counted by row", people, broken.labels_by_row),
        ("BROKEN: no threshold", few, broken.no_threshold),
    ):
        yield Case(
            name,
            (base, pd.concat([base, person])),
            options,
            shows,
            variant,
            runs=0.2 + 0.4 * ("no thr" in name),
        )


def judge(case: Case, runs: int, budget: dict[str, float], claimed_mu: float) -> bool:
    with case.variant():
        seen = [
            np.array([case.statistic(table) for _ in range(round(runs * case.runs))]) for table in case.tables
        ]
    epsilon, mu = lower_bounds(*seen, budget["delta"])
    is_broken = case.variant is not nullcontext
    passed = epsilon > budget["epsilon"] if is_broken else epsilon <= budget["epsilon"] and mu <= claimed_mu
    verdict = "FAILED" if not passed else "caught" if is_broken else "ok"
    print(f"{case.name:36} epsilon >= {epsilon:.2f}  mu >= {mu:.3f}  {verdict}", flush=True)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--quick", action="store_true", help="few runs, at a delta large enough for them to tell"
    )
    runs, delta = (300, 0.01) if parser.parse_args().quick else (3000, 1e-6)
    budget = {"epsilon": 1.0, "delta": delta}
    warnings.simplefilter("ignore", dp.DPPCAWarning)
    mu = dp.fit(np.eye(2), estimator="kendall", neighbors="replace", **budget).privacy["mu"]
    print(
        f"Claimed: epsilon 1 at delta {delta:g}, mu {mu:.3f}. Up to {runs} fits a table; confidence {CONFIDENCE}."
    )
    cases = [*kendall_cases(budget), *whole_fit_cases(budget), *label_cases(budget)]
    sys.exit(sum(not judge(case, runs, budget, mu) for case in cases) > 0)


if __name__ == "__main__":
    main()
