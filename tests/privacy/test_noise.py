"""The noise that is drawn is the noise that is stated. Each bound is over 6 standard errors wide."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from opendp import mod
from scipy import stats

import dppca_spark as dp
from dppca_spark.core import noise
from dppca_spark.core.accountant import Accountant, Payment
from tests.support import spiked

pytestmark = pytest.mark.real_noise
KENDALL = {"estimator": "kendall", "neighbors": "replace", "epsilon": 1, "delta": 1e-6}


def spreads_match(p=10, fits=120):
    rows = spiked(30, p)
    exact = dp.fit(rows, method="kendall").matrix
    releases = [dp.fit(rows, **KENDALL) for _ in range(fits)]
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


def test_noise_is_gaussian_across_batches_and_on_its_lattice():
    values = noise.noisy(np.full(5000, 5.1), 3.0, spacing := noise.lattice(3.0))
    assert stats.kstest(values, stats.norm(5.1, 3).cdf).pvalue > 1e-9 and len(set(values)) == 5000
    assert (values % spacing == 0).all() and 3.0 / spacing > 2**40


@pytest.mark.parametrize(
    ("value", "sigma"), [(np.nan, 1.0), (np.inf, 1.0), (0.0, 0.0), (0.0, np.nan), (0.0, 1e-9)]
)
def test_a_sum_or_sigma_that_would_hide_a_fault_is_refused(value, sigma):
    with pytest.raises(dp.RunError):
        noise.noisy(np.array([value]), sigma, noise.lattice(1.0))


@pytest.mark.parametrize("estimator", ["kendall", "classical", "robust"])
def test_every_draw_is_in_the_releases_steps_with_its_sigma(monkeypatch, estimator):
    real, sigmas = noise.noisy, []
    monkeypatch.setattr(noise, "noisy", lambda *given: sigmas.append(given[1]) or real(*given))
    release = dp.fit(
        spiked(5000, 2) + 99, epsilon=1, delta=1e-6, standardize=True, histogram=True, estimator=estimator
    )
    assert set(sigmas) == {step["sigma"] for step in release.privacy["steps"]} and len(sigmas) == len(
        release.privacy["steps"]
    )


def of_zero(add_noise, sigma):
    return add_noise(np.zeros(1))


def test_the_account_never_passes_its_total():
    account = Accountant(2.0, Payment())
    assert account.release("a", 3.0, 0.75, 1, of_zero)[1] == pytest.approx(3**0.5)
    with pytest.raises(dp.RunError):
        account.release("b", 1.0, 0.26, 1, of_zero)


def test_the_lattices_rounding_is_in_the_sensitivity():
    account = Accountant(1e-6, Payment())
    account.release("a", 1.0, 1.0, 10**6, of_zero)
    (step,) = account.steps
    assert (
        step.sensitivity == 1 + 1000 * noise.lattice(1e6) > 1.00001 and step.sigma >= step.sensitivity / 1e-6
    )


@pytest.mark.parametrize("features", [set(), {"contrib"}])
def test_overlapping_fits_leave_opendps_features_as_they_were(features):
    before = set(mod.GLOBAL_FEATURES)
    mod.disable_features(*before)
    mod.enable_features(*features)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: dp.fit(spiked(10, 2), **KENDALL), range(16)))
    after = set(mod.GLOBAL_FEATURES)
    mod.disable_features(*features)
    mod.enable_features(*before)
    assert after == features


def test_numpys_seed_does_not_fix_the_noise():
    matrices = []
    for _ in range(2):
        np.random.seed(0)
        matrices.append(dp.fit(spiked(10, 2), **KENDALL).matrix)
    assert not np.array_equal(*matrices)
