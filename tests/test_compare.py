"""`compare` finds the changes that were made, and none between halves of one table."""

import json

import numpy as np
import pandas as pd
import pytest

import dppca_spark as dp

PRIVATE = {"standardize": True, "epsilon": 1, "delta": 1e-6}


def made_up(seed, n=20_000):
    z = np.random.default_rng(seed).normal(size=(6, n))
    return pd.DataFrame(
        {"a": z[0] + z[1], "b": 50 + 9 * (z[0] + z[2]), "c": z[0] + z[3], "d": z[4], "e": z[5]}
    )


def fit(table, **options):
    return dp.fit(table, **{**PRIVATE, **options})


@pytest.fixture(scope="module")
def before():
    return fit(made_up(0))


@pytest.fixture(scope="module")
def january(shared):
    flights = pd.read_parquet(shared / "data" / "flights.parquet", filters=[("month", "=", 1)])
    return flights.loc[:, "dep_delay":"sched_arr_time"]


def shuffled(column):
    return np.random.default_rng(0).permutation(column)


@pytest.mark.parametrize("started", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda b: b + 6,
        lambda b: b + 1000,
        lambda b: 50 + (b - 50) / 2,
        lambda b: 50 + (b - 50) * 3,
        shuffled,
        lambda b: 50,
        lambda b: 0,
        lambda b: np.nan,
    ],
    ids=["moved", "moved far", "narrower", "wider", "shuffled", "constant", "zero", "empty"],
)
def test_the_changed_column_is_named_first(before, change, started):
    table = made_up(1)
    after = fit(table.assign(b=change(table.b)), start_from=before if started else None)
    for found in (dp.compare(before, after), dp.compare(after, before)):
        assert found.changed is True and found.changed_columns[0] == "b"
        json.dumps(found.to_dict(), allow_nan=False)


@pytest.mark.parametrize("started", [False, True])
def test_januarys_delays_show_when_halved_moved_or_shuffled(january, started):
    first, delays = fit(january), january[["dep_delay", "arr_delay"]]
    for changed in (delays / 2, delays + 30, delays[["arr_delay"]].apply(shuffled)):
        after = fit(january.assign(**changed), start_from=first if started else None)
        assert dp.compare(first, after).changed_columns[0] in changed


def test_random_halves_do_not_differ(january, adult):
    for table in (january, adult):
        for seed in range(4):
            half = table.sample(frac=0.5, random_state=seed)
            assert not dp.compare(fit(half), fit(table.drop(half.index))).changed


def test_a_difference_must_pass_both_chance_and_its_size():
    def changed(n, shift):
        first, second = made_up(0, n), made_up(1, n)
        pair = (dp.fit(one, method="covariance") for one in (first, second.assign(d=second.d + shift)))
        return dp.compare(*pair).changed_columns

    assert [changed(50_000, 0.1), changed(50, 0.3), changed(50_000, 0.3)] == [[], [], ["d"]]


def test_many_small_changes_show_in_the_subspace():
    random = np.random.default_rng(0)

    def release(weights):
        rows = random.normal(size=(200_000, 1)) * weights + random.normal(size=(200_000, 12))
        return dp.fit(rows, k=1, method="covariance", standardize=True)

    found = dp.compare(release(np.repeat([0.3, 0.3, 0], 4)), release(np.repeat([0.3, 0.3, 0.2], 4)))
    assert found.to_dict()["correlations"] == [] and found.to_dict()["subspace"]["changed"]
    assert set(found.changed_columns[:4]) == {"x9", "x10", "x11", "x12"}


def test_merged_releases_are_compared_by_name_on_the_columns_they_share(before):
    parts = [
        made_up(seed, 10_000)[["d", "c", "a"]].assign(d=lambda t: t.d + 1, f=lambda t: t.a**2)
        for seed in (1, 2)
    ]
    with pytest.warns(dp.DPPCAWarning, match='Not compared.*"b", "e", "f"'):
        found = dp.compare(before, dp.merge([fit(part) for part in parts]))
    assert (found.columns, found.changed_columns, found.codes) == (
        ["a", "c", "d"],
        ["d"],
        ["unshared_columns"],
    )
    assert found.to_dict()["means"]["d"]["after"] == pytest.approx(1, abs=0.05)


def test_releases_with_nothing_in_common_are_refused(before):
    with pytest.raises(dp.OptionError, match="no column in common"):
        dp.compare(before, fit(made_up(1).add_prefix("new_")))
    with pytest.raises(dp.OptionError):
        dp.compare(before, made_up(1))


@pytest.mark.parametrize("unit", [1e-30, 1, 1e30])
def test_a_column_that_dies_at_its_mean_or_starts_is_named(unit):
    table = made_up(1)
    alive, dead = fit(table.assign(d=table.d * unit)), fit(made_up(2).assign(d=0.0))
    assert dp.compare(alive, dead).changed_columns == dp.compare(dead, alive).changed_columns == ["d"]


def test_a_constant_column_changes_only_with_its_value():
    first, same, other = (
        fit(made_up(seed).assign(year=year)) for seed, year in enumerate([2026, 2026, 2027])
    )
    assert not dp.compare(first, same).changed and dp.compare(first, other).changed_columns == ["year"]


@pytest.mark.parametrize("listed", [True, False])
def test_rows_that_move_to_a_new_label_show_though_each_old_label_loses_little(listed):
    shops, random = [f"shop{number}" for number in range(12)], np.random.default_rng(0)

    def release(moved):
        shop = np.where(random.random(50_000) < moved, "online", random.choice(shops, 50_000))
        return fit(made_up(0, 50_000).assign(shop=shop), categories={"shop": shops if listed else None})

    first = release(0)
    assert dp.compare(first, release(0.25)).changed_columns == ["shop"]
    assert not dp.compare(first, release(0)).changed


def test_it_warns_where_little_could_show_or_the_units_differ(before):
    assert "swamped" in dp.compare(before, fit(made_up(1, 1500), start_from=before, epsilon=0.1)).codes
    people = fit(made_up(1).assign(id=range(20_000)), privacy_unit="id", per_unit="mean")
    assert "other_units" in dp.compare(before, people).codes


def test_the_report_and_the_plot_put_the_changed_column_first_and_keep_its_name_as_text(tmp_path):
    first, second = (made_up(seed).rename(columns={"d": "$\\d\x1b$"}) for seed in (0, 1))
    found = dp.compare(fit(first), fit(second + np.eye(5)[3]))
    figure = found.plot()
    figure.savefig(tmp_path / "change.png")
    assert figure.axes[0].get_yticklabels()[0].get_text() == "$\\d\\x1b$"
    assert "$\\d\\x1b$" in repr(found) and "\x1b" not in repr(found)


def test_merged_nights_with_constant_and_rare_columns_do_not_differ():
    def night(seed, start):
        table = made_up(seed, 5000)
        return fit(table.assign(year=2026, never=0, rare=(table.d > 3.2) * 1), start_from=start)

    start = night(0, None)
    weeks = [dp.merge([night(10 * week + day, start) for day in range(4)]) for week in (1, 2, 3)]
    assert not any(dp.compare(week, other).changed for week in weeks for other in (start, weeks[0]))
