"""What `merge` pools, what it refuses, and what it says of its parts."""

import gc
import weakref

import numpy as np
import pandas as pd
import pytest

import dppca_spark as dp
from tests.support import sine, spiked

BUDGET = {"epsilon": 2.0, "delta": 1e-6}
MIXING = np.array([[1, 1, 0, 1], [0, 1, 1, -1], [0, 0, 1, 0], [0, 0, 0, 1.0]])
TABLE = pd.DataFrame(spiked(40_000, 4) @ MIXING + [50, -7, 0, 1e6], columns=list("abcd"))
ONE, OTHER = TABLE[:20_000], TABLE[20_000:]


def merged(*tables, **options):
    return dp.merge([dp.fit(table, **BUDGET | options) for table in tables])


def assert_describes(release, table):
    table = table[release.columns].astype(float)
    assert np.allclose((release.center - table.mean()) / table.std(), 0, atol=0.05)
    assert np.allclose(np.sqrt(np.diag(release.covariance())), table.std(), rtol=0.06)
    assert np.allclose(release.correlation(), table.corr(), atol=0.06)


@pytest.mark.parametrize(
    "parts",
    [
        (ONE, OTHER.add([9, 0, -4, 0])),
        (ONE.assign(c=0.0), OTHER),
        (ONE.assign(c=1.0), OTHER.assign(c=3.0)),
        (ONE.assign(c=np.nan), OTHER),
        (ONE.drop(columns="c"), OTHER[list("dcba")]),
    ],
    ids=["shifted", "constant in one", "constant in both", "empty in one", "absent in one"],
)
@pytest.mark.parametrize("standardize", [False, True])
def test_a_merge_describes_the_stacked_tables(parts, standardize):
    release = merged(*parts, standardize=standardize)
    assert set(release.columns) == set("abcd") and (release.scale is not None) == standardize
    assert_describes(release, pd.concat(parts))


def test_parts_may_differ_in_their_scaling_and_the_first_decides():
    raw, standardized = dp.fit(ONE, k=3, **BUDGET), dp.fit(OTHER, standardize=True, **BUDGET)
    assert np.allclose(dp.merge([raw, standardized]).matrix, TABLE.cov(), rtol=0.05, atol=0.3)
    assert np.allclose(dp.merge([standardized, raw]).matrix, TABLE.corr(), atol=0.03)
    assert dp.merge([raw, standardized]).k == 3


@pytest.mark.parametrize("standardize", [False, True])
def test_nights_keep_the_public_scale_of_their_start(standardize):
    first = dp.fit(ONE, scale={"a": 10}, standardize=standardize, **BUDGET)
    release = merged(OTHER[::2], OTHER[1::2], start_from=first)
    assert release.scale[0] == 10 and np.allclose(release.scale, first.scale, rtol=0.05)


def test_merging_in_stages_gives_the_same_release():
    parts = [dp.fit(TABLE[start::3], **BUDGET) for start in range(3)]
    at_once, staged = dp.merge(parts), dp.merge([parts[0], dp.merge(parts[1:])])
    assert (
        np.allclose(at_once.matrix, staged.matrix)
        and at_once.privacy["parts"] == staged.privacy["parts"] == 3
    )
    assert (at_once.angle_errors < np.max([part.angle_errors for part in parts], axis=0)).all()
    for again in ([parts[0], parts[0].with_standardize()], [staged, parts[2].with_k(1)]):
        with pytest.raises(dp.OptionError, match="twice"):
            dp.merge(again)


def test_a_label_that_a_part_did_not_find_is_unknown_there():
    random = np.random.default_rng(0)
    rare = [f"rare {number}" for number in range(2000)]
    labels = random.choice(["x", "y", *rare], 40_000, p=[0.55, 0.05, *[0.4 / 2000] * 2000])
    table = TABLE[["a", "b"]].assign(site=labels)
    large = dp.fit(table[:20_000], categories=["site"], **BUDGET)
    small = dp.fit(table[20_000:], categories=["site"], epsilon=0.05, delta=1e-6)
    assert "site=y" in large.columns and "site=y" not in small.columns
    release = dp.merge([small, large])
    assert release.center[release.columns.index("site=y")] == pytest.approx(0.05, abs=0.01)
    assert release.found_labels == ["site"] and len(release.transform(table)) == len(table)


