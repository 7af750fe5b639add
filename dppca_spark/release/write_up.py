"""An estimate as a release, with its whole cost and its warnings; and what an earlier release lends to a later one."""

import hashlib
import json
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any

import numpy as np

from dppca_spark.errors import Finding, OptionError, quoted, warn
from dppca_spark.methods import frame, kendall, margins, wide
from dppca_spark.methods.directions import decompose, how_many, principal
from dppca_spark.methods.estimate import Estimate, Start
from dppca_spark.methods.moments import Moments
from dppca_spark.options import Options
from dppca_spark.release import cost, loadings, upgrade
from dppca_spark.release.model import ReleaseData, plain
from dppca_spark.tables.layout import Layout

_ROUNDING_DEGREES = 1e-4  # Rounding alone can put this angle between two exact fits of one table.
_ONE_COLUMN = 0.9  # A squared loading from which a direction is little but that column.
_LARGE_EPSILON = 20  # Beyond it, a result may be 500 million times as likely with a person as without.
_OF_DIRECTIONS = ("small_gap", "one_column", "beyond_floats")  # They depend on k and on the scaling.
_UNMEASURED = dict.fromkeys(("clipped_rows", "usable_rows", "noise", "scale_errors"))


def write_up(
    estimate: Estimate,
    layout: Layout,
    options: Options,
    privacy: Mapping[str, Any] | None,
    provenance: Mapping[str, Any],
    earlier: Sequence[tuple[str, ReleaseData]],
    held: Collection[str],
    n: float,
) -> ReleaseData:
    """The release of a fit.

    Args:
        estimate: What the fit found.
        layout: How it read the table.
        options: What it was asked for, resolved.
        privacy: The core's receipt, or None for an exact fit.
        provenance: Those of its keys that apply, but for `id`, `version` and `earlier`.
        earlier: Each release that shaped this one, after its role: start_from, align_to or upstream.
        held: The IDs of those that the fit's ledger holds.
        n: The count of people, noisy where it is private.
    """
    facts: dict[str, Any] = {**layout.facts(), "method": options.method, "on_invalid": options.on_invalid}
    facts |= {"n": round(n), "sign": None, "pairs": estimate.diagnostics.get("pairs")}
    if "kendall" in (options.method, options.estimator):
        radii = {"radius": options.radius, "inner_radius": options.inner_radius}
        facts["sign"] = {"name": options.spatial_sign.name, "bound": options.spatial_sign.bound, **radii}
    if choice := facts["column_choice"]:
        choice |= {"places": estimate.chosen, "variance_share": estimate.diagnostics["variance_share"]}
    if not (options.scree or options.histogram):
        estimate = replace(estimate, scree=None)
    used, findings, records = earlier if privacy else (), [], []
    for role, one in used:
        records += cost.lineage(one.privacy, one.provenance, role)
        findings += [found for found in one.coded_warnings if found.code == "fitted_step"]
        if provenance.get("ledger") and (identity(one) not in held or "public_only" in one.codes):
            findings.append(_public_only("is not in this release's ledger. The ledger's total"))
    provenance = {**provenance, "earlier": cost.distinct(records)}
    release = release_of(estimate, facts, privacy, provenance, findings)
    if reference := dict(earlier).get("align_to"):
        release = with_signs_of(release, reference)
        release = replace(release, alignment=_alignment(release, reference))
    return release


def release_of(estimate: Estimate, facts: Any, privacy: Any, provenance: Any, findings: Any) -> ReleaseData:
    """The checked release of an estimate and its public `facts`, with its cost and warnings, and these `findings`."""
    provenance = {**upgrade.NO_PROVENANCE, "version": import_module("dppca_spark").__version__, **provenance}
    if privacy:
        # The ID follows from noisy values, so that no two fits share it. A merge draws no noise, and can have the
        # values of another merge. So it also follows from all the releases that it lists.
        moments = estimate.moments and [estimate.moments.count, estimate.moments.means]
        values = [estimate.eigenvalues, moments, sorted(record["id"] for record in provenance["earlier"])]
        provenance["id"] = hashlib.sha256(json.dumps(plain(values)).encode()).hexdigest()[:32]
        privacy = {**privacy, **cost.with_earlier(privacy, provenance)}
    content = facts | _results(estimate) | {"privacy": privacy, "provenance": provenance}
    content |= {"format_version": upgrade.FORMAT_VERSION, "alignment": None, "warnings": []}
    content["estimator"] = estimate.estimator if privacy else None
    content["moments"] = estimate.moments and estimate.moments.to_dict()
    content["margins"] = margins.to_dict(estimate.margins) if estimate.margins else None
    content["diagnostics"] = _UNMEASURED | estimate.diagnostics | {"codes": [], "warning_columns": []}
    release = ReleaseData.from_dict(content, "The new release")
    promise = _about_promise(release, privacy) if privacy else ()
    return _with_findings(release, [*estimate.findings, *findings, *_about_directions(release), *promise])


