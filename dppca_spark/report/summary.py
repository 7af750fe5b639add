"""A release as plain text: what it found and what it promises. The page shares these sentences and tables.

Every cost here covers the release and all the earlier ones behind it. A sentence that does not apply is "".
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dppca_spark.errors import aligned, printable, quoted, shortened
from dppca_spark.ledger.book import shown
from dppca_spark.release import cost
from dppca_spark.release.model import ReleaseData

# An error of 5 degrees moves a loading by under 0.1, and one of 20 by a third.
FIRM_DEGREES, ROUGH_DEGREES = 5, 20
_MARGIN = 1.96  # Gaussian noise stays within this many standard deviations 19 times in 20.
_MOST_NAMED = 4  # The names that one side of a sentence can carry.
_MOST_COLUMNS, _MOST_DIRECTIONS = 25, 8  # What a terminal shows without scrolling far.
_ROBUST = " They can be far from ordinary PCA's where columns are skewed or often equal."
# By estimator, or by exact method: its name, and what its directions are.
_METHODS = {
    "covariance": ("PCA", "The directions are those of ordinary PCA."),
    "classical": ("PCA", "The directions estimate those of ordinary PCA."),
    "robust": ("robust PCA", f"All rows count alike in these directions, and outliers not at all.{_ROBUST}"),
    "kendall": ("g-DPPCA", f"All pairs of rows count alike in these directions, however far apart.{_ROBUST}"),
}


def summary(release: ReleaseData, verbose: bool = False, warnings: bool = True) -> str:
    """The result, the promise and the warnings. `verbose` adds the fit's settings, and the noise of each step."""
    found = [release.provenance["title"], headline(release), *scope(release)]
    results = aligned([*loading_rows(release, _MOST_COLUMNS), *fact_rows(release)])
    results += [*notes(release, _MOST_COLUMNS), *about_directions(release), *about_columns(release)]
    promise = [guarantee(release), *about_cost(release), *rows_used(release), spending(release)]
    blocks: list[Sequence[str | None]] = [found, results, promise]
    if verbose:
        steps = aligned(step_rows(release.privacy["steps"])) if release.privacy else []
        blocks.append([f"Settings: {settings(release)}", *steps])
    if warnings and release.warnings:
        blocks.append([f"Warning: {text}" for text in release.warnings])
    return "\n\n".join("\n".join(printable(line) for line in block if line) for block in blocks)


