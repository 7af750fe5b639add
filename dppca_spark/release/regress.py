"""`regress`: a linear model of one column on others, solved from the released covariance."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dppca_spark import errors
from dppca_spark.errors import Finding, OptionError, aligned, printable, quoted, suggestion, whole_number
from dppca_spark.methods.frame import TINY, by_name
from dppca_spark.methods.moments import Moments
from dppca_spark.options import Reading, column_name
from dppca_spark.release import loadings, score
from dppca_spark.release.model import ReleaseData
from dppca_spark.tables.outputs import Scorer, with_columns

_MOST_COST = 0.05  # Noise that costs more of R² is worth a warning.
_HIDDEN = 0.04  # A combination that the noise hides is taken to explain about this share of what is left.
_LEVERAGE = 0.3  # On real tables, clipped rows move a slope by this times their share of the variances.
_FAR = 0.25  # With this much variance beyond the clipped rows, a slope may not hold out there.
_CLIPPING = 0.01  # Clipping a rare label's rows can take so much off the sum of a category's shares.
_BIASES = ("rare_variance", "stale_start", "skipped_rows", "overlap", "unshared_columns", "upstream_step")
_ABOUT_INTERVALS = "Low and high end a 90% interval. It covers the noise and the clipping, and not sampling."
_SWAMPED = Finding("swamped", "The noise weakens this model. Use fewer `predictors`, or more epsilon.")
_COLLINEAR = Finding("collinear", "Some `predictors` look collinear. Trust the predictions, not each slope.")


@dataclass(frozen=True, eq=False, repr=False)
class Answer:
    """What a regression and a comparison share: warnings, and the mark of a release that is not private."""

    findings: Sequence[Finding]
    caveat: str | None
    """If a release behind it is exact or void, a sentence that says so."""

    def __post_init__(self) -> None:
        for text in self.warnings:
            errors.warn(text)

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
        """The text of this kind of answer."""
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
    k: int | None
    predictors: list[str]
    baselines: list[str]
    """The labels that the others of their category are measured from. Their coefficient is 0."""
    intercept: float
    r_squared: float
    """An estimate of the share of the target's variance that the model explains."""
    _slopes: np.ndarray
    _errors: np.ndarray

    @property
    def coefficients(self) -> Any:
        """A pandas Series by predictor, in the columns' own units."""
        return loadings.frame(self._slopes, self.predictors, [self.target])[self.target]

    def intervals(self, level: float = 0.9) -> Any:
        """A pandas DataFrame of "low" and "high" ends for the coefficients that the table itself would give.

        They hold as often as `level` says. They cover the noise and the clipping, and not sampling.

        >>> list(release.regress("a").intervals(0.9).columns)
        ['low', 'high']
        """
        return loadings.frame(self._ends(level), self.predictors, ["low", "high"])

    def predict(
        self, table: Any, on_invalid: str | None = None, engine: str | None = None, **reading: Any
    ) -> Any:
        """One number a row: a Series for pandas, a lazy column "prediction" for Spark, and else a 1-D array.

        The predictions for real rows are NOT private: they are as sensitive as the rows. The arguments are as for
        `Release.transform`, but the table need hold only the predictors.

        >>> release.regress("a").predict(table[["b", "c"]]).shape
        (20000,)
        """
        slopes = np.append(self._slopes, 0.0)[by_name(self.predictors, self.release.columns), None]
        center = np.asarray(self.release.center)
        model = score.Linear(center, slopes, self.intercept + center @ slopes)
        layout = score.scoring_layout(self.release, on_invalid)
        scorer = Scorer(layout, model, ["prediction"], self.predictors)
        return with_columns(table, scorer, "series", Reading.of(reading), engine)

    def to_dict(self, level: float = 0.9) -> dict[str, Any]:
        """The model as plain values for JSON, with intervals at this `level`.

        >>> list(release.regress("a").to_dict()["coefficients"])
        ['b', 'c']
        """
        ends = [{"low": low, "high": high} for low, high in self._ends(level).tolist()]
        content = {key: getattr(self, key) for key in ("target", "k", "baselines", "intercept", "r_squared")}
        content["coefficients"] = dict(zip(self.predictors, self._slopes.tolist(), strict=True))
        content["intervals"] = dict(zip(self.predictors, ends, strict=True))
        return content | {"level": level} | self._notes()

    def _ends(self, level: float) -> np.ndarray:
        return self._slopes[:, None] + np.outer(self._errors, [-1, 1]) * loadings.standard_errors_for(level)

    def _lines(self) -> list[str]:
        rows = [["", "coefficient", "low", "high"]]
        for name, row in zip(self.predictors, np.c_[self._slopes, self._ends(0.9)], strict=True):
            rows.append([name, "baseline"] if name in self.baselines else [name, *map("{:.4g}".format, row)])
        table = aligned([*rows, ["(intercept)", f"{self.intercept:.4g}"]])
        basis = f", on the predictors' components 1 to {self.k}" if self.k else ""
        among = "people's mean rows" if averaged_over(self.release) else "rows"
        explains = f"It explains about {self.r_squared:.0%} of the variance among {among}."
        return [f'Regression of "{self.target}"{basis}', "", *table, "", explains, _ABOUT_INTERVALS]


