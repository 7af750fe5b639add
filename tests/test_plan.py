"""A plan, against the fits that it plans."""

import json

import numpy as np
import pandas as pd
import pytest

import dppca_spark as dp
from tests.support import spiked

pytestmark = pytest.mark.filterwarnings("ignore::dppca_spark.DPPCAWarning")
each_estimator = pytest.mark.parametrize("estimator", ["classical", "robust", "kendall"])


@pytest.mark.parametrize("neighbors", ["add-remove", "replace"])
@pytest.mark.parametrize(
    "asked", [{}, {"estimator": "robust"}, {"estimator": "kendall", "histogram": True}, {"max_columns": 4}]
)
def test_the_planned_noise_is_what_a_fit_gets(asked, neighbors):
    options = {"epsilon": 1, "neighbors": neighbors, **asked}
    plan = json.loads(json.dumps(dp.plan(20_000, 6, **options).to_dict()))
    planned, spent = (
        [step["sigma"] for step in steps if step["name"] == "directions"]
        for steps in (plan["steps"], dp.fit(spiked(20_000, 6), **options).privacy["steps"])
    )
    assert planned == pytest.approx(spent, rel=0.1)


@pytest.mark.parametrize("estimator", ["classical", "robust"])
def test_a_table_that_lacks_rows_is_one_that_a_fit_refuses(estimator):
    options = {"epsilon": 1, "neighbors": "replace", "estimator": estimator}
    least = dp.plan(1000, 10, **options).least_rows
    assert dp.plan(least // 2, 10, **options).lacks_rows and not dp.plan(least, 10, **options).lacks_rows
    assert dp.fit(spiked(least, 10), **options).n == least
    with pytest.raises(dp.NotReady):
        dp.fit(spiked(least // 2, 10), **options)


@pytest.mark.parametrize("categories", [None, ["kind"]])
def test_a_ledger_admits_exactly_the_planned_number_of_releases(tmp_path, categories):
    table = pd.DataFrame(spiked(6000, 2), columns=["a", "b"]).assign(kind="one")
    ledger = str(tmp_path / "ledger.json")
    dp.Ledger.init(ledger, 2.0, 1e-9)
    each = dp.plan(6000, 2, epsilon=2.0, releases=4, categories=categories).epsilon
    for _ in range(4):
        dp.fit(table, epsilon=each, ledger=ledger, categories=categories)
    with pytest.raises(dp.LedgerError):
        dp.fit(table, epsilon=each / 4, ledger=ledger)


@each_estimator
def test_the_epsilon_for_an_angle_gives_that_angle(estimator):
    like = dp.fit(spiked(10_000, 6), epsilon=2, estimator=estimator)
    rows = spiked(30_000, 6, seed=1)
    truth = np.linalg.eigh(np.cov(rows.T))[1][:, ::-1][:, :2]
    epsilon = dp.plan(len(rows), like=like, angle=3).epsilon
    pairs = "groups" if estimator == "kendall" else None  # They are quicker.
    fits = [dp.fit(rows, epsilon=epsilon, estimator=estimator, pairs=pairs) for _ in range(12)]
    errors = np.degrees([np.arccos(np.abs((one.directions * truth).sum(axis=0))) for one in fits])
    assert 1 < np.quantile(errors, 0.8, axis=0).max() < 4


def test_a_merged_release_plans_like_one_of_all_its_rows():
    rows = spiked(40_000, 5)
    merged = dp.merge([dp.fit(part, epsilon=1, estimator="robust") for part in np.split(rows, 4)])
    whole = dp.fit(rows, epsilon=1, estimator="robust")
    assert dp.plan(40_000, like=merged, epsilon=1).angle_errors == pytest.approx(whole.angle_errors, rel=0.25)


@pytest.mark.parametrize(
    "bad", [{"rows": 1.5}, {"width": None}, {"releases": 0}, {"k": 9}, {"angle": 5, "epsilon": None}]
)
def test_a_bad_argument_is_named(bad):
    with pytest.raises(dp.OptionError, match=next(iter(bad))):
        dp.plan(**{"rows": 1000, "width": 3, "epsilon": 1, **bad})


def test_a_plan_has_the_total_and_the_noise_on_the_matrix():
    assert dp.plan(20_000, 6, epsilon=3, releases=12).total_epsilon == 3
    options = {"epsilon": 1, "estimator": "kendall", "neighbors": "replace", "on_invalid": "error"}
    fitted = dp.fit(spiked(2000, 6), **options)
    assert dp.plan(2000, 6, **options).sigma == pytest.approx(fitted.sigma, rel=0.02)