def test_a_label_for_which_a_parts_own_labels_leave_no_room_is_absent_there():
    north, south = ONE.assign(site="north"), OTHER.add([4, 0, 0, 0]).assign(site="south")
    release = merged(north, south, categories=["site"])
    assert_describes(release, pd.get_dummies(pd.concat([north, south]), prefix_sep="="))


def test_margins_merge():
    parts = [
        table.assign(c=np.random.default_rng(0).poisson(mean, len(table)))
        for table, mean in ((ONE, 1), (OTHER, 6))
    ]
    counts = merged(*parts).sample_rows(20_000, seed=0).c
    assert counts.min() >= 0 and (counts % 1 == 0).all()
    assert (counts == 0).mean() == pytest.approx((pd.concat(parts).c == 0).mean(), abs=0.04)


@pytest.mark.parametrize("estimator", ["robust", "kendall"])
def test_matrices_of_signs_are_averaged_and_their_noise_falls(estimator):
    first = dp.fit(ONE, estimator=estimator, center=True, **BUDGET)
    parts = [dp.fit(OTHER[start::2][list("dabc")], start_from=first, **BUDGET) for start in range(2)]
    release = dp.merge(parts)
    assert np.allclose(release.matrix, (parts[0].matrix + parts[1].matrix) / 2, atol=1e-3)
    assert release.sigma == pytest.approx(parts[0].sigma / 2**0.5, rel=0.05) and release.codes == []
    assert sine(dp.merge([first, release]).directions, np.linalg.eigh(TABLE.cov())[1][:, -2:]) < 0.1


@pytest.mark.parametrize(("shift", "stale"), [(0, False), ([4, 0, 0, 0], True), ([0, 0, 3, 0], True)])
def test_robust_parts_whose_centers_differ_by_a_deviation_warn(shift, stale):
    assert ("stale_start" in merged(ONE, OTHER + shift, estimator="robust").codes) == stale


def test_parts_in_long_form_are_pooled_over_all_their_items():
    random = np.random.default_rng(0)
    has = pd.DataFrame(random.random((30_000, 4)) < [0.5, 0.3, 0.2, 0.4], columns=list("pqrs"))
    has["q"] |= has.p & (random.random(30_000) < 0.5)
    records = (
        has.rename_axis(index="who", columns="item")
        .stack()
        .loc[lambda kept: kept]
        .reset_index()[["who", "item"]]
    )
    first, second = records[records.who < 15_000], records[records.who >= 15_000]
    options = {"privacy_unit": "who", "item_column": "item", **BUDGET}
    release = dp.merge([dp.fit(first[first.item != "s"], **options), dp.fit(second, **options)])
    assert sorted(release.columns) == [f"item={item}" for item in "pqrs"]
    assert (
        release.correlation().loc["item=p", "item=q"] > 0.1
        and len(release.transform(records)) == has.any(axis=1).sum()
    )


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"estimator": "robust"}),
        ({}, {"neighbors": "replace"}),
        ({"columns": ["a", "b"]}, {"columns": ["c", "d"]}),
        ({"estimator": "robust"}, {"estimator": "robust", "exclude": ["c"]}),
        ({"estimator": "kendall"}, {"estimator": "kendall", "standardize": True}),
        ({}, {"method": "covariance", "epsilon": None, "delta": None}),
    ],
)
def test_parts_that_do_not_agree_are_refused_by_their_files_name(tmp_path, first, second):
    for name, options in (("monday", first), ("tuesday", second)):
        dp.fit(TABLE[:6000], **BUDGET | options).save(tmp_path / f"{name}.json")
    with pytest.raises(dp.OptionError, match=r"tuesday\.json"):
        dp.merge(tmp_path)


