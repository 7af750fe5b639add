"""A private fit, from the count to the last noisy sum. It is not trusted: it sees only the table's noisy answers."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from dppca_spark.core.queries import Count
from dppca_spark.core.table import PrivateTable
from dppca_spark.errors import Finding, NotReady, OptionError
from dppca_spark.methods import classical, frame, kendall, robust, schedule, scores, wide
from dppca_spark.methods.estimate import Estimate, Start
from dppca_spark.options import Options

_CLEAR_SIGMAS = 3.5
"""An empty table's count passes so many deviations of its noise once in 4,000."""
_MANY_SKIPPED = 0.1
_RECOUNT = 0.02
"""The share for a second count, where the first leaves it in doubt whether the table is ready."""


def fit(table: PrivateTable, options: Options, start: Start | None = None) -> Estimate:
    """Spend the table's whole budget. Raises NotReady, after the count alone, if the table has too few rows."""
    width, method = len(table.columns), method_of(options, table.wide)
    if options.k > max(width, 2) and not table.unlisted:
        raise OptionError(f"`k` is {options.k}, but the number of columns is {width}.")
    frame.public_scale(options, table.columns)  # It refuses a wrong one while that is free.
    method.read_first(table, options, start)
    _check_ready(table, options, start)
    diagnostics, findings = wide.find_labels(table, options) if table.unlisted else ({}, [])
    with np.errstate(over="ignore"):  # The bins beyond the largest float end at infinity.
        found = scores.add(table, options, method.estimate(table, options, start, scores.share(options)))
    usable = found.diagnostics.get("usable_rows")
    noise = table.sigma(Count, schedule.COUNT) * math.sqrt(2)
    if usable is not None and table.n - usable > max(_MANY_SKIPPED * table.n, _CLEAR_SIGMAS * noise):
        text = f"About {1 - usable / table.n:.0%} of the rows were skipped for an invalid cell."
        text += ' Leave out the emptiest columns, or pass `on_invalid="fill"`.'
        findings.append(Finding("skipped_rows", text))
    return replace(found, diagnostics=found.diagnostics | diagnostics, findings=(*findings, *found.findings))


def method_of(options: Options, is_wide: bool) -> Any:
    """The estimator's module."""
    modules = {"classical": classical, "robust": robust, "kendall": kendall}
    return wide if is_wide else modules[str(options.estimator)]


def least_rows(options: Options, width: int, mu: float, started: bool, is_wide: bool) -> float:
    """The fewest people that the estimator can work with. With a start, any that can be counted will do."""
    if started or options.estimator == "kendall":
        return 0.0
    if is_wide:
        return wide.least_rows(mu)
    if options.estimator == "robust":
        return schedule.least_rows(width, mu)
    return schedule.least_rows(width, mu, options.neighbors != "add-remove")


def _check_ready(table: PrivateTable, options: Options, start: Start | None) -> None:
    width = len(table.columns) + len(table.unlisted)
    least = least_rows(options, width, table.mu, start is not None, table.wide)
    count, sigma = table.count(schedule.within(table, schedule.COUNT))
    empty = _CLEAR_SIGMAS * sigma
    needed = max(empty, least, options.min_rows or 0)
    if max(empty / 2, needed - 3 * sigma) < count < needed + 2 * sigma:
        count, sigma = table.count(schedule.within(table, _RECOUNT))
    kind = "people" if options.privacy_unit else "rows"
    if count < (options.min_rows or -math.inf):
        advice = f"That is below `min_rows={options.min_rows}`. Run again once they have arrived."
    elif count < max(_CLEAR_SIGMAS * sigma, 2):
        advice = f"It may be empty, and the fit needs {max(needed, 2):,.0f}. Check it, or raise `epsilon`."
    elif count < least:
        advice = f"The estimator {options.estimator} needs {least:,.0f} for {width:,} columns at this budget."
        times = math.ceil(11 * least / count) / 10
        advice += f" Use more {kind}, or an `epsilon` about {times:g} times as large."
        if not table.wide:
            advice += ' Fewer columns (`columns` or `max_columns`) or `estimator="kendall"` need fewer.'
    else:
        return
    has = f"about {max(count, 0):,.0f} {kind}, give or take {sigma:,.0f}" if sigma else f"{count:,.0f} {kind}"
    paid = "Only that count was paid for." if sigma else "Nothing was spent."
    held = " The rest is held for a rerun with this `release_id`." if sigma and options.release_id else ""
    raise NotReady(f"The table has {has}. {advice} {paid}{held}")
