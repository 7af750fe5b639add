"""An estimate as a release, with its whole cost; and what an earlier release lends to a later one."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any

import numpy as np

from dppca_spark.errors import OptionError
from dppca_spark.methods import kendall, margins, wide
from dppca_spark.methods.directions import decompose, how_many, principal
from dppca_spark.methods.estimate import Estimate, Start
from dppca_spark.methods.frame import by_name
from dppca_spark.methods.moments import Moments
from dppca_spark.options import Options
from dppca_spark.release import checks, cost
from dppca_spark.release.checks import R
from dppca_spark.release.model import ReleaseData, plain
from dppca_spark.release.records import EarlierRecord
from dppca_spark.release.upgrade import FORMAT_VERSION, NO_PROVENANCE
from dppca_spark.tables.layout import Layout

_ROUNDING_DEGREES = 1e-4  # Rounding alone can put this angle between two exact fits of one table.
_CHANCE_SIGMAS = 3  # Chance passes a typical tilt by so many deviations about once in 100, at most.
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
    used = earlier if privacy else ()
    records = distinct(record for role, release in used for record in lineage(release, role))
    release = release_of(estimate, facts, privacy, {**provenance, "earlier": records})
    if reference := dict(earlier).get("align_to"):
        release = with_signs_of(release, reference)
        release = replace(release, alignment=_alignment(release, reference))
    doubts = [found for _, one in used for found in one.coded_warnings if found.code == "fitted_step"]
    all_held = all(identity(one) in held and "public_only" not in one.codes for _, one in used)
    outside_ledger = bool(provenance.get("ledger")) and not all_held
    return checks.with_warnings(release, [*estimate.findings, *doubts], outside_ledger)


def release_of(estimate: Estimate, facts: Mapping[str, Any], privacy: Any, provenance: Any) -> ReleaseData:
    """The checked release of an estimate and of its public `facts`, with its cost but no warnings yet."""
    provenance = {**NO_PROVENANCE, "version": import_module("dppca_spark").__version__, **provenance}
    if privacy:
        provenance["id"] = _name(estimate, provenance["earlier"])
        privacy = {**privacy, **cost.with_earlier(privacy, provenance)}
    estimator = estimate.estimator if privacy else None
    unwarned: dict[str, Any] = {"codes": [], "topics": [], "warning_columns": []}
    content = {
        **facts,
        **_results(estimate),
        "format_version": FORMAT_VERSION,
        "estimator": estimator,
        "columns": estimate.columns,
        "privacy": privacy,
        "provenance": provenance,
        "histogram": estimate.histogram,
        "alignment": None,
        "moments": estimate.moments and estimate.moments.to_dict(),
        "margins": margins.to_dict(estimate.margins) if estimate.margins else None,
        "warnings": [],
        "diagnostics": {**_UNMEASURED, **estimate.diagnostics, "asked": estimator, **unwarned},
    }
    return ReleaseData.from_dict(content, "The new release")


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


def lineage(release: ReleaseData, role: str) -> list[EarlierRecord]:
    """The entries of a private release in this role, and of all that shaped it in turn."""
    assert release.privacy
    records = [cost.record_of(release.privacy, release.provenance, role)]
    for record in release.provenance["earlier"]:
        if not record.get("in_fold"):
            records.append({**record, "role": "part" if role == record["role"] == "part" else "ancestor"})
    return records


def distinct(records: Iterable[EarlierRecord]) -> list[EarlierRecord]:
    """Each release once, in the first role that it has other than an ancestor's. Ancestors come last."""
    first: dict[str, EarlierRecord] = {}
    for record in sorted(records, key=lambda record: record["role"] == "ancestor"):
        first.setdefault(record["id"], record)
    return list(first.values())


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


def check_columns(release: ReleaseData, role: str, layout: Layout) -> None:
    """Refuse, before the charge, an earlier release of some other table. A series may gain and lose columns."""
    if role != "upstream" and not layout.unlisted and set(release.columns).isdisjoint(layout.columns):
        raise OptionError(f"The table has none of the columns of `{role}`. Is it the right release?")


def start_of(release: ReleaseData) -> Start:
    """What `start_from` lends to a fit."""
    return Start(
        release.estimator or "",
        tuple(release.columns),
        release.center,
        release.scale,
        release.to_moments(),
        margins.from_dict(release.margins),
        np.array(release.column_choice["places"]) if release.column_choice else None,
        is_standardized(release),
        {**(release.column_choice or {}), **release.diagnostics},
    )


def is_standardized(release: ReleaseData) -> bool:
    return bool(release.diagnostics.get("standardize", release.scale is not None))


def public_scale(release: ReleaseData, columns: Sequence[str]) -> np.ndarray:
    """The divisor that the user gave for each of these columns, or NaN."""
    given = release.diagnostics.get("public_scale") or [None] * len(release.columns)
    return np.array([*given, None], float)[by_name(release.columns, columns)]


