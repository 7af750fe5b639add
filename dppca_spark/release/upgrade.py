"""A release of an older format as one of the newest. What it holds stays as it is, and what it lacks is worked out."""

from __future__ import annotations

import hashlib
import json
from typing import Any

import numpy as np

from dppca_spark.methods.moments import Moments
from dppca_spark.release import cost
from dppca_spark.release.records import TOPICS, ProvenanceRecord

FORMAT_VERSION = 4

NO_PROVENANCE = dict.fromkeys(ProvenanceRecord.__required_keys__) | {"public_steps": False, "earlier": []}
_LACKING_IN_FORMAT_1: dict[str, Any] = {
    **dict.fromkeys(("estimator", "categories", "array_names", "provenance", "diagnostics", "moments")),
    **dict.fromkeys(("center", "scale", "variance_shares", "angle_errors", "sign", "pairs", "privacy")),
    **{"scree": None, "histogram": None, "alignment": None, "on_invalid": "error"},
    **{"array_lengths": {}, "ignored_columns": []},
}

# The first version's warnings have no codes. Each phrase is from the start of its warning, so the one that comes first
# in a text is not part of a column's name.
_PHRASES = {
    "public_only": ("shows through this one", "A part was shaped by", "A part was aligned to"),
    "unit_in_partitions": ("The stated epsilon is for an ID",),
    "large_epsilon": ("An epsilon of",),
    "large_delta": ("is not below 1/n",),
    "fallback": ("The table is too small for the", "estimator found no centre"),
    "stale_start": ("Many rows lie beyond the radius",),
    "uneven_columns": ("These columns are very skewed",),
    "far_rows": ("of the rows lie so far out",),
    "rare_variance": ("Clipping may have cut off",),
    "rising_variances": ("A later direction holds",),
    "small_gap": ("The gap below eigenvalue",),
    "one_column": ("One column makes up",),
    "beyond_floats": ("The variances lie beyond",),
    "clipped_variance": ("The few rows that were clipped",),
    "hidden_variance": ("The variance along", "No variance stood out"),
    "unscaled": ("No column's spread stood out",),
    "left_out": ("Left out (scale 0)",),
    "rough_scale": ("The scale of",),
    "many_clipped": ("of the rows were clipped",),
    "no_center": ("No centre stood out",),
    "rough_center": ("No spread stood out from the noise for",),
    "maybe_empty": ("The number of rows is within",),
    "overlap": ("Some parts are of the same partition",),
}


def upgrade(old: dict[str, Any]) -> dict[str, Any]:
    """The content in the newest format. If it is damaged, this may raise whatever a missing or odd value causes."""
    version = old["format_version"]
    if version == FORMAT_VERSION:
        return old
    if version == 1:
        old = _LACKING_IN_FORMAT_1 | old
        old["estimator"] = old["estimator"] or ("kendall" if old["privacy"] else None)
    elif not (old["provenance"] and old["diagnostics"]):
        raise ValueError
    new: dict[str, Any] = dict.fromkeys(("column_choice", "long_form", "missing_values", "margins")) | old
    new |= {"format_version": FORMAT_VERSION, "found_labels": [], "types": {}, "provenance": _provenance(old)}
    new["privacy"] = old["privacy"] and _privacy(old, new["provenance"])
    new["diagnostics"] = _diagnostics(old) | {"upgraded_from": version}
    if sums := old["moments"]:
        new["diagnostics"] |= _lent(sums, old)
    new["moments"] = _moments(old)
    return new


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
    width, texts = len(old["columns"]), old["warnings"]
    steps = {step["name"]: step for step in old["privacy"]["steps"]} if old["privacy"] else None
    diagnostics = old["diagnostics"] or {
        "asked": old["estimator"],
        "measured_shares": width if old["method"] == "covariance" else 0,
        "clipped_rows": None,
        "noise": steps and [steps["directions"]["sigma"]] * width,
        "scale_errors": None,
        "topics": [],
    }
    codes, topics = diagnostics.get("codes", []), diagnostics["topics"]
    # The first version's `with_k` changes the warnings and their topics, and leaves the codes of a later one.
    in_step = all(TOPICS.get(code, topic) == topic for code, topic in zip(codes, topics, strict=False))
    if old["format_version"] < 3 and not (len(codes) == len(texts) and in_step):
        codes = [_code(text, topics[place : place + 1] == ["privacy"]) for place, text in enumerate(texts)]
        diagnostics = diagnostics | {"warning_columns": []}
    if len(topics) != len(codes):
        topics = [TOPICS.get(code, "directions") for code in codes]
    columns = diagnostics.get("warning_columns") or [[] for _ in codes]
    return diagnostics | {"codes": codes, "topics": topics, "warning_columns": columns}


def _code(text: str, about_privacy: bool) -> str:
    found = [(text.index(one), code) for code, phrases in _PHRASES.items() for one in phrases if one in text]
    # A reservation about privacy in unknown words must still pass to the releases that build on this one.
    return min(found)[1] if found else "public_only" if about_privacy else "other"