def analysed(like: ReleaseData, sums: Moments | kendall.Signs, k: int, share: float | None) -> Estimate:
    """These sums, post-processed as that release's were. Columns of a wide table hold this `share` of its variance."""
    if isinstance(sums, kendall.Signs):
        spherical = like.sign is None or like.sign["name"] == "spherical"
        return kendall.principal(sums, k, like.estimator, spherical)
    if share is not None:
        return wide.principal(sums, k, share)
    return principal(sums, k, is_standardized(like), public_scale(like, sums.columns))


def sums_of(release: ReleaseData) -> Moments | kendall.Signs:
    """What a release measured, which can be pooled and analysed again."""
    return release.to_moments() or kendall.Signs.stored(release)


def identity(release: ReleaseData) -> str:
    """A private release's ID, which its copies share, whatever their k and scaling."""
    return release.provenance["id"] or ""


def check_earlier(release: ReleaseData, role: str, options: Options) -> None:
    """Refuse, before the charge, an earlier release that cannot serve a fit with these options in this role."""
    name = "An earlier stage's release" if role == "upstream" else f"`{role}`"
    if options.private and (release.privacy is None or release.void):
        cause = "has a void guarantee" if release.void else "is not private"
        raise OptionError(f"{name} {cause}, and its numbers would show through. Use a private release.")
    if role != "start_from" or release.privacy is None:
        return
    other_rows = (options.per_unit == "rows") != (release.privacy["per_unit"] == "rows")
    lacks_scales = release.scale is None and options.estimator != "classical"
    differences = {
        f'`estimator="{options.estimator}"`': options.estimator not in ("kendall", release.estimator),
        "this `privacy_unit` and `per_unit`": other_rows,
        "`standardize=True`": options.standardize and lacks_scales,
    }
    for option in filter(differences.get, differences):
        raise OptionError(f"{name} has nothing to lend to {option}. Start from a release that was fitted so.")
    if release.neighbors != options.neighbors:
        warn(f'This fit will not merge with {name}, which was fitted with `neighbors="{release.neighbors}"`.')


def check_columns(release: ReleaseData, role: str, layout: Layout) -> None:
    """Refuse, before the charge, an earlier release of some other table. A series may gain and lose columns."""
    if role != "upstream" and not layout.unlisted and set(release.columns).isdisjoint(layout.columns):
        raise OptionError(f"The table has none of the columns of `{role}`. Is it the right release?")


def read_as(start: ReleaseData, options: Options, partition_by: str | None) -> Options:
    """The options, with the start's missing-value codes and categories where the user has left those unset."""
    lent: dict[str, Any] = {"missing_values": start.missing_values} if options.missing_values is None else {}
    if options.categories is None and options.columns is None and options.item_column is None:
        labels = start.column_choice["categories"] if start.column_choice else start.categories or {}
        names = [n for n in labels if n not in (*options.exclude, options.privacy_unit, partition_by)]
        lent["categories"] = {n: None if n in start.found_labels else tuple(labels[n]) for n in names}
    return options.model_copy(update=lent)


def start_of(release: ReleaseData) -> Start:
    """What `start_from` lends to a fit."""
    lent: dict[str, Any] = {"moments": release.to_moments(), "margins": margins.from_dict(release.margins)}
    lent["standardize"] = is_standardized(release)
    lent["diagnostics"] = {**(release.column_choice or {}), **release.diagnostics}
    return Start(release.estimator or "", tuple(release.columns), release.center, release.scale, **lent)


def is_standardized(release: ReleaseData) -> bool:
    return bool(release.diagnostics.get("standardize", release.scale is not None))


