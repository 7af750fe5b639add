"""The ledger's accounts, on a local disk."""

import json
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dppca_spark.errors import DPPCAWarning, InputError, LedgerError, OptionError
from dppca_spark.ledger import stores
from dppca_spark.ledger.accounts import Ledger
from tests.privacy.ledgers import asking, count_of, mu_of, total_for

SAMPLES = Path(__file__).parents[1] / "samples"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ledger.json"


def admitted(ledger, request):
    try:
        return ledger.charge(request) is not None
    except LedgerError:
        return False


@pytest.mark.parametrize(("total", "fitting"), [(1, 1), (2, 2), (4.999, 4), (5, 5), (12, 12)])
def test_a_total_admits_exactly_the_releases_that_it_is_worth(path, total, fitting):
    ledger = Ledger.init(path, total_for(total), 1e-6)
    assert [admitted(ledger, asking()) for _ in range(fitting + 1)] == [True] * fitting + [False]
    assert ledger.summary()["spent_epsilon"] == pytest.approx(total_for(fitting), rel=1e-6)


def test_the_remaining_epsilon_is_the_largest_release_that_fits(path):
    ledger = Ledger.init(path, 2, 1e-6)
    ledger.charge(asking())
    left, before = ledger.summary()["remaining_epsilon"], path.read_bytes()
    with pytest.raises(LedgerError, match=r"1\.673"):
        ledger.check(asking(epsilon=left * 1.00001))
    assert path.read_bytes() == before and admitted(ledger, asking(epsilon=left))


def test_a_release_with_a_larger_delta_costs_more(path):
    ledger = Ledger.init(path, 1, 1e-6)
    assert not admitted(ledger, asking(delta=1e-5)) and admitted(ledger, asking(delta=1e-7))


def test_the_chances_of_showing_a_label_come_off_the_ledgers_delta(path, tmp_path):
    whole = Ledger.init(tmp_path / "whole.json", 1)
    assert admitted(whole, asking(delta=1e-9, labels=1e-11))
    ledger = Ledger.init(path, 10)
    for _ in range(10):
        ledger.charge(asking(delta=1e-9, labels=1e-11))
    left = mu_of(10, 9e-10) ** 2 - 10 * mu_of(1, 9.9e-10) ** 2
    assert not admitted(ledger, asking(mu_squared=left * 1.0001))
    assert admitted(ledger, asking(mu_squared=left))


def test_labels_cannot_use_up_delta_however_much_epsilon_is_left(path):
    ledger = Ledger.init(path, 100)
    assert sum(admitted(ledger, asking(epsilon=0.1, labels=1e-10)) for _ in range(11)) == 2


def test_a_year_of_nights_that_each_find_labels_costs_a_row_one_night(path):
    ledger = Ledger.init(path, 1, partition_by="day")
    assert all(admitted(ledger, asking(delta=1e-9, labels=1e-11, partition=str(day))) for day in range(40))


# What each key holds, of five rows.
ROWS = {
    None: "abcde",
    "2026-02": "abc",
    "2026-2": "abc",
    "2026-02-02": "ab",
    "2026-02-02 10:30:00": "a",
    "2026-02-02 10:30:00.5": "b",
    "2026-02-20": "c",
    "2026-03-02": "d",
    "2026": "e",
}


@given(st.lists(st.sampled_from(list(ROWS)), max_size=8))
def test_a_charge_is_admitted_exactly_if_no_row_would_meet_a_third_release(tmp_path_factory, keys):
    ledger, met = Ledger.init(tmp_path_factory.mktemp("rows") / "l.json", 1.5, 1e-6, partition_by="at"), ""
    for key in keys:
        fits = all(met.count(row) < 2 for row in ROWS[key])
        assert admitted(ledger, asking(partition=key)) == fits
        met += ROWS[key] * fits


@pytest.mark.parametrize(
    ("terms", "unit", "months"),
    [
        ({"privacy_unit": "patient"}, "patient", 2),
        ({}, "patient", 2),
        ({"privacy_unit": "patient", "unit_spans_partitions": False}, "patient", 4),
        ({}, None, 4),
    ],
)
def test_a_person_bears_no_more_than_the_total_unless_declared_to_lie_in_one_partition(
    path, terms, unit, months
):
    ledger = Ledger.init(path, 1.5, 1e-6, partition_by="month", **terms)
    requests = [asking(partition=f"2026-0{month}", privacy_unit=unit) for month in range(1, 5)]
    assert ledger.charge(requests[0]).standing["unit_spans_partitions"] == (months == 2)
    assert 1 + sum(admitted(ledger, request) for request in requests[1:]) == months


