"""The noise that is drawn is the noise that is stated. Each bound is over 6 standard errors wide."""

import numpy as np
import pytest
from scipy import stats

import dppca_spark as dp
from dppca_spark.privacy import noise
from dppca_spark.privacy.calibration import Step
from tests.support import spiked


def spreads_match(p=10, fits=120):
    rows = spiked(30, p)
    exact = dp.fit(rows, method="kendall").matrix
    releases = [dp.fit(rows, epsilon=1, delta=1e-6) for _ in range(fits)]
    drawn = np.array([(release.matrix - exact) / release.sigma for release in releases])
    assert np.array_equal(drawn, drawn.transpose(0, 2, 1))
    diagonal, off = drawn[:, range(p), range(p)], drawn[:, np.tri(p, k=-1, dtype=bool)] * np.sqrt(2)
    return [abs(np.sqrt(np.mean(values**2)) - 1) < 0.13 for values in (diagonal, off)]


def test_the_matrix_has_the_stated_noise_on_and_off_the_diagonal():
    assert spreads_match() == [True, True]


def test_that_check_fails_when_sigma_is_30_percent_too_small(monkeypatch):
    real = noise.make_gaussian
    monkeypatch.setattr(
        noise, "make_gaussian", lambda domain, metric, sigma: real(domain, metric, 0.7 * sigma)
    )
    assert spreads_match() == [False, False]


def test_noise_is_gaussian_and_a_value_read_twice_is_the_same():
    noised = noise.Noised(np.full((2, 2000), 5.0), 3.0)
    part, single, whole = noised[1, 10:20], noised[0, 7], noised[:]
    assert np.array_equal(part, whole[1, 10:20]) and single == whole[0, 7] == noised[0, np.array([7, 7])][1]
    assert stats.kstest(whole.ravel(), "norm", (5, 3)).pvalue > 1e-9


@pytest.mark.parametrize(("value", "sigma"), [(np.nan, 1.0), (np.inf, 1.0), (0.0, 0.0), (0.0, np.nan)])
def test_a_sum_or_sigma_that_would_hide_a_fault_is_refused_before_the_charge(value, sigma):
    mechanism = noise.Mechanism({"a": Step("a", 1, sigma, 1)}, lambda: pytest.fail("charged"))
    with pytest.raises(dp.RunError):
        mechanism.release("a", np.array([value]))


def test_every_draw_is_a_listed_step_with_its_sigma(monkeypatch):
    real, sigmas = noise.make_gaussian, []
    monkeypatch.setattr(noise, "make_gaussian", lambda *given: sigmas.append(given[2]) or real(*given))
    release = dp.fit(spiked(3000, 2), epsilon=1, delta=1e-6, standardize=True, histogram=True)
    assert sorted(sigmas) == sorted(step["sigma"] for step in release.privacy["steps"]) and len(sigmas) == 8


def test_a_step_is_noised_once_only():
    mechanism = noise.Mechanism({"a": Step("a", 1, 1, 1)}, lambda: None)
    mechanism.release("a", np.zeros(1))
    with pytest.raises(KeyError):
        mechanism.release("a", np.zeros(1))


def test_numpys_seed_does_not_fix_the_noise():
    matrices = []
    for _ in range(2):
        np.random.seed(0)
        matrices.append(dp.fit(spiked(10, 2), epsilon=1, delta=1e-6).matrix)
    assert not np.array_equal(*matrices)
