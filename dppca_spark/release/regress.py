"""`regress`: a linear model of one column on others, solved from the released covariance."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from dppca_spark.errors import Finding, OptionError, printable, suggestion, warn
from dppca_spark.methods.moments import Moments
from dppca_spark.options import Reading
from dppca_spark.release import score
from dppca_spark.release.loadings import frame, moments_of, redrawn, scaled_deviations, standard_errors_for
from dppca_spark.release.model import ReleaseData

_SWAMPED = 0.05  # Noise that costs this much of R² is worth a warning.
_ROUNDING = 1e-10  # In an exact matrix of correlations, a smaller eigenvalue is 0 but for rounding.
_CLIPPING = 0.02  # Clipping a rare label's rows can take so much off the sum of a category's shares.
_BIASES = (
    "rare_variance",
    "stale_start",
    "skipped_rows",
    "overlap",
    "upstream_step",
)  # A model inherits these.
_MOST_NAMED = 10


@dataclass(frozen=True, eq=False, repr=False)
class Answer:
    """What a regression and a comparison share: warnings, and the mark of a release that is not private."""

    findings: Sequence[Finding]
    caveat: str | None
    """If a release behind it is exact or void, a sentence that says so."""

    def __post_init__(self) -> None:
        for text in self.warnings:
            warn(text)

    @property
    def warnings(self) -> list[str]:
        return [finding.text for finding in self.findings]

    @property
    def codes(self) -> list[str]:
        """A stable code for each warning."""
        return [finding.code for finding in self.findings]

    def describe(self) -> str:
        """As text, without the warnings."""
        return "\n".join(map(printable, [self.caveat, "", *self._lines()] if self.caveat else self._lines()))

    def _lines(self) -> list[str]:
        raise NotImplementedError

    def _notes(self) -> dict[str, Any]:
        return {"caveat": self.caveat, "warnings": self.warnings, "codes": self.codes}

    def __repr__(self) -> str:
        return "\n".join([self.describe(), *(f"Warning: {printable(text)}" for text in self.warnings)])


@dataclass(frozen=True, eq=False, repr=False)
class Regression(Answer):
    """A linear model from `Release.regress`. It is as private as its release, and prints as a table.

    >>> model = release.regress("a")
    >>> model.target, model.predictors
    ('a', ['b', 'c'])
    """

    release: ReleaseData
    target: str
    predictors: list[str]
    baselines: list[str]
    """The labels that the others of their category are measured from. Their coefficient is 0."""
    k: int | None
    intercept: float
    r_squared: float
    """An estimate of the share of the target's variance that the model explains."""
    _slopes: np.ndarray
    _errors: np.ndarray

    @property
    def coefficients(self) -> Any:
        """A pandas Series by predictor, in the columns' own units."""
        return frame(self._slopes, self.predictors, [self.target])[self.target]

    def intervals(self, level: float = 0.9) -> Any:
        """A pandas DataFrame of "low" and "high" ends for the coefficients that the table itself would give.

        They hold as often as `level` says. They cover the noise and the clipping, and not sampling.

        >>> list(release.regress("a").intervals(0.9).columns)
        ['low', 'high']
        """
        return frame(self._ends(level), self.predictors, ["low", "high"])

    def predict(
        self, table: Any, on_invalid: str | None = None, engine: str | None = None, **reading: Any
    ) -> Any:
        """One number a row: a Series for pandas, a lazy column "prediction" for Spark, and else a 1-D array.

        The predictions for real rows are NOT private: they are as sensitive as the rows. The arguments are as for
        `Release.transform`, but the table need hold only the predictors.

        >>> release.regress("a").predict(table[["b", "c"]]).shape
        (20000,)
        """
        slopes = dict(zip(self.predictors, self._slopes, strict=True))
        return score.predict(
            self.release, slopes, self.intercept, table, on_invalid, engine, Reading.of(reading)
        )

    def to_dict(self, level: float = 0.9) -> dict[str, Any]:
        """The model as plain values for JSON, with intervals at this `level`.

        >>> list(release.regress("a").to_dict()["coefficients"])
        ['b', 'c']
        """
        ends = [{"low": low, "high": high} for low, high in self._ends(level).tolist()]
        return {
            **{name: getattr(self, name) for name in ("target", "k", "baselines", "intercept", "r_squared")},
            "coefficients": dict(zip(self.predictors, self._slopes.tolist(), strict=True)),
            "level": level,
            "intervals": dict(zip(self.predictors, ends, strict=True)),
            **self._notes(),
        }

    def _ends(self, level: float) -> np.ndarray:
        return self._slopes[:, None] + np.outer(self._errors, [-1, 1]) * standard_errors_for(level)

    def _lines(self) -> list[str]:
        rows = [
            [name, "baseline"] if name in self.baselines else [name, *(f"{value:.4g}" for value in row)]
            for name, row in zip(self.predictors, np.c_[self._slopes, self._ends(0.9)], strict=True)
        ]
        privacy = self.release.privacy
        averaged = privacy and privacy["privacy_unit"] and privacy["per_unit"] != "rows"
        return [
            f'Regression of "{self.target}"'
            + (f", on the predictors' components 1 to {self.k}" if self.k else ""),
            "",
            *aligned([["", "coefficient", "low", "high"], *rows, ["(intercept)", f"{self.intercept:.4g}"]]),
            "",
            f"It explains about {self.r_squared:.0%} of the variance"
            + (" between people, each taken as one row." if averaged else "."),
            "Low and high end a 90% interval. It covers the noise and the clipping, and not sampling.",
        ]


