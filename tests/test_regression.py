"""`regress`, against scikit-learn on the rows themselves."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score, roc_auc_score

import dppca_spark as dp

BUDGET = {"epsilon": 1.0, "delta": 1e-6}
PRIVATE = {**BUDGET, "standardize": True}
REGIONS = {"region": ["north", "south", "west"]}


def patients(n=20_000, seed=0):
    random = np.random.default_rng(seed)
    z, region = random.normal(size=(4, n)), random.choice(REGIONS["region"], n, p=[0.5, 0.3, 0.2])
    table = pd.DataFrame({"age": 50 + 10 * z[0], "weight": 80 + 6 * z[0] + 9 * z[1], "dose": 0.01 * z[2]})
    cost = 300 + 8 * table.age - 3 * table.weight + 4000 * table.dose + 60 * (region == "south") + 70 * z[3]
    return table.assign(cost=cost, region=region)


TABLE = patients()
NUMBERS, X = TABLE.drop(columns="region"), TABLE[["age", "weight", "dose"]]
THEIRS = LinearRegression().fit(X, TABLE.cost)


@pytest.fixture(scope="module")
def release():
    return dp.fit(NUMBERS, **PRIVATE)


@pytest.mark.parametrize("standardize", [False, True])
def test_without_noise_it_is_least_squares(standardize):
    model = dp.fit(NUMBERS, method="covariance", standardize=standardize).regress("cost")
    assert np.allclose(model.coefficients, THEIRS.coef_) and model.intercept == pytest.approx(
        THEIRS.intercept_
    )
    assert model.r_squared == pytest.approx(THEIRS.score(X, TABLE.cost)) and model.warnings == []
    assert model.intervals().low.equals(model.intervals().high)


def test_k_regresses_on_the_predictors_own_leading_components():
    scores = PCA(2).fit_transform(X / X.std())
    model = dp.fit(NUMBERS, method="covariance", standardize=True).regress("cost", k=2)
    assert np.allclose(model.predict(X), LinearRegression().fit(scores, TABLE.cost).predict(scores))


def test_a_0_1_target_ranks_rows_as_a_linear_discriminant():
    dear = (TABLE.cost > 550) * 1.0
    ours = dp.fit(X.assign(dear=dear), method="covariance").regress("dear").predict(X)
    theirs = LinearDiscriminantAnalysis().fit(X, dear).decision_function(X)
    assert np.corrcoef(ours, theirs)[0, 1] == pytest.approx(1)


def test_a_private_model_is_near_scikit_learns_and_the_same_each_time(release):
    model, again = release.regress("cost"), dp.Release.from_json(release.to_json()).regress("cost")
    assert model.coefficients.to_numpy() == pytest.approx(THEIRS.coef_, rel=0.1) and model.warnings == []
    assert model.r_squared == pytest.approx(THEIRS.score(X, TABLE.cost), abs=0.04)
    assert json.dumps(model.to_dict()) == json.dumps(again.to_dict())
    assert f"{model.coefficients['age']:.4g}" in repr(model)


def test_intervals_hold_the_tables_own_coefficients_as_often_as_they_say():
    models = [dp.fit(NUMBERS, **PRIVATE).regress("cost") for _ in range(25)]
    low, high = np.transpose([model.intervals(0.9) for model in models], (2, 0, 1))
    assert ((low <= THEIRS.coef_) & (high >= THEIRS.coef_)).mean() > 0.75
    # A 90% interval is 3.29 standard errors wide, and a 50% one 1.349.
    errors = ((low + high) / 2 - THEIRS.coef_) / ((high - low) / 3.29)
    assert 0.4 < np.sqrt((errors**2).mean()) < 1.35
    assert np.allclose(np.diff(models[0].intervals(0.5))[:, 0], (high - low)[0] * 1.349 / 3.29, rtol=1e-3)


def test_it_predicts_adults_last_column_as_well_as_scikit_learn(adult):
    target, train, test = adult.columns[-1], adult.drop(adult.index[::5]), adult[::5]
    theirs = LinearRegression().fit(train.iloc[:, :-1], train[target]).score(test.iloc[:, :-1], test[target])
    ours = [r2_score(test[target], dp.fit(train, **PRIVATE).regress(target).predict(test)) for _ in range(5)]
    assert np.median(ours) > theirs - 0.005


def test_merged_and_started_releases_give_the_model_of_their_rows(release):
    moved = NUMBERS.assign(cost=NUMBERS.cost + 60)
    started = dp.fit(moved, start_from=release, **PRIVATE)
    merged = dp.merge([dp.fit(moved[part::2], **PRIVATE) for part in range(2)])
    for one in (started, merged):
        errors = one.regress("cost").predict(X) - THEIRS.predict(X) - 60
        assert np.sqrt((errors**2).mean()) < 10


def test_releases_of_older_formats_answer_too():
    stored = [dp.Release.load(path) for path in (Path(__file__).parent / "samples").glob("release*.json")]
    classical = [one for one in stored if one.estimator == "classical"]
    assert classical
    for one in classical:
        model = one.regress(one.columns[0])
        assert np.isfinite(model.coefficients).all() and not dp.compare(one, one).changed
        if one.long_form is None:  # Such a release scores long form, which synthetic rows are not.
            assert np.isfinite(model.predict(one.sample_rows(20_000, seed=0))).all()


def test_predict_needs_no_target_and_returns_what_reconstruction_error_would(release, tmp_path):
    model, rows = release.regress("weight"), NUMBERS[:50].set_index(np.arange(50)[::-1])
    others = rows.drop(columns="weight")
    expected = others @ model.coefficients + model.intercept
    pd.testing.assert_series_equal(model.predict(others), expected.rename("prediction"))
    others.to_csv(tmp_path / "new.csv", index=False)
    unknown = rows.assign(weight=np.nan)
    for table in (
        unknown,
        unknown.to_numpy(),
        others.to_numpy(),
        pa.table(dict(others)),
        tmp_path / "new.csv",
    ):
        assert np.allclose(model.predict(table), expected)
    with pytest.raises(dp.OptionError, match='no column "age"'):
        model.predict(others.drop(columns="age"))


def test_predict_fills_or_skips_as_the_fit_did():
    gaps = NUMBERS.assign(age=NUMBERS.age.mask(NUMBERS.index % 10 == 0))
    release = dp.fit(gaps[["cost", "weight", "age"]], on_invalid="fill", **PRIVATE)
    model = release.regress("cost")
    assert np.allclose(model.predict(gaps), model.predict(gaps.fillna(release.center[2])))
    assert model.predict(gaps, "skip").isna().equals(gaps.age.isna())


def test_predict_is_lazy_on_spark(release, spark):
    model, rows = release.regress("cost"), X[:20]
    predicted = model.predict(spark.createDataFrame(rows)).toPandas()
    assert list(predicted) == [*X, "prediction"]
    assert np.allclose(predicted.prediction, predicted[list(X)] @ model.coefficients + model.intercept)
    model.predict(spark.createDataFrame(rows).where("raise_error('read') is null"))


def test_a_category_predicts_and_a_labels_siblings_do_not():
    release = dp.fit(TABLE, categories=REGIONS, **PRIVATE)
    model = release.regress("cost")
    assert model.coefficients["region=south"] - model.coefficients["region=north"] == pytest.approx(
        60, abs=10
    )
    assert model.warnings == [] and r2_score(TABLE.cost, model.predict(TABLE)) > THEIRS.score(X, TABLE.cost)
    south = release.regress("region=south")
    assert (
        south.predictors == list(NUMBERS)
        and roc_auc_score(TABLE.region == "south", south.predict(NUMBERS)) > 0.7
    )
    with pytest.raises(dp.OptionError, match='"region=north"'):
        release.regress("region")


def test_an_entry_of_an_array_can_be_the_target():
    table = pd.DataFrame({"v": list(NUMBERS.to_numpy())})
    assert np.allclose(dp.fit(table, method="covariance").regress("v[3]").predict(table), THEIRS.predict(X))


@pytest.mark.parametrize("options", [PRIVATE, {"method": "covariance"}])
def test_collinear_columns_share_their_effect_with_a_warning(options):
    table = NUMBERS.assign(months=12 * NUMBERS.age)
    with pytest.warns(dp.DPPCAWarning, match="collinear"):
        model = dp.fit(table, **options).regress("cost")
    assert model.codes == ["collinear"] and 0 < model.coefficients["age"] < 8
    assert r2_score(table.cost, model.predict(table)) > THEIRS.score(X, TABLE.cost) - 0.005


def test_a_matrix_that_the_noise_made_indefinite_gives_a_stable_model():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(2500, 50))).add_prefix("x")
    release = dp.fit(table, **BUDGET)
    model = release.regress("x0")
    assert release.eigenvalues[-1] < 0 and "swamped" in model.codes
    assert r2_score(table.x0, model.predict(table)) > -1


def test_a_constant_column_is_no_target_and_has_no_effect():
    release = dp.fit(NUMBERS.assign(year=2026), **PRIVATE)
    model = release.regress("cost")
    assert model.coefficients["year"] == 0 and model.codes == ["left_out"]
    with pytest.raises(dp.OptionError, match='"year" is constant'):
        release.regress("year")
    with pytest.raises(dp.OptionError, match='"year" is constant'):
        dp.fit(NUMBERS.assign(year=2026), method="covariance").regress("year")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["Cost"], 'Did you mean "cost"'),
        ([None], "no column"),
        (["cost", None, ["Age"]], 'Did you mean "age"'),
        (["cost", None, ["age", "cost"]], "predictors"),
        (["cost", None, []], "predictors"),
        (["cost", 0], "from 1 to 3"),
        (["cost", 4], "from 1 to 3"),
        (["cost", 1.5], "whole number"),
    ],
)
def test_a_wrong_target_or_k_is_refused(release, arguments, words):
    with pytest.raises(dp.OptionError, match=words):
        release.regress(*arguments)


def test_a_single_column_has_nothing_to_be_predicted_from():
    with pytest.raises(dp.OptionError, match="no other column"):
        dp.fit(NUMBERS[["cost"]], k=1, **PRIVATE).regress("cost")


@pytest.mark.parametrize("level", [0, 1, 90, "0.9", float("nan")])
def test_a_level_lies_between_0_and_1(release, level):
    for ask in (release.regress("cost").intervals, release.loading_intervals):
        with pytest.raises(dp.OptionError, match="level"):
            ask(level)


def test_predictors_choose_the_columns_and_predict_needs_only_those():
    model = dp.fit(NUMBERS, method="covariance").regress("cost", predictors=["dose", "age"])
    chosen = X[["dose", "age"]]
    assert model.predictors == ["dose", "age"]
    assert np.allclose(model.predict(chosen), LinearRegression().fit(chosen, TABLE.cost).predict(chosen))


@pytest.mark.parametrize(
    ("listed", "baselines"), [(["west", "north", "south"], ["region=north"]), (["west", "south"], [])]
)
@pytest.mark.parametrize("options", [BUDGET, {"method": "covariance"}], ids=["private", "exact"])
def test_one_label_is_the_baseline_if_the_labels_cover_all_rows(listed, baselines, options):
    model = dp.fit(TABLE, categories={"region": listed}, **options).regress("cost", predictors=["region", *X])
    dummies = pd.get_dummies(TABLE.region)[["west", "south"]].join(X)
    theirs = LinearRegression().fit(dummies, TABLE.cost).coef_[:2]
    assert model.baselines == baselines and not model.coefficients[baselines].any() and model.codes == []
    ours = model.coefficients[["region=west", "region=south"]]
    assert ours.to_numpy() == pytest.approx(theirs, abs=8 if "epsilon" in options else 1e-6)


@pytest.mark.parametrize("gappy", ["x", "y"])
def test_missing_cells_do_not_shrink_a_slope(gappy):
    x, luck, gone = np.random.default_rng(0).normal(size=(3, 100_000))
    table = pd.DataFrame({"x": x, "y": 0.8 * x + 0.6 * luck})
    model = dp.fit(table.assign(**{gappy: table[gappy].mask(gone > 0.5)}), **BUDGET).regress("y")
    low, high = model.intervals().loc["x"]
    assert model.coefficients["x"] == pytest.approx(0.8, abs=0.02) and 0.75 < low < 0.8 < high < 0.85


def test_a_predictor_with_clipped_outliers_is_named():
    heavy = np.random.default_rng(0).lognormal(sigma=2.5, size=len(NUMBERS))
    with pytest.warns(dp.DPPCAWarning, match='"heavy"'):
        assert "clipped_rows" in dp.fit(NUMBERS.assign(heavy=heavy), **PRIVATE).regress("cost").codes
