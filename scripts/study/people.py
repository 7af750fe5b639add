"""How near a fit by person comes to the PCA of the rows: standardized, with k = 2, in medians over the fits."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from common import BUDGET, angle, arguments, heading, leading, row

import dppca_spark as dp

fit = partial(dp.fit, standardize=True, privacy_unit="id", **BUDGET)


def made_up(people: int, lean: float, spread: float = 1.0) -> pd.DataFrame:
    """Log-normal numbers of rows. With each e-fold of them, a person's first column moves by `lean`."""
    random = np.random.default_rng(0)
    activity = random.normal(size=people)
    owner = np.repeat(np.arange(people), np.ceil(np.exp(1.5 + spread * activity)).astype(int))
    factors = (random.normal(size=(people, 2))[owner] + random.normal(size=(len(owner), 2))) * [1.0, 0.7]
    rows = factors @ random.normal(size=(2, 8)) + random.normal(size=(len(owner), 8))
    rows[:, 0] += lean * spread * activity[owner]
    return pd.DataFrame(rows).add_prefix("x").assign(id=owner)


def tables(flights: pd.DataFrame, folder: Path) -> Iterator[tuple[str, pd.DataFrame]]:
    yield "flights by aircraft", flights
    rand = pd.read_csv(folder / "rand.csv").dropna(subset="educdec")
    yield "RAND, ten columns", rand.loc[:, "xage":"hlthg"].assign(id=rand.zper)
    yield "made up", made_up(20_000, lean=0.0)
    yield "made up, active people differ", made_up(20_000, lean=2.0)
    yield "the same, fewer people", made_up(3_000, lean=2.0)
    yield "made up, a few hold most rows", made_up(20_000, lean=1.0, spread=2.0)


def year(flights: pd.DataFrame, months: pd.Series, reuse: bool) -> dp.Release:
    """Twelve releases that cost an aircraft the budget together, merged. With `reuse`, they start from January."""
    each = dp.plan(4000, 6, releases=12, **BUDGET).epsilon
    first = fit(flights[months == 1], epsilon=each)
    later = [
        fit(flights[months == month], epsilon=each, start_from=first if reuse else None)
        for month in range(2, 13)
    ]
    return dp.merge([first, *later])


def errors(releases: list[dp.Release], table: pd.DataFrame) -> tuple[str, str, str]:
    """The angle, and the largest error of a correlation and of a scale."""
    rows = table.drop(columns="id")
    correlations, deviations = rows.corr().to_numpy(), rows.std().to_numpy()
    turned = np.median([angle(one.directions, leading(correlations, 2)) for one in releases])
    correlation = np.median([np.abs(one.matrix - correlations).max() for one in releases])
    scale = np.median([np.abs(one.scale / deviations - 1).max() for one in releases])
    return f"{turned:.1f}°", f"{correlation:.2f}", f"{scale:.0%}"


def main() -> None:
    given = arguments(
        __doc__, fits=9, data={"type": Path, "help": "the folder of flights.parquet and rand.csv"}
    )
    fits, read = range(given.fits), pd.read_parquet(given.data / "flights.parquet")
    flights = read.loc[:, "dep_delay":"sched_arr_time"].assign(id=pd.factorize(read.tailnum)[0])
    heading(
        "table",
        "rows",
        "people",
        "angle",
        "correlation",
        "scale",
        "angle of `robust`",
        "angle of the mean rows",
    )
    for name, table in tables(flights, given.data):
        found, robust, means = (
            errors([fit(table, **options) for _ in fits], table)
            for options in ({}, {"estimator": "robust"}, {"per_unit": "mean"})
        )
        row(name, f"{len(table):,}", f"{table.id.nunique():,}", *found, robust[0], means[0])
    for name, reuse in (("flights, twelve months merged", False), ("the same, started from January", True)):
        row(name, "", "", *errors([year(flights, read.month, reuse) for _ in fits], flights), "", "")


if __name__ == "__main__":
    main()
