"""Fits of wide tables against scikit-learn's PCA, as a matrix and in long form with no list of items."""

from __future__ import annotations

import time
from functools import partial
from typing import Any

import numpy as np
import wide_tables
from common import BUDGET, arguments, heading, row
from sklearn.decomposition import PCA

import dppca_spark as dp

TABLES = {
    "dictionary": wide_tables.dictionary,
    "purchases": wide_tables.purchases,
    "few-people": partial(wide_tables.purchases, 2_500),
    "equally-popular": partial(wide_tables.purchases, 300_000, 6_000, exponent=0, tastes=12, size=300),
}
LONG_FORM: dict[str, Any] = {"privacy_unit": "customer", "item_column": "product", "value_column": "amount"}


def study(name: str, table: Any, truth: np.ndarray, fits: int) -> None:
    """`truth` has the variances along ordinary PCA's first 50 directions."""
    whole = wide_tables.column_variances(table).sum()
    for form, source, options in (
        ("matrix", table, {}),
        ("no list", wide_tables.long_form(table), LONG_FORM),
    ):
        began = time.perf_counter()
        releases = [dp.fit(source, k=50, **options, **BUDGET) for _ in range(fits)]
        seconds = (time.perf_counter() - began) / fits
        along = np.median([wide_tables.variances_along(table, one).cumsum() for one in releases], axis=0)
        stated = np.median([one.variance_shares[:10].sum() for one in releases])
        kept = (
            f"{along[place] / truth[: place + 1].sum():.3f}"
            for place in (min(9, len(along) - 1), len(along) - 1)
        )
        weak = sum("weak_columns" in one.codes for one in releases)
        shares = f"{stated:.4f}", f"{along[:10][-1] / whole:.4f}"
        row(name, form, len(releases[0].columns), *kept, *shares, f"{weak} of {fits}", f"{seconds:.1f}")


def main() -> None:
    given = arguments(__doc__, fits=5, tables={"nargs": "*", "default": [*TABLES], "help": ", ".join(TABLES)})
    heading(
        "table",
        "form",
        "columns",
        "kept, k = 10",
        "k = 50",
        "share stated",
        "true",
        "`weak_columns`",
        "seconds",
    )
    for name in given.tables:
        table = TABLES[name]()
        truth = PCA(50, svd_solver="arpack", tol=0.01).fit(table.astype(float)).explained_variance_
        study(name, table, truth, given.fits)


if __name__ == "__main__":
    main()
