"""Races, crashes and outages, on a disk and on object stores whose servers run on loopback."""

import contextlib
import itertools
import multiprocessing
import os
import secrets
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from dppca_spark import files
from dppca_spark.errors import DPPCAWarning, InputError, LedgerError
from dppca_spark.ledger import accounts
from dppca_spark.ledger.accounts import Ledger
from tests.privacy import object_stores
from tests.privacy.ledgers import asking, count_of, total_for

CLOUDS = [pytest.param(name, marks=pytest.mark.slow) for name in ("s3", "az")]


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    yield from object_stores.seaweed(tmp_path_factory)


@pytest.fixture(scope="module")
def az(tmp_path_factory):
    yield from object_stores.azurite(tmp_path_factory.mktemp("azurite"))


@pytest.fixture(params=["disk", *CLOUDS])
def folder(request, tmp_path):
    if request.param == "disk":
        return str(tmp_path)
    request.getfixturevalue(request.param)
    return f"{request.param}://bucket/{secrets.token_hex(4)} é"


@pytest.fixture
def place(folder):
    return f"{folder}/ledger.json"


def copied(place, tmp_path, epsilon):
    """A new ledger without the race of `init`, which takes SeaweedFS seconds."""
    Ledger.init(tmp_path / "blank", epsilon, 1e-6)
    files.write_whole(place, (tmp_path / "blank").read_bytes(), overwrite=False)
    return Ledger(place)


def race(work, calls):
    """What the calls give when they run at once, without those that the ledger refuses."""

    def attempt(call):
        with contextlib.suppress(LedgerError):
            return work(call)

    with ThreadPoolExecutor(len(calls)) as pool:
        return [result for result in pool.map(attempt, calls) if result]


def test_eight_runs_race_for_three_releases_and_three_win(place):
    Ledger.init(place, total_for(3), 1e-6)
    won = race(lambda request: Ledger(place).charge(request).entry.id, [asking()] * 8)
    assert len(won) == 3 and sorted(won) == sorted(one["id"] for one in Ledger(place).summary()["releases"])


def test_runs_that_start_one_ledger_at_once_all_get_the_same(tmp_path):
    ids = race(lambda _: Ledger.init(tmp_path / "l.json", 1, exist_ok=True).terms().id, range(6))
    assert ids == [ids[0]] * 6


def test_runs_with_one_release_id_all_hand_out_the_same_bytes(place, tmp_path):
    copied(place, tmp_path, 10)

    def run(number):
        charge = Ledger(place).charge(asking("x"))
        return charge.release or Ledger(place).store(charge, bytes([number]))

    results = race(run, range(5))
    assert len(results) == 5 and set(results) == {Ledger(place).stored(asking("x"))}


def test_of_runs_that_race_for_one_remainder_only_one_may_draw_noise(place, tmp_path):
    ledger, request = copied(place, tmp_path, 1), asking("x")
    ledger.not_ready(ledger.charge(request), count_of(request))
    assert len(race(lambda _: Ledger(place).charge(request), range(6))) == 1


def test_no_output_replaces_a_ledger_or_its_releases_and_other_files_are_written(folder, place, tmp_path):
    ledger = copied(place, tmp_path, 1)
    charge = ledger.charge(asking("x"))
    ledger.store(charge, b"release")
    for target in (place, f"{place}.releases/{charge.standing['file']}"):
        with pytest.raises(InputError, match="ledger"):
            files.write_whole(target, b"other", overwrite=True)
    files.check_writable(f"{folder}/out.json", overwrite=False)
    files.write_whole(f"{folder}/out.json", b"new", overwrite=False)
    with pytest.raises(InputError, match="overwrite"):
        files.write_whole(f"{folder}/out.json", b"newer", overwrite=False)
    assert files.read_bytes(f"{folder}/out.json") == b"new" and ledger.stored(asking("x")) == b"release"
    assert [name for name in files.names_in(folder) if name.endswith(("json", "tmp"))] == [
        "ledger.json",
        "out.json",
    ]


def killed_at(step, place):
    """A run whose process dies at that write to the disk. Its exit status is 1 before the charge, else 2."""
    calls, status, sync = itertools.count(), [1], os.fsync
    os.fsync = lambda handle: os._exit(status[0]) if next(calls) == step else sync(handle)
    ledger = Ledger(place)
    charge = ledger.charge(asking("x"))
    status[0] = 2
    ledger.keep_paid(charge, b"answers")
    ledger.store(charge, b"release")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_kill_at_any_write_leaves_a_ledger_that_opens_and_never_understates(tmp_path):
    for step in itertools.count():
        ledger = Ledger.init(tmp_path / f"{step}.json", 1.5, 1e-6)
        run = multiprocessing.get_context("fork").Process(target=killed_at, args=(step, ledger.path))
        run.start()
        run.join()
        assert run.exitcode == 1 or len(ledger.summary()["releases"]) == 1
        again = ledger.charge(asking("x"))
        assert again.paid in (None, b"answers") and again.release in (None, b"release")
        if run.exitcode == 0:
            break
    assert step > 5 and again.release


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["refuse", "lose"])
def test_a_503_at_any_request_loses_no_release_and_charges_once(az, fault):
    with object_stores.flaky("AZURE_STORAGE_ENDPOINT") as faults:
        ledger = Ledger.init(f"az://bucket/{secrets.token_hex(4)}.json", 10, 1e-6)
        for step in range(3):
            faults[:] = [None] * step + [fault] * 5  # More than the client repeats by itself.
            assert ledger.store(ledger.charge(asking(str(step))), b"release") == b"release"
        assert [one["stored"] for one in ledger.summary()["releases"]] == [True] * 3


@pytest.mark.slow
def test_an_outage_that_does_not_end_still_leaves_the_run_its_release(az, monkeypatch):
    monkeypatch.setattr(accounts, "BUSY_SECONDS", 0)
    with object_stores.flaky("AZURE_STORAGE_ENDPOINT") as faults:
        ledger = Ledger.init(f"az://bucket/{secrets.token_hex(4)}.json", 1, 1e-6)
        charge = ledger.charge(asking("x"))
        faults[:] = ["refuse"] * 100
        with pytest.warns(DPPCAWarning):
            assert ledger.store(charge, b"release") == b"release"


@pytest.mark.slow
def test_on_google_cloud_writes_are_conditional_on_the_generation():
    with object_stores.google():
        ledger = Ledger.init("gs://bucket/ledger.json", 1, 1e-6)
        assert len(race(lambda _: ledger.charge(asking()), range(2))) == 1


def test_a_server_that_ignores_conditions_is_refused():
    with object_stores.google(conditions=False):
        with pytest.raises(InputError, match="conditional writes"):
            Ledger.init("gs://bucket/ledger.json", 1)
        with pytest.raises(InputError, match="no ledger"):
            Ledger("gs://bucket/ledger.json").summary()


@pytest.mark.slow
def test_s3_refuses_a_wrong_key_and_takes_one_from_a_profile(s3, monkeypatch, tmp_path):
    place = f"s3a://bucket/{secrets.token_hex(4)}.json"
    copied(place, tmp_path, 1)
    key, secret = os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(InputError, match="access"):
        Ledger(place).summary()
    pytest.importorskip("boto3")  # It reads the profile.
    (tmp_path / "keys").write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key={secret}\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert Ledger(place).summary()["total_epsilon"] == 1


def test_a_store_without_its_client_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore.store", None)
    with pytest.raises(InputError, match="pip install obstore"):
        Ledger("az://bucket/ledger.json")
