"""What the ledger's tests share."""

import math

from scipy.optimize import brentq
from scipy.stats import norm

from dppca_spark.ledger.accounts import Request


def mu_of(epsilon, delta):
    """Balle and Wang's formula, solved without the package, and a hair on the safe side."""

    def excess(mu):
        return norm.cdf(mu / 2 - epsilon / mu) - math.exp(epsilon) * norm.cdf(-mu / 2 - epsilon / mu) - delta

    return brentq(excess, 1e-4, 20, xtol=1e-15) * (1 - 1e-9)


def total_for(releases, delta=1e-6):
    """The epsilon that so many releases of epsilon 1 cost together, a hair on the roomy side."""
    mu = math.sqrt(releases) * mu_of(1, delta)
    return brentq(lambda epsilon: mu_of(epsilon, delta) - mu, 0.01, 40, xtol=1e-13)


def asking(release_id=None, epsilon=1.0, delta=1e-6, labels=0.0, **others):
    """A request, as a fit makes it. `labels` is the part of delta that goes to finding labels."""
    fields = {"privacy_unit": None, "neighbors": "add-remove", "options": {}, "threshold_delta": labels}
    fields |= {"mu_squared": mu_of(epsilon, delta - labels) ** 2} | others
    return Request(
        time="2026-01-01T00:00:00+00:00", release_id=release_id, epsilon=epsilon, delta=delta, **fields
    )


def count_of(request, share=0.01):
    """The steps of a run that stopped at its count."""
    cost = share * request.mu_squared
    return [{"name": "count", "sensitivity": 1.0, "sigma": cost**-0.5, "mu_squared": cost}]
