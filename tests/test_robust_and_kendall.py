"""The two estimators that resist outliers: `robust`, and g-DPPCA, which is `kendall`."""

import math

import numpy as np
import pandas as pd
import pytest

import dppca_spark as dp
from tests.support import brute_kendall, sine, spiked, xi_of

pytestmark = pytest.mark.filterwarnings("ignore::dppca_spark.DPPCAWarning")
both = pytest.mark.parametrize("estimator", ["robust", "kendall"])
BUDGET = {"epsilon": 1.0, "delta": 1e-6}


def plane(width):
    return np.eye(width)[:, :2]


@both
@pytest.mark.parametrize(("offset", "unit"), [(0, 1), (1e9, 1e-6), (1e12, 1), (3, 1e100), (3, 1e-100)])
def test_heavy_tails_give_the_true_plane_at_any_offset_and_unit(estimator, offset, unit):
    rows = (spiked(8000, 6, freedom=1) + offset) * unit
    release = dp.fit(rows, estimator=estimator, **BUDGET)
    assert sine(release.directions, plane(6)) < 0.06
    assert release.estimator == estimator


def test_robust_ignores_a_fifth_of_the_rows_far_out():
    rows = spiked(4000, 20)
    rows[:800] = np.random.default_rng(1).normal(size=(800, 20)) + 25 * np.r_[0, 0, np.ones(18)] / 18**0.5
    release = dp.fit(rows, estimator="robust", **BUDGET)
    assert sine(release.directions, plane(20)) < 0.15
    assert release.diagnostics["clipped_rows"] == pytest.approx(800, rel=0.2)


def test_robust_sees_the_other_rows_where_most_are_equal():
    rows = spiked(20_000, 5) * (np.arange(20_000) % 10 < 3)[:, None]
    assert sine(dp.fit(rows, estimator="robust", **BUDGET).directions, plane(5)) < 0.1


def test_robust_by_person_describes_the_rows():
    random = np.random.default_rng(0)
    owner = np.repeat(np.arange(4000), random.integers(1, 20, 4000))
    rows = spiked(len(owner), 5) + np.outer(random.normal(size=4000)[owner], [0, 0, 1, 0, 0])
    table = pd.DataFrame(rows).add_prefix("x").assign(id=owner)
    first = dp.fit(table, estimator="robust", privacy_unit="id", histogram=True, **BUDGET)
    second = dp.fit(table, privacy_unit="id", start_from=first, **BUDGET)
    assert max(sine(one.directions, plane(5)) for one in (first, second)) < 0.1
    assert np.sum(first.histogram["counts"]) == pytest.approx(first.n, abs=1)
    assert "stale_start" not in second.codes


@both
@pytest.mark.parametrize("together", [False, True])
def test_missing_cells_do_not_turn_the_directions(estimator, together):
    random = np.random.default_rng(0)
    rows = 2 * random.normal(size=(30_000, 1)) + random.normal(size=(30_000, 6)) + 50
    gaps = random.random((30_000, 1 if together else 2)) < 0.5
    rows[:, :2] = np.where(gaps, np.nan, rows[:, :2])
    release = dp.fit(rows, k=1, estimator=estimator, **BUDGET)
    assert sine(release.directions, np.ones((6, 1)) / 6**0.5) < 0.1


@both
def test_skipping_many_rows_warns_and_says_how_many_were_used(estimator):
    rows = spiked(20_000, 4)
    rows[::2, 3] = np.nan
    release = dp.fit(rows, estimator=estimator, on_invalid="skip", **BUDGET)
    assert release.diagnostics["usable_rows"] == pytest.approx(10_000, rel=0.05)
    assert "skipped_rows" in release.codes and sine(release.directions, plane(4)) < 0.05


def test_robust_finds_the_center_of_a_small_table_far_from_zero():
    release = dp.fit(spiked(2000, 20) + 1e9 * np.cos(np.arange(20)), estimator="robust", **BUDGET)
    assert sine(release.directions, plane(20)) < 0.2


@both
def test_the_angle_errors_hold_nine_times_in_ten(estimator):
    rows = spiked(3000, 6)
    truth = np.linalg.eigh(np.cov(rows.T))[1][:, ::-1][:, :2]
    fits = [dp.fit(rows, estimator=estimator, epsilon=0.3) for _ in range(30)]
    errors = np.degrees([np.arccos(np.abs((one.directions * truth).sum(axis=0))) for one in fits])
    stated = np.array([one.angle_errors for one in fits])
    assert (errors <= stated).mean() >= 0.75 and np.median(stated / errors) < 3


@both
def test_the_angle_errors_allow_for_the_scales_of_skewed_columns(estimator, shared):
    table = pd.read_csv(shared / "data" / "nmes.csv").select_dtypes("number")
    options = {"estimator": estimator, "standardize": True}
    options |= {"pairs": "groups"} if estimator == "kendall" else {}  # They are quicker.
    truth = dp.fit(table, epsilon=1000, **options).directions
    fits = [dp.fit(table, **options, **BUDGET) for _ in range(10)]
    errors = np.degrees([np.arccos(np.abs((one.directions * truth).sum(axis=0))) for one in fits])
    assert (errors <= [one.angle_errors for one in fits]).mean() >= 0.8


@both
def test_standardizing_gives_scales_a_center_and_the_scores_variances(estimator):
    random = np.random.default_rng(0)
    standard = (random.normal(size=(40_000, 1)) + random.normal(size=(40_000, 4))) / 2**0.5
    units = np.array([1e-6, 1, 30, 1e9])
    release = dp.fit((standard + 7) * units, estimator=estimator, standardize=True, scree=True, **BUDGET)
    assert release.scale == pytest.approx(units, rel=0.1)
    assert release.center == pytest.approx(7 * units, rel=0.01)
    scores = ((standard + 7) * units - release.center) / release.scale @ release.directions
    assert release.scree["variances"] == pytest.approx(scores.var(axis=0), rel=0.1)
    assert release.variance_shares[0] == pytest.approx(2.5 / 4, abs=0.04)