def plural(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def roughly(count: float) -> str:
    return f"{float(f'{count:.2g}'):,.0f}"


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
        size = f"about {size} (give or take {math.ceil(_MARGIN * sigma):,})"
    width = release.column_choice["width"] if release.column_choice else len(release.columns)
    method, _ = _METHODS[release.estimator or release.method]
    return f"{kind} {method} of {size} and {plural(width, 'column')}"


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
    if form and form["item_column"] in release.found_labels:  # Items that were not found are never read.
        yield "Every share and error is of the items that were found. The others' variance was not measured."
    elif choice := release.column_choice:
        held = f"They hold about {choice['variance_share']:.0%} of the variance, and every share is of the whole."
        yield f"{len(release.columns):,} of the columns were chosen privately. {held}"
    if (usable := release.diagnostics.get("usable_rows")) is not None and release.on_invalid == "skip":
        yield f"About {min(usable / max(release.n, 1), 1):.0%} of the rows were complete. The rest were skipped."


def about_columns(release: ReleaseData) -> Iterator[str]:
    """Labels that were found, and columns that were left out."""
    facts: Any = release.diagnostics
    fewest = facts.get("label_threshold")
    needs = f": each needs about {roughly(fewest)} {counted(release)}" if fewest else ""
    for column in release.found_labels:
        share = facts.get("other_labels", {}).get(column)
        if release.categories and (moments := release.to_moments()):  # The center may be the start's.
            own = [f"{column}={label}" for label in release.categories.get(column, ())]
            share = max(1 - moments.means @ np.isin(release.columns, own), 0)  # A label's mean is its share.
        rest = "" if share is None else f" About {share:.0%} of the rows have another label or none."
        yield f'The labels of "{column}" were found privately{needs}.{rest}'
    if left := release.ignored_columns:
        way = f"categories=[{quoted(left[:_MOST_NAMED])}]"
        yield f"Not numeric, so left out: {quoted(left)}. To bring in labels, pass `{way}`."


def readings(release: ReleaseData) -> list[str]:
    """A word on each direction of a private release. It follows from the angle error alone."""
    # An older release's error leaves out clipping, so it cannot show that a direction is firm.
    firm = 0 if "upgraded_from" in release.diagnostics else FIRM_DEGREES
    errors: Any = [] if release.angle_errors is None else release.angle_errors
    return [("firm", "approximate", "unreliable")[at] for at in np.digitize(errors, [firm, ROUGH_DEGREES])]


def about_directions(release: ReleaseData) -> Iterator[str]:
    """Directions that are mixed within a firm plane, what helps unreliable ones, and how far they moved."""
    first = 0
    for last, degrees in enumerate(release.diagnostics.get("span_errors", [])[: release.k]):
        if degrees < FIRM_DEGREES:
            if last > first and set(readings(release)[first : last + 1]) != {"firm"}:
                joint, shape = ("and", "plane") if last == first + 1 else ("to", "space")
                names = f"pc{first + 1} {joint} pc{last + 1}"
                yield f"{names} may be mixed with each other, but the {shape} that they span is firm."
            first = last + 1
    if "unreliable" in readings(release):
        yield "Fewer columns, more rows or a larger epsilon give firmer directions."
    if moved := release.alignment:
        verdict = {True: ", more than noise explains", False: ", which noise explains", None: ""}
        yield f"The directions moved {moved['degrees']:.1f} degrees{verdict[moved.get('beyond_noise')]}."


def pattern(release: ReleaseData, index: int) -> str:
    """A direction in words: the columns with at least half of its largest loading, on the side that they load."""
    order = np.argsort(-np.abs(release.directions[:, index]), kind="stable")
    weights = release.directions[order, index] / (release.directions[order[0], index] or 1.0)
    up, down = ([release.columns[place] for place in order[side * weights >= 0.5]] for side in (1, -1))
    rising, falling = quoted(up, _MOST_NAMED), quoted(down, _MOST_NAMED)
    if down:
        return f"{rising} rise{'s' * (len(up) == 1)} while {falling} fall{'s' * (len(down) == 1)}."
    return f"{rising} rise and fall together." if len(up) > 1 else f"Mostly {rising}."


def guarantee(release: ReleaseData) -> str:
    if (privacy := release.privacy) is None or release.void:
        return release.caveat() or ""
    unit, change = unit_of(release), "replacing" if release.neighbors == "replace" else "adding or removing"
    rows = "any one row" if unit is None else f'all rows of any one "{unit}"'
    if unit and (column := cost.partition_column(_behind(release))):
        rows += f' whose rows all lie in one "{column}"' if confined(release) else ", in all partitions"
    budget = f"epsilon {shown(privacy['epsilon_with_earlier'])}, delta {privacy['delta_with_earlier']:g}"
    return f"Differentially private at {budget}, against {change} {rows}{condition(release)}."


def condition(release: ReleaseData) -> str:
    """The clause without which no figure is true, where an earlier release protects something else."""
    differ = cost.protect_different_things(_behind(release))
    return ", but only if an earlier release that it builds on is already public" if differ else ""


def confined(release: ReleaseData) -> bool:
    """Whether the stated cost is only for a person whose rows lie in one partition."""
    records = _behind(release)
    return bool(unit_of(release) and cost.partition_column(records) and not cost.spans_partitions(records))


def about_cost(release: ReleaseData) -> Iterator[str]:
    """Which releases the stated cost covers, whom it does not cover, and which declarations it rests on."""
    if (privacy := release.privacy) is None or release.void:
        return
    parts, earlier = _parts(release), cost.counted(_behind(release)[1:])
    others = sum(one["folded"]["releases"] if "folded" in one else 1 for one in earlier) - parts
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
    spent, total = shown(ledger["spent_epsilon"]), f"{ledger['total_epsilon']:g} (delta {ledger['delta']:g})"
    which = "the last merged" if _parts(release) else "this"
    return f'With {which} release, epsilon {spent} of {total} was spent in the ledger "{ledger["path"]}".'


def best_guess(rho: float) -> float:
    """How often, at most, any test tells two equally likely neighbours apart. In percent, rounded up.

    All steps of all the releases are one Gaussian mechanism, so that is telling N(0, 1) from N(mu, 1): Phi(mu / 2).
    """
    return math.ceil(500 * (1 + math.erf(math.sqrt(rho) / 2))) / 10


def settings(release: ReleaseData) -> str:
    """The choices that only a specialist needs."""
    found = [f"{release.estimator} estimator" if release.estimator else f"{release.method} method"]
    if release.sign:
        found.append(f"{release.sign['name']} sign")
    if pairs := release.pairs:
        found.append("all pairs" if pairs["design"] == "all" else f"groups of {pairs['group_size']}")
    return ", ".join([*found, f"{release.privacy['calibration']} calibration"] if release.privacy else found)


def heaviest(release: ReleaseData, most: int) -> np.ndarray:
    """The places of the columns with the largest loadings, in the table's order."""
    return np.sort(np.argsort(-np.abs(release.directions).max(axis=1), kind="stable")[:most])


def loading_rows(release: ReleaseData, most: int) -> list[list[str]]:
    """A header, then the heaviest columns' first loadings, with the centre and scale if there are any."""
    loadings = release.directions[:, :_MOST_DIRECTIONS]
    given = {"center": release.center, "scale": release.scale}
    extras = {name: values for name, values in given.items() if values is not None}
    rows = [["loadings", *(f"pc{index + 1}" for index in range(loadings.shape[1])), *extras]]
    for place in heaviest(release, most):
        cells = [*map("{:z.3f}".format, loadings[place]), *(f"{one[place]:.6g}" for one in extras.values())]
        rows.append([shortened(release.columns[place]), *cells])
    return rows


def fact_rows(release: ReleaseData) -> list[list[str]]:
    """What the release says of each direction: one row a fact, which its first cell names."""
    facts = {}
    if release.variance_shares is not None:
        shares, measured = release.variance_shares, release.diagnostics["measured_shares"]
        facts["variance share"] = [f"{one:.1%}{'*' * (at >= measured)}" for at, one in enumerate(shares)]
    if release.scree:
        facts["variance"] = [f"{variance:.4g}" for variance in release.scree["variances"]]
    if release.angle_errors is not None:
        facts["angle error (degrees)"] = [f"{angle:.2g}" for angle in release.angle_errors]
        facts["reading"] = readings(release)
    return [[name, *cells[: min(release.k, _MOST_DIRECTIONS)]] for name, cells in facts.items()]


def notes(release: ReleaseData, most: int) -> Iterator[str]:
    """What must be read with the table of at most this many columns."""
    if len(release.columns) > most:
        yield f"Shown: the {most} heaviest of {len(release.columns):,} columns."
    if release.k > _MOST_DIRECTIONS:
        yield f"Shown: the first {_MOST_DIRECTIONS} of {release.k} directions."
    if release.variance_shares is not None and release.diagnostics["measured_shares"] < release.k:
        yield "A share marked * is a model's. It can be far off unless the data is roughly bell-shaped."
    if release.angle_errors is not None:
        holds = "holds, to within a degree, about nine times in ten"
        yield f"The angle error {'covers the noise only' if 'upgraded_from' in release.diagnostics else holds}."


def step_rows(steps: Sequence[Any]) -> list[list[str]]:
    """A header, then a row for each step."""
    rows = [["noise by step", "share", "sensitivity", "sigma"]]
    for step in steps:
        share = f"{step['share']:.1%}" if step["share"] >= 0.0005 else "<0.1%"
        rows.append([step["name"], share, f"{step['sensitivity']:.4g}", f"{step['sigma']:.4g}"])
    return rows


def _parts(release: ReleaseData) -> int:
    """How many fits were merged into it, or 0."""
    return release.privacy.get("parts", 0) if release.privacy else 0


def _behind(release: ReleaseData) -> list[Any]:
    return cost.lineage(release.privacy, release.provenance) if release.privacy else []
