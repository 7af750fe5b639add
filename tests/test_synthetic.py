"""Margins: `describe` and `sample_rows`, against the rows themselves."""

import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import ks_2samp

import dppca_spark as dp
from dppca_spark.backends.local import LocalBackend

BUDGET = {"epsilon": 1.0, "delta": 1e-6}
SAMPLES = Path(__file__).parent / "samples"


def survey(n=40_000, seed=0):
    """Columns of the shapes that surveys have, all driven by one factor."""
    random = np.random.default_rng(seed)
    z = 0.7 * random.normal(size=n) + 0.7 * random.normal(size=(7, n))
    return pd.DataFrame(
        {
            "visits": random.poisson(np.exp(z[0])),
            "wage": np.exp(10 + 0.6 * z[1]),
            "cost": np.maximum(z[2], 0) * 137.3,
            "hours": np.where(np.abs(z[3]) < 0.6, 40, np.rint(40 + 9 * z[3]).clip(0)).astype(int),
            "stars": np.rint(2 * z[4] + 6).clip(1, 10) / 2,
            "insured": z[5] > 1,
            "change": np.where(random.random(n) < 0.2, np.nan, 1e-9 * z[6]),
        }
    )


TABLE = survey()


def distances(rows, table):
    return pd.Series(
        {name: ks_2samp(rows[name].dropna() * 1.0, table[name].dropna() * 1.0)[0] for name in table}
    )


@pytest.fixture(scope="module")
def release():
    return dp.fit(TABLE, **BUDGET)


def test_rows_have_each_columns_shape_type_and_gaps_and_the_correlations(release):
    rows = release.sample_rows(40_000, seed=0)
    assert rows.dtypes.equals(TABLE.dtypes) and distances(rows, TABLE).max() < 0.04
    assert (rows.drop(columns="change") >= 0).all(axis=None) and set(rows.stars) <= set(TABLE.stars)
    assert (rows.isna().mean() - TABLE.isna().mean()).abs().max() < 0.02
    assert (rows.corr() - TABLE.corr()).abs().max(axis=None) < 0.06


def test_counts_from_a_csv_are_whole_and_its_flags_are_true_or_false(tmp_path):
    TABLE.to_csv(tmp_path / "survey.csv", index=False)
    release = dp.fit(tmp_path / "survey.csv", categories={"insured": [True, False]}, **BUDGET)
    rows = release.sample_rows(20_000, seed=0)
    assert (rows.visits % 1 == 0).all() and rows.visits.min() == 0 and (rows.wage % 1 > 0).any()
    assert rows.insured.astype(bool).mean() == pytest.approx(TABLE.insured.mean(), abs=0.02)


def test_describe_is_near_pandas(release):
    ours, numbers = release.describe(), TABLE.astype(float)
    theirs = numbers.describe().T.rename(columns={"std": "deviation"})
    figures = ["mean", "deviation", "25%", "50%", "75%"]
    errors = (ours[figures] - theirs[figures]).div(numbers.std(), axis=0).abs()
    assert errors.drop(["visits", "stars"]).max(axis=None) < 0.15 and errors.max(axis=None) < 0.6
    assert ours.missing.to_numpy() == pytest.approx(TABLE.isna().mean().to_numpy(), abs=0.02)


@pytest.mark.parametrize("started", [False, True])
def test_merged_parts_give_the_margins_of_all_their_rows(started):
    parts = [
        survey(20_000, month).assign(month=month, wage=lambda t: t.wage * t.month) for month in (1, 2, 3)
    ]
    first = dp.fit(pd.concat(parts)[::2], **BUDGET) if started else None
    merged = dp.merge([dp.fit(part, start_from=first, **BUDGET) for part in parts])
    rows = dp.Release.from_json(merged.to_json()).sample_rows(20_000, seed=0)
    assert distances(rows, pd.concat(parts)).max() < 0.05 and set(rows.month) == {1, 2, 3}


def test_a_column_that_left_its_starts_bins_is_still_drawn_where_it_is(release):
    moved = TABLE.assign(hours=TABLE.hours + 60, stars=2.5)
    rows = dp.fit(moved, start_from=release, **BUDGET).sample_rows(10_000, seed=0)
    assert abs(rows.hours.mean() - moved.hours.mean()) < 20 and abs(rows.stars.mean() - 2.5) < 0.2


def test_margins_by_person_describe_the_rows():
    visits = TABLE.visits.clip(1, 4)
    table = TABLE[["visits", "wage", "cost"]].loc[TABLE.index.repeat(visits)]
    rows = dp.fit(table.reset_index(), privacy_unit="index", **BUDGET).sample_rows(20_000, seed=0)
    assert distances(rows, table).max() < 0.06 < distances(TABLE, table).max()


@pytest.mark.parametrize(("offset", "unit"), [(1e12, 1), (0, 1e-100), (0, 1e100), (-5, 1)])
def test_offsets_and_units_do_no_harm(offset, unit):
    table = (TABLE[["wage", "cost"]] + offset).assign(constant=2.718) * unit
    rows = dp.fit(table, standardize=True, **BUDGET).sample_rows(20_000, seed=0)
    assert np.allclose(rows.pop("constant") / unit, 2.718) and distances(rows, table[["wage"]]).max() < 0.05


