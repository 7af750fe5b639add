"""How accurate the further private steps and the grouped design are."""

from __future__ import annotations

import argparse
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from accuracy_data import sine

import dppca_spark as dp

EVERY_STEP = {"k": 3, "epsilon": 1.0, "delta": 1e-6, "standardize": True, "histogram": True}


def real_table(path: Path, runs: int) -> None:
    rows = pd.read_csv(path).select_dtypes("number").to_numpy(float)
    mean, deviation = rows.mean(axis=0), rows.std(axis=0, ddof=1)
    exact = dp.fit(rows, method="kendall", standardize=True).directions
    errors = []
    for _ in range(runs):
        release = dp.fit(rows, **EVERY_STEP)
        scores, histogram = release.transform(rows), release.histogram
        edges = [np.r_[-np.inf, histogram[axis][1:-1], np.inf] for axis in ("x_edges", "y_edges")]
        counts = np.histogram2d(scores[:, 0], scores[:, 1], edges)[0]
        errors.append(
            {
                "scale of the median column": np.median(np.abs(release.scale / deviation - 1)),
                "centre of the worst column": np.abs((release.center - mean) / deviation).max(),
                "top two directions (sine)": sine(release.directions[:, :2], exact),
                "scree": np.abs(release.scree["variances"] / scores.var(axis=0, ddof=1) - 1).mean(),
                "histogram (total variation)": np.abs(counts - histogram["counts"]).sum() / 2 / len(rows),
            }
        )
    print(
        f"\n{path.name}, median errors of {runs} runs\n{pd.DataFrame(errors).median().round(3).to_string()}"
    )


def awkward_columns(runs: int) -> None:
    random = np.random.default_rng(0)
    normal = lambda: random.normal(size=30_000)  # noqa: E731
    columns = {f"size 1e{power}": normal() * 10.0**power for power in (-6, 0, 9)}
    columns |= {
        "offset 1e9": normal() + 1e9,
        "two values": random.choice([-3.0, 11.0], 30_000),
        "0.1% at 1e300": normal(),
    }
    clean = pd.DataFrame(columns)
    table = clean.copy()
    table.iloc[random.choice(30_000, 30, replace=False), -1] = 1e300
    releases = [dp.fit(table, pairs="groups", **EVERY_STEP) for _ in range(runs)]
    worst = {
        "scale": np.max([np.abs(one.scale / clean.std() - 1) for one in releases], axis=0),
        "centre": np.max([np.abs(one.center - clean.mean()) / clean.std() for one in releases], axis=0),
    }
    print(f"\n30,000 rows, worst errors of {runs} runs\n{pd.DataFrame(worst, clean.columns).round(3)}")


def groups_against_all_pairs(runs: int) -> None:
    print(
        f"\nMean subspace error of groups over that of all pairs, without noise: t3, 20,000 x 20, {runs} tables"
    )
    truth = np.eye(20)[:, :2]
    for layout in ("shuffled", "sorted by a column", "one cluster after another"):
        errors = []
        for seed in range(runs):
            random = np.random.default_rng(seed)
            rows = random.normal(size=(20_000, 20)) * np.r_[3, 2, np.ones(18)]
            rows /= np.sqrt(random.chisquare(3, (20_000, 1)) / 3)
            if layout == "sorted by a column":
                rows = rows[np.argsort(rows[:, 0])]
            elif layout != "shuffled":
                rows[:, :2] += np.repeat([[6, 4], [-6, 4], [6, -4], [-6, -4]], 5000, axis=0)
            errors.append(
                [
                    sine(dp.fit(rows, method="kendall", pairs=pairs).directions, truth)
                    for pairs in ("groups", "all")
                ]
            )
        grouped, whole = np.mean(errors, axis=0)
        print(f"{layout:28}{grouped / whole:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, nargs="*", help="CSV files of real tables")
    parser.add_argument("--runs", type=int, default=20)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", dp.DPPCAWarning)
    for table_path in arguments.tables:
        real_table(table_path, arguments.runs)
    awkward_columns(arguments.runs)
    groups_against_all_pairs(arguments.runs)
