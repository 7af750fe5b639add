"""The default estimator, held against pandas and numpy on the same rows."""

import json
import logging
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dppca_spark as dp
from dppca_spark.methods.moments import Moments

pytestmark = pytest.mark.filterwarnings("ignore::dppca_spark.errors.DPPCAWarning", "error::RuntimeWarning")

BUDGET = {"epsilon": 1.0, "delta": 1e-6}
FLIGHTS = ["dep_delay", "arr_delay", "air_time", "distance", "sched_dep_time", "sched_arr_time"]


def made_up(rows=20_000, width=6, seed=0):
    """Gaussian rows with two leading directions, which are the same for every seed."""
    loadings = np.random.default_rng(1).normal(size=(2, width)) * [[2.0], [1.2]]
    random = np.random.default_rng(seed)
    cells = random.normal(size=(rows, 2)) @ loadings + random.normal(size=(rows, width))
    return pd.DataFrame(cells, columns=[f"x{place}" for place in range(width)])


def fit(table, k=2, **options):
    return dp.fit(table, k, **BUDGET | options)


def leading(matrix, k):
    return np.linalg.eigh(np.asarray(matrix))[1][:, ::-1][:, :k]


def angles(release, matrix):
    cosines = np.abs((release.directions * leading(matrix, release.k)).sum(axis=0))
    return np.degrees(np.arccos(cosines.clip(0, 1)))


def plane_angle(release, matrix):
    cosines = np.linalg.svd(release.directions.T @ leading(matrix, release.k), compute_uv=False)
    return np.degrees(np.arccos(min(cosines.min(), 1)))


def kept(release, matrix):
    matrix, ours, true = np.asarray(matrix), release.directions, leading(matrix, release.k)
    return np.trace(ours.T @ matrix @ ours) / np.trace(true.T @ matrix @ true)


def worst_correlation(release, table):
    return (release.correlation() - table.corr()).abs().to_numpy().max()


def deviations(release):
    return np.sqrt(np.diag(release.covariance()))


@pytest.mark.parametrize("neighbors", ["add-remove", "replace"])
def test_one_raw_fit_gives_every_answer_for_columns_in_unlike_units(neighbors):
    table = made_up() * [1000, 300, 1, 1, 0.01, 0.001] + [0, 5000, 0, -40, 7, 0]
    release = fit(table, neighbors=neighbors)
    assert kept(release, table.cov()) > 0.999
    assert kept(release.with_standardize(), table.corr()) > 0.999
    assert worst_correlation(release, table) < 0.04
    assert deviations(release) == pytest.approx(table.std(), rel=0.03)
    assert ((release.center - table.mean()) / table.std()).abs().max() < 0.05


@pytest.mark.parametrize(
    ("unit", "offset"),
    [(1, 1e12), (1e-100, 0), (1e100, 0), (1e-100, 1e-91), (1e290, 0), (10.0 ** np.linspace(-100, 100, 6), 0)],
)
def test_units_and_offsets_do_no_harm(unit, offset):
    table = made_up()
    release = fit(table * unit + offset, standardize=True)
    assert angles(release, table.corr()).max() < 3
    assert release.scale / unit == pytest.approx(table.std(), rel=0.04)
    assert (release.center - offset) / unit == pytest.approx(table.mean(), abs=0.15)


def test_a_few_huge_cells_do_no_harm():
    table = made_up()
    spoiled = table.copy()
    spoiled.iloc[:5, 0], spoiled.iloc[5:8, 2] = 1e300, -1.7e308
    assert angles(fit(spoiled), table.cov()).max() < 3


def test_noise_in_empty_bins_never_ruins_a_column():
    table = made_up(3000, 12)
    for _ in range(15):
        assert deviations(fit(table)) == pytest.approx(table.std(), rel=0.25)


@pytest.mark.parametrize("value", [0.0, 0.1, -7e15, 3e-200])
def test_a_column_that_is_constant_up_to_rounding_is_constant(value):
    table = made_up()
    table["still"] = value * (1 + np.random.default_rng(0).integers(-2, 3, len(table)) * 2.0**-52)
    release = fit(table, standardize=True)
    assert release.scale[-1] == 0
    assert np.abs(release.directions[-1]).max() < 1e-9
    assert release.center[-1] == pytest.approx(value, rel=1e-12, abs=0)


def test_a_rare_flag_keeps_its_mean_and_its_correlation():
    table = made_up(40_000)
    table["flag"] = (table.x0 > table.x0.quantile(0.99)).astype(float)
    release = fit(table)
    assert release.center[-1] == pytest.approx(0.01, abs=0.003)
    assert worst_correlation(release, table) < 0.06


def test_far_cells_that_the_sample_misses_are_counted_in_the_pass():
    table = made_up(1_500_000, 10)
    table.iloc[::8000, 0] += 2000
    release = fit(table, standardize=True)
    assert release.scale[0] == pytest.approx(table.x0.std(), rel=0.6)


