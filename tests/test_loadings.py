"""Covariances, and what a release says of its own loadings."""

import numpy as np
import pandas as pd
import pytest

import dppca_spark as dp
from tests.support import spiked

BUDGET = {"epsilon": 1.0, "delta": 1e-6}
PRIVATE = {**BUDGET, "standardize": True}


def factors(n=20_000, width=6, strengths=(1.0, 0.6)):
    """Gaussian rows with common factors, in columns of different sizes and places."""
    random = np.random.default_rng(0)
    weights = random.normal(size=(len(strengths), width)) * np.c_[list(strengths)]
    rows = random.normal(size=(n, len(strengths))) @ weights + random.normal(size=(n, width))
    return pd.DataFrame((rows + 5) * np.geomspace(1, 1000, width)).add_prefix("x")


TABLE = factors()


@pytest.fixture(scope="module")
def release():
    return dp.fit(TABLE, **PRIVATE)


def test_covariance_and_correlation_are_the_tables_in_its_own_units(release):
    units = np.outer(TABLE.std(), TABLE.std())
    assert np.abs((release.covariance() - TABLE.cov()) / units).max().max() < 0.05
    assert np.abs(release.correlation() - TABLE.corr()).max().max() < 0.03
    exact = dp.fit(TABLE, method="covariance", standardize=True)
    pd.testing.assert_frame_equal(exact.covariance(), TABLE.cov())
    pd.testing.assert_frame_equal(exact.correlation(), TABLE.corr())


@pytest.mark.parametrize("standardize", [False, True])
def test_an_indefinite_matrix_gives_a_semidefinite_covariance_nearer_to_the_truth(standardize):
    rows = spiked(3000, 60)
    release = dp.fit(rows, standardize=standardize, **BUDGET)
    scale, truth = np.ones(60) if release.scale is None else release.scale, np.cov(rows.T)
    assert release.eigenvalues[-1] < 0 <= np.linalg.eigvalsh(release.covariance())[0] + 1e-9
    assert (
        np.linalg.eigvalsh(release.correlation())[0] > -1e-9 and (np.diag(release.correlation()) == 1).all()
    )
    as_released = np.linalg.norm(release.matrix * np.outer(scale, scale) - truth)
    assert np.linalg.norm(release.covariance() - truth) < 0.8 * as_released


@pytest.mark.parametrize("estimator", ["kendall", "robust"])
def test_what_needs_a_covariance_refuses_signs_and_names_classical(estimator, release):
    signs = dp.fit(TABLE[:3000], estimator=estimator, **BUDGET)
    asks = [
        signs.covariance,
        signs.describe,
        signs.correlation,
        lambda: signs.regress("x0"),
        lambda: signs.sample_rows(1),
    ]
    for ask in [*asks, lambda: dp.compare(release, signs)]:
        with pytest.raises(dp.OptionError, match=f'{estimator} release.*estimator="classical"'):
            ask()


def test_varimax_agrees_with_statsmodels():
    release = dp.fit(factors(width=8, strengths=[1.0] * 3), k=3, method="covariance", standardize=True)
    # From rotate_factors(release.directions, "varimax") of statsmodels 0.15.
    theirs = np.transpose(
        [
            [0.19446, -0.003827, 0.502747, -0.054312, -0.038347, 0.113882, 0.580593, 0.595768],
            [-0.31826, -0.021714, 0.205211, 0.635992, 0.085517, 0.60565, -0.250207, 0.122118],
            [0.299165, 0.646236, 0.005203, 0.060801, 0.694653, 0.037476, 0.015987, -0.070376],
        ]
    )
    ours = release.varimax()
    assert np.abs(theirs @ (theirs.T @ ours.to_numpy()).round() - ours).max().max() < 1e-4
    assert ours.index.equals(release.loadings.index)