def regress(
    release: ReleaseData, target: str, k: int | None = None, predictors: Iterable[str] | None = None
) -> Regression:
    """Least squares, or with `k` on the predictors' leading principal components. It works in deviations."""
    moments, (place, named) = moments_of(release, "A regression"), _chosen(release, target, predictors)
    if moments.deviations[place] == 0:
        raise OptionError(
            f'"{target}" is constant or empty, as far as the release shows. Choose another target.'
        )
    baselines = [] if k is not None else list(_baselines(release, moments, named))
    used = np.array([at for at in named if moments.deviations[at] > 0 and at not in baselines], dtype=int)
    if not len(used):
        raise OptionError(f'There is no other column that varies to predict "{target}" from.')
    if k is not None and (isinstance(k, bool) or not isinstance(k, Integral) or not 1 <= k <= len(used)):
        raise OptionError(f"`k` must be a whole number from 1 to {len(used)}, the number of predictors.")
    block, noise = np.ix_(used, used), moments.correlation_noise
    units = None if k is None else scaled_deviations(release, moments)[used]

    def solved(one: Moments) -> np.ndarray:
        """The slopes, in the released deviations."""
        drift = np.where(one.spreads > 0, one.spreads, moments.spreads) / np.fmax(
            moments.spreads, _ROUNDING**20
        )
        inverse = stable_inverse(one.correlations[block], noise[used], units, k)[0]
        return inverse @ one.correlations[used, place] * drift[place] / drift[used]

    weights, (inverse, hidden) = (
        solved(moments),
        stable_inverse(moments.correlations[block], noise[used], units, k),
    )
    errors = np.sqrt(np.mean([(solved(one) - weights) ** 2 for one in redrawn(moments)], axis=0))
    # The noise adds this to the squared error of the predictions, and as much again to what seems explained.
    cost = (noise[place] ** 2 + weights**2 @ noise[used] ** 2) / 2 * (np.diag(inverse) @ noise[used] ** 2)
    r_squared = float(np.clip(weights @ moments.correlations[used, place] - 2 * cost, 0, 1))
    if noise.any():  # Along a hidden combination the slope is unknown, up to what would explain the rest.
        errors = np.hypot(errors, _UNKNOWN * np.sqrt((1 - r_squared) * (hidden**2).sum(axis=1)))
    slopes, spans = np.zeros((2, len(release.columns)))
    slopes[used], spans[used] = np.array([weights, errors]) * (
        moments.deviations[place] / moments.deviations[used]
    )
    names = np.array(release.columns, object)
    constant = [names[at] for at in named if moments.deviations[at] == 0]
    return Regression(
        list(_findings(release, cost, hidden.shape[1], constant)),
        release.caveat(),
        release,
        target,
        names[named].tolist(),
        names[baselines].tolist(),
        None if k is None else int(k),
        float(moments.means[place] - slopes @ moments.means),
        r_squared,
        slopes[named],
        spans[named],
    )


_UNKNOWN = 0.2