@pytest.mark.parametrize("gaps", ["at random", "in blocks", "where another column is high"])
def test_each_entry_comes_from_the_rows_that_have_both_cells(gaps):
    table = made_up(60_000)
    draws = np.random.default_rng(5).random((len(table), 2))
    missing = {
        "at random": draws < 0.3,
        "in blocks": draws[:, [0, 0]] < 0.3,
        "where another column is high": np.c_[table.x3 > table.x3.quantile(0.7), draws[:, 0] < 0.1],
    }[gaps]
    table[["x0", "x1"]] = table[["x0", "x1"]].mask(missing)
    release = fit(table, standardize=True)
    assert worst_correlation(release, table) < 0.07
    assert release.scale == pytest.approx(table.std(), rel=0.03)
    assert release.center == pytest.approx(table.mean(), abs=0.1)
    assert (angles(release, table.corr()) < release.angle_errors + 1).all()


def test_an_empty_column_is_named_and_harms_no_other():
    table = made_up()
    release = fit(table.assign(empty=np.nan), standardize=True)
    assert release.codes == ["mostly_missing"]
    assert release.diagnostics["warning_columns"] == [["empty"]]
    assert release.scale == pytest.approx([*table.std(), 0], rel=0.03)


def test_skipped_rows_do_not_shrink_the_variances():
    table = made_up()
    table.iloc[::3, 0] = np.nan
    release = fit(table, on_invalid="skip")
    assert deviations(release) == pytest.approx(table.dropna().std(), rel=0.03)
    assert "skipped_rows" in release.codes


def test_public_scales_and_a_share_for_k():
    table = made_up() * [100, 1, 1, 1, 1, 1]
    release, scaled = fit(table, 0.8, scale={"x0": 100}), made_up().cov()
    shares = np.linalg.eigvalsh(scaled)[::-1] / np.trace(scaled)
    assert release.k == np.searchsorted(shares.cumsum(), 0.8) + 1
    assert kept(release, scaled) > 0.999


@pytest.mark.parametrize("scale", [[1, 2, 3], {"y": 2}])
def test_a_scale_that_does_not_fit_the_columns_is_refused_before_the_charge(scale, tmp_path):
    ledger = tmp_path / "ledger.json"
    dp.Ledger.init(str(ledger), 1.2, 1e-6)
    before = ledger.read_bytes()
    with pytest.raises(dp.OptionError, match="scale"):
        fit(made_up(), scale=scale, ledger=str(ledger))
    assert ledger.read_bytes() == before


def test_a_column_of_rare_amounts_keeps_its_order_of_size():
    table, random = made_up(width=20), np.random.default_rng(0)
    table["cost"] = random.lognormal(5, 1.2, len(table)) * (random.random(len(table)) < 0.03)
    assert 0.25 < deviations(fit(table))[-1] / table.cost.std() < 2


def test_shares_move_the_budget():
    def for_directions(**shares):
        return fit(made_up(), shares=shares).privacy["steps"][-1]["share"]

    assert for_directions(directions=3.0) > 0.75 > 0.65 > for_directions(scale=1.0)


@pytest.mark.parametrize("name", ["made up", "adult", "nmes"])
def test_stated_errors_mostly_hold_and_are_not_vast(name, shared):
    real = name != "made up"
    table = pd.read_csv(shared / "data" / f"{name}.csv").select_dtypes("number") if real else made_up(4000)
    releases = [fit(table, standardize=True) for _ in range(12)]
    true = np.array([angles(one, table.corr()) for one in releases])
    stated = np.array([one.angle_errors for one in releases])
    assert (true <= stated + real).mean() >= 0.75
    assert np.median(stated / true) < 6


def test_tied_directions_warn_only_if_k_cuts_between_them():
    cells = np.linalg.qr(np.random.default_rng(0).normal(size=(20_000, 5)))[0] * [3, 3, 1, 1, 1]
    assert "small_gap" in fit(cells, 1).codes
    plane = fit(cells, 2)
    assert plane.codes == []
    assert plane.diagnostics["span_errors"][1] < 5 < plane.angle_errors.min()


@pytest.mark.parametrize(("rows", "width", "epsilon"), [(1000, 10, 1.0), (100, 4, 10.0)])
def test_small_tables_run_with_the_default_delta(rows, width, epsilon):
    table = made_up(rows, width)
    fits = [dp.fit(table, epsilon=epsilon, standardize=True) for _ in range(7)]
    assert np.median([kept(one, table.corr()) for one in fits]) > 0.96


def test_a_table_that_is_too_small_pays_only_for_its_count(tmp_path):
    ledger = str(tmp_path / "ledger.json")
    dp.Ledger.init(ledger, 1.2, 1e-6)
    with pytest.raises(dp.NotReady, match="kendall"):
        fit(made_up(500, 40), ledger=ledger)
    assert fit(made_up(), ledger=ledger).estimator == "classical"


def test_an_empty_table_is_not_ready():
    with pytest.raises(dp.NotReady):
        fit(made_up().iloc[:1], estimator="kendall")


