"""What follows from a release, on the census's tables: synthetic rows, regressions and comparisons.

NAMES is as for census.py. Each table is saved as a CSV file and fitted from there, so no column has a declared type.
A model predicts the last column from the others, and is tested on a held-out fifth of the rows.
"""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from census import table_of
from common import BUDGET, arguments, heading, row
from scipy.stats import ks_2samp
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score

import dppca_spark as dp

LARGE, SYNTHETIC_ROWS = 10_000, 20_000
RANDOM = np.random.default_rng(0)


def fit(table: pd.DataFrame) -> dp.Release:
    with tempfile.TemporaryDirectory() as folder:
        table.to_csv(Path(folder) / "table.csv", index=False)
        return dp.fit(Path(folder) / "table.csv", standardize=True, **BUDGET)


def synthetic(table: pd.DataFrame, release: dp.Release) -> dict[str, Any]:
    rows = release.sample_rows(SYNTHETIC_ROWS, seed=0)
    errors = (rows.corr().fillna(0) - table.corr()).to_numpy()[np.triu_indices(table.shape[1], 1)]
    counts = [name for name, cells in table.items() if cells.min() >= 0 and not (cells.dropna() % 1).any()]
    return {
        "distances": [
            ks_2samp(rows[name].dropna(), table[name].dropna(), method="asymp")[0] for name in table
        ],
        "correlations": np.sqrt(np.nanmean(errors**2)),
        "counts": [rows[name].min() >= 0 and not (rows[name].dropna() % 1).any() for name in counts],
    }


def slopes(table: pd.DataFrame, release: dp.Release, most: int) -> list[bool]:
    """Whether 90% intervals hold the exact slopes of a random column on up to `most` others. Not if collinear."""
    target, *predictors = RANDOM.permutation(table.columns)[: most + 1].tolist()
    covariance, correlations = table.cov(), table[predictors].corr().fillna(0)
    if np.linalg.eigvalsh(correlations)[0] < 1e-6 or covariance.isna().any(axis=None):
        return []
    exact = np.linalg.solve(covariance.loc[predictors, predictors], covariance.loc[predictors, target])
    try:
        low, high = release.regress(target, predictors=predictors).intervals(0.9).to_numpy().T
    except dp.OptionError:  # The target showed no spread.
        return [False] * len(exact)
    return list((low <= exact) & (exact <= high))


def models(table: pd.DataFrame) -> dict[str, float]:
    """R² on real rows, of models trained on other real rows or on the synthetic rows of those."""
    held_out, target = RANDOM.random(len(table)) < 0.2, table.columns[-1]
    train, test, figures = table[~held_out], table[held_out].dropna(subset=target), {}
    for source, rows in {"real": train, "synthetic": fit(train).sample_rows(SYNTHETIC_ROWS, seed=0)}.items():
        rows = rows.dropna(subset=target)
        x, unseen = (one.drop(columns=target).fillna(rows.mean()).fillna(0) for one in (rows, test))
        for kind, model in {"linear": LinearRegression(), "trees": HistGradientBoostingRegressor()}.items():
            figures[f"{kind} {source}"] = r2_score(test[target], model.fit(x, rows[target]).predict(unseen))
    return figures


def comparisons(table: pd.DataFrame) -> dict[str, bool]:
    """Random halves, and the same with a random column moved by half its deviation, or set to its median."""
    half, name = RANDOM.random(len(table)) < 0.5, RANDOM.choice(table.columns)
    first, rest = fit(table[half]), table[~half]
    changes = {"moved": rest[name] + rest[name].std() / 2, "dead": rest[name].median()}
    found = {kind: dp.compare(first, fit(rest.assign(**{name: cells}))) for kind, cells in changes.items()}
    named = {kind: name in one.changed_columns for kind, one in found.items()}
    return named | {"alarm": dp.compare(first, fit(rest)).changed}


def measured(table: pd.DataFrame) -> dict[str, Any]:
    release, large = fit(table), len(table) >= LARGE
    figures = {
        "large": large,
        "three": [held for _ in range(5) for held in slopes(table, release, 3)],
        "all": slopes(table, release, table.shape[1]),
    }
    return figures | synthetic(table, release) | (models(table) | comparisons(table) if large else {})


def main() -> None:
    given = arguments(__doc__, fits=1, names={"type": Path, "help": "the file that names the tables"})
    tables = map(table_of, given.names.read_text().split())
    fits = pd.DataFrame([measured(table) for table in tables for _ in range(given.fits)])
    groups = fits[fits.large], fits[~fits.large]
    heading("figure", f"{len(groups[0])} fits of {LARGE:,} rows or more", f"{len(groups[1])} smaller")
    for title, name, summary in [
        ("Kolmogorov-Smirnov distance of a synthetic column, median", "distances", np.median),
        ("the same, 90th percentile", "distances", lambda values: np.quantile(values, 0.9)),
        ("RMS error of the synthetic correlations, median", "correlations", np.median),
        ("the same, worst", "correlations", np.max),
        ("counts that are whole and never negative", "counts", np.mean),
        ("slopes within their 90% interval, on three predictors", "three", np.mean),
        ("the same, on all other columns", "all", np.mean),
        ("median R², linear, trained on real rows", "linear real", np.median),
        ("the same, trained on synthetic rows", "linear synthetic", np.median),
        ("median R², boosted trees, trained on real rows", "trees real", np.median),
        ("the same, trained on synthetic rows", "trees synthetic", np.median),
        ("random halves that `compare` calls changed", "alarm", np.mean),
        ("it names a column that moved by half a deviation", "moved", np.mean),
        ("it names a column that became constant", "dead", np.mean),
    ]:
        values = [group[name].explode().dropna().astype(float) for group in groups]
        row(title, *(f"{summary(one):.3f}" if len(one) else "" for one in values))


if __name__ == "__main__":
    main()
