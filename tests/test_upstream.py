"""A private fit runs only after steps that are known to be row-wise, and in no search."""

import numpy as np
import pytest
from sklearn import decomposition, impute, kernel_approximation, preprocessing
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.feature_selection import VarianceThreshold
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV, validation_curve
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import dppca_spark as dp
from dppca_spark.report.page import render
from dppca_spark.sklearn import PCA
from tests.support import spiked

ROWS = np.column_stack([spiked(2000, 3) + 50, np.arange(2000) % 2])
ROWS[:, 2] = 1
LOG = FunctionTransformer(np.log1p)


class Normalizer(TransformerMixin, BaseEstimator):
    """It has a safe step's name and keeps nothing from its fit, but it mixes rows."""

    def fit(self, X, y=None):
        return self

    def transform(self, X):
        return X - X.mean(axis=0)


def pca(**options):
    return PCA(1, epsilon=4.0, **options)


def on_last(step):
    return make_column_transformer((step, [3]), remainder="passthrough", sparse_threshold=0)


def refusal(pipeline, rows=ROWS):
    try:
        pipeline.fit(rows)
    except dp.OptionError as error:
        return str(error)


def moves_other_rows(step):
    """Fit twice, on tables that differ in one row."""
    changed = np.vstack([[900, 900, 900, 7], ROWS[1:]])
    first, second = (clone(step).fit(rows).transform(rows)[1:] for rows in (ROWS, changed))
    return not np.array_equal(first, second)


STEPS = [
    LOG,
    FunctionTransformer(lambda X: X - X.mean(axis=0)),
    Normalizer(),
    StandardScaler(),
    VarianceThreshold(),
    decomposition.PCA(2),
    PCA(2, method="covariance"),
    preprocessing.Normalizer(),
    preprocessing.Binarizer(threshold=50),
    preprocessing.MinMaxScaler(),
    preprocessing.PolynomialFeatures(),
    impute.SimpleImputer(strategy="constant", keep_empty_features=True),
    impute.SimpleImputer(missing_values=0),
    kernel_approximation.AdditiveChi2Sampler(),
    kernel_approximation.RBFSampler(n_components=3, random_state=0, gamma="scale"),
    on_last(LOG),
    on_last("drop"),
    on_last(StandardScaler()),
    on_last(preprocessing.OneHotEncoder()),
    on_last(preprocessing.OneHotEncoder(categories=[[0, 1]], handle_unknown="ignore")),
    on_last(make_pipeline(LOG, preprocessing.MaxAbsScaler())),
    make_column_transformer((LOG, [0]), remainder=StandardScaler()),
    make_column_transformer((LOG, lambda X: list(np.flatnonzero(X.max(axis=0) > 9)))),
    make_pipeline(LOG, "passthrough", preprocessing.Normalizer()),
    make_pipeline(make_pipeline(LOG, StandardScaler())),
    make_union(LOG, preprocessing.Normalizer()),
    make_union(LOG, make_pipeline(LOG, StandardScaler())),
]


@pytest.mark.parametrize("step", STEPS, ids=lambda step: type(step).__name__)
def test_a_step_is_refused_just_if_one_row_moves_others(step):
    assert bool(refusal(make_pipeline(clone(step), pca()))) == moves_other_rows(step)


def test_hashed_text_is_row_wise():
    texts = [f"word{number % 5} word{number % 7}" for number in range(2000)]
    assert refusal(make_pipeline(HashingVectorizer(n_features=8), pca()), texts) is None


def test_a_constant_imputer_that_may_drop_an_empty_column_is_refused():
    assert "SimpleImputer" in refusal(make_pipeline(impute.SimpleImputer(strategy="constant"), pca()))


@pytest.mark.parametrize(
    "around",
    [
        lambda inner: inner,
        lambda inner: make_pipeline(LOG, make_pipeline(inner)),
        lambda inner: make_column_transformer((make_pipeline(inner), [0, 1])),
        lambda inner: make_union(inner, LOG),
    ],
)
@pytest.mark.parametrize("cached", [False, True])
def test_only_the_steps_before_it_count_however_it_is_nested(around, cached, tmp_path):
    steps = preprocessing.MinMaxScaler(), around(pca()), StandardScaler()
    text = refusal(make_pipeline(*steps, memory=str(tmp_path) if cached else None))
    assert "MinMaxScaler" in text and "StandardScaler" not in text


def test_a_step_beside_it_does_not_count_and_an_exact_fit_promises_nothing():
    assert refusal(make_pipeline(make_union(StandardScaler(), pca()), StandardScaler())) is None
    assert refusal(make_pipeline(StandardScaler(), PCA(1, method="covariance"))) is None


def test_a_refusal_costs_nothing_and_a_declaration_is_on_the_page(tmp_path):
    ledger = dp.Ledger.init(tmp_path / "book.json", 9)
    assert refusal(make_pipeline(StandardScaler(), pca(ledger=ledger.path)))
    assert ledger.summary()["releases"] == []
    release = make_pipeline(StandardScaler(), pca(public_steps=True)).fit(ROWS)[-1].release_
    assert (
        release.provenance["public_steps"] and "declared" in render(release) and "declared" in repr(release)
    )


def test_a_frozen_step_must_be_declared_public():
    frozen = pytest.importorskip("sklearn.frozen").FrozenEstimator
    scaler = frozen(StandardScaler().fit(ROWS))
    assert refusal(make_pipeline(scaler, pca())) and not refusal(
        make_pipeline(scaler, pca(public_steps=True))
    )


@pytest.mark.parametrize("public_steps", [False, True])
def test_an_earlier_private_pca_is_paid_for(public_steps):
    first, second = PCA(2, epsilon=4), PCA(1, epsilon=4, public_steps=public_steps)
    release = make_pipeline(first, second).fit(ROWS)[-1].release_
    assert [(one["role"], one["id"]) for one in release.provenance["earlier"]] == [
        ("upstream", first.release_.provenance["id"])
    ]
    # Two Gaussian mechanisms together cost more than root 2 times one, and less than twice.
    assert 4 * 2**0.5 < release.privacy["epsilon_with_earlier"] < 8


@pytest.mark.parametrize(
    "search",
    [
        lambda model, y: GridSearchCV(model, {"pca__n_components": [1, 2]}, cv=2).fit(ROWS, y),
        lambda model, y: GridSearchCV(model, {"logisticregression__C": [1, 2]}, cv=2).fit(ROWS, y),
        lambda model, y: RandomizedSearchCV(model, {"pca__whiten": [False]}, n_iter=1, cv=2).fit(ROWS, y),
        lambda model, y: validation_curve(
            model, ROWS, y, param_name="pca__whiten", param_range=[False], cv=2, error_score="raise"
        ),
    ],
)
def test_a_search_is_refused_before_any_charge_unless_it_is_declared(search, tmp_path):
    ledger, y = dp.Ledger.init(tmp_path / "book.json", 100), ROWS[:, 0] > 50
    with pytest.raises(dp.OptionError, match="public_steps"):
        search(make_pipeline(pca(ledger=ledger.path), LogisticRegression()), y)
    assert ledger.summary()["releases"] == []
    search(make_pipeline(pca(ledger=ledger.path, public_steps=True), LogisticRegression()), y)
    assert len(ledger.summary()["releases"]) >= 2
