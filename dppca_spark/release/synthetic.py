"""What a release says of each column alone, and synthetic rows that have its margins and its correlations.

Labels are drawn first, one category after another, each by its regression on those before it. The numbers are
Gaussian about their regression on all labels. Where the release has margins, those numbers are only latent: each is
replaced by its column's quantile at the same rank, which makes a Gaussian copula.
"""

from __future__ import annotations

import contextlib
from numbers import Integral
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dppca_spark.errors import OptionError, warn
from dppca_spark.methods import margins
from dppca_spark.methods.margins import LEVELS, Margin
from dppca_spark.methods.moments import Moments
from dppca_spark.release.loadings import frame, moments_of, valid_correlations
from dppca_spark.release.model import ReleaseData
from dppca_spark.release.regress import covers_all_rows, places_by_source, stable_inverse
from dppca_spark.tables.cells import MISSING_LABEL

_VALUES_AT_ONCE = 2**20
_TRIAL_ROWS, _ADJUSTMENTS = (
    (4_000, 50_000),
    12,
)  # Trial rows show which latent correlations give the released ones.
_BARS = 24
_FIGURES = ("missing", "mean", "deviation", "25%", "50%", "75%")
_LABEL_TYPES = {
    None: ("bool", "int64"),
    "boolean": ("bool",),
    "integer": ("int64", "float64"),
    "float": ("float64",),
    "date": ("date32",),
    "timestamp": ("timestamp[us]",),
}


def margins_of(release: ReleaseData, moments: Moments) -> dict[str, Margin]:
    """The stored margins, held to the means and deviations, which were measured with far less noise."""
    stored, deviations = margins.from_dict(release.margins), moments.deviations
    return {
        name: _held_to(stored[name], moments.means[at], deviations[at])
        for at, name in enumerate(release.columns)
        if name in stored and moments.present[at] > 0
    }


def _held_to(margin: Margin, mean: float, deviation: float) -> Margin:
    cells, ticks = margin.quantiles(LEVELS), margin.ticks
    if deviation == 0:
        return Margin(np.array([mean, mean]), np.array([0, 1.0, 0]), 0.0, 0)
    if ticks == 1 and np.isin(cells, (0, 1)).all() and deviation < 0.6 and -0.1 < mean < 1.1:  # A flag.
        return Margin(np.arange(3.0), np.array([0, 1 - mean, mean, 0]).clip(0), 0.0, 1)
    offsets = (cells - mean) / deviation
    if abs(offsets.mean()) < 1 and offsets.std() < 3:
        return margin
    # The column has left the bins that it took from `start_from`. A bell curve is then the best guess.
    steps = np.linspace(-4, 4, 81)
    counts = np.r_[0, np.exp(-((steps[1:] + steps[:-1]) ** 2) / 8), 0]
    edges = mean + deviation * steps - (0.5 / ticks if ticks else 0)
    return Margin(np.maximum(edges, 0) if cells[0] >= 0 < mean else edges, counts, 0.0, ticks)


def summaries(release: ReleaseData) -> dict[str, dict[str, float]]:
    """Each column's share of missing cells, mean, deviation and quartiles. NaN for what the release does not say."""
    moments = moments_of(release, "`describe()`")
    figures = np.full((len(release.columns), len(_FIGURES)), np.nan)
    figures[:, :3] = np.column_stack([1 - moments.present, moments.means, moments.deviations])
    figures[moments.present == 0, 1:] = np.nan
    for name, margin in margins_of(release, moments).items():
        figures[release.columns.index(name), 3:] = margin.quantiles(np.array([0.25, 0.5, 0.75]))
    rows = (dict(zip(_FIGURES, row, strict=True)) for row in figures.tolist())
    return dict(zip(release.columns, rows, strict=True))


def describe(release: ReleaseData) -> Any:
    return frame(list(summaries(release).values()), release.columns, _FIGURES)