def regress(release: ReleaseData, target: Any, k: int | None = None, predictors: Any = None) -> Regression:
    """Least squares, or with `k` on the predictors' leading principal components."""
    moments = loadings.moments_of(release, "A regression")
    place, named = _chosen(release, target, predictors)
    names, deviations = np.array(release.columns, object), moments.deviations
    if deviations[place] == 0:
        raise OptionError(f'"{target}" is constant, as far as the release shows. Choose another target.')
    # Labels that cover all rows add up to a constant. The commonest is left out, as it is the best known.
    whole = [at for at in categories_of(release).values() if k is None and set(named).issuperset(at)]
    baselines = [at[moments.means[at].argmax()] for at in whole if covers_all_rows(moments, at)]
    used = np.setdiff1d(named[deviations[named] > 0], np.array(baselines, int))
    if not len(used):
        raise OptionError(f'There is no other column that varies to predict "{target}" from.')
    k = None if k is None else whole_number("k", k, 1, len(used))
    units = None if k is None else loadings.scaled_deviations(release, moments)[used]
    standard, r_squared, findings = _solved(moments, place, used, units, k)
    both = np.zeros((2, len(names)))
    both[:, used] = standard * deviations[place] / deviations[used]
    if constant := names[named[deviations[named] == 0]].tolist():
        findings.append(Finding("left_out", f"No spread shows in {quoted(constant)}, so they count for 0."))
    findings += [finding for finding in release.coded_warnings if finding.code in _BIASES]
    intercept = float(moments.means[place] - both[0] @ moments.means)
    about = release, names[place], k, names[named].tolist(), names[baselines].tolist()
    return Regression(findings, release.caveat(), *about, intercept, r_squared, *both[:, named])