def stable_inverse(
    correlations: np.ndarray, noise: np.ndarray, units: np.ndarray | None = None, k: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """An inverse that never magnifies the noise, and the combinations that vary less than the noise can show.

    With `k`, it is the inverse on the k leading principal directions of columns with the deviations `units`.
    Otherwise the units are those that give every entry the same noise.
    """
    if units is None:
        units = 1 / np.where(noise > 0, noise, noise.max(initial=0) or 1.0)
    values, vectors = np.linalg.eigh(correlations * np.outer(units, units))
    values, vectors = np.maximum(values[::-1][:k], 0.0), vectors[:, ::-1][:, :k] * units[:, None]
    # Noise alone gives eigenvalues up to about this size. Below it, the weight falls back from 1 / value to 0.
    floors = np.maximum(
        math.sqrt(len(units)) * noise**2 @ vectors**2, _ROUNDING * values.max(initial=_ROUNDING)
    )
    hidden = (vectors / np.sqrt(floors))[:, values <= floors]
    return (vectors * (values / np.maximum(values, floors) ** 2)) @ vectors.T, hidden


def places_by_source(release: ReleaseData) -> dict[str, np.ndarray]:
    """For each of the table's columns, its places in the matrix. Items and chosen columns each stand alone."""
    if release.column_choice or release.long_form:
        return {name: np.array([place]) for place, name in enumerate(release.columns)}
    layout = release.layout()
    pieces = np.split(np.arange(len(release.columns)), np.cumsum(layout.widths)[:-1])
    return dict(zip(layout.sources, pieces, strict=True))


def covers_all_rows(moments: Moments, places: np.ndarray) -> bool:
    """Whether the shares of these labels add up to 1, within their errors."""
    noise = float(np.linalg.norm((moments.mean_noise * moments.unit)[places]))
    return bool(1 - moments.means[places].sum() <= (3 * noise + _CLIPPING if noise else _ROUNDING))


def quoted(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(f'"{name}"' for name in names[:_MOST_NAMED]) + more


def aligned(rows: list[list[str]]) -> list[str]:
    """A table's lines, with names to the left and figures to the right."""
    rows = [list(map(printable, row)) for row in rows]
    first, other = max(len(row[0]) for row in rows), max(len(cell) for row in rows for cell in row[1:])
    return [row[0].ljust(first) + "".join(cell.rjust(other + 2) for cell in row[1:]) for row in rows]


def _chosen(release: ReleaseData, target: str, predictors: Iterable[str] | None) -> tuple[int, list[int]]:
    """The places of the target and of the predictors. A category or an array stands for all of its columns."""
    sources = {name: at.tolist() for name, at in places_by_source(release).items()}
    known = sources | {name: [place] for place, name in enumerate(release.columns)}
    asked = [predictors] if isinstance(predictors, str) else list(() if predictors is None else predictors)
    for name in (target, *asked):
        if not isinstance(name, str) or name not in known:
            hint = suggestion(str(name), known) or f" It has {quoted(release.columns)}."
            raise OptionError(f'The release has no column "{name}".{hint}')
    if target not in release.columns:
        parts = quoted([release.columns[at] for at in known[target]])
        raise OptionError(f'"{target}" is not one number. Name one of its columns as the target: {parts}.')
    # One label of a category gives the others away, so they are no predictors of it.
    (place,) = known[target]
    barred = next((sources[name] for name in release.categories or () if place in sources[name]), [place])
    if predictors is None:
        return place, [at for at in range(len(release.columns)) if at not in barred]
    places = list(dict.fromkeys(at for name in asked for at in known[name]))
    if not places or set(places) & set(barred):
        raise OptionError(f'`predictors` must name other columns than "{target}" and the labels beside it.')
    return place, places


def _baselines(release: ReleaseData, moments: Moments, named: list[int]) -> Iterator[int]:
    """Labels that cover all rows add up to a constant. The commonest is left out, as it is the best known."""
    sources = places_by_source(release)
    for places in (sources[name] for name in release.categories or ()):
        if set(named).issuperset(places) and covers_all_rows(moments, places):
            yield int(places[moments.means[places].argmax()])


def _findings(release: ReleaseData, cost: float, hidden: int, constant: list[str]) -> Iterator[Finding]:
    if cost > _SWAMPED:
        text = f"The noise costs this model about {min(cost, 1):.0%} of the variance. Name fewer `predictors`"
        yield Finding("swamped", text + ", or fit with more rows or a larger epsilon.")
    if hidden:
        text = "Some predictors are collinear, or too nearly so for the noise. They share their effect, so trust the "
        yield Finding(
            "collinear", text + "predictions, but not single coefficients. Name fewer `predictors`."
        )
    if constant:
        yield Finding(
            "left_out", f"No spread shows in {quoted(constant)}, whose coefficients are given as 0."
        )
    yield from (finding for finding in release.coded_warnings if finding.code in _BIASES)
