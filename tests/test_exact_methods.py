"""The methods without noise, against the R package dppca and against pandas."""

import numpy as np
import pandas as pd
import pytest

import dppca_spark as dp
from tests.support import brute_kendall, spiked

pytestmark = pytest.mark.filterwarnings("ignore::dppca_spark.DPPCAWarning")


def reference(shared, name):
    return pd.read_csv(shared / "reference" / f"{name}.csv").select_dtypes("number").to_numpy()


@pytest.mark.parametrize("name", ["adult", "gau"])
@pytest.mark.parametrize("standardize", [False, True])
def test_covariance_gives_the_directions_of_the_r_package(shared, name, standardize):
    release = dp.fit(shared / "data" / f"{name}.csv", 3, method="covariance", standardize=standardize)
    expected = reference(shared, f"{name}_covariance_directions" + "_standardized" * standardize)
    assert np.abs(release.directions) == pytest.approx(np.abs(expected), abs=1e-9)


def test_kendall_gives_the_matrix_of_the_r_package(shared, gau):
    assert dp.fit(gau, method="kendall").matrix == pytest.approx(
        reference(shared, "gau_kendall_matrix"), abs=1e-12
    )


@pytest.mark.parametrize("standardize", [False, True])
def test_missing_cells_count_by_pairs_as_in_pandas(standardize):
    random = np.random.default_rng(0)
    table = pd.DataFrame(spiked(3000, 4) @ random.normal(size=(4, 4))).add_prefix("x")
    table = table.mask(random.random(table.shape) < [0, 0.1, 0.3, 0.6])
    release = dp.fit(table, method="covariance", on_invalid="fill", standardize=standardize)
    assert release.matrix == pytest.approx(
        (table.corr() if standardize else table.cov()).to_numpy(), rel=1e-9
    )
    assert release.center == pytest.approx(table.mean().to_numpy())


@pytest.mark.parametrize(("offset", "unit"), [(1e12, 1), (0, 2.0**900), (5, 2.0**-900)])
@pytest.mark.parametrize("method", ["covariance", "kendall"])
def test_offsets_and_units_cost_no_precision(method, offset, unit):
    rows = np.round(spiked(300, 3) @ np.triu(np.ones((3, 3))) * 64) / 64
    expected = np.corrcoef(rows.T) if method == "covariance" else brute_kendall(rows / rows.std(axis=0))
    release = dp.fit((rows + offset) * unit, method=method, standardize=True)
    assert release.matrix == pytest.approx(expected, abs=1e-9 if method == "covariance" else 1e-5)


def test_an_exact_release_regresses_like_least_squares():
    table = pd.DataFrame(spiked(2000, 3) @ np.triu(np.ones((3, 3))), columns=["a", "b", "c"])
    release = dp.fit(table, method="covariance")
    slopes = np.linalg.lstsq(np.c_[table[["a", "b"]], np.ones(2000)], table.c, rcond=None)[0]
    assert np.asarray(release.regress("c").predict(table)) == pytest.approx(
        table[["a", "b"]] @ slopes[:2] + slopes[2]
    )


@pytest.mark.parametrize("method", ["covariance", "kendall"])
def test_the_scree_and_histogram_are_those_of_the_scores(method):
    rows = spiked(1000, 4)
    release = dp.fit(rows, method=method, histogram=True, bins=6)
    scores = (rows - rows.mean(axis=0)) @ release.directions
    edges = [np.r_[-1e9, release.histogram[axis][1:-1], 1e9] for axis in ("x_edges", "y_edges")]
    assert release.scree["variances"] == pytest.approx(scores.var(axis=0, ddof=1))
    assert release.histogram["counts"] == np.histogram2d(*scores.T, edges)[0].tolist()


@pytest.mark.parametrize("method", ["covariance", "kendall"])
@pytest.mark.parametrize(("width", "k"), [(3, 4), (1, 2)])
def test_more_directions_than_columns_are_refused(method, width, k):
    with pytest.raises(dp.OptionError, match="`k`"):
        dp.fit(spiked(50, 3)[:, :width], k=k, method=method)


@pytest.mark.parametrize("method", ["covariance", "kendall"])
@pytest.mark.parametrize(("rows", "unit"), [(0, None), (1, None), (5, "id")])
def test_fewer_than_two_rows_or_people_are_refused(method, rows, unit):
    table = pd.DataFrame(spiked(5, 3)[:rows], columns=["a", "b", "c"]).assign(id=1)
    with pytest.raises(dp.InputError):
        dp.fit(table, method=method, privacy_unit=unit)


def test_a_column_without_two_cells_is_named():
    table = pd.DataFrame({"full": [1.0, 2, 3], "hollow": [1, np.nan, np.nan]})
    with pytest.raises(dp.InputError, match="hollow"):
        dp.fit(table, method="covariance", on_invalid="fill")
