"""Real fits under a ledger."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import dppca_spark as dp
from dppca_spark import run
from dppca_spark.errors import InputError, LedgerError, NotReady
from tests.privacy.ledgers import mu_of
from tests.support import spiked

SAMPLES = Path(__file__).parents[1] / "samples"


@pytest.fixture(scope="module")
def table():
    rows = pd.DataFrame(spiked(20_000, 3), columns=list("abc"))
    return rows.assign(day=pd.date_range("2026-02-01", "2026-02-02 23:59", periods=len(rows)).floor("s"))


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_rerun_gives_the_same_release_for_free_and_another_input_is_refused(table):
    dp.Ledger.init("l.json", 1)
    table.to_parquet("one.parquet")
    table.to_parquet("two.parquet")
    first = dp.fit("one.parquet", epsilon=1, ledger="l.json", release_id="x")
    before = Path("l.json").read_bytes()
    Path("one.parquet").unlink()
    assert dp.fit("./one.parquet", epsilon=1, ledger="l.json", release_id="x").to_json() == first.to_json()
    with pytest.raises(LedgerError, match=r"one\.parquet"):
        dp.fit("two.parquet", epsilon=1, ledger="l.json", release_id="x")
    assert Path("l.json").read_bytes() == before
    assert json.loads(before)["releases"][0]["time"] == first.provenance["time"]


def test_a_saved_release_replaces_neither_the_ledger_nor_a_paid_release(table):
    dp.Ledger.init("l.json", 1)
    release = dp.fit(table, epsilon=1, ledger="l.json")
    for target in ("l.json", *Path("l.json.releases").iterdir()):
        with pytest.raises(InputError):
            release.with_k(1).save(target, overwrite=True)


def test_a_fit_that_is_refused_spends_nothing(table):
    ledger = dp.Ledger.init("l.json", 1)
    for options in ({"columns": ["absent"]}, {"partition": "a"}, {"epsilon": 1.01}):
        with pytest.raises(dp.DPPCAError):
            dp.fit(table, **{"epsilon": 1, "ledger": "l.json"} | options)
    assert ledger.summary()["releases"] == []


FIRST_DAY = {"privacy_unit": "person", "partition": "2026-02-01"}
OLD_RUNS = {
    1: ({}, {"estimator": "kendall", "on_invalid": "error"}),
    2: (
        FIRST_DAY | {"estimator": "classical", "columns": ["a", "b"], "k": 1, "standardize": True},
        {"on_invalid": "error", "per_unit": "mean"},
    ),
    3: (
        FIRST_DAY
        | {"estimator": "classical", "per_unit": "rows", "scale": {"a": 3, "b": 2, "c": 1}}
        | {"histogram": True, "bins": 4},
        {"on_invalid": "error"},
    ),
}


@pytest.mark.parametrize("version", OLD_RUNS)
def test_an_earlier_versions_run_is_told_the_options_that_keep_its_rerun_free(version):
    """These ledgers were written by real fits of the last version that wrote their format."""
    name, (options, to_add) = f"ledger-fitted-v{version}.json", OLD_RUNS[version]
    shutil.copy(SAMPLES / name, name)
    shutil.copytree(SAMPLES / f"{name}.releases", f"{name}.releases")
    options = options | {"epsilon": 1, "delta": 1e-6, "ledger": name, "release_id": "first"}
    with pytest.raises(LedgerError) as refusal:
        dp.fit("absent.csv", **options)
    assert all(f'{key}="{value}"' in str(refusal.value) for key, value in to_add.items())
    (stored,) = Path(f"{name}.releases").iterdir()
    again = dp.fit("absent.csv", **options, **to_add)
    assert again.directions.tolist() == json.loads(stored.read_text())["directions"]
    assert Path(name).read_bytes() == (SAMPLES / name).read_bytes()


@pytest.mark.parametrize(("name", "retry"), [("night", {}), (None, {}), ("night", {"estimator": "kendall"})])
def test_a_night_that_comes_late_is_released_within_its_one_budget(table, name, retry):
    ledger = dp.Ledger.init("l.json", 1, partition_by="day")
    night = {"epsilon": 1, "ledger": "l.json", "partition": "2026-02-02", "release_id": name}
    for _ in range(24 if name and not retry else 2):
        with pytest.raises(NotReady):
            dp.fit(table[:10_000], **night)
    release = dp.fit(table, **night, **retry)
    assert abs(release.n - 10_000) < 500 and ledger.summary()["spent_epsilon"] == pytest.approx(1, rel=1e-3)
    spent = sum((step["sensitivity"] / step["sigma"]) ** 2 for step in release.privacy["steps"])
    assert spent == pytest.approx(mu_of(1, 1e-9) ** 2, rel=1e-3)
    with pytest.raises(LedgerError):
        dp.fit(table, epsilon=0.1, ledger="l.json", partition="2026-2")


def test_a_table_that_is_too_small_keeps_its_budget_for_fewer_columns():
    dp.Ledger.init("l.json", 1)
    rows, options = spiked(1500, 200), {"epsilon": 1, "ledger": "l.json", "release_id": "x"}
    with pytest.raises(NotReady):
        dp.fit(rows, **options)
    assert dp.fit(rows[:, :3], **options).privacy["epsilon"] == 1


def test_a_run_that_fails_after_its_noise_is_finished_for_free_from_the_same_noise(table, monkeypatch):
    ledger, options = dp.Ledger.init("l.json", 1), {"epsilon": 1, "ledger": "l.json", "release_id": "x"}
    lost = []

    def out_of_memory(found, *_):
        lost.append(found)
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(dp.RunError):
        patch.setattr(run, "write_up", out_of_memory)
        dp.fit(table, **options)
    assert (dp.fit(table, **options).matrix == lost[0].matrix).all()
    assert [one["stored"] for one in ledger.summary()["releases"]] == [True]


def test_a_ledger_admits_one_fit_of_its_whole_total_that_finds_labels(table):
    ledger = dp.Ledger.init("l.json", 1)
    release = dp.fit(table.assign(kind=["x", "y"] * 10_000), epsilon=1, ledger="l.json", categories=["kind"])
    (charge,) = ledger.summary()["releases"]
    assert release.categories == {"kind": ["x", "y"]} and charge["threshold_delta"] == pytest.approx(1e-11)
    assert ledger.summary()["remaining_epsilon"] < 1e-3


@pytest.mark.parametrize("labels", [{}, {"categories": ["kind"]}])
def test_the_planned_months_fit_and_one_more_is_refused(table, labels):
    rows = table[list("abc")].assign(month=[1, 2, 3, 4] * 5000, patient=range(20_000), kind="x")
    dp.Ledger.init("l.json", 2, partition_by="month")
    epsilon = dp.plan(rows=5000, width=3, epsilon=2, releases=3, **labels).epsilon
    options = {"epsilon": epsilon, "ledger": "l.json", "privacy_unit": "patient", **labels}
    months = [dp.fit(rows, partition=month, **options) for month in (1, 2, 3)]
    assert dp.merge(months).privacy["epsilon_with_earlier"] == pytest.approx(2, rel=0.01)
    with pytest.raises(LedgerError):
        dp.fit(rows, partition=4, **options)
