"""`PrivateTable`: the rows, behind an interface that lets only noisy sums out.

It forms the people, draws the sample, derives the noise from the promise, has the ledger charged, and writes the
receipt. Estimators get nothing else, so no estimator, however wrong, can break the guarantee.
"""

from __future__ import annotations

import json
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri_exp

from dppca_spark.core.accountant import Accountant, Payment
from dppca_spark.core.fold import Backend
from dppca_spark.core.kernel import KERNEL_ERROR
from dppca_spark.core.labels import label_totals, most_labels
from dppca_spark.core.pairs import pair_factor, pair_sum
from dppca_spark.core.passes import Passes
from dppca_spark.core.people import Cells
from dppca_spark.core.promise import Promise
from dppca_spark.core.queries import Count, Histogram, OuterSum, PairSum, Query, from_triangle, triangle
from dppca_spark.core.sample import ExactSums
from dppca_spark.core.signs import AnySign, Sign
from dppca_spark.core.sums import ROUNDING, Summation, plain_copy
from dppca_spark.errors import RunError
from dppca_spark.progress import silently

log = logging.getLogger("dppca_spark")

FEWEST_PEOPLE = 2.0
"""A noisy count is raised to this, as it is a divisor."""
_LEAST_ALLOWED_FOR, _SIGMAS_ALLOWED_FOR = 1e7, 40
"""A count's noise passes 40 sigma with a probability below 1e-340, far below any delta that is accepted."""
_LABEL_FLOORS = 1.5, 50.0
"""The floor for a label's exact total is 1 / mu within these limits. It is then small beside the noise."""


class Noisy(NamedTuple):
    """Sums with Gaussian noise of the standard deviation `sigma`."""

    values: Any
    sigma: float


class Found(NamedTuple):
    """The labels whose noisy totals passed the `threshold`: by column, and in the order of their names."""

    weights: dict[str, dict[str, float]]
    sigma: float
    threshold: float