def _solved(moments: Moments, target: int, used: Any, units: Any, k: Any) -> tuple[Any, float, list[Finding]]:
    """The slopes of the standardized columns above their standard errors, then R², then what to warn of."""
    block, noise, spreads = np.ix_(used, used), moments.correlation_noise[used], moments.spreads

    def slopes_of(one: Moments) -> np.ndarray:
        drift = np.divide(one.spreads, spreads, out=np.ones(len(spreads)), where=one.spreads * spreads > 0)
        inverse = loadings.stable_inverse(one.correlations[block], noise, units, k)[0]
        return inverse @ one.correlations[used, target] * np.clip(drift[target] / drift[used], 0.1, 10)

    slopes = slopes_of(moments)
    inverse, hidden = loadings.stable_inverse(moments.correlations[block], noise, units, k)
    # The noise adds this to the squared error of the predictions, and as much again to what seems explained.
    on_residual = moments.correlation_noise[target] ** 2 + slopes**2 @ noise**2
    cost = on_residual / 2 * (np.diag(inverse) @ noise**2)
    # So the slopes are shrunk by the noise's part of that, which gives the best predictions along them.
    explained = slopes @ moments.correlations[used, target]
    kept = max(1 - cost / max(explained, TINY), 0.0)
    r_squared = float(np.clip(kept**2 * explained, 0, 1))
    variances = np.mean([(slopes_of(one) - slopes) ** 2 for one in loadings.redrawn(moments)], axis=0)
    variances += _HIDDEN * (1 - r_squared) * (hidden**2).sum(axis=1) * noise.any()
    tails = np.minimum(moments.clipped / np.maximum(spreads**2, TINY), 1.0)
    variances += (_LEVERAGE * (tails[used] + tails[target])) ** 2
    findings = [_SWAMPED] * bool(cost > _MOST_COST) + [_COLLINEAR] * bool(hidden.size)
    if far := [moments.columns[at] for at in used if tails[at] > _FAR]:
        findings.append(Finding("clipped_rows", f"Predictions may be far off for outliers in {quoted(far)}."))
    return np.array([kept * slopes, np.sqrt(variances)]), r_squared, findings


def _chosen(release: ReleaseData, target: Any, predictors: Any) -> tuple[int, np.ndarray]:
    """The places of the target and of the predictors. A category or an array stands for all of its columns."""
    known = places_by_source(release) | dict(zip(release.columns, np.c_[: len(release.columns)], strict=True))

    def places_of(name: Any) -> np.ndarray:
        name = column_name(name) if isinstance(name, tuple) else str(name)
        if name not in known:
            hint = suggestion(name, known) or f" It has {quoted(release.columns)}."
            raise OptionError(f'The release has no column "{name}".{hint}')
        return known[name]

    place, *more = places_of(target)
    if more:
        raise OptionError(f'"{target}" has several columns. Name one, such as "{release.columns[place]}".')
    # One label of a category gives the others away, so they are no predictors of it.
    barred = next((at for at in categories_of(release).values() if place in at), np.array([place]))
    if predictors is None:
        return place, np.setdiff1d(np.arange(len(release.columns)), barred)
    asked = predictors if np.iterable(predictors) and not isinstance(predictors, str) else [predictors]
    places = list(dict.fromkeys(at for name in asked for at in places_of(name)))
    if not places or np.isin(places, barred).any():
        raise OptionError(f'`predictors` must name other columns than "{target}" and the labels beside it.')
    return place, np.array(places)


def places_by_source(release: ReleaseData) -> dict[str, np.ndarray]:
    """For each of the table's columns, its places in the matrix. Items and chosen columns each stand alone."""
    places = np.arange(len(release.columns))
    if release.column_choice or release.long_form:
        return dict(zip(release.columns, places[:, None], strict=True))
    layout = release.layout()
    pieces = zip(layout.sources, np.split(places, np.cumsum(layout.widths)[:-1]), strict=True)
    return {name: at for name, at in pieces if len(at)}


def categories_of(release: ReleaseData) -> dict[str, np.ndarray]:
    """For each category, the places of its labels."""
    return {name: at for name, at in places_by_source(release).items() if name in (release.categories or ())}


def covers_all_rows(moments: Moments, places: np.ndarray) -> bool:
    """Whether the shares of these labels add up to 1, within their errors."""
    noise = float(np.linalg.norm((moments.mean_noise * moments.unit)[places]))
    return bool(1 - moments.means[places].sum() <= (3 * noise + _CLIPPING if noise else loadings.ROUNDING))


def averaged_over(release: ReleaseData) -> str | None:
    """The privacy unit whose mean rows the release describes, or None if it describes the rows."""
    privacy = release.privacy
    return privacy["privacy_unit"] if privacy and privacy["per_unit"] != "rows" else None
