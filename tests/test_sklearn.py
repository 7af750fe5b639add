"""The scikit-learn class, beside scikit-learn's own PCA."""

import pickle
import traceback

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import sklearn
from scipy import sparse
from sklearn import decomposition
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

import dppca_spark as dp
from dppca_spark.sklearn import PCA
from tests.support import spiked

BUDGET = {"epsilon": 4.0, "delta": 1e-6}
ROWS = spiked(20_000, 4) + 50
FRAME = pd.DataFrame(ROWS, columns=list("abcd"))


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("k", [2, 0.8, None])
def test_without_noise_it_equals_scikit_learns_pca(k, whiten):
    ours = PCA(k, whiten=whiten, method="covariance").fit(FRAME)
    theirs = decomposition.PCA(k, whiten=whiten, svd_solver="full").fit(FRAME)
    # From 1.5 on, a component's largest entry is positive, as in ours.
    if sklearn.__version__.startswith("1.4"):
        theirs.components_ *= np.sign(theirs.components_.max(axis=1) + theirs.components_.min(axis=1))[
            :, None
        ]
    for name in vars(theirs):
        if name.endswith("_") and name != "feature_names_in_":
            assert np.allclose(getattr(ours, name), getattr(theirs, name)), name
    assert np.allclose(scores := ours.transform(FRAME), theirs.transform(FRAME))
    assert np.allclose(ours.inverse_transform(scores), theirs.inverse_transform(scores))
    assert list(ours.get_feature_names_out()) == list(theirs.get_feature_names_out())


@pytest.mark.parametrize("estimator", ["classical", "robust"])
def test_with_noise_it_is_close_and_whitens(estimator):
    ours = PCA(2, whiten=True, estimator=estimator, **BUDGET).fit(ROWS)
    assert (ours.release_.estimator, ours.release_.neighbors) == (estimator, "add-remove")
    assert np.allclose(ours.components_, np.eye(4)[:2], atol=0.05)
    assert np.allclose(ours.explained_variance_ratio_, [9 / 15, 4 / 15], atol=0.05)
    assert np.allclose(ours.transform(ROWS).std(axis=0), 1, atol=0.15)
    assert np.array_equal(ours.transform(sparse.csr_matrix(ROWS)), ours.transform(ROWS))


