"""A release of an older format as one of the newest. What it holds stays as it is, and what it lacks is worked out."""

import hashlib
import json
from typing import Any

import numpy as np

from dppca_spark.methods.moments import Moments
from dppca_spark.release import cost
from dppca_spark.release.records import ABOUT_PRIVACY, ProvenanceRecord

FORMAT_VERSION = 4

NO_PROVENANCE = dict.fromkeys(ProvenanceRecord.__required_keys__) | {"public_steps": False, "earlier": []}
_NULL_IN_FORMAT_1 = ["estimator", "categories", "array_names", "provenance", "diagnostics", "moments", "sign"]
_NULL_IN_FORMAT_1 += ["center", "scale", "variance_shares", "angle_errors", "pairs", "privacy", "scree"]
_NULL_IN_FORMAT_1 += ["histogram", "alignment"]

# The first version's warnings have no codes. Those that `merge`, `with_k` or the page act on are known by a phrase
# from their start, so the one that comes first in a text is not part of a column's name.
_PHRASES = {
    "public_only": ("shows through this one", "A part was shaped by", "A part was aligned to"),
    "unit_in_partitions": ("The stated epsilon is for an ID",),
    "weak_budget": ("An epsilon of", "is not below 1/n"),
    "stale_start": ("Many rows lie beyond the radius",),
    "rare_variance": ("Clipping may", "lie so far out", "were clipped", "These columns are very skewed"),
    "small_gap": ("The gap below eigenvalue",),
    "one_column": ("One column makes up",),
    "beyond_floats": ("The variances lie beyond",),
    "left_out": ("Left out (scale 0)",),
    "overlap": ("Some parts are of the same partition",),
}


def upgrade(old: dict[str, Any]) -> dict[str, Any]:
    """The content in the newest format. If it is damaged, this may raise whatever a missing or odd value causes."""
    if (version := old["format_version"]) == FORMAT_VERSION:
        return old
    if version == 1:
        lacking = {"on_invalid": "error", "array_lengths": {}, "ignored_columns": []}
        old = dict.fromkeys(_NULL_IN_FORMAT_1) | lacking | old
        old["estimator"] = old["estimator"] or ("kendall" if old["privacy"] else None)
    elif not (old["provenance"] and old["diagnostics"]):
        raise ValueError
    new: dict[str, Any] = dict.fromkeys(("column_choice", "long_form", "missing_values", "margins")) | old
    new |= {"format_version": FORMAT_VERSION, "found_labels": [], "types": {}, "provenance": _provenance(old)}
    new["privacy"] = old["privacy"] and _privacy(old, new["provenance"])
    new["diagnostics"] = _diagnostics(old) | {"upgraded_from": version}
    if sums := old["moments"]:
        new["diagnostics"] |= _lent(sums, old)
    return new | {"moments": _moments(old)}


def _moments(old: dict[str, Any]) -> dict[str, Any] | None:
    """Only a covariance has them now. An exact one had none, as its matrix held them."""
    if old["estimator"] == "classical":
        return Moments.from_format_3(old).to_dict()
    if old["method"] != "covariance":
        return None
    scale = np.ones(len(old["columns"])) if old["scale"] is None else np.array(old["scale"], float)
    means, matrix = np.array(old["center"], float), np.array(old["matrix"], float)
    return Moments.of(old["columns"], old["n"], means, matrix, unit=np.where(scale > 0, scale, 1.0)).to_dict()


def _lent(sums: dict[str, Any], old: dict[str, Any]) -> dict[str, Any]:
    """What `start_from` and `merge` took from the old sums. There a scale of 0 marked a standardized column."""
    standardize = bool((np.greater(sums["units"], 0) & np.equal(sums["scale"], 0)).any())
    clipping = {key: sums[key] for key in ("radius", "cut")}
    clipping["bound"] = sums.get("weighting", {}).get("bound", 1.0)
    clipping["faded"] = (old["diagnostics"]["clipped_rows"] or 0) / max(old["n"], 2)
    given = [None if scale in (0, 1) else scale for scale in sums["scale"]]
    return {"standardize": standardize, "public_scale": given, "clipping": clipping}


def _provenance(old: dict[str, Any]) -> dict[str, Any]:
    provenance = NO_PROVENANCE | (old["provenance"] or {})
    if old["privacy"] and not old["provenance"]:
        # The name under which later releases of formats 2 and 3 list it.
        named = json.dumps([np.asarray(old["eigenvalues"], float).tolist(), None, None])
        provenance["id"] = hashlib.sha256(named.encode()).hexdigest()[:32]
        provenance["unnamed_earlier"] = bool(old["alignment"])
    return provenance


def _privacy(old: dict[str, Any], provenance: dict[str, Any]) -> dict[str, Any]:
    privacy = old["privacy"]
    lacking = {"rho": privacy["mu"] ** 2 / 2, "threshold_delta": 0.0, "delta_with_earlier": privacy["delta"]}
    # Only the first version left these out. Elsewhere their loss would change the promise.
    if not old["provenance"]:
        lacking |= {"neighbors": "replace", "n_sigma": None}
    per_unit = None if privacy["privacy_unit"] is None else privacy.get("per_unit") or "mean"
    privacy = lacking | privacy | {"per_unit": per_unit}
    if "epsilon_with_earlier" not in privacy:
        privacy = cost.with_earlier(privacy, provenance) | privacy
    return privacy


def _diagnostics(old: dict[str, Any]) -> dict[str, Any]:
    width, texts, privacy = len(old["columns"]), old["warnings"], old["privacy"]
    diagnostics = dict(old["diagnostics"] or {"clipped_rows": None, "scale_errors": None})
    if not old["diagnostics"]:
        sigmas = privacy and {step["name"]: step["sigma"] for step in privacy["steps"]}
        diagnostics["noise"] = sigmas and [sigmas["directions"]] * width
        diagnostics["measured_shares"] = width if old["method"] == "covariance" else 0
    codes, limits = diagnostics.get("codes", []), [one == "privacy" for one in diagnostics.pop("topics", [])]
    # The first version's `with_k` changes the warnings and their topics, and leaves the codes of a later one.
    in_step = len(codes) == len(texts) and [code in ABOUT_PRIVACY for code in codes] == limits
    if old["format_version"] < 3 and not in_step:
        codes = [_code(text, any(limits[place : place + 1])) for place, text in enumerate(texts)]
        diagnostics["warning_columns"] = []
    columns = diagnostics.get("warning_columns") or [[] for _ in codes]
    return diagnostics | {"codes": codes, "warning_columns": columns}


def _code(text: str, about_privacy: bool) -> str:
    found = [(text.index(one), code) for code, phrases in _PHRASES.items() for one in phrases if one in text]
    # A reservation about privacy in unknown words must still pass to the releases that build on this one.
    return min(found)[1] if found else "public_only" if about_privacy else "other"