def test_aircraft_are_protected_and_their_flights_analysed(shared):
    flights = pd.read_parquet(shared / "data" / "flights.parquet", columns=[*FLIGHTS, "tailnum"])
    releases = [fit(flights, privacy_unit="tailnum", standardize=True) for _ in range(3)]
    truth = flights[FLIGHTS].corr()
    assert np.median([plane_angle(one, truth) for one in releases]) < 3.5
    assert np.mean([angles(one, truth) < one.angle_errors + 1 for one in releases]) > 0.6


def test_a_wide_dense_table_keeps_its_variance():
    table = made_up(12_000, 256)
    table.iloc[:, :50] *= 0.01
    release = fit(table)
    assert kept(release, table.cov()) > 0.995
    assert (angles(release, table.cov()) < release.angle_errors + 1).all()
    assert kept(fit(table, standardize=True), table.corr()) > 0.99


@pytest.fixture(scope="module")
def start():
    return fit(made_up().assign(flag=0.0), standardize=True)


def test_a_start_lends_its_center_and_scale_and_the_table_is_read_once(start, caplog):
    table = made_up(300_000, seed=1).assign(flag=0.0)
    with caplog.at_level(logging.INFO, "dppca_spark"):
        release = fit(table, start_from=start)
    assert sum(record.message.startswith(("Reading", "Summing")) for record in caplog.records) == 1
    assert release.codes == []
    assert release.center[:6] == pytest.approx(start.center[:6], rel=1e-12)
    assert release.scale == pytest.approx(start.scale, rel=1e-12)


def test_nights_too_small_for_a_fit_of_their_own_merge_to_an_exact_year(start):
    nights = [made_up(400, seed=night).assign(flag=0.0) for night in range(1, 61)]
    year = dp.merge([fit(night, start_from=start) for night in nights])
    assert plane_angle(year, pd.concat(nights).corr().fillna(0)) < 8


@pytest.mark.parametrize("size", [1.0, 0.001, 5000.0])
def test_a_column_that_starts_to_vary_is_measured(start, size):
    table = made_up(seed=1)
    table["flag"] = size * (table.x0 > 0)
    release = fit(table, start_from=start)
    assert release.center[-1] == pytest.approx(table.flag.mean(), rel=0.05)
    assert worst_correlation(release, table) < 0.05
    assert "stale_start" in release.codes


@pytest.mark.parametrize(
    "changed",
    [
        lambda table: table.assign(flag=0.0, new=1e6 + 0.01 * table.x0),
        lambda table: table.drop(columns="x1").iloc[:, ::-1],
        lambda table: table.assign(flag=0.0, x2=table.x2.mask(table.index % 2 == 0)),
    ],
    ids=["new", "gone", "with new gaps"],
)
def test_a_start_serves_other_columns(start, changed):
    table = changed(made_up(seed=1))
    release = fit(table, start_from=start)
    varying = table.std() > 0
    assert deviations(release)[varying] == pytest.approx(table.std()[varying], rel=0.04)
    assert release.codes == []


@pytest.mark.parametrize(("factor", "shift"), [(1, 4), (1, 1e6), (30, 0)])
def test_drift_is_named_and_the_result_is_still_right(start, factor, shift):
    table = made_up(seed=1)
    table["x3"] = table.x3 * factor + shift
    release = fit(table, start_from=start)
    assert release.diagnostics["warning_columns"][release.codes.index("stale_start")] == ["x3"]
    assert worst_correlation(release, table) < 0.06
    assert ((release.center - table.mean()) / table.std()).abs().max() < 0.1


def test_an_old_release_serves_as_a_start():
    path = Path(__file__).parent / "samples" / "release-v3-rows.json"
    old = json.loads(path.read_text())
    cells = np.random.default_rng(0).multivariate_normal(old["center"], old["matrix"], 30_000)
    table = pd.DataFrame(cells, columns=old["columns"])
    release = fit(table.assign(id=table.index // 6), start_from=path, privacy_unit="id")
    assert worst_correlation(release, table) < 0.06
    assert release.center == pytest.approx(old["center"])


@pytest.mark.parametrize(("noise", "varies"), [(0.07, True), (0.01, False)])
def test_a_variance_that_the_noise_may_have_hidden_is_not_taken_for_none(noise, varies):
    errors = {"noise": np.sqrt([noise, noise]), "rough": np.ones(2)}
    moments = Moments.of(["a", "b"], 2000, np.zeros(2), np.diag([1.5 * noise, 1.0]), **errors)
    assert (moments.deviations[0] > 0) == varies


@pytest.mark.parametrize("attempt", range(4))
def test_far_cells_in_one_column_do_not_inflate_the_others(shared, attempt):
    table = pd.read_csv(shared / "data" / "rand.csv").select_dtypes("number")
    ratios = np.sqrt(np.diag(dp.fit(table, epsilon=1).covariance())) / table.std()
    assert ratios.median() == pytest.approx(1, abs=0.06)