def test_the_summary_tells_what_each_kind_of_person_has_spent(path):
    ledger = Ledger.init(path, 9, 1e-6, "id", partition_by="day", unit_spans_partitions=False)
    for key in (None, "a", "b", "b"):
        ledger.charge(asking(partition=key, privacy_unit="id"))
    found = ledger.summary()
    worth = {
        "whole_table_epsilon": 1,
        "spent_epsilon": 3,
        "epsilon_every_partition": 4,
        "epsilon_part_of_an_id": 6,
    }
    assert {key: found[key] for key in worth} == pytest.approx({key: total_for(worth[key]) for key in worth})
    assert found["most_expensive_partition"] == {"value": "b", "epsilon": pytest.approx(total_for(2))}


def test_the_summary_counts_a_month_against_a_day_in_it(path):
    ledger = Ledger.init(path, 9, 1e-6, "id", partition_by="day", unit_spans_partitions=False)
    for key in ("2026-02", "2026-02-02", "2026-03"):
        ledger.charge(asking(partition=key, privacy_unit="id"))
    found = ledger.summary()
    assert found["most_expensive_partition"]["epsilon"] == pytest.approx(total_for(2))
    assert found["epsilon_part_of_an_id"] == pytest.approx(total_for(4 + 1))


@pytest.mark.parametrize(
    "change",
    [{"privacy_unit": "other"}, {"privacy_unit": None}, {"neighbors": "replace"}, {"partition": "a"}],
)
def test_every_release_keeps_to_the_terms(path, change):
    ledger = Ledger.init(path, 9, 1e-6)
    ledger.charge(asking(privacy_unit="id"))
    with pytest.raises(LedgerError, match=next(iter(change))):
        ledger.charge(asking(**{"privacy_unit": "id"} | change))


@pytest.mark.parametrize(
    "terms",
    [
        {"epsilon": 0},
        {"epsilon": "1"},
        {"delta": 0},
        {"neighbors": "both"},
        {"privacy_unit": ""},
        {"partition_by": 3},
        {"partition_by": "day", "neighbors": "replace"},
        {"unit_spans_partitions": True, "partition_by": "day"},
    ],
)
def test_terms_that_make_no_sense_start_no_ledger(path, terms):
    with pytest.raises(OptionError, match=next(iter(terms))):
        Ledger.init(path, **{"epsilon": 1} | terms)
    assert not path.exists()


def test_init_never_replaces_a_ledger_and_exist_ok_takes_only_one_that_agrees(path):
    shutil.copy(SAMPLES / "ledger-v2.json", path)
    with pytest.raises(InputError, match="exist_ok"):
        Ledger.init(path, 2, partition_by="day")
    for change in (
        {"epsilon": 3},
        {"delta": 1e-9},
        {"unit_spans_partitions": True},
        {"partition_by": "week"},
    ):
        with pytest.raises(LedgerError, match=next(iter(change))):
            given = {"epsilon": 2, "partition_by": "day", "privacy_unit": "customer"} | change
            Ledger.init(path, **given, exist_ok=True)
    assert not Ledger.init(path, 2, partition_by="day", exist_ok=True).summary()["unit_spans_partitions"]
    assert path.read_bytes() == (SAMPLES / "ledger-v2.json").read_bytes()


def test_a_ledger_that_was_deleted_or_set_back_does_not_start_again_beside_its_releases(path):
    ledger, empty = Ledger.init(path, 1, 1e-6), path.read_bytes()
    ledger.store(ledger.charge(asking()), b"release")
    path.unlink()
    with pytest.raises(LedgerError, match="Restore"):
        Ledger.init(path, 1, 1e-6, exist_ok=True)
    assert not path.exists()
    path.write_bytes(empty)
    with pytest.raises(LedgerError, match="Restore"):
        ledger.check(asking())


