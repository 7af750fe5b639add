"""What a release says of each column alone, and synthetic rows that have its margins and its correlations.

Labels are drawn first, one category after another, each by its regression on those before it. The numbers are
Gaussian about their regression on all labels. Where the release has margins, those numbers are only latent: each is
replaced by its column's quantile at the same rank, which makes a Gaussian copula.
"""

from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dppca_spark.errors import warn, whole_number
from dppca_spark.methods import margins
from dppca_spark.release.loadings import frame, moments_of, stable_inverse, valid_correlations
from dppca_spark.release.model import ReleaseData
from dppca_spark.release.regress import categories_of, covers_all_rows, places_by_source
from dppca_spark.tables.cells import MISSING_LABEL, Stream

_VALUES_AT_ONCE = 2**20
_ADJUSTMENTS, _MOST_REPEATS = 12, 10  # Each adjustment draws trial rows: up to so many for each quantile.
_BARS = 24
_WIDEST_FLAG = 0.75  # A 0/1 column's deviation is at most 0.5, and the noise adds to it.
_TYPES = {"boolean": ["bool"], "number": ["int64", "float64"], None: ["bool", "int64"]}
_TYPES |= {"date": ["date32"], "timestamp": ["timestamp[us]"]}
"""What labels are tried as, by their column's declared type."""


def quantiles_of(release: ReleaseData) -> dict[str, np.ndarray]:
    """For each column with a margin, its cells at `LEVELS`.

    The margins lean on the released means and deviations, which were measured with far less noise.
    """
    found, moments = {}, release.to_moments()
    stored = margins.with_moments(margins.from_dict(release.margins), moments) if moments else {}
    for name, margin in stored.items():
        flag = margin.ticks == 1 and margin.deviation < _WIDEST_FLAG and set(margin.quantiles()) <= {0, 1}
        # A flag's mean says all.
        found[name] = 1.0 * (1 - margin.mean < margins.LEVELS) if flag else margin.with_tail()
    return found


def describe(release: ReleaseData) -> Any:
    moments, cells = moments_of(release, "`describe()`"), quantiles_of(release)
    quartiles = [np.quantile(cells.get(name, np.nan), [0.25, 0.5, 0.75]) for name in release.columns]
    figures = np.column_stack([1 - moments.present, moments.means, moments.deviations, quartiles])
    figures[moments.present == 0, 1:] = np.nan
    return frame(figures, release.columns, ["missing", "mean", "deviation", "25%", "50%", "75%"])


def pictures(release: ReleaseData) -> Any:
    """For each column with a margin, its range and the shares of even bars. The last 1% at each end is left out."""
    for name, cells in quantiles_of(release).items():
        low, high = np.quantile(cells, [0.01, 0.99], method="lower")
        # Each bar spans equally many of the values that a rounded column can take.
        tick = max(np.diff(np.unique(cells)).min(initial=high - low or 1.0), (high - low) / 1e6)
        step = np.ceil((high - low + tick) / _BARS / tick) * tick
        shown = cells[(low <= cells) & (cells <= high)]
        counts = np.bincount(((shown - low + tick / 2) / step).astype(int))
        yield name, low, high, counts / counts.sum()


