"""The promise of a fit, and its mu: the one number that describes a Gaussian mechanism.

A sum with sensitivity D and noise sigma has mu = D / sigma. It is (epsilon, delta)-private exactly when
Phi(mu/2 - epsilon/mu) - e^epsilon Phi(-mu/2 - epsilon/mu) <= delta (Balle and Wang 2018), and mu^2 adds
up over steps and releases (Dong, Roth and Su 2022).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from numbers import Real

from scipy.special import erfcx, log_ndtr

from dppca_spark.core.kernel import KERNEL_ERROR
from dppca_spark.errors import OptionError

# Root finding ends this far on the safe side, which covers the rounding in log_delta.
SAFETY = 1e-10
_NO_CANCELLATION = 5
"""From here on the formula's first term is about 1 and far above its second, and erfcx would soon overflow."""
_RATIO_ERROR = 2e-15
"""Added to 1 - ratio, so that rounding can only overstate delta."""
MOST_THRESHOLD_DELTA = 1e-10
"""A label of one person reveals that person outright, so its chance stays this small whatever delta is."""


@dataclass(frozen=True)
class Budget:
    """A promise of (`epsilon`, `delta`)-differential privacy. Raises OptionError if either is out of range."""

    epsilon: float
    delta: float

    def __post_init__(self) -> None:
        if not (_is_number(self.epsilon) and 1e-6 <= self.epsilon <= 1e6):
            raise OptionError(f"`epsilon` must be a number from 1e-6 to 1e6, not {self.epsilon!r}.")
        if not (_is_number(self.delta) and 1e-300 <= self.delta < 1):
            raise OptionError(f"`delta` must be above 0 and below 1, such as 1e-6, not {self.delta!r}.")

    @property
    def mu(self) -> float:
        """The largest mu that keeps this budget, rounded down."""
        return _mu_of(self.epsilon, self.delta)


@dataclass(frozen=True)
class Promise:
    """What a fit guarantees, and to whom. The noise, the ledger's charge and the release all follow from it."""

    epsilon: float
    delta: float
    unit: str | None = None
    """The ID column of the people who are protected. Without one, each row is a person."""
    neighbors: str = "add-remove"
    filtered: bool = False
    """Behind a filter, a replaced person can also come or go."""
    calibration: str = "analytic"
    finds_labels: bool = False

    @property
    def replaces(self) -> bool:
        """Whether one person may take another's place."""
        return self.neighbors != "add-remove"

    @property
    def private_count(self) -> bool:
        """Whether one person may come or go, so that their number is a secret."""
        return self.filtered or not self.replaces

    @property
    def threshold_delta(self) -> float:
        """The part of delta that is the chance of showing a label because of one person. It lies outside mu."""
        return min(self.delta / 100, MOST_THRESHOLD_DELTA) if self.finds_labels else 0.0

    def mu(self, rows: int = 0) -> float:
        """Of all the fit's noisy sums together. The paper's depends slightly on a public number of `rows`."""
        budget = Budget(self.epsilon, self.delta - self.threshold_delta)
        return paper_mu(budget, rows) if self.calibration == "paper" else budget.mu


@lru_cache(maxsize=64)
def _mu_of(epsilon: float, delta: float) -> float:
    low, _ = _crossing(lambda mu: log_delta(mu, epsilon) > math.log(delta))
    return low * (1 - SAFETY)


def paper_mu(budget: Budget, rows: int = 0) -> float:
    """The mu of the published noise, 4 b^2 sqrt(2 ln(1.25 / delta)) / (rows epsilon). 0 rows give the least."""
    sensitivity = 2 * math.sqrt(2) + 2 * KERNEL_ERROR * rows
    mu = sensitivity * budget.epsilon / (4 * math.sqrt(2 * math.log(1.25 / budget.delta)))
    if mu > budget.mu:
        cause = f"The paper's noise is too small for epsilon {budget.epsilon:g} and delta {budget.delta:g}"
        raise OptionError(f'{cause}: the guarantee would not hold. Use `calibration="analytic"`.')
    return mu


def epsilon_of(mu: float, delta: float) -> float:
    """The least epsilon that a mechanism with this mu keeps at this delta, rounded up."""
    if mu == 0 or log_delta(mu, 0.0) <= math.log(delta):
        return 0.0
    _, high = _crossing(lambda epsilon: log_delta(mu, epsilon) <= math.log(delta))
    return high * (1 + SAFETY / 10)


def log_delta(mu: float, epsilon: float) -> float:
    """Logarithm of the least delta that goes with this mu and epsilon."""
    upper, lower = mu / 2 - epsilon / mu, -mu / 2 - epsilon / mu
    first = float(log_ndtr(upper))
    if upper > _NO_CANCELLATION:
        return first + math.log1p(-math.exp(epsilon + log_ndtr(lower) - first))
    # The second term over the first. With erfcx their large exponents cancel on paper, not in floats.
    ratio = erfcx(-lower / math.sqrt(2)) / erfcx(-upper / math.sqrt(2))
    return first + math.log(1 - ratio + _RATIO_ERROR)


def _crossing(above: Callable[[float], bool]) -> tuple[float, float]:
    """Two close positive numbers, between which a monotone test turns from false to true."""
    low, high = 1e-30, 1e30
    for _ in range(64):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if above(middle) else (middle, high)
    return low, high


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)