@pytest.mark.parametrize("name", ["week-1", "../../x", "a/b\\c", "\x1b[2J\n", "é" * 5000])
def test_any_release_id_finds_its_first_release_again_and_stays_text(path, name):
    ledger = Ledger.init(path, 1, 1e-6)
    charge = ledger.charge(asking(name))
    assert [ledger.store(charge, b"first"), ledger.store(charge, b"second")] == [b"first"] * 2
    assert ledger.stored(asking(name)) == ledger.charge(asking(name)).release == b"first"
    assert len(list(path.parent.rglob("*"))) == 3 and ledger.describe().replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("change", "way"),
    [
        ({"epsilon": 0.5}, "epsilon=1.0"),
        ({"options": {"k": 3}}, "k=2"),
        ({"options": {"k": 2, "title": "x"}}, "title=None"),
        ({"input": "b.csv"}, "a.csv"),
        ({"partition": "2"}, 'partition="1"'),
    ],
)
def test_a_release_id_with_other_options_or_another_input_is_refused_with_the_way_back(path, change, way):
    ledger, first = (
        Ledger.init(path, 9, partition_by="day"),
        {"options": {"k": 2}, "input": "a.csv", "partition": "1"},
    )
    ledger.store(ledger.charge(asking("x", **first)), b"release")
    for call in (ledger.stored, ledger.check, ledger.charge):
        with pytest.raises(LedgerError, match=way):
            call(asking("x", **first | change))


def test_a_charge_with_no_result_stays_spent_and_its_rerun_pays_again(path):
    ledger = Ledger.init(path, 1.5, 1e-6)
    ledger.charge(asking("x"))
    with pytest.warns(DPPCAWarning):
        ledger.charge(asking("x"))
    assert not admitted(ledger, asking("x"))


def test_paid_answers_are_handed_to_a_rerun_and_never_refunded(path):
    ledger = Ledger.init(path, 1, 1e-6)
    first = ledger.charge(asking("x"))
    ledger.keep_paid(first, b"answers")
    before = path.read_bytes()
    ledger.check(asking("x"))
    again = ledger.charge(asking("x"))
    ledger.not_ready(again, count_of(asking()))
    assert (again.paid, again.standing, path.read_bytes()) == (b"answers", first.standing, before)
    ledger.store(again, b"release")
    assert os.listdir(f"{path}.releases") == [first.standing["file"]]


@pytest.mark.parametrize("name", ["night", None])
def test_attempts_pay_for_their_counts_and_the_release_for_the_rest(path, name):
    ledger, request = Ledger.init(path, 1, 1e-6, partition_by="day"), asking(name, partition="1")
    for _ in range(14):
        ledger.not_ready(ledger.charge(request), count_of(request, 0.05))
    last = ledger.charge(asking(name, partition="1", options={"estimator": "kendall"}))
    assert len(last.counts) == 14 and last.entry.mu_squared == pytest.approx(0.3 * request.mu_squared)
    assert ledger.summary()["spent_epsilon"] == pytest.approx(1) and not admitted(ledger, last_bit("1"))


def last_bit(partition):
    return asking(epsilon=0.01, partition=partition)


def test_a_remainder_is_held_for_its_own_id_in_its_own_partition_and_claimed_once(path):
    ledger, request = Ledger.init(path, 1, 1e-6, partition_by="day"), asking("night", partition="1")
    charge = ledger.charge(request)
    for _ in range(2):
        ledger.not_ready(charge, count_of(request))
    assert ledger.summary()["not_ready"] == ["night"]
    assert [admitted(ledger, last_bit(key)) for key in ("1", None, "2")] == [False, False, True]
    assert [admitted(ledger, request) for _ in range(2)] == [True, False]


def test_a_remainder_that_is_too_small_is_free_for_a_smaller_release(path):
    ledger, request = Ledger.init(path, 1, 1e-6), asking("night")
    ledger.not_ready(ledger.charge(request), count_of(request, 0.8))
    assert not admitted(ledger, request) and admitted(ledger, asking("night", epsilon=0.4))


def test_a_run_that_was_overtaken_by_its_retry_leaves_no_remainder_to_claim(path):
    ledger, request = Ledger.init(path, total_for(2), 1e-6), asking("night")
    slow, _ = ledger.charge(request), ledger.charge(request)
    ledger.not_ready(slow, count_of(request))
    assert not admitted(ledger, request)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("version", "spent"), [(1, 2), (2, 2), (3, 1.02), (4, 1.01)])
def test_every_format_opens_and_keeps_its_terms_and_spending_when_charged(path, version, spent, encoding):
    path.write_text((SAMPLES / f"ledger-v{version}.json").read_text("utf-8"), encoding)
    ledger, before = Ledger(path), Ledger(path).summary()
    assert before["spent_epsilon"] == pytest.approx(total_for(spent), rel=1e-3)
    assert (before["neighbors"] == "replace", before["unit_spans_partitions"]) == (version == 1, version > 2)
    ledger.charge(asking(epsilon=0.1, privacy_unit=before["privacy_unit"], neighbors=before["neighbors"]))
    after, same = ledger.summary(), ("neighbors", "unit_spans_partitions", "not_ready", "total_epsilon")
    assert after["releases"][:-1] == before["releases"] and all(after[key] == before[key] for key in same)
    assert json.loads(path.read_text())["format_version"] == 4


