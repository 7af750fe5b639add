"""A table's means and covariance with the law of their errors: what a `classical` release stores, pools and redraws.

Everything here is post-processing. The draws protect nothing: they use numpy with a fixed seed, so that a release
always gives the same answers.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from dppca_spark.core.batch import LARGEST
from dppca_spark.core.queries import from_triangle, triangle
from dppca_spark.methods.frame import ROUNDING, TINY, Frame, blend, by_name

_CLEAR_SIGMAS = 4
"""A column in which nothing else stood out is constant, unless its variance is so many times its noise."""
_VANISHED_SIGMAS = 25
"""A column that varied in the frame, and shows nothing now, is constant only if it should have shown so clearly.

That allows for a frame whose variance is four times too large, and then for bad luck.
"""
_ROUGH_ERROR = 0.4
"""The relative error of a variance that is known from the frame alone."""
_FAR_ROW, _LOSS = 0.7, 5.0
"""The sizes of what clipping does in a draw. They are set so that the errors hold on real tables."""
_LEAST_PRESENT = 1e-9


@dataclass(frozen=True)
class Moments:
    """The covariance is `matrix * outer(unit, unit)`, so no square leaves the range of floats.

    `matrix` is as measured, so its noise averages out when parts are pooled. `deviations` and `correlations` are the
    best estimates that follow from it. The fields after `present` are in `unit`s, and 0 where nothing is in doubt.
    """

    columns: tuple[str, ...]
    count: float
    """The rows. Those of a person who was scaled down count for less."""
    people: float
    """How many independent rows would be as steady."""
    means: np.ndarray
    unit: np.ndarray
    matrix: np.ndarray
    present: np.ndarray
    """Each column's share of cells that are not missing. At 0 the column is unknown."""
    noise: np.ndarray
    """The noise on matrix[i, j] has the deviation noise[i] * noise[j], and 1 / sqrt(2) of that if i != j."""
    mean_noise: np.ndarray
    rough: np.ndarray
    """The variance that the frame showed, or 0 if nothing stood out there."""
    clipped: np.ndarray
    """The variance that may lie in what was clipped. Its size and direction are unknown, so the draws vary both."""
    uneven: np.ndarray
    """How far the rows that have a column's cell may differ from the others, as a relative error of its entries."""
    frame: Frame | None = None
    """How the rows were centered, scaled and clipped, for `start_from`."""

    @classmethod
    def of(
        cls, columns: Sequence[str], count: float, means: np.ndarray, matrix: np.ndarray, **given: Any
    ) -> Moments:
        """Exact moments of complete, independent rows in their own units, but for the fields that are `given`."""
        ones = np.ones(len(means))
        exact: dict[str, Any] = dict.fromkeys(_ERRORS, 0 * ones)
        exact |= {"people": count, "unit": ones, "present": ones}
        return cls(tuple(columns), count, means=means, matrix=matrix, **exact | given)

    @cached_property
    def spreads(self) -> np.ndarray:
        """The deviations in `unit`s. A variance that the noise blurs leans on the frame's."""
        measured, noise = np.diag(self.matrix), self.noise**2
        leaning = np.maximum(blend(self.rough, _ROUGH_ERROR * self.rough, measured, noise), noise)
        vanished = (measured < 2 * noise) & (self.rough > _VANISHED_SIGMAS * noise)
        variances = leaning * np.where(self.rough > 0, ~vanished, measured > _CLEAR_SIGMAS * noise)
        spreads = np.sqrt(variances) * (self.present > 0)
        with np.errstate(over="ignore"):
            return spreads * (spreads * self.unit > ROUNDING * np.abs(self.means))

    @property
    def deviations(self) -> np.ndarray:
        """Each column's standard deviation. It is 0 for a column that is constant, up to rounding, or unknown."""
        with np.errstate(over="ignore"):
            return np.minimum(self.spreads * self.unit, LARGEST)

    @cached_property
    def correlations(self) -> np.ndarray:
        """A constant column is uncorrelated. Noise and missing cells can leave eigenvalues below 0."""
        spreads = np.where(self.spreads > 0, self.spreads, np.inf)
        correlations = self.matrix / spreads
        correlations /= spreads[:, None]
        np.fill_diagonal(correlations, 1.0)
        return np.clip(correlations, -1, 1, out=correlations)

    @property
    def correlation_noise(self) -> np.ndarray:
        """The noise on correlations[i, j] has about the deviation this[i] * this[j] / sqrt(2)."""
        return self.noise / np.where(self.spreads > 0, self.spreads, np.inf)

    def draws(self, number: int, seed: int = 0) -> Iterator[Moments]:
        """What the table's true moments may be, given the noise, the clipping and the missing cells.

        This is the one bootstrap behind all errors. It does not redraw the rows: the table is the population.
        A draw has three parts. Each entry gets an error of its own. What was clipped unseen comes back as one far
        row. And each column is stretched, since clipping takes more from some than from others.
        """
        random, width, spreads = np.random.default_rng(seed), len(self.columns), self.spreads
        deviations = np.outer(self.uneven * spreads, spreads) ** 2 / 2
        deviations = np.sqrt(deviations + deviations.T + np.outer(self.noise, self.noise / 2) ** 2)
        mean_noise = self.mean_noise + self.uneven * spreads
        tails = self.clipped / np.maximum(spreads**2, self.clipped / 100 + TINY)
        far = _FAR_ROW * np.minimum(tails, np.sqrt(tails)) * spreads
        losses = _LOSS * self.uneven + np.sqrt(tails.clip(0, 1)) / 5
        for _ in range(number):
            row, shifts, stretches = random.standard_normal((3, width))
            drawn = random.standard_normal((width, width))
            drawn *= deviations  # In place, since a matrix can have 134 MB.
            drawn += np.outer(far * row, far * row / 2)
            drawn += drawn.T
            drawn += self.matrix
            drawn *= np.outer(np.exp(losses * stretches), np.exp(losses * stretches))
            yield replace(self, means=self.means + mean_noise * shifts * self.unit, matrix=drawn)

    def without_constants(self) -> Moments:
        """The same, but a column in which nothing stands out lies exactly on the frame's center."""
        center = self.frame.center if self.frame else self.means
        near = np.abs(self.means - center) < _CLEAR_SIGMAS * self.mean_noise * self.unit
        return replace(self, means=np.where(near & (self.spreads == 0), center, self.means))

    def taken(self, columns: Sequence[str]) -> Moments:
        """The moments of these columns, in their order. One that is not here is unknown."""
        if tuple(columns) == self.columns:
            return self
        places = by_name(self.columns, columns)
        values = {name: np.append(getattr(self, name), 0.0)[places] for name in _BY_COLUMN}
        values["unit"] = np.maximum(values["unit"], TINY)
        matrix = np.pad(self.matrix, (0, 1))[np.ix_(places, places)]
        return Moments(tuple(columns), self.count, self.people, matrix=matrix, frame=None, **values)

    def to_dict(self) -> dict[str, Any]:
        """Numbers and arrays. The columns' names are the release's."""
        content = {name: getattr(self, name) for name in ("count", "people", *_BY_COLUMN)}
        frame = self.frame and {key.name: getattr(self.frame, key.name) for key in fields(Frame)}
        return content | {"matrix": triangle(self.matrix), "frame": frame}

    @classmethod
    def from_dict(cls, content: Mapping[str, Any], columns: Sequence[str]) -> Moments:
        """Raises ValueError, TypeError or KeyError for content that `to_dict` cannot have written."""
        width, frame = len(columns), content["frame"]
        values = {name: _numbers(content[name], width) for name in _BY_COLUMN}
        values |= {name: _numbers(content[name], None) for name in ("count", "people")}
        if min(values["unit"].min(), values["count"], values["people"]) <= 0:
            raise ValueError("the moments' counts and units must be positive")
        if frame is not None:
            sizes = {key.name: None if key.type == "float" else width for key in fields(Frame)}
            frame = Frame(**{name: _numbers(frame[name], size) for name, size in sizes.items()})
        matrix = from_triangle(_numbers(content["matrix"], width * (width + 1) // 2))
        return cls(tuple(columns), matrix=matrix, frame=frame, **values)

    @classmethod
    def from_format_3(cls, release: Mapping[str, Any]) -> Moments:
        """From a `classical` release of format 2 or 3, which kept the sums of y and yy' in a clipping ball.

        A column that it left out becomes constant.
        """
        old = release["moments"]
        origin, units, sums = (np.array(old[name], dtype=float) for name in ("origin", "units", "sums"))
        rows, used = max(old["count"], 2.0), units > 0
        shift = sums / rows * used
        matrix = from_triangle(np.array(old["outer"])) * np.outer(used, used) / rows - np.outer(shift, shift)
        reach = np.where(used, units * old["radius"], np.maximum(ROUNDING * np.abs(origin), TINY))
        # Rows of a wide table were shortened along some axes, so the noise was stretched along them.
        stretch = np.reshape(old["axes"], (len(units), -1)) ** 2 @ (1 / np.array(old["factors"]) ** 2 - 1)
        errors = {"noise": np.sqrt(old["sigma"] / rows * (1 + stretch)) * used}
        errors["mean_noise"] = old["sum_sigma"] / rows * used
        errors["rough"] = (np.array(old["deviations"]) * used / reach) ** 2
        people, means = old.get("weighting", {}).get("effective_units", rows), origin + shift * reach
        return cls.of(release["columns"], rows, means, matrix, people=people, unit=reach, **errors)


_ERRORS = ("noise", "mean_noise", "rough", "clipped", "uneven")
_BY_COLUMN = ("means", "unit", "present", *_ERRORS)


def _numbers(content: Any, size: int | None) -> Any:
    values = np.array(content, dtype=float)
    if values.shape != (() if size is None else (size,)) or not np.isfinite(values).all():
        raise ValueError("the moments do not fit the columns, or are not finite")
    return float(values) if size is None else values


def pooled(parts: Sequence[Moments]) -> Moments:
    """The moments of all the parts' rows together, over all their columns. The parts may be pooled ones.

    Each entry is pooled over the parts that have both of its columns, so a column that is constant, empty or absent
    in one part is still right in the whole.
    """
    columns = tuple(dict.fromkeys(name for part in parts for name in part.columns))
    parts = [part.taken(columns) for part in parts]
    count = sum(part.count for part in parts)

    def stacked(name: str) -> np.ndarray:
        return np.array([getattr(part, name) for part in parts])

    filled = stacked("present") * (stacked("count") / count)[:, None]
    known, present = filled > 0, filled.sum(axis=0)
    weights = filled / np.maximum(present, _LEAST_PRESENT)
    # Offsets from one part's mean keep their digits under a large common offset.
    origin = np.take_along_axis(stacked("means"), filled.argmax(axis=0)[None], axis=0)[0]
    means = origin + (weights * (stacked("means") - origin)).sum(axis=0)
    shifts = (stacked("means") - means) * known
    unit = np.maximum(np.maximum(stacked("unit") * known, np.abs(shifts)).max(axis=0), TINY)
    shifts, ratios = shifts / unit, stacked("unit") * known / unit

    products, firsts, pairs = np.zeros((3, len(columns), len(columns)))
    for part, share, shift, ratio in zip(parts, filled, shifts, ratios, strict=True):
        both = np.outer(share, part.present)
        np.fill_diagonal(both, share)
        products += both * (part.matrix * np.outer(ratio, ratio) + np.outer(shift, shift))
        firsts += both * shift[:, None]
        pairs += both
    pairs = np.maximum(pairs, _LEAST_PRESENT)
    firsts /= pairs

    def mean(values: np.ndarray) -> np.ndarray:
        return (weights * values).sum(axis=0)

    mean_noises = stacked("mean_noise") * ratios
    variance_noises = (stacked("noise") * ratios) ** 4 + (2 * shifts * mean_noises) ** 2
    rough = mean(stacked("rough") * ratios**2)
    people = count**2 / sum(part.count**2 / part.people for part in parts)
    matrix = products / pairs - firsts * firsts.T
    return replace(
        Moments.of(columns, count, means, matrix, people=people, unit=unit, present=np.minimum(present, 1.0)),
        noise=mean(weights * variance_noises) ** 0.25,
        mean_noise=np.sqrt(mean(weights * mean_noises**2)),
        rough=np.where(rough > 0, rough + mean(shifts**2), 0.0),
        clipped=mean(stacked("clipped") * ratios**2),
        uneven=mean(stacked("uneven")),
    )