class PrivateTable:
    """The table that `backend` reads and `cells` turns into rows, under a `promise`.

    Reading draws no noise and returns nothing. `charge` is called with the promise and its mu just before the first
    noisy value, and after the table has been read once. `sign` is the user's, for Kendall's matrix.
    """

    def __init__(
        self,
        backend: Backend,
        cells: Cells,
        promise: Promise,
        charge: Callable[[Promise, float], Payment] = lambda *_: Payment(),
        sign: AnySign = Sign(),  # noqa: B008
    ) -> None:
        if cells.unit != promise.unit or bool(cells.unlisted) > promise.finds_labels:
            raise RunError("The table is not read as its promise says. Please report this.")
        self._passes, self._promise, self._charge, self._sign = Passes(backend, cells), promise, charge, sign
        self.private_count, self.replaces = promise.private_count, promise.replaces
        self.wide, self.by_person = cells.wide, cells.per_unit == "rows"
        self._accountant: Accountant | None = None
        self._count: Noisy | None = None
        self._exact = ExactSums(self._passes)
        self._labels: list[tuple[str, float]] | None = None
        self._labels_found = False

    # What is public, or noisy.

    @property
    def cells(self) -> Any:
        """How records become rows. It holds nothing of the rows but the labels that were found."""
        return self._passes.cells

    @property
    def columns(self) -> list[str]:
        return self.cells.columns

    @property
    def unlisted(self) -> list[str]:
        return self.cells.unlisted

    @property
    def mu(self) -> float:
        return self._mu

    @property
    def left(self) -> float:
        """The share of mu^2 that is not yet spent. Once charged, it allows for earlier attempts' counts."""
        return self._accountant.left if self._accountant else 1.0

    @property
    def spent(self) -> bool:
        """Whether the whole budget is spent, so that the ledger has been handed the answers to keep."""
        return self._accountant is not None and self._accountant.spent

    @property
    def n(self) -> float:
        """The count of the people as it stands, fit to divide by."""
        return max(self._counted.values, FEWEST_PEOPLE)

    def sigma(self, query: Any, share: float) -> float:
        """About the noise that a query, or a class of them but `VectorSum`, gets for this share."""
        return self._sensitivity(query) / self.mu / math.sqrt(share)

    def receipt(self) -> dict[str, Any]:
        """What was promised and spent. It is the only source of a release's `privacy`."""
        promise, per_unit = self._promise, self.cells.per_unit
        return {
            "epsilon": promise.epsilon,
            "delta": promise.delta,
            "threshold_delta": promise.threshold_delta,
            "mu": self._mu,
            "rho": self._mu**2 / 2,
            "neighbors": promise.neighbors,
            "calibration": promise.calibration,
            "privacy_unit": promise.unit,
            "per_unit": "mean" if per_unit in ("sum", "any") else per_unit,
            "n_sigma": (self._count and self._count.sigma) or None,
            "steps": [step._asdict() for step in (self._accountant.steps if self._accountant else ())],
        }

    # Reading.

    def read_sample(self, people: float) -> None:
        """Read the table for `draw_sample` to draw about so many `people` from. Labels are read in its place."""
        if self.unlisted:
            self._label_totals()
        elif not self._replays:
            log.info("Reading a sample of the table")
            self._exact.read_sample(people)

    def draw_sample(self, people: float) -> float:
        """Make the sample for later queries, of about so many `people`. Returns each one's chance to be in it."""
        return self._exact.draw(people, self.n, lazily=self._replays)

    def prefetch(self, queries: Sequence[Query], sample: float | None = None) -> None:
        """Sum some queries in one pass, for `measure` to use. It also does what `read_sample(sample)` would."""
        if not self._replays:
            log.info("Summing over the table")
            self._exact.prefetch(list(map(plain_copy, queries)), sample)

    # Measuring.

    def count(self, share: float) -> Noisy:
        """The number of people. A secret one is bought for this share, and pooled with any that was bought before."""
        if self._promise.private_count:
            exact = np.array([float(self._passes.people)])
            (value,), sigma = self._noisy("count", Count(), 1 + ROUNDING, share, exact)
            earlier, earlier_sigma = self._count or (0.0, math.inf)
            precision = sigma**-2 + earlier_sigma**-2
            pooled = (value * sigma**-2 + earlier * earlier_sigma**-2) / precision
            self._count = Noisy(float(pooled), precision**-0.5)
        return self._counted

    def measure(self, name: str, query: Query, share: float) -> Noisy:
        """A query's sums with noise, for this `share` of mu^2. The release lists the cost under `name`.

        A matrix comes back whole. Its diagonal has the noise sigma, and its other entries sigma / sqrt(2).
        """
        query = plain_copy(query)
        sensitivity = self._sensitivity(query)
        if isinstance(query, PairSum):
            return self._measure_pairs(name, query, sensitivity, share)
        if self._replays:  # Only the size matters.
            (exact,) = Summation([query], len(self.columns), self.wide).finished(None)
        else:
            exact = self._exact.take(query)
        return self._noisy(name, query, sensitivity + ROUNDING, share, exact)

    def find_labels(self, share: float) -> Found:
        """The labels of the unlisted columns that enough people have. A fit can ask once."""
        if self._labels_found or not self.unlisted:
            raise RunError("Labels can be found only once. Please report this.")
        self._labels_found, totals, most = True, self._label_totals(), most_labels(self.cells)

        def threshold(sigma: float) -> float:
            # Each attempt at one release takes half of the chance that is left, and keeps half of that in hand
            # for the lattice that the noise lies on.
            attempts = sum(step.name == "labels" for step in self._charged().steps)
            chance = math.log(self._promise.threshold_delta) - math.log(2 ** (attempts + 1) * most)
            return self._label_floor + 1 - sigma * float(ndtri_exp(chance))

        def answer(add_noise: Callable[[np.ndarray], np.ndarray], sigma: float) -> np.ndarray:
            with silently():  # The number of draws is exact.
                values = add_noise(np.array([total for _, total in totals]))
            passed = {totals[place][0]: values[place] for place in np.flatnonzero(values > threshold(sigma))}
            return np.frombuffer(json.dumps(passed).encode(), np.uint8)

        sensitivity = self._sensitivity(Histogram) + ROUNDING
        text, sigma = self._charged().release("labels", sensitivity, float(share), 2 * most, answer)
        weights: dict[str, dict[str, float]] = {column: {} for column in self.unlisted}
        for name, weight in json.loads(text.tobytes()).items():
            place, _, label = name.partition(":")
            weights[self.unlisted[int(place)]][label] = weight
        return Found(weights, sigma, threshold(sigma))

    def use_labels(self, labels: Mapping[str, Sequence[str]]) -> None:
        """From now on, the rows have a column for each of these labels."""
        texts = {column: [str(label) for label in labels.get(column, ())] for column in self.unlisted}
        self._passes.cells = self.cells.with_labels(texts)
        self._exact, self._labels = ExactSums(self._passes), None

    # The exact values, which never leave this class.

    @cached_property
    def _mu(self) -> float:
        public = self._promise.calibration == "paper" and not self._promise.private_count
        return self._promise.mu(self._passes.people if public else 0)

    @property
    def _replays(self) -> bool:
        return self._accountant is not None and self._accountant.replays

    @property
    def _counted(self) -> Noisy:
        if not self._promise.private_count:
            return Noisy(float(self._passes.people), 0.0)
        if self._count is None:
            raise RunError("The count is a secret, and has not been measured. Please report this.")
        return self._count

    @property
    def _label_floor(self) -> float:
        return float(np.clip(1 / self._mu, *_LABEL_FLOORS))

    def _sensitivity(self, query: Any) -> float:
        return query.sensitivity.replaced if self._promise.replaces else query.sensitivity.added

    def _label_totals(self) -> list[tuple[str, float]]:
        if self._labels is None:
            log.info("Reading the table's labels")
            self._labels = label_totals(self._passes, self._label_floor)
        return self._labels

    def _charged(self) -> Accountant:
        """The accountant. Before there is one, all that can be checked is checked, and the ledger is charged."""
        if self._accountant is None:
            if self.unlisted:
                self._label_totals()
            self._passes.check()
            self._accountant = Accountant(self._mu, self._charge(self._promise, self._mu))
        return self._accountant

    def _noisy(self, name: str, query: Query, sensitivity: float, share: float, exact: np.ndarray) -> Noisy:
        """A matrix gets its noise in Frobenius's norm, in which an entry off the diagonal counts twice."""
        matrix, weights = isinstance(query, OuterSum | PairSum), np.ones(1)
        if matrix:
            weights = np.where(triangle(np.eye(math.isqrt(2 * len(exact)), dtype=bool)), 1, math.sqrt(2))
        values, sigma = self._charged().release(
            str(name), sensitivity, float(share), len(exact), lambda add_noise, _: add_noise(exact * weights)
        )
        return Noisy(from_triangle(values / weights) if matrix else values, sigma)

    def _measure_pairs(self, name: str, query: PairSum, sensitivity: float, share: float) -> Noisy:
        """The kernel rounds, so each of two tables' sums may be off by KERNEL_ERROR for each of its rows.

        Where the count is a secret, that margin is for more rows than any table with this noisy count has.
        """
        if self.by_person or self.wide:
            raise RunError("Kendall's matrix needs one dense row a person. Please report this.")
        n, width = self.n, len(self.columns)
        secret = max(_LEAST_ALLOWED_FOR, n + _SIGMAS_ALLOWED_FOR * self._counted.sigma)
        sensitivity += 2 * KERNEL_ERROR * (secret if self._promise.private_count else n)
        factor, exact = pair_factor(query, self._sign, n), np.zeros((width, width))
        if not self._replays:
            log.info("Reading the table's pairs")
            exact = pair_sum(self._passes, query, self._sign, n)
        return self._noisy(name, query, sensitivity * factor, share, triangle(exact) * factor)
