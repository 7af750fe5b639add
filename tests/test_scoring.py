"""Scores, rebuilt rows and reconstruction errors, against numpy."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import sparse

import dppca_spark as dp
from tests.support import spiked

ROWS = spiked(6000, 4) * [1, 10, 100, 1] + [5, -70, 900, 0]
FRAME = pd.DataFrame(ROWS, columns=list("abcd"), index=range(100, 6100))
BUDGET = {"epsilon": 4, "standardize": True, "center": True}


def scores_of(release, rows):
    return (rows - release.center) / release.scale @ release.directions


def in_pandas(table):
    return table if isinstance(table, pd.DataFrame) else table.toPandas()


@pytest.fixture(scope="module")
def release():
    return dp.fit(FRAME, **BUDGET)


@pytest.fixture(scope="module")
def messy():
    """A table with holes and labels, its release, and its rows as that release should read them."""
    site = np.resize(["north", "south", "other"], len(ROWS))
    table = pd.DataFrame({"a": ROWS[:, 0], "site": site, "b": ROWS[:, 1], "plan": np.arange(len(ROWS)) % 4})
    table.loc[::5, "a"], table.loc[::7, "b"], table.loc[::11, "b"] = np.nan, np.inf, -999
    fitted = dp.fit(
        table, categories={"site": ["south", "north"], "plan": [2]}, missing_values=[-999], **BUDGET
    )
    rows = np.column_stack([table.a, site == "south", site == "north", table.b, table.plan == 2])
    rows = np.where(np.isfinite(rows) & (rows != -999), rows, fitted.center)
    return table, dp.Release.from_json(fitted.to_json()), rows


def test_missing_cells_take_the_center_and_labels_become_indicators(messy, on_engine):
    table, release, rows = messy
    scored = in_pandas(release.transform(on_engine(table.assign(place=table.index)))).sort_values("place")
    assert np.allclose(scored[["pc1", "pc2"]], scores_of(release, rows))
    assert scored.a.isna().sum() == 1200 and scored.site.tolist() == table.site.tolist()


def test_a_path_is_scored_with_the_reading_options(messy, tmp_path):
    (table, release, rows), path = messy, tmp_path / "t.csv"
    table.to_csv(path, index=False, header=False)
    assert np.allclose(release.transform(path, names=list(table))["pc1"], scores_of(release, rows)[:, 0])
    assert np.isnan(release.reconstruction_error(path, "skip", names=list(table))[::5]).all()
    for wrong in ({"delimeter": ";"}, {"on_invalid": "drop"}):
        with pytest.raises(dp.OptionError):
            release.transform(path, **wrong)
    with pytest.raises(dp.InputError):
        release.transform(table, on_invalid="error")


@pytest.mark.parametrize("estimator", ["kendall", "classical", "robust"])
def test_with_every_direction_the_inverse_undoes_the_scores(estimator):
    release = dp.fit(ROWS, k=4, estimator=estimator, **BUDGET)
    assert np.abs(release.inverse_transform(release.transform(ROWS)) - ROWS).max() < 1e-9
    assert release.reconstruction_error(ROWS).max() < 1e-18


def test_rebuilt_rows_and_their_errors_are_those_of_least_squares(release, on_engine):
    scaled = (ROWS - release.center) / release.scale
    weights, squares = np.linalg.lstsq(release.directions, scaled.T, rcond=None)[:2]
    table = on_engine(FRAME.assign(place=range(len(FRAME))))
    rebuilt, errors = release.inverse_transform(release.transform(table)), release.reconstruction_error(table)
    if on_engine.name == "spark":
        rebuilt, errors = (one.toPandas().sort_values("place") for one in (rebuilt, errors))
        errors = errors.reconstruction_error
    else:
        assert rebuilt.index.equals(FRAME.index) and errors.index.equals(FRAME.index)
    expected = (release.directions @ weights).T * release.scale + release.center
    assert np.allclose(rebuilt[list("abcd")], expected) and np.allclose(errors, squares)


def test_a_large_offset_costs_the_scores_no_precision():
    rows = np.round(spiked(50, 3) * 64) / 64
    near, far = (dp.fit(rows + offset, method="covariance") for offset in (0, 2.0**40))
    steps = np.diff(far.transform(rows + 2.0**40), axis=0)
    assert np.allclose(steps, np.diff(rows, axis=0) @ far.directions, rtol=0, atol=1e-12)
    assert np.allclose(near.directions, far.directions, atol=1e-3)


def test_a_skipped_row_stays_empty_and_a_huge_one_is_far(release):
    rows = np.array([[np.nan, 0, 0, 0], [1e308, -1e308, 1e308, -1e308]])
    assert np.isnan(release.inverse_transform(release.transform(rows, "skip"))[0]).all()
    assert np.array_equal(release.reconstruction_error(rows, "skip"), [np.nan, np.inf], equal_nan=True)


def test_a_constant_column_comes_back_as_its_center():
    rows = np.column_stack([ROWS[:, :2], np.full(len(ROWS), 7.0)])
    release = dp.fit(rows, method="covariance", standardize=True)
    assert np.allclose(release.inverse_transform(release.transform(rows)), rows)


def test_without_a_center_scores_warn_and_what_needs_one_is_refused():
    release = dp.fit(ROWS[:200], estimator="kendall", on_invalid="error", epsilon=1)
    for action in (lambda: release.transform(ROWS, "fill"), lambda: release.reconstruction_error(ROWS)):
        with pytest.raises(dp.OptionError):
            action()
    with pytest.warns(dp.DPPCAWarning):
        assert np.allclose(release.transform(ROWS), ROWS @ release.directions)


def test_scores_come_back_in_the_kind_of_table_given(release):
    expected, holed = scores_of(release, ROWS), np.where(ROWS > 6, ROWS, 0)
    assert np.allclose(release.transform(ROWS), expected) and release.transform(ROWS[:0]).shape == (0, 2)
    assert np.allclose(release.transform(sparse.csr_array(holed)), scores_of(release, holed))
    assert np.allclose(release.transform(FRAME).loc[100:, ["pc1", "pc2"]], expected) and "pc1" not in FRAME
    assert np.allclose(release.transform(pa.Table.from_pandas(FRAME))["pc2"], expected[:, 1])
    for lacking in (ROWS[:, :3], FRAME[["a", "b"]]):
        with pytest.raises(dp.DPPCAError):
            release.transform(lacking)


def test_a_wide_table_is_scored_on_its_chosen_columns_and_its_errors_count_all():
    random = np.random.default_rng(0)
    rows = (random.random((8000, 60)) < np.r_[np.full(50, 0.01), np.linspace(0.2, 0.5, 10)]).astype(float)
    release = dp.fit(sparse.csr_array(rows), max_columns=10, epsilon=4)
    places = release.column_choice["places"]
    scores = (rows[:, places] - release.center) @ release.directions
    rebuilt = np.zeros_like(rows)
    rebuilt[:, places] = scores @ release.directions.T + release.center
    assert np.allclose(release.transform(sparse.csr_array(rows)), scores)
    assert np.allclose(
        release.reconstruction_error(sparse.csr_array(rows)), ((rows - rebuilt) ** 2).sum(axis=1)
    )
