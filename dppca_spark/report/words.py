"""What a release found and what it promises, in the sentences that the summary and the page share.

Every cost here covers the release and all the earlier ones behind it. A sentence that does not apply is "".
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dppca_spark.errors import printable
from dppca_spark.ledger.book import shown
from dppca_spark.release import cost
from dppca_spark.release.model import ReleaseData

# An error of 5 degrees moves a loading by under 0.1, and one of 20 by a third.
FIRM_DEGREES, UNRELIABLE_DEGREES = 5, 20
MARGIN = 1.96  # Gaussian noise stays within this many standard deviations 19 times in 20.
_MOST_NAMED = 4  # The names that one side of a sentence can carry.
_ROBUST = " They can be far from ordinary PCA's where columns are skewed or often equal."
# By estimator, or by exact method: its name, and what its directions are.
_METHODS = {
    "covariance": ("PCA", "The directions are those of ordinary PCA."),
    "classical": ("PCA", "The directions estimate those of ordinary PCA."),
    "robust": ("robust PCA", f"All rows count alike in these directions, and outliers not at all.{_ROBUST}"),
    "kendall": ("g-DPPCA", f"All pairs of rows count alike in these directions, however far apart.{_ROBUST}"),
}


def shortened(name: str, most: int) -> str:
    """A printable name of at most this many characters. Its end stays, as that tells `a[1]` from `a[2]`."""
    name, tail = printable(name), most // 3
    return name if len(name) <= most else f"{name[: most - tail - 1]}…{name[len(name) - tail :]}"


def named(names: Sequence[str], most: int = _MOST_NAMED) -> str:
    """Users' names, quoted, as a list in a sentence."""
    items = [f'"{shortened(name, 40)}"' for name in names[: most + (len(names) == most + 1)]]
    items += [f"{len(names) - len(items):,} more"] * (len(names) > len(items))
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def plural(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def roughly(count: float) -> str:
    return f"{float(f'{count:.2g}'):,.0f}"


def count_range(count: float, sigma: float) -> str:
    """Where the true count lies, given a noisy one."""
    return " to ".join(dict.fromkeys(f"{max(count + side * MARGIN * sigma, 0):,.0f}" for side in (-1, 1)))


def unit_of(release: ReleaseData) -> str | None:
    return release.privacy["privacy_unit"] if release.privacy else None


def counted(release: ReleaseData) -> str:
    """What n counts."""
    return "people" if unit_of(release) else "rows"


def headline(release: ReleaseData) -> str:
    """What ran, on how much. A merge's count is not one of people, as they can be in several parts."""
    kind = "Exact" if release.privacy is None else "Noisy" if release.void else "Private"
    parts, sigma = _parts(release), release.privacy and release.privacy["n_sigma"]
    size = f"{release.n:,} {counted(release)}"
    if parts:
        size = f"{plural(parts, 'merged release')}, of about {roughly(release.n / parts)} {counted(release)} each,"
    elif sigma:
        size = f"about {size} ({count_range(release.n, sigma)})"
    width = release.column_choice["width"] if release.column_choice else len(release.columns)
    return (
        f"{kind} {_METHODS[release.estimator or release.method][0]} of {size} and {plural(width, 'column')}"
    )


def scope(release: ReleaseData) -> Iterator[str]:
    """What the directions estimate, and from which rows and columns."""
    unit, privacy = unit_of(release), release.privacy
    if privacy and unit and _parts(release) and not privacy.get("disjoint"):
        yield "One person can be in several of the merged releases."
    yield _METHODS[release.estimator or release.method][1]
    if form := release.long_form:
        cell = "1 if they have it" if form["value_column"] is None else f'the sum of "{form["value_column"]}"'
        yield f'Each "{form["unit_column"]}" is one row, with a column for each "{form["item_column"]}": {cell}.'
    elif privacy and unit and privacy["per_unit"] != "rows":
        yield f'The rows of each "{unit}" were averaged first, so this describes the averages.'
    if choice := release.column_choice:
        yield (
            f"{len(release.columns):,} of the columns were chosen privately. They hold about "
            f"{choice['variance_share']:.0%} of the variance, and every share is of the whole table's."
        )
    if (usable := release.diagnostics.get("usable_rows")) is not None and release.on_invalid == "skip":
        yield f"About {min(usable / max(release.n, 1), 1):.0%} of the rows were complete. The rest were skipped."


def about_columns(release: ReleaseData) -> Iterator[str]:
    """Labels that were found, and columns that were left out."""
    facts: dict[str, Any] = dict(release.diagnostics)
    fewest = f"about {roughly(facts['label_threshold'])}" if "label_threshold" in facts else "many"
    for column in release.found_labels:
        share = facts.get("other_labels", {}).get(column)
        if release.estimator == "classical" and release.center is not None and release.categories:
            own = np.isin(
                release.columns, [f"{column}={label}" for label in release.categories.get(column, ())]
            )
            share = max(1 - release.center[own].sum(), 0)  # The mean of a label's column is its share.
        rest = "" if share is None else f" About {share:.0%} of the rows have another label."
        yield f'The labels of "{column}" were found privately: each needs {fewest} {counted(release)}.{rest}'
    if left := release.ignored_columns:
        way = f"categories={[shortened(name, 40) for name in left[:_MOST_NAMED]]}".replace("'", '"')
        yield f"Not numeric, so left out: {named(left, 10)}. To bring in labels, pass `{way}`."


def readings(release: ReleaseData) -> list[str]:
    """A word on each direction of a private release. It follows from the angle error alone."""
    # An older release's error leaves out clipping, so it cannot show that a direction is firm.
    firm = 0 if "upgraded_from" in release.diagnostics else FIRM_DEGREES
    return [
        "firm" if degrees < firm else "approximate" if degrees < UNRELIABLE_DEGREES else "unreliable"
        for degrees in (() if release.angle_errors is None else release.angle_errors)
    ]


def about_directions(release: ReleaseData) -> Iterator[str]:
    """Directions that are mixed within a firm plane, and how far they moved from an earlier release's."""
    spans, first = dict(release.diagnostics).get("span_errors"), 0
    for last, degrees in enumerate(spans[: release.k] if isinstance(spans, list) else ()):
        if degrees < FIRM_DEGREES:
            if last > first and set(readings(release)[first : last + 1]) != {"firm"}:
                joint, shape = ("and", "plane") if last == first + 1 else ("to", "space")
                names = f"pc{first + 1} {joint} pc{last + 1}"
                yield f"{names} may be mixed with each other, but the {shape} that they span is firm."
            first = last + 1
    if moved := release.alignment:
        verdict = {True: ", more than noise explains", False: ", which noise explains", None: ""}
        yield f"The directions moved {moved['degrees']:.1f} degrees{verdict[moved.get('beyond_noise')]}."


def pattern(release: ReleaseData, index: int) -> str:
    """A direction in words: the columns with at least half of its largest loading, on the side that they load."""
    order = np.argsort(-np.abs(release.directions[:, index]), kind="stable")
    weights = release.directions[order, index] / (release.directions[order[0], index] or 1.0)
    up, down = ([release.columns[place] for place in order[side * weights >= 0.5]] for side in (1, -1))
    if down:
        return f"{named(up)} rise{'s' * (len(up) == 1)} while {named(down)} fall{'s' * (len(down) == 1)}."
    return (
        f"{named(up)} rise and fall together."
        if len(up) > 1
        else f"Mostly {named([release.columns[order[0]]])}."
    )


def guarantee(release: ReleaseData) -> str:
    if (privacy := release.privacy) is None or release.void:
        return release.caveat() or ""
    unit, records = privacy["privacy_unit"], cost.behind(privacy, release.provenance)
    rows = "any one row" if unit is None else f'all rows of any one "{unit}"'
    if unit and (column := cost.partition_column(records)):
        rows += (
            ", in all partitions"
            if cost.spans_partitions(records)
            else f' whose rows all lie in one "{column}"'
        )
    return (
        f"Differentially private at epsilon {shown(privacy['epsilon_with_earlier'])}, delta "
        f"{privacy['delta_with_earlier']:g}, against "
        f"{'replacing' if release.neighbors == 'replace' else 'adding or removing'} {rows}{condition(release)}."
    )


def condition(release: ReleaseData) -> str:
    """The clause without which no figure is true, where an earlier release protects something else."""
    differ = release.privacy and cost.protect_different_things(
        cost.behind(release.privacy, release.provenance)
    )
    return ", but only if an earlier release that it builds on is already public" if differ else ""


def confined(release: ReleaseData) -> bool:
    """Whether the stated cost is only for a person whose rows lie in one partition."""
    records = cost.behind(release.privacy, release.provenance) if release.privacy else []
    return bool(unit_of(release) and cost.partition_column(records) and not cost.spans_partitions(records))


def about_cost(release: ReleaseData) -> Iterator[str]:
    """Which releases the stated cost covers, whom it does not cover, and which declarations it rests on."""
    if (privacy := release.privacy) is None or release.void:
        return
    parts = _parts(release)
    others = cost.releases_in(release.provenance["earlier"]) - parts
    if parts:
        behind = f" and of {plural(others, 'other')} that they built on" if others else ""
        yield f"That is the whole cost of the {plural(parts, 'merged release')}{behind}."
    elif others:
        yield f"That includes {plural(others, 'earlier release')}. This fit alone had epsilon {privacy['epsilon']:g}."
    if confined(release):
        every = shown(privacy.get("epsilon_every_partition", privacy["epsilon_with_earlier"]))
        yield f"For a person who is in every partition, these releases cost epsilon {every}."
        if part := privacy.get("epsilon_part_of_an_id"):
            yield f"For one partition's rows of a person who has rows in others too, they cost epsilon {shown(part)}."
    if privacy.get("disjoint"):
        yield "It was declared, not checked, that the merged releases hold different people."
    if release.provenance["public_steps"]:
        yield "It was declared, not checked, that the pipeline's other steps learn nothing from private rows."


def rows_used(release: ReleaseData) -> Iterator[str]:
    provenance = release.provenance
    if partition := provenance["partition"]:
        yield f'Only rows where "{partition["column"]}" is "{partition["value"]}".'
    if provenance["filter"]:
        yield f"Only rows that pass the filter: {provenance['filter']}."
    if provenance["snapshot"] is not None:
        yield f"The table was read at version {provenance['snapshot']}."


def spending(release: ReleaseData) -> str:
    """Where the ledger stood just after this release."""
    if not (ledger := release.provenance["ledger"]):
        return ""
    return (
        f"With {'the last merged' if _parts(release) else 'this'} release, epsilon {shown(ledger['spent_epsilon'])} "
        f'of {ledger["total_epsilon"]:g} (delta {ledger["delta"]:g}) was spent in the ledger "{ledger["path"]}".'
    )


def best_guess(rho: float) -> float:
    """How often, at most, any test tells two equally likely neighbours apart. In percent, rounded up.

    All steps of all the releases are one Gaussian mechanism, so that is telling N(0, 1) from N(mu, 1): Phi(mu / 2).
    """
    return math.ceil(500 * (1 + math.erf(math.sqrt(rho) / 2))) / 10


def _parts(release: ReleaseData) -> int:
    """How many fits were merged into it, or 0."""
    return release.privacy.get("parts", 0) if release.privacy else 0
