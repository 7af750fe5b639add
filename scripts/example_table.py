"""Write a table of made-up customers, in mixed units and with a few wild values."""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv


def customers(rows: int) -> pa.Table:
    random = np.random.default_rng(0)
    plan = random.choice(3, rows, p=[0.45, 0.35, 0.2])
    spending = np.array([-1.2, 0.0, 2.0])[plan] + 0.45 * random.normal(size=rows)
    household = np.array([-0.8, 1.5, -0.8])[plan] + 0.45 * random.normal(size=rows)

    def column(typical: float, spread: float, signal: np.ndarray) -> np.ndarray:
        return np.round(np.maximum(typical + spread * (signal + 0.4 * random.normal(size=rows)), 0), 1)

    income = column(60_000, 14_000, spending)
    income[random.random(rows) < 0.001] = 999_999_999
    return pa.table(
        {
            "income": income,
            "monthly_bill": column(70, 15, spending),
            "roaming_days": column(12, 3, spending - 0.3 * household),
            "data_gb": column(40, 9, household + 0.3 * spending),
            "video_hours": column(30, 7, household),
            "age": column(42, 11, random.normal(size=rows)),
            "plan": np.array(["basic", "family", "business"])[plan],
        }
    )


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.parent.mkdir(parents=True, exist_ok=True)
    csv.write_csv(customers(20_000), path)