def pictures(release: ReleaseData) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """For each column with a margin, the edges and shares of even bars over all but its outermost 2% of cells."""
    drawn = {}
    for name, margin in (
        margins_of(release, moments_of(release, "A picture")).items() if release.margins else ()
    ):
        cells = margin.quantiles(LEVELS)
        low, high = cells[[0, -1]] if len(np.unique(cells)) <= _BARS else np.quantile(cells, [0.01, 0.99])
        tick = 1 / margin.ticks if margin.ticks else max(abs(low), 1.0) * 1e-9 * (low == high)
        step = np.ceil((high - low + tick) / _BARS / tick) * tick if tick else (high - low) / _BARS
        edges = low - tick / 2 + step * np.arange(round((high - low + tick) / step + 0.499) + 1)
        counts = np.histogram(cells, edges)[0]
        drawn[name] = edges, counts / counts.sum()
    return drawn


class _Sampler:
    """Draws the matrix's columns. It works in deviations from the means."""

    def __init__(self, release: ReleaseData) -> None:
        self.moments = moments = moments_of(release, "Drawing synthetic rows")
        self.categories = [
            at for name, at in places_by_source(release).items() if name in (release.categories or {})
        ]
        self.labels = np.concatenate([np.zeros(0, int), *self.categories])
        self.numbers = np.setdiff1d(np.arange(len(release.columns)), self.labels)
        self.divisors = np.where(moments.deviations > 0, moments.deviations, np.inf)
        known = margins_of(release, moments)
        self.margins = [known.get(release.columns[at]) for at in self.numbers]
        wanted, self.label_slopes, done = valid_correlations(moments), [], 0
        for places in self.categories:
            self.label_slopes.append(self._slopes(wanted, self.labels[:done], places))
            done += len(places)
        self._aim_at(wanted)
        if known:
            self._adjust(wanted)

    def draw(self, count: int, random: np.random.Generator) -> np.ndarray:
        """Rows in the columns' own units. A label's column holds 0 or 1."""
        rows, labels = self._labels(count, random)
        latent = labels @ self.slopes + random.standard_normal((count, len(self.numbers))) @ self.root
        rows[:, self.numbers] = (
            self.moments.means[self.numbers] + latent * self.moments.deviations[self.numbers]
        )
        for place, margin in enumerate(self.margins):
            if margin:
                ranks = np.interp(latent[:, place], self.latent_quantiles[place], LEVELS)
                rows[:, self.numbers[place]] = margin.quantiles(ranks)
        return rows

    def _labels(self, count: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Rows that hold only labels, and those in deviations."""
        means = self.moments.means
        rows, scaled = np.zeros((count, len(means))), np.zeros((count, 0))
        for places, slopes in zip(self.categories, self.label_slopes, strict=True):
            chances = np.maximum(means[places] + scaled @ slopes * self.moments.deviations[places], 0.0)
            least = 1e-12 if covers_all_rows(self.moments, places) else 1.0
            chances /= np.maximum(chances.sum(axis=1, keepdims=True), least)
            chosen = (chances.cumsum(axis=1) <= random.random((count, 1))).sum(axis=1)
            rows[:, places] = chosen[:, None] == np.arange(len(places))
            scaled = np.hstack([scaled, (rows[:, places] - means[places]) / self.divisors[places]])
        return rows, scaled

    def _slopes(self, correlations: np.ndarray, given: np.ndarray, places: np.ndarray) -> np.ndarray:
        inverse = stable_inverse(correlations[np.ix_(given, given)], self.moments.correlation_noise[given])[0]
        return inverse @ correlations[np.ix_(given, places)]

    def _aim_at(self, latent: np.ndarray) -> None:
        """Give the latent numbers these correlations, or the nearest that are possible."""
        self.slopes = self._slopes(latent, self.labels, self.numbers)
        explained = self.slopes.T @ latent[np.ix_(self.labels, self.labels)] @ self.slopes
        values, vectors = np.linalg.eigh(latent[np.ix_(self.numbers, self.numbers)] - explained)
        self.root = (vectors * np.sqrt(np.maximum(values, 0.0))).T

    def _adjust(self, wanted: np.ndarray) -> None:
        """A margin that is not Gaussian weakens its column's correlations. Raise the latent ones by what is lost."""
        count, random = int(np.clip(_VALUES_AT_ONCE // len(wanted), *_TRIAL_ROWS)), np.random.default_rng(0)
        trial, labels = self._labels(count, random)
        normal, aim = random.standard_normal((count, len(self.numbers))), wanted.copy()
        trial[:, self.labels], levels = labels, (np.arange(count) + 0.5) / count
        ordered = [None if margin is None else margin.quantiles(levels) for margin in self.margins]
        for _ in range(_ADJUSTMENTS):
            self._aim_at(aim)
            latent = (labels @ self.slopes + normal @ self.root).T
            for at, values, cells in zip(self.numbers, latent, ordered, strict=True):
                shaped = np.sort(values) if cells is None else (cells - cells[count // 2]) / self.divisors[at]
                trial[values.argsort(), at] = (shaped - shaped.mean()) / (shaped.std() or 1.0)
            lost = wanted - trial.T @ trial / count
            lost[np.ix_(self.labels, self.labels)] = 0.0
            np.fill_diagonal(lost, 0.0)
            aim = np.clip(aim + lost, -1, 1)
        self.latent_quantiles = np.sort(latent)[:, (LEVELS * count).astype(int)]


def batches(release: ReleaseData, n: int, seed: int | None = None) -> pa.RecordBatchReader:
    """Synthetic rows with the columns that the fit read: numbers, arrays and labels. They are drawn as they are read."""
    for name, value in (("n", n), ("seed", 0 if seed is None else seed)):
        if isinstance(value, bool) or not isinstance(value, Integral) or value < 0:
            raise OptionError(f"`{name}` must be a whole number from 0 up, not {value!r}.")
    sampler, random, sources = _Sampler(release), np.random.default_rng(seed), places_by_source(release)
    present, step = sampler.moments.present, _VALUES_AT_ONCE // len(release.columns)
    gaps = 1 - present if release.margins else 1.0 * (present == 0)

    def batch(count: int) -> pa.RecordBatch:
        rows = sampler.draw(count, random)
        missing = random.random(rows.shape) < gaps
        columns = [_column(release, name, rows[:, at], missing[:, at]) for name, at in sources.items()]
        return pa.record_batch(columns, list(sources))

    schema = batch(0).schema
    if caveat := release.caveat():
        warn(caveat)
        schema = schema.with_metadata({"caveat": caveat})
    return pa.RecordBatchReader.from_batches(schema, (batch(min(step, n - at)) for at in range(0, n, step)))


def sample_rows(release: ReleaseData, n: int, seed: int | None = None) -> Any:
    rows = batches(release, n, seed).read_all().to_pandas()
    rows.attrs = {"caveat": release.caveat()} if release.caveat() else {}
    return rows


def _column(release: ReleaseData, source: str, values: np.ndarray, missing: np.ndarray) -> pa.Array:
    """One of the table's columns, from its columns in the matrix. A row with none of a category's labels is null."""
    kind, labels = release.types.get(source), (release.categories or {}).get(source)
    if labels is not None:
        chosen = np.c_[values, np.full(len(values), 0.5)].argmax(axis=1)
        return _typed([*labels, MISSING_LABEL], kind).take(chosen)
    cells = pa.array(values.ravel(), mask=missing.ravel())
    if source in release.array_lengths:
        return pa.ListArray.from_arrays(np.arange(len(values) + 1, dtype=np.int32) * values.shape[1], cells)
    margin = (release.margins or {}).get(source)
    whole = margin and (kind in ("integer", "boolean") or (kind is None and margin["ticks"] == 1))
    if whole and np.abs(margin["edges"]).max() < 2**61:
        return pc.round(cells).cast(pa.bool_() if kind == "boolean" else pa.int64(), safe=False)
    return cells


def _typed(labels: list[str], kind: str | None) -> pa.Array:
    """Labels in their column's type. Where none was declared, in one that spells them all as they are spelled."""
    texts = pa.array([None if label == MISSING_LABEL else label for label in labels], pa.string())
    for name in _LABEL_TYPES.get(kind, ()):
        with contextlib.suppress(pa.ArrowInvalid):
            typed = texts.cast(name)
            if kind or typed.cast(pa.string()).equals(pc.utf8_lower(texts)):
                return typed
    return texts
