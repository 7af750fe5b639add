import math

import mpmath
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dppca_spark as dp
from dppca_spark.core.promise import Budget, epsilon_of
from tests.support import spiked

# epsilon, delta, sigma at sensitivity 1, n sigma without the kernel's margin, n sigma of the paper
TABLE = [
    (0.1, 1e-6, 36.304690, 102.685171, 211.952101),
    (0.5, 1e-5, 7.031827, 19.889009, 38.758442),
    (1, 1e-5, 3.730632, 10.551820, 19.379221),
    (1, 1e-6, 4.224679, 11.949196, 21.195210),
    (3, 1e-4, 1.223157, 3.459611, 5.791483),
    (8, 1e-5, 0.600229, 1.697704, 2.422403),
]


def true_delta(mu, epsilon):
    with mpmath.workdps(80):
        mu, epsilon = mpmath.mpf(mu), mpmath.mpf(epsilon)
        return mpmath.ncdf(mu / 2 - epsilon / mu) - mpmath.exp(epsilon) * mpmath.ncdf(-mu / 2 - epsilon / mu)


@pytest.mark.parametrize(("epsilon", "delta", "unit", "analytic", "paper"), TABLE)
def test_sigma_has_its_known_values(epsilon, delta, unit, analytic, paper):
    rows, options = (
        spiked(10, 2),
        {"epsilon": epsilon, "delta": delta, "estimator": "kendall", "neighbors": "replace"},
    )
    assert 1 / Budget(epsilon, delta).mu == pytest.approx(unit, abs=1e-6)
    assert 10 * dp.fit(rows, **options).sigma == pytest.approx(analytic, abs=1e-6)
    assert 10 * dp.fit(rows, **options, calibration="paper").sigma == pytest.approx(paper, abs=1e-6)


def test_the_papers_noise_is_refused_where_it_is_too_small():
    with pytest.raises(dp.OptionError, match="too small"):
        dp.fit(None, epsilon=50, delta=1e-5, calibration="paper")


def test_sensitivity_has_the_kernels_margin_and_the_signs_bound():
    release = dp.fit(spiked(2000, 3), epsilon=1, neighbors="replace", sign="winsor", radius=3)
    assert release.privacy["steps"][-1]["sensitivity"] == pytest.approx(
        (math.sqrt(8) / 2000 + 2e-10) * 9, rel=1e-10
    )


@given(st.floats(-6, 6), st.floats(-300, -0.01))
def test_mu_keeps_delta_and_wastes_nothing(log_epsilon, log_delta):
    epsilon, delta = 10**log_epsilon, max(10**log_delta, 1e-300)
    mu = Budget(epsilon, delta).mu
    assert true_delta(mu, epsilon) <= delta < true_delta(mu * (1 + 1e-6), epsilon)
    assert true_delta(mu, epsilon_of(mu, delta)) <= delta


@pytest.mark.parametrize("estimator", ["classical", "robust", "kendall"])
@pytest.mark.parametrize("neighbors", ["add-remove", "replace"])
@pytest.mark.parametrize(
    "options", [{}, {"standardize": True, "scree": True}, {"histogram": True, "on_invalid": "skip"}], ids=str
)
def test_the_steps_spend_the_whole_budget_and_never_more(estimator, neighbors, options):
    release = dp.fit(
        spiked(6000, 3), epsilon=1, delta=1e-6, estimator=estimator, neighbors=neighbors, **options
    )
    mu = math.hypot(*(step["sensitivity"] / step["sigma"] for step in release.privacy["steps"]))
    assert true_delta(mu, 1) <= 1e-6 < true_delta(mu * (1 + 1e-6), 1)


def test_the_chance_of_showing_a_label_comes_out_of_delta():
    table = pd.DataFrame(spiked(6000, 2), columns=["a", "b"]).assign(kind=["x", "y"] * 3000)
    privacy = dp.fit(table, epsilon=1, delta=1e-9, categories=["kind"]).privacy
    mu = math.hypot(*(step["sensitivity"] / step["sigma"] for step in privacy["steps"]))
    assert (
        privacy["threshold_delta"] == pytest.approx(1e-11, rel=1e-9, abs=0)
        and true_delta(mu, 1) <= 1e-9 - 1e-11
    )
