"""One fit's accountant: it holds the steps to the fit's total mu^2, and is the only caller of the sampler.

The total is fixed beforehand. Then a step and its share may follow from earlier noisy values, and the fit is
still one Gaussian mechanism with that total (Smith and Thakurta 2022).
"""

import io
import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dppca_spark.core import noise
from dppca_spark.errors import RunError

_ROUND_UP = 1 + 1e-13
"""Each sigma is raised by far more than the rounding in the few operations that give it."""
_NOTHING_LEFT = 1e-9
Answer = Callable[[Callable[[np.ndarray], np.ndarray], float], np.ndarray]


class Step(NamedTuple):
    """What one noisy sum cost. A release lists these."""

    name: str
    sensitivity: float
    sigma: float
    share: float
    """Its part of the total mu^2."""


class Payment(NamedTuple):
    """What the ledger answers to a charge. The default is that of a fit without a ledger."""

    earlier: Sequence[tuple[str, float, float]] = ()
    """The name, sensitivity and sigma of the steps that earlier attempts have spent of this budget."""
    paid: bytes | None = None
    """The answers of an attempt that spent it all. They are given again, and no noise is drawn."""
    keep: Callable[[bytes], None] | None = None
    """Stores the answers once the budget is spent, so that a later fault does not lose them."""
    basis: str = ""
    """What the answers rest on beside the options, such as earlier releases. They are given again only for the same."""


class Accountant:
    """Spends shares of `mu`^2."""

    def __init__(self, mu: float, payment: Payment) -> None:
        self.mu, self._payment, self.replays = mu, payment, payment.paid is not None
        self.steps = [Step(*step, (step[1] / step[2] / mu) ** 2) for step in payment.earlier]
        self._answers: deque[np.ndarray] = deque()
        if payment.paid is not None:
            with np.load(io.BytesIO(payment.paid), allow_pickle=False) as stored:
                self._answers.extend(stored[f"arr_{place}"] for place in range(len(stored)))

    @property
    def left(self) -> float:
        """The share that is not yet spent."""
        return 1 - math.fsum(step.share for step in self.steps)

    @property
    def spent(self) -> bool:
        return self.left < _NOTHING_LEFT

    def release(
        self, name: str, sensitivity: float, share: float, moved: int, answer: Answer
    ) -> tuple[np.ndarray, float]:
        """Pay for a step, and return its answer and its sigma. `answer` gets the way to add noise, and that sigma.

        Noise lies on a lattice. Rounding to it moves each of two tables' sums by at most half a spacing, so it adds
        spacing * sqrt(moved) to the sensitivity, where `moved` is the most sums that one person can move.
        """
        if not 0 < share <= self.left:
            raise RunError("A step asked for more than the budget has left. Please report this.")
        mu = self.mu * math.sqrt(share)
        spacing = noise.lattice(sensitivity / mu)
        sensitivity += spacing * math.sqrt(moved)
        step = Step(name, sensitivity, sensitivity / mu * _ROUND_UP, share)
        self.steps.append(step)
        if self.replays:
            return self._replayed(step), step.sigma
        found = answer(lambda sums: noise.noisy(sums, step.sigma, spacing), step.sigma)
        if self._payment.keep:
            self._answers += [np.array(self._tag(step)), found.copy()]
            if self.spent:
                file = io.BytesIO()
                np.savez(file, *self._answers)
                self._answers.clear()
                self._payment.keep(file.getvalue())
        return found, step.sigma

    def _tag(self, step: Step) -> str:
        return f"{step} {self._payment.basis}"

    def _replayed(self, step: Step) -> np.ndarray:
        if not self._answers or self._answers.popleft() != self._tag(step):
            way = "Use that run's columns, earlier releases and version, or another `release_id`."
            raise RunError(f"The sums that an earlier run with this ID paid for do not fit this run. {way}")
        return self._answers.popleft()