def test_varimax_finds_the_groups_of_a_questionnaire():
    random = np.random.default_rng(0)
    traits = random.normal(size=(20_000, 3)) * [1.4, 1.2, 1.0] + 0.6 * random.normal(size=(20_000, 1))
    release = dp.fit(np.repeat(traits, 4, axis=1) + random.normal(size=(20_000, 12)), k=3, **PRIVATE)
    expected = np.repeat(np.eye(3), 4, axis=0) / 2
    assert np.abs(release.varimax().to_numpy() - expected).max() < 0.08
    assert np.abs(np.abs(release.directions) - expected).max() > 0.2


@pytest.mark.parametrize(
    "options",
    [PRIVATE, BUDGET, {**BUDGET, "epsilon": 5.0, "pairs": "all"}],
    ids=["standardized", "raw", "kendall"],
)
def test_intervals_hold_the_tables_own_loadings_as_often_as_they_say(options):
    signs = "pairs" in options
    table = (TABLE / TABLE.std() * np.linspace(1, 2, 6))[: 1500 if signs else None]
    method = {"method": "kendall" if signs else "covariance", "standardize": "standardize" in options}
    truth, held = dp.fit(table, **method).directions, []
    for _ in range(12):
        release = dp.fit(table, **options)
        low, high = release.loading_intervals(0.9)
        aligned = truth * np.sign((truth * release.directions).sum(axis=0))
        assert np.median(high - low) < 0.3 or signs
        held.append((low <= aligned) & (high >= aligned))
    assert np.mean(held) > 0.75


def test_reliable_k_counts_the_directions_whose_span_stands_out():
    two = dp.fit(spiked(20_000, 12), k=5, **BUDGET)
    assert [two.reliable_k, two.with_k(1).reliable_k] == [2, 1]
    tied = dp.fit(spiked(20_000, 12) * np.r_[2, 3, np.ones(10)], k=2, **BUDGET)
    assert [tied.reliable_k, tied.with_k(1).reliable_k] == [2, 0]
    assert dp.fit(spiked(20_000, 14)[:, 2:], k=5, **BUDGET).reliable_k == 0
    assert dp.fit(spiked(20_000, 8)[:, 2:], k=3, standardize=True, pairs="groups", **BUDGET).reliable_k == 0


def test_varimax_leaves_the_principal_directions_of_two_equally_strong_groups():
    target = np.kron([[0.6, 0.2], [0.2, 0.6]], np.ones((3, 3))) + 0.4 * np.eye(6)
    noise = np.random.default_rng(0).normal(size=(1000, 6))
    table = np.linalg.qr(noise - noise.mean(axis=0))[0] @ np.linalg.cholesky(target).T
    turned = dp.fit(table, k=2, method="covariance").varimax().to_numpy()
    assert np.sort(np.abs(turned).ravel()) == pytest.approx([0] * 6 + [3**-0.5] * 6, abs=1e-6)


def test_a_constant_column_has_no_spread_and_an_empty_one_no_figure():
    release = dp.fit(TABLE.assign(year=2026, empty=np.nan), **PRIVATE)
    covariance = release.covariance()
    assert not covariance.year.dropna().any() and covariance["empty"].isna().all()
    assert all((end.loc["year"].abs() < 1e-9).all() for end in release.loading_intervals())


def test_a_wide_table_gives_no_figure_for_what_the_noise_swamps():
    random = np.random.default_rng(0)
    favoured = np.arange(200) % 4 == random.integers(4, size=(30_000, 1))
    rows = 1.0 * (random.random((30_000, 200)) < np.where(favoured, 0.9, 0.1) / np.arange(1, 201) ** 1.3)
    release = dp.fit(rows, max_columns=150, **BUDGET)
    with pytest.warns(dp.DPPCAWarning, match="NaN"):
        errors = release.correlation().to_numpy() - np.corrcoef(rows[:, release.column_choice["places"]].T)
    assert np.isnan(errors).any() and np.abs(errors[:4, :4]).max() < 0.05 and np.nanstd(errors) < 0.15