def test_a_column_in_other_units_is_refused_unless_the_user_insists():
    parts = [dp.fit(table, **BUDGET) for table in (ONE, OTHER * [1, 1000, 1, 1])]
    with pytest.raises(dp.OptionError, match='"b"'):
        dp.merge(parts)
    assert_describes(dp.merge(parts, force=True), pd.concat([ONE, OTHER * [1, 1000, 1, 1]]))


@pytest.mark.parametrize(
    ("partitions", "overlap"),
    [
        ([None, None], True),
        ([None, "2020-01-01"], True),
        (["2020-01-01", "2020-1-1"], True),
        (["2020-01", "2020-01-02"], True),
        (["2020-01-01", "2020-01-02"], False),
        ([None, "2200-01-01"], False),
    ],
)
def test_parts_that_may_hold_the_same_rows_are_named_also_inside_a_merge(tmp_path, partitions, overlap):
    days = TABLE[:9000].assign(
        day=pd.to_datetime(np.repeat(["2020-01-01", "2020-01-02", "2200-01-01"], 3000))
    )
    ledger = dp.Ledger.init(tmp_path / "book.json", 9, 1e-6, partition_by="day").path
    one, other = (dp.fit(days, ledger=ledger, partition=partition, **BUDGET) for partition in partitions)
    other.save(tmp_path / "again.json")
    for first in (one, dp.merge([one])):
        release = dp.merge([first, tmp_path / "again.json"])
        assert ("overlap" in release.codes) == ("again.json" in " ".join(release.warnings)) == overlap


def test_a_merge_keeps_its_source_and_each_parts_people(tmp_path):
    for site, table in (("north", ONE), ("south", OTHER[:12_000])):
        table.assign(id=np.arange(len(table)) // 2).to_parquet(tmp_path / f"{site}.parquet")
    parts = [
        dp.fit(path, privacy_unit="id", title=path.stem, **BUDGET) for path in sorted(tmp_path.iterdir())
    ]
    release = dp.Release.from_json(dp.merge(parts, title="Both").to_json())
    people = {one["title"]: one["n"] for one in release.provenance["earlier"]}
    assert (
        people == pytest.approx({"north": 10_000, "south": 6000}, rel=0.05)
        and release.provenance["title"] == "Both"
    )
    assert all(f"{site}.parquet" in release.provenance["source"] for site in people)


def test_parts_are_let_go_as_they_are_pooled():
    made, most_alive = [], 0

    def parts():
        nonlocal most_alive
        for rows in np.split(TABLE.to_numpy(), 5):
            gc.collect()
            most_alive = max(most_alive, sum(part() is not None for part in made))
            part = dp.fit(rows, **BUDGET)
            made.append(weakref.ref(part))
            yield part

    assert dp.merge(parts()).n == pytest.approx(len(TABLE), rel=0.02)
    assert most_alive == 1  # The one before this.


@pytest.fixture(scope="module")
def thirds():
    """Parts of a table whose c and d follow a: one without d, one without c, and one with both."""
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        random.normal(size=(45_000, 3)) / 2 + random.normal(size=(45_000, 1)), columns=list("acd")
    )
    parts = [table[::3].drop(columns="d"), table[1::3].drop(columns="c"), table[2::3]]
    return table, [dp.fit(part, k=1, standardize=True, **BUDGET) for part in parts]


def test_two_columns_that_no_part_has_together_get_no_figure_and_a_warning(thirds):
    table, parts = thirds
    with pytest.warns(dp.DPPCAWarning, match='"c", "d"'):
        first = dp.Release.from_json(dp.merge(parts[:2]).to_json())
    for release in (first, first.with_k(2), dp.merge([first])):
        assert "unshared_columns" in release.codes and "unshared_columns" in release.regress("c").codes
        assert release.covariance().isna().sum().to_dict() == {"a": 0, "c": 1, "d": 1}
        # The PCA takes them to be related through a alone.
        assert release.matrix[1, 2] == pytest.approx(table.corr().a.c * table.corr().a.d, abs=0.03)


def test_a_later_part_that_has_two_columns_together_gives_their_whole_covariance(thirds):
    table, parts = thirds
    for release in (dp.merge(parts), dp.merge([parts[2], dp.merge(parts[:2])])):
        assert release.codes == []
        assert_describes(release, table)