def with_k(release: R, k: int | float) -> R:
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
    changed = replace(
        release,
        k=k,
        directions=np.hstack([release.directions[:, :k], decompose(release.matrix)[1][:, release.k : k]]),
        angle_errors=errors,
        scree={"variances": variances} if len(variances) == k else None,
        histogram=release.histogram if k >= 2 else None,
    )
    spans = {key: value for key, value in again.diagnostics.items() if key == "span_errors"}
    return _judged_again(changed, again, spans if "span_errors" in release.diagnostics else {})


def with_standardize(release: R, standardize: bool) -> R:
    """The PCA of the same moments in other units. The ID stays, as it reveals nothing new."""
    if not isinstance(standardize, bool | np.bool_):
        raise OptionError(f"`standardize` must be True or False, not {standardize!r}.")
    moments = release.to_moments()
    if moments is None or release.column_choice:
        raise OptionError(
            "Only a `classical` release of all columns can be rescaled. Fit with `standardize`."
        )
    if standardize == is_standardized(release):
        return release
    scale = None if standardize else public_scale(release, release.columns)
    again = principal(moments, release.k, standardize, scale)
    again = replace(again, center=release.center, scree=again.scree if release.scree else None)
    changed = replace(release, **_results(again), histogram=None)
    return _judged_again(changed, again, again.diagnostics | {"standardize": bool(standardize)})


def with_signs_of(release: R, reference: ReleaseData) -> R:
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
    scree = None if estimate.scree is None else {"variances": plain(estimate.scree)}
    return {key: getattr(estimate, key) for key in keys} | {"k": estimate.directions.shape[1], "scree": scree}


def _judged_again(release: R, again: Estimate, diagnostics: Any) -> R:
    """With the warnings that follow from the new directions, and these of their diagnostics."""
    kept = [one for one in release.coded_warnings if one.code not in checks.OF_DIRECTIONS]
    changed = replace(release, diagnostics=release.diagnostics | diagnostics, alignment=None)
    fresh = [one for one in again.findings if one.code in checks.OF_DIRECTIONS]
    return checks.with_findings(changed, [*kept, *fresh, *checks.about_directions(changed)])


def _name(estimate: Estimate, earlier: Sequence[EarlierRecord]) -> str:
    """A name that follows from noisy values, so that no two fits share it.

    A merge draws no noise, and can have the values of another merge. So the name also follows from all that it lists.
    """
    moments = estimate.moments and [estimate.moments.count, estimate.moments.means]
    values = [estimate.eigenvalues, moments, sorted(record["id"] for record in earlier)]
    return hashlib.sha256(json.dumps(plain(values)).encode()).hexdigest()[:32]


def _directions_over(release: ReleaseData, columns: Sequence[str]) -> np.ndarray:
    """Its directions over these columns, with 0 for one that it lacks."""
    return np.vstack([release.directions, np.zeros(release.k)])[by_name(release.columns, columns)]


def _alignment(release: ReleaseData, reference: ReleaseData) -> Any:
    """How far the span of the shared leading directions moved, how far each turned, and whether chance explains it."""
    k = min(release.k, reference.k)
    new, old = release.directions[:, :k], _directions_over(reference, release.columns)[:, :k]
    sine = min(float(np.linalg.norm(new - old @ (old.T @ new), 2)), 1.0)
    degrees = math.degrees(math.asin(sine))
    chance = min(math.hypot(_chance(release, k, _rescaling(release, reference)), _chance(reference, k)), 90.0)
    return {
        "sine": sine,
        "degrees": degrees,
        "direction_degrees": np.degrees(np.arccos(np.minimum(np.abs((new * old).sum(axis=0)), 1.0))).tolist(),
        "noise_degrees": chance,
        "beyond_noise": degrees > chance + _ROUNDING_DEGREES,
    }


def _rescaling(release: ReleaseData, reference: ReleaseData) -> float:
    """The mean squared relative difference of their scales. g-DPPCA alone cannot correct its noisy scales."""
    if release.estimator != "kendall" or release.scale is None or reference.scale is None:
        return 0.0
    theirs = np.append(reference.scale, 0.0)[by_name(reference.columns, release.columns)]
    used = (theirs > 0) & (release.scale > 0)
    return float((np.log(release.scale[used] / theirs[used]) ** 2).sum()) / len(used)


def _chance(release: ReleaseData, k: int, rescaling: float = 0.0) -> float:
    """The degrees by which the first k directions' span is rarely off, through noise and the luck of the rows.

    To first order, an error between two eigenvectors tilts one towards the other by that error over their gap.
    """
    size, width = np.abs(release.eigenvalues).max() or 1.0, len(release.columns)
    values = np.maximum(release.eigenvalues / size, 0)
    noise = np.zeros(width) if release.noise is None else release.noise / size
    people = max(release.moments["people"] if release.moments else release.n, 2)
    top, rest = values[:k], values[k:, None]
    from_scales = rescaling / width * (top + rest) ** 2
    errors = np.sqrt(noise[:k] * noise[k:, None] / 2 + top * rest / people + from_scales)
    tilts = errors / np.maximum(top - rest, 1e-100)
    return math.degrees(math.atan(np.linalg.norm(tilts) + _CHANCE_SIGMAS * tilts.max(initial=0.0)))
