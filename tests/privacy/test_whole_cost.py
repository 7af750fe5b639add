"""A release states the cost of all that is behind it, however long that chain is."""

import json
import re
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import brentq
from scipy.stats import norm

import dppca_spark as dp
from tests.support import spiked

SAMPLES = Path(__file__).parents[1] / "samples"
BUDGET = {"epsilon": 1.0, "delta": 1e-6}
ROWS = spiked(3000, 3)
VISITS = (
    pd.DataFrame(spiked(12_000, 3)).add_prefix("x").assign(month=[1, 2, 3] * 4000, id=np.arange(12_000) // 3)
)


def gaussian_delta(mu, epsilon):
    return norm.cdf(mu / 2 - epsilon / mu) - np.exp(epsilon + norm.logcdf(-mu / 2 - epsilon / mu))


def mu_of(epsilon):
    return brentq(lambda mu: gaussian_delta(mu, epsilon) - 1e-6, 0.01, 10)


def together(*epsilons):
    mu = np.hypot.reduce([mu_of(epsilon) for epsilon in epsilons])
    return pytest.approx(brentq(lambda epsilon: gaussian_delta(mu, epsilon) - 1e-6, 0, 200), rel=1e-6)


def whole(release):
    return release.privacy["epsilon_with_earlier"]


def printed(release):
    """The epsilons that its summary states."""
    return [float(figure) for figure in re.findall(r"epsilon (\d+(?:\.\d+)?)", str(release))]


def sample(name):
    return dp.Release.load(SAMPLES / f"{name}.json")


def copy_of(release, name, partition=None):
    """As if the same fit had been made again, on this partition."""
    content = release.to_dict()
    content["provenance"] |= {
        "id": str(name),
        "partition": partition and {"column": "day", "value": str(partition)},
    }
    return dp.Release.from_dict(content)


@pytest.fixture(scope="module")
def night():
    return dp.fit(ROWS, **BUDGET)


@pytest.mark.parametrize("role", ["start_from", "align_to"])
def test_the_stated_cost_covers_the_earlier_release(role):
    release = dp.fit(ROWS, **{role: dp.fit(ROWS, epsilon=8, delta=1e-6)}, **BUDGET)
    assert release.privacy["epsilon"] == 1 and whole(release) == together(8, 1)
    assert release.privacy["rho_with_earlier"] == pytest.approx((mu_of(8) ** 2 + mu_of(1) ** 2) / 2)
    assert 0 <= printed(release)[0] - whole(release) < 0.01


def test_a_merge_of_merges_passes_on_the_cost_of_its_parts_each_once(night):
    month = dp.merge([night, dp.fit(ROWS, start_from=night, **BUDGET)])
    for merged in (month, dp.merge([month]), dp.merge([dp.merge([month])])):
        assert merged.privacy["epsilon"] == together(1, 1)
        assert whole(dp.fit(ROWS, start_from=merged, align_to=night, **BUDGET)) == together(1, 1, 1)


def test_no_graph_of_fits_and_merges_misstates_its_cost(tmp_path):
    ledger = dp.Ledger.init(tmp_path / "b.json", 99, 1e-6, partition_by="day").path
    table = pd.DataFrame(spiked(8000, 2)).add_prefix("x").assign(day=np.arange(8000) % 4 + 1)
    random, releases, behind, days = np.random.default_rng(0), [], [], {}
    for number in range(30):
        places = list({number - back for back in random.integers(1, 6, 2) if back <= number})
        merging = bool(places) and random.random() < 0.4
        if merging:
            try:
                release = dp.merge([releases[place] for place in places])
            except dp.OptionError:  # The two share a part.
                places = places[:1]
                release = dp.merge([releases[places[0]]])
        else:
            days[number] = int(random.integers(5)) or None
            used = dict(zip(("start_from", "align_to"), (releases[place] for place in places), strict=False))
            release = dp.fit(table, ledger=ledger, partition=days[number], **used, **BUDGET)
        releases.append(release)
        behind.append(set().union(() if merging else [number], *(behind[place] for place in places)))
        read = [days[fit] for fit in behind[-1]]
        assert whole(release) == together(*[1] * (read.count(None) + max(map(read.count, range(1, 5)))))


def test_a_year_of_nights_costs_one_night_and_a_month_adds_to_its_days(night):
    days = [copy_of(night, day, date(2026, 1, 1) + timedelta(day)) for day in range(365)]
    year = dp.merge(days)
    assert (year.privacy["epsilon"], year.privacy["parts"]) == (1, 365) and "overlap" not in year.codes
    assert whole(dp.merge([year, copy_of(night, "month", "2026-2")])) == together(1, 1)
    assert whole(dp.merge([year, copy_of(night, "month", "2027-02")])) == 1


def test_after_a_whole_table_start_each_figure_is_for_the_person_that_it_names(tmp_path):
    terms = {"privacy_unit": "id", "partition_by": "month", "unit_spans_partitions": False}
    options = {
        "ledger": dp.Ledger.init(tmp_path / "b.json", 5, 1e-6, **terms).path,
        "privacy_unit": "id",
        **BUDGET,
    }
    first = dp.fit(VISITS, **options)
    months = [dp.fit(VISITS, partition=month, start_from=first, **options) for month in (1, 2, 3)]
    for release, count in ((months[0], 1), (dp.merge(months), 3)):
        assert whole(release) == together(1, 1)
        assert release.privacy["epsilon_every_partition"] == together(1, *[1] * count)
        # Without one month's rows the whole table has another person in this one's place, which doubles its mu.
        assert release.privacy["epsilon_part_of_an_id"] == together(1, 1, 1, 1, 1)
        assert any(0 <= one - release.privacy["epsilon_part_of_an_id"] < 0.01 for one in printed(release))


def test_by_default_a_persons_cost_is_for_all_partitions_together(tmp_path):
    ledger = dp.Ledger.init(tmp_path / "b.json", 5, 1e-6, privacy_unit="id", partition_by="month")
    options = {"ledger": ledger.path, "privacy_unit": "id", **BUDGET}
    first = dp.fit(VISITS, partition=1, **options)
    second, third = (dp.fit(VISITS, partition=month, align_to=first, **options) for month in (2, 3))
    year = dp.merge([dp.merge([first, second]), third])
    assert whole(second) == together(1, 1)
    assert year.privacy["epsilon"] == whole(year) == together(1, 1, 1) == ledger.summary()["spent_epsilon"]


def test_parts_that_are_declared_disjoint_cost_the_dearest_one(night):
    dear, other, third = dp.fit(ROWS, epsilon=1.5, delta=1e-6), copy_of(night, "b"), copy_of(night, "c")
    sites = dp.Release.from_json(dp.merge([night, dear], disjoint=True).to_json())
    assert sites.privacy["epsilon"] == 1.5 and sites.privacy["disjoint"] and "declared" in str(sites)
    assert "disjoint" not in dp.merge([night, dear]).privacy
    assert whole(dp.merge([sites, other])) == together(1.5, 1)
    assert whole(dp.merge([sites, other], disjoint=True)) == 1.5
    assert whole(dp.merge([dp.merge([night, other, third]), dear], disjoint=True)) == together(1, 1, 1)
    later = dp.fit(ROWS, start_from=sites, **BUDGET)
    assert whole(later) == together(1.5, 1) and later.privacy["disjoint"]


def test_a_start_that_disjoint_parts_share_is_paid_on_top(night):
    sites = [dp.fit(ROWS, start_from=night, **BUDGET) for _ in range(2)]
    assert whole(dp.merge(sites, disjoint=True)) == together(1, 1)
    assert whole(dp.merge([night, sites[0]], disjoint=True)) == 1


@pytest.mark.parametrize("count", [2, 120])
def test_the_chances_of_showing_one_persons_label_add_up_within_the_stated_delta(count):
    table = pd.DataFrame(ROWS).add_prefix("x").assign(site=["a", "b"] * 1500)
    part = dp.fit(table, categories=["site"], epsilon=1)
    privacy = dp.merge([copy_of(part, number) for number in range(count)]).privacy
    assert privacy["threshold_delta"] == pytest.approx(count * 1e-11, rel=1e-9, abs=0)
    assert privacy["mu"] == pytest.approx(count**0.5 * part.privacy["mu"])
    assert gaussian_delta(privacy["mu"], privacy["epsilon"]) + count * 1e-11 <= privacy["delta"] * (1 + 1e-6)
    assert (privacy["delta"] == 1e-9) == (count == 2)


@pytest.mark.parametrize("other", [{"privacy_unit": "id"}, {"neighbors": "replace"}])
def test_an_ancestor_that_protects_something_else_limits_the_promise_of_all_after_it(other):
    options = {"columns": ["x0", "x1", "x2"], **BUDGET}
    first = dp.fit(VISITS, **options)
    child = dp.fit(VISITS, align_to=first, **options, **other)
    for release in (
        child,
        child.with_k(1),
        dp.fit(VISITS, align_to=child, **options, **other),
        dp.merge([child]),
    ):
        assert "public_only" in release.codes
    assert "public_only" not in dp.fit(VISITS, align_to=first, **options).codes


def test_a_ledgers_total_is_said_to_lack_an_ancestor_that_was_not_charged_to_it(tmp_path, night):
    options = {"ledger": dp.Ledger.init(tmp_path / "b.json", 9, 1e-6).path, **BUDGET}
    child = dp.fit(ROWS, start_from=night, **options)
    assert "public_only" in child.codes and "public_only" in dp.fit(ROWS, start_from=child, **options).codes
    merged = dp.merge([child])
    assert "public_only" in merged.codes and "public_only" in dp.fit(ROWS, start_from=merged, **options).codes
    assert "public_only" not in dp.fit(ROWS, start_from=dp.fit(ROWS, **options), **options).codes


@pytest.mark.parametrize("budget", [{"epsilon": 30}, {"epsilon": 1, "delta": 0.001}])
def test_a_budget_that_promises_little_is_a_warning(budget):
    assert "weak_budget" in dp.fit(ROWS, **budget).codes


def test_an_old_release_gets_the_whole_cost_that_it_did_not_state():
    assert whole(sample("release-v2")) == together(2, 2)
    assert (
        "public_only" in dp.merge([sample("release-v1").with_k(1)]).codes
    )  # Its `align_to` was not recorded.


@pytest.mark.parametrize(("spans", "week", "weeks_met"), [(True, 23, 23), (False, 23, 1), (False, 7, 2)])
def test_the_folded_ancestors_of_format_3_still_count(spans, week, weeks_met):
    """The sample is week 22, and lists weeks 1 to 21, of which 2 to 12 are one entry."""
    text = (SAMPLES / "release-v3.json").read_text()
    old = dp.Release.from_json(
        text.replace('"unit_spans_partitions": true', f'"unit_spans_partitions": {json.dumps(spans)}')
    )
    content = old.to_dict()
    content["provenance"] |= {"id": "new", "earlier": [], "partition": {"column": "week", "value": str(week)}}
    assert whole(dp.merge([old, dp.Release.from_dict(content)])) == together(*[1] * weeks_met)


def test_an_old_void_mark_passes_to_all_that_is_made_from_the_release():
    void = sample("old-void")
    other = dp.fit(pd.DataFrame(spiked(90_000, 3), columns=void.columns), **BUDGET)
    for release in (void, void.with_k(1), void.with_standardize(), dp.merge([other, void])):
        release = dp.Release.from_json(release.to_json())
        assert "upstream_step" in release.codes and "NOT PRIVATE" in str(release)


def test_a_month_counts_four_times_for_one_of_its_days_rows_of_a_person(tmp_path):
    terms = {"privacy_unit": "id", "partition_by": "day", "unit_spans_partitions": False}
    options = {"ledger": dp.Ledger.init(tmp_path / "b.json", 5, 1e-6, **terms).path, "privacy_unit": "id"}
    visits = VISITS.assign(day=pd.to_datetime("2026-02-0" + VISITS.month.astype(str))).drop(columns="month")
    month = dp.fit(visits, partition="2026-02", **options, **BUDGET)
    day = dp.fit(visits, partition="2026-02-01", start_from=month, **options, **BUDGET)
    assert whole(day) == together(1, 1) and day.privacy["epsilon_part_of_an_id"] == together(1, 1, 1, 1, 1)


def test_fits_of_the_same_rows_of_one_ledger_cannot_be_declared_disjoint(tmp_path):
    VISITS.to_parquet(tmp_path / "visits.parquet")
    options = {"ledger": dp.Ledger.init(tmp_path / "b.json", 9, 1e-6).path, "columns": ["x0", "x1"], **BUDGET}
    same = [dp.fit(tmp_path / "visits.parquet", **options) for _ in range(2)]
    for parts in (same, [dp.merge(same[:1]), same[1]]):
        with pytest.raises(dp.OptionError, match="disjoint"):
            dp.merge(parts, disjoint=True)
    VISITS.to_parquet(tmp_path / "others.parquet")
    sites = dp.merge([same[0], dp.fit(tmp_path / "others.parquet", **options)], disjoint=True)
    assert whole(sites) == 1 and whole(dp.merge([sites, same[1]])) == together(1, 1)
