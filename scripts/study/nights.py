"""A year of nightly releases of the flights from New York in 2013, against the year's ordinary PCA.

January is one release. Each later day starts from it, and all are merged. The angles are of the top three directions.
"""

from __future__ import annotations

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from common import BUDGET, angle, arguments, heading, leading, row

import dppca_spark as dp


def main() -> None:
    given = arguments(__doc__, fits=2, data={"type": Path, "help": "the folder of flights.parquet"})
    flights = pd.read_parquet(given.data / "flights.parquet")
    rows, later = flights.loc[:, "dep_delay":"sched_arr_time"], flights.month > 1
    truth = leading(rows.corr(), 3)
    heading("estimator", "January", "the median night", "all merged", "nights that warn")
    for estimator in ["classical"] * given.fits + ["robust"]:
        fit = partial(dp.fit, k=3, standardize=True, estimator=estimator, **BUDGET)
        january = fit(rows[~later])
        nights = [fit(night, start_from=january) for _, night in rows[later].groupby(flights.date[later])]
        first, merged, *each = (
            angle(one.directions, truth) for one in [january, dp.merge([january, *nights]), *nights]
        )
        stale = sum("stale_start" in night.codes for night in nights)
        row(
            estimator,
            f"{first:.1f}°",
            f"{np.median(each):.1f}°",
            f"{merged:.1f}°",
            f"{stale} of {len(nights)}",
        )


if __name__ == "__main__":
    main()