def public_scale(release: ReleaseData, columns: Sequence[str]) -> np.ndarray:
    """The divisor that the user gave for each of these columns, or NaN."""
    given = release.diagnostics.get("public_scale") or [None] * len(release.columns)
    return np.array([*given, None], float)[frame.by_name(release.columns, columns)]


def with_k(release: ReleaseData, k: int | float) -> ReleaseData:
    """The same release with another number of directions. It holds its whole matrix, so that costs nothing."""
    width, k = len(release.columns), Options.of({"k": 0 if k is None else k, "method": "covariance"}).k
    if k > width:
        raise OptionError(f"`k` is {k}, but the number of columns is {width}. Choose from 1 to {width}.")
    if k < 1 and (release.moments is None or release.variance_shares is None):
        raise OptionError('A share for `k` needs `estimator="classical"`. Give a whole number.')
    k = how_many(k, release.eigenvalues if release.variance_shares is None else release.variance_shares)
    if k == release.k:
        return release
    choice = release.column_choice
    again = analysed(release, sums_of(release), k, choice["variance_share"] if choice else None)
    errors = again.angle_errors
    if errors is not None and release.angle_errors is not None:
        errors = np.r_[release.angle_errors[:k], errors[release.k :]]
    # Measured variances stay. Only a covariance gives those of further directions.
    variances = release.scree["variances"][:k] if release.scree else []
    variances += again.scree[release.k :].tolist() if release.scree and again.scree is not None else []
    scree: Any = {"variances": variances} if len(variances) == k else None
    directions = np.hstack([release.directions[:, :k], decompose(release.matrix)[1][:, release.k : k]])
    changed = replace(release, k=k, directions=directions, angle_errors=errors)
    changed = replace(changed, scree=scree, histogram=release.histogram if k >= 2 else None)
    spans = {key: again.diagnostics[key] for key in {"span_errors"} & release.diagnostics.keys()}
    return _judged_again(changed, again, spans)


def with_standardize(release: ReleaseData, standardize: bool) -> ReleaseData:
    """The PCA of the same moments in other units. The ID stays, as it reveals nothing new."""
    if not isinstance(standardize, bool | np.bool_):
        raise OptionError(f"`standardize` must be True or False, not {standardize!r}.")
    moments = release.to_moments()
    if moments is None or release.column_choice:
        raise OptionError("This needs a `classical` release of all columns. Fit with `standardize`.")
    if standardize == is_standardized(release):
        return release
    scale = None if standardize else public_scale(release, release.columns)
    again = principal(moments, release.k, standardize, scale)
    again = replace(again, center=release.center, scree=again.scree if release.scree else None)
    changed = replace(release, **_results(again))
    return _judged_again(changed, again, again.diagnostics | {"standardize": bool(standardize)})


def with_signs_of(release: ReleaseData, reference: ReleaseData) -> ReleaseData:
    """The release with each direction flipped, if need be, to point as the reference's does. Its histogram follows."""
    signs, theirs = np.ones(release.k), _directions_over(reference, release.columns)[:, : release.k]
    signs[np.flatnonzero((release.directions[:, : reference.k] * theirs).sum(axis=0) < 0)] = -1
    histogram: Any = plain(release.histogram)
    for axis, edges in enumerate(("x_edges", "y_edges") if histogram else ()):
        if signs[axis] < 0:
            histogram[edges] = [-edge for edge in reversed(histogram[edges])]
            histogram["counts"] = np.flip(histogram["counts"], axis).tolist()
            for group, counts in histogram.get("groups", {}).items():
                histogram["groups"][group] = np.flip(counts, axis).tolist()
    return replace(release, directions=release.directions * signs, histogram=histogram)


def _results(estimate: Estimate) -> dict[str, Any]:
    """The keys that follow from k and the scaling."""
    keys = ("matrix", "eigenvalues", "directions", "variance_shares", "angle_errors", "center", "scale")
    results = {key: getattr(estimate, key) for key in (*keys, "histogram")}
    scree = None if estimate.scree is None else {"variances": plain(estimate.scree)}
    return results | {"columns": list(estimate.columns), "k": estimate.directions.shape[1], "scree": scree}


