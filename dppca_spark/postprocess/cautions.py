"""A release's warnings, worded from released values alone."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dppca_spark.postprocess.eigen import noise_floor

_MORE = "More rows or a larger epsilon would help."


def about_scale(names: Sequence[str], spreads: np.ndarray, rough: np.ndarray) -> list[str]:
    if not spreads.any():
        return [
            "No column's spread stood out from the noise: the table is too small for this budget, or constant. "
            f"The columns were left unscaled (scale 1). {_MORE} A public scale costs nothing."
        ]
    return _about(
        names,
        spreads == 0,
        "Left out (scale 0): {}. No spread stood out from the noise, as in a column that is constant or nearly so, "
        "or a table too small for this budget.",
    ) + _about(
        names, rough, "The scale of {} is rough: it comes from counts of magnitudes, as noise hid the rest."
    )


def about_constants(names: Sequence[str], scale: np.ndarray) -> list[str]:
    return _about(names, scale == 0, "Left out (scale 0) as constant: {}.")


def about_centre(
    names: Sequence[str], known: np.ndarray, borrowed: np.ndarray, scale: np.ndarray | None
) -> list[str]:
    missing = ~known if scale is None else ~known & (scale > 0)
    return _about(
        names, missing, f"No centre stood out from the noise for {{}}, so 0 is used. {_MORE}"
    ) + _about(
        names,
        known & borrowed,
        "No spread stood out from the noise for {}, so its centre is only as fine as the widest column's.",
    )


def about_scree(spreads: np.ndarray, rough: np.ndarray, framed: bool) -> list[str]:
    names = [f"pc{index + 1}" for index in range(len(spreads))]
    frame = " The histogram's frame is then a guess." if framed else ""
    unheld = (spreads > 1e150) | ((spreads > 0) & (spreads < 1e-150))
    return [
        *_about(
            names,
            spreads == 0,
            f"No variance stood out from the noise along {{}}, so it counts as 0.{frame} {_MORE}",
        ),
        *_about(names, rough, "The variance along {} is rough: it comes from counts of magnitudes."),
        *_about(
            names, unheld, f"The variance along {{}} is beyond the range of floats.{frame} Use --standardize."
        ),
    ]


def about_gap(eigenvalues: np.ndarray, k: int, sigma: float) -> list[str]:
    floor = noise_floor(sigma, len(eigenvalues))
    if k == len(eigenvalues) or (gap := eigenvalues[k - 1] - eigenvalues[k]) > floor:
        return []
    return [
        f"The gap below eigenvalue {k} ({gap:.2g}) is within the noise ({floor:.2g}), so direction {k} may be "
        f"mixed with later ones. {_MORE} Another k may have a clearer gap."
    ]


def about_delta(delta: float, rows: int, epsilon_at_safe_delta: float) -> list[str]:
    if delta < 1 / rows:
        return []
    return [
        f"delta ({delta:g}) is not below 1/n, which on its own is a weak promise. The same noise also gives "
        f"epsilon {epsilon_at_safe_delta:.3g} at delta = 1/(10n) = {0.1 / rows:.3g}."
    ]


def _about(names: Sequence[str], which: np.ndarray, sentence: str) -> list[str]:
    chosen = [f'"{names[index]}"' for index in np.flatnonzero(which).tolist()]
    more = f" and {len(chosen) - 10} more" if len(chosen) > 10 else ""
    return [sentence.format(", ".join(chosen[:10]) + more)] if chosen else []