def test_names_categories_and_pandas_output_survive_a_pickle():
    table = FRAME.assign(site=np.resize(["n", "s"], len(ROWS)), id=np.arange(len(ROWS)) // 2, pc1=0)
    table.loc[::9, "a"] = np.nan
    options = {"categories": {"site": ["n"]}, "privacy_unit": "id", "exclude": ["pc1"]}
    pca = PCA(**options, **BUDGET).set_output(transform="pandas").fit(table)
    assert pca.release_.columns == [*"abcd", "site=n"] and list(pca.feature_names_in_) == list(table)
    scores = pickle.loads(pickle.dumps(pca)).transform(table[5:])
    assert list(scores) == [f"pca{index}" for index in range(5)] and scores.index.equals(table.index[5:])
    assert scores.notna().all(axis=None) and scores.equals(pca.transform(table[5:]))
    with pytest.raises(ValueError, match="same order"):
        pca.transform(table[list(table)[::-1]])


def test_an_array_is_scored_by_position_after_a_fit_on_a_frame():
    pca = PCA(2, method="covariance", exclude=["b"]).fit(FRAME)
    with pytest.warns(UserWarning, match="feature names"):
        assert np.array_equal(pca.transform(ROWS), pca.transform(FRAME))


def test_each_fold_is_charged(tmp_path):
    ledger = dp.Ledger.init(tmp_path / "book.json", 9, 1e-6, neighbors="add-remove")
    model = make_pipeline(PCA(2, ledger=ledger.path, **BUDGET), LogisticRegression())
    assert cross_val_score(model, ROWS, ROWS[:, 0] > 50, cv=3).min() > 0.9
    assert len(ledger.summary()["releases"]) == 3


@pytest.mark.parametrize(
    ("options", "table", "message"),
    [
        ({"n_components": "mle"}, ROWS, "n_components"),
        ({}, FRAME.assign(note="MARK" + "ER"), '"note" is not numeric'),
        ({}, np.array([[1, "MARK" + "ER"]], dtype=object), "could not convert"),
        ({}, np.array([1.0, 4242.0 * 2]), "Reshape"),
        ({"on_invalid": "error"}, FRAME.assign(a=np.nan), "on_invalid"),
        ({"n_components": 5}, ROWS, "n_components"),
    ],
)
def test_a_refusal_is_a_value_error_in_scikit_learns_words_without_a_cell(options, table, message):
    with pytest.raises(ValueError, match=message) as caught:
        PCA(**options, **BUDGET).fit(table)
    shown = "".join(traceback.format_exception(caught.value))
    assert isinstance(caught.value, dp.DPPCAError) and "MARKER" not in shown and "8.484" not in shown


def test_a_text_column_is_refused_before_the_charge(tmp_path):
    ledger = dp.Ledger.init(tmp_path / "book.json", 3, 1e-6, neighbors="add-remove")
    table = pd.DataFrame({"x": [1.0, 2, 3], "health": pd.Series(["poor", "good", None], dtype=object)})
    with pytest.raises(ValueError, match='"health" is not numeric'):
        PCA(1, on_invalid="fill", ledger=ledger.path, epsilon=1.0, delta=1e-6).fit(table)
    assert ledger.summary()["spent_epsilon"] == 0


def test_a_batch_without_any_label_is_scored_whatever_type_pandas_gave_it():
    table = pd.DataFrame({"x": [1.0, 2, 4], "region": ["west", "east", "west"]})
    pca = PCA(1, method="covariance", on_invalid="fill", categories={"region": ["west"]}).fit(table)
    assert pca.transform(table[:1].assign(region=np.nan)) == pca.transform(table[:1].assign(region="east"))


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize(
    "edit",
    [
        lambda pca: np.negative(pca.components_[0], out=pca.components_[0]),
        lambda pca: setattr(pca, "components_", pca.components_[::-1] @ np.eye(4)[[1, 0, 3, 2]]),
        lambda pca: np.copyto(pca.mean_, 0),
        lambda pca: np.multiply(pca.explained_variance_, 4, out=pca.explained_variance_),
        lambda pca: vars(pca).update(
            components_=pca.components_[:1], explained_variance_=pca.explained_variance_[:1]
        ),
    ],
)
def test_an_edit_to_the_fitted_attributes_is_followed_and_leaves_the_release(edit, whiten):
    ours, theirs = (
        PCA(2, whiten=whiten, method="covariance").fit(ROWS),
        decomposition.PCA(2, whiten=whiten).fit(ROWS),
    )
    theirs.components_ = ours.components_.copy()  # The rule for signs differs between its versions.
    stored = ours.release_.to_json()
    edit(ours), edit(theirs)
    scores = ours.transform(ROWS)
    assert np.allclose(scores, theirs.transform(ROWS)) and ours.release_.to_json() == stored
    assert np.allclose(ours.inverse_transform(scores), theirs.inverse_transform(scores))
    assert len(ours.get_feature_names_out()) == scores.shape[1]


def test_an_edit_of_the_wrong_shape_is_refused():
    pca = PCA(2, method="covariance").fit(ROWS)
    pca.components_ = pca.components_.T
    with pytest.raises(ValueError, match="must have 4 numbers"):
        pca.transform(ROWS)


@pytest.mark.parametrize("fitted", ["float32", "float64", "int32"])
@pytest.mark.parametrize("scored", ["float32", "float64"])
@pytest.mark.parametrize("table", [ROWS[:2000], FRAME[:2000]], ids=["array", "frame"])
def test_the_results_have_scikit_learns_types(table, fitted, scored):
    def types(pca):
        scores = pca.fit(table.astype(fitted)).transform(table.astype(scored))
        results = scores, pca.inverse_transform(scores), pca.components_, pca.mean_, pca.singular_values_
        return [np.asarray(result).dtype for result in results]

    assert types(PCA(2, whiten=True, **BUDGET)) == types(decomposition.PCA(2, whiten=True))


def test_float32_stays_so_in_sparse_and_arrow_tables_and_beside_labels():
    narrow = FRAME[:500].astype("float32")
    for table in (sparse.csr_matrix(narrow), pa.Table.from_pandas(narrow)):
        assert PCA(2, method="covariance").fit_transform(table).dtype == np.float32
    pca = PCA(2, method="covariance", categories={"site": ["n"]})
    assert pca.fit_transform(narrow.assign(site="n")).dtype == np.float32


@pytest.mark.parametrize("k", [None, 3, 0.7])
def test_with_fewer_rows_than_columns_it_equals_scikit_learns_pca(k):
    rows = spiked(8, 20)
    ours, theirs = PCA(k, method="covariance").fit(rows), decomposition.PCA(k, svd_solver="full").fit(rows)
    assert np.allclose(np.abs(ours.transform(rows)), np.abs(theirs.transform(rows)))
    for name in ("n_components_", "explained_variance_", "explained_variance_ratio_", "noise_variance_"):
        assert np.allclose(getattr(ours, name), getattr(theirs, name)), name


def test_a_masked_cell_is_a_missing_one():
    masked = np.ma.masked_greater(ROWS, 58)
    with pytest.raises(ValueError, match="missing"):
        PCA(2, method="covariance").fit(masked)
    pca = PCA(2, method="covariance", on_invalid="skip").fit(masked)
    whole = ~masked.mask.any(axis=1)
    assert np.allclose(pca.mean_, ROWS[whole].mean(axis=0))
    assert np.array_equal(np.isnan(pca.transform(masked)[:, 0]), ~whole)


@pytest.mark.parametrize("estimator", ["classical", "robust", "kendall"])
def test_whitened_scores_have_a_deviation_near_1_and_never_blow_up(estimator):
    def deviations(rows):
        pca = PCA(whiten=True, estimator=estimator, epsilon=1.0, delta=1e-6)
        return pca.fit_transform(1000 * rows).std(axis=0)

    assert np.allclose(deviations(spiked(20_000, 30)), 1, atol=0.2)
    assert deviations(spiked(5000, 12) * np.geomspace(1e3, 1e-3, 12)).max() < 2
    # So few rows measure a variance only roughly. Unwhitened, the deviations are up to 3,000.
    assert all(deviations(spiked(rows, 6)).max() < 30 for rows in (1000, 2000))


def test_the_options_of_fit_are_its_parameters_with_the_same_defaults():
    release = clone(PCA(2, epsilon=4).set_params(histogram=True, bins=7)).fit(ROWS).release_
    assert (release.estimator, release.neighbors, release.privacy["delta"]) == (
        "classical",
        "add-remove",
        1e-9,
    )
    assert len(release.histogram["counts"]) == 7
    assert PCA(2, epsilon=4, pairs="groups").fit(ROWS).release_.estimator == "kendall"
    with pytest.raises(TypeError, match="random_state"):
        PCA(2, random_state=0)


def test_labels_that_are_found_get_components_too():
    table = FRAME.assign(site=np.resize(["n", "s", "w"], len(FRAME)))
    pca = PCA(epsilon=4, categories=["site"]).fit(table)
    assert pca.components_.shape == (7, 7) and len(pca.explained_variance_) == 7
    assert np.allclose(pca.inverse_transform(pca.transform(table))[:, :4], ROWS)


def test_a_wide_matrix_has_components_at_its_full_width():
    random = np.random.default_rng(0)
    X = sparse.hstack(
        [sparse.csr_matrix((20_000, 4997)), random.random((20_000, 3)) < [0.5, 0.2, 0.1]]
    ).tocsr()
    pca = PCA(2, epsilon=4).fit(X)
    assert np.abs(pca.components_).argmax(axis=1).tolist() == [4997, 4998]
    scores = pca.transform(X[:9])
    assert np.allclose(scores, (X[:9].toarray() - pca.mean_) @ pca.components_.T)
    assert np.allclose(pca.inverse_transform(scores), scores @ pca.components_ + pca.mean_)


@pytest.mark.slow
def test_on_rand_a_model_is_nearly_as_good_as_without_privacy(shared):
    table = pd.read_csv(shared / "data" / "rand.csv").dropna()
    X, y = table.loc[:, "xage":"ghindx"], table.mdvis >= 5
    ours = make_pipeline(PCA(5, epsilon=1, standardize=True), LogisticRegression())
    theirs = make_pipeline(StandardScaler(), decomposition.PCA(5), LogisticRegression())
    private, exact = (
        cross_val_score(model, X, y, cv=3, scoring="roc_auc").mean() for model in (ours, theirs)
    )
    assert private > exact - 0.05 > 0.6


@pytest.mark.skipif(
    not hasattr(estimator_checks, "estimator_checks_generator"), reason="needs scikit-learn 1.6"
)
def test_it_passes_scikit_learns_checks():
    """Without noise, since their tables are too small for a private fit."""
    reworded = dict.fromkeys(["check_estimators_empty_data_messages", "check_fit2d_1sample"], "our own words")
    estimator_checks.check_estimator(PCA(2, method="covariance"), expected_failed_checks=reworded)