@pytest.mark.parametrize("key", ["2026-02-02", "2026-02", "2026-02-02 08:00:00"])
def test_an_old_charge_on_a_midnight_counts_against_all_that_can_share_its_day(path, key):
    text = (SAMPLES / "ledger-v2.json").read_text().replace('"2026-02-02"', '"2026-02-02T01:00+01:00"')
    path.write_text(text)
    assert not admitted(Ledger(path), asking(epsilon=1.5, privacy_unit="customer", partition=key))
    assert admitted(Ledger(path), asking(epsilon=1.5, privacy_unit="customer", partition="2026-02-03"))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"releases": [', '"releases": [], "releases": ['),
        ('"releases"', '"secret"'),
        ('"mu_squared": 0.05', '"mu_squared": -0.05'),
        ('"epsilon": 1.0', '"epsilon": NaN'),
        ('"remainder": 0.05', '"remainder": 1e99, "x": 0.05'),
        ('"file": "', '"file": "../secret'),
        ('"add-remove"', '"replace"'),
        ('"delta": 1e-06,\n  "privacy', '"delta": "secret",\n  "privacy'),
        ('"format_version": 3', '"format_version": 5'),
        ('"k": 2', '"k": ' + "[" * 5000 + "]" * 5000),
        ("]\n}", ""),
        ("{", "name,secret\n"),
    ],
    ids=range(12),
)
def test_a_damaged_ledger_is_never_taken_for_an_empty_one(path, old, new):
    path.write_text((SAMPLES / "ledger-v3.json").read_text().replace(old, new))
    for call in (Ledger(path).summary, lambda: Ledger.init(path, 1.82, exist_ok=True)):
        with pytest.raises(InputError) as refusal:
            call()
        assert "secret" not in str(refusal.value)
    assert str(path) in repr(Ledger(path))


def test_a_wrong_path_a_pipe_and_a_huge_file_are_refused_unread(path, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(tmp_path / "huge", "wb") as file:
        file.truncate(1 << 33)
    for wrong in (path, tmp_path, tmp_path / "pipe", tmp_path / "huge", "hdfs:///ledger.json", "dbfs:/a", ""):
        with pytest.raises(InputError):
            Ledger(wrong).check(asking())
    assert sorted(os.listdir(tmp_path)) == ["huge", "pipe"]


def test_a_link_shares_the_ledger_and_a_teams_access_survives_a_strict_umask(path, tmp_path):
    Ledger.init(path, 1, 1e-6)
    path.chmod(0o660)
    (tmp_path / "link").symlink_to(path)
    linked, before = Ledger(tmp_path / "link"), os.umask(0o077)
    try:
        linked.store(linked.charge(asking("x")), b"release")
    finally:
        os.umask(before)
    assert Ledger(path).stored(asking("x")) == b"release"
    assert {one.stat().st_mode & 0o060 for one in tmp_path.rglob("*")} == {0o060}


@pytest.mark.parametrize(
    ("mount", "databricks", "refused"),
    [
        ("nfs4 rw", False, False),
        ("nfs rw,nolock", False, True),
        ("fuse.s3fs rw", False, True),
        ("cifs rw", False, True),
        ("ext4 rw", True, True),
    ],
)
def test_a_mount_whose_locks_stay_on_one_machine_is_refused(
    tmp_path, monkeypatch, mount, databricks, refused
):
    (tmp_path / "mounts").write_text(f"a / ext4 rw 0 0\nb {tmp_path}/a\\040b {mount} 0 0\n")
    (tmp_path / "a b").mkdir()
    monkeypatch.setattr(stores, "MOUNTS", tmp_path / "mounts")
    if databricks:
        monkeypatch.setenv("DATABRICKS_RUNTIME_VERSION", "16.4")
    if refused:
        with pytest.raises(InputError, match="table:"):
            Ledger.init(tmp_path / "a b" / "ledger.json", 1)
    else:
        assert Ledger.init(tmp_path / "a b" / "ledger.json", 1).summary()["delta"] == 1e-9
