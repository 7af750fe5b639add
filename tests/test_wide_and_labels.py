"""Columns that are chosen privately from a wide table, and labels and items that are found with no list."""

import numpy as np
import pandas as pd
import pytest
import wide_tables
from scipy import sparse
from sklearn.decomposition import PCA

import dppca_spark as dp

pytestmark = pytest.mark.filterwarnings("ignore::dppca_spark.DPPCAWarning")
BUDGET = {"epsilon": 1.0, "delta": 1e-6}
LONG_FORM = {"privacy_unit": "customer", "item_column": "product"}


@pytest.fixture(scope="module")
def bought():
    return wide_tables.purchases(40_000, 5000, tastes=6)


@pytest.fixture(scope="module")
def best(bought):
    """The variance along scikit-learn's first three directions of the 200 columns that vary most."""
    heaviest = np.argsort(wide_tables.column_variances(bought))[-200:]
    return PCA(3, svd_solver="arpack").fit(bought[:, heaviest]).explained_variance_.sum()


def kept(table, release):
    return wide_tables.variances_along(table, release).sum()


@pytest.mark.parametrize("unit", [1, 1e80, 1e-80])
def test_chosen_columns_keep_the_variance_and_say_how_much_of_the_whole_it_is(bought, best, unit):
    release = dp.fit(bought * unit, k=3, max_columns=200, **BUDGET)
    variances = wide_tables.column_variances(bought)
    assert kept(bought, release) > 0.93 * best and "weak_columns" not in release.codes
    assert release.variance_shares[:3].sum() == pytest.approx(
        kept(bought, release) / variances.sum(), rel=0.15
    )
    share = variances[release.column_choice["places"]].sum() / variances.sum()
    assert release.column_choice["variance_share"] == pytest.approx(share, rel=0.1)


@pytest.mark.parametrize("most", [30, 200])
def test_the_angle_error_allows_for_the_columns_that_were_left_out(bought, most):
    truth = PCA(1, svd_solver="arpack").fit(bought).components_[0]
    release = dp.fit(bought, k=1, max_columns=most, **BUDGET)
    error = np.degrees(np.arccos(abs(truth[release.column_choice["places"]] @ release.directions[:, 0])))
    assert 0.8 * error < release.angle_errors[0] < 2 * error


@pytest.mark.parametrize("items", [None, range(5000)])
def test_long_form_needs_no_list_of_items(bought, best, items):
    release = dp.fit(wide_tables.long_form(bought), k=3, max_columns=200, items=items, **LONG_FORM, **BUDGET)
    assert kept(bought, release) > 0.93 * best and "weak_columns" not in release.codes


def test_a_start_keeps_its_columns_so_that_the_parts_merge(bought, best):
    first = dp.fit(bought[:20_000], k=3, max_columns=200, **BUDGET)
    second = dp.fit(bought[20_000:], k=3, start_from=first, **BUDGET)
    assert second.columns == first.columns and "stale_start" not in second.codes
    assert kept(bought, dp.merge([first, second])) > 0.88 * best


@pytest.mark.parametrize("change", [lambda table: table[:, ::-1], lambda table: table * 10])
def test_rows_that_no_longer_fit_their_start_warn(bought, change):
    first = dp.fit(bought, max_columns=50, **BUDGET)
    assert "stale_start" in dp.fit(change(bought), start_from=first, **BUDGET).codes


@pytest.mark.parametrize(
    "table",
    [
        lambda: wide_tables.purchases(1000, 20_000),
        lambda: wide_tables.purchases(40_000, 1000, exponent=0),
        lambda: np.random.default_rng(0).normal(size=(5000, 100)) + np.arange(100),
    ],
    ids=["few people", "equally popular", "large means"],
)
def test_a_choice_that_cannot_be_trusted_warns(table):
    assert "weak_columns" in dp.fit(table(), max_columns=40, **BUDGET).codes


@pytest.mark.parametrize(
    ("people", "exponent"), [(2500, 1), (20_000, 0)], ids=["few people", "equally popular"]
)
def test_found_items_that_cannot_be_trusted_warn(people, exponent):
    records = wide_tables.long_form(wide_tables.purchases(people, 1000, exponent, size=300))
    assert (
        "weak_columns" in dp.fit(records, max_columns=40, **LONG_FORM, epsilon=0.5 if exponent else 2).codes
    )


def test_variance_in_a_few_long_rows_warns(bought):
    far = sparse.csr_matrix((np.full(600, 1000.0), (np.arange(600), np.zeros(600, int))), bought.shape)
    assert "rare_variance" in dp.fit(bought + far, max_columns=50, **BUDGET).codes


def test_a_wide_histogram_shows_the_scores(bought):
    release = dp.fit(bought, k=0.01, max_columns=50, histogram=True, **BUDGET)
    scores = (bought[:, release.column_choice["places"]].toarray() - release.center) @ release.directions
    assert release.sample_scores(5000, seed=0).std(axis=0) == pytest.approx(scores.std(axis=0), rel=0.15)


def test_every_common_label_of_a_survey_is_found(shared):
    table = pd.read_csv(shared / "data" / "nmes.csv")
    texts = list(table.select_dtypes(exclude="number"))
    common = {
        f"{text}={label}" for text in texts for label, n in table[text].value_counts().items() if n >= 500
    }
    assert common <= set(dp.fit(table, categories=texts, **BUDGET).columns)


@pytest.mark.parametrize("estimator", ["classical", "robust", "kendall"])
def test_rare_labels_and_free_text_stay_out_and_their_share_is_stated(estimator):
    rows = np.arange(20_000)
    notes = [f"secret{row}" for row in rows]
    table = pd.DataFrame({"x": np.sin(rows), "plan": np.where(rows % 5, rows % 2, notes), "note": notes})
    release = dp.fit(table, categories=["plan", "note"], estimator=estimator, **BUDGET)
    assert release.columns == ["x", "plan=0", "plan=1"]
    assert release.diagnostics["other_labels"] == pytest.approx({"plan": 0.2, "note": 1}, abs=0.03)
    assert release.codes.count("unseen_label") == 1 and "secret" not in release.to_json()


def test_a_column_gives_its_hundred_commonest_labels():
    codes = np.repeat(np.arange(150), np.arange(150, 0, -1) * 4 + 100)
    release = dp.fit(pd.DataFrame({"code": codes.astype(str)}), categories=["code"], epsilon=100)
    assert set(release.columns) == {f"code={code}" for code in range(100)}


def test_a_table_in_which_nothing_is_found_is_not_released():
    table = pd.DataFrame({"customer": range(5000), "product": [f"secret{row}" for row in range(5000)]})
    with pytest.raises(dp.NotReady) as caught:
        dp.fit(table, **LONG_FORM, **BUDGET)
    assert "secret" not in str(caught.value)


def test_a_share_of_found_items_is_of_those_items_alone_and_is_not_called_the_whole_tables(bought):
    release = dp.fit(wide_tables.long_form(bought), k=3, max_columns=50, **LONG_FORM, **BUDGET)
    found = [int(name.rpartition("=")[2]) for name in release.columns]
    share = kept(bought, release) / wide_tables.column_variances(bought)[found].sum()
    assert release.variance_shares[:3].sum() == pytest.approx(share, rel=0.15)
    assert "whole table" not in release.summary()