@pytest.mark.parametrize("listed", [True, False])
def test_labels_come_back_as_one_column_of_their_own_type(listed):
    days = np.array([datetime.date(2026, 1, 1), datetime.date(2026, 1, 2)])
    table = TABLE[["insured", "wage"]].assign(
        size=np.select([TABLE.visits > 2, TABLE.visits > 0], [30, 20], 10),
        code=np.where(TABLE.cost > 0, "007", "=1+1"),
        day=days[(TABLE.stars > 3) * 1],
    )
    labels = {name: sorted(set(table[name])) if listed else None for name in table.columns.drop("wage")}
    rows = dp.fit(table, categories=labels, **BUDGET).sample_rows(30_000, seed=0)
    assert list(rows) == list(table) and rows.dtypes.equals(table.dtypes)
    ours, theirs = (pd.get_dummies(one, columns=list(labels), dtype=float) for one in (rows, table))
    assert list(ours) == list(theirs) and ((ours.mean() - theirs.mean()).abs() / theirs.std()).max() < 0.06
    assert (ours.corr() - theirs.corr()).abs().max(axis=None) < 0.07


def test_rows_with_an_unlisted_label_have_none():
    table = TABLE[["wage", "cost"]].assign(plan=np.select([TABLE.insured, TABLE.visits > 0], ["a", "b"], "c"))
    rows = dp.fit(table, categories={"plan": ["a", "b"]}, **BUDGET).sample_rows(20_000, seed=0)
    assert rows.plan.isna().mean() == pytest.approx((table.plan == "c").mean(), abs=0.02)


def test_an_array_column_is_an_array_again():
    cells = TABLE[["wage", "cost", "stars"]].to_numpy()
    rows = dp.fit(pd.DataFrame({"v": list(cells)}), **BUDGET).sample_rows(9000, seed=0)
    assert np.stack(rows.v).std(axis=0) == pytest.approx(cells.std(axis=0), rel=0.15)


def test_a_release_without_margins_gives_gaussian_rows_with_its_mean_and_covariance():
    table = TABLE[["visits", "wage", "cost"]]
    release = dp.fit(table, method="covariance")
    rows = release.sample_rows(50_000, seed=0)
    assert rows.skew().abs().max() < 0.05 and (rows.corr() - table.corr()).abs().max(axis=None) < 0.02
    assert rows.std().to_numpy() == pytest.approx(table.std().to_numpy(), rel=0.02)
    assert release.describe()["50%"].isna().all()


@pytest.mark.parametrize("name", ["old-void.json", "old-exact.json"])
def test_answers_from_a_void_or_exact_release_say_that_they_are_not_private(name):
    release = dp.Release.load(SAMPLES / name)
    with pytest.warns(dp.DPPCAWarning, match="NOT PRIVATE"):
        assert release.sample_rows(3).attrs["caveat"]
    for answer in (release.regress(release.columns[0]), dp.compare(release, release)):
        assert "NOT PRIVATE" in answer.describe() and answer.to_dict()["caveat"]


def test_a_seed_repeats_the_rows_and_bad_counts_are_refused(release):
    assert release.sample_rows(5, seed=1).equals(release.sample_rows(5, seed=1))
    assert not release.sample_rows(5).equals(release.sample_rows(5))
    assert release.sample_rows(0).shape == (0, 7) and len(release.sample_rows(200_000)) == 200_000
    for arguments in ([-1], [2.5], [True], [5, -1], [5, "a"]):
        with pytest.raises(dp.OptionError):
            release.sample_rows(*arguments)


@pytest.mark.parametrize("damage", [{"edges": [2, 1]}, {"counts": [1.0]}, {"ticks": 7}, {"sigma": "x"}])
def test_a_damaged_margin_is_refused_on_loading(release, damage):
    content = release.to_dict()
    content["margins"]["wage"] |= damage
    with pytest.raises(dp.InputError):
        dp.Release.from_dict(content)


def test_the_margins_of_people_with_many_rows_cost_no_reading(monkeypatch):
    random = np.random.default_rng(0)
    owners = np.repeat(np.arange(90_000), 2)
    table = pd.DataFrame(random.normal(size=(len(owners), 12))).add_prefix("x").assign(id=owners)
    first = dp.fit(table, privacy_unit="id", epsilon=1)
    readings, fold = [], LocalBackend.fold
    monkeypatch.setattr(
        LocalBackend, "fold", lambda *given, **more: readings.append(1) or fold(*given, **more)
    )
    assert dp.fit(table, privacy_unit="id", start_from=first, epsilon=1).margins
    assert len(readings) <= 2  # One counts the IDs, and one sums the rows.


@pytest.mark.parametrize("attempt", range(4))
def test_rows_have_the_released_mean_and_deviation_of_a_heavy_tail(shared, attempt):
    table = pd.read_csv(shared / "data" / "adult.csv")
    release = dp.fit(table, epsilon=1)
    rows = release.sample_rows(100_000, seed=attempt)
    gains, said = rows.capital_gain, release.describe().T.capital_gain
    assert rows.age.max() < 130  # It has no long tail to stretch.
    assert [gains.mean(), gains.std()] == pytest.approx([said["mean"], said["deviation"]], rel=0.2)
    assert gains.dtype == int and gains.min() == 0 and ks_2samp(gains, table.capital_gain)[0] < 0.05