class _Sampler:
    """Draws the matrix's columns. Its slopes are between columns that are measured in deviations from their means."""

    def __init__(self, release: ReleaseData) -> None:
        self.moments = moments_of(release, "Drawing synthetic rows")
        self.categories, self.label_slopes = list(categories_of(release).values()), []
        self.labels, wanted = np.zeros(0, int), valid_correlations(self.moments)
        for places in self.categories:
            self.label_slopes.append(self._slopes(wanted, places))
            self.labels = np.r_[self.labels, places]
        self.numbers = np.setdiff1d(np.arange(len(wanted)), self.labels)
        self.margins = {release.columns.index(name): cells for name, cells in quantiles_of(release).items()}
        self.rounded = [(release.margins or {})[release.columns[at]]["ticks"] for at in self.margins]
        self._aim_at(wanted)
        if self.margins:
            self._adjust(wanted)

    def draw(self, count: int, random: np.random.Generator) -> np.ndarray:
        """Rows in the columns' own units. A label's column holds 0 or 1."""
        latent = self._latent(count, random)
        rows = self.moments.means + latent * self.moments.deviations
        for (at, cells), rounded in zip(self.margins.items(), self.rounded, strict=True):
            ranks = np.interp(latent[:, at], self.latent_quantiles[:, at], np.arange(len(cells)))
            rows[:, at] = np.interp(np.rint(ranks) if rounded else ranks, np.arange(len(cells)), cells)
        return rows

    def _latent(self, count: int, random: np.random.Generator) -> np.ndarray:
        """Rows in deviations from the means, whose numbers are still Gaussian."""
        means, deviations = self.moments.means, self.moments.deviations
        rows = np.zeros((count, len(means)))
        for places, slopes in zip(self.categories, self.label_slopes, strict=True):
            expected = rows[:, self.labels[: len(slopes)]] @ slopes
            chances = np.maximum(means[places] + expected * deviations[places], 0.0)
            least = 1e-12 if covers_all_rows(self.moments, places) else 1.0
            chances /= np.maximum(chances.sum(axis=1, keepdims=True), least)
            chosen = (chances.cumsum(axis=1) <= random.random((count, 1))).sum(axis=1, keepdims=True)
            offsets = (chosen == np.arange(len(places))) - means[places]
            rows[:, places] = offsets / np.where(deviations > 0, deviations, np.inf)[places]
        own = random.standard_normal((count, len(self.numbers))) @ self.root
        rows[:, self.numbers] = rows[:, self.labels] @ self.slopes + own
        return rows

    def _slopes(self, correlations: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Of the regression of the columns at these places on the labels."""
        among, noise = correlations[np.ix_(self.labels, self.labels)], self.moments.correlation_noise
        return stable_inverse(among, noise[self.labels])[0] @ correlations[np.ix_(self.labels, places)]

    def _aim_at(self, latent: np.ndarray) -> None:
        """Give the latent numbers these correlations, or the nearest that are possible."""
        self.slopes = self._slopes(latent, self.numbers)
        explained = self.slopes.T @ latent[np.ix_(self.labels, self.labels)] @ self.slopes
        values, vectors = np.linalg.eigh(latent[np.ix_(self.numbers, self.numbers)] - explained)
        self.root = (vectors * np.sqrt(np.maximum(values, 0.0))) @ vectors.T

    def _adjust(self, wanted: np.ndarray) -> None:
        """A margin that is not Gaussian weakens its column's correlations. Raise the latent ones by what is lost."""
        repeats = int(np.clip(_VALUES_AT_ONCE / len(wanted) / len(margins.LEVELS), 1, _MOST_REPEATS))
        aim = wanted.copy()
        for _ in range(_ADJUSTMENTS):
            self._aim_at(aim)
            trial = self._latent(repeats * len(margins.LEVELS), np.random.default_rng(0))
            self.latent_quantiles = np.sort(trial, axis=0)[repeats // 2 :: repeats]
            for at, cells in self.margins.items():
                from_0_to_1 = (cells - cells[0]) / (np.ptp(cells) or 1)
                trial[trial[:, at].argsort(), at] = np.repeat(from_0_to_1, repeats)
            with np.errstate(all="ignore"):  # A constant column has no correlations to lose.
                lost = np.nan_to_num(wanted - np.corrcoef(trial.T))
            lost[np.ix_(self.labels, self.labels)] = 0.0
            aim = np.clip(aim + lost, -1, 1)


def batches(release: ReleaseData, n: int, seed: int | None = None) -> Stream:
    """Synthetic rows with the columns that the fit read: numbers, arrays and labels. Each batch is drawn when read."""
    n = whole_number("n", n)
    random = np.random.default_rng(None if seed is None else whole_number("seed", seed))
    sampler, sources = _Sampler(release), places_by_source(release)
    present, step = sampler.moments.present, _VALUES_AT_ONCE // len(release.columns)
    gaps = 1 - present if release.margins else present == 0

    def batch(count: int) -> pa.RecordBatch:
        rows = sampler.draw(count, random)
        missing = random.random(rows.shape) < gaps
        columns = [_column(release, name, rows[:, at], missing[:, at]) for name, at in sources.items()]
        return pa.record_batch(columns, list(sources))

    schema = batch(0).schema
    if caveat := release.caveat():
        warn(caveat)
        schema = schema.with_metadata({"caveat": caveat})
    return Stream(schema, [lambda _: (batch(min(step, n - at)) for at in range(0, n, step))])


def sample_rows(release: ReleaseData, n: int, seed: int | None = None) -> Any:
    stream = batches(release, n, seed)
    rows = pa.Table.from_batches(stream.batches(stream.schema.names), stream.schema).to_pandas()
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
    whole = margin and margin["ticks"] == 1 and np.abs(margin["edges"]).max() < 2**61
    return pc.round(cells).cast("bool" if kind == "boolean" else "int64", safe=False) if whole else cells


def _typed(labels: list[str], kind: str | None) -> pa.Array:
    """Labels in their column's type. Where none was declared, in one that spells them all as they are spelled."""
    texts = pa.array([None if label == MISSING_LABEL else label for label in labels], pa.string())
    for name in _TYPES.get(kind, ()):
        with suppress(pa.ArrowInvalid):
            typed = texts.cast(name)
            if kind or typed.cast("string").equals(pc.utf8_lower(texts)):
                return typed
    return texts