def _judged_again(release: ReleaseData, again: Estimate, diagnostics: Any) -> ReleaseData:
    """With the warnings that follow from the new directions, and these of their diagnostics."""
    # Only the moments of a plain fit of this version tell again which columns have rare variance.
    plain_fit = release.moments and not release.column_choice and "upgraded_from" not in release.diagnostics
    codes = (*_OF_DIRECTIONS, "rare_variance") if plain_fit else _OF_DIRECTIONS
    kept = [one for one in release.coded_warnings if one.code not in codes]
    changed = replace(release, diagnostics=release.diagnostics | diagnostics, alignment=None)
    fresh = [one for one in again.findings if one.code in codes]
    return _with_findings(changed, [*kept, *fresh, *_about_directions(changed)])


def _with_findings(release: ReleaseData, findings: Iterable[Finding]) -> ReleaseData:
    """The same release with these warnings in place of its own."""
    findings, diagnostics = list(dict.fromkeys(findings)), release.diagnostics.copy()
    diagnostics["codes"] = [one.code for one in findings]
    diagnostics["warning_columns"] = [list(one.columns) for one in findings]
    return replace(release, warnings=[one.text for one in findings], diagnostics=diagnostics)


def _about_directions(release: ReleaseData) -> Iterator[Finding]:
    """A direction that is one column alone, because that column dwarfs all that come after it.

    A standardized column that correlates with nothing also has a direction to itself, but with no more than its even
    part of the whole, and that is no fault.
    """
    shares, scaled = release.variance_shares, release.scale is not None
    weights = np.maximum(release.eigenvalues, 0) if shares is None else shares
    totals = np.full(len(weights), weights.sum()) if scaled else np.cumsum(weights[::-1])[::-1]
    squares = release.directions[:, : np.count_nonzero(weights) - 1] ** 2
    alone = (squares > _ONE_COLUMN) & (weights > _ONE_COLUMN * totals)[: squares.shape[1]]
    if release.privacy and (names := tuple(release.columns[place] for _, place in np.argwhere(alone.T))):
        text = f"A direction is little more than one column: {quoted(names)}. Leave an ID out with `exclude`."
        if not scaled and release.column_choice is None:
            text += " If it is only in larger units than the others, use `standardize=True`."
            text += " That is free with release.with_standardize()." if release.moments else ""
        yield Finding("one_column", text, names)


def _about_promise(release: ReleaseData, privacy: Any) -> Iterator[Finding]:
    """A budget so large that it means little, and earlier releases that the stated cost leaves out."""
    epsilon, delta = privacy["epsilon_with_earlier"], privacy["delta_with_earlier"]
    if epsilon > _LARGE_EPSILON or delta * release.n >= 1:
        text = f"Epsilon {epsilon:g} with delta {delta:g} promises little. Guard this release as the table."
        yield Finding("weak_budget", f"{text} Keep epsilon under {_LARGE_EPSILON}, and delta well below 1/n.")
    records = cost.lineage(privacy, release.provenance)
    if cost.protect_different_things(records):
        yield _public_only("has another privacy unit or other neighbours. The whole stated guarantee")
    elif any(record.get("unnamed_earlier") for record in records):
        yield _public_only("was not recorded, and its cost comes on top. The stated guarantee")


def _public_only(cause: str) -> Finding:
    text = f"This release builds on one that {cause} holds only if that release is already public."
    return Finding("public_only", text)


def _directions_over(release: ReleaseData, columns: Sequence[str]) -> np.ndarray:
    """Its directions over these columns, with 0 for one that it lacks."""
    return np.vstack([release.directions, np.zeros(release.k)])[frame.by_name(release.columns, columns)]


def _alignment(release: ReleaseData, reference: ReleaseData) -> Any:
    """How far the span of the shared leading directions moved, how far each turned, and whether chance explains it."""
    k = min(release.k, reference.k)
    new, old = release.directions[:, :k], _directions_over(reference, release.columns)[:, :k]
    sine = min(float(np.linalg.norm(new - old @ (old.T @ new), 2)), 1.0)
    degrees = math.degrees(math.asin(sine))
    chance = min(math.hypot(*(loadings.chance_degrees(one, k) for one in (release, reference))), 90.0)
    turns = np.degrees(np.arccos(np.minimum(np.abs((new * old).sum(axis=0)), 1.0))).tolist()
    moved = {"sine": sine, "degrees": degrees, "direction_degrees": turns}
    return moved | {"noise_degrees": chance, "beyond_noise": degrees > chance + _ROUNDING_DEGREES}