@both
def test_a_few_huge_cells_set_no_scale(estimator):
    rows = spiked(100_000, 4)
    rows[::300, 2] = 1e12
    release = dp.fit(rows, estimator=estimator, standardize=True, **BUDGET)
    assert release.scale == pytest.approx([3, 2, 1, 1], rel=0.25)


@both
def test_shares_are_those_of_the_variance_and_not_of_the_signs(estimator):
    release = dp.fit(spiked(30_000, 4), estimator=estimator, **BUDGET)
    assert release.variance_shares == pytest.approx(np.array([9, 4, 1, 1]) / 15, abs=0.02)


@both
def test_only_skewed_columns_warn_that_this_is_not_ordinary_pca(estimator, adult, gau):
    assert "not_ordinary" in dp.fit(adult, estimator=estimator, standardize=True, **BUDGET).codes
    assert "not_ordinary" not in dp.fit(gau, estimator=estimator, standardize=True, **BUDGET).codes


@both
def test_parts_that_start_from_one_release_merge_into_a_better_one(estimator):
    parts = np.split(spiked(24_000, 8) + 100, 8)
    first = dp.fit(parts[0], estimator=estimator, **BUDGET)
    later = [dp.fit(part, start_from=first, **BUDGET) for part in parts[1:]]
    merged = dp.merge([first, *later])
    assert not any("stale_start" in one.codes for one in later)
    assert later[0].center.tolist() == first.center.tolist()
    assert sine(merged.directions, plane(8)) < 0.05
    assert (merged.angle_errors < first.angle_errors / 2).all()


@both
def test_a_start_measures_a_column_that_it_lacks(estimator):
    table = pd.DataFrame(spiked(20_000, 3) + 40, columns=["a", "b", "c"])
    first = dp.fit(table[["b", "c"]], estimator=estimator, standardize=True, **BUDGET)
    second = dp.fit(table, start_from=first, standardize=True, **BUDGET)
    assert second.scale == pytest.approx([3, 2, 1], rel=0.15)
    assert second.center == pytest.approx([40] * 3, abs=0.3)


def test_robust_warns_when_the_rows_have_left_the_center_of_its_start():
    first = dp.fit(spiked(10_000, 5), estimator="robust", **BUDGET)
    assert "stale_start" in dp.fit(spiked(10_000, 5, 1) + np.eye(5)[3], start_from=first, **BUDGET).codes


@pytest.mark.parametrize("on_invalid", [None, "error"])
def test_the_papers_calibration_gives_the_papers_sigma(on_invalid):
    options = {"calibration": "paper", "neighbors": "replace", "on_invalid": on_invalid}
    (step,) = dp.fit(spiked(1000, 4), epsilon=0.5, delta=1e-4, **options).privacy["steps"]
    assert step["sigma"] == pytest.approx(4 * math.sqrt(2 * math.log(1.25 / 1e-4)) / (1000 * 0.5), rel=1e-6)


@pytest.mark.parametrize(
    "sign", [{}, {"sign": "winsor", "radius": 2.0}, {"sign": "shell", "radius": 4.0, "inner_radius": 1.0}]
)
@pytest.mark.parametrize(("pairs", "error"), [("all", 1e-3), ("groups", 0.03)])
def test_g_dppca_releases_kendalls_matrix_of_its_sign(sign, pairs, error):
    rows = spiked(600, 3, freedom=3)
    expected = brute_kendall(
        rows, xi_of(sign.get("sign", "spherical"), sign.get("radius"), sign.get("inner_radius"))
    )
    release = dp.fit(rows, pairs=pairs, neighbors="replace", epsilon=1e4, **sign)
    assert np.abs(release.matrix - expected).max() < error * expected.max()
    assert release.pairs["design"] == pairs


def test_g_dppca_runs_on_a_tiny_table_with_gaps():
    rows = spiked(150, 3) * [3, 1, 1] + 1e6
    rows[:15, 1] = np.nan
    release = dp.fit(rows, k=1, estimator="kendall", neighbors="replace", **BUDGET)
    assert sine(release.directions, np.eye(3)[:, :1]) < 0.3


def test_robust_stops_on_a_tiny_table_and_nothing_stands_in():
    with pytest.raises(dp.NotReady):
        dp.fit(spiked(150, 10), estimator="robust", neighbors="replace", **BUDGET)


@pytest.mark.parametrize("estimator", ["classical", "robust", "kendall"])
def test_the_histogram_shows_where_each_groups_scores_lie(estimator):
    table = pd.DataFrame(spiked(30_000, 3), columns=["a", "b", "c"])
    table["side"] = np.where(table.c > 1, "other", np.where(table.a > 0, "right", "left"))
    release = dp.fit(
        table, estimator=estimator, histogram=True, group_by="side", groups=["left", "right"], **BUDGET
    )
    scores = release.transform(table)
    for group, counts in release.histogram["groups"].items():
        points, real = release.sample_scores(5000, group, seed=0), scores[table.side == group][["pc1", "pc2"]]
        assert np.sum(counts) == pytest.approx(len(real), rel=0.1)
        assert points.mean(axis=0) == pytest.approx(real.mean(), abs=0.6)
        assert points[:, 1].std() == pytest.approx(real.pc2.std(), rel=0.15)
