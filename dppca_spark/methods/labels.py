"""Labels and items that nobody listed. The core finds those that enough people have, and this picks among them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from dppca_spark.core.table import PrivateTable
from dppca_spark.errors import Finding, NotReady, printable
from dppca_spark.options import MAX_WIDTH, Options

MOST_LABELS, USUAL_COLUMNS = 100, 1024
"""Of one column, and of a wide table. Each further column adds noise to all, and a release grows as their square."""
USUAL_ITEMS = 25
"""The items that a person is taken to have."""
SURE_SIGMAS = 9
"""A total of so many deviations of the noise passes the threshold 49 times in 50."""
FEWEST_CLEAR, _LEAST_HELD = 20, 0.92
"""With fewer columns that stand out, or less weight in the heavier half, made-up tables lost much of their variance."""
_LEAST_SHARE, _MOST_SHARE = 0.02, 0.15
_MAY_MISS = "Many items that were left out may matter as much. Group the items by a public rule."


def share(rows: float, mu: float, columns: int, items: bool) -> float:
    """Enough, within limits, to find a label of one row in 100, or an item of one person in 1,000."""
    weight = rows / 1000 / math.sqrt(USUAL_ITEMS) if items else rows / 100 / math.sqrt(columns)
    return float(np.clip((SURE_SIGMAS / (weight * mu)) ** 2, _LEAST_SHARE, _MOST_SHARE))


def find(table: PrivateTable, options: Options) -> tuple[dict[str, Any], list[Finding]]:
    """Give the table a column for each of the commonest labels. For items, that chooses the columns too.

    Returns the release's diagnostics and warnings.
    """
    items, sources = options.item_column is not None, list(table.unlisted)
    found = table.find_labels(share(table.n, table.mu, len(sources), items) * table.left)
    most = min(MOST_LABELS, (MAX_WIDTH - len(table.columns)) // len(sources))
    most = options.max_columns or USUAL_COLUMNS if items and table.wide else most
    used = {
        source: sorted(sorted(weights, key=weights.__getitem__, reverse=True)[:most])
        for source, weights in found.weights.items()
    }
    table.use_labels(used)
    fewest = found.threshold * math.sqrt(1 if items else len(sources))
    findings = [_none_found(source, fewest, items) for source in sources if not used[source]]
    if items and used[sources[0]]:
        totals = np.array([*found.weights[sources[0]].values()])
        # A few items that reach down to the threshold are likely to have many below it.
        if crowded(totals, most) or (len(totals) < FEWEST_CLEAR and totals.min() < 2 * found.threshold):
            findings += [Finding("weak_columns", _MAY_MISS)]
    if not table.columns:
        raise NotReady(f"{findings[0].text} The table has no other column, so nothing was released.")
    stated: dict[str, Any] = {"label_threshold": fewest}
    if not options.privacy_unit:  # A row adds 1 / sqrt(m) to each of its m labels. A person's m is not known.
        seen = {name: sum(found.weights[name][label] for label in used[name]) for name in sources}
        each = math.sqrt(len(sources)) / table.n
        stated["other_labels"] = {name: max(1 - total * each, 0.0) for name, total in seen.items()}
    return stated, findings


def crowded(weights: np.ndarray, chosen: int) -> bool:
    """Whether many columns that are left out weigh about as much as those chosen. In cubes, light ones count little."""
    cubes = np.sort(weights)[::-1] ** 3
    return len(cubes) > chosen and cubes[: chosen // 2 + 1].sum() < _LEAST_HELD * cubes.sum()


def _none_found(source: str, fewest: float, items: bool) -> Finding:
    kind, option = ("item", "items") if items else ("label", "categories")
    text = (
        f'No {kind} of "{printable(source)}" was found: each needs about {fewest:,.0f} people or more. If it holds IDs '
        f"or free text, leave it out. Otherwise group its {kind}s by a public rule, or list them in `{option}`."
    )
    return Finding("unseen_label", text, (source,))
